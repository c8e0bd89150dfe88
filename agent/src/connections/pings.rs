//! Finds out whether the nodes that drain are still there.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;

const INTERVAL: Duration = Duration::from_millis(200);
/// A node is given up only after this many pings, because a mistake ends its connections.
const MOST_UNANSWERED: u32 = 4;

#[derive(Default)]
pub struct Pings {
    targets: BTreeMap<IpAddr, Target>,
    next_round: Time,
}

#[derive(Default)]
struct Target {
    addresses: BTreeSet<Address>,
    /// The pings since its last reply. Absent until there has been one, because a firewall may drop them all.
    unanswered: Option<u32>,
}

impl Pings {
    /// From now on, the address needs exactly these nodes.
    pub fn watch(&mut self, address: Address, nodes: Vec<IpAddr>) {
        for ip in &nodes {
            self.targets.entry(*ip).or_default().addresses.insert(address);
        }
        self.targets.retain(|ip, target| {
            if !nodes.contains(ip) {
                target.addresses.remove(&address);
            }
            !target.addresses.is_empty()
        });
    }

    pub fn targets(&self) -> impl Iterator<Item = IpAddr> {
        self.targets.keys().copied()
    }

    pub fn is_silent(&self, ip: IpAddr) -> bool {
        self.targets.get(&ip).is_some_and(|target| target.unanswered > Some(MOST_UNANSWERED))
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        (!self.targets.is_empty()).then_some(self.next_round)
    }

    /// Every target is about to be pinged. Returns the addresses of those that have now become silent.
    pub fn round(&mut self, now: Time) -> Vec<Address> {
        self.next_round = now + INTERVAL;
        let mut affected = Vec::new();
        for target in self.targets.values_mut() {
            if target.unanswered == Some(MOST_UNANSWERED) {
                affected.extend(&target.addresses);
            }
            target.unanswered = target.unanswered.map(|count| count.saturating_add(1));
        }
        affected
    }

    /// Returns the target's addresses if it was silent.
    pub fn handle_reply(&mut self, from: IpAddr) -> Vec<Address> {
        let Some(target) = self.targets.get_mut(&from) else { return Vec::new() };
        let was_silent = target.unanswered.replace(0) > Some(MOST_UNANSWERED);
        target.addresses.iter().copied().filter(|_| was_silent).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_is_silent_after_four_pings_but_only_if_it_has_ever_answered() {
        let (address, ip) = ("192.0.2.64".parse().unwrap(), IpAddr::from([192, 0, 2, 2]));
        let mut pings = Pings::default();
        pings.watch(address, vec![ip]);
        let changes = |pings: &mut Pings| [(); 6].map(|()| pings.round(Time::ZERO).len());
        assert_eq!(changes(&mut pings), [0; 6]);
        assert_eq!(pings.handle_reply(ip), []);
        assert_eq!(changes(&mut pings), [0, 0, 0, 0, 1, 0]);
        assert!(pings.is_silent(ip));
        assert_eq!(pings.handle_reply(ip), [address]);
        assert!(!pings.is_silent(ip));
        pings.watch(address, Vec::new());
        assert_eq!(pings.poll_timeout(), None);
    }
}
