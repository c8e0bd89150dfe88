//! The link and the address by which this node passes packets to each other node of a plan.

use std::collections::BTreeMap;
use std::net::IpAddr;

use holdfast_crds::report::is_link_local;
use holdfast_crds::{Address, Link, Mac, VipAssignmentSpec};

use crate::model::connections::Hop;
use crate::model::env::Env;
use crate::model::peer_nodes::own_addresses;

#[derive(Clone, Debug, PartialEq)]
pub struct Neighbour {
    pub hop: Hop,
    /// Every MAC that it may send from on the link.
    pub macs: Vec<Mac>,
    /// An address of the node that needs no link to be named.
    pub pinged_at: Option<IpAddr>,
}

pub type Neighbours = BTreeMap<String, Neighbour>;

/// A node that shares no link with this one is left out.
pub fn neighbours(spec: &VipAssignmentSpec, node: &str, env: &Env) -> Neighbours {
    let draining = spec.draining.iter().map(|drain| &drain.node);
    let others = spec.named().chain(draining).filter(|other| *other != node);
    others.filter_map(|other| Some((other.clone(), reach(spec, other, env)?))).collect()
}

/// The link on which clients' packets arrive comes first, because a strict reverse-path filter
/// allows no other.
fn reach(spec: &VipAssignmentSpec, other: &str, env: &Env) -> Option<Neighbour> {
    let address = spec.address;
    let interface = spec.settings.interface.as_deref();
    let theirs = env.peer_nodes.links_of(other);
    let by_plan =
        env.network.serving_link(address, interface).zip(Link::serving(theirs, address, interface));
    let by_subnet = Link::of_default_route(theirs).into_iter().chain(theirs).filter_map(|link| {
        Some((env.network.serving_link(Address(link.own_address(address.0)?), None)?, link))
    });
    by_plan.into_iter().chain(by_subnet).find_map(|(ours, link)| {
        Some(Neighbour {
            hop: Hop { link: ours, ip: link.own_address(address.0)?, mac: link.mac },
            macs: link.macs().collect(),
            pinged_at: own_addresses(link).find(|ip| !is_link_local(*ip)),
        })
    })
}
