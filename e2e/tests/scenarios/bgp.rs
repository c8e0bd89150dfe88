//! Announcing to real routers, with a client behind them.

use std::io::Write;

use holdfast_e2e::lab::routers::{ASN, Make, NODES_ASN, Router, birdc, next_hops, start_bird};

use crate::prelude::*;

const ROUTED_POOL: &str = r#"mode: BGP, addresses: [198.18.0.64/27, "2001:db8:100::40/123"]"#;
const ROUTED: [&str; 2] = ["198.18.0.64", "2001:db8:100::40"];
const ALL: [&str; 3] = ["n1", "n2", "n3"];

#[track_caller]
fn routed_via(addresses: &[&str], nodes: &[&str]) {
    until(&format!("the router sends {addresses:?} to {nodes:?}"), || {
        addresses.iter().all(|address| next_hops(address) == nodes)
    });
}

fn serve(lab: &Lab, peer: &str, more: &str) -> String {
    lab.api.apply_yaml(peer);
    lab.await_condition(Kind::Peer, "tor", "Ready", &["True"]);
    lab.apply_pool("routed", &format!("{ROUTED_POOL}, {more}"));
    lab.create_service("web", "");
    lab.await_proxies(&ROUTED);
    lab.settled(&ROUTED)
}

fn from_afar() -> Traffic {
    Traffic::datagrams(FAR, &ROUTED, millis(10))
}

fn every_node_announces_until_it_dies_or_has_no_endpoint(router: Router) {
    let lab = Lab::start();
    let router =
        Router { bfd: true, password: Some("sesame"), ..router }.start(&lab.run, &lab.nodes);
    lab.api.kubectl("create secret generic tor -n holdfast-system --from-literal=password=sesame");
    let holder = serve(
        &lab,
        &router.peer("tor", "passwordSecret: tor"),
        "bgp: {communities: ['64512:7', '64512:1:2'], localPref: 250}",
    );
    routed_via(&ROUTED, &ALL);
    for (address, bits) in ROUTED.into_iter().zip([32, 128]) {
        until("each node answers", || {
            ALL.iter().all(|node| {
                (0..20).any(|_| traffic::ask(FAR, address, 80).unwrap().entry() == *node)
            })
        });
        let said =
            router.describe(&format!("{address}/{bits}")).replace(", ", ",").replace(',', ":");
        let path = if router.nodes_asn == ASN { "pref".to_owned() } else { NODES_ASN.to_string() };
        assert!(["64512:7", "64512:1:2", &path].iter().all(|part| said.contains(part)), "{said}");
        assert_eq!(said.contains(" 250"), router.nodes_asn == ASN, "{said}");
        until("status names them", || {
            lab.api.assignment(address)["status"]["announcedBy"]
                == json!({"n1": "tor", "n2": "tor", "n3": "tor"})
        });
    }
    until("BFD is up", || {
        ALL.iter().all(|node| lab.api.get(Kind::Report, node)["spec"]["peerings"][0]["bfd"] == true)
    });

    lab.crash(&holder);
    let others: Vec<_> = ALL.into_iter().filter(|node| *node != holder).collect();
    routed_via(&ROUTED, &others);
    lab.moved(&ROUTED, &[&holder]);
    until("a standby, not the Lease, moved the label", || {
        lab.api.events(ROUTED[0]).contains("StandIn")
    });

    lab.set_endpoints("web", &others[1..], &[]);
    lab.edit(Kind::Service, "web", "spec: {externalTrafficPolicy: Local}");
    routed_via(&ROUTED, &others[1..]);
    lab.set_endpoints("web", &[], &[]);
    routed_via(&ROUTED, &[]);
    lab.await_refusal("web", &["NoEndpoint"]);
    assert_eq!(lab.api.published("web"), ROUTED);
    lab.set_endpoints("web", &others[..1], &[]);
    routed_via(&ROUTED, &others[..1]);
    lab.api.kubectl("delete service web");
    routed_via(&ROUTED, &[]);
}

#[test]
fn bird_by_ebgp_over_ipv4() {
    scenario(|| every_node_announces_until_it_dies_or_has_no_endpoint(Router::of(Make::Bird)));
}

#[test]
fn bird_by_ibgp_over_ipv6() {
    scenario(|| {
        every_node_announces_until_it_dies_or_has_no_endpoint(Router {
            nodes_asn: ASN,
            over_ipv6: true,
            ..Router::of(Make::Bird)
        })
    });
}

