//! What all reconcilers share.

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::{Calendar, Time};
use holdfast_crds::{Address, Problem};

use super::events::Events;
use super::queue::{Key, Priority, Queue};
use crate::cache::Cache;

/// A pool's counts change with every Service, so its status is written no more often than this.
pub const POOL_STATUS: Duration = Duration::from_secs(1);
/// Changes that may help a waiting Service come in bursts, and are gathered for this long.
const GATHER: Duration = Duration::from_millis(20);

pub struct Context {
    pub now: Time,
    pub calendar: Calendar,
    pub safeguards: Safeguards,
    /// This replica is the leader. The other one only confirms stand-ins and repairs CiliumNodes.
    pub leading: bool,
    pub cache: Cache,
    pub queue: Queue,
    pub events: Events,
    serial: u64,
}

impl Context {
    /// `first_serial` should differ between replicas.
    pub fn new(cache: Cache, calendar: Calendar, safeguards: Safeguards, first_serial: u64) -> Self {
        Self {
            now: Time::ZERO,
            calendar,
            safeguards,
            leading: false,
            cache,
            queue: Queue::default(),
            events: Events::default(),
            serial: first_serial,
        }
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
    pub fn wake_followed_addresses(&mut self, node: &str) {
        for &address in self.cache.policies.by_address.keys() {
            if self.cache.assignments.spec(address).is_some_and(|spec| spec.is_holder(node)) {
                self.queue.push(Key::Address(address), Priority::Normal);
            }
        }
    }

    /// Records an Event on an assignment and on each of its Services.
    pub fn tell_of(&mut self, address: Address, warning: bool, news: Problem) {
        self.events.about_address(&self.cache, address, warning, news);
    }
}
