//! Holdfast takes and filters no address that another host or the cluster itself uses.

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_crds::Mac;
use holdfast_e2e::lab::cni::HostPort;
use holdfast_e2e::lab::frames::Tap;
use holdfast_e2e::lab::neighbours::slow_host;
use holdfast_e2e::lab::routers::{Make, Router, next_hops};

use crate::prelude::*;

const NFS: u16 = 2049;
const NEXT: [&str; 2] = ["192.0.2.65", "2001:db8::101"];

/// The router gains or loses the first addresses of the pool. `verb` is `add` or `del`.
fn occupy(verb: &str) {
    net::ip(ROUTER, &format!("addr {verb} {V4}/32 dev eth0\naddr {verb} {V6}/128 dev eth0"));
}

fn asking_for(addresses: &[&str]) -> String {
    let family = if addresses.len() == 1 { ONLY_V4 } else { "" };
    format!(
        "metadata: {{annotations: {{holdfast.dev/addresses: '{}'}}}}, spec: {{{family}}}",
        addresses.join(",")
    )
}

/// The addresses that the pool says other hosts have, each with its MAC.
fn used_elsewhere(lab: &Lab, pool: &str) -> Vec<String> {
    let entries = items(&lab.api.get(Kind::Pool, pool)["status"]["usedElsewhere"]);
    entries
        .iter()
        .map(|entry| format!("{} {}", text(&entry["address"]), text(&entry["mac"])))
        .collect()
}

#[test]
fn a_host_whose_address_is_asked_for_keeps_it_and_its_traffic_until_it_lets_go() {
    scenario(|| {
        let lab = Lab::start();
        occupy("add");
        for address in BOTH {
            pods::serve(ROUTER, ROUTER, traffic::at(address, NFS));
        }
        for node in &lab.nodes {
            for (pod, own) in pods::own(node).iter().zip(LAN.ips(node)) {
                net::ip(ROUTER, &format!("route add {pod} via {own}"));
            }
        }
        lab.apply_pool("lan", POOL);
        lab.create_service("web", &asking_for(&BOTH));
        for address in BOTH {
            let said = ["False AddressInUse", &LAN.mac(ROUTER)];
            lab.await_condition(Kind::Assignment, &name_of(address), "Ready", &said);
        }
        lab.await_refusal("web", &["AddressInUse", &LAN.mac(ROUTER)]);
        let hosts: Vec<_> =
            lab.nodes.iter().flat_map(|node| [node.clone(), pods::host(node)]).collect();
        throughout(
            seconds(4),
            "no node takes them, and every node and pod reaches that host",
            || {
                BOTH.iter().all(|address| {
                    lab.holders(address).is_empty()
                        && hosts.iter().all(|host| traffic::ask(host, address, NFS).is_some())
                })
            },
        );
        assert!(lab.api.published("web").is_empty());

        occupy("del");
        lab.settled(&BOTH);
        until("both are published", || lab.api.published("web") == BOTH);
        until("the pool no longer lists them", || used_elsewhere(&lab, "lan").is_empty());
    });
}

#[test]
fn a_service_that_asks_for_no_address_passes_over_those_of_other_hosts() {
    scenario(|| {
        let lab = without_proxy();
        occupy("add");
        lab.apply_pool("lan", POOL);
        lab.create_service("web", "");
        assert_eq!(lab.addresses_of("web"), NEXT);
        let listed = BOTH.map(|address| format!("{address} {}", LAN.mac(ROUTER)));
        until("the pool lists them", || used_elsewhere(&lab, "lan") == listed);
        until("an Event tells of it", || lab.api.events("web").contains("AddressInUse"));

        // The next leader reads that list.
        until("they are given up", || {
            BOTH.iter().all(|address| lab.api.assignment(address).is_null())
        });
        for node in lab.operators() {
            lab.run.stop(node, OPERATOR);
        }
        lab.start_holdfast();
        lab.create_service("next", "");
        assert_eq!(lab.addresses_of("next"), ["192.0.2.66", "2001:db8::102"]);
        assert!(!lab.api.events("next").contains("AddressInUse"));

        // With nothing else left, a Service waits at such an address, and both cures in the message
        // work.
        let small = |addresses: &str| {
            lab.apply_pool("small", &format!("addresses: [{addresses}], autoAssign: false"))
        };
        small("192.0.2.250");
        lab.create_service("last", &annotated("holdfast.dev/pool: small"));
        lab.await_refusal("last", &["AddressInUse", &LAN.mac(CLIENT), "take it out of the pool"]);
        net::ip(ROUTER, "addr add 192.0.2.200/32 dev eth0");
        small("192.0.2.200");
        lab.await_refusal("last", &["AddressInUse", &LAN.mac(ROUTER), "free the address there"]);
        net::ip(ROUTER, "addr del 192.0.2.200/32 dev eth0");
        assert_eq!(lab.addresses_of("last"), ["192.0.2.200"]);
    });
}

