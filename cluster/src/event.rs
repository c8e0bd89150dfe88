//! Kubernetes Events.

use holdfast_crds::Reason;
use serde_json::json;

use crate::call::{Call, Kind, Target};
use crate::time::{Calendar, Time};

pub struct Event {
    pub about: Target,
    /// `kubectl describe` shows only Events that carry the object's UID.
    pub uid: String,
    pub warning: bool,
    pub reason: Reason,
    pub message: String,
}

impl Event {
    /// `serial` tells apart the Events of one moment.
    pub fn create(self, component: &str, calendar: Calendar, now: Time, serial: u64) -> Call {
        let (api_version, kind, _) = self.about.kind.names();
        let head: String = self.about.name.chars().take(200).collect();
        let name = format!(
            "{}.{:x}{:06x}",
            head.trim_end_matches(['.', '-']),
            calendar.unix_millis(now),
            serial & 0xff_ffff
        );
        let time = calendar.seconds(now);
        Kind::Event.named(name).within(self.about.namespace.as_deref().unwrap_or("default")).create(json!({
            "involvedObject": {
                "apiVersion": api_version, "kind": kind, "namespace": self.about.namespace, "name": self.about.name, "uid": self.uid,
            },
            "type": if self.warning { "Warning" } else { "Normal" },
            "reason": self.reason.to_string(),
            "message": self.message,
            "source": {"component": component},
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }))
    }
}
