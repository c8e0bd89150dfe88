//! The chains that every packet meets, and the holder's side of the tunnel.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_crds::egress::{PORT_RANGES, TUNNEL_LINK, TUNNEL_PORT};
use holdfast_crds::{Address, Family};
use libc::{
    IPPROTO_TCP, IPPROTO_UDP, NF_INET_FORWARD, NF_INET_LOCAL_IN, NF_INET_LOCAL_OUT,
    NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING, NFT_CT_DIRECTION, NFT_CT_STATE, NFT_CT_STATUS,
    NFT_META_IIF, NFT_META_IIFNAME, NFT_META_OIFNAME, NFT_PAYLOAD_TRANSPORT_HEADER,
};

use super::builder::{Builder, CONFIRMED, INVALID_OR_UNTRACKED, RELATED};
use super::selection::{KNOWN, PENDING, PODS, REFUSE, SOURCES};
use super::{MISMATCHED, PASSED, TRIED, VERSION};
use crate::linux::firewall::alive;
use crate::linux::firewall::contents::SetKind;
use crate::linux::firewall::nft::Part;
use crate::linux::firewall::rule::{Rule, rule, value};
use crate::linux::firewall::ruleset::{REPLY, WAS_DNATTED};
use crate::linux::kernel::policy_routes;
use crate::model::egress::{
    EgressRule, MARK_BIT, MARK_MASK, PORT_RANGE_BITS, REPLY_MARK, TRIAL_MAC, mac_of, reply_hop,
};
use crate::model::network::LOOPBACK;

/// Before and after the chains of every other program, and of connection tracking.
const FIRST: i32 = -1000;
const LAST: i32 = 100_000;
/// The CNI's masquerade rules are at 100.
const BEFORE_MASQUERADE: i32 = 80;
/// Where the VXLAN identifier is, counted from the start of the UDP header.
const KEY_OFFSET: u32 = 12;
/// Agents of 0.1.0 gave what they relayed at least this time to live.
const RELAYED_TIME_TO_LIVE: u8 = 129;
/// The sets that the rules fill are read more often than this.
const NOTED_FOR: Duration = Duration::from_secs(1);

const ADDRESSES: &str = "addresses";
const SENDERS: &str = "senders";
const NODES: &str = "nodes";

fn from_tunnel() -> Rule {
    rule().link_is(NFT_META_IIFNAME, TUNNEL_LINK)
}

fn into_tunnel() -> Rule {
    rule().link_is(NFT_META_OIFNAME, TUNNEL_LINK)
}

fn is_reply() -> Rule {
    rule().conntrack(NFT_CT_DIRECTION).equals(&REPLY)
}

fn for_tunnel_port() -> Rule {
    rule().protocol(IPPROTO_UDP).port().equals(&TUNNEL_PORT.to_be_bytes())
}

fn mac_key(entry: &EgressRule) -> Vec<u8> {
    mac_of(entry.address).0.into()
}