#[test]
fn a_host_that_is_slow_to_answer_keeps_its_address() {
    scenario(|| {
        let lab = without_proxy();
        let slow = [(V4, 40), (NEXT[0], 300), ("192.0.2.66", 480), (V6, 480), (NEXT[1], 150)];
        let _host = slow_host(&slow.map(|(address, delay)| (address, millis(delay))));
        lab.apply_pool("lan", POOL);
        lab.create_service("web", "");
        assert_eq!(lab.addresses_of("web"), ["192.0.2.67", "2001:db8::102"]);
        let logs: String = lab.nodes.iter().map(|node| lab.run.log(node, AGENT)).collect();
        assert_eq!(logs.matches("holding").count(), 2, "{logs}");
    });
}

#[test]
fn the_next_address_is_probed_ahead_and_a_host_that_takes_it_meanwhile_keeps_it() {
    scenario(|| {
        let lab = without_proxy();
        let tap = Tap::open(CLIENT, LAN.link);
        let probes_for = |address: &str| {
            let probe = Body::Solicit { target: address.parse().unwrap(), asker: None };
            tap.frames()
                .iter()
                .filter_map(|frame| codec::decode(frame))
                .filter(|frame| frame.body == probe)
                .count()
        };
        let await_probes = |address| {
            let mut count = 0;
            until(&format!("{address} has been probed ahead"), || {
                count += probes_for(address);
                count >= 5
            });
        };
        lab.apply_pool("lan", &format!("{POOL}, probeAhead: true"));
        await_probes(V4);
        lab.create_service("first", &annotated(""));
        assert_eq!(lab.addresses_of("first"), [V4]);

        await_probes(NEXT[0]);
        net::ip(ROUTER, &format!("addr add {}/32 dev eth0", NEXT[0]));
        lab.create_service("second", &annotated(""));
        assert_eq!(lab.addresses_of("second"), ["192.0.2.66"]);
        let logs: String = lab.nodes.iter().map(|node| lab.run.log(node, AGENT)).collect();
        assert_eq!(logs.matches("holding").count(), 2, "{logs}");

        lab.apply_pool("lan", POOL);
        until("no node has a spare", || {
            lab.api
                .list(Kind::Report)
                .iter()
                .all(|report| items(&report["status"]["spares"]).is_empty())
        });
    });
}

#[test]
fn a_host_behind_the_router_or_in_a_routed_pool_keeps_its_address() {
    scenario(|| {
        let lab = without_proxy();
        let far = net::BEYOND.ips(FAR)[0];
        lab.apply_pool("far", &format!("addresses: [{far}, 203.0.113.250], interface: eth0"));
        lab.create_service("far", &annotated(""));
        assert_eq!(lab.addresses_of("far"), ["203.0.113.250"]);

        let router = Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        lab.api.apply_yaml(&router.peer("tor", ""));
        lab.await_condition(Kind::Peer, "tor", "Ready", &["True"]);
        let client = LAN.ips(CLIENT)[0].to_string();
        lab.apply_pool("routed", &format!("mode: BGP, addresses: [{client}, 192.0.2.251]"));
        lab.create_service("asks", &asking_for(&[&client]));
        lab.await_refusal("asks", &["AddressInUse", &LAN.mac(CLIENT)]);
        lab.run.stop("n3", AGENT);
        lab.run.start("n3", AGENT);
        lab.create_service("routed", &annotated("holdfast.dev/pool: routed"));
        until("the free address is routed", || next_hops("192.0.2.251").len() == 3);
        assert!(next_hops(&client).is_empty() && lab.holders(&client).is_empty());
    });
}

