//! Standbys ping the holder of a routed address, so that its label leaves a dead node without waiting for a Lease.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::Address;

use crate::model::action::{Action, Outbox};

/// A router's replies show that this node's own network works. Two are required, because the first may predate the
/// failure of this node's link.
const ROUTER_REPLIES: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PingKey {
    /// The holder's own address.
    pub holder: IpAddr,
    pub interval: Duration,
    pub timeout: Duration,
}

#[derive(Default)]
struct PingMonitor {
    addresses: BTreeSet<Address>,
    /// The pings since the holder's last reply. Absent until there has been one, because a firewall may drop them all.
    unanswered: Option<u32>,
    /// The routers' replies since the holder fell silent.
    router_replies: u8,
    awaits_router: bool,
}

impl PingMonitor {
    fn holder_is_down(&self) -> bool {
        self.router_replies >= ROUTER_REPLIES
    }
}

#[derive(Default)]
pub struct PingMonitors {
    monitors: BTreeMap<PingKey, PingMonitor>,
    pub timers: Timers<PingKey>,
}

impl PingMonitors {
    /// Moves the address from one monitor to another.
    pub fn subscribe(&mut self, address: Address, old: Option<PingKey>, new: Option<PingKey>, now: Time) {
        if let Some(monitor) = old.filter(|_| old != new).and_then(|old| self.monitors.get_mut(&old)) {
            monitor.addresses.remove(&address);
        }
        if let Some(key) = new
            && self.monitors.entry(key).or_default().addresses.insert(address)
        {
            self.timers.no_later_than(key, now + key.interval);
        }
    }

    pub fn holder_is_down(&self, key: PingKey) -> bool {
        self.monitors.get(&key).is_some_and(PingMonitor::holder_is_down)
    }

    pub fn handle_timeout(&mut self, key: PingKey, routers: impl Iterator<Item = IpAddr>, now: Time, out: &mut Outbox) {
        let Some(monitor) = self.monitors.get_mut(&key).filter(|monitor| !monitor.addresses.is_empty()) else {
            self.monitors.remove(&key);
            return;
        };
        // Silence is counted in pings that were really sent, so a pause of this process is not taken for one.
        let is_silent = monitor.unanswered.is_some_and(|count| key.interval.saturating_mul(count) >= key.timeout);
        monitor.awaits_router = is_silent && !monitor.holder_is_down();
        monitor.unanswered = monitor.unanswered.map(|count| count.saturating_add(1));
        out.push_back(Action::Ping(key.holder));
        if monitor.awaits_router {
            out.extend(routers.map(Action::Ping));
        }
        self.timers.set(key, now + key.interval);
    }

    /// Returns the addresses whose holder has just been found down, or has come back.
    pub fn handle_reply(&mut self, from: IpAddr, is_router: bool) -> Vec<Address> {
        let mut affected = Vec::new();
        for (key, monitor) in &mut self.monitors {
            let was_down = monitor.holder_is_down();
            if key.holder == from {
                monitor.unanswered = Some(0);
                monitor.router_replies = 0;
                monitor.awaits_router = false;
            } else if is_router && std::mem::take(&mut monitor.awaits_router) {
                monitor.router_replies += 1;
            }
            if monitor.holder_is_down() != was_down {
                affected.extend(&monitor.addresses);
            }
        }
        affected
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_is_down_only_if_it_once_answered_and_a_router_has_answered_twice_since_its_timeout() {
        let (holder, router) = ("192.0.2.1".parse().unwrap(), "192.0.2.254".parse().unwrap());
        let key = PingKey { holder, interval: Duration::from_millis(100), timeout: Duration::from_millis(250) };
        // Each letter is one round of pings, and says who replies to it: the holder, the router or nobody.
        for (replies, down) in [
            ("hrrrrr", true),
            ("hrrrr", false),
            ("rrrrrrrr", false),
            ("h-------", false),
            ("h---r--r", true),
            ("hrrrrrh", false),
        ] {
            let mut monitors = PingMonitors::default();
            monitors.subscribe("198.18.0.1".parse().unwrap(), None, Some(key), Time::ZERO);
            for reply in replies.chars() {
                monitors.handle_timeout(key, [router].into_iter(), Time::ZERO, &mut Outbox::new());
                if reply != '-' {
                    monitors.handle_reply(if reply == 'h' { holder } else { router }, reply == 'r');
                }
            }
            assert_eq!(monitors.holder_is_down(key), down, "{replies}");
        }
    }
}
