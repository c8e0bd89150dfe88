//! What is particular to kube-router's network policies, which k3s has.

use holdfast_e2e::lab::cilium::outside;
use holdfast_e2e::lab::cni::policy::Direction;
use holdfast_e2e::lab::cni::{BACKEND_APP, POD_SUBNETS};
use holdfast_e2e::lab::egress::EGRESS;

use crate::policies::await_denial;
use crate::prelude::*;

#[test]
fn the_cure_for_a_forward_policy_of_drop_lets_in_no_client_that_a_policy_denies() {
    scenario(|| {
        let lab = Lab::with_pods(on(Network::FlannelVxlan, "iptables"));
        lab.serve_web_from(&["n1"], "", "spec: {externalTrafficPolicy: Local}");
        lab.send_out_by("n1", "");
        until("the client is served", || answerer(V4).is_some());
        lab.apply_network_policy(BACKEND_APP, Direction::Ingress, &POD_SUBNETS.map(String::from));
        await_denial(&lab, CLIENT);

        for (address, iptables) in EGRESS.into_iter().zip(["iptables", "ip6tables"]) {
            lab.forward_only_by_pods_links("n1", iptables);
            net::shell("n1", &lab.await_egress_cure(address, "n1"));
            outside::await_source(&lab.nodes, address);
            lab.await_green(&[address]);
        }
        assert_eq!(BOTH.map(answerer), [None, None]);
    });
}
