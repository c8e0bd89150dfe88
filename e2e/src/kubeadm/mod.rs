//! A real kubeadm cluster on the lab's network: kubelet, containerd and Holdfast's own image, with
//! no registry.

mod workloads;

use std::cell::OnceCell;
use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};

use crate::lab::api::Api;
use crate::lab::cni::POD_SUBNETS;
use crate::lab::net::{self, LAN, SWITCH};
use crate::lab::processes::Processes;
use crate::lab::sandbox::{self, WORK};
use crate::lab::tools::{self, Outcome, write};
use crate::lab::{API_PORT, Lab};
use crate::lab::{cost, traffic, wait};

pub const IMAGE: &str = "holdfast-amd64.tar";
const SERVICE_SUBNETS: [&str; 2] = ["10.96.0.0/16", "fd00:96::/112"];
/// The controller manager refuses a network that has room for more than 65,536 nodes.
const POD_NETWORKS: [&str; 2] = [POD_SUBNETS[0], "fd00:244::/56"];
const MACHINE: &str = "machine";
/// The cluster lives in a sandbox with no route out, so these need not be secret.
const TOKEN: &str = "abcdef.0123456789abcdef";
const CERTIFICATE_KEY: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

pub struct Kubeadm {
    pub nodes: Vec<String>,
    pub machines: Processes,
    /// The control plane's endpoint.
    vip: SocketAddr,
    lab: OnceCell<Lab>,
}

fn disk(node: &str) -> String {
    format!("{WORK}/{node}/disk")
}

fn with_shims(mut command: Command) -> Command {
    let path = [tools::repository().join("e2e/kubeadm")].into_iter().chain(tools::search_path());
    command.env("PATH", std::env::join_paths(path).unwrap()).env("HOME", "/run");
    command
}

impl Kubeadm {
    /// Machines with every image, and with the static pod that `holdfast-agent manifest` prints for
    /// these options.
    pub fn boot(count: u8, vip: &str, options: &str) -> Self {
        let cluster = Self::boot_plain(count, vip);
        let manifest =
            net::shell(SWITCH, &format!("holdfast-agent manifest --address {vip} {options}"));
        for node in &cluster.nodes {
            cluster.on(node, &format!("ctr -n k8s.io images import {WORK}/{IMAGE}"));
            cluster.on(
                node,
                &format!(
                    "mkdir -p /etc/kubernetes/manifests; cp {} /etc/kubernetes/manifests",
                    write("holdfast.yaml", &manifest)
                ),
            );
        }
        cluster
    }

    /// Machines that have nothing of Holdfast's yet. Its image lies in the lab's folder, as
    /// [`IMAGE`].
    pub fn boot_plain(count: u8, endpoint: &str) -> Self {
        net::build();
        LAN.configure(SWITCH, LAN.bridge);
        LAN.route(SWITCH);
        tools::run(
            with_shims(Command::new(tools::repository().join("e2e/kubeadm/images")))
                .arg(format!("{WORK}/images")),
        );
        let ours = std::env::var("HOLDFAST_IMAGE")
            .expect("run this test by `make test-kubeadm`, which builds the image");
        std::fs::copy(ours, format!("{WORK}/{IMAGE}")).unwrap();
        let nodes = (1..=count).map(|number| format!("n{number}")).collect();
        let cluster = Self {
            nodes,
            machines: Processes::default(),
            vip: traffic::at(endpoint, API_PORT),
            lab: OnceCell::new(),
        };
        for node in &cluster.nodes {
            cluster.assemble(node);
        }
        for node in &cluster.nodes {
            wait::until("containerd is up", || {
                cluster.try_on(node, "test -S /run/containerd/containerd.sock").code == Some(0)
            });
            cluster.on(
                node,
                &format!(
                    "for image in {WORK}/images/*.tar; do ctr -n k8s.io images import $image; done"
                ),
            );
        }
        cluster
    }

    fn assemble(&self, node: &str) {
        net::add_host(node);
        net::forward(node);
        LAN.plug(node);
        LAN.route(node);
        if self.vip.is_ipv6() {
            net::ip(node, &format!("addr del {}/24 dev eth0", LAN.ips(node)[0]));
        }
        let pause = std::fs::read_to_string(format!("{WORK}/images/pause")).unwrap();
        let containerd = format!(
            "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = '{}'\nrestrict_oom_score_adj = true\n\
             cni = {{bin_dir = '/usr/lib/cni', conf_dir = '/etc/lab-cni'}}\n",
            pause.trim()
        );
        // Neither the host name nor the Node's name resolves.
        for (file, content) in [
            ("containerd/config.toml", &containerd[..]),
            ("hosts", "127.0.0.1 localhost\n::1 localhost\n"),
            ("resolv.conf", ""),
            ("machine-id", &format!("{:032}\n", net::number(node))),
        ] {
            write(&format!("{node}/disk/etc/{file}"), content);
        }
        let mut machine = with_shims(Command::new(tools::repository().join("e2e/kubeadm/machine")));
        machine.args([disk(node), sandbox::cgroup(node)]);
        self.machines.launch(node, MACHINE, machine);
    }

    pub fn try_on(&self, node: &str, line: &str) -> Outcome {
        let outer = self.machines.id(node, MACHINE).expect("the machine is on");
        let children =
            || std::fs::read_to_string(format!("/proc/{outer}/task/{outer}/children")).ok();
        let is_first = |id: &String| {
            std::fs::read_to_string(format!("/proc/{id}/status"))
                .is_ok_and(|status| status.contains(&format!("NSpid:\t{id}\t1\n")))
        };
        let first = wait::found("the machine has started", || {
            Some(children()?.trim().to_owned()).filter(is_first)
        });
        let mut command = with_shims(tools::command("nsenter"));
        tools::attempt(
            command.args([
                "--target", &first, "--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup",
                "sh", "-ec", line,
            ]),
            "",
        )
    }

