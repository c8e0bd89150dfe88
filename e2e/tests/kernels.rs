//! The real agent on Debian's 6.1 kernel, by `make test-kernels`. The three nodes are namespaces in
//! one emulated machine. Each is on VLAN 100 over a bond: n1's is active-backup with
//! `fail_over_mac`, n2's is LACP and n3's is balance-alb.

use std::io::Write;

use holdfast_cluster::call::Kind;
use holdfast_e2e::lab::api::{condition, text};
use holdfast_e2e::lab::cilium::{SELECTED_APP, outside, selected_pod};
use holdfast_e2e::lab::egress::{EGRESS, SELECTOR, entries};
use holdfast_e2e::lab::egress_checks::assert_sources_among;
use holdfast_e2e::lab::guest::Guest;
use holdfast_e2e::lab::net::{self, API_HOST, CLIENT, LAN, MANAGEMENT, ROUTER, SWITCH};
use holdfast_e2e::lab::routers::{Make, Router};
use holdfast_e2e::lab::sandbox::{WORK, scenario};
use holdfast_e2e::lab::wait::{closely, seconds, throughout};
use holdfast_e2e::lab::{
    AGENT, API_SERVER, API_VIPS, BOTH, Lab, OPERATOR, POOL, PROXY, PROXY_TOKEN, Setup, V4,
};
use holdfast_e2e::lab::{cni, manual, pods, service, tools};
use serde_json::json;

/// The emulated nodes have no network between their pods. Each has a pod at these addresses, which
/// answers with its name.
const POD: [&str; 2] = ["10.244.0.2", "fd00:244::2"];

fn create_service(lab: &Lab, name: &str, changes: &str) {
    lab.write_slices(name, POD.map(|ip| json!([{"addresses": [ip]}])));
    lab.api.must(service(name, changes));
}

const NODES: [(&str, &str); 3] = [
    ("n1", "active-backup fail_over_mac active"),
    ("n2", "802.3ad lacp_rate fast"),
    ("n3", "balance-alb"),
];

/// Emulation is slow, so nothing here says how long a step may take.
#[track_caller]
fn until(what: &str, mut holds: impl FnMut() -> bool) {
    closely(seconds(400), what, || holds().then_some(()));
}

struct Nodes<'a> {
    lab: &'a Lab,
    guest: Guest<'a>,
}

impl<'a> Nodes<'a> {
    fn boot(lab: &'a Lab) -> Self {
        let guest = Guest::boot(&lab.run);
        assert!(guest.shell("uname -r").starts_with("6.1."));
        // Under emulation, loading one takes so long that an agent which waits for it would miss
        // its deadlines.
        guest.shell("modprobe -a nf_tables nft_ct nft_chain_nat nft_nat nft_masq nft_numgen nft_dup_ipv4 nft_dup_ipv6 nft_reject_ipv4 nft_reject_ipv6 nf_conntrack_netlink");
        // The bridge `trunk` is the nodes' switch, and its VLAN 100 is the lab's LAN.
        guest
            .shell("ip link add trunk up type bridge; ip link add trunk.100 link trunk master lan up type vlan id 100");
        let nodes = Self { lab, guest };
        for (node, mode) in NODES {
            nodes.wire(node, mode);
            lab.register(node);
        }
        let mut operator = lab.confined(SWITCH, OPERATOR);
        operator.env("KUBECONFIG", lab.kubeconfig(OPERATOR, &lab.token(OPERATOR, "n1")));
        lab.run.launch(SWITCH, OPERATOR, operator);
        nodes
    }

