//! A pool, a Service, a client, and labels that follow the address.

use holdfast_e2e::lab::{sandbox::WORK, tools};

use crate::prelude::*;

#[test]
fn a_service_is_served_and_moves_with_its_labels_when_the_holder_dies() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        assert_eq!(lab.addresses_of("web"), BOTH);
        assert_eq!(BOTH.map(answerer), [Some(holder.clone()), Some(holder.clone())]);
        let list = |node: &str| {
            text(
                &lab.api.get(Kind::Node, node)["metadata"]["annotations"]["holdfast.dev/addresses"],
            )
        };
        assert_eq!(list(&holder), BOTH.join(","));
        assert_eq!(lab.standbys(V4).len(), 2);
        assert_eq!(BOTH.map(|address| net::device_of(&holder, address).unwrap()), ["lo", "lo"]);

        let traffic = Traffic::to(&BOTH);
        lab.crash(&holder);
        let heir = lab.moved(&BOTH, &[&holder]);
        traffic.assert_served_by(&[&holder, &heir]);
        assert_eq!([list(&holder), list(&heir)], [String::new(), BOTH.join(",")]);
        lab.give_up_pod("web", &holder);
        assert_eq!(traffic::ask(FAR, V6, 80).unwrap().entry(), heir);
        until("Events tell of it", || {
            ["web", V4]
                .map(|name| lab.api.events(name))
                .iter()
                .all(|told| told.contains("Allocated") && told.contains("StandIn"))
        });
    });
}

#[test]
fn kubectl_shows_explains_and_waits() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        lab.api.kubectl(&format!("wait --for=condition=Ready vippool/lan vipassignment/{V4}"));
        let words = |arguments: &str| {
            lab.api.kubectl(arguments).split_whitespace().collect::<Vec<_>>().join(" ")
        };
        until("the pool counts its addresses", || {
            words("get vp").starts_with("NAME USED FREE READY REASON AGE lan 2 286 True")
        });
        let row = format!(
            "NAME ADDRESS PURPOSE OWNER HOLDER READY AGE {V4} {V4} Service default/web {holder} True"
        );
        assert!(words("get vip").starts_with(&row), "{}", words("get vip"));
        until("the schema is published", || {
            lab.api
                .try_kubectl("explain vippool.spec.failover.timeout", "")
                .out
                .contains("Silence after which")
        });
    });
}

#[test]
fn a_service_gets_the_families_address_pool_and_class_that_it_asks_for() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("lan", POOL);
        lab.apply_pool("spare", "addresses: [192.0.2.200-192.0.2.210]");
        for (name, changes, expected) in [
            ("six", format!("spec: {{{ONLY_V6}}}"), &[V6][..]),
            ("both", "spec: {ipFamilies: [IPv6, IPv4]}".into(), &["2001:db8::101", V4]),
            (
                "asks",
                "metadata: {annotations: {holdfast.dev/addresses: '2001:DB8::1f0, 192.0.2.90'}}"
                    .into(),
                &["192.0.2.90", "2001:db8::1f0"],
            ),
            ("pooled", annotated("holdfast.dev/pool: spare"), &["192.0.2.200"]),
            (
                "field",
                format!("spec: {{{ONLY_V4}, loadBalancerIP: 192.0.2.205}}"),
                &["192.0.2.205"],
            ),
            (
                "classy",
                format!("spec: {{{ONLY_V4}, loadBalancerClass: holdfast.dev/vip}}"),
                &["192.0.2.65"],
            ),
        ] {
            lab.create_service(
                &format!("foreign-{name}"),
                "spec: {loadBalancerClass: example.org/other}",
            );
            lab.create_service(name, &changes);
            assert_eq!(lab.addresses_of(name), expected, "{name}");
            lab.settled(expected);
            assert_eq!(
                lab.api.get(Kind::Service, &format!("foreign-{name}"))["status"],
                json!({"loadBalancer": {}})
            );
        }

        lab.edit(
            Kind::Service,
            "both",
            "spec: {type: ClusterIP, allocateLoadBalancerNodePorts: null}",
        );
        until("its status and its addresses are gone", || {
            lab.api.get(Kind::Service, "both")["status"] == json!({"loadBalancer": {}})
                && lab.api.assignment(V4).is_null()
                && lab.holders(V4).is_empty()
                && lab.api.labelled(V4).is_empty()
        });
    });
}

#[test]
fn services_with_no_class_can_be_left_to_another_load_balancer() {
    scenario(|| {
        let operator_arguments = &["--classless=false", "--extra-class=kube-vip.io/kube-vip-class"];
        let lab = Setup { operator_arguments, ..Setup::bare() }.start();
        lab.apply_pool("lan", POOL);
        lab.create_service("plain", "");
        lab.create_service("theirs", "spec: {loadBalancerClass: kube-vip.io/kube-vip-class}");
        assert_eq!(lab.addresses_of("theirs"), BOTH);
        assert!(lab.api.published("plain").is_empty());
    });
}

