//! The objects that nothing has converted: each is irrelevant, or lost.

use holdfast_crds::Address;
use serde_json::Value;

use super::manifests::{Manifests, space_of};
use super::metallb;
use super::notes::{Fate, Notes};
use super::source::{CLUSTER, Source, entries, items};

/// Words that only a load balancer's configuration has.
const TELLTALES: &[&str] = &[
    "cp_enable",
    "svc_enable",
    "vip_interface",
    "vip_arp",
    "vip_address",
    "bgp_peers",
    "--controlplane",
    "kube-vip/kube-vip",
    "kube-vip manifest",
    "cidr-global",
    "range-global",
    "metallb.io/v1",
    "CiliumLoadBalancerIPPool",
    "CiliumL2AnnouncementPolicy",
    "CiliumBGP",
    "l2announcements",
    "serviceLoadBalancerIPs",
];
/// Kinds that name a load balancer's objects without configuring it.
const HARMLESS: &[&str] = &[
    "CiliumBGPNodeConfig",
    "CustomResourceDefinition",
    "ClusterRole",
    "Role",
    "ValidatingWebhookConfiguration",
    "ControllerRevision",
    "Event",
    "Node",
    "AppProject",
];
const OTHER_TOOLS: [&str; 4] =
    ["frrk8s.metallb.io", "purelb.io", "network.kubesphere.io", "kube-vip.io"];

const NOT_CONVERTED: &str = "this kind is not converted: say the same in a VipPool or a BgpPeer";

pub fn telltale(text: &str) -> Option<&'static str> {
    TELLTALES.iter().copied().find(|word| text.contains(word))
}

/// Whether a chart, a path or a release is named after one of the old tools.
pub fn names_a_tool(text: &str) -> bool {
    let text = text.to_lowercase().replace(['-', '_'], "");
    ["kubevip", "metallb", "cilium"].iter().any(|tool| text.contains(tool))
}

/// Why an object of this kind should have been converted.
fn lost_kind(source: &Source) -> Option<&'static str> {
    let kind = source.kind().to_lowercase();
    let group = source.group();
    let is_metallbs = metallb::KINDS.iter().any(|known| known.1.eq_ignore_ascii_case(&kind));
    let is_misspelt =
        ["ciliumloadb", "ciliuml2", "ciliumbgp"].iter().any(|start| kind.starts_with(start))
            || group.starts_with("metallb")
            || (is_metallbs && group.is_empty())
            || (kind == "service" && source.object["spec"]["type"] == "LoadBalancer");
    match source.kind() {
        "CiliumBGPPeeringPolicy" | "CiliumBGPNodeConfigOverride" => Some(NOT_CONVERTED),
        _ if OTHER_TOOLS.contains(&group) => Some(NOT_CONVERTED),
        "MetalLB" => Some("it is not read: pass the speaker's DaemonSet that it makes"),
        _ => is_misspelt.then_some("this kind is not known: check its spelling and its apiVersion"),
    }
}

/// The addresses that a chart's values or a Gateway ask for, on behalf of a Service.
fn requests(value: &Value, is_request: bool, found: &mut Vec<Address>) {
    if let Some(text) = value.as_str().filter(|_| is_request) {
        found.extend(text.split(',').filter_map(|part| part.trim().parse::<Address>().ok()));
    }
    for item in items(value) {
        requests(item, is_request, found);
    }
    for (key, inner) in entries(value) {
        let key = key.to_lowercase();
        let ends = ["loadbalancerip", "loadbalancerips", "cilium.io/ips", "lb-ipam-ips"];
        let names_one = ends.iter().any(|end| key.ends_with(end))
            || (key == "value" && value["type"] == "IPAddress");
        if key != "status" {
            requests(inner, names_one, found);
        }
    }
}

fn lost_content(source: &Source, manifests: &Manifests) -> Option<String> {
    let body = entries(&source.object)
        .filter(|(key, _)| !["metadata", "status"].contains(&key.as_str()))
        .map(|(_, value)| value.to_string());
    let body = body.chain(source.data().into_values()).collect::<String>();
    if let Some(word) = telltale(&body) {
        return Some(format!(
            "it has {word} in a place that is not read: pass the manifests that it makes"
        ));
    }
    if source.kind() == "Kustomization" && names_a_tool(&format!("{} {body}", source.name())) {
        return Some(
            "its manifests are not in the input: pass what `kubectl kustomize` prints in its place"
                .into(),
        );
    }
    let kind = source.kind().to_lowercase();
    let installs =
        ["helm", "release", "application", "bundle"].iter().any(|word| kind.contains(word));
    if installs && names_a_tool(&source.name()) {
        return Some("this kind of release is not read: check its kind and its apiVersion, or pass its values".into());
    }
    let mut asked = Vec::new();
    if source.kind() != "Service" {
        requests(&source.object, false, &mut asked);
    }
    let is_listed =
        |address: Address| manifests.pools.values().any(|pool| space_of(pool).contains(address));
    let astray =
        asked.into_iter().find(|address| !address.0.is_unspecified() && !is_listed(*address))?;
    Some(format!("it asks for {astray}, which is in no pool: pass the Service that it makes"))
}

pub fn report(sources: &[Source], manifests: &Manifests, notes: &Notes) {
    for source in sources.iter().filter(|source| !source.is_accounted.get()) {
        let kind = source.kind();
        let is_harmless = HARMLESS.contains(&kind)
            || source.group() == "source.toolkit.fluxcd.io"
            || kind.ends_with("Status")
            || kind.ends_with("State");
        if !is_harmless && let Some(why) = lost_kind(source) {
            notes.add(Fate::Unsupported, source, why);
        } else if source.origin == CLUSTER {
            // Nobody asked about the cluster's other pods and namespaces.
        } else if !is_harmless && let Some(why) = lost_content(source, manifests) {
            notes.add(Fate::Unsupported, source, why);
        } else {
            notes.add(Fate::Irrelevant, source, "it has no setting of a load balancer");
        }
    }
}
