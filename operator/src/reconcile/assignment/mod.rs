//! Looks after one address: its plan, its moves, its conditions and its end.
//!
//! The holder changes in three steps, so that no two Nodes ever carry the label:
//!
//! 1. The assignment gets a version in which spec and status do not agree on a node. From then on no agent adds the label.
//! 2. The old holder's Node is fenced, which removes the label and fails any label write that is on its way.
//! 3. The new holder is written, on condition that the assignment still has that version.
//!
//! If the API server refuses the second step, the address moves without its label until that has been made up for.

mod conditions;
mod drains;
mod history;
mod news;
mod notes;
mod policy;
mod precedence;
mod spec;
mod stability;
mod watch;

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::call::{Call, Failure, Kind, Reply, Verb, parse};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Reason, VipAssignment, VipAssignmentSpec, names};
use serde_json::json;

pub use self::news::MoveCounts;
use self::notes::Notes;
use self::precedence::Precedence;
use self::watch::Observed;
use super::context::Context;
use super::node::{NodeReconciler, label_carrier};
use super::queue::{Key, Priority};
use super::settings;
use crate::schedule::{self, Constraints};

/// A write of an assignment's spec that is on its way.
#[derive(Clone, Debug)]
pub struct SpecWrite {
    /// Absent if the write creates the assignment.
    before: Option<VipAssignmentSpec>,
    /// Why the holder changes.
    why: Option<Reason>,
}

#[derive(Default)]
pub struct AssignmentReconciler {
    notes: BTreeMap<Address, Notes>,
    /// The addresses whose plans could be improved by a node that they do not name.
    improvable: BTreeSet<Address>,
    precedence: Precedence,
    /// When the other replica was last seen to change a holder.
    other_replica_wrote: Time,
    pub moves: MoveCounts,
}

impl AssignmentReconciler {
    pub fn reconcile(&mut self, cx: &mut Context, nodes: &mut NodeReconciler, address: Address) -> Option<Call> {
        let policies = &cx.cache.policies;
        if policies.own(address).is_some()
            || (cx.cache.assignments.selecting.contains(&address) && !policies.refusals.contains_key(&address))
        {
            cx.queue.push(Key::Policy(address), Priority::Normal);
        }
        let entry = cx.cache.assignments.get(address)?;
        let stored = entry.stored.clone();
        let mut spec = stored.as_ref().map_or(&entry.spec, |stored| &stored.spec).clone();
        if cx.leading {
            spec.owners = entry.spec.owners.clone();
            if spec.freed || spec.owners.is_empty() {
                return self.retire(cx, nodes, address, stored);
            }
            if stored.as_ref().is_some_and(|stored| stored.spec.unfenced.is_some() && nodes.fence(cx, stored, None)) {
                spec.unfenced = None;
                spec.settings.unlabelled = false;
            }
            settings::refresh(&cx.cache, &mut spec);
        } else if spec.freed || stored.as_ref().is_none_or(|stored| stored.stand_in().is_none()) {
            return None;
        }
        // Scheduling reads the nodes' loads, which must not include a write that was decided on earlier and failed.
        cx.cache.assignments.intend(spec.clone());

        let notes = self.notes.entry(address).or_default();
        let mut constraints = Constraints::of(&cx.cache, &spec, cx.now)?;
        constraints.safeguards = cx.safeguards;
        let mut decision = schedule::decide(&constraints, notes.circumstances(cx, stored.as_ref()));
        if !cx.leading && decision.why != Some(Reason::StandIn) && !decision.uncontested {
            return None;
        }
        let findings = conditions::Findings::of(&constraints, &spec, decision.trouble.take());
        if let Some(at) = constraints.next_change() {
            cx.queue.push_at(Key::Address(address), at);
        }
        notes.remember(cx, address, &decision);
        if decision.improvable {
            self.improvable.insert(address);
        } else {
            self.improvable.remove(&address);
        }
        if let Some(problem) = decision.refused_move.take() {
            cx.tell_of(address, true, problem);
        }
        if let Some(at) = notes.leaders_turn_ends(cx, stored.as_ref(), self.other_replica_wrote) {
            cx.queue.push_at(Key::Address(address), at);
            return None;
        }
        if self.precedence.holds_back(cx, &spec, decision.why, &mut self.notes) {
            return None;
        }

        let before = spec.clone();
        spec.successor = None;
        match &stored {
            _ if decision.holder == spec.holder => spec.standbys = decision.standbys,
            // An assignment that someone has deleted comes back as it was. Its holder must be fenced before it can move.
            None if spec.holder.is_some() => {}
            Some(stored) if stored.agreed_holder().is_some() && cx.safeguards.has(Safeguard::Fence) => {
                // With no node to go to, naming the holder as its own successor still ends the agreement.
                spec.successor = decision.holder.or(spec.holder.clone());
            }
            Some(stored)
                if !nodes.fence(cx, stored, decision.holder.as_ref())
                    && !moves_without_label(cx, stored, decision.why, &mut spec) =>
            {
                return conditions::write_refusal(cx, stored);
            }
            _ => {
                spec.holder = decision.holder;
                spec.standbys = decision.standbys;
                spec.term = spec::next_term(cx, &spec);
            }
        }
        // Once Holdfast has served the address, the load balancer that it came from is gone.
        if before.holder != spec.holder && stored.as_ref().is_some_and(VipAssignment::is_announced) {
            spec.inherited = false;
        }
        if let Some(stored) = &stored {
            drains::update(cx, stored, &mut spec, decision.why);
        }
        let notes = self.notes.entry(address).or_default();
        if stored.as_ref().is_some_and(|stored| stored.spec != spec) {
            spec::list_former_nodes(cx, &before, &mut spec, &mut notes.node_left);
        } else if stored.is_none() && spec.previous.is_empty() {
            spec.previous = spec::possible_sleepers(&cx.cache, address);
        }
        if stored.is_none() {
            await_leftover_label(cx, &mut spec);
        }
        cx.cache.assignments.intend(spec.clone());
        let Some(stored) = stored else {
            spec.term = spec::next_term(cx, &spec);
            let object = json!({"metadata": {"labels": spec.plan_labels()}, "spec": spec});
            return Some(Kind::Assignment.named(address.name()).create(object));
        };
        if let Some(call) = spec::write(&stored, &spec) {
            return Some(call);
        }
        if !cx.leading {
            return None;
        }
        let moves = notes.history.moves(cx, &stored);
        conditions::write(cx, &stored, findings, moves)
    }

