//! Egress takes all of the selected pods' traffic that leaves the cluster, by whichever way, and
//! touches nobody else's.

use std::net::SocketAddr;

use holdfast_e2e::lab::cases::Cases;
use holdfast_e2e::lab::cilium::{OTHER_APP, OUTSIDE, SELECTED_APP};
use holdfast_e2e::lab::cilium::{other_pod, outside, selected_pod};
use holdfast_e2e::lab::egress::{EGRESS, SELECTOR, entries};
use holdfast_e2e::lab::egress_checks::{Flow, first_source, holds_back_unknown_pods, source};
use holdfast_e2e::lab::net::BEYOND;

use crate::egress_pods::NODES;
use crate::prelude::*;

#[test]
fn egress_takes_every_way_out_of_the_cluster_and_touches_no_other_traffic() {
    scenario(|| {
        let lab = Lab::with_pods(on(Network::FlannelVxlan, "nftables"));
        lab.send_out_by("n1", "");
        let mut cases = Cases::of(&lab);
        cases.run(no_time_to_live_harms_a_client_or_chooses_an_address);
        cases.run(a_service_with_no_selector_leads_outside);
        cases.run(a_services_pods_leave_with_its_addresses_by_annotation);
        cases.run(a_pod_that_never_gets_an_address_cuts_no_container_off);
        cases.run(a_destination_behind_a_vpn_gets_the_address);
        cases.run(a_listed_node_gets_the_address_and_a_wide_network_takes_no_pod);
        cases.run(a_forward_policy_of_drop_admits_egress_with_the_pods_or_after_its_cure);
    });
}

fn no_time_to_live_harms_a_client_or_chooses_an_address(lab: &Lab) {
    lab.serve_web_from(&["n3"], "", "");
    lab.move_to(&BOTH, "n1");
    let ask = |from: &str, to: SocketAddr, ttl| {
        let what = format!("{to} answers {from} with a time to live of {ttl}");
        let socket = traffic::udp_socket(from, to.ip());
        traffic::set_ttl(&socket, ttl);
        found(&what, || traffic::ask_on(&socket, to)).client
    };
    for ttl in 5..=255 {
        for family in 0..2 {
            let far = outside::server(EGRESS[family]);
            ask(CLIENT, traffic::at(BOTH[family], traffic::PORT), ttl);
            assert_eq!(ask(&selected_pod("n2"), far, ttl), EGRESS[family]);
            assert_eq!(ask(&other_pod("n2"), far, ttl), LAN.ips("n2")[family].to_string());
        }
    }
}

fn a_service_with_no_selector_leads_outside(lab: &Lab) {
    pods::serve(FAR, FAR, traffic::at("::", pods::PORT));
    lab.write_slices("partner", BEYOND.ips(FAR).map(|ip| json!([{"addresses": [ip]}])));
    let spec = "spec: {type: ClusterIP, allocateLoadBalancerNodePorts: null}";
    let created = lab.api.must(service("partner", spec));
    for (cluster_ip, address) in items(&created["spec"]["clusterIPs"]).iter().zip(EGRESS) {
        for node in NODES {
            let answer = found("the Service answers", || {
                traffic::ask(&selected_pod(node), &text(cluster_ip), traffic::PORT)
            });
            assert_eq!(answer.client, address, "from {node}");
        }
    }
}

fn a_services_pods_leave_with_its_addresses_by_annotation(lab: &Lab) {
    let annotate = |value: &str| {
        let changes = format!("metadata: {{annotations: {{holdfast.dev/egress: {value}}}}}");
        lab.edit(Kind::Service, "shop", &changes);
    };
    lab.apply_pool("lan", POOL);
    lab.create_service("shop", &format!("spec: {{selector: {{app: {OTHER_APP}}}}}"));
    until("it has both addresses", || lab.api.published("shop").len() == 2);
    let addresses = lab.api.published("shop");
    annotate("'true'");
    for address in &addresses {
        for node in NODES {
            Flow::open(&other_pod(node), address).await_source(address);
            assert_eq!(first_source(&other_pod(node), address), *address);
        }
        until("the Service is still served", || answerer(address).is_some());
    }
    annotate("null");
    for node in NODES {
        for own in LAN.ips(node).map(|ip| ip.to_string()) {
            Flow::open(&other_pod(node), &own).await_source(&own);
        }
    }
}

