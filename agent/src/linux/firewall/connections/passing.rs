//! The rules that carry a [`Passing`] out. They see only packets whose flows this node does not know.
//!
//! Chains are named by their content, so addresses with the same nodes share them. A chain that
//! returns leaves the packet to this node.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_crds::{Address, Family, Port, names};
use libc::{
    IPPROTO_TCP, NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NFT_CT_STATE, NFT_META_IIF,
    NFT_META_L4PROTO, NFT_META_PRIORITY,
};

use crate::linux::firewall::contents::{Contents, SetKind, name_by_content};
use crate::linux::firewall::nft::Part;
use crate::linux::firewall::rule::{INVALID, NEW, Rule, jump_to, rule, value};
use crate::linux::firewall::ruleset::{front_key, front_parts};
use crate::linux::wire::icmp::Icmp;
use crate::linux::wire::trial;
use crate::model::connections::{
    Choice, ConnectionRules, Hop, Passing, PortRule, Share, Step, Way,
};

const FRONTS: &str = "fronts";
const REST: &str = "rest";
const TRIALS: &str = "trials";
const TAGS: &str = "tags";
const TAGGED: &str = "tagged";
const WAITING: &str = "waiting";
const WAITED: &str = "waited";
/// For how long [`Step::Wait`] drops a connection's packets, and then resets them.
const WAIT: Duration = Duration::from_secs(2);
const RESET_FOR: Duration = Duration::from_secs(130);
/// This time to live is still enough to reach a pod on any node.
const NEARLY_SPENT: u8 = 8;
const UNTRACKED: u32 = 1 << 6;
/// Before and after the chains of every other program.
const FIRST: i32 = -450;
const LAST: i32 = 200_000;

pub fn clients_set(address: Address, port: Port, seconds: u32) -> String {
    name_by_content("clients", &(address, port, seconds))
}

struct Builder<'a> {
    contents: &'a mut Contents,
    family: Family,
    disguises: bool,
}

/// Returns the rules for arriving packets.
pub fn define(
    contents: &mut Contents,
    family: Family,
    addresses: &[(&Address, &ConnectionRules)],
    disguises: bool,
) -> Vec<Rule> {
    let addresses: Vec<_> = addresses
        .iter()
        .filter_map(|(address, rules)| Some((**address, rules.passing.as_ref()?)))
        .collect();
    if addresses.is_empty() {
        return Vec::new();
    }
    let mut builder = Builder { contents, family, disguises };
    let mut fronts = Vec::new();
    let mut rest = Vec::new();
    let mut peers = BTreeMap::new();
    for &(address, passing) in &addresses {
        for (port, rule) in &passing.ports {
            fronts.push((
                front_key(address, port),
                jump_to(&builder.front(address, *port, passing, rule)),
            ));
        }
        rest.push((address.octets(), jump_to(&builder.choice(passing, &passing.rest))));
        peers.extend(passing.peers.iter().map(|(mac, hop)| ((hop.link, *mac), *hop)));
    }
    let mut bounces = Vec::new();
    for ((link, mac), hop) in peers {
        bounces.push((
            [&link.to_ne_bytes()[..], &mac.0, &[0; 2]].concat(),
            jump_to(&builder.hop(hop)),
        ));
    }
    contents.map(FRONTS, (&front_parts(family), None), fronts);
    contents.map(REST, (&[Part::Address(family)], None), rest);
    contents.map(TRIALS, (&[Part::Link, Part::Mac], None), bounces);
    contents.set(
        "passed",
        &[Part::Address(family)],
        addresses.iter().map(|(address, _)| address.octets()),
    );
    if disguises {
        disguise(contents, family, addresses.iter().map(|(address, _)| *address));
    }

    let is_trial = || {
        rule()
            .source(family)
            .equals(&trial::source(family).octets())
            .destination(family)
            .found_in("passed")
    };
    let mut arriving = vec![
        rule().conntrack(NFT_CT_STATE).lacks_bits(NEW | INVALID).accept(),
        is_trial().meta(NFT_META_IIF).source_mac().decided_by(TRIALS),
        is_trial().discard(),
    ];
    let icmp = Icmp::of(family);
    arriving.extend(
        icmp.errors
            .iter()
            .map(|kind| rule().icmp(family, *kind).destination(family).decided_by(REST)),
    );
    arriving.extend([
        rule().destination(family).meta(NFT_META_L4PROTO).port().decided_by(FRONTS),
        rule().continues_tcp().destination(family).decided_by(REST),
    ]);
    arriving
}

