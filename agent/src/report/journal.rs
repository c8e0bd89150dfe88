//! Log lines and counters: one line for each thing that happened, and none for its repeats.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::metric::{Histogram, Labels, Metric, Values};
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac, Reason};

use crate::model::action::{Milestone, Standing};
use crate::model::maps::SetOrRemove;

/// Frames from the wire can cause conflicts at any rate.
const BETWEEN_CONFLICT_LINES: Duration = Duration::from_secs(1);

/// The upper bounds of the histogram of outages, in seconds.
const OUTAGE_BUCKETS: [f64; 10] = [0.05, 0.1, 0.2, 0.3, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0];

struct Outages {
    planned: Histogram,
    unplanned: Histogram,
}

impl Default for Outages {
    fn default() -> Self {
        Self {
            planned: Histogram::new(&OUTAGE_BUCKETS),
            unplanned: Histogram::new(&OUTAGE_BUCKETS),
        }
    }
}

#[derive(Default)]
pub struct Journal {
    /// Each held address's link.
    held: BTreeMap<Address, String>,
    problems: BTreeMap<Address, String>,
    takeovers: u64,
    takeover_time: Duration,
    outages: Outages,
    conflicts: u64,
    /// The other host that uses each address too.
    duplicates: BTreeMap<Address, Mac>,
    duplicates_seen: u64,
    quiet_until: Time,
}

impl Journal {
    pub fn standing(&mut self, address: Address, standing: &Standing) {
        let (link, problem) = match standing {
            Standing::Holding { link, problem, .. } => (Some(link), problem.as_ref()),
            Standing::Failing(problem) => (None, Some(problem)),
            Standing::Away | Standing::Claiming => (None, None),
        };
        if problem.is_none_or(|problem| problem.reason != Reason::DuplicateAddress) {
            self.duplicates.remove(&address);
        }
        match (self.held.set(address, link.cloned()), link) {
            (None, Some(link)) => tracing::info!(%address, link, "holding"),
            (Some(_), None) => tracing::info!(%address, "released"),
            _ => {}
        }
        match problem {
            Some(problem)
                if self.problems.insert(address, problem.message.clone()).as_ref()
                    != Some(&problem.message) =>
            {
                tracing::warn!(%address, reason = %problem.reason, "this node cannot serve the address: {}", problem.message);
            }
            None if *standing != Standing::Claiming => {
                self.problems.remove(&address);
            }
            _ => {}
        }
    }

    /// Another process has the address now, so it was not released.
    pub fn hand_over(&mut self, address: Address) {
        self.held.remove(&address);
        self.problems.remove(&address);
        self.duplicates.remove(&address);
    }

    pub fn milestone(&mut self, address: Address, milestone: Milestone, now: Time) {
        match milestone {
            Milestone::TookOver { outage, after_silence: false, .. } => {
                self.outages.planned.observe(outage.as_secs_f64())
            }
            Milestone::TookOver { outage: silence, after_silence: true, .. } => {
                self.outages.unplanned.observe(silence.as_secs_f64());
                self.takeovers += 1;
                self.takeover_time += silence;
                tracing::info!(%address, silence_ms = silence.as_millis() as u64, "taking over from a silent holder");
            }
            Milestone::Conflict(other) => {
                self.conflicts += 1;
                if self.quiet_until <= now {
                    self.quiet_until = now + BETWEEN_CONFLICT_LINES;
                    tracing::warn!(%address, rival = %other, "another node has the address too: one will let go");
                }
            }
            // The problem in the address's standing is logged.
            Milestone::Duplicate(mac) => {
                self.duplicates_seen += 1;
                self.duplicates.insert(address, mac);
            }
            Milestone::DuplicateGone => {
                tracing::info!(%address, "the other host no longer uses the address: announcing it again")
            }
            Milestone::Unconfirmed => {
                tracing::info!(%address, "the plan may be out of date: not claiming the address until the API confirms it")
            }
            Milestone::Vanished => {
                tracing::warn!(%address, "the address has lapsed or was removed: claiming it again")
            }
            Milestone::Restored => {}
        }
    }

    /// `owner` gives the labels that say what an address is for.
    pub fn metrics(&self, owner: impl Fn(Address) -> Labels) -> Vec<Metric> {
        let sample = |address: &Address, label| {
            ([vec![("address", address.to_string()), label], owner(*address)].concat(), 1.0)
        };
        let held = self.held.iter().map(|(address, link)| sample(address, ("link", link.clone())));
        let duplicates =
            self.duplicates.iter().map(|(address, mac)| sample(address, ("mac", mac.to_string())));
        let outages = [("true", &self.outages.planned), ("false", &self.outages.unplanned)]
            .map(|(planned, histogram)| (vec![("planned", planned.into())], histogram.clone()));
        let plain = |value: f64| [(Vec::new(), value)];
        vec![
            Metric::gauge("holdfast_address_held", "1 for each address that this node has.", held),
            Metric::counter(
                "holdfast_failovers",
                "Addresses taken over from a silent holder.",
                plain(self.takeovers as f64),
            ),
            Metric::counter(
                "holdfast_failover_seconds",
                "Time from the holder's last answer to the takeover, summed.",
                plain(self.takeover_time.as_secs_f64()),
            ),
            Metric {
                name: "holdfast_outage_seconds",
                help: "For how long no node had an address that this node then took over.",
                values: Values::Histogram(outages.into()),
            },
            Metric::counter(
                "holdfast_conflicts",
                "Times that another node had one of this node's addresses too.",
                plain(self.conflicts as f64),
            ),
            Metric::gauge(
                "holdfast_address_duplicated",
                "1 while another host uses one of this node's addresses.",
                duplicates,
            ),
            Metric::counter(
                "holdfast_duplicates",
                "Times that another host began to use one of this node's addresses.",
                plain(self.duplicates_seen as f64),
            ),
        ]
    }
}
