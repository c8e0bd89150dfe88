//! `VipPool`: the addresses that Holdfast may use, written by users.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::apply;

use crate::bgp::{Advertisement, Routes};
use crate::connections::Connections;
use crate::dhcp::Dhcp;
use crate::timing::Failover;
use crate::vlan::Vlan;
use crate::{Address, Condition, Mac, Port, is_default};

/// The addresses that Holdfast may use, and how it serves them.
#[apply(_ => #[serde(default, skip_serializing_if = "is_default")])]
#[derive(CustomResource, KubeSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "holdfast.dev",
    version = "v1alpha1",
    kind = "VipPool",
    doc = "Addresses for LoadBalancer Services, the control plane and egress.",
    status = "VipPoolStatus",
    shortname = "vp",
    shortname = "vipp",
    category = "holdfast",
    derive = "PartialEq",
    printcolumn = r#"{"name":"Used","type":"integer","jsonPath":".status.used"}"#,
    printcolumn = r#"{"name":"Free","type":"string","jsonPath":".status.free"}"#,
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#
)]
#[x_kube(validation = Rule::new("self.?mode.orValue('Layer2') == 'Layer2' || !(has(self.dhcp) || has(self.vlan) || self.?upnp.orValue(false))").message("dhcp, vlan and upnp need mode: Layer2"))]
#[x_kube(validation = Rule::new("!(has(self.vlan) && has(self.interface))").message("with vlan, give the link that carries it as vlan.parent, and leave interface out"))]
#[x_kube(validation = Rule::new("self.?mode.orValue('') == 'RoutingTable' ? !has(self.advertisements) : !has(self.routingTable)").message("routingTable needs mode: RoutingTable, and advertisements cannot go with that"))]
#[x_kube(validation = Rule::new("!has(self.bgp) || self.?mode.orValue('') == 'BGP'").message("bgp has no effect without mode: BGP"))]
#[x_kube(validation = Rule::new("self.?mode.orValue('') != 'None' || !(has(self.controlPlane) || (has(self.egress) && size(self.egress) > 0) || has(self.advertisements))").message("with mode: None no node has an address, so the pool cannot have controlPlane, egress or advertisements"))]
#[serde(rename_all = "camelCase")]
pub struct VipPoolSpec {
    /// Addresses for Services, IPv4 and IPv6 mixed: CIDRs (`192.0.2.64/27`), ranges
    /// (`192.0.2.200-192.0.2.210`) and single addresses. At most 1,024 entries, each of any size.
    #[schemars(length(max = 1024), inner(length(max = 128)))]
    pub addresses: Vec<String>,
    /// Services lease their addresses from the DHCP server of the pool's link. `{}` switches that
    /// on. If `addresses` has any of a family, only Services that ask for `0.0.0.0` or `::` lease
    /// one.
    pub dhcp: Option<Dhcp>,
    /// The address of the Kubernetes API. The address need not lie inside `addresses`.
    pub control_plane: Option<ControlPlane>,
    /// Source addresses for pods' traffic out of the cluster. The addresses need not lie inside
    /// `addresses` and are never given to a Service. At most 1,024 in one pool.
    #[schemars(length(max = 1024), extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["name"]))]
    pub egress: Vec<Egress>,

    /// Only nodes with these labels hold the pool's addresses, the control plane's aside. Default:
    /// every node.
    pub node_selector: Option<LabelSelector>,
    /// A node must also match one of these, if there are any. At most 32.
    #[schemars(length(max = 32))]
    pub node_selectors: Vec<LabelSelector>,
    /// Nodes to choose first. The node whose matching weights add up highest wins. At most 16.
    #[schemars(length(max = 16))]
    pub preferred_nodes: Vec<PreferredNodes>,
    /// The most addresses of this pool that the operator places on one node. A takeover may exceed
    /// it.
    #[schemars(range(min = 1, max = 2000))]
    pub max_per_node: Option<i32>,
    /// Move addresses, one at a time, to nodes that have returned or are preferred. Default: false.
    pub rebalance: Option<bool>,
    /// Treat a cordoned node like any other. Default: false, so it gets no addresses and hands over
    /// those that another node can take.
    pub ignore_cordon: Option<bool>,
    /// What becomes of TCP connections when an address moves.
    pub connections: Option<Connections>,

