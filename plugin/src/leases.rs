//! Which of Holdfast's programs run, by their Leases. This machine's clock may be wrong, so it is
//! not relied on.

use std::time::{Duration, Instant};

use holdfast_cluster::change::Object;
use holdfast_cluster::time::Calendar;
use holdfast_cluster::view::Lease;
use holdfast_crds::names::{self, LEADER_LEASE};
use holdfast_crds::timing::AGENT_OVERDUE;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::access::Access;
use crate::bundle::Archive;

/// The leader renews its Lease every two seconds.
const RENEWAL_SHOWS: Duration = Duration::from_millis(2500);
/// The Lease lasts this much longer than a leader that runs ever needs.
const SLACK: SignedDuration = SignedDuration::from_secs(5);
const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

pub struct Leases {
    pub all: Vec<Lease>,
    pub has_operator: bool,
    /// The user may not read them, so every program is taken to run.
    is_hidden: bool,
    /// The date in the cluster: that of the leader's last renewal, or this machine's if no operator
    /// runs.
    pub calendar: Calendar,
}

fn renewed(lease: &Lease) -> Option<Timestamp> {
    lease.spec.holder_identity.as_ref()?;
    lease.spec.renew_time.as_ref()?.parse().ok()
}

impl Leases {
    pub async fn read(access: &Access) -> anyhow::Result<Self> {
        let start = Instant::now();
        let mut first_seen = None;
        loop {
            let all: Vec<Lease> = access
                .list(&format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", access.home))
                .await?;
            if let Some(Archive { summary, .. }) = access.archive() {
                return Ok(Self {
                    all,
                    has_operator: summary.operator_running,
                    is_hidden: false,
                    calendar: Calendar(summary.date.parse()?),
                });
            }
            let leader = all.iter().find(|lease| lease.name() == LEADER_LEASE);
            let date = leader.and_then(renewed);
            let lasts = SignedDuration::from_secs(
                leader
                    .and_then(|lease| lease.spec.lease_duration_seconds)
                    .unwrap_or_default()
                    .into(),
            );
            let has_changed = *first_seen.get_or_insert(date) != date;
            let date = date.filter(|date| {
                has_changed || Timestamp::now().duration_since(*date).abs() < lasts - SLACK
            });
            if date.is_some() || first_seen == Some(None) || start.elapsed() > RENEWAL_SHOWS {
                return Ok(Self {
                    all,
                    has_operator: date.is_some(),
                    is_hidden: false,
                    calendar: Calendar(date.unwrap_or_else(Timestamp::now)),
                });
            }
            tokio::time::sleep(BETWEEN_LOOKS).await;
        }
    }

    pub fn hidden() -> Self {
        Self {
            all: Vec::new(),
            has_operator: true,
            is_hidden: true,
            calendar: Calendar(Timestamp::now()),
        }
    }

    pub fn has_agent(&self, node: &str) -> bool {
        let lease = self.all.iter().find(|lease| lease.name() == names::agent_lease(node));
        self.is_hidden
            || lease.and_then(renewed).is_some_and(|date| date + AGENT_OVERDUE > self.calendar.0)
    }
}
