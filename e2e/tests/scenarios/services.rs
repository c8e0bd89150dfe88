//! What a Service can ask for, and what it cannot have.

use holdfast_e2e::lab::pods;

use crate::prelude::*;

#[test]
fn a_local_service_follows_its_pods_and_refuses_no_connection() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        lab.set_endpoints("web", &["n1"], &[]);
        lab.edit(Kind::Service, "web", "spec: {externalTrafficPolicy: Local}");
        until("the pod sees the client's own address", || {
            let seen = BOTH.map(|address| traffic::ask(CLIENT, address, 80).map(|answer| answer.client));
            lab.settled(&BOTH) == "n1" && seen == LAN.ips(CLIENT).map(|ip| Some(ip.to_string()))
        });
        until("no other node stands by", || BOTH.iter().all(|address| lab.standbys(address).is_empty()));

        let traffic = Traffic::connections(CLIENT, &BOTH);
        for (old, new) in [("n1", "n2"), ("n2", "n3")] {
            lab.set_endpoints("web", &[old, new], &[]);
            lab.set_endpoints("web", &[new], &[old]);
            assert_eq!(lab.moved(&BOTH, &[old]), new);
            traffic.await_answers();
            lab.set_endpoints("web", &[new], &[]);
        }
        traffic.assert_accepted_by(&["n1", "n2", "n3"]);

        lab.set_endpoints("web", &["n2", "n3"], &[]);
        until("the node with a pod stands by", || lab.standbys(V6) == ["n2"]);
        lab.edit(Kind::Service, "web", "spec: {externalTrafficPolicy: Cluster, ipFamilyPolicy: SingleStack}");
        until("the edit has taken effect", || {
            lab.standbys(V4).len() == 2 && lab.api.published("web") == [V4] && lab.holders(V6).is_empty()
        });
        lab.serve_everywhere("web");
        lab.edit(Kind::Service, "web", "metadata: {annotations: {holdfast.dev/addresses: 192.0.2.80}}");
        until("it has the new address only", || answerer("192.0.2.80").is_some() && lab.holders(V4).is_empty());
    });
}

#[test]
fn services_share_an_address_by_key_unless_ports_or_namespaces_forbid_it() {
    scenario(|| {
        let lab = Lab::start();
        lab.apply_pool("lan", POOL);
        lab.api.kubectl("create namespace other");
        let sharer = |protocol: &str, port: u16| {
            let ports = format!("[{{name: {}, protocol: {protocol}, port: {port}}}]", protocol.to_lowercase());
            format!("metadata: {{annotations: {{holdfast.dev/sharing-key: dns}}}}, spec: {{ports: {ports}}}")
        };
        for (name, protocol) in [("tcp", "TCP"), ("udp", "UDP"), ("sctp", "SCTP")] {
            lab.create_service(name, &sharer(protocol, 80));
            assert_eq!(lab.addresses_of(name), BOTH);
        }
        let holder = lab.settled(&BOTH);
        Traffic::to(&BOTH).assert_served_by(&[&holder]);
        Traffic::connections(CLIENT, &BOTH).assert_served_by(&[&holder]);
        until("SCTP is let through", || net::shell(&holder, "nft list set inet holdfast open4").contains("sctp . 80"));

        lab.create_service("clash", &sharer("TCP", 80));
        lab.await_refusal("clash", &["PortClash", "80/TCP", "default/tcp"]);
        lab.api.kubectl("delete service clash");
        lab.create_service("other/guest", &sharer("TCP", 81).replace("dns", "dns, holdfast.dev/addresses: 192.0.2.64"));
        lab.await_refusal("other/guest", &["AddressTaken", "shareAcrossNamespaces"]);
        lab.apply_pool("lan", &format!("{POOL}, shareAcrossNamespaces: true"));
        assert_eq!(lab.addresses_of("other/guest"), BOTH);

        for name in ["tcp", "udp", "sctp", "other/guest"] {
            lab.edit(Kind::Service, name, "metadata: {annotations: {holdfast.dev/sharing-key: renamed}}");
            throughout(millis(500), "renaming the key renumbers nothing", || lab.api.published("udp") == BOTH);
        }
        lab.edit(Kind::Service, "sctp", "metadata: {annotations: {holdfast.dev/sharing-key: null}}");
        until("one that stops sharing gets its own", || lab.api.published("sctp") == ["192.0.2.65", "2001:db8::101"]);

        lab.api.kubectl("delete service tcp");
        until("the others keep it", || traffic::ask(CLIENT, V6, 81).is_some() && answerer(V6).is_none());
        assert_eq!(lab.settled(&BOTH), holder);
    });
}

