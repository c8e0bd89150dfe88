//! Asks whether any host has an address, before this node claims it.
//!
//! Two nodes that probe at once must hear of each other before either concludes, and frames take
//! time. So only one node may be quick: the first standby of a silent holder. Any other waits for a
//! whole round trip, or until every other node of the plan has answered.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac, Problem, Reason};

use super::sender::{Neighbour, Sender};
use crate::model::action::Action;
use crate::model::env::Env;
use crate::model::frame::{Notice, Priority};
use crate::model::network::LinkId;

/// A switch may answer a broadcast for a dead host. So an answer counts only if it is repeated to
/// one of this many unicast requests.
const CONFIRMATIONS: u8 = 2;
/// More answers than this are a flood.
const MOST_ANSWERS: usize = 16;
/// If the agent was held up for this long during a probe, the answers no longer say who has the
/// address.
const STALE_AFTER: Duration = Duration::from_millis(500);
/// After a shorter delay, the frames that have arrived meanwhile are read before the probe
/// concludes.
const HELD_UP: Duration = Duration::from_millis(30);
/// The time that a host has to answer in a first claim. Half a second is promised, and the rest is
/// for the wire.
pub const SLOW_HOST: Duration = Duration::from_millis(550);

/// How long the last probe for a cleared address waits. A kernel on the link answers well within
/// it.
const LAST_LOOK: Duration = Duration::from_millis(2);

/// What a probe sends in one round.
#[derive(Clone, Copy)]
struct Round {
    /// The round has ARP or NDP, and pings.
    ask_hosts: bool,
    tell: Tell,
}

#[derive(Clone, Copy, PartialEq)]
enum Tell {
    /// Send `Ask` to every agent and static pod.
    Ask,
    /// Send `Want` to the other nodes of the plan.
    WantToPlan,
    /// Send `Want` to every agent and static pod.
    WantToAll,
}

const TAKEOVER: &[Round] = &[Round { ask_hosts: true, tell: Tell::WantToAll }; 2];
/// There are three probes, as in RFC 5227. `Want` goes to all only after them, because a static pod
/// that has the address would take that for a planned move and let go.
const FIRST_CLAIM: &[Round] = &[
    Round { ask_hosts: true, tell: Tell::Ask },
    Round { ask_hosts: true, tell: Tell::WantToPlan },
    Round { ask_hosts: true, tell: Tell::WantToPlan },
    Round { ask_hosts: false, tell: Tell::WantToAll },
    Round { ask_hosts: false, tell: Tell::WantToAll },
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// No node is known to have had the address a moment ago, so any host may have it.
    FirstClaim,
    /// No node is known to have had the address, but this node has been probing for it until now.
    Cleared,
    /// One of the nodes had the address a moment ago, and another may be probing too.
    Careful,
    /// The holder is silent, and it is this node's turn.
    Quick,
}

/// What a probe is about.
pub struct Question {
    pub link: LinkId,
    pub address: Address,
    /// A probe with no priority is for hosts alone, and tells other agents nothing.
    pub priority: Option<Priority>,
    pub pace: Pace,
    pub last_holder: Option<Mac>,
    /// The MAC of each node that could claim the address too, or none for a node whose MAC is not
    /// known.
    pub rivals: Vec<Option<Mac>>,
    /// The pause between two rounds, except in a first claim.
    pub interval: Duration,
    pub round_trip: Duration,
    /// A router or a third node has answered just before the probe.
    pub witnessed: bool,
    /// Many addresses are probed for at once. Only the first round's ARP or NDP and its `Want` are
    /// broadcast.
    pub is_sparing: bool,
}

impl Question {
    pub fn to_hosts(link: LinkId, address: Address) -> Self {
        Self {
            link,
            address,
            priority: None,
            pace: Pace::FirstClaim,
            last_holder: None,
            rivals: Vec::new(),
            interval: Duration::ZERO,
            round_trip: Duration::ZERO,
            witnessed: false,
            is_sparing: false,
        }
    }
}

pub struct Probe {
    question: Question,
    rounds_sent: usize,
    due: Time,
    was_held_up: bool,
    /// Until then a host may still answer, and another agent may still object.
    hosts_until: Time,
    agents_until: Option<Time>,
    answers: BTreeMap<Mac, Answers>,
    /// A ping that the kernel routed has been answered.
    answered_from_afar: bool,
}

