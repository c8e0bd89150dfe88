//! Networks that are less than kind: clever switches, firewalls, floods and second links.

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_e2e::lab::frames::{self, Tap};

use crate::prelude::*;

const DMZ_POOL: &str = r#"addresses: [198.19.0.64, "2001:db8:2::100"]"#;
const DMZ_VIPS: [&str; 2] = ["198.19.0.64", "2001:db8:2::100"];

fn fails_over(lab: &Lab, holder: &str) {
    let traffic = Traffic::to(&BOTH);
    lab.crash(holder);
    let heir = lab.moved(&BOTH, &[holder]);
    traffic.assert_served_by(&[holder, &heir]);
    assert!(
        lab.api.events(V4).contains("StandIn") || lab.run.log(&heir, AGENT).contains("taking over")
    );
}

#[test]
fn a_switch_that_answers_arp_for_the_dead_holder_does_not_stop_failover() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let port = LAN.port(&holder);
        let mac = LAN.mac(&holder);
        net::shell(
            SWITCH,
            &format!(
                "bridge link set dev {port} neigh_suppress on; bridge fdb replace {mac} dev {port} master static"
            ),
        );
        for address in BOTH.iter() {
            net::ip(SWITCH, &format!("neigh replace {address} lladdr {mac} dev lan"));
        }
        let traffic = Traffic::to(&BOTH);

        // The port stays in the bridge, and so does its entry in the switch's cache.
        net::nft(
            &holder,
            "table netdev dead { chain in { type filter hook ingress device eth0 priority 0; policy drop; }; chain out { type filter hook egress device eth0 priority 0; policy drop; }; }",
        );
        lab.run.kill(&holder, AGENT);
        net::try_shell(ROUTER, &format!("ip neigh flush dev eth0; ping -c1 -W0.1 {V4}"));
        let heir = lab.moved(&BOTH, &[&holder]);
        traffic.assert_served_by(&[&holder, &heir]);
    });
}

#[test]
fn a_firewall_that_drops_echo_moves_nothing_and_is_named() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        for node in &lab.nodes {
            net::nft(
                node,
                "table inet wall { chain in { type filter hook input priority 0; icmp type echo-request drop; icmpv6 type echo-request drop; }; }",
            );
        }
        lab.await_condition(
            Kind::Assignment,
            V4,
            "Protected",
            &["False EchoBlocked", "allow ICMP echo"],
        );
        traffic.assert_unbroken(&[&holder]);
        fails_over(&lab, &holder);
    });
}

#[test]
fn strict_arp_and_reverse_path_filters_are_no_obstacle() {
    scenario(|| {
        let lab = Setup { holdfast: false, ..Setup::default() }.start();
        for (node, setting) in lab
            .nodes
            .iter()
            .flat_map(|node| ["arp_ignore", "rp_filter"].map(|setting| (node, setting)))
        {
            net::sysctl(node, &format!("ipv4/conf/all/{setting}"), "1");
        }
        lab.start_holdfast();
        let holder = lab.serve_web("");
        net::ip(CLIENT, "neigh flush dev eth0");
        fails_over(&lab, &holder);
    });
}

/// The other scenarios switch it off, so that their hosts can use their addresses at once.
#[test]
fn duplicate_address_detection_is_no_obstacle() {
    scenario(|| {
        let lab = Setup { holdfast: false, ..Setup::default() }.start();
        for node in &lab.nodes {
            for link in ["all", "default", LAN.link] {
                net::sysctl(node, &format!("ipv6/conf/{link}/accept_dad"), "1");
            }
        }
        lab.start_holdfast();
        let first = lab.serve_web("attach: Link");
        let second = lab.other_than(&[&first]);
        let traffic = Traffic::to(&BOTH);
        lab.move_to(&BOTH, &second);
        traffic.assert_unbroken(&[&first, &second]);
        fails_over(&lab, &second);
    });
}

#[test]
fn with_two_links_only_the_failed_links_addresses_move() {
    scenario(|| {
        let lab = Setup { dmz: true, ..Setup::default() }.start();
        let holder = lab.serve_web("");
        lab.apply_pool("dmz", &format!("{DMZ_POOL}, autoAssign: false"));
        lab.create_service("dmz", "metadata: {annotations: {holdfast.dev/pool: dmz}}");
        lab.await_proxies(&DMZ_VIPS);
        lab.move_to(&DMZ_VIPS, &holder);
        assert_eq!(lab.api.assignment(DMZ_VIPS[1])["status"]["interface"], "eth1");
        let steady = Traffic::to(&BOTH);
        let moving = Traffic::to(&DMZ_VIPS);
        DMZ.cut(&holder);
        let heir = lab.moved(&DMZ_VIPS, &[&holder]);
        moving.assert_served_by(&[&holder, &heir]);
        steady.assert_unbroken(&[&holder]);
    });
}

#[test]
fn only_one_mac_answers_when_two_links_share_a_switch() {
    scenario(|| {
        let lab = Setup { dmz: true, ..Setup::default() }.start();
        for node in &lab.nodes {
            net::ip(SWITCH, &format!("link set {} master lan", DMZ.port(node)));
        }
        let holder = lab.serve_web("");
        let tap = Tap::open(CLIENT, "eth0");
        net::ip(CLIENT, "neigh flush dev eth0");
        assert_eq!(BOTH.map(answerer), [Some(holder.clone()), Some(holder.clone())]);
        let answers = tap.frames().into_iter().filter_map(|frame| match codec::decode(&frame)? {
            Frame { from, body: Body::Answer { target, .. }, .. }
                if BOTH.contains(&target.to_string().as_str()) =>
            {
                Some(from.to_string())
            }
            _ => None,
        });
        assert_eq!(answers.collect::<Vec<_>>(), [LAN.mac(&holder), LAN.mac(&holder)]);
    });
}

