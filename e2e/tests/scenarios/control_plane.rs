//! The control plane's address, with an API server on each of three nodes.

use std::collections::BTreeSet;

use holdfast_e2e::lab::api_connection::ApiConnection;
use holdfast_e2e::lab::pods;
use holdfast_e2e::lab::sandbox::WORK;
use holdfast_e2e::lab::traffic::Connection;

use crate::prelude::*;

const VIPS: [&str; 2] = API_VIPS;

fn setup() -> Setup {
    Setup { control_plane: true, ..Setup::bare() }
}

fn apply_pool(lab: &Lab, more: &str) {
    lab.apply_pool("api", &format!("controlPlane: {{addresses: {VIPS:?}, {more}}}"));
}

/// The node that has each address, once one does and serves the API there.
fn serving(lab: &Lab) -> [String; 2] {
    VIPS.map(|vip| {
        found(&format!("one node serves the API at {vip}"), || {
            let [holder] = lab.holders(vip).try_into().ok()?;
            (lab.is_ready_at(CLIENT, traffic::at(vip, API_PORT)) && lab.only(&holder, &[vip]))
                .then_some(holder)
        })
    })
}

#[test]
fn static_pods_claim_only_behind_a_ready_api_server_and_a_joining_node_adds_nothing() {
    scenario(|| {
        let lab = setup().wire();
        for node in &lab.nodes {
            lab.start_static_pod(node, "");
        }
        until("it says what it waits for", || {
            lab.run.log("n1", STATIC_POD).contains("waiting for the API server")
        });
        throughout(seconds(1), "no node has them", || {
            VIPS.iter().all(|vip| lab.holders(vip).is_empty())
        });

        // The node with the highest MAC is first, so that the fixed order is against it.
        lab.start_api_server("n3");
        assert_eq!(serving(&lab), ["n3", "n3"]);
        assert_eq!(VIPS.map(|vip| net::device_of("n3", vip).unwrap()), ["lo", "lo"]);
        for node in ["n1", "n2"].iter() {
            lab.run.start(node, API_SERVER);
        }
        closely(API_START, "the others are ready", || {
            assert!(lab.only("n3", &VIPS));
            ["n1", "n2"]
                .iter()
                .all(|node| lab.run.log(node, STATIC_POD).matches("is ready server").count() >= 2)
                .then_some(())
        });
        throughout(seconds(3), "the first node keeps them", || lab.only("n3", &VIPS));
        assert!(["n1", "n2"].iter().all(|node| !lab.run.log(node, STATIC_POD).contains("holding")));

        lab.run.kill("n3", API_SERVER);
        let holders = serving(&lab);
        assert!(!holders.contains(&"n3".into()));
        lab.run.kill(API_HOST, "etcd");
        let stay_put = || VIPS.map(|vip| lab.holders(vip).concat()) == holders;
        let is_unready = |node| {
            lab.run
                .log(node, STATIC_POD)
                .rsplit_once("is ready")
                .map(|parts| parts.1.contains("waiting for the API server"))
        };
        closely_until("no server is ready", || {
            assert!(stay_put());
            ["n1", "n2"].map(is_unready) == [Some(true); 2]
        });
        throughout(seconds(3), "they stay put", stay_put);
    });
}

#[test]
fn the_address_goes_from_static_pod_to_daemonset_and_back_under_an_open_connection() {
    scenario(|| {
        let lab = Setup { nodes: 4, ..setup() }.wire();
        for node in lab.api_hosts() {
            pods::serve(&node, &node, traffic::at("::", 9345));
            pods::serve(&node, &node, traffic::at("::", 22));
            lab.start_static_pod(&node, "--extra-port 9345");
        }
        lab.start_api_server("n2");
        assert_eq!(serving(&lab), ["n2", "n2"]);
        let mut connections =
            VIPS.map(|vip| Connection::open(CLIENT, traffic::at(vip, 9345)).unwrap());
        let mut unmoved = || {
            lab.only("n2", &VIPS)
                && connections.iter_mut().all(|connection| connection.ask().is_some())
        };
        let other_ports_are_closed =
            || VIPS.iter().all(|vip| traffic::ask(CLIENT, vip, 22).is_none());
        assert!(other_ports_are_closed());

        for node in ["n1", "n3"].iter() {
            lab.run.start(node, API_SERVER);
        }
        lab.install();
        apply_pool(&lab, "extraPorts: [9345]");
        assert_eq!(lab.settled(&VIPS), "n2");
        assert!(unmoved() && other_ports_are_closed());
        assert_eq!(
            lab.api.get(Kind::Node, "n2")["metadata"]["labels"]["kube-vip.io/has-ip"],
            VIPS[0]
        );
        assert_eq!(
            lab.standbys(VIPS[1]).into_iter().collect::<BTreeSet<_>>(),
            ["n1".into(), "n3".into()].into()
        );

        lab.run.kill("n2", AGENT);
        throughout(seconds(23), "the static pod renews them", &mut unmoved);
        lab.run.start("n2", AGENT);
        lab.await_ready("n2", AGENT);
        throughout(seconds(2), "the agent has them again", &mut unmoved);

        // The worker's kubeconfig names the address, and it goes on without it.
        for node in lab.api_hosts().iter() {
            lab.run.kill(node, STATIC_POD);
        }
        lab.apply_pool("api", POOL);
        until("the addresses are gone", || VIPS.iter().all(|vip| lab.holders(vip).is_empty()));
        lab.run.kill("n4", AGENT);
        lab.run.start("n4", AGENT);
        lab.await_ready("n4", AGENT);
    });
}