/// What one MAC has said about the address.
#[derive(Default)]
struct Answers {
    /// ARP or NDP was answered in the host's name, perhaps by a switch.
    advertised: bool,
    times_asked: u8,
    /// The host has answered ARP or NDP that was sent to it alone.
    confirmed: bool,
    pinged: bool,
    /// The host's agent does not have the address.
    denied: bool,
    /// The agent denied having the address after it had been told that this node wants the address.
    agreed: bool,
    /// The host's agent says that another program has put the address on the node.
    leftover: bool,
    static_pod: bool,
    probing: bool,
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
    /// A static pod has the address, although the plan is not the control plane's.
    StaticPod,
    /// A host that is no node is probing for the address too.
    Probing,
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    WaitUntil(Time),
    /// The probe must begin again.
    Stale,
    /// Nobody has the address. `witnessed` says that some host has answered, so this node's link
    /// works.
    Free {
        witnessed: bool,
    },
    HeldByPeerNode(Mac),
    /// Something that is not Holdfast has the address. The text says what, and how to cure that.
    InUse(Problem),
}

impl Probe {
    pub fn new(question: Question, now: Time) -> Self {
        Self {
            question,
            rounds_sent: 0,
            due: now,
            was_held_up: false,
            hosts_until: now,
            agents_until: None,
            answers: BTreeMap::new(),
            answered_from_afar: false,
        }
    }

    pub fn is_first_claim(&self) -> bool {
        self.question.pace == Pace::FirstClaim
    }

    pub fn note(&mut self, mac: Mac, evidence: Evidence) {
        let is_rival = self.question.rivals.contains(&Some(mac));
        if self.answers.len() >= MOST_ANSWERS + self.question.rivals.len()
            && !is_rival
            && !self.answers.contains_key(&mac)
        {
            return;
        }
        let answers = self.answers.entry(mac).or_default();
        let agreed = self.agents_until.is_some();
        match evidence {
            Evidence::Advertised => {
                answers.advertised = true;
                answers.confirmed = answers.times_asked > 0;
            }
            Evidence::PingReply => answers.pinged = true,
            Evidence::Denied => {
                answers.denied = true;
                answers.agreed = agreed;
            }
            Evidence::Leftover => answers.leftover = true,
            Evidence::Released => *answers = Answers { denied: true, agreed, ..Answers::default() },
            Evidence::StaticPod => answers.static_pod = true,
            Evidence::Probing => answers.probing = true,
        }
    }

    pub fn note_routed_reply(&mut self, env: &Env) {
        self.answered_from_afar |= self.looks_beyond_link(env);
    }

    /// Whether the agent behind this MAC has said that it does not have the address.
    pub fn was_denied_by(&self, mac: Mac) -> bool {
        self.answers.get(&mac).is_some_and(|answers| answers.denied)
    }

    /// Sends the next questions, or concludes if there are none.
    pub fn step(&mut self, net: &mut Sender) -> Progress {
        let now = net.env.now;
        if self.rounds_sent > 0 && now > self.due + STALE_AFTER {
            return Progress::Stale;
        }
        if self.rounds_sent > 0
            && now > self.due + HELD_UP
            && !std::mem::replace(&mut self.was_held_up, true)
        {
            self.due = now + Duration::from_millis(1);
            return Progress::WaitUntil(self.due);
        }
        let (rounds, interval) = match self.question.pace {
            Pace::FirstClaim => (FIRST_CLAIM, SLOW_HOST / FIRST_CLAIM.len() as u32),
            // If a host has answered after all, it gets the usual time to confirm that.
            Pace::Cleared
                if self.answers.values().any(|answers| answers.advertised || answers.pinged) =>
            {
                (TAKEOVER, SLOW_HOST / FIRST_CLAIM.len() as u32)
            }
            Pace::Cleared => (&TAKEOVER[..1], LAST_LOOK),
            Pace::Careful | Pace::Quick => (TAKEOVER, self.question.interval),
        };
        let (asked, mut limited_until) = self.ask_those_that_answered(net);
        if !asked && let Some(obstacle) = self.obstacle(net.env) {
            return obstacle;
        }
        self.due = now + interval;
        if let Some(&round) = rounds.get(self.rounds_sent) {
            limited_until = limited_until.or_else(|| self.send_round(round, net).err());
        } else if !asked {
            let agents_until = if self.awaits_agents() { self.agents_until } else { None };
            let end = self.hosts_until.max(agents_until.unwrap_or_default());
            if end <= now {
                let witnessed =
                    self.question.witnessed || self.answers.values().any(|answers| answers.denied);
                return Progress::Free { witnessed };
            }
            self.due = self.due.min(end);
        }
        self.due = limited_until.unwrap_or(self.due);
        Progress::WaitUntil(self.due)
    }