impl Builder<'_> {
    pub fn define_hooks(&mut self) {
        let cluster = self.cluster;
        self.contents.set(VERSION, &[Part::Mark], [self.rules.fingerprint.to_ne_bytes().into()]);
        self.contents.empty_set(alive::SET, SetKind::Timed(alive::ALIVE_FOR), &[Part::Mark]);
        self.addresses(ADDRESSES, self.entries().map(|entry| entry.address.0));
        self.addresses(SENDERS, cluster.senders.keys().copied());
        self.addresses(NODES, cluster.node_ips.iter().copied());
        self.guard_tunnel();
        self.sort_arrivals();
        self.take_from_tunnel();
        self.forward();
        self.translate();
    }

    /// Only nodes that know this node's key can put anything into the tunnel.
    fn guard_tunnel(&mut self) {
        let family = self.family;
        self.addresses("own", self.cluster.own_ips.iter().copied());
        let key = self.cluster.tunnel.as_ref().map_or(0, |tunnel| tunnel.key);
        let packets_key = rule().payload(NFT_PAYLOAD_TRANSPORT_HEADER, KEY_OFFSET, 3);
        let outer = [
            packets_key.differs_from(&key.to_be_bytes()[1..]).discard(),
            // The agent tries the firewall this way.
            rule().meta(NFT_META_IIF).equals(&LOOPBACK.to_ne_bytes()).accept(),
            rule().source(family).missing_from(NODES).discard(),
            rule().destination(family).missing_from("own").discard(),
            rule().conntrack(NFT_CT_STATUS).has_bits(WAS_DNATTED).discard(),
        ];
        self.contents.chain("outer", outer);
        let local = vec![from_tunnel().discard(), for_tunnel_port().go_to("outer")];
        self.contents.hook("local", ("filter", NF_INET_LOCAL_IN, FIRST), local);

        let mut unwrap = from_tunnel().take_frame();
        if family == Family::IPv6 {
            // With this mark, firewalld's reverse-path rule finds a route back into the tunnel.
            unwrap = unwrap.set_mark(MARK_MASK, REPLY_MARK);
        }
        self.contents.hook("unwrap", ("filter", NF_INET_PRE_ROUTING, FIRST), vec![unwrap]);
    }

    /// Decides where each packet goes, once a Service's address has been translated.
    fn sort_arrivals(&mut self) {
        let family = self.family;
        let cluster = self.cluster;
        let pod_networks =
            self.contents.networks("pod-networks", self.family, &cluster.pod_networks, &[]);
        let is_direct = |rule: Rule| rule.conntrack(NFT_CT_STATUS).lacks_bits(WAS_DNATTED);
        let has_address =
            |rule: Rule| is_direct(rule.translated_source(family).found_in(ADDRESSES));
        let reply_to_sender = has_address(is_reply().destination(family).found_in(SENDERS))
            .set_mark(MARK_MASK, REPLY_MARK);
        let from_pod = || rule().source(family).found_in(&pod_networks);
        let mut arriving = vec![
            from_tunnel().set_mark(MARK_MASK, 0).go_to("from-tunnel"),
            reply_to_sender.clone(),
            is_reply().accept(),
        ];
        if self.entries().any(|entry| self.rules.pending.contains(&entry.address)) {
            arriving.push(from_pod().source(family).missing_from(KNOWN).jump(PENDING));
        }
        // The rules after this one are for pods that were selected until a moment ago.
        arriving.push(rule().source(family).decided_by(PODS));
        let outbound = |rule: Rule| rule.destination(family).missing_from(&self.inside);
        arriving.push(outbound(has_address(from_pod())).go_to(REFUSE));
        if let Some(source) = cluster.source(family)
            && cluster.pod_networks.iter().any(|net| net.contains(&source))
        {
            let was_relayed = self.has_source(source).source(family).found_in(&pod_networks);
            arriving.push(outbound(was_relayed).go_to(REFUSE));
        }
        // What such a node relays during the roll-out would leave with its own address.
        let by_old_agent = rule().source(family).found_in("without-tunnel");
        let by_old_agent = by_old_agent.time_to_live(family).at_least(&[RELAYED_TIME_TO_LIVE]);
        let by_old_agent = outbound(by_old_agent);
        arriving.extend([
            by_old_agent.clone().conntrack(NFT_CT_STATUS).has_bits(WAS_DNATTED).accept(),
            by_old_agent.clone().for_local_address().accept(),
            // This asks nothing of conntrack, which has no entry for a lone FIN or reset.
            by_old_agent.discard(),
        ]);
        self.addresses("without-tunnel", cluster.without_tunnel.iter().copied());
        self.contents.hook("arriving", ("filter", NF_INET_PRE_ROUTING, LAST), arriving);

        // This node's ICMP errors about a connection must take the same way as its packets. With
        // IPVS, the node also sends the pods' packets to a Service's endpoints.
        let own = vec![
            rule().conntrack(NFT_CT_STATE).has_bits(RELATED).go_to("own-errors"),
            is_reply().accept(),
            rule().source(family).decided_by(PODS),
        ];
        self.contents.hook("own-packets", ("route", NF_INET_LOCAL_OUT, LAST), own);
        let of_pod = rule().original_source(family).decided_by(PODS);
        self.contents.chain("own-errors", [reply_to_sender, is_reply().accept(), of_pod]);
    }

    fn take_from_tunnel(&mut self) {
        let family = self.family;
        let address = Part::Address(family);
        let served = self.entries().filter(|entry| entry.is_served);
        let pairs = served.clone().map(|entry| (mac_key(entry), entry.address.octets()));
        self.contents.map(
            "served",
            (&[Part::Mac], Some(address)),
            pairs.clone().map(|(mac, ip)| (mac, value(&ip))),
        );
        self.contents.set("served-macs", &[Part::Mac], served.clone().map(mac_key));
        let padded = pairs.map(|(mac, ip)| [mac, vec![0; 2], ip].concat());
        self.contents.set("translations", &[Part::Mac, address], padded);
        let awaiting = served.clone().filter(|entry| entry.awaits_copies);
        self.contents.set("awaiting-copies", &[Part::Mac], awaiting.map(mac_key));
        self.contents.empty_set(
            MISMATCHED,
            SetKind::Filled(NOTED_FOR),
            &[address, address, Part::Port],
        );

        let mut rules = vec![
            is_reply().accept(),
            rule().conntrack(NFT_CT_STATE).has_bits(INVALID_OR_UNTRACKED).discard(),
            rule().conntrack(NFT_CT_STATUS).has_bits(WAS_DNATTED).discard(),
            rule().source(family).missing_from(SENDERS).discard(),
            rule().destination_mac().missing_from("served-macs").discard(),
        ];
        let mut by_gateway = BTreeMap::<_, Vec<_>>::new();
        for (place, entry) in served.filter_map(|entry| Some((entry.gateway?, entry))) {
            by_gateway.entry(place).or_default().push(mac_key(entry));
        }
        for (place, macs) in by_gateway {
            let name = format!("gateway{place}");
            self.contents.set(&name, &[Part::Mac], macs);
            let uses_it = rule().destination_mac().found_in(&name);
            rules.push(uses_it.set_mark(policy_routes::MASK, policy_routes::mark(place)));
        }
        let is_translated =
            rule().destination_mac().translated_source(family).found_in("translations");
        let is_known = rule().conntrack(NFT_CT_STATUS).has_bits(CONFIRMED);
        let flow = is_known.clone().source(family).destination(family).source_port();
        rules.extend([
            is_translated.clone().protocol(IPPROTO_TCP).accept(),
            alive::test(is_translated.clone()).accept(),
            is_translated.discard(),
            flow.noted_in(MISMATCHED),
            is_known.discard(),
            rule().continues_tcp().destination_mac().found_in("awaiting-copies").discard(),
            alive::test(rule()).accept(),
            rule().discard(),
        ]);
        self.contents.chain("from-tunnel", rules);
    }

    fn forward(&mut self) {
        let family = self.family;
        let ways = self.rules.remotes.keys().filter(|way| way.address.family() == family);
        let marks = ways.clone().map(|way| way.mark()).chain([REPLY_MARK]);
        self.contents.set("marks", &[Part::Mark], marks.map(|mark| mark.to_ne_bytes().into()));
        self.addresses("hops", ways.map(|way| way.next_hop()).chain([reply_hop(family)]));
        // If someone has removed a route into the tunnel, the packet is on its way out with no
        // address. Other programs' chains must not meet the mark.
        let was_steered = rule().mark(MARK_MASK).found_in("marks");
        let strayed = was_steered.clone().next_hop(family).missing_from("hops");
        self.contents.chain("routed", [strayed.discard(), was_steered.set_mark(MARK_MASK, 0)]);
        let check_route = rule().mark(MARK_BIT).differs_from(&[0; 4]).jump("routed");

        for set in [TRIED, PASSED] {
            self.contents.empty_set(set, SetKind::Filled(NOTED_FOR), &[Part::Mac]);
        }
        let trial = || from_tunnel().source_mac().equals(&TRIAL_MAC.0);
        let headers = if family == Family::IPv4 { 40 } else { 60 };
        let mss = self.cluster.mtu.saturating_sub(headers);
        let first = vec![
            check_route.clone(),
            into_tunnel().clamp_mss(mss),
            from_tunnel().clamp_mss(mss),
            trial().destination_mac().noted_in(TRIED),
            for_tunnel_port().destination(family).found_in(NODES).discard(),
        ];
        self.contents.hook("forwarding", ("filter", NF_INET_FORWARD, FIRST), first);
        let last = vec![trial().destination_mac().noted_in(PASSED), trial().discard()];
        self.contents.hook("forwarded", ("filter", NF_INET_FORWARD, LAST), last);

        // The outer packet inherits the mark, and kube-proxy would masquerade it for one of its
        // own.
        let leaving = vec![check_route, into_tunnel().set_mark(u32::MAX, 0)];
        self.contents.hook("leaving", ("filter", NF_INET_POST_ROUTING, LAST), leaving);
    }

    /// Gives the first packet of each connection its source. A TCP connection's port is in the same
    /// range inside the tunnel as after it.
    fn translate(&mut self) {
        let family = self.family;
        let tcp = || rule().protocol(IPPROTO_TCP);
        let mut sending = Vec::new();
        if let Some(source) = self.cluster.source(family) {
            let source = Address(source).octets();
            let bits = |bits: u8| Address::from_number(family, bits.into()).octets();
            for (ports, range) in PORT_RANGES.iter().zip(0..) {
                let by_way =
                    tcp().next_hop(family).masked(&bits(PORT_RANGE_BITS)).equals(&bits(range));
                sending.push(by_way.constant(&source).snat(family, Some(ports)));
            }
            sending.push(rule().constant(&source).snat(family, None));
        }
        sending.push(rule().discard());
        self.contents.chain("sending", sending);

        let give =
            |rule: Rule, ports| rule.destination_mac().mapped_by("served").snat(family, ports);
        let in_range =
            PORT_RANGES.iter().map(|ports| give(tcp().source_port().within(ports), Some(ports)));
        self.contents.chain("holding", in_range.chain([give(rule(), None), rule().discard()]));
        let rules = vec![
            into_tunnel().go_to("sending"),
            // An outer packet counts as coming from the tunnel too.
            from_tunnel().source(family).found_in(SENDERS).go_to("holding"),
            rule().source(family).decided_by(SOURCES),
        ];
        self.contents.hook("translate", ("nat", NF_INET_POST_ROUTING, BEFORE_MASQUERADE), rules);
    }
}
