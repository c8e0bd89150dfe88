//! Evens out the addresses of pools with `rebalance: true`, one move at a time.

use holdfast_crds::{Reason, VipAssignmentSpec};

use super::assignment::AssignmentReconciler;
use super::context::Context;
use super::queue::Key;
use super::triggers::REBALANCE_PAUSE;
use crate::cache::Cache;
use crate::schedule::Constraints;

/// What a move gains: first in the weight of preferred nodes, and then in evenness.
type Gain = (i32, isize);

/// Begins the one move that gains most, in a pool whose addresses have all come to rest.
pub fn reconcile(cache: &Cache, cx: &mut Context, assignments: &mut AssignmentReconciler) {
    // A node that keeps failing gets nothing back until its wait is over.
    if let Some(end) = cx.health.next_wait_ends(cx.now) {
        cx.queue.push_at(Key::Rebalance, end);
    }
    let mut look_again = false;
    let mut best = None;
    for pool in cache.pools.all.iter().filter(|pool| pool.spec().rebalance == Some(true)) {
        let specs = cx.plans.by_pool.get(pool.name()).filter_map(|address| cx.plans.get(*address));
        let specs: Vec<_> = specs
            .filter(|spec| spec.holder.is_some() && !spec.purpose.properties().is_borrowed)
            .collect();
        if specs.iter().any(|spec| is_in_motion(cache, spec, assignments)) {
            look_again = true;
            continue;
        }
        for spec in specs {
            if let Some((gain, node)) = better_holder(cache, cx, spec)
                && best.as_ref().is_none_or(|(most, _, _)| gain > *most)
            {
                best = Some((gain, spec.address, node.to_owned()));
            }
        }
    }
    if look_again || best.is_some() {
        cx.queue_after(Key::Rebalance, REBALANCE_PAUSE);
    }
    if let Some((_, address, node)) = best {
        assignments.begin_move(cx, address, node, Reason::Rebalanced);
    }
}

fn is_in_motion(
    cache: &Cache,
    spec: &VipAssignmentSpec,
    assignments: &AssignmentReconciler,
) -> bool {
    assignments.is_about_to_move(spec.address)
        || cache
            .stored(spec.address)
            .is_some_and(|stored| stored.is_announced() && stored.agreed_holder().is_none())
}

fn better_holder<'a>(
    cache: &'a Cache,
    cx: &'a Context,
    spec: &'a VipAssignmentSpec,
) -> Option<(Gain, &'a str)> {
    // The operator cannot tell which other node's API server is ready.
    if spec.freed || spec.purpose.properties().health_gated {
        return None;
    }
    let constraints = Constraints::of(cache, &cx.plans, &cx.health, spec, cx.now)?;
    let holder = spec.holder.as_ref()?;
    let other = constraints
        .best_holder()
        .filter(|node| !constraints.is_doubtful(node) && !constraints.are_apart(holder, node))?;
    if constraints.holds_place_of(holder) {
        return None;
    }
    let held = |node: &str| cx.plans.load(node).held;
    let gain = (
        constraints.weight(other) - constraints.weight(holder),
        held(holder) - held(other) - constraints.group_size(),
    );
    (gain > (0, 0)).then_some((gain, other))
}