/// A passed packet meets the output hook as one of the node's own, where a firewall such as Calico's
/// may allow only other nodes as destinations. So on its way through the hooks it has its next hop as
/// its destination, and its priority stands for the true one.
fn disguise(contents: &mut Contents, family: Family, addresses: impl Iterator<Item = Address>) {
    let mut tags = BTreeMap::new();
    for address in addresses {
        // Priorities that programs set are small numbers, or classes of a queue with a small handle.
        let first = names::stable_hash(&address.name()) as u32 | 1 << 31;
        let free = (first..).map(u32::to_ne_bytes).find(|tag| !tags.contains_key(tag));
        tags.extend(free.map(|tag| (tag, address.octets())));
    }
    let address = Part::Address(family);
    contents.map(
        TAGS,
        (&[address], Some(Part::Mark)),
        tags.iter().map(|(tag, address)| (address.clone(), value(tag))),
    );
    contents.map(
        TAGGED,
        (&[Part::Mark], Some(address)),
        tags.iter().map(|(tag, address)| (tag.to_vec(), value(address))),
    );
    let is_tagged = || {
        rule().conntrack(NFT_CT_STATE).has_bits(UNTRACKED).meta(NFT_META_PRIORITY).mapped_by(TAGGED)
    };
    let hide = is_tagged().next_hop(family).set_destination(family);
    contents.hook("hide", ("filter", NF_INET_LOCAL_OUT, FIRST), vec![hide]);
    let show = is_tagged().set_destination(family).constant(&[0; 4]).set_meta(NFT_META_PRIORITY);
    contents.hook("show", ("filter", NF_INET_POST_ROUTING, LAST), vec![show]);
}

