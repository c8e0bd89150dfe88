//! `kubectl holdfast drill`, from a machine behind the router, on a sound network and on faulty ones.

use std::time::Instant;

use holdfast_e2e::lab::cases::Cases;
use holdfast_e2e::lab::routers::{Make, Router};

use crate::prelude::*;

/// The last addresses of the pool.
const BORROWED: [&str; 2] = ["192.0.2.95", "2001:db8::1ff"];
const ONLY_IPV4: &str = "lan --family ipv4";

fn start(setup: Setup) -> Lab {
    let lab = setup.start();
    MANAGEMENT.plug(FAR);
    lab
}

fn drill(lab: &Lab, arguments: &str) -> (Option<i32>, Value) {
    let start = Instant::now();
    let mut command = lab.api.command(&format!("exec kubectl-holdfast drill -o json {arguments}"));
    let outcome = net::on(FAR, || tools::attempt(&mut command, ""));
    eprintln!(
        "{}{} in {:.1?}",
        outcome.errors,
        outcome.out.split_whitespace().collect::<Vec<_>>().join(" "),
        start.elapsed()
    );
    assert!(start.elapsed() < seconds(60));
    (outcome.code, serde_json::from_str::<Value>(&outcome.out).unwrap()["drills"].take())
}

#[track_caller]
fn passes(lab: &Lab, arguments: &str) -> Vec<Value> {
    let (code, drills) = drill(lab, arguments);
    assert_eq!(code, Some(0));
    for node in items(&drills).iter().flat_map(|drill| items(&drill["nodes"])) {
        assert!(
            node["served"] == true
                && node["failureMillis"].is_u64()
                && node["takenOverBy"] != node["node"],
            "{node}"
        );
    }
    items(&drills)
}

/// Every drill finds this fault and no other, and its message has these words.
#[track_caller]
fn finds(lab: &Lab, arguments: &str, reason: &str, words: &str) -> Value {
    let (code, drills) = drill(lab, arguments);
    for drill in items(&drills) {
        let findings = items(&drill["findings"]);
        assert!(findings.iter().all(|found| found["reason"] == reason), "{findings:?}");
        assert!(
            findings.iter().any(|found| text(&found["message"]).contains(words)),
            "{findings:?}"
        );
    }
    assert_eq!(code, Some(3));
    drills
}

/// The switch drops these frames for as long as `work` takes.
fn dropping(matches: &[&str], work: impl FnOnce()) {
    struct Mend;
    impl Drop for Mend {
        fn drop(&mut self) {
            net::forward_all();
        }
    }
    net::drop_between_ports(&Vec::from_iter(matches.iter().map(|rule| rule.to_string())));
    let _mend = Mend;
    work();
}

fn is_gone(lab: &Lab) -> bool {
    let objects = lab.api.kubectl("get vipassignments,vipnodes,vippools,leases,nodes -A -o json");
    !objects.contains("drill")
        && BORROWED
            .iter()
            .all(|address| !objects.contains(address) && lab.holders(address).is_empty())
}

#[test]
fn on_a_sound_network_every_node_fails_over_and_nothing_is_disturbed_or_left() {
    scenario(|| {
        let lab = start(Setup::default());
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        let state =
            || (lab.plans(), lab.api.kubectl("get nodes -o jsonpath={..metadata.annotations}"));
        let before = state();
        let runs = std::env::var("HOLDFAST_DRILLS").map_or(1, |runs| runs.parse().unwrap());
        for _ in 0..runs {
            let drills = passes(&lab, "");
            assert_eq!(
                Vec::from_iter(drills.iter().map(|drill| text(&drill["address"]))),
                BORROWED
            );
            for drill in drills {
                assert!(drill["draining"]["works"] == true && drill["spread"]["works"] == true);
                let outages = Vec::from_iter(
                    items(&drill["nodes"]).iter().filter_map(|node| node["failureMillis"].as_u64()),
                );
                assert!(items(&drill["nodes"]).iter().any(|node| node["moveMillis"].is_u64()));
                // No standby can notice a silence sooner, so a shorter outage means that it was told.
                assert!(
                    outages.len() == 3 && outages.iter().all(|outage| *outage > 100),
                    "{outages:?}"
                );
            }
        }
        until("nothing of the drill is left", || is_gone(&lab));

        lab.run.launch(FAR, "drill", lab.api.command("exec kubectl-holdfast drill"));
        until("it has silenced a node", || lab.run.log(FAR, "drill").contains("fail"));
        assert!(lab.holdfast("drill").1.contains("another drill is running"));
        lab.run.kill(FAR, "drill");
        until("nothing of the killed drill is left", || is_gone(&lab));
        assert_eq!(state(), before);
        traffic.assert_unbroken(&[&holder]);
        assert_eq!(lab.holdfast("doctor").0, 0);

        lab.run.launch(
            FAR,
            "drill",
            lab.api.command("kubectl-holdfast drill lan --family ipv4 || exec sleep infinity"),
        );
        until("it has its address", || !lab.holders(BORROWED[0]).is_empty());
        lab.create_service(
            "eager",
            &annotated(&format!("holdfast.dev/addresses: {}", BORROWED[0])),
        );
        assert_eq!(lab.addresses_of("eager"), [BORROWED[0]]);
        until("it says why it has ended", || {
            lab.run.log(FAR, "drill").contains("has been taken back")
        });
        for (arguments, cause) in [
            ("drill absent", "no pool named absent"),
            ("drill lan --address 192.0.2.64", "is in use"),
            ("drill lan --address 192.0.2.254", "a router's"),
        ] {
            lab.await_holdfast(arguments, 1, &[cause]);
        }
    });
}

