//! Links that are slow, or that keep failing.

use holdfast_e2e::lab::neighbours::slow_cable;

use crate::prelude::*;

#[test]
fn a_slow_link_moves_an_address_only_a_few_times_and_the_suggested_timers_end_that() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("lan", POOL);
        // With pods on several nodes the agents ping each other, and a cable that keeps so many frames in
        // order delays them all alike.
        lab.set_endpoints("web", &["n1"], &[]);
        lab.api.must(service("web", &annotated("")));
        lab.settled(&[V4]);
        // A round trip passes two of these delays, and so takes up to 300 ms.
        let _cables: Vec<_> = lab.nodes.iter().map(|node| slow_cable(node, millis(150))).collect();
        let before = lab.claims();
        throughout(seconds(45), "there are few claims", || lab.claims() <= before + 5);

        let advice = found("the condition advises", || {
            Some(condition(&lab.api.assignment(V4), "Stable"))
                .filter(|said| said.starts_with("False UnstableLink"))
        });
        lab.apply_pool(
            "lan",
            &format!("{POOL}, {}", &advice[advice.find("failover: {").unwrap()..]),
        );
        until("doctor is content", || lab.api.try_kubectl("holdfast doctor", "").code == Some(0));
        let holder = lab.settled(&[V4]);
        throughout(seconds(5), "it stays", || lab.only(&holder, &[V4]));
        lab.crash(&holder);
        lab.moved(&[V4], &[&holder]);
    });
}

#[test]
fn rebalancing_waits_for_a_node_that_keeps_failing() {
    scenario(|| {
        let lab = without_proxy();
        let preferred =
            "preferredNodes: [{weight: 1, selector: {matchLabels: {kubernetes.io/hostname: n3}}}]";
        lab.apply_pool("lan", &format!("{POOL}, rebalance: true, {preferred}"));
        lab.create_service("web", &annotated(""));
        for _ in 0..2 {
            until("it is on the preferred node", || lab.settled(&[V4]) == "n3");
            LAN.drop_carrier("n3");
            lab.moved(&[V4], &["n3"]);
            LAN.mend("n3");
        }
        let holder = lab.settled(&[V4]);
        lab.await_condition(
            Kind::Assignment,
            V4,
            "Stable",
            &["False UnstableLink", "n3 has failed 2 times", "timeout: 1s"],
        );
        throughout(seconds(15), "it does not return yet", || lab.only(&holder, &[V4]));
        until("it has returned", || {
            lab.settled(&[V4]) == "n3" && condition(&lab.api.assignment(V4), "Stable").is_empty()
        });
    });
}
