//! The longest silence on each link after which a holder answered again, for `doctor` to compare
//! with the pools' timeouts.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Mac;

use super::sender::Neighbour;
use crate::model::network::LinkId;

/// A longer silence is a failure, which no timeout should outlast.
const LONGEST: Duration = Duration::from_secs(3);
const HOURS_REMEMBERED: u64 = 24;

/// The longest silence of each hour on each link.
#[derive(Default)]
pub struct Silences(BTreeMap<LinkId, BTreeMap<u64, (Duration, Mac)>>);

fn hour(now: Time) -> u64 {
    now.as_secs() / 3600
}

impl Silences {
    pub fn record(&mut self, node: Neighbour, length: Duration, now: Time) {
        if length <= LONGEST {
            let hours = self.0.entry(node.link).or_default();
            hours.retain(|then, _| hour(now) <= then + HOURS_REMEMBERED);
            let longest = hours.entry(hour(now)).or_default();
            *longest = (length, node.mac).max(*longest);
        }
    }

    pub fn longest(&self, now: Time) -> impl Iterator<Item = (LinkId, Mac, Duration)> {
        self.0.iter().filter_map(move |(link, hours)| {
            let recent = hours.range(hour(now).saturating_sub(HOURS_REMEMBERED)..);
            let (length, mac) = recent.map(|(_, longest)| *longest).max()?;
            Some((*link, mac, length))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_silence_of_a_day_is_kept_unless_it_was_a_failure() {
        let hours = |count: u64| Duration::from_secs(3600 * count);
        let mut silences = Silences::default();
        for (millis, at) in [(900, 0), (300, 0), (400, 10), (8000, 11)] {
            silences.record(Neighbour::broadcast(2), Duration::from_millis(millis), hours(at));
        }
        for (at, longest) in [(12, Some(900)), (25, Some(400)), (35, None)] {
            let found = silences.longest(hours(at)).next();
            assert_eq!(found.map(|(_, _, length)| length.as_millis()), longest);
        }
    }
}
