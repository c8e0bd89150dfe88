//! The list of moves in an assignment's status.
//!
//! Both replicas note each move that they see, and the leader writes it a little later. By then the
//! new holder has reported the outage, it can be told why a holder fell silent, and the write no
//! longer delays any label.

use std::time::Duration;

use holdfast_cluster::time::{Calendar, Time};
use holdfast_crds::history::{MOST_MOVES, Move};
use holdfast_crds::timing::AGENT_RENEWAL;
use holdfast_crds::{Reason, VipAssignment, VipAssignmentSpec};

use crate::cache::Cache;
use crate::node_health::NodeHealth;
use crate::reconcile::context::Context;
use crate::reconcile::queue::Key;

const AFTER_PLANNED_MOVE: Duration = Duration::from_secs(3);
/// An old holder that is alive has renewed its Lease by then.
const AFTER_TAKEOVER: Duration = AGENT_RENEWAL.saturating_add(Duration::from_secs(2));
/// The report that a link has lost carrier may come before the standby's.
const JUST_BEFORE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct History {
    unwritten: Vec<Unwritten>,
}

struct Unwritten {
    entry: Move,
    seen: Time,
    /// A standby has taken over, and the cause is still to be found.
    is_takeover: bool,
    /// Whether the old holder was silent or let go. The answer is absent until the new holder has
    /// said.
    after_silence: Option<bool>,
}

impl History {
    /// `why` is the reason for which this replica has been moving the address to its new holder, if
    /// it has.
    pub fn observe(
        &mut self,
        old: &VipAssignment,
        new: &VipAssignment,
        why: Option<Reason>,
        calendar: Calendar,
        now: Time,
    ) {
        let from = old
            .spec
            .holder
            .as_ref()
            .filter(|from| !new.spec.is_holder(from) && old.spec.term < new.spec.term);
        if let Some(from) = from {
            let is_takeover = why == Some(Reason::StandIn)
                || old.stand_in().is_some_and(|report| new.spec.is_holder(&report.node));
            let entry = Move {
                time: calendar.seconds(now),
                from: from.clone(),
                to: new.spec.holder.clone(),
                cause: why.unwrap_or(Reason::Requested).to_string(),
                outage: None,
                term: new.spec.term,
            };
            // Only the leader knows the reason for a planned move.
            if is_takeover || why.is_some() {
                self.unwritten.push(Unwritten {
                    entry,
                    seen: now,
                    is_takeover,
                    after_silence: None,
                });
            }
        }
        let Some(status) = &new.status else { return };
        self.unwritten
            .retain(|noted| status.moves.iter().all(|written| written.term < noted.entry.term));
        self.unwritten.drain(..self.unwritten.len().saturating_sub(MOST_MOVES));
        if let Some((noted, takeover)) = self.unwritten.last_mut().zip(status.takeover.as_ref())
            && noted.entry.to.as_ref() == Some(&takeover.node)
            && status.holder == noted.entry.to
        {
            noted.entry.time.clone_from(&takeover.time);
            noted.entry.outage = Some(takeover.outage);
            noted.after_silence = Some(takeover.after_silence);
        }
    }

    /// The list as the status should have it now. The address is queued for when the next move is
    /// due.
    pub fn moves(&mut self, cache: &Cache, cx: &mut Context, stored: &VipAssignment) -> Vec<Move> {
        let mut moves =
            stored.status.as_ref().map(|status| status.moves.clone()).unwrap_or_default();

        for noted in &mut self.unwritten {
            let due =
                noted.seen + if noted.is_takeover { AFTER_TAKEOVER } else { AFTER_PLANNED_MOVE };
            if cx.now < due {
                cx.queue.push_at(Key::Address(stored.spec.address), due);
                break;
            }
            if std::mem::take(&mut noted.is_takeover) {
                noted.entry.cause =
                    cause_of_takeover(cache, &cx.health, &stored.spec, noted).to_string();
            }

            moves.push(noted.entry.clone());
        }
        moves.split_off(moves.len().saturating_sub(MOST_MOVES))
    }
}

fn cause_of_takeover(
    cache: &Cache,
    health: &NodeHealth,
    spec: &VipAssignmentSpec,
    noted: &Unwritten,
) -> Reason {
    let Some(old) = cache.nodes.get(&noted.entry.from) else { return Reason::NodeGone };
    let is_alive = old.renewed > noted.seen;
    // With BGP, nothing says whether the old holder answers again.
    let answers = noted.after_silence.is_some()
        && !noted
            .entry
            .to
            .as_ref()
            .zip(health.verdict(&cache.nodes, &noted.entry.from, spec))
            .is_some_and(|(new, verdict)| verdict.is_silent_to(new));
    if old.lost_carrier.is_some_and(|at| noted.seen < at + JUST_BEFORE) {
        Reason::NoCarrier
    } else if noted.after_silence == Some(false) && spec.purpose.properties().health_gated {
        Reason::ApiServerNotReady
    } else if noted.after_silence == Some(false) {
        Reason::StandIn
    } else {
        match (answers, is_alive) {
            (true, true) => Reason::BriefSilence,
            (true, false) => Reason::AgentSilent,
            (false, true) => Reason::LinkSilent,
            (false, false) => Reason::NodeDown,
        }
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::json;

    use super::*;
    use crate::fixture::{self, Cluster, NOW};

    #[test]
    fn a_takeover_is_written_once_its_cause_can_be_told() {
        type Edit = fn(&mut Cluster);
        fn silent(cluster: &mut Cluster) {
            cluster.reach("n2", Some(true), &["n1"]);
            cluster.compare_nodes();
        }
        let cases: [(Edit, bool, &str); 5] = [
            (|cluster| cluster.node("n1").lost_carrier = Some(NOW), true, "NoCarrier"),
            (|_| {}, true, "BriefSilence"),
            (|_| {}, false, "AgentSilent"),
            (silent, true, "LinkSilent"),
            (silent, false, "NodeDown"),
        ];
        let takeover =
            json!({"node": "n2", "time": "then", "outage": "252ms", "afterSilence": true});
        let status = json!({"holder": "n2", "takeover": takeover, "standIn": {"node": "n2", "generation": 1, "witnessed": true}});
        let spec = |holder, term| VipAssignmentSpec {
            term,
            ..fixture::spec("192.0.2.64", Purpose::Service, holder, &[])
        };
        let old = fixture::stored(spec("n1", 1), status.clone());
        let new = fixture::stored(spec("n2", 2), status);
        for (edit, renews, cause) in cases {
            let mut cluster = Cluster::new();
            let mut history = History::default();
            edit(&mut cluster);
            cluster.node("n1").renewed = if renews { NOW + AGENT_RENEWAL } else { NOW };
            let Cluster { cache, mut cx } = cluster;
            history.observe(&old, &new, None, cx.calendar, NOW);
            assert_eq!(history.moves(&cache, &mut cx, &new), []);
            cx.now = cx.queue.poll_timeout().unwrap();
            let expected = json!([{"time": "then", "from": "n1", "to": "n2", "cause": cause, "outage": "252ms", "term": 2}]);
            assert_eq!(json!(history.moves(&cache, &mut cx, &new)), expected);
        }
    }
}
