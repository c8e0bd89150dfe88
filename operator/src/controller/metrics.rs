//! The operator's metrics.

use holdfast_cluster::metric::{Labels, Metric, service_labels};
use holdfast_crds::condition::{self, PROTECTED};
use holdfast_crds::names::SERVICE_CONDITION;
use holdfast_crds::{Condition, Reason, VipAssignment};
use k8s_openapi::jiff::Timestamp;

use crate::cache::Cache;
use crate::cache::pools::Pool;
use crate::cache::space::Space;
use crate::reconcile::assignment::MoveCounts;
use crate::reconcile::context::Context;

const RECENT_MILLIS: i64 = 10 * 60 * 1000;

fn recent_takeovers(cx: &Context, stored: &VipAssignment) -> usize {
    use Reason::{BriefSilence, LinkSilent, NoCarrier, NodeDown, StandIn};
    let moves = stored.status.iter().flat_map(|status| &status.moves);
    let takeovers = moves.filter(|entry| {
        matches!(
            Reason::named(&entry.cause),
            Some(BriefSilence | LinkSilent | NoCarrier | NodeDown | StandIn)
        )
    });
    let dates = takeovers.filter_map(|entry| entry.time.parse::<Timestamp>().ok());
    dates
        .filter(|date| cx.calendar.unix_millis(cx.now) - date.as_millisecond() < RECENT_MILLIS)
        .count()
}

/// One sample for each condition that is false, so that an alert can give its reason.
fn problems<'a>(
    subject: Labels,
    conditions: impl IntoIterator<Item = &'a Condition>,
) -> impl Iterator<Item = (Labels, f64)> {
    conditions.into_iter().filter(|said| !said.is_true()).map(move |said| {
        let labels = [("condition", said.kind.clone()), ("reason", said.reason.clone())];
        ([&subject[..], &labels].concat(), 1.0)
    })
}

pub fn collect(
    cache: &Cache,
    cx: &Context,
    waiting_services: usize,
    moves: &MoveCounts,
) -> Vec<Metric> {
    let per_pool = |value: &dyn Fn(&Pool) -> f64| -> Vec<_> {
        cache
            .pools
            .all
            .iter()
            .map(|pool| (vec![("pool", pool.name().to_owned())], value(pool)))
            .collect()
    };
    let in_use = || {
        cache
            .assignments
            .values()
            .filter(|stored| !stored.spec.freed && !stored.spec.purpose.properties().is_borrowed)
    };
    let ready = in_use().map(|stored| {
        let labels = vec![
            ("address", stored.spec.address.to_string()),
            ("pool", stored.spec.pool.clone()),
            ("purpose", format!("{:?}", stored.spec.purpose)),
            ("holder", stored.reported_holder().unwrap_or_default().into()),
        ];
        ([labels, service_labels(stored.spec.services())].concat(), f64::from(stored.is_ready()))
    });
    let takeovers = in_use()
        .map(|stored| (stored, recent_takeovers(cx, stored)))
        .filter(|(_, count)| *count > 0);
    let takeovers = takeovers.map(|(stored, count)| {
        (
            [
                vec![("address", stored.spec.address.to_string())],
                service_labels(stored.spec.services()),
            ]
            .concat(),
            count as f64,
        )
    });
    let services = cache.services.keys().filter_map(|key| {
        let ready = condition::find(&cache.our_service(key)?.status.conditions, SERVICE_CONDITION)?;
        Some((service_labels(std::slice::from_ref(key)), f64::from(ready.is_true())))
    });
    let address_problems = in_use().flat_map(|stored| {
        let spec = &stored.spec;
        let subject = vec![("address", spec.address.to_string()), ("pool", spec.pool.clone())];
        let conditions = stored.status.iter().flat_map(|status| &status.conditions);
        problems([subject, service_labels(spec.services())].concat(), conditions)
    });
    let service_problems = cache.services.keys().flat_map(|key| {
        let ready = cache
            .our_service(key)
            .and_then(|service| condition::find(&service.status.conditions, SERVICE_CONDITION));
        problems(service_labels(std::slice::from_ref(key)), ready)
    });
    let pool_problems = cache.pools.all.iter().flat_map(|pool| {
        let conditions = pool.object.status.iter().flat_map(|status| &status.conditions);
        problems(vec![("pool", pool.name().to_owned())], conditions)
    });
    let free = |pool: &Pool| cx.histories.free_in(pool, &cx.plans.taken);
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
    let moves = moves
        .by_reason()
        .map(|(reason, count)| (vec![("reason", reason.to_string())], count as f64));
    let plain = |value: usize| [(Vec::new(), value as f64)];
    vec![
        Metric::gauge("holdfast_leader", "1 if this replica leads.", plain(cx.leading.into())),
        Metric::gauge(
            "holdfast_pool_used",
            "A pool's addresses that have an assignment.",
            per_pool(&|pool| cx.plans.by_pool.get(pool.name()).len() as f64),
        ),
        Metric::gauge(
            "holdfast_pool_size",
            "A pool's addresses for Services, used or free.",
            per_pool(&|pool| pool.free(&Space::default(), std::iter::empty()) as f64),
        ),
        Metric::gauge(
            "holdfast_pool_free",
            "A pool's addresses that Services can still get.",
            per_pool(&|pool| free(pool) as f64),
        ),
        Metric::gauge(
            "holdfast_pool_full",
            "1 if a pool has addresses for Services, and none of them is free.",
            per_pool(&|pool| f64::from(free(pool) == 0 && pool.unasked.count(false) > 0)),
        ),
        Metric::gauge(
            "holdfast_pool_ready",
            "1 if all of a pool can be used.",
            per_pool(&|pool| f64::from(pool.problems.is_empty())),
        ),
        Metric::gauge(
            "holdfast_address_ready",
            "1 if a client would be served at the address.",
            ready,
        ),
        Metric::gauge(
            "holdfast_service_ready",
            "1 if a client would be served at each of a Service's addresses.",
            services,
        ),
        Metric::gauge(
            "holdfast_address_problem",
            "1 for each of an address's conditions that is false.",
            address_problems,
        ),
        Metric::gauge(
            "holdfast_service_problem",
            "1 while a Service is not served.",
            service_problems,
        ),
        Metric::gauge(
            "holdfast_pool_problem",
            "1 while part of a pool cannot be used.",
            pool_problems,
        ),
        Metric::gauge(
            "holdfast_address_recent_takeovers",
            "An address's takeovers in the last ten minutes, if it has had any.",
            takeovers,
        ),
        Metric::gauge(
            "holdfast_moves_held",
            "1 while moves are held, because many nodes look unhealthy at once.",
            plain(cx.health.hold_ends(cx.now).is_some().into()),
        ),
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
        Metric::gauge(
            "holdfast_bgp_established",
            "1 if a node reports its session with a router as up.",
            sessions,
        ),
        Metric::counter(
            "holdfast_moves",
            "Changes of holder that this replica has written.",
            moves,
        ),
    ]
}