#[test]
fn after_a_power_cut_the_static_pod_serves_the_pools_port_too() {
    scenario(|| {
        let lab = Setup { nodes: 1, ..setup() }.wire();
        lab.start_static_pod("n1", "");
        lab.start_api_servers();
        lab.install();
        apply_pool(&lab, "port: 443, loadBalance: true");
        let is_served = || VIPS.iter().all(|vip| lab.is_ready_at(CLIENT, traffic::at(vip, 443)));
        until("the agent serves the port", is_served);
        let saved = format!("{}/plan.json", lab.state_dir("n1"));
        until("it has saved its plans", || {
            std::fs::read_to_string(&saved)
                .is_ok_and(|plans| plans.matches("serverPort").count() == 2)
        });
        for program in [AGENT, STATIC_POD] {
            lab.run.kill("n1", program);
        }
        net::shell("n1", "holdfast-agent clean");
        lab.run.start("n1", STATIC_POD);
        until("the static pod serves the port", is_served);
    });
}

#[test]
fn an_agent_keeps_the_api_servers_addresses_however_late_its_plans_come() {
    scenario(|| {
        let lab = Setup { nodes: 1, holdfast: false, ..Setup::bare() }.start();
        let server = MANAGEMENT.ips(API_HOST)[0].to_string();
        until("the server is listed", || {
            lab.api.get(Kind::EndpointSlice, "kubernetes").to_string().contains(&server)
        });
        lab.api.kubectl("delete crd vipassignments.holdfast.dev");
        lab.run.start("n1", AGENT);
        until("the agent has reported", || lab.api.get(Kind::Report, "n1").is_object());
        let saved = || {
            std::fs::read_to_string(format!("{}/plan.json", lab.state_dir("n1")))
                .unwrap_or_default()
        };
        throughout(seconds(2), "nothing is saved without the plans", || saved().is_empty());
        lab.api.kubectl("apply -k config");
        until("the server is on disk", || saved().contains(&server));
    });
}

#[test]
fn the_daemonset_alone_serves_where_anonymous_requests_are_refused() {
    scenario(|| {
        let lab = Setup { anonymous: false, ..setup() }.start();
        lab.start_static_pod("n1", "");
        until("a lasting 401 names the option", || {
            lab.run
                .log("n1", STATIC_POD)
                .contains("401: anonymous requests are refused, so give --client-cert")
        });
        lab.run.stop("n1", STATIC_POD);
        lab.start_static_pod(
            "n1",
            &format!(
                "--ca {WORK}/ca.crt --client-cert {WORK}/client.crt --client-key {WORK}/client.key"
            ),
        );
        assert_eq!(serving(&lab), ["n1", "n1"]);
        lab.run.stop("n1", STATIC_POD);

        apply_pool(&lab, "");
        for vip in VIPS {
            let holder = lab.settled(&[vip]);
            lab.run.kill(&holder, API_SERVER);
            lab.moved(&[vip], &[&holder]);
            serving(&lab);
            lab.start_api_server(&holder);
        }
        let holder = lab.settled(&VIPS[..1]);
        lab.crash(&holder);
        let heir = lab.moved(&VIPS[..1], &[&holder]);
        let carriers = || {
            lab.api.kubectl(&format!(
                "get nodes -l kube-vip.io/has-ip={} -o name --server https://{}:6443",
                VIPS[0],
                MANAGEMENT.ips(&heir)[0]
            ))
        };
        assert_eq!(carriers().trim(), format!("node/{heir}"));
    });
}

