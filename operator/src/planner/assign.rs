//! Looking after one address: its plan, moving it, and its end.
//!
//! The holder changes in three steps, so that no two Nodes ever carry the label: the assignment gets a version in
//! which spec and status do not agree on a node, the old holder's Node is fenced, and the new holder is written on
//! condition that the version is still the same.

use std::time::Duration;

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::assignment::MOST_PREVIOUS;
use holdfast_crds::condition::READY;
use holdfast_crds::names::PLAN_PREFIX;
use holdfast_crds::timing::AGENT_LEASE;
use holdfast_crds::{Address, Problem, Purpose, Reason, VipAssignment, VipAssignmentSpec};
use serde_json::{Map, Value, json};

use super::Planner;
use super::fleet::Liveness;
use super::placement::{Needs, Objection};
use super::queue::Key;

/// The time that a holder has to contest a stand-in with no witness.
const CONTEST: Duration = Duration::from_secs(1);
/// A Service's two addresses fail over one after the other. They are brought together only if they stay apart.
const APART: Duration = Duration::from_secs(1);
/// The time that the leader has to confirm a stand-in, or the next of many.
const DEFERENCE: Duration = Duration::from_millis(500);

/// What placement makes of an address.
#[derive(Default)]
struct Decision {
    holder: Option<String>,
    why: Option<Reason>,
    standbys: Vec<String>,
    /// Why it has no holder, or one that it should not have.
    trouble: Option<Problem>,
    refused_move: Option<Problem>,
    uncontested: bool,
    apart: bool,
    /// A node that turns up could improve the plan.
    needy: bool,
}

impl Planner {
    pub(super) fn review_address(&mut self, address: Address) -> Option<Call> {
        let entry = self.book.get(address)?;
        let stored = entry.stored.clone();
        let mut spec = stored.as_ref().map_or(&entry.spec, |stored| &stored.spec).clone();
        let confirming = stored.as_ref().is_some_and(|stored| stored.stand_in().is_some() && !stored.spec.freed);
        if self.leading {
            spec.owners = entry.spec.owners.clone();
            if spec.freed || spec.owners.is_empty() {
                return self.retire(address, stored);
            }
            self.refresh_settings(&mut spec);
        } else if !confirming {
            return None;
        }
        // Placement reads the loads, so they must not include an earlier attempt.
        self.book.plan(spec.clone());
        let needs = self.needs(&spec)?;
        let (mut decision, doubt) = (self.decide(&needs, &spec, stored.as_ref()), needs.next_doubt());
        if !self.leading && decision.why != Some(Reason::StandIn) && !decision.uncontested {
            return None;
        }
        self.note(address, &mut decision);
        doubt.into_iter().for_each(|at| self.queue.push_at(Key::Address(address), at));
        if let Some(at) = self.defers_until(address, stored.as_ref()) {
            self.queue.push_at(Key::Address(address), at);
            return None;
        }
        if self.gives_way(&spec, decision.why) {
            return None;
        }

        let before = spec.clone();
        spec.successor = None;
        match &stored {
            _ if decision.holder == spec.holder => spec.standbys = decision.standbys,
            Some(stored) if stored.agreed_holder().is_some() && self.safeguards.has(Safeguard::Fence) => {
                // With no node to go to, naming the holder as its own successor still ends the agreement.
                spec.successor = decision.holder.or(spec.holder.clone());
            }
            Some(stored) if !self.is_fenced(stored) => return None,
            _ => (spec.holder, spec.standbys, spec.term) = (decision.holder, decision.standbys, self.next_term(&spec)),
        }
        spec.inherited &= before.holder == spec.holder || !stored.as_ref().is_some_and(VipAssignment::is_ready);
        self.remember_leavers(&before, &mut spec, stored.as_ref());
        self.book.plan(spec.clone());
        let Some(stored) = stored else {
            spec.term = self.next_term(&spec);
            return Some(
                Kind::Assignment
                    .named(address.name())
                    .create(json!({"metadata": {"labels": spec.plan_labels()}, "spec": spec})),
            );
        };
        write_spec(&stored, &spec)
            .or_else(|| self.leading.then(|| self.write_conditions(&stored, decision.trouble)).flatten())
    }

