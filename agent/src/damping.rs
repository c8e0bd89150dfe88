//! Waits longer before a takeover, on a link where holders keep falling silent and then answering
//! again.
//!
//! A holder that is dead does not answer again, and one false alarm changes nothing. So a failover
//! on a sound link is never delayed.

use std::collections::VecDeque;
use std::time::Duration;

use holdfast_cluster::time::Time;

/// How long a false alarm is remembered, and how many it takes.
const MEMORY: Duration = Duration::from_secs(60);
const ALARMS_TO_DAMP: usize = 2;
const MOST_REMEMBERED: usize = 64;

#[derive(Default)]
pub struct Damping {
    /// When each false alarm's silence ended, and its length.
    alarms: VecDeque<(Time, Duration)>,
}

impl Damping {
    /// A holder has answered after `silence`. `timeout` is the silence after which its pool's
    /// timers call it dead.
    pub fn record(&mut self, silence: Duration, timeout: Duration, now: Time) {
        // A longer silence was a real failure, which no sensible timeout would have outlasted.
        if silence <= timeout || silence > (3 * timeout).max(Duration::from_secs(1)) {
            return;
        }
        match self.alarms.back_mut() {
            // When this node's own link fails, every holder falls silent at once.
            Some((ended, length)) if now.saturating_sub(silence) < *ended => {
                *length = silence.max(*length)
            }
            _ => self.alarms.push_back((now, silence)),
        }
        if self.alarms.len() > MOST_REMEMBERED {
            self.alarms.pop_front();
        }
    }

    /// Returns `None` unless the link is damped.
    pub fn longest_silence(&self, now: Time) -> Option<Duration> {
        let recent = self
            .alarms
            .iter()
            .filter(|(ended, _)| now < *ended + MEMORY)
            .map(|(_, length)| *length);
        if recent.clone().count() >= ALARMS_TO_DAMP { recent.max() } else { None }
    }

    /// How much longer than `timeout` to wait.
    pub fn extra(&self, timeout: Duration, now: Time) -> Duration {
        self.longest_silence(now)
            .map_or(Duration::ZERO, |longest| (2 * longest).saturating_sub(timeout))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_short_silences_within_a_minute_make_the_wait_twice_the_longer_one() {
        let ms = Duration::from_millis;
        let timeout = Duration::from_millis(250);
        // When each silence ended and its length, the present time, and the whole wait. All are in
        // milliseconds.
        type Case = (&'static str, &'static [(u64, u64)], u64, u64);
        let cases: [Case; 8] = [
            ("none", &[], 9000, 250),
            ("one", &[(1000, 400)], 9000, 250),
            ("two", &[(1000, 400), (5000, 300)], 9000, 800),
            ("two that the timeout allows", &[(1000, 250), (5000, 250)], 9000, 250),
            ("two real failures", &[(2000, 1001), (5000, 1001)], 9000, 250),
            ("two of a second", &[(2000, 1000), (5000, 1000)], 9000, 2000),
            ("one, seen of two holders", &[(1000, 400), (1010, 410)], 9000, 250),
            ("the first is a minute old", &[(1000, 400), (5000, 300)], 61_000, 250),
        ];
        for (case, silences, now, wait) in cases {
            let mut damping = Damping::default();
            for &(ended, length) in silences {
                damping.record(ms(length), timeout, ms(ended));
            }
            assert_eq!(timeout + damping.extra(timeout, ms(now)), ms(wait), "{case}");
        }
    }
}
