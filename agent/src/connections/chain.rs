//! Works out this node's place in the chain of nodes that drain an address.

use std::net::IpAddr;

use holdfast_crds::report::is_link_local;
use holdfast_crds::{Address, Link, VipAssignmentSpec};

use crate::model::connections::{DrainChain, Hop};
use crate::model::env::Env;

pub struct Reachable {
    hop: Hop,
    /// An address of the node that needs no link to be named.
    pub pinged_at: Option<IpAddr>,
}

/// Returns a hop for each entry of `spec.draining`. The hop is `None` for this node, and for a node
/// that shares no link with it.
pub fn hops(spec: &VipAssignmentSpec, node: &str, env: &Env) -> Vec<Option<Reachable>> {
    spec.draining
        .iter()
        .map(|drain| if drain.node == node { None } else { reach(spec, &drain.node, env) })
        .collect()
}

/// The link on which clients' packets arrive comes first, because a strict reverse-path filter
/// allows no other.
fn reach(spec: &VipAssignmentSpec, other: &str, env: &Env) -> Option<Reachable> {
    let address = spec.address;
    let interface = spec.settings.interface.as_deref();
    let theirs = env.peer_nodes.links_of(other);
    let by_plan =
        env.network.serving_link(address, interface).zip(Link::serving(theirs, address, interface));
    let by_subnet = Link::of_default_route(theirs).into_iter().chain(theirs).filter_map(|link| {
        Some((env.network.serving_link(Address(link.own_address(address.0)?), None)?, link))
    });
    by_plan.into_iter().chain(by_subnet).find_map(|(ours, link)| {
        let hop = Hop { link: ours, ip: link.own_address(address.0)?, mac: link.mac };
        let mut own = [hop.ip].into_iter().chain(link.addresses.iter().map(|own| own.addr()));
        Some(Reachable { hop, pinged_at: own.find(|ip| !is_link_local(*ip)) })
    })
}

/// There is no chain if no node drains the address. A node that is silent is left out, so that its
/// clients are reset.
pub fn choose(
    spec: &VipAssignmentSpec,
    node: &str,
    hops: &[Option<Reachable>],
    is_silent: impl Fn(IpAddr) -> bool,
) -> Option<DrainChain> {
    let alive = |hops: &[Option<Reachable>]| -> Vec<Hop> {
        hops.iter()
            .flatten()
            .filter(|other| !other.pinged_at.is_some_and(&is_silent))
            .map(|other| other.hop)
            .collect()
    };
    let mut chain =
        DrainChain { entries: alive(hops).into_iter().take(2).collect(), ..DrainChain::default() };
    if let Some(place) = spec.draining.iter().position(|drain| drain.node == node) {
        chain.upstream = hops[..place].iter().flatten().map(|other| other.hop.mac).collect();
        chain.next = alive(&hops[place..]).first().copied();
    }
    (!spec.draining.is_empty()).then_some(chain)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;
    use crate::model::fixture::{LINK, link, spec};
    use crate::model::network::Network;

    /// The drain chain of the node with this number, among the nodes 1 to 5.
    fn chain(number: u8, order: &[u8], silent: Option<u8>) -> DrainChain {
        let draining: Vec<_> = order
            .iter()
            .map(|node| json!({"node": format!("n{node}"), "id": 0, "until": ""}))
            .collect();
        let mut env = Env {
            network: Network { links: [(LINK, link(number))].into(), ..Network::default() },
            ..Env::default()
        };
        for other in (1..=5).filter(|other| *other != number) {
            env.peer_nodes.set(&format!("n{other}"), vec![link(other)]);
        }
        let spec = spec(json!({"draining": draining}));
        let node = format!("n{number}");
        let is_silent = |ip| silent.is_some_and(|silent| ip == link(silent).addresses[0].addr());
        choose(&spec, &node, &hops(&spec, &node, &env), is_silent).unwrap()
    }

    /// The nodes that a packet visits which no node knows, by the rules of the firewall.
    fn journey(start: u8, chain_of: impl Fn(u8) -> DrainChain) -> Vec<u8> {
        let mut visited = vec![start];
        let mut from = link(250).mac;
        while visited.len() < 20 {
            let here = visited[visited.len() - 1];
            let DrainChain { entries, upstream, next } = chain_of(here);
            let hop = if upstream.contains(&from) {
                next
            } else {
                entries.into_iter().find(|hop| hop.mac != from)
            };
            let Some(hop) = hop else { break };
            from = link(here).mac;
            visited.push(hop.mac.0[5]);
        }
        visited
    }

    #[test]
    fn a_packet_visits_each_draining_node_that_is_alive() {
        assert_eq!(journey(1, |node| chain(node, &[2], None)), [1, 2]);
        assert_eq!(journey(1, |node| chain(node, &[4, 2, 3], None)), [1, 4, 2, 3]);
        assert_eq!(journey(1, |node| chain(node, &[4, 2, 3], Some(2))), [1, 4, 3]);
        assert_eq!(journey(1, |node| chain(node, &[2], Some(2))), [1]);
        // After a move back, n2 has not yet heard that it is the one that drains.
        assert_eq!(journey(1, |node| chain(node, &[3 - node], None)), [1, 2]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_packet_loops_wherever_it_arrives(
            nodes in Just(vec![1, 2, 3, 4, 5]).prop_shuffle(),
            length in 1..=5_usize,
            start in 1..=5_u8,
        ) {
            let order = &nodes[..length];
            let visited = journey(start, |node| chain(node, order, None));
            prop_assert!(visited.len() <= length + 2 && order.iter().all(|node| visited.contains(node)), "{visited:?}");
        }
    }
}
