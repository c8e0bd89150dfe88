//! A drill: a borrowed address with which `kubectl holdfast drill` tests failover.
//!
//! The plugin asks for one with a Lease, and renews that. The operator lends the address for as long
//! as it does, so nothing is left if the plugin is killed.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::{Address, Family, is_default};

/// The name of the Lease, in Holdfast's namespace.
pub const LEASE: &str = "holdfast-drill";
/// On the Lease: the [`Request`], as JSON.
pub const REQUEST: &str = "holdfast.dev/drill";
/// On the Lease: why the operator lends no address, or has taken it back.
pub const REFUSAL: &str = "holdfast.dev/drill-refusal";
/// A drill whose Lease has not changed for this long is over.
pub const LIFETIME: Duration = Duration::from_secs(10);
/// The UDP port at which the holder answers the plugin.
pub const PORT: u16 = 9645;
pub const OWNER: &str = "drill";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub pool: String,
    pub family: Family,
    /// By default the operator chooses one of the pool's.
    pub address: Option<Address>,
}

#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Drill {
    /// The UID of the Lease.
    pub id: String,
    /// The nodes that take part.
    pub nodes: Vec<String>,
    /// This node lets go of the address, and tells no other node.
    pub silenced: Option<String>,
    /// The holder announces the address only by gratuitous ARP or NDP.
    pub gratuitous_only: bool,
}

/// What a node has found out in a drill.
#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DrillReport {
    /// The `id` of the drill.
    pub id: String,
    /// Who answers on the link. With BGP there is no survey.
    pub survey: Option<Survey>,
    /// The plugin's packets have reached the node's link since the address last moved.
    pub arrived: bool,
    /// They have passed its kernel too.
    pub delivered: bool,
    /// The link has a strict reverse-path filter.
    pub strict_paths: bool,
    /// Why the agent cannot answer the plugin.
    pub error: Option<String>,
}

#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Survey {
    /// The link's routers.
    pub routers: Vec<Answers>,
    /// The next few nodes by name.
    pub nodes: Vec<Answers>,
    /// The nodes from which a packet with another host's source address has arrived.
    pub passed_from: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Answers {
    /// A router's address or a node's name.
    pub host: String,
    /// The questions that it has answered.
    #[serde(default)]
    pub answered: Vec<Question>,
    /// The questions that it has been asked several times in vain.
    #[serde(default)]
    pub unanswered: Vec<Question>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Question {
    Echo,
    Notice,
    Arp,
    ArpFromAddress,
    EchoFromAddress,
}

impl Survey {
    pub fn hosts(&self) -> impl Iterator<Item = &Answers> {
        self.nodes.iter().chain(&self.routers)
    }
}
