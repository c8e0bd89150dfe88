//! Events and counters for the changes that this replica has written to assignments.

use std::collections::BTreeMap;

use holdfast_crds::{Reason, VipAssignmentSpec};

use crate::cache::Cache;
use crate::reconcile::context::Context;

/// Every reason for a move has a counter from the start, so that its first increase shows.
const REASONS: [Reason; 18] = [
    Reason::ProxyUnhealthy,
    Reason::ApiServerNotReady,
    Reason::StandIn,
    Reason::Requested,
    Reason::Drained,
    Reason::Cordoned,
    Reason::NodesFull,
    Reason::Unannounced,
    Reason::AgentSilent,
    Reason::NodeGone,
    Reason::NodeIneligible,
    Reason::LinkDown,
    Reason::LinkSilent,
    Reason::NoPeering,
    Reason::NoEndpoint,
    Reason::Colocated,
    Reason::Rebalanced,
    Reason::CiliumNotRunning,
];

/// The moves that follow from what somebody has done. Any other is a Warning.
const PLANNED: [Reason; 8] = [
    Reason::Allocated,
    Reason::Requested,
    Reason::Drained,
    Reason::Cordoned,
    Reason::Unannounced,
    Reason::NoEndpoint,
    Reason::Colocated,
    Reason::Rebalanced,
];

#[derive(Default)]
pub struct MoveCounts(BTreeMap<Reason, u64>);

impl MoveCounts {
    pub fn by_reason(&self) -> impl Iterator<Item = (Reason, u64)> {
        REASONS.into_iter().map(|reason| (reason, self.0.get(&reason).copied().unwrap_or_default()))
    }

    /// A write has changed a spec from `old` to `new`. `why` is the reason if it changed the
    /// holder.
    pub(super) fn record(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        old: Option<&VipAssignmentSpec>,
        new: &VipAssignmentSpec,
        why: Option<Reason>,
    ) {
        if new.purpose.properties().is_borrowed {
            return;
        }
        let address = new.address;
        let pool = &new.pool;
        let holder = new.holder.as_deref().unwrap_or("no node");
        let joined: Vec<_> = new
            .owners
            .iter()
            .filter(|owner| old.is_none_or(|old| !old.owners.contains(owner)))
            .cloned()
            .collect();
        if !joined.is_empty() {
            let message =
                format!("{address} of pool {pool} is given to {}, on {holder}", joined.join(", "));
            cx.events.about_address(cache, address, false, Reason::Allocated.because(message));
        }
        let Some(old) = old else { return };
        if new.freed && !old.freed {
            let message = format!("{address} is no longer used, and returns to pool {pool}");
            cx.events.about_address(cache, address, false, Reason::Released.because(message));
        } else if old.holder != new.holder {
            let news = match &old.holder {
                None => Reason::Allocated.because(format!("{address} is placed on {holder}")),
                Some(from) => why
                    .unwrap_or(Reason::Requested)
                    .because(format!("{address} moved from {from} to {holder}")),
            };
            *self.0.entry(news.reason).or_default() += 1;
            let is_unready = old
                .holder
                .as_ref()
                .and_then(|from| cache.nodes.get(from))
                .is_some_and(|info| !info.is_ready());
            let is_planned = match news.reason {
                Reason::NodeIneligible => !is_unready,
                reason => PLANNED.contains(&reason),
            };
            if let (Reason::StandIn, Some(from)) = (news.reason, &old.holder)
                && cache.nodes.get(from).is_some()
            {
                cx.health.suspect(from);
            }
            cx.events.about_address(cache, address, !is_planned, news);
        }
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::json;

    use super::*;
    use crate::fixture::{self, Cluster};

    #[test]
    fn every_move_is_counted_and_only_one_after_a_failure_is_a_warning() {
        for (why, is_warning) in [
            (Reason::Drained, false),
            (Reason::Cordoned, false),
            (Reason::Unannounced, false),
            (Reason::NodesFull, true),
            (Reason::LinkDown, true),
        ] {
            let [old, new] = ["n1", "n2"]
                .map(|holder| fixture::spec("192.0.2.64", Purpose::Service, holder, &[]));
            let Cluster { cache, mut cx } = Cluster::new().with_stored(new.clone(), json!({}));
            let mut counts = MoveCounts::default();
            counts.record(&cache, &mut cx, Some(&old), &new, Some(why));
            assert_eq!(
                counts.by_reason().filter(|(_, count)| *count > 0).collect::<Vec<_>>(),
                [(why, 1)]
            );
            let event = cx.events.take_next().unwrap();
            assert_eq!((event.reason, event.warning), (why, is_warning));
        }
    }
}
