//! The objects that nothing has converted: each is irrelevant, or lost.

use super::notes::{Fate, Notes};
use super::source::{CLUSTER, Source, entries};

/// Words that only a load balancer's configuration has.
const TELLTALES: [&str; 17] = [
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
const HARMLESS: [&str; 10] = [
    "CustomResourceDefinition",
    "ClusterRole",
    "Role",
    "ValidatingWebhookConfiguration",
    "ControllerRevision",
    "Event",
    "Node",
    "HelmRepository",
    "OCIRepository",
    "AppProject",
];
const OTHER_TOOLS: [&str; 4] =
    ["frrk8s.metallb.io", "purelb.io", "network.kubesphere.io", "kube-vip.io"];

pub fn telltale(text: &str) -> Option<&'static str> {
    TELLTALES.into_iter().find(|word| text.contains(word))
}

/// Whether a chart, a path or a release is named after one of the old tools.
pub fn names_a_tool(text: &str) -> bool {
    let text = text.to_lowercase().replace(['-', '_'], "");
    ["kubevip", "metallb", "cilium"].iter().any(|tool| text.contains(tool))
}

fn loss(source: &Source) -> Option<String> {
    let kind = source.kind();
    if HARMLESS.contains(&kind) || kind.ends_with("Status") || kind.ends_with("State") {
        return None;
    }
    let lower = kind.to_lowercase();
    let of_cilium =
        ["ciliumloadb", "ciliuml2", "ciliumbgp"].iter().any(|start| lower.starts_with(start));
    if lower.starts_with("ciliumbgp") {
        return (kind != "CiliumBGPNodeConfig").then(|| {
            "it is not converted: write a BgpPeer for each router, and give the pools mode: BGP"
                .into()
        });
    }
    if source.group() == "metallb.io" && kind == "MetalLB" {
        return Some("it is not read: pass the speaker's DaemonSet that it makes".into());
    }
    let of_metallb = super::metallb::KINDS.iter().any(|known| known.1.eq_ignore_ascii_case(kind));
    if of_cilium
        || source.group().starts_with("metallb")
        || (of_metallb && source.group().is_empty())
    {
        return Some("this kind is not known: check its spelling and its apiVersion".into());
    }
    if OTHER_TOOLS.contains(&source.group()) {
        return Some("this kind is not converted: say the same in a VipPool or a BgpPeer".into());
    }
    let body = entries(&source.object)
        .filter(|(key, _)| !["metadata", "status"].contains(&key.as_str()))
        .map(|(_, value)| value.to_string());
    let body = body.chain(source.data().into_values()).collect::<String>();
    if let Some(word) = telltale(&body) {
        return Some(format!(
            "it has {word} in a place that is not read: pass the manifests that it makes"
        ));
    }
    (kind == "Kustomization" && names_a_tool(&format!("{} {body}", source.name()))).then(|| {
        "its manifests are not in the input: pass what `kubectl kustomize` prints for it".into()
    })
}

pub fn report(sources: &[Source], notes: &Notes) {
    for source in sources.iter().filter(|source| !source.is_accounted.get()) {
        match loss(source) {
            Some(why) => notes.add(Fate::Unsupported, source, why),
            // Nobody asked about the cluster's other pods and namespaces.
            None if source.origin == CLUSTER => {}
            None => notes.add(Fate::Irrelevant, source, "it has no setting of a load balancer"),
        }
    }
}