#[test]
fn frr_by_ebgp_over_ipv6() {
    scenario(|| {
        every_node_announces_until_it_dies_or_has_no_endpoint(Router {
            over_ipv6: true,
            ..Router::of(Make::Frr)
        })
    });
}

#[test]
fn frr_by_ibgp_over_ipv4() {
    scenario(|| {
        every_node_announces_until_it_dies_or_has_no_endpoint(Router {
            nodes_asn: ASN,
            ..Router::of(Make::Frr)
        })
    });
}

fn restarts_and_an_api_outage_lose_no_packet(make: Make) {
    let lab = Lab::start();
    // BIRD 2.0 takes an orderly end of BFD for a failure.
    let router = Router { bfd: make == Make::Frr, ..Router::of(make) }.start(&lab.run, &lab.nodes);
    let holder = serve(
        &lab,
        &router.peer(
            "tor",
            if router.bfd { "gracefulRestart: 30s, holdTime: 6s" } else { "holdTime: 6s" },
        ),
        "bgp: {singleActive: true}",
    );
    routed_via(&ROUTED, &[&holder]);
    let is_up = |node: &str| lab.api.get(Kind::Report, node)["spec"]["peerings"][0]["bfd"] == true;
    until("BFD is up", || !router.bfd || ALL.into_iter().all(is_up));
    let traffic = from_afar();
    let unmoved = || ROUTED.iter().all(|address| next_hops(address) == [holder.clone()]);
    let restart = || {
        let sessions = || lab.run.log(&holder, AGENT).matches("the BGP session is up").count();
        let before = sessions();
        lab.run.stop(&holder, AGENT);
        throughout(seconds(2), "the router keeps the routes", unmoved);
        lab.run.start(&holder, AGENT);
        until("the session is back", || sessions() > before);
        throughout(seconds(3), "the routes stand", unmoved);
    };
    restart();
    lab.lose_api_server();
    restart();
    traffic.assert_unbroken(&[&holder]);

    // The router fails over by itself.
    let traffic = from_afar();
    lab.crash(&holder);
    traffic.finish().iter().for_each(|flow| {
        assert!(flow.nodes.len() == 2 && next_hops(&flow.address).len() == 1, "{flow:?}")
    });
}

#[test]
fn with_bird_restarts_and_an_api_outage_lose_no_packet() {
    scenario(|| restarts_and_an_api_outage_lose_no_packet(Make::Bird));
}

#[test]
fn with_frr_restarts_and_an_api_outage_lose_no_packet() {
    scenario(|| restarts_and_an_api_outage_lose_no_packet(Make::Frr));
}

fn a_killed_agents_routes_stand_at_the_defaults(make: Make) {
    let lab = Setup { nodes: 2, ..Setup::bare() }.start();
    let router = Router { untuned: true, ..Router::of(make) }.start(&lab.run, &lab.nodes);
    lab.api.apply_yaml(&router.peer("tor", ""));
    lab.apply_pool("routed", ROUTED_POOL);
    lab.create_service("web", "");
    routed_via(&ROUTED, &["n1", "n2"]);
    let stand = || ROUTED.iter().all(|address| next_hops(address) == ["n1", "n2"]);
    lab.run.kill("n2", AGENT);
    throughout(seconds(7), "the router keeps the routes", stand);
    lab.run.start("n2", AGENT);
    throughout(seconds(10), "the routes stand", stand);
    lab.run.kill("n2", AGENT);
    within(seconds(25), "they go if it stays down", || (!stand()).then_some(()));
}

#[test]
fn bird_keeps_a_killed_agents_routes_at_the_defaults() {
    scenario(|| a_killed_agents_routes_stand_at_the_defaults(Make::Bird));
}

#[test]
fn frr_keeps_a_killed_agents_routes_at_the_defaults() {
    scenario(|| a_killed_agents_routes_stand_at_the_defaults(Make::Frr));
}

