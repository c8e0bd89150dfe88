//! How many replicas of the operator there should be.
//!
//! Each has a port on its node, so a node can run only one. A second replica that stays pending
//! would keep `helm --wait` waiting, and use up what a rolling update and a drain are allowed to
//! take down. So the manifests name no number, and the operator sets it.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Node, PodSpec, Taint, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
use kube::ResourceExt;
use serde_json::Value;

pub const MOST: usize = 2;
/// The field manager of the operator's writes.
const OURS: &str = "holdfast-operator";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// The number of replicas, unless someone else has chosen the number, in a manifest or with
/// `kubectl scale`.
pub fn wanted(deployment: &Deployment, nodes: &[Node]) -> Option<usize> {
    // Whoever creates an object without applying it also becomes the manager of the default, which
    // is no choice.
    let chose = |entry: &ManagedFieldsEntry| {
        entry.manager.as_deref() != Some(OURS)
            && (entry.operation.as_deref() == Some("Apply")
                || entry.subresource.as_deref() == Some("scale"))
            && entry
                .fields_v1
                .as_ref()
                .is_some_and(|fields| fields.0["f:spec"]["f:replicas"].is_object())
    };
    let spec = deployment.spec.as_ref()?;
    let applied = deployment
        .annotations()
        .get(LAST_APPLIED)
        .and_then(|text| serde_json::from_str::<Value>(text).ok());
    let is_chosen = deployment.managed_fields().iter().any(chose)
        || applied.is_some_and(|applied| applied["spec"]["replicas"].is_number())
        || spec.replicas == Some(0);
    let pod = spec.template.spec.as_ref()?;
    (!is_chosen).then(|| nodes.iter().filter(|node| can_run(pod, node)).count().clamp(1, MOST))
}

/// Node affinity is not looked at, and nor are the taints with which Kubernetes marks a node's
/// passing state.
fn can_run(pod: &PodSpec, node: &Node) -> bool {
    let is_harmless = |taint: &Taint| {
        taint.effect == "PreferNoSchedule"
            || taint.key.starts_with("node.kubernetes.io/")
            || pod.tolerations.iter().flatten().any(|toleration| tolerates(toleration, taint))
    };
    pod.node_selector.iter().flatten().all(|(label, value)| node.labels().get(label) == Some(value))
        && node.spec.iter().flat_map(|spec| &spec.taints).flatten().all(is_harmless)
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    toleration.key.as_ref().is_none_or(|key| *key == taint.key)
        && toleration.effect.as_ref().is_none_or(|effect| *effect == taint.effect)
        && (toleration.operator.as_deref() == Some("Exists") || toleration.value == taint.value)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixture::read;

    fn deployment(metadata: Value, replicas: u8) -> Deployment {
        let tolerations = json!([{"key": "etcd", "operator": "Exists"}, {"key": "team", "value": "a", "effect": "NoSchedule"}]);
        let pod = json!({"nodeSelector": {"os": "linux"}, "tolerations": tolerations});
        read(
            json!({"metadata": metadata, "spec": {"replicas": replicas, "template": {"spec": pod}}}),
        )
    }

    fn node(os: &str, taints: Value) -> Node {
        read(json!({"metadata": {"labels": {"os": os}}, "spec": {"taints": taints}}))
    }

    #[test]
    fn a_second_replica_needs_a_second_node_that_can_run_it() {
        let tainted = |key, value, effect| {
            node("linux", json!([{"key": key, "value": value, "effect": effect}]))
        };
        for (second, replicas) in [
            (node("linux", Value::Null), 2),
            (node("windows", Value::Null), 1),
            (tainted("etcd", "true", "NoExecute"), 2),
            (tainted("team", "a", "NoSchedule"), 2),
            (tainted("team", "b", "NoSchedule"), 1),
            (tainted("team", "a", "NoExecute"), 1),
            (tainted("gpu", "yes", "PreferNoSchedule"), 2),
            (tainted("node.kubernetes.io/unschedulable", "", "NoSchedule"), 2),
        ] {
            let nodes = [node("linux", Value::Null), second];
            assert_eq!(wanted(&deployment(json!({}), 1), &nodes), Some(replicas), "{:?}", nodes[1]);
        }
        assert_eq!(wanted(&deployment(json!({}), 2), &[]), Some(1));
        assert_eq!(
            wanted(&deployment(json!({}), 1), &vec![node("linux", Value::Null); 5]),
            Some(2)
        );
    }

    #[test]
    fn a_number_that_someone_has_chosen_is_left_alone() {
        let managed = |manager, operation, subresource| {
            let fields = json!({"f:spec": {"f:replicas": {}}});
            json!({"managedFields": [{"manager": manager, "operation": operation, "subresource": subresource, "fieldsV1": fields}]})
        };
        for (metadata, replicas, is_left) in [
            (managed("helm", "Update", ""), 1, false),
            (managed(OURS, "Update", "scale"), 1, false),
            (managed("kubectl", "Update", "scale"), 1, true),
            (managed("kustomize-controller", "Apply", ""), 1, true),
            (json!({"annotations": {LAST_APPLIED: r#"{"spec": {}}"#}}), 1, false),
            (json!({"annotations": {LAST_APPLIED: r#"{"spec": {"replicas": 1}}"#}}), 1, true),
            (json!({}), 0, true),
        ] {
            assert_eq!(
                wanted(&deployment(metadata.clone(), replicas), &[]).is_none(),
                is_left,
                "{metadata}"
            );
        }
    }
}
