//! Which former holders go on serving their connections, and for how long.

use holdfast_crds::connections::{Drain, MOST_DRAINS};

use holdfast_crds::{Problem, Reason, VipAssignment, VipAssignmentSpec};
use k8s_openapi::jiff::Timestamp;

use crate::cache::Cache;
use crate::cilium::{self, Traffic};
use crate::reconcile::context::Context;
use crate::reconcile::queue::Key;

/// Brings `spec.draining` up to date, for the write that turns `stored` into `spec`. `why` is the
/// reason for a move.
pub fn update(
    cache: &Cache,
    cx: &mut Context,
    stored: &VipAssignment,
    spec: &mut VipAssignmentSpec,
    why: Option<Reason>,
) {
    let timeout = spec.settings.connections.drain_timeout();
    let now = cx.calendar.unix_millis(cx.now);
    let mut drains = Vec::new();
    // After a failure the new holder has long since reset the connections that it does not know.
    if !matches!(why, Some(Reason::StandIn | Reason::LinkDown)) && stored.is_announced() {
        let until = cx.calendar.seconds(cx.now + timeout);
        let leaving =
            stored.spec.serving().filter(|node| spec.serving().all(|stays| stays != *node));
        drains.extend(leaving.map(|node| Drain {
            node: node.clone(),
            id: now,
            until: until.clone(),
        }));
    }
    for drain in &stored.spec.draining {
        // A node that gets the address back stays in the chain until it has announced that. Clients
        // are still sending to the node before it.
        let is_back = stored.spec.serving().any(|node| *node == drain.node)
            && (spec.is_spread() || stored.reported_holder() == Some(&drain.node));
        if !is_back
            && stored.flows_left(drain) != Some(0)
            && drains.iter().all(|new| new.node != drain.node)
        {
            drains.push(drain.clone());
        }
    }
    drains.retain(|drain| {
        let is_there = cache
            .nodes
            .get(&drain.node)
            .is_some_and(|info| info.node.is_some() && !info.is_silent());
        is_there && !timeout.is_zero() && now < end_of(drain)
    });
    drains.truncate(MOST_DRAINS);
    if let Some(end) = drains.iter().map(end_of).min() {
        cx.queue_after(
            Key::Address(spec.address),
            std::time::Duration::from_millis(end.abs_diff(now)),
        );
    }
    spec.draining = drains;
}

/// In milliseconds since 1970. A date that cannot be read has passed.
fn end_of(drain: &Drain) -> i64 {
    drain.until.parse::<Timestamp>().map_or(0, |until| until.as_millisecond())
}

/// Why a planned move may end connections, if the pool has not accepted that.
pub fn judge(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    cache.nodes.get(spec.holder.as_ref()?)?.report.as_ref()?;
    if spec.settings.connections.drain_timeout().is_zero() {
        return None;
    }
    if cilium::carries(cache, Traffic::Connections(spec)) {
        return Some(Reason::NotDrainable.because(
            "a move ends its connections, because Cilium takes their packets before Holdfast can pass them to the old holder",
        ));
    }
    // A pool that fills a routing table may have no `bgp` section.
    let other_cure =
        if spec.settings.announce().table().is_some() { "" } else { ", or set bgp.singleActive" };
    spec.is_spread().then(|| {
        Reason::NotDrainable.because(format!(
            "a change of its nodes may end connections, because routers then send some of them to other nodes: switch on resilient hashing there{other_cure}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::json;

    use super::*;
    use crate::cache::nodes::Liveness;
    use crate::fixture::{self, Cluster, read};

    #[test]
    fn a_node_drains_from_a_planned_move_until_it_is_done_gone_out_of_time_or_back() {
        type Edit = fn(&mut Cluster, &mut VipAssignment, &mut VipAssignmentSpec);
        fn counted(stored: &mut VipAssignment, id: i64, flows: u32) {
            stored.status.as_mut().unwrap().draining =
                read(json!({"n3": {"id": id, "flows": flows}}));
        }
        // n1 holds the address and n3 drains it. Each case has the next holder, the reason for a
        // move, and the new list.
        let cases: [(Edit, &str, Option<Reason>, &[&str]); 13] = [
            (|_, _, _| {}, "n1", None, &["n3"]),
            (|_, _, _| {}, "n2", Some(Reason::Requested), &["n1", "n3"]),
            (|_, _, _| {}, "n2", Some(Reason::StandIn), &["n3"]),
            (|_, _, _| {}, "n3", Some(Reason::Cordoned), &["n1", "n3"]),
            (|_, stored, _| stored.spec.draining[0].node = "n1".into(), "n1", None, &[]),
            (|_, stored, _| stored.status = None, "n2", Some(Reason::Requested), &["n3"]),
            (|_, stored, _| counted(stored, 7, 1), "n1", None, &["n3"]),
            (|_, stored, _| counted(stored, 7, 0), "n1", None, &[]),
            (|_, stored, _| counted(stored, 6, 0), "n1", None, &["n3"]),
            (
                |_, stored, _| stored.spec.draining[0].until = "1970-01-01T00:16:40Z".into(),
                "n1",
                None,
                &[],
            ),
            (|cluster, _, _| cluster.node("n3").liveness = Liveness::Silent, "n1", None, &[]),
            (
                |_, _, spec| spec.settings = read(json!({"connections": {"drainTimeout": "0s"}})),
                "n2",
                Some(Reason::Drained),
                &[],
            ),
            (
                |_, stored, spec| {
                    stored.spec.settings = read(json!({"bgp": {}}));
                    spec.settings = stored.spec.settings.clone();
                },
                "n1",
                None,
                &["n2", "n3"],
            ),
        ];
        for (case, (edit, holder, why, expected)) in cases.into_iter().enumerate() {
            let mut cluster = Cluster::new();
            let mut before = fixture::spec("192.0.2.64", Purpose::Service, "n1", &["n2"]);
            before.draining =
                read(json!([{"node": "n3", "id": 7, "until": "1970-01-01T00:16:41Z"}]));
            let status =
                json!({"holder": "n1", "conditions": [{"type": "Ready", "status": "True"}]});
            let mut stored = fixture::stored(before, status);
            let mut spec = fixture::spec("192.0.2.64", Purpose::Service, holder, &[]);
            edit(&mut cluster, &mut stored, &mut spec);
            update(&cluster.cache, &mut cluster.cx, &stored, &mut spec, why);
            assert_eq!(
                spec.draining.iter().map(|drain| &drain.node).collect::<Vec<_>>(),
                expected,
                "case {case}"
            );
        }
    }

    #[test]
    fn single_active_is_offered_as_a_cure_only_where_the_pool_can_have_it() {
        let cluster = Cluster::new();
        for (settings, cure) in [
            (json!({"bgp": {}}), "resilient hashing there, or set bgp.singleActive"),
            (json!({"announcers": ["RoutingTable"]}), "resilient hashing there"),
        ] {
            let mut spec = fixture::spec("192.0.2.64", Purpose::Service, "n1", &["n2"]);
            spec.settings = read(settings);
            let message = judge(&cluster.cache, &spec).unwrap().message;
            assert!(message.ends_with(cure), "{message}");
        }
    }
}
