//! Evens out the addresses of pools with `rebalance: true`, one move at a time.

use std::time::Duration;

use holdfast_crds::{Reason, VipAssignmentSpec};

use super::assignment::AssignmentReconciler;
use super::context::Context;
use super::queue::Key;
use crate::cache::assignments::Entry;
use crate::schedule::Constraints;

/// The pause between two moves, and after a node has returned.
pub const PAUSE: Duration = Duration::from_secs(3);

/// What a move gains: first in the weight of preferred nodes, and then in evenness.
type Gain = (i32, isize);

/// Begins the one move that gains most, in a pool whose addresses have all come to rest.
pub fn reconcile(cx: &mut Context, assignments: &mut AssignmentReconciler) {
    // A node that keeps failing gets nothing back until its wait is over.
    if let Some(end) = cx.cache.nodes.all.values().filter_map(|info| info.flaps.wait_ends(cx.now)).min() {
        cx.queue.push_at(Key::Rebalance, end);
    }
    let mut look_again = false;
    let mut best = None;
    for pool in cx.cache.pools.all.iter().filter(|pool| pool.spec().rebalance == Some(true)) {
        let entries =
            cx.cache.assignments.by_pool.get(pool.name()).filter_map(|address| cx.cache.assignments.get(*address));
        let entries: Vec<_> = entries.filter(|entry| entry.spec.holder.is_some()).collect();
        if entries.iter().any(|entry| is_in_motion(entry, assignments)) {
            look_again = true;
            continue;
        }
        for entry in entries {
            if let Some((gain, node)) = better_holder(cx, &entry.spec)
                && best.as_ref().is_none_or(|(most, _, _)| gain > *most)
            {
                best = Some((gain, entry.spec.address, node.to_owned()));
            }
        }
    }
    if look_again || best.is_some() {
        cx.queue_after(Key::Rebalance, PAUSE);
    }
    if let Some((_, address, node)) = best {
        assignments.begin_move(cx, address, node, Reason::Rebalanced);
    }
}

fn is_in_motion(entry: &Entry, assignments: &AssignmentReconciler) -> bool {
    assignments.is_about_to_move(entry.spec.address)
        || entry.stored.as_ref().is_some_and(|stored| stored.is_announced() && stored.agreed_holder().is_none())
}

fn better_holder<'a>(cx: &'a Context, spec: &'a VipAssignmentSpec) -> Option<(Gain, &'a str)> {
    // The operator cannot tell which other node's API server is ready.
    if spec.freed || spec.purpose.properties().health_gated {
        return None;
    }
    let constraints = Constraints::of(&cx.cache, spec, cx.now)?;
    let holder = spec.holder.as_ref()?;
    let other = constraints
        .best_holder()
        .filter(|node| cx.cache.nodes.get(node).is_some_and(|info| !info.is_doubtful(cx.now)))?;
    if constraints.holds_place_of(holder) {
        return None;
    }
    let held = |node: &str| cx.cache.assignments.load(node).held;
    let gain =
        (constraints.weight(other) - constraints.weight(holder), held(holder) - held(other) - constraints.group_size());
    (gain > (0, 0)).then_some((gain, other))
}
