//! Nodes, pools and neighbouring controllers that are not as Holdfast would like them.

use crate::prelude::*;

#[test]
fn a_pool_that_cannot_work_is_not_ready_and_says_the_true_cause() {
    scenario(|| {
        let lab = without_proxy();
        net::ip("n1", "link add wg0 up type vxlan id 9 dstport 9\nlink set wg0 arp off");
        net::ip(
            "n1",
            "link add br0 up type bridge\nlink add eno9 master br0 up type veth peer name veth9",
        );
        let cidr = text(&lab.api.list(Kind::ServiceCidr)[0]["spec"]["cidrs"][0]);
        let in_cidr = format!("addresses: [{}/28]", cidr.split_once('/').unwrap().0);
        for (fields, parts) in [
            (
                "addresses: [198.18.0.0/28], interface: wg0",
                &["NoLink", "wg0 carries no ARP", "mode: None"][..],
            ),
            (
                "addresses: [198.18.0.0/28], interface: eno9",
                &["NoLink", "eno9 is a port of br0", "use br0"],
            ),
            (&in_cidr, &["InvalidEntry", "cluster IPs"]),
            (
                "addresses: [192.0.2.64/27], nodeSelector: {matchLabels: {edge: 'yes'}}",
                &["NoEligibleNode", "nodeSelector"],
            ),
        ] {
            lab.apply_pool("lan", fields);
            lab.await_condition(Kind::Pool, "lan", "Ready", &[&["False"], parts].concat());
        }
        lab.api.kubectl("label node n2 edge=yes");
        lab.await_condition(Kind::Pool, "lan", "Ready", &["True"]);
    });
}

#[test]
fn an_address_does_not_become_the_source_of_a_node_with_only_link_local_ipv6() {
    scenario(|| {
        let lab = Setup { nodes: 2, holdfast: false, ..Setup::bare() }.start();
        for node in &lab.nodes {
            net::ip(
                node,
                "addr flush to 2001:db8::/32 dev eth0\naddr flush to 2001:db8::/32 dev mgmt0",
            );
            net::ip(node, "route replace 2001:db8::/64 dev eth0");
        }
        lab.start_holdfast();
        lab.apply_pool("lan", POOL);
        lab.create_service("web", &format!("spec: {{{ONLY_V6}}}"));
        let mut gone = String::new();
        for _ in 0..2 {
            let holder = found("a node serves it", || {
                let stored = lab.api.assignment(V6);
                let holder = text(&stored["status"]["holder"]);
                (condition(&stored, "Ready").starts_with("True") && holder != gone)
                    .then_some(holder)
            });
            net::shell(CLIENT, &format!("ping -c1 -W2 {V6}"));
            let route = net::ip(&holder, &format!("route get {}", LAN.ips(CLIENT)[1]));
            assert!(!route.contains(V6), "{route}");
            if gone.is_empty() {
                lab.crash(&holder);
            }
            gone = holder;
        }
    });
}

#[test]
fn a_local_service_that_shares_an_address_is_not_ready_without_a_pod_on_the_holder() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("lan", POOL);
        for (name, port) in [("web", 80), ("mail", 25)] {
            lab.set_endpoints(name, &["n1"], &[]);
            let spec = format!(
                "{ONLY_V4}, externalTrafficPolicy: Local, selector: {{app: both}}, ports: [{{name: tcp, port: {port}}}]"
            );
            lab.api.must(service(
                name,
                &format!(
                    "metadata: {{annotations: {{holdfast.dev/sharing-key: k}}}}, spec: {{{spec}}}"
                ),
            ));
            assert_eq!(lab.addresses_of(name), [V4]);
        }
        lab.set_endpoints("mail", &["n2"], &[]);
        let parts = ["False NoEndpoint", "n1 has no endpoint"];
        lab.await_condition(Kind::Service, "mail", "holdfast.dev/Ready", &parts);
        lab.await_condition(Kind::Service, "web", "holdfast.dev/Ready", &["True"]);
        lab.set_endpoints("web", &["n2"], &[]);
        lab.await_condition(Kind::Service, "mail", "holdfast.dev/Ready", &["True"]);
    });
}

#[test]
fn services_that_wait_for_the_agents_are_spread_although_those_start_one_by_one() {
    scenario(|| {
        let lab = Setup { holdfast: false, ..Setup::bare() }.start();
        lab.apply_pool("lan", POOL);
        for number in 0..12 {
            lab.create_service(&format!("s{number}"), &annotated(""));
        }
        lab.run.start("n1", OPERATOR);
        lab.await_refusal("s11", &[]);
        for node in &lab.nodes {
            lab.run.start(node, AGENT);
            until("its agent has reported", || !lab.api.get(Kind::Report, node).is_null());
            std::thread::sleep(millis(700));
        }
        until("all are placed", || {
            lab.plans().iter().filter(|(holder, _)| !holder.is_empty()).count() == 12
        });
        let held = |node| lab.plans().iter().filter(|(holder, _)| holder == node).count();
        assert_eq!(Vec::from_iter(lab.nodes.iter().map(held)), [4, 4, 4]);
    });
}

#[test]
fn a_controller_that_undoes_holdfasts_writes_causes_no_write_loop() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("lan", POOL);
        lab.create_service("web", &annotated(""));
        let holder = lab.settled(&[V4]);
        lab.take_requests();
        let start = std::time::Instant::now();
        while start.elapsed() < seconds(8) {
            lab.edit(
                Kind::Service,
                "web",
                "metadata: {annotations: {holdfast.dev/last-addresses: null}}",
            );
            lab.edit(
                Kind::Node,
                &holder,
                "metadata: {annotations: {holdfast.dev/addresses: null}}",
            );
            std::thread::sleep(millis(100));
        }
        let requests = lab.take_requests();
        for resource in ["services", "nodes"] {
            let is_one = |request: &&Request| {
                request.writes() && request.resource == resource && request.code == 200
            };
            let writes = requests.iter().filter(is_one).count();
            assert!((1..=8).contains(&writes), "{writes} writes of {resource}");
        }
        // News does not wait for the pause.
        lab.crash(&holder);
        let next = lab.moved(&[V4], &[&holder]);
        assert_eq!(lab.api.labelled(V4), [next]);
    });
}
