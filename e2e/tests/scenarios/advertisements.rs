//! The ways to announce a pool besides plain layer 2 and BGP, and the ways to reach a router.

use holdfast_e2e::lab::routers::{ASN, Make, NODES_ASN, Router, next_hops, start_bird, start_frr};

use crate::prelude::*;

const ROUTED: [&str; 2] = ["198.18.0.64", "2001:db8:100::40"];
const ROUTED_POOL: &str = r#"addresses: [198.18.0.64/27, "2001:db8:100::40/123"]"#;

fn any_of(nodes: &[&str]) -> String {
    let selectors: Vec<_> =
        nodes.iter().map(|node| json!({"matchLabels": {"kubernetes.io/hostname": node}})).collect();
    format!("nodeSelectors: {}", json!(selectors))
}

fn peer(spec: &str) -> String {
    format!(
        "---\n{{apiVersion: holdfast.dev/v1alpha1, kind: BgpPeer, metadata: {{name: tor}}, spec: {{localAsn: {NODES_ASN}, {spec}}}}}"
    )
}

#[track_caller]
fn routed_via(addresses: &[&str], nodes: &[&str]) {
    until(&format!("the router sends {addresses:?} to {nodes:?}"), || {
        addresses.iter().all(|address| next_hops(address) == nodes)
    });
}

#[test]
fn a_pool_is_announced_in_no_way_in_several_and_on_the_link_too() {
    scenario(|| {
        let lab = Lab::start();
        let router = Router { bfd: true, ..Router::of(Make::Bird) }.start(&lab.run, &lab.nodes);
        let is_nowhere = || {
            ROUTED
                .iter()
                .all(|address| lab.holders(address).is_empty() && next_hops(address).is_empty())
        };
        lab.api.apply_yaml(&router.peer("tor", ""));
        lab.apply_pool("routed", &format!("{ROUTED_POOL}, mode: None"));
        lab.create_service("web", "");
        assert_eq!(lab.addresses_of("web"), ROUTED);
        lab.await_condition(Kind::Assignment, &name_of(ROUTED[0]), "Ready", &["True Unannounced"]);
        lab.await_proxies(&ROUTED);
        assert!(is_nowhere());
        net::ip(ROUTER, &format!("route add {} via {}", ROUTED[0], LAN.ips("n2")[0]));
        assert!(traffic::ask(FAR, ROUTED[0], 80).is_some());
        net::ip(ROUTER, &format!("route del {}", ROUTED[0]));

        let advertisements = [
            format!("{{aggregationLength: 27, {}}}", any_of(&["n1", "n2"])),
            format!("{{communities: [no-advertise], {}}}", any_of(&["n2"])),
            format!("{{communities: ['64512:7'], {}}}", any_of(&["n2"])),
        ];
        lab.apply_pool(
            "routed",
            &format!("{ROUTED_POOL}, mode: BGP, advertisements: [{}]", advertisements.join(",")),
        );
        routed_via(&["198.18.0.70"], &["n1", "n2"]);
        routed_via(&ROUTED[..1], &["n2"]);
        let said = router.describe("198.18.0.64/32");
        assert!(said.contains("(65535,65282)") && said.contains("(64512,7)"), "{said}");
        assert!(!router.describe("198.18.0.64/27").contains("65535"));

        lab.apply_pool("routed", &format!("{ROUTED_POOL}, mode: None"));
        until("no node has the addresses", is_nowhere);
        lab.await_condition(Kind::Assignment, &name_of(ROUTED[0]), "Ready", &["True Unannounced"]);
        assert_eq!(lab.api.published("web"), ROUTED);

        lab.apply_pool(
            "both",
            &format!("addresses: [{V4}], advertisements: [{{}}], {}", any_of(&["n2", "n3"])),
        );
        lab.create_service(
            "dual",
            &format!(
                "metadata: {{annotations: {{metallb.io/address-pool: both}}}}, spec: {{{ONLY_V4}}}"
            ),
        );
        lab.await_proxies(&[V4]);
        let holder = lab.settled(&[V4]);
        routed_via(&[V4], &[&holder]);
        until("BFD is up", || {
            lab.api.get(Kind::Report, &holder)["spec"]["peerings"][0]["bfd"] == true
        });
        lab.crash(&holder);
        let next = lab.moved(&[V4], &[&holder]);
        assert!(holder != "n1" && next != "n1");
        routed_via(&[V4], &[&next]);
        lab.give_up_pod("dual", &holder);
        until("clients on the link and behind the router are served", || {
            [CLIENT, FAR].iter().all(|client| traffic::ask(client, V4, 80).is_some())
        });
        lab.api.kubectl("delete bgppeer tor");
        lab.await_condition(
            Kind::Assignment,
            &name_of(V4),
            "Advertised",
            &["False NoPeering", &next],
        );
        assert!(traffic::ask(CLIENT, V4, 80).is_some());
    });
}