    fn awaits_agents(&self) -> bool {
        let has_agreed = |mac: &Option<Mac>| {
            mac.and_then(|mac| self.answers.get(&mac)).is_some_and(|answers| answers.agreed)
        };
        self.question.pace != Pace::Quick && !self.question.rivals.iter().all(has_agreed)
    }

    /// An address outside the link's subnets may belong to a host behind a router, which hears no
    /// ARP.
    fn looks_beyond_link(&self, env: &Env) -> bool {
        let Question { link, address, .. } = self.question;
        let is_on_link = |link: &holdfast_crds::Link| {
            link.subnets.iter().any(|subnet| subnet.contains(&address.0))
        };
        self.is_first_claim() && !env.network.links.get(&link).is_some_and(is_on_link)
    }

    /// Returns whether there was any to ask, and until when the limit on ARP holds a request up.
    fn ask_those_that_answered(&mut self, net: &mut Sender) -> (bool, Option<Time>) {
        let Question { link, address, pace, .. } = self.question;
        let mut asked = false;
        let mut limited_until = None;
        for (&mac, answers) in &mut self.answers {
            let unconfirmed =
                answers.advertised && !answers.confirmed && answers.times_asked < CONFIRMATIONS;
            let only_pinged = answers.pinged && answers.times_asked == 0;
            if !unconfirmed && !only_pinged {
                continue;
            }
            let host = Neighbour { link, mac };
            limited_until = limited_until.or(net.solicit(host, address.0).err());
            net.ping(host, address.0);
            net.notify(host, address, Notice::Ask);
            if limited_until.is_none() {
                if answers.times_asked == 0 && pace == Pace::FirstClaim {
                    self.hosts_until = net.env.now + SLOW_HOST;
                }
                answers.times_asked += 1;
            }
            asked = true;
        }
        (asked, limited_until)
    }

    /// Fails with the time until which the limit on ARP holds the round up.
    fn send_round(&mut self, round: Round, net: &mut Sender) -> Result<(), Time> {
        if round.ask_hosts {
            self.solicit_all(net)?;
        }
        if let Some(priority) = self.question.priority {
            self.tell_agents(round.tell, priority, net);
        }
        // A frozen agent answers no ARP or NDP for an address on `lo`, but its kernel still answers
        // a ping.
        let Question { link, address, last_holder, .. } = self.question;
        if round.ask_hosts
            && self.question.priority.is_some()
            && net.env.safeguards.has(Safeguard::AskKernels)
        {
            let others = if self.question.is_sparing {
                self.question.rivals.clone()
            } else {
                vec![Some(Mac::BROADCAST)]
            };
            for mac in last_holder.into_iter().chain(others.into_iter().flatten()) {
                net.ping(Neighbour { link, mac }, address.0);
            }
        }
        if round.ask_hosts && self.looks_beyond_link(net.env) {
            net.out.push_back(Action::Ping(address.0));
        }
        self.rounds_sent += 1;
        Ok(())
    }

    fn solicit_all(&mut self, net: &mut Sender) -> Result<(), Time> {
        let Question { link, address, .. } = self.question;
        // Once an answer is being confirmed, a switch's answer to another broadcast would pass for
        // the confirmation.
        let confirming = self.answers.values().any(|answers| answers.advertised);
        if self.rounds_sent > 0
            && (confirming || self.question.is_sparing || net.is_limited(link, address))
        {
            return Ok(());
        }
        net.probe(link, address)?;
        if self.rounds_sent == 0 && self.is_first_claim() {
            self.hosts_until = net.env.now + SLOW_HOST;
        }
        Ok(())
    }

