//! A lab whose CNI is Cilium: the [`real`] agent, or a [`stand_in`] that CI can run.
//!
//! Every node has two pods. The policies of [`policy`] select one of them, and the [`outside`] host
//! records the source of every packet from both.

pub mod outside;
pub mod real;
pub mod stand_in;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use holdfast_cluster::call::Kind;
use holdfast_cluster::cilium::{CONFIG_MAP, CONFIG_NAMESPACE};
use serde_json::{Value, json};

use self::real::Real;
use self::stand_in::StandIn;
use crate::lab::net::{self, LAN, MANAGEMENT};
use crate::lab::sandbox::WORK;
use crate::lab::{API_PORT, API_VIPS, Lab, Setup};
use crate::lab::{http, pods, tools, traffic, wait};

/// The name of Cilium's agent among a node's processes.
pub const CILIUM: &str = "cilium";
/// The subnets of the outside host, as a policy's `destinationCIDRs`.
pub const OUTSIDE: [&str; 2] = ["203.0.113.0/24", "2001:db8:3::/64"];
pub const SELECTED_APP: &str = "payments";
pub const OTHER_APP: &str = "other";
const ADMISSION_GATE: &[&str] = &[
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Flavour {
    Real,
    StandIn,
}

/// How Cilium handles packets.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Mode {
    /// The chart's defaults: kube-proxy forwards Services, iptables masquerades, and the egress
    /// gateway is off.
    Defaults,
    /// The kube-proxy replacement, BPF masquerading and the egress gateway, with
    /// `bpf.hostLegacyRouting`.
    LegacyRouting,
    /// The same with BPF host routing.
    BpfRouting,
    /// BPF host routing with the egress gateway off.
    NoGateway,
}

impl Mode {
    fn replaces_kube_proxy(self) -> bool {
        self != Self::Defaults
    }

    fn has_gateway(self) -> bool {
        matches!(self, Self::LegacyRouting | Self::BpfRouting)
    }
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub mode: Mode,
    /// kube-proxy runs although Cilium replaces it.
    pub keeps_kube_proxy: bool,
    /// Cilium's load balancer has DSR and Maglev, which need `native_routing`.
    pub dsr: bool,
    /// The API servers serve MutatingAdmissionPolicies, as they do by default from Kubernetes 1.36
    /// on, and the chart has installed its own.
    pub admission: bool,
    /// Cilium's `egressGateway.reconciliationTriggerInterval`.
    pub trigger: Duration,
    /// Pods' traffic is routed between nodes, and not tunnelled. The stand-in always routes it.
    pub native_routing: bool,
    pub host_firewall: bool,
    /// The real Cilium answers ARP and NDP for the Services that its policies select.
    pub l2_announcements: bool,
    /// Cilium leaves Holdfast's labels out of its node's identity, as docs/cilium.md recommends.
    pub ignores_our_labels: bool,
    /// Cilium reaches the API at the control plane's address, as it does when `k8sServiceHost`
    /// names that. The pool `api` has the address. By default Cilium has a path of its own, by the
    /// management network.
    pub through_api_address: bool,
    /// The value for [`Setup::control_plane`].
    pub control_plane: bool,
    pub dmz: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::BpfRouting,
            keeps_kube_proxy: false,
            dsr: false,
            admission: false,
            trigger: wait::seconds(1),
            native_routing: false,
            host_firewall: false,
            l2_announcements: false,
            ignores_our_labels: false,
            through_api_address: false,
            control_plane: false,
            dmz: false,
        }
    }
}

impl Settings {
    /// The layout that most users have: an API server on each node, and Cilium reaching them at the
    /// control plane's address.
    pub fn of_users(mode: Mode) -> Self {
        Self { mode, control_plane: true, through_api_address: true, ..Self::default() }
    }
}

/// The socket of the node's Cilium agent.
pub fn socket(node: &str) -> String {
    format!("{}/cilium.sock", run_directory(node))
}

fn run_directory(node: &str) -> String {
    format!("{WORK}/{node}/cilium")
}

/// Creates Cilium's ConfigMap.
fn publish_config(lab: &Lab, data: &Value) {
    let target = Kind::ConfigMap.named(CONFIG_MAP).within(CONFIG_NAMESPACE);
    lab.api.must(target.create(json!({"data": data})));
}

/// What differs between the real Cilium and the stand-in.
trait Cni {
    /// Applies Cilium's definitions, and defines its agent on every node.
    fn install(&self, lab: &Lab, settings: Settings);

    fn start_agent(&self, lab: &Lab, node: &str);

