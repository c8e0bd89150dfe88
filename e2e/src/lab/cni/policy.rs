//! NetworkPolicies and Calico's host policies. The real programs get them as objects. A lookalike
//! gets the rules that those programs would write.

use holdfast_cluster::call::Kind;
use serde_json::{Value, json};

use super::{POD_SUBNETS, calico};
use crate::lab::Lab;
use crate::lab::api::{items, text};
use crate::lab::net::{self, LAN, MANAGEMENT};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, PartialEq)]
pub enum HostPolicy {
    /// With `applyOnForward`, nodes forward only what comes from a pod or goes to one.
    ForwardOnlyPods,
    /// Nodes may send ICMP anywhere, and anything else only to nodes, pods and the API server.
    SendOnlyToCluster,
}

/// A network, or the network that has only this address.
fn cidr(peer: &str) -> String {
    match (peer.contains('/'), peer.contains(':')) {
        (true, _) => peer.into(),
        (false, true) => format!("{peer}/128"),
        (false, false) => format!("{peer}/32"),
    }
}

fn of_family(peers: &[String], is_ipv6: bool) -> Vec<String> {
    peers.iter().filter(|peer| peer.contains(':') == is_ipv6).map(|peer| cidr(peer)).collect()
}

impl Lab {
    /// The pods' subnets, and the nodes' addresses on the LAN.
    pub fn pods_and_nodes(&self) -> Vec<String> {
        let nodes = self.nodes.iter().flat_map(|node| LAN.ips(node)).map(|ip| ip.to_string());
        nodes.chain(POD_SUBNETS.map(String::from)).collect()
    }

    /// Applies a NetworkPolicy that lets the pods of `app` be reached only from `peers`, or reach
    /// only `peers`.
    pub fn apply_network_policy(&self, app: &str, direction: Direction, peers: &[String]) {
        let blocks: Vec<_> =
            peers.iter().map(|peer| json!({"ipBlock": {"cidr": cidr(peer)}})).collect();
        let mut spec = json!({"podSelector": {"matchLabels": {"app": app}}, "policyTypes": [format!("{direction:?}")]});
        match direction {
            Direction::Ingress => spec["ingress"] = json!([{"from": blocks}]),
            Direction::Egress => spec["egress"] = json!([{"to": blocks}]),
        }
        let metadata = json!({"name": app, "namespace": "default"});
        self.api.apply_all([
            json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec}),
        ]);
        if self.cni().real.is_some() {
            return;
        }
        for pod in
            self.api.list(Kind::Pod).iter().filter(|pod| pod["metadata"]["labels"]["app"] == app)
        {
            for ip in items(&pod["status"]["podIPs"]) {
                self.imitate_network_policy(
                    &text(&pod["spec"]["nodeName"]),
                    &text(&ip["ip"]),
                    direction,
                    peers,
                );
            }
        }
    }

    /// kube-router and Felix both jump to their chains from the top of FORWARD. One rejects, and
    /// the other drops.
    fn imitate_network_policy(
        &self,
        node: &str,
        pod: &str,
        direction: Direction,
        peers: &[String],
    ) {
        let is_ipv6 = pod.contains(':');
        let (pod_is, peer_is) =
            if direction == Direction::Ingress { ("-d", "-s") } else { ("-s", "-d") };
        let chain = format!("POLICY-{direction:?}");
        let mut rules = format!("*filter\n:{chain} -\n-I FORWARD {pod_is} {pod} -j {chain}\n");
        rules += &format!("-A {chain} -m conntrack --ctstate RELATED,ESTABLISHED -j RETURN\n");
        for peer in of_family(peers, is_ipv6) {
            rules += &format!("-A {chain} {peer_is} {peer} -j RETURN\n");
        }
        rules += &format!(
            "-A {chain} -j {}\nCOMMIT",
            if self.network().has_felix() { "DROP" } else { "REJECT" }
        );
        net::shell(
            node,
            &format!(
                "echo '{rules}' | ip{}tables-restore --noflush",
                if is_ipv6 { "6" } else { "" }
            ),
        );
    }

    /// Makes every node's link to the LAN a host endpoint, with this policy.
    pub fn apply_host_policy(&self, policy: HostPolicy) {
        assert!(self.network().has_felix(), "only Calico has host policies");
        let mut cluster = self.pods_and_nodes();
        cluster.extend(MANAGEMENT.ips(&self.api_hosts()[0]).map(|ip| ip.to_string()));
        if self.cni().real.is_some() {
            self.api.apply_all(host_policy_objects(&self.nodes, policy, &cluster));
            return;
        }
        let [v4, v6] = POD_SUBNETS;
        let (hook, allowed) = match policy {
            HostPolicy::ForwardOnlyPods => (
                "forward",
                format!(
                    "ip saddr {v4} accept; ip daddr {v4} accept; ip6 saddr {v6} accept; ip6 daddr {v6} accept"
                ),
            ),
            HostPolicy::SendOnlyToCluster => {
                let [v4, v6] = [false, true].map(|is_ipv6| of_family(&cluster, is_ipv6).join(", "));
                (
                    "output",
                    format!(
                        "meta l4proto {{ icmp, ipv6-icmp }} accept; ip daddr {{ {v4} }} accept; ip6 daddr {{ {v6} }} accept"
                    ),
                )
            }
        };
        let rules =
            format!("ct state established,related accept; {allowed}; oifname {} drop", LAN.link);
        for node in &self.nodes {
            net::nft(
                node,
                &format!(
                    "table inet hosts {{ chain check {{ type filter hook {hook} priority 0; {rules}; }}; }}"
                ),
            );
        }
    }
}

fn host_policy_objects(nodes: &[String], policy: HostPolicy, cluster: &[String]) -> Vec<Value> {
    // One of Calico's rules can have networks of only one family.
    let allow = |side: &str, peers: &[String]| {
        [false, true]
            .map(|is_ipv6| json!({"action": "Allow", side: {"nets": of_family(peers, is_ipv6)}}))
    };
    let all = json!([{"action": "Allow"}]);
    let global = |name: &str, order: u8, on_forward: bool, ingress: &Value, egress: &Value| {
        let spec = json!({
            "selector": "has(host)", "order": order, "applyOnForward": on_forward, "types": ["Ingress", "Egress"],
            "ingress": ingress, "egress": egress,
        });
        calico::object("GlobalNetworkPolicy", name, spec)
    };
    let mut objects = match policy {
        HostPolicy::ForwardOnlyPods => {
            let pods = POD_SUBNETS.map(String::from);
            let rules = json!([allow("source", &pods), allow("destination", &pods)].concat());
            vec![global("own", 1, false, &all, &all), global("forwarded", 2, true, &rules, &rules)]
        }
        HostPolicy::SendOnlyToCluster => {
            let icmp =
                ["ICMP", "ICMPv6"].map(|protocol| json!({"action": "Allow", "protocol": protocol}));
            vec![global(
                "own",
                1,
                false,
                &all,
                &json!([icmp, allow("destination", cluster)].concat()),
            )]
        }
    };
    // The endpoints come last, because one with no policy drops everything.
    for node in nodes {
        let mut endpoint =
            calico::object("HostEndpoint", node, json!({"node": node, "interfaceName": LAN.link}));
        endpoint["metadata"]["labels"] = json!({"host": node});
        objects.push(endpoint);
    }
    objects
}
