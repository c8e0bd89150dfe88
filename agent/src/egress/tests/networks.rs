//! What lies inside the cluster, and what the node reports of its firewall.

use super::*;

fn is_inside(rules: &EgressRules, address: &str) -> bool {
    rules.layout.cluster.inside.iter().any(|net| net.contains(&ip(address)))
}

#[test]
fn the_cluster_is_its_nodes_and_the_pod_networks_that_the_api_lists() {
    let mut egress = with_selected_pod(paying());
    for (kind, spec) in [
        (Kind::CalicoPool, json!({"cidr": "10.48.0.0/16"})),
        (Kind::CalicoPool, json!({"cidr": "10.49.0.0/16", "disabled": true})),
        (Kind::CiliumNode, json!({"ipam": {"podCIDRs": ["10.50.1.0/24"]}})),
    ] {
        let object = from_value(json!({"metadata": {"name": spec.to_string()}, "spec": spec}));
        egress.observe_networks(kind, Change::Applied(object.unwrap()));
    }
    egress.observe_pods(Change::Applied(pod("b", "web", Some("10.60.0.7"))));
    let rules = poll(&mut egress).unwrap();
    for address in
        ["192.0.2.1", "192.0.2.2", "10.244.2.9", "10.48.3.4", "10.50.1.1", "10.60.0.7", "224.0.0.1"]
    {
        assert!(is_inside(&rules, address), "{address}");
    }
    for address in ["192.0.2.250", "10.244.4.9", "10.49.0.1", "10.60.0.8", "203.0.113.9"] {
        assert!(!is_inside(&rules, address), "{address}");
    }
}

#[test]
fn the_control_planes_address_is_inside() {
    let mut egress = with_selected_pod(paying());
    assert!(!is_inside(&poll(&mut egress).unwrap(), "192.0.2.64"));
    on_node(&mut egress, Time::ZERO, |bench| {
        bench.env.control_plane.insert("n2".into(), vec!["192.0.2.64".parse().unwrap()]);
        bench.tell(Event::Network);
        bench.poll();
    });
    assert!(is_inside(egress.rules.as_ref().unwrap(), "192.0.2.64"));
}

#[test]
fn a_listed_destination_counts_inside_the_cluster_unless_it_is_wider() {
    let listed = ["192.0.2.2/32", "10.244.2.0/25", "10.0.0.0/8"];
    let rules = poll(&mut with_selected_pod(json!({"destinations": listed}))).unwrap();
    assert_eq!(json!(rules.layout.rules[0].traffic.listed_inside), json!(listed[..2]));
}

#[test]
fn a_firewall_is_reported_once_it_has_dropped_two_trials_in_a_row() {
    for (results, is_reported) in [
        (&[false][..], false),
        (&[false, false], true),
        (&[false, true, false], false),
        (&[false, false, true], false),
    ] {
        let mut egress = with_selected_pod(paying());
        poll(&mut egress);
        for &passed in results {
            let finding = Finding::Tried([(Address(ip(FIRST)), passed)].into());
            on_node(&mut egress, Time::ZERO, |bench| bench.input(Input::Egress(finding)));
        }
        let findings = on_node(&mut egress, Time::ZERO, Bench::report).findings;
        assert_eq!(
            findings.iter().any(|finding| finding.blocks_traffic),
            is_reported,
            "{results:?}"
        );
    }
}

#[test]
fn a_trial_is_a_packet_that_the_entry_takes() {
    for (selection, expected) in [
        (json!({}), Some("128.0.0.1:443")),
        (json!({"excludedDestinations": ["128.0.0.0/8"]}), Some("64.0.0.1:443")),
        (
            json!({"destinations": ["203.0.113.9/32"], "ports": [{"port": 25}]}),
            Some("203.0.113.9:25"),
        ),
        (json!({"destinations": ["10.244.2.0/24"]}), None),
    ] {
        let mut rules = poll(&mut with_selected_pod(selection.clone())).unwrap();
        assert!(trials::choose(&rules).is_empty(), "only the nodes of the plan try");
        rules.layout.rules[0].is_served = true;
        let trial = trials::choose(&rules).into_keys().next();
        assert_eq!(
            trial.map(|trial| trial.destination.to_string()).as_deref(),
            expected,
            "{selection}"
        );
    }
}
