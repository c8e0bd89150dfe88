//! What the operator asks of a node's agent, in the status of its VipNode: first DHCP leases, and probes ahead of need.

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_crds::dhcp::MOST_REQUESTS;
use holdfast_crds::pool::Mode;
use holdfast_crds::report::{MOST_SPARES, Spare, VipNodeStatus};
use holdfast_crds::{Family, Purpose, VipAssignmentSpec};

use super::context::Context;
use super::queue::{Key, Priority};
use super::settings;
use crate::cache::pools::Pool;
use crate::ipam;
use crate::schedule::Constraints;

fn probes_ahead(pool: &Pool) -> bool {
    let spec = pool.spec();
    spec.probe_ahead.unwrap_or(spec.arp_rate_limit.is_none())
        && spec.mode.unwrap_or_default() == Mode::Layer2
        && spec.auto_assign != Some(false)
        && spec.vlan.is_none()
        && !spec.addresses.is_empty()
        && !pool.frozen
}

/// Chooses the pool's next free addresses, each with the node that would get it. If another node does, that one probes when
/// the time comes.
pub fn choose_spares(cx: &mut Context, name: &str) {
    let cache = &cx.cache;
    let mut first_pools =
        cache.pools.all.iter().filter(|pool| probes_ahead(pool)).take(MOST_SPARES / Family::ALL.len());
    let pool = first_pools.find(|pool| pool.name() == name);
    let spare = |family| {
        // Only a ping finds a host behind a router, so such an address is left to its first claim.
        let address =
            ipam::first_free(cache, pool?, family).filter(|address| cache.pools.topology.subnets.contains(*address))?;
        let mut spec = VipAssignmentSpec::unplaced(address, name, Purpose::Service);
        settings::refresh(cache, &mut spec);
        let node = Constraints::of(cache, &spec, cx.now)?.best_holder()?.to_owned();
        Some((node, Spare { address, interface: spec.settings.interface }))
    };
    let spares: Vec<_> = Family::ALL.into_iter().filter_map(spare).collect();
    let old = cx.cache.spares.remove(name).unwrap_or_default();
    for (node, _) in old.iter().chain(&spares).filter(|_| old != spares) {
        cx.queue.push(Key::Requests(node.clone()), Priority::Low);
    }
    if !spares.is_empty() {
        cx.cache.spares.insert(name.into(), spares);
    }
}

pub fn reconcile(cx: &Context, node: &str) -> Option<Call> {
    let info = cx.cache.nodes.get(node).filter(|info| info.report.is_some())?;
    let asked = cx.cache.leases.values().filter(|asked| asked.node == node);
    // An agent that does not heed transfers knows no spares either, and its definition may have no status.
    let is_recent = info.report.iter().any(|report| report.heeds_handovers);
    let spares = cx.cache.spares.values().flatten().filter(|(prober, _)| prober == node && is_recent);
    let wanted = VipNodeStatus {
        lease_requests: asked.map(|asked| asked.request.clone()).take(MOST_REQUESTS).collect(),
        spares: spares.map(|(_, spare)| spare.clone()).take(MOST_SPARES).collect(),
    };
    (wanted != info.requests).then(|| Kind::Report.named(node).patch_status_at("", difference(&info.requests, &wanted)))
}
