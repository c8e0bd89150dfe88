//! Addresses that are announced on the link and also by BGP. Layer 2 decides who has one, and that
//! node advertises it.

use std::collections::BTreeMap;

use holdfast_crds::Address;

use crate::model::plan::Plan;

#[derive(Default)]
pub struct BesideLayer2(BTreeMap<Address, (Plan, bool)>);

impl BesideLayer2 {
    pub fn set_plan(&mut self, plan: &Plan, is_held: bool) {
        self.0.insert(plan.address, (plan.clone(), is_held));
    }

    /// Returns whether the address was known.
    pub fn remove(&mut self, address: Address) -> bool {
        self.0.remove(&address).is_some()
    }

    /// Returns whether that is a change.
    pub fn set_held(&mut self, address: Address, is_held: bool) -> bool {
        self.0
            .get_mut(&address)
            .is_some_and(|(_, held)| std::mem::replace(held, is_held) != is_held)
    }

    pub fn held(&self) -> impl Iterator<Item = &Plan> {
        self.0.values().filter(|(_, is_held)| *is_held).map(|(plan, _)| plan)
    }

    pub fn get_held(&self, address: Address) -> Option<&Plan> {
        self.0.get(&address).filter(|(_, is_held)| *is_held).map(|(plan, _)| plan)
    }
}
