//! Who answers this node on a link: which routers, which nodes have fallen silent, and whether
//! anything does. The operator compares these reports, to tell which node is cut off.
//!
//! At rest this costs one unicast ping a second for each router.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::ops::Bound;
use std::time::Duration;

use holdfast_cluster::time::{Time, next_beat};
use holdfast_crds::reach::Reach;
use holdfast_crds::report::LIMIT;
use holdfast_crds::{Address, Link, Mac};

use super::sender::{Neighbour, Sender};

use crate::model::frame::{Body, Notice};
use crate::model::network::LinkId;

const BETWEEN_ROUNDS: Duration = Duration::from_secs(1);
/// The pause while an answer is overdue, and has not been given up.
const BETWEEN_QUICK_ROUNDS: Duration = Duration::from_millis(500);
/// After this many rounds with no answer a router is silent, or this node is isolated.
const ROUNDS_TO_SILENCE: u32 = 6;
/// A router that has missed this many rounds may have missed announcements too.
const ROUNDS_TO_REMIND: u32 = 3;
/// What has fallen silent is asked by ARP or NDP in one round of this many.
const RARELY: u32 = 8;
/// How many routers are asked in a round, how many silent nodes, and how many other nodes.
const MOST_ASKED: usize = 4;

#[derive(Default)]
pub struct LinkReach {
    routers: BTreeMap<IpAddr, Router>,
    silent: BTreeMap<Mac, SilentNode>,
    last_asked: Option<Mac>,
    /// The rounds since any router or node has answered.
    unanswered: u32,
    rounds: u32,
    /// The silent nodes have been asked by ARP or NDP in this round.
    has_solicited: bool,
}

#[derive(Default)]
struct Router {
    /// The rounds since its last answer.
    unanswered: u32,
    has_answered: bool,
}

struct SilentNode {
    /// The address about which its agent is asked.
    subject: Address,
    /// It is known whether anything else answers. Until then the silence is not reported, because
    /// the operator would blame the wrong node.
    is_witnessed: bool,
}

impl LinkReach {
    /// Returns whether that is news.
    pub fn note_silence(&mut self, mac: Mac, subject: Address) -> bool {
        let is_news = !self.silent.contains_key(&mac);
        self.silent.entry(mac).or_insert(SilentNode { subject, is_witnessed: false });
        is_news
    }

    pub fn is_silent(&self, mac: Mac) -> bool {
        self.silent.contains_key(&mac)
    }

    /// A router has answered. Returns whether it has been away.
    pub fn hear_router(&mut self, ip: IpAddr) -> bool {
        let router = self.routers.entry(ip).or_default();
        router.has_answered = true;
        let was_away = std::mem::take(&mut router.unanswered) >= ROUNDS_TO_REMIND;
        self.hear_anything();
        was_away
    }

    /// A node has answered. A switch may answer ARP for a dead node, but not a unicast request.
    pub fn hear_node(&mut self, mac: Mac, by_arp: bool) {
        if !by_arp || self.has_solicited || !self.is_silent(mac) {
            self.silent.remove(&mac);
            self.hear_anything();
        }
    }

    fn hear_anything(&mut self) {
        // While this node was isolated, the others' silence said nothing about them.
        if std::mem::take(&mut self.unanswered) > ROUNDS_TO_SILENCE {
            self.silent.clear();
        }
        for node in self.silent.values_mut() {
            node.is_witnessed = true;
        }
    }

    /// There is no report until the routers have had their time to answer.
    pub fn report(&self, link: &Link) -> Option<Reach> {
        let isolated = self.unanswered > ROUNDS_TO_SILENCE;
        let mut reach = Reach { link: link.name.clone(), isolated, ..Reach::default() };
        for (&ip, router) in &self.routers {
            if router.unanswered > ROUNDS_TO_SILENCE {
                reach.silent_routers.push(ip);
            } else if router.has_answered {
                reach.answering_routers.push(ip);
            }
        }
        let silent = self.silent.iter().filter(|(_, node)| node.is_witnessed || isolated);
        reach.silent_macs = silent.map(|(mac, _)| *mac).take(LIMIT).collect();
        let judged = reach.silent_routers.len() + reach.answering_routers.len();
        (self.rounds > 2 * ROUNDS_TO_SILENCE || (self.rounds > 0 && judged == self.routers.len()))
            .then_some(reach)
    }

