//! Keeps one of Holdfast's tables in the kernel, by changing single elements where it can.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use super::nft::Table;
use super::ruleset::{Definition, Element};
use crate::linux::netfilter::{Message, Netfilter};

/// One table, and what the kernel is believed to have of it. Its rules follow from a layout.
pub struct ManagedTable<L> {
    pub table: Table,
    define: fn(Table, &L) -> Definition,
    layout: L,
    /// The elements that are wanted, and those that have changed since the last commit.
    wanted: BTreeSet<Element>,
    changed: BTreeSet<Element>,
    /// Absent when the kernel's table is not known. Otherwise whether it exists.
    pub installed: Option<bool>,
}

impl<L: Default + PartialEq> ManagedTable<L> {
    pub fn new(table: Table, define: fn(Table, &L) -> Definition) -> Self {
        Self {
            table,
            define,
            layout: L::default(),
            wanted: BTreeSet::new(),
            changed: BTreeSet::new(),
            installed: None,
        }
    }

    /// A change rebuilds the table.
    pub fn set_layout(&mut self, layout: L) {
        if layout != self.layout {
            self.layout = layout;
            self.installed = None;
        }
    }

    pub fn set_element(&mut self, element: Element, present: bool) {
        let is_change = if present {
            self.wanted.insert(element.clone())
        } else {
            self.wanted.remove(&element)
        };
        if is_change && !self.changed.remove(&element) {
            self.changed.insert(element);
        }
    }

    pub fn replace(&mut self, old: Option<Vec<Element>>, new: Option<Vec<Element>>) {
        for (elements, present) in [(old, false), (new, true)] {
            for element in elements.into_iter().flatten() {
                self.set_element(element, present);
            }
        }
    }

    pub fn is_dirty(&self) -> bool {
        self.installed.is_none() || !self.changed.is_empty()
    }

    /// The table exists only while it has elements, unless it is `needed` anyway.
    pub fn commit(
        &mut self,
        netfilter: io::Result<&mut Netfilter>,
        needed: bool,
    ) -> io::Result<()> {
        let needed = needed || !self.wanted.is_empty();
        let result = netfilter.and_then(|netfilter| self.write(netfilter, needed));
        if result.is_err() && !needed {
            // A kernel without nftables has nothing to remove.
            self.installed = Some(false);
            self.changed.clear();
            return Ok(());
        }
        result
    }

    fn write(&mut self, netfilter: &mut Netfilter, needed: bool) -> io::Result<()> {
        let changed = std::mem::take(&mut self.changed);
        // If only elements have changed and that fails, another program has changed the table, and
        // the table is rebuilt.
        if self.installed == Some(needed)
            && (changed.is_empty()
                || !needed
                || netfilter.commit(&self.element_messages(&changed)).is_ok())
        {
            return Ok(());
        }
        self.installed = None;
        let mut batch = Vec::from(self.table.remove());
        if needed {
            let Definition { sets, fixed, chains, rules } = (self.define)(self.table, &self.layout);
            batch.push(self.table.create());
            batch.extend(
                sets.iter().zip(1..).map(|((name, key), id)| self.table.set(name, id, key)),
            );
            batch.extend(
                fixed
                    .into_iter()
                    .chain(chains)
                    .chain(rules)
                    .chain(self.element_messages(&self.wanted)),
            );
        }
        netfilter.commit(&batch)?;
        self.installed = Some(needed);
        Ok(())
    }

    fn element_messages(&self, elements: &BTreeSet<Element>) -> Vec<Message> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for element in elements {
            groups
                .entry((element.0.as_str(), self.wanted.contains(element)))
                .or_default()
                .push(element.1.clone());
        }
        groups.iter().flat_map(|((set, add), keys)| self.table.elements(set, *add, keys)).collect()
    }

    /// Whether the kernel's table is as it was written. If not, the next commit rebuilds it.
    pub fn verify(&mut self, netfilter: &mut Netfilter) -> bool {
        let is_damaged = self.installed == Some(true)
            && !self.is_dirty()
            && !self.is_whole(netfilter).unwrap_or(false);
        if is_damaged {
            self.installed = None;
        }
        !is_damaged
    }

    fn is_whole(&self, netfilter: &mut Netfilter) -> io::Result<bool> {
        let definition = (self.define)(self.table, &self.layout);
        let mut rules = 0;
        let mut elements = 0;
        netfilter.ask(&self.table.list_rules(), |_| rules += 1)?;
        for (set, _) in &definition.sets {
            netfilter.ask(&self.table.list_elements(set), |reply| {
                elements += reply.count_set_elements()
            })?;
        }
        Ok((rules, elements) == (definition.rules.len(), self.wanted.len()))
    }
}