/// The nodes whose API servers get some of a dozen new connections, or nothing if one fails.
fn backends(lab: &Lab, from: &str, vip: &str, holder: &str) -> Option<Vec<String>> {
    let family = if vip.contains(':') { "ipv6" } else { "ipv4" };
    net::try_shell(holder, &format!("conntrack -D -f {family} -d {vip} -p tcp --dport 8443"));
    let connections: Option<Vec<_>> =
        (0..12).map(|_| Connection::open(from, traffic::at(vip, 8443))).collect();
    let tracked =
        net::shell(holder, &format!("conntrack -L -f {family} -d {vip} -p tcp --dport 8443"));
    let used = |node: &&String| {
        LAN.ips(node).iter().any(|ip| tracked.contains(&format!("dport=8443 src={ip} ")))
    };
    connections.map(|_| lab.nodes.iter().filter(used).cloned().collect())
}

#[test]
fn balancing_follows_the_servers_health_any_number_of_times() {
    scenario(|| {
        let lab = setup().start();
        apply_pool(&lab, "loadBalance: true, port: 8443");
        let holders = VIPS.map(|vip| lab.settled(&[vip]));
        let spread_over = |nodes: &[&str]| {
            for (vip, holder) in VIPS.iter().zip(&holders) {
                for from in [CLIENT, holder] {
                    until(&format!("{from} reaches {nodes:?} at {vip}"), || {
                        backends(&lab, from, vip, holder).is_some_and(|used| used == nodes)
                    });
                }
                assert!(lab.is_ready_at(FAR, traffic::at(vip, 8443)));
            }
        };
        spread_over(&["n1", "n2", "n3"]);
        let holder = holders[0].as_str();
        let other = lab.other_than(&[&holders[0]]);
        for node in [holder, &other, holder] {
            lab.run.kill(node, API_SERVER);
            spread_over(
                &lab.nodes
                    .iter()
                    .map(String::as_str)
                    .filter(|other| *other != node)
                    .collect::<Vec<_>>(),
            );
            until("status shows it", || {
                let backends = items(&lab.api.assignment(VIPS[0])["status"]["backends"]);
                backends.len() == 3
                    && backends.iter().all(|backend| {
                        (backend["healthy"] == false)
                            == text(&backend["address"])
                                .starts_with(&format!("{}:", LAN.ips(node)[0]))
                    })
            });
            lab.start_api_server(node);
            spread_over(&["n1", "n2", "n3"]);
        }

        // A frozen server sends no reset, so its clients depend on their connections being cleared.
        let _open: Vec<_> =
            (0..6).map(|_| Connection::open(CLIENT, traffic::at(VIPS[0], 8443))).collect();
        let tracked = || {
            net::shell(
                holder,
                &format!("conntrack -L -d {} --reply-src {}", VIPS[0], LAN.ips(&other)[0]),
            )
        };
        assert_ne!(tracked(), "");
        lab.run.freeze(&other, API_SERVER);
        until("its connections are cleared", || tracked().is_empty());
        lab.run.thaw(&other, API_SERVER);

        net::nft(holder, "flush ruleset");
        spread_over(&["n1", "n2", "n3"]);
        assert_eq!(VIPS.map(|vip| lab.settled(&[vip])), holders);

        apply_pool(&lab, "");
        // The holder goes on translating to its own address, so that a drain can keep those
        // connections.
        until("switching it off leaves only the holder's own server", || {
            let rules = net::shell(holder, "nft list ruleset");
            let backends: Vec<_> = rules
                .split("dnat ip to ")
                .skip(1)
                .filter_map(|rest| rest.split(':').next())
                .collect();
            !backends.is_empty()
                && backends.iter().all(|backend| *backend == LAN.ips(holder)[0].to_string())
        });
    });
}

#[test]
fn a_static_pod_does_not_serve_through_the_balancer_of_a_dead_agent() {
    scenario(|| {
        let lab = setup().start();
        let vip = API_VIPS[0];
        for node in &lab.nodes {
            lab.start_static_pod(node, "");
        }
        apply_pool(&lab, "loadBalance: true");
        let holder = lab.settled(&[vip]);
        until("it balances", || {
            net::shell(&holder, "nft list table inet holdfast").matches("dnat ip to").count() == 3
        });
        lab.run.kill(&holder, AGENT);
        lab.run.kill(&lab.other_than(&[&holder]), API_SERVER);
        until("every request succeeds", || {
            (0..9).all(|_| lab.is_ready_at(CLIENT, traffic::at(vip, API_PORT)))
        });
        assert!(lab.only(&holder, &[vip]));
    });
}

