//! What is particular to Calico and Canal: host policies, links to pods that have no subnet, and an
//! idle tunnel.

use holdfast_e2e::lab::cilium::{OTHER_APP, other_pod, outside, selected_pod};
use holdfast_e2e::lab::cni::policy::HostPolicy;
use holdfast_e2e::lab::egress::EGRESS;

use crate::prelude::*;

fn is_green(lab: &Lab, address: &str) -> bool {
    items(&lab.api.assignment(address)["status"]["conditions"])
        .iter()
        .all(|condition| condition["status"] == "True")
}

#[test]
fn where_hosts_forward_only_pods_traffic_egress_flows_or_says_that_it_does_not() {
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

        for (address, far) in EGRESS.into_iter().zip(&far) {
            let source =
                |pod: &str| traffic::ask(pod, far, traffic::PORT).map(|answer| answer.client);
            assert_eq!(source(&selected_pod("n1")).as_deref(), Some(address));
            assert!(source(&other_pod("n2")).is_some(), "the policy lets pods out");
            let is_right =
                source(&selected_pod("n2")).as_deref() == Some(address) || !is_green(&lab, address);
            known_fault(
                "egress flows or is not Ready where Calico forwards only pods' traffic",
                is_right,
            );
        }
    });
}

#[test]
fn where_hosts_may_send_only_to_the_cluster_a_move_keeps_connections_or_says_beforehand_that_it_will_not()
 {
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
        let has_warned = !is_green(&lab, V4);
        let next = lab.other_than(&[&holder]);
        lab.move_to(&BOTH, &next);
        Traffic::connections(CLIENT, &BOTH).assert_unbroken(&[&next]);
        let is_right = connections.failures().is_empty() || has_warned;
        known_fault(
            "a move keeps connections or warns where Calico limits what hosts send",
            is_right,
        );
    });
}

#[test]
fn a_flow_to_a_pod_address_that_was_unused_has_the_pods_own_source() {
    scenario(|| {
        let lab = Lab::with_pods(on(Network::Canal, "nftables"));
        lab.send_out_by("n1", "");
        for node in ["n1", "n2"] {
            let to = traffic::at(&lab.next_pod_addresses(node)[0], pods::PORT);
            let socket = traffic::udp_socket(&selected_pod(node), to.ip());
            assert_eq!(traffic::ask_on(&socket, to), None);

            let name = format!("new-{node}");
            lab.start_pod(node, &name, OTHER_APP);
            pods::serve(&name, &name, to);
            let own = found("a new flow is answered", || {
                traffic::ask(&selected_pod(node), &to.ip().to_string(), pods::PORT)
            });
            let is_right =
                traffic::ask_on(&socket, to).is_some_and(|answer| answer.client == own.client);
            // Calico alone drops packets to the node's unused addresses, but only the holder routes
            // them as usual.
            if lab.network() == Network::Calico && node == "n1" {
                assert!(is_right);
            } else {
                known_fault(
                    "a selected pod's flow to a pod that starts later has the pod's own source",
                    is_right,
                );
            }
        }
    });
}

#[test]
fn a_strict_filter_stops_replication_only_where_pods_are_reached_through_the_tunnel() {
    scenario(|| {
        let lab = on(Network::Calico, "iptables").start();
        lab.filter_reverse_paths(1);
        lab.serve_web("connections: {replicate: true}");
        // An agent reads its node's settings every three seconds.
        let end = std::time::Instant::now() + seconds(10);
        let is_replicated =
            found("the holder says why it does not translate, or has had time to", || {
                if condition(&lab.api.assignment(V4), "Replicated")
                    .starts_with("False NotReplicable")
                {
                    return Some(false);
                }
                (std::time::Instant::now() > end)
                    .then(|| traffic::ask(CLIENT, V4, traffic::PORT).unwrap().client == V4)
            });
        if lab.network().is_overlay() {
            assert!(!is_replicated);
        } else {
            known_fault(
                "connections are replicated with a strict filter beside Calico's idle tunnel",
                is_replicated,
            );
        }
    });
}
