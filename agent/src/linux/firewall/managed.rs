//! Keeps one of Holdfast's tables in the kernel, by changing single elements where it can.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use holdfast_crds::Address;
use netlink_packet_netfilter::NetfilterMessageInner::NfTables;
use netlink_packet_netfilter::nftables::{NfTablesMessage, SetElementList};

use super::netlink::{Message, Netfilter, Reply};
use super::nft::Table;
use super::ruleset::{Definition, Element};
use crate::dataplane::{Layout, PortFilter};

/// One table, and what the kernel is believed to have of it.
pub struct ManagedTable {
    pub table: Table,
    define: fn(Table, &Layout) -> Definition,
    elements_of: fn(Address, &PortFilter) -> Vec<Element>,
    /// The elements that are wanted, and those that have changed since the last commit.
    wanted: BTreeSet<Element>,
    changed: BTreeSet<Element>,
    /// Absent when the kernel's table is not known. Otherwise whether it exists.
    pub installed: Option<bool>,
}

fn count_elements(reply: Reply) -> usize {
    let Some(NfTables(NfTablesMessage::NewSetElement(message))) = reply.content() else { return 0 };
    message
        .attributes
        .iter()
        .map(|attribute| if let SetElementList::Elements(list) = attribute { list.len() } else { 0 })
        .sum()
}

impl ManagedTable {
    pub fn new(
        table: Table,
        define: fn(Table, &Layout) -> Definition,
        elements_of: fn(Address, &PortFilter) -> Vec<Element>,
    ) -> Self {
        Self { table, define, elements_of, wanted: BTreeSet::new(), changed: BTreeSet::new(), installed: None }
    }

    pub fn set_element(&mut self, element: Element, present: bool) {
        let is_change = if present { self.wanted.insert(element.clone()) } else { self.wanted.remove(&element) };
        if is_change && !self.changed.remove(&element) {
            self.changed.insert(element);
        }
    }

    pub fn replace_filter(&mut self, address: Address, old: Option<&PortFilter>, new: Option<&PortFilter>) {
        for (filter, present) in [(old, false), (new, true)] {
            for element in filter.into_iter().flat_map(|filter| (self.elements_of)(address, filter)).collect::<Vec<_>>()
            {
                self.set_element(element, present);
            }
        }
    }

    pub fn is_dirty(&self) -> bool {
        self.installed.is_none() || !self.changed.is_empty()
    }

    /// The table exists only while it has elements, unless it is `needed` anyway.
    pub fn commit(&mut self, netfilter: io::Result<&mut Netfilter>, layout: &Layout, needed: bool) -> io::Result<()> {
        let needed = needed || !self.wanted.is_empty();
        let result = netfilter.and_then(|netfilter| self.write(netfilter, layout, needed));
        if result.is_err() && !needed {
            // A kernel without nftables has nothing to remove.
            self.installed = Some(false);
            return Ok(());
        }
        result
    }

    fn write(&mut self, netfilter: &mut Netfilter, layout: &Layout, needed: bool) -> io::Result<()> {
        let changed = std::mem::take(&mut self.changed);
        // If only elements have changed and that fails, another program has changed the table, and the table is rebuilt.
        if self.installed == Some(needed)
            && (changed.is_empty() || !needed || netfilter.commit(&self.element_messages(&changed)).is_ok())
        {
            return Ok(());
        }
        self.installed = None;
        let mut batch = Vec::from(self.table.remove());
        if needed {
            let Definition { sets, timed, chains, rules } = (self.define)(self.table, layout);
            batch.push(self.table.create());
            batch.extend(sets.iter().zip(1..).map(|((name, key), id)| self.table.set(name, id, key)));
            batch.extend(timed.into_iter().chain(chains).chain(rules).chain(self.element_messages(&self.wanted)));
        }
        netfilter.commit(&batch)?;
        self.installed = Some(needed);
        Ok(())
    }

    fn element_messages(&self, elements: &BTreeSet<Element>) -> Vec<Message> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for element in elements {
            groups.entry((element.0.as_str(), self.wanted.contains(element))).or_default().push(element.1.clone());
        }
        groups.iter().flat_map(|((set, add), keys)| self.table.elements(set, *add, keys)).collect()
    }

    pub fn is_whole(&self, netfilter: &mut Netfilter, layout: &Layout) -> io::Result<bool> {
        let (definition, mut rules, mut elements) = ((self.define)(self.table, layout), 0, 0);
        netfilter.ask(&self.table.list_rules(), |_| rules += 1)?;
        for (set, _) in &definition.sets {
            netfilter.ask(&self.table.list_elements(set), |reply| elements += count_elements(reply))?;
        }
        Ok((rules, elements) == (definition.rules.len(), self.wanted.len()))
    }
}
