//! Which objects a bundle has, and which of their fields. A field that is not listed here is left
//! out, so that no secret gets in by a way that nobody has thought of.

use holdfast_cluster::call::Kind;
use holdfast_cluster::view::ANNOTATIONS_READ;
use serde_json::{Map, Value};

pub struct Part {
    pub kind: Kind,
    /// A field selector, in which `HOME` stands for Holdfast's namespace.
    pub selector: &'static str,
    /// Paths, with `/` between their keys. A list on the way is looked into.
    fields: &'static [&'static str],
}

const METADATA: [&str; 9] = [
    "metadata/name",
    "metadata/namespace",
    "metadata/uid",
    "metadata/resourceVersion",
    "metadata/generation",
    "metadata/creationTimestamp",
    "metadata/deletionTimestamp",
    "metadata/finalizers",
    "metadata/labels",
];
const WHOLE: &[&str] = &["apiVersion", "kind", "spec", "status"];
const POD: &[&str] = &[
    "spec/nodeName",
    "spec/hostNetwork",
    "spec/containers/name",
    "spec/containers/image",
    "spec/containers/ports",
    "status/phase",
    "status/podIPs",
    "status/containerStatuses/name",
    "status/containerStatuses/ready",
    "status/containerStatuses/restartCount",
];
const NODE: &[&str] = &[
    "spec/podCIDRs",
    "spec/unschedulable",
    "spec/taints",
    "status/addresses",
    "status/conditions",
    "status/nodeInfo",
];
const EVENT: &[&str] = &[
    "involvedObject",
    "reason",
    "message",
    "type",
    "source",
    "count",
    "firstTimestamp",
    "lastTimestamp",
];
const CILIUM: &[&str] = &[
    "data/labels",
    "data/egress-gateway-reconciliation-trigger-interval",
    "data/kube-proxy-replacement",
    "data/enable-bpf-masquerade",
    "data/routing-mode",
];

const fn part(kind: Kind, selector: &'static str, fields: &'static [&'static str]) -> Part {
    Part { kind, selector, fields }
}

pub const PARTS: [Part; 15] = [
    part(Kind::Pool, "", WHOLE),
    part(Kind::Assignment, "", WHOLE),
    part(Kind::Report, "", WHOLE),
    part(Kind::Peer, "", WHOLE),
    part(Kind::CiliumPolicy, "", WHOLE),
    part(Kind::Service, "spec.type=LoadBalancer", WHOLE),
    part(Kind::Lease, "metadata.namespace=HOME", WHOLE),
    part(Kind::Node, "", NODE),
    part(Kind::Namespace, "", &[]),
    part(Kind::Pod, "", POD),
    part(Kind::EndpointSlice, "", &["addressType", "endpoints", "ports"]),
    part(Kind::Event, "source=holdfast-operator", EVENT),
    part(Kind::Event, "metadata.namespace=HOME,source!=holdfast-operator", EVENT),
    part(
        Kind::ConfigMap,
        "metadata.namespace=kube-system,metadata.name=kube-proxy",
        &["data/config.conf"],
    ),
    part(Kind::ConfigMap, "metadata.namespace=kube-system,metadata.name=cilium-config", CILIUM),
];

fn keep(value: &Value, paths: &[&str]) -> Value {
    match value {
        Value::Array(items) => items.iter().map(|item| keep(item, paths)).collect(),
        Value::Object(fields) => {
            let kept = fields.iter().filter_map(|(key, value)| {
                let below: Vec<_> = paths
                    .iter()
                    .filter_map(|path| path.strip_prefix(key.as_str())?.strip_prefix('/'))
                    .collect();
                let value = if paths.contains(&key.as_str()) {
                    Some(value.clone())
                } else {
                    (!below.is_empty()).then(|| keep(value, &below))
                };
                Some((key.clone(), value?))
            });
            kept.collect::<Map<_, _>>().into()
        }
        _ => Value::Null,
    }
}

impl Part {
    pub fn redact(&self, object: &Value) -> Value {
        let mut kept = keep(object, &[&METADATA[..], self.fields].concat());
        let annotations = object["metadata"]["annotations"].as_object().into_iter().flatten();
        // kube-vip can be given a BGP password in an annotation of a Node.
        let prefixes =
            if self.kind == Kind::Service { &ANNOTATIONS_READ[..] } else { &["holdfast.dev/"] };
        for (key, value) in
            annotations.filter(|(key, _)| prefixes.iter().any(|prefix| key.starts_with(prefix)))
        {
            kept["metadata"]["annotations"][key] = value.clone();
        }
        kept
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_pod_loses_its_environment_its_arguments_and_foreign_annotations() {
        let pod = json!({
            "metadata": {"name": "a", "annotations": {"holdfast.dev/pool": "lan", "kube-vip.io/bgp-pass": "secret"}},
            "spec": {"containers": [{"image": "web", "args": ["secret"], "env": [{"value": "secret"}]}]},
        });
        assert_eq!(
            part(Kind::Pod, "", POD).redact(&pod),
            json!({"metadata": {"name": "a", "annotations": {"holdfast.dev/pool": "lan"}}, "spec": {"containers": [{"image": "web"}]}})
        );
    }
}
