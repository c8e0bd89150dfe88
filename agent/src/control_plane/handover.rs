//! The agent's side of the handover: taking a control-plane address from the static pod, and giving
//! it back.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use holdfast_crds::bgp::Advertisement;

use super::locks::{LOOK_EVERY, Lock, Locks};
use crate::model::failures::FailureLog;
use crate::model::router::Peer;

/// How long the agent has to open a BGP session. That is shorter than the time for which routers
/// keep the static pod's routes.
const TRIAL: Duration = Duration::from_secs(6);
/// How often the locks are looked at while nothing changes.
const AT_REST: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    /// The agent has no lock.
    #[default]
    Idle,
    /// The agent has [`Lock::Agent`], which asks the static pod to let go.
    Asking,
    /// The agent has [`Lock::Acting`] too, and waits to see what the static pod has left in the
    /// kernel.
    Reading,
    Serving,
    /// The agent has stopped acting, and still has both locks.
    Leaving,
}

#[derive(Default)]
struct Turn {
    stage: Stage,
    has_static_pod: bool,
    by_bgp: bool,
    /// By when a BGP session must be up, or else the address goes back to the static pod.
    trial_ends: Option<Time>,
    /// The peers with which the last trial failed. There is no new trial until they change.
    failed_with: Vec<Peer>,
}

/// What the agent knows of an address.
#[derive(Clone, Copy, Default)]
pub struct Facts<'a> {
    /// The address has an assignment that is not freed.
    pub is_planned: bool,
    pub bgp: Option<&'a Advertisement>,
    /// The agent advertises the address in an established session.
    pub is_advertised: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Read the kernel's network again, and then call [`Handover::network_was_read`].
    ReadNetwork,
    /// Stop acting on the address, and leave it in the kernel.
    StopActing(Address),
    /// The address belongs to the static pod again.
    HandedBack(Address),
}

#[derive(Default)]
pub struct Handover {
    turns: BTreeMap<Address, Turn>,
    /// When [`Self::update_turns`] is needed even if nothing is seen to change.
    pub due: Option<Time>,
    /// Until then a static pod that has been handed an address is about to open its BGP sessions.
    pod_opens_sessions: Time,
    pod_has_sessions: bool,
    next_look: Time,
    failures: FailureLog,
}

impl Handover {
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.turns.keys().copied()
    }

    /// Something about an address has changed. With `is_new`, the address gets a turn if it has
    /// none yet.
    pub fn mark_dirty(&mut self, address: Address, is_new: bool) {
        if is_new {
            self.turns.entry(address).or_default();
        }
        if self.turns.contains_key(&address) {
            self.due = Some(Time::ZERO);
        }
    }

    /// Whether the agent may act on the address.
    pub fn is_serving(&self, address: Address) -> bool {
        self.turns.get(&address).is_some_and(|turn| turn.stage == Stage::Serving)
    }

    /// Ends the agent's turn if a static pod waits for the address, and returns whether it did.
    pub fn hand_back(&mut self, address: Address) -> bool {
        let wanted = self.is_serving(address) && self.turns[&address].has_static_pod;
        if wanted {
            self.leave(address);
        }
        wanted
    }

    /// Ends the agent's turn.
    pub fn leave(&mut self, address: Address) {
        if let Some(turn) = self
            .turns
            .get_mut(&address)
            .filter(|turn| matches!(turn.stage, Stage::Reading | Stage::Serving))
        {
            turn.stage = Stage::Leaving;
        }
    }

    /// Returns the addresses on which the agent may act from now on.
    pub fn network_was_read(&mut self, now: Time) -> Vec<Address> {
        let mut taken = Vec::new();
        for (address, turn) in
            self.turns.iter_mut().filter(|(_, turn)| turn.stage == Stage::Reading)
        {
            turn.stage = Stage::Serving;
            turn.trial_ends = (turn.by_bgp && turn.has_static_pod).then_some(now + TRIAL);
            taken.push(*address);
        }
        taken
    }

    /// Whether this node's BGP sessions belong to the static pod, or are changing hands.
    pub fn sessions_are_pods(&mut self, now: Time, locks: &dyn Locks) -> bool {
        if self.next_look <= now {
            self.next_look = now + LOOK_EVERY;
            self.pod_has_sessions = locks.is_held_by_another(Lock::Speaker);
        }
        self.pod_has_sessions
            || now < self.pod_opens_sessions
            || self.turns.values().any(|turn| turn.by_bgp && turn.stage == Stage::Asking)
    }

    pub fn update_turns<'a>(
        &mut self,
        facts: impl Fn(Address) -> Facts<'a>,
        peers: &[Peer],
        now: Time,
        locks: &mut dyn Locks,
    ) -> Vec<Event> {
        let mut events = Vec::new();
        let mut pause = AT_REST;
        for (address, mut turn) in std::mem::take(&mut self.turns) {
            let facts = facts(address);
            turn.has_static_pod = locks.is_held_by_another(Lock::Pod(address));
            if turn.trial_has_failed(facts, now) {
                tracing::warn!(%address, "no BGP session has come up: correct the BgpPeer, and the agent tries again");
                turn.failed_with = peers.into();
                if turn.stage == Stage::Serving && turn.has_static_pod {
                    turn.stage = Stage::Leaving;
                    events.push(Event::StopActing(address));
                }
            }
            if turn.stage == Stage::Leaving {
                turn.unlock(address, locks);
                if turn.has_static_pod {
                    if turn.by_bgp {
                        self.pod_opens_sessions = now + AT_REST;
                    }
                    events.push(Event::HandedBack(address));
                }
            }
            if !facts.is_planned && turn.stage != Stage::Serving {
                turn.unlock(address, locks);
                continue;
            }
            turn.by_bgp = facts.bgp.is_some();
            if matches!(turn.stage, Stage::Idle | Stage::Asking) {
                if !turn.may_ask(facts, peers) {
                    turn.unlock(address, locks);
                } else if self
                    .failures
                    .note("cannot serve the control plane", turn.lock(address, locks))
                    == Some(true)
                {
                    events.push(Event::ReadNetwork);
                } else {
                    pause = LOOK_EVERY / 4;
                }
            }
            self.turns.insert(address, turn);
        }
        // Without this lock, the static pod only waits longer before it takes an address back.
        let _ = locks.take(Lock::Informed);
        self.due = (!self.turns.is_empty()).then_some(now + pause);
        events
    }
}

impl Turn {
    fn trial_has_failed(&mut self, facts: Facts, now: Time) -> bool {
        if facts.is_advertised {
            self.trial_ends = None;
        }
        self.trial_ends.take_if(|end| *end <= now).is_some()
    }

    /// A static pod's BGP sessions are taken from it only for peers that may work.
    fn may_ask(&self, facts: Facts, peers: &[Peer]) -> bool {
        match facts.bgp {
            Some(bgp) if self.has_static_pod => {
                peers.iter().any(|peer| bgp.is_for(&peer.name)) && self.failed_with != peers
            }
            _ => true,
        }
    }

    /// Returns whether the agent has both locks now.
    fn lock(&mut self, address: Address, locks: &mut dyn Locks) -> Result<bool, String> {
        if locks.take(Lock::Agent(address))? {
            self.stage = Stage::Asking;
            if locks.take(Lock::Acting(address))? {
                self.stage = Stage::Reading;
            }
        }
        Ok(self.stage == Stage::Reading)
    }

    fn unlock(&mut self, address: Address, locks: &mut dyn Locks) {
        locks.release(Lock::Acting(address));
        locks.release(Lock::Agent(address));
        self.stage = Stage::Idle;
    }
}
