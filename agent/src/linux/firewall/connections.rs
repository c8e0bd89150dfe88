//! The tables that keep connections across a move. There is one for each family, because `inet` has
//! no `dup`.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};

use holdfast_crds::{Address, Family};
use libc::{
    NF_INET_FORWARD, NF_INET_LOCAL_IN, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING, NFT_CT_DIRECTION,
    NFT_CT_STATUS,
};

use super::managed::ManagedTable;
use super::nft::{Part, Table};
use super::rule::Rule;
use super::ruleset::{Definition, EARLY, Element, REPLY, WAS_DNATTED};
use crate::linux::netfilter::{Netfilter, open, protocol_family};
use crate::linux::wire::icmp::Icmp;
use crate::model::connections::{ConnectionRules, DrainChain};
use crate::model::maps::SetOrRemove;
use crate::model::network::LinkId;

const NAME: &str = "holdfast-connections";
const TRANSLATED: &str = "translated";
const AWAITING: &str = "awaiting-copies";
/// This priority comes before the load balancer's masquerade (90), and those of kube-proxy and the
/// CNI (100).
const BEFORE_MASQUERADE: i32 = 85;
/// kube-proxy clears this mark when it masquerades. Left on a packet, it would have an overlay's
/// outer packet masqueraded.
const KUBE_PROXY_MARK: u32 = 0x4000;

#[derive(Default, PartialEq)]
struct Layout {
    chains: BTreeSet<DrainChain>,
    /// The links that do not lead to this node's pods, or `None` if no address is replicated.
    outward: Option<BTreeSet<LinkId>>,
}

pub struct ConnectionTables {
    tables: [ManagedTable<Layout>; 2],
    by_address: BTreeMap<Address, ConnectionRules>,
    outward: BTreeSet<LinkId>,
    layouts_are_stale: bool,
    /// While there is an error, the tables are tried again only now and then.
    pub error: Option<String>,
}

impl ConnectionTables {
    /// A program writes the tables only if `is_ours` is true.
    pub fn new(is_ours: bool) -> Self {
        let tables = Family::ALL.map(|family| {
            let mut table =
                ManagedTable::new(Table { family: protocol_family(family), name: NAME }, define);
            table.installed = (!is_ours).then_some(false);
            table
        });
        Self {
            tables,
            by_address: BTreeMap::new(),
            outward: BTreeSet::new(),
            layouts_are_stale: false,
            error: None,
        }
    }

    pub fn set(&mut self, address: Address, rules: Option<ConnectionRules>) {
        let new = rules.as_ref().map(|rules| elements(address, rules));
        let old = self.by_address.set(address, rules);
        self.tables[address.family() as usize].replace(old.map(|old| elements(address, &old)), new);
        self.layouts_are_stale = true;
    }

    pub fn set_outward(&mut self, outward: BTreeSet<LinkId>) {
        self.outward = outward;
        self.layouts_are_stale = true;
    }

    pub fn is_dirty(&self) -> bool {
        self.error.is_none()
            && (self.layouts_are_stale || self.tables.iter().any(ManagedTable::is_dirty))
    }

    pub fn commit(&mut self, netfilter: &mut Option<Netfilter>) {
        self.layouts_are_stale = false;
        self.error = None;
        for (table, family) in self.tables.iter_mut().zip(Family::ALL) {
            let by_address = self
                .by_address
                .iter()
                .filter(|(address, _)| address.family() == family)
                .map(|(_, rules)| rules);
            let replicates =
                by_address.clone().any(|rules| rules.translates || rules.awaits_copies);
            let chains = by_address.filter_map(|rules| rules.chain.clone()).collect();
            table.set_layout(Layout { chains, outward: replicates.then(|| self.outward.clone()) });
            if let Err(error) = table.commit(open(netfilter), false) {
                self.error = Some(error.to_string());
            }
        }
    }

    pub fn verify(&mut self, netfilter: &mut Netfilter) -> bool {
        self.tables.iter_mut().fold(true, |whole, table| table.verify(netfilter) & whole)
    }
}

/// The name of a drain chain in nftables, and of the set of the addresses that use it.
fn name_of(chain: &DrainChain) -> String {
    let mut hasher = DefaultHasher::new();
    chain.hash(&mut hasher);
    format!("drain-{:016x}", hasher.finish())
}

fn elements(address: Address, rules: &ConnectionRules) -> Vec<Element> {
    let sets = [
        rules.chain.as_ref().map(name_of),
        rules.translates.then(|| TRANSLATED.into()),
        rules.awaits_copies.then(|| AWAITING.into()),
    ];
    sets.into_iter().flatten().map(|set| (set, address.octets())).collect()
}

