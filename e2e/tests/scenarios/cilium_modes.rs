//! What carries egress, and what keeps connections, in each of Cilium's modes. `make test` runs
//! these with the stand-in, and `make test-cilium` with the real agent.

use std::collections::BTreeSet;

use holdfast_cluster::call::Kind;
use holdfast_e2e::lab::api::condition;
use holdfast_e2e::lab::cilium::{CiliumLab, Mode, SELECTED_APP, Settings, outside, selected_pod};
use holdfast_e2e::lab::egress::{EGRESS, SELECTOR, entries};
use holdfast_e2e::lab::net::LAN;
use holdfast_e2e::lab::traffic::{self, Connection};
use holdfast_e2e::lab::wait::{found, millis, seconds, throughout, until};
use holdfast_e2e::lab::{BOTH, POOL, PROXY, V4};
use serde_json::json;

use crate::{FLAVOUR, cilium_scenario as scenario};

/// Own rules carry both families, with no policy, and keep connections in a planned move.
fn with_own_rules(mode: Mode) -> CiliumLab {
    let cluster = CiliumLab::start(FLAVOUR, Settings { mode, ..Settings::default() });
    let lab = &cluster.lab;
    lab.send_out_by("n2", "connections: {replicate: true}");
    assert_eq!(lab.api.list(Kind::CiliumPolicy).len(), 0);
    lab.await_holdfast("doctor", 0, &["No problem"]);
    outside::forget();
    let mut connections = Vec::new();
    for address in EGRESS {
        let open = |node: &String| Connection::open(&selected_pod(node), outside::server(address));
        connections.extend(lab.nodes.iter().map(|node| (address, open(node).unwrap())));
        lab.move_to(&[address], "n1");
        assert_eq!(condition(&lab.api.assignment(address), "KeepsConnections"), "");
    }
    for (address, connection) in &mut connections {
        assert_eq!(connection.ask().unwrap().client, *address);
    }
    cluster
}

fn assert_failover_needs_no_api(cluster: &CiliumLab) {
    for address in EGRESS {
        until("it has two standbys", || cluster.lab.standbys(address).len() == 2);
    }
    // The agents save their plans, and hear of their standbys, in this time.
    throughout(seconds(1), "the addresses stay", || cluster.lab.only("n1", &EGRESS));
    cluster.lab.lose_api_server();
    cluster.cut("n1");
    for address in EGRESS {
        outside::await_source(&["n2", "n3"], address);
    }
    assert_eq!(outside::sources_of_selected_pods(), BTreeSet::from(EGRESS.map(String::from)));
}

/// The definition of the egress policy exists, although the gateway is off.
#[test]
fn at_ciliums_defaults_own_rules_carry_egress_whatever_kube_proxy_does() {
    scenario(|| {
        let cluster = with_own_rules(Mode::Defaults);
        let lab = &cluster.lab;
        let streams = ["n2", "n3"].map(|node| outside::stream(node, EGRESS[0], millis(20)));
        lab.run.kill("n3", PROXY);
        until("its agent has noticed", || {
            lab.api.get(Kind::Report, "n3")["spec"]["serviceProxy"] == "Failing"
        });
        throughout(seconds(3), "no policy is written", || {
            lab.api.list(Kind::CiliumPolicy).is_empty()
        });
        lab.run.start("n3", PROXY);
        for stream in streams {
            stream.assert_flawless();
        }

        cluster.create_pod("n3", "newcomer", SELECTED_APP);
        let server = outside::address(EGRESS[0]);
        let answer =
            found("the new pod is answered", || traffic::ask("newcomer", &server, traffic::PORT));
        assert_eq!(answer.client, EGRESS[0]);
        assert_eq!(outside::source_of_other_pod("n3", V4), Some(LAN.ips("n3")[0].to_string()));
        assert_failover_needs_no_api(&cluster);
    });
}

#[test]
fn with_legacy_host_routing_own_rules_carry_egress_and_need_no_api() {
    scenario(|| assert_failover_needs_no_api(&with_own_rules(Mode::LegacyRouting)));
}

#[test]
fn a_running_kube_proxy_hides_neither_bpf_host_routing_nor_ciliums_load_balancer() {
    scenario(|| {
        let settings =
            Settings { mode: Mode::NoGateway, keeps_kube_proxy: true, ..Settings::default() };
        let cluster = CiliumLab::start(FLAVOUR, settings);
        let lab = &cluster.lab;
        // The agents' own reports must be enough.
        lab.api.kubectl("delete configmap -n kube-system cilium-config");
        lab.apply_pool("out", &entries(SELECTOR));
        let cure = ["False PolicyMissing", "egressGateway.enabled", "bpf.hostLegacyRouting"];
        lab.await_condition(Kind::Assignment, EGRESS[0], "Ready", &cure);
        assert_eq!(
            lab.api.get(Kind::Report, "n1")["spec"]["ciliumMode"],
            json!({"bpfHostRouting": true, "bpfMasquerade": true, "loadBalancer": true})
        );

        lab.apply_pool("lan", POOL);
        cluster.create_service("web", "", "n3");
        lab.await_condition(Kind::Assignment, V4, "KeepsConnections", &["False NotDrainable"]);
    });
}

#[test]
fn with_dsr_and_maglev_a_move_is_not_said_to_end_connections() {
    scenario(|| {
        let settings = Settings { dsr: true, native_routing: true, ..Settings::default() };
        let cluster = CiliumLab::start(FLAVOUR, settings);
        let lab = &cluster.lab;
        lab.apply_pool("lan", POOL);
        cluster.create_service("web", "", "n3");
        lab.settled(&BOTH);
        lab.move_to(&BOTH, "n1");
        let open =
            || Connection::open(holdfast_e2e::lab::net::CLIENT, traffic::at(V4, traffic::PORT));
        let mut connections: Vec<_> = (0..20).map(|_| found("a connection opens", open)).collect();
        lab.move_to(&BOTH, "n2");
        assert!(connections.iter_mut().all(|connection| connection.ask().is_some()));
        assert_eq!(condition(&lab.api.assignment(V4), "KeepsConnections"), "");
    });
}
