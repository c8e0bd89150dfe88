//! All that one table has, and the messages that turn one such table into another.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use netlink_packet_netfilter::nftables::DataAttribute;

use super::nft::{Part, Table};
use super::rule::Rule;
use crate::linux::netfilter::Message;

#[derive(Default)]
pub struct Contents {
    /// A name always stands for the same kind of set, with the same key.
    pub sets: BTreeMap<String, Set>,
    pub chains: BTreeMap<String, Chain>,
}

pub struct Set {
    pub kind: SetKind,
    pub key: Vec<Part>,
    /// The keys, each with its value if this is a map.
    pub elements: BTreeMap<Vec<u8>, Option<DataAttribute>>,
}

pub enum SetKind {
    Plain,
    /// Its values are of this kind, or else verdicts.
    Map(Option<Part>),
    /// Ranges of addresses, which never change.
    Ranges(Vec<RangeInclusive<u128>>),
    /// Its elements last this long.
    Timed(Duration),
    /// The rules put elements into it, which last this long.
    Filled(Duration),
}

#[derive(PartialEq)]
pub struct Chain {
    /// The chain's type, its hook and its priority.
    pub hook: Option<(&'static str, i32, i32)>,
    pub rules: Vec<Rule>,
}

impl Set {
    fn create(&self, table: Table, name: &str, id: u32) -> Vec<Message> {
        let key = &self.key;
        vec![match &self.kind {
            SetKind::Plain => table.set(name, id, key),
            SetKind::Map(value) => table.map(name, id, key, *value),
            SetKind::Timed(lifetime) => table.timed_set(name, id, key, *lifetime),
            SetKind::Filled(lifetime) => table.filled_set(name, id, key, *lifetime),
            SetKind::Ranges(ranges) => return table.range_set(name, id, table.ip_family(), ranges),
        }]
    }

    /// The elements that `other` lacks, or has with another value.
    fn beyond<'a>(&'a self, other: Option<&Self>) -> Vec<(&'a Vec<u8>, &'a Option<DataAttribute>)> {
        let in_other = |key: &Vec<u8>| other.and_then(|other| other.elements.get(key));
        self.elements.iter().filter(|(key, value)| in_other(key) != Some(value)).collect()
    }
}

impl Contents {
    /// The batch that changes a table with the contents `old` into one with these. Whatever is
    /// named is made before, and removed after, the rules and elements that name it.
    pub fn changes_from(&self, old: &Self, table: Table) -> Vec<Message> {
        let mut batch = Vec::new();
        for ((name, set), id) in self.sets.iter().zip(1..) {
            if !old.sets.contains_key(name) {
                batch.extend(set.create(table, name, id));
            }
        }
        for (name, chain) in &self.chains {
            if !old.chains.contains_key(name) {
                batch.push(table.chain(name, chain.hook));
            }
        }
        for (name, chain) in &old.chains {
            if self.chains.get(name) != Some(chain) {
                batch.push(table.flush_chain(name));
            }
        }
        for (name, chain) in &self.chains {
            if old.chains.get(name) != Some(chain) {
                batch.extend(chain.rules.iter().map(|rule| table.rule(name, rule.clone())));
            }
        }
        for (name, set) in &self.sets {
            let before = old.sets.get(name);
            let gone = before.map(|before| before.beyond(Some(set))).unwrap_or_default();
            let gone: Vec<_> = gone.into_iter().map(|(key, _)| key.clone()).collect();
            batch.extend(table.elements(name, false, &gone));
            batch.extend(table.insert(name, &set.beyond(before)));
        }
        let sets = old.sets.keys().filter(|name| !self.sets.contains_key(*name));
        batch.extend(sets.map(|name| table.remove_set(name)));
        let chains = old.chains.keys().filter(|name| !self.chains.contains_key(*name));
        batch.extend(chains.map(|name| table.remove_chain(name)));
        batch
    }
}