    /// Frees an address that has no owner, and deletes it when its nodes have let go.
    fn retire(
        &mut self,
        cx: &mut Context,
        nodes: &mut NodeReconciler,
        address: Address,
        stored: Option<VipAssignment>,
    ) -> Option<Call> {
        self.improvable.remove(&address);
        let Some(stored) = stored else {
            self.forget(cx, nodes, address);
            return None;
        };
        if !stored.spec.freed {
            let term = spec::next_term(cx, &stored.spec);
            let (owners, draining) = (Vec::new(), Vec::new());
            let spec =
                VipAssignmentSpec { freed: true, owners, draining, successor: None, term, ..stored.spec.clone() };
            cx.cache.assignments.intend(spec.clone());
            return spec::write(&stored, &spec);
        }
        let released = spec::is_released(&cx.cache, &stored) || !cx.safeguards.has(Safeguard::ReserveFreed);
        (released && nodes.fence(cx, &stored, None))
            .then(|| Kind::Assignment.named(address.name()).delete_at(stored.version()))
    }

    fn forget(&mut self, cx: &mut Context, nodes: &mut NodeReconciler, address: Address) {
        self.notes.remove(&address);
        self.improvable.remove(&address);
        nodes.forget(address);
        watch::remove(cx, address);
    }

    /// Notes that a call for the address is being sent. Returns what [`Self::answered`] needs, if it writes the spec.
    pub fn sending(&mut self, cx: &Context, address: Address, call: &Call) -> Option<SpecWrite> {
        let entry =
            cx.cache.assignments.get(address).filter(|_| matches!(call.verb, Verb::Create(_) | Verb::Patch(_)))?;
        let notes = self.notes.entry(address).or_default();
        notes.owners_sent = Some(entry.spec.owners.clone());
        let before = entry.stored.as_ref().map(|stored| stored.spec.clone());
        Some(SpecWrite { before, why: notes.pending_move.as_ref().map(|(_, why)| *why) })
    }

