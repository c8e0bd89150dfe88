//! The other nodes, as their agents report them.

use std::collections::BTreeMap;
use std::net::IpAddr;

use holdfast_crds::report::is_link_local;
use holdfast_crds::{Link, Mac};

use super::plan::Plan;

#[derive(Default)]
pub struct PeerNodes {
    links: BTreeMap<String, Vec<Link>>,
    names: BTreeMap<Mac, String>,
}

impl PeerNodes {
    /// Whether anything changed, apart from carrier, which the wire shows sooner.
    pub fn set(&mut self, node: &str, mut links: Vec<Link>) -> bool {
        for link in &mut links {
            link.carrier = true;
        }
        let old = self.links.remove(node).unwrap_or_default();
        for link in &old {
            if self.name(link.mac) == Some(node) {
                self.names.remove(&link.mac);
            }
        }
        self.names.extend(links.iter().map(|link| (link.mac, node.to_owned())));
        let changed = old != links;
        if !links.is_empty() {
            self.links.insert(node.into(), links);
        }
        changed
    }

    pub fn is_empty(&self) -> bool {
        self.links.is_empty()
    }

    pub fn name(&self, mac: Mac) -> Option<&str> {
        self.names.get(&mac).map(String::as_str)
    }

    /// The MAC with which a node would serve the plan's address.
    pub fn mac(&self, node: &str, plan: &Plan) -> Option<Mac> {
        Some(Link::serving(self.links.get(node)?, plan.address, plan.interface.as_deref())?.mac)
    }

    /// Whether `ip` is an own address of the link behind a MAC.
    pub fn owns(&self, mac: Mac, ip: IpAddr) -> bool {
        let links = self.name(mac).and_then(|node| self.links.get(node)).into_iter().flatten();
        links
            .filter(|link| link.mac == mac)
            .any(|link| link.addresses.iter().any(|own| own.addr() == ip && !link.is_extra(own)))
    }

    /// The own address of the node behind a MAC, in the family of `like`.
    pub fn own_address(&self, mac: Mac, like: IpAddr) -> Option<IpAddr> {
        self.links.get(self.name(mac)?)?.iter().filter(|link| link.mac == mac).find_map(|link| link.own_address(like))
    }

    /// The node's own address on the link of its default route, or else its first.
    pub fn routed_address(&self, node: &str) -> Option<IpAddr> {
        let own = |link: &Link| {
            link.addresses.iter().filter(|own| !link.is_extra(own)).map(|own| own.addr()).find(|ip| !is_link_local(*ip))
        };
        self.links
            .get(node)?
            .iter()
            .filter_map(|link| Some((link.routers.is_empty(), own(link)?)))
            .min_by_key(|pair| pair.0)
            .map(|pair| pair.1)
    }

    /// One address of each node that shares a subnet with a link of ours.
    pub fn neighbours<'a>(&'a self, ours: &'a Link) -> impl Iterator<Item = (IpAddr, Mac)> + 'a {
        self.links.values().filter_map(|links| {
            links.iter().find_map(|link| {
                let mut own = link.addresses.iter().filter(|own| !link.is_extra(own)).map(|own| own.addr());
                Some((own.find(|ip| ours.subnets.iter().any(|subnet| subnet.contains(ip)))?, link.mac))
            })
        })
    }
}
