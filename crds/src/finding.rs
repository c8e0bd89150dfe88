//! A setting of a node that only its administrator can change, and the addresses that it affects.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Family, Link, VipAssignmentSpec, is_default};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct HostFinding {
    /// The addresses that it affects. `Layer2`: all that are announced by ARP or NDP. `Services`:
    /// those of them that belong to Services. `Gateway`: those whose pool has `gateways`.
    /// `LoadBalance`: the control plane's, with `loadBalance`. `Draining`: those that a former
    /// holder is draining, or that are spread. `Replication`: those that clients connect to, if their pool has
    /// `connections.replicate`. `Egress`: those with which agents send pods' traffic out.
    /// `RoutingTable`: those of that mode. `Vlan`: those on the VLAN of `link`.
    pub affects: Affected,
    /// Only addresses on this link are affected. Default: any link.
    #[serde(default, skip_serializing_if = "is_default")]
    pub link: Option<String>,
    /// Only addresses of this family are affected. Default: both.
    #[serde(default, skip_serializing_if = "is_default")]
    pub family: Option<Family>,
    /// Whether clients go unserved. If not, only a feature is lost.
    #[serde(default, skip_serializing_if = "is_default")]
    pub blocks_traffic: bool,
    /// The cause, and the command that cures it.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Affected {
    Layer2,
    Services,
    Gateway,
    LoadBalance,
    Draining,
    Replication,
    Egress,
    RoutingTable,
    Vlan,
}

impl HostFinding {
    /// Whether it affects the address on a node with these links.
    pub fn applies_to(&self, spec: &VipAssignmentSpec, links: &[Link]) -> bool {
        let settings = &spec.settings;
        let is_affected = match self.affects {
            Affected::Layer2 => settings.announce().is_layer2(),
            Affected::Services => {
                settings.announce().is_layer2() && spec.purpose.properties().owned_by_services
            }
            Affected::Gateway => settings.gateway.is_some(),
            Affected::LoadBalance => {
                settings.api.as_ref().is_some_and(|api| !api.backends.is_empty())
            }
            Affected::Draining => !spec.draining.is_empty(),
            Affected::Egress => spec.own_egress().is_some(),
            // These findings are about pods' replies to clients, and an egress address has none.
            Affected::Replication => {
                settings.connections.replicates() && !spec.purpose.properties().only_sends
            }
            Affected::RoutingTable => settings.announce().table().is_some(),
            Affected::Vlan => return settings.vlan.is_some() && self.link == settings.interface,
        };
        let serving = || {
            Link::serving(links, spec.address, settings.interface.as_deref()).map(|link| &link.name)
        };
        is_affected
            && self.family.is_none_or(|family| family == spec.address.family())
            && (self.link.is_none() || self.link.as_ref() == serving())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_finding_applies_only_to_the_addresses_that_it_describes() {
        let links: Vec<Link> = from_value(
            json!([{"name": "eth0", "mac": "02:00:00:00:00:01", "carrier": true, "subnets": ["192.0.2.0/24"]}]),
        )
        .unwrap();
        let balanced =
            json!({"api": {"port": 6443, "serverPort": 6443, "backends": ["192.0.2.1:6443"]}});
        let replicated = json!({"connections": {"replicate": true}, "egress": {}});
        for (mut finding, purpose, settings, applies) in [
            (json!({"affects": "Layer2"}), "Egress", json!({}), true),
            (json!({"affects": "Layer2"}), "Egress", json!({"bgp": {}}), false),
            (
                json!({"affects": "Layer2", "link": "eth0", "family": "IPv4"}),
                "Service",
                json!({}),
                true,
            ),
            (json!({"affects": "Layer2", "link": "eth1"}), "Service", json!({}), false),
            (json!({"affects": "Layer2", "family": "IPv6"}), "Service", json!({}), false),
            (json!({"affects": "Services"}), "Service", json!({}), true),
            (json!({"affects": "Services"}), "Egress", json!({}), false),
            (json!({"affects": "Gateway"}), "Service", json!({}), false),
            (json!({"affects": "Gateway"}), "Service", json!({"gateway": "192.0.2.254"}), true),
            (
                json!({"affects": "LoadBalance"}),
                "ControlPlane",
                json!({"api": {"port": 1, "serverPort": 1}}),
                false,
            ),
            (json!({"affects": "LoadBalance"}), "ControlPlane", balanced, true),
            (json!({"affects": "Replication"}), "Service", json!({}), false),
            (json!({"affects": "Replication"}), "Service", replicated.clone(), true),
            (json!({"affects": "Replication"}), "Egress", replicated.clone(), false),
            (
                json!({"affects": "Replication", "family": "IPv4"}),
                "Egress",
                replicated.clone(),
                false,
            ),
            (json!({"affects": "Egress"}), "Egress", replicated, true),
        ] {
            finding["message"] = "cure it".into();
            let spec = json!({"address": "192.0.2.64", "pool": "lan", "purpose": purpose, "settings": settings});
            let found = from_value::<HostFinding>(finding.clone()).unwrap();
            assert_eq!(
                found.applies_to(&from_value(spec.clone()).unwrap(), &links),
                applies,
                "{finding} {spec}"
            );
        }
    }
}