impl Builder<'_> {
    /// Returns the name of the chain, whose rules are made only if it is new.
    fn chain(
        &mut self,
        kind: &str,
        content: &impl std::fmt::Debug,
        rules: impl FnOnce(&mut Self) -> Vec<Rule>,
    ) -> String {
        let name = name_by_content(kind, content);
        if !self.contents.chains.contains_key(&name) {
            let rules = rules(self);
            self.contents.chain(&name, rules);
        }
        name
    }

    fn front(
        &mut self,
        address: Address,
        port: Port,
        passing: &Passing,
        port_rule: &PortRule,
    ) -> String {
        let family = self.family;
        let first = self.shares(passing, port_rule, |way| &way.first);
        let later = self.shares(passing, port_rule, |way| &way.later);
        let clients = port_rule
            .affinity
            .map(|affinity| (clients_set(address, port, affinity.seconds), affinity));
        self.chain(
            "front",
            &(&first, &later, &clients, &passing.links, port_rule.ends_laps),
            |builder| {
                let from_pod = passing.links.iter().fold(rule(), |rule, link| {
                    rule.meta(NFT_META_IIF).differs_from(&link.to_ne_bytes())
                });
                let mut rules = vec![
                    rule().continues_tcp().jump(&later),
                    rule().continues_tcp().accept(),
                    from_pod.accept(),
                ];
                rules.extend(
                    port_rule
                        .ends_laps
                        .then(|| rule().time_to_live(family).at_most(&[NEARLY_SPENT]).accept()),
                );
                let Some((set, affinity)) = &clients else {
                    rules.push(rule().go_to(&first));
                    return rules;
                };
                let lifetime = Duration::from_secs(affinity.seconds.into());
                builder.contents.empty_set(
                    set,
                    SetKind::Filled(lifetime),
                    &[Part::Address(family)],
                );
                let remember = |rule: Rule| rule.source(family).noted_in(set);
                if affinity.keeps_clients {
                    rules.push(remember(rule().source(family).found_in(set)).accept());
                }
                rules.extend([rule().jump(&first), remember(rule())]);
                rules
            },
        )
    }

    fn shares(
        &mut self,
        passing: &Passing,
        port_rule: &PortRule,
        choice: fn(&Way) -> &Choice,
    ) -> String {
        let mut shares = Vec::new();
        for Share { seed, weight, way } in &port_rule.shares {
            shares.push((
                *seed,
                u32::from(*weight),
                way.as_ref().map(|way| self.choice(passing, choice(way))),
            ));
        }
        let by_client = port_rule.affinity.is_some();
        let usable: Vec<_> = shares
            .iter()
            .filter_map(|(seed, weight, chain)| Some((*seed, *weight, chain.clone()?)))
            .collect();
        if usable.len() == shares.len() {
            return self.hash(&usable, by_client);
        }
        let reseeded: Vec<_> =
            usable.into_iter().map(|(seed, weight, chain)| (!seed, weight, chain)).collect();
        let spare = self.hash(&reseeded, by_client);
        let all: Vec<_> = shares
            .into_iter()
            .map(|(seed, weight, chain)| (seed, weight, chain.unwrap_or(spare.clone())))
            .collect();
        self.hash(&all, by_client)
    }

    /// Each share takes its part of the flows that the ones after it have left. Adding or removing
    /// a share therefore moves few flows between the others.
    fn hash(&mut self, shares: &[(u32, u32, String)], by_client: bool) -> String {
        if let [(_, _, only)] = shares {
            return only.clone();
        }
        let family = self.family;
        self.chain("shares", &(shares, by_client), |_| {
            let mut whole = 0;
            let mut rules = Vec::new();
            for (seed, weight, chain) in shares {
                whole += weight;
                let key = if by_client {
                    rule().source(family)
                } else {
                    rule().source(family).source_port()
                };
                let test =
                    if rules.is_empty() { rule() } else { key.hashes_to(*seed, *weight, whole) };
                rules.push(test.go_to(chain));
            }
            rules.reverse();
            rules
        })
    }

    fn choice(&mut self, passing: &Passing, choice: &Choice) -> String {
        let peers: BTreeSet<_> = passing
            .peers
            .keys()
            .filter(|_| choice.from_peers != choice.from_clients)
            .map(|mac| mac.0)
            .collect();
        self.chain("choice", &(choice, &peers), |builder| {
            let mut rules = Vec::new();
            for (mac, step) in &choice.exceptions {
                rules.push(builder.step(rule().source_mac().equals(&mac.0), *step));
            }
            if !peers.is_empty() {
                let set = name_by_content("peers", &peers);
                builder.contents.set(&set, &[Part::Mac], peers.iter().map(Vec::from));
                rules.push(builder.step(rule().source_mac().found_in(&set), choice.from_peers));
            }
            rules.push(builder.step(rule(), choice.from_clients));
            rules
        })
    }

    fn step(&mut self, test: Rule, step: Step) -> Rule {
        let family = self.family;
        let not_tcp = || rule().meta(NFT_META_L4PROTO).differs_from(&[IPPROTO_TCP as u8]).discard();
        let reset = || rule().protocol(IPPROTO_TCP).reset();
        let chain = match step {
            Step::Stay => return test.go_back(),
            Step::Pass(hop) => self.hop(hop),
            Step::Reset => self.chain("reset", &(), |_| {
                vec![rule().for_local_address().accept(), not_tcp(), reset()]
            }),
            Step::Wait => self.chain("wait", &(), |builder| {
                let key = [Part::Address(family), Part::Port, Part::Address(family)];
                builder.contents.empty_set(WAITING, SetKind::Filled(WAIT), &key);
                builder.contents.empty_set(WAITED, SetKind::Filled(RESET_FOR), &key);
                let flow = |rule: Rule| rule.source(family).source_port().destination(family);
                let is_first = flow(rule()).missing_from(WAITED);
                vec![
                    not_tcp(),
                    // Its node may know the connection, and only find the packet out of order.
                    rule().conntrack(NFT_CT_STATE).has_bits(INVALID).discard(),
                    flow(rule()).found_in(WAITING).discard(),
                    flow(flow(is_first).noted_in(WAITED)).noted_in(WAITING).discard(),
                    reset(),
                ]
            }),
        };
        test.go_to(&chain)
    }

    fn hop(&mut self, hop: Hop) -> String {
        let family = self.family;
        let tag = self
            .disguises
            .then(|| rule().destination(family).mapped_by(TAGS).set_meta(NFT_META_PRIORITY));
        // The kernel lowers the time to live of a packet that it passes on, but does not stop at zero.
        let is_spent = rule().time_to_live(family).equals(&[0]).discard();
        self.chain("to", &hop, |_| {
            [is_spent].into_iter().chain(tag).chain([rule().pass_to(hop)]).collect()
        })
    }
}
