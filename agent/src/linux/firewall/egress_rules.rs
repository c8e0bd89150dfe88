//! The rules that send pods' traffic out with an address. [`crate::model::egress`] describes the
//! way that it takes.
//!
//! They fail closed: a selected packet gets the address as its source, or goes to the holder, or is
//! dropped.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use holdfast_crds::egress::MOST_TAGS;
use holdfast_crds::{Address, Family};
use ipnet::IpNet;
use libc::{
    NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING, NFT_CT_DIRECTION, NFT_CT_STATE,
    NFT_CT_STATUS, NFT_META_IIF, NFT_META_L4PROTO, NFT_META_OIF,
};
use rangemap::RangeInclusiveSet;

use super::alive;
use super::connections::pass_on;
use super::nft::{Part, Table};
use super::rule::Rule;
use super::ruleset::{Definition, Element, REPLY, WAS_DNATTED, port_key};
use crate::linux::kernel::policy_routes::{self, EGRESS_MASK, drain_mark, relay_mark};
use crate::linux::wire::icmp::Icmp;
use crate::model::egress::{EgressLayout, EgressRule, EgressRules};

/// After a Service's address has been translated (-100).
const AFTER_DNAT: i32 = -90;
/// Before the masquerade rules of the CNI (100), and after all of them.
const BEFORE_MASQUERADE: i32 = 80;
const AFTER_MASQUERADE: i32 = 110;
/// A relayed packet's time to live is this plus its outlet's tag. Systems start at 64, 128 or 255.
const FIRST_TIME_TO_LIVE: u8 = 128;
const USUAL_TIME_TO_LIVE: u8 = 63;
const NEW: u32 = 1 << 3;
const INVALID_OR_UNTRACKED: u32 = 1 | 1 << 6;
/// The connection has had a packet before this one.
const CONFIRMED: u32 = 1 << 3;

// The sets whose elements change without the rules.
const SELECTED: &str = "selected";
const KNOWN: &str = "known";
const PENDING: &str = "pending";
const HELD: &str = "held";
const AWAITING_COPIES: &str = "awaiting-copies";

fn named(what: &str, address: Address) -> String {
    format!("{what}-{}", address.name())
}

pub fn elements(egress: &EgressRules, family: Family) -> BTreeSet<Element> {
    let mut elements = BTreeSet::new();
    let mut add = |set: &str, ips: &mut dyn Iterator<Item = IpAddr>| {
        elements.extend(
            ips.filter(|ip| Family::of(*ip) == family)
                .map(|ip| (set.to_owned(), Address(ip).octets())),
        );
    };
    for (address, members) in &egress.members {
        add(&named("pods", *address), &mut members.iter().copied());
        add(SELECTED, &mut members.iter().copied());
    }
    // It matters only while a pod is awaited.
    add(KNOWN, &mut egress.known.iter().copied().filter(|_| !egress.pending.is_empty()));
    for (set, addresses) in [
        (PENDING, &egress.pending),
        (HELD, &egress.held),
        (AWAITING_COPIES, &egress.awaiting_copies),
    ] {
        add(set, &mut addresses.iter().map(|address| address.0));
    }
    elements
}

fn rule() -> Rule {
    Rule::default()
}

/// One family's table, while it is being defined.
struct Rules {
    table: Table,
    family: Family,
    all: Definition,
}

pub fn define(table: Table, layout: &EgressLayout) -> Definition {
    let mut rules = Rules { table, family: table.ip_family(), all: Definition::default() };
    if !layout.rules.is_empty() {
        rules.define_sets(layout);
        rules.sort_packets(layout);
        for entry in &layout.rules {
            rules.send_from_pod(entry);
            rules.take_from_node(entry);
        }
        rules.translate(layout);
        rules.guard(layout);
        rules.steer_own_errors(layout);
    }
    rules.all
}

impl Rules {
    fn chain(
        &mut self,
        name: &str,
        hook: Option<(&str, i32, i32)>,
        rules: impl IntoIterator<Item = Rule>,
    ) {
        self.all.chains.push(self.table.chain(name, hook));
        self.all.rules.extend(rules.into_iter().map(|rule| self.table.rule(name, rule)));
    }

    fn next_set_id(&self) -> u32 {
        u32::MAX - 1 - self.all.fixed.len() as u32
    }

    fn fixed_set(&mut self, name: &str, key: &[Part], keys: impl Iterator<Item = Vec<u8>>) {
        let keys: BTreeSet<_> = keys.collect();
        self.all.fixed.push(self.table.set(name, self.next_set_id(), key));
        self.all.fixed.extend(self.table.elements(name, true, &Vec::from_iter(keys)));
    }

