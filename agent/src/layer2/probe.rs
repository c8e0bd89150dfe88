//! Asks whether any host has an address, before this node claims it.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use super::sender::{Neighbour, Sender};
use crate::model::env::Env;
use crate::model::frame::{Body, Notice, Priority};
use crate::model::network::LinkId;

const PROBES: u8 = 2;
/// A switch may answer a broadcast for a dead host. So an answer counts only if it is repeated to one of this many
/// unicast requests.
const CONFIRMATIONS: u8 = 2;
/// More answers than this are a flood.
const MOST_ANSWERS: usize = 16;
/// If the agent was held up for this long during a probe, the answers no longer say who has the address.
const STALE_AFTER: Duration = Duration::from_millis(500);
/// The time that a probe waits for a program that answers from user space, as MetalLB does. It is slow on a busy node.
pub const SLOW_INTERVAL: Duration = Duration::from_millis(150);

/// What a probe is about.
#[derive(Clone, Copy)]
pub struct Question {
    pub link: LinkId,
    pub address: Address,
    pub priority: Priority,
    pub last_holder: Option<Mac>,
    /// How long to wait for answers to each probe.
    pub interval: Duration,
}

pub struct Probe {
    /// A router or a third node has answered just before the probe.
    witnessed: bool,
    probes_sent: u8,
    due: Time,
    answers: BTreeMap<Mac, Answers>,
}

/// What one MAC has said about the address.
#[derive(Default)]
struct Answers {
    /// ARP or NDP was answered in its name, perhaps by a switch.
    advertised: bool,
    times_asked: u8,
    /// It has answered ARP or NDP that was sent to it alone.
    confirmed: bool,
    pinged: bool,
    /// Its agent does not have the address.
    denied: bool,
    /// Its agent says that another program has put the address on the node.
    leftover: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// An ARP reply or a neighbour advertisement.
    Advertised,
    PingReply,
    /// The notice `NotMine`.
    Denied,
    Leftover,
    /// The notice `Gone`, which cancels the node's earlier answers.
    Released,
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    WaitUntil(Time),
    /// The probe must begin again.
    Stale,
    /// Nobody has the address. `witnessed`: some host has answered, so this node's link works.
    Free {
        witnessed: bool,
    },
    HeldByPeerNode(Mac),
    /// Something that is not Holdfast has it. The text says what, and how to cure that.
    InUse(String),
}

impl Probe {
    pub fn new(witnessed: bool, now: Time) -> Self {
        Self { witnessed, probes_sent: 0, due: now, answers: BTreeMap::new() }
    }

    pub fn note(&mut self, mac: Mac, evidence: Evidence) {
        if self.answers.len() >= MOST_ANSWERS && !self.answers.contains_key(&mac) {
            return;
        }
        let answers = self.answers.entry(mac).or_default();
        match evidence {
            Evidence::Advertised => {
                answers.advertised = true;
                answers.confirmed = answers.times_asked > 0;
            }
            Evidence::PingReply => answers.pinged = true,
            Evidence::Denied => answers.denied = true,
            Evidence::Leftover => answers.leftover = true,
            Evidence::Released => *answers = Answers { denied: true, ..Answers::default() },
        }
    }

    /// Whether the agent behind this MAC has said that it does not have the address.
    pub fn was_denied_by(&self, mac: Mac) -> bool {
        self.answers.get(&mac).is_some_and(|answers| answers.denied)
    }

    /// Sends the next questions, or concludes if there are none.
    pub fn step(&mut self, question: Question, net: &mut Sender) -> Progress {
        if self.probes_sent > 0 && net.env.now > self.due + STALE_AFTER {
            return Progress::Stale;
        }
        let (asked, mut limited_until) = self.ask_those_that_answered(question, net);
        if self.probes_sent < PROBES {
            limited_until = self.send_probe(question, limited_until, net);
        } else if !asked {
            return self.conclude(question.address, net.env);
        }
        self.due = limited_until.unwrap_or(net.env.now + question.interval);
        Progress::WaitUntil(self.due)
    }

