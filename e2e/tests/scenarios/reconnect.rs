//! Idle connections to the control plane's address end when their server has gone, and only then.

use holdfast_e2e::lab::api_connection::ApiConnection;
use holdfast_e2e::lab::cases::Cases;
use holdfast_e2e::lab::pods;

use crate::prelude::*;

/// n4 is a worker behind the router, and n5 one on the link.
const WORKERS: [&str; 2] = ["n4", "n5"];
/// Without a check, a client would wait until it sends something itself.
const SOON: std::time::Duration = seconds(5);

fn open_from(hosts: &[&str]) -> Vec<(String, ApiConnection)> {
    let mut connections = Vec::new();
    for (host, vip) in hosts.iter().flat_map(|host| API_VIPS.map(|vip| (host, vip))) {
        let front = traffic::at(vip, API_PORT);
        until(&format!("{host} reaches {vip}"), || api_connection::is_ready(host, front));
        connections.push((format!("{host} to {vip}"), ApiConnection::open(host, front)));
    }
    connections
}

#[track_caller]
fn await_end(connections: &[(String, ApiConnection)]) {
    for (name, connection) in connections {
        closely(SOON, &format!("the connection from {name} has ended"), || {
            connection.has_ended().then_some(())
        });
    }
}

#[track_caller]
fn assert_alive(connections: &mut [(String, ApiConnection)]) {
    // Every check of a series is made in this time.
    throughout(seconds(5), "no connection ends", || {
        connections.iter().all(|open| !open.1.has_ended())
    });
    for (name, connection) in connections {
        assert!(connection.ask().is_ok(), "{name}");
    }
}

fn gather(lab: &Lab, node: &str) {
    for vip in API_VIPS {
        lab.move_when_eligible(vip, node);
        until("it has two standbys", || lab.standbys(vip).len() == 2);
    }
}

fn a_planned_move_ends_only_the_connections_that_it_must(lab: &Lab) {
    gather(lab, "n1");
    let mut connections = open_from(&["n3", "n4", "n5", &pods::host("n5"), CLIENT]);
    let [own_v4, own_v6] = <[_; 2]>::try_from(open_from(&["n1"])).ok().unwrap();
    connections.push(own_v4);
    // These cannot go on, because one of their ends is the address on the wrong node.
    let mut ending = open_from(&["n2"]);
    ending.push(own_v6);
    gather(lab, "n2");
    await_end(&ending);
    assert_alive(&mut connections);
}

fn a_takeover_ends_those_of_every_node_and_pod_twice_in_a_row(lab: &Lab) {
    for (holder, standby) in [("n1", "n2"), ("n2", "n1")] {
        gather(lab, holder);
        let pods = ["n3", "n4"].map(pods::host);
        let connections = open_from(&[standby, "n3", "n4", "n5", &pods[0], &pods[1]]);
        let mut own = open_from(&[holder]);
        net::drop_frames(holder, &[LAN]);
        await_end(&connections);
        assert_alive(&mut open_from(&[standby, "n4", &pods[0]]));
        net::pass_frames(holder);
        await_end(&own[1..]);
        assert!(own[0].1.ask().is_ok(), "the old holder keeps its connection to its own server");
    }
}

fn a_worker_that_has_restarted_with_no_api_still_checks(lab: &Lab) {
    gather(lab, "n1");
    for node in WORKERS {
        lab.run.kill(node, AGENT);
        lab.run.set_variable(node, AGENT, "KUBECONFIG", &lab.kubeconfig("nobody", "no-such-token"));
        lab.run.start(node, AGENT);
        until("it runs", || lab.monitor(node, AGENT, "/healthz").is_some());
    }
    let connections = open_from(&WORKERS);
    net::drop_frames("n1", &[LAN]);
    await_end(&connections);
    net::pass_frames("n1");
}

fn a_dead_backend_ends_only_its_own_connections_also_outside_the_cluster(lab: &Lab) {
    lab.apply_pool("api", &format!("controlPlane: {{addresses: {API_VIPS:?}, loadBalance: true}}"));
    gather(lab, "n1");
    until("it balances", || {
        net::shell("n1", "nft list table inet holdfast").matches("dnat ip").count() == 6
    });
    let connections = (0..6).flat_map(|_| open_from(&["n1", "n2", CLIENT]));
    let connections: Vec<_> = connections.collect();
    let tracked =
        LAN.ips("n3").map(|ip| net::shell("n1", &format!("conntrack -L --reply-src {ip}")));
    let is_on_n3 = |(name, connection): &(String, ApiConnection)| {
        let vip = name.rsplit(' ').next().unwrap();
        tracked.concat().contains(&format!("dst={vip} sport={} ", connection.port))
    };
    let (dead, mut alive): (Vec<_>, Vec<_>) = connections.into_iter().partition(is_on_n3);
    assert!(!dead.is_empty() && !alive.is_empty());
    net::drop_frames("n3", &[LAN]);
    await_end(&dead);
    assert_alive(&mut alive);
    net::pass_frames("n3");
}

#[test]
fn idle_clients_of_the_control_planes_address_learn_at_once_that_their_server_has_gone() {
    scenario(|| {
        let setup = Setup {
            nodes: 5,
            control_plane: true,
            second_rack: &WORKERS[..1],
            proxy: None,
            holdfast: false,
            ..Setup::default()
        };
        let lab = setup.start();
        lab.apply_pool("api", &format!("controlPlane: {{addresses: {API_VIPS:?}}}"));
        // The workers reach the API only by the address.
        lab.start_holdfast();
        let mut cases = Cases::of(&lab);
        cases.run(a_planned_move_ends_only_the_connections_that_it_must);
        cases.run(a_takeover_ends_those_of_every_node_and_pod_twice_in_a_row);
        cases.run(a_dead_backend_ends_only_its_own_connections_also_outside_the_cluster);
        cases.run(a_worker_that_has_restarted_with_no_api_still_checks);
    });
}
