//! How many replicas of the operator there should be.
//!
//! Each has a port on its node, so a node can run only one. A second replica that stays pending would keep `helm --wait`
//! waiting, and use up what a rolling update and a drain are allowed to take down. So the manifests name no number, and the
//! operator sets it.

use serde_json::Value;

pub const MOST: usize = 2;
/// The field manager of the operator's writes.
const OURS: &str = "holdfast-operator";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Absent if someone else has chosen the number, in a manifest or with `kubectl scale`.
pub fn wanted(deployment: &Value, nodes: &[Value]) -> Option<usize> {
    // Whoever creates an object without applying it also becomes the manager of the default, which is no choice.
    let chose = |manager: &Value| {
        manager["manager"] != OURS
            && (manager["operation"] == "Apply" || manager["subresource"] == "scale")
            && manager["fieldsV1"]["f:spec"]["f:replicas"].is_object()
    };
    let applied = deployment["metadata"]["annotations"][LAST_APPLIED].as_str().unwrap_or_default();
    let is_chosen = list(&deployment["metadata"]["managedFields"]).iter().any(chose)
        || serde_json::from_str::<Value>(applied).is_ok_and(|applied| applied["spec"]["replicas"].is_number())
        || deployment["spec"]["replicas"] == 0;
    let pod = &deployment["spec"]["template"]["spec"];
    (!is_chosen).then(|| nodes.iter().filter(|node| can_run(pod, node)).count().clamp(1, MOST))
}

/// Node affinity is not looked at, and nor are the taints with which Kubernetes marks a node's passing state.
fn can_run(pod: &Value, node: &Value) -> bool {
    let mut selector = pod["nodeSelector"].as_object().into_iter().flatten();
    let is_harmless = |taint: &Value| {
        taint["effect"] == "PreferNoSchedule"
            || taint["key"].as_str().is_some_and(|key| key.starts_with("node.kubernetes.io/"))
            || list(&pod["tolerations"]).iter().any(|toleration| tolerates(toleration, taint))
    };
    selector.all(|(label, value)| node["metadata"]["labels"][label] == *value)
        && list(&node["spec"]["taints"]).iter().all(is_harmless)
}

fn tolerates(toleration: &Value, taint: &Value) -> bool {
    let covers = |field| toleration[field].is_null() || toleration[field] == taint[field];
    covers("key") && covers("effect") && (toleration["operator"] == "Exists" || toleration["value"] == taint["value"])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn deployment(metadata: Value, replicas: u8) -> Value {
        let tolerations =
            json!([{"key": "etcd", "operator": "Exists"}, {"key": "team", "value": "a", "effect": "NoSchedule"}]);
        let pod = json!({"nodeSelector": {"os": "linux"}, "tolerations": tolerations});
        json!({"metadata": metadata, "spec": {"replicas": replicas, "template": {"spec": pod}}})
    }

    fn node(os: &str, taints: Value) -> Value {
        json!({"metadata": {"labels": {"os": os}}, "spec": {"taints": taints}})
    }

    #[test]
    fn a_second_replica_needs_a_second_node_that_can_run_it() {
        let tainted = |key, value, effect| node("linux", json!([{"key": key, "value": value, "effect": effect}]));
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
            assert_eq!(wanted(&deployment(json!({}), 1), &nodes), Some(replicas), "{}", nodes[1]);
        }
        assert_eq!(wanted(&deployment(json!({}), 2), &[]), Some(1));
        assert_eq!(wanted(&deployment(json!({}), 1), &vec![node("linux", Value::Null); 5]), Some(2));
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
            assert_eq!(wanted(&deployment(metadata.clone(), replicas), &[]).is_none(), is_left, "{metadata}");
        }
    }
}
