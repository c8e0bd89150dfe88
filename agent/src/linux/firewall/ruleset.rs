//! What Holdfast's tables contain. Rules are few and rarely change; addresses are elements of sets.
//!
//! An address is in the sets of every node of its plan, even if it turns out to be another host's.
//! So a rule acts only on packets that this node takes for itself or has translated, and never on
//! those that it merely sends or forwards.

use std::net::{Ipv6Addr, SocketAddr};

use holdfast_crds::vlan::LINK_PREFIX;
use holdfast_crds::{Address, Family, Port, Protocol};
use libc::{
    NF_INET_LOCAL_IN, NF_INET_LOCAL_OUT, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING,
    NFT_CT_DIRECTION, NFT_CT_STATE, NFT_CT_STATUS, NFT_META_L4PROTO,
};

use super::nft::{Part, Table};
use super::rule::{NEW, Rule};
use crate::dataplane::{Balancer, Layout, PortFilter};
use crate::linux::kernel::policy_routes;
use crate::linux::netfilter::Message;
use crate::linux::wire::icmp::Icmp;
use crate::model::network::LOOPBACK;

pub const BOOTSTRAP_TABLE: &str = "holdfast-bootstrap";

/// This priority comes after connection tracking (-200), and before the chains of kube-proxy and of
/// firewalls.
pub const EARLY: i32 = -160;
pub const REPLY: [u8; 1] = [1];
const RELATED: u32 = 1 << 2;
/// kube-proxy masquerades a packet that has this mark, and clears the mark. Left on a packet, it
/// would have an overlay's outer packet masqueraded.
pub const KUBE_PROXY_MARK: u32 = 0x4000;
/// The set of the addresses for which a lease is being asked for again.
pub const UNLEASED: &str = "unleased";
pub const WAS_DNATTED: u32 = 1 << 5;
const LINK_LOCAL: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 0);
const ROUTER_ADVERTISEMENT: u8 = 134;

pub fn set(name: &str, family: Family) -> String {
    format!("{name}{}", if family == Family::IPv4 { 4 } else { 6 })
}

fn gateway_set(place: usize, family: Family) -> String {
    set(&format!("gateway{place}-v"), family)
}

/// A set's name and a key.
pub type Element = (String, Vec<u8>);

/// The key of a port in a set of [`Part::Protocol`] and [`Part::Port`].
pub fn port_key(port: &Port) -> Vec<u8> {
    let protocol = match port.protocol {
        Protocol::Tcp => libc::IPPROTO_TCP,
        Protocol::Udp => libc::IPPROTO_UDP,
        Protocol::Sctp => libc::IPPROTO_SCTP,
    };
    [&[protocol as u8, 0, 0, 0], &port.port.to_be_bytes()[..], &[0, 0]].concat()
}

/// The parts of the key of one port of an address.
pub fn front_parts(family: Family) -> [Part; 3] {
    [Part::Address(family), Part::Protocol, Part::Port]
}

pub fn front_key(address: Address, port: &Port) -> Vec<u8> {
    [address.octets(), port_key(port)].concat()
}

pub fn ip_elements(address: Address, filter: &PortFilter) -> Vec<Element> {
    let family = address.family();
    let octets = address.octets();
    let open =
        filter.ports.iter().flatten().map(|port| (set("open", family), front_key(address, port)));
    let guarded = filter.ports.as_ref().map(|_| (set("guarded", family), octets.clone()));
    open.chain(guarded)
        .chain(filter.gateway.map(|place| (gateway_set(place, family), octets.clone())))
        .collect()
}

pub fn arp_elements(address: Address, filter: &PortFilter) -> Vec<Element> {
    match filter.link {
        Some(link) if address.family() == Family::IPv4 => vec![
            ("served".into(), [address.octets(), link.to_ne_bytes().into()].concat()),
            ("guarded".into(), address.octets()),
        ],
        _ => Vec::new(),
    }
}

