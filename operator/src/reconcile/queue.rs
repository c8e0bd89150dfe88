//! The work queue: what needs to be reconciled, and in which order. A key has at most one call on
//! its way.
//!
//! Namespaces take turns, and each one's work is done in the order of its priorities. Work that
//! belongs to no namespace is done once all that comes before it has been.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::fair::{CLUSTER, FairQueue, tenant_of};
use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::Address;

/// Calls on their way at one time. Urgent work has room of its own above the rest.
const MOST_CALLS: usize = 24;
const MOST_URGENT_CALLS: usize = 40;
const MOST_FIRST_CALLS: usize = 56;
/// The further room for namespaces that have no call on its way.
const MOST_LONE_CALLS: usize = 8;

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
    /// Those of one namespace, which had to pause.
    WaitingIn(String),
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

impl Priority {
    fn most_calls(self) -> usize {
        match self {
            Self::First => MOST_FIRST_CALLS,
            Self::Urgent => MOST_URGENT_CALLS,
            Self::Normal | Self::Low => MOST_CALLS,
        }
    }
}

/// A priority, and a number that rises with each push.
type Place = (Priority, u64);

#[derive(Default)]
pub struct Queue {
    /// The addresses that have [`Priority::First`] for all but routine work.
    pub first: BTreeSet<Address>,
    /// The namespace of each address's first Service, or of the last that it had.
    tenants: BTreeMap<Address, String>,
    /// The namespace whose key is being reconciled. What that key waits for, such as the write of a
    /// Node, is done in this namespace's turns.
    working_for: String,
    order: BTreeMap<Place, Key>,
    /// A key has a place for each tenant that waits for it.
    places: BTreeMap<Key, Vec<(String, Place)>>,
    turns: FairQueue<Place>,
    serial: u64,
    /// The keys that have a call on its way, each with the tenant in whose turn it was made.
    busy: BTreeMap<Key, String>,
    timers: Timers<Key>,
}

impl Queue {
    pub fn set_owner(&mut self, address: Address, service: &str) {
        self.tenants.insert(address, tenant_of(service).into());
    }

    pub fn forget(&mut self, address: Address) {
        self.first.remove(&address);
        self.tenants.remove(&address);
    }

    fn tenant<'a>(&'a self, key: &'a Key) -> &'a str {
        match key {
            Key::Service(service) => tenant_of(service),
            Key::WaitingIn(namespace) => namespace,
            Key::Address(address) if self.first.contains(address) => CLUSTER,
            Key::Address(address) => self.tenants.get(address).map_or(CLUSTER, String::as_str),
            _ => &self.working_for,
        }
    }

    pub fn push(&mut self, key: Key, priority: Priority) {
        let goes_first = matches!(&key, Key::Address(address) if self.first.contains(address));
        let priority = match priority {
            // A look at hundreds of egress addresses must not delay a failover.
            Priority::Low if goes_first => Priority::Normal,
            _ if goes_first => Priority::First,
            _ => priority,
        };
        let tenant = self.tenant(&key).to_owned();
        let places = self.places.entry(key.clone()).or_default();
        if let Some(index) = places.iter().position(|(other, _)| *other == tenant) {
            if places[index].1.0 <= priority {
                return;
            }
            let (_, place) = places.swap_remove(index);
            self.order.remove(&place);
            self.turns.remove(&tenant, &place);
        }
        self.serial += 1;
        let place = (priority, self.serial);
        if tenant != CLUSTER {
            self.turns.insert(&tenant, place);
        }
        places.push((tenant, place));
        self.order.insert(place, key);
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
        self.working_for.clear();
        while let Some(key) = self.timers.pop_due(now) {
            let priority =
                if matches!(key, Key::Service(_)) { Priority::Normal } else { Priority::Urgent };
            self.push(key, priority);
        }
        loop {
            let (tenant, place) = self.next_place()?;
            let key = self.order.remove(&place)?;
            for (tenant, place) in self.places.remove(&key).unwrap_or_default() {
                self.order.remove(&place);
                self.turns.remove(&tenant, &place);
            }
            // A busy key is looked at again when its reply comes.
            if !self.busy.contains_key(&key) {
                self.working_for = tenant;
                return Some(key);
            }
        }
    }

    fn next_place(&mut self) -> Option<(String, Place)> {
        let (&first, key) = self.order.first_key_value()?;
        let calls = self.busy.len();
        let is_clusters = |(tenant, place): &(String, Place)| tenant == CLUSTER && *place == first;
        if self.places.get(key)?.iter().any(is_clusters) && calls < first.0.most_calls() {
            return Some((CLUSTER.into(), first));
        }
        self.turns.pop_if(|tenant, (priority, _)| {
            calls < priority.most_calls()
                || (calls < MOST_URGENT_CALLS + MOST_LONE_CALLS
                    && self.busy.values().all(|other| other != tenant))
        })
    }

    pub fn set_busy(&mut self, key: &Key, busy: bool) {
        if busy {
            self.busy.insert(key.clone(), self.tenant(key).into());
        } else {
            self.busy.remove(key);
        }
        self.working_for.clear();
    }

    pub fn clear(&mut self) {
        self.order.clear();
        self.places.clear();
        self.turns = FairQueue::default();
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

    fn service(key: &str) -> Key {
        Key::Service(key.into())
    }

    /// A namespace has urgent work for a thousand Services, and as many calls as it may have.
    fn crowded() -> Queue {
        let mut queue = Queue::default();
        for number in 0..1000 {
            queue.push(service(&format!("noisy/s{number}")), Priority::Urgent);
        }
        while let Some(key) = queue.pop(Time::ZERO) {
            queue.set_busy(&key, true);
        }
        assert_eq!(queue.busy.len(), MOST_URGENT_CALLS);
        queue
    }

    #[test]
    fn a_backlog_in_one_namespace_delays_neither_anothers_work_nor_what_that_waits_for() {
        let mut queue = crowded();
        let address = "192.0.2.1".parse().unwrap();
        let node = Key::Node("n1".into());
        queue.set_owner(address, "quiet/web");
        queue.push(node.clone(), Priority::Urgent);
        queue.push(service("quiet/web"), Priority::Low);
        queue.push(Key::Address(address), Priority::Normal);
        assert_eq!(queue.pop(Time::ZERO), Some(Key::Address(address)));
        queue.push(node.clone(), Priority::Urgent);
        assert_eq!(queue.pop(Time::ZERO), Some(node.clone()));
        queue.set_busy(&node, true);
        assert_eq!(queue.pop(Time::ZERO), None);
        queue.set_busy(&node, false);
        assert_eq!(queue.pop(Time::ZERO), Some(service("quiet/web")));
        assert!(!queue.places.contains_key(&node));
    }

    #[test]
    fn the_clusters_routine_work_waits_for_all_that_was_queued_before_it() {
        let mut queue = Queue::default();
        let ownerless = Key::Address("192.0.2.1".parse().unwrap());
        let [a1, a2, b1, b2] = ["a/1", "a/2", "b/1", "b/2"].map(service);
        for key in [&a1, &a2, &b1, &ownerless, &b2] {
            queue.push(key.clone(), Priority::Low);
        }
        let order: Vec<_> = std::iter::from_fn(|| queue.pop(Time::ZERO)).collect();
        assert_eq!(order, [a1, b1, a2, ownerless, b2]);
    }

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
