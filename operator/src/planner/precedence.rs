//! Control-plane and egress addresses leave a node before its Services' addresses do.
//!
//! Egress traffic is dropped until the new holder has the label, but a Service is served as soon as a standby has its
//! address. Hundreds of Services' writes would only keep the API server from the few that matter.

use std::time::Duration;

use holdfast_crds::{Address, Reason, VipAssignmentSpec, names};

use super::Planner;
use super::book::Entry;
use super::queue::{Key, Priority};

/// The longest that a Service's move waits. Its label is still right within two seconds.
const LONGEST_WAIT: Duration = Duration::from_millis(700);

impl Planner {
    /// Whether the address is on its way from `node` to another, and does not have its label there yet.
    /// `node_failed`: a standby has taken over from the node, so its other addresses are about to be reported too.
    fn is_leaving(&self, entry: &Entry, node: &str, node_failed: bool) -> bool {
        let Some(stored) = entry.stored.as_ref().filter(|stored| !stored.spec.freed) else { return false };
        let spec = &stored.spec;
        if spec.is_holder(node) {
            return (node_failed && !spec.standbys.is_empty())
                || spec.successor.is_some()
                || entry.notes.moving.is_some();
        }
        let heir = spec.holder.as_ref().and_then(|holder| self.fleet.get(holder));
        entry.notes.moved.as_ref().is_some_and(|(from, at)| from == node && self.now < *at + LONGEST_WAIT)
            && heir.is_some_and(|heir| !heir.labels().contains_key(&names::has_ip(spec.address)))
    }

    fn has_urgent_move(&self, node: &str, node_failed: bool) -> bool {
        let mut urgent = self.queue.first.iter().filter_map(|address| self.book.get(*address));
        urgent.any(|entry| self.is_leaving(entry, node, node_failed))
    }

    /// Whether a Service's address must wait before it leaves its holder. `why` is the reason for the move, if any.
    pub(super) fn gives_way(&mut self, spec: &VipAssignmentSpec, why: Option<Reason>) -> bool {
        let node_failed = why == Some(Reason::StandIn);
        let holder = spec.holder.as_ref().filter(|_| why.is_some() && !spec.purpose.goes_first());
        let holder = holder.filter(|holder| self.has_urgent_move(holder, node_failed));
        let Some(notes) = self.book.notes(spec.address) else { return false };
        let Some(holder) = holder else {
            notes.giving_way = None;
            return false;
        };
        let end = *notes.giving_way.get_or_insert(self.now) + LONGEST_WAIT;
        if self.now < end {
            self.queue.push_at(Key::Address(spec.address), end);
            self.giving_way.set(&(holder.clone(), node_failed), spec.address, true);
        }
        self.now < end
    }

    /// Wakes the addresses that have nothing to wait for any more.
    pub(super) fn release_those_giving_way(&mut self) {
        let free = self.giving_way.keys().filter(|(node, failed)| !self.has_urgent_move(node, *failed));
        for key in free.cloned().collect::<Vec<_>>() {
            let addresses: Vec<Address> = self.giving_way.get(&key).copied().collect();
            for address in addresses {
                self.giving_way.set(&key, address, false);
                self.queue.push(Key::Address(address), Priority::Urgent);
            }
        }
    }
}
