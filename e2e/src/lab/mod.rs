//! A cluster of real parts: etcd, kube-apiserver, kube-proxy and Holdfast's programs, on the lab's network.
//!
//! Whatever a scenario does, it fails if two Nodes ever carried one address's label or if a program crashed.

pub mod api;
pub mod api_connection;
pub mod cilium;
mod control;
pub mod egress;
pub mod fabric;
pub mod frames;
pub mod gateway;
pub mod guest;
pub mod herd;
mod holdfast;
mod look;
pub mod manual;
pub mod metallb;
pub mod neighbours;
pub mod net;
mod objects;
mod pki;
pub mod pods;
pub mod processes;
pub mod routers;
pub mod sandbox;
pub mod tools;
pub mod traffic;
pub mod wait;
pub mod webhook;

use holdfast_cluster::call::Kind;
use serde_json::json;

use self::api::Api;
pub use self::control::{API_PORT, API_VIPS, PROXY_TOKEN, Request};
use self::net::{DMZ, LAN, MANAGEMENT, ROUTER};
pub use self::objects::{BOTH, POOL, V4, V6, endpoint_everywhere, pool, service};
use self::processes::Processes;

pub const AGENT: &str = "agent";
pub const OPERATOR: &str = "operator";
pub const STATIC_POD: &str = "bootstrap";
pub const API_SERVER: &str = "kube-apiserver";
pub const PROXY: &str = "kube-proxy";

pub struct Setup {
    pub nodes: u8,
    /// kube-proxy's mode, or none to do without it and without pods.
    pub proxy: Option<&'static str>,
    /// The least time between two of kube-proxy's syncs.
    pub proxy_pause: &'static str,
    /// Each of the first three nodes has an API server, and no other host does.
    pub control_plane: bool,
    pub anonymous: bool,
    /// The API servers listen only on their hosts' IPv4 addresses on the management network.
    pub bound: bool,
    /// Holdfast is installed there by its chart. Absent: it is installed from the plain manifests.
    pub namespace: Option<&'static str>,
    /// Nodes and router are on a second subnet too.
    pub dmz: bool,
    /// Holdfast's programs are started.
    pub holdfast: bool,
    /// They are those of the latest release, with its manifests, until [`Lab::upgrade`].
    pub released: bool,
    pub operator_arguments: &'static [&'static str],
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            nodes: 3,
            proxy: Some("nftables"),
            proxy_pause: "1s",
            control_plane: false,
            anonymous: true,
            bound: false,
            namespace: None,
            dmz: false,
            holdfast: true,
            released: false,
            operator_arguments: &[],
        }
    }
}

pub struct Lab {
    pub nodes: Vec<String>,
    pub api: Api,
    pub run: Processes,
    setup: Setup,
}

impl Setup {
    pub fn start(self) -> Lab {
        let lab = self.wire();
        lab.start_api_servers();
        lab.install();
        lab
    }

    /// The network and etcd, with no API server yet.
    pub fn wire(self) -> Lab {
        net::build();
        if self.dmz {
            DMZ.create();
            DMZ.plug(ROUTER);
        }
        let nodes: Vec<_> = (1..=self.nodes).map(|number| format!("n{number}")).collect();
        for node in &nodes {
            net::add_host(node);
            net::forward(node);
            for segment in [LAN, MANAGEMENT].into_iter().chain(self.dmz.then_some(DMZ)) {
                segment.plug(node);
            }
            LAN.route(node);
            if self.proxy.is_some() {
                pods::create(node);
            }
        }
        let run = Processes::default();
        Lab { api: control::prepare(&self, &run), nodes, run, setup: self }
    }
}

impl Lab {
    /// Three nodes with kube-proxy and an agent each, and two operators.
    pub fn start() -> Self {
        Setup::default().start()
    }

    /// The same view of a cluster that something else runs.
    pub fn around(api: Api, nodes: Vec<String>) -> Self {
        api.watch_labels();
        Self { nodes, api, run: Processes::default(), setup: Setup::default() }
    }

    pub fn api_hosts(&self) -> Vec<String> {
        control::hosts(&self.setup)
    }

    /// The first fills an empty etcd alone, as in a real cluster.
    pub fn start_api_servers(&self) {
        let hosts = self.api_hosts();
        self.run.start(&hosts[0], API_SERVER);
        wait::until("the first API server is ready", || self.is_api_ready(&hosts[0]));
        for host in hosts.iter() {
            self.run.start(host, API_SERVER);
        }
    }

