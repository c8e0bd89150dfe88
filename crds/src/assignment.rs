//! `VipAssignment`: one address. The spec is the operator's plan and its status is the agents'
//! report.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddr;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::announce::Announce;
use crate::bgp::{Advertisement, PlannedRoutes};
use crate::condition;
use crate::connections::{Affinity, Connections, Drain, DrainProgress, Shares};
use crate::dhcp::{DhcpClient, LeaseStatus};
use crate::drill::Drill;
use crate::egress::Selection;
use crate::guard::Guard;
use crate::history::{Move, Takeover};
use crate::pool::{Attach, RoutingTable};
pub use crate::purpose::Purpose;
use crate::report::is_link_local;
use crate::timing::Failover;
use crate::vlan::Vlan;
use crate::{Address, Condition, Link, Mac, is_default, names};

/// The most standbys, former nodes and owners that an assignment lists.
pub const MOST_STANDBYS: usize = 63;
pub const MOST_PREVIOUS: usize = 32;
pub const MOST_OWNERS: usize = 256;
/// This bit is set in the `position` of a selection that has been widened because of a mistake.
pub const WIDENED: u16 = 0x8000;

/// The plan for one address, written by the operator.
#[apply(
    Option => #[serde(default, skip_serializing_if = "is_default")],
    Vec => #[serde(default, skip_serializing_if = "is_default")],
    bool => #[serde(default, skip_serializing_if = "is_default")],
)]
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "holdfast.dev",
    version = "v1alpha1",
    kind = "VipAssignment",
    doc = "One address in use, and the node that holds it. It is named after the address.",
    status = "VipAssignmentStatus",
    shortname = "vip",
    shortname = "vipa",
    shortname = "vips",
    category = "holdfast",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Address","type":"string","jsonPath":".spec.address"}"#,
    printcolumn = r#"{"name":"Purpose","type":"string","jsonPath":".spec.purpose"}"#,
    printcolumn = r#"{"name":"Owner","type":"string","jsonPath":".spec.owners[0]"}"#,
    printcolumn = r#"{"name":"Holder","type":"string","jsonPath":".status.holder"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Pool","type":"string","jsonPath":".spec.pool","priority":1}"#,
    printcolumn = r#"{"name":"Standbys","type":"string","jsonPath":".spec.standbys","priority":1}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason","priority":1}"#
)]
#[x_kube(validation = Rule::new("self.address == oldSelf.address && self.purpose == oldSelf.purpose").message("address and purpose cannot change"))]
#[x_kube(validation = Rule::new("self.term > oldSelf.term || (self.term == oldSelf.term && (has(self.holder) ? has(oldSelf.holder) && self.holder == oldSelf.holder : !has(oldSelf.holder)))").message("only the operator changes holder and term: to move the address, set spec.successor"))]
#[serde(rename_all = "camelCase")]
pub struct VipAssignmentSpec {
    /// The address.
    pub address: Address,
    /// The pool that it came from.
    #[schemars(length(max = 253))]
    pub pool: String,
    /// The pool that its Service named. The Service keeps the address for as long as it names this
    /// one.
    #[schemars(length(max = 253))]
    pub requested_pool: Option<String>,
    /// What it is for.
    pub purpose: Purpose,
    /// Who uses it: Services as `namespace/name`, an egress entry's name, `control-plane` or `drill`.
    #[schemars(length(max = 256), inner(length(max = 320)))]
    pub owners: Vec<String>,

