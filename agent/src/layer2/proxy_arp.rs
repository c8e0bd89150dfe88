//! Recognises a router that answers ARP or NDP for the whole subnet. Its answers say nothing about
//! whether an address is in use.
//!
//! When a router answers for an address that is not its own, it is asked for those of two nodes.
//! That answer comes before the one that would confirm the first.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Link;

use super::sender::{Neighbour, Sender};
use crate::model::frame::Body;
use crate::model::peer_nodes::own_addresses;

const BETWEEN_TESTS: Duration = Duration::from_secs(1);
/// A router counts as a proxy for this long after it has answered for a node.
const REMEMBERED: Duration = Duration::from_secs(10);

/// What is known of each router, for IPv4 and for IPv6.
#[derive(Default)]
pub struct Proxies(BTreeMap<(Neighbour, bool), Suspect>);

#[derive(Default)]
struct Suspect {
    proxies_until: Time,
    next_test: Time,
}

impl Proxies {
    /// Takes an answer for `target`. Returns whether it is a proxy's.
    pub fn is_proxy(&mut self, from: Neighbour, target: IpAddr, net: &mut Sender) -> bool {
        let env = net.env;
        let is_router =
            net.routers.iter().any(|((link, _), mac)| (*link, *mac) == (from.link, from.mac));
        let Some(ours) = env.network.links.get(&from.link) else { return false };
        if !is_router || ours.routers.contains(&target) {
            return false;
        }
        let suspect = self.0.entry((from, target.is_ipv4())).or_default();
        let has_target = |link: &Link| own_addresses(link).any(|own| own == target);
        if has_target(ours) || env.peer_nodes.all_links().any(has_target) {
            suspect.proxies_until = env.now + REMEMBERED;
        } else if suspect.next_test <= env.now {
            suspect.next_test = env.now + BETWEEN_TESTS;
            test(from, target, ours, net);
        }
        env.now < suspect.proxies_until
    }
}

/// Asks in both of the forms that a claim uses, because a proxy may answer only one.
fn test(router: Neighbour, like: IpAddr, ours: &Link, net: &mut Sender) {
    let nodes = &net.env.peer_nodes;
    let Some(own) = ours.own_address(like) else { return };
    let neighbour = nodes.neighbours(ours).find_map(|(_, mac)| nodes.own_address(mac, own));
    // A solicitation from no address would be answered to all hosts, so the link-local one asks.
    let other_own = own_addresses(ours).find(|ip| own.is_ipv6() && ip.is_ipv6() && *ip != own);
    if own.is_ipv4() || other_own.is_some() {
        net.send(router, Body::Solicit { target: own, asker: other_own });
    }
    if let Some(target) = neighbour {
        net.send(router, Body::Solicit { target, asker: Some(own) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::layer2::fixture::{Bench, FOREIGN_HOST, LINK};

    #[test]
    fn only_a_router_that_has_lately_answered_for_a_node_is_a_proxy() {
        let [vip, node] = ["192.0.2.100", "192.0.2.2"].map(|ip| ip.parse().unwrap());
        let host = Neighbour { link: LINK, mac: FOREIGN_HOST };
        let mut bench = Bench::new();
        let mut proxies = Proxies::default();
        assert!(!proxies.is_proxy(host, node, &mut bench.sender()));
        bench.routers.insert((LINK, "192.0.2.254".parse().unwrap()), FOREIGN_HOST);
        let answers =
            [vip, vip, node, vip].map(|ip| proxies.is_proxy(host, ip, &mut bench.sender()));
        assert_eq!(answers, [false, false, true, true]);
        assert_eq!(bench.sent().count(), 2);
        bench.env.now += REMEMBERED;
        assert!(!proxies.is_proxy(host, vip, &mut bench.sender()));
    }
}
