//! With `connections.spread`, a `Local` Service uses its pods on all nodes.

use std::collections::BTreeMap;

use holdfast_e2e::lab::cases::Cases;

use crate::prelude::*;

const NODES: [&str; 3] = ["n1", "n2", "n3"];
const LOCAL: &str = "externalTrafficPolicy: Local";

fn open(count: usize) -> ConnectionSet {
    ConnectionSet::open(FAR, &BOTH, traffic::PORT, count)
}

fn count_by_pod(connections: &ConnectionSet) -> BTreeMap<&str, usize> {
    let mut counts = BTreeMap::new();
    for member in &connections.0 {
        *counts.entry(member.answer.node.as_str()).or_default() += 1;
    }
    counts
}

/// Waits until exactly these nodes' pods answer at each address, and every connection is answered.
#[track_caller]
fn await_pods(addresses: &[&str], port: u16, nodes: &[&str]) {
    for address in addresses {
        until(&format!("{nodes:?} answer at {address}"), || {
            let pods: Option<Vec<_>> =
                (0..40).map(|_| Some(traffic::ask(FAR, address, port)?.node)).collect();
            pods.is_some_and(|pods| {
                pods.iter().all(|pod| nodes.contains(&pod.as_str()))
                    && nodes.iter().all(|node| pods.iter().any(|pod| pod == node))
            })
        });
    }
}

fn every_pod_gets_its_share_and_sees_the_client_and_replies_directly(lab: &Lab) {
    let connections = open(450);
    let counts = count_by_pod(&connections);
    assert!(NODES.iter().all(|node| (225..375).contains(&counts[node])), "{counts:?}");
    let far = net::BEYOND.ips(FAR).map(|ip| ip.to_string());
    assert!(connections.0.iter().all(|member| far.contains(&member.answer.client)));
    let holder = lab.settled(&BOTH);
    let tracked = net::shell(&holder, "conntrack -L -p tcp --dport 80 --state ESTABLISHED");
    assert_eq!(tracked.matches("dport=80 ").count(), counts[holder.as_str()]);
    for from in [holder.clone(), pods::host(&holder)] {
        Traffic::connections(&from, &BOTH).assert_flawless();
    }
    lab.await_holdfast(
        "status",
        0,
        &["SPREAD", &format!("{V4} default/web n1 33%, n2 33%, n3 33%")],
    );
    lab.await_holdfast("explain web", 0, &["default/web is spread over n1 33%, n2 33%, n3 33%"]);
    assert_eq!(lab.metric(&holder, "holdfast_spread_share").round(), 2.0);
}

fn fragments_and_icmp_errors_reach_the_flows_node(_: &Lab) {
    // IPv6 fragments must fit the pods' links as they are.
    net::ip(CLIENT, &format!("route add {V6} dev eth0 mtu 1280"));
    for address in BOTH {
        let to = traffic::at(address, traffic::PORT);
        for _ in 0..12 {
            let socket = traffic::udp_socket(CLIENT, to.ip());
            socket.set_read_timeout(Some(seconds(3))).unwrap();
            socket.send_to(&[b'x'; 4000], to).unwrap();
            assert!(socket.recv(&mut [0; 5000]).is_ok_and(|length| length > 4000), "{address}");
        }
    }
    // Only the router knows that the last link is narrow.
    let narrow = |verb| {
        net::ip(
            ROUTER,
            &net::BEYOND
                .ips(FAR)
                .map(|ip| format!("route {verb} {ip} dev out0 mtu lock 1280\n"))
                .concat(),
        )
    };
    narrow("add");
    let mut connections = open(20);
    assert_eq!(count_by_pod(&connections).len(), 3);
    for member in &mut connections.0 {
        member.fetch(1000).unwrap();
    }
    narrow("del");
}

fn scaling_a_rolling_update_and_a_move_end_no_flow(lab: &Lab) {
    let mut first = open(20);
    let busy = open(6).keep_busy();
    lab.set_endpoints("web", &["n1"], &["n2", "n3"]);
    await_pods(&BOTH, traffic::PORT, &["n1"]);
    first.assert_alive();
    let datagrams = Traffic::datagrams(FAR, &BOTH, millis(20));
    let fresh = Traffic::connections_every(FAR, &BOTH, millis(20));
    let mut second = open(20);
    lab.set_endpoints("web", &NODES, &[]);
    await_pods(&BOTH, traffic::PORT, &NODES);
    let mut third = open(20);
    lab.move_to(&BOTH, &lab.other_than(&[&lab.settled(&BOTH)]));
    for connections in [&mut first, &mut second, &mut third] {
        connections.assert_alive();
    }
    busy.assert_alive();
    fresh.assert_flawless();
    assert!(datagrams.assert_flawless().iter().all(|score| score.pod_changes == 0));
}

