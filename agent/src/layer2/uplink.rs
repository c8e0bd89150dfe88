//! This node's own link works if a witness answers. A witness is a router or another node on the
//! link.

use std::cmp::Reverse;
use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::reach::Reach;
use holdfast_crds::{Address, Mac};

use super::monitor::Reply;
use super::reach::LinkReach;
use super::sender::{Neighbour, Sender};
use crate::model::env::Env;
use crate::model::network::LinkId;

/// How many nodes are asked at a time, and how many routers.
const MOST_ASKED: usize = 4;
/// A search finds out which nodes answer, so that their silence means something later.
const SEARCH_ROUNDS: u8 = 3;
const BETWEEN_SEARCH_ROUNDS: Duration = Duration::from_secs(1);
/// While a claim waits, the witnesses are asked less and less often, but at least this often.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// The links on which this node has a part in some address.
#[derive(Default)]
pub struct Uplinks {
    links: BTreeMap<LinkId, Uplink>,
    pub timers: Timers<LinkId>,
    /// When each link's routers and silent nodes are asked next.
    pub reach_timers: Timers<LinkId>,
}

#[derive(Default)]
struct Uplink {
    /// The witnesses that have answered, each with its own address and when it last did.
    witnesses: BTreeMap<Mac, (IpAddr, Time)>,
    /// The addresses whose claims wait for an answer.
    waiting: BTreeSet<Address>,
    /// The rounds of asking since the first of them began to wait, and the pause after the first
    /// round.
    rounds: u32,
    first_pause: Duration,
    search_rounds_left: u8,
    reach: LinkReach,
}

impl Uplinks {
    pub fn in_use(&self) -> impl Iterator<Item = LinkId> {
        self.links.keys().copied()
    }

    pub fn use_link(&mut self, link: LinkId, env: &Env) {
        if let Entry::Vacant(unused) = self.links.entry(link) {
            unused.insert(Uplink::default());
            self.find_witnesses(|other| other == link, env);
        }
    }

    /// Forgets the links that are gone, and searches the chosen ones for witnesses again.
    pub fn find_witnesses(&mut self, is_chosen: impl Fn(LinkId) -> bool, env: &Env) {
        self.links.retain(|&link, uplink| {
            let Some(ours) = env.network.links.get(&link) else { return false };
            if is_chosen(link) {
                uplink.witnesses.retain(|mac, (ip, _)| {
                    ours.routers.contains(ip) || env.peer_nodes.name(*mac).is_some()
                });
                uplink.search_rounds_left = SEARCH_ROUNDS;
                self.timers.no_later_than(link, env.now);
                if !self.reach_timers.contains(&link) {
                    self.reach_timers.set(link, env.now);
                }
            }
            true
        });
    }

    /// Whether any host but the address's holder has ever answered on the link.
    pub fn has_witness(&self, link: LinkId, holder: Option<Mac>) -> bool {
        self.links
            .get(&link)
            .is_some_and(|uplink| uplink.witnesses.keys().any(|mac| Some(*mac) != holder))
    }

    pub fn wait_for_witness(
        &mut self,
        link: LinkId,
        address: Address,
        first_pause: Duration,
        now: Time,
    ) {
        let uplink = self.links.entry(link).or_default();
        if uplink.waiting.is_empty() {
            uplink.rounds = 0;
            uplink.first_pause = first_pause;
            self.timers.set(link, now);
        }
        uplink.waiting.insert(address);
    }

    pub fn stop_waiting(&mut self, link: LinkId, address: Address) {
        if let Some(uplink) = self.links.get_mut(&link) {
            uplink.waiting.remove(&address);
        }
    }

    /// A monitor has found the node silent. `subject` is an address to ask it about.
    pub fn note_silence(&mut self, node: Neighbour, subject: Address, now: Time) {
        let uplink = self.links.get_mut(&node.link);
        if uplink.is_some_and(|uplink| uplink.reach.note_silence(node.mac, subject)) {
            self.reach_timers.set(node.link, now);
        }
    }

    pub fn is_silent(&self, node: Neighbour) -> bool {
        self.links.get(&node.link).is_some_and(|uplink| uplink.reach.is_silent(node.mac))
    }

    pub fn reach(&self, env: &Env) -> Vec<Reach> {
        let report = |(id, uplink): (&LinkId, &Uplink)| {
            uplink.reach.report(env.network.links.get(id).filter(|link| link.carrier)?)
        };
        self.links.iter().filter_map(report).collect()
    }

