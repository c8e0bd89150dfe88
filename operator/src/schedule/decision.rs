//! Whether an address stays or moves, and where to.

use holdfast_crds::condition::READY;
use holdfast_crds::{Problem, Reason, VipAssignment};

use super::constraints::{Constraints, EXCLUDE_LABEL};
use super::unschedulable::Unschedulable;
use super::{incumbent, standbys};
use crate::cache::pools::Pool;

/// What the reconciler knows beyond the cache.
#[derive(Clone, Copy, Default)]
pub struct Circumstances<'a> {
    pub stored: Option<&'a VipAssignment>,
    /// A move that this replica has decided on and not finished, with its reason.
    pub pending_move: Option<(&'a str, Reason)>,
    /// The holder has had its time to contest a stand-in that had no witness.
    pub contest_is_over: bool,
    /// A stand-in is confirmed even if the holder contests it. Only the simulation sets this, to
    /// show that it is unsafe.
    pub ignore_contest: bool,
    /// The address has been apart from the rest of its group for too long to be in the middle of a
    /// failover.
    pub apart_too_long: bool,
}

#[derive(Debug, Default)]
pub struct Decision {
    pub holder: Option<String>,
    /// Why the holder changes, if it does.
    pub why: Option<Reason>,
    pub standbys: Vec<String>,
    /// Why the address has no holder, or one that it should not have.
    pub trouble: Option<Problem>,
    /// Why the move that `spec.successor` asks for is not made.
    pub refused_move: Option<Problem>,
    /// An eligible standby has reported taking over, and the holder has not contested that.
    pub uncontested: bool,
    /// The rest of the address's group is on another node.
    pub apart: bool,
    /// A change to a node that the plan does not name could improve the plan.
    pub improvable: bool,
}

type Target<'a> = Option<(&'a str, Reason)>;

pub fn decide<'a>(constraints: &Constraints<'a>, circumstances: Circumstances<'a>) -> Decision {
    let spec = constraints.spec;
    if spec.settings.is_unannounced() {
        return Decision {
            why: spec.holder.as_ref().map(|_| Reason::Unannounced),
            ..Decision::default()
        };
    }
    let mut decision = Decision { holder: spec.holder.clone(), ..Decision::default() };
    let obstacle = spec.holder.as_ref().and_then(|holder| constraints.check_planned(holder));

    let mut target =
        confirmed_stand_in(constraints, circumstances, obstacle.is_some(), &mut decision);
    if target.is_none() {
        target = requested_move(constraints, circumstances, &mut decision);
    }
    if target.is_none() {
        target = ready_announcer(constraints, circumstances);
    }
    // The control plane's first plan names no holder. The plan adopts the node that has the
    // address, or that first gets it.
    let adopting = constraints.purpose.shared_with_static_pods
        && spec.settings.announce().is_layer2()
        && spec.holder.is_none();
    if target.is_none()
        && let Some(node) = incumbent::find(constraints, circumstances.stored)
    {
        target = (!spec.is_holder(node)).then_some((node, Reason::Allocated));
    } else if target.is_none() && !adopting && (spec.holder.is_none() || obstacle.is_some()) {
        // A holder that may well be serving is not exchanged for a node that has just failed.
        let is_no_better = |node: &&str| {
            obstacle.is_some_and(Unschedulable::is_doubt) && constraints.is_doubtful(node)
        };
        let best = constraints.best_holder().filter(|node| !is_no_better(node));
        target = best.map(|node| (node, obstacle.map_or(Reason::Allocated, Unschedulable::reason)));
        if target.is_none() {
            let trouble = constraints.why_nowhere();
            // A node takes the address before the first pod has started. That shows whether another
            // host has it, and so the address can be published, which some operators wait for
            // before they start the pod.
            if trouble.reason == Reason::NoEndpoint
                && spec.holder.is_none()
                && spec.settings.announce().is_layer2()
            {
                target = constraints
                    .without_endpoints()
                    .best_holder()
                    .map(|node| (node, Reason::Allocated));
            }
            decision.trouble = Some(trouble);
            // Any other holder stays, because one that may still be serving is better than none.
            if let Some(obstacle @ (Unschedulable::NoNode | Unschedulable::NotSelected)) = obstacle
            {
                decision.holder = None;
                decision.why = Some(obstacle.reason());
            } else if !spec.settings.announce().is_layer2()
                && spec.holder.as_ref().is_some_and(|node| constraints.lacks_endpoint(node))
            {
                // The holder's route would only draw traffic away from another site that can serve
                // it.
                decision.holder = None;
                decision.why = Some(Reason::NoEndpoint);
            }
        }
    } else if target.is_none()
        && let Some(node) =
            constraints.group_holder().filter(|node| constraints.check_new(node).is_none())
    {
        decision.apart = true;
        target = circumstances.apart_too_long.then_some((node, Reason::Colocated));
    }
    if let Some((node, why)) = target {
        decision.holder = Some(node.into());
        decision.why = Some(why);
    }

    decision.standbys = standbys::choose(constraints, decision.holder.as_deref());
    if adopting && decision.holder.is_none() && decision.standbys.is_empty() {
        decision.trouble = Some(constraints.why_nowhere());
    }
    let holder = decision.holder.as_ref().and_then(|node| constraints.cache.nodes.get(node));
    decision.improvable = decision.trouble.is_some()
        || decision.standbys.len() < 2
        || incumbent::is_awaited(constraints, circumstances.stored)
        || decision.holder.iter().chain(&decision.standbys).any(|node| {
            constraints.lacks_proxy(node)
                || constraints.is_cordoned(node)
                || constraints.check_standby(node).is_some()
        })
        || holder.is_some_and(|info| info.labels().contains_key(EXCLUDE_LABEL))
        || !constraints.purpose.owned_by_services
        || spec.settings.egress.is_some()
        || !spec.settings.advertisements.is_empty()
        || constraints.cache.pools.get(&spec.pool).is_some_and(Pool::replicates)
        || spec.settings.announce().is_routed();
    decision
}

