//! Time as an argument: deciding code never reads a clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

/// A moment, as the time since the program started.
pub type Time = Duration;

/// The next whole multiple of `interval`. Periodic work that keeps to such beats shares one waking
/// of the program.
pub fn next_beat(now: Time, interval: Duration) -> Time {
    now + interval
        - Duration::from_nanos(
            now.as_nanos().checked_rem(interval.as_nanos()).unwrap_or_default() as u64
        )
}

/// Turns a [`Time`] into a date, for the few API fields that need one. No decision depends on it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Calendar(pub Timestamp);

impl Calendar {
    fn at(self, now: Time) -> Timestamp {
        self.0.checked_add(now).unwrap_or(self.0)
    }

    pub fn seconds(self, now: Time) -> String {
        format!("{:.0}", self.at(now))
    }

    pub fn micros(self, now: Time) -> String {
        format!("{:.6}", self.at(now))
    }

    pub fn unix_millis(self, now: Time) -> i64 {
        self.at(now).as_millisecond()
    }
}

/// At most one deadline per key.
#[derive(Debug)]
pub struct Timers<K> {
    by_key: BTreeMap<K, Time>,
    by_time: BTreeSet<(Time, K)>,
}

impl<K> Default for Timers<K> {
    fn default() -> Self {
        Self { by_key: BTreeMap::new(), by_time: BTreeSet::new() }
    }
}

impl<K: Ord + Clone> Timers<K> {
    pub fn set(&mut self, key: K, at: Time) {
        self.cancel(&key);
        self.by_key.insert(key.clone(), at);
        self.by_time.insert((at, key));
    }

    /// Sets the deadline unless the key has an earlier one.
    pub fn no_later_than(&mut self, key: K, at: Time) {
        if self.by_key.get(&key).is_none_or(|old| at < *old) {
            self.set(key, at);
        }
    }

    pub fn cancel(&mut self, key: &K) {
        if let Some((key, at)) = self.by_key.remove_entry(key) {
            self.by_time.remove(&(at, key));
        }
    }

    pub fn contains(&self, key: &K) -> bool {
        self.by_key.contains_key(key)
    }

    pub fn next(&self) -> Option<Time> {
        self.by_time.first().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Time) -> Option<K> {
        if self.next()? > now {
            return None;
        }
        let (_, key) = self.by_time.pop_first()?;
        self.by_key.remove(&key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_fires_once_at_its_latest_setting() {
        let mut timers = Timers::default();
        let s = Duration::from_secs;
        timers.set("a", s(1));
        timers.set("a", s(3));
        timers.set("b", s(2));
        timers.no_later_than("b", s(9));
        assert_eq!(timers.pop_due(s(1)), None);
        assert_eq!([(); 3].map(|()| timers.pop_due(s(3))), [Some("b"), Some("a"), None]);
    }
}
