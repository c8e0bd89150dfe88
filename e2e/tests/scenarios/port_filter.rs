//! Only a Service's own pods can be reached through its address.

use holdfast_e2e::lab::cni::HostPort;

use crate::prelude::*;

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
    until("the pool has switched it off", || {
        BOTH.iter().all(|address| is_open(CLIENT, address, 22))
    });
}

#[test]
fn only_declared_ports_pass_beside_kube_proxy_in_nftables_mode() {
    scenario(|| only_declared_ports_pass("nftables"));
}

#[test]
fn only_declared_ports_pass_beside_kube_proxy_in_iptables_mode() {
    scenario(|| only_declared_ports_pass("iptables"));
}

/// RKE2's ingress controller has `hostPort: 80` on every node.
#[test]
fn a_host_ports_pod_cannot_be_reached_through_the_address() {
    scenario(|| {
        let lab = on(Network::Canal, "iptables").start();
        let holder = lab.serve_web("");
        let ips = lab.start_pod(&holder, "ingress", "ingress").map(|ip| ip.to_string());
        pods::serve("ingress", "ingress", traffic::at("::", pods::PORT));
        lab.await_network("ingress");
        HostPort {
            node: &holder,
            pod: "ingress",
            ips: &ips,
            container_port: pods::PORT,
            host_ip: "",
        }
        .add();
        let server =
            |from: &str, address: &str| traffic::ask(from, address, 80).map(|answer| answer.node);
        for own in LAN.ips(&holder) {
            until("the host port works", || {
                server(CLIENT, &own.to_string()).as_deref() == Some("ingress")
            });
        }

        // The plugin appends its rule, so kube-proxy's comes first for the clients that the Service
        // takes.
        Traffic::connections(CLIENT, &BOTH).assert_unbroken(&[&holder]);
        let [v4, v6] = net::BEYOND.ips(FAR);
        lab.edit(
            Kind::Service,
            "web",
            &format!("spec: {{loadBalancerSourceRanges: [{v4}/32, '{v6}/128']}}"),
        );
        for address in BOTH {
            until("the Service denies the client", || {
                !server(CLIENT, address).is_some_and(|name| net::is_node(&name))
            });
            assert!(server(FAR, address).is_some_and(|name| net::is_node(&name)));
            until("the client reaches no hostPort pod", || server(CLIENT, address).is_none());
            assert!(server(FAR, address).is_some_and(|name| net::is_node(&name)));
        }
        lab.set_endpoints("web", &[], &[]);
        for address in BOTH {
            until("the Service has no pod", || {
                !server(FAR, address).is_some_and(|name| net::is_node(&name))
            });
            until("that leads to no hostPort pod", || server(FAR, address).is_none());
        }
        lab.serve_everywhere("web");
        for address in BOTH {
            until("the Service has pods again", || {
                server(FAR, address).is_some_and(|name| net::is_node(&name))
            });
            assert_eq!(server(CLIENT, address), None);
        }
        for own in LAN.ips(&holder) {
            assert_eq!(server(CLIENT, &own.to_string()).as_deref(), Some("ingress"));
        }
        assert_eq!(condition(&lab.api.assignment(V4), "PortsFree"), "");
    });
}
