//! Selected pods leave with an egress address, with no help from the CNI.

use std::collections::BTreeSet;

use holdfast_e2e::lab::cilium::{OTHER_APP, SELECTED_APP, other_pod, outside, selected_pod};
use holdfast_e2e::lab::egress::{EGRESS, SELECTOR, entries};
use holdfast_e2e::lab::egress_checks::{holds_back_unknown_pods, leftovers, source};
use holdfast_e2e::lab::judge::Member;

use crate::prelude::*;

pub const NODES: [&str; 3] = ["n1", "n2", "n3"];

pub fn connections(nodes: &[&str]) -> ConnectionSet {
    let far = EGRESS.map(outside::address);
    ConnectionSet(
        nodes
            .iter()
            .flat_map(|node| {
                ConnectionSet::open(&selected_pod(node), &[&far[0], &far[1]], traffic::PORT, 2).0
            })
            .collect(),
    )
}

fn streams(nodes: &[&str]) -> Vec<Traffic> {
    nodes
        .iter()
        .flat_map(|node| EGRESS.map(|address| outside::stream(node, address, millis(10))))
        .collect()
}

#[track_caller]
fn assert_no_other_source() {
    assert_eq!(outside::sources_of_selected_pods(), BTreeSet::from(EGRESS.map(String::from)));
}

pub fn move_both(lab: &Lab, node: &str) {
    for address in EGRESS {
        lab.move_to(&[address], node);
    }
}

fn pods_leave_with_the_address_through_every_fault(proxy: &'static str, network: Network) {
    let lab = Lab::with_pods(on(network, proxy));
    lab.serve_web_from(&["n3"], "", "");
    let cluster_ip = text(&lab.api.get(Kind::Service, "web")["spec"]["clusterIP"]);
    pods::serve("n3", "n3", traffic::at("::", 2222));
    let inside = || {
        let [pod, node] = [pods::own("n3"), LAN.ips("n3").map(|ip| ip.to_string())];
        let targets = [
            (&pod[0], pods::PORT),
            (&pod[1], pods::PORT),
            (&node[0], 2222),
            (&node[1], 2222),
            (&cluster_ip, 80),
            (&V4.into(), 80),
        ];
        ["n1", "n2"].map(|node| {
            targets.map(|(to, port)| traffic::ask(&selected_pod(node), to, port).expect(to))
        })
    };
    let before = inside();
    lab.send_out_by("n1", "");
    assert_eq!(inside(), before, "traffic to pods, nodes and Services is untouched");
    for node in NODES {
        assert_eq!(
            EGRESS.map(|like| outside::source_of_other_pod(node, like).unwrap()),
            LAN.ips(node).map(|ip| ip.to_string())
        );
    }
    until("the status counts them", || {
        EGRESS.iter().all(|address| lab.api.assignment(address)["status"]["selectedPods"] == 3)
    });
    lab.await_holdfast("doctor", 0, &[]);
    let mut large =
        net::on(&selected_pod("n2"), || Member::open(outside::server(EGRESS[0]))).unwrap();
    large.fetch(20_000).unwrap();
    for far in EGRESS.map(outside::address) {
        // The first IPv6 reply is too big for the tunnel, and the second for the pod's link. Both
        // errors have to find their way back.
        let ping = format!("ping -c 1 -W 0.5 -s 3000 {far}");
        until("a large ping is answered", || {
            net::try_shell(&selected_pod("n2"), &ping).code == Some(0)
        });
    }

    // Another host of the LAN uses the holder as its router.
    net::ip(CLIENT, &format!("route add 203.0.113.0/24 via {}", EGRESS[0]));
    assert_ne!(
        traffic::ask(CLIENT, &outside::address(EGRESS[0]), 81)
            .map(|answer| answer.client)
            .as_deref(),
        Some(EGRESS[0])
    );

    outside::forget();
    let streams = streams(&["n1", "n2"]);
    let mut old = connections(&NODES);
    let busy = connections(&NODES).keep_busy();
    move_both(&lab, "n2");
    old.assert_alive();
    let mut newer = connections(&NODES);
    for node in NODES {
        assert!(
            net::shell(node, "nft list ruleset").contains("holdfast-egress"),
            "an administrator can list the rules"
        );
    }
    move_both(&lab, "n3");
    old.assert_alive();
    newer.assert_alive();
    busy.assert_alive();
    streams.iter().for_each(Traffic::await_answers);

    lab.lose_api_server();
    for node in NODES {
        lab.run.kill(node, AGENT);
        streams.iter().for_each(Traffic::await_answers);
        lab.run.start(node, AGENT);
    }
    // A network manager does this when it starts.
    assert!(net::shell("n1", "ip rule show protocol 72").contains("lookup"));
    net::shell("n1", "ip rule flush protocol 72; ip -6 rule flush protocol 72");
    for node in NODES {
        until("it serves again", || lab.monitor(node, AGENT, "/healthz").is_some());
    }
    old.assert_alive();
    lab.crash("n3");
    streams.iter().for_each(Traffic::await_answers);
    for address in EGRESS {
        outside::await_source(&["n1", "n2"], address);
    }
    assert_no_other_source();
    for score in streams.into_iter().flat_map(Traffic::finish) {
        println!("{score}");
        assert_eq!(score.misdirected, 0, "{score:?}");
    }
}

