//! `VipNode`: an agent's report of its node's links.

use std::borrow::Cow;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::bgp::Peering;
use crate::cilium::{CiliumAgent, CiliumMode};
use crate::connections::{AvoidedNode, Replication, UnreachedNode};
use crate::dhcp::{LeaseAnswer, LeaseRequest};
use crate::drill::DrillReport;
use crate::egress::{EgressReport, Tunnel};
use crate::finding::{Affected, HostFinding};
use crate::label_transfer::TakenOver;
use crate::reach::{Reach, UnusableLink};
use crate::timing::Span;
use crate::{Address, Family, Port, is_default};

/// The most links in a report, and the most entries in each list of a link.
pub const LIMIT: usize = 256;
/// As an `interface`, it stands for the link of the node's default route. Linux allows no link to
/// have this name.
pub const DEFAULT_ROUTE: &str = "default";

/// The node's links, as its agent finds them.
#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "holdfast.dev",
    version = "v1alpha1",
    kind = "VipNode",
    doc = "An agent's report of the links of its node, after which it is named.",
    status = "VipNodeStatus",
    shortname = "vn",
    category = "holdfast",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Link","type":"string","jsonPath":".spec.links[0].name"}"#,
    printcolumn = r#"{"name":"MAC","type":"string","jsonPath":".spec.links[0].mac"}"#,
    printcolumn = r#"{"name":"Subnets","type":"string","jsonPath":".spec.links[0].subnets"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[serde(rename_all = "camelCase")]
