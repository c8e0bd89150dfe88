//! The operator's metrics.

use holdfast_cluster::metric::Metric;
use holdfast_crds::condition::PROTECTED;

use crate::cache::pools::Pool;
use crate::reconcile::assignment::MoveCounts;
use crate::reconcile::context::Context;

pub fn collect(cx: &Context, waiting_services: usize, moves: &MoveCounts) -> Vec<Metric> {
    let cache = &cx.cache;
    let per_pool = |value: &dyn Fn(&Pool) -> f64| -> Vec<_> {
        cache.pools.all.iter().map(|pool| (vec![("pool", pool.name().to_owned())], value(pool))).collect()
    };
    let in_use =
        || cache.assignments.entries().filter_map(|entry| entry.stored.as_ref()).filter(|stored| !stored.spec.freed);
    let ready = in_use().map(|stored| {
        let labels = vec![
            ("address", stored.spec.address.to_string()),
            ("pool", stored.spec.pool.clone()),
            ("purpose", format!("{:?}", stored.spec.purpose)),
            ("holder", stored.reported_holder().unwrap_or_default().into()),
        ];
        (labels, f64::from(stored.is_ready()))
    });
    let mut agents = Vec::new();
    let mut sessions = Vec::new();
    for (node, info) in cache.nodes.registered() {
        agents.push((vec![("node", node.to_owned())], f64::from(!info.is_silent())));
        for peering in info.report.iter().flat_map(|report| &report.peerings) {
            sessions.push((
                vec![("node", node.to_owned()), ("peer", peering.peer.clone())],
                f64::from(peering.established),
            ));
        }
    }
    let moves = moves.by_reason().map(|(reason, count)| (vec![("reason", reason.to_string())], count as f64));
    let plain = |value: usize| [(Vec::new(), value as f64)];
    vec![
        Metric::gauge("holdfast_leader", "1 if this replica leads.", plain(cx.leading.into())),
        Metric::gauge(
            "holdfast_pool_used",
            "A pool's addresses that have an assignment.",
            per_pool(&|pool| cache.assignments.by_pool.get(pool.name()).len() as f64),
        ),
        Metric::gauge(
            "holdfast_pool_free",
            "A pool's addresses that Services can still get.",
            per_pool(&|pool| pool.free(&cache.assignments.taken, cache.pasts.get(pool.name())) as f64),
        ),
        Metric::gauge(
            "holdfast_pool_ready",
            "1 if all of a pool can be used.",
            per_pool(&|pool| f64::from(pool.problems.is_empty())),
        ),
        Metric::gauge("holdfast_address_ready", "1 if a node serves the address.", ready),
        Metric::gauge(
            "holdfast_addresses_unprotected",
            "Addresses that no standby can take over quickly.",
            plain(in_use().filter(|stored| stored.condition(PROTECTED).is_some()).count()),
        ),
        Metric::gauge(
            "holdfast_services_waiting",
            "Services that lack an address that they asked for. Only the leader counts.",
            plain(waiting_services),
        ),
        Metric::gauge("holdfast_agent_alive", "1 while a node's agent renews its Lease.", agents),
        Metric::gauge("holdfast_bgp_established", "1 if a node reports its session with a router as up.", sessions),
        Metric::counter("holdfast_moves", "Changes of holder that this replica has written.", moves),
    ]
}