    pub fn answered(
        &mut self,
        cx: &mut Context,
        nodes: &mut NodeReconciler,
        address: Address,
        write: Option<SpecWrite>,
        reply: Reply,
    ) {
        let stored = cx.cache.assignments.stored(address);
        let before = write.as_ref().and_then(|write| write.before.as_ref());
        if reply == Err(Failure::Conflict)
            && stored.zip(before).is_some_and(|(stored, before)| before.term < stored.spec.term)
        {
            self.other_replica_wrote = cx.now;
        }
        // The only call for a freed address that does not write its spec is its deletion.
        let is_deleted = |stored: &&VipAssignment| {
            reply == Err(Failure::NotFound) || (stored.spec.freed && write.is_none() && reply.is_ok())
        };
        if let Some(stored) = stored.filter(is_deleted).cloned() {
            return self.observe(cx, nodes, Change::Deleted(stored));
        }
        let Ok(mut written) = parse::<VipAssignment>(reply) else { return };
        written.trim();
        // If the watch has shown the assignment deleted since, the reply must not bring it back.
        if stored.is_some() || (write.is_some() && before.is_none()) {
            self.observe(cx, nodes, Change::Applied(written.clone()));
        }
        if let Some(SpecWrite { before, why }) = write {
            if let Some(notes) = self.notes.get_mut(&address) {
                notes.owners_sent = None;
            }
            self.moves.record(cx, before.as_ref(), &written.spec, why);
        }
    }

    pub fn observe(&mut self, cx: &mut Context, nodes: &mut NodeReconciler, change: Change<VipAssignment>) {
        if matches!(change, Change::Listed(_)) {
            nodes.forget_fences(cx);
        }
        for (address, assignment) in watch::updates(cx, change) {
            if let Some((old, new)) = cx.cache.assignments.stored(address).zip(assignment.as_ref()) {
                let notes = self.notes.entry(address).or_default();
                let why =
                    notes.pending_move.as_ref().filter(|(to, _)| new.spec.holder.as_deref().unwrap_or_default() == to);
                notes.history.observe(old, new, why.map(|(_, why)| *why), cx.calendar, cx.now);
            }
            let owners_sent = self.notes.get(&address).and_then(|notes| notes.owners_sent.as_ref());
            match watch::observe(cx, address, assignment, owners_sent) {
                Observed::MovedByOtherReplica => self.other_replica_wrote = cx.now,
                Observed::Gone => self.forget(cx, nodes, address),
                Observed::Other => {}
            }
        }
    }

    /// Drops what this replica intended to write. After a change of leader it may be out of date.
    pub fn drop_intentions(&mut self, cx: &mut Context, nodes: &mut NodeReconciler) {
        let addresses: Vec<_> = cx.cache.assignments.entries().map(|entry| entry.spec.address).collect();
        for address in addresses {
            match cx.cache.assignments.stored(address) {
                Some(stored) => cx.cache.assignments.intend(stored.spec.clone()),
                None => self.forget(cx, nodes, address),
            }
        }
    }

    pub fn wake_improvable(&self, cx: &mut Context) {
        for &address in &self.improvable {
            cx.queue.push(Key::Address(address), Priority::Low);
        }
    }

    /// Queues the Services' addresses that no longer have to wait for a control-plane or egress address.
    pub fn release_held_back(&mut self, cx: &mut Context) {
        self.precedence.release(cx, &self.notes);
    }

    pub fn begin_move(&mut self, cx: &mut Context, address: Address, node: String, why: Reason) {
        self.notes.entry(address).or_default().pending_move = Some((node, why));
        cx.queue.push(Key::Address(address), Priority::Normal);
    }

    pub fn is_about_to_move(&self, address: Address) -> bool {
        self.notes.get(&address).is_some_and(Notes::is_about_to_move)
    }
}

/// A Node may still have the label from an earlier assignment of the address, which was deleted or lost in a restore. The
/// new holder then gets no label until that Node has been fenced.
fn await_leftover_label(cx: &Context, spec: &mut VipAssignmentSpec) {
    let label = names::has_ip(spec.address);
    let mut carriers = cx.cache.nodes.all.iter().filter(|(_, info)| info.labels().contains_key(&label));
    if let Some((carrier, _)) = carriers.find(|(node, _)| !spec.is_holder(node)) {
        spec.unfenced = Some(carrier.clone());
        spec.settings.unlabelled = true;
    }
}

/// Whether the address goes on with its move although the old holder's Node cannot be written. If so, `spec` gets the
/// mark that keeps the label from any other node. An address that Cilium follows is of no use without its label, so it
/// stays, unless a standby has it already.
fn moves_without_label(
    cx: &Context,
    stored: &VipAssignment,
    why: Option<Reason>,
    spec: &mut VipAssignmentSpec,
) -> bool {
    let carrier = label_carrier(&stored.spec)
        .filter(|node| cx.cache.nodes.get(node).is_some_and(|info| info.fence_refusal.is_some()));
    let moves = carrier.is_some() && (why == Some(Reason::StandIn) || !stored.may_be_followed());
    if moves {
        spec.unfenced = carrier.cloned();
        spec.settings.unlabelled = true;
    }
    moves
}
