//! Counts, transfers and clears this node's connections to addresses that it does not hold.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use holdfast_crds::connections::DrainProgress;

use super::io::{Command, Commands, Roles};
use crate::model::flow::{Entry, Flow, LocalNetworks, Phase};
use crate::model::tracking::ConnectionRole;

/// Clients may go on sending to the old holder for a moment, so a count of zero before this would
/// prove nothing.
const FIRST_COUNT: Duration = Duration::from_secs(2);
/// After this long, the firewall has stopped giving new connections the address as their source.
const BEFORE_TRANSFER: Duration = Duration::from_millis(100);
/// After this long, no client sends to this node any more.
const BEFORE_SWEEP: Duration = Duration::from_secs(1);

struct Drain {
    id: i64,
    since: Time,
    is_transferred: bool,
    /// The clients with affinity that were counted for the next scan.
    clients: u32,
    flows: Option<u32>,
}

#[derive(Default)]
pub struct DrainedFlows {
    drains: BTreeMap<Address, Drain>,
    /// When to clear each address's portable connections, as far as they are no standby's copies.
    sweeps: BTreeMap<Address, Time>,
    /// The addresses whose drains are over, and whose other connections are cleared too.
    ended: BTreeSet<Address>,
    work: ScanWork,
}

/// What the scan that is under way is to count and clear.
#[derive(Default)]
struct ScanWork {
    counted: BTreeMap<Address, i64>,
    swept: BTreeSet<Address>,
    ended: BTreeSet<Address>,
}

impl DrainedFlows {
    pub fn set_role(&mut self, address: Address, role: Option<&ConnectionRole>, now: Time) {
        if role.is_some_and(|role| role.holding) {
            self.sweeps.remove(&address);
        }
        let Some(&ConnectionRole { holding: false, drain: Some(id), .. }) = role else {
            self.drains.remove(&address);
            return;
        };
        if self.drains.get(&address).is_none_or(|drain| drain.id != id) {
            self.drains.insert(
                address,
                Drain { id, since: now, is_transferred: false, clients: 0, flows: None },
            );
        }
    }

    pub fn set_clients(&mut self, address: Address, count: u32) {
        self.drains.entry(address).and_modify(|drain| drain.clients = count);
    }

    pub fn end_drain(&mut self, address: Address) {
        self.ended.insert(address);
    }

    /// Calls off [`Self::end_drain`], also in the scan that is under way.
    pub fn cancel_end_drain(&mut self, address: Address) {
        self.ended.remove(&address);
        self.work.ended.remove(&address);
    }

    pub fn sweep_soon(&mut self, address: Address, now: Time) {
        self.sweeps.insert(address, now + BEFORE_SWEEP);
    }

    pub fn is_idle(&self) -> bool {
        self.drains.is_empty() && self.sweeps.is_empty() && self.ended.is_empty()
    }

