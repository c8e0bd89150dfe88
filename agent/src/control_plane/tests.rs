//! Both sides of the handover, on one node.

use holdfast_cluster::time::Time;
use holdfast_crds::bgp::Advertisement;
use holdfast_crds::{Address, BgpPeerSpec};

use super::handover::{self, Facts, Handover};
use super::locks::{Lock, MemoryLocks};
use super::pod_turn::{self, PodTurn};
use crate::model::router::Peer;

fn address() -> Address {
    "192.0.2.10".parse().unwrap()
}

struct Node {
    pod: PodTurn,
    pod_locks: MemoryLocks,
    agent: Handover,
    agent_locks: MemoryLocks,
    bgp: Option<Advertisement>,
    peers: Vec<Peer>,
    now: Time,
}

impl Node {
    /// The static pod has the address, and the agent has just seen its assignment.
    fn new(by_bgp: bool) -> Self {
        let pod_locks = MemoryLocks::default();
        let peer = Peer {
            name: "tor".into(),
            spec: BgpPeerSpec::new("192.0.2.254".parse().unwrap(), 1, 2),
            password: None,
        };
        let mut node = Self {
            pod: PodTurn::new(vec![address()], by_bgp),
            agent_locks: pod_locks.for_another_process(),
            pod_locks,
            agent: Handover::default(),
            bgp: by_bgp.then(Advertisement::default),
            peers: vec![peer],
            now: Time::ZERO,
        };
        assert_eq!(node.look()[0], pod_turn::Event::Took(address()));
        node.agent.mark_dirty(address(), true);
        node
    }

    fn look(&mut self) -> Vec<pod_turn::Event> {
        let events = self.pod.look(self.now, &mut self.pod_locks).unwrap();
        if events.contains(&pod_turn::Event::EndSessions) {
            self.pod.sessions_have_ended(&mut self.pod_locks);
        }
        events
    }

    fn update_turns(&mut self, is_planned: bool, is_advertised: bool) -> Vec<handover::Event> {
        let facts = Facts { is_planned, bgp: self.bgp.as_ref(), is_advertised };
        self.agent.update_turns(|_| facts, &self.peers, self.now, &mut self.agent_locks)
    }

    fn hand_over(&mut self) {
        assert_eq!(self.update_turns(true, false), [], "the static pod is still acting");
        assert_eq!(self.look()[0], pod_turn::Event::Left(address()));
        assert_eq!(self.update_turns(true, false), [handover::Event::ReadNetwork]);
        assert!(!self.agent.is_serving(address()));
        assert_eq!(self.agent.network_was_read(self.now), [address()]);
        assert!(self.agent.is_serving(address()) && !self.pod.is_acting(address()));
    }
}

#[test]
fn the_address_goes_to_the_agent_and_comes_back_when_its_plan_goes() {
    for by_bgp in [false, true] {
        let mut node = Node::new(by_bgp);
        node.hand_over();
        assert!(node.agent.hand_back(address()));
        assert_eq!(node.update_turns(false, true), [handover::Event::HandedBack(address())]);
        assert_eq!(node.agent.sessions_are_pods(node.now, &node.agent_locks), by_bgp);
        assert_eq!(node.look()[0], pod_turn::Event::Took(address()));
    }
}

#[test]
fn the_static_pod_awaits_a_dead_agent_only_with_bgp() {
    for (by_bgp, seconds, resumes) in [(false, 0, true), (true, 9, false), (true, 10, true)] {
        let mut node = Node::new(by_bgp);
        node.hand_over();
        node.agent_locks = MemoryLocks::default();
        node.now += Time::from_secs(seconds);
        node.look();
        assert_eq!(node.pod.is_acting(address()), resumes, "{by_bgp} {seconds}");
    }
}

#[test]
fn an_agent_whose_session_does_not_come_up_hands_back_until_its_peers_change() {
    let mut node = Node::new(true);
    node.hand_over();
    node.now += Time::from_secs(6);
    assert_eq!(
        node.update_turns(true, false),
        [handover::Event::StopActing(address()), handover::Event::HandedBack(address())]
    );
    assert_eq!(node.look(), [pod_turn::Event::Took(address()), pod_turn::Event::OpenSessions]);
    node.update_turns(true, false);
    assert_eq!(node.look(), []);
    node.peers[0].spec.asn = 3;
    node.hand_over();
    node.update_turns(true, true);
    node.now += Time::from_secs(60);
    assert_eq!(node.update_turns(true, false), []);
}

#[test]
fn lock_files_have_the_names_that_released_programs_read() {
    let locks = [
        Lock::Acting(address()),
        Lock::Agent(address()),
        Lock::Pod(address()),
        Lock::Speaker,
        Lock::Informed,
    ];
    let names = [
        "192.0.2.10.acting.lock",
        "192.0.2.10.agent.lock",
        "192.0.2.10.pod.lock",
        "0.0.0.0.speaker.lock",
        "0.0.0.0.informed.lock",
    ];
    assert_eq!(locks.map(Lock::file_name), names);
}