    /// How addresses are announced: by ARP and NDP, to routers, through a routing daemon on the
    /// node, or not at all. Default: `Layer2`.
    pub mode: Option<Mode>,
    /// With `mode: BGP`: to whom, and with which attributes.
    pub bgp: Option<Advertisement>,
    /// With `mode: RoutingTable`: where the routes go.
    pub routing_table: Option<RoutingTable>,
    /// Several ways in which Services' addresses are told to routers. The entries replace the peers
    /// and attributes in `bgp`. With `mode: Layer2`, the holder advertises an address as well as
    /// answering for it. At most 16.
    #[schemars(length(max = 16))]
    pub advertisements: Vec<Routes>,
    /// The link on which addresses are announced, by its name or an alternative name. `default` is
    /// the link of the default route. Default: the link whose subnet contains the address, or
    /// `default` if no node has that subnet.
    #[schemars(length(min = 1, max = 127))]
    pub interface: Option<String>,
    /// Announce on this VLAN. The agents make its link, `holdfast.ID`, and remove it when no
    /// address needs it.
    pub vlan: Option<Vlan>,
    /// Let Services with the annotation `holdfast.dev/upnp: "true"` have the router forward their
    /// ports. Default: false.
    pub upnp: Option<bool>,
    /// Where the holder puts an address. Default: `Loopback`. Cilium needs `Link` for IPv6 egress.
    /// An address on the link may be taken by kubelet for the node's IP, and by Cilium for the
    /// source of all pods.
    pub attach: Option<Attach>,
    /// The router of the pool's subnet, one per family. Replies from the pool's addresses leave
    /// through it, whatever the node's default route is.
    #[schemars(length(max = 2), inner(length(max = 64)))]
    pub gateways: Vec<String>,
    /// How fast a standby notices that the holder is gone.
    pub failover: Option<Failover>,
    /// The most ARP packets that an agent sends on the pool's link in any second, for switches with
    /// Dynamic ARP Inspection. The limit comes before the failover time. Of several pools on a
    /// link, the lowest applies.
    #[schemars(range(min = 3, max = 10000))]
    pub arp_rate_limit: Option<i32>,
    /// Keep probing for the next free address of each family, so that a new Service need not wait
    /// half a second. That takes ten broadcasts in seven seconds for each. Default: false.
    pub probe_ahead: Option<bool>,
    /// Let only declared ports, ICMP and replies through the pool's addresses. Default: true.
    pub filter: Option<bool>,
    /// List the pool's addresses in their holders' labels and annotation. Default: true.
    pub node_labels: Option<bool>,

    /// Only Services in namespaces with these labels may use the pool. Every namespace has the
    /// label `kubernetes.io/metadata.name`.
    pub namespace_selector: Option<LabelSelector>,
    /// Only Services with these labels may use the pool.
    pub service_selector: Option<LabelSelector>,
    /// The namespace must also match one of these, if there are any. At most 32.
    #[schemars(length(max = 32))]
    pub namespace_selectors: Vec<LabelSelector>,
    /// The Service must also match one of these, if there are any. At most 32.
    #[schemars(length(max = 32))]
    pub service_selectors: Vec<LabelSelector>,
    /// Of the pools that admit a Service, the one with the lowest priority is used first. Pools
    /// with none come last, and ties go by name.
    #[schemars(range(min = 0, max = 2147483647))]
    pub priority: Option<i32>,
    /// With false, only Services that ask for the pool or one of its addresses get one. Default:
    /// true.
    pub auto_assign: Option<bool>,
    /// Never hand out IPv4 addresses that end in .0 or .255. Default: false.
    pub skip_zero_and_255: Option<bool>,
    /// The end of the pool from which addresses are handed out. Default: `Ascending`.
    pub order: Option<Order>,
    /// Let Services of different namespaces share an address. Default: false.
    pub share_across_namespaces: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[serde(rename_all = "camelCase")]
pub struct ControlPlane {
    /// One address, one of each family, or a DNS name.
    #[schemars(length(min = 1, max = 2), inner(length(max = 254)))]
    pub addresses: Vec<String>,
    /// The port on which clients reach the API at the address. Without `loadBalance` it is the API
    /// servers' own. Default: the port that the API servers advertise.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
    /// Spread new connections over all ready API servers. Default: false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub load_balance: Option<bool>,
    /// More TCP ports to let through the address, such as 9345 for RKE2. At most 32.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 32), inner(range(min = 1, max = 65535)))]
    pub extra_ports: Vec<i32>,
    /// Let Services that ask for the address have it too, on other ports. Default: false.
    #[serde(default, skip_serializing_if = "is_default")]
    pub share_with_services: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("!(self.?table.orValue(0) in [253, 254, 255])").message("table cannot be one of the kernel's own: 253, 254 or 255"))]