#[test]
fn no_service_gets_an_address_that_the_cluster_uses() {
    scenario(|| {
        let lab = without_proxy();
        lab.edit(Kind::Node, "n1", "spec: {podCIDR: 198.18.1.0/24, podCIDRs: [198.18.1.0/24]}");
        lab.api.apply_yaml(
            &Router::of(Make::Bird)
                .peer("tor", "")
                .replace(&LAN.ips(ROUTER)[0].to_string(), "198.18.0.1"),
        );
        net::ip("n2", "addr add 198.18.0.2/32 dev lo");
        lab.create_service(
            "old",
            "spec: {loadBalancerClass: example.org/other, externalIPs: [198.18.0.3]}",
        );
        until("n2 has reported", || {
            lab.api.get(Kind::Report, "n2").to_string().contains("198.18.0.2")
        });
        let server = MANAGEMENT.ips(API_HOST)[0].to_string();
        let used = format!("10.96.0.1, 198.18.0.1-198.18.0.3, 198.18.1.7, {server}");
        lab.apply_pool("wrong", &format!("addresses: [{used}, 203.0.113.9], interface: eth0"));
        lab.create_service("web", &annotated(""));
        assert_eq!(lab.addresses_of("web"), ["203.0.113.9"]);
        assert_eq!(lab.api.list(Kind::Assignment).len(), 1);
        for (name, address, cause) in [
            ("server", server.as_str(), "API server"),
            ("cluster-ip", "10.96.0.1", "cluster IPs"),
            ("pod", "198.18.1.7", "pods"),
            ("peer", "198.18.0.1", "router"),
            ("external", "198.18.0.3", "default/old"),
        ] {
            lab.create_service(name, &asking_for(&[address]));
            lab.await_refusal(name, &[address, cause]);
        }

        // An earlier release may have saved a plan for the API server's address.
        lab.run.stop("n3", AGENT);
        let path = format!("{}/plan.json", lab.state_dir("n3"));
        let mut saved: Value =
            serde_json::from_str(&std::fs::read_to_string(&path).unwrap()).unwrap();
        let plan = |settings| json!([{"address": server, "pool": "wrong", "purpose": "Service", "holder": "n3", "settings": settings}]);
        for settings in [json!({}), json!({"bgp": {}})] {
            saved["plans"] = plan(settings);
            std::fs::write(&path, saved.to_string()).unwrap();
            lab.run.start("n3", AGENT);
            lab.await_ready("n3", AGENT);
            lab.run.stop("n3", AGENT);
        }
    });
}

#[test]
fn no_service_gets_the_address_of_the_static_pods() {
    scenario(|| {
        let lab = Setup { nodes: 1, control_plane: true, holdfast: false, ..Setup::bare() }.start();
        for node in &lab.nodes {
            lab.start_static_pod(node, "");
        }
        let is_open = || lab.is_ready_at(CLIENT, traffic::at(API_VIPS[0], API_PORT));
        until("the static pods serve the API", is_open);
        lab.start_holdfast();
        lab.apply_pool("lan", "addresses: [192.0.2.40/29]");
        lab.create_service("web", &annotated(""));
        assert_eq!(lab.addresses_of("web"), ["192.0.2.41"]);
        lab.create_service("asks", &asking_for(&API_VIPS[..1]));
        lab.await_refusal("asks", &["AddressReserved", "static pods"]);
        throughout(seconds(2), "the API's port stays open", is_open);
    });
}

