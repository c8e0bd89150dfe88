//! Which tracked flows have another source than the rules would give them now.
//!
//! The rules drop such a flow for as long as the kernel remembers it, and each of its packets
//! renews that memory.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use holdfast_crds::{Address, Family, Port, Protocol};
use ipnet::IpNet;

use crate::model::egress::{EgressRule, EgressRules, Exit, Traffic, Way};
use crate::model::flow::{AnyFlow, IpRanges};

/// A flow from the tunnel whose frames name another address than the one that the kernel gives it.
/// The sender has begun it anew, with the same ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mismatch {
    pub client: IpAddr,
    pub destination: IpAddr,
    /// The client's port, if the protocol has ports.
    pub port: u16,
}

/// How the connections of this node's pods leave, for each address that selects any.
pub fn exits(rules: &EgressRules) -> impl Iterator<Item = (Address, Exit, &[Way], bool)> {
    let used = rules.layout.rules.iter().filter(|rule| rules.members.contains_key(&rule.address));
    used.map(|rule| (rule.address, rule.exit, &rule.draining[..], rule.awaits_copies))
}

/// Whether the change from `old` to `new` can leave a flow stuck.
pub fn may_follow(old: &EgressRules, new: &EgressRules) -> bool {
    old.fingerprint != new.fingerprint
        || old.layout.cluster.inside != new.layout.cluster.inside
        || exits(old).ne(exits(new))
        || !with_connections(old).is_subset(&with_connections(new))
}

fn with_connections(rules: &EgressRules) -> BTreeSet<IpAddr> {
    let served = rules.layout.rules.iter().filter(|rule| rule.has_connections);
    served.map(|rule| rule.address.0).collect()
}

pub struct StuckFlows<'a> {
    rules: &'a EgressRules,
    by_pod: BTreeMap<IpAddr, Vec<&'a EgressRule>>,
    inside: IpRanges,
    pod_networks: IpRanges,
    /// The sources that only these rules give, and those that earlier rules gave.
    ours: BTreeSet<IpAddr>,
    with_connections: BTreeSet<IpAddr>,
    mismatches: BTreeSet<Mismatch>,
}

fn covers(traffic: &Traffic, flow: &AnyFlow, is_inside: bool) -> bool {
    let has = |nets: &[IpNet]| nets.iter().any(|net| net.contains(&flow.destination));
    let allows = |ports: &[Port], port: Option<Port>| {
        ports.is_empty() || port.is_some_and(|port| ports.contains(&port))
    };
    has(if is_inside { &traffic.listed_inside } else { &traffic.destinations })
        && !has(&traffic.excluded)
        && allows(&traffic.ports, flow.ports.map(|ports| ports.destination))
        && allows(&traffic.source_ports, flow.ports.map(|ports| ports.client))
}

impl<'a> StuckFlows<'a> {
    /// `former` has the addresses that have had rules since the flows were last cleared.
    pub fn new(
        rules: &'a EgressRules,
        former: BTreeSet<IpAddr>,
        mismatches: Vec<Mismatch>,
    ) -> Self {
        let cluster = &rules.layout.cluster;
        let mut ours = former;
        // The flows of an address that has been handed back to another load balancer go on.
        ours.retain(|ip| !cluster.own_ips.contains(ip));
        ours.extend(rules.layout.rules.iter().map(|rule| rule.address.0));
        Self {
            rules,
            by_pod: rules.by_pod(),
            inside: cluster.inside.iter().copied().collect(),
            pod_networks: cluster.pod_networks.iter().copied().collect(),
            ours,
            with_connections: with_connections(rules),
            mismatches: mismatches.into_iter().collect(),
        }
    }

    fn is_mismatched(&self, flow: &AnyFlow) -> bool {
        let with_port =
            |port| Mismatch { client: flow.client, destination: flow.destination, port };
        let (first, last) = flow.ports.map_or((0, u16::MAX), |it| (it.client.port, it.client.port));
        self.mismatches.range(with_port(first)..=with_port(last)).next().is_some()
    }

    pub fn contains(&self, flow: &AnyFlow) -> bool {
        // Another holder may use the port again. If the address came back, this entry would take
        // that connection's replies, which must go on to the node that drains it.
        let is_left_over = flow.is_closed
            && self.ours.contains(&flow.source)
            && !self.with_connections.contains(&flow.source);
        if is_left_over || self.is_mismatched(flow) {
            return true;
        }
        let cluster = &self.rules.layout.cluster;
        let is_inside = self.inside.contains(flow.destination);
        let is_relayed = Some(flow.source) == cluster.source(Family::of(flow.source));
        let mut selecting = self.by_pod.get(&flow.client).into_iter().flatten();
        let Some(rule) = selecting.find(|rule| covers(&rule.traffic, flow, is_inside)) else {
            let is_from_pod = self.pod_networks.contains(flow.client)
                && !cluster.senders.contains_key(&flow.client);
            // With a Service's address and replication, a flow to another node's pod has the
            // address as its source.
            let has_our_source =
                self.ours.contains(&flow.source) && !(is_inside && flow.is_redirected);
            let has_private_source =
                is_relayed && !is_inside && self.pod_networks.contains(flow.source);
            return is_from_pod
                && flow.client != flow.source
                && (has_our_source || has_private_source);
        };
        let tcp_port = flow
            .ports
            .filter(|ports| ports.client.protocol == Protocol::Tcp)
            .map(|ports| ports.source);
        let is_direct = matches!(rule.exit, Exit::Direct { .. });
        if flow.source == rule.address.0 {
            tcp_port.is_none() && matches!(rule.exit, Exit::Tunnel(_))
        } else if is_relayed {
            let is_drained = |port| rule.drained_ports().any(|(ports, _)| ports.contains(&port));
            is_direct && !tcp_port.is_some_and(|port| rule.awaits_copies || is_drained(port))
        } else {
            // A connection that was not translated may be one to this node. The rules reset any
            // other.
            tcp_port.is_none() || flow.client != flow.source
        }
    }
}
