//! This node's Lease and its report of its links.

use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, difference};
use holdfast_cluster::time::{Calendar, Time};
use holdfast_crds::timing::{AGENT_LEASE, AGENT_RENEWAL};
use holdfast_crds::{VipNodeSpec, names};
use serde_json::json;

#[derive(Default)]
pub struct Lease {
    /// Absent while a renewal is on its way.
    pub due: Option<Time>,
    missing: bool,
}

impl Lease {
    pub fn renew(&mut self, node: &str, calendar: Calendar, now: Time) -> Option<Call> {
        self.due.take_if(|due| *due <= now)?;
        let spec = json!({"holderIdentity": node, "leaseDurationSeconds": AGENT_LEASE.as_secs(), "renewTime": calendar.micros(now)});
        let (lease, content) = (Kind::Lease.named(names::agent_lease(node)), json!({"spec": spec}));
        Some(if self.missing { lease.create(content) } else { lease.patch(content) })
    }

    pub fn answered(&mut self, reply: &Reply, now: Time) {
        let was_missing = std::mem::replace(&mut self.missing, *reply == Err(Failure::NotFound));
        let pause = match reply {
            Ok(_) => AGENT_RENEWAL,
            Err(Failure::NotFound) if !was_missing => Duration::ZERO,
            Err(_) => Duration::from_secs(1),
        };
        self.due = Some(now + pause);
    }
}

#[derive(Default)]
pub struct Report {
    pub wanted: VipNodeSpec,
    /// What the API has, once that is known.
    pub stored: Option<Option<VipNodeSpec>>,
    writing: bool,
    /// Until then the watch may not yet show the last write.
    pub pause: Option<Time>,
}

impl Report {
    pub fn write(&mut self, node: &str, now: Time) -> Option<Call> {
        self.pause.take_if(|until| *until <= now);
        let stored = self
            .stored
            .as_ref()
            .filter(|stored| !self.writing && self.pause.is_none() && stored.as_ref() != Some(&self.wanted))?;
        self.writing = true;
        Some(match stored {
            None => Kind::Report.named(node).create(json!({"spec": self.wanted})),
            Some(stored) => Kind::Report.named(node).patch(json!({"spec": difference(stored, &self.wanted)})),
        })
    }

    pub fn answered(&mut self, reply: &Reply, now: Time) {
        self.writing = false;
        self.pause = Some(now + reply.as_ref().err().map_or(Duration::from_millis(200), Failure::backoff));
    }
}