/// A table's definition. Rules come last, because they name sets and chains.
#[derive(Default)]
pub struct Definition {
    pub sets: Vec<(String, Vec<Part>)>,
    /// Sets whose elements expire or change only with the rules, together with those elements.
    pub fixed: Vec<Message>,
    pub chains: Vec<Message>,
    pub rules: Vec<Message>,
}

pub fn ip_table(table: Table, layout: &Layout) -> Definition {
    let mut all = Definition::default();
    // The filter accepts all other pings, so it comes second.
    ignore_dhcp_pings(table, &mut all);
    filter(table, &mut all);
    close_vlans(table, &mut all);
    if !layout.gateways.is_empty() {
        mark_replies(table, &layout.gateways, &mut all);
    }
    if !layout.guards.is_empty() {
        guard_ports(table, layout, &mut all);
    }
    if !layout.balancers.is_empty() {
        balance(table, &layout.balancers, &mut all);
    }
    if !layout.patient_fronts.is_empty() {
        withhold_refusals(table, &layout.patient_fronts, &mut all);
    }
    all
}

fn filter(table: Table, all: &mut Definition) {
    let rule = Rule::default;
    all.chains.extend([
        table.chain("filter", None),
        table.chain("local", Some(("filter", NF_INET_LOCAL_IN, EARLY))),
        // A node port or a host port is translated to a pod's address, and never reaches the chain
        // above.
        table.chain("translated", Some(("filter", NF_INET_POST_ROUTING, EARLY))),
    ]);
    let mut passing = vec![
        rule().conntrack(NFT_CT_DIRECTION).equals(&REPLY),
        rule().conntrack(NFT_CT_STATE).has_bits(RELATED),
        rule().protocol(libc::IPPROTO_ICMP),
        rule().protocol(libc::IPPROTO_ICMPV6),
    ];
    for family in Family::ALL {
        let guarded = set("guarded", family);
        let open = set("open", family);
        let translated = rule()
            .family(family)
            .conntrack(NFT_CT_STATUS)
            .has_bits(WAS_DNATTED)
            .original_destination(family);
        let untranslated = rule().family(family).destination(family);
        passing.push(translated.clone().meta(NFT_META_L4PROTO).original_port().found_in(&open));
        passing.push(untranslated.clone().meta(NFT_META_L4PROTO).port().found_in(&open));
        let check_translated = translated.found_in(&guarded).jump("filter");
        all.rules.extend([
            table.rule("local", untranslated.found_in(&guarded).jump("filter")),
            table.rule("local", check_translated.clone()),
            table.rule("translated", check_translated),
        ]);
        all.sets.push((guarded, vec![Part::Address(family)]));
        all.sets.push((open, front_parts(family).into()));
    }
    for rule in passing {
        all.rules.push(table.rule("filter", rule.accept()));
    }
    all.rules.push(table.rule("filter", rule().discard()));
}

/// A pool's VLAN is for its addresses alone. The link needs its link-local address for NDP and
/// DHCPv6, but the node takes no routes from there, and its programs do not answer there.
fn close_vlans(table: Table, all: &mut Definition) {
    let family = Family::IPv6;
    let arriving =
        Rule::default().family(family).meta(libc::NFT_META_IIFNAME).equals(LINK_PREFIX.as_bytes());
    // Multicast addresses follow the link-local ones.
    let for_link = arriving.clone().destination(family).at_least(&LINK_LOCAL.octets());
    let for_dhcp_client =
        for_link.clone().protocol(libc::IPPROTO_UDP).port().equals(&546_u16.to_be_bytes());
    let rules = [
        arriving.icmp(family, ROUTER_ADVERTISEMENT).discard(),
        for_dhcp_client.accept(),
        for_link.jump("filter"),
    ];
    all.rules.extend(rules.map(|rule| table.rule("local", rule)));
}

