//! This node's part in a drill: it answers the plugin, and reports how far the plugin's packets get.

use holdfast_cluster::time::Time;
use holdfast_crds::drill::DrillReport;
use holdfast_crds::{Address, VipNodeSpec};

use crate::feature::{Event, Feature, Need, View};
use crate::io::{Input, Output};
use crate::model::drill::{Responder, Sighting};

#[derive(Default)]
pub struct Drills {
    responder: Option<Responder>,
    term: i64,
    report: DrillReport,
}

impl Drills {
    fn follow(&mut self, address: Address, view: &View, needs: &mut Vec<Need>) {
        let spec = view.plans.spec(address).filter(|spec| !spec.freed);
        let responder = spec.and_then(|spec| spec.settings.drill.as_ref());
        let responder = responder.map(|drill| Responder {
            address,
            drill: drill.id.clone(),
            node: view.node().into(),
        });
        if responder.is_none() && self.responder.as_ref().is_none_or(|old| old.address != address) {
            return;
        }
        if self.responder != responder {
            self.responder = responder.clone();
            self.report = DrillReport::default();
            needs.extend([Need::Output(Output::Drill(responder)), Need::Report]);
        }
        if let Some(spec) = spec.filter(|spec| spec.term != self.term) {
            self.term = spec.term;
            self.report.arrived = false;
            self.report.delivered = false;
        }
    }
}

impl Feature for Drills {
    fn on_change(&mut self, event: Event, view: &View, needs: &mut Vec<Need>) {
        match event {
            Event::Address(address) => self.follow(address, view, needs),
            Event::Input(Input::Drill(Sighting::Arrived)) => self.report.arrived = true,
            Event::Input(Input::Drill(Sighting::Delivered)) => self.report.delivered = true,
            Event::Input(Input::Drill(Sighting::Error(error))) => {
                self.report.error = Some(error.clone())
            }
            _ => {}
        }
    }

    fn poll(&mut self, _: &View, _: &mut Vec<Need>) {}

    fn poll_timeout(&self) -> Option<Time> {
        None
    }

    fn report(&mut self, view: &View, _: Option<&VipNodeSpec>, report: &mut VipNodeSpec) {
        let Some(Responder { address, drill, .. }) = &self.responder else { return };
        let network = &view.env.network;
        let interface =
            view.plans.spec(*address).and_then(|spec| spec.settings.interface.as_deref());
        let link = network.serving_link(*address, interface);
        let mut links =
            view.settings.links.iter().filter(|(id, _)| link.is_none_or(|link| link == **id));
        report.drill = Some(DrillReport {
            id: drill.clone(),
            survey: view.ownership.layer2().survey(drill),
            strict_paths: if address.0.is_ipv4() {
                links.any(|(_, link)| link.rp_filter == 1)
            } else {
                view.settings.strict_ipv6_paths
            },
            ..self.report.clone()
        });
    }
}
