//! Egress for the pods of a node that shares no link with the holder: failover, the hops and the
//! MTU of the path, and who may use the tunnel.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use holdfast_crds::egress::TUNNEL_PORT;
use holdfast_e2e::lab::cases::Cases;
use holdfast_e2e::lab::cilium::{other_pod, outside, selected_pod};
use holdfast_e2e::lab::egress::{EGRESS, SELECTOR, entries};
use holdfast_e2e::lab::egress_checks::{assert_sources_among, first_source, source};
use holdfast_e2e::lab::frames::Tap;
use holdfast_e2e::lab::judge::Member;
use holdfast_e2e::lab::net::{BEYOND, RACK};
use holdfast_e2e::lab::routers::{Make, Router, next_hops};
use socket2::{Domain, Protocol, Socket, Type};

use crate::prelude::*;

/// The node in the second rack.
const DISTANT: &str = "n3";
const IN_DMZ: [&str; 2] = ["198.19.0.51", "2001:db8:2::51"];
const ROUTED: [&str; 2] = ["198.18.0.51", "2001:db8:100::51"];
const ON_N1: &str =
    "preferredNodes: [{weight: 1, selector: {matchLabels: {kubernetes.io/hostname: n1}}}]";
const EDGE_NODES: &str = "nodeSelector: {matchExpressions: \
                          [{key: kubernetes.io/hostname, operator: In, values: [n1, n2]}]}";
/// The outside host returns every datagram that is sent to this port.
const ECHO_PORT: u16 = 83;

/// The router carries the pods' traffic between the racks, and the pods' links have its full MTU.
fn two_racks() -> Lab {
    Lab::with_pods(Setup { second_rack: &[DISTANT], ..Setup::only_pods(Network::FlannelHostGw) })
}

/// Applies a pool on the edge nodes, whose addresses select the pods of the app with its name.
fn apply_edge_pool(lab: &Lab, name: &str, [v4, v6]: [&str; 2], more: &str) {
    let pods = format!("podSelector: {{matchLabels: {{app: {name}}}}}");
    let entries =
        format!("{{name: v4, address: {v4}, {pods}}}, {{name: v6, address: '{v6}', {pods}}}");
    lab.apply_pool(name, &format!("egress: [{entries}], {EDGE_NODES}, {ON_N1}, {more}"));
}

/// Only n1 and n2 get a link to the DMZ, and the router lets nobody else reach it. The client is a
/// server there.
fn build_dmz() {
    DMZ.create();
    for host in [ROUTER, CLIENT, "n1", "n2"] {
        DMZ.plug(host);
        // A pool with gateways asks for this.
        net::sysctl(host, "ipv4/conf/eth1/rp_filter", "2");
    }
    net::nft(
        ROUTER,
        "table inet dmz {
            chain closed {
                type filter hook prerouting priority 0
                iifname != eth1 ip daddr 198.19.0.0/24 drop
                iifname != eth1 ip6 daddr 2001:db8:2::/64 drop
            }
        }",
    );
    pods::serve(CLIENT, CLIENT, traffic::at("::", traffic::PORT));
}

