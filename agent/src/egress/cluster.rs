//! What lies inside the cluster, and every node's end of the tunnel.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Change;
use holdfast_cluster::networks::Networks;
use holdfast_crds::egress::{MOST_REPORTED, Tunnel};
use holdfast_crds::report::is_link_local;
use holdfast_crds::{Address, Family, Link};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::feature::View;
use crate::model::egress::{Cluster, Remote};
use crate::model::env::Env;
use crate::model::flow::IpRanges;
use crate::model::maps::SetOrRemove;
use crate::model::peer_nodes;

/// The kinds that list pod networks. A cluster has at most one of the last two.
pub const NETWORK_KINDS: [Kind; 3] = [Kind::Node, Kind::CalicoPool, Kind::CiliumNode];
/// Multicast, broadcast and link-local addresses.
const NEVER_OUTSIDE: [&str; 4] = ["224.0.0.0/3", "169.254.0.0/16", "ff00::/8", "fe80::/10"];
const USUAL_MTU: u32 = 1500;
/// The bytes that VXLAN adds to a packet, over IPv4 and over IPv6.
const OVERHEAD: [u32; 2] = [50, 70];

/// What the API has said. The keys are part of `plan.json`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterFacts {
    pod_networks: Vec<IpNet>,
    internal_ips: BTreeMap<String, Vec<IpAddr>>,
    /// The ends of the tunnel, this node's among them.
    tunnels: BTreeMap<String, Tunnel>,
}

#[derive(Default)]
pub struct ClusterView {
    /// The objects of each kind that has been listed.
    objects: BTreeMap<Kind, BTreeMap<String, Networks>>,
    facts: ClusterFacts,
    /// The networks have come from the API or from the disk.
    is_known: bool,
}

fn own_addresses(link: &Link) -> impl Iterator<Item = IpAddr> {
    peer_nodes::own_addresses(link).filter(|ip| !is_link_local(*ip))
}

impl ClusterView {
    pub fn recall(&mut self, facts: Option<ClusterFacts>) {
        self.is_known = facts.is_some();
        self.facts = facts.unwrap_or_default();
    }

    pub fn facts(&self) -> Option<&ClusterFacts> {
        self.is_known.then_some(&self.facts)
    }

    /// The watches have stopped, and will list again when they start.
    pub fn forget_objects(&mut self) {
        if !self.objects.is_empty() {
            self.objects.clear();
            self.is_known = false;
        }
    }

    /// Returns whether anything that matters has changed.
    pub fn observe(&mut self, kind: Kind, change: Change<Networks>) -> bool {
        let mut is_changed = !self.objects.contains_key(&kind);
        let known = self.objects.entry(kind).or_default();
        let content = |object: &Networks| (object.pod_networks(), object.internal_ips());
        for (name, object) in change.by_name(known.keys()) {
            is_changed |=
                object.as_ref().map(content) != known.set(name, object).as_ref().map(content);
        }
        if !is_changed || self.objects.len() < NETWORK_KINDS.len() {
            return false;
        }
        let all = self.objects.values().flat_map(BTreeMap::values);
        self.facts.pod_networks = IpNet::aggregate(&all.flat_map(Networks::pod_networks).collect());
        let nodes = self.objects[&Kind::Node].iter();
        self.facts.internal_ips =
            nodes.map(|(name, node)| (name.clone(), node.internal_ips())).collect();
        self.is_known = true;
        true
    }

    pub fn tunnel(&self, node: &str) -> Option<&Tunnel> {
        self.facts.tunnels.get(node)
    }

    pub fn remote(&self, node: &str) -> Option<Remote> {
        self.tunnel(node).map(|tunnel| Remote { address: tunnel.address.0, key: tunnel.key })
    }

    pub fn nodes_with_tunnel(&self) -> impl Iterator<Item = &String> {
        self.facts.tunnels.keys()
    }

    /// Returns whether that is a change.
    pub fn set_tunnel(&mut self, node: &str, tunnel: Option<&Tunnel>) -> bool {
        self.facts.tunnels.set(node.into(), tunnel.cloned()).as_ref() != tunnel
    }

