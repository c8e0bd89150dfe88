//! This node's links and addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_crds::pool::Attach;
use holdfast_crds::reach::UnusableLink;
use holdfast_crds::{Address, Link};

/// The kernel's index of a link.
pub type LinkId = u32;
pub const LOOPBACK: LinkId = 1;

/// Where a node has an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub address: Address,
    /// The link on which it is announced.
    pub link: LinkId,
    pub attach: Attach,
}

/// An address that another Holdfast process has put into the kernel, before this one or beside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Found {
    pub placement: Placement,
    /// The time until the kernel drops it.
    pub remaining: Duration,
}

/// The node's network, as the kernel has it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub links: BTreeMap<LinkId, Link>,
    pub unusable_links: Vec<UnusableLink>,
    /// The addresses on those links and on `lo` that Holdfast did not add.
    pub foreign: BTreeSet<IpAddr>,
    pub found: BTreeMap<Address, Found>,
    /// Cilium has run on the node since it booted.
    pub has_cilium: bool,
    /// kube-proxy runs in IPVS mode, and so the kernel has the address of every Service.
    pub has_ipvs: bool,
    /// The tunnels that are up, such as those of an overlay for pods.
    pub tunnels: BTreeSet<LinkId>,
    /// A route to other nodes' pods leads through one of those.
    pub has_overlay: bool,
    /// The link by which the CNI encrypts pods' traffic.
    pub wireguard: Option<String>,

    /// Holdfast's addresses that the kernel lists first in their family on their link.
    pub first_on_link: BTreeSet<Address>,
}

impl Network {
    /// The link on which an address is announced: the one named `interface`, or else the one on its
    /// subnet.
    pub fn serving_link(&self, address: Address, interface: Option<&str>) -> Option<LinkId> {
        self.id_of(Link::serving(self.links.values(), address, interface)?)
    }

    pub fn default_link(&self) -> Option<LinkId> {
        self.id_of(Link::of_default_route(self.links.values())?)
    }

    pub fn id_of(&self, link: &Link) -> Option<LinkId> {
        self.links.iter().find(|(_, known)| known.name == link.name).map(|(id, _)| *id)
    }
}

impl Placement {
    /// The link that has the address in the kernel.
    pub fn device(self) -> LinkId {
        if self.attach == Attach::Link { self.link } else { LOOPBACK }
    }
}