#[test]
fn pods_in_another_rack_leave_by_the_lan_a_dmz_and_bgp_and_fail_over_with_no_api() {
    scenario(|| {
        let lab = two_racks();
        build_dmz();
        let router = Router::of(Make::Bird).start(&lab.run, &lab.nodes[..2]);
        lab.api.apply_yaml(&router.peer("tor", EDGE_NODES));
        lab.await_condition(Kind::Peer, "tor", "Ready", &["True"]);
        for app in ["dmz", "routed"] {
            lab.start_pod(DISTANT, app, app);
            lab.await_network(app);
        }
        let [gateway4, gateway6] = DMZ.ips(ROUTER);
        apply_edge_pool(&lab, "dmz", IN_DMZ, &format!("gateways: [{gateway4}, '{gateway6}']"));
        apply_edge_pool(&lab, "routed", ROUTED, "mode: BGP");
        lab.send_out_by("n1", "");
        let all = [EGRESS, IN_DMZ, ROUTED].concat();
        for address in &all {
            lab.settled(&[address]);
            lab.move_to(&[address], "n1");
            until("n2 stands by", || lab.standbys(address) == ["n2"]);
        }

        // The pods of the other rack lie behind the default route, like the outside.
        for (from, to) in [("n1", DISTANT), ("n2", DISTANT), (DISTANT, "n2")] {
            for (server, own) in pods::own(to).iter().zip(cni::addresses_on(from, 3)) {
                let answer = found("the pod answers", || {
                    traffic::ask(&selected_pod(from), server, pods::PORT)
                });
                assert_eq!(answer.client, own);
            }
        }

        let in_dmz = DMZ.ips(CLIENT).map(|ip| ip.to_string());
        let far = EGRESS.map(outside::address);
        assert_eq!(traffic::ask(&other_pod(DISTANT), &in_dmz[0], traffic::PORT), None);
        let mut streams = Vec::new();
        for (pod, servers, addresses) in [
            (selected_pod(DISTANT).as_str(), &far, EGRESS),
            ("dmz", &in_dmz, IN_DMZ),
            ("routed", &far, ROUTED),
        ] {
            for (server, address) in servers.iter().zip(addresses) {
                let socket = traffic::udp_socket(pod, server.parse().unwrap());
                until(&format!("{pod} is seen at {address}"), || {
                    traffic::ask_on(&socket, traffic::at(server, traffic::PORT))
                        .is_some_and(|answer| answer.client == address)
                });
                let stream = Traffic::datagrams(pod, &[server], millis(20));
                streams.push(stream.expecting(move |answer| answer.client == address));
            }
        }
        lab.await_green(&all);
        outside::forget();

        lab.lose_api_server();
        lab.crash("n1");
        DMZ.cut("n1");
        for score in streams.into_iter().flat_map(Traffic::finish) {
            println!("{score}");
            assert_eq!(score.misdirected, 0, "{score:?}");
        }
        assert!(all.iter().all(|address| net::has("n2", address)));
        assert_eq!(ROUTED.map(next_hops), [["n2"], ["n2"]]);
        assert_eq!(EGRESS.map(|like| first_source(&selected_pod(DISTANT), like)), EGRESS);
        assert_eq!(ROUTED.map(|like| first_source("routed", like)), ROUTED);
        assert_sources_among(&[EGRESS, ROUTED].concat());
    });
}

#[test]
fn the_tunnel_shows_its_hops_fits_any_path_and_admits_only_nodes() {
    scenario(|| {
        let lab = two_racks();
        start_echo();
        let mut cases = Cases::of(&lab);
        cases.run(a_blocked_port_is_named_and_nothing_leaks);
        lab.send_out_by("n1", "");
        cases.run(traceroute_shows_the_pods_node_the_holder_and_the_router);
        cases.run(large_packets_pass);
        cases.run(tcp_needs_no_icmp_to_reach_the_server);
        cases.run(large_packets_pass_a_smaller_mtu_between_the_racks);
        cases.run(only_a_node_can_send_into_the_tunnel);
    });
}

fn a_blocked_port_is_named_and_nothing_leaks(lab: &Lab) {
    let rule = format!("type filter hook forward priority 0; udp dport {TUNNEL_PORT} drop");
    net::nft(ROUTER, &format!("table inet wall {{ chain through {{ {rule}; }}; }}"));
    lab.apply_pool("out", &format!("{}, {ON_N1}", entries(SELECTOR)));
    for address in EGRESS {
        let parts = ["False EgressFailing", DISTANT, &TUNNEL_PORT.to_string()];
        lab.await_condition(Kind::Assignment, &name_of(address), "Ready", &parts);
        assert_eq!(source(&selected_pod(DISTANT), address), None);
    }
    assert_sources_among(&[]);
    net::nft(ROUTER, "delete table inet wall");
    lab.await_green(&EGRESS);
}

