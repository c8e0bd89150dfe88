//! The operator's own CiliumEgressGatewayPolicy for an address that selects pods.
//!
//! Cilium acts on one change at once, and on the next only a second later. A label takes two changes
//! to move, so the policy names the holder's node instead, and is written before any label is.

use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, difference};
use holdfast_cluster::change::{Object, is_older};
use holdfast_cluster::view::{Labels, Policy, PolicySpec};
use holdfast_crds::{Address, Family, Link, VipAssignment, names};
use serde_json::{Value, json};

use super::context::Context;
use super::queue::{Key, Priority};
use crate::cache::{Cache, policies};
use crate::cilium::datapath;

/// Cilium's egress gateway may be switched on at any time, and no watch tells of a definition with
/// no objects.
const ASK_AGAIN: Duration = Duration::from_secs(10);
const HOSTNAME: &str = "kubernetes.io/hostname";

/// The label that only this node's CiliumNode has.
fn naming(cache: &Cache, node: &str) -> Option<Labels> {
    let hostname = |node: &str| cache.nodes.get(node)?.cilium_node.as_ref()?.labels.get(HOSTNAME);
    let own = hostname(node)?;
    let alike = cache.nodes.all.keys().filter(|other| hostname(other) == Some(own));
    (alike.count() == 1).then(|| [(HOSTNAME.into(), own.clone())].into())
}

/// The node that has the address. Cilium looks for the address as soon as a policy names its node.
fn gateway(stored: &VipAssignment) -> Option<&str> {
    // For IPv6, a node that has let go would use its own address. Its label goes before it does.
    let is_leaving = stored.agreed_holder().is_none() && stored.stand_in().is_none();
    stored.reported_holder().filter(|_| !is_leaving || stored.spec.address.family() == Family::IPv4)
}

fn wanted_spec(cache: &Cache, stored: &VipAssignment) -> Option<Value> {
    let spec = &stored.spec;
    let address = spec.address;
    let selection = spec.settings.egress.as_ref().filter(|_| !spec.freed)?;
    let is_still_needed = cache.policies.own(address).is_some()
        && (selection.by_cilium || !datapath::own_rules_are_ready(cache, address));
    if !datapath::needs_policy(cache) && !is_still_needed {
        return None;
    }
    let mut pods = json!({"podSelector": selection.pod_selector.clone().unwrap_or_default()});
    if let Some(namespaces) = &selection.namespace_selector {
        pods["namespaceSelector"] = json!(namespaces);
    }
    let node = gateway(stored);
    let labels = node.and_then(|node| naming(cache, node));
    let labels = labels.unwrap_or_else(|| [(names::has_ip(address), "true".into())].into());
    let mut gateway = json!({"nodeSelector": {"matchLabels": labels}});
    // Cilium takes no IPv6 `egressIP`. Cilium uses the first address of the link.
    let report =
        node.or(spec.holder.as_deref()).and_then(|node| cache.nodes.get(node)?.report.as_ref());
    let link = report.and_then(|report| {
        Link::serving(&report.links, address, spec.settings.interface.as_deref())
    });
    if address.family() == Family::IPv4 {
        gateway["egressIP"] = json!(address);
    } else if let Some(link) = link.filter(|link| link.default_routes.is_empty()) {
        gateway["interface"] = json!(link.name);
    }
    Some(json!({
        "selectors": [pods],
        "destinationCIDRs": selection.destinations,
        "excludedCIDRs": selection.excluded_destinations,
        "egressGateway": gateway,
    }))
}

fn mark(stored: &VipAssignment) -> String {
    format!("{} {}", stored.metadata.uid.as_deref().unwrap_or_default(), stored.version())
}

/// Whether the other replica has written the policy for a version that this one has not seen yet.
fn is_ahead(policy: &Policy, stored: &VipAssignment) -> bool {
    let written_for = policy.metadata.annotations.get(names::WRITTEN_FOR);
    written_for.and_then(|mark| mark.split_once(' ')).is_some_and(|(uid, version)| {
        stored.metadata.uid.as_deref() == Some(uid) && is_older(stored.version(), version)
    })
}

