//! The tables that keep connections across a move, and spread an address. There is one for each
//! family, because `inet` has no `dup`.

mod passing;
mod replication;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use holdfast_crds::{Address, Family, Port};
use libc::NF_INET_PRE_ROUTING;

use super::contents::Contents;
use super::kept::KeptTable;
use super::modules::{self, Abilities};
use super::nft::Table;
use super::ruleset::EARLY;
use crate::linux::netfilter::{Netfilter, open, protocol_family};
use crate::model::connections::ConnectionRules;
use crate::model::maps::SetOrRemove;
use crate::model::network::LinkId;

fn table(family: Family) -> Table {
    Table { family: protocol_family(family), name: "holdfast-connections" }
}

/// How many clients with affinity this node remembers for a port, with this timeout.
pub fn count_clients(
    netfilter: &mut Netfilter,
    address: Address,
    port: Port,
    seconds: u32,
) -> io::Result<u32> {
    let mut count = 0;
    let request =
        table(address.family()).list_elements(&passing::clients_set(address, port, seconds));
    netfilter.ask(&request, |reply| count += reply.count_set_elements() as u32)?;
    Ok(count)
}

pub struct ConnectionTables {
    tables: [KeptTable; 2],
    abilities: [Abilities; 2],
    by_address: BTreeMap<Address, ConnectionRules>,
    /// The links that do not lead to this node's pods.
    outward: BTreeSet<LinkId>,
    is_stale: bool,
    /// An address must not be added before the change is written.
    is_urgent: bool,
    /// While there is an error, the tables are tried again only now and then.
    pub error: Option<String>,
}

impl ConnectionTables {
    /// A program writes the tables only if `is_ours` is true.
    pub fn new(is_ours: bool) -> Self {
        Self {
            tables: Family::ALL.map(table).map(KeptTable::new),
            abilities: [Abilities { passes: true, disguises: false }; 2],
            by_address: BTreeMap::new(),
            outward: BTreeSet::new(),
            is_stale: is_ours,
            is_urgent: is_ours,
            error: None,
        }
    }

    /// Finds out what the kernel can do. That may have it run modprobe.
    pub fn try_kernel(&mut self, netfilter: &mut Netfilter) {
        let abilities = Family::ALL.map(|family| modules::for_passing(netfilter, family));
        self.is_stale |= std::mem::replace(&mut self.abilities, abilities) != abilities;
    }

    pub fn cannot_pass(&self) -> Vec<Family> {
        Family::ALL.into_iter().filter(|family| !self.abilities[*family as usize].passes).collect()
    }

    pub fn set(&mut self, address: Address, rules: Option<ConnectionRules>) {
        let old = self.by_address.set(address, rules.clone()).unwrap_or_default();
        let new = rules.unwrap_or_default();
        self.is_stale = true;
        self.is_urgent |= old.passing != new.passing || (new.awaits_copies && !old.awaits_copies);
    }

    pub fn set_outward(&mut self, outward: BTreeSet<LinkId>) {
        self.outward = outward;
        self.is_stale = true;
    }

    pub fn is_dirty(&self) -> bool {
        self.error.is_none() && self.is_stale
    }

    pub fn is_urgent(&self) -> bool {
        self.is_dirty() && self.is_urgent
    }

    pub fn commit(&mut self, netfilter: &mut Option<Netfilter>) {
        self.is_stale = false;
        self.is_urgent = false;
        self.error = None;
        for family in Family::ALL {
            let contents = self.contents(family);
            let is_needed = contents.is_some();
            let written = open(netfilter)
                .and_then(|netfilter| self.tables[family as usize].write(netfilter, contents));
            // A kernel without nftables has nothing to remove.
            if let Err(error) = written
                && is_needed
            {
                self.error = Some(error.to_string());
            }
        }
    }

    fn contents(&self, family: Family) -> Option<Contents> {
        let addresses: Vec<_> =
            self.by_address.iter().filter(|(address, _)| address.family() == family).collect();
        let abilities = self.abilities[family as usize];
        let mut contents = Contents::default();
        let mut arriving = replication::define(&mut contents, family, &addresses, &self.outward);
        if abilities.passes {
            arriving.extend(passing::define(
                &mut contents,
                family,
                &addresses,
                abilities.disguises,
            ));
        }
        if arriving.is_empty() {
            return None;
        }
        contents.hook("arriving", ("filter", NF_INET_PRE_ROUTING, EARLY), arriving);
        Some(contents)
    }

    pub fn verify(&mut self, netfilter: &mut Netfilter) -> bool {
        let is_whole =
            self.tables.iter_mut().fold(true, |all, table| table.is_whole(netfilter) & all);
        self.is_stale |= !is_whole;
        is_whole
    }
}
