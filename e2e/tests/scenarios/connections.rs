//! Planned moves end no connection.

use holdfast_e2e::lab::cases::Cases;

use crate::prelude::*;

const NODES: [&str; 3] = ["n1", "n2", "n3"];

fn open(count: usize) -> ConnectionSet {
    ConnectionSet::open(CLIENT, &BOTH, traffic::PORT, count)
}

#[track_caller]
fn await_draining(lab: &Lab, expected: &[(&str, u64)]) {
    let expected: Vec<_> =
        expected.iter().map(|(node, flows)| (node.to_string(), Some(*flows))).collect();
    until(&format!("{expected:?} are draining"), || {
        BOTH.iter().all(|address| lab.draining(address) == expected)
    });
}

fn has_rules(node: &str) -> bool {
    net::shell(node, "nft list tables").contains("holdfast-connections")
}

/// Two moves in a row, a restart of every agent, and a move back.
fn survive_moves(proxy: &'static str, network: Network) {
    let lab = on(network, proxy).start();
    lab.filter_reverse_paths(1);
    let first = lab.serve_web_from(&NODES, "", "");
    let second = lab.other_than(&[&first]);
    let third = lab.other_than(&[&first, &second]);
    let mut old = open(6);
    let busy = open(4).keep_busy();
    let mut distant = ConnectionSet::open(FAR, &BOTH, traffic::PORT, 1);

    lab.move_to(&BOTH, &second);
    old.assert_alive();
    let mut newer = open(5);
    lab.move_to(&BOTH, &third);
    await_draining(&lab, &[(&second, 5), (&first, 11)]);
    lab.await_holdfast(
        "status",
        0,
        &["DRAINING CONNECTIONS", &format!("{V4} {second} 5"), &format!("{V6} {first} 11")],
    );
    for node in &lab.nodes {
        lab.run.kill(node, AGENT);
        old.assert_alive();
        lab.run.start(node, AGENT);
        lab.await_ready(node, AGENT);
        newer.assert_alive();
    }

    let mut newest = open(3);
    lab.move_to(&BOTH, &first);
    for connections in [&mut old, &mut newer, &mut newest, &mut distant] {
        connections.assert_alive();
    }
    await_draining(&lab, &[(&third, 3), (&second, 5)]);
    drop((newer, newest));
    await_draining(&lab, &[]);
    until("no rule is left", || !NODES.into_iter().any(has_rules));
    until("no count is left", || lab.api.assignment(V4)["status"]["draining"].is_null());
    old.assert_alive();
    busy.assert_alive();
}

#[test]
fn connections_survive_moves_with_nftables_over_an_overlay() {
    scenario(|| survive_moves("nftables", Network::FlannelVxlan));
}

#[test]
fn connections_survive_moves_with_iptables_over_routed_pods() {
    scenario(|| survive_moves("iptables", Network::Calico));
}

#[test]
fn a_rolling_update_and_a_cordon_keep_connections_and_a_drain_ends_with_its_time_or_its_node() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web_from(&["n1"], "", "spec: {externalTrafficPolicy: Local}");
        let mut idle = open(3);
        let busy = open(2).keep_busy();
        lab.set_endpoints("web", &["n2", "n3"], &["n1"]);
        let holder = lab.moved(&BOTH, &["n1"]);
        await_draining(&lab, &[("n1", 5)]);
        idle.assert_alive();
        busy.assert_alive();
        let (code, said) = lab.holdfast("drain n1 --wait-for-connections=1s");
        assert!(
            code == 3
                && said.contains("n1 still serves")
                && said.contains("still draining after 1s"),
            "{said}"
        );
        drop(idle);
        let (code, said) = lab.holdfast("drain n1 --wait-for-connections");
        assert!(code == 0 && said.contains("n1 serves no more connections"), "{said}");
        lab.holdfast("undrain n1");

        let mut idle = open(3);
        let other = lab.other_than(&["n1", &holder]);
        lab.apply_pool(
            "lan",
            &format!("{POOL}, ignoreCordon: true, connections: {{drainTimeout: 8s}}"),
        );
        until("the plan has that", || {
            BOTH.iter().all(|address| {
                lab.api.assignment(address)["spec"]["settings"]["ignoreCordon"] == true
            })
        });
        lab.api.kubectl(&format!("cordon {holder}"));
        throughout(seconds(1), "the address stays", || lab.agreed(V4).as_ref() == Some(&holder));
        lab.apply_pool("lan", &format!("{POOL}, connections: {{drainTimeout: 8s}}"));
        assert_eq!(lab.moved(&BOTH, &[&holder]), other);
        idle.assert_alive();
        until("a cordoned node is better than no standby", || lab.standbys(V4) == [holder.clone()]);
        await_draining(&lab, &[]);
        until("the old holder has forgotten them", || {
            !net::shell(&holder, "conntrack -L -p tcp --dport 80 --state ESTABLISHED")
                .contains("dport=80 ")
        });
        idle.assert_reset();

        lab.apply_pool("lan", POOL);
        let mut idle = open(3);
        lab.api.kubectl(&format!("uncordon {holder}"));
        lab.api.kubectl(&format!("cordon {other}"));
        lab.moved(&BOTH, &[&other]);
        await_draining(&lab, &[(&other, 3)]);
        idle.assert_alive();
        // With no API server, only the new holder itself can notice.
        lab.lose_api_server();
        lab.crash(&other);
        idle.assert_reset();
    });
}

