//! Whether an address is served. Conditions, metrics and the plugin all take the answer from here.
//!
//! The holder's agent knows whether it has the address, and writes `Ready`. The operator knows what
//! else a client needs, and writes `Reachable` when any of that is missing. Each of the two puts
//! that verdict into `Ready` as well, so readers need only `Ready`.

use crate::condition::{self, REACHABLE, READY};
use crate::{Condition, Reason, VipAssignment, VipAssignmentStatus};

impl VipAssignmentStatus {
    /// What `Ready` is, by everything that is known. The result is absent until a node or the
    /// operator has reported.
    pub fn readiness(&self) -> Option<Condition> {
        let ready = condition::find(&self.conditions, READY)?;
        let obstacle =
            condition::find(&self.conditions, REACHABLE).filter(|reachable| !reachable.is_true());
        Some(match obstacle {
            Some(obstacle) if ready.is_true() => {
                Condition { kind: READY.into(), ..obstacle.clone() }
            }
            _ => ready.clone(),
        })
    }
}

impl VipAssignment {
    /// Whether a client would be served.
    pub fn is_ready(&self) -> bool {
        self.condition(READY).is_some_and(Condition::is_true)
    }

    /// Whether a node has the address and answers for it, even if nothing behind it would serve a
    /// client.
    pub fn is_announced(&self) -> bool {
        let is_behind_it = |ready: &Condition| {
            [
                Reason::NoEndpoint,
                Reason::ProxyUnhealthy,
                Reason::EgressFailing,
                Reason::PolicyMissing,
                Reason::GatewaySilent,
            ]
            .into_iter()
            .any(|reason| ready.is(reason))
        };
        self.condition(READY).is_some_and(|ready| {
            ready.is_true() || (is_behind_it(ready) && self.reported_holder().is_some())
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_operators_verdict_overrules_serving_and_nothing_else() {
        let serving = json!({"type": "Ready", "status": "True", "reason": "Serving"});
        let failing = |kind, reason| json!({"type": kind, "status": "False", "reason": reason});
        // The conditions, the reason of the result, and whether the address is announced.
        for (conditions, reason, announced) in [
            (json!([]), None, false),
            (json!([serving]), Some("Serving"), true),
            (json!([serving, failing("Protected", "NoStandby")]), Some("Serving"), true),
            (json!([serving, failing("Reachable", "NoEndpoint")]), Some("NoEndpoint"), true),
            (
                json!([failing("Ready", "NoEndpoint"), failing("Reachable", "NoEndpoint")]),
                Some("NoEndpoint"),
                true,
            ),
            (
                json!([failing("Ready", "NoCarrier"), failing("Reachable", "NoEndpoint")]),
                Some("NoCarrier"),
                false,
            ),
        ] {
            let spec = json!({"address": "192.0.2.64", "pool": "lan", "purpose": "Service"});
            let object = json!({"metadata": {}, "spec": spec, "status": {"holder": "n1", "conditions": conditions}});
            let mut assignment: VipAssignment = serde_json::from_value(object).unwrap();
            let status = assignment.status.as_mut().unwrap();
            status.conditions = Vec::from_iter(status.readiness());
            assert_eq!(
                assignment.condition(READY).map(|ready| ready.reason.as_str()),
                reason,
                "{conditions}"
            );
            assert_eq!(assignment.is_ready(), reason == Some("Serving"), "{conditions}");
            assert_eq!(assignment.is_announced(), announced, "{conditions}");
        }
    }
}
