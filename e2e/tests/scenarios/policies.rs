//! NetworkPolicies mean the same with Holdfast as without it.

use holdfast_e2e::lab::cilium::{SELECTED_APP, outside, selected_pod};
use holdfast_e2e::lab::cni::BACKEND_APP;
use holdfast_e2e::lab::cni::policy::Direction;
use holdfast_e2e::lab::egress::EGRESS;

use crate::prelude::*;

/// Lets the Services' pods be reached only by the client, and by pods and nodes, whose addresses
/// kube-proxy gives to requests. Returns when the policy is in force on every node.
pub fn admit_the_client(lab: &Lab) {
    let mut peers = lab.pods_and_nodes();
    peers.extend(LAN.ips(CLIENT).map(|ip| ip.to_string()));
    lab.apply_network_policy(BACKEND_APP, Direction::Ingress, &peers);
    await_denial(lab, ROUTER);
}

/// Waits until a host of the LAN that has a route to the pods reaches none of them.
pub fn await_denial(lab: &Lab, host: &str) {
    for node in &lab.nodes {
        for (pod, own) in pods::own(node).iter().zip(LAN.ips(node)) {
            net::ip(host, &format!("route replace {pod} via {own}"));
            until(&format!("{host} is denied at {pod}"), || {
                traffic::ask(host, pod, pods::PORT).is_none()
            });
        }
    }
}

#[test]
fn a_policy_admits_and_denies_the_same_clients_before_and_after_a_move_and_a_crash() {
    scenario(|| {
        let lab = on(Network::FlannelVxlan, "iptables").start();
        let first =
            lab.serve_web_from(&["n1", "n2", "n3"], "", "spec: {externalTrafficPolicy: Local}");
        let second = lab.other_than(&[&first]);
        let are_served =
            |from| BOTH.map(|address| traffic::ask(from, address, traffic::PORT).is_some());
        assert_eq!(are_served(FAR), [true; 2]);
        admit_the_client(&lab);
        assert_eq!(are_served(FAR), [false; 2]);

        let mut connections = ConnectionSet::open(CLIENT, &BOTH, traffic::PORT, 5);
        let traffic = Traffic::connections(CLIENT, &BOTH);
        lab.move_to(&BOTH, &second);
        traffic.assert_accepted_by(&[&first, &second]);
        connections.assert_alive();
        assert_eq!(are_served(FAR), [false; 2]);

        let traffic = Traffic::to(&BOTH);
        lab.crash(&second);
        let heir = lab.moved(&BOTH, &[&second]);
        traffic.assert_served_by(&[&second, &heir]);
        assert_eq!([are_served(CLIENT), are_served(FAR)], [[true; 2], [false; 2]]);
    });
}

#[test]
fn switching_replication_on_refuses_no_client_that_a_policy_admits() {
    scenario(|| {
        let lab = on(Network::Canal, "nftables").start();
        let holder = lab.serve_web("");
        admit_the_client(&lab);
        Traffic::connections(CLIENT, &BOTH).assert_unbroken(&[&holder]);

        let traffic = Traffic::connections_every(CLIENT, &BOTH, millis(50));
        lab.apply_pool("lan", &format!("{POOL}, connections: {{replicate: true}}"));
        for address in BOTH {
            lab.await_condition(
                Kind::Assignment,
                &name_of(address),
                "Replicated",
                &["False NotReplicable", "NetworkPolicy default/backend", address],
            );
        }
        traffic.assert_unbroken(&[&holder]);
    });
}

#[test]
fn an_egress_address_opens_no_way_out_that_a_policy_denies() {
    scenario(|| {
        let lab = Lab::with_pods(on(Network::Canal, "iptables"));
        lab.send_out_by("n1", "");
        pods::serve(CLIENT, CLIENT, traffic::at("::", traffic::PORT));
        let client = LAN.ips(CLIENT).map(|ip| ip.to_string());
        let source = |node: &str, to: &str| {
            traffic::ask(&selected_pod(node), to, traffic::PORT).map(|answer| answer.client)
        };
        for node in ["n1", "n2"] {
            assert_eq!(client.each_ref().map(|to| source(node, to).unwrap()), EGRESS);
        }

        lab.apply_network_policy(SELECTED_APP, Direction::Egress, &EGRESS.map(outside::address));
        for node in ["n1", "n2"] {
            for to in &client {
                until(&format!("the pod on {node} is denied {to}"), || source(node, to).is_none());
            }
            assert_eq!(EGRESS.map(|like| source(node, &outside::address(like)).unwrap()), EGRESS);
        }
    });
}