    /// Two replicas that confirm the same stand-ins double the API server's work, so the other one waits for the leader
    /// to stall.
    fn defers_until(&mut self, address: Address, stored: Option<&VipAssignment>) -> Option<Time> {
        let generation =
            stored.filter(|stored| !self.leading && stored.spec.successor.is_none())?.stand_in()?.generation;
        let seen = &mut self.book.notes(address)?.stand_in_seen;
        seen.take_if(|seen| seen.0 != generation);
        Some(seen.get_or_insert((generation, self.now)).1.max(self.others_wrote) + DEFERENCE)
            .filter(|at| self.now < *at)
    }

    /// Terms follow the calendar where they can, so that they go on rising when an address is given out again.
    fn next_term(&self, spec: &VipAssignmentSpec) -> i64 {
        spec.term.saturating_add(1).max(self.calendar.unix_millis(self.now))
    }

    fn decide(&self, needs: &Needs, spec: &VipAssignmentSpec, stored: Option<&VipAssignment>) -> Decision {
        let mut decision = Decision { holder: spec.holder.clone(), ..Decision::default() };
        let notes = self.book.get(spec.address).map(|entry| &entry.notes);
        let objection = spec.holder.as_ref().and_then(|holder| needs.objection(holder, true));
        let mut target = None;

        let report = stored.and_then(VipAssignment::stand_in).filter(|report| spec.standbys.contains(&report.node));
        if let Some(report) = report.filter(|report| needs.objection(&report.node, true).is_none()) {
            let holder_down = spec.holder.as_ref().is_none_or(|holder| {
                objection.is_some()
                    || self.fleet.liveness(holder) >= Liveness::Silent
                    || needs.objection(holder, false) == Some(Objection::NoCarrier)
            });
            decision.uncontested = !report.contested;
            let waited = notes.and_then(|notes| notes.uncontested).is_some_and(|since| self.now >= since + CONTEST);
            if report.witnessed
                || holder_down
                || (waited && !report.contested)
                || !self.safeguards.has(Safeguard::Contest)
            {
                target = Some((report.node.as_str(), Reason::StandIn));
            }
        }
        let planned = notes.and_then(|notes| notes.moving.as_ref());
        let asked =
            spec.successor.as_ref().or(planned.filter(|(_, why)| *why == Reason::Rebalanced).map(|(node, _)| node));
        if let Some(node) = asked.filter(|node| target.is_none() && !spec.is_holder(node)) {
            match needs.objection(node, false) {
                None => {
                    target = Some((
                        node,
                        planned.filter(|(planned, _)| planned == node).map_or(Reason::Requested, |pair| pair.1),
                    ))
                }
                Some(objection) => {
                    decision.refused_move = Some(objection.reason().because(format!(
                        "{} cannot move to {node}: {}",
                        spec.address,
                        objection.text()
                    )))
                }
            }
        }
        // With BGP the other nodes serve it already, so only the label has to move.
        let unready =
            stored.filter(|stored| stored.condition(READY).is_some_and(|ready| ready.is(Reason::ApiServerNotReady)));
        let announcers = unready.and_then(|stored| stored.status.as_ref()).map(|status| &status.announced_by);
        let mut able = spec.standbys.iter().filter(|node| {
            announcers.is_some_and(|all| {
                all.contains_key(*node) && !spec.holder.iter().any(|holder| all.contains_key(holder))
            })
        });
        target = target.or(able.next().map(|node| (node.as_str(), Reason::ApiServerNotReady)));
        // The control plane's first plan adopts whichever node has the address, or first becomes ready.
        let adopting = spec.purpose == Purpose::ControlPlane && spec.settings.bgp.is_none() && spec.holder.is_none();
        if target.is_none() && !adopting && (spec.holder.is_none() || objection.is_some()) {
            target = needs.best_holder().map(|node| (node, objection.map_or(Reason::Allocated, Objection::reason)));
            if target.is_none() {
                decision.trouble = Some(needs.why_nowhere());
                // A holder that may still be serving is better than none.
                if matches!(objection, Some(Objection::NoNode | Objection::NotSelected)) {
                    (decision.holder, decision.why) = (None, objection.map(Objection::reason));
                }
            }
        } else if let Some(node) =
            needs.sibling_holder().filter(|node| target.is_none() && needs.objection(node, false).is_none())
        {
            decision.apart = true;
            target = notes
                .and_then(|notes| notes.apart)
                .filter(|since| self.now >= *since + APART)
                .map(|_| (node, Reason::Colocated));
        }
        if let Some((node, why)) = target {
            (decision.holder, decision.why) = (Some(node.into()), Some(why));
        }
        decision.standbys = needs.standbys(decision.holder.as_deref());
        if adopting && decision.standbys.is_empty() {
            decision.trouble = Some(needs.why_nowhere());
        }
        let on_excluded = decision
            .holder
            .iter()
            .filter_map(|node| self.fleet.get(node))
            .any(|member| member.labels().contains_key(super::placement::EXCLUDE_LABEL));
        decision.needy = decision.trouble.is_some()
            || decision.standbys.len() < 2
            || on_excluded
            || spec.purpose != Purpose::Service
            || spec.settings.bgp.is_some();
        decision
    }

