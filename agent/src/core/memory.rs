//! What lets an agent carry on after a restart while the API is down, and when it is saved.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use holdfast_crds::{Address, Link, VipAssignmentSpec, is_default};
use serde::{Deserialize, Serialize};

use crate::avoidance::Catalog;
use crate::connections::PublishedKey;
use crate::egress::Remembered;
use crate::liveness;
use crate::model::router::Peer;

/// The whole memory is written each time, so changes are gathered, and for longer when there are
/// many addresses.
const GATHER: Duration = Duration::from_millis(100);
const GATHER_PER_ADDRESS: Duration = Duration::from_micros(500);
const BETWEEN_HEARTBEATS: Duration = Duration::from_secs(7);
/// The greatest age of a heartbeat after a restart. That is the pause between two heartbeats, plus
/// an address's lifetime.
const RESTART: Duration = BETWEEN_HEARTBEATS.saturating_add(ADDRESS_LIFETIME);

/// The content of `plan.json`. Its keys are a released format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// The API servers' own addresses.
    pub servers: Vec<SocketAddr>,
    /// The BGP peers with their passwords, so only root may read the file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub peers: Vec<Peer>,
    pub plans: Vec<VipAssignmentSpec>,
    /// The other nodes' links.
    #[serde(rename = "fellows")]
    pub peer_nodes: BTreeMap<String, Vec<Link>>,
    /// The control plane's addresses, under the name of each node that may hold them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty", rename = "controlPlane")]
    pub control_plane: BTreeMap<String, Vec<Address>>,
    /// The routed addresses among the plans that were not announced yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty", rename = "heldBack")]
    pub held_back: Vec<Address>,
    /// The other nodes' keys for replication.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub keys: BTreeMap<String, PublishedKey>,
    /// The addresses that select pods.
    #[serde(default, skip_serializing_if = "Remembered::is_empty")]
    pub egress: Remembered,
    /// The other nodes that answer pings, or did.
    #[serde(default, skip_serializing_if = "is_default")]
    pub liveness: liveness::Remembered,
    /// The Services that have pods on several nodes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub backends: Catalog,
}

/// A note that the agent writes every few seconds. The note tells the next agent how far to trust
/// the saved plans.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heartbeat {
    /// For how much longer the operator was certain to wait for this node before it forgets a freed
    /// address.
    pub reserved_for: Duration,
}

/// What to write to the disk, in this order.
pub struct Save {
    /// This is `None` if the memory has not changed.
    pub memory: Option<Memory>,
    pub heartbeat: Heartbeat,
}

/// What an agent finds on the disk.
pub struct Recalled {
    pub memory: Memory,
    /// The last heartbeat and its age. There is none if the machine has booted since.
    pub heartbeat: Option<(Heartbeat, Duration)>,
}

impl Recalled {
    /// Whether the last agent ran until a moment ago, so that this one only carries on.
    pub fn is_restart(&self) -> bool {
        self.heartbeat.is_some_and(|(_, age)| age < RESTART)
    }

    pub fn reserved_for(&self) -> Duration {
        self.heartbeat
            .map_or(Duration::ZERO, |(heartbeat, age)| heartbeat.reserved_for.saturating_sub(age))
    }
}

#[derive(Default)]
pub struct SaveSchedule {
    /// When to write the changes to the memory, if there are any.
    due: Option<Time>,
    next_heartbeat: Time,
    in_flight: Option<InFlight>,
    /// The last write of the memory has failed.
    failed: bool,
    /// Until then, the next agent would act on what the disk has.
    trusted_until: Time,
    /// The freed addresses that the disk may still have as in use.
    unsaved_freed: BTreeSet<Address>,
}

struct InFlight {
    trusted_until: Time,
    freed: BTreeSet<Address>,
    has_memory: bool,
}

impl SaveSchedule {
    /// The disk has a heartbeat from the last agent.
    pub fn inherit(&mut self, recalled: &Recalled, now: Time) {
        if recalled.heartbeat.is_some() {
            self.trusted_until = now + recalled.reserved_for().max(RESTART);
        }
    }

    pub fn mark_dirty(&mut self, now: Time, addresses: usize) {
        self.due.get_or_insert(now + GATHER + GATHER_PER_ADDRESS * addresses as u32);
    }

    /// An address has been freed. The operator must not be told that this node has let go until a
    /// restart cannot revive it.
    pub fn freed(&mut self, address: Address) {
        self.unsaved_freed.insert(address);
    }

    pub fn could_revive(&self, address: Address) -> bool {
        self.unsaved_freed.contains(&address)
            || self.in_flight.as_ref().is_some_and(|save| save.freed.contains(&address))
    }

    pub fn is_dirty(&self) -> bool {
        self.due.is_some() || self.failed
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.in_flight
            .is_none()
            .then(|| self.due.map_or(self.next_heartbeat, |due| due.min(self.next_heartbeat)))
    }

    /// Returns the save to start now, if one is due.
    pub fn start(
        &mut self,
        heartbeat: Heartbeat,
        memory: impl FnOnce() -> Memory,
        now: Time,
    ) -> Option<Save> {
        self.poll_timeout().filter(|due| *due <= now)?;
        let has_memory = self.is_dirty();
        self.due = None;
        self.next_heartbeat = now + BETWEEN_HEARTBEATS;
        let trusted_until = now + heartbeat.reserved_for.max(RESTART);
        let freed = std::mem::take(&mut self.unsaved_freed);
        self.in_flight = Some(InFlight { trusted_until, freed, has_memory });
        Some(Save { memory: has_memory.then(memory), heartbeat })
    }

    /// Returns the freed addresses that can no longer be revived.
    pub fn finish(&mut self, succeeded: bool, now: Time) -> BTreeSet<Address> {
        let Some(save) = self.in_flight.take() else { return BTreeSet::new() };
        self.failed = save.has_memory && !succeeded;
        if succeeded {
            self.trusted_until = save.trusted_until;
        } else if now < self.trusted_until {
            self.unsaved_freed.extend(save.freed);
            return BTreeSet::new();
        }
        save.freed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_freed_address_could_be_revived_until_it_is_saved_or_the_last_heartbeat_has_run_out() {
        let at = Time::from_secs;
        let address = "192.0.2.64".parse().unwrap();
        let heartbeat = Heartbeat { reserved_for: at(100) };
        // When each save is made and whether it succeeds, after one that succeeded at 0.
        let cases: [(&[(u64, bool)], bool); 5] = [
            (&[], true),
            (&[(2, true)], false),
            (&[(2, false), (99, false)], true),
            (&[(2, false), (9, true)], false),
            (&[(2, false), (100, false)], false),
        ];
        for (saves, could_revive) in cases {
            let mut schedule = SaveSchedule::default();
            assert!(
                schedule
                    .start(heartbeat, Memory::default, at(0))
                    .is_some_and(|save| save.memory.is_none())
            );
            schedule.finish(true, at(0));
            schedule.freed(address);
            schedule.mark_dirty(at(1), 1);
            for &(now, succeeded) in saves {
                assert!(
                    schedule
                        .start(heartbeat, Memory::default, at(now))
                        .is_some_and(|save| save.memory.is_some())
                );
                assert!(schedule.could_revive(address));
                schedule.finish(succeeded, at(now));
            }
            assert_eq!(schedule.could_revive(address), could_revive, "{saves:?}");
        }
    }
}