    /// The node that should have the address. The field is absent when no node is eligible.
    #[schemars(length(max = 253))]
    pub holder: Option<String>,
    /// The nodes that watch the holder and take over, in this order. With BGP they announce too.
    #[schemars(length(max = 63), inner(length(max = 253)))]
    pub standbys: Vec<String>,
    /// The node that the address is about to move to. Set it to ask for a move; the operator clears
    /// it.
    #[schemars(length(max = 253))]
    pub successor: Option<String>,
    /// Nodes that have left the plan, the last holder first. These nodes still hear of changes to
    /// it.
    #[schemars(length(max = 32), inner(length(max = 253)))]
    pub previous: Vec<String>,
    /// Former holders that still serve their connections, the latest first. Each is also in
    /// `standbys` or `previous`.
    #[schemars(length(max = 8))]
    pub draining: Vec<Drain>,
    /// Rises whenever the holder changes, so that agents can tell on the wire whose plan is newer.
    #[serde(default)]
    #[schemars(range(min = 0))]
    pub term: i64,
    /// The address has no owner any more. The address stays reserved until the nodes in its plan
    /// have let go.
    pub freed: bool,

    /// A former holder whose label has not been removed yet, usually because the API server refuses
    /// changes to its Node. No node gets the label until it has been.
    #[schemars(length(max = 253))]
    pub unfenced: Option<String>,

    /// The address's Service had it from another load balancer, which is given longer to answer
    /// before a node first takes it.
    pub inherited: bool,

    /// How the address is served. Copied from the pool, so that the address outlives it.
    #[serde(default)]
    pub settings: Settings,
}

#[apply(_ => #[serde(skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
#[schemars(transform = without_defaults)]
pub struct Settings {
    /// The link on which the address is announced. `default`: that of the default route. Default:
    /// the one whose subnet contains it.
    pub interface: Option<String>,
    /// The VLAN that `interface` is. Each node of the plan makes that link.
    pub vlan: Option<Box<Vlan>>,
    /// The address is leased, and its holder renews the lease as this client.
    pub dhcp: Option<Box<DhcpClient>>,
    /// The ports that the holder has the router forward, by UPnP.
    pub forwarded_ports: Vec<Port>,
    /// Where the holder puts the address. Default: `Loopback`.
    pub attach: Attach,
    /// The router through which replies leave.
    pub gateway: Option<Address>,
    /// The failover timers. If the field is absent, the default timers apply.
    pub failover: Failover,
    /// The most ARP packets a second on the link.
    pub arp_rate_limit: Option<i32>,
    /// The nodes that may hold the address.
    pub node_selector: Option<LabelSelector>,
    /// The nodes must also match one of these, if there are any.
    pub node_selectors: Vec<LabelSelector>,
    /// A cordoned node is treated like any other.
    pub ignore_cordon: bool,
    /// What becomes of connections when the address moves. `replicate` is set only where it can
    /// work.
    pub connections: Connections,
    /// With `connections.spread`, where it can work: the nodes that serve each `Local` Service.
    pub spread: Vec<Shares>,
    /// The Services whose clients stay with their pods.
    pub affinity: Vec<Affinity>,
    /// The ports that pass the filter.
    pub ports: Vec<Port>,
    /// The ports that a pod on one of the plan's nodes has as its `hostPort`, and on which the Service
    /// turns some clients away.
    pub guards: Vec<Guard>,
    /// Every port passes.
    pub unfiltered: bool,
    /// The holder does not list the address in its labels.
    pub unlabelled: bool,
    /// The holder also carries `kube-vip.io/has-ip` for this address.
    pub kube_vip_label: bool,
    /// The ways in which the address is announced. Default: `BGP` if `bgp` is present, and else
    /// `Layer2`. With `None` no node has it. An agent refuses a list that it does not support.
    #[schemars(length(max = 8), inner(length(max = 32)))]
    pub announcers: Vec<String>,
    /// With the announcer `RoutingTable`: where its route goes.
    pub routing_table: RoutingTable,
    /// How the address is announced by BGP. With `RoutingTable`, only `singleActive` counts.
    pub bgp: Option<Advertisement>,
    /// These advertisements replace the peers and attributes in `bgp`. With layer 2, the node that
    /// has the address advertises them.
    pub advertisements: Vec<PlannedRoutes>,
    /// The pods' traffic that leaves with the address.
    pub egress: Option<Box<Selection>>,
    /// For a control-plane address: the API servers behind it.
    pub api: Option<Api>,
    /// For a drill's address: what `kubectl holdfast drill` asks of the nodes.
    pub drill: Option<Box<Drill>>,
}

