//! Takes assignments from the API and from the disk, and gives the node their plans.

use std::collections::BTreeSet;

use holdfast_cluster::change::{Change, Object};
use holdfast_crds::{Address, VipAssignment, VipAssignmentSpec};

use super::{Agent, Source, prepare_dataplane};
use crate::model::plan::{Confirmation, Plan};
use crate::report::Fence;

impl Agent {
    /// Has the node carry out a plan that the agent has had for a while.
    pub(super) fn give_plan(&mut self, address: Address) {
        let Some(assignment) = self.assignments.get(&address).filter(|known| !self.is_with_static_pod(&known.spec))
        else {
            return;
        };
        self.node.ownership.set_plan(Plan::of(&assignment.spec, &self.name));
        if !assignment.version().is_empty() {
            self.node.ownership.confirm(address, confirmation(assignment));
        } else if self.admitted_from_disk.contains(&address) {
            self.node.ownership.admit(address);
        }
    }

    pub(super) fn observe_assignments(&mut self, change: Change<VipAssignment>) {
        match change {
            Change::Listed(assignments) => {
                let listed: BTreeSet<_> = assignments.iter().map(|assignment| assignment.spec.address).collect();
                let gone: Vec<_> =
                    self.assignments.keys().filter(|address| !listed.contains(address)).copied().collect();
                for address in gone {
                    self.remove(address);
                }
                for assignment in assignments {
                    let address = assignment.spec.address;
                    let went_back = self.spec(address).is_some_and(|old| assignment.spec.term < old.term);
                    self.apply(assignment, Source::List);
                    // etcd has been restored, so what other agents have said of newer plans no longer counts.
                    if went_back {
                        self.node.ownership.plan_was_read(address);
                    }
                }
                self.admitted_from_disk.clear();
                self.node.ownership.remove_unplanned(|address| listed.contains(address));
                self.reports.assignments_were_listed(self.node.now());
                self.become_informed();
                self.select_peers();
            }
            Change::Applied(assignment) if self.is_news(&assignment) => self.apply(assignment, Source::Change),
            Change::Deleted(assignment) if self.is_news(&assignment) && is_genuine(&assignment) => {
                self.remove(assignment.spec.address)
            }
            _ => {}
        }
    }

    fn is_news(&self, assignment: &VipAssignment) -> bool {
        self.assignments.get(&assignment.spec.address).is_none_or(|known| !assignment.is_older_than(known))
    }

    pub(super) fn apply(&mut self, assignment: VipAssignment, source: Source) {
        if !is_genuine(&assignment) {
            return;
        }
        let (spec, address) = (&assignment.spec, assignment.spec.address);
        let is_changed = self.spec(address) != Some(spec);
        if is_changed {
            let purpose = spec.purpose.properties();
            if purpose.goes_first {
                self.urgent.insert(address);
            } else {
                self.urgent.remove(&address);
            }
            if spec.is_holder(&self.name) && spec.standbys.is_empty() && !spec.freed {
                self.unprotected.insert(address);
            } else {
                self.unprotected.remove(&address);
            }
            prepare_dataplane(spec, &self.name, &mut self.node);
            self.front.handover.mark_dirty(address, purpose.shared_with_static_pods);
            if spec.freed {
                if source != Source::Disk {
                    self.saves.freed(address);
                }
                self.hand_back(address);
            }
            if !self.is_with_static_pod(spec) {
                self.node.ownership.set_plan(Plan::of(spec, &self.name));
            }
            if self.spec(address).is_some_and(|old| old.term < spec.term) {
                self.reports.reader.cancel(address);
            }
            self.save_soon();
        }
        if source != Source::Disk {
            let comes_here = spec.is_holder(&self.name) || spec.successor.as_ref() == Some(&self.name);
            let is_moving = is_changed
                && source == Source::Change
                && comes_here
                && assignment.is_announced()
                && assignment.reported_holder() != Some(&self.name);
            let was_held_back = self.node.ownership.is_held_back(address);
            self.node
                .ownership
                .confirm(address, if is_moving { Confirmation::Moving } else { confirmation(&assignment) });
            if was_held_back && !self.node.ownership.is_held_back(address) {
                self.save_soon();
            }
        }
        self.assignments.insert(address, assignment);
        self.review(address);
    }

    pub(super) fn remove(&mut self, address: Address) {
        self.assignments.remove(&address);
        self.urgent.remove(&address);
        self.unprotected.remove(&address);
        self.hand_back(address);
        self.front.handover.leave(address);
        self.front.handover.mark_dirty(address, false);
        self.node.ownership.drop_plan(address);
        self.node.dataplane.abandon(address);
        self.reports.forget(address, self.node.now());
        self.review_connections([address]);
        self.review_routers(address);
        self.save_soon();
    }

    /// If a static pod waits for the address, it gets it back without the address leaving the kernel.
    fn hand_back(&mut self, address: Address) {
        if self.front.handover.hand_back(address) {
            self.node.ownership.forget(address);
        }
    }

    /// Whether the address is one that a static pod may have, and the handover has not given it to this agent.
    pub(super) fn is_with_static_pod(&self, spec: &VipAssignmentSpec) -> bool {
        spec.purpose.properties().shared_with_static_pods && !self.front.handover.is_serving(spec.address)
    }

    /// Takes an assignment from a reply. Unlike the watch, a reply is known to be newer than its request.
    pub(super) fn refresh(&mut self, mut assignment: VipAssignment, fence: Fence) {
        let address = assignment.spec.address;
        if !self.assignments.contains_key(&address) {
            return;
        }
        assignment.trim();
        let may_label = assignment.agreed_holder() == Some(&self.name) && !assignment.spec.settings.unlabelled;
        let is_named = assignment.spec.named().any(|node| *node == self.name);
        if self.is_news(&assignment) {
            self.apply(assignment, Source::Change);
            if !is_named {
                self.remove(address);
            }
        }
        if may_label {
            self.reports.labeller.pass(address, fence, self.node.now());
        }
    }
}

fn confirmation(assignment: &VipAssignment) -> Confirmation {
    let is_served =
        assignment.status.as_ref().is_some_and(|status| status.holder.is_some() || !status.announced_by.is_empty());
    if is_served { Confirmation::Served } else { Confirmation::Unserved }
}

/// An assignment that is named after its address is the only one for that address. Any other is ignored.
fn is_genuine(assignment: &VipAssignment) -> bool {
    assignment.name() == assignment.spec.address.name()
}