    fn address_set(&mut self, name: &str, ips: impl Iterator<Item = IpAddr>) {
        let family = self.family;
        self.fixed_set(
            name,
            &[Part::Address(family)],
            ips.filter(|ip| Family::of(*ip) == family).map(|ip| Address(ip).octets()),
        );
    }

    fn network_set(&mut self, name: &str, networks: &[IpNet], excluded: &[IpNet]) {
        let ranges = |networks: &[IpNet]| -> Vec<RangeInclusive<u128>> {
            let ours = networks.iter().filter(|net| Family::of(net.addr()) == self.family);
            ours.map(|net| Address(net.network()).number()..=Address(net.broadcast()).number())
                .collect()
        };
        let mut set: RangeInclusiveSet<_> = ranges(networks).into_iter().collect();
        ranges(excluded).into_iter().for_each(|range| set.remove(range));
        self.all.fixed.extend(self.table.range_set(
            name,
            self.next_set_id(),
            self.family,
            &Vec::from_iter(set),
        ));
    }

    fn define_sets(&mut self, layout: &EgressLayout) {
        alive::define(self.table, &mut self.all);
        let of_pods = layout.rules.iter().map(|entry| named("pods", entry.address));
        let changing = [SELECTED, KNOWN, PENDING, HELD, AWAITING_COPIES]
            .map(String::from)
            .into_iter()
            .chain(of_pods);
        self.all.sets.extend(changing.map(|name| (name, vec![Part::Address(self.family)])));
        self.network_set("inside", &layout.inside, &[]);
        self.address_set("addresses", layout.rules.iter().map(|entry| entry.address.0));
        self.address_set("nodes", layout.node_ips.iter().copied());
        self.fixed_set("node-macs", &[Part::Mac], layout.node_macs.iter().map(|mac| mac.0.into()));
        for (name, links) in [("outward", &layout.outward), ("uplinks", &layout.uplinks)] {
            self.fixed_set(name, &[Part::Link], links.iter().map(|link| link.to_ne_bytes().into()));
        }
        for entry in &layout.rules {
            self.network_set(&named("to", entry.address), &entry.destinations, &entry.excluded);
            for (what, ports) in [("ports", &entry.ports), ("source-ports", &entry.source_ports)] {
                if !ports.is_empty() {
                    self.fixed_set(
                        &named(what, entry.address),
                        &[Part::Protocol, Part::Port],
                        ports.iter().map(port_key),
                    );
                }
            }
        }
    }

    /// The packet is of the kind that the outlet takes, whoever has sent it.
    fn fits(&self, mut rule: Rule, entry: &EgressRule) -> Rule {
        if !entry.ports.is_empty() {
            rule = rule.meta(NFT_META_L4PROTO).port().found_in(&named("ports", entry.address));
        }
        if !entry.source_ports.is_empty() {
            rule = rule
                .meta(NFT_META_L4PROTO)
                .source_port()
                .found_in(&named("source-ports", entry.address));
        }
        rule.destination(self.family).found_in(&named("to", entry.address))
    }

    fn is_selected_by(&self, entry: &EgressRule) -> Rule {
        self.fits(rule().source(self.family).found_in(&named("pods", entry.address)), entry)
    }

    fn has_source(&self, source: IpAddr) -> Rule {
        rule().translated_source(self.family).equals(&Address(source).octets())
    }

    fn is_held(entry: &EgressRule) -> Rule {
        alive::test(rule().set_has(HELD, entry.address))
    }

    /// A packet of a TCP connection that this node cannot carry on, while a copy of that may still
    /// come.
    fn await_copy(entry: &EgressRule) -> Rule {
        Self::is_held(entry).set_has(AWAITING_COPIES, entry.address).discard()
    }

    fn send_out(entry: &EgressRule, rule: Rule) -> Rule {
        match entry.gateway {
            Some(place) => rule.set_mark(EGRESS_MASK, policy_routes::mark(place)).accept(),
            None => rule.accept(),
        }
    }

