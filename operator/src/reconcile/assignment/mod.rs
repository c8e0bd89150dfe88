//! Looks after one address: its plan, its moves, its conditions and its end.
//!
//! The holder changes in three steps, so that no two Nodes ever carry the label:
//!
//! 1. The assignment gets a version in which spec and status do not agree on a node. From then on no agent adds the label.
//! 2. The old holder's Node is fenced, which removes the label and fails any label write that is on its way.
//! 3. The new holder is written, on condition that the assignment still has that version.
//!
//! If the API server refuses the second step, the address moves without its label until that has
//! been made up for.

mod conditions;
mod drains;
mod events;
mod history;
mod notes;
mod policy;
mod precedence;
mod spec;
mod stability;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Verb};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::assignment::MOST_PREVIOUS;
use holdfast_crds::{Address, Reason, VipAssignment, VipAssignmentSpec, names};
use serde_json::json;

use self::conditions::Findings;
pub use self::events::MoveCounts;
use self::notes::Notes;
use self::precedence::Precedence;
use crate::cache::Cache;

use super::context::Context;
use super::node::{NodeReconciler, label_carrier};
use super::queue::{Key, Priority};
use super::triggers;
use crate::schedule::{self, Constraints, Decision};
use crate::{ipam, settings};

/// The time that a holder gets to have the router close its ports.
const CLOSING_PORTS: Duration = Duration::from_secs(2);

/// How often the nodes that get no share of a spread address are looked at again.
const RECHECK_SHARES: Duration = Duration::from_secs(5);

/// A write of an assignment's spec that is on its way.
#[derive(Clone, Debug)]
pub struct SpecWrite {
    /// The stored spec, unless the write creates the assignment.
    before: Option<VipAssignmentSpec>,
    /// Why the holder changes.
    why: Option<Reason>,
}

#[derive(Default)]
pub struct AssignmentReconciler {
    notes: BTreeMap<Address, Notes>,
    /// The addresses whose plans could be improved by a node that they do not name.
    improvable: BTreeSet<Address>,
    /// For each address whose reservation was cut short, the nodes that may still have its old plan.
    unreleased: BTreeMap<Address, Vec<String>>,
    precedence: Precedence,
    /// When the other replica was last seen to change a holder.
    other_replica_wrote: Time,
    pub moves: MoveCounts,
}

impl AssignmentReconciler {
    pub fn reconcile(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        nodes: &mut NodeReconciler,
        address: Address,
    ) -> Option<Call> {
        if cache.policies.own(address).is_some()
            || (cx.plans.selecting.contains(&address) && cx.refusals.of_policy(address).is_none())
        {
            cx.queue.push(Key::Policy(address), Priority::Normal);
        }
        let intended = cx.plans.get(address)?;
        let stored = cache.stored(address);
        let mut spec = stored.map_or(intended, |stored| &stored.spec).clone();
        if cx.leading {
            spec.owners = intended.owners.clone();
            if spec.freed || spec.owners.is_empty() {
                return self.retire(cache, cx, nodes, address);
            }
            if stored.is_some_and(|stored| {
                stored.spec.unfenced.is_some() && nodes.fence(cache, cx, stored, None)
            }) {
                spec.unfenced = None;
                spec.settings.unlabelled = false;
            }
            settings::refresh(cx.facts(cache), &mut spec);
            if settings::spread::update(cache, &cx.health, &mut spec, cx.now) {
                cx.queue_after(Key::Address(address), RECHECK_SHARES);
            }
            for shares in &spec.settings.spread {
                if let Some(at) = cache.endpoints.settles(&shares.service, cx.now) {
                    cx.queue.push_at(Key::Address(address), at);
                }
            }
        } else if spec.freed || stored.is_none_or(|stored| stored.stand_in().is_none()) {
            return None;
        }
        // Scheduling reads the nodes' loads, which must not include a write that was decided on
        // earlier and failed.
        cx.plans.intend(spec.clone());
        let decided = self.decide(cache, cx, &spec)?;
        self.carry_out(cache, cx, nodes, spec, decided)
    }

