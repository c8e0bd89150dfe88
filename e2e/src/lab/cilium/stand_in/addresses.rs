//! What Cilium makes of a node's addresses.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;

use crate::lab::api::{items, text};
use crate::lab::tools;

/// The ranges that Cilium calls private, as far as the lab uses them. Its list has the
/// documentation ranges too.
const PRIVATE: [&str; 7] = [
    "10.0.0.0/8",
    "192.0.2.0/24",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "2001:db8::/48",
    "fc00::/7",
];

#[derive(Clone, PartialEq)]
pub struct LinkAddress {
    pub link: String,
    pub ip: IpAddr,
    scope: String,
}

/// Every address but loopback and link-local ones, in the kernel's order.
pub fn read() -> Vec<LinkAddress> {
    let links: Vec<Value> =
        serde_json::from_str(&tools::run(tools::command("ip").args(["-json", "address"]))).unwrap();
    let mut all = Vec::new();
    for link in links {
        for entry in items(&link["addr_info"]) {
            let ip: IpAddr = text(&entry["local"]).parse().unwrap();
            if !ip.is_loopback() && !holdfast_crds::report::is_link_local(ip) {
                all.push(LinkAddress {
                    link: text(&link["ifname"]),
                    ip,
                    scope: text(&entry["scope"]),
                });
            }
        }
    }
    all
}

/// The addresses that are built into the datapath: those on `lo` and the uplinks, up to and
/// including host scope.
pub fn node_addresses() -> Vec<LinkAddress> {
    let mut all = read();
    all.retain(|found| {
        (found.link == "lo" || found.link.starts_with("eth")) && found.scope != "nowhere"
    });
    all
}

fn is_private(ip: IpAddr) -> bool {
    PRIVATE.iter().any(|range| range.parse::<IpNet>().unwrap().contains(&ip))
}

fn on_link<'a>(all: &'a [LinkAddress], link: &'a str, ipv6: bool) -> impl Iterator<Item = IpAddr> {
    all.iter()
        .filter(move |found| found.link == link && found.ip.is_ipv6() == ipv6)
        .map(|found| found.ip)
}

/// The source of pods that no policy selects: a public address, else the Node's IP, else the
/// lowest.
pub fn masquerade(all: &[LinkAddress], link: &str, node_ip: IpAddr) -> Option<IpAddr> {
    on_link(all, link, node_ip.is_ipv6()).min_by_key(|ip| (is_private(*ip), *ip != node_ip, *ip))
}

/// The address on `lo` that gets node ports: a private one, else the lowest.
pub fn node_port_address(all: &[LinkAddress], ipv6: bool) -> Option<IpAddr> {
    on_link(all, "lo", ipv6).min_by_key(|ip| (!is_private(*ip), *ip))
}

/// The source of a policy that names no `egressIP`.
pub fn first(all: &[LinkAddress], link: &str, ipv6: bool) -> Option<IpAddr> {
    on_link(all, link, ipv6).next()
}
