//! An address that selects pods: the policy for Cilium, and what the nodes report of it.

use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply};
use holdfast_cluster::change::Object;
use holdfast_cluster::view::PolicySpec;

use holdfast_crds::{Address, Family, Link, Problem, Reason, VipAssignmentSpec, names};
use serde_json::{Value, json};

use super::context::Context;
use super::queue::{Key, Priority};
use crate::cache::nodes::NodeInfo;
use crate::cache::{Cache, policies};
use crate::cilium::{self, Traffic};

/// Cilium's egress gateway may be switched on at any time, and no watch tells of a definition with
/// no objects.
const ASK_AGAIN: Duration = Duration::from_secs(10);

/// The spec of the policy that the address needs, if it needs one.
fn wanted_policy(cache: &Cache, address: Address) -> Option<Value> {
    let spec = &cache.stored(address)?.spec;
    let selection = spec.settings.egress.as_ref()?;
    if spec.freed || !cilium::carries(cache, Traffic::Pods) {
        return None;
    }
    let mut pods = json!({"podSelector": selection.pod_selector.clone().unwrap_or_default()});
    if let Some(namespaces) = &selection.namespace_selector {
        pods["namespaceSelector"] = json!(namespaces);
    }
    // Cilium takes no IPv6 `egressIP`. Cilium uses the first address of the link.
    let holders_links = spec
        .holder
        .as_ref()
        .and_then(|holder| Some(&cache.nodes.get(holder)?.report.as_ref()?.links));
    let link = holders_links
        .and_then(|links| Link::serving(links, address, spec.settings.interface.as_deref()));
    let interface = link.filter(|link| link.default_routes.is_empty()).map(|link| &link.name);
    let mut gateway = json!({"nodeSelector": {"matchLabels": {names::has_ip(address): "true"}}});
    if address.family() == Family::IPv4 {
        gateway["egressIP"] = json!(address);
    } else if let Some(name) = interface {
        gateway["interface"] = json!(name);
    }
    Some(json!({
        "selectors": [pods],
        "destinationCIDRs": selection.destinations,
        "excludedCIDRs": selection.excluded_destinations,
        "egressGateway": gateway,
    }))
}

/// Creates, corrects or deletes the operator's own CiliumEgressGatewayPolicy for the address.
pub fn reconcile(cache: &Cache, cx: &mut Context, address: Address) -> Option<Call> {
    let target = Kind::CiliumPolicy.named(policies::own_name(address));
    let own = cache.policies.own(address);
    let Some(spec) = wanted_policy(cache, address) else {
        // The policy outlives an assignment that someone has deleted and that is being put back.
        let is_coming_back =
            cx.plans.selecting.contains(&address) && cache.stored(address).is_none();
        cx.refusals.set_policy(address, None);
        return if is_coming_back {
            None
        } else {
            own.map(|policy| target.delete_at(policy.version()))
        };
    };
    let Some(policy) = own else {
        return Some(
            target.create(json!({"metadata": {"labels": policies::own_labels()}, "spec": spec})),
        );
    };
    if serde_json::from_value::<PolicySpec>(spec.clone()).is_ok_and(|wanted| wanted == policy.spec)
    {
        return None;
    }
    let mut patch = json!({"spec": spec});
    patch["spec"]["egressGateways"] = Value::Null;
    // A merge would keep what someone has added.
    for field in ["egressIP", "interface"] {
        patch["spec"]["egressGateway"][field] = spec["egressGateway"][field].clone();
    }
    let selector = &policy.spec.egress_gateway.node_selector;
    let ours = &mut patch["spec"]["egressGateway"]["nodeSelector"];
    ours["matchExpressions"] = Value::Null;
    for label in selector
        .match_labels
        .iter()
        .flatten()
        .map(|(label, _)| label)
        .filter(|label| **label != names::has_ip(address))
    {
        ours["matchLabels"][label] = Value::Null;
    }
    Some(target.patch_at(policy.version(), patch))
}

/// Returns the pause before the policy is looked at again.
pub fn answered(cache: &Cache, cx: &mut Context, address: Address, reply: &Reply) -> Duration {
    let refusal = match reply {
        _ if cache.policies.own(address).is_some() && matches!(reply, Err(Failure::NotFound | Failure::Conflict)) => {
            None
        }
        Err(Failure::NotFound) => {
            Some("Cilium's egress gateway is off: set egressGateway.enabled and bpf.masquerade in its chart".into())
        }
        Err(Failure::Conflict) => {
            Some(format!("another policy is named {}: rename that one", policies::own_name(address)))
        }
        Err(Failure::Refused(why)) => {
            Some(format!("the API server refuses it ({why:.500}): apply Holdfast's RBAC again"))
        }
        _ => None,
    };
    let pause = if refusal.is_some() { ASK_AGAIN } else { Duration::from_secs(1) };
    if cx.refusals.set_policy(address, refusal) {
        cx.queue.push(Key::Address(address), Priority::Normal);
    }
    pause
}