fn a_router_at_its_defaults_follows_a_crash_and_a_return(make: Make) {
    let lab = Lab::start();
    let router =
        Router { bfd: true, untuned: true, ..Router::of(make) }.start(&lab.run, &lab.nodes);
    let holder = serve(&lab, &router.peer("tor", ""), "bgp: {singleActive: true}");
    routed_via(&ROUTED, &[&holder]);
    until("BFD is up", || {
        ALL.iter().all(|node| lab.api.get(Kind::Report, node)["spec"]["peerings"][0]["bfd"] == true)
    });

    let traffic = from_afar();
    lab.crash(&holder);
    let heir = lab.moved(&ROUTED, &[&holder]);
    routed_via(&ROUTED, &[&heir]);
    assert!(
        traffic
            .finish()
            .iter()
            .all(|score| score.nodes.first() == Some(&holder) && score.nodes.last() == Some(&heir))
    );

    // After an error BIRD refuses a session for a minute.
    let sessions = || lab.run.log(&holder, AGENT).matches("the BGP session is up").count();
    let before = sessions();
    lab.reboot(&holder);
    within(seconds(100), "the session is back", || (sessions() > before).then_some(()));
    lab.await_healthy_proxy(&holder);
    until("the operator knows that the node can serve again", || {
        let (_, said) = lab.holdfast("explain web");
        said.contains(&format!("{holder} standby")) && !said.contains(" no: ")
    });
    lab.await_holdfast("doctor", 0, &[]);
    let traffic = from_afar();
    lab.move_to(&ROUTED, &holder);
    routed_via(&ROUTED, &[&holder]);
    traffic.assert_flawless();
}

#[test]
fn bird_at_its_defaults_follows_a_crash_and_a_return() {
    scenario(|| a_router_at_its_defaults_follows_a_crash_and_a_return(Make::Bird));
}

#[test]
fn frr_at_its_defaults_follows_a_crash_and_a_return() {
    scenario(|| a_router_at_its_defaults_follows_a_crash_and_a_return(Make::Frr));
}

#[test]
fn connections_survive_a_planned_move_and_the_withdrawal_of_one_of_several_nodes() {
    scenario(|| {
        let lab = Lab::start();
        let router = Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        let first = serve(&lab, &router.peer("tor", ""), "bgp: {singleActive: true}");
        routed_via(&ROUTED, &[&first]);
        let mut connections = ConnectionSet::open(FAR, &ROUTED, traffic::PORT, 3);
        let second = lab.other_than(&[&first]);
        lab.move_to(&ROUTED, &second);
        routed_via(&ROUTED, &[&second]);
        connections.assert_alive();
        assert_eq!(condition(&lab.api.assignment(ROUTED[0]), "KeepsConnections"), "");
        let third = lab.other_than(&[&first, &second]);
        lab.api.kubectl(&format!("cordon {third}"));
        drop(connections);

        // The first node serves again before it has cleared what was left of its drain.
        until("the drains are over", || {
            ROUTED.iter().all(|address| lab.draining(address).is_empty())
        });
        lab.apply_pool("routed", &format!("{ROUTED_POOL}, connections: {{replicate: true}}"));
        routed_via(&ROUTED, &ALL.into_iter().filter(|node| *node != third).collect::<Vec<_>>());
        let mut connections = ConnectionSet::open(FAR, &ROUTED, traffic::PORT, 20);
        throughout(seconds(3), "the new connections are alive", || {
            connections.failures().is_empty()
        });
        lab.await_condition(
            Kind::Assignment,
            ROUTED[0],
            "KeepsConnections",
            &["False NotDrainable", "resilient hashing"],
        );
        lab.await_condition(
            Kind::Assignment,
            ROUTED[0],
            "Replicated",
            &["False NotReplicable", "with BGP"],
        );
        assert!(connections.0.iter().any(|member| member.answer.entry() == first));
        lab.api.kubectl(&format!("cordon {first}"));
        routed_via(&ROUTED, &[&second]);
        connections.assert_alive();
    });
}

