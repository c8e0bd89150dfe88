//! Makes other nodes' pings tell the truth beside kube-proxy in IPVS mode.
//!
//! There every node's kernel has every Service's address, and kube-proxy rejects new pings to it
//! but not those that began earlier. So a node might answer although it does not hold the address,
//! or not answer although it does. This table lets an agent's ping past kube-proxy while the kernel
//! has Holdfast's copy of the address, and otherwise drops it. The copies lapse when the agent is
//! dead, and a moment later so does the gate's one timed set.

use std::collections::BTreeSet;
use std::io;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Family};
use libc::NFT_PAYLOAD_TRANSPORT_HEADER;

use super::alive::{self, Alive};
use super::managed::ManagedTable;
use super::nft::{Part, Table};
use super::rule::Rule;
use super::ruleset::{Definition, Element, set};
use crate::dataplane::PortFilter;
use crate::linux::netfilter::Netfilter;
use crate::linux::wire::ECHO_ID;
use crate::linux::wire::icmp::Icmp;
use crate::model::maps::SetOrRemove;

const TABLE: Table = Table { family: libc::NFPROTO_INET, name: "holdfast-ipvs" };
/// This priority comes before connection tracking.
const RAW: i32 = -300;

pub struct PingGate {
    pub table: ManagedTable<()>,
    held: BTreeSet<Address>,
    alive: Alive,
}

impl PingGate {
    pub fn new() -> Self {
        Self {
            table: ManagedTable::new(TABLE, define),
            held: BTreeSet::new(),
            alive: Alive::default(),
        }
    }

    pub fn set_held(&mut self, address: Address, is_held: bool) {
        self.held.set(address, is_held);
        self.table.set_element((set("held", address.family()), address.octets()), is_held);
    }

    pub fn set_all_held(&mut self, addresses: BTreeSet<Address>) {
        for address in &self.held ^ &addresses {
            self.set_held(address, addresses.contains(&address));
        }
    }

    /// An address has just got a new lifetime.
    pub fn keep_open(&mut self, netfilter: &mut Netfilter, now: Time) -> io::Result<()> {
        self.alive.renew(&self.table, netfilter, now)
    }
}

pub fn elements(address: Address, filter: &PortFilter) -> Vec<Element> {
    Vec::from_iter(filter.gates_pings.then(|| (set("gated", address.family()), address.octets())))
}

fn define(table: Table, _: &()) -> Definition {
    let mut all = Definition::default();
    alive::define(table, &mut all);
    all.chains.push(table.chain("arriving", Some(("filter", libc::NF_INET_PRE_ROUTING, RAW))));
    for family in Family::ALL {
        let gated = set("gated", family);
        let held = set("held", family);
        // An agent's ping has a time to live of 1, so it is never a packet that this node would
        // forward.
        let ping = Rule::default()
            .family(family)
            .icmp(family, Icmp::of(family).echo_request)
            .payload(NFT_PAYLOAD_TRANSPORT_HEADER, 4, 2)
            .equals(&ECHO_ID)
            .time_to_live(family)
            .equals(&[1])
            .destination(family)
            .found_in(&gated);
        let for_held = alive::test(ping.clone().destination(family).found_in(&held));
        all.rules.extend([
            table.rule("arriving", for_held.untrack().accept()),
            table.rule("arriving", ping.discard()),
        ]);
        all.sets.extend([gated, held].map(|name| (name, vec![Part::Address(family)])));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::firewall::text::{render, with_elements};

    #[test]
    fn an_agents_ping_passes_only_while_the_address_is_held() {
        let filter = PortFilter { gates_pings: true, ..PortFilter::default() };
        let gated =
            ["192.0.2.64", "2001:db8::64"].map(|text| elements(text.parse().unwrap(), &filter));
        let all = with_elements(TABLE, define(TABLE, &()), gated.concat());
        insta::assert_snapshot!("ping_gate", render(&all));
    }
}
