//! What a replica remembers about one address between two passes.

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Reason, VipAssignment};

use super::history::History;
use crate::reconcile::context::Context;
use crate::reconcile::queue::Key;
use crate::schedule::{Circumstances, Decision};

/// The time that a holder has to contest a stand-in with no witness.
const CONTEST: Duration = Duration::from_secs(1);
/// A Service's two addresses fail over one after the other. The addresses are brought together only
/// if they stay apart this long.
const APART: Duration = Duration::from_secs(1);
/// The time that the leader has to confirm a stand-in, or the next of many, before the other
/// replica does.
const LEADERS_TURN: Duration = Duration::from_millis(500);
/// Egress waits for the label, and the leader may have died with the holder.
const LEADERS_SHORT_TURN: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Notes {
    /// The node that the address is to move to, and why.
    pub pending_move: Option<(String, Reason)>,

    /// When a node last left the plan.
    pub node_left: Time,
    /// The address is not freed before this, so that its ports on the router can be closed.
    pub ports_closed_by: Time,
    pub history: History,
    /// Since when its move has waited for addresses that go first.
    pub held_back_since: Option<Time>,
    uncontested_since: Option<Time>,
    apart_since: Option<Time>,
    /// The generation of the last stand-in's report, and when that was first seen.
    stand_in_seen: Option<(i64, Time)>,
}

impl Notes {
    pub fn circumstances<'a>(
        &'a self,
        cx: &Context,
        stored: Option<&'a VipAssignment>,
    ) -> Circumstances<'a> {
        Circumstances {
            stored,
            pending_move: self.pending_move.as_ref().map(|(node, why)| (node.as_str(), *why)),
            contest_is_over: self.uncontested_since.is_some_and(|since| cx.now >= since + CONTEST),
            ignore_contest: !cx.safeguards.has(Safeguard::Contest),
            apart_too_long: self.apart_since.is_some_and(|since| cx.now >= since + APART),
        }
    }

    /// Starts or stops the waits that the decision calls for, and queues the address for the end of
    /// each.
    pub fn remember(&mut self, cx: &mut Context, address: Address, decision: &Decision) {
        self.pending_move =
            decision.why.map(|why| (decision.holder.clone().unwrap_or_default(), why));
        for (since, is_waiting, length) in [
            (&mut self.uncontested_since, decision.uncontested, CONTEST),
            (&mut self.apart_since, decision.apart, APART),
        ] {
            if !is_waiting {
                *since = None;
                continue;
            }
            let end = *since.get_or_insert(cx.now) + length;
            if cx.now < end {
                cx.queue.push_at(Key::Address(address), end);
            }
        }
    }

    /// When the replica that does not lead may confirm the stand-in, if that is still to come. Two
    /// replicas that confirm the same stand-ins would double the API server's work.
    pub fn leaders_turn_ends(
        &mut self,
        cx: &Context,
        stored: Option<&VipAssignment>,
        leader_wrote: Time,
    ) -> Option<Time> {
        let stored = stored.filter(|stored| !cx.leading && stored.spec.successor.is_none())?;
        let generation = stored.stand_in()?.generation;
        let turn = if stored.may_be_followed() { LEADERS_SHORT_TURN } else { LEADERS_TURN };
        self.stand_in_seen.take_if(|(seen, _)| *seen != generation);
        let (_, first_seen) = *self.stand_in_seen.get_or_insert((generation, cx.now));
        Some(first_seen.max(leader_wrote) + turn).filter(|end| cx.now < *end)
    }

    pub fn is_about_to_move(&self) -> bool {
        self.pending_move.is_some() || self.apart_since.is_some()
    }
}