/// The entries of `announcers`. An address has at most one.
pub const UNANNOUNCED: &str = "None";
pub const BY_ROUTING_TABLE: &str = "RoutingTable";

impl Settings {
    pub fn announce(&self) -> Announce {
        let single_active = self.bgp.as_ref().is_some_and(Advertisement::is_single);
        match &self.announcers[..] {
            [] if self.bgp.is_some() => Announce::Bgp { single_active },
            [] => Announce::Layer2 { also_bgp: !self.advertisements.is_empty() },
            [name] if name == UNANNOUNCED => Announce::None,
            [name] if name == BY_ROUTING_TABLE => {
                Announce::Table { table: self.routing_table, single_active }
            }
            names => Announce::Unknown(names.join(" and ")),
        }
    }

    pub fn is_spread(&self) -> bool {
        !self.spread.is_empty()
    }

    pub fn is_unannounced(&self) -> bool {
        self.announce() == Announce::None
    }

    /// What the node tells routers, if it serves the address.
    pub fn advertisements_of<'a>(
        &'a self,
        node: &'a str,
    ) -> impl Iterator<Item = &'a Advertisement> {
        let is_own = move |routes: &&PlannedRoutes| {
            routes.nodes.as_ref().is_none_or(|nodes| nodes.iter().any(|name| name == node))
        };
        let only = if self.advertisements.is_empty() && self.announce().is_bgp() {
            self.bgp.as_ref()
        } else {
            None
        };
        only.into_iter().chain(self.advertisements.iter().filter(is_own).map(|routes| &routes.bgp))
    }
}

