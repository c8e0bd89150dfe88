//! Another host uses an address that this node has. The node keeps it and defends it, as in RFC
//! 5227, 2.4 (c).
//!
//! IPv6 has no such rule of its own, and gets the same one with neighbour advertisements.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use super::sender::{Neighbour, Sender};
use crate::model::action::{Action, Milestone};
use crate::model::frame::{Body, Notice};
use crate::model::network::LinkId;

/// The least time between two defences, so that two hosts that both defend do not flood the link.
const DEFEND_INTERVAL: Duration = Duration::from_secs(10);
/// The host is asked by unicast whether it still has the address, which changes no other host's
/// cache.
const ASK_EVERY: Duration = Duration::from_secs(1);
const GONE_AFTER: Duration = Duration::from_millis(3500);

/// How a host has shown that it uses the address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sign {
    /// The host has announced the address, or sent a request from it.
    Spoke,
    /// A request was answered in its name, perhaps by a switch and for a host that is gone.
    Answered,
}

#[derive(Default)]
pub struct Defence {
    suspect: Option<Suspect>,
    next_defence: Time,
}

struct Suspect {
    /// The host that was heard last, and the one that has been asked and has not answered yet.
    latest: Mac,
    asked: Option<Mac>,
    /// The host that certainly has the address, and the one that has been reported.
    proven: Option<Mac>,
    reported: Option<Mac>,
    last_heard: Time,
    next_step: Time,
    /// The host has shown itself since the last defence.
    undefended: bool,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Nothing,
    StepAt(Time),
    /// The other host has gone, so the neighbours must be told again where the address is.
    Gone,
}

impl Defence {
    pub fn duplicate(&self) -> Option<Mac> {
        self.suspect.as_ref()?.reported
    }

    /// Returns when to call [`Self::step`]. A host that is new has `delay` to turn out to be a
    /// static pod.
    pub fn heard(&mut self, from: Mac, sign: Sign, delay: Duration, now: Time) -> Time {
        let suspect = self.suspect.get_or_insert(Suspect {
            latest: from,
            asked: None,
            proven: None,
            reported: None,
            last_heard: now,
            next_step: now + delay,
            undefended: false,
        });
        suspect.latest = from;
        let is_confirmed = suspect.asked.take_if(|asked| *asked == from).is_some();
        if is_confirmed || sign == Sign::Spoke {
            suspect.last_heard = now;
            suspect.undefended = true;
            // Only an answer replaces the host that is named, so a flood from made-up MACs is
            // reported once.
            if is_confirmed || suspect.proven.is_none() {
                suspect.proven = Some(from);
            }
            if suspect.reported.is_none() {
                suspect.next_step = suspect.next_step.min(now + delay);
            }
        }
        suspect.next_step
    }

    /// The host has turned out to be one of Holdfast's, and the conflict with it is settled in
    /// another way.
    pub fn dismiss(&mut self, mac: Mac) {
        self.suspect.take_if(|suspect| suspect.proven.unwrap_or(suspect.latest) == mac);
    }

    /// Unless the node `may_defend` the address, it only finds out whether the host still has it.
    pub fn step(
        &mut self,
        link: LinkId,
        address: Address,
        may_defend: bool,
        net: &mut Sender,
    ) -> Outcome {
        let Some(suspect) = &mut self.suspect else { return Outcome::Nothing };
        let now = net.env.now;
        if now < suspect.next_step {
            return Outcome::StepAt(suspect.next_step);
        }
        if now >= suspect.last_heard + GONE_AFTER {
            let was_reported =
                self.suspect.take().is_some_and(|suspect| suspect.reported.is_some());
            if !was_reported {
                return Outcome::Nothing;
            }
            net.out.push_back(Action::Reached(address, Milestone::DuplicateGone));
            return Outcome::Gone;
        }
        if let Some(mac) = suspect.proven.filter(|mac| suspect.reported != Some(*mac)) {
            suspect.reported = Some(mac);
            net.out.push_back(Action::Reached(address, Milestone::Duplicate(mac)));
        }
        if suspect.undefended
            && may_defend
            && self.next_defence <= now
            && net
                .try_send(Neighbour::broadcast(link), Body::Announce { target: address.0 })
                .is_ok()
        {
            suspect.undefended = false;
            self.next_defence = now + DEFEND_INTERVAL;
        }
        let answered = if suspect.asked.is_none() { suspect.proven } else { None };
        let host = Neighbour { link, mac: answered.unwrap_or(suspect.latest) };
        suspect.asked = Some(host.mac);
        // A request that the limit on ARP holds up is sent in the next step.
        let _ = net.solicit(host, address.0);
        net.notify(host, address, Notice::Ask);
        suspect.next_step = now + ASK_EVERY;
        Outcome::StepAt(suspect.next_step)
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::layer2::fixture::{Bench, FOREIGN_HOST, LINK};

    /// A host shows itself at these times, and answers requests during `present`. Returns what the
    /// node does in 30 s, with the times. All times are in milliseconds.
    fn story(signs: impl Iterator<Item = (u64, Sign)>, present: Range<u64>) -> Vec<String> {
        let mut bench = Bench::new();
        let mut defence = Defence::default();
        let mut story = Vec::new();
        let mut signs = signs.peekable();
        for millis in (0..30_000).step_by(10) {
            bench.env.now = Time::from_millis(millis);
            if let Some((_, sign)) = signs.next_if(|(at, _)| *at == millis) {
                defence.heard(FOREIGN_HOST, sign, Duration::ZERO, bench.env.now);
            }
            defence.step(LINK, "192.0.2.64".parse().unwrap(), true, &mut bench.sender());
            for action in bench.take_actions() {
                match action {
                    Action::Send(_, frame) if matches!(frame.body, Body::Announce { .. }) => {
                        story.push(format!("defend {millis}"))
                    }
                    Action::Send(_, frame) if frame.body.is_arp() && present.contains(&millis) => {
                        defence.heard(frame.to, Sign::Answered, Duration::ZERO, bench.env.now);
                    }
                    Action::Reached(_, Milestone::Duplicate(FOREIGN_HOST)) => {
                        story.push(format!("report {millis}"))
                    }
                    Action::Reached(_, Milestone::DuplicateGone) => {
                        story.push(format!("gone {millis}"))
                    }
                    _ => {}
                }
            }
        }
        story
    }

    #[test]
    fn a_duplicate_is_reported_once_and_defended_every_ten_seconds_until_it_goes() {
        let once = |sign| [(0, sign)].into_iter();
        let babble = (0..25_000).step_by(100).map(|at| (at, Sign::Spoke));
        assert_eq!(story(once(Sign::Spoke), 0..0), ["report 0", "defend 0", "gone 4000"]);
        assert_eq!(
            story(once(Sign::Spoke), 0..12_000),
            ["report 0", "defend 0", "defend 10000", "gone 15000"]
        );
        assert_eq!(
            story(babble, 0..0),
            ["report 0", "defend 0", "defend 10000", "defend 20000", "gone 29000"]
        );
        assert_eq!(story(once(Sign::Answered), 0..2000), ["report 10", "defend 10", "gone 5010"]);
        assert_eq!(
            story(once(Sign::Answered), 0..0),
            [""; 0],
            "a switch has answered for a host that is gone"
        );
    }
}
