//! Sending chosen pods' traffic out with an address.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::connections::MOST_DRAINS;
use crate::{Address, Port, is_default};

/// The UDP port of the tunnel in which nodes send their pods' traffic to the holder.
pub const TUNNEL_PORT: u16 = 9644;
/// The link of that tunnel. Calico and network managers pass over names that begin like this.
pub const TUNNEL_LINK: &str = "veth-hf-egress";

/// The most entries in each of a VipNode's lists about egress.
pub const MOST_REPORTED: usize = 1024;

/// The source ports that a holder gives TCP connections. Each node that drains the address keeps its
/// range, so a new holder never uses the port of a connection that still lives. The first range is as
/// large as the one that Linux gives a host.
pub const PORT_RANGES: [RangeInclusive<u16>; MOST_DRAINS + 1] = [
    37_304..=65_535,
    17_408..=37_303,
    9216..=17_407,
    5120..=9215,
    3072..=5119,
    2048..=3071,
    1536..=2047,
    1280..=1535,
    1024..=1279,
];

/// The traffic that leaves with an address.
#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Selection {
    /// The pods' namespaces. Default: all.
    pub namespace_selector: Option<LabelSelector>,
    /// The pods. Default: all of those namespaces.
    pub pod_selector: Option<LabelSelector>,
    /// The networks that they send to.
    #[schemars(with = "Vec<String>")]
    pub destinations: Vec<IpNet>,
    /// The parts of those that are left out.
    #[schemars(with = "Vec<String>")]
    pub excluded_destinations: Vec<IpNet>,
    /// The ports that they send to. Default: every port and protocol.
    pub ports: Vec<Port>,
    /// The ports that they send from. Default: any.
    pub source_ports: Vec<Port>,
    /// The entry's place in its pool's list. While a mistake widens the selection, it is 32768 more.
    pub position: u16,
    /// Only agents of version 0.1.0 read this. The operator keeps it as it is, and gives new
    /// addresses none.
    pub tag: u8,
    /// The range of source ports that the holder gives TCP connections, counted from 0.
    #[schemars(range(max = 8))]
    pub port_range: u8,
    /// Cilium alone carries the traffic, by a policy that the operator writes.
    pub by_cilium: bool,
}

/// A node's end of the tunnel for egress.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Tunnel {
    /// The address at which other nodes reach it.
    pub address: Address,
    /// The VXLAN identifier that it accepts. Only those who may read VipNodes know it.
    pub key: u32,
    /// The source that its pods' packets have inside the tunnel, for each family.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 2))]
    pub sources: Vec<Address>,
    /// The networks of those of its pods that lie in no pod network that the API lists.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>", length(max = 1024))]
    pub pod_networks: Vec<IpNet>,
}

/// What one node does for an address that selects pods.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct EgressReport {
    /// The address.
    pub address: Address,
    /// How many of the node's pods it selects.
    #[serde(default, skip_serializing_if = "is_default")]
    pub pods: u32,
    /// An address that comes first, and takes some of the same traffic.
    #[serde(default, skip_serializing_if = "is_default")]
    pub overridden_by: Option<Address>,
    /// Why those pods' traffic does not leave with it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<String>,
}

impl Selection {
    /// Whether some packet fits both, if one pod is selected by both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let share = |ours: &[Port], theirs: &[Port]| {
            ours.is_empty() || theirs.is_empty() || ours.iter().any(|port| theirs.contains(port))
        };
        let is_excluded = |net: &IpNet| {
            self.excluded_destinations
                .iter()
                .chain(&other.excluded_destinations)
                .any(|out| out.contains(net))
        };
        let meets = |ours: &IpNet| {
            other.destinations.iter().any(|theirs| {
                (ours.contains(theirs) && !is_excluded(theirs))
                    || (theirs.contains(ours) && !is_excluded(ours))
            })
        };
        share(&self.ports, &other.ports)
            && share(&self.source_ports, &other.source_ports)
            && self.destinations.iter().any(meets)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn two_selections_overlap_unless_their_destinations_or_ports_keep_them_apart() {
        let ours: Selection =
            from_value(json!({"destinations": ["203.0.113.0/24"], "ports": [{"port": 443}]}))
                .unwrap();
        for (theirs, overlap) in [
            (json!({"destinations": ["0.0.0.0/0"]}), true),
            (json!({"destinations": ["203.0.113.9/32"], "ports": [{"port": 443}]}), true),
            (json!({"destinations": ["198.51.100.0/24"]}), false),
            (json!({"destinations": ["::/0"]}), false),
            (
                json!({"destinations": ["0.0.0.0/0"], "excludedDestinations": ["203.0.0.0/16"]}),
                false,
            ),
            (
                json!({"destinations": ["0.0.0.0/0"], "excludedDestinations": ["203.0.113.0/25"]}),
                true,
            ),
            (
                json!({"destinations": ["0.0.0.0/0"], "ports": [{"port": 443, "protocol": "UDP"}]}),
                false,
            ),
        ] {
            let other: Selection = from_value(theirs.clone()).unwrap();
            assert_eq!(
                (ours.overlaps(&other), other.overlaps(&ours)),
                (overlap, overlap),
                "{theirs}"
            );
        }
    }
}