fn a_pod_that_never_gets_an_address_cuts_no_container_off(lab: &Lab) {
    net::add_host("container");
    net::ip(
        "n2",
        "link add docker0 up type veth peer name eth0 netns container
         addr add 172.17.0.1/16 dev docker0
         addr add fd00:17::1/64 dev docker0 nodad",
    );
    net::ip(
        "container",
        "link set eth0 up
         addr add 172.17.0.2/16 dev eth0
         addr add fd00:17::2/64 dev eth0 nodad
         route add default via 172.17.0.1
         route add ::/0 via fd00:17::1",
    );
    let rule = "type nat hook postrouting priority 100; iifname docker0 masquerade";
    net::nft("n2", &format!("table inet docker {{ chain leaving {{ {rule}; }}; }}"));
    lab.schedule_pod("n2", "stuck", SELECTED_APP);
    until("the agent has heard of it", || holds_back_unknown_pods("n2"));
    for own in LAN.ips("n2").map(|ip| ip.to_string()) {
        assert_eq!(first_source("container", &own), own);
    }
    lab.delete_pod("stuck");
}

/// Joins the node to the router by a VXLAN link, and routes the outside into it. Returns the
/// node's addresses on that link.
fn start_vpn(node: &str) -> [String; 2] {
    let number = net::number(node);
    let addresses = |last| [format!("100.64.{number}.{last}"), format!("fd7a:{number}::{last}")];
    for (host, peer, last) in [(node, ROUTER, 2), (ROUTER, node, 1)] {
        let [v4, v6] = addresses(last);
        let remote = LAN.ips(peer)[0];
        net::ip(
            host,
            &format!(
                "link add vpn{number} up type vxlan id {number} remote {remote} dstport 51820
                 addr add {v4}/24 dev vpn{number}
                 addr add {v6}/64 dev vpn{number} nodad"
            ),
        );
    }
    for (network, gateway) in OUTSIDE.iter().zip(addresses(1)) {
        net::ip(node, &format!("route add {network} via {gateway}"));
    }
    addresses(2)
}

fn a_destination_behind_a_vpn_gets_the_address(lab: &Lab) {
    let on_holder = start_vpn("n1");
    let on_sender = start_vpn("n2");
    for (address, holder) in EGRESS.iter().zip(&on_holder) {
        net::ip(ROUTER, &format!("route add {address} via {holder}"));
    }
    for own in &on_sender {
        assert_eq!(first_source(&other_pod("n2"), own), *own, "the VPN carries the traffic");
    }
    for destinations in [format!("destinations: {OUTSIDE:?}"), String::new()] {
        lab.apply_pool("out", &entries(&format!("{SELECTOR}, {destinations}")));
        throughout(seconds(2), "selected pods keep the address", || {
            let keeps = |node, address| {
                source(&selected_pod(node), address).is_none_or(|seen| seen == address)
            };
            EGRESS.iter().all(|address| keeps("n1", address) && keeps("n2", address))
        });
        for address in EGRESS {
            outside::await_source(&NODES, address);
        }
    }
    net::ip("n1", "link del vpn1");
    net::ip("n2", "link del vpn2");
    net::ip(ROUTER, "link del vpn1\nlink del vpn2");
}

fn a_listed_node_gets_the_address_and_a_wide_network_takes_no_pod(lab: &Lab) {
    const PORT: u16 = 2222;
    pods::serve("n3", "n3", traffic::at("::", PORT));
    let [v4, v6] = LAN.ips("n3").map(|ip| ip.to_string());
    let listed = format!("destinations: [{v4}, '{v6}', 10.0.0.0/8, 'fd00::/8']");
    lab.apply_pool("out", &entries(&format!("{SELECTOR}, {listed}")));
    let pod = selected_pod("n2");
    for (node, address) in [v4, v6].iter().zip(EGRESS) {
        until(&format!("{node} sees the pod at {address}"), || {
            traffic::ask(&pod, node, PORT).is_some_and(|answer| answer.client == address)
        });
    }
    for (other, own) in pods::own("n3").iter().zip(cni::addresses_on("n2", 3)) {
        let answer = found("the pod answers", || traffic::ask(&pod, other, pods::PORT));
        assert_eq!(answer.client, own);
    }
    lab.send_out_by("n1", "");
}

fn a_forward_policy_of_drop_admits_egress_with_the_pods_or_after_its_cure(lab: &Lab) {
    for (family, iptables) in ["iptables", "ip6tables"].into_iter().enumerate() {
        let address = EGRESS[family];
        // flannel has these two rules.
        let admit_pods = |verb: &str| {
            let subnet = cni::POD_SUBNETS[family];
            let rule = |side| format!("{iptables} {verb} FORWARD {side} {subnet} -j ACCEPT");
            net::shell("n1", &["-s", "-d"].map(rule).join("\n"));
        };
        admit_pods("-A");
        lab.forward_only_by_pods_links("n1", iptables);
        outside::await_source(&NODES, address);

        admit_pods("-D");
        let cure = lab.await_egress_cure(address, "n1");
        assert_eq!(source(&selected_pod("n2"), address), None);
        net::shell("n1", &cure);
        lab.await_green(&[address]);
        outside::await_source(&NODES, address);
    }
}
