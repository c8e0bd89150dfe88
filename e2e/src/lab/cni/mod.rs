//! The pods' network. Each [`Network`] exists twice: as the [`real`] programs, which
//! `make test-cni` runs, and as a [`lookalike`] that leaves the same links, routes and rules in the
//! kernel.

mod calico;
mod flannel;
mod lookalike;
pub mod policy;
pub mod real;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Mutex;

use holdfast_cluster::call::Kind;
use serde_json::json;

pub use self::calico::imitate_pools;
pub(super) use self::lookalike::masquerade_table;
use self::real::Programs;
pub use self::real::confined_daemon;
use super::api::Api;
use super::net;
use super::{Lab, pods, tools, traffic, wait};

/// The variable that puts every scenario with pods on one network, whichever the scenario asks for.
pub const NETWORK_VARIABLE: &str = "HOLDFAST_NETWORK";
/// The subnets of all pods.
pub const POD_SUBNETS: [&str; 2] = ["10.244.0.0/16", "fd00:244::/32"];
/// The label `app` of the pods that serve the lab's Services.
pub const BACKEND_APP: &str = "backend";

#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Network {
    /// k3s's default: pods on a bridge, flannel's VXLAN between the nodes, and kube-router's
    /// network policies.
    FlannelVxlan,
    /// k3s with routes between the nodes in place of VXLAN.
    FlannelHostGw,
    /// RKE2's default: Calico's links to the pods and its policies, with flannel's VXLAN between
    /// the nodes.
    Canal,
    /// Calico alone, with VXLAN only across subnets. The lab's nodes share one, so pods are routed.
    Calico,
}

impl Network {
    pub fn is_overlay(self) -> bool {
        matches!(self, Self::FlannelVxlan | Self::Canal)
    }

    /// Whether Calico's Felix runs on the nodes.
    pub fn has_felix(self) -> bool {
        matches!(self, Self::Canal | Self::Calico)
    }

    pub(super) fn chosen() -> Option<Self> {
        let name = std::env::var(NETWORK_VARIABLE).ok()?;
        Some(name.parse().unwrap_or_else(|_| {
            panic!("{NETWORK_VARIABLE} is {name:?}, which is no network of the lab")
        }))
    }
}

pub(super) struct Cni {
    network: Network,
    real: Option<Programs>,
    /// How many pods each node has had.
    pods: Mutex<BTreeMap<String, u8>>,
}

impl Cni {
    pub(super) fn new(asked_for: Network) -> Self {
        let chosen = Network::chosen();
        let real = chosen.and_then(|_| Programs::if_named());
        Self { network: chosen.unwrap_or(asked_for), real, pods: Mutex::default() }
    }
}

/// Defines the kinds that the real programs need, if they are to run.
pub(super) fn define_kinds(api: &Api) {
    if let Some(programs) = Programs::if_named() {
        calico::define_kinds(api, &programs);
    }
}

pub fn subnets_of(node: &str) -> [String; 2] {
    let number = net::number(node);
    [format!("10.244.{number}.0/24"), format!("fd00:244:{number}::/64")]
}

/// The addresses in the node's subnets that end in `last`. The gateway has 1, and pods get the next
/// ones in turn.
pub fn addresses_on(node: &str, last: u8) -> [String; 2] {
    let number = net::number(node);
    [format!("10.244.{number}.{last}"), format!("fd00:244:{number}::{last:x}")]
}

impl Lab {
    fn cni(&self) -> &Cni {
        self.cni.as_ref().expect("this lab has no pods: give its Setup a network")
    }

    pub fn network(&self) -> Network {
        self.cni().network
    }

    /// Starts the network, and on each node a pod for Services. kube-proxy must run already,
    /// because Felix follows its mode.
    pub(super) fn start_pod_network(&self) {
        match &self.cni().real {
            Some(programs) => programs.start(self),
            None => lookalike::start(self),
        }
        for node in &self.nodes {
            let ips = self.start_pod(node, &pods::host(node), BACKEND_APP);
            assert_eq!(ips.map(|ip| ip.to_string()), pods::own(node));
            pods::serve(&pods::host(node), node, traffic::at("::", pods::PORT));
        }
        for node in &self.nodes {
            self.await_network(&pods::host(node));
        }
    }

    /// Waits until the pod reaches the Services' pods on every node.
    #[track_caller]
    pub fn await_network(&self, pod: &str) {
        for address in self.nodes.iter().flat_map(|node| pods::own(node)) {
            wait::until(&format!("{pod} reaches {address}"), || {
                traffic::ask(pod, &address, pods::PORT).is_some()
            });
        }
    }

