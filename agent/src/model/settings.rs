//! The settings of this node that Holdfast depends on and never changes.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_crds::{Family, Port};

use super::network::LinkId;

/// By default nothing is in the way.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostSettings {
    pub links: BTreeMap<LinkId, LinkSettings>,
    /// The families that the kernel does not forward.
    pub not_forwarded: Vec<Family>,
    /// The chains that would drop the load balancer's connections. They are looked for only while
    /// there is a load balancer.
    pub forward_drops: Vec<ForwardDrop>,
    /// firewalld drops an IPv6 packet unless the route back to its source leaves by the link that
    /// it came from.
    pub strict_ipv6_paths: bool,
    /// The chains that would drop other nodes' egress traffic. They are looked for only while an
    /// address selects pods.
    pub egress_drops: Vec<ForwardDrop>,
    /// kube-vip's nftables tables for egress, each as its family and name.
    pub kube_vip_tables: Vec<String>,
}

/// The ports that pods have as `hostPort` on every address of the node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostPorts {
    /// Their rules may come before kube-proxy's.
    pub ahead: BTreeSet<Port>,
    /// They get only the connections that kube-proxy does not translate.
    pub fallback: BTreeSet<Port>,
}

/// What the kernel has refused, and why.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelErrors {
    /// The kernel modules that the load balancer needs and cannot have.
    pub missing_modules: Vec<&'static str>,
    pub arp_filter: Option<String>,
    /// The error for the rules that keep connections.
    pub connections: Option<String>,
    /// The families whose packets the kernel cannot pass to another node.
    pub cannot_pass: Vec<Family>,
    /// The error for the routes that a routing daemon exports.
    pub exports: Option<String>,
    /// The errors by the names of the VLANs' links.
    pub vlans: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LinkSettings {
    /// The `rp_filter` in effect: 0 is off, 1 is strict and 2 is loose.
    pub rp_filter: u8,
    /// The kernel answers ARP on the link for the addresses of every other link.
    pub answers_all_arp: bool,
}

/// An nftables chain on the forward hook whose policy is to drop.
#[derive(Clone, Debug, PartialEq)]
pub struct ForwardDrop {
    /// Absent for a table of both families.
    pub family: Option<Family>,
    pub table: String,
    pub chain: String,
}

/// A table that has a rule with this comment is trusted to let the load balancer's connections
/// through.
pub const FORWARD_COMMENT: &str = "holdfast-forward";
/// The same for the traffic that other nodes send to an egress address.
pub const EGRESS_COMMENT: &str = "holdfast-egress";