#[test]
fn a_slow_or_lost_etcd_never_empties_the_backends_and_nodes_come_and_go() {
    scenario(|| {
        let lab = setup().start();
        apply_pool(&lab, "loadBalance: true, port: 8443");
        let vip = VIPS[0];
        let holder = lab.settled(&VIPS[..1]);
        let count = || backends(&lab, CLIENT, vip, &holder).map_or(0, |used| used.len());
        until("all are used", || count() == 3);
        let complaints = || lab.run.log(&holder, AGENT).matches("/readyz answers").count();
        let before = complaints();
        for _ in 0..3 {
            lab.run.freeze(API_HOST, "etcd");
            throughout(millis(1800), "a slow etcd changes nothing", || count() == 3);
            lab.run.thaw(API_HOST, "etcd");
            until("etcd answers", || lab.is_api_ready(&holder));
            throughout(seconds(1), "nor does its return", || count() == 3);
        }
        assert_eq!(complaints(), before);
        lab.run.freeze(API_HOST, "etcd");
        closely_until("every server is unready", || {
            assert!(count() > 0 && lab.only(&holder, &[vip]));
            complaints() >= before + 4
        });
        lab.run.thaw(API_HOST, "etcd");
        until("all are used again", || count() == 3);

        let leaver = lab.other_than(&[&holder]);
        let listed = || items(&lab.api.assignment(vip)["status"]["backends"]).len();
        lab.api.must(
            Kind::Node
                .named(&leaver)
                .delete_at(&text(&lab.api.get(Kind::Node, &leaver)["metadata"]["resourceVersion"])),
        );
        lab.run.stop(&leaver, API_SERVER);
        until("it is no backend", || listed() == 2);
        lab.start_api_server(&leaver);
        lab.register(&leaver);
        until("it is one again", || listed() == 3 && count() == 3);

        // On a standby the rules do nothing, so its connections go to the holder.
        until("the holder balances for a standby", || {
            backends(&lab, &leaver, vip, &holder).is_some_and(|used| used.len() == 3)
        });
        assert_eq!(lab.settled(&[vip]), holder);
    });
}

#[test]
fn the_address_leaves_a_dead_api_server_where_the_switch_drops_notices() {
    scenario(|| {
        let lab = setup().start();
        apply_pool(&lab, "");
        let holder = lab.settled(&VIPS[..1]);
        net::nft(
            SWITCH,
            "table bridge strict { chain in { type filter hook forward priority 0; ether type 0x88b5 drop; }; }",
        );
        lab.run.kill(&holder, API_SERVER);
        lab.moved(&VIPS[..1], &[&holder]);
        assert!(!serving(&lab).contains(&holder));
    });
}

#[test]
fn connections_to_the_api_survive_planned_moves_and_with_replication_a_crash() {
    scenario(|| {
        let lab = setup().start();
        apply_pool(&lab, "");
        let first = lab.settled(&VIPS[..1]);
        lab.settled(&VIPS[1..]);
        lab.move_to(&VIPS[1..], &first);
        let open = |vip: &str| ApiConnection::open(CLIENT, traffic::at(vip, API_PORT));
        let mut connections = VIPS.map(open);
        let second = lab.other_than(&[&first]);
        for (vip, connection) in VIPS.into_iter().zip(&mut connections) {
            lab.move_to(&[vip], &second);
            until("the old holder counts it", || {
                lab.draining(vip).contains(&(first.clone(), Some(1)))
            });
            connection.ask().unwrap();
        }

        lab.apply_pool(
            "api",
            &format!("controlPlane: {{addresses: {VIPS:?}, loadBalance: true}}, connections: {{replicate: true}}"),
        );
        // A connection to the holder's own server is not translated, and ends with it.
        let mut translated = Vec::new();
        for vip in VIPS.into_iter().flat_map(|vip| [vip; 2]) {
            translated.push(found("a connection goes to another server", || {
                let connection = open(vip);
                let filter =
                    format!("--orig-dst {vip} --reply-dst {vip} --sport {}", connection.port);
                net::shell(&second, &format!("conntrack -L -p tcp {filter}"))
                    .contains("ESTABLISHED")
                    .then_some(connection)
            }));
        }
        lab.await_copies(&VIPS, translated.len());
        lab.crash(&second);
        for connection in &mut translated {
            connection.ask().unwrap();
        }
    });
}