#[test]
fn pools_choose_their_users() {
    scenario(|| {
        let lab = without_proxy();
        lab.api.kubectl("create namespace team");
        let team = "namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: team}}";
        lab.api.apply(
            &[
                pool("a-last", "addresses: [198.18.0.255-198.18.1.5], interface: eth0, skipZeroAnd255: true"),
                pool("first", "addresses: [192.0.2.100], priority: 10"),
                pool("team", &format!("addresses: [192.0.2.110-192.0.2.119], priority: 1, order: Descending, {team}")),
                pool("gold", "addresses: [192.0.2.120/30], priority: 0, serviceSelector: {matchLabels: {tier: gold}}"),
                pool("manual", "addresses: [192.0.2.130], priority: 0, autoAssign: false"),
            ]
            .concat(),
        );
        lab.api.kubectl("wait --for=condition=Ready vippool --all");
        for (name, changes, expected) in [
            ("one", annotated(""), "192.0.2.100"),
            ("two", annotated(""), "198.18.1.1"),
            ("team/own", annotated(""), "192.0.2.119"),
            ("gold", format!("metadata: {{labels: {{tier: gold}}}}, spec: {{{ONLY_V4}}}"), "192.0.2.120"),
            ("manual", annotated("holdfast.dev/pool: manual"), "192.0.2.130"),
        ] {
            lab.create_service(name, &changes);
            assert_eq!(lab.addresses_of(name), [expected], "{name}");
        }
    });
}

#[test]
fn no_annotation_or_status_obtains_an_address_that_is_not_the_services_to_have() {
    scenario(|| {
        let lab = without_proxy();
        lab.serve_web("egress: [{name: out, address: 192.0.2.70}], controlPlane: {addresses: [192.0.2.71]}");
        lab.apply_pool("private", "addresses: [192.0.2.200], serviceSelector: {matchLabels: {tier: gold}}");
        for (number, (address, reason)) in [
            ("192.0.2.70", "AddressTaken"),
            ("192.0.2.71", "AddressTaken"),
            (V4, "AddressTaken"),
            ("192.0.2.200", "NotAdmitted"),
        ]
        .into_iter()
        .enumerate()
        {
            let name = format!("thief{number}");
            lab.create_service(
                &name,
                &annotated(&format!("holdfast.dev/addresses: {address}, holdfast.dev/sharing-key: any")),
            );
            lab.await_refusal(&name, &[reason]);
            let forged = json!({"status": {"loadBalancer": {"ingress": [{"ip": address}]}}});
            lab.api.kubectl(&format!("patch service {name} --subresource=status --type=merge -p '{forged}'"));
            until("the forged status is cleared", || lab.api.published(&name).is_empty());
            assert!(!lab.api.assignment(address).to_string().contains("thief"));
        }
        assert_eq!(lab.api.published("web"), BOTH);
    });
}