    /// Works out this node's end of the tunnel. `new_key` is used if the node has no key yet, and
    /// `pods` has its pods' addresses once those are known. Returns whether the end has changed.
    pub fn update_own_tunnel(
        &mut self,
        view: &View,
        pods: Option<impl Iterator<Item = IpAddr>>,
        new_key: u32,
    ) -> bool {
        let (node, env) = (view.node(), view.env);
        let links = &env.network.links;
        let old = self.tunnel(node);
        // An address that another node has too, such as that of Docker's bridge, cannot stand for
        // this one.
        let others = env.peer_nodes.addresses();
        let by_default_route =
            Link::of_default_route(links.values()).into_iter().chain(links.values());
        let own: Vec<_> =
            by_default_route.flat_map(own_addresses).filter(|ip| !others.contains(ip)).collect();
        let internal = self.facts.internal_ips.get(node).into_iter().flatten();
        let internal: Vec<_> =
            internal.filter(|ip| env.network.foreign.contains(ip)).copied().collect();
        // A link that is down for a moment must not end the pods' connections.
        let Some(&address) = internal.first().or(own.first()) else { return false };

        let listed: IpRanges = self.facts.pod_networks.iter().copied().collect();
        let pod_networks = match pods {
            Some(pods) => {
                // A subnet on which other nodes live too is the node's network, and not the pods'
                // alone.
                let is_pods_own = |link: &&Link| {
                    link.routers.is_empty() && !own_addresses(link).any(|ip| ip == address)
                };
                let subnets: Vec<_> =
                    links.values().filter(is_pods_own).flat_map(|link| &link.subnets).collect();
                let network_of = |ip: IpAddr| {
                    subnets.iter().find(|net| net.contains(&ip)).map_or(ip.into(), |net| **net)
                };
                let mut networks = IpNet::aggregate(
                    &pods.filter(|ip| !listed.contains(*ip)).map(network_of).collect(),
                );
                networks.truncate(MOST_REPORTED);
                networks
            }
            None => old.map(|old| old.pod_networks.clone()).unwrap_or_default(),
        };

        // With a source in the pods' network, the holder's firewall treats the traffic as that of
        // pods.
        let of_pods = own
            .iter()
            .filter(|ip| listed.contains(**ip) || pod_networks.iter().any(|net| net.contains(*ip)));
        let in_use = old.iter().flat_map(|old| &old.sources).map(|source| &source.0);
        let in_use = in_use.filter(|ip| own.contains(ip) || internal.contains(ip));
        let candidates = in_use.chain(of_pods).chain(&internal).chain(&own);
        let sources =
            Family::ALL.map(|family| candidates.clone().find(|ip| Family::of(**ip) == family));
        let tunnel = Tunnel {
            address: Address(address),
            key: old.map_or(new_key, |old| old.key),
            sources: sources.into_iter().flatten().copied().map(Address).collect(),
            pod_networks,
        };
        self.set_tunnel(node, Some(&tunnel))
    }

    /// Returns nothing while the networks are not known, because pods would be taken for hosts
    /// outside.
    pub fn describe(&self, node: &str, env: &Env) -> Option<Cluster> {
        let facts = self.facts()?;
        let network = &env.network;
        let mut cluster = Cluster {
            own_ips: network.foreign.clone(),
            node_ips: env.peer_nodes.addresses(),
            tunnel: self.tunnel(node).cloned(),
            ..Cluster::default()
        };
        cluster.node_ips.extend(facts.internal_ips.values().flatten());
        for (other, tunnel) in facts.tunnels.iter().filter(|(other, _)| *other != node) {
            cluster.node_ips.insert(tunnel.address.0);
            let remote = self.remote(other)?;
            cluster.senders.extend(tunnel.sources.iter().map(|source| (source.0, remote)));
        }
        let without_tunnel = env
            .peer_nodes
            .by_name()
            .iter()
            .filter(|(other, _)| !facts.tunnels.contains_key(*other));
        let without_tunnel: BTreeSet<_> =
            without_tunnel.flat_map(|(_, links)| links).flat_map(own_addresses).collect();
        cluster.without_tunnel = &without_tunnel - &cluster.own_ips;

        let reported = facts.tunnels.values().flat_map(|tunnel| &tunnel.pod_networks);
        cluster.pod_networks =
            IpNet::aggregate(&facts.pod_networks.iter().chain(reported).copied().collect());
        let servers = env.api_servers.iter().map(|server| server.ip());
        let servers = servers.chain(env.control_plane_addresses().map(|address| address.0));
        let hosts = cluster
            .node_ips
            .iter()
            .chain(&cluster.own_ips)
            .copied()
            .chain(servers)
            .map(IpNet::from);
        let never_outside = NEVER_OUTSIDE.iter().filter_map(|net| net.parse().ok());
        cluster.inside = IpNet::aggregate(
            &hosts.chain(cluster.pod_networks.iter().copied()).chain(never_outside).collect(),
        );

        if let Some(Tunnel { address, .. }) = &cluster.tunnel {
            let link = network
                .links
                .iter()
                .find(|(_, link)| own_addresses(link).any(|ip| ip == address.0));
            let link = link.map(|(id, _)| *id).or_else(|| network.default_link());
            let mtu =
                link.and_then(|link| network.links.get(&link)?.mtu.as_ref()).unwrap_or(&USUAL_MTU);
            cluster.mtu =
                mtu.saturating_sub(OVERHEAD[address.family() as usize]).min(u16::MAX.into()) as u16;
        }
        Some(cluster)
    }
}
