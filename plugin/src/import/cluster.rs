//! Reading the old tools' objects from the cluster.

use std::collections::BTreeSet;

use holdfast_cluster::cilium::{CONFIG_MAP, CONFIG_NAMESPACE};
use serde_json::Value;

use super::notes::Notes;
use super::source::{CLUSTER, Source, items};
use super::workload::Workload;
use super::{cilium, cilium_bgp, cilium_policies, kube_vip, metallb, provider};
use crate::access::{Access, if_allowed};

const BUILT_IN: [(&str, &str, &str); 5] = [
    ("v1", "Service", "/api/v1/services"),
    ("v1", "Namespace", "/api/v1/namespaces"),
    ("v1", "Pod", "/api/v1/namespaces/kube-system/pods"),
    ("apps/v1", "DaemonSet", "/apis/apps/v1/daemonsets"),
    ("apps/v1", "Deployment", "/apis/apps/v1/deployments"),
];
const CILIUM: [(&str, &str); 7] = [
    (cilium::POOL, "ciliumloadbalancerippools"),
    (cilium_policies::L2_POLICY, "ciliuml2announcementpolicies"),
    (cilium_bgp::CLUSTER_CONFIG, "ciliumbgpclusterconfigs"),
    (cilium_bgp::PEER_CONFIG, "ciliumbgppeerconfigs"),
    (cilium_bgp::ADVERTISEMENT, "ciliumbgpadvertisements"),
    ("CiliumBGPNodeConfigOverride", "ciliumbgpnodeconfigoverrides"),
    ("CiliumBGPPeeringPolicy", "ciliumbgppeeringpolicies"),
];

/// The API leaves the version and the kind out of a list's items.
fn typed(version: &str, kind: &str, mut object: Value) -> Source {
    object["apiVersion"] = version.into();
    object["kind"] = kind.into();
    Source::new(CLUSTER.into(), object)
}

async fn list(
    access: &Access,
    version: &str,
    kind: &str,
    path: &str,
) -> anyhow::Result<Vec<Source>> {
    let objects = access.list(path).await?;
    Ok(objects.into_iter().map(|object| typed(version, kind, object)).collect())
}

/// The kind, namespace and name of each ConfigMap and Secret that may have settings.
fn references(sources: &[Source]) -> BTreeSet<(&'static str, String, String)> {
    let mut all = BTreeSet::new();
    let mut add = |kind, namespace: &str, name: &str| {
        all.insert((kind, namespace.to_owned(), name.to_owned()));
    };
    add("ConfigMap", "kube-system", "kubevip");
    add("ConfigMap", "kube-system", "kube-vip-cloud-provider");
    add("ConfigMap", "metallb-system", "config");
    // Cilium's agent may be in any namespace, and reads its ConfigMap from there.
    let agent =
        sources.iter().find(|source| source.is("apps", "DaemonSet") && source.name() == "cilium");
    let of_cilium = agent.map_or(CONFIG_NAMESPACE, Source::namespace);
    for source in sources {
        let spec = &source.object["spec"];
        if let Some(workload) = Workload::of(source, provider::is_container)
            && let Ok(settings) = provider::settings(&workload, sources, &Notes::default())
        {
            add("ConfigMap", &settings.namespace, &settings.config_map);
        }
        for (kind, name) in
            Workload::of(source, kube_vip::is_container).iter().flat_map(Workload::references)
        {
            add(kind, source.namespace(), name);
        }
        if let Some(name) = spec["passwordSecret"]["name"].as_str() {
            add("Secret", source.namespace(), name);
        }
        if source.group() == cilium_policies::GROUP {
            add("ConfigMap", of_cilium, CONFIG_MAP);
        }
        if let Some(name) = spec["authSecretRef"].as_str() {
            add("Secret", "kube-system", name);
            add("Secret", of_cilium, name);
        }
    }
    all
}

pub async fn from_cluster(access: &Access) -> anyhow::Result<Vec<Source>> {
    let mut sources = Vec::new();
    for (version, kind, path) in BUILT_IN {
        sources.extend(list(access, version, kind, path).await?);
    }
    sources.retain(|source| {
        let spec = &source.object["spec"];
        !source.is("", "Service")
            || spec["type"] == "LoadBalancer"
            || items(&spec["externalIPs"]).next().is_some()
    });
    for (version, kind, plural) in metallb::KINDS {
        let version = format!("metallb.io/{version}");
        sources.extend(list(access, &version, kind, &format!("/apis/{version}/{plural}")).await?);
    }
    for (kind, plural) in CILIUM {
        // Each object is served in every version that the installed Cilium has.
        for version in ["cilium.io/v2", "cilium.io/v2alpha1"] {
            let found = list(access, version, kind, &format!("/apis/{version}/{plural}")).await?;
            if !found.is_empty() {
                sources.extend(found);
                break;
            }
        }
    }
    for (kind, namespace, name) in references(&sources) {
        let path = format!("/api/v1/namespaces/{namespace}/{}s/{name}", kind.to_lowercase());
        let found = access.get(&path).await;
        // A Secret that cannot be read is reported with the setting that names it.
        let found = if kind == "Secret" { if_allowed(found)? } else { found? };
        sources.extend(found.map(|object| typed("v1", kind, object)));
    }
    Ok(sources)
}
