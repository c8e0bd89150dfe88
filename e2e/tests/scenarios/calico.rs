//! What is particular to Calico and Canal: host policies, links to pods that have no subnet, and an
//! idle tunnel.

use holdfast_e2e::lab::cilium::{OTHER_APP, other_pod, outside, selected_pod};
use holdfast_e2e::lab::cni::policy::HostPolicy;
use holdfast_e2e::lab::egress::EGRESS;
use holdfast_e2e::lab::egress_checks::first_source;

use crate::prelude::*;

#[test]
fn where_hosts_forward_only_pods_traffic_egress_flows() {
    scenario(|| {
        let lab = Lab::with_pods(on(Network::Calico, "iptables"));
        lab.send_out_by("n1", "");
        // The client shows when the policy is in force, by sending through the holder.
        let far = EGRESS.map(outside::address);
        for (far, own) in far.iter().zip(LAN.ips("n1")) {
            net::ip(CLIENT, &format!("route add {far} via {own}"));
        }
        for scope in ["ipv4/conf/all", "ipv4/conf/eth0", "ipv6/conf/eth0"] {
            net::sysctl(CLIENT, &format!("{scope}/accept_redirects"), "0");
        }
        net::nft(
            "n1",
            "table inet lab { chain out { type nat hook postrouting priority 110; tcp dport 81 masquerade; }; }",
        );
        assert!(far.iter().all(|far| traffic::ask(CLIENT, far, 81).is_some()));
        lab.apply_host_policy(HostPolicy::ForwardOnlyPods);
        for far in &far {
            until("the holder forwards nothing for other hosts", || {
                traffic::ask(CLIENT, far, 81).is_none()
            });
        }

        for address in EGRESS {
            assert_ne!(
                first_source(&other_pod("n2"), address),
                address,
                "the policy lets pods out"
            );
            for node in &lab.nodes {
                assert_eq!(first_source(&selected_pod(node), address), address);
            }
        }
        lab.await_green(&EGRESS);
    });
}

#[test]
fn where_hosts_may_send_only_to_the_cluster_a_move_keeps_connections() {
    scenario(|| {
        let lab = on(Network::Canal, "iptables").start();
        let holder = lab.serve_web("");
        pods::serve(ROUTER, ROUTER, traffic::at("::", traffic::PORT));
        lab.apply_host_policy(HostPolicy::SendOnlyToCluster);
        for node in &lab.nodes {
            for router in LAN.ips(ROUTER) {
                until("the policy is in force", || {
                    traffic::ask(node, &router.to_string(), traffic::PORT).is_none()
                });
            }
        }
        Traffic::connections(CLIENT, &BOTH).assert_unbroken(&[&holder]);

        let mut connections = ConnectionSet::open(CLIENT, &BOTH, traffic::PORT, 10);

        let next = lab.other_than(&[&holder]);
        lab.move_to(&BOTH, &next);
        Traffic::connections(CLIENT, &BOTH).assert_unbroken(&[&next]);
        connections.assert_alive();
    });
}

#[test]
fn a_flow_to_a_pod_address_that_was_unused_or_unrouted_has_the_pods_own_source() {
    scenario(|| {
        let lab = Lab::with_pods(Setup::only_pods(Network::Canal));
        lab.send_out_by("n1", "");
        // `mend` makes the addresses reachable, after a flow to each has begun.
        let assert_own_source = |node: &str, addresses: &[String; 2], mend: &dyn Fn()| {
            let targets = addresses.each_ref().map(|address| traffic::at(address, pods::PORT));
            let sockets = targets.map(|to| traffic::udp_socket(&selected_pod(node), to.ip()));
            for (socket, to) in sockets.iter().zip(targets) {
                assert_eq!(traffic::ask_on(socket, to), None);
            }
            mend();
            // The selected pod is its node's second.
            let own = cni::addresses_on(node, 3);
            for ((socket, to), own) in sockets.iter().zip(targets).zip(own) {
                let answer = found("the flow is answered", || traffic::ask_on(socket, to));
                assert_eq!(answer.client, own);
            }
        };
        for node in ["n1", "n2"] {
            assert_own_source(node, &lab.next_pod_addresses(node), &|| {
                let name = format!("new-{node}");
                lab.start_pod(node, &name, OTHER_APP);
                pods::serve(&name, &name, traffic::at("::", pods::PORT));
            });

            // While the CNI's tunnel is missing, the other nodes' pods lie behind the router.
            let [v4, v6] = pods::own("n3");
            let [router4, router6] = LAN.ips(ROUTER);
            net::ip(node, &format!("route add {v4} via {router4}\nroute add {v6} via {router6}"));
            assert_own_source(node, &pods::own("n3"), &|| {
                net::ip(node, &format!("route del {v4}\nroute del {v6}"));
            });
        }
    });
}

#[test]
fn a_strict_filter_stops_replication_only_where_pods_are_reached_through_the_tunnel() {
    scenario(|| {
        let lab = on(Network::Calico, "iptables").start();
        lab.filter_reverse_paths(1);
        let holder = lab.serve_web("connections: {replicate: true}");
        // An agent reads its node's settings every three seconds.
        let end = std::time::Instant::now() + seconds(10);
        let is_replicated =
            found("the holder says why it does not translate, or has had time to", || {
                if condition(&lab.api.assignment(V4), "Replicated")
                    .starts_with("False NotReplicable")
                {
                    return Some(false);
                }
                if std::time::Instant::now() < end {
                    return None;
                }
                // The holder's own pod never sees the address as its client.
                let answer = traffic::ask(CLIENT, V4, traffic::PORT).unwrap();
                (answer.node != holder).then(|| answer.client == V4)
            });
        assert_eq!(is_replicated, !lab.network().is_overlay());
    });
}
