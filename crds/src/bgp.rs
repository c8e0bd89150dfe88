//! `BgpPeer`, and the BGP parts of the other kinds.

use std::net::{IpAddr, Ipv6Addr};
use std::str::FromStr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::timing::Span;
use crate::{Address, Condition, is_default};

/// A router to which nodes announce the addresses of pools with `mode: BGP`.
#[apply(Option => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "holdfast.dev",
    version = "v1alpha1",
    kind = "BgpPeer",
    doc = "A router to which nodes announce addresses.",
    status = "BgpPeerStatus",
    shortname = "vbp",
    category = "holdfast",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Address","type":"string","jsonPath":".spec.address"}"#,
    printcolumn = r#"{"name":"ASN","type":"integer","jsonPath":".spec.asn"}"#,
    printcolumn = r#"{"name":"Established","type":"string","jsonPath":".status.established"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[x_kube(validation = Rule::new("!has(self.sourceAddress) || self.sourceAddress.contains(':') == self.address.contains(':')").message("sourceAddress and address must be of one family"))]
#[x_kube(validation = Rule::new("!has(self.routerId) || (!self.routerId.contains(':') && self.routerId != '0.0.0.0')").message("routerId must be an IPv4 address other than 0.0.0.0"))]
#[x_kube(validation = Rule::new("!has(self.holdTime) || (duration(self.holdTime) >= duration('3s') && duration(self.holdTime) <= duration('65535s'))").message("holdTime must be between 3s and 65535s"))]
#[x_kube(validation = Rule::new("!has(self.gracefulRestart) || duration(self.gracefulRestart) == duration('0s') || (duration(self.gracefulRestart) >= duration('1s') && duration(self.gracefulRestart) <= duration('4095s'))").message("gracefulRestart must be between 1s and 4095s, or 0s"))]
#[x_kube(validation = Rule::new("(self.asn > 0) != self.?anyExternalAsn.orValue(false)").message("give either asn, of at least 1, or anyExternalAsn: true"))]
#[x_kube(validation = Rule::new("has(self.interface) || self.address != 'fe80::'").message("give the router's address, or the interface that leads to it"))]
#[x_kube(validation = Rule::new("!(self.?ttlSecurity.orValue(false) && self.?multihop.orValue(false))").message("ttlSecurity accepts only a router on the link, so it cannot go with multihop"))]
#[serde(rename_all = "camelCase")]
pub struct BgpPeerSpec {
    /// The router's address. Default: `fe80::`, which stands for whichever router is at the other
    /// end of `interface`.
    #[serde(default = "unnumbered")]
    pub address: Address,
    /// The link through which the router is reached. A link-local address needs it.
    #[schemars(length(min = 1, max = 15))]
    pub interface: Option<String>,
    /// The VRF in which the router is reached, by the name of its device.
    #[schemars(length(min = 1, max = 15))]
    pub vrf: Option<String>,
    /// The router's AS number. Leave it out with `anyExternalAsn`.
    #[serde(default)]
    #[schemars(range(min = 0, max = 4294967294_i64))]
    pub asn: i64,
    /// Accept whichever AS number the router has, apart from `localAsn`. Default: false.
    pub any_external_asn: Option<bool>,
    /// The nodes' AS number. If it equals `asn`, the peering is iBGP.
    #[schemars(range(min = 1, max = 4294967294_i64))]
    pub local_asn: i64,
    /// The nodes that peer with the router. Default: every node.
    pub node_selector: Option<LabelSelector>,
    /// A node must also match one of these, if there are any. At most 32.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 32))]
    pub node_selectors: Vec<LabelSelector>,
    /// The router's TCP port. Default: 179.
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// The node's address for the session. Default: the kernel's choice.
    pub source_address: Option<Address>,
    /// The node's BGP identifier. Default: one of its IPv4 addresses, else a hash of its address.
    pub router_id: Option<Address>,
    /// Silence after which either side ends the session. Default: `90s`.
    pub hold_time: Option<Span>,
    /// The router is not on one of the node's links. Default: false.
    pub multihop: Option<bool>,
    /// Send with a TTL of 255, and accept no other (RFC 5082). The router must do the same.
    /// Default: false.
    pub ttl_security: Option<bool>,
    /// A Secret in Holdfast's namespace whose key `password` is the TCP MD5 password.
    #[schemars(length(min = 1, max = 253), pattern(r"^[a-z0-9.-]+$"))]
    pub password_secret: Option<String>,
    /// Lets the router notice a dead node in milliseconds. `{}` switches it on with the defaults.
    pub bfd: Option<Bfd>,
    /// How long the router keeps a node's routes while its agent restarts, such as `30s`. `0s` switches
    /// that off. Default: `15s`, or `0s` with `bfd`.
    pub graceful_restart: Option<Span>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("!has(self.transmitInterval) || (duration(self.transmitInterval) >= duration('10ms') && duration(self.transmitInterval) <= duration('60s'))").message("transmitInterval must be between 10ms and 60s"))]
