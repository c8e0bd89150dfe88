//! What the firewall does to keep new flows away from the pods of a silent node.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;

use holdfast_crds::{Address, Port};
use ipnet::IpNet;

use super::network::LinkId;

/// One port of one of a Service's addresses.
pub type Front = (Address, Port);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AvoidanceRules {
    /// A front that is not here is left to kube-proxy.
    pub fronts: BTreeMap<Front, Arc<Steering>>,
    /// The links by which clients arrive that are not this node's pods.
    pub outside: BTreeSet<LinkId>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Steering {
    /// The pods that may get new flows. There is at least one.
    pub backends: BTreeSet<SocketAddr>,
    /// The pods on silent nodes, whose flows are ended.
    pub dead: BTreeSet<SocketAddr>,
    /// With affinity: the pods that have lately ceased to get new flows, the latest first. A client
    /// that connects meanwhile has left such a pod for good.
    pub former: Vec<SocketAddr>,
    /// kube-proxy may choose a pod that is to be avoided. Without this, only the clients with
    /// affinity that were steered earlier stay with their pods, because kube-proxy does not know them.
    pub steers_all: bool,
    /// Other clients are left to kube-proxy, which refuses them.
    pub sources: Option<Vec<IpNet>>,
    /// For how many seconds a client stays with its pod.
    pub affinity: Option<u32>,
    /// With `externalTrafficPolicy: Local`, clients from outside never leave this node anyway.
    pub is_local: bool,
}

impl AvoidanceRules {
    /// Each front with each of its dead pods.
    pub fn dead(&self) -> BTreeSet<(Front, SocketAddr)> {
        let mut all = BTreeSet::new();
        for (front, steering) in &self.fronts {
            all.extend(steering.dead.iter().map(|pod| (*front, *pod)));
        }
        all
    }
}
