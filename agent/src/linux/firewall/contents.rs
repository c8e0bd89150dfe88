//! All that one table has, and the messages that turn one such table into another.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use holdfast_crds::{Address, Family, names};
use ipnet::IpNet;
use netlink_packet_netfilter::nftables::DataAttribute;
use rangemap::RangeInclusiveSet;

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

/// A name that stands for the content, so that equal things are shared and none is ever changed.
pub fn name_by_content(kind: &str, content: &impl std::fmt::Debug) -> String {
    format!("{kind}-{:016x}", names::stable_hash(&format!("{content:?}")))
}

impl Contents {
    pub fn chain(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        self.chains.insert(name.into(), Chain { hook: None, rules: rules.into_iter().collect() });
    }

    pub fn hook(&mut self, name: &str, hook: (&'static str, i32, i32), rules: Vec<Rule>) {
        self.chains.insert(name.into(), Chain { hook: Some(hook), rules });
    }

    /// A set to which only the kernel, or a renewal, adds anything.
    pub fn empty_set(&mut self, name: &str, kind: SetKind, key: &[Part]) {
        self.sets.insert(name.into(), Set { kind, key: key.into(), elements: BTreeMap::new() });
    }

    pub fn set(&mut self, name: &str, key: &[Part], keys: impl IntoIterator<Item = Vec<u8>>) {
        let elements = keys.into_iter().map(|key| (key, None)).collect();
        self.sets.insert(name.into(), Set { kind: SetKind::Plain, key: key.into(), elements });
    }

    /// A map whose values are of the kind `value`, or else verdicts.
    pub fn map(
        &mut self,
        name: &str,
        (key, value): (&[Part], Option<Part>),
        pairs: impl IntoIterator<Item = (Vec<u8>, DataAttribute)>,
    ) {
        let elements = pairs.into_iter().map(|(key, value)| (key, Some(value))).collect();
        self.sets.insert(name.into(), Set { kind: SetKind::Map(value), key: key.into(), elements });
    }

    /// Returns the name of a set of the family's addresses in `networks` and not in `excluded`.
    pub fn networks(
        &mut self,
        kind: &str,
        family: Family,
        networks: &[IpNet],
        excluded: &[IpNet],
    ) -> String {
        let mut ranges = RangeInclusiveSet::new();
        let range =
            |net: &IpNet| Address(net.network()).number()..=Address(net.broadcast()).number();
        let is_ours = |net: &&IpNet| Family::of(net.addr()) == family;
        ranges.extend(networks.iter().filter(is_ours).map(range));
        for net in excluded.iter().filter(is_ours) {
            ranges.remove(range(net));
        }
        let ranges = Vec::from_iter(ranges);
        let name = name_by_content(kind, &ranges);
        self.empty_set(&name, SetKind::Ranges(ranges), &[Part::Address(family)]);
        name
    }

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
