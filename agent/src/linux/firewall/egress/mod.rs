//! The tables that send pods' traffic out with an address. [`crate::model::egress`] describes the
//! way that it takes.
//!
//! They fail closed: a selected packet gets the address as its source, or goes into the tunnel, or
//! is dropped. [`hooks`] has the chains that every packet meets, and [`selection`] those that
//! depend on the entries.

mod builder;
mod hooks;
mod selection;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::io;

use holdfast_crds::{Address, Family, Mac};

use self::builder::Builder;
use super::alive;
use super::contents::Contents;
use super::kept::KeptTable;
use super::nft::Table;
use crate::egress::stuck::Mismatch;
use crate::linux::netfilter::{Netfilter, protocol_family};
use crate::model::egress::EgressRules;

/// Its one element is the rules' fingerprint.
const VERSION: &str = "version";
/// The MACs of the trial packets that have reached the forward chains, and that have passed them.
const TRIED: &str = "tried";
const PASSED: &str = "passed";
/// The flows from the tunnel that the kernel would give another address than their frames name.
const MISMATCHED: &str = "mismatched";

fn table(family: Family) -> Table {
    Table { family: protocol_family(family), name: "holdfast-egress" }
}

fn contents(rules: &EgressRules, family: Family) -> Contents {
    let mut builder = Builder::new(rules, family);
    builder.define_hooks();
    builder.define_selection();
    builder.contents
}

fn read_keys(netfilter: &mut Netfilter, family: Family, set: &str) -> io::Result<Vec<Vec<u8>>> {
    let mut keys = Vec::new();
    netfilter.ask(&table(family).list_elements(set), |reply| keys.extend(reply.set_keys()))?;
    Ok(keys)
}

/// The fingerprint of the rules that the kernel has, if it has any. It is 0 if they have none.
pub fn installed(netfilter: &mut Netfilter) -> Option<u32> {
    let mut families = Family::ALL.into_iter();
    let family =
        families.find(|family| netfilter.ask(&table(*family).look_up(), |_| {}).is_ok())?;
    let key = read_keys(netfilter, family, VERSION).unwrap_or_default().pop();
    Some(key.and_then(|key| key.try_into().ok()).map_or(0, u32::from_ne_bytes))
}

/// Renews the rules that the last agent has left, for the families that have any.
pub fn renew_installed(netfilter: &mut Netfilter) {
    for family in Family::ALL {
        // It fails if there is no such table.
        let _ = netfilter.commit(&alive::renewal(table(family)));
    }
}

pub struct EgressTables {
    netfilter: Netfilter,
    tables: [KeptTable; 2],
    /// The generation of the ruleset when the tables were last known to be whole.
    generation: Option<u32>,
}

impl EgressTables {
    pub fn open() -> io::Result<Self> {
        Ok(Self {
            netfilter: Netfilter::open()?,
            tables: Family::ALL.map(table).map(KeptTable::new),
            generation: None,
        })
    }

    /// Both families have a table while any address is in use, because either may carry the tunnel.
    pub fn write(&mut self, rules: &EgressRules) -> io::Result<()> {
        let mut result = Ok(());
        for family in Family::ALL {
            let new = rules.is_in_use().then(|| contents(rules, family));
            let written = self.tables[family as usize].write(&mut self.netfilter, new);
            // A kernel may lack a family that the cluster does not use.
            if rules.uses(family) {
                result = result.and(written);
            }
        }
        result
    }

    fn families(&self) -> Vec<Family> {
        Family::ALL
            .into_iter()
            .filter(|family| self.tables[*family as usize].is_written())
            .collect()
    }

    /// The rules give the address as a source only for a while after this.
    pub fn renew(&mut self) -> io::Result<()> {
        let batch: Vec<_> = self.tables.iter().flat_map(KeptTable::renewal).collect();
        if batch.is_empty() { Ok(()) } else { self.netfilter.commit(&batch) }
    }

    /// Whether the tables still exist. The next write rebuilds one that does not.
    pub fn exist(&mut self) -> bool {
        self.tables.iter_mut().fold(true, |all, table| table.exists(&mut self.netfilter) & all)
    }

    /// Whether the tables have all their rules and elements. This reads them.
    pub fn are_whole(&mut self) -> bool {
        let generation = super::read_generation(&mut self.netfilter);
        std::mem::replace(&mut self.generation, generation) == generation
            || self
                .tables
                .iter_mut()
                .fold(true, |all, table| table.is_whole(&mut self.netfilter) & all)
    }

    fn keys(&mut self, set: &str) -> Vec<(Family, Vec<u8>)> {
        let mut all = Vec::new();
        for family in self.families() {
            // A table that is gone is noticed elsewhere.
            let keys = read_keys(&mut self.netfilter, family, set).unwrap_or_default();
            all.extend(keys.into_iter().map(|key| (family, key)));
        }
        all
    }

    /// The MACs of the latest trial packets that have reached the forward chains, and of those that
    /// have passed them.
    pub fn trials(&mut self) -> [BTreeSet<Mac>; 2] {
        [TRIED, PASSED].map(|set| {
            self.keys(set)
                .into_iter()
                .filter_map(|(_, key)| Some(Mac(key.try_into().ok()?)))
                .collect()
        })
    }

    pub fn mismatches(&mut self) -> Vec<Mismatch> {
        let read = |(family, key): (Family, Vec<u8>)| {
            let (ips, port) = key.split_at_checked(usize::from(family.bits()) / 4)?;
            let number =
                |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | u128::from(*byte));
            let (client, destination) = ips.split_at(ips.len() / 2);
            Some(Mismatch {
                client: Address::from_number(family, number(client)).0,
                destination: Address::from_number(family, number(destination)).0,
                port: u16::from_be_bytes(*port.first_chunk()?),
            })
        };
        self.keys(MISMATCHED).into_iter().filter_map(read).collect()
    }
}