    /// Connects a pod's namespace to its node, and returns the pod's IPv4 and IPv6 address.
    fn wire_pod(&self, lab: &Lab, node: &str, pod: &str) -> [IpAddr; 2];

    /// Waits for whatever the agent still loads after it first reports that it is healthy.
    fn await_datapath(&self, _lab: &Lab, _node: &str) {}

    /// Text that changes whenever the node's datapath is compiled and loaded again.
    fn datapath(&self, lab: &Lab, node: &str) -> String;
}

pub struct CiliumLab {
    pub lab: Lab,
    cni: Box<dyn Cni>,
    /// The addresses of each node's [`other_pod`], which is also the endpoint of every Service.
    servers: BTreeMap<String, [IpAddr; 2]>,
}

/// The node's pod that policies select.
pub fn selected_pod(node: &str) -> String {
    format!("{SELECTED_APP}-{node}")
}

/// The node's pod that no policy selects.
pub fn other_pod(node: &str) -> String {
    format!("{OTHER_APP}-{node}")
}

fn pod_subnets(node: &str) -> [String; 2] {
    let number = net::number(node);
    [format!("10.245.{number}.0/24"), format!("fd00:245:{number}::/64")]
}

/// A policy for the selected pods' traffic to `destinations`. `gateway` is its `egressGateway`.
pub fn policy(name: &str, destinations: &[&str], gateway: Value) -> String {
    let selectors = json!([{"podSelector": {"matchLabels": {"app": SELECTED_APP}}}]);
    let spec =
        json!({"selectors": selectors, "destinationCIDRs": destinations, "egressGateway": gateway});
    json!({"apiVersion": "cilium.io/v2", "kind": "CiliumEgressGatewayPolicy", "metadata": {"name": name}, "spec": spec})
        .to_string()
}

/// On the management network Cilium uses IPv6 and Holdfast IPv4, so that a test can stall one and
/// not the other.
fn api_server(lab: &Lab, settings: Settings) -> SocketAddr {
    if settings.through_api_address {
        return traffic::at(API_VIPS[0], API_PORT);
    }
    SocketAddr::new(MANAGEMENT.ips(&lab.api_hosts()[0])[1], API_PORT)
}

fn kubeconfig(lab: &Lab, settings: Settings) -> String {
    let mut config: Value =
        serde_json::from_slice(&std::fs::read(&lab.api.kubeconfig).unwrap()).unwrap();
    config["clusters"][0]["cluster"]["server"] =
        format!("https://{}", api_server(lab, settings)).into();
    config["clusters"][0]["cluster"]["tls-server-name"] = holdfast_cluster::API_NAME.into();
    tools::write("cilium.kubeconfig", config.to_string())
}

/// An API server makes its cache of a custom kind at the first request, and turns watches away
/// meanwhile. The servers of a cluster that has been running have theirs.
fn fill_watch_caches(lab: &Lab) {
    for server in lab.api.servers.iter().filter(|_| lab.setup.control_plane) {
        let kinds = "ciliumnodes,ciliumegressgatewaypolicies";
        lab.api.kubectl(&format!("--server https://{server} get {kinds}"));
    }
}

impl CiliumLab {
    /// Starts three nodes with Holdfast, then Cilium, and then the pods.
    pub fn start(flavour: Flavour, settings: Settings) -> Self {
        let cni: Box<dyn Cni> = match flavour {
            Flavour::Real => Box::new(Real::find()),
            Flavour::StandIn => Box::new(StandIn),
        };
        // The stand-in always leaves Services to kube-proxy.
        let has_proxy = flavour == Flavour::StandIn
            || settings.keeps_kube_proxy
            || !settings.mode.replaces_kube_proxy();
        let lab = Setup {
            proxy: has_proxy.then_some("nftables"),
            api_arguments: if settings.admission { ADMISSION_GATE } else { &[] },
            control_plane: settings.control_plane,
            dmz: settings.dmz,
            ..Setup::bare()
        }
        .start();
        if settings.through_api_address {
            lab.apply_pool("api", &format!("controlPlane: {{addresses: [{}]}}", API_VIPS[0]));
            lab.settled(&API_VIPS[..1]);
        }
        outside::start();
        for node in &lab.nodes {
            std::fs::create_dir_all(run_directory(node)).unwrap();
            let subnets = pod_subnets(node);
            lab.api.must(
                Kind::Node
                    .named(node)
                    .patch(json!({"spec": {"podCIDR": subnets[0], "podCIDRs": subnets}})),
            );
        }
        cni.install(&lab, settings);
        if settings.admission {
            lab.api.shell(
                "helm template holdfast config/chart --kube-version 1.34.0 \
                 --api-versions admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy \
                 --show-only templates/cilium-admission.yaml | kubectl apply -f -",
            );
        }
        fill_watch_caches(&lab);
        for node in &lab.nodes {
            cni.start_agent(&lab, node);
        }
        let mut cluster = Self { lab, cni, servers: BTreeMap::new() };
        for node in cluster.lab.nodes.clone() {
            cluster.await_cilium(&node);
            cluster.create_pod(&node, &selected_pod(&node), SELECTED_APP);
            let ips = cluster.create_pod(&node, &other_pod(&node), OTHER_APP);
            for ip in ips {
                pods::serve(&other_pod(&node), &node, SocketAddr::new(ip, pods::PORT));
            }
            cluster.servers.insert(node, ips);
        }
        for node in &cluster.lab.nodes {
            cluster.cni.await_datapath(&cluster.lab, node);
        }
        cluster
    }