fn services_with_different_pods_share_an_address_and_clients_keep_theirs(lab: &Lab) {
    let sharing = "metadata: {annotations: {holdfast.dev/sharing-key: two}}";
    lab.set_endpoints("sticky", &["n1", "n2"], &[]);
    lab.api.must(service(
        "sticky",
        &format!("{sharing}, spec: {{{LOCAL}, sessionAffinity: ClientIP}}"),
    ));
    let shared = found("it has both addresses", || {
        Some(lab.addresses_of("sticky")).filter(|all| all.len() == 2)
    });
    let shared = [shared[0].as_str(), &shared[1]];
    lab.set_endpoints("other", &["n3"], &[]);
    lab.api.must(service(
        "other",
        &format!("{sharing}, spec: {{{LOCAL}, ports: [{{name: tcp, port: 81}}]}}"),
    ));
    await_pods(&shared, 81, &["n3"]);
    let [early, late] = [100..115, 115..130].map(|numbers| Clients::add(CLIENT, numbers));
    let has_share = |node| {
        lab.monitor(&lab.settled(&shared), AGENT, "/metrics")
            .unwrap()
            .lines()
            .filter(|line| {
                line.contains("sticky")
                    && line.contains(&format!("pods_node=\"{node}\""))
                    && !line.ends_with(" 0.0")
            })
            .count()
            == 2
    };
    until("both nodes have a share", || has_share("n1") && has_share("n2"));
    let before = early.pods(&shared);
    assert!(
        ["n1", "n2"].iter().all(|node| before.iter().any(|pod| pod == node))
            && !before.contains(&String::new()),
        "{before:?}"
    );
    lab.set_endpoints("sticky", &NODES, &[]);
    until("the third node has a share", || has_share("n3"));
    until("its proxy has the pod", || late.pods(&shared).iter().any(|pod| pod == "n3"));
    assert_eq!(early.pods(&shared), before);
    lab.api.kubectl("delete service sticky other");
}

fn a_node_that_passed_packets_do_not_reach_gets_no_share(lab: &Lab) {
    let holder = lab.settled(&BOTH);
    let guarded = lab.other_than(&[&holder]);
    let port = LAN.port(&guarded);
    net::drop_between_ports(&[
        format!("oifname {port:?} ip daddr {V4}"),
        format!("oifname {port:?} ip6 daddr {V6}"),
    ]);
    for address in BOTH {
        lab.await_condition(
            Kind::Assignment,
            &name_of(address),
            "Spread",
            &["False NotSpread", &format!("the pods on {guarded} get no")],
        );
    }
    await_pods(
        &BOTH,
        traffic::PORT,
        &Vec::from_iter(NODES.into_iter().filter(|node| *node != guarded)),
    );
    net::forward_all();
    await_pods(&BOTH, traffic::PORT, &NODES);
    until("the condition is gone", || {
        condition(&lab.api.assignment(V4), "Spread").trim().is_empty()
    });
}

/// This one comes last, because it leaves the lab with no API.
fn the_holders_death_ends_only_the_connections_to_its_own_pod(lab: &Lab) {
    let holder = lab.settled(&BOTH);
    let mut living = open(100);
    let dead =
        ConnectionSet(living.0.extract_if(.., |member| member.answer.node == holder).collect());
    let busy = open(8).without(&holder).keep_busy();
    lab.lose_api_server();
    lab.crash(&holder);
    living.assert_alive();
    busy.assert_alive();
    dead.assert_reset();
    Traffic::connections(FAR, &BOTH).assert_flawless();
}

fn spreads(setup: Setup) {
    let lab = setup.start();
    lab.filter_reverse_paths(1);
    lab.serve_web_from(&NODES, "connections: {spread: true}", &format!("spec: {{{LOCAL}}}"));
    await_pods(&BOTH, traffic::PORT, &NODES);
    let mut cases = Cases::of(&lab);
    cases.run(every_pod_gets_its_share_and_sees_the_client_and_replies_directly);
    cases.run(fragments_and_icmp_errors_reach_the_flows_node);
    cases.run(scaling_a_rolling_update_and_a_move_end_no_flow);
    cases.run(services_with_different_pods_share_an_address_and_clients_keep_theirs);
    cases.run(a_node_that_passed_packets_do_not_reach_gets_no_share);
    cases.run(the_holders_death_ends_only_the_connections_to_its_own_pod);
}

#[test]
fn an_address_is_spread_with_iptables_over_an_overlay() {
    scenario(|| spreads(on(Network::Canal, "iptables")));
}

#[test]
fn an_address_is_spread_with_nftables_over_routed_pods() {
    scenario(|| spreads(on(Network::FlannelHostGw, "nftables")));
}