fn tracked(node: &str) -> usize {
    net::shell(node, "conntrack -L -p tcp --dport 80 --state ESTABLISHED")
        .matches("dport=80 ")
        .count()
}

fn a_holder_that_was_cut_off_keeps_no_entry(lab: &Lab) {
    let holder = lab.settled(&BOTH);
    let _connections = open(10);
    assert_eq!(tracked(&holder), 20);
    LAN.cut(&holder);
    lab.moved(&BOTH, &[&holder]);
    LAN.mend(&holder);
    until("its entries are gone", || tracked(&holder) == 0);
    lab.await_answering(&holder);
}

fn the_holders_own_connections_neither_hang_nor_hold_up_the_drain(lab: &Lab) {
    let holder = lab.settled(&BOTH);
    let mut own = ConnectionSet::open(&holder, &BOTH, traffic::PORT, 5);
    lab.move_to(&BOTH, &lab.other_than(&[&holder]));
    await_draining(lab, &[]);
    assert_eq!(own.failures(), [std::io::ErrorKind::ConnectionAborted; 10]);
}

fn a_client_with_affinity_keeps_its_pod_through_moves_and_a_restart(lab: &Lab) {
    lab.create_service("sticky", "spec: {sessionAffinity: ClientIP}");
    let addresses = found("it has both addresses", || {
        Some(lab.addresses_of("sticky")).filter(|all| all.len() == 2)
    });
    let both = [addresses[0].as_str(), &addresses[1]];
    lab.await_proxies(&both);
    let first = lab.settled(&both);
    let second = lab.other_than(&[&first]);
    let [early, late] = [100..110, 110..120].map(|numbers| Clients::add(CLIENT, numbers));
    let early_pods = early.pods(&both);
    lab.run.stop(&first, AGENT);
    lab.run.start(&first, AGENT);
    lab.await_ready(&first, AGENT);
    lab.move_to(&both, &second);
    until("the drain waits for the clients", || {
        both.iter().all(|address| lab.draining(address) == [(first.clone(), Some(10))])
    });
    let late_pods = late.pods(&both);
    lab.move_to(&both, &lab.other_than(&[&first, &second]));
    assert!(!early_pods.contains(&String::new()) && !late_pods.contains(&String::new()));
    assert_eq!([early.pods(&both), late.pods(&both)], [early_pods, late_pods]);
}

#[test]
fn a_former_holder_keeps_exactly_what_its_clients_need() {
    scenario(|| {
        let lab = on(Network::FlannelHostGw, "iptables").start();
        lab.serve_web("");
        let mut cases = Cases::of(&lab);
        cases.run(a_holder_that_was_cut_off_keeps_no_entry);
        cases.run(the_holders_own_connections_neither_hang_nor_hold_up_the_drain);
        cases.run(a_client_with_affinity_keeps_its_pod_through_moves_and_a_restart);
    });
}
