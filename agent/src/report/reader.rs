//! Fresh reads of assignments. Unlike the watch, a read is known to be newer than the moment at
//! which it was sent.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::Address;

const MOST_IN_FLIGHT: usize = 16;
/// How long the watch has to bring a plan that another node has mentioned.
const WATCH_BRINGS_PLAN: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Reader {
    /// Reads are made in the order of their times.
    queue: Timers<Address>,
    in_flight: BTreeSet<Address>,
}

impl Reader {
    pub fn read(&mut self, address: Address, at: Time) {
        self.queue.set(address, at);
    }

    /// Reads the assignment at this time, unless a read is on its way.
    pub fn read_once(&mut self, address: Address, at: Time) {
        if !self.in_flight.contains(&address) {
            self.read(address, at);
        }
    }

    /// Reads the assignment unless the watch brings a newer term soon.
    pub fn expect_plan(&mut self, address: Address, now: Time) {
        self.queue.no_later_than(address, now + WATCH_BRINGS_PLAN);
    }

    pub fn cancel(&mut self, address: Address) {
        self.queue.cancel(&address);
    }

    pub fn next(&mut self, now: Time, is_known: impl Fn(&Address) -> bool) -> Option<Address> {
        while self.in_flight.len() < MOST_IN_FLIGHT {
            let address = self.queue.pop_due(now)?;
            if is_known(&address) && self.in_flight.insert(address) {
                return Some(address);
            }
        }
        None
    }

    pub fn answered(&mut self, address: Address) {
        self.in_flight.remove(&address);
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        if self.in_flight.len() < MOST_IN_FLIGHT { self.queue.next() } else { None }
    }
}
