//! What Holdfast knows of a node's Cilium agent.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::is_default;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum CiliumAgent {
    Running,
    Stopped,
    Absent,
}

/// How Cilium handles packets on a node. At its chart's defaults, all of these are false.
#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CiliumMode {
    /// Pods' packets do not pass nftables.
    pub bpf_host_routing: bool,
    /// Cilium picks the source of pods' packets among the addresses of the link.
    pub bpf_masquerade: bool,
    /// Cilium follows CiliumEgressGatewayPolicies.
    pub egress_gateway: bool,
    /// Cilium forwards Services' traffic, whether or not kube-proxy runs too.
    pub load_balancer: bool,
    /// The load balancer uses DSR and Maglev, so any node can carry on a TCP connection.
    pub keeps_connections: bool,
}
