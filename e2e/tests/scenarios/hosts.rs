//! Nodes whose kernels and firewalls are set up as users' are. `make test-kernels` has what this
//! kernel may lack.

use std::process::Stdio;

use crate::prelude::*;

const DMZ_VIPS: [&str; 2] = ["198.19.0.64", "2001:db8:2::100"];

/// Waits for a condition that names a setting of the node, and returns the command in it.
fn await_cure(lab: &Lab, address: &str, kind: &str, node: &str, cause: &str) -> String {
    lab.await_condition(
        Kind::Assignment,
        &name_of(address),
        kind,
        &["False HostSetting", &format!("on {node}"), cause],
    );
    manual::cure(&condition(&lab.api.assignment(address), kind)).into()
}

fn await_no_finding(lab: &Lab, address: &str) {
    until("no setting is in the way", || {
        condition(&lab.api.assignment(address), "HostsReady").is_empty()
    });
}

/// What kube-proxy does in IPVS mode with `strictARP`, apart from forwarding.
fn imitate_ipvs(node: &str) {
    net::ip(
        node,
        &format!(
            "link add kube-ipvs0 arp off type bridge\naddr add {V4} dev kube-ipvs0\naddr add {V6} dev kube-ipvs0"
        ),
    );
    net::sysctl(node, "ipv4/conf/all/arp_ignore", "1");
}

#[test]
fn beside_ipvs_a_restart_moves_nothing_and_a_dead_agent_is_replaced() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        let has_own_copy = |node: &str| {
            let addresses = net::addresses(node);
            BOTH.map(|vip| addresses.contains(&(vip.parse().unwrap(), "lo".into())))
        };
        let reject_new =
            format!("ct state new ip daddr {V4} reject; ct state new ip6 daddr {V6} reject;");
        for node in &lab.nodes {
            imitate_ipvs(node);
            net::nft(
                node,
                &format!(
                    "table inet ipvs {{ chain in {{ type filter hook input priority 0; {reject_new} }}; }}"
                ),
            );
        }
        let others_have_none =
            || lab.nodes.iter().all(|node| *node == holder || has_own_copy(node) == [false; 2]);
        throughout(seconds(2), "nothing moves", others_have_none);

        // The pings that began before kube-proxy's rule are still let through by it. After this,
        // none is.
        net::shell(&holder, "conntrack -F");
        lab.run.stop(&holder, AGENT);
        throughout(seconds(3), "no other node takes them", others_have_none);
        lab.run.start(&holder, AGENT);
        throughout(seconds(2), "no other node takes them", others_have_none);

        net::nft(&holder, "delete table inet ipvs");
        let standbys = lab.standbys(V4);
        let mut lapsed_apart = false;
        lab.run.kill(&holder, AGENT);
        let heir = closely(PATIENCE, "a standby has them", || {
            let taken =
                lab.nodes.iter().any(|node| *node != holder && has_own_copy(node) != [false; 2]);
            let left = has_own_copy(&holder);
            assert!(!taken || left != [true; 2], "two nodes have them");
            lapsed_apart |= left[0] != left[1];
            standbys.iter().find(|node| has_own_copy(node) == [true; 2]).cloned()
        });
        // Now and then the kernel's timers for the two families are 2 s apart, and either standby
        // may miss a single address first.
        assert!(heir == standbys[0] || lapsed_apart, "{heir} has not waited for its turn");

        net::sysctl(&heir, "ipv4/conf/all/arp_ignore", "0");
        until("the plan has followed", || lab.api.assignment(V4)["spec"]["holder"] == heir);
        net::shell(&heir, &await_cure(&lab, V4, "HostsReady", &heir, "strictARP"));
        await_no_finding(&lab, V4);
    });
}

#[test]
fn behind_a_firewall_that_drops_forwarded_packets_every_connection_to_the_api_succeeds() {
    scenario(|| {
        let lab = Setup { control_plane: true, ..Setup::bare() }.start();
        let vip = API_VIPS[0];
        lab.apply_pool("api", &format!("controlPlane: {{addresses: [{vip}], loadBalance: true}}"));
        let holder = lab.settled(&[vip]);
        let backends = || items(&lab.api.assignment(vip)["status"]["backends"]).len();
        let all_succeed = || (0..6).all(|_| lab.is_ready_at(CLIENT, traffic::at(vip, API_PORT)));
        for (mistake, cause) in [
            ("iptables -P FORWARD DROP", "chain FORWARD in table filter"),
            (
                "nft 'table inet wall { chain through { type filter hook forward priority 0; policy drop; }; }'",
                "table wall",
            ),
            ("sysctl -w net.ipv4.ip_forward=0", "forwarding is off"),
        ] {
            net::shell(&holder, mistake);
            let cure = await_cure(&lab, vip, "HostsReady", &holder, cause);
            until("only its own server is used", || backends() == 1);
            assert!(all_succeed(), "after {mistake}");
            net::shell(&holder, &cure);
            await_no_finding(&lab, vip);
            until("all three are used again", || {
                backends() == 3
                    && net::shell(&holder, "nft list ruleset").matches("dnat ip to").count() == 3
            });
            assert!(all_succeed(), "after {cure}");
        }
    });
}

