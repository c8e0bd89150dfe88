//! A cluster of real parts: etcd, kube-apiserver, kube-proxy and Holdfast's programs, on the lab's
//! network.
//!
//! Whatever a scenario does, it fails if two Nodes ever carried one address's label or if a program
//! crashed.

pub mod api;
pub mod api_connection;
mod api_server;
pub mod cases;
pub mod cilium;
pub mod cni;
mod control;
pub mod cost;
pub mod egress;
pub mod egress_checks;
mod etcd;
pub mod frames;
pub mod gateway;
pub mod guest;
mod holdfast;
mod http;
pub mod judge;
pub mod kube_vip;
mod look;
pub mod manual;
pub mod metallb;
pub mod neighbours;
pub mod net;
mod node_controller;
mod objects;
mod pki;
pub mod pods;
pub mod processes;
mod proxy;
mod racks;
pub mod routers;
pub mod sandbox;
mod setup;
pub mod shared_api;
pub mod tools;
pub mod traffic;
pub mod wait;
pub mod webhook;

use holdfast_cluster::call::Kind;
use serde_json::json;

use self::api::Api;
pub use self::api_server::{ADMIN_TOKEN, API_PORT, API_START, API_VIPS, PROXY_TOKEN};
use self::cni::Cni;
pub use self::control::Request;
use self::net::MANAGEMENT;
pub use self::objects::{BOTH, POOL, V4, V6, endpoints_on_three_nodes, pool, service};
use self::processes::Processes;
pub use self::setup::Setup;

pub const AGENT: &str = "agent";
pub const OPERATOR: &str = "operator";
pub const STATIC_POD: &str = "bootstrap";
pub const API_SERVER: &str = "kube-apiserver";
pub const PROXY: &str = "kube-proxy";

pub struct Lab {
    pub nodes: Vec<String>,
    pub api: Api,
    pub run: Processes,
    setup: Setup,
    cni: Option<Cni>,
}

impl Lab {
    /// Three nodes with kube-proxy, a pod and an agent each, and two operators.
    pub fn start() -> Self {
        Setup::default().start()
    }

    /// A view of a cluster that something else runs, with kube-proxy in this mode.
    pub fn around(api: Api, nodes: Vec<String>, proxy: &'static str) -> Self {
        api.watch_labels();
        Self {
            nodes,
            api,
            run: Processes::default(),
            setup: Setup { proxy: Some(proxy), ..Setup::bare() },
            cni: None,
        }
    }

    pub fn api_hosts(&self) -> Vec<String> {
        control::hosts(&self.setup)
    }

    /// Starts the host's API server unless it runs, and waits until it is ready.
    #[track_caller]
    pub fn start_api_server(&self, host: &str) {
        self.run.start(host, API_SERVER);
        wait::within(API_START, &format!("the API server on {host} is ready"), || {
            self.is_api_ready(host).then_some(())
        });
    }

    /// The first server fills an empty etcd alone, as in a real cluster.
    pub fn start_api_servers(&self) {
        let hosts = self.api_hosts();
        self.start_api_server(&hosts[0]);
        for host in hosts.iter() {
            self.run.start(host, API_SERVER);
        }
    }

    /// Starts the API servers that do not run yet, and waits for all.
    fn await_api_servers(&self) {
        for host in self.api_hosts() {
            self.start_api_server(&host);
        }
    }

    /// Applies `config/`, registers the nodes, and starts what runs on them.
    pub fn install(&self) {
        self.await_api_servers();
        match self.setup.namespace {
            Some(namespace) => {
                self.api.shell(&format!(
                    "helm install holdfast config/chart -n {namespace} --create-namespace"
                ));
                self.api.complete_installation();
            }
            // An upgrade by `kubectl apply` depends on what kubectl has noted on the objects.
            None if self.setup.released => {
                self.api.kubectl(&format!(
                    "apply -k '{}'",
                    holdfast::released().join("config").display()
                ));
                self.api.complete_installation();
            }
            None => self.api.install_manifests(tools::repository()),
        }
        self.start_nodes();
    }

