//! What Holdfast's tables contain. Rules are few and rarely change; addresses are elements of sets.

use holdfast_crds::{Address, Family, Protocol};
use libc::{
    NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING, NFT_CT_DIRECTION, NFT_CT_STATE, NFT_CT_STATUS,
    NFT_META_L4PROTO,
};

use super::netlink::Message;
use super::nft::{Part, Rule, Table};
use crate::dataplane::{Balancer, Layout, PortFilter};
use crate::linux::kernel::gateways;
use crate::model::network::{LOOPBACK, LinkId};

pub const BOOTSTRAP_TABLE: &str = "holdfast-bootstrap";

/// After connection tracking (-200), and before kube-proxy's DNAT (-100) changes the destination.
const BEFORE_DNAT: i32 = -160;
const REPLY: [u8; 1] = [1];
const RELATED: u32 = 1 << 2;
const WAS_DNATTED: u32 = 1 << 5;

fn set(name: &str, family: Family) -> String {
    format!("{name}{}", if family == Family::IPv4 { 4 } else { 6 })
}

fn gateway_set(place: usize, family: Family) -> String {
    set(&format!("gateway{place}-v"), family)
}

/// A set's name and a key.
pub type Element = (String, Vec<u8>);

pub fn ip_elements(address: Address, filter: &PortFilter) -> Vec<Element> {
    let (family, octets) = (address.family(), address.octets());
    let open = filter.ports.iter().flatten().map(|port| {
        let protocol = match port.protocol {
            Protocol::Tcp => libc::IPPROTO_TCP,
            Protocol::Udp => libc::IPPROTO_UDP,
            Protocol::Sctp => libc::IPPROTO_SCTP,
        };
        (set("open", family), [&octets[..], &[protocol as u8, 0, 0, 0], &port.port.to_be_bytes(), &[0, 0]].concat())
    });
    let guarded = filter.ports.as_ref().map(|_| (set("guarded", family), octets.clone()));
    open.chain(guarded).chain(filter.gateway.map(|place| (gateway_set(place, family), octets.clone()))).collect()
}

pub fn arp_elements(address: Address, filter: &PortFilter) -> Vec<Element> {
    let link = filter.link.filter(|_| address.family() == Family::IPv4);
    let elements = |link: LinkId| {
        [
            ("served".into(), [address.octets(), link.to_ne_bytes().into()].concat()),
            ("guarded".into(), address.octets()),
        ]
    };
    link.into_iter().flat_map(elements).collect()
}

/// A table's definition. Rules come last, because they name sets and chains.
#[derive(Default)]
pub struct Definition {
    pub sets: Vec<(String, Vec<Part>)>,
    pub chains: Vec<Message>,
    pub rules: Vec<Message>,
}

pub fn ip_table(table: Table, layout: &Layout) -> Definition {
    let (mut all, rule) = (Definition::default(), Rule::default);
    all.chains = vec![
        table.chain("filter", None),
        table.chain("arriving", Some(("filter", NF_INET_PRE_ROUTING, BEFORE_DNAT))),
        // A chain of type `route` has the packet routed again when its mark changes.
        table.chain("leaving", Some(("route", NF_INET_LOCAL_OUT, BEFORE_DNAT))),
    ];
    let mut filter = vec![
        rule().conntrack(NFT_CT_DIRECTION).equals(&REPLY),
        rule().conntrack(NFT_CT_STATE).has_bits(RELATED),
        rule().meta(NFT_META_L4PROTO).equals(&[libc::IPPROTO_ICMP as u8]),
        rule().meta(NFT_META_L4PROTO).equals(&[libc::IPPROTO_ICMPV6 as u8]),
    ];
    let mut hooked = Vec::new();
    for family in Family::ALL {
        all.sets.push((set("guarded", family), vec![Part::Address(family)]));
        all.sets.push((set("open", family), vec![Part::Address(family), Part::Protocol, Part::Port]));
        filter.push(
            rule().family(family).destination(family).meta(NFT_META_L4PROTO).port().found_in(&set("open", family)),
        );
        hooked.push(rule().family(family).destination(family).found_in(&set("guarded", family)).jump("filter"));
    }
    for (place, &family) in layout.gateways.iter().enumerate() {
        all.sets.push((gateway_set(place, family), vec![Part::Address(family)]));
        let reply = rule().family(family).conntrack(NFT_CT_DIRECTION).equals(&REPLY).original_destination(family);
        hooked.insert(0, reply.found_in(&gateway_set(place, family)).set_mark(gateways::MASK, gateways::mark(place)));
    }
    all.rules
        .extend(filter.into_iter().map(Rule::accept).chain([rule().discard()]).map(|rule| table.rule("filter", rule)));
    all.rules.extend(
        ["arriving", "leaving"]
            .into_iter()
            .flat_map(|chain| hooked.iter().map(move |rule| table.rule(chain, rule.clone()))),
    );
    if !layout.balancers.is_empty() {
        balance(table, &layout.balancers, &mut all);
    }
    all
}