#[test]
fn api_servers_that_listen_only_on_their_nodes_addresses_get_the_address_too() {
    scenario(|| {
        let lab = Setup { nodes: 2, control_plane: true, bound: true, ..Setup::bare() }.wire();
        let vip = API_VIPS[0];
        let is_served = || lab.is_ready_at(CLIENT, traffic::at(vip, API_PORT));
        lab.start_api_servers();
        for node in &lab.nodes {
            lab.start_static_pod(node, "");
        }
        until("a static pod serves it", is_served);

        lab.install();
        lab.apply_pool("api", &format!("controlPlane: {{addresses: [{vip}]}}"));
        let holder = lab.settled(&[vip]);
        for node in &lab.nodes {
            lab.run.kill(node, STATIC_POD);
            net::try_shell(node, "nft delete table inet holdfast-bootstrap");
        }
        until("the agent serves it", is_served);
        lab.run.kill(&holder, API_SERVER);
        until("another node serves it", || !net::has(&holder, vip) && is_served());
    });
}

#[test]
fn each_reverse_path_filter_that_drops_a_pools_traffic_is_named_and_its_cure_works() {
    scenario(|| {
        let lab = Setup { dmz: true, ..Setup::default() }.start();
        // A macvlan stands for a VLAN, which this kernel may lack.
        for node in &lab.nodes {
            net::ip(node, "addr flush dev eth1\nlink add eth1.100 link eth1 type macvlan");
            DMZ.configure(node, "eth1.100");
        }
        let [v4, v6] = DMZ_VIPS;
        let [router4, router6] = DMZ.ips(ROUTER);
        lab.apply_pool(
            "dmz",
            &format!(
                "addresses: [{v4}, '{v6}'], interface: eth1.100, gateways: [{router4}, '{router6}']"
            ),
        );
        lab.create_service("dmz", "");
        lab.await_proxies(&DMZ_VIPS);
        let holder = lab.settled(&DMZ_VIPS);
        let is_served = |address| traffic::ask(FAR, address, 80).is_some();
        let mend = |address, cause, cure_by: &dyn Fn(&str)| {
            let cure = await_cure(&lab, address, "Ready", &holder, cause);
            assert!(!is_served(address), "with {cause}");
            cure_by(&cure);
            await_no_finding(&lab, address);
            until("it is served", || is_served(address) && lab.agreed(address).is_some());
        };
        let run = |cure: &str| drop(net::shell(&holder, cure));

        net::sysctl(&holder, "ipv4/conf/all/rp_filter", "1");
        mend(v4, "rp_filter=1", &run);

        let strict = "icmpv6 type nd-neighbor-solicit accept; meta nfproto ipv6 fib saddr . mark . iif oif missing drop";
        net::nft(
            &holder,
            &format!(
                "table inet firewalld {{ chain filter_PREROUTING {{ type filter hook prerouting priority 10; {strict}; }}; }}"
            ),
        );
        mend(v6, "IPv6_rpfilter", &|_| drop(net::nft(&holder, "flush table inet firewalld")));

        // The links are set up as on a VLAN that is there only for the pool.
        for node in &lab.nodes {
            net::ip(node, "addr flush dev eth1.100 scope global");
        }
        mend(v4, "has no IPv4 address there", &run);
        for node in &lab.nodes {
            net::ip(node, "addr flush dev eth1.100");
        }
        throughout(seconds(5), "no ping is said to be blocked", || {
            condition(&lab.api.assignment(v4), "Protected").is_empty()
        });
        DMZ.cut(&holder);
        lab.moved(&[v4], &[&holder]);
        until("it is served", || is_served(v4));
    });
}

#[test]
fn on_a_link_where_no_node_has_an_address_the_label_follows_a_takeover() {
    scenario(|| {
        let lab = Setup { dmz: true, holdfast: false, ..Setup::bare() }.start();
        // A veth with no address would be taken for a pod's.
        for node in &lab.nodes {
            net::ip(node, "addr flush dev eth1\nlink add eth1.100 link eth1 up type macvlan");
        }
        lab.start_holdfast();
        let address = DMZ_VIPS[0];
        lab.apply_pool("dmz", &format!("addresses: [{address}], interface: eth1.100"));
        lab.create_service("dmz", "spec: {ipFamilyPolicy: SingleStack, ipFamilies: [IPv4]}");
        let holder = lab.settled(&[address]);
        until("it has two standbys", || lab.standbys(address).len() == 2);
        // By then both have heard the holder. The holder keeps the API, and so goes on reporting
        // that it serves.
        throughout(seconds(2), "it stays", || lab.only(&holder, &[address]));
        DMZ.cut(&holder);
        lab.moved(&[address], &[&holder]);
    });
}

