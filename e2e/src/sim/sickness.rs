//! A cluster can be partly sick: other controllers write, admission refuses, and etcd is restored.

use holdfast_cluster::call::{Call, Failure, Kind, Verb};
use holdfast_cluster::view::SERVICE_NAME_LABEL;
use holdfast_crds::Family;
use holdfast_crds::names;
use serde_json::json;

use super::flows::backend;
use super::process::Message;
use super::{Event, Fault, Sim, Who, node_name};
use crate::lab::api::{items, text};

impl Sim {
    /// Returns why the API turns a program's call away.
    pub(super) fn rejection(&self, who: Who, call: &Call) -> Option<Failure> {
        let refused = match (who, call.target.kind) {
            (Who::Agent(node), _) if self.has(Fault::Throttled(node)) => {
                return Some(Failure::Throttled);
            }
            (Who::Agent(_), Kind::Lease) => self.has(Fault::LeasesRefused),
            (_, Kind::Node) => self.has(Fault::NodeWritesRefused) && call.verb != Verb::Get,
            _ => false,
        };
        refused.then(|| Failure::Refused("denied".into()))
    }

    /// Gives the Node the condition and the annotation that the faults in force call for.
    pub(super) fn write_node_state(&mut self, node: usize) {
        let status = if self.has(Fault::NotReady(node)) { "Unknown" } else { "True" };
        let ready = json!({"type": "Ready", "status": status});
        let annotations = json!({names::DRAIN: self.has(Fault::Drained(node)).then_some("true")});
        let patch =
            json!({"metadata": {"annotations": annotations}, "status": {"conditions": [ready]}});
        // The Node may be gone.
        let _ = self.write(Kind::Node.named(node_name(node)).patch(patch));
    }

    /// Gives every Service an endpoint on each node that has pods.
    pub(super) fn write_endpoints(&mut self) {
        let nodes = (0..self.shape.nodes).filter(|node| !self.has(Fault::PodsGone(*node)));
        let nodes = Vec::from_iter(nodes);
        for service in self.store.all(Kind::Service).cloned().collect::<Vec<_>>() {
            let name = text(&service["metadata"]["name"]);
            for family in items(&service["spec"]["ipFamilies"]) {
                let pod = |node| {
                    backend(node, if family == "IPv4" { Family::IPv4 } else { Family::IPv6 })
                };
                let endpoint =
                    |node: &usize| json!({"nodeName": node_name(*node), "addresses": [pod(*node)]});
                let target = Kind::EndpointSlice
                    .named(format!("{name}-{}", text(&family)))
                    .within("default");
                let slice = json!({
                    "metadata": {"labels": {SERVICE_NAME_LABEL: name}},
                    "addressType": family,
                    "endpoints": Vec::from_iter(nodes.iter().map(endpoint)),
                    "ports": [{"name": "tcp", "port": 80}, {"name": "udp", "port": 80}],
                });
                let exists = self.store.get(&target).is_some();
                self.write(if exists { target.patch(slice) } else { target.create(slice) })
                    .unwrap();
            }
        }
    }

    /// The API servers restart, so every call that is on its way fails, and every watch breaks.
    pub(super) fn restore_etcd(&mut self) {
        let Some(snapshot) = self.snapshot.take() else { return };
        self.events.retain(|_, event| !matches!(event, Event::Land(_, None)));
        for event in self.events.values_mut() {
            let lost = Err(Failure::Unknown(String::new()));
            match event {
                Event::Land(_, Some(caller)) => {
                    *event = Event::Message(
                        caller.process,
                        caller.incarnation,
                        Message::Answer(caller.request.clone(), lost),
                    )
                }
                Event::Message(_, _, Message::Answer(_, reply)) => *reply = lost,
                _ => {}
            }
        }
        self.store = snapshot;
        self.check_restore();
        // A Service that was deleted may be back, and then no other can have its address.
        self.deleted.clear();
        for process in &mut self.processes {
            for watch in process.watches.values_mut() {
                *watch = None;
            }
        }
        // Other controllers soon put right what they look after.
        for node in 0..self.shape.nodes {
            if !self.has(Fault::NodeDeleted(node)) {
                self.register(node);
            }
            self.machines[node].ciliums_view.take();
        }
        self.write_endpoints();
    }
}