    /// Asks for one round, and returns the time of the next.
    pub fn ask(&mut self, link: LinkId, ours: &Link, net: &mut Sender) -> Time {
        let env = net.env;
        self.silent.retain(|mac, _| env.peer_nodes.name(*mac).is_some());
        if !ours.carrier {
            *self = Self::default();
            return next_beat(env.now, BETWEEN_ROUNDS);
        }
        self.rounds = self.rounds.wrapping_add(1);
        self.ask_routers(link, ours, net);
        self.ask_silent_nodes(link, net);
        let awaits_witness = self.silent.values().any(|node| !node.is_witnessed);
        let asks_nodes = self.unanswered > 0 || (awaits_witness && self.routers.is_empty());
        let has_neighbours = env.peer_nodes.neighbours(ours).next().is_some();
        if asks_nodes {
            self.ask_other_nodes(link, ours, net);
        }
        let can_be_answered = has_neighbours || !self.routers.is_empty() || !self.silent.is_empty();
        self.unanswered = if can_be_answered { self.unanswered.saturating_add(1) } else { 0 };
        let is_overdue = |unanswered: u32| (2..=ROUNDS_TO_SILENCE).contains(&unanswered);
        let is_quick = self.routers.values().any(|router| is_overdue(router.unanswered))
            || (awaits_witness && self.unanswered <= ROUNDS_TO_SILENCE);
        next_beat(env.now, if is_quick { BETWEEN_QUICK_ROUNDS } else { BETWEEN_ROUNDS })
    }

    fn ask_routers(&mut self, link: LinkId, ours: &Link, net: &mut Sender) {
        // NDP needs a source. ARP can do without.
        let can_ask = |ip: &&IpAddr| ip.is_ipv4() || ours.own_address(**ip).is_some();
        let asked: Vec<_> = ours.routers.iter().filter(can_ask).take(MOST_ASKED).copied().collect();
        self.routers.retain(|ip, _| asked.contains(ip));
        net.routers.retain(|(on, ip), _| *on != link || ours.routers.contains(ip));
        for ip in asked {
            let router = self.routers.entry(ip).or_default();
            let known = net.routers.get(&(link, ip)).map(|&mac| Neighbour { link, mac });
            let request = Body::Solicit { target: ip, asker: ours.own_address(ip) };
            // Pings come first, because a switch may limit ARP. A broadcast comes last, in case the
            // router has been replaced by one with another MAC.
            let solicited = match (router.unanswered, known) {
                (0, Some(_)) => None,
                (1 | 2 | 4, Some(known)) => Some(known),
                (missed, _) if missed < ROUNDS_TO_SILENCE || missed.is_multiple_of(RARELY) => {
                    Some(Neighbour::broadcast(link))
                }
                (missed, known) => known.filter(|_| missed.is_multiple_of(2)),
            };
            if let Some(known) = known {
                net.ping(known, ip);
            }
            // A round in which the limit on ARP has had no room does not count.
            if solicited.is_none_or(|to| net.send_spare(to, request).is_ok()) {
                router.unanswered = router.unanswered.saturating_add(1);
            }
        }
    }

    /// The silent nodes take turns, because a switch floods frames for a MAC that it has forgotten.
    fn ask_silent_nodes(&mut self, link: LinkId, net: &mut Sender) {
        let after = self.last_asked.map_or(Bound::Unbounded, Bound::Excluded);
        let in_turn = self.silent.range((after, Bound::Unbounded)).chain(&self.silent);
        self.has_solicited = self.rounds.is_multiple_of(RARELY);
        for (&mac, node) in in_turn.take(MOST_ASKED.min(self.silent.len())) {
            let to = Neighbour { link, mac };
            net.notify(to, node.subject, Notice::Ask);
            if let Some(own) = net.env.peer_nodes.own_address(mac, node.subject.0) {
                ask_node(to, own, self.has_solicited, net);
            }
            self.last_asked = Some(mac);
        }
    }

