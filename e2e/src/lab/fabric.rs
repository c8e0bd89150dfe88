//! Joins the nodes' pods into one network, as a CNI would, with that CNI's own masquerade rule.

use super::net::{self, LAN};
use super::{Lab, pods};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fabric {
    /// Each node routes the others' pods over the LAN, as Calico does.
    Routed,
    /// They are reached through VXLAN, as with flannel.
    Overlay,
}

const MASQUERADE: &str = "table inet cni { chain leaving { type nat hook postrouting priority 100
    ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade
    ip6 saddr fd00:244::/32 ip6 daddr != fd00:244::/32 masquerade
}; }";

fn tunnel_mac(number: u8) -> String {
    format!("02:00:00:00:09:{number:02x}")
}

impl Lab {
    pub fn connect_pods(&self, fabric: Fabric) {
        for node in &self.nodes {
            let (number, [own, _]) = (net::number(node), LAN.ips(node));
            if fabric == Fabric::Overlay {
                let mac = tunnel_mac(number);
                net::ip(
                    node,
                    &format!(
                        "link add flannel.1 address {mac} type vxlan id 1 local {own} dev eth0 dstport 8472 nolearning"
                    ),
                );
                net::ip(
                    node,
                    &format!(
                        "addr add 10.244.{number}.0/32 dev flannel.1\naddr add fd00:244:{number}::100/128 dev flannel.1 nodad"
                    ),
                );
                net::ip(node, "link set flannel.1 up");
                net::ip(&pods::host(node), "link set eth0 mtu 1450");
            }
            for other in self.nodes.iter().filter(|other| *other != node) {
                let (number, [v4, v6]) = (net::number(other), LAN.ips(other));
                let subnets = [format!("10.244.{number}.0/24"), format!("fd00:244:{number}::/64")];
                if fabric == Fabric::Routed {
                    net::ip(node, &format!("route add {} via {v4}\nroute add {} via {v6}", subnets[0], subnets[1]));
                    continue;
                }
                let mac = tunnel_mac(number);
                net::shell(node, &format!("bridge fdb add {mac} dev flannel.1 dst {v4}"));
                for (subnet, gateway) in
                    subnets.iter().zip([format!("10.244.{number}.0"), format!("fd00:244:{number}::100")])
                {
                    net::ip(
                        node,
                        &format!(
                            "neigh add {gateway} lladdr {mac} dev flannel.1\nroute add {subnet} via {gateway} dev flannel.1 onlink"
                        ),
                    );
                }
            }
            net::nft(node, MASQUERADE);
        }
    }

    /// Sets `rp_filter` on every link of every node.
    pub fn filter_reverse_paths(&self, mode: u8) {
        for node in &self.nodes {
            net::sysctl(node, "ipv4/conf/all/rp_filter", &mode.to_string());
        }
    }
}
