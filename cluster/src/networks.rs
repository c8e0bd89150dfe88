//! The cluster's own networks, as Nodes and the CNI's objects list them.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

use crate::change::Object;
use crate::view::NodeAddress;

/// The parts of a Node, a CiliumNode or one of Calico's IPPools that name pod networks and nodes.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Networks {
    metadata: Names,
    spec: Spec,
    status: Status,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Names {
    name: String,
    resource_version: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
    ipam: Ipam,
    cidr: Option<String>,
    disabled: bool,
    allowed_uses: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Ipam {
    #[serde(rename = "podCIDRs")]
    pod_cidrs: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Status {
    addresses: Vec<NodeAddress>,
}

impl Networks {
    /// Calico's manual has users list outside networks as disabled pools, to spare them its NAT.
    /// Pods that are left in such a pool are reported by their nodes.
    pub fn pod_networks(&self) -> Vec<IpNet> {
        let spec = &self.spec;
        let is_for_pods = spec.allowed_uses.is_empty()
            || spec.allowed_uses.iter().any(|used| used != "LoadBalancer");
        let pool = if is_for_pods && !spec.disabled { spec.cidr.as_ref() } else { None };
        spec.pod_cidrs
            .iter()
            .chain(&spec.ipam.pod_cidrs)
            .chain(pool)
            .filter_map(|net| net.parse().ok())
            .collect()
    }

    pub fn internal_ips(&self) -> Vec<IpAddr> {
        let internal = self.status.addresses.iter().filter(|address| address.kind == "InternalIP");
        internal.filter_map(|address| address.address.parse().ok()).collect()
    }
}

impl Object for Networks {
    fn name(&self) -> &str {
        &self.metadata.name
    }

    fn version(&self) -> &str {
        &self.metadata.resource_version
    }
}
