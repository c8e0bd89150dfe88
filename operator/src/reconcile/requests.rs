//! What the operator asks of a node's agent, in the status of its VipNode: first DHCP leases,
//! probes ahead of need, and how soon to avoid a silent node.

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_crds::dhcp::MOST_REQUESTS;

use holdfast_crds::report::{MOST_SPARES, VipNodeStatus};

use holdfast_crds::timing::Failover;

use super::context::Context;
use crate::cache::Cache;

pub fn reconcile(cache: &Cache, cx: &Context, node: &str) -> Option<Call> {
    let info = cache.nodes.get(node).filter(|info| info.report.is_some())?;
    let asked = cx.dhcp.all().map(|(_, asked)| asked).filter(|asked| asked.node == node);
    let timers = cache.pools.all.iter().map(|pool| pool.spec().failover.unwrap_or_default());
    let shortest = timers.map(|failover| failover.timeout).min_by_key(|timeout| timeout.0);
    let wanted = VipNodeStatus {
        lease_requests: asked.map(|asked| asked.request.clone()).take(MOST_REQUESTS).collect(),
        spares: cx.probe_ahead.of_node(node).take(MOST_SPARES).cloned().collect(),
        silence_timeout: shortest.filter(|timeout| *timeout != Failover::default().timeout),
    };
    (wanted != info.requests)
        .then(|| Kind::Report.named(node).patch_status_at("", difference(&info.requests, &wanted)))
}
