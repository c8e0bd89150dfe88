//! Has the router forward ports to the addresses that this node holds, by UPnP. An address has one
//! request at a time.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::assignment::UpnpStatus;
use holdfast_crds::{Address, Port, Protocol};

use crate::feature::{Event, Feature, Need, View};
use crate::io::{Input, Output};
use crate::model::action::AddressReport;
use crate::model::upnp::{Reply, Request};

/// A mapping's lifetime is short, because a router in secure mode lets nobody remove a mapping once
/// its address is gone.
pub const LIFETIME: Duration = Duration::from_secs(120);
const BETWEEN_RENEWALS: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Upnp(BTreeMap<Address, Mappings>);

/// One address's mappings, which are brought up to date in rounds of requests.
#[derive(Default)]
struct Mappings {
    wanted: Vec<Port>,
    /// This node's own address on the link, from which the router is looked for.
    own_address: Option<IpAddr>,
    /// The address has left this node. Its ports stay open, and the new holder renews them.
    has_left: bool,
    router: Option<Address>,
    open: BTreeSet<Port>,
    /// The requests that are left of this round. The first of them is on its way.
    round: VecDeque<Request>,
    next_round: Option<Time>,
    /// What this round has found so far, and what the last one found.
    progress: UpnpStatus,
    status: Option<UpnpStatus>,
}

impl Mappings {
    fn due(&self) -> Option<Time> {
        if self.round.is_empty() { self.next_round } else { None }
    }

    fn begin_round(&mut self) {
        self.next_round = None;
        self.progress.error = None;
        if self.wanted.is_empty() && self.open.is_empty() {
            return;
        }
        if self.router.is_none() {
            let Some(own) = self.own_address else {
                return self.give_up(
                    "the node has no IPv4 address on the link, from which to look for the router: give it one",
                );
            };
            self.round.push_back(Request::Search(own));
        }
        let unwanted = self.open.iter().filter(|port| !self.wanted.contains(port));
        self.round.extend(unwanted.map(|&port| Request::Remove { port, as_node: false }));
        for &port in &self.wanted {
            if port.protocol == Protocol::Sctp {
                self.progress.error = Some(format!(
                    "UPnP cannot forward {port}: forward it in the router's own settings"
                ));
            } else {
                self.round.push_back(Request::Add(port));
            }
        }
        self.round.push_back(Request::OutsideAddress);
    }

    fn give_up(&mut self, why: &str) {
        self.round.clear();
        self.progress.error = Some(why.into());
    }

    fn handle_reply(&mut self, reply: &Reply) {
        let Some(request) = self.round.pop_front() else { return };
        match (request, reply) {
            (Request::Search(_), Reply::Address(router)) => self.router = Some(*router),
            (Request::Search(_), _) => self.give_up(
                "no router answers UPnP: switch that on in the router, and let the node's firewall pass UDP from the router",
            ),
            (Request::Remove { port, as_node }, _) => {
                self.open.remove(&port);
                // The address may have left this node. If the router refuses the node's own too,
                // the mapping lapses.
                if *reply != Reply::Done && !as_node {
                    self.round.push_front(Request::Remove { port, as_node: true });
                }
            }
            (Request::Add(port), Reply::Done) => {
                self.open.insert(port);
            }
            (Request::Add(port), Reply::Refused(why)) => {
                let cure = "free that port on the router's outside, and allow it in the router's UPnP rules";
                self.progress.error = Some(format!("the router refuses to forward {port} ({why:.200}): {cure}"));
            }
            (Request::Add(_), _) => {
                // A router that has restarted may listen on another port, so it is looked for
                // again.
                if let Some(router) = self.router.take() {
                    self.give_up(&format!("the router at {router} does not answer UPnP: check that it is up"));
                }
            }
            (Request::OutsideAddress, Reply::Address(outside)) => {
                self.progress.outside_address = Some(*outside).filter(|outside| outside.0 != Ipv4Addr::UNSPECIFIED);
            }
            (Request::OutsideAddress | Request::Forget, _) => {}
        }
    }

    /// Sends the next request of the round, or ends the round.
    fn go_on(&mut self, address: Address, now: Time, needs: &mut Vec<Need>) {
        if let Some(request) = self.round.front() {
            return needs.push(Need::Output(Output::Upnp(address, *request)));
        }
        let pause = if self.progress.error.is_some() { AFTER_FAILURE } else { BETWEEN_RENEWALS };
        self.next_round.get_or_insert(if self.has_left { now } else { now + pause });
        self.status = Some(self.progress.clone());
        needs.push(Need::ReportAddress(address));
    }
}

impl Upnp {
    fn update_address(&mut self, address: Address, view: &View) {
        let spec = view
            .plans
            .spec(address)
            .filter(|spec| spec.freed || view.standing(address).is_holding());
        let Some(spec) = spec else {
            if let Some(mappings) = self.0.get_mut(&address) {
                mappings.has_left = true;
                mappings.next_round = Some(view.env.now);
            }
            return;
        };
        let wanted = if spec.freed { &[] } else { spec.settings.forwarded_ports.as_slice() };
        if wanted.is_empty() && self.0.get(&address).is_none_or(|mappings| mappings.has_left) {
            return;
        }
        let link = view.env.network.serving_link(address, spec.settings.interface.as_deref());
        let own_address = link.and_then(|link| view.env.source(link, address.0));
        let mappings = self.0.entry(address).or_default();
        if mappings.has_left || mappings.wanted != wanted || mappings.own_address != own_address {
            mappings.has_left = false;
            mappings.wanted = wanted.into();
            mappings.own_address = own_address;
            mappings.next_round = Some(view.env.now);
        }
    }
}

