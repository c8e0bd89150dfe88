//! Whether an address's connections can be replicated.

use std::net::IpAddr;

use holdfast_cluster::selector::Matcher;
use holdfast_cluster::view::{Labels, Service};
use holdfast_crds::finding::Affected;
use holdfast_crds::{Link, VipAssignmentSpec};
use ipnet::IpNet;
use k8s_openapi::api::networking::v1::NetworkPolicySpec;

use crate::cache::Cache;
use crate::cilium::datapath;

/// Why the holder must not translate clients' addresses to its own. A pod on any node would have to
/// answer that address directly, so one node on which that fails is enough.
pub fn obstacle(cache: &Cache, spec: &VipAssignmentSpec) -> Option<String> {
    if !spec.settings.announce().is_layer2() {
        return Some("with BGP, a pod's replies need not pass the holder: use mode: Layer2".into());
    }
    for (node, info) in cache.nodes.registered() {
        let Some(report) = &info.report else { continue };
        if datapath::hides_connections(cache, spec, info) {
            return Some(format!(
                "Cilium on {node} keeps connections in tables of its own: remove replicate"
            ));
        }
        // No pod answers an egress address.
        if spec.purpose.properties().only_sends {
            continue;
        }
        let mut findings =
            report.findings.iter().filter(|finding| finding.affects == Affected::Replication);
        if let Some(finding) = findings
            .find(|finding| finding.family.is_none_or(|family| family == spec.address.family()))
        {
            return Some(format!("on {node}, {}", finding.message));
        }
        if Link::serving(&report.links, spec.address, None).is_none() {
            return Some(format!(
                "{node} is not on the subnet of {}, so its pods' replies would depend on a router: use a subnet that every node is on",
                spec.address
            ));
        }
    }
    spec.services()
        .iter()
        .find_map(|key| refusing_policy(cache, cache.services.get(key)?, spec.address.0))
}

/// Pods on other nodes than the holder see the address as their client. NetworkPolicies add up, so
/// one that admits it is enough.
fn refusing_policy(cache: &Cache, service: &Service, address: IpAddr) -> Option<String> {
    let namespace = &service.metadata.namespace;
    let of_namespace = cache.network_policies.range((namespace.clone(), String::new())..);
    let policies =
        of_namespace.take_while(|(key, _)| key.0 == *namespace).map(|(_, policy)| policy);
    let isolating: Vec<_> =
        policies.filter(|policy| may_isolate(&policy.spec, &service.spec.selector)).collect();
    let is_admitted = isolating.iter().any(|policy| admits(&policy.spec, address));
    let policy = isolating.first().filter(|_| !is_admitted && !service.is_local())?;
    Some(format!(
        "NetworkPolicy {namespace}/{} would refuse them, because pods would see {address} as their client: add an ipBlock with that address",
        policy.metadata.name
    ))
}

/// The Service's selector has only some of its pods' labels. A demand on any other may be met.
fn may_isolate(policy: &NetworkPolicySpec, labels: &Labels) -> bool {
    let mut selector = policy.pod_selector.clone().unwrap_or_default();
    selector.match_labels.get_or_insert_default().retain(|key, _| labels.contains_key(key));
    selector
        .match_expressions
        .get_or_insert_default()
        .retain(|demand| labels.contains_key(&demand.key));
    policy.policy_types.iter().flatten().any(|kind| kind == "Ingress")
        && Matcher::new(Some(&selector)).matches(labels)
}

fn admits(policy: &NetworkPolicySpec, address: IpAddr) -> bool {
    let has_it = |cidr: &String| cidr.parse::<IpNet>().is_ok_and(|net| net.contains(&address));
    policy.ingress.iter().flatten().any(|rule| {
        let peers = rule.from.as_deref().unwrap_or_default();
        let mut blocks = peers.iter().filter_map(|peer| peer.ip_block.as_ref());
        peers.is_empty()
            || blocks.any(|block| has_it(&block.cidr) && !block.except.iter().flatten().any(has_it))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixture::read;

    #[test]
    fn a_policy_is_in_the_way_if_it_may_select_the_pods_and_does_not_admit_the_address() {
        let labels = Labels::from([("app".into(), "web".into())]);
        let block = |block| json!([{"from": [{"ipBlock": block}]}]);
        for (selected, ingress, is_in_the_way) in [
            (json!({}), json!([]), true),
            (json!({"app": "web"}), json!([{"from": [{"podSelector": {}}]}]), true),
            (json!({"tier": "front"}), json!([]), true),
            (json!({"app": "db"}), json!([]), false),
            (json!({}), json!([{}]), false),
            (json!({}), block(json!({"cidr": "192.0.2.0/24"})), false),
            (json!({}), block(json!({"cidr": "192.0.2.0/24", "except": ["192.0.2.64/27"]})), true),
        ] {
            let policy = read(
                json!({"podSelector": {"matchLabels": selected}, "policyTypes": ["Ingress"], "ingress": ingress}),
            );
            let refuses = may_isolate(&policy, &labels) && !admits(&policy, [192, 0, 2, 64].into());
            assert_eq!(refuses, is_in_the_way, "{selected} {ingress}");
        }
    }
}