/// dnsmasq and ISC's server ping an address before they offer it, and withhold one that answers.
/// Their pings have 48 bytes, which is shorter than those of the usual tools.
fn ignore_dhcp_pings(table: Table, all: &mut Definition) {
    let family = Family::IPv4;
    let ping = Rule::default().family(family).icmp(family, Icmp::of(family).echo_request);
    let of_server =
        ping.payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 2, 2).equals(&48_u16.to_be_bytes());
    let ignored = of_server.destination(family).found_in(UNLEASED).discard();
    all.rules.push(table.rule("local", ignored));
    all.sets.push((UNLEASED.into(), vec![Part::Address(family)]));
}

/// kube-proxy leaves a connection that it denies untranslated, and a `hostPort` would then take it.
fn guard_ports(table: Table, layout: &Layout, all: &mut Definition) {
    all.chains.push(table.chain("guards", Some(("filter", NF_INET_PRE_ROUTING, EARLY))));
    all.rules.push(
        table.rule("guards", Rule::default().conntrack(NFT_CT_STATE).lacks_bits(NEW).accept()),
    );
    for (address, guards) in &layout.guards {
        let family = address.family();
        for (port, sources) in guards {
            let key = port_key(port);
            let to_address =
                Rule::default().family(family).destination(family).equals(&address.octets());
            let to_port =
                to_address.protocol(key[0].into()).port().equals(&port.port.to_be_bytes());
            for net in sources {
                let [mask, network] = [net.netmask(), net.network()].map(|ip| Address(ip).octets());
                let from_net = to_port.clone().source(family).masked(&mask).equals(&network);
                all.rules.push(table.rule("guards", from_net.accept()));
            }
            all.rules.push(table.rule("guards", to_port.for_local_address().discard()));
        }
    }
}

fn mark_replies(table: Table, gateways: &[Family], all: &mut Definition) {
    all.chains.extend([
        table.chain("arriving", Some(("filter", NF_INET_PRE_ROUTING, EARLY))),
        // A chain of type `route` has the packet routed again when its mark changes.
        table.chain("leaving", Some(("route", NF_INET_LOCAL_OUT, EARLY))),
    ]);
    for (place, &family) in gateways.iter().enumerate() {
        let addresses = gateway_set(place, family);
        let reply = Rule::default().family(family).conntrack(NFT_CT_DIRECTION).equals(&REPLY);
        let from_pod = reply.clone().conntrack(NFT_CT_STATUS).has_bits(WAS_DNATTED);
        for (chain, rule) in [("arriving", from_pod), ("leaving", reply)] {
            let rule = rule.original_destination(family).found_in(&addresses);
            all.rules.push(
                table.rule(chain, rule.set_mark(policy_routes::MASK, policy_routes::mark(place))),
            );
        }
        all.sets.push((addresses, vec![Part::Address(family)]));
    }
}

