//! The choice of the link on which an address is announced or leased.

use holdfast_cluster::view::Service;
use holdfast_crds::vlan::Vlan;
use holdfast_crds::{Address, Link};

use super::request;

/// The kernel's limit on an alternative name of a link.
const LONGEST_INTERFACE: usize = 127;

pub struct LinkChoice {
    pub interface: Option<String>,
    pub vlan: Option<Vlan>,
}

impl LinkChoice {
    pub fn of_pool(interface: &Option<String>, vlan: &Option<Vlan>) -> Self {
        Self {
            interface: vlan.as_ref().map(Vlan::link_name).or(interface.clone()),
            vlan: vlan.clone(),
        }
    }

    /// A link that one of the Services names comes before the pool's link and its VLAN.
    pub fn for_services(self, services: &[&Service]) -> Self {
        match services.iter().find_map(|service| request::interface(service)) {
            Some(name) => {
                Self { interface: Some(name.chars().take(LONGEST_INTERFACE).collect()), vlan: None }
            }
            None => self,
        }
    }
}

/// The link that a node needs for the address. For a VLAN that is the parent, because the VLAN's
/// own link is made later.
pub fn needed<'a>(
    links: &'a [Link],
    address: Address,
    interface: Option<&str>,
    vlan: Option<&Vlan>,
) -> Option<&'a Link> {
    match vlan {
        Some(vlan) => vlan.parent_among(links),
        None => Link::serving(links, address, interface),
    }
}