    fn ask_other_nodes(&self, link: LinkId, ours: &Link, net: &mut Sender) {
        let mut nodes: Vec<_> = net.env.peer_nodes.neighbours(ours).collect();
        nodes.retain(|(_, mac)| !self.is_silent(*mac));
        net.random.shuffle(&mut nodes);
        let solicits = matches!(self.unanswered, 3 | 5) || self.has_solicited;
        for (ip, mac) in nodes.into_iter().take(MOST_ASKED) {
            ask_node(Neighbour { link, mac }, ip, solicits, net);
        }
    }
}

fn ask_node(node: Neighbour, own: IpAddr, solicits: bool, net: &mut Sender) {
    net.ping(node, own);
    if solicits {
        let asker = net.env.source(node.link, own);
        let _ = net.send_spare(node, Body::Solicit { target: own, asker });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layer2::fixture::{Bench, FOREIGN_HOST, LINK, PEER_NODE};
    use crate::model::action::Action;

    const ROUTER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 254));

    /// Runs for a minute. Returns the last report, and the broadcasts of the second half.
    fn run(reach: &mut LinkReach, answers: impl Fn(Mac, Body) -> bool) -> (Reach, usize) {
        let mut bench = Bench::new();
        let mut link = bench.env.network.links[&LINK].clone();
        link.routers = vec![ROUTER];
        bench.routers.insert((LINK, ROUTER), FOREIGN_HOST);
        let mut broadcasts = 0;
        while bench.env.now < Time::from_secs(60) {
            let next = reach.ask(LINK, &link, &mut bench.sender());
            for action in bench.take_actions() {
                let Action::Send(_, frame) = action else { continue };
                let is_late = bench.env.now > Time::from_secs(30);
                broadcasts += usize::from(frame.to == Mac::BROADCAST && is_late);
                match frame.to {
                    _ if !answers(frame.to, frame.body) => {}
                    PEER_NODE => reach.hear_node(PEER_NODE, frame.body.is_arp()),
                    _ => drop(reach.hear_router(ROUTER)),
                }
            }
            bench.env.now = next;
        }
        (reach.report(&link).unwrap(), broadcasts)
    }

    #[test]
    fn the_report_says_who_answers_and_only_a_silent_router_is_broadcast_for() {
        type Answers = fn(Mac, Body) -> bool;
        // Whether the router and the node are silent, whether nothing answers, and the broadcasts.
        let cases: [(Answers, _); 6] = [
            (|_, _| true, (false, false, false, 0)),
            (|_, body| body.is_arp(), (false, false, false, 0)),
            (|to, _| to != PEER_NODE, (false, true, false, 0)),
            (|to, _| to == PEER_NODE, (true, false, false, 3)),
            (|to, body| to == PEER_NODE && body.is_arp(), (true, false, false, 3)),
            (|_, _| false, (true, true, true, 3)),
        ];
        for (place, (answers, expected)) in cases.into_iter().enumerate() {
            let mut reach = LinkReach::default();
            reach.note_silence(PEER_NODE, "192.0.2.100".parse().unwrap());
            let (report, broadcasts) = run(&mut reach, answers);
            let router = report.silent_routers == [ROUTER];
            assert_eq!(report.answering_routers.is_empty(), router);
            let found = (router, report.silent_macs == [PEER_NODE], report.isolated, broadcasts);
            assert_eq!(found, expected, "case {place}");
        }
    }

    #[test]
    fn a_silence_is_reported_only_once_something_else_has_answered() {
        let link = Link::default();
        let mut reach = LinkReach { rounds: 1, ..LinkReach::default() };
        reach.note_silence(PEER_NODE, "192.0.2.100".parse().unwrap());
        assert_eq!(reach.report(&link).unwrap().silent_macs, []);
        assert!(!reach.hear_router(ROUTER));
        assert_eq!(reach.report(&link).unwrap().silent_macs, [PEER_NODE]);
    }

    #[test]
    fn a_router_that_has_been_away_is_reported_once() {
        let mut reach = LinkReach::default();
        run(&mut reach, |_, _| false);
        assert_eq!([reach.hear_router(ROUTER), reach.hear_router(ROUTER)], [true, false]);
    }
}
