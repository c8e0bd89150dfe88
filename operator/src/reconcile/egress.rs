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
use crate::cache::{Cache, egress, policies};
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

/// What is wrong with the entry or the annotations that ask for egress with the address.
fn mistake(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    let family = spec.address.family();
    if let Some((position, entry)) = cache.pools.entry(spec) {
        let first = egress::of_entry(entry, position, family, None).mistakes.into_iter().next()?;
        return Some(first.reason.because(format!("pool {}, entry {}", spec.pool, first.message)));
    }
    let mut asking = spec.services().iter().filter_map(|key| {
        let reading = egress::of_service(cache.services.get(key)?, family, None);
        reading.selection.is_some().then_some((key, reading.mistakes))
    });
    let (first, mistakes) = asking.next()?;
    if spec.settings.is_unannounced() {
        return Some(Reason::Unsupported.because(format!(
            "the pods of Service {first} leave with their nodes' addresses, because no node \
             announces this one: give the Service an address that is announced"
        )));
    }
    if let Some(mistake) = mistakes.first() {
        return Some(mistake.reason.because(format!("Service {first}: {}", mistake.message)));
    }
    let (second, _) = asking.next()?;
    Some(Reason::Overlap.because(format!(
        "Services {first} and {second} both ask for egress, and only the pods of {first} leave \
         with it: give each Service an address of its own"
    )))
}

/// Why some of the selected traffic may leave with another source, or other traffic with this one.
pub fn judge(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    if let Some(mistake) = mistake(cache, spec) {
        return Some(mistake);
    }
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
    let mut nodes = cache.nodes.registered().filter(|(_, info)| runs_linux(info));
    nodes.find_map(|(node, info)| judge_agent(node, info, address))
}

fn judge_agent(node: &str, info: &NodeInfo, address: Address) -> Option<Problem> {
    let knows_address = info.egress(address).is_some() || info.has_full_egress_list();
    let message = if info.is_silent() || !knows_address {
        format!(
            "new pods on {node} may leave with that node's address: check that its agent runs, is \
             of the operator's release, and may list pods"
        )
    } else if !info.has_tunnel() {
        format!(
            "the agent on {node} is of an older release and has no tunnel, so no selected traffic \
             passes between it and other nodes: upgrade it"
        )
    } else {
        return None;
    };
    Some(Reason::AgentSilent.because(message))
}

#[cfg(test)]
mod tests {
    use holdfast_cluster::change::Change;
    use holdfast_crds::egress::MOST_REPORTED;
    use holdfast_crds::{Purpose, VipNode};

    use super::*;
    use crate::cache::nodes::Liveness;
    use crate::fixture::{self, Cluster, read};
    use crate::reconcile::triggers;
    use crate::settings::egress::complete;

    fn selecting(address: &str, selection: Value) -> VipAssignmentSpec {
        let mut spec = fixture::spec(address, Purpose::Egress, "n1", &[]);
        spec.settings.egress = read(selection);
        spec
    }

    fn numbered(number: usize) -> String {
        format!("198.18.{}.{}", number / 256, number % 256)
    }

    /// The entries for the first addresses, in an order other than the cache's.
    fn entries(count: usize) -> Value {
        (0..count).rev().map(|number| json!({"address": numbered(number)})).collect()
    }

    fn tunnel(key: u32) -> Value {
        json!({"address": "192.0.2.1", "key": key})
    }

    #[test]
    fn an_address_is_enforced_if_every_agent_has_a_tunnel_and_knows_of_it() {
        let older = Some("is of an older release");
        let silent = Some("check that its agent runs");
        // Each case has the address, the length of n4's list, its tunnel and its liveness.
        for (number, count, has_tunnel, liveness, expected) in [
            (7, 500, true, Liveness::Alive, None),
            (7, 500, false, Liveness::Alive, older),
            (7, 500, true, Liveness::Silent, silent),
            (7, 0, false, Liveness::Alive, silent),
            (2000, MOST_REPORTED - 1, true, Liveness::Alive, silent),
            (2000, MOST_REPORTED, true, Liveness::Alive, None),
            (2000, MOST_REPORTED, true, Liveness::Silent, silent),
        ] {
            let mut cluster = Cluster::new();
            cluster.cache.nodes.all.retain(|name, _| name == "n4");
            let tunnel = has_tunnel.then(|| tunnel(1));
            let report = read(json!({"egress": entries(count), "tunnel": tunnel}));
            cluster.node("n4").set_report(report, fixture::NOW);
            cluster.node("n4").liveness = liveness;
            match (judge(&cluster.cache, &selecting(&numbered(number), json!({}))), expected) {
                (None, None) => {}
                (Some(problem), Some(part)) if problem.message.contains(part) => {}
                wrong => panic!("{number} {count} {has_tunnel} {liveness:?}: {wrong:?}"),
            }
        }
    }