impl Feature for Upnp {
    fn on_change(&mut self, event: Event, view: &View, needs: &mut Vec<Need>) {
        match event {
            Event::Address(address) => self.update_address(address, view),
            Event::Input(Input::Upnp(address, reply)) => {
                if let Some(mappings) = self.0.get_mut(address) {
                    mappings.handle_reply(reply);
                    mappings.go_on(*address, view.env.now, needs);
                }
            }
            _ => {}
        }
    }

    fn poll(&mut self, view: &View, needs: &mut Vec<Need>) {
        self.0.retain(|&address, mappings| {
            if mappings.due().is_none_or(|due| view.env.now < due) {
                return true;
            }
            // The ports of a freed address are closed even if its assignment has gone before the
            // round could begin.
            let must_close = mappings.wanted.is_empty()
                && mappings.router.is_some()
                && !mappings.open.is_empty();
            if mappings.has_left && !must_close {
                needs.push(Need::Output(Output::Upnp(address, Request::Forget)));
                return false;
            }
            mappings.begin_round();
            mappings.go_on(address, view.env.now, needs);
            true
        });
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.0.values().filter_map(Mappings::due).min()
    }

    fn report_address(&self, address: Address, _: &View, report: &mut AddressReport) {
        report.upnp = self
            .0
            .get(&address)
            .filter(|mappings| !mappings.has_left)
            .and_then(|mappings| mappings.status.clone());
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::feature::fixture::{Bench, address};

    fn forwarding(ports: &[u16]) -> Value {
        json!({"settings": {"forwardedPorts": Vec::from_iter(ports.iter().map(|port| json!({"port": port})))}})
    }

    /// Runs one round against a router, and returns its requests in short.
    fn round(bench: &mut Bench<Upnp>, router: impl Fn(&str) -> Option<Reply>) -> String {
        bench.env.now = bench.feature.poll_timeout().unwrap();
        let mut needs = bench.poll();
        let mut requests = Vec::new();
        while let Some(Need::Output(Output::Upnp(_, request))) = needs.pop() {
            assert!(needs.is_empty(), "one request at a time");
            let (short, usual) = match request {
                Request::Search(_) => {
                    ("search".into(), Reply::Address("192.0.2.254".parse().unwrap()))
                }
                Request::Add(port) => (format!("+{}", port.port), Reply::Done),
                Request::Remove { port, as_node } => {
                    (format!("-{}{}", port.port, if as_node { "n" } else { "" }), Reply::Done)
                }
                Request::OutsideAddress => {
                    ("outside".into(), Reply::Address("203.0.113.1".parse().unwrap()))
                }
                Request::Forget => ("forget".into(), Reply::Done),
            };
            needs = bench.input(Input::Upnp(address(), router(&short).unwrap_or(usual)));
            requests.push(short);
        }
        requests.join(" ")
    }

    #[test]
    fn a_failure_is_reported_with_its_cause_and_tried_again_sooner() {
        let refused = Reply::Refused("718".into());
        // The columns are the request that fails and how, the first round, the error, and the
        // second round.
        for (failing, reply, first, error, second) in [
            ("", Reply::Done, "search +80 +443 outside", None, "+80 +443 outside"),
            (
                "search",
                Reply::NoAnswer,
                "search",
                Some("no router answers"),
                "search +80 +443 outside",
            ),
            (
                "+80",
                refused,
                "search +80 +443 outside",
                Some("refuses to forward 80/TCP (718)"),
                "+80 +443 outside",
            ),
            (
                "+80",
                Reply::NoAnswer,
                "search +80",
                Some("192.0.2.254 does not answer"),
                "search +80 +443 outside",
            ),
            ("outside", Reply::NoAnswer, "search +80 +443 outside", None, "+80 +443 outside"),
        ] {
            let mut bench = Bench::new(Upnp::default(), "n1");
            bench.plan(&forwarding(&[80, 443]), true);
            assert_eq!(
                round(&mut bench, |request| (request == failing).then(|| reply.clone())),
                first
            );
            let said = bench.report_address().upnp.unwrap().error;
            assert!(
                said.is_some() == error.is_some()
                    && said.iter().zip(error).all(|(said, part)| said.contains(part)),
                "{said:?}"
            );
            assert_eq!(
                bench.feature.poll_timeout(),
                Some(if error.is_some() { AFTER_FAILURE } else { BETWEEN_RENEWALS })
            );
            assert_eq!(round(&mut bench, |_| None), second);
            let outside_address = "203.0.113.1".parse().ok();
            assert_eq!(
                bench.report_address().upnp,
                Some(UpnpStatus { outside_address, error: None })
            );
        }
    }

    #[test]
    fn ports_are_closed_when_they_or_the_address_go_but_not_when_the_address_moves() {
        let freed = json!({"freed": true});
        for (plans, holding, expected) in [
            (vec![forwarding(&[443])], true, "-80 -80n +443 outside"),
            (vec![forwarding(&[80, 443])], false, "forget"),
            (vec![freed.clone()], false, "-80 -80n -443 outside"),
            (vec![freed, Value::Null], false, "-80 -80n -443 outside"),
        ] {
            let mut bench = Bench::new(Upnp::default(), "n1");
            bench.plan(&forwarding(&[80, 443]), true);
            round(&mut bench, |_| None);
            for plan in &plans {
                bench.plan(plan, holding);
            }
            assert_eq!(bench.feature.poll_timeout(), Some(Time::ZERO));
            assert_eq!(
                round(&mut bench, |request| (request == "-80").then_some(Reply::NoAnswer)),
                expected
            );
        }
    }
}