    #[track_caller]
    pub fn on(&self, node: &str, line: &str) -> String {
        let outcome = self.try_on(node, line);
        assert!(
            outcome.code == Some(0),
            "`{line}` failed on {node}:\n{}{}",
            outcome.out,
            outcome.errors
        );
        outcome.out
    }

    fn own_address(&self, node: &str) -> std::net::IpAddr {
        LAN.ips(node)[usize::from(self.vip.is_ipv6())]
    }

    /// Runs kubeadm with these documents. kubelet gets no `--node-ip`.
    fn kubeadm(&self, node: &str, verb: &str, mut documents: Vec<Value>) {
        // Older releases of etcd have neither /livez nor /readyz.
        let probe = |path| json!({"httpGet": {"path": path}});
        let etcd = json!({"name": "etcd", "livenessProbe": probe("/metrics"), "readinessProbe": probe("/health"), "startupProbe": probe("/health")});
        write("patches/etcd+strategic.json", json!({"spec": {"containers": [etcd]}}).to_string());
        let common = json!({
            "apiVersion": "kubeadm.k8s.io/v1beta4",
            "nodeRegistration": {"name": node, "imagePullPolicy": "Never", "ignorePreflightErrors": ["SystemVerification", "Swap"]},
            "patches": {"directory": format!("{WORK}/patches")},
        });
        json_patch::merge(&mut documents[0], &common);
        let config = write(
            &format!("{node}/kubeadm.yaml"),
            documents.iter().map(|document| format!("---\n{document}\n")).collect::<String>(),
        );
        self.on(node, &format!("timeout 300 kubeadm {verb} --config {config}"));
    }

    /// kube-proxy gets this mode.
    pub fn init(&self, proxy: &'static str) -> &Lab {
        let family = usize::from(self.vip.is_ipv6());
        let version = self.on("n1", "kubeadm version --output short");
        let documents = vec![
            json!({
                "kind": "InitConfiguration", "localAPIEndpoint": {"advertiseAddress": self.own_address("n1")},
                "bootstrapTokens": [{"token": TOKEN}], "certificateKey": CERTIFICATE_KEY, "skipPhases": ["addon/coredns"],
            }),
            json!({
                "apiVersion": "kubeadm.k8s.io/v1beta4", "kind": "ClusterConfiguration", "controlPlaneEndpoint": self.vip,
                "kubernetesVersion": version.trim().split(['-', '+']).next(),
                "etcd": {"local": {"imageTag": std::fs::read_to_string(format!("{WORK}/images/etcd")).unwrap().trim()}},
                "networking": {"serviceSubnet": SERVICE_SUBNETS[family], "podSubnet": POD_NETWORKS[family]},
            }),
            json!({
                "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "cgroupfs",
                "oomScoreAdj": 0, "protectKernelDefaults": true, "failSwapOn": false, "imageGCHighThresholdPercent": 100,
                "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%", "nodefs.inodesFree": "0%"},
            }),
            json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": proxy, "conntrack": {"maxPerCore": 0}}),
        ];
        self.kubeadm("n1", "init --upload-certs", documents);
        let servers = self
            .nodes
            .iter()
            .map(|node| SocketAddr::new(self.own_address(node), API_PORT))
            .collect();
        let api = Api::new(format!("{}/etc/kubernetes/admin.conf", disk("n1")), servers);
        cost::end_setup();
        self.lab.get_or_init(|| Lab::around(api, self.nodes.clone(), proxy))
    }

    fn lab(&self) -> &Lab {
        self.lab.get().expect("the cluster has been made")
    }

    pub fn join_control_plane(&self, node: &str) {
        let endpoint = json!({"advertiseAddress": self.own_address(node)});
        self.join(node, json!({"certificateKey": CERTIFICATE_KEY, "localAPIEndpoint": endpoint}));
    }

    pub fn join_as_worker(&self, node: &str) {
        self.join(node, Value::Null);
    }

    fn join(&self, node: &str, control_plane: Value) {
        let discovery = json!({"bootstrapToken": {"apiServerEndpoint": self.vip, "token": TOKEN, "unsafeSkipCAVerification": true}});
        self.kubeadm(
            node,
            "join",
            vec![json!({"kind": "JoinConfiguration", "discovery": discovery, "controlPlane": control_plane})],
        );
    }

    pub fn is_etcd_leader(&self, node: &str) -> bool {
        let files = "--cacert ca.crt --cert peer.crt --key peer.key";
        self.on(node, &format!("cd /etc/kubernetes/pki/etcd; etcdctl {files} endpoint status"))
            .contains(", true, ")
    }

    pub fn power_off(&self, node: &str) {
        LAN.cut(node);
        self.machines.kill(node, MACHINE);
    }

    pub fn power_on(&self, node: &str) {
        net::shell(node, "holdfast-agent clean; nft flush ruleset; conntrack -F");
        self.masquerade(node);
        LAN.mend(node);
        self.machines.start(node, MACHINE);
    }

    /// What Holdfast's containers on a node have logged.
    pub fn logs(&self, node: &str, lines: usize) -> String {
        net::try_shell(
            SWITCH,
            &format!("cd {}/var/log/pods; tail -n {lines} *holdfast*/*/*.log", disk(node)),
        )
        .out
    }
}

impl Drop for Kubeadm {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for node in &self.nodes {
            self.machines.print_log(node, MACHINE, 10);
            eprintln!(
                "{}",
                net::try_shell(
                    SWITCH,
                    &format!("cd {}/var/log; tail -n 8 *.log | cut -c1-400", disk(node))
                )
                .out
            );
            eprintln!("{}", self.logs(node, 12));
        }
    }
}
