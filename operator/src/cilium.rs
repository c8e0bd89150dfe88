//! What Cilium carries, and which of the operator's writes for Cilium the API server refuses.

use std::collections::BTreeMap;

use holdfast_crds::report::ServiceProxy;
use holdfast_crds::{Address, VipAssignmentSpec};

use crate::cache::nodes::NodeInfo;
use crate::cache::{Cache, put};

/// Cilium can carry one kind of a cluster's traffic and leave another to the kernel.
pub enum Traffic<'a> {
    /// What pods send, on any node. A Cilium that is stopped counts, because its last rules go on
    /// working.
    Pods,
    /// What a node forwards now, which its table of connections would have to hold.
    Forwarded(&'a NodeInfo),
    /// What the pods that an address selects send out with it.
    Egress(Address),
    /// The connections of an address, as they arrive at its holder.
    Connections(&'a VipAssignmentSpec),
}

pub fn carries(cache: &Cache, traffic: Traffic) -> bool {
    let proxy = |info: &NodeInfo| info.report.as_ref()?.service_proxy;
    let mut cilium_nodes =
        cache.nodes.registered().map(|(_, info)| info).filter(|info| info.uses_cilium());
    match traffic {
        Traffic::Pods => cilium_nodes.next().is_some(),
        Traffic::Forwarded(info) => info.has_cilium(),
        Traffic::Egress(address) => {
            // Without kube-proxy, Cilium forwards pods' packets past nftables.
            let bypasses = |info: &NodeInfo| {
                info.report.is_some() && proxy(info) != Some(ServiceProxy::KubeProxy)
            };
            cache.policies.own(address).is_some() || cilium_nodes.any(bypasses)
        }
        Traffic::Connections(spec) => {
            let holders_proxy =
                spec.holder.as_ref().and_then(|holder| proxy(cache.nodes.get(holder)?));
            (spec.purpose.properties().owned_by_services
                && holders_proxy == Some(ServiceProxy::Cilium))
                || cache.policies.by_address.contains(&spec.address)
        }
    }
}

#[derive(Default)]
pub struct Refusals {
    policies: BTreeMap<Address, String>,
    cilium_nodes: BTreeMap<String, String>,
}

impl Refusals {
    /// Why the API server has not taken the operator's own policy for the address.
    pub fn of_policy(&self, address: Address) -> Option<&String> {
        self.policies.get(&address)
    }

    /// Why the API server refuses the operator's repair of the CiliumNode.
    pub fn of_node(&self, node: &str) -> Option<&String> {
        self.cilium_nodes.get(node)
    }

    /// Returns whether the refusal has changed.
    pub fn set_policy(&mut self, address: Address, refusal: Option<String>) -> bool {
        put(&mut self.policies, address, refusal.clone()) != refusal
    }

    /// Returns whether the refusal has changed.
    pub fn set_node(&mut self, node: &str, refusal: Option<String>) -> bool {
        put(&mut self.cilium_nodes, node.into(), refusal.clone()) != refusal
    }
}
