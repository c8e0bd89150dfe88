//! What the API server has, as checked values with indexes. Nothing here decides anything.

pub mod assignments;
pub mod egress;
pub mod endpoints;
pub mod flaps;
pub mod index;
pub mod leases;
pub mod lookups;
pub mod nodes;
pub mod past;
pub mod policies;
pub mod pools;
pub mod request;
pub mod services;
pub mod space;
pub mod suspicion;
pub mod topology;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use holdfast_cluster::view::{Labels, Service};
use holdfast_crds::report::Spare;
use holdfast_crds::{Address, BgpPeer};

use self::assignments::AssignmentCache;
use self::endpoints::Endpoints;
use self::index::Index;
use self::leases::Leases;
use self::lookups::Lookups;
use self::nodes::NodeCache;
use self::past::PoolPast;
use self::policies::Policies;
use self::pools::{Pool, Pools};
use self::request::Classes;
use self::services::Services;
use self::suspicion::Suspicion;
use self::topology::Topology;

#[derive(Default)]
pub struct Cache {
    pub classes: Classes,
    pub pools: Pools,
    /// By the names of their pools.
    pub pasts: BTreeMap<String, PoolPast>,
    pub assignments: AssignmentCache,
    pub nodes: NodeCache,
    pub suspicion: Suspicion,
    pub services: Services,
    /// The Services that have been let onto a control-plane address. They are not among its owners.
    pub guests: Index<Address, String>,
    pub lookups: Lookups,
    pub leases: Leases,
    /// For each pool, the next free addresses and the nodes that probe for them.
    pub spares: BTreeMap<String, Vec<(String, Spare)>>,
    pub endpoints: Endpoints,
    pub namespaces: BTreeMap<String, Labels>,
    pub peers: BTreeMap<String, BgpPeer>,
    pub policies: Policies,
    /// The API servers' own addresses.
    pub api_servers: Vec<SocketAddr>,
    /// The subnets of each ServiceCIDR.
    pub service_cidrs: BTreeMap<String, Vec<String>>,
}

impl Cache {
    pub fn topology(&self) -> Topology {
        let peers = self.peers.values().map(|peer| &peer.spec);
        let topology = Topology::of(&self.nodes, &self.api_servers, peers, self.service_cidrs.values().flatten());
        Topology { names: self.lookups.all.clone(), ..topology }
    }

    /// The pool that has the address for Services: the one that it is leased by, or else the one that lists it.
    pub fn pool_of(&self, address: Address) -> Option<&Pool> {
        let leased = self.assignments.spec(address).filter(|spec| spec.settings.dhcp.is_some());
        let pool = leased.and_then(|spec| self.pools.get(&spec.pool)).filter(|pool| pool.spec().dhcp.is_some());
        pool.or_else(|| self.pools.listing(address))
    }

    /// The past of the pool that lists the address for Services.
    pub fn past_of(&mut self, address: Address) -> Option<&mut PoolPast> {
        self.pasts.get_mut(self.pools.listing(address)?.name())
    }

    /// A namespace that the watch has not delivered yet is taken to have only the label that every namespace has.
    pub fn namespace_labels(&self, service: &Service) -> Labels {
        let name = &service.metadata.namespace;
        match self.namespaces.get(name) {
            Some(labels) => labels.clone(),
            None => holdfast_cluster::selector::only_name(name),
        }
    }

    /// The Service with this `namespace/name`, if it is Holdfast's to serve.
    pub fn our_service(&self, key: &str) -> Option<&Service> {
        self.services.get(key).filter(|service| self.classes.serve(service))
    }
}
