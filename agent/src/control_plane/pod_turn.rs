//! The static pod's side of the handover. The pod idles while the agent has an address in its plan,
//! and resumes when it does not.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;

use super::locks::{Lock, Locks};

/// How long an agent that has gone is awaited. The static pod's BGP session would replace that of a
/// restarting agent, and with it the routes of every Service.
const AGENT_RESTART: Duration = Duration::from_secs(10);
/// How long the second address is awaited. A session that began with one of two addresses would
/// withdraw the other.
const HAND_BACK: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Took(Address),
    Left(Address),
    OpenSessions,
    /// End the BGP sessions, and then call [`PodTurn::sessions_have_ended`].
    EndSessions,
}

pub struct PodTurn {
    addresses: Vec<Address>,
    by_bgp: bool,
    acting: BTreeSet<Address>,
    has_sessions: bool,
    awaits_agent_until: Time,
    awaits_second_until: Time,
}

impl PodTurn {
    pub fn new(addresses: Vec<Address>, by_bgp: bool) -> Self {
        Self {
            addresses,
            by_bgp,
            acting: BTreeSet::new(),
            has_sessions: false,
            awaits_agent_until: Time::ZERO,
            awaits_second_until: Time::ZERO,
        }
    }

    pub fn is_acting(&self, address: Address) -> bool {
        self.acting.contains(&address)
    }

    /// Looks at the agent's locks, and takes or releases the static pod's.
    pub fn look(&mut self, now: Time, locks: &mut dyn Locks) -> Result<Vec<Event>, String> {
        if self.addresses.iter().all(|address| locks.is_held_by_another(Lock::Agent(*address))) {
            self.awaits_agent_until = now + AGENT_RESTART;
        } else if locks.is_held_by_another(Lock::Informed) {
            self.awaits_agent_until = now;
        }
        let mut events = Vec::new();
        for &address in &self.addresses {
            locks.take(Lock::Pod(address))?;
            // The sessions go with the addresses, so with BGP the agent gets all addresses or none.
            let is_agents = if self.by_bgp {
                now < self.awaits_agent_until
            } else {
                locks.is_held_by_another(Lock::Agent(address))
            };
            if is_agents && self.acting.remove(&address) {
                locks.release(Lock::Acting(address));
                events.push(Event::Left(address));
            } else if !is_agents
                && !self.acting.contains(&address)
                && locks.take(Lock::Acting(address))?
            {
                self.acting.insert(address);
                events.push(Event::Took(address));
            }
        }
        let has_all = self.acting.len() == self.addresses.len();
        if self.acting.is_empty() && self.has_sessions {
            events.push(Event::EndSessions);
        } else if self.acting.is_empty() {
            self.awaits_second_until = now + HAND_BACK;
        } else if self.by_bgp && !self.has_sessions && (has_all || self.awaits_second_until <= now)
        {
            self.has_sessions = locks.take(Lock::Speaker)?;
            events.push(Event::OpenSessions);
        }
        Ok(events)
    }

    pub fn sessions_have_ended(&mut self, locks: &mut dyn Locks) {
        self.has_sessions = false;
        locks.release(Lock::Speaker);
    }
}
