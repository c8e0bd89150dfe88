//! Finds out whether other nodes still answer pings that the kernel routes. Each user brings its
//! own thresholds.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::Address;

use crate::damping::Damping;

/// A silence must be confirmed in two rounds, because a witness's first reply may predate the
/// failure of this node's own link, or be the first after a gap in it.
const CONFIRMATIONS: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub ip: IpAddr,
    pub interval: Duration,
    /// The number of pings that may go unanswered before the target is suspected. Silence is
    /// counted in pings that were really sent, so a pause of this process is not taken for one.
    pub patience: u32,
}

/// Who must answer to show that it is the target that has failed, and not this node's own network.
pub enum Witnesses {
    NotNeeded,
    AnyOf(Vec<IpAddr>),
}

#[derive(Default)]
pub struct Round {
    pub pings: Vec<IpAddr>,
    /// The addresses whose target has now become silent.
    pub affected: Vec<Address>,
}

#[derive(Default)]
struct Progress {
    /// The addresses for whose sake the target is pinged.
    addresses: BTreeSet<Address>,
    /// The addresses for which the target's silence counts only after its next reply.
    unheard: BTreeSet<Address>,
    /// The pings since the last reply. Counting begins with the first reply, because a firewall may
    /// drop them all.
    unanswered: Option<u32>,
    /// The witnesses that were pinged in this round, until one of them answers.
    asked: Vec<IpAddr>,
    confirmations: u8,
}

#[derive(Default)]
pub struct PingMonitor {
    targets: BTreeMap<Target, Progress>,
    timers: Timers<Target>,
    damping: Damping,
}

impl Progress {
    fn is_silent(&self) -> bool {
        self.confirmations >= CONFIRMATIONS
    }
}

impl PingMonitor {
    /// From now on, the address needs exactly these targets. A new target is first pinged at
    /// `first_ping`.
    pub fn watch(&mut self, address: Address, targets: &[Target], first_ping: Time) {
        for (target, progress) in &mut self.targets {
            if !targets.contains(target) {
                progress.addresses.remove(&address);
                progress.unheard.remove(&address);
            }
        }
        for &target in targets {
            self.targets.entry(target).or_default().addresses.insert(address);
            if !self.timers.contains(&target) {
                self.timers.set(target, first_ping);
            }
        }
    }

    pub fn is_silent(&self, target: Target) -> bool {
        self.targets.get(&target).is_some_and(Progress::is_silent)
    }

    /// The target has just taken the address from this node. If the two cannot reach each other,
    /// taking it back would go on for ever, so its silence counts only after its next reply.
    pub fn await_reply(&mut self, address: Address, target: Target) {
        self.targets.entry(target).or_default().unheard.insert(address);
    }

    pub fn has_fallen_silent(&self, address: Address, target: Target) -> bool {
        let progress = self.targets.get(&target);
        progress
            .is_some_and(|progress| progress.is_silent() && !progress.unheard.contains(&address))
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next()
    }

    /// Begins the next round for one target, if any was due at `due`.
    pub fn poll(
        &mut self,
        due: Time,
        now: Time,
        witnesses: impl FnOnce(IpAddr) -> Witnesses,
    ) -> Option<Round> {
        let target = self.timers.pop_due(due)?;
        let progress = self.targets.get_mut(&target)?;
        let mut round = Round::default();
        if progress.addresses.is_empty() {
            self.targets.remove(&target);
            return Some(round);
        }
        self.timers.set(target, now + target.interval);
        progress.asked.clear();
        let extra = self.damping.extra(target.interval * target.patience, now);
        let patience = target.patience + extra.div_duration_f64(target.interval).ceil() as u32;
        if progress.unanswered >= Some(patience) && !progress.is_silent() {
            match witnesses(target.ip) {
                Witnesses::NotNeeded => progress.confirmations += 1,
                Witnesses::AnyOf(witnesses) => progress.asked = witnesses,
            }
            if progress.is_silent() {
                round.affected.extend(&progress.addresses);
            }
        }
        progress.unanswered = progress.unanswered.map(|count| count.saturating_add(1));
        round.pings.push(target.ip);
        round.pings.extend(&progress.asked);
        Some(round)
    }

    /// Returns the addresses whose target has now become silent, or has come back.
    pub fn handle_reply(&mut self, from: IpAddr, now: Time) -> Vec<Address> {
        let mut affected = Vec::new();
        for (target, progress) in &mut self.targets {
            let was_silent = progress.is_silent();
            if target.ip == from {
                // Two lost pings in a row warn of a bad link before it has caused a takeover.
                let silence = target.interval * progress.unanswered.unwrap_or(0);
                self.damping.record(silence, 2 * target.interval, now);
                progress.unheard.clear();
                progress.unanswered = Some(0);
                progress.confirmations = 0;
                progress.asked.clear();
            } else if progress.asked.contains(&from) {
                progress.confirmations += 1;
                progress.asked.clear();
            }
            if progress.is_silent() != was_silent {
                affected.extend(&progress.addresses);
            }
        }
        affected
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 2));
    const ROUTER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 254));
    const TARGET: Target = Target { ip: NODE, interval: Duration::from_millis(100), patience: 3 };

    #[test]
    fn a_node_is_silent_only_if_it_once_answered_and_two_rounds_have_confirmed_its_silence() {
        let address = "198.18.0.1".parse().unwrap();
        // Each letter is one round, and says who replies in it: the node, the router or nobody.
        for (needs_witness, replies, is_silent, changes) in [
            (true, "nrrrrr", true, 1),
            (true, "nrrrr", false, 0),
            (true, "rrrrrrrr", false, 0),
            (true, "n-------", false, 0),
            (true, "n---r--r", true, 1),
            (true, "nrrrrrn", false, 2),
            (false, "------", false, 0),
            (false, "n----", false, 0),
            (false, "n-----", true, 1),
            (false, "n-------", true, 1),
            (false, "n-----n", false, 2),
        ] {
            let mut monitor = PingMonitor::default();
            monitor.watch(address, &[TARGET], Time::ZERO);
            let mut affected = Vec::new();
            for reply in replies.chars() {
                let now = monitor.poll_timeout().unwrap();
                let witnesses = |_| {
                    if needs_witness {
                        Witnesses::AnyOf(vec![ROUTER])
                    } else {
                        Witnesses::NotNeeded
                    }
                };
                affected.extend(monitor.poll(now, now, witnesses).unwrap().affected);
                if reply != '-' {
                    affected.extend(
                        monitor.handle_reply(if reply == 'n' { NODE } else { ROUTER }, now),
                    );
                }
            }
            assert_eq!(
                (monitor.is_silent(TARGET), affected),
                (is_silent, vec![address; changes]),
                "{replies}"
            );
        }
    }

    #[test]
    fn a_node_is_pinged_once_for_all_addresses_and_only_while_one_needs_it() {
        let addresses = ["198.18.0.1", "198.18.0.2"].map(|address| address.parse().unwrap());
        let mut monitor = PingMonitor::default();
        for address in addresses {
            monitor.watch(address, &[TARGET], Time::ZERO);
        }
        for (address, pings) in addresses.into_iter().zip([vec![NODE], vec![]]) {
            monitor.watch(address, &[], Time::ZERO);
            let now = monitor.poll_timeout().unwrap();
            assert_eq!(monitor.poll(now, now, |_| Witnesses::NotNeeded).unwrap().pings, pings);
        }
        assert_eq!(monitor.poll_timeout(), None);
    }
}