#[test]
fn an_egress_address_has_one_active_node_and_leaves_a_dead_one_even_without_bfd() {
    scenario(|| {
        let lab = without_proxy();
        lab.api.apply_yaml(&Router::of(Make::Bird).start(&lab.run, &lab.nodes).peer("tor", ""));
        lab.apply_pool(
            "out",
            &format!("mode: BGP, egress: [{{name: four, address: {}}}]", ROUTED[0]),
        );
        let egress = &ROUTED[..1];
        let holder = lab.settled(egress);
        routed_via(egress, &[&holder]);
        assert_eq!(net::device_of(&holder, egress[0]).unwrap(), "lo");
        until("there are standbys", || lab.standbys(egress[0]).len() == 2);

        // A standby that is the one cut off must not take the address.
        let standby = lab.standbys(egress[0]).remove(0);
        throughout(seconds(1), "it stays", || lab.only(&holder, egress));
        LAN.cut(&standby);
        throughout(seconds(3), "it stays", || lab.only(&holder, egress));
        LAN.mend(&standby);
        throughout(seconds(1), "it stays", || lab.only(&holder, egress));

        lab.crash(&holder);
        let heir = lab.moved(egress, &[&holder]);
        routed_via(egress, &[&heir]);
        assert!(
            birdc(ROUTER, &format!("show protocols {holder}")).contains("Established"),
            "the hold time has not run out"
        );
    });
}

#[test]
fn edits_reset_no_other_peering_and_a_pool_chooses_peers_and_aggregates() {
    scenario(|| {
        let lab = Lab::start();
        let router =
            Router { over_ipv6: true, ..Router::of(Make::Bird) }.start(&lab.run, &lab.nodes);
        // With no IPv4 address on its link, a node gives an IPv6 next hop.
        net::ip("n3", "addr del 192.0.2.3/24 dev eth0");
        serve(&lab, &router.peer("tor", ""), "");
        routed_via(&ROUTED, &ALL);
        let absent = Router::of(Make::Bird);
        lab.api.apply_yaml(&absent.peer("spare", "port: 1179"));
        lab.api.apply_yaml(&absent.peer(
            "spare",
            "port: 1180, nodeSelector: {matchLabels: {kubernetes.io/hostname: n1}}",
        ));
        lab.await_condition(
            Kind::Peer,
            "spare",
            "Ready",
            &["False", "n1: 192.0.2.254:1180 refuses"],
        );
        assert_eq!(lab.api.get(Kind::Peer, "spare")["status"]["established"], "0/1");

        lab.apply_pool(
            "routed",
            &format!("{ROUTED_POOL}, bgp: {{aggregationLength: 24, aggregationLengthV6: 64}}"),
        );
        routed_via(&["198.18.0.1", "2001:db8:100::1"], &ALL);
        until("the host route is gone", || !router.describe("198.18.0.64/32").contains("via"));
        lab.apply_pool("routed", &format!("{ROUTED_POOL}, bgp: {{peers: [spare]}}"));
        routed_via(&ROUTED, &[]);
        lab.await_refusal("web", &["no BGP session is up"]);
        assert!(
            ALL.iter().all(|node| lab
                .run
                .log(node, AGENT)
                .matches("the BGP session is up")
                .count()
                == 1)
        );
    });
}

#[test]
fn a_router_two_hops_away_sees_the_source_address_and_the_router_id() {
    scenario(|| {
        let lab = Setup { nodes: 1, ..Setup::bare() }.start();
        let far = net::BEYOND.ips(FAR)[0];
        let source = "192.0.2.101";
        net::ip("n1", &format!("addr add {source}/24 dev eth0"));
        let session = format!(
            "local {far} as {ASN}; neighbor {source} as {NODES_ASN}; multihop; passive; bfd; error wait time 1, 1; \
             ipv4 {{ import all; export none; }};"
        );
        start_bird(&lab.run, FAR, &format!("protocol bgp n1 {{ {session} }}"));
        let peer = |more: &str| {
            let peer =
                Router::of(Make::Bird).peer("far", &format!("sourceAddress: {source}, {more}"));
            lab.api.apply_yaml(&peer.replace(&LAN.ips(ROUTER)[0].to_string(), &far.to_string()));
        };
        peer("");
        lab.await_condition(Kind::Peer, "far", "Ready", &["False", "multihop"]);

        peer("multihop: true, routerId: 10.9.8.7, bfd: {}");
        lab.apply_pool("routed", ROUTED_POOL);
        lab.create_service("web", &annotated(""));
        until("the router has the route", || {
            birdc(FAR, &format!("show route {}/32 all", ROUTED[0]))
                .contains(&format!("next_hop: {source}"))
        });
        assert!(birdc(FAR, "show protocols all n1").contains("10.9.8.7"));
        until("BFD is up", || birdc(FAR, "show bfd sessions").contains(" Up "));
    });
}

