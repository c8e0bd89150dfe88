//! The limit on ARP packets that a pool may set for its link.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;

use crate::model::maps::SetOrRemove;

/// A little over a second, because the switch counts by its own clock.
const WINDOW: Duration = Duration::from_millis(1050);

/// How much of the limit a packet may use up.
#[derive(Clone, Copy)]
pub enum Share {
    /// A reminder or a routine check may use a third.
    Spare,
    /// A claim may use two thirds.
    Claim,
    /// An answer to a client may use all of it.
    Answer,
}

#[derive(Default)]
pub struct ArpRateLimiter {
    limits: BTreeMap<Address, usize>,
    lowest: Option<usize>,
    sent: VecDeque<Time>,
}

impl ArpRateLimiter {
    pub fn set(&mut self, address: Address, limit: Option<usize>) {
        if self.limits.set(address, limit) != limit {
            self.lowest = self.limits.values().min().copied();
        }
    }

    pub fn is_limited(&self) -> bool {
        self.lowest.is_some()
    }

    /// Counts one packet, or says when there is room.
    pub fn take(&mut self, now: Time, share: Share) -> Result<(), Time> {
        let Some(limit) = self.lowest else { return Ok(()) };
        while self.sent.pop_front_if(|sent| *sent + WINDOW <= now).is_some() {}
        let allowed = match share {
            Share::Spare => limit / 3,
            Share::Claim => limit - limit / 3,
            Share::Answer => limit,
        };
        match self.sent.len().checked_sub(allowed.max(1)) {
            Some(oldest_in_the_way) => Err(self.sent[oldest_in_the_way] + WINDOW),
            None => {
                self.sent.push_back(now);
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Share::*;
    use super::*;

    #[test]
    fn the_lowest_limit_applies_and_leaves_room_for_answers() {
        let mut limiter = ArpRateLimiter::default();
        let now = Time::ZERO;
        limiter.set("192.0.2.1".parse().unwrap(), Some(30));
        limiter.set("192.0.2.2".parse().unwrap(), Some(3));
        assert_eq!(
            [Spare, Spare, Claim, Claim, Answer, Answer]
                .map(|share| limiter.take(now, share).is_ok()),
            [true, false, true, false, true, false]
        );
        assert_eq!(limiter.take(now, Claim), Err(WINDOW));
        assert_eq!(limiter.take(WINDOW, Claim), Ok(()));
    }
}
