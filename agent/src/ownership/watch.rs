//! Checking on another node: once per node and link, however many addresses it holds.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use holdfast_crds::timing::ADDRESS_LIFETIME;

use super::world::{Peer, Timer, World};
use crate::frame::Notice;

/// A holder checks on the nodes that might also have its addresses, to notice when a partition heals.
const RIVAL_INTERVAL: Duration = Duration::from_millis(250);
const RIVAL_TIMEOUT: Duration = Duration::from_millis(600);
const PAUSED: Duration = Duration::from_millis(150);
/// The pace of checks by ARP or NS, for a node that answers nothing else.
const ARP_INTERVAL: Duration = Duration::from_secs(1);
const ARP_TIMEOUT: Duration = Duration::from_millis(2500);
/// A node that is alive and has answered no echo for this long is behind a firewall.
const BLOCKED_AFTER: Duration = Duration::from_secs(2);
/// After this long, an agent that has stopped has no addresses left.
pub const SURELY_LAPSED: Duration = ADDRESS_LIFETIME.saturating_add(Duration::from_secs(1));

/// Watches with the same interval check at the same moments, so the agent wakes once for all of them.
fn next_beat(now: Time, interval: Duration) -> Time {
    now + interval - Duration::from_nanos(now.as_nanos().checked_rem(interval.as_nanos()).unwrap_or_default() as u64)
}

/// Pools with different timers get a watch each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WatchKey {
    pub peer: Peer,
    pub interval: Duration,
    pub timeout: Duration,
}

impl WatchKey {
    pub fn all_of(peer: Peer) -> std::ops::RangeInclusive<Self> {
        let at = |time| Self { peer, interval: time, timeout: time };
        at(Duration::ZERO)..=at(Duration::MAX)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// An echo reply from the node's own address or a VIP.
    Echo(Address),
    /// Its agent's answer to a question.
    Agent(Address),
    /// Its answer to ARP or NS for the address.
    Arp(Address),
}

#[derive(Default)]
pub struct Watch {
    /// The addresses that the node holds, and that we would take over.
    followed: BTreeSet<Address>,
    /// The addresses that it should not have.
    rivalled: BTreeSet<Address>,
    wake: Time,
    next_check: Time,
    deadline: Time,
    silent: bool,
    /// It has been silent, and has not been asked since what it took meanwhile.
    was_away: bool,
    checks: u32,
    /// Checks since the last echo reply.
    unanswered: u32,
    cursor: Option<Address>,
    /// The VIP of the last check, until it answers.
    pending: Option<Address>,
    /// VIPs that have missed an echo while their node answered, and when each counts as lost.
    suspects: BTreeMap<Address, Time>,
    vip_echo_works: bool,
    solicited: Option<Time>,
    /// Since when ARP has been the only sign of life.
    by_arp: Option<Time>,
}

impl Watch {
    pub fn join(&mut self, key: WatchKey, address: Address, follow: bool, world: &mut World) {
        let first = self.followed.is_empty() && (follow || self.rivalled.is_empty());
        if follow { &mut self.followed } else { &mut self.rivalled }.insert(address);
        if first {
            self.next_check = next_beat(world.now, self.timers(key).0);
            self.wake = self.next_check;
            world.timers.set(Timer::Watch(key), self.wake);
        }
        // An address is followed only on a fresh sign that the node has it.
        if first || (follow && self.silent) {
            self.deadline = world.now + self.timers(key).1;
            self.silent &= !follow;
        }
    }

    pub fn leave(&mut self, address: Address, follow: bool) {
        if follow { &mut self.followed } else { &mut self.rivalled }.remove(&address);
        self.suspects.remove(&address);
        self.pending.take_if(|pending| *pending == address);
    }

    pub fn is_unused(&self) -> bool {
        self.followed.is_empty() && self.rivalled.is_empty()
    }

    fn timers(&self, key: WatchKey) -> (Duration, Duration) {
        if self.followed.is_empty() { (RIVAL_INTERVAL, RIVAL_TIMEOUT) } else { (key.interval, key.timeout) }
    }

    /// The node is alive, and silence to an echo would not show that it lacks an address.
    pub fn hides_addresses(&self) -> bool {
        !self.silent && (self.unanswered > 1 || !self.vip_echo_works)
    }

    pub fn is_echo_blocked(&self, key: WatchKey) -> bool {
        !self.silent && self.timers(key).0.saturating_mul(self.unanswered) >= BLOCKED_AFTER + key.timeout
    }

