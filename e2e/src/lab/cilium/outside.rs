//! The host beyond the router. Its kernel records the source of every packet that pods send to it.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use super::{other_pod, selected_pod};
use crate::lab::api::{items, text};
use crate::lab::judge::Traffic;
use crate::lab::net::{self, BEYOND, FAR};
use crate::lab::traffic;
use crate::lab::{pods, wait};

/// A packet does not say which pod sent it, so the selected pods and the others use different
/// ports.
const SELECTED_PORT: u16 = traffic::PORT;
const OTHER_PORT: u16 = 81;

pub fn start() {
    let mut table = String::new();
    let mut rules = String::new();
    for port in [SELECTED_PORT, OTHER_PORT] {
        pods::serve(FAR, FAR, traffic::at("::", port));
        for (family, kind) in [("ip", "ipv4_addr"), ("ip6", "ipv6_addr")] {
            table += &format!("set {family}{port} {{ type {kind}; flags dynamic; }}\n");
            rules += &format!(
                "meta l4proto {{ tcp, udp }} th dport {port} add @{family}{port} {{ {family} saddr }}\n"
            );
        }
    }
    table += &format!("chain arriving {{ type filter hook prerouting priority raw\n{rules} }}\n");
    net::nft(FAR, &format!("table inet sources {{\n{table} }}"));
}

/// From now on a reset does not count if a node's own kernel has made it. Such a packet has passed
/// only the router, where a pod's has passed its node too.
pub fn tell_nodes_own_resets_apart() {
    for hops_left in ["ip ttl", "ip6 hoplimit"] {
        let rule = format!("tcp flags & rst == rst {hops_left} 63 counter accept");
        net::nft(FAR, &format!("insert rule inet sources arriving {rule}"));
    }
}

/// The outside host's address in the family of `like`.
pub fn address(like: &str) -> String {
    BEYOND.ips(FAR)[usize::from(like.contains(':'))].to_string()
}

/// Where the selected pods connect to, in the family of `like`.
pub fn server(like: &str) -> SocketAddr {
    traffic::at(&address(like), SELECTED_PORT)
}

fn sources(port: u16) -> BTreeSet<String> {
    let mut sources = BTreeSet::new();
    for family in ["ip", "ip6"] {
        let listing = net::shell(FAR, &format!("nft --json list set inet sources {family}{port}"));
        let listing: serde_json::Value = serde_json::from_str(&listing).unwrap();
        sources.extend(items(&listing["nftables"][1]["set"]["elem"]).iter().map(text));
    }
    sources
}

/// The source of every packet from a selected pod since [`forget`].
pub fn sources_of_selected_pods() -> BTreeSet<String> {
    sources(SELECTED_PORT)
}

pub fn sources_of_other_pods() -> BTreeSet<String> {
    sources(OTHER_PORT)
}

pub fn forget() {
    for port in [SELECTED_PORT, OTHER_PORT] {
        net::nft(
            FAR,
            &format!("flush set inet sources ip{port}\nflush set inet sources ip6{port}"),
        );
    }
}

/// The source at which the outside sees one UDP request from the pod, in the family of `like`.
fn source_of_datagram(pod: &str, like: &str) -> Option<String> {
    traffic::ask_on(&traffic::udp_socket(pod, server(like).ip()), server(like))
        .map(|answer| answer.client)
}

/// Waits until UDP and TCP from the selected pod of each node are seen to come from `source`.
///
/// UDP is tried first. A connection that is opened under the old rules keeps its old source, and
/// its kernel would go on repeating its last packets long after [`forget`].
#[track_caller]
pub fn await_source(nodes: &[impl AsRef<str>], source: &str) {
    for node in nodes {
        let pod = selected_pod(node.as_ref());
        wait::until(&format!("the outside sees {pod}'s UDP at {source}"), || {
            source_of_datagram(&pod, source).is_some_and(|seen| seen == source)
        });
    }
    await_tcp_source(nodes, source);
}

/// Waits as [`await_source`] does, for an entry that selects no UDP.
#[track_caller]
pub fn await_tcp_source(nodes: &[impl AsRef<str>], source: &str) {
    for node in nodes {
        let pod = selected_pod(node.as_ref());
        wait::until(&format!("the outside sees {pod} at {source}"), || {
            traffic::ask(&pod, &address(source), SELECTED_PORT)
                .is_some_and(|answer| answer.client == source)
        });
    }
}

/// The source at which the outside sees a TCP connection from the node's other pod, in the family
/// of `like`.
pub fn source_of_other_pod(node: &str, like: &str) -> Option<String> {
    traffic::ask(&other_pod(node), &address(like), OTHER_PORT).map(|answer| answer.client)
}

/// UDP requests from the node's selected pod. One that the outside sees at another source than
/// `source` is misdirected.
pub fn stream(node: &str, source: &str, every: std::time::Duration) -> Traffic {
    let expected = source.to_owned();
    Traffic::datagrams(&selected_pod(node), &[&address(source)], every)
        .expecting(move |answer| answer.client == expected)
}
