//! Finds out which of the load balancer's kernel modules are missing, by trying each in a table
//! that is never kept.

use std::net::{Ipv4Addr, SocketAddr};

use super::nft::Table;
use super::rule::Rule;
use crate::linux::netfilter::{Message, Netfilter};

const TABLE: Table = Table { family: libc::NFPROTO_INET, name: "holdfast-trial" };

/// The list is empty if the kernel refuses every table, which is no fault of these modules.
pub fn missing(netfilter: &mut Netfilter) -> Vec<&'static str> {
    let mut accepts = |trial: Option<Message>| {
        let setup = [TABLE.create(), TABLE.chain("trial", None)];
        netfilter
            .commit(&setup.into_iter().chain(trial).chain(TABLE.remove()).collect::<Vec<_>>())
            .is_ok()
    };
    if !accepts(None) {
        return Vec::new();
    }
    let rule = |rule| TABLE.rule("trial", rule);
    let trials = [
        ("nft_chain_nat", TABLE.chain("nat", Some(("nat", libc::NF_INET_PRE_ROUTING, 0)))),
        ("nft_fib_inet", rule(Rule::default().for_local_address())),
        ("nft_masq", rule(Rule::default().masquerade())),
        ("nft_nat", rule(Rule::default().dnat(SocketAddr::from((Ipv4Addr::LOCALHOST, 1))))),
        ("nft_numgen", rule(Rule::default().one_in(2))),
    ];
    trials
        .into_iter()
        .filter_map(|(module, trial)| (!accepts(Some(trial))).then_some(module))
        .collect()
}
