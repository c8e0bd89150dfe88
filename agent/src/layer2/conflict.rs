//! Two nodes have one address. The API decides which keeps it, or a fixed order if the API does not
//! answer in time.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Mac;

use crate::model::frame::Priority;

/// How long the two wait for the API.
const API_DEADLINE: Duration = Duration::from_millis(300);
/// How often they ask each other meanwhile.
pub const ASK_EVERY: Duration = Duration::from_millis(60);

pub struct Conflict {
    /// The other node that has the address.
    pub other: Mac,
    /// The other node's priority, or `None` if only its kernel has answered.
    priority: Option<Priority>,
    last_heard: Time,
    deadline: Time,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    /// Ask the other node again, and look again at this time.
    Undecided(Time),
    Yield,
    Keep,
}

impl Conflict {
    pub fn new(other: Mac, priority: Option<Priority>, now: Time) -> Self {
        Self { other, priority, last_heard: now, deadline: now + API_DEADLINE }
    }

    /// The node `from` has shown that it has the address. `ours` is this node's priority and MAC.
    pub fn heard(
        &mut self,
        from: Mac,
        priority: Option<Priority>,
        ours: (Priority, Mac),
        now: Time,
    ) {
        if from == self.other {
            self.priority = priority.or(self.priority);
            self.last_heard = now;
        } else if priority.is_some_and(|priority| priority.outranks(from, ours.0, ours.1)) {
            // With three holders, this node only needs to know of one that it must yield to.
            *self = Self { other: from, priority, last_heard: now, ..*self };
        }
    }

    /// Applies the fixed order once the API has had its time. `assumed` is the priority that the
    /// other node should have by the plan, for when its agent has not spoken.
    pub fn outcome(&self, ours: (Priority, Mac), assumed: Priority, now: Time) -> Outcome {
        if now < self.deadline {
            return Outcome::Undecided(self.deadline.min(now + ASK_EVERY));
        }
        // Yielding to a node that has stopped answering could leave the address with no holder.
        let still_there = now < self.last_heard + 2 * ASK_EVERY;
        if still_there && self.priority.unwrap_or(assumed).outranks(self.other, ours.0, ours.1) {
            Outcome::Yield
        } else {
            Outcome::Keep
        }
    }

    /// Whether to yield, now that a fresh read of the assignment has named the node with MAC
    /// `planned`. A planned holder whose API server is not ready would only hand the address back.
    pub fn yields_to_plan(&self, planned: Option<Mac>, healthy: bool) -> bool {
        Some(self.other) == planned && self.priority.is_none_or(|theirs| theirs.healthy || !healthy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOW: Mac = Mac([2, 0, 0, 0, 0, 1]);
    const OURS: Mac = Mac([2, 0, 0, 0, 0, 5]);
    const HIGH: Mac = Mac([2, 0, 0, 0, 0, 9]);
    const PLAIN: Priority = Priority { term: 7, named: false, healthy: true };

    fn at(millis: u64) -> Time {
        Time::from_millis(millis)
    }

    #[test]
    fn with_no_answer_from_the_api_health_then_term_then_plan_then_the_lower_mac_wins() {
        let named = Priority { named: true, ..PLAIN };
        for (case, other, theirs, last_heard, outcome) in [
            ("equal, with the lower MAC", LOW, Some(PLAIN), 300, Outcome::Yield),
            ("equal, with the higher MAC", HIGH, Some(PLAIN), 300, Outcome::Keep),
            ("named by the plan", HIGH, Some(named), 300, Outcome::Yield),
            (
                "named by an older plan",
                LOW,
                Some(Priority { term: 6, ..named }),
                300,
                Outcome::Keep,
            ),
            ("a newer term", HIGH, Some(Priority { term: 8, ..PLAIN }), 300, Outcome::Yield),
            (
                "unhealthy",
                LOW,
                Some(Priority { term: 8, healthy: false, ..named }),
                300,
                Outcome::Keep,
            ),
            ("only its kernel answers, and the plan names it", HIGH, None, 300, Outcome::Yield),
            ("it was heard just in time", LOW, Some(named), 181, Outcome::Yield),
            ("it has stopped answering", LOW, Some(named), 180, Outcome::Keep),
        ] {
            let mut conflict = Conflict::new(other, theirs, at(0));
            assert_eq!(
                conflict.outcome((PLAIN, OURS), named, at(0)),
                Outcome::Undecided(at(60)),
                "{case}"
            );
            assert_eq!(
                conflict.outcome((PLAIN, OURS), named, at(299)),
                Outcome::Undecided(at(300)),
                "{case}"
            );
            conflict.heard(other, None, (PLAIN, OURS), at(last_heard));
            assert_eq!(conflict.outcome((PLAIN, OURS), named, at(300)), outcome, "{case}");
        }
    }

    #[test]
    fn a_third_holder_counts_only_if_it_wins() {
        for (third, priority, other) in
            [(LOW, Some(PLAIN), LOW), (LOW, None, HIGH), (Mac([4; 6]), Some(PLAIN), HIGH)]
        {
            let mut conflict = Conflict::new(HIGH, Some(PLAIN), at(0));
            conflict.heard(third, priority, (PLAIN, OURS), at(10));
            assert_eq!(conflict.other, other);
        }
    }

    #[test]
    fn the_planned_holder_wins_unless_only_this_node_is_healthy() {
        let unhealthy = Some(Priority { healthy: false, ..PLAIN });
        for (theirs, planned, healthy, yields) in [
            (Some(PLAIN), Some(HIGH), true, true),
            (None, Some(HIGH), true, true),
            (Some(PLAIN), Some(LOW), true, false),
            (Some(PLAIN), None, true, false),
            (unhealthy, Some(HIGH), true, false),
            (unhealthy, Some(HIGH), false, true),
        ] {
            assert_eq!(
                Conflict::new(HIGH, theirs, at(0)).yields_to_plan(planned, healthy),
                yields,
                "{theirs:?} {planned:?}"
            );
        }
    }
}
