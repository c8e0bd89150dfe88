//! Real pods on the kubeadm cluster: their network, and a Deployment of the lab's server.

use holdfast_cluster::call::Kind;
use serde_json::{Value, json};

use super::Kubeadm;
use crate::lab::api::{condition, text};
use crate::lab::cni::POD_SUBNETS;
use crate::lab::net::{self, LAN, SWITCH};
use crate::lab::{pods, wait};

impl Kubeadm {
    /// Gives IPv4 pods the network that k3s has with host-gw: the `bridge` plugin with
    /// br_netfilter, a route to each node's subnet, and masquerading towards the outside. Nodes are
    /// not Ready until they have a network.
    pub fn install_cni(&self) {
        assert!(
            std::fs::exists("/proc/sys/net/bridge").unwrap(),
            "the pods' network needs `modprobe br_netfilter`"
        );
        let subnet_of = |node: &str| {
            wait::found("the node has a subnet", || {
                self.lab().api.get(Kind::Node, node)["spec"]["podCIDR"].as_str().map(String::from)
            })
        };
        for node in &self.nodes {
            net::sysctl(node, "bridge/bridge-nf-call-iptables", "1");
            for other in self.nodes.iter().filter(|other| *other != node) {
                net::ip(node, &format!("route add {} via {}", subnet_of(other), LAN.ips(other)[0]));
            }
            self.masquerade(node);
            let ipam = json!({"type": "host-local", "ranges": [[{"subnet": subnet_of(node)}]]});
            let bridge = json!({"type": "bridge", "bridge": "cni0", "isDefaultGateway": true, "hairpinMode": true, "ipam": ipam});
            let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
            let config =
                json!({"cniVersion": "1.0.0", "name": "cbr0", "plugins": [bridge, portmap]});
            self.on(node, &format!("echo '{config}' >/etc/lab-cni/10.conflist"));
        }
    }

    pub(super) fn masquerade(&self, node: &str) {
        let pods = POD_SUBNETS[0];
        net::shell(
            node,
            &format!("iptables -t nat -A POSTROUTING -s {pods} ! -d {pods} -j MASQUERADE"),
        );
    }

    /// Applies the Deployment `web`, with the label `app: web` and a pod for each node, and waits
    /// until it is ready. Its pods answer with their node's name. The pods serve for three seconds
    /// after they are told to stop, as kube-proxy needs.
    pub fn deploy_web(&self) {
        let labels = json!({"app": "web"});
        let variables = json!([
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            {"name": "HOLDFAST_SANDBOX", "value": "pod"},
        ]);
        let container = json!({
            "name": "web", "image": "localhost/web:lab", "env": variables,
            "command": ["holdfast-lab", "serve", "$(NODE)", format!("0.0.0.0:{}", pods::PORT)],
            "readinessProbe": {"tcpSocket": {"port": pods::PORT}, "periodSeconds": 1},
            // With no request, a pod can wait for a second while the control plane has the cores.
            "resources": {"requests": {"cpu": "250m"}},
            "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
        });
        let spread = json!({
            "maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels}, "matchLabelKeys": ["pod-template-hash"],
        });
        let pod = json!({
            "containers": [container], "topologySpreadConstraints": [spread], "terminationGracePeriodSeconds": 4,
            "tolerations": [{"key": "node-role.kubernetes.io/control-plane", "operator": "Exists"}],
        });
        let template = json!({"metadata": {"labels": labels}, "spec": pod});
        let spec = json!({"replicas": self.nodes.len(), "selector": {"matchLabels": labels}, "template": template});
        let metadata = json!({"name": "web", "namespace": "default"});
        let api = &self.lab().api;
        api.kubectl("wait --for=condition=Ready --timeout=120s nodes --all");
        api.apply_all([json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec})]);
        api.kubectl("rollout status --timeout=120s deployment/web");
    }

    /// The ready pods of `web` that are not ending.
    pub fn web_pods(&self) -> Vec<Value> {
        let mut pods = self.lab().api.list(Kind::Pod);
        pods.retain(|pod| {
            let is_ready = condition(pod, "Ready").starts_with("True");
            pod["metadata"]["labels"]["app"] == "web"
                && is_ready
                && pod["metadata"]["deletionTimestamp"].is_null()
        });
        pods
    }

    /// Makes the network namespace of a pod of `web` a host of the lab, so that clients can run in
    /// it. Returns its name.
    pub fn enter(&self, pod: &Value) -> String {
        let name = text(&pod["metadata"]["name"]);
        if !std::fs::exists(format!("/run/netns/{name}")).unwrap() {
            let found = net::try_shell(
                SWITCH,
                &format!("grep -lsz '^HOSTNAME={name}$' /proc/[0-9]*/environ"),
            )
            .out;
            let process =
                found.split('/').nth(2).unwrap_or_else(|| panic!("{name} has no process"));
            net::ip(SWITCH, &format!("netns attach {name} {process}"));
        }
        name
    }
}
