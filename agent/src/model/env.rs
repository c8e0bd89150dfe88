//! What an announcer may read.

use std::net::IpAddr;

use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Time;
use holdfast_crds::Mac;

use super::network::{LinkId, Network};
use super::peer_nodes::PeerNodes;

#[derive(Default)]
pub struct Env {
    pub now: Time,
    pub safeguards: Safeguards,
    pub network: Network,
    pub peer_nodes: PeerNodes,
}

impl Env {
    pub fn has_carrier(&self, link: LinkId) -> bool {
        self.network.links.get(&link).is_some_and(|link| link.carrier)
    }

    pub fn mac(&self, link: LinkId) -> Mac {
        self.network.links.get(&link).map(|link| link.mac).unwrap_or_default()
    }

    pub fn link_name(&self, link: LinkId) -> &str {
        self.network.links.get(&link).map_or("", |link| &link.name)
    }

    /// This node's own address for a packet to `target` on the link.
    pub fn source(&self, link: LinkId, target: IpAddr) -> Option<IpAddr> {
        self.network.links.get(&link)?.own_address(target)
    }
}