/// The host that reports the end of a probe with this time to live, or that answers it.
fn hop(pod: &str, to: SocketAddr, ttl: u32) -> Option<IpAddr> {
    let (protocol, type_at, time_exceeded) =
        if to.is_ipv4() { (Protocol::ICMPV4, 20, 11) } else { (Protocol::ICMPV6, 0, 3) };
    let errors = net::on(pod, || Socket::new(Domain::for_address(to), Type::RAW, Some(protocol)));
    let errors = UdpSocket::from(errors.unwrap());
    let probe = traffic::udp_socket(pod, to.ip());
    traffic::set_ttl(&probe, ttl);
    if traffic::ask_on(&probe, to).is_some() {
        return Some(to.ip());
    }
    errors.set_nonblocking(true).unwrap();
    let port = probe.local_addr().unwrap().port().to_be_bytes();
    // An error quotes the probe's IP header, and then its source port.
    let port_at = type_at + 8 + if to.is_ipv4() { 20 } else { 40 };
    let mut error = [0; 256];
    while let Ok((_, from)) = errors.recv_from(&mut error) {
        if error[type_at] == time_exceeded && error[port_at..port_at + 2] == port {
            return Some(from.ip());
        }
    }
    None
}

fn traceroute_shows_the_pods_node_the_holder_and_the_router(_: &Lab) {
    let mut names = net::owners();
    names.extend(LAN.ips(ROUTER).map(|ip| (ip.to_string(), ROUTER.into())));
    names.extend(BEYOND.ips(FAR).map(|ip| (ip.to_string(), FAR.into())));
    for to in EGRESS.map(outside::server) {
        let hops = [1, 2, 3, 4].map(|ttl| {
            let what = format!("hop {ttl} towards {to} answers");
            let ip = found(&what, || hop(&selected_pod(DISTANT), to, ttl)).to_string();
            names.get(&ip).cloned().unwrap_or(ip)
        });
        assert_eq!(hops, [DISTANT, "n1", ROUTER, FAR], "towards {to}");
    }
}

fn start_echo() {
    let socket = net::on(FAR, || UdpSocket::bind(traffic::at("::", ECHO_PORT))).unwrap();
    std::thread::spawn(move || {
        let mut datagram = [0; 8192];
        while let Ok((length, peer)) = socket.recv_from(&mut datagram) {
            let _ = socket.send_to(&datagram[..length], peer);
        }
    });
}

/// Every host of the path forgets the MTUs that it has learnt.
fn forget_mtus() {
    for host in [&selected_pod(DISTANT), DISTANT, "n1", FAR] {
        net::shell(host, "ip route flush cache; ip -6 route flush cache");
    }
}

/// A new TCP connection in each family carries full segments in both directions.
#[track_caller]
fn assert_tcp_passes() {
    forget_mtus();
    for address in EGRESS {
        let server = outside::server(address);
        let mut connection = net::on(&selected_pod(DISTANT), || Member::open(server)).unwrap();
        assert_eq!(connection.answer.client, address);
        let fetched = connection.fetch(20_000);
        assert!(fetched.is_ok(), "full segments to and from {server}: {fetched:?}");
    }
}

/// Datagrams that fill the pod's link, and those that need fragments, come back from the echo.
#[track_caller]
fn assert_udp_passes() {
    for length in [1450, 4000] {
        forget_mtus();
        for far in BEYOND.ips(FAR) {
            let socket = traffic::udp_socket(&selected_pod(DISTANT), far);
            socket.set_read_timeout(Some(millis(200))).unwrap();
            until(&format!("{length} bytes come back from {far}"), || {
                socket.send_to(&vec![7; length], (far, ECHO_PORT)).is_ok()
                    && socket.recv(&mut [0; 8192]).ok() == Some(length)
            });
        }
    }
}

fn large_packets_pass(_: &Lab) {
    assert_tcp_passes();
    assert_udp_passes();
}

fn tcp_needs_no_icmp_to_reach_the_server(_: &Lab) {
    net::nft(
        FAR,
        "table inet deaf {
            chain arriving {
                type filter hook input priority 0
                icmp type destination-unreachable drop
                icmpv6 type packet-too-big drop
            }
        }",
    );
    assert_tcp_passes();
    net::nft(FAR, "delete table inet deaf");
}

