//! The bookkeeping in an assignment's spec: its term, its former nodes and its labels.

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_cluster::time::Time;
use holdfast_crds::assignment::MOST_PREVIOUS;
use holdfast_crds::names::PLAN_PREFIX;
use holdfast_crds::timing::AGENT_LEASE;
use holdfast_crds::{Address, VipAssignment, VipAssignmentSpec};
use serde_json::{Map, Value, json};

use crate::cache::Cache;
use crate::cache::nodes::Liveness;
use crate::reconcile::context::Context;

/// Terms follow the calendar where they can, so that they go on rising when an address is freed and
/// given out again.
pub fn next_term(cx: &Context, spec: &VipAssignmentSpec) -> i64 {
    spec.term.saturating_add(1).max(cx.calendar.unix_millis(cx.now))
}

/// Sets `spec.previous`. A node that leaves the plan stays in that list, and so goes on watching
/// the assignment, until it has certainly seen that it left. `node_left` is when a node last did.
pub fn list_former_nodes(
    cache: &Cache,
    cx: &Context,
    before: &VipAssignmentSpec,
    spec: &mut VipAssignmentSpec,
    node_left: &mut Time,
) {
    let is_recent = cx.now < *node_left + AGENT_LEASE;
    let may_not_know = |node: &&String| {
        cache.nodes.get(node).is_some_and(|info| {
            info.node.is_some() && (is_recent || info.liveness != Liveness::Alive)
        })
    };
    let mut previous = Vec::new();
    let draining = spec.draining.iter().map(|drain| &drain.node);
    for node in before
        .holder
        .iter()
        .chain(draining)
        .chain(before.previous.iter().filter(may_not_know))
        .chain(&before.standbys)
    {
        if !spec.planned().chain(&previous).any(|known| known == node)
            && previous.len() < MOST_PREVIOUS
        {
            previous.push(node.clone());
        }
    }
    if previous.iter().any(|node| !before.previous.contains(node)) {
        *node_left = cx.now;
    }
    spec.previous = previous;
}

/// The nodes that may still have a freed address that is now given out again. A virtual machine
/// whose clock has stood still wakes with all of its addresses. The new holder monitors these
/// nodes, and so notices that.
pub fn possible_sleepers(cache: &Cache, cx: &Context, address: Address) -> Vec<String> {
    let history = cache.pools.listing(address).map(|pool| cx.histories.of(pool));
    if history.is_none_or(|history| history.place_among_freed(address).is_none()) {
        return Vec::new();
    }
    let silent = cache
        .nodes
        .registered()
        .filter(|(_, info)| info.liveness != Liveness::Alive && info.report.is_some());
    silent.map(|(name, _)| name.to_owned()).take(MOST_PREVIOUS).collect()
}

/// Whether every node that may have a freed address has let go of it, has left the cluster or has
/// long been silent.
pub fn is_released(cache: &Cache, stored: &VipAssignment) -> bool {
    stored.spec.planned().chain(&stored.spec.previous).all(|node| {
        let acknowledged =
            stored.status.as_ref().is_some_and(|status| status.released_by.contains(node));
        acknowledged
            || cache.nodes.get(node).is_none_or(|info| {
                info.liveness == Liveness::LongSilent
                    || (info.node.is_none() && info.liveness != Liveness::Alive)
            })
    })
}

/// The write that gives the assignment this spec, and the labels by which its nodes' agents select
/// it.
pub fn write(stored: &VipAssignment, spec: &VipAssignmentSpec) -> Option<Call> {
    let present = stored.metadata.labels.clone().unwrap_or_default();
    let wanted = spec.plan_labels();
    let mut labels = Map::new();
    for label in present
        .keys()
        .filter(|label| label.starts_with(PLAN_PREFIX) && !wanted.contains_key(*label))
    {
        labels.insert(label.clone(), Value::Null);
    }
    for label in wanted.keys().filter(|label| !present.contains_key(*label)) {
        labels.insert(label.clone(), "".into());
    }
    if stored.spec == *spec && labels.is_empty() {
        return None;
    }
    let patch = json!({"metadata": {"labels": labels}, "spec": difference(&stored.spec, spec)});
    Some(Kind::Assignment.named(stored.name()).patch_at(stored.version(), patch))
}
