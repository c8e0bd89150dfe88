//! Finds out whether the packets that this node passes reach each other node, and come back.
//!
//! A trial meets the firewalls of both nodes, and the switch between them, as a client's packet would.
//! It also shows that the other node has the plan.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::{Address, Mac};

use crate::model::connections::Hop;

/// The wait for a trial doubles with each miss.
const FIRST_WAIT: Duration = Duration::from_millis(25);
const MOST_MISSES: u32 = 6;
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
/// With many addresses and nodes, each is tried less often.
const PAUSE_PER_PATH: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    /// The node may not have the plan yet, and would then reset what it gets.
    Untried,
    /// The same, but the node may have flows already.
    Presumed,
    Proven,
    Unreached,
}

struct Path {
    hop: Hop,
    reach: Reach,
    misses: u32,
}

#[derive(Default)]
pub struct Trials {
    paths: BTreeMap<Address, BTreeMap<String, Path>>,
    count: u32,
    timers: Timers<(Address, String)>,
}

/// A trial to send, and whether its node has just become [`Reach::Unreached`].
pub struct Due {
    pub address: Address,
    pub hop: Hop,
    pub has_failed: bool,
}

impl Trials {
    /// From now on the address tries exactly these nodes. A new one begins with the given reach.
    pub fn keep(&mut self, address: Address, nodes: Vec<(&str, Hop, Reach)>, now: Time) {
        let mut old = self.paths.remove(&address).unwrap_or_default();
        self.count = self.count + nodes.len() as u32 - old.len() as u32;
        for (node, hop, reach) in nodes {
            let path = old.remove(node).unwrap_or_else(|| {
                self.timers.set((address, node.into()), now);
                Path { hop, reach, misses: 0 }
            });
            self.paths.entry(address).or_default().insert(node.into(), Path { hop, ..path });
        }
        for node in old.into_keys() {
            self.timers.cancel(&(address, node));
        }
    }

    /// A node that is not tried is presumed to be reached.
    pub fn reach(&self, address: Address, node: &str) -> Reach {
        self.paths
            .get(&address)
            .and_then(|paths| paths.get(node))
            .map_or(Reach::Presumed, |path| path.reach)
    }

    pub fn unreached(&self) -> impl Iterator<Item = (Address, &String)> {
        self.paths.iter().flat_map(|(address, paths)| {
            paths
                .iter()
                .filter(|(_, path)| path.reach == Reach::Unreached)
                .map(|(node, _)| (*address, node))
        })
    }

    /// A trial has come back. Returns whether that is news.
    pub fn returned(&mut self, address: Address, from: Mac, now: Time) -> bool {
        let pause = self.pause();
        let mut paths = self.paths.get_mut(&address).into_iter().flatten();
        let Some((node, path)) = paths.find(|(_, path)| path.hop.mac == from) else { return false };
        path.misses = 0;
        self.timers.set((address, node.clone()), now + pause);
        std::mem::replace(&mut path.reach, Reach::Proven) != Reach::Proven
    }

    pub fn hasten(&mut self, now: Time) {
        for (address, paths) in &mut self.paths {
            for (node, path) in paths.iter_mut().filter(|(_, path)| path.misses > 0) {
                path.misses = 0;
                self.timers.set((*address, node.clone()), now);
            }
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }

    pub fn poll(&mut self, now: Time) -> Option<Due> {
        let pause = self.pause();
        let (address, node) = self.timers.pop_due(now)?;
        let path = self.paths.get_mut(&address)?.get_mut(&node)?;
        let has_failed = path.misses == MOST_MISSES && path.reach != Reach::Unreached;
        if path.misses < MOST_MISSES {
            self.timers.set((address, node), now + FIRST_WAIT * (1 << path.misses));
            path.misses += 1;
        } else {
            self.timers.set((address, node), now + pause);
            path.reach = Reach::Unreached;
        }
        Some(Due { address, hop: path.hop, has_failed })
    }

    fn pause(&self) -> Duration {
        SHORTEST_PAUSE.max(PAUSE_PER_PATH * self.count)
    }
}