    fn wire(&self, node: &str, mode: &str) {
        let is_lacp = mode.starts_with("802.3ad");
        let mut commands = format!(
            "ip netns add {node}; ip -n {node} link add bond0 type bond miimon 100 mode {mode}\n"
        );
        if is_lacp {
            commands += &format!(
                "ip link add {node}-lag master trunk up type bond miimon 100 mode {mode}\n"
            );
        }
        for port in 0..2 {
            let controller = if is_lacp { format!("{node}-lag") } else { "trunk".into() };
            commands +=
                &format!("ip link add {node}-{port} type veth peer name port{port} netns {node}\n");
            commands += &format!(
                "ip link set {node}-{port} master {controller}; ip link set {node}-{port} up\n"
            );
            commands += &format!("ip -n {node} link set port{port} master bond0\n");
        }
        commands += &format!(
            "ip link add {node}-mgmt master mgmt up type veth peer name mgmt0 netns {node}"
        );
        self.guest.shell(&commands);
        let [v4, v6] = LAN.ips(node);
        let router = LAN.ips(ROUTER)[0];
        let pod = POD;
        let links = format!(
            "link set lo up\nlink set bond0 up\nlink add bond0.100 link bond0 up type vlan id 100\nlink set mgmt0 up\n\
             addr add {v4}/24 dev bond0.100\naddr add {v6}/64 dev bond0.100 nodad\nroute add default via {router}\n\
             addr add {}/24 dev mgmt0\nlink add pod0 up type dummy\naddr add {} dev pod0\naddr add {} dev pod0 nodad",
            MANAGEMENT.ips(node)[0],
            pod[0],
            pod[1]
        );
        self.on(node, &format!("ip -batch {}", tools::write(&format!("{node}/links"), links)));
        tools::write(&format!("{node}/pod/index.html"), node);
        self.on(
            node,
            &format!("/busybox httpd -p {} -h {WORK}/{node}/pod >/dev/null 2>&1", pods::PORT),
        );
    }

    #[track_caller]
    fn on(&self, node: &str, command: &str) -> String {
        self.guest.shell(&format!("ip netns exec {node} {command}"))
    }

    fn launch(&self, node: &str, name: &str, command: &str) {
        self.guest.shell(&format!(
            "ip netns exec {node} {command} >>/tmp/{node}-{name}.log 2>&1 &\necho $! >/tmp/{node}-{name}.pid"
        ));
    }

    fn signal_agent(&self, node: &str, signal: &str) {
        self.guest.shell(&format!("kill -{signal} $(cat /tmp/{node}-{AGENT}.pid)"));
    }

    fn start_agent(&self, node: &str) {
        let program = std::env::var("HOLDFAST_AGENT")
            .expect("run this test by `make test-kernels`, which builds the agent");
        let kubeconfig =
            self.lab.kubeconfig(&format!("{node}/{AGENT}"), &self.lab.token(AGENT, node));
        self.launch(
            node,
            AGENT,
            &format!("env KUBECONFIG={kubeconfig} /host{program} --node-name {node} --state-dir /tmp/{node}"),
        );
    }

    fn serve_web(&self) {
        for (node, _) in NODES {
            self.start_agent(node);
        }
        self.lab.apply_pool("lan", POOL);
        create_service(self.lab, "web", "");
        until("both addresses are protected", || {
            BOTH.iter().all(|address| self.lab.standbys(address).len() == 2)
        });
    }

    /// The nodes whose kernels have Holdfast's copy of the IPv4 address.
    fn holders(&self) -> Vec<String> {
        let look = format!(
            "for node in n1 n2 n3; do if ip -n $node -brief address show lo | grep -q {V4}; then echo $node; fi; done"
        );
        self.guest.shell(&look).lines().map(String::from).collect()
    }

    fn move_to(&self, node: &str) {
        until(&format!("{node} has it"), || {
            self.lab.holdfast(&format!("move {V4} {node}")).0 == 0 && self.holders() == [node]
        });
    }

    fn answers_pings(&self) -> bool {
        BOTH.iter().all(|address| {
            net::try_shell(CLIENT, &format!("ping -c 1 -W 2 {address}")).code == Some(0)
        })
    }

    /// Gives the node a pod network, and in it a pod that [`SELECTOR`] matches.
    fn start_selected_pod(&self, node: &str) {
        let pod = selected_pod(node);
        let subnets = cni::subnets_of(node);
        let [gateway4, gateway6] = cni::addresses_on(node, 1);
        let [v4, v6] = cni::addresses_on(node, 2);
        let router = LAN.ips(ROUTER)[1];
        self.guest.shell(&format!(
            "modprobe -a vxlan nft_fib_ipv4 nft_fib_ipv6
             ip netns add {pod}
             ip -n {node} link add cni0 up type veth peer name eth0 netns {pod}
             ip -n {node} addr add {gateway4}/24 dev cni0
             ip -n {node} addr add {gateway6}/64 dev cni0 nodad
             ip -n {node} route add ::/0 via {router}
             ip -n {pod} link set eth0 up
             ip -n {pod} addr add {v4}/24 dev eth0
             ip -n {pod} addr add {v6}/64 dev eth0 nodad
             ip -n {pod} route add default via {gateway4}
             ip -n {pod} route add ::/0 via {gateway6}"
        ));
        self.on(node, "sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1");
        let spec = json!({"spec": {"podCIDR": subnets[0], "podCIDRs": subnets}});
        self.lab.api.must(Kind::Node.named(node).patch(spec));
        self.lab.schedule_pod(node, &pod, SELECTED_APP);
        self.lab.report_pod(node, &pod, &[v4, v6].map(|ip| ip.parse().unwrap()));
    }

