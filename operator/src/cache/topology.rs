//! The addresses that the nodes' networks rule out, and the subnets that they reach.

use holdfast_crds::Address;

use super::nodes::NodeCache;
use super::space::Space;

#[derive(Default, PartialEq)]
pub struct Topology {
    /// The nodes' addresses on their links, their routers, and network and broadcast addresses.
    pub occupied: Space,
    /// The addresses in the Nodes' status. kubelet may have taken another tool's VIP for one, so these are not handed
    /// to Services but may be the control plane's or an egress address.
    pub node_ips: Space,
    pub subnets: Space,
}

impl Topology {
    pub fn of(nodes: &NodeCache) -> Self {
        let mut topology = Self::default();
        for info in nodes.all.values() {
            for ip in info.node.iter().flat_map(|node| node.ips()) {
                topology.node_ips.insert(Address(ip));
            }
            for link in info.report.iter().flat_map(|report| &report.links) {
                for own in link.addresses.iter().filter(|own| !link.is_extra(own)) {
                    topology.occupied.insert(Address(own.addr()));
                    // A subnet of two addresses has neither a network nor a broadcast address (RFC 3021 and 6164).
                    if own.prefix_len() + 1 < own.max_prefix_len() {
                        topology.occupied.insert(Address(own.network()));
                        if own.addr().is_ipv4() {
                            topology.occupied.insert(Address(own.broadcast()));
                        }
                    }
                }
                for router in &link.routers {
                    topology.occupied.insert(Address(*router));
                }
                for subnet in &link.subnets {
                    topology.subnets.insert(*subnet);
                }
            }
        }
        topology
    }
}