    #[test]
    fn a_report_wakes_only_the_addresses_that_it_has_news_of() {
        let mut one_more_pod = entries(500);
        one_more_pod[3]["pods"] = 1.into();
        for (case, egress, tunnel_after, woken) in [
            ("another key", entries(500), tunnel(2), 0),
            ("one more pod", one_more_pod, tunnel(1), 1),
            ("one more entry", entries(501), tunnel(1), 1),
            ("one entry less", entries(499), tunnel(1), 1),
            ("a full list", entries(MOST_REPORTED), tunnel(1), MOST_REPORTED + 1),
            ("no tunnel", entries(500), Value::Null, MOST_REPORTED + 1),
        ] {
            let mut cluster = Cluster::new();
            for number in 0..=MOST_REPORTED {
                cluster.cx.plans.intend(selecting(&numbered(number), json!({})));
            }
            cluster.cx.plans.intend(fixture::spec("192.0.2.64", Purpose::Service, "n1", &[]));
            let before = read(json!({"egress": entries(500), "tunnel": tunnel(1)}));
            cluster.node("n1").set_report(before, fixture::NOW);
            let after = VipNode::new("n1", read(json!({"egress": egress, "tunnel": tunnel_after})));
            for changed in cluster.cache.set_reports(Change::Applied(after), fixture::NOW) {
                assert!(!triggers::queue(&cluster.cache, &mut cluster.cx, changed).nodes, "{case}");
            }
            let queued = std::iter::from_fn(|| cluster.cx.queue.pop(fixture::NOW));
            assert_eq!(queued.count(), woken, "{case}");
        }
    }

    #[test]
    fn enforced_names_the_entry_or_the_service_that_has_a_mistake() {
        let service = |name: &str, ports: &str| {
            let annotations = json!({names::EGRESS: "true", names::EGRESS_PORTS: ports});
            let metadata = json!({"namespace": "shop", "name": name, "annotations": annotations});
            read(json!({"metadata": metadata, "spec": {"selector": {"app": name}}}))
        };
        let entry =
            json!({"name": "a", "address": "192.0.2.51", "podSelector": {}, "destinations": ["x"]});
        let mut unannounced = fixture::spec("192.0.2.66", Purpose::Service, "n1", &[]);
        unannounced.settings = read(json!({"announcers": ["None"]}));
        let cluster = Cluster::new()
            .with_pool("lan", json!({"egress": [entry]}))
            .with_stored(selecting("192.0.2.51", json!({})), json!({}))
            .with_stored(unannounced, json!({}))
            .with_service(service("typo", "https"), &["192.0.2.64"])
            .with_service(service("one", "443"), &["192.0.2.65", "192.0.2.66"])
            .with_service(service("two", "443"), &["192.0.2.65"]);
        for (address, start) in [
            ("192.0.2.51", "pool lan, entry a: destinations: \"x\" is not a network"),
            ("192.0.2.64", "Service shop/typo: holdfast.dev/egress-ports: \"https\" is not a port"),
            ("192.0.2.65", "Services shop/one and shop/two both ask"),
            ("192.0.2.66", "the pods of Service shop/one leave with their nodes' addresses"),
        ] {
            let spec = cluster.cx.plans.get(address.parse().unwrap()).unwrap();
            let message = judge(&cluster.cache, spec).unwrap().message;
            assert!(message.starts_with(start), "{message}");
        }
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
            let mut spec = selecting("192.0.2.51", json!({}));
            complete(&cluster.cache, None, &mut spec);
            assert_eq!(spec.settings.egress.unwrap().by_cilium, by_cilium, "{case:?}");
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