fn balance(table: Table, balancers: &[Balancer], all: &mut Definition) {
    // The chains come before kube-proxy's, and the static pod's come before those that a dead agent
    // has left.
    let priority = if table.name == BOOTSTRAP_TABLE { -120 } else { -110 };
    let hooks = [
        ("balance-arriving", NF_INET_PRE_ROUTING, priority),
        ("balance-leaving", NF_INET_LOCAL_OUT, priority),
        ("balance-back", NF_INET_POST_ROUTING, 90),
    ];
    all.chains.extend(
        hooks.map(|(name, hook, priority)| table.chain(name, Some(("nat", hook, priority)))),
    );
    for (place, Balancer { front, backends }) in balancers.iter().enumerate() {
        let address = Address(front.ip());
        let port = front.port().to_be_bytes();
        let chain = format!("backends{place}");
        let tcp = Rule::default().family(address.family()).protocol(libc::IPPROTO_TCP);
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

fn withhold_refusals(table: Table, fronts: &[SocketAddr], all: &mut Definition) {
    // A backend's reset has the front for its source only after NAT, at priority 100.
    all.chains.push(table.chain("refusals", Some(("filter", NF_INET_POST_ROUTING, 110))));
    for front in fronts {
        let address = Address(front.ip());
        let family = address.family();
        let from_address = Rule::default().family(family).source(family).equals(&address.octets());
        let refusal = from_address.refuses_tcp().source_port().equals(&front.port().to_be_bytes());
        all.rules.push(table.rule("refusals", refusal.discard()));
    }
}

/// Linux answers ARP for any of its addresses on any of its links.
pub fn arp_table(table: Table, _: &()) -> Definition {
    let address = Part::Address(Family::IPv4);
    let target = || Rule::default().payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 24, 4);
    let request = Rule::default()
        .payload(libc::NFT_PAYLOAD_NETWORK_HEADER, 6, 2)
        .differs_from(&[0, 1])
        .accept();
    let rules = [
        request,
        target().meta(libc::NFT_META_IIF).found_in("served").accept(),
        target().found_in("guarded").discard(),
    ];
    Definition {
        sets: vec![("guarded".into(), vec![address]), ("served".into(), vec![address, Part::Link])],
        fixed: Vec::new(),
        chains: vec![table.chain("arriving", Some(("filter", libc::NF_ARP_IN, 0)))],
        rules: rules.map(|rule| table.rule("arriving", rule)).into(),
    }
}

#[cfg(test)]
mod tests {
    use insta::assert_snapshot;

    use super::*;
    use crate::linux::firewall::text::{render, with_elements};

    const TABLE: Table = Table { family: libc::NFPROTO_INET, name: "holdfast" };

    fn addresses() -> [Address; 2] {
        ["192.0.2.64", "2001:db8::64"].map(|text| text.parse().unwrap())
    }

    #[test]
    fn the_port_filter_passes_only_open_ports_replies_and_icmp() {
        let ports = vec![
            Port { port: 443, protocol: Protocol::Tcp },
            Port { port: 53, protocol: Protocol::Udp },
        ];
        let filter = PortFilter { ports: Some(ports), ..PortFilter::default() };
        let elements = addresses().map(|address| ip_elements(address, &filter)).concat();
        let all = with_elements(TABLE, ip_table(TABLE, &Layout::default()), elements);
        assert_snapshot!("port_filter", render(&all));
    }

    #[test]
    fn replies_get_the_mark_of_their_gateway() {
        let mut all = Definition::default();
        mark_replies(TABLE, &Family::ALL, &mut all);
        for (place, address) in addresses().into_iter().enumerate() {
            let filter = PortFilter { gateway: Some(place), ..PortFilter::default() };
            all = with_elements(TABLE, all, ip_elements(address, &filter));
        }
        assert_snapshot!("reply_marks", render(&all));
    }

    #[test]
    fn the_load_balancer_gives_each_backend_its_turn() {
        let balancer = |front: &str, backends: &[&str]| Balancer {
            front: front.parse().unwrap(),
            backends: backends.iter().map(|backend| backend.parse().unwrap()).collect(),
        };
        let balancers = [
            balancer("192.0.2.40:443", &["192.0.2.1:6443", "192.0.2.2:6443", "192.0.2.3:6443"]),
            balancer("[2001:db8::40]:443", &["[2001:db8::1]:6443"]),
        ];
        let mut all = Definition::default();
        balance(TABLE, &balancers, &mut all);
        assert_snapshot!("load_balancer", render(&all));
    }

    #[test]
    fn a_patient_front_refuses_no_connection() {
        let fronts = addresses().map(|address| SocketAddr::new(address.0, 6443));
        let mut all = Definition::default();
        withhold_refusals(TABLE, &fronts, &mut all);
        assert_snapshot!("refusals", render(&all));
    }

    #[test]
    fn arp_requests_pass_only_on_the_link_of_the_address() {
        let table = Table { family: libc::NFPROTO_ARP, ..TABLE };
        let filter = PortFilter { link: Some(2), ..PortFilter::default() };
        let elements = addresses().map(|address| arp_elements(address, &filter)).concat();
        assert_snapshot!("arp", render(&with_elements(table, arp_table(table, &()), elements)));
    }
}
