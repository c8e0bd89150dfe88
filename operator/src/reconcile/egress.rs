//! What the nodes report of an address that selects pods.

use holdfast_crds::{Address, Problem, Reason, VipAssignmentSpec};

use crate::cache::nodes::NodeInfo;
use crate::cache::{Cache, egress};
use crate::cilium::datapath;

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
    let has_policy = cache.policies.own(address).is_some();
    let mut reports = cache.nodes.registered().filter_map(|(_, info)| info.egress(address));
    if let Some(first) = reports.find_map(|report| report.overridden_by) {
        let outcome =
            if has_policy { "Cilium chooses between them" } else { "that one comes first" };
        return Some(Reason::Overlap.because(format!(
            "{first} selects some of the same traffic, and {outcome}: narrow a selector or the destinations"
        )));
    }
    if has_policy && (!selection.ports.is_empty() || !selection.source_ports.is_empty()) {
        return Some(Reason::Unsupported.because(
            "Cilium cannot select ports, so every port leaves with the address: remove the ports",
        ));
    }
    if let Some((node, _)) = datapath::modes(cache).find(|(_, mode)| mode.is_none()) {
        return Some(Reason::CiliumNotRunning.because(format!(
            "pods on {node} may leave with that node's address, because Cilium's mode there is not \
             known: check that Cilium runs, and set the chart's agent.ciliumRunPath to its run directory"
        )));
    }
    if selection.by_cilium {
        return None;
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
    use holdfast_crds::{Purpose, VipNode, names};
    use serde_json::{Value, json};

    use super::*;
    use crate::cache::nodes::Liveness;
    use crate::fixture::{self, Cluster, read};
    use crate::reconcile::triggers;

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
}