#[x_kube(validation = Rule::new("!has(self.receiveInterval) || (duration(self.receiveInterval) >= duration('10ms') && duration(self.receiveInterval) <= duration('60s'))").message("receiveInterval must be between 10ms and 60s"))]
#[serde(rename_all = "camelCase")]
pub struct Bfd {
    /// The shortest time between the node's packets. Default: `300ms`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub transmit_interval: Option<Span>,
    /// The shortest time between the router's packets. Default: `300ms`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub receive_interval: Option<Span>,
    /// How many of the node's packets the router may miss. Default: 3.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 2, max = 255))]
    pub multiplier: Option<i32>,
}

fn unnumbered() -> Address {
    BgpPeerSpec::UNNUMBERED
}

impl BgpPeerSpec {
    /// The `address` of a router that is known only by its link.
    pub const UNNUMBERED: Address = Address(IpAddr::V6(Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0)));

    pub fn new(address: Address, asn: u32, local_asn: u32) -> Self {
        Self {
            address,
            asn: asn.into(),
            local_asn: local_asn.into(),
            interface: None,
            vrf: None,
            any_external_asn: None,
            node_selector: None,
            node_selectors: Vec::new(),
            ttl_security: None,
            port: None,
            source_address: None,
            router_id: None,
            hold_time: None,
            multihop: None,
            password_secret: None,
            bfd: None,
            graceful_restart: None,
        }
    }
}

/// The sum of the nodes' reports. Each node's own is in its VipNode.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BgpPeerStatus {
    /// How many nodes have a session, of those that should: `2/3`.
    #[serde(default)]
    pub established: String,
    /// `Ready` is true when all those nodes have a session. When false, it gives their last errors.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "camelCase")]
pub struct Advertisement {
    /// The names of the BgpPeers to tell. Default: all.
    #[schemars(length(max = 64), inner(length(max = 253)))]
    pub peers: Vec<String>,
    /// Standard (`64512:100`) and large (`64512:1:100`) communities, `no-export` or `no-advertise`.
    #[schemars(length(max = 64), inner(length(max = 40)))]
    pub communities: Vec<String>,
    /// The local preference, for iBGP peers. Default: 100.
    #[schemars(range(min = 0, max = 4294967295_i64))]
    pub local_pref: Option<i64>,
    /// How many more times the nodes' AS number is put into the path, for eBGP peers. Routers then
    /// prefer another site that announces the address with fewer. Default: 0.
    #[schemars(range(min = 0, max = 32))]
    pub as_path_prepend: Option<i32>,
    /// Announce the IPv4 prefix of this length around a Service's address. Default: 32.
    #[schemars(range(min = 1, max = 32))]
    pub aggregation_length: Option<i32>,
    /// Announce the IPv6 prefix of this length. Default: 128.
    #[schemars(range(min = 1, max = 128))]
    pub aggregation_length_v6: Option<i32>,
    /// One node takes all of an address's traffic, and its standbys announce a worse path. Egress
    /// addresses always have a single active node. Default: false, so that the router spreads
    /// traffic over all nodes.
    pub single_active: Option<bool>,
    /// Withdraw the route of a Service that has no ready endpoint, so that another site takes over.
    /// A Service with `externalTrafficPolicy: Local` always does that. Default: false.
    pub require_endpoints: Option<bool>,
}