    /// Finds the outlet of each packet that arrives.
    fn sort_packets(&mut self, layout: &EgressLayout) {
        let family = self.family;
        let no_longer_selected =
            rule().translated_source(family).found_in("addresses").go_to("refuse");
        self.chain(
            "arriving",
            Some(("filter", NF_INET_PRE_ROUTING, AFTER_DNAT)),
            [
                rule().conntrack(NFT_CT_DIRECTION).equals(&REPLY).accept(),
                rule().conntrack(NFT_CT_STATUS).has_bits(WAS_DNATTED).accept(),
                rule().meta(NFT_META_IIF).found_in("outward").go_to("from-outside"),
                rule().source(family).found_in(SELECTED).go_to("from-selected"),
                rule().for_local_address().accept(),
                no_longer_selected.clone(),
                rule()
                    .conntrack(NFT_CT_STATE)
                    .has_bits(NEW)
                    .source(family)
                    .missing_from(KNOWN)
                    .go_to("from-unknown"),
            ],
        );
        self.chain("refuse", None, [rule().protocol(libc::IPPROTO_TCP).reset(), rule().discard()]);
        self.chain(
            "spare-the-cluster",
            None,
            [
                rule().destination(family).found_in("inside").accept(),
                rule().route_link().found_in("uplinks").go_back(),
                rule().for_local_address().accept(),
                rule().route_link().differs_from(&[0; 4]).accept(),
            ],
        );
        let mut selected = vec![rule().jump("spare-the-cluster")];
        let mut unknown = Vec::new();
        let mut relayed = vec![
            rule().source(family).missing_from("nodes").accept(),
            rule().for_local_address().accept(),
        ];
        let mut tagged = vec![rule().source_mac().missing_from("node-macs").discard()];
        for entry in &layout.rules {
            selected.push(self.is_selected_by(entry).go_to(&named("out", entry.address)));
            let may_be_selected = self.fits(rule().set_has(PENDING, entry.address), entry);
            unknown.extend([
                may_be_selected.clone().jump("spare-the-cluster"),
                may_be_selected.discard(),
            ]);
            if entry.is_named {
                relayed.push(Self::send_out(entry, self.has_source(entry.address.0)));
            }
            if entry.tag != 0 {
                tagged.push(
                    rule()
                        .time_to_live(family)
                        .equals(&[FIRST_TIME_TO_LIVE + entry.tag])
                        .go_to(&named("in", entry.address)),
                );
            }
        }
        selected.push(no_longer_selected);
        relayed.extend([
            rule().time_to_live(family).at_most(&[FIRST_TIME_TO_LIVE]).accept(),
            rule()
                .time_to_live(family)
                .at_most(&[FIRST_TIME_TO_LIVE + MOST_TAGS])
                .go_to("from-node"),
        ]);
        tagged.push(rule().discard());
        for (name, rules) in [
            ("from-selected", selected),
            ("from-unknown", unknown),
            ("from-outside", relayed),
            ("from-node", tagged),
        ] {
            self.chain(name, None, rules);
        }
    }

    /// What becomes of a packet from a selected pod on this node.
    fn send_from_pod(&mut self, entry: &EgressRule) {
        let is_first = |rule: Rule| rule.conntrack(NFT_CT_STATUS).lacks_bits(CONFIRMED);
        let old = named("old", entry.address);
        let mut rules = vec![
            rule().conntrack(NFT_CT_STATE).has_bits(INVALID_OR_UNTRACKED).discard(),
            // It began while this node had the address. If another has it now, that one passes the
            // replies on.
            Self::send_out(entry, self.has_source(entry.address.0)),
            is_first(rule()).continues_tcp().go_to(&old),
            Self::send_out(entry, is_first(Self::is_held(entry))),
            Self::is_held(entry).go_to(&old),
        ];
        let mut old_rules = vec![Self::await_copy(entry)];
        if let Some(relay) = entry.relay {
            for fresh_or_relayed in [is_first(rule()), self.has_source(relay.source)] {
                rules.push(fresh_or_relayed.set_mark(EGRESS_MASK, relay_mark(entry.tag)).accept());
            }
        }
        rules.extend([is_first(rule()).discard(), rule().go_to("refuse")]);
        if entry.chain.as_ref().is_some_and(|chain| !chain.entries.is_empty()) {
            let relayed_before =
                rule().continues_tcp().conntrack(NFT_CT_STATUS).has_bits(CONFIRMED);
            old_rules.extend([
                relayed_before.set_mark(EGRESS_MASK, drain_mark(entry.tag)).accept(),
                Self::is_held(entry).discard(),
            ]);
        }
        old_rules.push(rule().go_to("refuse"));
        self.chain(&named("out", entry.address), None, rules);
        self.chain(&old, None, old_rules);
    }

    /// What becomes of a packet from another node, of a connection that this one has not
    /// translated.
    fn take_from_node(&mut self, entry: &EgressRule) {
        let unknown = named("unknown", entry.address);
        self.chain(
            &named("in", entry.address),
            None,
            [
                rule().continues_tcp().jump(&unknown),
                rule().continues_tcp().go_to("refuse"),
                Self::send_out(entry, Self::is_held(entry).conntrack(NFT_CT_STATE).has_bits(NEW)),
                rule().discard(),
            ],
        );
        // Passing it on lowers its time to live.
        let keep_tag = rule().set_time_to_live(self.family, FIRST_TIME_TO_LIVE + entry.tag + 1);
        let passing = entry.chain.iter().flat_map(|chain| pass_on(chain, self.family, &keep_tag));
        self.chain(
            &unknown,
            None,
            [Self::await_copy(entry)].into_iter().chain(passing).collect::<Vec<_>>(),
        );
    }

