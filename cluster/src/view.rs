//! Kubernetes' and Cilium's objects, reduced to the fields that Holdfast reads.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use holdfast_crds::{Address, Condition, Family, Port, names};
use ipnet::IpNet;
use k8s_openapi::api::networking::v1::NetworkPolicySpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::{Deserialize, Deserializer};

use crate::change::Object;

pub type Labels = BTreeMap<String, String>;

/// The API writes an empty list as `null` in places.
fn or_default<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Meta {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub finalizers: Vec<String>,
    pub labels: Labels,
    pub annotations: Labels,
}

/// Any object, when its metadata is all that matters.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Plain {
    pub metadata: Meta,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Meta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<String>,
    pub unschedulable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
    pub conditions: Vec<NodeCondition>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct NodeCondition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
}

impl Node {
    pub fn condition(&self, kind: &str) -> Option<&str> {
        self.status
            .conditions
            .iter()
            .find(|condition| condition.kind == kind)
            .map(|condition| condition.status.as_str())
    }

    /// The Node's IPs, internal ones first.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        let of_kind =
            |kind| self.status.addresses.iter().filter(move |address| address.kind == kind);
        of_kind("InternalIP")
            .chain(of_kind("ExternalIP"))
            .filter_map(|address| address.address.parse().ok())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Service {
    pub metadata: Meta,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ServiceSpec {
    #[serde(rename = "type")]
    pub kind: String,
    pub load_balancer_class: Option<String>,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: Option<String>,
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<String>,
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<String>,
    pub ip_families: Vec<Family>,
    pub ip_family_policy: Option<String>,
    pub external_traffic_policy: Option<String>,
    pub load_balancer_source_ranges: Vec<String>,
    pub ports: Vec<ServicePort>,
    pub selector: Labels,
    #[serde(flatten)]
    pub affinity: SessionAffinity,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct ServicePort {
    /// The EndpointSlices give the pods' port under this name.
    #[serde(default)]
    pub name: String,
    #[serde(flatten)]
    pub port: Port,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct SessionAffinity {
    session_affinity: String,
    session_affinity_config: serde_json::Value,
}

impl SessionAffinity {
    /// For how long a client stays with its pod, if it does.
    pub fn seconds(&self) -> Option<u32> {
        let given = self.session_affinity_config["clientIP"]["timeoutSeconds"].as_u64();
        (self.session_affinity == "ClientIP").then(|| given.map_or(10_800, |given| given as u32))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancer,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct LoadBalancer {
    pub ingress: Vec<Ingress>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Ingress {
    pub ip: Option<String>,
}

impl Service {
    /// `namespace/name`, as in an assignment's owners.
    pub fn key(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    pub fn ports(&self) -> impl Iterator<Item = Port> + Clone {
        self.spec.ports.iter().map(|named| named.port)
    }

    pub fn is_local(&self) -> bool {
        self.spec.external_traffic_policy.as_deref() == Some("Local")
    }

    /// The only networks whose clients are let in. As in kube-proxy, ranges of the other family
    /// alone let everyone in.
    pub fn source_ranges(&self, family: Family) -> Option<Vec<IpNet>> {
        let ranges = self.spec.load_balancer_source_ranges.iter();
        let nets = ranges.filter_map(|text| text.trim().parse::<IpNet>().ok());
        let nets: Vec<_> = nets.filter(|net| Family::of(net.addr()) == family).collect();
        (!nets.is_empty()).then(|| IpNet::aggregate(&nets))
    }

    /// Whether the address is in its status.
    pub fn publishes(&self, address: Address) -> bool {
        self.published().any(|ip| ip == address.0)
    }

    /// The addresses in its status, apart from a router's outside address.
    pub fn published(&self) -> impl Iterator<Item = IpAddr> {
        let has_upnp = self.asks_for_upnp();
        let mut seen_ipv4 = false;
        // kube-vip lists the router's address after the Service's own, as Holdfast does.
        self.ingress().filter(move |ip| {
            !(has_upnp && ip.is_ipv4() && std::mem::replace(&mut seen_ipv4, true))
        })
    }

    /// Every address in its status.
    pub fn ingress(&self) -> impl Iterator<Item = IpAddr> {
        self.status
            .load_balancer
            .ingress
            .iter()
            .filter_map(|ingress| ingress.ip.as_ref()?.parse().ok())
    }

    pub fn asks_for_upnp(&self) -> bool {
        let value = [names::UPNP, names::KUBE_VIP_UPNP]
            .iter()
            .find_map(|key| self.metadata.annotations.get(*key));
        value.is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Meta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub host_network: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    #[serde(rename = "podIPs")]
    pub ips: Vec<Ingress>,
}

impl Pod {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.status.ips.iter().filter_map(|entry| entry.ip.as_ref()?.parse().ok())
    }

    /// A pod that has ended keeps its addresses in its status, although another may have them by
    /// now.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }
}

/// Subnets from which Services get their cluster IPs.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServiceCidr {
    pub metadata: Meta,
    pub spec: ServiceCidrSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ServiceCidrSpec {
    pub cidrs: Vec<String>,
}

pub const SERVICE_NAME_LABEL: &str = "kubernetes.io/service-name";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct EndpointSlice {
    pub metadata: Meta,
    pub address_type: String,
    #[serde(deserialize_with = "or_default")]
    pub endpoints: Vec<Endpoint>,
    #[serde(deserialize_with = "or_default")]
    pub ports: Vec<EndpointPort>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Endpoint {
    pub addresses: Vec<String>,
    pub node_name: Option<String>,
    pub conditions: EndpointConditions,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct EndpointConditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct EndpointPort {
    pub port: Option<u16>,
    pub name: String,
}

/// As kube-proxy reads them, an absent `ready` or `serving` is true.
impl EndpointConditions {
    pub fn is_ready(&self) -> bool {
        self.ready != Some(false)
    }

    /// The pod is ending, and still gets connections if no other is ready.
    pub fn is_last_resort(&self) -> bool {
        !self.is_ready() && self.serving != Some(false) && self.terminating == Some(true)
    }
}

impl EndpointSlice {
    /// The `namespace/name` of its Service.
    pub fn service(&self) -> Option<String> {
        let name = self.metadata.labels.get(SERVICE_NAME_LABEL)?;
        Some(format!("{}/{name}", self.metadata.namespace))
    }

    /// Each endpoint's address with the slice's first port.
    pub fn servers(&self) -> impl Iterator<Item = SocketAddr> {
        let port = self.ports.first().and_then(|port| port.port);
        self.endpoints.iter().filter_map(move |endpoint| {
            Some(SocketAddr::new(endpoint.addresses.first()?.parse().ok()?, port?))
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Lease {
    pub metadata: Meta,
    pub spec: LeaseSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct LeaseSpec {
    pub holder_identity: Option<String>,
    pub renew_time: Option<String>,
    pub lease_duration_seconds: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NetworkPolicy {
    pub metadata: Meta,
    pub spec: NetworkPolicySpec,
}

/// A CiliumEgressGatewayPolicy.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Policy {
    pub metadata: Meta,
    pub spec: PolicySpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct PolicySpec {
    #[serde(rename = "destinationCIDRs")]
    pub destinations: Vec<String>,
    #[serde(rename = "excludedCIDRs")]
    pub excluded: Vec<String>,
    pub selectors: Vec<serde_json::Value>,
    pub egress_gateway: Gateway,
    pub egress_gateways: Vec<Gateway>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Gateway {
    pub node_selector: LabelSelector,
    #[serde(rename = "egressIP")]
    pub egress_ip: Option<String>,
    pub interface: Option<String>,
}

impl Policy {
    /// Cilium ignores `egressGateway` when the list is there.
    pub fn gateways(&self) -> &[Gateway] {
        if self.spec.egress_gateways.is_empty() {
            std::slice::from_ref(&self.spec.egress_gateway)
        } else {
            &self.spec.egress_gateways
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ConfigMap {
    pub metadata: Meta,
    data: BTreeMap<String, String>,
}

impl ConfigMap {
    /// A key that is absent has an empty value.
    pub fn value(&self, key: &str) -> &str {
        self.data.get(key).map_or("", |value| value.trim())
    }
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Secret {
    pub metadata: Meta,
    data: SecretData,
}

#[derive(Clone, Default, Deserialize)]
struct SecretData {
    password: Option<k8s_openapi::ByteString>,
}

impl Secret {
    /// The password, without the line break that a file or `echo` leaves at its end.
    pub fn password(&self) -> Option<String> {
        let password = std::str::from_utf8(&self.data.password.as_ref()?.0)
            .ok()?
            .trim_end_matches(['\r', '\n']);
        (!password.is_empty()).then(|| password.into())
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.metadata.fmt(f)
    }
}

pub const ANNOTATIONS_READ: [&str; 6] = [
    "holdfast.dev/",
    "kube-vip.io/",
    "metallb.io/",
    "metallb.universe.tf/",
    "lbipam.cilium.io/",
    "io.cilium/lb-ipam-",
];

macro_rules! views {
    ($($view:ty),*) => {$(
        impl Object for $view {
            fn name(&self) -> &str {
                &self.metadata.name
            }

            fn version(&self) -> &str {
                &self.metadata.resource_version
            }

            fn trim(&mut self) {
                let all = std::mem::take(&mut self.metadata.annotations).into_iter();
                self.metadata.annotations = all.filter(|(key, _)| ANNOTATIONS_READ.iter().any(|prefix| key.starts_with(prefix))).collect();
            }
        }
    )*};
}

views!(
    Plain,
    Node,
    Pod,
    Service,
    ServiceCidr,
    EndpointSlice,
    Lease,
    NetworkPolicy,
    Policy,
    Secret,
    ConfigMap
);