    /// Returns whether there was any to ask, and until when the limit on ARP holds a request up.
    fn ask_those_that_answered(
        &mut self,
        Question { link, address, .. }: Question,
        net: &mut Sender,
    ) -> (bool, Option<Time>) {
        let (mut asked, mut limited_until) = (false, None);
        for (&mac, answers) in &mut self.answers {
            let unconfirmed = answers.advertised && !answers.confirmed && answers.times_asked < CONFIRMATIONS;
            let only_pinged = answers.pinged && answers.times_asked == 0;
            if !unconfirmed && !only_pinged {
                continue;
            }
            let host = Neighbour { link, mac };
            limited_until = limited_until.or(net.solicit(host, address.0).err());
            net.ping(host, address.0);
            net.notify(host, address, Notice::Ask);
            if limited_until.is_none() {
                answers.times_asked += 1;
            }
            asked = true;
        }
        (asked, limited_until)
    }

    /// Returns until when the limit on ARP holds the probe up.
    fn send_probe(&mut self, question: Question, mut limited_until: Option<Time>, net: &mut Sender) -> Option<Time> {
        let Question { link, address, priority, last_holder, .. } = question;
        let everyone = Neighbour::broadcast(link);
        // Once an answer is being confirmed, a switch's answer to another broadcast would pass for the confirmation.
        let confirming = self.answers.values().any(|answers| answers.advertised);
        if self.probes_sent == 0 || !(confirming || net.is_limited(link, address)) {
            // Probe IPv4 from 0.0.0.0, which updates no cache (RFC 5227). Solicit IPv6 from our own address: `::` would
            // fail another host's duplicate address detection (RFC 4862).
            let asker = net.env.source(link, address.0).filter(|source| source.is_ipv6());
            limited_until = limited_until.or(net.try_send(everyone, Body::Solicit { target: address.0, asker }).err());
        }
        if limited_until.is_some() {
            return limited_until;
        }
        net.notify(everyone, address, Notice::Want(priority));
        // A frozen agent answers no ARP or NDP for an address on `lo`, but its kernel still answers a ping.
        if net.env.safeguards.has(Safeguard::AskKernels) {
            for mac in last_holder.into_iter().chain([Mac::BROADCAST]) {
                net.ping(Neighbour { link, mac }, address.0);
            }
        }
        if let Some(mac) = last_holder.filter(|_| self.probes_sent == 0) {
            net.notify(Neighbour { link, mac }, address, Notice::Ask);
        }
        self.probes_sent += 1;
        None
    }

    fn conclude(&self, address: Address, env: &Env) -> Progress {
        for (&mac, answers) in &self.answers {
            let answers_arp =
                answers.confirmed || (answers.advertised && !env.safeguards.has(Safeguard::ConfirmByUnicast));
            // With kube-proxy in IPVS mode every kernel has the address, so an agent's denial outweighs a ping reply.
            if !(answers_arp || answers.leftover || (answers.pinged && !answers.denied)) {
                continue;
            }
            return Progress::InUse(match env.peer_nodes.name(mac) {
                Some(node) if answers.leftover => {
                    format!(
                        "another program has put {address} on node {node} ({mac}): stop that program, or remove what it left"
                    )
                }
                Some(node) if answers.denied => format!(
                    "another program on node {node} ({mac}) answers for {address}: stop it, or set strictARP if it is kube-proxy"
                ),
                Some(_) => return Progress::HeldByPeerNode(mac),
                None => {
                    format!("{mac} already answers for {address}: free the address there, or take it out of the pool")
                }
            });
        }
        Progress::Free { witnessed: self.witnessed || self.answers.values().any(|answers| answers.denied) }
    }
}

#[cfg(test)]
mod tests {
    use super::Evidence::*;
    use super::*;
    use crate::layer2::fixture::{Bench, FOREIGN_HOST, LINK, PEER_NODE};