fn define(table: Table, layout: &Layout) -> Definition {
    let family = table.ip_family();
    let mut all = Definition::default();
    all.chains.push(table.chain("arriving", Some(("filter", NF_INET_PRE_ROUTING, EARLY))));
    if let Some(outward) = &layout.outward {
        replicate(table, family, outward, &mut all);
    }
    if !layout.chains.is_empty() {
        all.chains.push(table.chain("forwarded", Some(("filter", NF_INET_FORWARD, EARLY))));
    }
    for chain in &layout.chains {
        let name = name_of(chain);
        let unknown = Rule::default().of_unknown_connection().destination(family).found_in(&name);
        let about_size = unknown.clone().icmp(family, Icmp::of(family).too_big);
        all.rules.extend([
            table.rule("arriving", unknown.clone().continues_tcp().jump(&name)),
            table.rule("arriving", about_size.clone().jump(&name)),
            // At the end of the chain, a packet that no service proxy takes would be routed back to
            // the holder.
            table.rule("forwarded", unknown.continues_tcp().reset()),
            table.rule("forwarded", about_size.discard()),
        ]);
        all.chains.push(table.chain(&name, None));
        all.rules.extend(pass_on(chain, family).into_iter().map(|rule| table.rule(&name, rule)));
        all.sets.push((name, vec![Part::Address(family)]));
    }
    all
}

/// The rules that send a packet along the drain chain.
fn pass_on(chain: &DrainChain, family: Family) -> Vec<Rule> {
    // The kernel lowers the time to live of a packet that it passes on, but does not stop at zero.
    let mut rules = vec![Rule::default().time_to_live(family).at_most(&[1]).discard()];
    for mac in &chain.upstream {
        let from_upstream = Rule::default().source_mac().equals(&mac.0);
        rules.push(match chain.next {
            Some(hop) => from_upstream.pass_to(hop),
            None => from_upstream.go_back(),
        });
    }
    for hop in &chain.entries {
        rules.push(Rule::default().source_mac().differs_from(&hop.mac.0).pass_to(*hop));
    }
    rules
}

fn replicate(table: Table, family: Family, outward: &BTreeSet<LinkId>, all: &mut Definition) {
    all.sets.extend([TRANSLATED, AWAITING].map(|name| (name.into(), vec![Part::Address(family)])));
    all.chains.extend([
        table.chain("local", Some(("filter", NF_INET_LOCAL_IN, EARLY))),
        table.chain("leaving", Some(("nat", NF_INET_POST_ROUTING, BEFORE_MASQUERADE))),
        table.chain("from-outside", None),
    ]);
    let awaited = Rule::default().destination(family).found_in(AWAITING);
    // A pod on this node answers the address, and the entry for that has not been replaced by the
    // copy yet.
    let from_own_pod = awaited
        .clone()
        .conntrack(NFT_CT_DIRECTION)
        .equals(&REPLY)
        .conntrack(NFT_CT_STATUS)
        .lacks_bits(WAS_DNATTED);
    all.rules.extend([
        table.rule(
            "arriving",
            awaited.of_unknown_connection().continues_tcp().for_local_address().discard(),
        ),
        table.rule("local", from_own_pod.protocol(libc::IPPROTO_TCP).discard()),
    ]);
    let to_address =
        Rule::default().protocol(libc::IPPROTO_TCP).conntrack(NFT_CT_STATUS).has_bits(WAS_DNATTED);
    let to_address = to_address.original_destination(family).found_in(TRANSLATED);
    for link in outward.iter().map(|link| link.to_ne_bytes()) {
        let to_other_node =
            Rule::default().meta(libc::NFT_META_OIF).equals(&link).set_mark(KUBE_PROXY_MARK, 0);
        all.rules.extend([
            table.rule(
                "leaving",
                to_address.clone().meta(libc::NFT_META_IIF).equals(&link).jump("from-outside"),
            ),
            table.rule(
                "from-outside",
                to_other_node.original_destination(family).snat(family, None),
            ),
        ]);
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Mac;
    use insta::assert_snapshot;

    use super::*;
    use crate::linux::firewall::text::{render, with_elements};
    use crate::model::connections::Hop;

    /// The start of the addresses of each family.
    const NETWORKS: [&str; 2] = ["192.0.2.", "2001:db8::"];

    fn table_text(network: &str, layout: &Layout, rules: &ConnectionRules) -> String {
        let address: Address = format!("{network}64").parse().unwrap();
        let table = Table { family: protocol_family(address.family()), name: NAME };
        render(&with_elements(table, define(table, layout), elements(address, rules)))
    }

    #[test]
    fn packets_of_unknown_connections_go_down_the_drain_chain() {
        let mut text = String::new();
        // This node is in the middle of the IPv4 chain, and at the end of the IPv6 chain.
        for (network, next) in NETWORKS.into_iter().zip([Some(3), None]) {
            let hop = |node: u8| Hop {
                link: 2,
                ip: format!("{network}{node}").parse().unwrap(),
                mac: Mac([2, 0, 0, 0, 0, node]),
            };
            let chain = DrainChain {
                entries: [2].into_iter().chain(next).map(hop).collect(),
                upstream: vec![hop(2).mac],
                next: next.map(hop),
            };
            // The hash differs between machines and between releases of Rust.
            let name = name_of(&chain);
            let layout = Layout { chains: [chain.clone()].into(), outward: None };
            let rules = ConnectionRules { chain: Some(chain), ..ConnectionRules::default() };
            text += &table_text(network, &layout, &rules).replace(&name, "drain-HASH");
        }
        assert_snapshot!("drain_chain", text);
    }

    #[test]
    fn replicated_connections_get_the_address_as_their_source() {
        let layout = Layout { chains: BTreeSet::new(), outward: Some([2].into()) };
        let rules = ConnectionRules { chain: None, translates: true, awaits_copies: true };
        let tables = NETWORKS.map(|network| table_text(network, &layout, &rules));
        assert_snapshot!("replication", tables.concat());
    }
}
