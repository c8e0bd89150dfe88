//! How long to wait for the API server.
//!
//! A short deadline finds a server that hangs. But a webhook that is down makes every write of a
//! kind wait for its timeout, which is 10 s by default and 30 s at most, and a write that is
//! cancelled before that never succeeds.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::call::{Call, Kind, Verb};

pub const SHORTEST: Duration = Duration::from_secs(4);
const LONGEST: Duration = Duration::from_secs(35);

/// Calls that take a similar time: the reads of one kind, or its writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class(Kind, bool);

impl Class {
    pub fn of(call: &Call) -> Self {
        Self(call.target.kind, call.verb == Verb::Get)
    }
}

#[derive(Default)]
pub struct Pace(BTreeMap<Class, Duration>);

impl Pace {
    /// After this the call counts as failed, but it may still land.
    pub fn deadline(&self, class: Class) -> Duration {
        self.0.get(&class).copied().unwrap_or(SHORTEST)
    }

    pub fn timed_out(&mut self, class: Class, after: Duration) {
        self.0.insert(class, (4 * after).clamp(self.deadline(class), LONGEST));
    }

    pub fn succeeded(&mut self, class: Class, took: Duration) {
        self.0.insert(class, (2 * took).max(self.deadline(class) / 2).clamp(SHORTEST, LONGEST));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_grows_with_timeouts_and_shrinks_again_for_that_class_alone() {
        let mut pace = Pace::default();
        let writes = Class(Kind::Lease, false);
        let seconds = Duration::from_secs;
        // Whether a call succeeded, how long it took, and the next deadline.
        for (succeeded, took, next) in [
            (false, 4, 16),
            (false, 4, 16),
            (true, 10, 20),
            (false, 20, 35),
            (true, 10, 20),
            (true, 0, 10),
            (true, 0, 5),
        ] {
            if succeeded {
                pace.succeeded(writes, seconds(took));
            } else {
                pace.timed_out(writes, seconds(took));
            }
            assert_eq!(pace.deadline(writes), seconds(next));
            assert_eq!(pace.deadline(Class(Kind::Lease, true)), SHORTEST);
        }
    }
}
