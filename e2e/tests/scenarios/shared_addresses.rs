//! Services on the control plane's address, and on the only node's own.

use crate::prelude::*;

fn asking_for(addresses: &[&str], spec: &str) -> String {
    format!(
        "metadata: {{annotations: {{holdfast.dev/addresses: '{}'}}}}, spec: {{{spec}}}",
        addresses.join(",")
    )
}

#[test]
fn a_service_shares_the_control_planes_address_on_other_ports() {
    scenario(|| {
        let lab = Setup { nodes: 2, control_plane: true, ..Setup::default() }.start();
        let apply = |shares: bool| {
            lab.apply_pool(
                "api",
                &format!("controlPlane: {{addresses: {API_VIPS:?}, shareWithServices: {shares}}}"),
            );
        };
        let api_answers =
            || API_VIPS.iter().all(|vip| lab.is_ready_at(CLIENT, traffic::at(vip, API_PORT)));
        let web_answers = || API_VIPS.map(|vip| answerer(vip).is_some());
        apply(false);
        lab.create_service("web", &asking_for(&API_VIPS, ""));
        lab.await_refusal("web", &["AddressTaken", "shareWithServices"]);

        apply(true);
        until("both are served", || web_answers() == [true; 2] && api_answers());
        assert_eq!(lab.api.published("web"), API_VIPS);
        lab.create_service("api", &asking_for(&API_VIPS, "ports: [{port: 6443}]"));
        lab.create_service("twin", &asking_for(&API_VIPS, ""));
        lab.await_refusal("api", &["PortClash", "belongs to the control plane"]);
        lab.await_refusal("twin", &["PortClash", "default/web"]);

        let next = lab.other_than(&[&lab.settled(&API_VIPS[..1])]);
        lab.move_to(&API_VIPS[..1], &next);
        until("the Service has moved with it", || {
            answerer(API_VIPS[0]) == Some(next.clone()) && api_answers()
        });
        lab.api.kubectl("delete service web");
        assert_eq!(lab.addresses_of("twin"), API_VIPS);
        lab.edit(Kind::Service, "twin", "spec: {ports: [{port: 6443}]}");
        until("it has lost the address, and its port is closed", || {
            lab.api.published("twin").is_empty() && web_answers() == [false; 2] && api_answers()
        });
        assert_eq!(
            lab.api.assignment(API_VIPS[0])["spec"]["settings"]["ports"],
            json!([{"port": 6443, "protocol": "TCP"}])
        );
    });
}

#[test]
fn on_one_node_a_pool_may_be_the_nodes_own_address_and_nothing_is_filtered() {
    scenario(|| {
        let lab = Setup { nodes: 1, ..Setup::default() }.start();
        let own = LAN.ips("n1").map(|ip| ip.to_string());
        for address in &own {
            pods::serve("n1", "sshd", traffic::at(address, 22));
        }
        let all_answer = || {
            own.iter().all(|address| {
                answerer(address).is_some() && traffic::ask(CLIENT, address, 22).is_some()
            })
        };
        let before = net::addresses("n1");
        lab.apply_pool("lan", "addresses: [192.0.2.0/31, '2001:db8::1:0/127']");
        lab.create_service("web", "");
        lab.await_refusal("web", &["PoolExhausted"]);

        lab.apply_pool("lan", &format!("addresses: {own:?}"));
        assert_eq!(lab.addresses_of("web"), own);
        until("the Service and the node's own programs answer", all_answer);
        lab.await_condition(
            Kind::Assignment,
            &own[0],
            "Ready",
            &["True Unannounced", "a node's own address"],
        );
        lab.create_service(
            "kubelet",
            &asking_for(&[&own[0]], &format!("{ONLY_V4}, ports: [{{port: 10250}}]")),
        );
        lab.await_refusal("kubelet", &["PortClash", "the node's own"]);
        lab.api.kubectl("delete service kubelet");
        let ntp = net::on("n1", || std::net::UdpSocket::bind("[::]:123")).unwrap();
        let sharing = "holdfast.dev/sharing-key: node, holdfast.dev/addresses";
        lab.edit(Kind::Service, "web", "metadata: {annotations: {holdfast.dev/sharing-key: node}}");
        for (name, port) in [("ssh", "{port: 22}"), ("ntp", "{port: 123, protocol: UDP}")] {
            let changes = asking_for(&[&own[0]], &format!("{ONLY_V4}, ports: [{port}]"));
            lab.create_service(name, &changes.replace("holdfast.dev/addresses", sharing));
            lab.await_refusal(name, &["PortClash", "the node's own"]);
        }
        drop(ntp);
        until("a port that is closed again is free", || lab.api.published("ntp") == own[..1]);

        lab.register("n2");
        throughout(seconds(2), "a second node changes nothing", || {
            lab.api.published("web") == own && all_answer()
        });
        lab.api.kubectl("delete service web ssh ntp");
        until("the assignments are gone", || lab.api.list(Kind::Assignment).is_empty());
        assert_eq!(net::addresses("n1"), before);
    });
}
