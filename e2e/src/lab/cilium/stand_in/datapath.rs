//! What Cilium does to packets, as nftables rules that are replaced in one step and that outlive
//! the stand-in.

use std::collections::BTreeSet;
use std::net::IpAddr;

use serde_json::Value;

use super::addresses::{self, LinkAddress};
use crate::lab::api::{items, text};
use crate::lab::net::{DMZ, LAN};
use crate::lab::{pods, tools, traffic};

/// The nftables family and the subnet of all pods, for IPv4 and for IPv6.
const FAMILIES: [(&str, &str); 2] = [("ip", "10.245.0.0/16"), ("ip6", "fd00:245::/32")];
/// Cilium's mark on a pod's packet. The low eight bits are the cluster's id, which is 0 unless it
/// is set.
const POD_MARK: u32 = 0x0f00;

/// What becomes of one pod's packets to one subnet.
struct Egress {
    pod: IpAddr,
    destination: String,
    path: Path,
}

#[derive(Clone, Copy)]
enum Path {
    Dropped,
    /// The packets go through the node with this address.
    Gateway(IpAddr),
    /// The packets leave this node, with this source.
    Source(IpAddr),
}

pub struct Datapath {
    node: String,
    host_firewall: bool,
    addresses: Vec<LinkAddress>,
    node_ports: BTreeSet<u16>,
    /// This is `None` until the policies have been read. Until then the last agent's rules stay.
    egress: Option<Vec<Egress>>,
    applied: String,
}

fn matches(selector: &Value, object: &Value) -> bool {
    let mut wanted = selector["matchLabels"].as_object().into_iter().flatten();
    wanted.all(|(label, value)| object["metadata"]["labels"][label] == *value)
}

impl Datapath {
    pub fn new(node: &str, host_firewall: bool) -> Self {
        Self {
            node: node.into(),
            host_firewall,
            addresses: Vec::new(),
            node_ports: BTreeSet::new(),
            egress: None,
            applied: String::new(),
        }
    }

    /// Returns whether Cilium would reload its datapath.
    pub fn read_addresses(&mut self) -> bool {
        let old = std::mem::replace(&mut self.addresses, addresses::node_addresses());
        old != self.addresses
    }

    pub fn set_services(&mut self, services: &[Value]) {
        for service in services {
            for port in
                items(&service["spec"]["ports"]).iter().filter_map(|port| port["nodePort"].as_u64())
            {
                if self.node_ports.insert(port as u16) {
                    // The answer stands for that of the Service's pod.
                    pods::serve_here(&self.node, traffic::at("::", Self::server_port(port as u16)));
                }
            }
        }
    }

    /// Where the stand-in answers in place of a node port. kube-proxy has no rule for this port.
    fn server_port(node_port: u16) -> u16 {
        node_port - 20_000
    }

    /// `nodes` are the CiliumNodes, sorted by name.
    pub fn set_gateways(&mut self, policies: &[Value], nodes: &[Value], pods: &[Value]) {
        let mut egress = Vec::new();
        for policy in policies {
            let spec = &policy["spec"];
            let gateway = &spec["egressGateway"];
            let node = nodes.iter().find(|node| matches(&gateway["nodeSelector"], node));
            let selected =
                pods.iter().filter(|pod| matches(&spec["selectors"][0]["podSelector"], pod));
            let ips: Vec<_> = selected.flat_map(|pod| items(&pod["status"]["podIPs"])).collect();
            for destination in items(&spec["destinationCIDRs"]).iter().map(text) {
                let ipv6 = destination.contains(':');
                let path = match node.map(|node| text(&node["metadata"]["name"])) {
                    None => Path::Dropped,
                    Some(name) if name != self.node => {
                        Path::Gateway(LAN.ips(&name)[usize::from(ipv6)])
                    }
                    Some(_) => source(gateway, ipv6).map_or(Path::Dropped, Path::Source),
                };
                for pod in ips.iter().map(|entry| text(&entry["ip"]).parse::<IpAddr>().unwrap()) {
                    if pod.is_ipv6() == ipv6 {
                        egress.push(Egress { pod, destination: destination.clone(), path });
                    }
                }
            }
        }
        self.egress = Some(egress);
    }