#[test]
fn a_peer_that_does_not_work_says_why_and_a_full_table_costs_no_memory() {
    scenario(|| {
        let lab = Setup { nodes: 1, ..Setup::bare() }.start();
        let route = |number: u32| {
            format!("route {}/32 blackhole;\n", std::net::Ipv4Addr::from_bits(0x0a00_0000 + number))
        };
        let extra = format!(
            "protocol static full {{ disabled; ipv4; {} }}",
            (0..300_000).map(route).collect::<String>()
        );
        let router =
            Router { password: Some("sesame"), extra: extra.leak(), ..Router::of(Make::Bird) }
                .start(&lab.run, &lab.nodes);
        let says = |peer: String, cause: &str| {
            lab.api.apply_yaml(&peer);
            lab.await_condition(Kind::Peer, "tor", "Ready", &[cause]);
        };
        let signed = router.peer("tor", "passwordSecret: tor");
        says(signed.clone(), "Secret tor is missing");
        lab.api
            .kubectl("create secret generic tor -n holdfast-system --from-literal=password=wrong");
        says(signed.clone(), "the same password");
        lab.api.kubectl(
            r#"patch secret tor -n holdfast-system -p '{"stringData": {"password": "sesame"}}'"#,
        );
        says(signed.replace("asn: 64512", "asn: 64513"), "the router is AS 64512, not 64513");
        says(signed.replace(&NODES_ASN.to_string(), "65000"), "correct localAsn");
        says(router.peer("tor", "").replace(".254", ".77"), "192.0.2.77:179");

        let impostor = net::on(ROUTER, || std::net::TcpListener::bind("0.0.0.0:1179").unwrap());
        let oversized = [&[0xff; 16][..], &[0xff, 0xff, 2], &[0; 60_000]].concat();
        let malformed = [&[0xff; 16][..], &[0, 30, 1], &[4; 11]].concat();
        lab.api.apply_yaml(&router.peer("tor", "port: 1179"));
        for (bytes, cause) in [
            (&b"SSH-2.0-OpenSSH_9.2p1 Debian\r\n"[..], "is not BGP"),
            (&oversized, "65535 bytes"),
            (&malformed, "OPEN is malformed"),
        ] {
            let mut stream = impostor.accept().unwrap().0;
            let _ = stream.write_all(bytes);
            until(&format!("the agent says {cause}"), || lab.run.log("n1", AGENT).contains(cause));
        }

        says(signed, "True");
        let before = lab.run.usage("n1", AGENT);
        birdc(ROUTER, "enable full");
        until("the table has been sent and read", || {
            let queues = net::shell(ROUTER, "ss -Htn 'sport = 179'")
                + &net::shell("n1", "ss -Htn 'dport = 179'");
            let received = net::shell(
                "n1",
                "ss -Hitn 'dport = 179' | grep -o 'bytes_received:[0-9]*' | cut -d: -f2",
            );
            received.trim().parse::<u32>().unwrap() > 1_500_000
                && queues.lines().all(|line| line.split_whitespace().skip(1).take(2).eq(["0", "0"]))
        });
        let after = lab.run.usage("n1", AGENT);
        assert!(after.resident_kib < before.resident_kib + 512);
        assert!(after.own_kib < before.own_kib + 512);
        assert!(!net::ip("n1", "route show table all").contains("10.0.0.1"));
        assert!(!lab.run.log("n1", AGENT).contains("sesame"));
    });
}