    fn note(&mut self, address: Address, decision: &mut Decision) {
        if decision.needy {
            self.needy.insert(address)
        } else {
            self.needy.remove(&address)
        };
        if let Some(problem) = decision.refused_move.take() {
            self.tell_of(address, true, problem);
        }
        let Some(notes) = self.book.notes(address) else { return };
        notes.moving = decision.why.map(|why| (decision.holder.clone().unwrap_or_default(), why));
        for (since, holds, wait) in
            [(&mut notes.uncontested, decision.uncontested, CONTEST), (&mut notes.apart, decision.apart, APART)]
        {
            *since = holds.then(|| since.unwrap_or(self.now));
            since
                .iter()
                .filter(|since| self.now < **since + wait)
                .for_each(|since| self.queue.push_at(Key::Address(address), *since + wait));
        }
    }

    /// A node that leaves the plan stays named until it has surely seen that.
    fn remember_leavers(
        &mut self,
        before: &VipAssignmentSpec,
        spec: &mut VipAssignmentSpec,
        stored: Option<&VipAssignment>,
    ) {
        let Some(notes) = self.book.notes(spec.address).filter(|_| stored.is_some_and(|stored| stored.spec != *spec))
        else {
            return;
        };
        let recent = self.now < notes.left.unwrap_or_default() + AGENT_LEASE;
        let still_matters = |node: &&String| {
            self.fleet
                .get(node)
                .is_some_and(|member| member.node.is_some() && (recent || member.liveness != Liveness::Alive))
        };
        let mut previous = Vec::new();
        for node in before.holder.iter().chain(before.previous.iter().filter(still_matters)).chain(&before.standbys) {
            if !spec.planned().chain(&previous).any(|known| known == node) && previous.len() < MOST_PREVIOUS {
                previous.push(node.clone());
            }
        }
        if previous.iter().any(|node| !before.previous.contains(node)) {
            notes.left = Some(self.now);
        }
        spec.previous = previous;
    }

    /// Frees an address that has no owner, and deletes it when its nodes have let go.
    fn retire(&mut self, address: Address, stored: Option<VipAssignment>) -> Option<Call> {
        self.needy.remove(&address);
        let Some(stored) = stored else {
            self.forget_address(address);
            return None;
        };
        if !stored.spec.freed {
            let spec = VipAssignmentSpec {
                freed: true,
                owners: Vec::new(),
                successor: None,
                term: self.next_term(&stored.spec),
                ..stored.spec.clone()
            };
            self.book.plan(spec.clone());
            return write_spec(&stored, &spec);
        }
        let released = |node: &String| {
            stored.status.as_ref().is_some_and(|status| status.released_by.contains(node))
                || self.fleet.get(node).is_none_or(|member| {
                    member.liveness == Liveness::LongSilent
                        || (member.node.is_none() && member.liveness != Liveness::Alive)
                })
        };
        let ready = stored.spec.planned().chain(&stored.spec.previous).all(released)
            || !self.safeguards.has(Safeguard::ReserveFreed);
        (ready && self.is_fenced(&stored)).then(|| Kind::Assignment.named(address.name()).delete_at(stored.version()))
    }
}

fn write_spec(stored: &VipAssignment, spec: &VipAssignmentSpec) -> Option<Call> {
    let (present, wanted) = (stored.metadata.labels.clone().unwrap_or_default(), spec.plan_labels());
    let stale = present
        .keys()
        .filter(|label| label.starts_with(PLAN_PREFIX) && !wanted.contains_key(*label))
        .map(|label| (label.clone(), Value::Null));
    let labels: Map<_, _> = stale
        .chain(wanted.keys().filter(|label| !present.contains_key(*label)).map(|label| (label.clone(), "".into())))
        .collect();
    let patch = || json!({"metadata": {"labels": labels}, "spec": difference(&stored.spec, spec)});
    (stored.spec != *spec || !labels.is_empty())
        .then(|| Kind::Assignment.named(stored.name()).patch_at(stored.version(), patch()))
}