#[test]
fn the_annotations_of_kube_vip_and_metallb_are_honoured() {
    scenario(|| {
        let lab = Setup { proxy: None, dmz: true, ..Setup::default() }.start();
        lab.apply_pool("lan", POOL);
        lab.apply_pool("spare", "addresses: [192.0.2.200/30], autoAssign: false");
        lab.create_service("ignored", &annotated("kube-vip.io/ignore: 'true'"));
        let on_port = |port: u16, annotations: &str| {
            annotated(annotations).replace(ONLY_V4, &format!("{ONLY_V4}, ports: [{{port: {port}}}]"))
        };
        for (name, changes, expected) in [
            ("a", on_port(1, "kube-vip.io/loadbalancerIPs: 192.0.2.80"), "192.0.2.80"),
            ("b", on_port(2, "kube-vip.io/loadbalancerIPs: 192.0.2.80"), "192.0.2.80"),
            (
                "c",
                annotated("metallb.io/loadBalancerIPs: 192.0.2.81, metallb.universe.tf/loadBalancerIPs: 192.0.2.82"),
                "192.0.2.81",
            ),
            (
                "d",
                on_port(1, "metallb.universe.tf/address-pool: spare, metallb.universe.tf/allow-shared-ip: k"),
                "192.0.2.200",
            ),
            ("e", on_port(2, "metallb.io/address-pool: spare, metallb.io/allow-shared-ip: k"), "192.0.2.200"),
            ("f", annotated("kube-vip.io/serviceInterface: eth1"), V4),
        ] {
            lab.create_service(name, &changes);
            assert_eq!(lab.addresses_of(name), [expected], "{name}");
        }
        assert_eq!(lab.api.assignment(V4)["status"]["interface"], "eth1");
        assert!(lab.api.published("ignored").is_empty());
        for node in ["n2", "n3"] {
            lab.move_to(&["192.0.2.80"], node);
            until("vipHost names the holder", || {
                lab.api.get(Kind::Service, "a")["metadata"]["annotations"]["kube-vip.io/vipHost"] == node
            });
        }
    });
}

fn only_declared_ports_pass(proxy: &'static str) {
    let lab = Setup { proxy: Some(proxy), ..Setup::default() }.start();
    for node in &lab.nodes {
        pods::serve(node, "sshd", traffic::at("::", 22));
    }
    lab.create_service(
        "other",
        "spec: {type: NodePort, allocateLoadBalancerNodePorts: null, ports: [{name: tcp, port: 80, nodePort: 30080}]}",
    );
    let holder = lab.serve_web("egress: [{name: out, address: 192.0.2.51}]");
    lab.settled(&["192.0.2.51"]);
    until("the node port works at the node's own address", || {
        traffic::ask(CLIENT, &LAN.ips(&holder)[0].to_string(), 30080).is_some()
    });
    let is_open = |from: &str, address: &str, port| traffic::ask(from, address, port).is_some();
    for address in BOTH {
        for from in [CLIENT, &holder] {
            assert_eq!(
                [80, 22, 30080].map(|port| is_open(from, address, port)),
                [true, false, false],
                "{address} from {from}"
            );
        }
        net::shell(CLIENT, &format!("ping -c1 -W2 {address}"));
    }
    assert!(!is_open(CLIENT, "192.0.2.51", 22));
    let standby = &lab.standbys(V4)[0];
    assert!(
        net::shell(standby, "nft list set inet holdfast guarded4").contains(V4),
        "the filter is there before the address"
    );

    net::nft(&holder, "delete table inet holdfast");
    until("the filter is back", || !is_open(CLIENT, V6, 22));
    lab.apply_pool("lan", &format!("{POOL}, filter: false"));
    until("the pool has switched it off", || BOTH.iter().all(|address| is_open(CLIENT, address, 22)));
}

#[test]
fn only_declared_ports_pass_beside_kube_proxy_in_nftables_mode() {
    scenario(|| only_declared_ports_pass("nftables"));
}

#[test]
fn only_declared_ports_pass_beside_kube_proxy_in_iptables_mode() {
    scenario(|| only_declared_ports_pass("iptables"));
}