    fn question() -> Question {
        let priority = Priority { term: 1, named: true, healthy: true };
        Question {
            link: LINK,
            address: "192.0.2.64".parse().unwrap(),
            priority,
            last_holder: None,
            interval: Duration::from_millis(10),
        }
    }

    /// Runs a probe in which `from` gives one list of answers after each step. Returns its end, and when that came.
    fn run(bench: &mut Bench, from: Mac, answers: &[&[Evidence]]) -> (Progress, u128) {
        let (mut probe, mut answers) = (Probe::new(false, Time::ZERO), answers.iter());
        loop {
            match probe.step(question(), &mut bench.sender()) {
                Progress::WaitUntil(at) => bench.env.now = at,
                end => return (end, bench.env.now.as_millis()),
            }
            for evidence in answers.next().copied().unwrap_or_default() {
                probe.note(from, *evidence);
            }
        }
    }

    #[test]
    fn only_an_answer_that_a_switch_cannot_have_given_blocks_a_claim() {
        // Who answers, what it answers in each round, the outcome, and after how many milliseconds.
        type Case = (&'static str, Mac, &'static [&'static [Evidence]], &'static str, u128);
        let cases: [Case; 11] = [
            ("silence", PEER_NODE, &[], "Free { witnessed: false }", 20),
            ("a switch answers for a dead node", PEER_NODE, &[&[Advertised]], "Free { witnessed: false }", 30),
            ("a foreign host confirms", FOREIGN_HOST, &[&[Advertised], &[Advertised]], "already answers", 20),
            (
                "it confirms only the second time",
                FOREIGN_HOST,
                &[&[Advertised], &[], &[Advertised]],
                "already answers",
                30,
            ),
            (
                "it answers only the second probe",
                FOREIGN_HOST,
                &[&[], &[Advertised], &[Advertised]],
                "already answers",
                30,
            ),
            ("a node's kernel answers a ping", PEER_NODE, &[&[PingReply]], "HeldByPeerNode", 20),
            ("IPVS answers the ping", PEER_NODE, &[&[PingReply], &[Denied]], "Free { witnessed: true }", 20),
            ("a program on a node answers ARP", PEER_NODE, &[&[Advertised], &[Advertised, Denied]], "strictARP", 20),
            ("kube-vip has left it on a node", PEER_NODE, &[&[Leftover]], "remove what it left", 20),
            (
                "the holder lets go meanwhile",
                PEER_NODE,
                &[&[Advertised], &[Advertised, Released]],
                "Free { witnessed: true }",
                20,
            ),
            ("the last holder's agent denies it", PEER_NODE, &[&[Denied]], "Free { witnessed: true }", 20),
        ];
        for (case, from, answers, expected, millis) in cases {
            let (end, took) = run(&mut Bench::new(), from, answers);
            assert!(format!("{end:?}").contains(expected) && took == millis, "{case}: {end:?} after {took} ms");
        }
    }

    #[test]
    fn an_ipv4_probe_is_sent_from_no_address_and_only_once_under_a_limit() {
        for (limit, probes) in [(None, 2), (Some(10), 1)] {
            let mut bench = Bench::new();
            bench.limiters.entry(LINK).or_default().set(question().address, limit);
            run(&mut bench, PEER_NODE, &[]);
            let arp: Vec<_> = bench.sent().filter(|body| body.is_arp()).collect();
            assert_eq!(arp, vec![Body::Solicit { target: question().address.0, asker: None }; probes]);
        }
    }

    #[test]
    fn a_probe_that_was_held_up_begins_again() {
        let (mut bench, mut probe) = (Bench::new(), Probe::new(true, Time::ZERO));
        assert_eq!(probe.step(question(), &mut bench.sender()), Progress::WaitUntil(Time::from_millis(10)));
        bench.env.now = Time::from_millis(511);
        assert_eq!(probe.step(question(), &mut bench.sender()), Progress::Stale);
    }
}