/// One of a pool's `advertisements`.
#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Routes {
    /// Only nodes that match one of these advertise in this way. Default: every node.
    #[schemars(length(max = 32))]
    pub node_selectors: Vec<LabelSelector>,
    /// The names of the BgpPeers to tell. Default: all.
    #[schemars(length(max = 64), inner(length(max = 253)))]
    pub peers: Vec<String>,
    /// As in `bgp`. A prefix that several advertisements give one peer has the communities of all
    /// of them.
    #[schemars(length(max = 64), inner(length(max = 40)))]
    pub communities: Vec<String>,
    /// The local preference, for iBGP peers. Default: 100.
    #[schemars(range(min = 0, max = 4294967295_i64))]
    pub local_pref: Option<i64>,
    /// As in `bgp`. A prefix that several advertisements give one peer has the shortest of their
    /// paths.
    #[schemars(range(min = 0, max = 32))]
    pub as_path_prepend: Option<i32>,
    /// Announce the IPv4 prefix of this length around the address. Default: 32.
    #[schemars(range(min = 1, max = 32))]
    pub aggregation_length: Option<i32>,
    /// Announce the IPv6 prefix of this length. Default: 128.
    #[schemars(range(min = 1, max = 128))]
    pub aggregation_length_v6: Option<i32>,
}

impl Routes {
    pub fn advertisement(&self) -> Advertisement {
        Advertisement {
            peers: self.peers.clone(),
            communities: self.communities.clone(),
            local_pref: self.local_pref,
            as_path_prepend: self.as_path_prepend,
            aggregation_length: self.aggregation_length,
            aggregation_length_v6: self.aggregation_length_v6,
            ..Advertisement::default()
        }
    }
}

/// One of a pool's `advertisements`, as it is in a plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedRoutes {
    /// The nodes that advertise in this way. Default: all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub nodes: Option<Vec<String>>,
    /// To whom, and with which attributes.
    #[serde(default)]
    pub bgp: Advertisement,
}

impl Advertisement {
    pub fn is_for(&self, peer: &str) -> bool {
        self.peers.is_empty() || self.peers.iter().any(|name| name == peer)
    }

    pub fn is_single(&self) -> bool {
        self.single_active == Some(true)
    }
}

/// The most different communities in one pool. With more, a route might not fit a BGP message.
pub const MOST_COMMUNITIES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Community {
    Standard(u32),
    Large([u32; 3]),
}

impl FromStr for Community {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let numbers: Option<Vec<u32>> = text
            .trim()
            .trim_start_matches("large:")
            .split(':')
            .map(|part| part.parse().ok())
            .collect();
        match (text.trim(), numbers.as_deref()) {
            ("no-export", _) => Ok(Self::Standard(0xffff_ff01)),
            ("no-advertise", _) => Ok(Self::Standard(0xffff_ff02)),
            (_, Some(&[high @ ..=0xffff, low @ ..=0xffff])) => Ok(Self::Standard(high << 16 | low)),
            (_, Some(&[a, b, c])) => Ok(Self::Large([a, b, c])),
            _ => Err(format!(
                "{text:?} is not a community: write two numbers up to 65535, like 64512:100, or three, like 64512:1:100"
            )),
        }
    }
}

/// One node's session with one router.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Peering {
    /// The BgpPeer's name.
    pub peer: String,
    /// Whether the session is up.
    pub established: bool,
    /// `IPv4` and `IPv6`, if the router takes the family and the node has a next hop for it.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>", length(max = 2))]
    pub families: Vec<crate::Family>,
    /// With BFD: whether that session is up.
    #[serde(default, skip_serializing_if = "is_default")]
    pub bfd: Option<bool>,
    /// Why the session last failed or ended.
    #[serde(default, skip_serializing_if = "is_default")]
    pub last_error: String,
}