pub struct VipNodeSpec {
    /// The Ethernet links on which the node can announce addresses.
    #[schemars(length(max = 256))]
    pub links: Vec<Link>,
    /// The links on which it cannot, apart from those of pods.
    #[schemars(length(max = 256))]
    pub unusable_links: Vec<UnusableLink>,
    /// Who answers the node, on each link where it has had a part in an address.
    #[schemars(length(max = 256))]
    pub reach: Vec<Reach>,
    /// The nodes that answer this one's ARP or NDP but not its echoes.
    #[schemars(length(max = 256))]
    pub echo_blocked: Vec<String>,
    /// The node's BGP sessions.
    #[schemars(length(max = 256))]
    pub peerings: Vec<Peering>,
    /// Whether the node's Cilium agent answers its health check. `Absent`: the node has no link
    /// `cilium_host`.
    pub cilium: Option<CiliumAgent>,
    /// The mode that the node's Cilium agent last reported. The field is absent if its socket cannot
    /// be read.
    pub cilium_mode: Option<CiliumMode>,
    /// Holdfast's addresses that come first in their family on their link. Cilium takes the first
    /// for the source of a policy that has no `egressIP`.
    #[schemars(length(max = 256))]
    pub first_on_link: Vec<Address>,
    /// The control plane's addresses that the node may hold. Other nodes learn them from here.
    #[schemars(length(max = 256))]
    pub control_plane_addresses: Vec<Address>,
    /// The control-plane addresses of the static pod on this node. No Service gets them.
    #[schemars(length(max = 256))]
    pub static_pod_addresses: Vec<Address>,
    /// The addresses that other programs have put on `lo`. A Service gets one only by asking for
    /// it.
    #[schemars(length(max = 256))]
    pub loopback_addresses: Vec<Address>,
    /// The links on which holders keep falling silent for a moment, so that this node waits longer
    /// before it takes over.
    #[schemars(length(max = 256))]
    pub unstable_links: Vec<UnstableLink>,
    /// The ports that pods have as `hostPort` on every address of the node. The ports are listed
    /// only beside kube-proxy in nftables mode, where they can take a Service's connections.
    #[schemars(length(max = 256))]
    pub host_ports: Vec<Port>,
    /// The same beside any other proxy, where the ports get only the connections that a Service
    /// turns away.
    #[schemars(length(max = 256))]
    pub fallback_host_ports: Vec<Port>,
    /// The ports on which the node's programs listen, while it is the only node. No Service gets
    /// them on the node's own address.
    #[schemars(length(max = 256))]
    pub listeners: Vec<Listener>,
    /// What forwards Services' traffic on the node. `Other`: no health endpoint answers, and
    /// nothing shows that forwarding is broken. `Failing`: a health check fails. `Absent`: none
    /// answers, and nor does a cluster IP.
    pub service_proxy: Option<ServiceProxy>,
    /// The nodes that this one monitors, and that do not answer.
    #[schemars(length(max = 256))]
    pub silent_nodes: Vec<String>,
    /// This node's own addresses on the links where it holds a VIP that has no standby. Two other
    /// nodes ping them.
    #[schemars(length(max = 256))]
    pub unwatched_addresses: Vec<Address>,
    /// The entries of other nodes' `unwatchedAddresses` that have stopped answering this one.
    #[schemars(length(max = 256))]
    pub unreachable_addresses: Vec<Address>,
    /// When and why the API server last refused the agent's Lease. A change here shows that the
    /// agent is alive.
    pub lease_error: Option<String>,
    /// Why the API server refuses the agent's changes to its Node's labels.
    pub label_error: Option<String>,
    /// Why the agent cannot write to its state directory.
    pub state_dir_error: Option<String>,
    /// The node's settings that would keep some kind of address from working. An assignment that
    /// one of them affects has it as a condition.
    #[schemars(length(max = 256))]
    pub findings: Vec<HostFinding>,
    /// The node's end of the replication channel, which is there while the node is in the plan of
    /// an address whose connections are replicated.
    pub replication: Option<Replication>,
    /// One entry for each address that selects pods, once the agent has read the node's pods. A
    /// full list leaves out addresses that select none of those pods.
    #[schemars(length(max = 1024))]
    pub egress: Vec<EgressReport>,
    /// The node's end of the tunnel for egress, while an address selects pods.
    pub tunnel: Option<Tunnel>,
    /// The answers to `status.leaseRequests`.
    #[schemars(length(max = 64))]
    pub leases: Vec<LeaseAnswer>,
    /// The nodes whose pods get no new connections from this one.
    #[schemars(length(max = 256))]
    pub avoided_nodes: Vec<AvoidedNode>,
    /// Why this node cannot keep connections away from the pods of a dead node.
    pub avoidance_error: Option<String>,
    /// The nodes that get no share of a spread address that this node holds.
    #[schemars(length(max = 256))]
    pub unreached_nodes: Vec<UnreachedNode>,
    /// The agent knows `connections.spread`.
    pub spreads: bool,
    /// kube-proxy runs in IPVS mode.
    pub ipvs: bool,
    /// The agent heeds the annotation `holdfast.dev/handed-over` on its Node.
    pub heeds_handovers: bool,
    /// The addresses that this node has just taken over in large numbers, and whose assignments do
    /// not name it yet.
    #[schemars(length(max = 256))]
    pub taken_over: Vec<TakenOver>,
    /// For each link, the longest silence of the last day after which a holder answered again.
    /// Silences of more than three seconds count as failures, and are left out.
    #[schemars(length(max = 256))]
    pub longest_silences: Vec<LongestSilence>,
    /// The nftables tables that kube-vip has made for egress, each as its family and name.
    #[schemars(length(max = 256))]
    pub kube_vip_tables: Vec<String>,
    /// What the node has found out in the drill that is running.
    pub drill: Option<DrillReport>,
}

/// A port on which a program of the node listens.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Listener {
    /// The port.
    pub port: Port,
    /// The only address at which it listens. Default: all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub address: Option<Address>,
}

impl VipNodeSpec {
    /// Whether something other than Holdfast has put the address on one of the node's links.
    pub fn has_on_link(&self, address: Address) -> bool {
        self.links.iter().flat_map(|link| &link.addresses).any(|own| own.addr() == address.0)
    }

    /// Why the node cannot pass packets of the family to another node.
    pub fn cannot_pass(&self, family: Family) -> Option<&str> {
        let is_about_it = |finding: &&HostFinding| {
            finding.affects == Affected::Draining
                && finding.family.is_none_or(|only| only == family)
        };
        Some(&self.findings.iter().find(is_about_it)?.message)
    }
}

