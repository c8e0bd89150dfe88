//! One family's table while it is being defined, and the sets that its chains share.

use std::collections::BTreeMap;
use std::net::IpAddr;

use holdfast_crds::{Address, Family, names};
use ipnet::IpNet;
use netlink_packet_netfilter::nftables::DataAttribute;
use rangemap::RangeInclusiveSet;

use crate::linux::firewall::contents::{Chain, Contents, Set, SetKind};
use crate::linux::firewall::nft::Part;
use crate::linux::firewall::rule::Rule;
use crate::model::egress::{Cluster, EgressRule, EgressRules};

// The bits of a connection's state and status.
pub const RELATED: u32 = 1 << 2;
pub const INVALID_OR_UNTRACKED: u32 = 1 | 1 << 6;
/// The connection has had a packet before this one.
pub const CONFIRMED: u32 = 1 << 3;

pub fn rule() -> Rule {
    Rule::default()
}

/// A name that stands for the content, so that equal things are shared and none is ever changed.
pub fn name_by_content(kind: &str, content: &impl std::fmt::Debug) -> String {
    format!("{kind}-{:016x}", names::stable_hash(&format!("{content:?}")))
}

pub struct Builder<'a> {
    pub rules: &'a EgressRules,
    pub cluster: &'a Cluster,
    pub family: Family,
    /// The name of the set of the destinations inside the cluster.
    pub inside: String,
    pub contents: Contents,
}

impl<'a> Builder<'a> {
    pub fn new(rules: &'a EgressRules, family: Family) -> Self {
        let cluster = &rules.layout.cluster;
        let mut builder =
            Self { rules, cluster, family, inside: String::new(), contents: Contents::default() };
        builder.inside = builder.networks("inside", &cluster.inside, &[]);
        builder
    }

    pub fn entries(&self) -> impl Iterator<Item = &'a EgressRule> + Clone + use<'a> {
        let family = self.family;
        self.rules.layout.rules.iter().filter(move |entry| entry.address.family() == family)
    }

    pub fn chain(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        let rules = rules.into_iter().collect();
        self.contents.chains.insert(name.into(), Chain { hook: None, rules });
    }

    pub fn hook(&mut self, name: &str, hook: (&'static str, i32, i32), rules: Vec<Rule>) {
        self.contents.chains.insert(name.into(), Chain { hook: Some(hook), rules });
    }

    /// A set to which only the kernel, or a renewal, adds anything.
    pub fn empty_set(&mut self, name: &str, kind: SetKind, key: &[Part]) {
        let set = Set { kind, key: key.into(), elements: BTreeMap::new() };
        self.contents.sets.insert(name.into(), set);
    }

    pub fn set(&mut self, name: &str, key: &[Part], keys: impl IntoIterator<Item = Vec<u8>>) {
        let elements = keys.into_iter().map(|key| (key, None)).collect();
        let set = Set { kind: SetKind::Plain, key: key.into(), elements };
        self.contents.sets.insert(name.into(), set);
    }

    /// A map whose values are of the kind `value`, or else verdicts.
    pub fn map(
        &mut self,
        name: &str,
        (key, value): (Part, Option<Part>),
        pairs: impl IntoIterator<Item = (Vec<u8>, DataAttribute)>,
    ) {
        let elements = pairs.into_iter().map(|(key, value)| (key, Some(value))).collect();
        let set = Set { kind: SetKind::Map(value), key: vec![key], elements };
        self.contents.sets.insert(name.into(), set);
    }

    /// A set of those of the addresses that are of this table's family.
    pub fn addresses(&mut self, name: &str, ips: impl IntoIterator<Item = IpAddr>) {
        let family = self.family;
        let ours = ips.into_iter().map(Address).filter(|ip| ip.family() == family);
        self.set(name, &[Part::Address(family)], ours.map(|ip| ip.octets()));
    }

    /// Returns the name of a set of the addresses in `networks` and not in `excluded`.
    pub fn networks(&mut self, kind: &str, networks: &[IpNet], excluded: &[IpNet]) -> String {
        let mut ranges = RangeInclusiveSet::new();
        let range =
            |net: &IpNet| Address(net.network()).number()..=Address(net.broadcast()).number();
        let is_ours = |net: &&IpNet| Family::of(net.addr()) == self.family;
        ranges.extend(networks.iter().filter(is_ours).map(range));
        for net in excluded.iter().filter(is_ours) {
            ranges.remove(range(net));
        }
        let ranges = Vec::from_iter(ranges);
        let name = name_by_content(kind, &ranges);
        self.empty_set(&name, SetKind::Ranges(ranges), &[Part::Address(self.family)]);
        name
    }

    /// The kernel gives the connection's packets this source.
    pub fn has_source(&self, source: IpAddr) -> Rule {
        rule().translated_source(self.family).equals(&Address(source).octets())
    }
}
