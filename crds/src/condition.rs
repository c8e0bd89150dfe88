//! Conditions, and the one list of reasons behind every condition, Event and metric label.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const READY: &str = "Ready";
/// Whether another node is ready to take an address over quickly.
pub const PROTECTED: &str = "Protected";
/// Whether Cilium can use an address for every policy that names it.
pub const POLICIES_MATCH: &str = "PoliciesMatch";
/// Present and false when the pool of a control-plane or egress address has been deleted.
pub const IN_POOL: &str = "InPool";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub enum Reason {
    // All is well.
    Usable,
    Serving,
    Selected,
    Allocated,
    Released,
    // Why an address moved.
    StandIn,
    Requested,
    Drained,
    AgentSilent,
    NodeGone,
    NodeIneligible,
    LinkDown,
    NoEndpoint,
    Colocated,
    Rebalanced,
    // What is wrong with a pool.
    InvalidEntry,
    InvalidSelector,
    Overlap,
    NotOnAnyLink,
    // Why a Service waits.
    NoPool,
    PoolExhausted,
    NotAdmitted,
    OutsidePools,
    AddressTaken,
    AddressReserved,
    PortClash,
    InvalidRequest,
    Unsupported,
    OtherController,
    // What is wrong with an address.
    NoEligibleNode,
    NodesFull,
    ExcludedNodesUsed,
    Claiming,
    NoLink,
    NoCarrier,
    NoPeering,
    NoWitness,
    AddressInUse,
    KernelRefused,
    ApiServerNotReady,
    NoStandby,
    EchoBlocked,
    WrongSelector,
    WrongSource,
    CiliumNotRunning,
    CiliumNodeStale,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Something that does not work. The message names cause and cure.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub reason: Reason,
    pub message: String,
}

impl Reason {
    pub fn named(name: &str) -> Option<Self> {
        serde_json::from_value(name.into()).ok()
    }

    pub fn because(self, message: impl Into<String>) -> Problem {
        Problem { reason: self, message: message.into() }
    }
}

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
            message: message.into(),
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
