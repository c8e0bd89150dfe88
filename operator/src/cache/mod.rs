//! What the API server has, as checked values with indexes. Nothing here decides anything.

pub mod egress;
pub mod endpoints;
pub mod index;
pub mod intake;
pub mod link;
pub mod nodes;
pub mod policies;
pub mod pool_list;
pub mod pools;
pub mod request;
pub mod services;
pub mod space;
pub mod topology;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use holdfast_cluster::time::Time;
use holdfast_cluster::view::{Labels, Lease, NetworkPolicy, Service};

use holdfast_crds::cilium::CiliumMode;
use holdfast_crds::{Address, BgpPeer, Family, VipAssignment};

use self::endpoints::Endpoints;
use self::nodes::NodeCache;
use self::policies::Policies;
use self::pools::{Pool, Pools};
use self::request::Classes;
use self::services::Services;
use self::topology::Topology;
use crate::dns::Lookups;

#[derive(Default)]
pub struct Cache {
    pub classes: Classes,
    pub pools: Pools,
    pub assignments: BTreeMap<Address, VipAssignment>,
    /// The addresses after which someone has named an assignment that is for another address.
    pub misnamed: BTreeSet<Address>,
    pub nodes: NodeCache,
    pub services: Services,
    pub endpoints: Endpoints,
    pub namespaces: BTreeMap<String, Labels>,
    pub peers: BTreeMap<String, BgpPeer>,
    pub policies: Policies,
    /// The NetworkPolicies, by their namespace and name.
    pub network_policies: BTreeMap<(String, String), NetworkPolicy>,
    /// The mode that Cilium's ConfigMap sets.
    pub cilium_config: Option<CiliumMode>,
    /// The API servers' own addresses.
    pub api_servers: Vec<SocketAddr>,
    /// A drill's Lease, and when it last changed.
    pub drill: Option<(Lease, Time)>,
    /// The subnets of each ServiceCIDR.
    pub service_cidrs: BTreeMap<String, Vec<String>>,
}

impl Cache {
    pub fn topology(&self, lookups: &Lookups) -> Topology {
        let peers = self.peers.values().map(|peer| &peer.spec);
        let topology = Topology::of(
            &self.nodes,
            &self.api_servers,
            peers,
            self.service_cidrs.values().flatten(),
        );
        Topology { names: lookups.all().clone(), ..topology }
    }

    pub fn stored(&self, address: Address) -> Option<&VipAssignment> {
        self.assignments.get(&address)
    }

    /// A namespace that the watch has not delivered yet is taken to have only the label that every
    /// namespace has.
    fn namespace_labels(&self, service: &Service) -> Labels {
        let name = &service.metadata.namespace;
        match self.namespaces.get(name) {
            Some(labels) => labels.clone(),
            None => holdfast_cluster::selector::only_name(name),
        }
    }

    pub fn admits(&self, pool: &Pool, service: &Service) -> bool {
        pools::admits(pool.spec(), &self.namespace_labels(service), &service.metadata.labels)
    }

    /// Whether only the nodes of the Service's pods can serve it.
    pub fn follows_pods(&self, service: &Service) -> bool {
        service.is_local() && !self.endpoints.are_on_no_node(&service.key())
    }

    /// Whether the Service is `Local`, and is known to have no endpoint on the node.
    pub fn lacks_local_endpoint(
        &self,
        service: &Service,
        family: Family,
        node: &str,
        now: Time,
    ) -> bool {
        self.follows_pods(service)
            && self.endpoints.covers(service)
            && !self.endpoints.nodes(&service.key(), family, now).contains(node)
    }

    /// The Service with this `namespace/name`, if it is Holdfast's to serve.
    pub fn our_service(&self, key: &str) -> Option<&Service> {
        self.services.get(key).filter(|service| self.classes.serve(service))
    }
}

/// Sets or removes the key's value, and returns the old one.
pub(crate) fn put<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> Option<V> {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    }
}
