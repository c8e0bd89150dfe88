//! Which former holders go on serving their connections, and for how long, and with which source
//! ports.

use holdfast_crds::connections::{Drain, MOST_DRAINS};

use holdfast_crds::{Problem, Reason, VipAssignment, VipAssignmentSpec};
use k8s_openapi::jiff::Timestamp;

use crate::cache::Cache;
use crate::cilium::datapath;
use crate::reconcile::context::Context;
use crate::reconcile::queue::Key;

/// The ranges from this one on are too small for a holder to keep when nothing needs it to.
const FIRST_SMALL_RANGE: u8 = 2;

/// Brings `spec.draining` and the holder's range of ports up to date, for the write that turns
/// `stored` into `spec`. `why` is the reason for a move.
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
    let is_failover = matches!(why, Some(Reason::StandIn | Reason::LinkDown));
    if !is_failover && stored.is_announced() {
        let until = cx.calendar.seconds(cx.now + timeout);
        let mut leaving: Vec<_> = stored
            .spec
            .carrying()
            .filter(|node| spec.carrying().all(|stays| stays != *node))
            .collect();
        leaving.sort();
        leaving.dedup();
        drains.extend(leaving.into_iter().map(|node| Drain {
            node: node.clone(),
            id: now,
            until: until.clone(),
            port_range: port_range(&stored.spec),
        }));
    }
    for drain in &stored.spec.draining {
        // A node that gets the address back stays in the chain until it has announced that. Clients
        // are still sending to the node before it.
        let is_back = stored.spec.serving().any(|node| *node == drain.node)
            && (spec.is_multipath() || stored.reported_holder() == Some(&drain.node));
        let shares = spec.sharing().any(|node| *node == drain.node);
        if !is_back
            && !shares
            && stored.flows_left(drain) != Some(0)
            && drains.iter().all(|new| new.node != drain.node)
        {
            drains.push(drain.clone());
        }
    }
    drains.retain(|drain| {
        let is_there = cache.nodes.get(&drain.node).is_some_and(|info| {
            info.node.is_some() && (!info.is_silent() || still_answers(cache, spec, &drain.node))
        });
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
    allocate_port_range(&stored.spec, spec, is_failover);
}

/// Whether a node whose Lease has run out may only have lost the API. Its kernel then goes on serving
/// its connections.
fn still_answers(cache: &Cache, spec: &VipAssignmentSpec, node: &str) -> bool {
    let mut reports =
        spec.serving().filter_map(|serving| cache.nodes.get(serving)?.report.as_ref());
    reports.all(|report| {
        let avoided = report.avoided_nodes.iter().map(|avoided| &avoided.node);
        let unreached = report.unreached_nodes.iter().map(|unreached| &unreached.node);
        let mut missed =
            avoided.chain(unreached).chain(&report.silent_nodes).chain(&report.echo_blocked);
        missed.all(|silent| silent != node)
    })
}

fn port_range(spec: &VipAssignmentSpec) -> u8 {
    spec.settings.egress.as_ref().map_or(0, |selection| selection.port_range)
}

/// Gives the holder a range that no other node's drain has.
fn allocate_port_range(
    before: &VipAssignmentSpec,
    spec: &mut VipAssignmentSpec,
    is_failover: bool,
) {
    let Some(selection) = &mut spec.settings.egress else { return };
    let drains = &mut spec.draining;
    let is_holders = |drain: &Drain| spec.holder.as_ref() == Some(&drain.node);
    let mut range = port_range(before);
    if is_failover {
        // A holder that had just got the address back may still have its drain. The node that
        // stands in for it uses that range already.
        drains.retain(|drain| is_holders(drain) || drain.port_range != range);
    }
    let is_free = |range| drains.iter().all(|drain| is_holders(drain) || drain.port_range != range);
    let is_handed_over = !is_failover
        && before.holder != spec.holder
        && before.holder.as_ref().is_none_or(|old| drains.iter().any(|drain| drain.node == *old));
    if is_handed_over || !is_free(range) {
        let own = drains.iter().find(|drain| is_holders(drain)).map(|drain| drain.port_range);
        let mut candidates = own.into_iter().chain(0..=MOST_DRAINS as u8);
        // There is one range more than there can be drains.
        range = candidates.find(|range| is_free(*range)).unwrap_or(range);
    } else if drains.is_empty() && range >= FIRST_SMALL_RANGE {
        range = 0;
    }
    selection.port_range = range;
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
    if datapath::ends_connections(cache, spec) {
        return Some(Reason::NotDrainable.because(
            "a move ends its connections, because Cilium takes their packets before Holdfast can pass them to the old holder",
        ));
    }
    for node in spec.planned() {
        let report = cache.nodes.get(node).and_then(|info| info.report.as_ref());
        if let Some(cause) = report.and_then(|report| report.cannot_pass(spec.address.family())) {
            return Some(
                Reason::NotDrainable
                    .because(format!("a move may end its connections, because on {node} {cause}")),
            );
        }
    }
    // A pool that fills a routing table may have no `bgp` section.
    let other_cure =
        if spec.settings.announce().table().is_some() { "" } else { ", or set bgp.singleActive" };
    spec.is_multipath().then(|| {
        Reason::NotDrainable.because(format!(
            "a change of its nodes may end connections, because routers then send some of them to other nodes: switch on resilient hashing there{other_cure}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use holdfast_crds::Purpose;
    use holdfast_crds::egress::PORT_RANGES;
    use serde_json::{Value, json};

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
        let cases: [(Edit, &str, Option<Reason>, &[&str]); 14] = [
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
            (|cluster, _, _| cluster.node("n3").liveness = Liveness::Silent, "n1", None, &["n3"]),
            (
                |cluster, _, _| {
                    cluster.node("n3").liveness = Liveness::Silent;
                    cluster.node("n1").report.as_mut().unwrap().avoided_nodes =
                        read(json!([{"node": "n3", "cause": "Silent"}]));
                },
                "n1",
                None,
                &[],
            ),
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

    /// The holder, its range, and each draining node with its range.
    type Ranges<'a> = (Option<&'a str>, u8, &'a [(&'a str, u8)]);

    fn selecting(purpose: Purpose, settings: &Value, ranges: Ranges) -> VipAssignmentSpec {
        let (holder, range, drains) = ranges;
        let mut spec = fixture::spec("192.0.2.64", purpose, "n1", &["n4"]);
        spec.holder = holder.map(String::from);
        spec.settings = read(settings.clone());
        spec.settings.egress = read(json!({"portRange": range}));
        for &(node, port_range) in drains {
            let until = "1970-01-01T01:00:00Z".into();
            spec.draining.push(Drain { node: node.into(), id: 7, until, port_range });
        }
        spec
    }

    /// The plan after a write that makes `holder` the holder. The node n4 has reported last.
    fn moved(
        cluster: &mut Cluster,
        before: VipAssignmentSpec,
        holder: Option<&str>,
        why: Option<Reason>,
    ) -> VipAssignmentSpec {
        let mut spec = VipAssignmentSpec { holder: holder.map(String::from), ..before.clone() };
        let status = json!({"holder": "n4", "conditions": [{"type": "Ready", "status": "True"}]});
        update(&cluster.cache, &mut cluster.cx, &fixture::stored(before, status), &mut spec, why);
        spec
    }

    #[test]
    fn a_drain_keeps_its_range_of_ports_and_the_holder_gets_another() {
        const N1: Option<&str> = Some("n1");
        const N2: Option<&str> = Some("n2");
        let asked = Some(Reason::Requested);
        let stand_in = Some(Reason::StandIn);
        let cases: [(Ranges, Option<Reason>, Ranges); 16] = [
            ((N1, 0, &[]), asked, (N2, 1, &[("n1", 0)])),
            ((N1, 1, &[]), asked, (N2, 0, &[("n1", 1)])),
            ((N1, 1, &[("n3", 0)]), asked, (N2, 2, &[("n1", 1), ("n3", 0)])),
            // The address comes back to a node that drains it.
            ((N1, 1, &[("n2", 3)]), asked, (N2, 3, &[("n1", 1), ("n2", 3)])),
            ((N2, 3, &[("n2", 3)]), None, (N2, 3, &[("n2", 3)])),
            // A failover keeps the range.
            ((N1, 1, &[]), stand_in, (N2, 1, &[])),
            ((N1, 2, &[("n2", 0)]), stand_in, (N2, 2, &[("n2", 0)])),
            ((N1, 2, &[("n3", 1)]), Some(Reason::LinkDown), (N2, 2, &[("n3", 1)])),
            ((Some("gone"), 2, &[("n2", 0)]), Some(Reason::NodeGone), (N2, 2, &[("n2", 0)])),
            ((N1, 0, &[("n3", 1), ("n1", 0)]), stand_in, (N2, 0, &[("n3", 1)])),
            // Only a small range is given up after the last drain.
            ((N1, 1, &[]), None, (N1, 1, &[])),
            ((N1, 2, &[("gone", 0)]), None, (N1, 0, &[])),
            // The address has no holder for a while.
            ((N1, 0, &[]), Some(Reason::NodeIneligible), (None, 1, &[("n1", 0)])),
            ((None, 1, &[("n1", 0)]), Some(Reason::Allocated), (N1, 0, &[("n1", 0)])),
            // The drains are older than the selection, or than ranges.
            ((N1, 0, &[("n3", 0)]), None, (N1, 1, &[("n3", 0)])),
            ((N1, 1, &[("n2", 0), ("n3", 0)]), asked, (N2, 2, &[("n1", 1), ("n2", 0), ("n3", 0)])),
        ];
        let single = json!({"singleActive": true});
        for (purpose, settings) in [
            (Purpose::Egress, json!({})),
            (Purpose::Egress, json!({"bgp": single})),
            (Purpose::Egress, json!({"bgp": single, "announcers": ["RoutingTable"]})),
            (Purpose::Service, json!({})),
            (Purpose::Service, json!({"bgp": single})),
        ] {
            for case @ (before, why, after) in cases {
                let before = selecting(purpose, &settings, before);
                let spec = moved(&mut Cluster::new(), before, after.0, why);
                let drains = spec.draining.iter().map(|drain| (&*drain.node, drain.port_range));
                let drains: Vec<_> = drains.collect();
                assert_eq!((after.0, port_range(&spec), &drains[..]), after, "{case:?} {settings}");
            }
        }
    }

    #[test]
    fn a_range_is_left_however_many_nodes_drain() {
        let mut cluster = Cluster::new();
        let mut spec = selecting(Purpose::Egress, &json!({}), (Some("n1"), 0, &[]));
        for number in 0..3 * MOST_DRAINS {
            let node = format!("m{number}");
            cluster.cache.nodes.entry(&node, fixture::NOW).node = Some(Default::default());
            spec = moved(&mut cluster, spec, Some(&node), Some(Reason::Requested));
            let ranges = spec.draining.iter().map(|drain| drain.port_range);
            let ranges: BTreeSet<_> = ranges.chain([port_range(&spec)]).collect();
            assert_eq!(ranges.len(), (number + 2).min(PORT_RANGES.len()));
            assert!(ranges.iter().all(|range| usize::from(*range) < PORT_RANGES.len()));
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
