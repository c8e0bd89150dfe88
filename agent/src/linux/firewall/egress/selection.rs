//! The chains that find the entry for a pod's packet, and send it on its way.
//!
//! Pods that the same entries select share a chain, which a map leads to. A packet therefore meets
//! only the entries of its own pod.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_crds::egress::PORT_RANGES;
use holdfast_crds::{Address, Port};
use ipnet::IpNet;
use libc::{
    IPPROTO_TCP, NFT_CT_PROTO_DST, NFT_CT_PROTO_SRC, NFT_CT_PROTOCOL, NFT_CT_STATE, NFT_CT_STATUS,
    NFT_META_L4PROTO,
};

use super::builder::{Builder, CONFIRMED, INVALID_OR_UNTRACKED, RELATED};
use crate::linux::firewall::alive;
use crate::linux::firewall::contents::name_by_content;
use crate::linux::firewall::nft::Part;
use crate::linux::firewall::rule::{Rule, jump_to, rule};
use crate::linux::firewall::ruleset::port_key;
use crate::linux::kernel::policy_routes;
use crate::model::egress::{EgressRule, Exit, MARK_MASK, Traffic, Way};

/// The maps from a pod's address to the chain that steers its packets, and to the one that
/// translates them.
pub const PODS: &str = "pods";
pub const SOURCES: &str = "sources";
pub const KNOWN: &str = "known";
/// The chain that holds back pods which are not known yet.
pub const PENDING: &str = "pending";
pub const REFUSE: &str = "refuse";

/// The tests that say whether a packet is an entry's, for the destinations inside the cluster and
/// for the others.
struct Tests {
    inside: Vec<Rule>,
    outside: Vec<Rule>,
}

fn named(kind: &str, address: Address) -> String {
    format!("{kind}-{}", address.name())
}

