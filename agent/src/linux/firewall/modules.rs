//! Finds out what the kernel can do, by trying each thing in a table that is never kept.

use std::net::{Ipv4Addr, SocketAddr};

use holdfast_crds::{Family, Mac};

use super::nft::Table;
use super::rule::rule;
use crate::linux::netfilter::{Message, Netfilter, protocol_family};
use crate::linux::wire::trial;
use crate::model::connections::Hop;
use crate::model::network::LOOPBACK;

const NAME: &str = "holdfast-trial";
const CHAIN: &str = "trial";

#[derive(Clone, Copy, PartialEq)]
pub struct Abilities {
    /// The kernel can pass a packet to another node.
    pub passes: bool,
    /// It can rewrite a packet's destination, which it refuses in a user namespace.
    pub disguises: bool,
}

fn accepts(
    netfilter: &mut Netfilter,
    table: Table,
    trial: impl IntoIterator<Item = Message>,
) -> bool {
    let setup = [table.create(), table.chain(CHAIN, None)];
    netfilter.commit(&Vec::from_iter(setup.into_iter().chain(trial).chain(table.remove()))).is_ok()
}

/// The modules that the load balancer lacks. The list is empty if the kernel refuses every table,
/// which is no fault of these modules.
pub fn missing(netfilter: &mut Netfilter) -> Vec<&'static str> {
    let table = Table { family: libc::NFPROTO_INET, name: NAME };
    if !accepts(netfilter, table, None) {
        return Vec::new();
    }
    let trials = [
        ("nft_chain_nat", table.chain("nat", Some(("nat", libc::NF_INET_PRE_ROUTING, 0)))),
        ("nft_fib_inet", table.rule(CHAIN, rule().for_local_address())),
        ("nft_masq", table.rule(CHAIN, rule().masquerade())),
        ("nft_nat", table.rule(CHAIN, rule().dnat(SocketAddr::from((Ipv4Addr::LOCALHOST, 1))))),
        ("nft_numgen", table.rule(CHAIN, rule().one_in(2))),
    ];
    trials
        .into_iter()
        .filter_map(|(module, trial)| (!accepts(netfilter, table, [trial])).then_some(module))
        .collect()
}

pub fn for_passing(netfilter: &mut Netfilter, family: Family) -> Abilities {
    let table = Table { family: protocol_family(family), name: NAME };
    let hop = Hop { link: LOOPBACK, ip: trial::source(family).0, mac: Mac::default() };
    let passing = [
        rule().pass_to(hop),
        rule().source_port().hashes_to(0, 1, 2),
        rule().for_local_address().reset(),
    ];
    let disguise = rule().next_hop(family).set_destination(family);
    Abilities {
        passes: accepts(netfilter, table, passing.map(|rule| table.rule(CHAIN, rule))),
        disguises: accepts(netfilter, table, [table.rule(CHAIN, disguise)]),
    }
}
