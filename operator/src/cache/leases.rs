//! The first DHCP leases that this replica has asked agents for.

use std::collections::BTreeMap;

use holdfast_cluster::time::Time;
use holdfast_crds::Family;
use holdfast_crds::dhcp::{LeaseAnswer, LeaseRequest};

use super::nodes::NodeCache;

pub struct Asked {
    pub node: String,
    pub request: LeaseRequest,
    /// When to ask another node, if this has not led to an address.
    pub ends: Time,
    /// How many nodes were asked before.
    pub tries: u32,
    /// Why the last of them had none.
    pub last_error: Option<String>,
}

/// By the Service's `namespace/name`, and the family.
pub type Leases = BTreeMap<(String, Family), Asked>;

impl Asked {
    pub fn answer<'a>(&self, nodes: &'a NodeCache) -> Option<&'a LeaseAnswer> {
        nodes.get(&self.node)?.report.as_ref()?.leases.iter().find(|answer| answer.serial == self.request.serial)
    }

    pub fn error(&self, nodes: &NodeCache) -> Option<String> {
        self.answer(nodes).and_then(|answer| answer.error.clone()).or_else(|| self.last_error.clone())
    }
}