    pub fn start_nodes(&self) {
        for node in &self.nodes {
            self.register(node);
        }
        self.api.watch_labels();
        for node in &self.nodes {
            if let Some(mode) = self.setup.proxy {
                self.start_proxy(node, mode);
            }
            self.define_holdfast(node);
        }
        // A node whose kube-proxy is still starting would rightly be passed over. With API servers
        // on the nodes, kube-proxy itself waits for the control plane's address.
        if self.setup.proxy.is_some() && !self.setup.control_plane {
            for node in &self.nodes {
                self.await_healthy_proxy(node);
            }
        }
        if self.cni.is_some() {
            self.start_pod_network();
        }
        if self.setup.holdfast {
            self.start_holdfast();
        }
        cost::end_setup();
    }

    /// Creates the Node, as its kubelet would.
    pub fn register(&self, node: &str) {
        let mut labels = json!({"kubernetes.io/hostname": node});
        if self.api_hosts().iter().any(|host| host == node) {
            labels["node-role.kubernetes.io/control-plane"] = "".into();
        }
        let addresses =
            self.uplink(node).ips(node).map(|ip| json!({"type": "InternalIP", "address": ip}));
        let status =
            json!({"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]});
        let annotations = json!({"volumes.kubernetes.io/controller-managed-attach-detach": "true"});
        let mut object =
            json!({"metadata": {"labels": labels, "annotations": annotations}, "status": status});
        // Calico allocates from its own pools, so its clusters need not give Nodes any subnets.
        if self.cni.is_some() && self.network() != cni::Network::Calico {
            let subnets = cni::subnets_of(node);
            object["spec"] = json!({"podCIDR": subnets[0], "podCIDRs": subnets});
        }
        self.api.must(Kind::Node.named(node).create(object));
    }

    /// The machine stops at once, and its links keep their carrier.
    pub fn crash(&self, node: &str) {
        for segment in [self.uplink(node), MANAGEMENT] {
            segment.cut(node);
        }
        for name in self.run.names_on(node).iter() {
            self.run.kill(node, name);
        }
    }

    /// The machine comes back with its disk, and with nothing of Holdfast's in its kernel.
    pub fn reboot(&self, node: &str) {
        // The heartbeat names the boot, which a real machine would have left.
        net::shell(
            node,
            &format!("holdfast-agent clean; rm -f {}/heartbeat.json", self.state_dir(node)),
        );
        for segment in [self.uplink(node), MANAGEMENT] {
            segment.mend(node);
        }
        for name in self.run.names_on(node).iter() {
            self.run.start(node, name);
        }
    }

    /// A node that is none of these.
    pub fn other_than(&self, nodes: &[&str]) -> String {
        self.nodes.iter().find(|node| !nodes.contains(&node.as_str())).unwrap().clone()
    }

    fn print_state(&self) {
        let crashed = self.run.crashed();
        for key @ (host, name) in &self.run.list() {
            let unready = name == API_SERVER && !self.is_api_ready(host);
            if crashed.contains(key)
                || unready
                || ![API_SERVER, PROXY, "etcd"].contains(&name.as_str())
            {
                self.run.print_log(host, name, 25);
            }
        }
        for node in self.nodes.iter().take(5) {
            eprintln!(
                "--- addresses of {node}\n{:.600}",
                net::try_shell(node, "ip -brief address").out
            );
        }
        for kind in [Kind::Pool, Kind::Peer, Kind::Assignment, Kind::Service] {
            for object in self.api.try_list(kind).iter().flatten().take(6) {
                let spec = if kind == Kind::Assignment {
                    object["spec"].to_string()
                } else {
                    String::new()
                };
                eprintln!(
                    "--- {kind:?} {} {spec} {}",
                    object["metadata"]["name"], object["status"]
                );
            }
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let doubled = self.api.take_doubled_labels();
        let crashed = self.run.crashed();
        let sound = doubled.is_empty() && crashed.is_empty();
        if std::thread::panicking() || !sound {
            self.print_state();
        }
        assert!(
            sound || std::thread::panicking(),
            "labels on two Nodes: {doubled:?}; crashed: {crashed:?}"
        );
    }
}