    /// Schedules the address. Returns nothing while this replica may not act on the result.
    fn decide(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        spec: &VipAssignmentSpec,
    ) -> Option<(Decision, Findings)> {
        let address = spec.address;
        let stored = cache.stored(address);
        let notes = self.notes.entry(address).or_default();
        // The first agent to start would get every address that has been waiting.
        if spec.holder.is_none()
            && spec.purpose.properties().owned_by_services
            && !spec.inherited
            && let Some(at) = cache.nodes.next_agent_expected(cx.now)
        {
            cx.queue.push_at(Key::Address(address), at);
            self.improvable.insert(address);
            return None;
        }
        let mut constraints = Constraints::of(cache, &cx.plans, &cx.health, spec, cx.now)?;
        constraints.safeguards = cx.safeguards;
        let mut decision = schedule::decide(&constraints, notes.circumstances(cx, stored));
        if !cx.leading && decision.why != Some(Reason::StandIn) && !decision.uncontested {
            return None;
        }
        let findings = Findings::of(&constraints, &cx.refusals, spec, decision.trouble.take());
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
            cx.events.about_address(cache, address, true, problem);
        }
        if let Some(at) = notes.leaders_turn_ends(cx, stored, self.other_replica_wrote) {
            cx.queue.push_at(Key::Address(address), at);
            return None;
        }
        if self.precedence.holds_back(cache, cx, spec, decision.why, &mut self.notes) {
            return None;
        }
        Some((decision, findings))
    }

    /// Takes the assignment one step towards the decision. The status is written once its spec is
    /// right.
    fn carry_out(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        nodes: &mut NodeReconciler,
        mut spec: VipAssignmentSpec,
        (decision, findings): (Decision, Findings),
    ) -> Option<Call> {
        let Some(stored) = cache.stored(spec.address) else {
            if let Some(nodes) = self.unreleased.remove(&spec.address) {
                spec.previous = nodes;
                self.notes.entry(spec.address).or_default().node_left = cx.now;
            }
            return Some(create(cache, cx, spec, decision));
        };
        let before = spec.clone();
        spec.successor = None;
        if decision.holder == spec.holder {
            spec.standbys = decision.standbys;
        } else if stored.agreed_holder().is_some() && cx.safeguards.has(Safeguard::Fence) {
            // With no node to go to, naming the holder as its own successor still ends the
            // agreement.
            spec.successor = decision.holder.or(spec.holder.clone());
        } else if nodes.fence(cache, cx, stored, decision.holder.as_ref())
            || moves_without_label(cx, stored, decision.why, &mut spec)
        {
            spec.holder = decision.holder;
            spec.standbys = decision.standbys;
            spec.term = spec::next_term(cx, &spec);
            // Once Holdfast has served the address, the load balancer that it came from is gone.
            spec.inherited &= !stored.is_announced();
        } else {
            return conditions::write_refusal(cache, cx, stored);
        }
        drains::update(cache, cx, stored, &mut spec, decision.why);
        update_guards(cache, cx, &mut spec);
        let notes = self.notes.entry(spec.address).or_default();
        if stored.spec != spec {
            spec::list_former_nodes(cache, cx, &before, &mut spec, &mut notes.node_left);
        }
        let call = spec::write(stored, &spec);
        cx.plans.intend(spec);
        if call.is_some() || !cx.leading {
            return call;
        }
        let moves = notes.history.moves(cache, cx, stored);
        conditions::write(cache, cx, stored, findings, moves)
    }

    /// Frees an address that has no owner, and deletes it when its nodes have let go.
    fn retire(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        nodes: &mut NodeReconciler,
        address: Address,
    ) -> Option<Call> {
        self.improvable.remove(&address);
        let Some(stored) = cache.stored(address) else {
            self.forget(cache, cx, nodes, address);
            return None;
        };
        if !stored.spec.freed {
            // A router in secure mode closes a port only for the address itself, and some keep it
            // open for ever. So the holder does that while it still has the address.
            let closing = &mut self.notes.entry(address).or_default().ports_closed_by;
            if !stored.spec.settings.forwarded_ports.is_empty() {
                *closing = cx.now + CLOSING_PORTS;
                let mut spec = stored.spec.clone();
                spec.settings.forwarded_ports.clear();
                return spec::write(stored, &spec);
            } else if cx.now < *closing {
                cx.queue.push_at(Key::Address(address), *closing);
                return None;
            }
            let term = spec::next_term(cx, &stored.spec);
            let owners = Vec::new();
            let draining = Vec::new();
            let spec = VipAssignmentSpec {
                freed: true,
                owners,
                draining,
                successor: None,
                term,
                ..stored.spec.clone()
            };
            cx.plans.intend(spec.clone());
            return spec::write(stored, &spec);
        }
        let mut released =
            spec::is_released(cache, stored) || !cx.safeguards.has(Safeguard::ReserveFreed);
        if !released && ipam::former::is_wanted_back(cx.facts(cache), address) {
            let nodes = stored.spec.planned().chain(&stored.spec.previous).take(MOST_PREVIOUS);
            self.unreleased.insert(address, nodes.cloned().collect());
            released = true;
        }
        (released && nodes.fence(cache, cx, stored, None))
            .then(|| Kind::Assignment.named(address.name()).delete_at(stored.version()))
    }

    fn forget(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        nodes: &mut NodeReconciler,
        address: Address,
    ) {
        self.notes.remove(&address);
        self.improvable.remove(&address);
        nodes.forget(address);
        triggers::assignment::remove_plan(cache, cx, address);
    }

    /// Notes that a call for the address is being sent. Returns what [`Self::answered`] needs, if
    /// it writes the spec.
    pub fn sending(
        &self,
        cache: &Cache,
        cx: &mut Context,
        address: Address,
        call: &Call,
    ) -> Option<SpecWrite> {
        if cx.plans.get(address).is_none() || !matches!(call.verb, Verb::Create(_) | Verb::Patch(_))
        {
            return None;
        }
        cx.plans.begin_write(address);
        let before = cache.stored(address).map(|stored| stored.spec.clone());
        let pending_move = self.notes.get(&address).and_then(|notes| notes.pending_move.as_ref());
        Some(SpecWrite { before, why: pending_move.map(|(_, why)| *why) })
    }

    /// Returns what the reply shows of the assignment, for the cache.
    pub fn answered(
        &mut self,
        cache: &Cache,
        cx: &Context,
        address: Address,
        write: Option<&SpecWrite>,
        failure: Option<&Failure>,
        written: Option<&VipAssignment>,
    ) -> Option<Change<VipAssignment>> {
        let before = write.and_then(|write| write.before.as_ref());
        match cache.stored(address) {
            // The only call for a freed address that does not write its spec is its deletion.
            Some(stored)
                if failure == Some(&Failure::NotFound)
                    || (stored.spec.freed && write.is_none() && failure.is_none()) =>
            {
                return Some(Change::Deleted(stored.clone()));
            }
            Some(stored)
                if failure == Some(&Failure::Conflict)
                    && before.is_some_and(|before| before.term < stored.spec.term) =>
            {
                self.other_replica_wrote = cx.now
            }
            // If the watch has shown the assignment deleted since, the reply must not bring it
            // back.
            None if write.is_none() || before.is_some() => return None,
            _ => {}
        }
        written.cloned().map(Change::Applied)
    }

    /// Notes a write of the spec that has succeeded, once the cache has its result.
    pub fn written(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        write: SpecWrite,
        spec: &VipAssignmentSpec,
    ) {
        cx.plans.end_write(spec.address);
        self.moves.record(cache, cx, write.before.as_ref(), spec, write.why);
    }

    /// Notes that the stored assignment `old` has been replaced or deleted. The plan has not
    /// followed yet.
    pub fn observe(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        nodes: &mut NodeReconciler,
        old: &VipAssignment,
    ) {
        let address = old.spec.address;
        let Some(intended) = cx.plans.get(address) else { return };
        if let Some(new) = cache.stored(address) {
            let notes = self.notes.entry(address).or_default();
            let why = notes
                .pending_move
                .as_ref()
                .filter(|(to, _)| new.spec.holder.as_deref().unwrap_or_default() == to);
            notes.history.observe(old, new, why.map(|(_, why)| *why), cx.calendar, cx.now);
            if old.spec.holder != new.spec.holder && intended.holder != new.spec.holder {
                self.other_replica_wrote = cx.now;
            }
        } else if intended.freed {
            self.forget(cache, cx, nodes, address);
        } else if cx.leading
            && (intended.purpose.properties().owned_by_services
                || cache.pools.fixed.contains_key(&address))
        {
            // Someone has deleted an assignment that is in use, so it is created again as it was.
            cx.plans.intend(VipAssignmentSpec { successor: None, ..intended.clone() });
        } else {
            cx.plans.lost.extend(intended.holder.clone().map(|holder| (address, holder)));
            self.forget(cache, cx, nodes, address);
        }
    }

    /// Drops what this replica intended to write. After a change of leader it may be out of date.
    pub fn drop_intentions(&mut self, cache: &Cache, cx: &mut Context, nodes: &mut NodeReconciler) {
        let addresses: Vec<_> = cx.plans.all().map(|spec| spec.address).collect();
        for address in addresses {
            match cache.stored(address) {
                Some(stored) => cx.plans.intend(stored.spec.clone()),
                None => self.forget(cache, cx, nodes, address),
            }
        }
    }

    pub fn wake_improvable(&self, cx: &mut Context) {
        cx.queue.push_all(Key::Address, &self.improvable, Priority::Low);
    }

    /// Queues the Services' addresses that no longer have to wait for a control-plane or egress
    /// address.
    pub fn release_held_back(&mut self, cache: &Cache, cx: &mut Context) {
        self.precedence.release(cache, cx, &self.notes);
    }

    pub fn begin_move(&mut self, cx: &mut Context, address: Address, node: String, why: Reason) {
        self.notes.entry(address).or_default().pending_move = Some((node, why));
        cx.queue.push(Key::Address(address), Priority::Normal);
    }

    pub fn is_about_to_move(&self, address: Address) -> bool {
        self.notes.get(&address).is_some_and(Notes::is_about_to_move)
    }
}