fn gratuitous_announcements_are_ignored(lab: &Lab) {
    let ignore = |value| {
        net::sysctl(ROUTER, "ipv4/conf/eth0/drop_gratuitous_arp", value);
        net::sysctl(ROUTER, "ipv6/conf/eth0/drop_unsolicited_na", value);
    };
    ignore("1");
    finds(lab, "", "AnnouncementsIgnored", "gratuitous");
    ignore("0");
}

fn the_router_keeps_the_first_mac(lab: &Lab) {
    net::ip(ROUTER, &format!("neigh replace {} lladdr {} dev eth0", BORROWED[0], LAN.mac("n1")));
    finds(lab, ONLY_IPV4, "AnnouncementsIgnored", "old holder");
    net::ip(ROUTER, &format!("neigh del {} dev eth0", BORROWED[0]));
}

fn the_switch_inspects_arp(lab: &Lab) {
    dropping(&["arp saddr ip 192.0.2.64/27"], || {
        drop(finds(lab, ONLY_IPV4, "ArpInspection", "ARP ACL"))
    });
}

fn a_port_has_source_guard(lab: &Lab) {
    dropping(&["iifname lan-n2 ip saddr != 192.0.2.2"], || {
        let drills = finds(lab, ONLY_IPV4, "SourceGuard", "n2");
        assert!(
            drills[0]["spread"]["works"] == false
                && text(&drills[0]["draining"]["cause"]).contains("n2")
        );
    });
}

fn echo_is_blocked(lab: &Lab) {
    dropping(&["icmp type echo-request", "icmpv6 type echo-request"], || {
        drop(finds(lab, "", "EchoBlocked", "n1, n2, n3"))
    });
}

fn notices_are_dropped(lab: &Lab) {
    dropping(&["ether type 0x88b5"], || drop(finds(lab, ONLY_IPV4, "NoticesDropped", "0x88B5")));
}

fn a_node_has_a_strict_reverse_path_filter(lab: &Lab) {
    net::ip("n2", "route add 203.0.113.0/24 via 198.51.100.252");
    net::sysctl("n2", "ipv4/conf/eth0/rp_filter", "1");
    finds(lab, ONLY_IPV4, "ReversePathFilter", "n2");
    net::sysctl("n2", "ipv4/conf/eth0/rp_filter", "0");
    net::ip("n2", "route del 203.0.113.0/24");
}

fn a_node_has_a_firewall(lab: &Lab) {
    net::nft(
        "n3",
        "table inet wall { chain in { type filter hook input priority 0; iifname eth0 meta l4proto udp drop; }; }",
    );
    finds(lab, "lan --family ipv6", "NodeFirewall", "n3");
    net::nft("n3", "delete table inet wall");
}

fn a_node_or_its_port_has_a_smaller_mtu(lab: &Lab) {
    for (host, link) in [("n2", "eth0"), (SWITCH, "lan-n2")] {
        net::ip(host, &format!("link set {link} mtu 1400"));
        finds(lab, ONLY_IPV4, "SmallerMtu", "n2");
        net::ip(host, &format!("link set {link} mtu 1500"));
    }
}

