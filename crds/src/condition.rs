//! Conditions.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use crate::reason::{Problem, Reason};

pub const READY: &str = "Ready";
/// Whether another node is ready to take an address over quickly.
pub const PROTECTED: &str = "Protected";
/// Whether Cilium can use an address for every policy that names it.
pub const POLICIES_MATCH: &str = "PoliciesMatch";
/// This condition is present and false when a node has an address, but a client would still not be
/// served.
pub const REACHABLE: &str = "Reachable";
/// This condition is present and false when the API server refuses to let the label follow the
/// address.
pub const LABELLED: &str = "Labelled";
/// This condition is present and false when nothing sends traffic from an egress address.
pub const IN_USE: &str = "InUse";
/// This condition is present and false when no pool lists an address that is in use.
pub const IN_POOL: &str = "InPool";
/// This condition is present and false while moves are damped or held.
pub const STABLE: &str = "Stable";
/// This condition is present and false when a pod on the holder has one of the address's ports as
/// its `hostPort`.
pub const PORTS_FREE: &str = "PortsFree";
/// This condition is present and false when a setting of the holder or of a standby costs the
/// address a feature, or would cost it its traffic.
pub const HOSTS_READY: &str = "HostsReady";
/// This condition is present and false when a planned move may end connections.
pub const KEEPS_CONNECTIONS: &str = "KeepsConnections";
/// This condition is present and false when a crash of the holder would end connections although
/// the pool asks for them to be replicated.
pub const REPLICATED: &str = "Replicated";
/// On an assignment, present only while false: every node with ready pods gets its share.
pub const SPREAD: &str = "Spread";
/// This condition is present and false when some of the traffic that an address selects may leave
/// with another source, or when the selection has a mistake.
pub const ENFORCED: &str = "Enforced";
/// This condition is present and false when an address is announced on its link, and no router
/// hears its `advertisements`.
pub const ADVERTISED: &str = "Advertised";
/// This condition is present and false when the holder cannot renew an address's DHCP lease.
pub const LEASED: &str = "Leased";
/// This condition is present and false when the router does not forward every port that UPnP asks
/// for.
pub const FORWARDED: &str = "Forwarded";

/// One aspect of an object's state.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// The aspect.
    #[serde(rename = "type")]
    pub kind: String,
    /// `True` or `False`.
    pub status: String,
    /// The cause, in one word.
    #[serde(default)]
    pub reason: String,
    /// The cause and the cure.
    #[serde(default)]
    pub message: String,
    /// When the status last changed.
    #[serde(default)]
    pub last_transition_time: String,
    /// The generation that the condition describes, where that matters.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

impl Condition {
    pub fn holds(kind: &str, reason: Reason, message: impl Into<String>) -> Self {
        Self {
            kind: kind.into(),
            status: "True".into(),
            reason: reason.to_string(),
            message: reason.because(message).message,
            ..Self::default()
        }
    }

    pub fn fails(kind: &str, problem: &Problem) -> Self {
        Self { status: "False".into(), ..Self::holds(kind, problem.reason, &problem.message) }
    }

    pub fn is_true(&self) -> bool {
        self.status == "True"
    }

    pub fn is(&self, reason: Reason) -> bool {
        self.reason == reason.to_string()
    }

    /// Puts the condition into a list. The transition time is kept unless the status changes.
    pub fn set(mut self, conditions: &mut Vec<Condition>, now: impl FnOnce() -> String) {
        let old = conditions.iter_mut().find(|old| old.kind == self.kind);
        self.last_transition_time = match &old {
            Some(old) if old.status == self.status => old.last_transition_time.clone(),
            _ => now(),
        };
        match old {
            Some(old) => *old = self,
            None => conditions.push(self),
        }
    }
}

pub fn find<'a>(conditions: &'a [Condition], kind: &str) -> Option<&'a Condition> {
    conditions.iter().find(|condition| condition.kind == kind)
}