    pub fn apply(&mut self) {
        let Some(egress) = &self.egress else { return };
        let mut rules = self.table(false, egress) + &self.table(true, egress);
        if self.host_firewall {
            let chain = "type filter hook ingress device eth0 priority 0; ether type != { ip, ip6, arp } drop;";
            rules += &replacement("netdev", &format!("chain firewall {{ {chain} }}"));
        }
        if rules != self.applied {
            tools::feed(tools::command("nft").args(["-f", "-"]), &rules);
            self.applied = rules;
        }
    }

    fn table(&self, ipv6: bool, egress: &[Egress]) -> String {
        let (ip, all_pods) = FAMILIES[usize::from(ipv6)];
        let node_ip = LAN.ips(&self.node)[usize::from(ipv6)];
        let mut arriving = format!("iifname \"lxc*\" meta mark set {POD_MARK}\n");
        let mut leaving = String::new();
        let mut translation = String::new();
        for Egress { pod, destination, path } in
            egress.iter().filter(|egress| egress.pod.is_ipv6() == ipv6)
        {
            let packets = format!("{ip} saddr {pod} {ip} daddr {destination}");
            if !matches!(path, Path::Source(_)) {
                // A tracked reply would keep the flow from being translated if this node became the
                // gateway.
                arriving += &format!("{ip} saddr {destination} {ip} daddr {pod} notrack\n");
            }
            match path {
                Path::Dropped => arriving += &format!("{packets} drop\n"),
                Path::Gateway(gateway) => {
                    arriving += &format!(
                        "iifname \"lxc*\" {packets} dup to {gateway} device eth0\n{packets} drop\n"
                    );
                }
                Path::Source(source) => translation += &format!("{packets} snat to {source}\n"),
            }
        }
        for link in [LAN.link, DMZ.link] {
            if let Some(source) = addresses::masquerade(&self.addresses, link, node_ip) {
                translation += &format!(
                    "oifname {link} {ip} saddr {all_pods} {ip} daddr != {all_pods} snat to {source}\n"
                );
            }
        }
        // Holdfast's filter comes before NAT, so these are rewritten without it, as BPF would.
        if let Some(address) = addresses::node_port_address(&self.addresses, ipv6) {
            for &port in &self.node_ports {
                let server = Self::server_port(port);
                arriving += &format!(
                    "{ip} daddr {address} tcp dport {port} {ip} daddr set {node_ip} tcp dport set {server}\n"
                );
                leaving +=
                    &format!("tcp sport {server} {ip} saddr set {address} tcp sport set {port}\n");
            }
        }
        let chains = format!(
            "chain arriving {{ type filter hook prerouting priority raw\n{arriving}}}\n\
             chain leaving {{ type filter hook postrouting priority 300\n{leaving}}}\n\
             chain translation {{ type nat hook postrouting priority 99\n{translation}}}"
        );
        replacement(ip, &chains)
    }
}

/// The commands that replace the stand-in's table of a family.
fn replacement(family: &str, chains: &str) -> String {
    format!(
        "table {family} cilium\ndelete table {family} cilium\ntable {family} cilium {{\n{chains}\n}}\n"
    )
}

/// The address that the gateway gives a policy's packets, by what its kernel has at this moment.
fn source(gateway: &Value, ipv6: bool) -> Option<IpAddr> {
    let present = addresses::read();
    match gateway["egressIP"].as_str() {
        Some(_) if ipv6 => None,
        Some(wanted) => present.iter().map(|found| found.ip).find(|ip| ip.to_string() == wanted),
        None => addresses::first(&present, gateway["interface"].as_str().unwrap_or(LAN.link), ipv6),
    }
}