    /// Waits until the outside sees a connection of the node's selected pod at `source`.
    fn await_source(&self, node: &str, source: &str) {
        let pod = selected_pod(node);
        let far = outside::address(source);
        let ask = format!("printf '?' | ip netns exec {pod} /busybox nc -w 5 {far} 80");
        until(&format!("the outside sees {pod} at {source}"), || {
            self.guest.try_shell(&ask).is_ok_and(|answer| answer.trim() == format!("far {source}"))
        });
    }

    /// Cuts or mends both of the node's cables. The cables keep their carrier.
    fn set_cables(&self, node: &str, state: &str) {
        let ports = if node == "n2" { "n2-lag".into() } else { format!("{node}-0 {node}-1") };
        self.guest.shell(&format!("for port in {ports}; do ip link set $port {state}; done"));
    }

    /// After a cut another node serves, and after its end only one has the address.
    fn survives_a_cut_of(&self, node: &str) {
        self.set_cables(node, "nomaster");
        until("one other node has it", || {
            self.holders().iter().filter(|holder| *holder != node).count() == 1
        });
        until("it answers", || self.answers_pings());
        self.set_cables(node, "master trunk");
        until("only one node has it", || self.holders().len() == 1);
        throughout(seconds(5), "only one node has it", || self.holders().len() == 1);
    }
}

impl Drop for Nodes<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && self.lab.run.crashed().is_empty() {
            eprintln!(
                "{}",
                self.guest
                    .try_shell("tail -n 30 /tmp/*.log | cut -c 1-300")
                    .unwrap_or_else(|output| output)
            );
        }
    }
}

fn lab() -> Lab {
    Setup { nodes: 0, holdfast: false, ..Setup::bare() }.start()
}

#[test]
fn on_bonds_and_vlans_one_node_has_the_address_also_after_a_bond_fails_over_with_no_api() {
    scenario(|| {
        let lab = lab();
        let nodes = Nodes::boot(&lab);
        nodes.serve_web();
        for node in ["n2", "n3"] {
            nodes.move_to(node);
            throughout(seconds(10), "it is served with no alarm", || {
                let assignment = lab.api.assignment(V4);
                nodes.answers_pings()
                    && condition(&assignment, "Protected").is_empty()
                    && assignment["spec"]["holder"] == node
            });
            nodes.survives_a_cut_of(node);
        }
        assert!(!lab.api.events("web").contains("Duplicate"), "{}", lab.api.events("web"));

        nodes.move_to("n1");
        lab.run.kill(API_HOST, API_SERVER);
        let mac = || nodes.on("n1", "cat /sys/class/net/bond0.100/address");
        let before = mac();
        let active = nodes.on("n1", "cat /sys/class/net/bond0/bonding/active_slave");
        nodes
            .guest
            .shell(&format!("ip link set n1-{} down", active.trim().trim_start_matches("port")));
        until("the bond has another MAC, and one node serves", || {
            mac() != before && nodes.holders().len() == 1 && nodes.answers_pings()
        });
        nodes.survives_a_cut_of("n1");
    });
}

