use holdfast_cluster::call::{Call, Failure, Kind};
use holdfast_crds::{Address, Purpose, VipAssignmentSpec, names};
use serde_json::json;

use super::{NodeReconciler, STALE_AFTER};
use crate::cache::nodes::Liveness;
use crate::fixture::{self, Cluster, NOW, read};

const ADDRESS: &str = "192.0.2.64";
const LABEL: &str = "has-ip.holdfast.dev/192.0.2.64";

fn address() -> Address {
    ADDRESS.parse().unwrap()
}

/// n1 holds the address and has its label, and n2 stands by.
fn cluster(purpose: Purpose, edit: fn(&mut VipAssignmentSpec)) -> Cluster {
    let mut spec = fixture::spec(ADDRESS, purpose, "n1", &["n2"]);
    edit(&mut spec);
    let mut cluster = Cluster::new().with_stored(spec, json!({"holder": "n1"}));
    cluster.label("n1", LABEL, "true");
    cluster
}

fn removes_label(call: &Call) -> bool {
    fixture::patch(call)["metadata"]["labels"] == json!({LABEL: null})
}

#[test]
fn a_label_is_removed_only_after_it_has_looked_stale_to_the_leader_for_a_while() {
    type Edit = fn(&mut VipAssignmentSpec);
    let cases: [(&str, Edit, bool, bool); 5] = [
        ("the holder's", |_| {}, true, false),
        ("a former holder's", |spec| spec.holder = Some("n2".into()), true, true),
        (
            "a former holder's, seen by the other replica",
            |spec| spec.holder = Some("n2".into()),
            false,
            false,
        ),
        ("a freed address's", |spec| spec.freed = true, true, true),
        ("of a pool without labels", |spec| spec.settings.unlabelled = true, true, true),
    ];
    for (case, edit, leading, is_removed) in cases {
        let Cluster { cache, mut cx } = cluster(Purpose::Service, edit);
        let mut nodes = NodeReconciler::default();
        cx.leading = leading;
        assert_eq!(nodes.reconcile(&cache, &mut cx, "n1"), None, "{case}");
        cx.now += STALE_AFTER;
        assert_eq!(
            nodes.reconcile(&cache, &mut cx, "n1").as_ref().map(removes_label),
            is_removed.then_some(true),
            "{case}"
        );
    }
}

#[test]
fn a_fence_is_done_once_the_node_and_a_followed_addresss_cilium_node_have_been_written() {
    let refused = || Some(Failure::Refused("no".into()));
    // Each case has the writes with their failures, and whether the fence is then done.
    for (purpose, writes, is_done) in [
        (Purpose::Service, vec![(Kind::Node, None)], true),
        (Purpose::Service, vec![(Kind::Node, Some(Failure::NotFound))], true),
        (Purpose::Service, vec![(Kind::Node, Some(Failure::Conflict))], false),
        (Purpose::Service, vec![(Kind::Node, refused())], false),
        (Purpose::Egress, vec![(Kind::Node, None)], false),
        (Purpose::Egress, vec![(Kind::Node, None), (Kind::CiliumNode, None)], true),
        (Purpose::Egress, vec![(Kind::Node, None), (Kind::CiliumNode, refused())], true),
    ] {
        let mut cluster = cluster(purpose, |_| {});
        cluster.node("n1").cilium_node = Some(Default::default());
        let Cluster { cache, mut cx } = cluster;
        cx.queue.first.extend(purpose.properties().goes_first.then(address));
        let mut nodes = NodeReconciler::default();
        let stored = cache.stored(address()).unwrap();
        assert!(!nodes.fence(&cache, &mut cx, stored, None));
        for (kind, failure) in &writes {
            let call = nodes.reconcile(&cache, &mut cx, "n1").unwrap();
            assert!(call.target.kind == *kind && removes_label(&call), "{call:?}");
            nodes.answered(&cache, &mut cx, "n1", *kind, failure.as_ref());
        }
        nodes.reconcile(&cache, &mut cx, "n1");
        assert_eq!(nodes.fence(&cache, &mut cx, stored, None), is_done, "{purpose:?} {writes:?}");
        assert_eq!(cx.health.fence_refusal("n1").is_some(), writes[0].1 == refused());
    }
}

#[test]
fn labels_are_transferred_only_to_a_standby_that_has_taken_over_by_the_present_plan() {
    for (purpose, heir, term, is_transferred) in [
        (Purpose::Service, "n2", 0, true),
        (Purpose::Service, "n2", 1, false),
        (Purpose::Service, "n3", 0, false),
        (Purpose::Egress, "n2", 0, false),
    ] {
        let mut cluster = cluster(purpose, |_| {});
        cluster.report(heir).taken_over = read(json!([{"from": "n1", "terms": {ADDRESS: term}}]));
        let Cluster { cache, mut cx } = cluster;
        let mut nodes = NodeReconciler::default();
        let call = nodes.reconcile(&cache, &mut cx, "n1");
        assert_eq!(call.is_some(), is_transferred, "{purpose:?} {heir} {term}");
        let Some(call) = call else { continue };
        assert!(removes_label(&call));
        assert_eq!(fixture::patch(&call)["metadata"]["finalizers"], json!([names::HANDED_OVER]));
        assert_eq!(nodes.reconcile(&cache, &mut cx, heir), None);
        nodes.answered(&cache, &mut cx, "n1", Kind::Node, None);
        let grant = nodes.reconcile(&cache, &mut cx, heir).unwrap();
        assert_eq!(fixture::patch(&grant)["metadata"]["labels"], json!({LABEL: "true"}));
    }
}

#[test]
fn a_node_that_has_left_loses_its_report_then_its_lease_and_is_then_forgotten() {
    for case @ (liveness, has_report, has_lease, deleted, is_forgotten) in [
        (Liveness::Alive, true, true, None, false),
        (Liveness::Silent, true, true, Some(Kind::Report), false),
        (Liveness::Silent, false, true, Some(Kind::Lease), false),
        (Liveness::Silent, false, false, None, true),
    ] {
        let Cluster { mut cache, mut cx } = Cluster::new();
        let info = cache.nodes.entry("gone", NOW);
        info.liveness = liveness;
        info.report_version = has_report.then(|| "1".into());
        info.lease_version = has_lease.then(|| "1".into());
        let call = NodeReconciler::default().reconcile(&cache, &mut cx, "gone");
        assert_eq!(call.map(|call| call.target.kind), deleted, "{case:?}");
        assert_eq!(cache.nodes.remove_if_gone("gone"), is_forgotten, "{case:?}");
    }
}
