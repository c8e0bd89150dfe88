//! The VLANs whose links this node needs.

use std::collections::{BTreeMap, VecDeque};

use holdfast_crds::Address;
use holdfast_crds::vlan::Vlan;

use super::command::Command;
use crate::model::maps::SetOrRemove;

#[derive(Default)]
pub struct Vlans {
    by_address: BTreeMap<Address, Vlan>,
    /// The VLANs on which a first DHCP lease is asked for.
    for_leases: Vec<Vlan>,
    /// What the kernel was last given.
    applied: Option<Vec<Vlan>>,
    /// Nothing has changed since `applied` was worked out.
    is_current: bool,
    needs_repair: bool,
}

impl Vlans {
    pub fn set(&mut self, address: Address, vlan: Option<&Vlan>) {
        self.is_current &= self.by_address.set(address, vlan.cloned()).as_ref() == vlan;
    }

    /// The kernel may have lost a link, or may now accept one that it has refused.
    pub fn repair(&mut self) {
        self.needs_repair = self.applied.as_ref().is_some_and(|applied| !applied.is_empty());
    }

    pub fn update(&mut self, for_leases: &[Vlan], may_remove: bool, out: &mut VecDeque<Command>) {
        if std::mem::take(&mut self.needs_repair) {
            out.extend(self.applied.clone().map(Command::SetVlans));
        }
        if self.is_current && self.for_leases == for_leases {
            return;
        }
        self.for_leases = for_leases.into();
        let wanted = self.wanted();
        let removes =
            self.applied.iter().flatten().any(|old| wanted.iter().all(|new| new.id != old.id));
        self.is_current = may_remove || !removes;
        if self.is_current && self.applied.as_ref() != Some(&wanted) {
            out.push_back(Command::SetVlans(wanted.clone()));
            // An address must find its link before anything is reported about it.
            if !wanted.is_empty() {
                out.push_back(Command::ReadNetwork);
            }
            self.applied = Some(wanted);
        }
    }

    /// Pools may share a VLAN, and each may name subnets of it.
    fn wanted(&self) -> Vec<Vlan> {
        let mut by_id = BTreeMap::<u16, Vlan>::new();
        for vlan in self.by_address.values().chain(&self.for_leases) {
            let subnets = &mut by_id.entry(vlan.id).or_insert_with(|| vlan.clone()).subnets;
            let more: Vec<_> =
                vlan.subnets.iter().filter(|subnet| !subnets.contains(subnet)).cloned().collect();
            subnets.extend(more);
        }
        by_id.into_values().collect()
    }
}