fn update_guards(cache: &Cache, cx: &Context, spec: &mut VipAssignmentSpec) {
    let services = spec.services().to_vec();
    let sharing = cx.shared.services_on(spec.address);
    settings::guards::update(cache, services.iter().chain(sharing), spec, cx.now);
}

fn create(
    cache: &Cache,
    cx: &mut Context,
    mut spec: VipAssignmentSpec,
    decision: Decision,
) -> Call {
    spec.successor = None;
    // An assignment that someone has deleted comes back as it was. The old holder must be fenced
    // before it can move.
    if decision.holder == spec.holder {
        spec.standbys = decision.standbys;
    } else if spec.holder.is_none() {
        spec.holder = decision.holder;
        spec.standbys = decision.standbys;
        spec.term = spec::next_term(cx, &spec);
    }
    if spec.previous.is_empty() {
        spec.previous = spec::possible_sleepers(cache, cx, spec.address);
    }
    spec.previous
        .retain(|node| spec.holder.as_ref() != Some(node) && !spec.standbys.contains(node));
    update_guards(cache, cx, &mut spec);
    await_leftover_label(cache, &mut spec);
    cx.plans.intend(spec.clone());
    spec.term = spec::next_term(cx, &spec);
    Kind::Assignment
        .named(spec.address.name())
        .create(json!({"metadata": {"labels": spec.plan_labels()}, "spec": spec}))
}

