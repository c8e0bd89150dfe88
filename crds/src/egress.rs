//! Sending chosen pods' traffic out with an address.

use ipnet::IpNet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::{Address, Port, is_default};

/// The most addresses of one family that select pods in a cluster.
pub const MOST_TAGS: u8 = 120;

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
    /// The entry's place in its pool's list.
    pub position: u16,
    /// The number by which other nodes tell the holder which address a packet is for. With 0 the
    /// traffic is dropped.
    pub tag: u8,
    /// Cilium carries the traffic, by a policy that the operator writes.
    pub by_cilium: bool,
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
