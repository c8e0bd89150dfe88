//! For how long a plan can be acted on without asking the API.
//!
//! The operator keeps a freed address reserved until each node in its plan has acknowledged that,
//! or has not renewed its Lease for [`SILENT_NODE`]. So a node that has been silent for longer
//! cannot know that its plans still stand.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::timing::SILENT_NODE;

/// For how long a word from the API, or the sight of another node with the address, shows that an
/// address is in use.
pub const RECENT: Duration = Duration::from_secs(30);
/// A reservation is shorter than the operator's wait, which leaves room for clocks that run at
/// different rates.
const LENGTH: Duration = SILENT_NODE.saturating_sub(Duration::from_secs(20));
/// After an interruption, the watch has this long to catch up before the plans are vouched for to
/// the next agent.
const CATCH_UP: Duration = Duration::from_secs(60);

/// The present unbroken run of Lease renewals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reservation {
    /// When the run began. This is `None` if the run was taken over from the last agent, and so
    /// covers the plans on disk.
    since: Option<Time>,
    until: Time,
    caught_up: Time,
}

impl Reservation {
    pub fn inherited(until: Time) -> Self {
        Self { until, ..Self::default() }
    }

    /// A renewal that was sent at this time has succeeded.
    pub fn lease_renewed(&mut self, sent: Time) {
        if self.until <= sent {
            self.since = Some(sent);
            self.caught_up = if self.until.is_zero() { sent } else { sent + CATCH_UP };
        }
        self.until = sent + LENGTH;
    }

    /// Whether the operator would still wait for this node. `confirmed` is when the API last gave
    /// the plan, and is absent for a plan from the disk.
    pub fn covers(&self, confirmed: Option<Time>, now: Time) -> bool {
        now < self.until
            && self.since.is_none_or(|since| confirmed.is_some_and(|at| since <= at + RECENT))
    }

    pub fn has_run_out(&self, now: Time) -> bool {
        self.until <= now
    }

    /// For how much longer the next agent may act on all of the saved plans.
    pub fn remaining(&self, now: Time) -> Duration {
        if now < self.caught_up { Duration::ZERO } else { self.until.saturating_sub(now) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_is_covered_only_if_no_renewal_has_been_missed_for_long_since_the_api_gave_it() {
        let at = Time::from_secs;
        // What was left of the last agent's reservation, the renewals, when the API gave the plan,
        // and the present time.
        type Case = (&'static str, u64, &'static [u64], Option<u64>, u64, bool, u64);
        let cases: [Case; 9] = [
            ("from the disk after a long stop", 0, &[], None, 1, false, 0),
            (
                "the same, with the Lease renewed before the plans are listed",
                0,
                &[1],
                None,
                2,
                false,
                99,
            ),
            ("from the disk after a restart", 90, &[], None, 89, true, 1),
            ("the same, with the API still down", 90, &[], None, 90, false, 0),
            ("the same, with the API back in time", 90, &[80], None, 150, true, 30),
            ("renewed all along", 0, &[1, 90, 180], Some(1), 279, true, 1),
            ("silent for too long", 0, &[1], Some(1), 101, false, 0),
            ("renewed again after too long", 0, &[1, 200], Some(1), 201, false, 0),
            ("the same, and read again", 0, &[1, 200], Some(199), 260, true, 40),
        ];
        for (case, inherited, renewals, confirmed, now, covers, remaining) in cases {
            let mut reservation = Reservation::inherited(at(inherited));
            for &sent in renewals {
                reservation.lease_renewed(at(sent));
            }
            assert_eq!(reservation.covers(confirmed.map(at), at(now)), covers, "{case}");
            assert_eq!(reservation.remaining(at(now)), at(remaining), "{case}");
        }
    }
}
