//! Keeps a table's [`Contents`] in the kernel, by writing only what has changed.

use std::io;

use netlink_packet_netfilter::NetfilterMessageInner::NfTables;
use netlink_packet_netfilter::nftables::{ChainAttribute, NfTablesMessage, SetAttribute};

use super::alive;
use super::contents::{Contents, SetKind};
use super::nft::Table;
use crate::linux::netfilter::{Message, Netfilter};

pub struct KeptTable {
    pub table: Table,
    /// What the kernel has, if that is known and the table exists.
    written: Option<Contents>,
}

impl KeptTable {
    pub fn new(table: Table) -> Self {
        Self { table, written: None }
    }

    pub fn is_written(&self) -> bool {
        self.written.is_some()
    }

    /// With no contents, the table is removed.
    pub fn write(&mut self, netfilter: &mut Netfilter, new: Option<Contents>) -> io::Result<()> {
        let table = self.table;
        let old = self.written.take();
        let Some(new) = new else { return netfilter.commit(&table.remove()) };
        let commit = |netfilter: &mut Netfilter, mut batch: Vec<Message>, old: &Contents| {
            batch.extend(new.changes_from(old, table));
            if batch.is_empty() {
                return Ok(());
            }
            if new.sets.contains_key(alive::SET) {
                batch.extend(alive::renewal(table));
            }
            netfilter.commit(&batch)
        };
        let nothing = Contents::default();
        let changed = match old {
            Some(old) => commit(netfilter, Vec::new(), &old),
            None => clearing(netfilter, table, &new)
                .and_then(|batch| commit(netfilter, batch, &nothing)),
        };
        // There is no table yet, or another program has edited it.
        if changed.is_err() {
            commit(
                netfilter,
                table.remove().into_iter().chain([table.create()]).collect(),
                &nothing,
            )?;
        }
        self.written = Some(new);
        Ok(())
    }

    /// The messages that keep the table's [`alive`] set from lapsing.
    pub fn renewal(&self) -> Vec<Message> {
        if self.is_written() { alive::renewal(self.table) } else { Vec::new() }
    }

    /// Whether a table that has been written still exists. If not, the next write rebuilds it.
    pub fn exists(&mut self, netfilter: &mut Netfilter) -> bool {
        self.written.take_if(|_| netfilter.ask(&self.table.look_up(), |_| {}).is_err()).is_none()
    }

    /// The same for all of its rules and elements. This reads them.
    pub fn is_whole(&mut self, netfilter: &mut Netfilter) -> bool {
        self.written
            .take_if(|contents| !has_all(netfilter, self.table, contents).unwrap_or(false))
            .is_none()
    }
}

/// The messages that empty the last agent's table, apart from what its rules have noted for `new`.
fn clearing(netfilter: &mut Netfilter, table: Table, new: &Contents) -> io::Result<Vec<Message>> {
    netfilter.ask(&table.look_up(), |_| {})?;
    let is_kept =
        |name: &str| new.sets.get(name).is_some_and(|set| matches!(set.kind, SetKind::Filled(_)));
    let mut batch = vec![table.flush_rules()];
    for request in [table.list_sets(), table.list_chains()] {
        netfilter.ask(&request, |reply| {
            match reply.mentions(table.name).then(|| reply.content()).flatten() {
                Some(NfTables(NfTablesMessage::NewSet(set))) => {
                    batch.extend(set.attributes.iter().find_map(|attribute| match attribute {
                        SetAttribute::Name(name) if !is_kept(name) => Some(table.remove_set(name)),
                        _ => None,
                    }));
                }
                Some(NfTables(NfTablesMessage::NewChain(chain)))
                    if chain.attributes.contains(&ChainAttribute::Table(table.name.into())) =>
                {
                    batch.extend(chain.attributes.iter().find_map(|attribute| match attribute {
                        ChainAttribute::Name(name) => Some(table.remove_chain(name)),
                        _ => None,
                    }));
                }
                _ => {}
            }
        })?;
    }
    Ok(batch)
}

fn has_all(netfilter: &mut Netfilter, table: Table, contents: &Contents) -> io::Result<bool> {
    let mut missing: isize = contents.chains.values().map(|chain| chain.rules.len() as isize).sum();
    netfilter.ask(&table.list_rules(), |_| missing -= 1)?;
    for (name, set) in &contents.sets {
        if missing == 0 && matches!(set.kind, SetKind::Plain | SetKind::Map(_)) {
            missing = set.elements.len() as isize;
            netfilter.ask(&table.list_elements(name), |reply| {
                missing -= reply.count_set_elements() as isize
            })?;
        }
    }
    Ok(missing == 0)
}
