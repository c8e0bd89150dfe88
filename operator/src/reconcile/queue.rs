//! The work queue: what needs to be reconciled, and in which order. A key has at most one call on
//! its way.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::Address;

/// Calls on their way at one time. Urgent work has room of its own above the rest.
const MOST_CALLS: usize = 24;
const MOST_URGENT_CALLS: usize = 40;
const MOST_FIRST_CALLS: usize = 56;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    Node(String),
    CiliumNode(String),
    Address(Address),
    Service(String),
    Pool(String),
    Peer(String),
    /// The operator's own CiliumEgressGatewayPolicy for the address.
    Policy(Address),
    /// The status of a node's VipNode.
    Requests(String),
    /// The Services that wait for an address.
    WaitingServices,
    Rebalance,
    Drill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    /// Anything about a control-plane or egress address that cannot wait.
    First,
    /// Failover and labels.
    Urgent,
    /// Finishing what has been begun.
    Normal,
    /// New allocations.
    Low,
}

#[derive(Default)]
pub struct Queue {
    /// The addresses that have [`Priority::First`] for all but routine work.
    pub first: BTreeSet<Address>,
    order: BTreeMap<(Priority, u64), Key>,
    places: BTreeMap<Key, (Priority, u64)>,
    serial: u64,
    busy: BTreeSet<Key>,
    timers: Timers<Key>,
}

impl Queue {
    pub fn push(&mut self, key: Key, priority: Priority) {
        let goes_first = matches!(&key, Key::Address(address) if self.first.contains(address));
        let priority = match priority {
            // A look at hundreds of egress addresses must not delay a failover.
            Priority::Low if goes_first => Priority::Normal,
            _ if goes_first => Priority::First,
            _ => priority,
        };
        if let Some(place) = self.places.get(&key) {
            if place.0 <= priority {
                return;
            }
            self.order.remove(place);
        }
        self.serial += 1;
        self.places.insert(key.clone(), (priority, self.serial));
        self.order.insert((priority, self.serial), key);
    }

    pub fn push_all<'a, T: Clone + 'a>(
        &mut self,
        key: fn(T) -> Key,
        names: impl IntoIterator<Item = &'a T>,
        priority: Priority,
    ) {
        for name in names {
            self.push(key(name.clone()), priority);
        }
    }

    pub fn push_at(&mut self, key: Key, at: Time) {
        self.timers.no_later_than(key, at);
    }

    pub fn pop(&mut self, now: Time) -> Option<Key> {
        while let Some(key) = self.timers.pop_due(now) {
            let priority =
                if matches!(key, Key::Service(_)) { Priority::Normal } else { Priority::Urgent };
            self.push(key, priority);
        }
        loop {
            let first = self.order.first_entry()?;
            let most = match first.key().0 {
                Priority::First => MOST_FIRST_CALLS,
                Priority::Urgent => MOST_URGENT_CALLS,
                Priority::Normal | Priority::Low => MOST_CALLS,
            };
            if self.busy.len() >= most {
                return None;
            }
            let key = first.remove();
            self.places.remove(&key);
            // A busy key is looked at again when its reply comes.
            if !self.busy.contains(&key) {
                return Some(key);
            }
        }
    }

    pub fn set_busy(&mut self, key: &Key, busy: bool) {
        if busy {
            self.busy.insert(key.clone());
        } else {
            self.busy.remove(key);
        }
    }

    pub fn clear(&mut self) {
        self.order.clear();
        self.places.clear();
    }

    pub fn has_backlog(&self) -> bool {
        !self.order.is_empty() || self.busy.len() > 2
    }

    pub fn is_idle(&self) -> bool {
        self.order.is_empty() && self.busy.is_empty()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routine_work_on_an_egress_address_comes_after_failovers_and_before_allocations() {
        let addresses = ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"];
        let [moving_egress, moving, idle_egress, new] = addresses.map(|text| text.parse().unwrap());
        let mut queue = Queue { first: [moving_egress, idle_egress].into(), ..Queue::default() };
        queue.push(Key::Address(new), Priority::Low);
        queue.push(Key::Address(idle_egress), Priority::Low);
        queue.push(Key::Address(moving), Priority::Urgent);
        queue.push(Key::Address(moving_egress), Priority::Normal);
        for address in [moving_egress, moving, idle_egress, new] {
            assert_eq!(queue.pop(Time::ZERO), Some(Key::Address(address)));
        }
    }
}