/// Only n1 has a cable of its own to the router, with no address at either end but the link-local
/// one.
fn peers_over_a_bare_link(router: Router) {
    let lab = Lab::start();
    net::ip("n1", &format!("link add p2p type veth peer name p2p netns {ROUTER}"));
    for (host, address) in [("n1", "fe80::1"), (ROUTER, "fe80::fe")] {
        net::ip(
            host,
            &format!(
                "link set p2p addrgenmode none\naddr add {address}/64 dev p2p nodad\nlink set p2p up"
            ),
        );
    }
    router.start(&lab.run, &[]);
    lab.apply_pool("routed", &format!("{ROUTED_POOL}, mode: BGP"));
    lab.create_service("web", "");
    let guarded = format!("ttlSecurity: true, bfd: {{}}, {}", any_of(&["n1", "n9"]));
    for names in ["anyExternalAsn: true".into(), format!("address: 'fe80::fe', asn: {ASN}")] {
        lab.api.apply_yaml(&peer(&format!("interface: p2p, {names}, {guarded}")));
        until("the router has both routes, and BFD is up", || {
            let is_routed = |address| {
                net::try_shell(ROUTER, &format!("ip route get {address}"))
                    .out
                    .contains("fe80::1 dev p2p")
            };
            ROUTED.iter().all(is_routed)
                && lab.api.get(Kind::Report, "n1")["spec"]["peerings"][0]["bfd"] == true
        });
        lab.await_condition(Kind::Peer, "tor", "Ready", &["True"]);
        until("a client is served", || {
            ROUTED.iter().all(|address| traffic::ask(FAR, address, 80).is_some())
        });
        lab.api.apply_yaml(&peer(&format!("address: 'fe80::fe', asn: {ASN}, {}", any_of(&["n1"]))));
        lab.await_condition(Kind::Peer, "tor", "Ready", &["False", "link-local: set interface"]);
    }
    lab.api.apply_yaml(&peer("interface: absent, anyExternalAsn: true"));
    lab.await_condition(
        Kind::Peer,
        "tor",
        "Ready",
        &["False", "cannot look for a router on absent"],
    );
}

#[test]
fn bird_is_found_on_a_bare_link_with_ttl_security_and_bfd() {
    let extra = "protocol bgp bare { local as 64512; neighbor fe80::1 % 'p2p' external; passive; ttl security on; bfd on; \
                 error wait time 1, 1; ipv4 { import all; export none; extended next hop; }; ipv6 { import all; export none; }; }\n";
    scenario(|| peers_over_a_bare_link(Router { extra, ..Router::of(Make::Bird) }));
}

#[test]
fn frr_is_found_on_a_bare_link_with_ttl_security_and_bfd() {
    let extra =
        "neighbor p2p interface v6only peer-group nodes\nneighbor nodes ttl-security hops 1\n";
    scenario(|| peers_over_a_bare_link(Router { extra, bfd: true, ..Router::of(Make::Frr) }));
}

