//! The addresses that the cluster uses for itself, and the subnets that its nodes reach.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use holdfast_crds::report::DEFAULT_ROUTE;
use holdfast_crds::{Address, BgpPeerSpec, Family, Link};
use ipnet::IpNet;

use super::nodes::NodeCache;
use super::space::Space;
use crate::dns::Lookup;

#[derive(Default, PartialEq)]
pub struct Topology {
    /// The nodes' addresses on their links, routers and BGP peers, and network and broadcast
    /// addresses.
    pub occupied: Space,
    /// The addresses in the Nodes' status. kubelet may have taken another tool's VIP for one, so
    /// these are not handed to Services but may be the control plane's or an egress address.
    pub node_ips: Space,
    /// The addresses of API servers and of static pods. These addresses may be the control plane's,
    /// and nothing else's.
    pub api: Space,
    /// The subnets of pods and of cluster IPs. Some CNIs ignore the former, so a Service that has
    /// such an address keeps it.
    pub cluster_subnets: Space,
    /// The addresses that other programs have added to nodes. A Service may ask for one, and gets
    /// it when it has gone.
    pub added_by_others: Space,
    pub subnets: Space,
    /// The families for which some node has a default route.
    pub default_routes: BTreeSet<Family>,
    pub link_names: BTreeSet<String>,
    /// The links that cannot carry addresses, each with the bridge or bond whose port it is.
    pub unusable_links: BTreeMap<String, Option<String>>,
    /// The addresses that nodes have on their links.
    pub own: BTreeSet<Address>,
    pub has_one_node: bool,
    /// What DNS names resolve to.
    pub names: BTreeMap<String, Lookup>,
}

impl Topology {
    pub fn of<'a>(
        nodes: &NodeCache,
        api_servers: &[SocketAddr],
        peers: impl Iterator<Item = &'a BgpPeerSpec>,
        service_cidrs: impl Iterator<Item = &'a String>,
    ) -> Self {
        let mut topology =
            Self { has_one_node: nodes.registered().count() == 1, ..Self::default() };
        let pod_cidrs =
            nodes.all.values().flat_map(|info| &info.node).flat_map(|node| &node.spec.pod_cidrs);
        for cidr in pod_cidrs
            .map(|cidr| cidr.parse::<IpNet>())
            .chain(service_cidrs.map(|cidr| cidr.parse()))
            .flatten()
        {
            topology.cluster_subnets.insert(cidr);
        }
        for server in api_servers {
            topology.api.insert(Address(server.ip()));
        }
        for peer in peers {
            topology.occupied.insert(peer.address);
        }
        for info in nodes.all.values() {
            for ip in info.node.iter().flat_map(|node| node.ips()) {
                topology.node_ips.insert(Address(ip));
            }
            let Some(report) = &info.report else { continue };
            for &address in &report.static_pod_addresses {
                topology.api.insert(address);
            }
            for &address in &report.loopback_addresses {
                topology.added_by_others.insert(address);
            }
            for link in &report.unusable_links {
                topology.unusable_links.insert(link.name.clone(), link.port_of.clone());
            }
            for link in &report.links {
                topology.add_link(link);
            }
        }
        topology
    }

    fn add_link(&mut self, link: &Link) {
        self.link_names.extend(link.names().cloned());
        self.default_routes.extend(&link.default_routes);
        for own in &link.addresses {
            if link.is_extra(own) {
                self.added_by_others.insert(Address(own.addr()));
                continue;
            }
            self.own.insert(Address(own.addr()));
            self.occupied.insert(Address(own.addr()));
            // A subnet of two addresses has neither a network nor a broadcast address (RFC 3021 and
            // 6164).
            if own.prefix_len() + 1 < own.max_prefix_len() {
                self.occupied.insert(Address(own.network()));
                if own.addr().is_ipv4() {
                    self.occupied.insert(Address(own.broadcast()));
                }
            }
        }
        for router in &link.routers {
            self.occupied.insert(Address(*router));
        }
        for subnet in &link.subnets {
            self.subnets.insert(*subnet);
        }
    }

    pub fn has_link(&self, interface: &str) -> bool {
        self.link_names.contains(interface)
            || (interface == DEFAULT_ROUTE && !self.default_routes.is_empty())
    }

    /// What the cluster uses the address for, as the end of a sentence about it.
    pub fn use_of(&self, address: Address) -> Option<&'static str> {
        let uses = [
            (&self.node_ips, "is a node's own address"),
            (
                &self.occupied,
                "is a node's own address, a router's, or a network or broadcast address",
            ),
            (&self.api, "belongs to an API server, or to the static pods of the control plane"),
            (&self.cluster_subnets, "is in the subnet of pods or of cluster IPs"),
            (&self.added_by_others, "has been put on a node by another program"),
        ];
        uses.into_iter().find(|(space, _)| space.contains(address)).map(|(_, text)| text)
    }
}