#[test]
fn without_the_load_balancers_module_only_it_is_lost_and_the_module_is_named() {
    scenario(|| {
        let lab = lab();
        let vip = API_VIPS[0];
        let nodes = Nodes::boot(&lab);
        nodes.guest.shell("echo 'install nft_fib_inet /bin/false' >/etc/modprobe.d/missing.conf");
        lab.api.kubectl("label nodes --all node-role.kubernetes.io/control-plane=");
        lab.apply_pool("api", &format!("controlPlane: {{addresses: [{vip}], loadBalance: true}}"));
        nodes.serve_web();
        let finding = || condition(&lab.api.assignment(vip), "HostsReady");
        until("the module is named", || finding().contains("lacks nft_fib_inet,"));
        nodes.move_to("n1");
        assert!(nodes.on("n1", "nft list set inet holdfast guarded4").contains(V4));
        nodes.survives_a_cut_of("n1");

        nodes
            .guest
            .shell(&format!("rm /etc/modprobe.d/missing.conf; {}", manual::cure(&finding())));
        until("the load balancer is back", || {
            nodes.on("n1", "nft list table inet holdfast").contains("fib daddr")
        });
        until("the module is not named any more", || !finding().contains("nft_fib_inet"));
    });
}

#[test]
fn beside_kube_proxy_in_ipvs_mode_a_restart_moves_nothing_and_a_dead_agent_is_replaced() {
    scenario(|| {
        let lab = lab();
        let nodes = Nodes::boot(&lab);
        nodes.guest.shell("modprobe -a ip_vs ip_vs_rr nf_conntrack");
        // Under emulation kube-proxy is so slow that only the node under test gets one.
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": lab.kubeconfig(PROXY, PROXY_TOKEN)}, "hostnameOverride": "n2",
            "mode": "ipvs", "ipvs": {"strictARP": true, "syncPeriod": "1h"}, "conntrack": {"maxPerCore": 0},
        });
        let config = tools::write("proxy.json", config.to_string());
        let program = tools::find(PROXY).canonicalize().unwrap();
        nodes.launch("n2", PROXY, &format!("/host{} --config {config}", program.display()));
        nodes.serve_web();
        let rejects = format!(
            "ip netns exec n2 ipset test KUBE-IPVS-IPS {V4}; ip netns exec n2 iptables -S KUBE-IPVS-FILTER | grep REJECT"
        );
        until("kube-proxy rejects new pings to the address", || {
            nodes.guest.try_shell(&rejects).is_ok()
        });
        let answerer = || {
            net::try_shell(
                CLIENT,
                &format!("ip neigh flush all; curl --silent --max-time 5 http://{V4}"),
            )
            .out
        };
        nodes.move_to("n2");
        until("the holder forwards", || answerer() == "n2");

        let mut open = net::on(CLIENT, || std::net::TcpStream::connect((V4, 80))).unwrap();
        open.set_read_timeout(Some(seconds(60))).unwrap();
        nodes.move_to("n1");
        open.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
        assert!(
            std::io::read_to_string(open).unwrap().ends_with("n2"),
            "a connection survives a planned move"
        );

        // The pod's node has the address too, on kube-proxy's link.
        outside::start();
        nodes.start_selected_pod("n2");
        let annotation = |value: &str| {
            let metadata = format!("metadata: {{annotations: {{kube-vip.io/egress: {value}}}}}");
            let spec = format!("spec: {{selector: {{app: {SELECTED_APP}}}}}");
            lab.edit(Kind::Service, "web", &format!("{metadata}, {spec}"));
        };
        annotation("'true'");
        nodes.await_source("n2", V4);
        nodes.move_to("n2");
        nodes.await_source("n2", V4);
        annotation("null");

        nodes.signal_agent("n2", "TERM");
        throughout(seconds(3), "no other node takes it", || nodes.holders() == ["n2"]);
        nodes.start_agent("n2");
        throughout(seconds(25), "no other node takes it", || nodes.holders() == ["n2"]);

        nodes.signal_agent("n2", "KILL");
        until("another node has it", || {
            let holders = nodes.holders();
            assert!(holders.len() <= 1, "{holders:?} have it");
            holders.first().is_some_and(|holder| holder != "n2")
        });
        until("it answers", || nodes.answers_pings());
        until("the plan has followed", || {
            nodes.holders() == [text(&lab.api.assignment(V4)["spec"]["holder"])]
        });
    });
}