#[x_kube(validation = Rule::new("self.?protocol.orValue(0) != 72").message("protocol 72 marks Holdfast's other routes: choose another"))]
#[serde(rename_all = "camelCase")]
pub struct RoutingTable {
    /// The table's number. Default: 198.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 1, max = 1_000_000_000))]
    pub table: Option<i32>,
    /// The protocol number on each route. Default: 248.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(range(min = 5, max = 255))]
    pub protocol: Option<i32>,
}

impl RoutingTable {
    pub fn table(self) -> u32 {
        self.table.map_or(198, i32::unsigned_abs)
    }

    pub fn protocol(self) -> u8 {
        self.protocol.map_or(248, |protocol| protocol as u8)
    }
}

#[apply(
    Option => #[serde(default, skip_serializing_if = "is_default")],
    Vec => #[serde(default, skip_serializing_if = "is_default")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("has(self.namespaceSelector) || has(self.podSelector) || !(has(self.destinations) || has(self.excludedDestinations) || has(self.ports))").message("destinations, excludedDestinations and ports need a namespaceSelector or a podSelector"))]
#[serde(rename_all = "camelCase")]
pub struct Egress {
    /// A name for the address, shown as its owner.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// The address. With no selector, only a Cilium policy that names it as its `egressIP` uses it.
    #[schemars(length(max = 64))]
    pub address: String,
    /// The nodes that may hold this address. The selector replaces the pool's `nodeSelector` and
    /// `nodeSelectors`.
    pub node_selector: Option<LabelSelector>,
    /// The namespaces whose pods leave with the address. Default: all, if there is a `podSelector`.
    pub namespace_selector: Option<LabelSelector>,
    /// The pods that leave with the address. Default: all of the selected namespaces.
    pub pod_selector: Option<LabelSelector>,
    /// Only traffic to these networks or addresses does. Default: everything outside the cluster,
    /// which also applies while one of them cannot be read. At most 256.
    #[schemars(length(max = 256), inner(length(max = 64)))]
    pub destinations: Vec<String>,
    /// Traffic to these networks or addresses is left alone. At most 256.
    #[schemars(length(max = 256), inner(length(max = 64)))]
    pub excluded_destinations: Vec<String>,
    /// Only traffic to these ports leaves with the address. Default: every port and protocol. At
    /// most 64.
    #[schemars(length(max = 64))]
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PreferredNodes {
    /// How strong the preference is.
    #[schemars(range(min = 1, max = 100))]
    pub weight: i32,
    /// The labels of the preferred nodes.
    pub selector: LabelSelector,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Attach {
    #[default]
    Loopback,
    Link,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Order {
    #[default]
    Ascending,
    Descending,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    #[default]
    Layer2,
    #[serde(rename = "BGP")]
    Bgp,
    None,
    RoutingTable,
}

/// What the operator makes of the pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct VipPoolStatus {
    /// How many of the pool's addresses have an assignment.
    #[serde(default)]
    pub used: i64,
    /// How many addresses Services can still get. The count is text because an IPv6 pool can exceed
    /// 64 bits.
    #[serde(default)]
    pub free: String,
    /// The addresses that were passed over because another host answered for them. These addresses
    /// are tried again when no other address is left. At most 256.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 256))]
    pub used_elsewhere: Vec<ForeignUse>,
    /// The addresses that Services have given back, the oldest first. These addresses are used
    /// again in this order, after all others. At most 1,024.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 1024))]
    pub recently_freed: Vec<Address>,
    /// The addresses of Services that are gone, oldest first. A Service of that name gets its
    /// address back while it is free. At most 1,024.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 1024))]
    pub former_owners: Vec<FormerOwner>,
    /// `Ready` is false when part of the pool cannot be used. The rest still is.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FormerOwner {
    /// The Service, as `namespace/name`.
    pub service: String,
    /// The address that it had.
    pub address: Address,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ForeignUse {
    /// The address.
    pub address: Address,
    /// The MAC that answered for it, if that is known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub mac: Option<Mac>,
    /// When it last did.
    #[serde(default)]
    pub last_seen: String,
}
