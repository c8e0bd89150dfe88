//! The behaviours that Kubernetes' own tests expect of any load balancer.
//!
//! They also expect a finalizer on each Service. Holdfast sets none, so that a Service can be
//! deleted while the operator is down.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{TcpStream, UdpSocket};

use crate::prelude::*;

/// The pods that answer on the port by TCP and by UDP, at both addresses.
fn answers(from: &str, port: u16) -> Vec<Option<String>> {
    let ask = |address: &str| {
        let to = traffic::at(address, port);
        [
            traffic::ask(from, address, port),
            traffic::ask_on(&traffic::udp_socket(from, to.ip()), to),
        ]
    };
    BOTH.into_iter().flat_map(ask).map(|answer| Some(answer?.node)).collect()
}

fn is_served(from: &str, port: u16) -> bool {
    answers(from, port).iter().all(Option::is_some)
}

fn is_dark(from: &str, port: u16) -> bool {
    answers(from, port).iter().all(Option::is_none)
}

/// A node sends a client one ICMP error a second, so each protocol is awaited by itself.
fn await_refusals(address: &str, port: u16) {
    let to = traffic::at(address, port);
    let is_refusal = |error: std::io::Error| error.kind() == ErrorKind::ConnectionRefused;
    // Over a veth the first error comes while the socket is still locked, so only a repeated SYN's
    // error ends the attempt.
    until(&format!("TCP to {to} is refused"), || {
        net::on(CLIENT, || TcpStream::connect_timeout(&to, seconds(8))).is_err_and(is_refusal)
    });
    until(&format!("UDP to {to} is refused"), || {
        let socket = traffic::udp_socket(CLIENT, to.ip());
        socket.set_read_timeout(Some(millis(300))).unwrap();
        socket.connect(to).and_then(|()| socket.send(b"?")).unwrap();
        socket.recv(&mut [0; 64]).is_err_and(is_refusal)
    });
}

fn ports(number: u16) -> String {
    format!("ports: [{{name: tcp, port: {number}}}, {{name: udp, protocol: UDP, port: {number}}}]")
}

#[test]
fn a_service_can_change_its_type_its_ports_and_its_node_ports() {
    scenario(|| {
        let lab = Lab::start();
        let edit = |spec: &str| lab.edit(Kind::Service, "web", &format!("spec: {{{spec}}}"));
        let node_port = || {
            let port = &lab.api.get(Kind::Service, "web")["spec"]["ports"][0]["nodePort"];
            port.as_u64().map(|port| port as u16)
        };
        let on_node = |port| traffic::ask(CLIENT, &LAN.ips("n1")[0].to_string(), port).is_some();
        lab.apply_pool("lan", POOL);
        lab.create_service("web", "spec: {type: ClusterIP, allocateLoadBalancerNodePorts: null}");
        edit("type: LoadBalancer, allocateLoadBalancerNodePorts: false");
        until("it is served with no node port", || is_served(CLIENT, 80));
        assert_eq!(node_port(), None);

        edit(&format!("allocateLoadBalancerNodePorts: true, {}", ports(81)));
        until("only the new port is served", || is_served(CLIENT, 81) && is_dark(CLIENT, 80));
        assert_eq!(lab.api.published("web"), BOTH);
        until("its node port works too", || on_node(node_port().unwrap()));

        lab.set_endpoints("web", &[], &[]);
        for address in BOTH {
            await_refusals(address, 81);
        }
        lab.serve_everywhere("web");
        until("it is served again", || is_served(CLIENT, 81));

        edit("type: NodePort");
        until("the addresses are gone", || {
            lab.api.published("web").is_empty() && lab.api.list(Kind::Assignment).is_empty()
        });
        assert!(is_dark(CLIENT, 81) && on_node(node_port().unwrap()));
        edit("type: LoadBalancer");
        until("it has them back", || is_served(CLIENT, 81));
    });
}

#[test]
fn source_ranges_apply_to_outside_clients_and_to_pods_and_can_change() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        let [one, other] = ["n1", "n2"].map(pods::host);
        let own =
            pods::own("n1").map(|ip| ipnet::IpNet::from(ip.parse::<std::net::IpAddr>().unwrap()));
        for (ranges, expected) in [
            (json!(own), [false, true, false]),
            (json!(["0.0.0.0/0", "::/0"]), [true; 3]),
            (json!(["255.0.0.0/32", "ff00::/128"]), [false; 3]),
            (Value::Null, [true; 3]),
        ] {
            lab.edit(
                Kind::Service,
                "web",
                &format!("spec: {{loadBalancerSourceRanges: {ranges}}}"),
            );
            for (client, is_admitted) in [CLIENT, &one, &other].into_iter().zip(expected) {
                until(&format!("{ranges} has its effect on {client}"), || {
                    let answered = BOTH.map(|address| {
                        let to = traffic::at(address, 80);
                        traffic::ask_on(&traffic::udp_socket(client, to.ip()), to).is_some()
                    });
                    answered == [is_admitted; 2]
                });
            }
        }
    });
}