    fn tell_agents(&mut self, tell: Tell, priority: Priority, net: &mut Sender) {
        let Question { link, address, pace, last_holder, round_trip, .. } = self.question;
        let rivals = self.question.rivals.iter().flatten().copied();
        match if self.question.is_sparing && self.rounds_sent > 0 { Tell::WantToPlan } else { tell }
        {
            Tell::Ask => net.notify(Neighbour::broadcast(link), address, Notice::Ask),
            Tell::WantToPlan => {
                for mac in rivals {
                    net.notify(Neighbour { link, mac }, address, Notice::Want(priority));
                }
            }
            Tell::WantToAll => {
                net.notify(Neighbour::broadcast(link), address, Notice::Want(priority));
                if self.agents_until.is_some() {
                    return;
                }
                self.agents_until = Some(net.env.now + round_trip);
                // A node answers in order, so any objection to `Want` arrives before its answer to
                // this. A quick probe does not wait for that. But where the nodes have no addresses
                // to ping, the answer is its only witness.
                let needs_answers = pace != Pace::Quick || !self.question.witnessed;
                let others = rivals.filter(|mac| needs_answers && Some(*mac) != last_holder);
                for mac in last_holder.into_iter().chain(others) {
                    net.notify(Neighbour { link, mac }, address, Notice::Ask);
                }
            }
        }
    }

