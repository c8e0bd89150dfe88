//! The real kube-proxy on each node.

use serde_json::json;

use super::{Lab, PROXY, PROXY_TOKEN, http, net, pods, tools, wait};

impl Lab {
    pub(super) fn start_proxy(&self, node: &str, mode: &str) {
        let pod_subnets = self.setup.proxy_knows_pods.then(|| super::cni::POD_SUBNETS.join(","));
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": self.kubeconfig("kube-proxy", PROXY_TOKEN)},
            "hostnameOverride": node,
            "clusterCIDR": pod_subnets.unwrap_or_default(),
            "mode": mode,
            mode: {"minSyncPeriod": self.setup.proxy_pause},
            "oomScoreAdj": 0,
            // The size of the table is the machine's, not the namespace's.
            "conntrack": {"maxPerCore": 0},
        });
        let mut command = tools::command(PROXY);
        command
            .arg("--config")
            .arg(tools::write(&format!("{node}/proxy.json"), config.to_string()));
        self.run.launch(node, PROXY, command);
    }

    pub fn await_healthy_proxy(&self, node: &str) {
        wait::until(&format!("kube-proxy on {node} is healthy"), || {
            http::get(node, http::local(10256), "/livez").is_some()
        });
    }

    /// kube-proxy dies, and its rules go too, so that the node forwards nothing. kube-proxy must be
    /// in nftables mode.
    pub fn break_proxy(&self, node: &str) {
        self.run.kill(node, PROXY);
        net::shell(
            node,
            "nft delete table ip kube-proxy; nft delete table ip6 kube-proxy; conntrack -F",
        );
    }

    fn proxy_rules(&self, node: &str) -> String {
        let dump = match self.setup.proxy {
            Some("iptables") => "iptables-save -t nat; ip6tables-save -t nat",
            _ => "nft list table ip kube-proxy; nft list table ip6 kube-proxy",
        };
        net::try_shell(node, dump).out
    }

    /// Waits until every kube-proxy forwards the addresses, so that it does not matter which node
    /// has them.
    pub fn await_proxies(&self, addresses: &[&str]) {
        if self.setup.proxy.is_none() {
            return;
        }
        for node in &self.nodes {
            wait::until(&format!("kube-proxy on {node} forwards {addresses:?}"), || {
                let rules = self.proxy_rules(node);
                let forwards = |line: &str| {
                    ["goto external-", "-j KUBE-EXT-", "-j KUBE-FW-"]
                        .iter()
                        .any(|jump| line.contains(jump))
                };
                addresses.iter().all(|address| {
                    rules.lines().any(|line| forwards(line) && line.contains(address))
                })
            });
        }
    }

    /// Waits until the node's kube-proxy sends none of the Service's traffic to the pod on
    /// `pod_node`.
    pub(super) fn await_unused_pod(&self, node: &str, service: &str, pod_node: &str) {
        let chooses_it = |rule: &str| {
            let is_choice = rule.contains("goto endpoint-") || rule.contains("-j KUBE-SEP-");
            is_choice
                && rule.contains(&format!("default/{service}"))
                && pods::own(pod_node).iter().any(|ip| rule.contains(ip))
        };
        wait::until(&format!("kube-proxy on {node} has dropped the pod on {pod_node}"), || {
            !self.proxy_rules(node).lines().any(chooses_it)
        });
    }
}
