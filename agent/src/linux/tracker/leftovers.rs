//! The connections that this node has of addresses that it does not hold: it counts them, hands them over and clears them.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_crds::Address;
use holdfast_crds::connections::DrainProgress;
use tokio::time::Instant;

use crate::linux::conntrack::{Entry, Phase};
use crate::model::flow::Flow;
use crate::model::tracking::ConnectionRole;

/// Clients may go on sending to the old holder for a moment, so a count of zero before this would prove nothing.
const FIRST_COUNT: Duration = Duration::from_secs(2);
/// By then the firewall has stopped giving new connections the address as their source.
const HANDOVER: Duration = Duration::from_millis(100);
/// By then no client sends to this node any more.
const SWEEP: Duration = Duration::from_secs(1);

/// Whether another node can carry the connection on. `is_nearby` tells this node's own addresses and those of its pods.
pub fn is_portable(flow: &Flow, is_nearby: impl Fn(IpAddr) -> bool) -> bool {
    flow.has_translated_source() && !is_nearby(flow.backend.ip) && !is_nearby(flow.client.ip)
}

/// The address at which the connection's packets reach this node from elsewhere, if that is one of `addresses`.
pub fn arrives_at(
    flow: &Flow,
    addresses: impl Fn(&Address) -> bool,
    is_nearby: impl Fn(IpAddr) -> bool,
) -> Option<Address> {
    // A pod's or the node's own connection to a Service is translated here, and never needs the holder.
    let by_front = (flow.front != flow.backend && !is_nearby(flow.client.ip)).then_some(Address(flow.front.ip));
    let by_source = flow.has_translated_source().then(|| flow.address());
    by_source.filter(&addresses).or(by_front.filter(&addresses))
}

struct Drain {
    id: i64,
    since: Instant,
    is_handed_over: bool,
    flows: Option<u32>,
}

#[derive(Default)]
pub struct Leftovers {
    drains: BTreeMap<Address, Drain>,
    /// When to clear each address's portable connections, as far as they are no standby's copies.
    sweeps: BTreeMap<Address, Instant>,
    /// The addresses whose drains are over, and whose other connections are cleared too.
    ended: BTreeSet<Address>,
}

/// What one scan of the kernel's table is to do about leftovers.
#[derive(Default)]
pub struct Chores {
    counted: BTreeMap<Address, i64>,
    swept: BTreeSet<Address>,
    ended: BTreeSet<Address>,
}

impl Chores {
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.counted.keys().chain(&self.swept).chain(&self.ended).copied()
    }
}

impl Leftovers {
    pub fn set_role(&mut self, address: Address, role: Option<&ConnectionRole>) {
        if role.is_some_and(|role| role.holding) {
            self.sweeps.remove(&address);
        }
        match role.and_then(|role| role.drain.filter(|_| !role.holding)) {
            Some(id) if self.drains.get(&address).is_some_and(|drain| drain.id == id) => {}
            Some(id) => drop(
                self.drains.insert(address, Drain { id, since: Instant::now(), is_handed_over: false, flows: None }),
            ),
            None => drop(self.drains.remove(&address)),
        }
    }

    pub fn end_drain(&mut self, address: Address) {
        self.ended.insert(address);
    }

    /// Calls off [`Self::end_drain`], also in the scan that is under way.
    pub fn spare(&mut self, address: Address, under_way: Option<&mut Chores>) {
        self.ended.remove(&address);
        if let Some(chores) = under_way {
            chores.ended.remove(&address);
        }
    }

    pub fn sweep_soon(&mut self, address: Address) {
        self.sweeps.insert(address, Instant::now() + SWEEP);
    }

    pub fn is_idle(&self) -> bool {
        self.drains.is_empty() && self.sweeps.is_empty() && self.ended.is_empty()
    }