#[test]
fn session_affinity_can_be_switched_on_and_off_under_both_policies() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web("");
        // With `Local`, only the holder's pods answer, so each node gets a second one.
        let mut endpoints = [Vec::new(), Vec::new()];
        for node in &lab.nodes {
            let name = format!("second-{node}");
            let second = lab.start_pod(node, &name, "web").map(|ip| ip.to_string());
            for (family, ip) in second.iter().enumerate() {
                pods::serve(&name, &name, traffic::at(ip, pods::PORT));
                for ip in [ip, &pods::own(node)[family]] {
                    endpoints[family].push(json!({"addresses": [ip], "nodeName": node}));
                }
            }
        }
        lab.write_slices("web", endpoints.map(Value::from));
        for policy in ["Cluster", "Local"] {
            for (affinity, sticks) in [("None", false), ("ClientIP", true), ("None", false)] {
                let spec = format!("externalTrafficPolicy: {policy}, sessionAffinity: {affinity}");
                lab.edit(Kind::Service, "web", &format!("spec: {{{spec}}}"));
                until(&format!("{spec} has its effect"), || {
                    BOTH.iter().all(|address| {
                        let ask = |_| Some(traffic::ask(CLIENT, address, 80)?.node);
                        let pods: Option<BTreeSet<_>> = (0..16).map(ask).collect();
                        pods.is_some_and(|pods| (pods.len() == 1) == sticks)
                    })
                });
            }
        }
    });
}

#[test]
fn a_udp_flow_goes_on_with_the_new_pod_when_its_pod_is_replaced() {
    scenario(|| {
        let lab = Lab::start();
        lab.serve_web_from(&["n1"], "", "");
        let flows = BOTH.map(|address| {
            let to = traffic::at(address, 80);
            (traffic::udp_socket(CLIENT, to.ip()), to)
        });
        let reach = |pod: &str| {
            let ask = |(socket, to): &(UdpSocket, _)| traffic::ask_on(socket, *to);
            until(&format!("the flows reach {pod}"), || {
                flows.iter().all(|flow| ask(flow).is_some_and(|answer| answer.node == pod))
            });
        };
        reach("n1");
        lab.set_endpoints("web", &["n2"], &[]);
        reach("n2");
        let ips = lab.start_pod("n2", "successor", "web").map(|ip| ip.to_string());
        for ip in &ips {
            pods::serve("successor", "successor", traffic::at(ip, pods::PORT));
        }
        lab.write_slices("web", ips.map(|ip| json!([{"addresses": [ip], "nodeName": "n2"}])));
        reach("successor");
    });
}

/// `services::a_local_service_follows_its_pods_and_refuses_no_connection` does this with `Local`.
#[test]
fn a_rolling_update_fails_no_connection() {
    scenario(|| {
        let lab = Lab::start();
        let holder = lab.serve_web_from(&["n1"], "", "");
        let traffic = Traffic::connections(CLIENT, &BOTH);
        for (old, new) in [("n1", "n2"), ("n2", "n3")] {
            lab.set_endpoints("web", &[new], &[old]);
            until("the new pod answers", || answers(CLIENT, 80) == vec![Some(new.into()); 4]);
            lab.set_endpoints("web", &[new], &[]);
        }
        traffic.assert_unbroken(&[&holder]);
    });
}

#[test]
fn a_local_service_keeps_sources_works_from_pods_and_with_spread_uses_every_node_with_a_pod() {
    scenario(|| {
        let lab = Setup { proxy_knows_pods: true, ..Setup::default() }.start();
        lab.serve_web_from(&["n2", "n3"], "", "spec: {externalTrafficPolicy: Local}");
        let pod = pods::host("n1");
        for (client, own) in
            [(CLIENT, LAN.ips(CLIENT).map(|ip| ip.to_string())), (&pod, pods::own("n1"))]
        {
            until(&format!("a pod sees the address of {client}"), || {
                BOTH.map(|address| Some(traffic::ask(client, address, 80)?.client))
                    == own.clone().map(Some)
            });
        }
        let used = || BTreeSet::from_iter((0..8).flat_map(|_| answers(CLIENT, 80)));
        assert_eq!(used(), [Some(lab.settled(&BOTH))].into());
        lab.apply_pool("lan", &format!("{POOL}, connections: {{spread: true}}"));
        until("both pods answer", || used() == [Some("n2".into()), Some("n3".into())].into());
    });
}
