//! The assignments that name this node, from the API or from the disk.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::change::{Change, Object};
use holdfast_crds::{Address, VipAssignment, VipAssignmentSpec};

use crate::model::maps::SetOrRemove;
use crate::model::plan::Confirmation;

pub struct Plans {
    node: String,
    /// An assignment from the disk has no version.
    assignments: BTreeMap<Address, VipAssignment>,
    /// The addresses whose purpose goes first.
    urgent: BTreeSet<Address>,
    /// The addresses that this node is to hold with no standby.
    unprotected: BTreeSet<Address>,
    /// The plans from the disk that the last agent was carrying out a moment ago.
    carried_on: BTreeSet<Address>,
    is_known: bool,
    is_listed: bool,
}

#[derive(Debug, PartialEq)]
pub enum PlanChange {
    Stored(Address, Update),
    Removed(Address),
}

#[derive(Debug, Default, PartialEq)]
pub struct Update {
    pub spec_changed: bool,
    pub term_rose: bool,
    /// The term is lower than before, because etcd has been restored.
    pub term_fell: bool,
    /// A plan from the disk has no confirmation.
    pub confirmation: Option<Confirmation>,
}

impl Plans {
    pub fn new(node: &str) -> Self {
        Self {
            node: node.into(),
            assignments: BTreeMap::new(),
            urgent: BTreeSet::new(),
            unprotected: BTreeSet::new(),
            carried_on: BTreeSet::new(),
            is_known: false,
            is_listed: false,
        }
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    /// Whether the plans have come from the API or from the disk. Until then, the agent leaves the
    /// rules, the routes and the file of the last agent alone.
    pub fn is_known(&self) -> bool {
        self.is_known
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub fn get(&self, address: Address) -> Option<&VipAssignment> {
        self.assignments.get(&address)
    }

    pub fn spec(&self, address: Address) -> Option<&VipAssignmentSpec> {
        Some(&self.get(address)?.spec)
    }

    pub fn specs(&self) -> impl ExactSizeIterator<Item = &VipAssignmentSpec> {
        self.assignments.values().map(|assignment| &assignment.spec)
    }

    pub fn urgent(&self) -> impl Iterator<Item = &VipAssignmentSpec> {
        self.urgent.iter().filter_map(|address| self.spec(*address))
    }

    pub fn unprotected(&self) -> impl Iterator<Item = &VipAssignmentSpec> {
        self.unprotected.iter().filter_map(|address| self.spec(*address))
    }

    /// What the API has said of the address, unless its plan is only from the disk.
    pub fn confirmation(&self, address: Address) -> Option<Confirmation> {
        self.get(address).filter(|assignment| !assignment.version().is_empty()).map(confirmation)
    }

    pub fn is_carried_on(&self, address: Address) -> bool {
        self.carried_on.contains(&address)
    }

    /// Takes the plans from the disk. `carries_on` tells those that the last agent was carrying out
    /// a moment ago.
    pub fn recall(
        &mut self,
        specs: Vec<VipAssignmentSpec>,
        carries_on: impl Fn(Address) -> bool,
    ) -> Vec<PlanChange> {
        self.is_known = true;
        self.carried_on =
            specs.iter().map(|spec| spec.address).filter(|address| carries_on(*address)).collect();
        specs
            .into_iter()
            .filter_map(|spec| self.store(VipAssignment::new(&spec.address.name(), spec), None))
            .collect()
    }

    pub fn observe(&mut self, change: Change<VipAssignment>) -> Vec<PlanChange> {
        if change.is_outdated(|assignment| self.get(assignment.spec.address)) {
            return Vec::new();
        }
        match change {
            Change::Listed(assignments) => {
                self.is_known = true;
                self.is_listed = true;
                self.carried_on.clear();
                let listed: BTreeSet<_> =
                    assignments.iter().map(|assignment| assignment.spec.address).collect();
                let gone: Vec<_> = self
                    .assignments
                    .keys()
                    .filter(|known| !listed.contains(known))
                    .copied()
                    .collect();
                let mut changes: Vec<_> =
                    gone.into_iter().map(|address| self.remove(address)).collect();
                for assignment in assignments {
                    let confirmation = confirmation(&assignment);
                    changes.extend(self.store(assignment, Some(confirmation)));
                }
                changes
            }
            Change::Applied(assignment) => {
                let confirmation = if self.is_moving_here(&assignment) {
                    Confirmation::Moving
                } else {
                    confirmation(&assignment)
                };
                Vec::from_iter(self.store(assignment, Some(confirmation)))
            }
            Change::Deleted(assignment) if is_genuine(&assignment) => {
                vec![self.remove(assignment.spec.address)]
            }
            Change::Deleted(_) => Vec::new(),
        }
    }

    pub fn remove(&mut self, address: Address) -> PlanChange {
        self.assignments.remove(&address);
        self.urgent.remove(&address);
        self.unprotected.remove(&address);
        PlanChange::Removed(address)
    }

    fn is_moving_here(&self, assignment: &VipAssignment) -> bool {
        let spec = &assignment.spec;
        (spec.is_holder(&self.node) || spec.successor.as_ref() == Some(&self.node))
            && self.spec(spec.address) != Some(spec)
            && assignment.is_announced()
            && assignment.reported_holder() != Some(&self.node)
    }

    fn store(
        &mut self,
        assignment: VipAssignment,
        confirmation: Option<Confirmation>,
    ) -> Option<PlanChange> {
        if !is_genuine(&assignment) {
            return None;
        }
        let spec = &assignment.spec;
        let address = spec.address;
        let old = self.spec(address);
        let update = Update {
            spec_changed: old != Some(spec),
            term_rose: old.is_some_and(|old| old.term < spec.term),
            term_fell: old.is_some_and(|old| old.term > spec.term),
            confirmation,
        };
        self.urgent.set(address, spec.purpose.properties().goes_first);
        self.unprotected
            .set(address, spec.is_holder(&self.node) && spec.standbys.is_empty() && !spec.freed);
        self.assignments.insert(address, assignment);
        Some(PlanChange::Stored(address, update))
    }
}

fn confirmation(assignment: &VipAssignment) -> Confirmation {
    let is_served = assignment
        .status
        .as_ref()
        .is_some_and(|status| status.holder.is_some() || !status.announced_by.is_empty());
    if is_served { Confirmation::Served } else { Confirmation::Unserved }
}

/// An assignment that is named after its address is the only one for that address. Any other is
/// ignored.
fn is_genuine(assignment: &VipAssignment) -> bool {
    assignment.name() == assignment.spec.address.name()
}
