//! What all reconcilers share and may change. The cache is not part of it: they get that only to
//! read.

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::{Calendar, Time};

use super::events::Events;
use super::queue::{Key, Priority, Queue};
use crate::cache::Cache;
use crate::cilium::Refusals;
use crate::dhcp::DhcpRequests;
use crate::dns::Lookups;
use crate::ipam::Facts;
use crate::ipam::history::Histories;
use crate::ipam::shared::SharedAddresses;
use crate::node_health::NodeHealth;
use crate::plans::Plans;
use crate::probe_ahead::ProbeAhead;

/// A pool's counts change with every Service, so its status is written no more often than this.
pub const POOL_STATUS: Duration = Duration::from_secs(1);
/// Changes that may help a waiting Service come in bursts, and are gathered for this long.
const GATHER: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Context {
    pub now: Time,
    pub calendar: Calendar,
    pub safeguards: Safeguards,
    /// This replica is the leader. The other one only confirms stand-ins and repairs CiliumNodes.
    pub leading: bool,
    pub plans: Plans,
    pub health: NodeHealth,
    pub histories: Histories,
    pub shared: SharedAddresses,
    pub dhcp: DhcpRequests,
    pub lookups: Lookups,
    pub probe_ahead: ProbeAhead,
    pub refusals: Refusals,
    pub queue: Queue,
    pub events: Events,
    serial: u64,
}

impl Context {
    /// `first_serial` should differ between replicas.
    pub fn new(calendar: Calendar, safeguards: Safeguards, first_serial: u64) -> Self {
        Self { calendar, safeguards, serial: first_serial, ..Self::default() }
    }

    pub fn facts<'a>(&'a self, cache: &'a Cache) -> Facts<'a> {
        let Self { plans, histories, shared, dhcp, lookups, .. } = self;
        Facts { cache, plans, histories, shared, dhcp, lookups }
    }

    /// A number that makes a name or an annotation unique.
    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    /// The present time, as a condition has it.
    pub fn date(&self) -> String {
        self.calendar.seconds(self.now)
    }

    pub fn queue_after(&mut self, key: Key, delay: Duration) {
        self.queue.push_at(key, self.now + delay);
    }

    /// Something has changed that may give an address to a Service that waits for one.
    pub fn wake_waiting_services(&mut self) {
        self.queue_after(Key::WaitingServices, GATHER);
    }

    /// Queues the addresses that the node holds and that a Cilium policy uses.
    pub fn wake_followed_addresses(&mut self, cache: &Cache, node: &str) {
        for &address in cache.policies.by_address.keys() {
            if self.plans.get(address).is_some_and(|spec| spec.is_holder(node)) {
                self.queue.push(Key::Address(address), Priority::Normal);
            }
        }
    }
}