#[test]
fn a_pool_outside_the_nodes_subnets_needs_no_interface_whatever_their_links_are_called() {
    scenario(|| {
        let lab = Lab::start();
        let routed = ["198.18.7.1", "2001:db8:7::1"];
        for (node, name) in [("n2", "enp3s0"), ("n3", "eno1")] {
            net::ip(
                node,
                &format!("link set eth0 down\nlink set eth0 name {name}\naddr flush dev {name}"),
            );
            LAN.configure(node, name);
            LAN.route(node);
            lab.restore_pod_routes(node);
        }
        net::ip(ROUTER, "route add 198.18.7.0/24 dev eth0\nroute add 2001:db8:7::/64 dev eth0");
        lab.apply_pool("routed", &format!("addresses: {routed:?}"));
        lab.create_service("web", "");
        lab.await_proxies(&routed);
        lab.await_condition(Kind::Pool, "routed", "Ready", &["True", "link of the default route"]);
        let serve_from = |node: &str, link: &str| {
            until("the node is in the plan", || {
                lab.settled(&routed) == node || lab.standbys(routed[1]).contains(&node.into())
            });
            lab.move_to(&routed, node);
            lab.await_condition(
                Kind::Assignment,
                routed[0],
                "Ready",
                &[&format!("True Serving: {node} serves it on {link}")],
            );
            until("it answers", || {
                routed.iter().all(|address| traffic::ask(FAR, address, 80).is_some())
            });
        };
        for (node, link) in [("n1", "eth0"), ("n2", "enp3s0"), ("n3", "eno1")] {
            serve_from(node, &format!("{link}, the link of its default route"));
            net::ip(node, &format!("link property add dev {link} altname the-uplink-to-the-core"));
        }
        lab.apply_pool(
            "routed",
            &format!("addresses: {routed:?}, interface: the-uplink-to-the-core"),
        );
        until("the plan has the name", || {
            lab.api.assignment(routed[0])["spec"]["settings"]["interface"]
                == "the-uplink-to-the-core"
        });
        serve_from("n2", "enp3s0");

        // The static pod goes by the same rule.
        let mut pod = lab.confined("n1", STATIC_POD);
        pod.args(["bootstrap", "--address=198.18.7.40", "--state-dir", &lab.state_dir("n1")]);
        let forward = format!(
            "ip daddr 127.0.0.1 tcp dport {API_PORT} dnat to {}",
            MANAGEMENT.ips(API_HOST)[0]
        );
        let chains = format!(
            "chain out {{ type nat hook output priority 0; {forward}; }}; chain post {{ type nat hook postrouting priority 0; ip saddr 127.0.0.1 oif mgmt0 masquerade; }}"
        );
        net::sysctl("n1", "ipv4/conf/all/route_localnet", "1");
        net::nft("n1", &format!("table ip own-api {{ {chains}; }}"));
        lab.run.launch("n1", STATIC_POD, pod);
        until("the static pod answers", || {
            net::try_shell(FAR, "ping -c 1 -W 1 198.18.7.40").code == Some(0)
        });
    });
}

#[test]
fn ipv4_keeps_its_failover_on_nodes_with_ipv6_off_or_with_no_arp_filter() {
    scenario(|| {
        let lab = without_proxy();
        for node in ["n1", "n2"] {
            net::sysctl(node, "ipv6/conf/all/disable_ipv6", "1");
            until("it is reported", || {
                lab.api.get(Kind::Report, node)["spec"]["links"][0]["ipv6Disabled"] == true
            });
        }
        // A table that another process owns is refused as it would be with no `arp` family.
        let mut owner = net::on("n3", || {
            tools::command("nft")
                .arg("-i")
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .spawn()
                .unwrap()
        });
        std::io::Write::write_all(
            owner.stdin.as_mut().unwrap(),
            b"add table arp holdfast { flags owner; }\n",
        )
        .unwrap();
        until("the table is there", || {
            net::shell("n3", "nft list tables").contains("arp holdfast")
        });

        assert_eq!(lab.serve_web(""), "n3");
        net::shell("n3", &await_cure(&lab, V4, "HostsReady", "n3", "CONFIG_NF_TABLES_ARP"));
        await_no_finding(&lab, V4);
        net::shell(CLIENT, &format!("ip neigh flush all; ping -c 1 -W 5 {V4}"));
        drop(owner.stdin.take());
        owner.wait().unwrap();

        assert_eq!([lab.standbys(V4).len(), lab.standbys(V6).len()], [2, 0]);
        LAN.cut("n3");
        lab.moved(&[V4], &["n3"]);
        net::shell(CLIENT, &format!("ping -c 1 -W 5 {V4}"));
        LAN.mend("n3");
        assert_eq!(lab.settled(&BOTH), "n3");
    });
}