#[test]
fn over_an_overlay_pods_leave_with_the_address_through_every_fault() {
    scenario(|| pods_leave_with_the_address_through_every_fault("nftables", Network::FlannelVxlan));
}

#[test]
fn over_routed_links_pods_leave_with_the_address_through_every_fault() {
    scenario(|| pods_leave_with_the_address_through_every_fault("iptables", Network::Calico));
}

#[test]
fn a_new_pod_never_leaves_with_another_source_a_reused_ip_inherits_nothing_and_replicated_connections_survive()
 {
    scenario(|| {
        let lab = Lab::with_pods(on(Network::Canal, "nftables"));
        lab.send_out_by("n1", "connections: {replicate: true}");
        outside::forget();
        let mut new_pods = Vec::new();
        for node in ["n1", "n2"] {
            let name = format!("new-{node}");
            lab.schedule_pod(node, &name, SELECTED_APP);
            until("the agent has heard of it", || holds_back_unknown_pods(node));
            // kubelet reports a pod's IP only after it has started its containers.
            let ips = lab.wire_pod(node, &name);
            assert_eq!(EGRESS.map(|like| source(&name, like)), [None, None]);
            assert!(outside::source_of_other_pod(node, EGRESS[0]).is_some());
            lab.report_pod(node, &name, &ips);
            for address in EGRESS {
                until("it leaves with the address", || {
                    source(&name, address).as_deref() == Some(address)
                });
            }
            new_pods.push((node, name, ips));
        }
        assert_no_other_source();
        for (node, name, ips) in new_pods {
            let socket = traffic::udp_socket(&name, EGRESS[0].parse().unwrap());
            let is_seen_at = |source: &str| {
                traffic::ask_on(&socket, outside::server(EGRESS[0]))
                    .is_some_and(|answer| answer.client == source)
            };
            until("its flow has the address", || is_seen_at(EGRESS[0]));
            lab.api.kubectl(&format!("delete pod {name} --force"));
            lab.schedule_pod(node, &name, OTHER_APP);
            lab.report_pod(node, &name, &ips[..1]);
            until("the same flow has the node's address", || {
                is_seen_at(&LAN.ips(node)[0].to_string())
            });
        }

        let mut idle = connections(&["n2", "n3"]);
        let busy = connections(&["n2", "n3"]).keep_busy();
        lab.await_copies(&EGRESS, 16);
        lab.crash("n1");
        idle.assert_alive();
        busy.assert_alive();
    });
}