#[test]
fn replies_leave_through_the_pools_gateway_behind_a_strict_router() {
    scenario(|| {
        let lab = Setup { dmz: true, ..Setup::default() }.start();
        net::nft(
            ROUTER,
            "table inet strict { chain in { type filter hook forward priority 0; fib saddr . iif oif missing drop; }; }",
        );
        lab.apply_pool("dmz", DMZ_POOL);
        lab.create_service("dmz", "");
        lab.await_proxies(&DMZ_VIPS);
        let holder = lab.settled(&DMZ_VIPS);
        assert!(DMZ_VIPS.iter().all(|address| traffic::ask(FAR, address, 80).is_none()));

        let [v4, v6] = DMZ.ips(ROUTER);
        lab.apply_pool("dmz", &format!("{DMZ_POOL}, gateways: [{v4}, '{v6}']"));
        let traffic = Traffic::datagrams(FAR, &DMZ_VIPS, millis(10));
        lab.crash(&holder);
        let heir = lab.moved(&DMZ_VIPS, &[&holder]);
        traffic.assert_served_by(&[&holder, &heir]);
        lab.give_up_pod("dmz", &holder);
        assert!(DMZ_VIPS.iter().all(|address| traffic::ask(FAR, address, 80).is_some()));

        let events = net::try_shell(&heir, "timeout 3 ip monitor route rule").out;
        assert!(!events.contains("proto 72"), "the routes are rewritten at rest: {events}");
        let rules = || net::shell(&heir, "ip rule; ip -6 rule");
        let before = rules();
        net::shell(&heir, "ip rule del priority 32701; ip -6 rule del priority 32701");
        until("the rules are back", || rules() == before);
        assert!(DMZ_VIPS.iter().all(|address| traffic::ask(FAR, address, 80).is_some()));

        lab.apply_pool("dmz", DMZ_POOL);
        until("the rules are gone", || {
            !net::shell(&heir, "ip rule; ip -6 rule").contains("fwmark")
        });
    });
}

#[test]
fn arp_keeps_to_the_pools_limit_and_at_rest_there_are_only_rare_reminders() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool(
            "lan",
            &format!("{POOL}, arpRateLimit: 10, nodeSelector: {{matchLabels: {{kubernetes.io/hostname: n1}}}}"),
        );
        let tap = Tap::open(SWITCH, &LAN.port("n1"));
        for number in 0..15 {
            lab.create_service(&format!("s{number}"), &annotated(""));
        }
        for number in 0..15 {
            lab.addresses_of(&format!("s{number}"));
        }
        let announced = |frame: &[u8]| {
            matches!(codec::decode(frame), Some(Frame { body: Body::Announce { .. }, .. }))
        };
        let mut sent = Vec::new();
        until("all are announced", || {
            sent.extend(tap.timed_frames().into_iter().filter(|(_, frame)| {
                frames::is_arp(frame) && frames::sender(frame) == LAN.mac("n1")
            }));
            sent.iter().filter(|(_, frame)| announced(frame)).count() >= 15
        });
        assert!(
            sent.windows(11).all(|run| run[10].0 - run[0].0 >= seconds(1)),
            "{:?}",
            sent.iter().map(|pair| pair.0).collect::<Vec<_>>()
        );

        lab.apply_pool("lan", POOL);
        until("there are standbys", || lab.standbys(V4).len() == 2);
        // A kernel confirms a neighbour by unicast now and then. An agent would broadcast or ask
        // for a VIP.
        let ours = |frame: &Vec<u8>| {
            let asks_for_vip = frame[21] == 1 && (64..96).contains(&frame[41]);
            frames::is_arp(frame) && (frame[0] == 0xff || asks_for_vip)
        };
        // A node that gets its first part in an address looks for witnesses for three seconds.
        std::thread::sleep(seconds(5));
        tap.frames();
        std::thread::sleep(seconds(10));
        let mut reminders = std::collections::BTreeMap::<_, usize>::new();
        for frame in tap.frames().into_iter().filter(ours) {
            match codec::decode(&frame).unwrap().body {
                Body::Announce { target } => *reminders.entry(target).or_default() += 1,
                body => panic!("{body:?} is sent at rest"),
            }
        }
        // Each reminder has two forms.
        assert!(reminders.values().all(|frames| *frames <= 4), "{reminders:?}");
    });
}

#[test]
fn a_flood_costs_bounded_memory_and_log_lines_and_moves_nothing() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let tap = Tap::open(ROUTER, "eth0");
        let before = lab.run.usage(&holder, AGENT);
        let lines = lab.run.log(&holder, AGENT).lines().count();
        for frame in frames::flood(&holder, &BOTH).take(150_000) {
            tap.send(&frame);
        }
        assert_eq!(lab.settled(&BOTH), holder);
        assert!(!lab.api.events(V4).contains("moved"));
        let after = lab.run.usage(&holder, AGENT);
        assert!(after.resident_kib < before.resident_kib + 2048);
        assert!(after.own_kib < before.own_kib + 2048);
        assert!(lab.run.log(&holder, AGENT).lines().count() <= lines + 5);
    });
}
