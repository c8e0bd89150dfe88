//! Pings the holders of addresses that have no standby. Nothing else would notice that such a node has died or is cut off.
//!
//! The holder lists its own addresses on those links in its VipNode. The two nodes that follow it by name, and that share
//! the subnet, ping them. They take nothing over, and only tell the operator.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Link};

const WATCHERS: usize = 2;
const INTERVAL: Duration = Duration::from_millis(500);
/// After this many pings without a reply, an address is unreachable.
const MOST_UNANSWERED: u32 = 4;

#[derive(Default)]
pub struct UnprotectedMonitor {
    /// What each other node asks to have watched.
    requests: BTreeMap<String, Vec<Address>>,
    targets: BTreeMap<IpAddr, Target>,
    next_round: Time,
}

#[derive(Default)]
struct Target {
    /// The pings since its last reply. Absent until there has been one, because a firewall may drop them all.
    unanswered: Option<u32>,
    /// The routers and other nodes on its link. The reply of one shows that it is not this node that is cut off.
    witnesses: Vec<IpAddr>,
    is_witnessed: bool,
}

impl UnprotectedMonitor {
    pub fn set_request(&mut self, node: &str, addresses: Vec<Address>) {
        if addresses.is_empty() {
            self.requests.remove(node);
        } else {
            self.requests.insert(node.into(), addresses);
        }
    }

    /// Works out which addresses the node `name` has to ping, from its own links and those of the others.
    pub fn choose_targets(&mut self, name: &str, ours: &[Link], others: &BTreeMap<String, Vec<Link>>) {
        let mut old = std::mem::take(&mut self.targets);
        for (holder, addresses) in &self.requests {
            for &address in addresses {
                let Some(link) = Link::serving(ours, address, None) else { continue };
                let beside = |links| Link::serving(links, address, None)?.own_address(address.0);
                let neighbours: Vec<_> = others
                    .iter()
                    .filter(|(node, _)| *node != holder)
                    .filter_map(|(node, links)| Some((node.as_str(), beside(links)?)))
                    .collect();
                let place = |node| (node < holder.as_str(), node);
                if neighbours.iter().filter(|(node, _)| place(*node) < place(name)).count() >= WATCHERS {
                    continue;
                }
                let witnesses = link.routers.iter().copied().chain(neighbours.iter().map(|(_, ip)| *ip));
                let target =
                    Target { witnesses: witnesses.take(4).collect(), ..old.remove(&address.0).unwrap_or_default() };
                self.targets.insert(address.0, target);
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        (!self.targets.is_empty()).then_some(self.next_round)
    }

    /// Returns the addresses to ping now.
    pub fn round(&mut self, now: Time) -> Vec<IpAddr> {
        self.next_round = now + INTERVAL;
        let mut pings = Vec::new();
        for (&ip, target) in &mut self.targets {
            if target.unanswered >= Some(MOST_UNANSWERED - 1) && !target.is_witnessed {
                pings.extend(&target.witnesses);
            }
            target.unanswered = target.unanswered.map(|count| count.saturating_add(1));
            pings.push(ip);
        }
        pings
    }

    pub fn handle_reply(&mut self, from: IpAddr) {
        for (&ip, target) in &mut self.targets {
            if ip == from {
                target.unanswered = Some(0);
                target.is_witnessed = false;
            } else if target.witnesses.contains(&from) && target.unanswered >= Some(MOST_UNANSWERED) {
                // After a gap in this node's own link, the target gets one more round to answer.
                target.unanswered = target.unanswered.min(Some(MOST_UNANSWERED));
                target.is_witnessed = true;
            }
        }
    }

    pub fn unreachable(&self) -> impl Iterator<Item = Address> {
        let is_unreachable = |target: &Target| {
            target.unanswered > Some(MOST_UNANSWERED) && (target.is_witnessed || target.witnesses.is_empty())
        };
        self.targets.iter().filter(move |(_, target)| is_unreachable(target)).map(|(ip, _)| Address(*ip))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::fixture::link;

    /// The node with this number, of five. n4 asks to be watched.
    fn lookout(number: u8) -> UnprotectedMonitor {
        let others = (1..=5).filter(|other| *other != number).map(|other| (format!("n{other}"), vec![link(other)]));
        let mut lookout = UnprotectedMonitor::default();
        lookout.set_request("n4", vec!["192.0.2.4".parse().unwrap()]);
        lookout.choose_targets(&format!("n{number}"), &[link(number)], &others.collect());
        lookout
    }

    #[test]
    fn the_two_nodes_after_the_holder_watch_it() {
        assert_eq!([1, 2, 3, 5].map(|number| lookout(number).poll_timeout().is_some()), [true, false, false, true]);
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
            let mut lookout = lookout(5);
            for reply in replies.chars() {
                let answerer = IpAddr::from([192, 0, 2, if reply == 'h' { 4 } else { 1 }]);
                if lookout.round(Time::ZERO).contains(&answerer) && reply != '-' {
                    lookout.handle_reply(answerer);
                }
            }
            assert_eq!(lookout.unreachable().count(), usize::from(unreachable), "{replies}");
        }
    }
}