fn another_host_has_the_address(lab: &Lab) {
    net::ip(
        CLIENT,
        &format!(
            "addr add {}/32 dev eth0\naddr add {}/128 dev eth0 nodad",
            BORROWED[0], BORROWED[1]
        ),
    );
    finds(lab, "", "DuplicateAddress", &LAN.mac(CLIENT));
    net::ip(
        CLIENT,
        &format!("addr del {}/32 dev eth0\naddr del {}/128 dev eth0", BORROWED[0], BORROWED[1]),
    );
}

fn the_gateway_is_dead(lab: &Lab) {
    LAN.cut(ROUTER);
    finds(lab, ONLY_IPV4, "GatewaySilent", "192.0.2.254 answers no node");
    lab.await_holdfast("doctor", 3, &["router 192.0.2.254 (GatewaySilent)"]);
    LAN.mend(ROUTER);
}

fn a_port_is_in_the_wrong_vlan(lab: &Lab) {
    LAN.cut("n1");
    finds(lab, ONLY_IPV4, "WrongVlan", "n1");
    LAN.mend("n1");
}

fn with_pool(cases: impl FnOnce(&mut Cases)) {
    let lab = start(Setup::bare());
    lab.apply_pool("lan", POOL);
    cases(&mut Cases::of(&lab));
}

#[test]
fn it_names_the_faults_of_a_router() {
    scenario(|| {
        with_pool(|cases| {
            cases.run(gratuitous_announcements_are_ignored);
            cases.run(the_router_keeps_the_first_mac);
            cases.run(another_host_has_the_address);
            cases.run(the_gateway_is_dead);
        })
    });
}

#[test]
fn it_names_the_faults_of_a_switch() {
    scenario(|| {
        with_pool(|cases| {
            cases.run(the_switch_inspects_arp);
            cases.run(a_port_has_source_guard);
            cases.run(echo_is_blocked);
            cases.run(notices_are_dropped);
        })
    });
}

#[test]
fn it_names_the_faults_of_a_node() {
    scenario(|| {
        with_pool(|cases| {
            cases.run(a_node_has_a_strict_reverse_path_filter);
            cases.run(a_node_has_a_firewall);
            cases.run(a_node_or_its_port_has_a_smaller_mtu);
            cases.run(a_port_is_in_the_wrong_vlan);
        })
    });
}

#[test]
fn one_node_is_enough_and_a_service_gets_the_last_address_of_a_family() {
    scenario(|| {
        let lab = start(Setup { nodes: 1, ..Setup::bare() });
        lab.apply_pool("lan", r#"addresses: [192.0.2.95, "2001:db8::100/120"]"#);
        let (code, drills) = drill(&lab, ONLY_IPV4);
        assert!(
            code == Some(0)
                && drills[0]["notes"].to_string().contains("failover was not tested")
                && drills[0]["spread"].is_null()
        );
        lab.run.launch(FAR, "drill", lab.api.command("exec kubectl-holdfast drill"));
        until("it has its address", || lab.api.assignment(BORROWED[0]).is_object());
        lab.run.freeze(FAR, "drill");
        lab.create_service("web", &format!("spec: {{{ONLY_V4}}}"));
        until("the drill is told why it has ended", || {
            lab.api.get(Kind::Lease, "holdfast-drill").to_string().contains("has been taken back")
        });
        assert_eq!(lab.addresses_of("web"), [BORROWED[0]]);
    });
}

#[test]
fn it_works_with_bgp_and_borrows_no_address_of_another_load_balancer() {
    scenario(|| {
        let lab = start(Setup::bare());
        lab.api.apply(&Router::of(Make::Bird).start(&lab.run, &lab.nodes).peer("tor", ""));
        lab.api.kubectl("wait --for=condition=Ready bgppeers --all");
        lab.apply_pool("routed", "mode: BGP, addresses: [198.18.0.64/30]");
        lab.api.must(service(
            "theirs",
            &format!("spec: {{{ONLY_V4}, loadBalancerClass: example.org/other}}"),
        ));
        let status = json!({"loadBalancer": {"ingress": [{"ip": "198.18.0.67"}]}});
        lab.api.must(Kind::Service.named("theirs").within("default").patch_status_at("", status));
        lab.await_condition(Kind::Pool, "routed", "Ready", &["True"]);
        let drills = passes(&lab, "routed");
        assert!(drills[0]["address"] == "198.18.0.66" && items(&drills[0]["nodes"]).len() == 3);
    });
}
