//! What an announcer may read.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::Time;
use holdfast_crds::connections::Silence;
use holdfast_crds::{Address, Link, Mac};

use super::network::{LinkId, Network};
use super::peer_nodes::PeerNodes;
use super::reservation::{RECENT, Reservation};

#[derive(Default)]
pub struct Env {
    pub now: Time,
    pub safeguards: Safeguards,
    pub network: Network,
    pub peer_nodes: PeerNodes,
    /// The addresses of the other nodes that are to get no new flows.
    pub silences: BTreeMap<IpAddr, Silence>,
    pub reservation: Reservation,
    /// When this process last woke from a long pause. What it believed of other nodes before that
    /// may be out of date.
    pub woke: Time,
    /// The addresses that the static pod on this node serves.
    pub static_pod_addresses: Vec<Address>,
    /// The control plane's addresses, under the name of each node that may hold them.
    pub control_plane: BTreeMap<String, Vec<Address>>,
    /// The API servers' own addresses.
    pub api_servers: Vec<SocketAddr>,
    /// A takeover of at least this many addresses at once is sparing with broadcasts and with API
    /// writes.
    pub bulk_threshold: usize,
}

impl Env {
    /// Whether a plan that the API last gave at `confirmed` cannot be that of an address which has
    /// been freed and forgotten.
    pub fn vouches_for(&self, confirmed: Option<Time>) -> bool {
        confirmed.is_some_and(|at| self.now < at + RECENT)
            || self.reservation.covers(confirmed, self.now)
            || !self.safeguards.has(Safeguard::DoubtOldPlans)
    }

    pub fn control_plane_addresses(&self) -> impl Iterator<Item = Address> {
        self.control_plane.values().flatten().copied()
    }

    /// The links that lead to other machines. The rest lead to this node's pods.
    pub fn outward_links(&self) -> BTreeSet<LinkId> {
        let leads_out = |link: &Link| {
            !link.routers.is_empty() || self.peer_nodes.neighbours(link).next().is_some()
        };
        let links = self.network.links.iter().filter(|(_, link)| leads_out(link)).map(|(id, _)| id);
        links.chain(&self.network.tunnels).copied().collect()
    }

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