    /// Gives a node its routes to the other nodes' pods again, as its CNI does when the node's link
    /// has been replaced.
    pub fn restore_pod_routes(&self, node: &str) {
        lookalike::route(self, node);
    }

    /// Does what the scheduler and a kubelet would. The pod is a host of the lab with the same
    /// name.
    pub fn start_pod(&self, node: &str, name: &str, app: &str) -> [IpAddr; 2] {
        self.schedule_pod(node, name, app);
        let ips = self.wire_pod(node, name);
        self.report_pod(node, name, &ips);
        ips
    }

    /// Creates a pod in `default` that is bound to the node.
    pub fn schedule_pod(&self, node: &str, name: &str, app: &str) {
        let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "none"}]});
        let pod = json!({"metadata": {"labels": {"app": app}}, "spec": spec});
        self.api.must(Kind::Pod.named(name).within("default").create(pod));
    }

    /// The addresses that the node's next pod will get.
    pub fn next_pod_addresses(&self, node: &str) -> [String; 2] {
        addresses_on(node, 2 + self.cni().pods.lock().unwrap().get(node).unwrap_or(&0))
    }

    /// Gives a scheduled pod its namespace, its link and its addresses.
    pub fn wire_pod(&self, node: &str, name: &str) -> [IpAddr; 2] {
        let addresses = self.next_pod_addresses(node);
        *self.cni().pods.lock().unwrap().entry(node.into()).or_default() += 1;
        net::add_host(name);
        match &self.cni().real {
            Some(programs) => programs.wire_pod(self, node, name, &addresses),
            None => lookalike::wire_pod(self.network(), node, name, &addresses),
        }
        addresses.map(|address| address.parse().unwrap())
    }

    /// Writes a pod's status, as its kubelet would.
    pub fn report_pod(&self, node: &str, name: &str, ips: &[IpAddr]) {
        let all: Vec<_> = ips.iter().map(|ip| json!({"ip": ip})).collect();
        let host = self.uplink(node).ips(node)[0];
        let status = json!({"phase": "Running", "hostIP": host, "podIP": ips[0], "podIPs": all});
        self.api.must(Kind::Pod.named(name).within("default").patch_status_at("", status));
    }

    /// Sets `rp_filter` on every link of every node.
    pub fn filter_reverse_paths(&self, mode: u8) {
        for node in &self.nodes {
            net::sysctl(node, "ipv4/conf/all/rp_filter", &mode.to_string());
        }
    }
}

/// A pod's `hostPort` 80, as the real `portmap` plugin sets it up. Every one of the networks ends
/// with that plugin.
pub struct HostPort<'a> {
    pub node: &'a str,
    pub pod: &'a str,
    pub ips: &'a [String],
    pub container_port: u16,
    /// An empty address stands for all of the node's addresses.
    pub host_ip: &'a str,
}

impl HostPort<'_> {
    pub fn add(&self) {
        self.run("ADD");
    }

    pub fn delete(&self) {
        self.run("DEL");
    }

    fn run(&self, command: &str) {
        let mapping = json!({"hostPort": 80, "containerPort": self.container_port, "protocol": "tcp", "hostIP": self.host_ip});
        let with_length = |ip: &String| json!({"address": format!("{ip}/{}", if ip.contains(':') { 64 } else { 24 })});
        let pod =
            json!({"cniVersion": "1.0.0", "ips": Vec::from_iter(self.ips.iter().map(with_length))});
        let config = json!({
            "cniVersion": "1.0.0", "name": "pods", "type": "portmap", "runtimeConfig": {"portMappings": [mapping]}, "prevResult": pod,
        });
        let mut plugin = tools::command("portmap");
        plugin.envs(plugin_variables(command, self.pod)).env("CNI_PATH", "/");
        net::on(self.node, || tools::feed(&mut plugin, &config.to_string()));
    }
}

/// What a container runtime tells a CNI plugin about a pod.
fn plugin_variables(command: &str, pod: &str) -> [(&'static str, String); 5] {
    [
        ("CNI_COMMAND", command.into()),
        ("CNI_CONTAINERID", pod.into()),
        ("CNI_IFNAME", "eth0".into()),
        ("CNI_NETNS", format!("/run/netns/{pod}")),
        ("CNI_ARGS", format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={pod}")),
    ]
}