    /// The addresses whose connections have yet to go to the new holder, each with that node.
    pub fn transfers<'a>(&self, roles: &'a Roles, now: Time) -> BTreeMap<Address, &'a str> {
        let due = self
            .drains
            .iter()
            .filter(|(_, drain)| !drain.is_transferred && now >= drain.since + BEFORE_TRANSFER);
        due.filter_map(|(address, _)| {
            Some((*address, roles.get(address)?.partners.as_ref()?.holder.as_deref()?))
        })
        .collect()
    }

    pub fn was_transferred(&mut self, address: Address, now: Time) {
        if let Some(drain) = self.drains.get_mut(&address) {
            drain.is_transferred = true;
            self.sweep_soon(address, now);
        }
    }

    /// Takes on the work that is due, and returns the addresses whose connections a scan must read
    /// for it.
    pub fn begin_scan(&mut self, now: Time) -> impl Iterator<Item = Address> {
        let counted = self.drains.iter().filter(|(_, drain)| now >= drain.since + FIRST_COUNT);
        self.work = ScanWork {
            counted: counted.map(|(address, drain)| (*address, drain.id)).collect(),
            swept: self
                .sweeps
                .extract_if(.., |_, due| *due <= now)
                .map(|(address, _)| address)
                .collect(),
            ended: std::mem::take(&mut self.ended),
        };
        self.work.counted.keys().chain(&self.work.swept).chain(&self.work.ended).copied()
    }

    pub fn abandon_scan(&mut self) {
        self.work = ScanWork::default();
    }

    /// Counts the connections, and clears those that are over. `is_kept` tells those that this node
    /// holds or stands by for.
    pub fn finish_scan(
        &mut self,
        entries: impl Iterator<Item = (Address, Entry)>,
        local: &LocalNetworks,
        is_kept: impl Fn(Address, &Flow) -> bool,
        out: &mut Commands,
    ) {
        let work = std::mem::take(&mut self.work);
        let mut counts = BTreeMap::<Address, u32>::new();
        let mut to_delete = Vec::new();
        let mut stranded = BTreeSet::new();
        for (address, Entry { flow, phase }) in entries {
            if phase == Phase::Datagrams {
                // Only a Service's UDP flows are passed on. They end by themselves.
                *counts.entry(address).or_default() +=
                    u32::from(flow.front.ip == address.0 && flow.client.ip != address.0);
                continue;
            }
            // One of this node's programs connected while the node had the address.
            if flow.client.ip == address.0
                && !local.contains(address.0)
                && flow.front.ip == address.0
            {
                stranded.insert(address);
                to_delete.push(flow);
                continue;
            }
            let is_portable = flow.address() == address && flow.is_portable(local);
            let is_over =
                work.ended.contains(&address) || (is_portable && work.swept.contains(&address));
            if self.drains.get(&address).is_some_and(|drain| !(is_portable && drain.is_transferred))
            {
                *counts.entry(address).or_default() += 1;
            } else if is_over && !is_kept(address, &flow) {
                to_delete.push(flow);
            }
        }
        for (address, id) in &work.counted {
            if let Some(drain) = self.drains.get_mut(address).filter(|drain| drain.id == *id) {
                drain.flows = Some(
                    counts.get(address).copied().unwrap_or_default()
                        + std::mem::take(&mut drain.clients),
                );
            }
        }
        out.extend(stranded.into_iter().map(Command::CloseStranded));
        out.push_back(Command::Forget(to_delete));
    }

    pub fn progress(&self) -> BTreeMap<Address, DrainProgress> {
        self.drains
            .iter()
            .filter_map(|(address, drain)| {
                Some((*address, DrainProgress { id: drain.id, flows: drain.flows? }))
            })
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
            let mut drained = DrainedFlows::default();
            drained.end_drain(address);
            if before_scan {
                drained.cancel_end_drain(address);
            }
            assert_eq!(drained.begin_scan(Time::ZERO).count(), usize::from(!before_scan));
            if during_scan {
                drained.cancel_end_drain(address);
            }
            let mut out = Commands::new();
            let entries = [(address, Entry { flow, phase: Phase::Open })].into_iter();
            drained.finish_scan(entries, &LocalNetworks::default(), |_, _| false, &mut out);
            assert_eq!(out == [Command::Forget(vec![flow])], is_cleared, "{case:?}");
        }
    }

    #[test]
    fn a_drain_waits_for_udp_flows_and_kept_clients_but_not_for_the_nodes_own_dead_connections() {
        let address: Address = "192.0.2.64".parse().unwrap();
        let [outside, own] = ["192.0.2.250:9", "192.0.2.64:9"]
            .map(|client| flow(client, "192.0.2.64:80", "10.244.2.2:9", "192.0.2.1:9"));
        let mut drained = DrainedFlows::default();
        drained.set_role(
            address,
            Some(&ConnectionRole { drain: Some(7), ..ConnectionRole::default() }),
            Time::ZERO,
        );
        assert_eq!(drained.begin_scan(FIRST_COUNT).count(), 1);
        drained.set_clients(address, 10);
        let entries = [
            (outside, Phase::Open),
            (outside, Phase::Datagrams),
            (own, Phase::Open),
            (own, Phase::Datagrams),
        ];
        let entries = entries.into_iter().map(|(flow, phase)| (address, Entry { flow, phase }));
        let mut out = Commands::new();
        drained.finish_scan(entries, &LocalNetworks::default(), |_, _| false, &mut out);
        assert_eq!(drained.progress()[&address].flows, 12);
        assert_eq!(out, [Command::CloseStranded(address), Command::Forget(vec![own])]);
    }

    #[test]
    fn a_connection_needs_the_address_unless_it_began_on_this_node_and_can_move_only_if_neither_end_is_here()
     {
        let vip = "192.0.2.64:80";
        let client = "192.0.2.250:9";
        let own_pod = "10.244.1.2:9";
        let far_pod = "10.244.2.2:9";
        let node = "192.0.2.1:9";
        let translated = "192.0.2.64:9";
        let mut local = LocalNetworks::default();
        local.insert("192.0.2.1/32".parse().unwrap());
        local.insert("10.244.1.0/24".parse().unwrap());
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
            assert_eq!(flow.arrives_at(&local).any(|at| at == address), needs_address, "{flow:?}");
            assert_eq!(flow.address() == address && flow.is_portable(&local), can_move, "{flow:?}");
        }
    }
}
