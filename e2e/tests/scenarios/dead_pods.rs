//! While a node is silent, a Service means what it would mean without that node's pods.

use std::collections::BTreeSet;

use holdfast_e2e::lab::cases::Cases;

use crate::prelude::*;

const NODES: [&str; 3] = ["n1", "n2", "n3"];
/// The node whose pod dies. It never has an address.
const VICTIM: &str = "n3";
const SURVIVORS: [&str; 2] = ["n1", "n2"];

/// The pods that answer a dozen connections to each address. A failure counts as the pod "".
fn pods_for(from: &str, addresses: &[String]) -> Vec<String> {
    let mut pods = BTreeSet::new();
    for address in addresses.iter().cycle().take(12 * addresses.len()) {
        pods.insert(
            traffic::ask(from, address, traffic::PORT)
                .map(|answer| answer.node)
                .unwrap_or_default(),
        );
    }
    pods.into_iter().collect()
}

fn serve(lab: &Lab, name: &str, spec: &str) -> Vec<String> {
    lab.create_service(name, &format!("spec: {{{spec}}}"));
    let addresses = found("it has both addresses", || {
        Some(lab.addresses_of(name)).filter(|all| all.len() == 2)
    });
    lab.await_proxies(&[&addresses[0], &addresses[1]]);
    until("it is served", || !pods_for(FAR, &addresses).contains(&String::new()));
    addresses
}

fn await_avoided(lab: &Lab, count: f64) {
    for node in SURVIVORS {
        until(&format!("{node} avoids {count} nodes"), || {
            lab.metric(node, "holdfast_avoided_nodes") == count
        });
    }
}

/// Cuts the victim off for as long as `meanwhile` runs.
fn while_silent(lab: &Lab, meanwhile: impl FnOnce()) {
    LAN.cut(VICTIM);
    await_avoided(lab, 1.0);
    for node in SURVIVORS {
        until("the rules are in", || {
            net::try_shell(node, "nft list table ip6 holdfast-avoidance").out.contains("numgen")
        });
    }
    meanwhile();
    LAN.mend(VICTIM);
    await_avoided(lab, 0.0);
    // The other nodes may have given up asking for its MAC.
    for node in SURVIVORS {
        lab.await_network(&pods::host(node));
    }
}

fn ranges_policies_and_terminating_pods_mean_the_same(lab: &Lab) {
    let ranged =
        serve(lab, "ranged", r#"loadBalancerSourceRanges: [203.0.113.0/24, "2001:db8:3::/64"]"#);
    let local = serve(lab, "local", "externalTrafficPolicy: Local");
    let ending = serve(lab, "ending", "");
    lab.set_endpoints("ending", &[VICTIM], &["n2"]);
    until("only the ready pod is used", || pods_for(CLIENT, &ending) == [VICTIM]);
    while_silent(lab, || {
        assert_eq!(pods_for(FAR, &ranged), SURVIVORS);
        assert!(
            ranged.iter().all(|address| traffic::ask(CLIENT, address, traffic::PORT).is_none())
        );
        assert_eq!(pods_for(CLIENT, &ending), ["n2"]);
        for (address, client) in local.iter().zip(LAN.ips(CLIENT)) {
            let answer = traffic::ask(CLIENT, address, traffic::PORT).unwrap();
            assert_eq!(
                (vec![answer.node], answer.client),
                (lab.holders(address), client.to_string())
            );
        }
        for from in ["n1", "n2", &pods::host("n1")] {
            assert_eq!(pods_for(from, &local), SURVIVORS, "from {from}");
        }
        lab.await_holdfast("status", 0, &["AVOIDED", "n3 does not answer pings n1,n2"]);
        lab.await_holdfast(
            "explain ranged",
            0,
            &["avoid the pods on n3, which does not answer pings"],
        );
    });
    until("its pod is used again", || pods_for(FAR, &ranged) == NODES);
}

fn a_client_with_affinity_changes_its_pod_only_if_that_dies(lab: &Lab) {
    let addresses = serve(lab, "sticky", "sessionAffinity: ClientIP");
    let clients = Clients::add(CLIENT, 100..124);
    let before = clients.pods(&addresses);
    assert!(before.iter().any(|pod| pod == VICTIM) && before == clients.pods(&addresses));
    let mut during = Vec::new();
    while_silent(lab, || {
        during = clients.pods(&addresses);
        assert!(
            before.iter().zip(&during).all(
                |(old, new)| SURVIVORS.contains(&new.as_str()) && (old == new || old == VICTIM)
            ),
            "{before:?} {during:?}"
        );
        for node in SURVIVORS {
            lab.run.stop(node, AGENT);
            lab.run.start(node, AGENT);
            lab.await_ready(node, AGENT);
        }
        assert_eq!(clients.pods(&addresses), during);
    });
    assert_eq!(clients.pods(&addresses), during);
}

/// This one comes last, because it leaves the lab with no API.
fn with_no_api_and_after_a_restart_the_dead_pods_clients_are_reset_and_no_others(lab: &Lab) {
    let addresses = serve(lab, "web", "");
    let both = [addresses[0].as_str(), &addresses[1]];
    let mut sets =
        [FAR, &pods::host("n2")].map(|from| ConnectionSet::open(from, &both, traffic::PORT, 20));
    for node in SURVIVORS {
        until("the agent has saved the pods", || {
            std::fs::read_to_string(format!("{}/plan.json", lab.state_dir(node)))
                .unwrap()
                .contains(r#""default/web":{"addresses""#)
        });
    }
    lab.lose_api_server();
    for node in SURVIVORS {
        lab.run.stop(node, AGENT);
        lab.run.start(node, AGENT);
    }
    lab.crash(VICTIM);
    for set in &mut sets {
        let dead =
            ConnectionSet(set.0.extract_if(.., |member| member.answer.node == VICTIM).collect());
        dead.assert_reset_unasked();
        set.assert_alive();
    }
    assert_eq!(pods_for(FAR, &addresses), SURVIVORS);
}

fn avoids(setup: Setup) {
    let lab = setup.start();
    lab.api.kubectl("label node n1 n2 edge=yes");
    lab.apply_pool("lan", &format!("{POOL}, nodeSelector: {{matchLabels: {{edge: 'yes'}}}}"));
    let mut cases = Cases::of(&lab);
    cases.run(ranges_policies_and_terminating_pods_mean_the_same);
    cases.run(a_client_with_affinity_changes_its_pod_only_if_that_dies);
    cases.run(with_no_api_and_after_a_restart_the_dead_pods_clients_are_reset_and_no_others);
}

#[test]
fn a_silent_nodes_pods_are_avoided_with_iptables_over_routed_pods() {
    scenario(|| avoids(on(Network::Calico, "iptables")));
}

#[test]
fn a_silent_nodes_pods_are_avoided_with_nftables_over_an_overlay() {
    scenario(|| avoids(on(Network::FlannelVxlan, "nftables")));
}
