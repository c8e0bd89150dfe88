//! What the tests of egress ask of the outside host, and what they do to a node's firewall.

use std::collections::BTreeSet;
use std::net::UdpSocket;

use holdfast_cluster::call::Kind;
use holdfast_crds::egress::TUNNEL_LINK;

use super::api::{condition, name_of};
use super::cilium::outside;
use super::cni::Network;
use super::egress::EGRESS;
use super::{Lab, Setup, manual, net, traffic, wait};

/// The source at which the outside sees a new TCP connection from the pod, in the family of `like`.
pub fn source(pod: &str, like: &str) -> Option<String> {
    traffic::ask(pod, &outside::address(like), traffic::PORT).map(|answer| answer.client)
}

/// The source at which the outside sees the pod, once it answers at all.
#[track_caller]
pub fn first_source(pod: &str, like: &str) -> String {
    wait::found(&format!("the outside answers {pod} in the family of {like}"), || source(pod, like))
}

/// Since [`outside::forget`], no packet of a selected pod has had a source other than these.
#[track_caller]
pub fn assert_sources_among(allowed: &[&str]) {
    let allowed = BTreeSet::from_iter(allowed.iter().map(ToString::to_string));
    let seen = outside::sources_of_selected_pods();
    assert!(seen.is_subset(&allowed), "the outside has seen {:?}", seen.difference(&allowed));
}

/// One lasting UDP flow from a pod to the outside.
pub struct Flow {
    socket: UdpSocket,
    like: String,
}

impl Flow {
    pub fn open(pod: &str, like: &str) -> Self {
        Self { socket: traffic::udp_socket(pod, like.parse().unwrap()), like: like.into() }
    }

    /// Sends a packet, and waits for no answer.
    pub fn send(&self) {
        let _ = self.socket.send_to(b"?", outside::server(&self.like));
    }

    /// The source at which the outside sees the flow's next packet.
    pub fn source(&self) -> Option<String> {
        // An answer that came too late for an earlier request would be taken for this one's.
        self.socket.set_nonblocking(true).unwrap();
        while self.socket.recv(&mut [0; 128]).is_ok() {}
        self.socket.set_nonblocking(false).unwrap();
        traffic::ask_on(&self.socket, outside::server(&self.like)).map(|answer| answer.client)
    }

    #[track_caller]
    pub fn await_source(&self, source: &str) {
        wait::until(&format!("the running flow is seen at {source}"), || {
            self.source().as_deref() == Some(source)
        });
    }
}

/// Whether the node holds back the traffic of pods whose addresses it does not know yet.
pub fn holds_back_unknown_pods(node: &str) -> bool {
    ["ip", "ip6"].iter().all(|family| {
        let list = format!("nft list chain {family} holdfast-egress pending");
        net::try_shell(node, &list).out.contains("drop")
    })
}

/// The lines about egress in the lists of the node's tables, routing rules, routes and links.
pub fn leftovers(node: &str) -> Vec<String> {
    let lists = "nft list tables; ip rule; ip -6 rule; ip route show table all; ip -brief link";
    let marks = ["holdfast-egress", "proto 72", TUNNEL_LINK];
    let state = net::shell(node, lists);
    let ours = state.lines().filter(|line| marks.iter().any(|mark| line.contains(mark)));
    ours.map(String::from).collect()
}

impl Setup {
    /// Pods on this network, for a scenario that sends nothing through a Service. Only the real
    /// networks get a kube-proxy, because Felix follows its mode.
    pub fn only_pods(network: Network) -> Self {
        let proxy = Network::chosen().map(|_| "iptables");
        Self { network: Some(network), proxy, ..Self::default() }
    }
}

impl Lab {
    /// Deletes a pod at once. Its host stays in the lab.
    pub fn delete_pod(&self, name: &str) {
        let request = http::Request::delete(format!(
            "/api/v1/namespaces/default/pods/{name}?gracePeriodSeconds=0"
        ));
        let reply = self.api.cluster.client.request_text(request.body(Vec::new()).unwrap());
        self.api.runtime.block_on(reply).unwrap();
    }

    /// Gives a pod another label `app`.
    pub fn relabel_pod(&self, name: &str, app: &str) {
        let labels = serde_json::json!({"metadata": {"labels": {"app": app}}});
        self.api.must(Kind::Pod.named(name).within("default").patch(labels));
    }

    /// The node's firewall is reloaded, and the other programs' rules are back before Holdfast's.
    /// Where real programs would take their time to restore theirs, only Holdfast's tables go.
    pub fn reload_firewall(&self, node: &str) {
        if self.setup.proxy.is_none() {
            net::nft(node, &format!("flush ruleset\n{}", super::cni::masquerade_table()));
            return;
        }
        let tables = net::shell(node, "nft list tables");
        let ours = tables.lines().filter(|table| table.contains("holdfast"));
        net::nft(node, &ours.map(|table| format!("delete {table}\n")).collect::<String>());
    }

    /// Gives the node a forward policy of drop, which admits only what passes a pod's link.
    /// `iptables` is that program or `ip6tables`.
    pub fn forward_only_by_pods_links(&self, node: &str, iptables: &str) {
        // flannel would put back its rules, which admit the whole pod network.
        if self.run.names_on(node).iter().any(|name| name == "flanneld") {
            self.run.freeze(node, "flanneld");
        }
        let links = if self.network().has_felix() { "cali+" } else { "cni0" };
        net::shell(
            node,
            &format!(
                "{iptables} -A FORWARD -i {links} -j ACCEPT
                 {iptables} -A FORWARD -o {links} -j ACCEPT
                 {iptables} -F FLANNEL-FWD || true
                 {iptables} -P FORWARD DROP"
            ),
        );
    }

    /// Waits until the address is not Ready for a setting of the node, and returns the cure.
    #[track_caller]
    pub fn await_egress_cure(&self, address: &str, node: &str) -> String {
        let said = wait::found(&format!("{address} is not Ready for a setting of {node}"), || {
            let said = condition(&self.api.assignment(address), "Ready");
            (said.starts_with("False HostSetting") && said.contains(node)).then_some(said)
        });
        manual::cure(&said).into()
    }

    /// Waits until every condition of the addresses is true.
    #[track_caller]
    pub fn await_green(&self, addresses: &[&str]) {
        for address in addresses {
            self.await_condition(Kind::Assignment, &name_of(address), "Ready", &["True"]);
            wait::until(&format!("every condition of {address} is true"), || {
                let conditions = &self.api.assignment(address)["status"]["conditions"];
                super::api::items(conditions).iter().all(|found| found["status"] == "True")
            });
        }
    }

    pub(super) fn print_egress(&self) {
        for address in EGRESS {
            let assignment = self.api.assignment(address);
            eprintln!("--- {address} {} {}", assignment["spec"], assignment["status"]);
        }
        for node in &self.nodes {
            let report = &self.api.get(Kind::Report, node)["spec"];
            let egress = report["egress"].to_string();
            eprintln!("--- egress of {node}: {} {egress:.600}", report["tunnel"]);
            eprintln!("{:.2000}", leftovers(node).join("\n"));
            self.run.print_log(node, super::AGENT, 8);
        }
    }
}