/// What the operator asks of the agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VipNodeStatus {
    /// The first DHCP leases of new Services.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 64))]
    pub lease_requests: Vec<LeaseRequest>,
    /// The addresses that the next Services will probably get on this node. The agent probes for
    /// them ahead of need.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 16))]
    pub spares: Vec<Spare>,
    /// The silence after which another node's pods are avoided. It is the shortest
    /// `failover.timeout` of the pools. Default: `250ms`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub silence_timeout: Option<Span>,
}

/// The most spare addresses in a cluster.
pub const MOST_SPARES: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Spare {
    /// The address.
    pub address: Address,
    /// The link that its pool names.
    #[serde(default, skip_serializing_if = "is_default")]
    pub interface: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum ServiceProxy {
    KubeProxy,
    Cilium,
    Other,
    Failing,
    Absent,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UnstableLink {
    /// The link's name.
    pub name: String,
    /// The longest silence of the last minute after which a holder answered again.
    pub longest_silence: Span,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct LongestSilence {
    /// The link's name.
    pub link: String,
    /// The node that was silent.
    pub node: String,
    /// The time between two of its answers.
    pub length: Span,
}

#[apply(Vec => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Link {
    /// The link's name.
    pub name: String,
    /// The link's hardware address.
    pub mac: Mac,
    /// Whether it is up and has carrier.
    pub carrier: bool,
    /// The node's addresses on it, with their prefix lengths. Holdfast's own are left out.
    #[schemars(with = "Vec<String>", length(max = 256))]
    pub addresses: Vec<IpNet>,
    /// The subnets that it reaches directly.
    #[schemars(with = "Vec<String>", length(max = 256))]
    pub subnets: Vec<IpNet>,
    /// The routers that the node uses on it.
    #[schemars(with = "Vec<String>", length(max = 256))]
    pub routers: Vec<IpAddr>,
    /// The families whose default route leaves by it.
    #[schemars(length(max = 2))]
    pub default_routes: Vec<Family>,
    /// The link's alternative names.
    #[schemars(length(max = 256))]
    pub alt_names: Vec<String>,
    /// The other hardware addresses that its frames may come from, which are those of a bond's
    /// ports.
    #[schemars(length(max = 256))]
    pub other_macs: Vec<Mac>,
    /// Whether IPv6 is switched off on it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub ipv6_disabled: bool,
    /// The link's MTU.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mtu: Option<u32>,
}

impl Link {
    /// The link that serves an address: the named one, or the one with the narrowest subnet around
    /// it.
    pub fn serving<'a>(
        links: impl IntoIterator<Item = &'a Link>,
        address: Address,
        interface: Option<&str>,
    ) -> Option<&'a Link> {
        let mut links = links
            .into_iter()
            .filter(|link| address.family() == Family::IPv4 || !link.ipv6_disabled);
        match interface {
            Some(DEFAULT_ROUTE) => {
                links.find(|link| link.default_routes.contains(&address.family()))
            }
            Some(name) => links.find(|link| link.names().any(|known| known == name)),
            // The first of equals wins. Carrier is no criterion: an address stays on its link.
            None => links
                .filter_map(|link| Some((link.narrowness(address.0)?, link)))
                .min_by_key(|pair| std::cmp::Reverse(pair.0))
                .map(|pair| pair.1),
        }
    }

    /// The link of a default route.
    pub fn of_default_route<'a>(links: impl IntoIterator<Item = &'a Link>) -> Option<&'a Link> {
        links.into_iter().find(|link| !link.default_routes.is_empty())
    }

    /// Whether this link and another node's are on the same network, as far as reports can tell.
    pub fn is_beside(&self, other: &Self) -> bool {
        if self.subnets.is_empty() || other.subnets.is_empty() {
            return self.name == other.name;
        }
        self.subnets.iter().any(|subnet| other.subnets.contains(subnet))
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        std::iter::once(&self.name).chain(&self.alt_names)
    }

    pub fn macs(&self) -> impl Iterator<Item = Mac> {
        std::iter::once(self.mac).chain(self.other_macs.iter().copied())
    }

    fn narrowness(&self, ip: IpAddr) -> Option<u8> {
        self.subnets.iter().filter(|subnet| subnet.contains(&ip)).map(IpNet::prefix_len).max()
    }

    /// The node's own address for talking on this link about `ip`: one in the same subnet if there
    /// is one.
    pub fn own_address(&self, ip: IpAddr) -> Option<IpAddr> {
        let candidates = self
            .addresses
            .iter()
            .filter(|own| Family::of(own.addr()) == Family::of(ip) && own.addr() != ip);
        candidates
            .min_by_key(|own| (!own.contains(&ip), is_link_local(own.addr()), is_host(own)))
            .map(IpNet::addr)
    }

    /// Whether the node's address `own` is a /32 or /128 beside its real one, which is how other
    /// tools add VIPs.
    pub fn is_extra(&self, own: &IpNet) -> bool {
        is_host(own)
            && self.addresses.iter().any(|other| !is_host(other) && other.contains(&own.addr()))
    }
}