    /// Registers the nodes, applies `config/`, and starts what runs on them.
    pub fn install(&self) {
        for host in self.api_hosts().iter() {
            wait::until("the API server is ready", || self.is_api_ready(host));
        }
        let tree = if self.setup.released { holdfast::released() } else { tools::repository().into() };
        match self.setup.namespace {
            Some(namespace) => {
                self.api.shell(&format!("helm install holdfast config/chart -n {namespace} --create-namespace"))
            }
            None => self.api.kubectl(&format!("apply -k '{}'", tree.join("config").display())),
        };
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
        // A node whose kube-proxy is still starting would rightly be passed over. With API servers on the nodes, kube-proxy
        // itself waits for the control plane's address.
        for node in
            self.nodes.iter().filter(|_| self.setup.proxy.is_some() && self.setup.holdfast && !self.setup.control_plane)
        {
            self.await_healthy_proxy(node);
        }
        if self.setup.holdfast {
            self.start_holdfast();
        }
    }

    /// Creates the Node, as its kubelet would.
    pub fn register(&self, node: &str) {
        let mut labels = json!({"kubernetes.io/hostname": node});
        if self.api_hosts().iter().any(|host| host == node) {
            labels["node-role.kubernetes.io/control-plane"] = "".into();
        }
        let addresses = LAN.ips(node).map(|ip| json!({"type": "InternalIP", "address": ip}));
        let status = json!({"addresses": addresses, "conditions": [{"type": "Ready", "status": "True"}]});
        self.api.must(Kind::Node.named(node).create(json!({"metadata": {"labels": labels}, "status": status})));
    }

    fn start_proxy(&self, node: &str, mode: &str) {
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": self.kubeconfig("kube-proxy", control::PROXY_TOKEN)},
            "hostnameOverride": node,
            "mode": mode,
            mode: {"minSyncPeriod": self.setup.proxy_pause},

            "oomScoreAdj": 0,
            // The size of the table is the machine's, not the namespace's.
            "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        });
        let mut command = tools::command(PROXY);
        command.arg("--config").arg(tools::write(&format!("{node}/proxy.json"), config.to_string()));
        self.run.launch(node, PROXY, command);
    }

    pub fn await_healthy_proxy(&self, node: &str) {
        wait::until(&format!("kube-proxy on {node} is healthy"), || {
            net::try_shell(node, "curl --fail --silent http://127.0.0.1:10256/livez").code == Some(0)
        });
    }

    /// kube-proxy dies, and its rules go too, so that the node forwards nothing. It must be in nftables mode.
    pub fn break_proxy(&self, node: &str) {
        self.run.kill(node, PROXY);
        net::shell(node, "nft delete table ip kube-proxy; nft delete table ip6 kube-proxy; conntrack -F");
    }

    /// The machine stops at once, and its links keep their carrier.
    pub fn crash(&self, node: &str) {
        for segment in [LAN, MANAGEMENT] {
            segment.cut(node);
        }
        for name in self.run.names_on(node).iter() {
            self.run.kill(node, name);
        }
    }

    /// The machine comes back with its disk, and with nothing of Holdfast's in its kernel.
    pub fn reboot(&self, node: &str) {
        // The heartbeat names the boot, which a real machine would have left.
        net::shell(node, &format!("holdfast-agent clean; rm -f {}/heartbeat.json", self.state_dir(node)));
        for segment in [LAN, MANAGEMENT] {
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
            if crashed.contains(key) || unready || ![API_SERVER, PROXY, "etcd"].contains(&name.as_str()) {
                self.run.print_log(host, name, 25);
            }
        }
        for node in self.nodes.iter().take(5) {
            eprintln!("--- addresses of {node}\n{:.600}", net::try_shell(node, "ip -brief address").out);
        }
        for kind in [Kind::Pool, Kind::Peer, Kind::Assignment, Kind::Service] {
            for object in self.api.try_list(kind).iter().flatten().take(6) {
                let spec = if kind == Kind::Assignment { object["spec"].to_string() } else { String::new() };
                eprintln!("--- {kind:?} {} {spec} {}", object["metadata"]["name"], object["status"]);
            }
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let (doubled, crashed) = (self.api.take_doubled_labels(), self.run.crashed());
        let sound = doubled.is_empty() && crashed.is_empty();
        if std::thread::panicking() || !sound {
            self.print_state();
        }
        assert!(sound || std::thread::panicking(), "labels on two Nodes: {doubled:?}; crashed: {crashed:?}");
    }
}