    /// Returns the addresses to ask about, if the node has just come back.
    pub fn heard(&mut self, key: WatchKey, sign: Sign, world: &World) -> Vec<Address> {
        let mut timeout = self.timers(key).1;
        match sign {
            Sign::Echo(address) | Sign::Agent(address) => {
                if matches!(sign, Sign::Echo(_)) {
                    self.unanswered = 0;
                    self.vip_echo_works |= self.followed.contains(&address);
                }
                self.suspects.remove(&address);
                self.pending.take_if(|pending| *pending == address);
                (self.by_arp, self.solicited) = (None, None);
            }
            // Only an answer to our unicast counts. The kernel's broadcasts may be answered by the switch.
            Sign::Arp(address) => {
                let own = world.fellows.owns(key.peer.mac, address.0);
                let asked = self.solicited.is_some_and(|at| world.now < at + key.timeout);
                if !asked || !(own || self.followed.contains(&address)) {
                    return Vec::new();
                }
                self.by_arp.get_or_insert(world.now);
                timeout = timeout.max(ARP_TIMEOUT);
            }
        }
        self.deadline = world.now + timeout;
        self.silent = false;
        if std::mem::take(&mut self.was_away) { self.rivalled.iter().copied().collect() } else { Vec::new() }
    }

    /// Returns the followed addresses that the node seems to have lost.
    pub fn tick(&mut self, key: WatchKey, world: &mut World) -> Vec<Address> {
        let (now, (interval, _)) = (world.now, self.timers(key));
        // Silence counts only while checks are really being sent.
        let late = now.saturating_sub(self.wake);
        if late > interval / 2 {
            self.deadline += late;
            self.suspects.values_mut().for_each(|deadline| *deadline += late);
        }
        // The node may have taken over during our pause, and not have noticed that we were away.
        if late > PAUSED {
            self.rivalled.iter().for_each(|address| world.tell(key.peer, *address, Notice::Ask));
        }
        let mut lost: Vec<_> =
            self.suspects.extract_if(.., |_, deadline| *deadline <= now).map(|pair| pair.0).collect();
        let falls_silent = !self.silent && self.deadline <= now;
        if falls_silent || self.by_arp.is_some_and(|since| since + SURELY_LAPSED <= now) {
            lost = self.followed.iter().copied().collect();
            self.silent |= falls_silent;
            self.was_away |= falls_silent;
            self.by_arp = self.by_arp.and(Some(now)).filter(|_| !falls_silent);
        }
        let arp_due = self.by_arp.is_some() && self.solicited.is_none_or(|at| at + ARP_INTERVAL <= now);
        if (falls_silent || arp_due)
            && let Some(vip) = self.followed.first()
            && world.solicit(key.peer, world.fellows.own_address(key.peer.mac, vip.0).unwrap_or(vip.0)).is_ok()
        {
            self.solicited = Some(now);
        }
        if self.next_check <= now {
            self.check(key, world);
            self.next_check = next_beat(now, interval);
        }
        let deadlines = self.suspects.values().chain(Some(&self.deadline).filter(|_| !self.silent));
        self.wake = deadlines.fold(self.next_check, |soonest, deadline| soonest.min(*deadline));
        world.timers.set(Timer::Watch(key), self.wake);
        lost
    }

    fn check(&mut self, key: WatchKey, world: &mut World) {
        let (peer, following) = (key.peer, !self.followed.is_empty());
        if let Some(missed) = self.pending.take().filter(|_| self.unanswered == 0) {
            let deadline = world.now + key.timeout.saturating_sub(key.interval);
            if self.suspects.is_empty() && self.vip_echo_works {
                self.suspects = self.followed.iter().map(|address| (*address, deadline + key.interval)).collect();
            }
            self.suspects.entry(missed).and_modify(|old| *old = deadline.min(*old)).or_insert(deadline);
        }
        for suspect in self.suspects.keys() {
            world.echo(peer, suspect.0);
            world.tell(peer, *suspect, Notice::Ask);
        }
        let rotation = if following { &self.followed } else { &self.rivalled };
        let after = self.cursor.map_or(Bound::Unbounded, Bound::Excluded);
        let Some(&vip) = rotation.range((after, Bound::Unbounded)).next().or(rotation.first()) else { return };
        let own = world.fellows.own_address(peer.mac, vip.0);
        if let Some(own) = own {
            world.echo(peer, own);
        }
        if following || own.is_none() {
            world.echo(peer, vip.0);
        }
        if self.unanswered > 0 {
            world.tell(peer, vip, Notice::Ask);
        }
        // Now and then, in case a conflict's every frame was lost.
        if self.checks.is_multiple_of(8)
            && let Some(address) = world.random.choice(&self.rivalled)
        {
            world.tell(peer, *address, Notice::Ask);
        }
        (self.cursor, self.pending) = (Some(vip), Some(vip).filter(|_| following));
        (self.checks, self.unanswered) = (self.checks.wrapping_add(1), self.unanswered.saturating_add(1));
    }
}
