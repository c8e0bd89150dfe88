//! The packets with which a node tries its own firewall.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use holdfast_crds::{Address, Family, Port, Protocol};
use ipnet::IpNet;

use crate::model::egress::{Cluster, EgressRule, EgressRules};

/// For an entry that names no port.
const USUAL_PORT: Port = Port { port: 443, protocol: Protocol::Tcp };
/// No connection in the tunnel has it.
const SOURCE_PORT: u16 = 1023;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Trial {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub protocol: Protocol,
    gateway: Option<usize>,
}

/// Some hosts of the network. The first is in its middle, because `0.0.0.1` cannot be routed.
fn hosts(net: &IpNet) -> impl Iterator<Item = IpAddr> {
    let family = Family::of(net.addr());
    let first = Address(net.network()).number();
    let size = Address(net.broadcast()).number() - first;
    [2, 4, 8]
        .into_iter()
        .map(move |part| Address::from_number(family, first + (size / part + 2).min(size)).0)
}

fn trial(rule: &EgressRule, cluster: &Cluster) -> Option<Trial> {
    let traffic = &rule.traffic;
    let is_of_family = |ip: &IpAddr| Family::of(*ip) == rule.address.family();
    let source = cluster.senders.keys().copied().find(is_of_family)?;
    let is_taken =
        |ip: &IpAddr| !traffic.excluded.iter().chain(&cluster.inside).any(|net| net.contains(ip));
    let destination =
        traffic.destinations.iter().flat_map(hosts).filter(is_of_family).find(is_taken)?;
    let can_be_tried = |port: &&Port| port.protocol != Protocol::Sctp;
    let port = if traffic.ports.is_empty() {
        &USUAL_PORT
    } else {
        traffic.ports.iter().find(can_be_tried)?
    };
    Some(Trial {
        source: SocketAddr::new(source, SOURCE_PORT),
        destination: SocketAddr::new(destination, port.port),
        protocol: port.protocol,
        gateway: rule.gateway,
    })
}

/// The packets to try, each with the addresses that it stands for.
pub fn choose(rules: &EgressRules) -> BTreeMap<Trial, Vec<Address>> {
    let mut trials = BTreeMap::<_, Vec<_>>::new();
    for rule in rules.layout.rules.iter().filter(|rule| rule.is_served) {
        if let Some(trial) = trial(rule, &rules.layout.cluster) {
            trials.entry(trial).or_default().push(rule.address);
        }
    }
    trials
}