#[test]
fn nothing_is_renumbered_by_restarts_or_by_editing_or_deleting_the_pool() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web("");
        let traffic = Traffic::to(&BOTH);
        lab.apply_pool("lan", r#"addresses: [192.0.2.200, "2001:db8::200"]"#);
        until("the edit is seen", || {
            lab.api.get(Kind::Pool, "lan")["status"]["conditions"][0]["observedGeneration"] == 2
        });
        lab.create_service("next", "");
        assert_eq!(lab.addresses_of("next"), ["192.0.2.200", "2001:db8::200"]);
        lab.api.kubectl("delete vippool lan");
        for node in lab.operators().iter() {
            lab.run.stop(node, OPERATOR);
        }
        lab.start_holdfast();
        lab.create_service("late", "");
        lab.await_refusal("late", &["NoPool", "apply a VipPool"]);
        assert_eq!(lab.api.published("web"), BOTH);
        traffic.assert_unbroken(&[&holder]);

        lab.crash(&holder);
        lab.moved(&BOTH, &[&holder]);
    });
}

#[test]
fn a_service_that_names_a_pool_is_renumbered_only_by_naming_another() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("a", "addresses: [192.0.2.64, 192.0.2.70]");
        lab.create_service("web", &annotated("holdfast.dev/pool: a"));
        assert_eq!(lab.addresses_of("web"), [V4]);
        lab.api.apply(
            &(pool("a", "addresses: [192.0.2.70]")
                + &pool("b", "addresses: [192.0.2.64]")
                + &pool("c", "addresses: [192.0.2.80]")),
        );
        until("the address is in the other pool", || lab.api.assignment(V4)["spec"]["pool"] == "b");
        throughout(seconds(2), "the Service keeps it", || lab.api.published("web") == [V4]);
        lab.edit(Kind::Service, "web", &annotated("holdfast.dev/pool: c"));
        until("it has an address of that pool", || lab.api.published("web") == ["192.0.2.80"]);
    });
}

#[test]
fn addresses_spread_evenly_and_their_labels_are_written_in_batches() {
    scenario(|| {
        let lab = Setup { nodes: 4, ..Setup::bare() }.start();
        net::ip("n4", "addr flush dev eth0");
        until("n4 has no link on the subnet", || {
            !lab.api.get(Kind::Report, "n4")["spec"].to_string().contains("192.0.2.")
        });
        for number in 0..60 {
            lab.create_service(&format!("s{number}"), "");
        }
        lab.take_requests();
        lab.apply_pool("lan", r#"addresses: [192.0.2.64/26, "2001:db8::100/120"]"#);
        let listed = |node: &Value| {
            let labels = node["metadata"]["labels"]
                .as_object()
                .unwrap()
                .keys()
                .filter(|key| key.starts_with("has-ip."));
            (
                labels.count(),
                text(&node["metadata"]["annotations"]["holdfast.dev/addresses"])
                    .split_terminator(',')
                    .count(),
            )
        };
        until("three nodes list 40 each", || {
            lab.api.list(Kind::Node).iter().map(listed).eq([(40, 40), (40, 40), (40, 40), (0, 0)])
        });
        for assignment in lab.api.list(Kind::Assignment) {
            let mut planned = [
                vec![assignment["spec"]["holder"].clone()],
                items(&assignment["spec"]["standbys"]),
            ]
            .concat();
            planned.sort_by_key(text);
            assert_eq!(planned, ["n1", "n2", "n3"]);
        }
        let node_writes = lab
            .take_requests()
            .iter()
            .filter(|request| request.writes() && request.resource == "nodes")
            .count();
        assert!(node_writes < 120, "{node_writes} writes for 120 labels");
    });
}

#[test]
fn the_other_replica_allocates_when_the_leader_dies() {
    scenario(|| {
        let lab = without_proxy();
        let leader = lab.leader();
        let leading = |node: &String| {
            lab.monitor(node, OPERATOR, "/metrics").unwrap().contains("\nholdfast_leader 1")
        };
        until("it knows that it leads", || leading(&leader));
        assert_eq!(
            lab.operators().iter().filter(|node| leading(node)).collect::<Vec<_>>(),
            [&leader]
        );
        lab.run.kill(&leader, OPERATOR);
        lab.serve_web("");
        assert_ne!(lab.leader(), leader);
    });
}

#[test]
fn an_ipv6_address_is_never_the_one_that_kubeadm_or_the_kernel_would_choose() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        let own = LAN.ips(&holder)[1].to_string();
        net::ip(&holder, "route del default");
        let config = tools::write(
            "init.json",
            r#"{"apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "kubernetesVersion": "v1.34.0"}"#,
        );
        let migrate = format!(
            "cd {WORK}; kubeadm config migrate --old-config {config} | grep advertiseAddress"
        );
        assert_eq!(net::shell(&holder, &migrate).trim(), format!("advertiseAddress: {own}"));
        assert!(net::ip(&holder, "route get 2001:db8::101").contains(&format!("src {own}")));

        // On the link, where other tools put it, the address is chosen even though it is
        // deprecated.
        net::ip(&holder, "addr add 2001:db8::999/128 dev eth0 nodad preferred_lft 0");
        assert_eq!(net::shell(&holder, &migrate).trim(), "advertiseAddress: 2001:db8::999");
    });
}
