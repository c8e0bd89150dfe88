//! What is particular to kube-router's network policies, which k3s has.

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

        // flannel has these two rules.
        let [from_pods, to_pods] = ["-s", "-d"]
            .map(|side| format!("iptables -A FORWARD {side} {} -j ACCEPT", POD_SUBNETS[0]));
        net::shell("n1", &format!("{from_pods}; {to_pods}; iptables -P FORWARD DROP"));
        lab.await_condition(Kind::Assignment, EGRESS[0], "Ready", &["False HostSetting", "n1"]);
        assert_eq!(answerer(V4), None);
        net::shell("n1", manual::cure(&condition(&lab.api.assignment(EGRESS[0]), "Ready")));
        known_fault(
            "the cure for a forward policy of drop weakens no NetworkPolicy",
            answerer(V4).is_none(),
        );
    });
}
