use holdfast_cluster::call::Verb;
use holdfast_cluster::view::Service;
use holdfast_crds::{Address, Purpose, VipAssignmentSpec};
use serde_json::{Value, json};

use super::{CLAIM, MOST_REWRITES, ServiceReconciler, dismiss};
use crate::fixture::{self, Cluster, read};

const KEY: &str = "default/web";
const FIRST: &str = "192.0.2.64";

fn first() -> Address {
    FIRST.parse().unwrap()
}

fn web(status: Value) -> Service {
    read(
        json!({"metadata": {"namespace": "default", "name": "web"}, "spec": {"type": "LoadBalancer"}, "status": status}),
    )
}

fn lan() -> Cluster {
    Cluster::new()
        .with_pool("lan", json!({"addresses": [FIRST, "192.0.2.65"]}))
        .with_service(web(json!({})), &[])
}

/// The Service owns the first address, and its holder has reported this reason.
fn reported(reason: &str) -> Cluster {
    let spec = VipAssignmentSpec {
        owners: vec![KEY.into()],
        ..fixture::spec(FIRST, Purpose::Service, "n1", &[])
    };
    let ready = json!({"type": "Ready", "status": if reason == "Serving" { "True" } else { "False" }, "reason": reason});
    lan().with_stored(
        spec,
        json!({"holder": "n1", "conditions": [ready], "conflictingMac": "02:00:00:00:00:99"}),
    )
}

#[test]
fn an_address_is_published_once_a_node_has_it_and_a_claim_is_reported_only_when_it_is_slow() {
    // Each case has whether the first pass writes, and the published address and the reason after
    // the wait for a claim.
    for (cluster, writes_at_once, published, reason) in [
        (lan(), false, None, "Claiming"),
        (reported("Serving"), true, Some(FIRST), "Serving"),
        (reported("NoEndpoint"), true, Some(FIRST), "NoEndpoint"),
        (reported("NoCarrier"), true, None, "NoCarrier"),
        (Cluster::new().with_service(web(json!({})), &[]), true, None, "NoPool"),
    ] {
        let Cluster { cache, mut cx } = cluster;
        let mut services = ServiceReconciler::default();
        assert_eq!(services.reconcile(&cache, &mut cx, KEY).is_some(), writes_at_once, "{reason}");
        cx.now += CLAIM;
        let call = services.reconcile(&cache, &mut cx, KEY).unwrap();
        let status = &fixture::patch(&call)["status"];
        assert_eq!(status["loadBalancer"]["ingress"][0]["ip"].as_str(), published, "{reason}");
        assert_eq!(status["conditions"][0]["reason"], reason);
        assert_eq!(cx.plans.by_service.contains(KEY), reason != "NoPool");
        assert_eq!(services.waiting.services.contains(KEY), reason == "NoPool");
    }
}

#[test]
fn an_address_that_another_host_has_is_exchanged_and_recorded_with_that_hosts_mac() {
    let Cluster { cache, mut cx } = reported("AddressInUse");
    ServiceReconciler::default().reconcile(&cache, &mut cx, KEY);
    assert_eq!(json!(Vec::from_iter(cx.plans.by_service.get(KEY))), json!(["192.0.2.65"]));
    let conflict = cx.histories.of(cache.pools.get("lan").unwrap()).conflict(first()).unwrap();
    assert_eq!(json!(conflict.entry.mac), "02:00:00:00:00:99");
}

#[test]
fn an_address_is_freed_only_after_a_fresh_read_and_with_the_status_cleared() {
    let ours = json!({"conditions": [{"type": "holdfast.dev/Ready", "status": "True"}]});
    for (fresh, is_freed) in [(None, true), (Some(web(json!({}))), true), (Some(web(ours)), false)]
    {
        let Cluster { mut cache, mut cx } = reported("Serving");
        cache.services.set(KEY, None);
        assert_eq!(
            ServiceReconciler::default().reconcile(&cache, &mut cx, KEY).unwrap().verb,
            Verb::Get
        );
        assert!(cx.plans.by_service.contains(KEY));
        assert_eq!(dismiss(&cache, &mut cx, KEY, fresh).is_none(), is_freed);
        assert_eq!(cx.plans.get(first()).unwrap().owners.is_empty(), is_freed);
    }
}

#[test]
fn a_status_that_another_controller_keeps_undoing_is_left_alone() {
    let Cluster { cache, mut cx } = reported("Serving");
    let mut services = ServiceReconciler::default();
    for writes in 0..=MOST_REWRITES {
        assert_eq!(services.reconcile(&cache, &mut cx, KEY).is_some(), writes < MOST_REWRITES);
        services.written(KEY, &web(json!({"loadBalancer": {"ingress": [{"ip": FIRST}]}})), cx.now);
    }
}

#[test]
fn one_agent_is_asked_for_a_lease_and_another_when_its_time_is_up() {
    let Cluster { cache, mut cx } = Cluster::new()
        .with_pool("lan", json!({"dhcp": {}, "interface": "eth0"}))
        .with_service(web(json!({})), &[]);
    let mut services = ServiceReconciler::default();
    let mut asked = Vec::new();
    for seconds in [0, 9, 1] {
        cx.now += std::time::Duration::from_secs(seconds);
        services.reconcile(&cache, &mut cx, KEY);
        asked.extend(cx.dhcp.all().map(|(_, asked)| asked.node.clone()));
    }
    assert!(asked.len() == 3 && asked[0] == asked[1] && asked[1] != asked[2], "{asked:?}");
}