impl Builder<'_> {
    pub fn define_selection(&mut self) {
        let family = self.family;
        let rules = self.rules;
        self.contents.chain(REFUSE, [rule().continues_tcp().reset(), rule().discard()]);
        let mut tests = BTreeMap::new();
        for entry in self.entries() {
            let has_pods = rules.members.contains_key(&entry.address);
            if has_pods {
                self.steer(entry);
                self.give_source(entry);
            }
            if has_pods || rules.pending.contains(&entry.address) {
                tests.insert(entry.address, self.tests(&entry.traffic));
            }
        }
        let is_local = || rule().for_local_address().go_back();
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (pod, entries) in rules.by_pod() {
            if Address(pod).family() == family {
                let addresses: Vec<_> = entries.iter().map(|entry| entry.address).collect();
                groups.entry(addresses).or_default().push(Address(pod).octets());
            }
        }
        for (map, target) in [(PODS, "out"), (SOURCES, "source")] {
            let mut jumps = Vec::new();
            for (addresses, pods) in &groups {
                let name = name_by_content(map, addresses);
                let found = self.find(addresses, &tests, |test, it| test.go_to(&named(target, it)));
                self.contents.chain(&name, (map == PODS).then(is_local).into_iter().chain(found));
                jumps.extend(pods.iter().map(|pod| (pod.clone(), jump_to(&name))));
            }
            self.contents.map(map, (&[Part::Address(family)], None), jumps);
        }

        let pending = rules.pending.iter().filter(|address| tests.contains_key(address));
        let pending: Vec<_> = pending.copied().collect();
        let known = if pending.is_empty() { &BTreeSet::new() } else { &*rules.known };
        self.addresses(KNOWN, known.iter().copied());
        let mut held_back = self.find(&pending, &tests, |test, _| test.discard());
        held_back.dedup();
        self.contents.chain(PENDING, [is_local()].into_iter().chain(held_back));
    }

    /// The rules that `act` on a packet for the first of the addresses whose entry takes it.
    fn find(
        &self,
        addresses: &[Address],
        tests: &BTreeMap<Address, Tests>,
        act: impl Fn(Rule, Address) -> Rule,
    ) -> Vec<Rule> {
        let mut listed = Vec::new();
        let mut others = vec![rule().destination(self.family).found_in(&self.inside).go_back()];
        for &address in addresses {
            let Tests { inside, outside } = &tests[&address];
            listed.extend(inside.iter().map(|test| act(test.clone(), address)));
            others.extend(outside.iter().map(|test| act(test.clone(), address)));
        }
        [listed, others].concat()
    }

    fn ports(&mut self, ports: &[Port]) -> Option<String> {
        let keys: Vec<_> = ports.iter().map(port_key).collect();
        (!keys.is_empty()).then(|| {
            let name = name_by_content("ports", &keys);
            self.contents.set(&name, &[Part::Protocol, Part::Port], keys);
            name
        })
    }

    fn tests(&mut self, traffic: &Traffic) -> Tests {
        // An ICMP error has its connection's ports only in the kernel's table, and an invalid
        // packet has no connection.
        let mut by_packet = rule();
        let mut by_connection = rule().conntrack(NFT_CT_STATE).has_bits(RELATED);
        if let Some(set) = self.ports(&traffic.ports) {
            by_packet = by_packet.meta(NFT_META_L4PROTO).port().found_in(&set);
            by_connection = by_connection
                .conntrack(NFT_CT_PROTOCOL)
                .connection_port(NFT_CT_PROTO_SRC, 1)
                .found_in(&set);
        }
        if let Some(set) = self.ports(&traffic.source_ports) {
            by_packet = by_packet.meta(NFT_META_L4PROTO).source_port().found_in(&set);
            by_connection = by_connection
                .conntrack(NFT_CT_PROTOCOL)
                .connection_port(NFT_CT_PROTO_SRC, 0)
                .found_in(&set);
        }
        let by_ports =
            if by_packet == rule() { vec![by_packet] } else { vec![by_packet, by_connection] };
        let mut to = |networks: &[IpNet]| {
            if networks.is_empty() {
                return Vec::new();
            }
            let set = self.contents.networks("to", self.family, networks, &traffic.excluded);
            by_ports
                .iter()
                .map(|test| test.clone().destination(self.family).found_in(&set))
                .collect()
        };
        Tests { inside: to(&traffic.listed_inside), outside: to(&traffic.destinations) }
    }

    /// Sends a selected packet out of this node, or into the tunnel.
    fn steer(&mut self, entry: &EgressRule) {
        let is_first = || rule().conntrack(NFT_CT_STATUS).lacks_bits(CONFIRMED);
        let by_way = |rule: Rule, way: Way| rule.set_mark(MARK_MASK, way.mark()).accept();
        let directly = |rule: Rule| match entry.gateway {
            Some(place) => {
                alive::test(rule).set_mark(policy_routes::MASK, policy_routes::mark(place)).accept()
            }
            None => alive::test(rule).accept(),
        };
        let mut rules =
            vec![rule().conntrack(NFT_CT_STATE).has_bits(INVALID_OR_UNTRACKED).discard()];
        if entry.is_served {
            // It began while this node had the address. If another has it now, that one passes the
            // replies on.
            rules.push(directly(self.has_source(entry.address.0)));
        }
        rules.push(match entry.exit {
            Exit::Closed => is_first().discard(),
            Exit::Direct { .. } => directly(is_first()),
            Exit::Tunnel(way) => by_way(is_first(), way),
        });
        if let Some(source) = self.cluster.source(self.family) {
            let was_relayed = self.has_source(source);
            for (ports, way) in entry.drained_ports() {
                let port =
                    was_relayed.clone().protocol(IPPROTO_TCP).connection_port(NFT_CT_PROTO_DST, 1);
                rules.push(by_way(port.within(ports), way));
            }
            rules.push(match entry.exit {
                Exit::Tunnel(way) => by_way(was_relayed, way),
                // A copy will replace the connection, or it will be forgotten and taken up afresh.
                Exit::Closed | Exit::Direct { .. } => was_relayed.discard(),
            });
        }
        rules.push(rule().go_to(REFUSE));
        self.contents.chain(&named("out", entry.address), rules);
    }

    /// Translates the first packet of a connection that does not go into the tunnel.
    fn give_source(&mut self, entry: &EgressRule) {
        let mut rules = Vec::new();
        if let Exit::Direct { port_range } = entry.exit {
            let give =
                |rule: Rule, ports| rule.constant(&entry.address.octets()).snat(self.family, ports);
            let ports = &PORT_RANGES[usize::from(port_range)];
            rules.extend([give(rule().protocol(IPPROTO_TCP), Some(ports)), give(rule(), None)]);
        }
        rules.push(rule().discard());
        self.contents.chain(&named("source", entry.address), rules);
    }
}
