//! How often a node has failed lately. One that keeps failing waits longer and longer before
//! addresses return to it.

use std::time::Duration;

use holdfast_cluster::time::Time;

/// The wait after the second failure. The wait doubles with each further one.
const FIRST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(16 * 60);
/// A node that has not failed for this long after its wait starts afresh.
const FORGIVEN_AFTER: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Copy, Default)]
pub struct Flaps {
    pub failures: u32,
    wait_ends: Time,
    /// The node has got no address since its last failure, so any further takeover from it is part
    /// of that failure.
    is_down: bool,
}

impl Flaps {
    /// A standby has taken an address over from the node. Returns whether that is a new failure.
    pub fn lose_address(&mut self, now: Time) -> bool {
        if std::mem::replace(&mut self.is_down, true) {
            return false;
        }
        self.failures =
            if now < self.wait_ends + FORGIVEN_AFTER { self.failures.saturating_add(1) } else { 1 };
        let wait = match self.failures.checked_sub(2) {
            Some(doublings) => {
                FIRST_WAIT.saturating_mul(2_u32.saturating_pow(doublings)).min(LONGEST_WAIT)
            }
            None => Duration::ZERO,
        };
        self.wait_ends = now + wait;
        true
    }

    pub fn gain_address(&mut self) {
        self.is_down = false;
    }

    /// When the node's wait ends, if it is waiting.
    pub fn wait_ends(self, now: Time) -> Option<Time> {
        Some(self.wait_ends).filter(|end| now < *end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_begins_with_the_second_failure_and_doubles_until_the_node_has_been_sound_for_a_while()
     {
        let mut flaps = Flaps::default();
        let at = Time::from_secs;
        // When a standby takes over, whether the node had got an address before that, and the wait.
        // Times are in seconds.
        for (now, had_gained, wait) in [
            (10, true, 0),
            (20, false, 0),
            (30, true, 30),
            (70, true, 60),
            (729, true, 120),
            (1449, true, 0),
        ] {
            if had_gained {
                flaps.gain_address();
            }
            assert_eq!(flaps.lose_address(at(now)), had_gained);
            assert_eq!(flaps.wait_ends(at(now)), (wait > 0).then(|| at(now + wait)), "at {now} s");
        }
        for _ in 0..100 {
            flaps.gain_address();
            flaps.lose_address(at(2000));
        }
        assert_eq!(flaps.wait_ends(at(2000)), Some(at(2000) + LONGEST_WAIT));
    }
}
