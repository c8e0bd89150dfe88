//! Keeping connections alive when an address moves.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::KubeSchema;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::timing::Span;
use crate::{Address, Port, is_default};

/// The most nodes that drain one address at a time. One more ends the oldest drain.
pub const MOST_DRAINS: usize = 8;
const DEFAULT_DRAIN_TIMEOUT: Duration = Duration::from_secs(3600);

/// Where connections go, and what becomes of them when an address moves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("!has(self.drainTimeout) || duration(self.drainTimeout) <= duration('168h')").message("drainTimeout must be at most 168h"))]
#[serde(rename_all = "camelCase")]
pub struct Connections {
    /// For how long after a planned move the old holder goes on serving the connections that it
    /// has. `0s` ends them with the move. Default: `1h`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub drain_timeout: Option<Span>,
    /// Copy connections to the standbys, so that they survive a crash of the holder. Pods on other
    /// nodes then see the address itself as their client, and the agents open a TCP port to each
    /// other. Default: false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replicate: Option<bool>,
    /// On layer 2, a Service with `externalTrafficPolicy: Local` uses its pods on all nodes of the
    /// link, and not only those on the holder. Each node replies to its clients directly, so
    /// several MACs send from the address. Default: false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub spread: Option<bool>,
}

impl Connections {
    pub fn drain_timeout(self) -> Duration {
        self.drain_timeout.map_or(DEFAULT_DRAIN_TIMEOUT, |span| span.0)
    }

    pub fn spreads(self) -> bool {
        self.spread == Some(true)
    }

    pub fn replicates(self) -> bool {
        self.replicate == Some(true)
    }
}

/// How the new connections of one `Local` Service are shared between nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Shares {
    /// The Service, as `namespace/name`.
    pub service: String,
    /// Its ports.
    #[serde(default)]
    pub ports: Vec<Port>,
    /// Each node's weight, which is the number of its ready pods. A node with 0 gets no new
    /// connections, and keeps those that it has.
    #[serde(default)]
    pub nodes: Vec<Share>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Share {
    /// The node.
    pub node: String,
    /// Its weight.
    pub weight: u16,
}

impl Shares {
    pub fn weights(&self) -> BTreeMap<&str, u16> {
        self.nodes.iter().map(|share| (share.node.as_str(), share.weight)).collect()
    }
}

/// A Service with `sessionAffinity: ClientIP`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Affinity {
    /// Its ports.
    #[serde(default)]
    pub ports: Vec<Port>,
    /// For how long a client stays with its pod after its last connection began.
    pub seconds: u32,
    /// With `externalTrafficPolicy: Local`: the only nodes that can keep a client, because they have
    /// a ready pod.
    #[serde(default, skip_serializing_if = "is_default")]
    pub nodes: Option<Vec<String>>,
}

/// A node to whose pods this one sends no new connections.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AvoidedNode {
    /// The other node.
    pub node: String,
    /// `Silent`: it has stopped answering pings. `Unsteady`: it answers again, but keeps falling
    /// silent.
    pub cause: Silence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Silence {
    Silent,
    Unsteady,
}

impl Silence {
    /// Completes a sentence that begins with the node's name.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Silent => "does not answer pings",
            Self::Unsteady => "keeps falling silent",
        }
    }
}

/// A node that answers pings, but does not return the trial packets for a spread address.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct UnreachedNode {
    /// The address.
    pub address: Address,
    /// The other node.
    pub node: String,
}

/// A former holder that still serves connections.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Drain {
    /// The node.
    #[schemars(length(max = 253))]
    pub node: String,
    /// Tells this drain from an earlier one of the same node.
    pub id: i64,
    /// When its remaining connections are ended.
    #[schemars(length(max = 32))]
    pub until: String,
    /// For an address that pods leave with: the range of source ports that its connections have.
    #[serde(default, rename = "portRange", skip_serializing_if = "is_default")]
    #[schemars(range(max = 8))]
    pub port_range: u8,
}

/// What a draining node has counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct DrainProgress {
    /// The `id` of the drain.
    pub id: i64,
    /// The TCP connections and UDP flows that still pass through the node, and the clients with
    /// affinity that it remembers.
    pub flows: u32,
}

/// A node's end of the channel on which connections are replicated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Replication {
    /// The agent's Ed25519 key, as a SubjectPublicKeyInfo in Base64. The key is empty if the agent
    /// has none.
    #[serde(default)]
    #[schemars(length(max = 128))]
    pub public_key: String,
    /// The TCP port on which it listens.
    #[serde(default)]
    pub port: u16,
    /// Why the node can neither send nor receive.
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<String>,
    /// The nodes to which it cannot send.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 256))]
    pub failures: Vec<ChannelFailure>,
    /// Whether it has had to leave connections out in the last five minutes, because a queue or its
    /// table was full.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overflowed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ChannelFailure {
    /// The other node.
    pub node: String,
    /// What has failed.
    pub message: String,
}