/// A Node may still have the label from an earlier assignment of the address, which was deleted or
/// lost in a restore. The new holder then gets no label until that Node has been fenced.
fn await_leftover_label(cache: &Cache, spec: &mut VipAssignmentSpec) {
    let label = names::has_ip(spec.address);
    let mut carriers =
        cache.nodes.all.iter().filter(|(_, info)| info.labels().contains_key(&label));
    if let Some((carrier, _)) = carriers.find(|(node, _)| !spec.is_holder(node)) {
        spec.unfenced = Some(carrier.clone());
        spec.settings.unlabelled = true;
    }
}

/// Whether the address goes on with its move although the old holder's Node cannot be written. If
/// so, `spec` gets the mark that keeps the label from any other node. An address that Cilium
/// follows is of no use without its label, so it stays, unless a standby has it already.
fn moves_without_label(
    cx: &Context,
    stored: &VipAssignment,
    why: Option<Reason>,
    spec: &mut VipAssignmentSpec,
) -> bool {
    let carrier =
        label_carrier(&stored.spec).filter(|node| cx.health.fence_refusal(node).is_some());
    let moves = carrier.is_some() && (why == Some(Reason::StandIn) || !stored.may_be_followed());
    if moves {
        spec.unfenced = carrier.cloned();
        spec.settings.unlabelled = true;
    }
    moves
}