#[test]
fn a_joining_node_announces_the_control_plane_only_once_its_api_server_is_ready() {
    scenario(|| {
        let lab = Setup { control_plane: true, ..Setup::bare() }.wire();
        let router = Router { bfd: true, ..Router::of(Make::Frr) }.start(&lab.run, &lab.nodes);
        let options = format!("--bgp-bfd --bgp-peer 192.0.2.254={ASN} --bgp-local-asn {NODES_ASN}");
        for node in ALL.iter() {
            lab.start_static_pod(node, &options);
        }
        let sessions =
            |node: &str| lab.run.log(node, STATIC_POD).matches("the BGP session is up").count();
        until("the sessions are up", || ALL.iter().all(|node| sessions(node) >= 1));
        let announced_by = |nodes: &[&str]| {
            API_VIPS.iter().all(|vip| {
                lab.holders(vip) == nodes && (nodes.is_empty() || next_hops(vip) == nodes)
            })
        };
        assert!(announced_by(&[]));
        lab.start_api_server("n1");
        until("the first node announces", || announced_by(&["n1"]));
        throughout(seconds(2), "the joining nodes do not", || {
            announced_by(&["n1"]) && lab.is_ready_at(FAR, traffic::at(API_VIPS[1], API_PORT))
        });
        for node in ["n2", "n3"].iter() {
            lab.start_api_server(node);
        }
        until("all announce", || announced_by(&ALL));

        lab.install();
        lab.apply_pool("api", &format!("mode: BGP, controlPlane: {{addresses: {API_VIPS:?}}}"));
        throughout(seconds(3), "agents with no peer leave it to the static pods", || {
            announced_by(&ALL)
        });
        lab.api.apply_yaml(&router.peer("tor", "port: 1179"));
        until("agents whose peer does not work give it back", || {
            ALL.iter().all(|node| {
                lab.run.log(node, AGENT).contains("handed the address back") && sessions(node) >= 2
            }) && announced_by(&ALL)
        });
        lab.await_condition(
            Kind::Peer,
            "tor",
            "Ready",
            &["the static pod has this node's sessions"],
        );
        lab.api.apply_yaml(&router.peer("tor", "gracefulRestart: 30s"));
        closely_until("the agents have taken over", || {
            assert!(API_VIPS.iter().all(|vip| lab.holders(vip) == ALL));
            API_VIPS.iter().all(|vip| {
                lab.api.assignment(vip)["status"]["announcedBy"]
                    .as_object()
                    .is_some_and(|all| all.len() == 3)
            })
        });
        let holder = lab.moved(&API_VIPS[..1], &[]);
        lab.run.kill(&holder, API_SERVER);
        until("it withdraws", || {
            announced_by(&ALL.into_iter().filter(|node| *node != holder).collect::<Vec<_>>())
        });
        lab.moved(&API_VIPS[..1], &[&holder]);

        let others: Vec<_> = ALL.into_iter().filter(|node| *node != holder).collect();
        lab.api.must(
            Kind::Pool
                .named("api")
                .patch(json!({"spec": {"controlPlane": null, "addresses": [ROUTED[0]]}})),
        );
        throughout(seconds(13), "the routes stay as the static pods take over again", || {
            announced_by(&others)
        });
        assert!(others.iter().all(|node| sessions(node) >= 3));
    });
}

#[test]
fn a_service_with_no_endpoint_is_withdrawn_if_its_pool_says_so() {
    scenario(|| {
        let lab = Lab::start();
        let router = Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        serve(&lab, &router.peer("tor", ""), "");
        lab.set_endpoints("web", &[], &[]);
        lab.await_refusal("web", &["NoEndpoint"]);
        routed_via(&ROUTED, &ALL);

        lab.apply_pool("routed", &format!("{ROUTED_POOL}, bgp: {{requireEndpoints: true}}"));
        routed_via(&ROUTED, &[]);
        assert_eq!(lab.api.published("web"), ROUTED);
        lab.serve_everywhere("web");
        routed_via(&ROUTED, &ALL);
        lab.await_holdfast("doctor", 0, &[]);

        // The routers would go on sending a third of the clients to a node that cannot forward.
        let broken = lab.other_than(&[&lab.settled(&ROUTED)]);
        lab.break_proxy(&broken);
        lab.await_refusal("web", &["ProxyUnhealthy", &broken]);
        routed_via(&ROUTED, &Vec::from_iter(ALL.into_iter().filter(|node| *node != broken)));
        lab.await_holdfast("status", 0, &[]);
    });
}

#[test]
fn no_client_is_sent_to_a_dead_nodes_pod_with_no_api() {
    scenario(|| {
        let lab = Lab::start();
        let router = Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        let holder = serve(&lab, &router.peer("tor", ""), "bgp: {singleActive: true}");
        routed_via(&ROUTED, &[&holder]);
        let traffic = Traffic::connections(FAR, &ROUTED);
        lab.lose_api_server();
        lab.crash(&lab.other_than(&[&holder]));
        throughout(seconds(2), "the addresses stay", || lab.only(&holder, &ROUTED));
        for score in traffic.finish() {
            assert!(score.pods.len() == 3 && score.trouble < millis(700), "{score:?}");
        }
    });
}
