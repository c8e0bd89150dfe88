//! What clients get when a node dies or an address moves, with a pod on every node.

use crate::prelude::*;

/// The failover's `timeout` and 100 ms, and as long again for a busy machine.
const PROMISED: std::time::Duration = millis(700);

/// Kills the holder or another node under TCP and UDP from outside and from a pod, and gives its
/// pod up three seconds later.
fn a_node_dies(is_holder: bool) {
    let lab = on(Network::FlannelVxlan, "iptables").start();
    let holder = lab.serve_web("");
    let dead = if is_holder { holder.clone() } else { lab.other_than(&[&holder]) };
    let pod = pods::host(&lab.other_than(&[&holder, &dead]));
    let start_clients = || {
        let every = millis(50);
        [
            Traffic::connections_every(FAR, &BOTH, every),
            Traffic::datagrams(FAR, &BOTH, every),
            Traffic::connections_every(&pod, &BOTH, every),
        ]
    };

    let clients = start_clients();
    lab.crash(&dead);
    let heir = lab.moved(&BOTH, &[&dead]);
    assert!(is_holder || heir == holder);
    throughout(seconds(3), "the addresses are Ready", || {
        BOTH.iter().all(|address| lab.agreed(address).is_some())
    });
    lab.give_up_pod("web", &dead);
    for score in clients.into_iter().flat_map(Traffic::finish) {
        println!("{score}");
        assert_eq!(score.misdirected, 0, "{score:?}");
        assert!(score.trouble < PROMISED, "{score:?}");
    }

    let clients = start_clients();
    throughout(seconds(1), "the addresses stay", || lab.agreed(V4).as_ref() == Some(&heir));
    for traffic in clients {
        traffic.assert_flawless();
    }
}

#[test]
fn when_the_holder_dies_no_client_is_sent_to_its_pod() {
    scenario(|| a_node_dies(true));
}

#[test]
fn when_another_node_dies_no_client_is_sent_to_its_pod() {
    scenario(|| a_node_dies(false));
}

#[test]
fn a_planned_move_keeps_each_udp_flow_on_its_pod() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let next = lab.other_than(&[&holder]);
        let traffic = Traffic::to(&BOTH);
        lab.move_to(&BOTH, &next);
        throughout(seconds(1), "the addresses stay", || lab.only(&next, &BOTH));
        for score in traffic.assert_flawless() {
            assert_eq!((score.pod_changes, score.nodes), (0, vec![holder.clone(), next.clone()]));
        }
    });
}

/// The judge is only as good as what it can see.
#[test]
fn the_judge_counts_requests_that_fail_are_slow_or_reach_the_wrong_pod() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let score_of = |fault: &dyn Fn(), cure: &dyn Fn()| {
            let traffic = Traffic::connections(CLIENT, &[V4]);
            fault();
            throughout(millis(300), "the address stays", || lab.only(&holder, &[V4]));
            cure();
            let score = traffic.finish().remove(0);
            [score.failed, score.slow, score.misdirected].map(|count| count > 0)
        };
        let add = |kind: &str, verdict: &str| {
            let rule = format!(
                "type {kind} hook output priority 0; ip daddr {V4} tcp flags syn {verdict}"
            );
            net::nft(CLIENT, &format!("table ip fault {{ chain out {{ {rule}; }}; }}"));
        };
        let remove = || drop(net::nft(CLIENT, "delete table ip fault"));
        pods::serve(ROUTER, ROUTER, traffic::at("::", traffic::PORT));

        assert_eq!(score_of(&|| {}, &|| {}), [false, false, false]);
        assert_eq!(score_of(&|| add("filter", "reject"), &remove), [true, false, false]);
        assert!(
            score_of(&|| add("filter", "drop"), &remove)[1],
            "a SYN that was sent again is slow"
        );
        assert!(score_of(&|| add("nat", &format!("dnat to {}", LAN.ips(ROUTER)[0])), &remove)[2]);
    });
}