#[test]
fn entries_and_kube_vips_annotations_choose_traffic_in_a_stated_order_and_leave_nothing_behind() {
    scenario(|| {
        let lab = Lab::with_pods(on(Network::Calico, "nftables"));
        let pod = selected_pod("n2");
        let far = outside::address(EGRESS[0]);
        let own = LAN.ips("n2")[0].to_string();
        pods::serve(CLIENT, CLIENT, traffic::at("::", 80));
        let client = LAN.ips(CLIENT)[0].to_string();
        let await_sources = |pod: &str, expected: [&str; 3]| {
            until(&format!("{pod} is seen at {expected:?}"), || {
                [(&far, 80), (&far, 81), (&client, 80)].map(|(to, port)| {
                    traffic::ask(pod, to, port).map(|answer| answer.client).unwrap_or_default()
                }) == expected
            });
        };
        let narrow = format!(
            "{{name: a, address: 192.0.2.52, {SELECTOR}, destinations: [203.0.113.0/24], ports: [{{port: 80}}]}}"
        );
        let wide = |more: &str| {
            format!(
                "{{name: b, address: {}, namespaceSelector: {{matchLabels: {{team: pay}}}}, {more}}}",
                EGRESS[0]
            )
        };
        lab.apply_pool("out", &format!("egress: [{narrow}, {}]", wide("")));
        await_sources(&pod, ["192.0.2.52", &own, &own]);
        lab.await_condition(
            Kind::Assignment,
            EGRESS[0],
            "InUse",
            &["False Unused", "correct the selectors"],
        );
        lab.api.kubectl("label namespace default team=pay");
        await_sources(&pod, ["192.0.2.52", EGRESS[0], EGRESS[0]]);
        lab.await_condition(
            Kind::Assignment,
            EGRESS[0],
            "Enforced",
            &["False Overlap", "192.0.2.52"],
        );
        lab.await_holdfast(
            &format!("explain pod/{pod}"),
            3,
            &[
                "leaves with 192.0.2.52, 192.0.2.51",
                "to 203.0.113.0/24 on 80/TCP",
                "unless 192.0.2.52",
            ],
        );
        lab.await_holdfast(
            &format!("explain pod/{}", other_pod("n2")),
            3,
            &["leaves with 192.0.2.51.", "no: its podSelector"],
        );

        lab.apply_pool(
            "out",
            &format!("egress: [{}]", wide(&format!("excludedDestinations: [{client}]"))),
        );
        await_sources(&pod, [EGRESS[0], EGRESS[0], &own]);
        lab.apply_pool("out", &format!("egress: [{}]", wide("destinations: [example.org]")));
        lab.await_condition(Kind::Pool, "out", "Ready", &["False InvalidEntry", "example.org"]);
        // An entry whose destinations cannot be read selects them all.
        await_sources(&pod, [EGRESS[0]; 3]);
        let refused = lab
            .api
            .try_kubectl("apply -f -", &pool("bad", &entries("destinations: [203.0.113.0/24]")));
        assert!(
            refused.errors.contains("need a namespaceSelector or a podSelector"),
            "{refused:?}"
        );

        lab.apply_pool("out", POOL);
        let annotations = r#"kube-vip.io/egress: "true", kube-vip.io/egress-destination-ports: "tcp:80", kube-vip.io/egress-denied-networks: 192.0.2.0/24"#;
        lab.create_service(
            "web",
            &format!("metadata: {{annotations: {{{annotations}}}}}, spec: {{selector: {{app: {SELECTED_APP}}}}}"),
        );
        await_sources(&pod, [V4, &own, &own]);
        outside::await_tcp_source(&NODES, V4);
        lab.await_proxies(&[V4]);
        assert!(answerer(V4).is_some());
        lab.api.kubectl("annotate service web kube-vip.io/egress-");
        await_sources(&pod, [&own, &own, &own]);
        for node in NODES {
            until("no rule, route or link is left", || leftovers(node).is_empty());
        }
    });
}

#[test]
fn an_agent_that_hears_at_once_that_the_only_entry_has_gone_and_another_has_come_selects_its_pods()
{
    scenario(|| {
        let lab = Lab::with_pods(on(Network::Calico, "nftables"));
        lab.send_out_by("n1", "");
        lab.run.freeze("n3", AGENT);
        lab.apply_pool("out", POOL);
        until("the addresses are released", || {
            EGRESS.iter().all(|address| lab.holders(address).is_empty())
        });
        lab.apply_pool(
            "out",
            &format!("egress: [{{name: next, address: 192.0.2.52, {SELECTOR}}}]"),
        );
        until("the next one is planned", || {
            !lab.api.assignment("192.0.2.52")["spec"]["holder"].is_null()
        });
        lab.run.thaw("n3", AGENT);
        outside::await_source(&NODES, "192.0.2.52");
    });
}

#[test]
fn an_entry_is_not_called_enforced_while_the_agents_may_not_list_pods() {
    scenario(|| {
        let lab = Lab::with_pods(on(Network::Calico, "nftables"));
        let role: Value =
            serde_json::from_str(&lab.api.kubectl("get clusterrole holdfast-agent -o json"))
                .unwrap();
        let set_rules = |rules: Value| {
            lab.api.kubectl(&format!(
                "patch clusterrole holdfast-agent -p '{}'",
                json!({"rules": rules})
            ));
        };
        set_rules(
            items(&role["rules"])
                .iter()
                .filter(|rule| rule["resources"][0] != "pods")
                .cloned()
                .collect(),
        );
        lab.apply_pool("out", &entries(SELECTOR));
        lab.await_condition(Kind::Assignment, EGRESS[0], "Ready", &["True"]);
        let warns =
            || condition(&lab.api.assignment(EGRESS[0]), "Enforced").contains("may list pods");
        until("the condition names the permission", warns);
        throughout(seconds(2), "the condition stays", warns);
        set_rules(role["rules"].clone());
        outside::await_source(&NODES, EGRESS[0]);
        until("the condition has gone", || !warns());
    });
}
