//! One family's table while it is being defined, and the sets that its chains share.

use std::net::IpAddr;

use holdfast_crds::{Address, Family};

use crate::linux::firewall::contents::Contents;
use crate::linux::firewall::nft::Part;
use crate::linux::firewall::rule::{Rule, rule};
use crate::model::egress::{Cluster, EgressRule, EgressRules};

// The bits of a connection's state and status.
pub const RELATED: u32 = 1 << 2;
pub const INVALID_OR_UNTRACKED: u32 = 1 | 1 << 6;
/// The connection has had a packet before this one.
pub const CONFIRMED: u32 = 1 << 3;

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
        builder.inside = builder.contents.networks("inside", family, &cluster.inside, &[]);
        builder
    }

    pub fn entries(&self) -> impl Iterator<Item = &'a EgressRule> + Clone + use<'a> {
        let family = self.family;
        self.rules.layout.rules.iter().filter(move |entry| entry.address.family() == family)
    }

    /// A set of those of the addresses that are of this table's family.
    pub fn addresses(&mut self, name: &str, ips: impl IntoIterator<Item = IpAddr>) {
        let family = self.family;
        let ours = ips.into_iter().map(Address).filter(|ip| ip.family() == family);
        self.contents.set(name, &[Part::Address(family)], ours.map(|ip| ip.octets()));
    }

    /// The kernel gives the connection's packets this source.
    pub fn has_source(&self, source: IpAddr) -> Rule {
        rule().translated_source(self.family).equals(&Address(source).octets())
    }
}