    /// The addresses whose connections have yet to go to the new holder, each with that node.
    pub fn handovers<'a>(&self, roles: &'a BTreeMap<Address, ConnectionRole>) -> BTreeMap<Address, &'a str> {
        let due = self.drains.iter().filter(|(_, drain)| !drain.is_handed_over && drain.since.elapsed() >= HANDOVER);
        due.filter_map(|(address, _)| Some((*address, roles.get(address)?.partners.as_ref()?.holder.as_deref()?)))
            .collect()
    }

    pub fn handed_over(&mut self, address: Address) {
        if let Some(drain) = self.drains.get_mut(&address) {
            drain.is_handed_over = true;
            self.sweep_soon(address);
        }
    }

    pub fn take_chores(&mut self) -> Chores {
        let now = Instant::now();
        let counted = self.drains.iter().filter(|(_, drain)| now >= drain.since + FIRST_COUNT);
        Chores {
            counted: counted.map(|(address, drain)| (*address, drain.id)).collect(),
            swept: self.sweeps.extract_if(.., |_, due| *due <= now).map(|(address, _)| address).collect(),
            ended: std::mem::take(&mut self.ended),
        }
    }

    /// Counts, and returns the connections to clear. `is_kept` tells those that this node holds or stands by for.
    pub fn finish(
        &mut self,
        chores: &Chores,
        entries: &[(Address, Entry)],
        is_nearby: impl Fn(IpAddr) -> bool + Copy,
        is_kept: impl Fn(Address, &Flow) -> bool,
    ) -> Vec<Flow> {
        let (mut counts, mut to_delete) = (BTreeMap::<Address, u32>::new(), Vec::new());
        for (address, Entry { flow, phase }) in entries {
            let is_portable = flow.address() == *address && is_portable(flow, is_nearby);
            if self.drains.get(address).is_some_and(|drain| !(is_portable && drain.is_handed_over)) {
                *counts.entry(*address).or_default() += u32::from(*phase != Phase::Closed);
            } else if (chores.ended.contains(address) || (is_portable && chores.swept.contains(address)))
                && !is_kept(*address, flow)
            {
                to_delete.push(*flow);
            }
        }
        for (address, id) in &chores.counted {
            if let Some(drain) = self.drains.get_mut(address).filter(|drain| drain.id == *id) {
                drain.flows = Some(counts.get(address).copied().unwrap_or_default());
            }
        }
        to_delete
    }

    pub fn progress(&self) -> BTreeMap<Address, DrainProgress> {
        self.drains
            .iter()
            .filter_map(|(address, drain)| Some((*address, DrainProgress { id: drain.id, flows: drain.flows? })))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::flow::flow;

    #[test]
    fn the_end_of_a_drain_clears_nothing_once_the_node_serves_the_address_again() {
        let address: Address = "192.0.2.64".parse().unwrap();
        let flow = flow("192.0.2.250:9", "192.0.2.64:80", "10.244.2.2:9", "192.0.2.1:9");
        for case @ (before_scan, during_scan, is_cleared) in
            [(false, false, true), (true, false, false), (false, true, false)]
        {
            let mut leftovers = Leftovers::default();
            leftovers.end_drain(address);
            if before_scan {
                leftovers.spare(address, None);
            }
            let mut chores = leftovers.take_chores();
            if during_scan {
                leftovers.spare(address, Some(&mut chores));
            }
            let to_delete =
                leftovers.finish(&chores, &[(address, Entry { flow, phase: Phase::Open })], |_| false, |_, _| false);
            assert_eq!(to_delete == [flow], is_cleared, "{case:?}");
        }
    }

    #[test]
    fn a_connection_needs_the_address_unless_it_began_on_this_node_and_can_move_only_if_neither_end_is_here() {
        let (vip, client, own_pod, far_pod) = ("192.0.2.64:80", "192.0.2.250:9", "10.244.1.2:9", "10.244.2.2:9");
        let (node, translated) = ("192.0.2.1:9", "192.0.2.64:9");
        let is_nearby = |ip: IpAddr| ["192.0.2.1", "10.244.1.2"].contains(&ip.to_string().as_str());
        let address: Address = "192.0.2.64".parse().unwrap();
        for (flow, needs_address, can_move) in [
            (flow(client, vip, far_pod, node), true, false),
            (flow(client, vip, own_pod, client), true, false),
            (flow(client, vip, far_pod, translated), true, true),
            (flow(client, vip, own_pod, translated), true, false),
            (flow(own_pod, vip, far_pod, own_pod), false, false),
            (flow(node, vip, vip, node), false, false),
            // The holder's packets to a pod on this node.
            (flow(translated, own_pod, own_pod, translated), false, false),
        ] {
            assert_eq!(arrives_at(&flow, |known| *known == address, is_nearby).is_some(), needs_address, "{flow:?}");
            assert_eq!(flow.address() == address && is_portable(&flow, is_nearby), can_move, "{flow:?}");
        }
    }
}
