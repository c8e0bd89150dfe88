//! Whether Cilium would make an address the source of all of a node's pods.

use std::net::IpAddr;

use holdfast_crds::pool::Attach;
use holdfast_crds::report::is_link_local;
use holdfast_crds::{Family, Link, Problem, Reason, VipAssignmentSpec};
use ipnet::IpNet;

use super::datapath::mode_of;
use crate::cache::Cache;

/// The unicast ranges that Cilium does not call public.
const PRIVATE: [&str; 12] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "2001:2::/48",
    "2001:db8::/48",
    "fc00::/7",
];

fn is_private(ip: IpAddr) -> bool {
    PRIVATE.iter().filter_map(|range| range.parse::<IpNet>().ok()).any(|net| net.contains(&ip))
}

/// Among a link's addresses Cilium prefers a public one, then the Node's own, and then the lowest.
pub fn judge(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    let address = spec.address;
    if spec.settings.attach != Attach::Link {
        return None;
    }
    spec.planned().find_map(|node| {
        let info = cache.nodes.get(node)?;
        mode_of(cache, info).filter(|mode| mode.bpf_masquerade)?;
        let links = &info.report.as_ref()?.links;
        let link = Link::serving(links, address, spec.settings.interface.as_deref())?;
        let is_nodes = |ip| info.node.iter().any(|node| node.ips().any(|own| own == ip));
        let rank = |ip| (is_private(ip), !is_nodes(ip), ip);
        let own = link.addresses.iter().map(IpNet::addr);
        let mut rivals = own.filter(|ip| Family::of(*ip) == address.family() && !is_link_local(*ip));
        let cure = match address.family() {
            Family::IPv4 => "remove attach: Link from its pool",
            Family::IPv6 => "give the Node an IP of the same kind on that link, public if the address is",
        };
        rivals.all(|ip| rank(address.0) < rank(ip)).then(|| {
            Reason::WrongSource.because(format!(
                "while {node} has {address} on {}, Cilium makes it the source of all pods there: {cure}",
                link.name
            ))
        })
    })
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::json;

    use super::*;
    use crate::fixture::{self, Cluster, read};

    #[test]
    fn an_address_on_the_link_must_rank_below_one_of_the_nodes_own() {
        // The address, the link's own, whether that is the Node's IP, and whether Cilium takes ours.
        for case @ (address, own, is_node_ip, is_taken) in [
            ("2001:db8::51", "2001:db8::1:1/64", true, false),
            ("2001:db8::51", "2001:db8::1:1/64", false, true),
            ("2001:db8::51", "2001:db8::1/64", false, false),
            ("2001:db8:9::51", "fd00::1/64", true, true),
            ("2001:db8:9::51", "2001:db8:9::99/64", true, false),
            ("2001:db8::51", "fe80::1/64", false, true),
            ("192.88.99.51", "192.0.2.1/24", true, true),
        ] {
            let mut cluster = Cluster::new();
            let ip = own.split('/').next().filter(|_| is_node_ip);
            let addresses = json!([{"type": "InternalIP", "address": ip.unwrap_or_default()}]);
            cluster.node("n1").node = read(json!({"status": {"addresses": addresses}}));
            cluster.report("n1").links[0].addresses = read(json!([own]));
            let mut spec = fixture::spec(address, Purpose::Egress, "n1", &[]);
            spec.settings = read(json!({"attach": "Link", "interface": "eth0"}));
            assert_eq!(judge(&cluster.cache, &spec), None, "{case:?}");
            cluster.report("n1").cilium_mode = read(json!({"bpfMasquerade": true}));
            assert_eq!(judge(&cluster.cache, &spec).is_some(), is_taken, "{case:?}");
        }
    }
}