#[test]
fn pods_leave_through_the_tunnel_also_after_a_cut_with_no_api() {
    scenario(|| {
        let lab = lab();
        let nodes = Nodes::boot(&lab);
        outside::start();
        for (node, _) in NODES {
            nodes.start_selected_pod(node);
            nodes.start_agent(node);
        }
        let on_n1 = "{weight: 1, selector: {matchLabels: {kubernetes.io/hostname: n1}}}";
        lab.apply_pool("out", &format!("{}, preferredNodes: [{on_n1}]", entries(SELECTOR)));
        for address in EGRESS {
            until("n1 has it, and every agent has its pod", || {
                lab.holdfast(&format!("move {address} n1")).0 == 0
                    && lab.standbys(address).len() == 2
                    && lab.api.assignment(address)["status"]["selectedPods"] == 3
            });
            for (node, _) in NODES {
                nodes.await_source(node, address);
            }
        }

        lab.run.kill(API_HOST, API_SERVER);
        nodes.set_cables("n1", "nomaster");
        for address in EGRESS {
            nodes.await_source("n2", address);
            nodes.await_source("n3", address);
        }
        assert_sources_among(&EGRESS);
    });
}

#[test]
fn agents_make_and_remove_a_pools_vlan_and_peer_inside_a_vrf() {
    scenario(|| {
        let lab = lab();
        let nodes = Nodes::boot(&lab);
        let address = "198.19.0.64";
        let guest = &nodes.guest;
        // The guest's own namespace is a host on VLAN 200.
        guest.shell("ip link add trunk.200 link trunk up type vlan id 200; ip addr add 198.19.0.250/24 dev trunk.200");
        let answers = || guest.try_shell(&format!("/busybox ping -c 1 -W 2 {address}")).is_ok();
        let has_link = |node: &str| nodes.on(node, "ip -brief link").contains("holdfast.200");
        for (node, _) in NODES {
            nodes.start_agent(node);
        }
        lab.apply_pool(
            "tagged",
            &format!("addresses: [{address}], vlan: {{id: 100, parent: bond0}}"),
        );
        create_service(&lab, "web", "spec: {ipFamilyPolicy: SingleStack, ipFamilies: [IPv4]}");
        until("a link that exists is left alone", || {
            condition(&lab.api.assignment(address), "HostsReady")
                .contains("has a link for that VLAN already")
        });
        lab.apply_pool(
            "tagged",
            &format!(
                "addresses: [{address}], vlan: {{id: 200, parent: bond0, subnets: [198.19.0.0/24]}}"
            ),
        );
        until("it is served on the VLAN", || {
            let assignment = lab.api.assignment(address);
            answers()
                && assignment["status"]["interface"] == "holdfast.200"
                && NODES.iter().all(|(node, _)| has_link(node))
        });
        let holder = text(&lab.api.assignment(address)["status"]["holder"]);
        nodes.set_cables(&holder, "nomaster");
        until("another node serves it", || {
            lab.api.assignment(address)["spec"]["holder"] != holder && answers()
        });
        nodes.set_cables(&holder, "master trunk");
        lab.api.kubectl("delete service web");
        until("the links are gone", || NODES.iter().all(|(node, _)| !has_link(node)));

        let router = Router { bfd: true, ..Router::of(Make::Bird) }.start(&lab.run, &["n1".into()]);
        nodes.on(
            "n1",
            "sh -ec 'ip link add red up type vrf table 10; ip link set bond0.100 master red'",
        );
        let bfd = "bfd: {transmitInterval: 2s, receiveInterval: 2s}, nodeSelector: {matchLabels: {kubernetes.io/hostname: n1}}";
        let peer = |more: &str| {
            lab.api.apply(&Router { bfd: false, ..router }.peer("tor", &format!("{bfd}, {more}")))
        };
        let said = || condition(&lab.api.get(Kind::Peer, "tor"), "Ready");
        peer("");
        until("the router cannot be reached outside the VRF", || {
            said().contains("cannot be reached")
        });
        peer("vrf: red");
        lab.apply_pool("tagged", "addresses: [198.18.0.64], mode: BGP");
        create_service(&lab, "routed", "spec: {ipFamilyPolicy: SingleStack, ipFamilies: [IPv4]}");
        until("the router has the route, and BFD is up", || {
            holdfast_e2e::lab::routers::next_hops("198.18.0.64") == ["n1"]
                && lab.api.get(Kind::Report, "n1")["spec"]["peerings"][0]["bfd"] == true
        });
    });
}
