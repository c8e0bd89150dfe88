//! The links, routes and rules that each network's programs leave in a node's kernel, made by hand.

use super::{Network, POD_SUBNETS, addresses_on, calico, subnets_of};
use crate::lab::Lab;
use crate::lab::net;

/// The links of flannel for IPv4 and for IPv6.
const FLANNEL_LINKS: [&str; 2] = ["flannel.1", "flannel-v6.1"];
/// Calico answers for this address on every link to a pod, and has one MAC on all of them.
const CALICO_GATEWAY: &str = "169.254.1.1";
const CALICO_MAC: &str = "ee:ee:ee:ee:ee:ee";

fn tunnel_mac(node: &str) -> String {
    format!("02:00:00:00:09:{:02x}", net::number(node))
}

/// All networks but host-gw leave room for a VXLAN header.
fn mtu(network: Network) -> u16 {
    if network == Network::FlannelHostGw { 1500 } else { 1430 }
}

pub fn start(lab: &Lab) {
    let network = lab.network();
    if network == Network::Calico {
        calico::imitate_pools(&lab.api, &POD_SUBNETS);
    }
    for node in &lab.nodes {
        let uplink = lab.uplink(node);
        let mac = tunnel_mac(node);
        let mut commands = String::new();
        if !network.has_felix() {
            let [v4, v6] = addresses_on(node, 1);
            commands += &format!(
                "link add cni0 address 02:00:00:00:08:{:02x} up type bridge\n",
                net::number(node)
            );
            commands += &format!("addr add {v4}/24 dev cni0\naddr add {v6}/64 dev cni0 nodad\n");
        }
        let tunnels: &[_] = match network {
            Network::FlannelVxlan | Network::Canal => {
                &[(FLANNEL_LINKS[0], 1, 8472), (FLANNEL_LINKS[1], 1, 8472)]
            }
            Network::Calico => &[("vxlan.calico", 4096, 4789), ("vxlan-v6.calico", 4096, 4789)],
            Network::FlannelHostGw => &[],
        };
        for (((link, id, port), own), address) in
            tunnels.iter().zip(uplink.ips(node)).zip(addresses_on(node, 0))
        {
            let vxlan =
                format!("vxlan id {id} local {own} dev {} dstport {port} nolearning", uplink.link);
            let flags = if own.is_ipv6() { "nodad" } else { "" };
            commands += &format!(
                "link add {link} address {mac} up type {vxlan}\naddr add {address} dev {link} {flags}\n"
            );
        }
        if network == Network::Calico {
            // Felix drops what is sent to an unused address of the node's blocks.
            let [v4, v6] = addresses_on(node, 0);
            commands += &format!("route add blackhole {v4}/26\nroute add blackhole {v6}/122\n");
        }
        net::ip(node, &commands);
        route(lab, node);
        net::nft(node, &masquerade_table());
    }
}

/// The table that gives pods' traffic the node's address when it leaves the pod network.
pub fn masquerade_table() -> String {
    let [v4, v6] = POD_SUBNETS;
    format!(
        "table inet cni {{
            chain leaving {{
                type nat hook postrouting priority 100
                ip saddr {v4} ip daddr != {v4} masquerade
                ip6 saddr {v6} ip6 daddr != {v6} masquerade
            }}
        }}"
    )
}

/// Gives the node its routes to the other nodes' pods. With no overlay, those of another rack are
/// left to the router.
pub fn route(lab: &Lab, node: &str) {
    let mut routes = String::new();
    let mut forwarding = String::new();
    for other in lab.nodes.iter().filter(|other| *other != node) {
        let mac = tunnel_mac(other);
        for (family, link) in FLANNEL_LINKS.into_iter().enumerate() {
            let subnet = &subnets_of(other)[family];
            let owner = lab.uplink(other).ips(other)[family];
            if lab.network().is_overlay() {
                let gateway = &addresses_on(other, 0)[family];
                forwarding += &format!("bridge fdb replace {mac} dev {link} dst {owner}\n");
                routes += &format!("neigh replace {gateway} lladdr {mac} dev {link}\n");
                routes += &format!("route replace {subnet} via {gateway} dev {link} onlink\n");
            } else if lab.uplink(other) == lab.uplink(node) {
                routes += &format!("route replace {subnet} via {owner}\n");
            }
        }
    }
    if !forwarding.is_empty() {
        net::shell(node, &forwarding);
    }
    net::ip(node, &routes);
}

pub fn wire_pod(network: Network, node: &str, pod: &str, [v4, v6]: &[String; 2]) {
    let last = v4.rsplit('.').next().unwrap();
    let mtu = mtu(network);
    let peer = format!("mtu {mtu} type veth peer name eth0 mtu {mtu} netns {pod}");
    // Without `nodad` nothing can bind to an IPv6 address until a kernel worker has seen it, even
    // where DAD is off.
    let inside = if network.has_felix() {
        let link = format!("cali{last}");
        let routes = format!("route add {v4} dev {link}\nroute add {v6} dev {link}");
        net::ip(
            node,
            &format!(
                "link add {link} address {CALICO_MAC} up {peer}\naddr add fe80::1/64 dev {link} nodad\n{routes}"
            ),
        );
        net::sysctl(node, &format!("ipv4/conf/{link}/proxy_arp"), "1");
        net::sysctl(node, &format!("ipv4/neigh/{link}/proxy_delay"), "0");
        format!(
            "addr add {v4} dev eth0\naddr add {v6} dev eth0 nodad\n\
             route add default via {CALICO_GATEWAY} dev eth0 onlink\nroute add ::/0 via fe80::1 dev eth0"
        )
    } else {
        net::ip(
            node,
            &format!(
                "link add veth{last} master cni0 up {peer}\nlink set veth{last} type bridge_slave hairpin on"
            ),
        );
        let [gateway4, gateway6] = addresses_on(node, 1);
        format!(
            "addr add {v4}/24 dev eth0\naddr add {v6}/64 dev eth0 nodad\n\
             route add default via {gateway4}\nroute add ::/0 via {gateway6}"
        )
    };
    net::ip(pod, &format!("link set eth0 up\n{inside}"));
}
