//! What the API server has, as checked values with indexes. Nothing here decides anything.

pub mod assignments;
pub mod endpoints;
pub mod index;
pub mod nodes;
pub mod policies;
pub mod pools;
pub mod request;
pub mod selector;
pub mod services;
pub mod space;
pub mod topology;

use std::collections::BTreeMap;
use std::net::SocketAddr;

use holdfast_cluster::view::{Labels, Service};
use holdfast_crds::BgpPeer;

use self::assignments::AssignmentCache;
use self::endpoints::Endpoints;
use self::nodes::NodeCache;
use self::policies::Policies;
use self::pools::Pools;
use self::request::Classes;
use self::services::Services;

#[derive(Default)]
pub struct Cache {
    pub classes: Classes,
    pub pools: Pools,
    pub assignments: AssignmentCache,
    pub nodes: NodeCache,
    pub services: Services,
    pub endpoints: Endpoints,
    pub namespaces: BTreeMap<String, Labels>,
    pub peers: BTreeMap<String, BgpPeer>,
    pub policies: Policies,
    /// The API servers' own addresses.
    pub api_servers: Vec<SocketAddr>,
}

impl Cache {
    /// A namespace that the watch has not delivered yet is taken to have only the label that every namespace has.
    pub fn namespace_labels(&self, service: &Service) -> Labels {
        let name = &service.metadata.namespace;
        match self.namespaces.get(name) {
            Some(labels) => labels.clone(),
            None => [("kubernetes.io/metadata.name".into(), name.clone())].into(),
        }
    }

    /// The Service with this `namespace/name`, if it is Holdfast's to serve.
    pub fn our_service(&self, key: &str) -> Option<&Service> {
        self.services.get(key).filter(|service| self.classes.serve(service))
    }
}