/// The routers' settings are those of the manual. FRR 8 takes only IPv4 routes from a table.
#[test]
fn bird_and_frr_export_a_routing_table_and_a_dead_agents_routes_go() {
    scenario(|| {
        let lab = Lab::start();
        Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        let example =
            |language| manual::blocks_under("docs/bgp.md", "A routing daemon", language).remove(0);
        for node in ["n1", "n2"] {
            // The router spreads traffic only over routes of one origin, and FRR's have this one.
            let like_frr = "export filter { bgp_origin = ORIGIN_INCOMPLETE; accept; };";
            start_bird(&lab.run, node, &example("bird").replace("export all;", like_frr));
        }
        let frr = example("frr");
        let (zebra, bgpd) = frr.split_at(frr.find("router bgp").unwrap());
        let daemons = [("zebra", zebra), ("bgpd", bgpd)];
        start_frr(&lab.run, "n3", &daemons);
        lab.apply_pool("routed", &format!("{ROUTED_POOL}, mode: RoutingTable"));
        lab.create_service("web", "");
        routed_via(&ROUTED[..1], &["n1", "n2", "n3"]);
        routed_via(&ROUTED[1..], &["n1", "n2"]);
        lab.await_proxies(&ROUTED);
        lab.settled(&ROUTED);
        assert!(ROUTED.iter().all(|address| traffic::ask(FAR, address, 80).is_some()));
        assert_eq!(net::shell("n1", "ip route show table 198 proto 248").lines().count(), 1);

        for node in ["n2", "n3"] {
            lab.run.kill(node, AGENT);
        }
        lab.run.stop("n1", AGENT);
        lab.run.start("n1", AGENT);
        closely(
            seconds(90),
            "the dead agents' routes have left their kernels, and BIRD has withdrawn them",
            || {
                let hops = ROUTED.map(next_hops);
                assert!(
                    hops.iter().all(|nodes| nodes.contains(&"n1".into())),
                    "a restart withdraws nothing"
                );
                let has_lapsed =
                    net::shell("n3", "ip -4 route show table all proto 248").is_empty();
                (has_lapsed && hops.iter().all(|nodes| !nodes.contains(&"n2".into()))).then_some(())
            },
        );
        // FRR 8.4 misses that, so the manual has this cure.
        for daemon in ["bgpd", "zebra"] {
            lab.run.stop("n3", daemon);
        }
        net::shell(SWITCH, "rm -f /run/frr/*.vty");
        start_frr(&lab.run, "n3", &daemons);
        routed_via(&ROUTED, &["n1"]);
        lab.run.start("n3", AGENT);
        routed_via(&ROUTED[..1], &["n1", "n3"]);

        lab.api.kubectl("delete service web");
        routed_via(&ROUTED, &[]);
        net::shell("n2", "holdfast-agent clean");
        until("the link is gone", || {
            lab.nodes.iter().all(|node| !net::shell(node, "ip link").contains("veth-holdfast"))
        });

        // FRR must not see a route before its link is running. A dormant link is up, but runs only
        // once the test says so.
        net::ip(
            "n3",
            "link add veth-holdfast type veth peer name veth-holdfast-b\nlink set veth-holdfast mode dormant",
        );
        lab.create_service("web", &format!("spec: {{{ONLY_V4}}}"));
        let address = lab.addresses_of("web").remove(0);
        until("the link is up", || {
            net::shell("n3", "ip link show veth-holdfast").contains("LOWER_UP")
        });
        routed_via(&[&address], &["n1"]);
        throughout(seconds(1), "FRR has nothing", || next_hops(&address) == ["n1"]);
        net::ip("n3", "link set veth-holdfast state up");
        routed_via(&[&address], &["n1", "n3"]);
    });
}

/// Each node plays a site.
#[test]
fn a_site_with_a_longer_path_gets_the_traffic_only_while_the_other_is_gone() {
    scenario(|| {
        let lab = Setup { nodes: 2, ..Setup::bare() }.start();
        let router = Router::of(Make::Bird).start(&lab.run, &lab.nodes);
        lab.api.apply_yaml(&router.peer("tor", ""));
        let sites = format!("{{{}}}, {{asPathPrepend: 3, {}}}", any_of(&["n2"]), any_of(&["n1"]));
        lab.apply_pool("routed", &format!("{ROUTED_POOL}, mode: BGP, advertisements: [{sites}]"));
        lab.create_service("web", "");
        let path = format!("as_path: {}\n", vec![NODES_ASN.to_string(); 4].join(" "));
        until("the router has the longer path too", || {
            ["198.18.0.64/32", "2001:db8:100::40/128"]
                .iter()
                .all(|prefix| router.describe(prefix).contains(&path))
        });
        routed_via(&ROUTED, &["n2"]);
        lab.api.kubectl("holdfast drain n2");
        routed_via(&ROUTED, &["n1"]);
        lab.api.kubectl("holdfast undrain n2");
        routed_via(&ROUTED, &["n2"]);
    });
}