/// Creates, corrects or deletes the policy. The replica that does not lead only follows a takeover.
pub fn reconcile(cache: &Cache, cx: &mut Context, address: Address) -> Option<Call> {
    let target = Kind::CiliumPolicy.named(policies::own_name(address));
    let own = cache.policies.own(address);
    let stored = cache.stored(address);
    let wanted = stored.and_then(|stored| Some((stored, wanted_spec(cache, stored)?)));
    let is_takeover = wanted.as_ref().is_some_and(|(stored, _)| stored.stand_in().is_some());
    let may_write = cx.leading || (is_takeover && own.is_some());
    if !may_write {
        return None;
    }
    let Some((stored, spec)) = wanted else {
        // The policy outlives an assignment that someone has deleted and that is being put back.
        let is_coming_back = cx.plans.selecting.contains(&address) && stored.is_none();
        cx.refusals.set_policy(address, None);
        return own.filter(|_| !is_coming_back).map(|policy| target.delete_at(policy.version()));
    };
    let mut metadata = json!({"annotations": {names::WRITTEN_FOR: mark(stored)}});
    let Some(policy) = own else {
        metadata["labels"] = json!(policies::own_labels());
        return Some(target.create(json!({"metadata": metadata, "spec": spec})));
    };
    if serde_json::from_value::<PolicySpec>(spec.clone()).is_ok_and(|wanted| wanted == policy.spec)
        || is_ahead(policy, stored)
    {
        return None;
    }
    // A merge would keep what someone has added.
    let mut patch = json!({"metadata": metadata, "spec": spec});
    patch["spec"]["egressGateways"] = Value::Null;
    let gateway = &mut patch["spec"]["egressGateway"];
    for field in ["egressIP", "interface"] {
        gateway[field] = spec["egressGateway"][field].clone();
    }
    let selector = json!(policy.spec.egress_gateway.node_selector);
    gateway["nodeSelector"] = difference(&selector, &spec["egressGateway"]["nodeSelector"]);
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

#[cfg(test)]
mod tests {
    use holdfast_cluster::call::Verb;
    use holdfast_crds::Purpose;

    use super::*;
    use crate::fixture::{self, Cluster, read};

    /// Cilium bypasses nftables on every node, and n1 is planned to hold the address.
    fn cluster(address: &str, status: Value) -> Cluster {
        let mut spec = fixture::spec(address, Purpose::Egress, "n1", &["n2"]);
        spec.settings.egress = read(json!({"podSelector": {}, "destinations": ["0.0.0.0/0"]}));
        let mut cluster = Cluster::new().with_stored(spec, status);
        cluster.cache.cilium_config = read(json!({"bpfHostRouting": true, "egressGateway": true}));
        for node in ["n1", "n2", "n3", "n4"] {
            cluster.node(node).cilium_node =
                read(json!({"labels": {HOSTNAME: format!("h-{node}")}}));
        }
        cluster
    }

    /// Reconciles, and applies a creation to the cache.
    fn create(cluster: &mut Cluster, address: Address) -> Value {
        let call = reconcile(&cluster.cache, &mut cluster.cx, address).unwrap();
        let created = fixture::patch(&call).clone();
        cluster.cache.policies.set(policies::own_name(address), read(created.clone()));
        created["spec"]["egressGateway"]["nodeSelector"]["matchLabels"].clone()
    }

    fn taken_over() -> Value {
        json!({"holder": "n2", "standIn": {"node": "n2", "generation": 1, "witnessed": true}})
    }

    #[test]
    fn the_policy_names_the_node_that_has_the_address_or_else_the_label() {
        let (v4, v6) = ("192.0.2.51", "2001:db8::51");
        for case @ (address, status, successor, hostname) in &[
            (v4, json!({"holder": "n1"}), None, Some("h-n1")),
            (v4, json!({"holder": "n1"}), Some("n2"), Some("h-n1")),
            (v4, taken_over(), None, Some("h-n2")),
            (v4, json!({}), None, None),
            (v6, json!({"holder": "n1"}), None, Some("h-n1")),
            (v6, json!({"holder": "n1"}), Some("n2"), None),
            (v6, taken_over(), None, Some("h-n2")),
        ] {
            let mut cluster = cluster(address, status.clone());
            let address = address.parse().unwrap();
            cluster.cache.assignments.get_mut(&address).unwrap().spec.successor =
                successor.map(String::from);
            let expected = match hostname {
                Some(hostname) => json!({HOSTNAME: hostname}),
                None => json!({names::has_ip(address): "true"}),
            };
            assert_eq!(create(&mut cluster, address), expected, "{case:?}");
            assert_eq!(reconcile(&cluster.cache, &mut cluster.cx, address), None, "{case:?}");
            assert!(cluster.cache.policies.by_address.contains(&address), "{case:?}");
        }
        let mut twins = cluster(v4, json!({"holder": "n1"}));
        twins.node("n3").cilium_node = twins.node("n1").cilium_node.clone();
        assert!(create(&mut twins, v4.parse().unwrap()).get(HOSTNAME).is_none());
    }

    #[test]
    fn either_replica_follows_a_takeover_and_one_that_is_behind_does_not_undo_that() {
        let address = "192.0.2.51".parse().unwrap();
        let mut cluster = cluster("192.0.2.51", json!({"holder": "n1"}));
        let before = cluster.cache.assignments.get_mut(&address).unwrap();
        before.metadata.uid = Some("uid".into());
        let before = before.clone();
        create(&mut cluster, address);
        cluster.cx.leading = false;
        let mut after = VipAssignment { status: read(taken_over()), ..before.clone() };
        after.metadata.resource_version = Some("2".into());
        cluster.cache.assignments.insert(address, after);
        let call = reconcile(&cluster.cache, &mut cluster.cx, address).unwrap();
        let mut written = fixture::patch(&call).clone();
        written["metadata"]["labels"] = json!(policies::own_labels());
        written["spec"].as_object_mut().unwrap().remove("egressGateways");
        assert_eq!(
            written["spec"]["egressGateway"]["nodeSelector"]["matchLabels"][HOSTNAME],
            "h-n2"
        );

        cluster.cache.policies.set(policies::own_name(address), read(written));
        cluster.cache.assignments.insert(address, before);
        cluster.cx.leading = true;
        assert_eq!(reconcile(&cluster.cache, &mut cluster.cx, address), None);
    }

    #[test]
    fn the_policy_goes_once_every_node_has_its_own_rules_and_a_users_of_its_name_stays() {
        let address = "192.0.2.51".parse().unwrap();
        let mut cluster = cluster("192.0.2.51", json!({"holder": "n1"}));
        create(&mut cluster, address);
        cluster.cache.cilium_config = read(json!({}));
        for node in ["n1", "n2", "n3", "n4"] {
            assert_eq!(reconcile(&cluster.cache, &mut cluster.cx, address), None);
            cluster.report(node).tunnel = read(json!({"address": "192.0.2.1", "key": 1}));
            cluster.report(node).egress = read(json!([{"address": address}]));
        }
        let call = reconcile(&cluster.cache, &mut cluster.cx, address).unwrap();
        assert!(matches!(call.verb, Verb::Delete { .. }));
        cluster.cache.policies.set(policies::own_name(address), read(json!({})));
        assert_eq!(reconcile(&cluster.cache, &mut cluster.cx, address), None);
    }
}