fn large_packets_pass_a_smaller_mtu_between_the_racks(lab: &Lab) {
    let change_routes = |verb: &str| {
        let mut routes = String::new();
        for node in ["n1", DISTANT] {
            let uplink = lab.uplink(node);
            for ip in uplink.ips(node) {
                routes += &format!("route {verb} {ip} dev {} mtu lock 1400\n", uplink.link);
            }
        }
        net::ip(ROUTER, &routes);
    };
    change_routes("add");
    assert_tcp_passes();
    assert_udp_passes();
    change_routes("del");
}

/// The UDP payload of the tunnel packet that carries one datagram of the distant pod.
fn capture_tunnel_packet(to: SocketAddr, datagram: &[u8]) -> Vec<u8> {
    // The tunnel runs between the nodes' IPv4 addresses.
    const PORT_AT: usize = 14 + 20 + 2;
    const PAYLOAD_AT: usize = 14 + 20 + 8;
    let tap = Tap::open(DISTANT, RACK.link);
    let socket = traffic::udp_socket(&selected_pod(DISTANT), to.ip());
    let frame = found("the pod's datagram enters the tunnel", || {
        socket.send_to(datagram, to).unwrap();
        tap.frames().into_iter().find(|frame| {
            frame.ends_with(datagram) && frame[PORT_AT..PORT_AT + 2] == TUNNEL_PORT.to_be_bytes()
        })
    });
    frame[PAYLOAD_AT..].to_vec()
}

/// Gives a captured tunnel packet another datagram of the same length, with its checksum.
fn with_datagram(mut packet: Vec<u8>, datagram: &[u8], is_ipv4: bool) -> Vec<u8> {
    let data_at = packet.len() - datagram.len();
    let udp_at = data_at - 8;
    packet[data_at..].copy_from_slice(datagram);
    packet[udp_at + 6..data_at].fill(0);
    // The two addresses end the IP header, and the checksum covers them too.
    let addresses_at = udp_at - if is_ipv4 { 8 } else { 32 };
    let mut sum = 17 + 8 + datagram.len() as u32;
    for word in packet[addresses_at..].chunks(2) {
        sum += u32::from(u16::from_be_bytes([word[0], word[1]]));
    }
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    packet[udp_at + 6..data_at].copy_from_slice(&(!(sum as u16)).to_be_bytes());
    packet
}

fn only_a_node_can_send_into_the_tunnel(_: &Lab) {
    const ORIGINAL: &[u8] = b"from the pod";
    const FORGED: &[u8] = b"from a guest";
    const RESENT: &[u8] = b"from a node.";
    let send = |host: &str, ends: &[IpAddr], packet: &[u8]| {
        for &end in ends {
            traffic::udp_socket(host, end).send_to(packet, (end, TUNNEL_PORT)).unwrap();
        }
    };
    let mut ends = [LAN.ips("n1"), MANAGEMENT.ips("n1")].concat();
    ends.extend(EGRESS.map(|address| address.parse::<IpAddr>().unwrap()));
    let mut guests = vec![CLIENT.to_owned()];
    for node in ["n1", "n2", DISTANT] {
        guests.extend([selected_pod(node), other_pod(node)]);
    }
    for to in EGRESS.map(outside::server) {
        let packet = capture_tunnel_packet(to, ORIGINAL);
        let tap = Tap::open(FAR, BEYOND.link);
        for guest in &guests {
            send(guest, &ends, &with_datagram(packet.clone(), FORGED, to.is_ipv4()));
        }
        // The same packet from the node itself passes, which shows that it is well formed.
        let mut arrived = Vec::new();
        until("the node's own copy arrives", || {
            send(DISTANT, &ends[..1], &with_datagram(packet.clone(), RESENT, to.is_ipv4()));
            arrived.extend(tap.frames());
            arrived.iter().any(|frame| frame.ends_with(RESENT))
        });
        assert!(!arrived.iter().any(|frame| frame.ends_with(FORGED)), "a copy has reached {to}");
    }
}
