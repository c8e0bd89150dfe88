//! What the kernel is told.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use holdfast_crds::pool::RoutingTable;
use holdfast_crds::vlan::Vlan;
use holdfast_crds::{Address, Family, Port};
use ipnet::IpNet;

use crate::model::connections::ConnectionRules;
use crate::model::egress::EgressRules;
use crate::model::network::{LinkId, Placement};

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    /// Read the links and addresses, and report them.
    ReadNetwork,
    /// Add an address or renew it, and report the result.
    Add(Placement, Audience),
    /// Remove an address, and report the result.
    Remove(Placement),
    /// Leave an address in the kernel, for another Holdfast process.
    Disown(Address),
    SetFilter(Address, Option<PortFilter>),
    SetLayout(Layout),
    /// Hear the neighbour solicitations for an IPv6 address on this link, or on none.
    Listen(Ipv6Addr, Option<LinkId>),
    /// Whether to ignore the pings with which DHCP servers check that an address is free.
    IgnoreDhcpPings(Address, bool),
    SetConnectionRules(Address, Option<ConnectionRules>),
    /// The links that lead to other machines, for the rules that keep connections.
    SetOutward(BTreeSet<LinkId>),
    /// Have these rules, with their tunnel and routes, and clear the flows that have another
    /// source. Until the first of these commands, the last process's rules for egress stay.
    SetEgress(Arc<EgressRules>),
    /// Try the nftables tables again that the kernel has refused.
    RetryRules,
    /// Replace the nftables rules of the last process. Until this command they stay as they are.
    TakeOverRules,
    SetRoutes(Vec<Gateway>),
    /// Have exactly these routes for a routing daemon, and renew them.
    SetExports(BTreeMap<Address, RoutingTable>),
    /// Have exactly these VLANs' links.
    SetVlans(Vec<Vlan>),
    /// End the tracked connections from each front to each backend, once the new rules are in
    /// place.
    EndConnections(Vec<(SocketAddr, SocketAddr)>),
}

/// Who answers at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Audience {
    /// The node's own programs, such as the API server. Cilium must know the address, or it would
    /// drop pods' packets to it and leave it outside the host firewall.
    Host,
    /// Only pods, through a Service or an egress policy.
    Pods,
}

/// What the firewall does with one address.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortFilter {
    /// The only ports that are open. Absent: all are.
    pub ports: Option<Vec<Port>>,
    /// The place in [`Layout::gateways`] of the gateway for replies.
    pub gateway: Option<usize>,
    /// The only link that answers ARP for the address.
    pub link: Option<LinkId>,
    /// The kernel has the address from kube-proxy too, so other nodes' pings must be answered only
    /// while this one holds it.
    pub gates_pings: bool,
}

/// The part of the firewall that needs rules of its own. A change to it rebuilds the table.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Layout {
    pub balancers: Vec<Balancer>,
    pub gateways: Vec<Family>,
    /// The only networks that may open connections to each of these ports.
    pub guards: BTreeMap<Address, Vec<(Port, Vec<IpNet>)>>,
    /// While no server listens behind these fronts, a new connection waits and is not refused.
    ///
    /// Each refusal doubles the pause of one of Cilium's watches, up to a minute. They would resume
    /// that late and far apart, and Cilium exits if it sees its Node change long before its
    /// CiliumNode. Watches that wait for a connection all resume together.
    pub patient_fronts: Vec<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Balancer {
    pub front: SocketAddr,
    pub backends: Vec<SocketAddr>,
}

/// The router through which a pool's replies leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gateway {
    pub link: LinkId,
    pub router: IpAddr,
}