    /// Does what a kubelet would.
    pub fn create_pod(&self, node: &str, name: &str, app: &str) -> [IpAddr; 2] {
        self.lab.schedule_pod(node, name, app);
        net::add_host(name);
        let ips = self.cni.wire_pod(&self.lab, node, name);
        self.lab.report_pod(node, name, &ips);
        ips
    }

    #[track_caller]
    fn await_cilium(&self, node: &str) {
        // Three real agents compile their datapaths at once.
        wait::within(wait::seconds(300), &format!("Cilium runs on {node}"), || {
            assert_eq!(self.lab.run.crashed(), [], "a program has ended");
            http::get(node, http::local(9879), "/healthz")
        });
    }

    /// Kills the node's Cilium agent. What it has put into the kernel stays.
    pub fn stop_cilium(&self, node: &str) {
        self.lab.run.kill(node, CILIUM);
    }

    #[track_caller]
    pub fn start_cilium(&self, node: &str) {
        self.cni.start_agent(&self.lab, node);
        self.await_cilium(node);
    }

    /// The node's Cilium agent runs, and hears nothing from the API until [`Self::unstall`].
    pub fn stall(&self, node: &str) {
        let rule = format!("type filter hook input priority 0; tcp sport {API_PORT} drop;");
        net::nft(node, &format!("table ip6 stall {{ chain input {{ {rule} }}; }}"));
    }

    pub fn unstall(&self, node: &str) {
        net::nft(node, "delete table ip6 stall");
    }

    /// Cuts the node off from the LAN and from the API.
    pub fn cut(&self, node: &str) {
        net::drop_frames(node, &[LAN, MANAGEMENT]);
    }

    pub fn heal(&self, node: &str) {
        net::pass_frames(node);
    }

    /// Text that changes whenever Cilium compiles and loads the node's datapath again.
    pub fn datapath(&self, node: &str) -> String {
        self.cni.datapath(&self.lab, node)
    }

    /// Creates a [`crate::lab::service`] whose only endpoint is the other pod of `node`.
    pub fn create_service(&self, name: &str, changes: &str, node: &str) {
        self.lab.write_slices(
            name,
            self.servers[node].map(|ip| json!([{"addresses": [ip], "nodeName": node}])),
        );
        self.lab.api.must(crate::lab::service(name, changes));
    }

    /// Applies the policy that docs/cilium.md recommends for an IPv4 address.
    pub fn follow(&self, address: &str) {
        let selector = json!({"matchLabels": {crate::lab::api::label_of(address): "true"}});
        self.lab.api.apply_yaml(&policy(
            "out",
            &OUTSIDE[..1],
            json!({"nodeSelector": selector, "egressIP": address}),
        ));
    }

    /// Applies a policy that selects kube-vip's label, for the control plane's address.
    pub fn follow_control_plane(&self) {
        let selector = json!({"matchLabels": {"kube-vip.io/has-ip": API_VIPS[0]}});
        let gateway = json!({"nodeSelector": selector, "egressIP": API_VIPS[0]});
        self.lab.api.apply_yaml(&policy("out", &OUTSIDE[..1], gateway));
    }

    /// Puts the addresses and the operator's leader on the node, with two standbys each.
    pub fn gather_on(&self, node: &str, addresses: &[&str]) {
        let lab = &self.lab;
        for address in addresses {
            lab.move_when_eligible(address, node);
            wait::until("it has two standbys", || lab.standbys(address).len() == 2);
        }
        lab.lead_from(node);
    }

    /// The CiliumNodes that carry the address's label.
    pub fn labelled(&self, address: &str) -> Vec<String> {
        self.lab.api.carriers(Kind::CiliumNode, address)
    }
}
