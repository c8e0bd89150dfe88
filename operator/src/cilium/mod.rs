//! What Holdfast does about Cilium. [`datapath`] decides what carries which traffic, and [`source`]
//! which address Cilium gives to pods.

pub mod datapath;
pub mod source;

use std::collections::BTreeMap;

use holdfast_crds::Address;

use crate::cache::put;

/// The operator's writes for Cilium that the API server refuses.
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