fn is_host(net: &IpNet) -> bool {
    net.prefix_len() == net.max_prefix_len()
}

pub fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

/// An Ethernet address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl Mac {
    pub const BROADCAST: Self = Self([0xff; 6]);

    pub fn is_unicast(self) -> bool {
        self.0[0] & 1 == 0 && self != Self::default()
    }
}

impl TryFrom<String> for Mac {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let octets: Option<Vec<u8>> =
            text.split(':').map(|octet| u8::from_str_radix(octet, 16).ok()).collect();
        octets
            .and_then(|octets| octets.try_into().ok())
            .map(Self)
            .ok_or(format!("{text:?} is not a MAC address"))
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.0.map(|octet| format!("{octet:02x}")).join(":")
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from(*self))
    }
}

impl fmt::Debug for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl JsonSchema for Mac {
    fn schema_name() -> Cow<'static, str> {
        "Mac".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^[0-9a-f]{2}(:[0-9a-f]{2}){5}$"})
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(name: &str, addresses: &[&str]) -> Link {
        let addresses: Vec<IpNet> = addresses.iter().map(|text| text.parse().unwrap()).collect();
        let subnets = addresses.iter().filter(|net| !is_host(net)).map(IpNet::trunc).collect();
        Link { name: name.into(), addresses, subnets, ..Link::default() }
    }

    #[test]
    fn the_narrowest_subnet_serves_unless_a_link_is_named() {
        let links = [
            Link { alt_names: vec!["enp3s0".into()], ..link("eth0", &["192.0.2.1/16"]) },
            Link { ipv6_disabled: true, ..link("eth1", &["192.0.2.2/24"]) },
            Link { default_routes: vec![Family::IPv4], ..link("eth2", &["192.0.2.3/24"]) },
        ];
        let serving = |address: &str, name| {
            Link::serving(&links, address.parse().unwrap(), name).map(|link| link.name.as_str())
        };
        assert_eq!(serving("192.0.2.64", None), Some("eth1"));
        assert_eq!(serving("192.0.2.64", Some("eth0")), Some("eth0"));
        assert_eq!(serving("192.0.2.64", Some("enp3s0")), Some("eth0"));
        assert_eq!(serving("198.51.100.1", None), None);
        assert_eq!(serving("198.51.100.1", Some("default")), Some("eth2"));
        assert_eq!(serving("2001:db8::1", Some("default")), None);
        assert_eq!(serving("2001:db8::1", Some("eth1")), None);
    }

    #[test]
    fn a_node_talks_from_its_real_address_not_from_another_tools_vip() {
        let link =
            link("eth0", &["192.0.2.99/32", "198.51.100.1/24", "192.0.2.1/24", "fe80::1/64"]);
        assert_eq!(link.own_address("192.0.2.64".parse().unwrap()), "192.0.2.1".parse().ok());
        assert_eq!(link.own_address("2001:db8::1".parse().unwrap()), "fe80::1".parse().ok());
        assert!(link.is_extra(&link.addresses[0]) && !link.is_extra(&link.addresses[2]));
    }
}