fn balance(table: Table, balancers: &[Balancer], all: &mut Definition) {
    // Before kube-proxy's, and the static pod's before those that a dead agent has left.
    let priority = if table.name == BOOTSTRAP_TABLE { -120 } else { -110 };
    let hooks = [
        ("balance-arriving", NF_INET_PRE_ROUTING, priority),
        ("balance-leaving", NF_INET_LOCAL_OUT, priority),
        ("balance-back", NF_INET_POST_ROUTING, 90),
    ];
    all.chains.extend(hooks.map(|(name, hook, priority)| table.chain(name, Some(("nat", hook, priority)))));
    for (place, Balancer { front, backends }) in balancers.iter().enumerate() {
        let (address, port, chain) = (Address(front.ip()), front.port().to_be_bytes(), format!("backends{place}"));
        let tcp = Rule::default().family(address.family()).meta(NFT_META_L4PROTO).equals(&[libc::IPPROTO_TCP as u8]);
        // On a node that does not have the address, `for_local_address` makes the rules do nothing.
        let entry = tcp
            .clone()
            .destination(address.family())
            .equals(&address.octets())
            .port()
            .equals(&port)
            .for_local_address()
            .jump(&chain);
        let balanced = tcp
            .conntrack(NFT_CT_STATUS)
            .has_bits(WAS_DNATTED)
            .original_destination(address.family())
            .equals(&address.octets());
        // Another node's reply must come back through this one.
        let back = balanced
            .original_port()
            .equals(&port)
            .meta(libc::NFT_META_OIF)
            .differs_from(&LOOPBACK.to_ne_bytes())
            .masquerade();
        all.chains.push(table.chain(&chain, None));
        all.rules.extend([
            table.rule(hooks[0].0, entry.clone()),
            table.rule(hooks[1].0, entry),
            table.rule(hooks[2].0, back),
        ]);
        let turns = backends
            .iter()
            .enumerate()
            .map(|(place, backend)| Rule::default().one_in(backends.len() - place).dnat(*backend));
        all.rules.extend(turns.map(|rule| table.rule(&chain, rule)));
    }
}

/// Linux answers ARP for any of its addresses on any of its links.
pub fn arp_table(table: Table, _: &Layout) -> Definition {
    let address = Part::Address(Family::IPv4);
    let target = || Rule::default().payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 24, 4);
    let request = Rule::default().payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 6, 2).differs_from(&[0, 1]).accept();
    let rules = [
        request,
        target().meta(libc::NFT_META_IIF).found_in("served").accept(),
        target().found_in("guarded").discard(),
    ];
    Definition {
        sets: vec![("guarded".into(), vec![address]), ("served".into(), vec![address, Part::Link])],
        chains: vec![table.chain("arriving", Some(("filter", libc::NF_ARP_IN, 0)))],
        rules: rules.map(|rule| table.rule("arriving", rule)).into(),
    }
}
