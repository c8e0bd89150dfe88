//! Which node gets an address.

use crate::prelude::*;

const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

fn loads(lab: &Lab) -> Vec<usize> {
    let assignments = lab.api.list(Kind::Assignment);
    let held = |node: &String| {
        assignments.iter().filter(|assignment| assignment["status"]["holder"] == *node).count()
    };
    lab.nodes.iter().map(held).collect()
}

#[test]
fn unready_and_excluded_nodes_are_passed_over_unless_the_label_leaves_none() {
    scenario(|| {
        let lab = without_proxy();
        let first = lab.serve_web("");
        let set = |node: &str, kind: &str, status: &str| {
            let patch = json!({"status": {"conditions": [{"type": kind, "status": status}]}});
            lab.api.kubectl(&format!("patch node {node} --subresource=status -p '{patch}'"));
        };
        set(&first, "Ready", "False");
        let second = lab.moved(&BOTH, &[&first]);
        // Two of three nodes that are not Ready at once would have moves held.
        lab.api.kubectl(&format!("annotate node {first} holdfast.dev/drain=true"));
        set(&first, "Ready", "True");
        set(&second, "NetworkUnavailable", "True");
        let third = lab.moved(&BOTH, &[&first, &second]);

        lab.api.kubectl(&format!("label node {third} {EXCLUDE}="));
        lab.create_service("next", "");
        lab.await_condition(
            Kind::Service,
            "next",
            "holdfast.dev/Ready",
            &["True ExcludedNodesUsed", EXCLUDE],
        );
        lab.await_condition(
            Kind::Service,
            "web",
            "holdfast.dev/Ready",
            &["True ExcludedNodesUsed"],
        );
        lab.api.kubectl(&format!("annotate node {first} holdfast.dev/drain-"));
        assert_eq!(lab.moved(&BOTH, &[&third]), first);
    });
}

#[test]
fn weights_zones_and_the_cap_decide() {
    scenario(|| {
        let lab = Setup { nodes: 5, ..Setup::bare() }.start();
        lab.api.kubectl("label node n2 n3 n4 topology.kubernetes.io/zone=a");
        lab.api.kubectl("label node n1 n5 topology.kubernetes.io/zone=b");
        let prefer = |node, weight| {
            format!(
                "{{weight: {weight}, selector: {{matchLabels: {{kubernetes.io/hostname: {node}}}}}}}"
            )
        };
        lab.apply_pool(
            "lan",
            &format!(
                "{POOL}, maxPerNode: 1, preferredNodes: [{}, {}]",
                prefer("n4", 50),
                prefer("n2", 10)
            ),
        );
        let place = |number: u8| {
            lab.create_service(&format!("s{number}"), &annotated(""));
            lab.settled(&[&lab.addresses_of(&format!("s{number}"))[0]])
        };
        assert_eq!([place(1), place(2)], ["n4", "n2"]);
        assert!(
            lab.standbys(V4).iter().all(|node| node == "n1" || node == "n5"),
            "{:?}",
            lab.standbys(V4)
        );
        for number in 3..=5 {
            place(number);
        }
        lab.create_service("extra", &annotated(""));
        lab.await_refusal("extra", &["NodesFull", "maxPerNode"]);
        assert_eq!(loads(&lab), [1; 5]);
        lab.api.kubectl("delete service s1");
        assert_eq!(lab.settled(&[&lab.addresses_of("extra")[0]]), "n4");
    });
}

#[test]
fn draining_moves_addresses_even_where_cordons_are_ignored_and_rebalancing_is_opt_in() {
    scenario(|| {
        let lab = Lab::start();
        lab.apply_pool("lan", &format!("{POOL}, ignoreCordon: true"));
        for number in 0..6 {
            lab.create_service(&format!("s{number}"), &annotated(""));
        }
        until("they are spread", || loads(&lab) == [2, 2, 2]);
        let addresses: Vec<_> = (64..70).map(|last| format!("192.0.2.{last}")).collect();
        let addresses: Vec<_> = addresses.iter().map(String::as_str).collect();
        lab.await_proxies(&addresses);
        let traffic = Traffic::to(&addresses);
        lab.api.kubectl("cordon n1");
        throughout(seconds(2), "cordoning moves nothing", || loads(&lab) == [2, 2, 2]);
        lab.api.kubectl("annotate node n1 holdfast.dev/drain=true");
        until("n1 is empty", || loads(&lab) == [0, 3, 3]);
        lab.api.kubectl("annotate node n1 holdfast.dev/drain-");
        throughout(seconds(5), "nothing moves back", || loads(&lab) == [0, 3, 3]);

        lab.apply_pool("lan", &format!("{POOL}, ignoreCordon: true, rebalance: true"));
        until("one has moved", || loads(&lab)[0] == 1);
        until("then another", || loads(&lab) == [2, 2, 2]);
        traffic.assert_flawless();
    });
}

#[test]
fn a_pool_can_switch_labels_off() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        lab.apply_pool("lan", &format!("{POOL}, nodeLabels: false"));
        until("the Node lists nothing", || {
            !lab.api.get(Kind::Node, &holder)["metadata"].to_string().contains(V4)
        });
        assert!(lab.only(&holder, &BOTH));
    });
}
