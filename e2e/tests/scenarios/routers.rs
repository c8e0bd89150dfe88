//! Routers and neighbours learn where an address is, whatever they miss or ignore.

use std::time::Instant;

use holdfast_e2e::lab::neighbours::proxying_router;

use crate::prelude::*;

/// The router keeps its neighbours for hours, and never checks them.
fn with_patient_router(nodes: u8) -> (Lab, String) {
    let lab = Setup { nodes, ..Setup::default() }.start();
    for family in ["ipv4", "ipv6"] {
        net::sysctl(ROUTER, &format!("{family}/neigh/eth0/base_reachable_time_ms"), "14400000");
        net::sysctl(ROUTER, &format!("{family}/neigh/eth0/delay_first_probe_time"), "14400");
    }
    lab.apply_pool("lan", POOL);
    lab.create_service("web", "spec: {externalTrafficPolicy: Local}");
    lab.await_proxies(&BOTH);
    let holder = lab.settled(&BOTH);
    await_served_by(FAR, &holder);
    (lab, holder)
}

#[track_caller]
fn await_served_by(client: &str, node: &str) {
    for address in BOTH {
        closely_until(&format!("{node} serves {client} at {address}"), || {
            traffic::ask(client, address, traffic::PORT).is_some_and(|answer| answer.node == node)
        });
    }
}

fn router_sends_to(node: &str) -> bool {
    BOTH.iter()
        .all(|address| net::ip(ROUTER, &format!("neigh show {address}")).contains(&LAN.mac(node)))
}

#[test]
fn a_router_that_misses_a_takeover_learns_of_it_soon_after_it_is_back() {
    scenario(|| {
        // With the router away, a standby needs another node for its witness.
        let (lab, first) = with_patient_router(4);
        let mut dead = vec![first];
        // The second gap ends just after a reminder, and 13 s before the next.
        for gap in [3, 17] {
            LAN.cut(ROUTER);
            lab.crash(dead.last().unwrap());
            std::thread::sleep(seconds(gap));

            let holder = lab.holders(V4).into_iter().find(|node| !dead.contains(node)).unwrap();
            assert!(!router_sends_to(&holder));
            LAN.mend(ROUTER);
            closely(seconds(5), "the router has the new holder", || {
                router_sends_to(&holder).then_some(())
            });
            await_served_by(FAR, &holder);
            lab.moved(&BOTH, &Vec::from_iter(dead.iter().map(String::as_str)));
            dead.push(holder);
        }
    });
}

#[test]
fn a_router_that_ignores_announcements_learns_the_holder_at_once() {
    scenario(|| {
        let (lab, holder) = with_patient_router(3);
        net::sysctl(ROUTER, "ipv4/conf/eth0/drop_gratuitous_arp", "1");
        net::sysctl(ROUTER, "ipv6/conf/eth0/drop_unsolicited_na", "1");
        let traffic = Traffic::datagrams(FAR, &BOTH, millis(10));
        lab.crash(&holder);
        let next = lab.moved(&BOTH, &[&holder]);
        assert!(router_sends_to(&next));
        for score in traffic.finish() {
            assert_eq!(score.nodes, [holder.as_str(), &next]);
        }
    });
}

#[test]
fn a_gateway_that_does_not_answer_is_named() {
    scenario(|| {
        let lab = Setup { dmz: true, ..Setup::bare() }.start();
        let addresses = ["198.19.0.64", "2001:db8:2::100"];
        let apply = |gateways: String| {
            lab.apply_pool("dmz", &format!("addresses: {addresses:?}, gateways: {gateways}"));
        };
        // One is mistyped, and the other is on the subnet and does not exist.
        apply("[198.1.0.254, '2001:db8:2::dead']".into());
        lab.create_service("web", "");
        for (address, gateway) in addresses.into_iter().zip(["198.1.0.254", "2001:db8:2::dead"]) {
            let parts = ["False GatewaySilent", gateway, "pool dmz"];
            lab.await_condition(Kind::Assignment, &name_of(address), "Ready", &parts);
        }
        assert_eq!(lab.addresses_of("web"), addresses);
        apply(json!(DMZ.ips(ROUTER)).to_string());
        lab.settled(&addresses);
        assert_eq!(lab.claims(), 2);
    });
}

#[test]
fn a_router_that_answers_for_the_whole_subnet_is_not_taken_for_another_host() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("lan", POOL);
        lab.create_service("old", "");
        let holder = lab.settled(&BOTH);
        let _router = proxying_router();
        lab.create_service("new", "");
        assert_eq!(lab.addresses_of("new"), ["192.0.2.65", "2001:db8::101"]);
        lab.crash(&holder);
        let next = lab.moved(&BOTH, &[&holder]);
        throughout(seconds(4), "it is Ready", || {
            BOTH.iter().all(|address| lab.agreed(address).as_ref() == Some(&next))
        });
        assert_eq!(lab.api.get(Kind::Pool, "lan")["status"]["usedElsewhere"], Value::Null);
    });
}

#[test]
fn new_clients_find_a_holder_whose_agent_is_dead() {
    scenario(|| {
        let lab = Lab::start();
        for node in &lab.nodes {
            net::sysctl(node, "ipv4/conf/all/arp_ignore", "1");
        }
        // A switch with a querier passes a neighbour solicitation only to the members of its group.
        net::ip(SWITCH, &format!("link set {} type bridge mcast_querier 1", LAN.bridge));
        let holder = lab.serve_web("");
        until("it has standbys", || BOTH.iter().all(|address| lab.standbys(address).len() == 2));
        await_served_by(CLIENT, &holder);
        lab.run.kill(&holder, AGENT);
        let killed = Instant::now();
        while killed.elapsed() < seconds(7) {
            for (client, neighbour) in [(CLIENT, CLIENT), (FAR, ROUTER)] {
                net::ip(neighbour, "neigh flush dev eth0");
                for address in BOTH {
                    let answer = traffic::ask(client, address, traffic::PORT);
                    assert_eq!(
                        answer.map(|answer| answer.entry()).as_ref(),
                        Some(&holder),
                        "{client} to {address}"
                    );
                }
            }
            std::thread::sleep(millis(500));
        }
        lab.run.start(&holder, AGENT);
        assert_eq!(lab.settled(&BOTH), holder);
    });
}