/// Keeps the API server from filling in what an absent field already means.
fn without_defaults(schema: &mut schemars::Schema) {
    let fields = schema.get_mut("properties").and_then(|fields| fields.as_object_mut());
    for field in fields
        .into_iter()
        .flat_map(|fields| fields.values_mut())
        .filter_map(|field| field.as_object_mut())
    {
        field.remove("default");
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Api {
    /// The port on which clients reach the API at the address.
    pub port: u16,
    /// The port on which each node's own API server listens.
    pub server_port: u16,
    /// With load balancing: every known API server, healthy or not, as address and port.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "Vec<String>")]
    pub backends: Vec<SocketAddr>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct Port {
    /// The port number.
    pub port: u16,
    /// The protocol.
    #[serde(default)]
    pub protocol: Protocol,
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.port, format!("{:?}", self.protocol).to_uppercase())
    }
}

/// What is so, written mostly by agents.
#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VipAssignmentStatus {
    /// The node that has the address.
    pub holder: Option<String>,
    /// The link on which it announces the address.
    pub interface: Option<String>,
    /// A standby's report that it has taken over. The report counts only for the generation that it
    /// names.
    pub stand_in: Option<StandIn>,
    /// Rises when a stand-in withdraws, so that its report fails if it is still on its way.
    pub withdrawals: i64,
    /// With BGP: the nodes that announce the address, each with the peers that it has told.
    pub announced_by: BTreeMap<String, String>,
    /// For each node in `spec.draining`, the connections that it has left.
    pub draining: BTreeMap<String, DrainProgress>,
    /// The nodes that have let go of a freed address.
    pub released_by: Vec<String>,
    /// With load balancing: each API server, as the holder sees it.
    pub backends: Vec<Backend>,
    /// The CiliumEgressGatewayPolicies that use the address.
    pub policies: Vec<String>,
    /// How many pods leave with the address. The count is absent if the address selects none by
    /// itself.
    pub selected_pods: Option<u32>,
    /// The MAC of the host that answers for the address, while `Ready` has the reason
    /// `AddressInUse`.
    pub conflicting_mac: Option<Mac>,
    /// What is wrong with the address's DHCP lease, if anything is.
    pub lease: Option<LeaseStatus>,
    /// What the router has answered, if the address has `forwardedPorts`.
    pub upnp: Option<UpnpStatus>,
    /// How the holder came to have the address, as it saw that.
    pub takeover: Option<Takeover>,
    /// The last ten moves, the oldest first. A move is listed up to ten seconds late, when its
    /// cause is known.
    #[schemars(length(max = 10))]
    pub moves: Vec<Move>,
    /// `Ready`: a client would be served. `PoliciesMatch`: Cilium can use the address for every
    /// policy that names it. The others are present only while they are false. `Reachable`: a node
    /// has the address, but has nothing to forward to or cannot be reached. `Protected`: no standby
    /// can take over quickly. `InPool`: no pool lists the address any more. `Stable`: moves are
    /// damped or held, or the holder and another node cannot reach each other. `PortsFree`: a `hostPort` on the holder can take the Service's connections.
    /// `Labelled`: the holder's Node cannot be labelled. `InUse`: no pod or policy uses an egress
    /// address. `KeepsConnections`: a planned move may end connections. `Replicated`: a crash
    /// would, in spite of `replicate`. `Enforced`: some of the selected traffic may leave with
    /// another source, or the selection has a mistake. `Leased`: the DHCP lease cannot be renewed.
    /// `Forwarded`: the router does not forward every port that UPnP asks for. `Advertised`: no
    /// router hears the pool's `advertisements`. `HostsReady`: a setting of a node is in the way.
    /// `Spread`: a node with ready pods gets no share, in spite of `spread`.
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpnpStatus {
    /// The router's address on its other side.
    #[serde(default, skip_serializing_if = "is_default")]
    pub outside_address: Option<Address>,
    /// Why a port is not forwarded.
    #[serde(default, skip_serializing_if = "is_default")]
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StandIn {
    /// The standby.
    pub node: String,
    /// The generation of the plan that it saw.
    pub generation: i64,
    /// A router or a third node answered it, so its own link works.
    pub witnessed: bool,
    /// The planned holder says that it still has the address and a working link.
    #[serde(default, skip_serializing_if = "is_default")]
    pub contested: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Backend {
    /// The API server's address and port.
    pub address: String,
    /// Whether it is ready for new connections.
    pub healthy: bool,
    /// Why it is not.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: String,
}

impl VipAssignmentSpec {
    /// A plan with no holder yet.
    pub fn unplaced(address: Address, pool: &str, purpose: Purpose) -> Self {
        Self {
            address,
            pool: pool.into(),
            requested_pool: None,
            purpose,
            owners: Vec::new(),
            holder: None,
            standbys: Vec::new(),
            successor: None,
            previous: Vec::new(),
            draining: Vec::new(),
            term: 0,
            freed: false,
            unfenced: None,
            inherited: false,
            settings: Settings::default(),
        }
    }

    pub fn is_holder(&self, node: &str) -> bool {
        self.holder.as_deref() == Some(node)
    }

    /// The Services that own the address, as `namespace/name`.
    pub fn services(&self) -> &[String] {
        if self.purpose.properties().owned_by_services { &self.owners } else { &[] }
    }

    /// The holder, then the standbys.
    pub fn planned(&self) -> impl Iterator<Item = &String> {
        self.holder.iter().chain(&self.standbys)
    }

    /// What the agents themselves send out with the address, and not Cilium.
    pub fn own_egress(&self) -> Option<&Selection> {
        self.settings.egress.as_deref().filter(|selection| !selection.by_cilium)
    }

    /// Where several addresses select the same traffic, the lowest of these gets it: pools' entries
    /// before Services, then by the pool's name, then by the place in its list. A widened selection
    /// comes after all others, so that a mistake takes no traffic from them.
    pub fn egress_rank(&self) -> impl Ord + use<> {
        let position = self.settings.egress.as_ref().map(|selection| selection.position);
        let is_widened = position.is_some_and(|position| position & WIDENED != 0);
        let is_services = self.purpose.properties().owned_by_services;
        (is_widened, is_services, self.pool.clone(), position, self.address)
    }

    /// Whether routers send clients to every node of the plan, and not only to the holder.
    pub fn is_multipath(&self) -> bool {
        self.settings.announce().is_multipath()
    }

    /// The nodes to which clients' packets are meant to go.
    pub fn serving(&self) -> impl Iterator<Item = &String> {
        let standbys = if self.is_multipath() { &self.standbys[..] } else { &[] };
        self.holder.iter().chain(standbys)
    }

    /// The nodes over which the address is spread. A node may appear more than once.
    pub fn sharing(&self) -> impl Iterator<Item = &String> {
        self.settings.spread.iter().flat_map(|shares| &shares.nodes).map(|share| &share.node)
    }

    /// The nodes at which clients' connections are meant to enter the pods' network.
    pub fn carrying(&self) -> impl Iterator<Item = &String> {
        self.serving().chain(self.sharing())
    }

    /// Every node that must see the plan. A node may appear more than once.
    pub fn named(&self) -> impl Iterator<Item = &String> {
        let drilled = self.settings.drill.iter().flat_map(|drill| &drill.nodes);
        self.planned()
            .chain(&self.successor)
            .chain(&self.previous)
            .chain(self.sharing())
            .chain(drilled)
    }

    /// The link by which a node with these links serves the address. If none is meant for it, as with
    /// BGP, that is the link of the default route.
    pub fn link_among<'a>(&self, links: &'a [Link]) -> Option<&'a Link> {
        let serving = Link::serving(links, self.address, self.settings.interface.as_deref());
        let is_routed = !self.settings.announce().is_layer2();
        serving.or_else(|| Link::of_default_route(links).filter(|_| is_routed))
    }

    /// The own address by which other nodes check a holder with these links, if the address has no
    /// standby. With BGP it is that on the link of the default route.
    pub fn watched_address(&self, links: &[Link]) -> Option<Address> {
        let link = self.link_among(links)?;
        link.own_address(self.address.0).filter(|ip| !is_link_local(*ip)).map(Address)
    }

    /// The labels by which agents select the assignment.
    pub fn plan_labels(&self) -> BTreeMap<String, String> {
        let for_every_node = self.settings.egress.as_ref().map(|_| names::SELECTS_PODS.into());
        self.named()
            .map(|node| names::plan_label(node))
            .chain(for_every_node)
            .map(|label| (label, String::new()))
            .collect()
    }
}

impl VipAssignment {
    pub fn reported_holder(&self) -> Option<&str> {
        self.status.as_ref()?.holder.as_deref()
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        condition::find(&self.status.as_ref()?.conditions, kind)
    }

    /// Whether a Cilium policy follows the address, or can be expected to.
    pub fn may_be_followed(&self) -> bool {
        !self.spec.purpose.properties().owned_by_services
            || self.status.as_ref().is_some_and(|status| !status.policies.is_empty())
    }

    /// The connections that a draining node has left. The count is absent until the node has made
    /// it.
    pub fn flows_left(&self, drain: &Drain) -> Option<u32> {
        let progress = self.status.as_ref()?.draining.get(&drain.node)?;
        (progress.id == drain.id).then_some(progress.flows)
    }

    /// The stand-in's report, if it is about this plan.
    pub fn stand_in(&self) -> Option<&StandIn> {
        let report = self.status.as_ref()?.stand_in.as_ref()?;
        (Some(report.generation) == self.metadata.generation).then_some(report)
    }

    /// The node that spec and status both name, with no move pending. Only it may gain the
    /// address's label, and the operator changes the holder only from a version in which there is
    /// no such node.
    pub fn agreed_holder(&self) -> Option<&str> {
        let settled = self.spec.successor.is_none() && !self.spec.freed;
        self.reported_holder().filter(|node| settled && self.spec.is_holder(node))
    }
}
