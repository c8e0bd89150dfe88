//! The routes through pools' gateways, and the routes for a routing daemon.

use std::collections::{BTreeMap, VecDeque};

use holdfast_crds::pool::RoutingTable;
use holdfast_crds::{Address, Family};

use super::command::{Command, Gateway};
use crate::model::maps::SetOrRemove;

/// Each gateway needs one of the packet marks that four bits can hold.
pub const MOST_GATEWAYS: usize = 15;

#[derive(Default)]
pub struct Routes {
    by_address: BTreeMap<Address, Gateway>,
    /// A gateway's place decides its packet mark, so places are kept for as long as any address has
    /// a gateway.
    gateways: Vec<Gateway>,
    /// The gateways that the kernel has, if that is known.
    applied: Option<Vec<Gateway>>,
    exports: BTreeMap<Address, RoutingTable>,
    /// The kernel has been given `exports` since they last changed or were renewed.
    has_exports: bool,
}

impl Routes {
    /// Returns the gateway's place, unless all places are taken.
    pub fn set_gateway(&mut self, address: Address, gateway: Option<Gateway>) -> Option<usize> {
        self.by_address.set(address, gateway);
        let gateway = gateway?;
        if !self.gateways.contains(&gateway) {
            let is_free = |old: &Gateway| {
                old.router.is_ipv4() == gateway.router.is_ipv4()
                    && !self.by_address.values().any(|used| used == old)
            };
            match self.gateways.iter().position(is_free) {
                Some(place) => self.gateways[place] = gateway,
                None if self.gateways.len() < MOST_GATEWAYS => self.gateways.push(gateway),
                None => {}
            }
        }
        self.place_of(address)
    }

    pub fn place_of(&self, address: Address) -> Option<usize> {
        let gateway = self.by_address.get(&address)?;
        self.gateways.iter().position(|known| known == gateway)
    }

    pub fn families(&self) -> Vec<Family> {
        self.gateways.iter().map(|gateway| Family::of(gateway.router)).collect()
    }

    pub fn export(&mut self, address: Address, table: Option<RoutingTable>) {
        self.exports.set(address, table);
        self.has_exports = false;
    }

    /// The kernel drops a link's routes when the link goes down.
    pub fn network_was_read(&mut self) {
        self.applied.take_if(|applied| !applied.is_empty());
    }

    /// Returns whether the gateways have been given to the kernel again.
    pub fn update(&mut self, out: &mut VecDeque<Command>) -> bool {
        if !std::mem::replace(&mut self.has_exports, true) {
            out.push_back(Command::SetExports(self.exports.clone()));
        }
        if self.by_address.is_empty() {
            self.gateways.clear();
        }
        let is_stale = self.applied.as_ref() != Some(&self.gateways);
        if is_stale {
            self.applied = Some(self.gateways.clone());
            out.push_back(Command::SetRoutes(self.gateways.clone()));
        }
        is_stale
    }
}