    /// What stands in the way of a claim, by the answers so far.
    fn obstacle(&self, env: &Env) -> Option<Progress> {
        let address = self.question.address;
        let elsewhere = "free the address there, or take it out of the pool";
        for (&mac, answers) in &self.answers {
            let answers_arp = answers.confirmed
                || (answers.advertised && !env.safeguards.has(Safeguard::ConfirmByUnicast));
            // With kube-proxy in IPVS mode every kernel has the address, so an agent's denial
            // outweighs a ping reply.
            let has_it = answers_arp || (answers.pinged && !answers.denied);
            let message = match env.peer_nodes.name(mac) {
                _ if answers.static_pod => {
                    format!(
                        "the static pod at {mac} serves {address} as the control plane's address: use another address"
                    )
                }
                Some(node) if answers.leftover => format!(
                    "another program has put {address} on node {node} ({mac}): stop that program, or remove what it left"
                ),
                Some(node) if has_it && answers.denied => format!(
                    "another program on node {node} ({mac}) answers for {address}: stop it, or set strictARP if it is kube-proxy"
                ),
                Some(_) if has_it => return Some(Progress::HeldByPeerNode(mac)),
                None if has_it || answers.leftover => {
                    format!("{mac} already answers for {address}: {elsewhere}")
                }
                None if answers.probing => format!("{mac} is about to take {address}: {elsewhere}"),
                _ => continue,
            };
            return Some(Progress::InUse(Problem {
                host: Some(mac),
                ..Reason::AddressInUse.because(message)
            }));
        }
        self.answered_from_afar.then(|| {
            Progress::InUse(Reason::AddressInUse.because(format!(
                "a host behind a router answers pings for {address}: {elsewhere}"
            )))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Evidence::*;
    use super::*;
    use crate::layer2::fixture::{Bench, FOREIGN_HOST, LINK, PEER_NODE};
    use crate::model::frame::{Body, Frame};

    fn question(pace: Pace) -> Question {
        Question {
            priority: Some(Priority { term: 1, named: true, healthy: true }),
            pace,
            rivals: vec![Some(PEER_NODE)],
            interval: Duration::from_millis(10),
            round_trip: Duration::from_millis(100),
            ..Question::to_hosts(LINK, "192.0.2.64".parse().unwrap())
        }
    }

    /// Runs a probe in which `from` gives one list of answers after each step. Returns its end, and
    /// when that came.
    fn run(
        bench: &mut Bench,
        question: Question,
        from: Mac,
        answers: &[&[Evidence]],
    ) -> (Progress, u128) {
        let mut probe = Probe::new(question, Time::ZERO);
        let mut answers = answers.iter();
        loop {
            match probe.step(&mut bench.sender()) {
                Progress::WaitUntil(at) => bench.env.now = at,
                end => return (end, bench.env.now.as_millis()),
            }
            for evidence in answers.next().copied().unwrap_or_default() {
                probe.note(from, *evidence);
            }
        }
    }

    #[test]
    fn a_first_claim_gives_a_host_half_a_second_for_each_answer() {
        for (delay, is_in_use) in [(0, true), (40, true), (300, true), (500, true), (600, false)] {
            let mut bench = Bench::new();
            let mut probe = Probe::new(question(Pace::FirstClaim), Time::ZERO);
            let mut answers = Vec::new();
            let end = loop {
                for _ in answers.extract_if(.., |at| *at <= bench.env.now) {
                    probe.note(FOREIGN_HOST, Advertised);
                }
                let progress = probe.step(&mut bench.sender());
                let requests = bench.sent().filter(|body| body.is_arp()).count();
                answers.extend(vec![bench.env.now + Duration::from_millis(delay); requests]);
                bench.take_actions();
                match progress {
                    Progress::WaitUntil(at) => bench.env.now = at,
                    end => break end,
                }
            };
            assert_eq!(matches!(end, Progress::InUse(_)), is_in_use, "{delay} ms: {end:?}");
        }
    }

    #[test]
    fn only_the_first_standby_concludes_before_the_other_nodes_can_have_answered() {
        use Pace::*;
        // The pace, whether every rival's MAC is known, the other node's answers, and the
        // milliseconds until the claim.
        let cases: [(Pace, bool, &[&[Evidence]], u128); 8] = [
            (Quick, true, &[], 20),
            (Careful, true, &[], 100),
            (Careful, true, &[&[Denied]], 20),
            (Careful, true, &[&[Released]], 20),
            (Careful, true, &[&[], &[], &[], &[Denied]], 40),
            (Careful, false, &[&[Denied]], 100),
            (FirstClaim, true, &[], 550),
            (FirstClaim, true, &[&[Advertised]], 660),
        ];
        for (pace, all_known, answers, millis) in cases {
            let mut question = question(pace);
            question.rivals.extend((!all_known).then_some(None));
            let (end, took) = run(&mut Bench::new(), question, PEER_NODE, answers);
            assert!(
                matches!(end, Progress::Free { .. }) && took == millis,
                "{pace:?} {answers:?}: {end:?} after {took} ms"
            );
        }
    }

    #[test]
    fn a_quick_probe_with_no_witness_asks_the_other_nodes_of_the_plan() {
        for witnessed in [false, true] {
            let mut bench = Bench::new();
            run(&mut bench, Question { witnessed, ..question(Pace::Quick) }, PEER_NODE, &[]);
            let asks = |action: &Action| {
                matches!(
                    action,
                    Action::Send(
                        _,
                        Frame { to: PEER_NODE, body: Body::Notice(_, Notice::Ask), .. }
                    )
                )
            };
            assert_eq!(bench.take_actions().iter().any(asks), !witnessed);
        }
    }

    #[test]
    fn a_first_claim_that_meets_an_obstacle_never_tells_the_whole_link_that_it_wants_the_address() {
        let cases: [(&[&[Evidence]], &str); 3] = [
            (&[&[Advertised], &[Advertised]], "already answers"),
            (&[&[StaticPod]], "the control plane's address"),
            (&[&[Probing]], "is about to take"),
        ];
        for (answers, said) in cases {
            let mut bench = Bench::new();
            let (end, _) = run(&mut bench, question(Pace::FirstClaim), FOREIGN_HOST, answers);
            assert!(format!("{end:?}").contains(said), "{end:?}");
            for action in bench.take_actions() {
                if let Action::Send(_, Frame { to, body: Body::Notice(_, Notice::Want(_)), .. }) =
                    action
                {
                    assert_eq!(to, PEER_NODE, "{said}");
                }
            }
        }
    }

    #[test]
    fn a_first_claim_outside_the_links_subnets_also_pings_through_the_router() {
        for (address, pace, pings) in [
            ("198.18.0.1", Pace::FirstClaim, true),
            ("198.18.0.1", Pace::Quick, false),
            ("192.0.2.64", Pace::FirstClaim, false),
        ] {
            let mut bench = Bench::new();
            let address = address.parse().unwrap();
            let mut probe = Probe::new(Question { address, ..question(pace) }, Time::ZERO);
            probe.step(&mut bench.sender());
            assert_eq!(bench.take_actions().contains(&Action::Ping(address.0)), pings);
            probe.note_routed_reply(&bench.env);
            assert_eq!(
                matches!(probe.step(&mut bench.sender()), Progress::InUse(_)),
                pings,
                "{address} {pace:?}"
            );
        }
    }

    #[test]
    fn only_an_answer_that_a_switch_cannot_have_given_blocks_a_claim() {
        // Who answers, what it answers in each round, the outcome, and after how many milliseconds.
        type Case = (&'static str, Mac, &'static [&'static [Evidence]], &'static str, u128);
        let cases: [Case; 11] = [
            ("silence", PEER_NODE, &[], "Free { witnessed: false }", 20),
            (
                "a switch answers for a dead node",
                PEER_NODE,
                &[&[Advertised]],
                "Free { witnessed: false }",
                30,
            ),
            (
                "a foreign host confirms",
                FOREIGN_HOST,
                &[&[Advertised], &[Advertised]],
                "already answers",
                20,
            ),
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
            (
                "IPVS answers the ping",
                PEER_NODE,
                &[&[PingReply], &[Denied]],
                "Free { witnessed: true }",
                20,
            ),
            (
                "a program on a node answers ARP",
                PEER_NODE,
                &[&[Advertised], &[Advertised, Denied]],
                "strictARP",
                20,
            ),
            (
                "kube-vip has left it on a node",
                PEER_NODE,
                &[&[Leftover]],
                "remove what it left",
                10,
            ),
            (
                "the holder lets go meanwhile",
                PEER_NODE,
                &[&[Advertised], &[Advertised, Released]],
                "Free { witnessed: true }",
                20,
            ),
            (
                "the last holder's agent denies it",
                PEER_NODE,
                &[&[Denied]],
                "Free { witnessed: true }",
                20,
            ),
        ];
        for (case, from, answers, expected, millis) in cases {
            let (end, took) = run(&mut Bench::new(), question(Pace::Quick), from, answers);
            assert!(
                format!("{end:?}").contains(expected) && took == millis,
                "{case}: {end:?} after {took} ms"
            );
        }
    }

    #[test]
    fn an_ipv4_probe_is_sent_from_no_address_and_only_once_under_a_limit() {
        for (pace, limit, probes) in
            [(Pace::Quick, None, 2), (Pace::FirstClaim, None, 3), (Pace::FirstClaim, Some(10), 1)]
        {
            let mut bench = Bench::new();
            let address = question(pace).address;
            bench.limiters.entry(LINK).or_default().set(address, limit);
            run(&mut bench, question(pace), PEER_NODE, &[]);
            let arp: Vec<_> = bench.sent().filter(|body| body.is_arp()).collect();
            assert_eq!(arp, vec![Body::Solicit { target: address.0, asker: None }; probes]);
        }
    }

    #[test]
    fn a_flood_of_answers_is_bounded_and_never_hides_a_rivals() {
        let mut probe = Probe::new(question(Pace::Careful), Time::ZERO);
        for number in 0..100 {
            probe.note(Mac([6, 0, 0, 0, 0, number]), Advertised);
        }
        assert!(!probe.was_denied_by(PEER_NODE));
        probe.note(PEER_NODE, Denied);
        assert!(probe.was_denied_by(PEER_NODE));
        assert_eq!(probe.answers.len(), MOST_ANSWERS + 2);
    }

    #[test]
    fn a_probe_that_was_held_up_reads_the_wire_first_or_begins_again() {
        let at = Time::from_millis;
        for (now, progress) in [
            (40, Progress::WaitUntil(at(50))),
            (510, Progress::WaitUntil(at(511))),
            (511, Progress::Stale),
        ] {
            let mut bench = Bench::new();
            let mut probe = Probe::new(question(Pace::Quick), Time::ZERO);
            assert_eq!(probe.step(&mut bench.sender()), Progress::WaitUntil(at(10)));
            bench.env.now = at(now);
            assert_eq!(probe.step(&mut bench.sender()), progress);
        }
    }
}