/// A standby that had no witness may be the one that is cut off. The standby is confirmed only if
/// the holder is known to be down, or has not contested the report in time.
fn confirmed_stand_in<'a>(
    constraints: &Constraints<'a>,
    circumstances: Circumstances<'a>,
    holder_is_unschedulable: bool,
    decision: &mut Decision,
) -> Target<'a> {
    let spec = constraints.spec;
    let report = circumstances.stored?.stand_in()?;
    let obstacle = constraints.check_planned(&report.node);
    if !spec.standbys.contains(&report.node)
        || obstacle
            .is_some_and(|obstacle| !obstacle.is_doubt() || obstacle == Unschedulable::NoCarrier)
        || (!report.witnessed
            && constraints.verdict(&report.node).is_some_and(|verdict| verdict.cut_off.is_some()))
    {
        return None;
    }
    decision.uncontested = !report.contested;
    let holder_is_down = spec.holder.as_ref().is_none_or(|holder| {
        holder_is_unschedulable
            || constraints.cache.nodes.is_silent(holder)
            || constraints.check_new(holder) == Some(Unschedulable::NoCarrier)
    });
    let unopposed = circumstances.contest_is_over && !report.contested;
    (report.witnessed || holder_is_down || unopposed || circumstances.ignore_contest)
        .then_some((&report.node, Reason::StandIn))
}

/// The move that `spec.successor` or the rebalancer asks for.
fn requested_move<'a>(
    constraints: &Constraints<'a>,
    circumstances: Circumstances<'a>,
    decision: &mut Decision,
) -> Target<'a> {
    let spec = constraints.spec;
    let rebalancing = circumstances
        .pending_move
        .filter(|(_, why)| *why == Reason::Rebalanced)
        .map(|(node, _)| node);
    let node = spec.successor.as_deref().or(rebalancing).filter(|node| !spec.is_holder(node))?;
    if let Some(obstacle) = constraints.check_new(node) {
        let message = format!("{} cannot move to {node}: {}", spec.address, obstacle.text());
        decision.refused_move = Some(obstacle.reason().because(message));
        return None;
    }
    // The operator sets `successor` for its own moves too, and those keep their reasons.
    circumstances
        .pending_move
        .filter(|(pending, _)| *pending == node)
        .or(Some((node, Reason::Requested)))
}

/// With BGP, the other nodes go on announcing the control plane's address when the holder's API
/// server fails. Only the label has to move to one of them.
fn ready_announcer<'a>(
    constraints: &Constraints<'a>,
    circumstances: Circumstances<'a>,
) -> Target<'a> {
    let spec = constraints.spec;
    let stored = circumstances.stored?;
    let announcers = &stored.status.as_ref()?.announced_by;
    if !stored.condition(READY)?.is(Reason::ApiServerNotReady)
        || spec.holder.as_ref().is_some_and(|holder| announcers.contains_key(holder))
    {
        return None;
    }
    let node = spec.standbys.iter().find(|node| announcers.contains_key(*node))?;
    Some((node, Reason::ApiServerNotReady))
}
