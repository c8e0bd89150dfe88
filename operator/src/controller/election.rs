//! Which replica leads. Safety does not rest on it: every write is conditional, and two leaders
//! only waste work.

use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, parse};
use holdfast_cluster::change::Object;
use holdfast_cluster::pace;
use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::Lease;
use holdfast_crds::names::LEADER_LEASE;
use serde_json::json;

const RENEWAL: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(500);
/// A leader that cannot renew its Lease stops leading after this, which is before the other replica
/// takes over.
const TENURE: Duration = Duration::from_secs(8);
const EXPIRY: Duration = Duration::from_secs(10);
const LONGEST_EXPIRY: Duration = Duration::from_secs(80);

#[derive(Default)]
pub struct Election {
    identity: String,
    lease: Option<Lease>,
    /// When the Lease was last seen to change, by this replica's clock.
    changed: Time,
    leads_until: Time,
    sent: Option<Time>,
    earliest: Time,
    /// How long a write of the Lease takes, in whole seconds. On a slow API the Lease lasts longer
    /// by twice that.
    latency: Duration,
}

impl Election {
    pub fn new(identity: String) -> Self {
        Self { identity, ..Self::default() }
    }

    fn holder(&self) -> Option<&str> {
        self.lease.as_ref()?.spec.holder_identity.as_deref().filter(|holder| !holder.is_empty())
    }

    pub fn leads(&self, now: Time) -> bool {
        now < self.leads_until && self.holder() == Some(&self.identity)
    }

    /// Takes the Lease from the watch or from a reply. A list is believed even if its version has
    /// gone back.
    pub fn observe(&mut self, lease: Option<Lease>, listed: bool, now: Time) {
        let outdated = lease
            .as_ref()
            .zip(self.lease.as_ref())
            .is_some_and(|(new, known)| new.is_older_than(known));
        if (listed || !outdated)
            && self.lease.as_ref().map(Object::version) != lease.as_ref().map(Object::version)
        {
            self.lease = lease;
            self.changed = now;
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let taken = self.holder().is_some_and(|holder| holder != self.identity);
        let stated = self
            .lease
            .as_ref()
            .and_then(|lease| lease.spec.lease_duration_seconds)
            .unwrap_or_default();
        let expiry = Duration::from_secs(stated.into()).clamp(EXPIRY, LONGEST_EXPIRY);
        self.sent
            .is_none()
            .then(|| if taken { self.earliest.max(self.changed + expiry) } else { self.earliest })
    }

    pub fn campaign(&mut self, calendar: Calendar, now: Time) -> Option<Call> {
        self.poll_timeout().filter(|due| *due <= now)?;
        self.sent = Some(now);
        let content = json!({"spec": {"holderIdentity": self.identity, "leaseDurationSeconds": (EXPIRY + 2 * self.latency).as_secs(), "renewTime": calendar.micros(now)}});
        let target = Kind::Lease.named(LEADER_LEASE);
        Some(match &self.lease {
            Some(lease) => target.patch_at(lease.version(), content),
            None => target.create(content),
        })
    }

    pub fn answered(&mut self, reply: Reply, now: Time) {
        let sent = self.sent.take().unwrap_or_default();
        self.earliest = now + RETRY;
        let took = Duration::from_secs(now.saturating_sub(sent).as_secs())
            .min((LONGEST_EXPIRY - EXPIRY) / 2);
        if reply.is_ok() || (matches!(reply, Err(Failure::Unknown(_))) && took >= pace::SHORTEST) {
            self.latency = took;
        }
        if let Ok(lease) = parse::<Lease>(reply) {
            self.leads_until = sent + TENURE + 2 * self.latency;
            self.earliest = sent + RENEWAL;
            self.observe(Some(lease), false, now);
        }
    }

    /// Lets another replica lead at once.
    pub fn resign(&self) -> Option<Call> {
        if self.holder() != Some(&self.identity) {
            return None;
        }
        let lease = self.lease.as_ref()?;
        Some(
            Kind::Lease
                .named(LEADER_LEASE)
                .patch_at(lease.version(), json!({"spec": {"holderIdentity": null}})),
        )
    }
}
