//! Which tracked flows are deleted.

use holdfast_crds::{Port, Protocol};

use super::super::stuck::{Mismatch, StuckFlows};
use super::*;
use crate::model::egress::Exit;
use crate::model::flow::{AnyFlow, Ports};

const FAR: &str = "203.0.113.9";
/// This node's source in the tunnel, and another address of its own.
const NODE: &str = "192.0.2.1";
const MASQUERADE: &str = "198.51.100.1";

fn flow(protocol: Protocol, client: &str, destination: &str, source: &str) -> AnyFlow {
    let port = |port| Port { port, protocol };
    AnyFlow {
        client: ip(client),
        destination: ip(destination),
        source: ip(source),
        is_redirected: false,
        is_closed: false,
        ports: Some(Ports { client: port(40_000), destination: port(53), source: 40_000 }),
    }
}

#[test]
fn a_flow_is_stuck_if_the_rules_would_give_it_another_source() {
    use Protocol::{Tcp, Udp};
    let relayed = poll(&mut with_selected_pod(paying())).unwrap();
    let mut holding = relayed.clone();
    holding.layout.rules[0].exit = Exit::Direct { port_range: 0 };
    let other = "10.244.1.3";
    for case @ (holds, protocol, client, destination, source, is_stuck) in [
        (false, Udp, POD, FAR, NODE, false),
        (true, Udp, POD, FAR, NODE, true),
        (true, Tcp, POD, FAR, NODE, true),
        (true, Udp, POD, FAR, FIRST, false),
        (false, Udp, POD, FAR, FIRST, true),
        // It is being drained.
        (false, Tcp, POD, FAR, FIRST, false),
        // These began while the rules were flushed.
        (false, Udp, POD, FAR, POD, true),
        (false, Udp, POD, FAR, MASQUERADE, true),
        (true, Tcp, POD, FAR, MASQUERADE, true),
        (false, Udp, POD, "10.244.2.9", POD, false),
        (true, Udp, other, FAR, FIRST, true),
        (true, Udp, other, FAR, NODE, false),
        // Another node has sent it through the tunnel.
        (true, Udp, "192.0.2.2", FAR, FIRST, false),
    ] {
        let stuck =
            StuckFlows::new(if holds { &holding } else { &relayed }, BTreeSet::new(), Vec::new());
        assert_eq!(
            stuck.contains(&flow(protocol, client, destination, source)),
            is_stuck,
            "{case:?}"
        );
    }
}

#[test]
fn a_closed_connection_is_kept_only_while_the_node_has_its_range_of_ports() {
    let mut rules = poll(&mut with_selected_pod(paying())).unwrap();
    let closed = AnyFlow { is_closed: true, ..flow(Protocol::Tcp, "192.0.2.2", FAR, FIRST) };
    for has_connections in [true, false] {
        rules.layout.rules[0].has_connections = has_connections;
        let stuck = StuckFlows::new(&rules, BTreeSet::new(), Vec::new());
        assert_eq!(stuck.contains(&closed), !has_connections);
    }
}

#[test]
fn a_flow_of_a_removed_address_is_stuck_and_so_is_one_whose_frames_name_another() {
    let rules = poll(&mut with_selected_pod(paying())).unwrap();
    let of_pod = flow(Protocol::Udp, "10.244.1.3", FAR, SECOND);
    let of_sender = flow(Protocol::Udp, "192.0.2.2", FAR, FIRST);
    let mismatch = |port| Mismatch { client: of_sender.client, destination: ip(FAR), port };
    for (former, port, expected) in
        [(None, 1, [false, false]), (Some(ip(SECOND)), 40_000, [true, true])]
    {
        let stuck = StuckFlows::new(&rules, former.into_iter().collect(), vec![mismatch(port)]);
        assert_eq!([of_pod, of_sender].map(|flow| stuck.contains(&flow)), expected);
    }
}

#[test]
fn the_flows_of_a_former_address_stay_only_if_another_program_has_put_it_on_the_node() {
    for is_handed_back in [true, false] {
        let mut rules = poll(&mut with_selected_pod(paying())).unwrap();
        rules.layout.rules.clear();
        Arc::make_mut(&mut rules.layout.cluster)
            .own_ips
            .extend(is_handed_back.then_some(ip(FIRST)));
        let stuck = StuckFlows::new(&rules, [ip(FIRST)].into(), Vec::new());
        assert_eq!(stuck.contains(&flow(Protocol::Tcp, POD, FAR, FIRST)), !is_handed_back);
    }
}
