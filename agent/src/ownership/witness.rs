//! Whether a link works: a router or another node on it answers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use super::LinkId;
use super::world::{Peer, Timer, World};

/// How many nodes are asked at a time, besides the routers.
const ASKED: usize = 4;
/// A survey is a few rounds a second apart. After it, a link at rest is left alone.
const SURVEY_ROUNDS: u8 = 3;
const SLOWEST_CALL: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct Witnesses {
    /// Those that have answered, and when they last did.
    known: BTreeMap<Mac, (IpAddr, Time)>,
    /// The addresses whose claims wait for an answer.
    waiting: BTreeSet<Address>,
    /// Calls since the last answer, and the time between the first two.
    calls: u32,
    step: Duration,
    survey: u8,
}

impl Witnesses {
    pub fn any_but(&self, holder: Option<Mac>) -> bool {
        self.known.keys().any(|mac| Some(*mac) != holder)
    }

    /// Finds out who answers, so that their silence means something later.
    pub fn survey(&mut self, link: LinkId, world: &mut World) {
        let Some(ours) = world.links.get(&link) else { return };
        self.known.retain(|mac, (ip, _)| ours.routers.contains(ip) || world.fellows.name(*mac).is_some());
        self.survey = SURVEY_ROUNDS;
        world.timers.no_later_than(Timer::Witness(link), world.now);
    }

    pub fn await_answer(&mut self, link: LinkId, address: Address, step: Duration, world: &mut World) {
        if self.waiting.is_empty() {
            (self.calls, self.step) = (0, step);
            world.after(Timer::Witness(link), Duration::ZERO);
        }
        self.waiting.insert(address);
    }

    pub fn forget(&mut self, address: Address) {
        self.waiting.remove(&address);
    }

    /// Notes a reply to something that this node sent. Returns the addresses that waited for one.
    pub fn answered(&mut self, peer: Peer, from: IpAddr, world: &World) -> BTreeSet<Address> {
        let router = world.links.get(&peer.link).is_some_and(|link| link.routers.contains(&from));
        let Some(own) = (if router || world.fellows.owns(peer.mac, from) {
            Some(from)
        } else {
            world.fellows.own_address(peer.mac, from)
        }) else {
            return BTreeSet::new();
        };
        if router && !self.known.contains_key(&peer.mac) {
            self.known.retain(|_, (ip, _)| *ip != own);
        }
        self.known.insert(peer.mac, (own, world.now));
        std::mem::take(&mut self.waiting)
    }

    pub fn tick(&mut self, link: LinkId, world: &mut World) {
        let Some(ours) = world.links.get(&link) else { return };
        let routers = ours.routers.clone();
        let mut nodes: Vec<_> = world.fellows.neighbours(ours).collect();
        world.random.shuffle(&mut nodes);
        let urgent = !self.waiting.is_empty();
        if urgent {
            nodes.sort_by_key(|(_, mac)| std::cmp::Reverse(self.known.get(mac).map(|known| known.1)));
        } else if self.survey == 0 {
            return;
        } else {
            nodes.retain(|(_, mac)| !self.known.contains_key(mac) && self.known.len() <= ASKED);
        }
        // Echo comes first, because a switch may count ARP. It goes by unicast, because a switch may answer a broadcast.
        let by_arp = if urgent { self.calls % 4 == 1 } else { self.survey == 1 };
        let known_routers = self.known.iter().filter(|(_, (ip, _))| urgent && routers.contains(ip));
        for (ip, mac) in known_routers.map(|(mac, (ip, _))| (*ip, *mac)).chain(nodes.into_iter().take(ASKED)) {
            world.echo(Peer { link, mac }, ip);
            if by_arp {
                let _ = world.solicit(Peer { link, mac }, ip);
            }
        }
        for router in routers.into_iter().take(ASKED) {
            // A router that has stopped answering may have been replaced.
            if !self.known.values().any(|(ip, _)| *ip == router) || (urgent && self.calls % 8 == 7) {
                let _ = world.solicit(Peer::everyone(link), router);
            }
        }
        let delay = if urgent {
            self.calls = self.calls.wrapping_add(1);
            (self.step * self.calls.clamp(1, 200)).min(SLOWEST_CALL)
        } else {
            self.survey -= 1;
            Duration::from_secs(1)
        };
        world.after(Timer::Witness(link), delay);
    }
}
