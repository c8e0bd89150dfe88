//! Keeps the tables that send pods' traffic out with an address. [`super::egress_rules`] has their
//! content.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Family};

use super::alive::Alive;
use super::egress_rules::{define, elements};
use super::managed::ManagedTable;
use super::nft::Table;
use crate::linux::netfilter::{Netfilter, open, protocol_family};
use crate::model::egress::{EgressLayout, EgressRules};

const NAME: &str = "holdfast-egress";

pub struct EgressTables {
    tables: [(ManagedTable<EgressLayout>, Alive); 2],
    /// While it is absent, the kernel's tables are left as they are.
    wanted: Option<Arc<EgressRules>>,
    is_stale: bool,
    /// While it is present, the tables are tried again only now and then.
    pub error: Option<String>,
}

impl EgressTables {
    pub fn new() -> Self {
        let table = |family| {
            (
                ManagedTable::new(Table { family: protocol_family(family), name: NAME }, define),
                Alive::default(),
            )
        };
        Self { tables: Family::ALL.map(table), wanted: None, is_stale: false, error: None }
    }

    pub fn set(&mut self, rules: Arc<EgressRules>) {
        self.wanted = Some(rules);
        self.is_stale = true;
        self.error = None;
    }

    pub fn is_dirty(&self) -> bool {
        self.wanted.is_some()
            && self.error.is_none()
            && (self.is_stale || self.tables.iter().any(|(table, _)| table.is_dirty()))
    }

    pub fn is_in_use(&self) -> bool {
        self.wanted.as_ref().is_some_and(|wanted| !wanted.layout.rules.is_empty())
    }

    pub fn commit(&mut self, netfilter: &mut Option<Netfilter>) {
        let Some(wanted) = &self.wanted else { return };
        self.is_stale = false;
        self.error = None;
        for ((table, _), family) in self.tables.iter_mut().zip(Family::ALL) {
            let mut layout = wanted.layout.clone();
            layout.rules.retain(|rule| rule.address.family() == family);
            let is_needed = !layout.rules.is_empty();
            table.replace_all(if is_needed { elements(wanted, family) } else { BTreeSet::new() });
            table.set_layout(if is_needed { layout } else { EgressLayout::default() });
            if let Err(error) = table.commit(open(netfilter), is_needed) {
                self.error = Some(error.to_string());
            }
        }
    }

    /// The address has just got a new lifetime.
    pub fn renew(
        &mut self,
        address: Address,
        netfilter: &mut Option<Netfilter>,
        now: Time,
    ) -> io::Result<()> {
        let (table, alive) = &mut self.tables[address.family() as usize];
        if table.installed == Some(true) {
            alive.renew(table, open(netfilter)?, now)
        } else {
            Ok(())
        }
    }

    pub fn verify(&mut self, netfilter: &mut Netfilter) -> bool {
        self.tables.iter_mut().fold(true, |whole, (table, _)| table.verify(netfilter) & whole)
    }
}
