//! Pings the holders of addresses that have no standby. Nothing else would notice that such a node
//! has died or is cut off.
//!
//! The holder lists its own addresses on those links in its VipNode. The two nodes that follow it
//! by name, and that share the subnet, ping them. The watchers take nothing over, and only tell the
//! operator.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::report::LIMIT;
use holdfast_crds::{Address, Link, VipNodeSpec};

use crate::feature::{Event, Feature, Need, View};
use crate::io::{Input, Output};
use crate::model::maps::SetOrRemove;
use crate::ping::{PingMonitor, Target, Witnesses};

const WATCHERS: usize = 2;
const MOST_WITNESSES: usize = 4;

#[derive(Default)]
pub struct UnprotectedMonitor {
    /// What each other node asks to have watched.
    requests: BTreeMap<String, Vec<Address>>,
    /// The addresses that this node pings, each with the routers and other nodes on its link.
    witnesses: BTreeMap<Address, Vec<IpAddr>>,
    pings: PingMonitor,
}

fn ping_target(address: Address) -> Target {
    Target { ip: address.0, interval: Duration::from_millis(500), patience: 3 }
}

/// The witnesses for one of a holder's own addresses, if this node is one of those that must ping
/// it.
fn witnesses_for(holder: &str, address: Address, view: &View) -> Option<Vec<IpAddr>> {
    let link = Link::serving(view.env.network.links.values(), address, None)?;
    let others = view.env.peer_nodes.by_name().iter().filter(|(node, _)| *node != holder);
    let neighbours: Vec<_> = others
        .filter_map(|(node, links)| {
            Some((node.as_str(), Link::serving(links, address, None)?.own_address(address.0)?))
        })
        .collect();
    let place = |node| (node < holder, node);
    let nearer = neighbours.iter().filter(|(node, _)| place(*node) < place(view.node())).count();
    let witnesses = link.routers.iter().copied().chain(neighbours.iter().map(|(_, ip)| *ip));
    (nearer < WATCHERS).then(|| witnesses.take(MOST_WITNESSES).collect())
}

impl UnprotectedMonitor {
    fn choose_targets(&mut self, view: &View) {
        for address in std::mem::take(&mut self.witnesses).into_keys() {
            self.pings.watch(address, &[], view.env.now);
        }
        for (holder, addresses) in &self.requests {
            for &address in addresses {
                if let Some(witnesses) = witnesses_for(holder, address, view) {
                    self.witnesses.insert(address, witnesses);
                    self.pings.watch(address, &[ping_target(address)], view.env.now);
                }
            }
        }
    }
}

impl Feature for UnprotectedMonitor {
    fn on_change(&mut self, event: Event, view: &View, needs: &mut Vec<Need>) {
        match event {
            Event::VipNode(node, object) if node != view.node() => {
                let request = object
                    .map(|object| object.spec.unwatched_addresses.clone())
                    .filter(|list| !list.is_empty());
                if self.requests.set(node.into(), request.clone()) != request {
                    self.choose_targets(view);
                }
            }
            Event::Network => self.choose_targets(view),
            Event::Input(Input::PingReply(from))
                if !self.pings.handle_reply(*from, view.env.now).is_empty() =>
            {
                needs.push(Need::Report)
            }
            _ => {}
        }
    }

    fn poll(&mut self, view: &View, needs: &mut Vec<Need>) {
        let witnesses = |ip| match self.witnesses.get(&Address(ip)) {
            Some(witnesses) if !witnesses.is_empty() => Witnesses::AnyOf(witnesses.clone()),
            _ => Witnesses::NotNeeded,
        };
        while let Some(round) = self.pings.poll(view.env.now, view.env.now, witnesses) {
            needs.extend(round.pings.into_iter().map(|to| Need::Output(Output::Ping(to))));
            if !round.affected.is_empty() {
                needs.push(Need::Report);
            }
        }
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.pings.poll_timeout()
    }

    fn report(&mut self, view: &View, _: Option<&VipNodeSpec>, report: &mut VipNodeSpec) {
        let silent =
            self.witnesses.keys().filter(|address| self.pings.is_silent(ping_target(**address)));
        report.unreachable_addresses = silent.take(LIMIT).copied().collect();
        // Nobody could ping a node that is alone.
        if !view.env.peer_nodes.is_empty() {
            let own: BTreeSet<_> = view
                .plans
                .unprotected()
                .filter_map(|spec| spec.watched_address(&report.links))
                .collect();
            report.unwatched_addresses = own.into_iter().take(LIMIT).collect();
        }
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::VipNode;

    use super::*;
    use crate::feature::fixture::Bench;
    use crate::model::fixture::{LINK, link};

    /// The node with this number, of five. n4 asks to be watched.
    fn node(number: u8) -> Bench<UnprotectedMonitor> {
        let mut bench = Bench::new(UnprotectedMonitor::default(), &format!("n{number}"));
        bench.env.network.links.insert(LINK, link(number));
        for other in (1..=5).filter(|other| *other != number) {
            bench.env.peer_nodes.set(&format!("n{other}"), vec![link(other)]);
        }
        let spec = VipNodeSpec {
            unwatched_addresses: vec!["192.0.2.4".parse().unwrap()],
            ..VipNodeSpec::default()
        };
        bench.tell(Event::VipNode("n4", Some(&VipNode::new("n4", spec))));
        bench
    }

    #[test]
    fn the_two_nodes_after_the_holder_watch_it() {
        assert_eq!(
            [1, 2, 3, 5].map(|number| node(number).feature.poll_timeout().is_some()),
            [true, false, false, true]
        );
    }

    #[test]
    fn an_address_is_unreachable_only_if_it_once_answered_and_another_host_still_does() {
        // Each letter is one round, and says who answers in it: the holder, a witness or nobody.
        for (replies, unreachable) in [
            ("hwwwww", true),
            ("hwwww", false),
            ("wwwwwwww", false),
            ("h--------", false),
            ("h-------w", false),
            ("h-------ww", true),
            ("hwwwwwh", false),
        ] {
            let mut bench = node(5);
            for reply in replies.chars() {
                let answerer = IpAddr::from([192, 0, 2, if reply == 'h' { 4 } else { 1 }]);
                bench.env.now = bench.feature.poll_timeout().unwrap();
                let is_asked =
                    |need: &Need| matches!(need, Need::Output(Output::Ping(to)) if *to == answerer);
                if bench.poll().iter().any(is_asked) && reply != '-' {
                    bench.input(Input::PingReply(answerer));
                }
            }
            assert_eq!(
                bench.report().unreachable_addresses.len(),
                usize::from(unreachable),
                "{replies}"
            );
        }
    }
}