    pub fn check_reach(&mut self, link: LinkId, net: &mut Sender) {
        if let Some((uplink, ours)) =
            self.links.get_mut(&link).zip(net.env.network.links.get(&link))
        {
            self.reach_timers.set(link, uplink.reach.ask(link, ours, net));
        }
    }

    /// Takes a reply to something that this node sent. Returns whether it is from a router that has
    /// been away.
    pub fn note_reach(&mut self, from: Neighbour, reply: Reply, net: &mut Sender) -> bool {
        let Some(Uplink { reach, .. }) = self.links.get_mut(&from.link) else { return false };
        let env = net.env;
        let (Reply::Ping(Address(ip)) | Reply::Agent(Address(ip)) | Reply::Arp(Address(ip))) =
            reply;
        if env.network.links.get(&from.link).is_some_and(|link| link.routers.contains(&ip)) {
            // A router with a virtual MAC answers pings from its real one.
            if matches!(reply, Reply::Arp(_)) {
                net.routers.insert((from.link, ip), from.mac);
            }
            return reach.hear_router(ip);
        }
        if env.peer_nodes.name(from.mac).is_some() {
            reach.hear_node(from.mac, matches!(reply, Reply::Arp(_)));
        }
        false
    }

    /// Takes a reply from the address `ip` to something that this node sent. Returns the addresses
    /// that waited for one.
    pub fn handle_reply(&mut self, from: Neighbour, ip: IpAddr, env: &Env) -> BTreeSet<Address> {
        let is_router =
            env.network.links.get(&from.link).is_some_and(|link| link.routers.contains(&ip));
        let own = if is_router || env.peer_nodes.owns(from.mac, ip) {
            Some(ip)
        } else {
            env.peer_nodes.own_address(from.mac, ip)
        };
        let (Some(own), Some(uplink)) = (own, self.links.get_mut(&from.link)) else {
            return BTreeSet::new();
        };
        if is_router && !uplink.witnesses.contains_key(&from.mac) {
            // The router has another MAC now.
            uplink.witnesses.retain(|_, (ip, _)| *ip != own);
        }
        uplink.witnesses.insert(from.mac, (own, env.now));
        std::mem::take(&mut uplink.waiting)
    }

    pub fn handle_timeout(&mut self, link: LinkId, net: &mut Sender) {
        if let Some(pause) = self.links.get_mut(&link).and_then(|uplink| uplink.ask(link, net)) {
            self.timers.set(link, net.env.now + pause);
        }
    }
}

impl Uplink {
    /// Asks for one round. Returns the pause before the next, if there is one.
    fn ask(&mut self, link: LinkId, net: &mut Sender) -> Option<Duration> {
        let env = net.env;
        let ours = env.network.links.get(&link)?;
        let mut nodes: Vec<_> = env.peer_nodes.neighbours(ours).collect();
        net.random.shuffle(&mut nodes);
        let claim_waits = !self.waiting.is_empty();
        let mut asked = Vec::new();
        if claim_waits {
            nodes.sort_by_key(|(_, mac)| {
                Reverse(self.witnesses.get(mac).map(|(_, answered)| *answered))
            });
            let routers = self.witnesses.iter().filter(|(_, (ip, _))| ours.routers.contains(ip));
            asked.extend(routers.map(|(mac, (ip, _))| (*ip, *mac)));
        } else if self.search_rounds_left == 0 {
            return None;
        } else {
            nodes.retain(|(_, mac)| {
                !self.witnesses.contains_key(mac) && self.witnesses.len() <= MOST_ASKED
            });
        }
        asked.extend(nodes.into_iter().take(MOST_ASKED));

        // Pings come first, because a switch may limit ARP. ARP goes by unicast, because a switch
        // may answer a broadcast.
        let also_by_arp =
            if claim_waits { self.rounds % 4 == 1 } else { self.search_rounds_left == 1 };
        for (ip, mac) in asked {
            net.ping(Neighbour { link, mac }, ip);
            if also_by_arp {
                let _ = net.solicit(Neighbour { link, mac }, ip);
            }
        }
        for &router in ours.routers.iter().take(MOST_ASKED) {
            // A router that has stopped answering may have been replaced by one with another MAC.
            let is_known = self.witnesses.values().any(|(ip, _)| *ip == router);
            if claim_waits && (!is_known || self.rounds % 8 == 7) {
                let _ = net.solicit(Neighbour::broadcast(link), router);
            }
        }
        if claim_waits {
            self.rounds = self.rounds.wrapping_add(1);
            Some((self.first_pause * self.rounds.clamp(1, 200)).min(LONGEST_PAUSE))
        } else {
            self.search_rounds_left -= 1;
            Some(BETWEEN_SEARCH_ROUNDS)
        }
    }
}
