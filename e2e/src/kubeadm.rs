//! A real kubeadm cluster on the lab's network: kubelet, containerd and Holdfast's own image, with no registry.

use std::cell::OnceCell;
use std::net::SocketAddr;
use std::process::Command;

use serde_json::{Value, json};

use crate::lab::api::Api;
use crate::lab::net::{self, LAN, SWITCH};
use crate::lab::processes::Processes;
use crate::lab::sandbox::{CGROUP_PREFIX, WORK};
use crate::lab::tools::{self, Outcome, write};
use crate::lab::{API_PORT, Lab};
use crate::lab::{pods, traffic, wait};

const MACHINE: &str = "machine";
/// The cluster lives in a sandbox with no route out, so these need not be secret.
const TOKEN: &str = "abcdef.0123456789abcdef";
const CERTIFICATE_KEY: &str = "0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef";

pub struct Kubeadm {
    pub nodes: Vec<String>,
    pub machines: Processes,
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
    /// Machines with every image, and with the static pod that `holdfast-agent manifest` prints for these options.
    pub fn boot(count: u8, vip: &str, options: &str) -> Self {
        net::build();
        LAN.configure(SWITCH, LAN.bridge);
        LAN.route(SWITCH);
        tools::run(
            with_shims(Command::new(tools::repository().join("e2e/kubeadm/images"))).arg(format!("{WORK}/images")),
        );
        let ours =
            std::env::var("HOLDFAST_IMAGE").expect("run this test by `make test-kubeadm`, which builds the image");
        std::fs::copy(ours, format!("{WORK}/images/holdfast.tar")).unwrap();
        let nodes = (1..=count).map(|number| format!("n{number}")).collect();
        let cluster =
            Self { nodes, machines: Processes::default(), vip: traffic::at(vip, API_PORT), lab: OnceCell::new() };
        let manifest = net::shell(SWITCH, &format!("holdfast-agent manifest --address {vip} {options}"));
        for node in &cluster.nodes {
            cluster.assemble(node, &manifest);
        }
        for node in &cluster.nodes {
            wait::until("containerd is up", || {
                cluster.try_on(node, "test -S /run/containerd/containerd.sock").code == Some(0)
            });
            cluster.on(node, &format!("for image in {WORK}/images/*.tar; do ctr -n k8s.io images import $image; done"));
        }
        cluster
    }

    fn assemble(&self, node: &str, manifest: &str) {
        net::add_host(node);
        net::forward(node);
        LAN.plug(node);
        LAN.route(node);
        if self.vip.is_ipv6() {
            net::ip(node, &format!("addr del {}/24 dev eth0", LAN.ips(node)[0]));
        } else {
            pods::create(node);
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
            ("kubernetes/manifests/holdfast.yaml", manifest),
            ("hosts", "127.0.0.1 localhost\n::1 localhost\n"),
            ("resolv.conf", ""),
            ("machine-id", &format!("{:032}\n", net::number(node))),
        ] {
            write(&format!("{node}/disk/etc/{file}"), content);
        }
        let mut machine = with_shims(Command::new(tools::repository().join("e2e/kubeadm/machine")));
        machine.args([disk(node), format!("{CGROUP_PREFIX}-{node}")]);
        self.machines.launch(node, MACHINE, machine);
    }

    pub fn try_on(&self, node: &str, line: &str) -> Outcome {
        let outer = self.machines.id(node, MACHINE).expect("the machine is on");
        let children = || std::fs::read_to_string(format!("/proc/{outer}/task/{outer}/children")).ok();
        let is_first = |id: &String| {
            std::fs::read_to_string(format!("/proc/{id}/status"))
                .is_ok_and(|status| status.contains(&format!("NSpid:\t{id}\t1\n")))
        };
        let first = wait::found("the machine has started", || Some(children()?.trim().to_owned()).filter(is_first));
        let mut command = with_shims(tools::command("nsenter"));
        tools::attempt(
            command.args([
                "--target", &first, "--mount", "--uts", "--ipc", "--net", "--pid", "--cgroup", "sh", "-ec", line,
            ]),
            "",
        )
    }

    #[track_caller]
    pub fn on(&self, node: &str, line: &str) -> String {
        let outcome = self.try_on(node, line);
        assert!(outcome.code == Some(0), "`{line}` failed on {node}:\n{}{}", outcome.out, outcome.errors);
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

    pub fn init(&self) -> &Lab {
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
                "networking": {"serviceSubnet": if self.vip.is_ipv6() { "fd00:96::/112" } else { "10.96.0.0/16" }},
            }),
            json!({
                "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "cgroupDriver": "cgroupfs",
                "oomScoreAdj": 0, "protectKernelDefaults": true, "failSwapOn": false, "imageGCHighThresholdPercent": 100,
                "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%", "nodefs.inodesFree": "0%"},
            }),
            json!({"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration", "mode": "nftables", "conntrack": {"maxPerCore": 0}}),
        ];
        self.kubeadm("n1", "init --upload-certs", documents);
        let servers = self.nodes.iter().map(|node| SocketAddr::new(self.own_address(node), API_PORT)).collect();
        let api = Api::new(format!("{}/etc/kubernetes/admin.conf", disk("n1")), servers);
        self.lab.get_or_init(|| Lab::around(api, self.nodes.clone()))
    }

    pub fn join(&self, node: &str) {
        let discovery = json!({"bootstrapToken": {"apiServerEndpoint": self.vip, "token": TOKEN, "unsafeSkipCAVerification": true}});
        let control_plane = json!({"certificateKey": CERTIFICATE_KEY, "localAPIEndpoint": {"advertiseAddress": self.own_address(node)}});
        self.kubeadm(
            node,
            "join",
            vec![json!({"kind": "JoinConfiguration", "discovery": discovery, "controlPlane": control_plane})],
        );
    }

    /// Nodes are not Ready until they have one.
    pub fn install_cni(&self) {
        let config = json!({"cniVersion": "1.0.0", "name": "none", "plugins": [{"type": "loopback"}]});
        for node in &self.nodes {
            self.on(node, &format!("echo '{config}' >/etc/lab-cni/10.conflist"));
        }
    }

    pub fn is_etcd_leader(&self, node: &str) -> bool {
        let files = "--cacert ca.crt --cert peer.crt --key peer.key";
        self.on(node, &format!("cd /etc/kubernetes/pki/etcd; etcdctl {files} endpoint status")).contains(", true, ")
    }

    pub fn power_off(&self, node: &str) {
        LAN.cut(node);
        self.machines.kill(node, MACHINE);
    }

    pub fn power_on(&self, node: &str) {
        net::shell(node, "holdfast-agent clean; nft flush ruleset; conntrack -F");
        LAN.mend(node);
        self.machines.start(node, MACHINE);
    }

    /// What Holdfast's containers on a node have logged.
    pub fn logs(&self, node: &str, lines: usize) -> String {
        net::try_shell(SWITCH, &format!("cd {}/var/log/pods; tail -n {lines} *holdfast*/*/*.log", disk(node))).out
    }
}

impl Drop for Kubeadm {
    fn drop(&mut self) {
        for node in self.nodes.iter().filter(|_| std::thread::panicking()) {
            self.machines.print_log(node, MACHINE, 10);
            eprintln!(
                "{}",
                net::try_shell(SWITCH, &format!("cd {}/var/log; tail -n 8 *.log | cut -c1-400", disk(node))).out
            );
            eprintln!("{}", self.logs(node, 12));
        }
    }
}