#[test]
fn a_later_duplicate_is_defended_and_reported_until_it_goes() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        assert!(BOTH.iter().all(|address| answerer(address).is_some()));
        let is_known_at_holder =
            |address| net::ip(CLIENT, &format!("neigh show {address}")).contains(&LAN.mac(&holder));
        let router = Tap::open(ROUTER, "eth0");
        let heard = Tap::open(CLIENT, "eth0");
        let mac = LAN.mac(ROUTER);
        let announce = || {
            for target in BOTH.map(|address| address.parse().unwrap()) {
                let from = Mac::try_from(mac.clone()).unwrap();
                router.send(&codec::encode(Frame {
                    from,
                    to: Mac::BROADCAST,
                    body: Body::Announce { target },
                }));
            }
        };
        // The announcements after the claim take two seconds.
        std::thread::sleep(seconds(3));
        heard.frames();
        occupy("add");
        announce();
        for address in BOTH {
            lab.await_condition(
                Kind::Assignment,
                &name_of(address),
                "Ready",
                &["False DuplicateAddress", &mac],
            );
            until("the client is back with the holder", || is_known_at_holder(address));
        }
        lab.await_refusal("web", &["DuplicateAddress", &mac]);
        until("the assignment has a Warning", || {
            let is_it = |event: &Value| {
                event["involvedObject"]["name"] == V4 && event["reason"] == "DuplicateAddress"
            };
            lab.api.list(Kind::Event).iter().any(|event| is_it(event) && event["type"] == "Warning")
        });
        let doctor = lab.api.try_kubectl("holdfast doctor", "");
        assert!(doctor.code == Some(3) && doctor.out.contains(&mac), "{doctor:?}");
        let metrics = lab.monitor(&holder, AGENT, "/metrics").unwrap();
        assert!(
            metrics.contains(&format!(r#"holdfast_address_duplicated{{address="{V4}",mac="{mac}",service_namespace="default",service_name="web"}} 1"#)),
            "{metrics}"
        );

        throughout(seconds(12), "the holder keeps them", || {
            announce();
            lab.only(&holder, &BOTH)
        });
        let is_defence = |frame: &[u8]| {
            matches!(codec::decode(frame), Some(Frame { from, body: Body::Announce { target }, .. })
                if from.to_string() == LAN.mac(&holder) && target.is_ipv4())
        };
        let defences: Vec<_> = heard
            .timed_frames()
            .into_iter()
            .filter(|(_, frame)| is_defence(frame))
            .map(|(at, _)| at)
            .collect();
        assert!(
            defences.len() >= 2 && defences.windows(2).all(|pair| pair[1] - pair[0] > millis(9500)),
            "{defences:?}"
        );

        announce();
        occupy("del");
        assert_eq!(lab.settled(&BOTH), holder);
        until("the client is told again", || BOTH.into_iter().all(is_known_at_holder));
        until("doctor is content", || lab.api.try_kubectl("holdfast doctor", "").code == Some(0));
        assert_eq!(lab.api.published("web"), BOTH);
    });
}

#[test]
fn a_freed_address_is_used_last() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("lan", "addresses: [192.0.2.64-192.0.2.66]");
        let create = |name: &str| {
            lab.create_service(name, &annotated(""));
            lab.addresses_of(name).remove(0)
        };
        assert_eq!([create("a"), create("b")], [V4, NEXT[0]]);
        for (name, freed) in [("b", json!([NEXT[0]])), ("a", json!([NEXT[0], V4]))] {
            lab.api.kubectl(&format!("delete service {name}"));
            until("the pool lists it", || {
                lab.api.get(Kind::Pool, "lan")["status"]["recentlyFreed"] == freed
            });
        }
        for node in lab.operators() {
            lab.run.stop(node, OPERATOR);
        }
        lab.start_holdfast();
        assert_eq!([create("c"), create("d"), create("e")], ["192.0.2.66", NEXT[0], V4]);
    });
}

#[test]
fn a_host_port_that_takes_a_services_connections_is_named_and_its_node_is_avoided() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        lab.move_to(&BOTH, "n1");
        let pod = pods::host("n1");
        let everywhere = HostPort {
            node: "n1",
            pod: &pod,
            ips: &pods::own("n1")[..1],
            container_port: 9,
            host_ip: "",
        };
        everywhere.add();
        assert_eq!(
            answerer(V4),
            None,
            "the host port does not take the connection, so there is nothing to report"
        );
        lab.await_condition(
            Kind::Assignment,
            V4,
            "PortsFree",
            &["False HostPortClash", "n1", "80/TCP", "hostIP"],
        );
        until("the Service is told", || lab.api.events("web").contains("HostPortClash"));
        for name in ["a", "b", "c"] {
            lab.create_service(name, "");
            assert_ne!(lab.settled(&[&lab.addresses_of(name)[0]]), "n1");
        }

        everywhere.delete();
        HostPort { host_ip: &LAN.ips("n1")[0].to_string(), ..everywhere }.add();
        until("doctor is content", || lab.api.try_kubectl("holdfast doctor", "").code == Some(0));
        assert_eq!(answerer(V4).as_deref(), Some("n1"));
    });
}