pub fn selected_pods(cache: &Cache, spec: &VipAssignmentSpec) -> Option<u32> {
    let counts =
        cache.nodes.registered().filter_map(|(_, info)| Some(info.egress(spec.address)?.pods));
    spec.settings.egress.as_ref().map(|_| counts.sum())
}

/// Why some of the selected traffic may leave with another source, or other traffic with this one.
pub fn judge(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    let selection = spec.settings.egress.as_ref()?;
    let address = spec.address;
    let mut reports = cache.nodes.registered().filter_map(|(_, info)| info.egress(address));
    if let Some(first) = reports.find_map(|report| report.overridden_by) {
        let outcome = if selection.by_cilium {
            "Cilium chooses between them"
        } else {
            "that one comes first"
        };
        return Some(Reason::Overlap.because(format!(
            "{first} selects some of the same traffic, and {outcome}: narrow a selector or the destinations"
        )));
    }
    if selection.by_cilium {
        return (!selection.ports.is_empty() || !selection.source_ports.is_empty()).then(|| {
            Reason::Unsupported
                .because("Cilium cannot select ports, so every port leaves with the address: remove the ports")
        });
    }
    let runs_linux =
        |info: &NodeInfo| info.labels().get("kubernetes.io/os").is_none_or(|os| os == "linux");
    let (node, _) = cache.nodes.registered().find(|(_, info)| {
        runs_linux(info) && (info.egress(address).is_none() || info.is_silent())
    })?;
    Some(Reason::AgentSilent.because(format!(
        "new pods on {node} leave with that node's address: check that its agent runs, is of the operator's release, and may list pods"
    )))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use holdfast_crds::Purpose;
    use holdfast_crds::egress::{MOST_TAGS, Selection};

    use super::*;
    use crate::fixture::{self, Cluster, read};
    use crate::settings::egress::complete;

    fn selecting(address: &str, selection: Value) -> VipAssignmentSpec {
        let mut spec = fixture::spec(address, Purpose::Egress, "n1", &[]);
        spec.settings.egress = read(selection);
        spec
    }

    #[test]
    fn each_address_of_a_family_gets_its_own_tag_and_keeps_it() {
        let mut cluster = Cluster::new();
        let mut tag_for = |address: &str, old| {
            let mut selection = Selection::default();
            complete(cluster.facts(), address.parse().unwrap(), old, &mut selection);
            cluster.cx.plans.intend(selecting(address, json!({"tag": selection.tag})));
            selection.tag
        };
        assert_eq!(tag_for("192.0.2.1", 7), 7);
        assert_eq!(tag_for("2001:db8::1", 7), 7);
        let tags: BTreeSet<_> =
            (2..=MOST_TAGS).map(|number| tag_for(&format!("192.0.2.{number}"), 7)).collect();
        assert_eq!(tags, (1..=MOST_TAGS).filter(|tag| *tag != 7).collect());
        assert_eq!(tag_for("192.0.2.200", 0), 0);
        assert_eq!(tag_for("192.0.2.1", 7), 7);
    }

    #[test]
    fn cilium_carries_the_traffic_where_it_replaces_kube_proxy_or_has_taken_the_policy() {
        for case @ (cilium, proxy, has_policy, by_cilium) in [
            ("Absent", "KubeProxy", false, false),
            ("Absent", "Other", false, false),
            ("Running", "KubeProxy", false, false),
            ("Running", "KubeProxy", true, true),
            ("Running", "Cilium", false, true),
            ("Stopped", "Failing", false, true),
        ] {
            let mut cluster = Cluster::new();
            let address = "192.0.2.51".parse().unwrap();
            for node in ["n1", "n2", "n3", "n4"] {
                cluster.report(node).cilium = read(json!(cilium));
                cluster.report(node).service_proxy = read(json!(proxy));
            }
            let policy =
                has_policy.then(|| read(json!({"metadata": {"labels": policies::own_labels()}})));
            cluster.cache.policies.set(policies::own_name(address), policy);
            let mut selection = Selection::default();
            complete(cluster.facts(), address, 0, &mut selection);
            assert_eq!(selection.by_cilium, by_cilium, "{case:?}");
        }
    }

    #[test]
    fn the_policy_is_written_once_and_a_users_policy_of_its_name_is_left_alone() {
        let spec = selecting(
            "192.0.2.51",
            json!({"podSelector": {"matchLabels": {"app": "pay"}}, "destinations": ["0.0.0.0/0"]}),
        );
        let address = spec.address;
        let Cluster { mut cache, mut cx } = Cluster::new().with_stored(spec, json!({}));
        let created = fixture::patch(&reconcile(&cache, &mut cx, address).unwrap()).clone();
        assert_eq!(created["spec"]["egressGateway"]["egressIP"], "192.0.2.51");
        cache.policies.set(policies::own_name(address), read(created));
        assert_eq!(reconcile(&cache, &mut cx, address), None);
        cache.assignments.clear();
        cx.plans.remove(address);
        assert!(matches!(
            reconcile(&cache, &mut cx, address).unwrap().verb,
            holdfast_cluster::call::Verb::Delete { .. }
        ));
        cache.policies.set(policies::own_name(address), read(json!({})));
        assert_eq!(reconcile(&cache, &mut cx, address), None);
    }
}
