//! With `connections.replicate`, a crash ends no connection whose pod is on another node.

use crate::prelude::*;

const NODES: [&str; 3] = ["n1", "n2", "n3"];
const REPLICATE: &str = "connections: {replicate: true}";

/// Connections to the pods that are not on `holder`.
fn open(holder: &str) -> ConnectionSet {
    ConnectionSet::open(CLIENT, &BOTH, traffic::PORT, 15).without(holder)
}

#[track_caller]
fn await_replication(lab: &Lab) {
    until("the holder translates", || {
        BOTH.iter().all(|address| {
            let is_healthy =
                condition(&lab.api.assignment(address), "Replicated").trim().is_empty();
            is_healthy
                && traffic::ask(CLIENT, address, traffic::PORT)
                    .is_some_and(|answer| answer.client == *address)
        })
    });
}

fn tracked(node: &str) -> usize {
    net::shell(node, "conntrack -L -p tcp --dport 80 --state ESTABLISHED")
        .lines()
        .filter(|line| line.contains("dport=80 "))
        .count()
}

#[test]
fn connections_survive_a_crash_with_no_api_server_and_a_strict_filter_over_an_overlay_is_named() {
    scenario(|| {
        let lab = on(Network::FlannelVxlan, "nftables").start();
        lab.filter_reverse_paths(1);
        let holder = lab.serve_web_from(&NODES, REPLICATE, "");
        let cure = "sysctl -w net.ipv4.conf.all.rp_filter=2";
        if lab.network().is_overlay() {
            lab.await_condition(Kind::Assignment, V4, "Replicated", &["False NotReplicable", cure]);
            lab.await_holdfast("doctor", 3, &["NotReplicable", cure]);
        }
        let mut earlier = ConnectionSet::open(CLIENT, &[V4], traffic::PORT, 10);
        for node in NODES {
            net::shell(node, cure);
        }
        await_replication(&lab);
        earlier.assert_alive();
        drop(earlier);

        let mut idle = open(&holder);
        let busy = open(&holder);
        let count = idle.0.len() + busy.0.len();
        lab.await_copies(&BOTH, count);
        let busy = busy.keep_busy();
        lab.lose_api_server();
        let restart = |node: &str| {
            lab.run.stop(node, AGENT);
            lab.run.start(node, AGENT);
        };
        NODES.into_iter().filter(|node| *node != holder).for_each(restart);
        // Strangers stay connected to the channels' port, and say nothing.
        let mut strangers = Vec::new();
        for node in NODES.into_iter().filter(|node| *node != holder) {
            let port = std::net::SocketAddr::new(LAN.ips(node)[0], 9643);
            strangers
                .extend((0..40).map(|_| {
                    found("the port is open", || traffic::Connection::open(CLIENT, port))
                }));
        }
        restart(&holder);
        for node in NODES.into_iter().filter(|node| *node != holder) {
            until("the copies are back", || {
                lab.metric(node, "holdfast_replicated_connections") == count as f64
            });
            // The kernel loses the copies, as it does when they expire.
            net::try_shell(node, "conntrack -D -p tcp --dport 80");
        }
        lab.crash(&holder);
        idle.assert_alive();
        busy.assert_alive();
    });
}

#[test]
fn replicated_connections_survive_a_move_and_then_a_crash_and_a_blocked_channel_is_reported() {
    scenario(|| {
        let lab = on(Network::FlannelHostGw, "iptables").start();
        // Beside a tunnel, Holdfast replicates only with the loose filter.
        lab.filter_reverse_paths(if lab.network() == Network::FlannelHostGw { 1 } else { 2 });
        let first = lab.serve_web_from(&NODES, REPLICATE, "");
        let second = lab.other_than(&[&first]);
        let third = lab.other_than(&[&first, &second]);
        await_replication(&lab);

        net::nft(
            &third,
            "table inet wall { chain in { type filter hook input priority 0; tcp dport 9643 reject with tcp reset; }; }",
        );
        lab.await_condition(
            Kind::Assignment,
            V4,
            "Replicated",
            &["False ReplicationFailing", &third, "open TCP port 9643"],
        );
        let mut idle = ConnectionSet::open(CLIENT, &BOTH, traffic::PORT, 20);
        let busy = ConnectionSet::open(CLIENT, &BOTH, traffic::PORT, 6);
        net::nft(&third, "delete table inet wall");
        await_replication(&lab);
        let on = |node: &str| {
            idle.0.iter().chain(&busy.0).filter(|member| member.answer.node == node).count()
        };
        let [on_first, on_second, on_third] = [&first, &second, &third].map(|node| on(node));
        lab.await_copies(&BOTH, on_second + on_third);
        assert_eq!(
            (tracked(&second), tracked(&third)),
            (on_third, on_second),
            "only its own pod's have to wait"
        );

        let busy = busy.keep_busy();
        lab.move_to(&BOTH, &second);
        idle.assert_alive();
        lab.await_copies(&BOTH, on_third);
        until("only the old holder's own pod is left to it", || {
            BOTH.iter()
                .flat_map(|address| lab.draining(address))
                .filter_map(|(_, flows)| flows)
                .sum::<u64>()
                == on_first as u64
        });
        busy.assert_alive();

        let mut idle = idle.without(&second);
        lab.await_copies(&BOTH, idle.0.iter().filter(|member| member.answer.node == third).count());
        lab.crash(&second);
        idle.assert_alive();
        lab.moved(&BOTH, &[&second]);
        drop(idle);
        lab.apply_pool("lan", POOL);
        for node in [&first, &third] {
            until("the port is closed", || net::shell(node, "ss -Hltn sport = 9643").is_empty());
            until("the key is withdrawn", || {
                lab.api.get(Kind::Report, node)["spec"]["replication"].is_null()
            });
            until("no copy is left", || tracked(node) == 0);
        }
    });
}