    /// Gives the first packet of each connection its source.
    fn translate(&mut self, layout: &EgressLayout) {
        let family = self.family;
        let give =
            |rule: Rule, source: IpAddr| rule.constant(&Address(source).octets()).snat(family);
        let mut rules = vec![
            rule().conntrack(NFT_CT_STATUS).has_bits(WAS_DNATTED).accept(),
            rule()
                .meta(NFT_META_IIF)
                .found_in("outward")
                .source(family)
                .found_in("nodes")
                .go_to("translate-relayed"),
            rule().source(family).missing_from(SELECTED).accept(),
            rule().destination(family).found_in("inside").accept(),
            rule().meta(NFT_META_OIF).missing_from("uplinks").accept(),
        ];
        let mut relayed = Vec::new();
        for entry in &layout.rules {
            if let Some(relay) = entry.relay {
                rules.push(give(rule().has_mark(EGRESS_MASK, relay_mark(entry.tag)), relay.source));
            }
            rules.push(give(self.is_selected_by(entry), entry.address.0));
            // Forwarding has lowered its time to live.
            if entry.tag != 0 {
                relayed.push(give(
                    rule().time_to_live(family).equals(&[FIRST_TIME_TO_LIVE + entry.tag - 1]),
                    entry.address.0,
                ));
            }
        }
        self.chain("translate", Some(("nat", NF_INET_POST_ROUTING, BEFORE_MASQUERADE)), rules);
        self.chain("translate-relayed", None, relayed);
    }

    /// The last look at each packet, when it has been routed and translated.
    fn guard(&mut self, layout: &EgressLayout) {
        let family = self.family;
        let was_relayed =
            rule().source(family).found_in("addresses").meta(NFT_META_IIF).found_in("outward");
        let is_outbound = was_relayed
            .conntrack(NFT_CT_DIRECTION)
            .differs_from(&REPLY)
            .conntrack(NFT_CT_STATUS)
            .lacks_bits(WAS_DNATTED);
        let mut rules = vec![
            is_outbound.set_time_to_live(family, USUAL_TIME_TO_LIVE),
            rule().has_mark(EGRESS_MASK & !policy_routes::MASK, 0).accept(),
        ];
        for entry in layout.rules.iter().filter(|entry| entry.tag != 0) {
            let tag = |rule: Rule| {
                rule.set_time_to_live(family, FIRST_TIME_TO_LIVE + entry.tag)
                    .set_mark(EGRESS_MASK, 0)
            };
            let marked = |mark| rule().has_mark(EGRESS_MASK, mark);
            if let Some(relay) = entry.relay {
                let relayed = marked(relay_mark(entry.tag))
                    .source(family)
                    .equals(&Address(relay.source).octets());
                rules.push(
                    tag(relayed.clone().next_hop(family).equals(&Address(relay.next_hop).octets()))
                        .accept(),
                );
                // Someone has removed the route to the holder.
                rules.push(relayed.discard());
            }
            if let Some(hop) = entry.chain.as_ref().and_then(|chain| chain.entries.first()) {
                rules.push(tag(marked(drain_mark(entry.tag))).pass_to(*hop));
            }
        }
        self.chain("leaving", Some(("filter", NF_INET_POST_ROUTING, AFTER_MASQUERADE)), rules);
    }

    /// The ICMP messages that this node itself sends about egress traffic.
    fn steer_own_errors(&mut self, layout: &EgressLayout) {
        let family = self.family;
        let mut rules = Vec::new();
        let icmp = Icmp::of(family);
        rules.push(rule().meta(NFT_META_L4PROTO).differs_from(&[icmp.protocol as u8]).accept());
        // The holder forwards packets to the link that they came from, and would tell the nodes to
        // bypass it.
        if layout.rules.iter().any(|entry| entry.is_named) {
            rules.push(rule().icmp(family, icmp.redirect).discard());
        }
        // An error about a reply, such as that it is too big for the pod, must take the same way as
        // the pod's packets.
        for entry in &layout.rules {
            let Some(relay) = entry.relay else { continue };
            let outbound =
                self.has_source(relay.source).conntrack(NFT_CT_DIRECTION).differs_from(&REPLY);
            let of_pod = outbound.original_source(family).found_in(&named("pods", entry.address));
            let selected = of_pod
                .conntrack(NFT_CT_STATUS)
                .lacks_bits(WAS_DNATTED)
                .destination(family)
                .found_in(&named("to", entry.address));
            rules.push(
                selected
                    .destination(family)
                    .missing_from("inside")
                    .set_mark(EGRESS_MASK, relay_mark(entry.tag))
                    .accept(),
            );
        }
        self.chain("own-errors", Some(("route", NF_INET_LOCAL_OUT, AFTER_DNAT)), rules);
    }
}
