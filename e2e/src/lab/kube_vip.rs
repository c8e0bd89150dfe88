//! The real kube-vip, from the folder that `KUBE_VIP_DIR` names, as its own manifest generator sets
//! it up.

use std::path::PathBuf;

use holdfast_cluster::call::Kind;
use serde_json::{Value, json};

use super::api::{items, text};
use super::{Lab, api_server, cni, tools};

pub const KUBE_VIP: &str = "kube-vip";
/// Without this, an API server with etcd 3.4 shows kube-vip no Services.
pub const API_ARGUMENTS: &[&str] = &["--feature-gates=WatchList=false"];
const NAMESPACE: &str = "kube-system";
/// kube-vip ends when it loses a Lease, and kubelet starts it again.
const RESTARTING: &str =
    r#"trap 'kill $!; wait; exit' TERM; while true; do "$@" & wait; sleep 1 & wait; done"#;

/// The program, or what is missing.
pub fn program() -> Result<PathBuf, String> {
    let contents = [(KUBE_VIP, "the program of kube-vip/kube-vip")];
    Ok(tools::folder_of("KUBE_VIP_DIR", "kube-vip's program", &contents)?.join(KUBE_VIP))
}

pub struct KubeVip<'a> {
    lab: &'a Lab,
    /// The DaemonSet, or the static pod.
    manifest: Value,
}

impl<'a> KubeVip<'a> {
    /// Defines kube-vip on every node as `kube-vip manifest ARGUMENTS` has it, and starts none.
    pub fn install(lab: &'a Lab, arguments: &str) -> Self {
        let program = program().unwrap_or_else(|missing| panic!("{missing}"));
        let generate = |arguments: &str| {
            let mut command = std::process::Command::new(&program);
            tools::run(command.arg("manifest").args(arguments.split_whitespace()))
        };
        lab.api.apply(&generate("rbac"));
        lab.api.kubectl(&format!("create serviceaccount default -n {NAMESPACE}"));
        let token = lab.api.kubectl(&format!("create token {KUBE_VIP} -n {NAMESPACE}"));
        // kube-vip reads the cluster's subnets from this pod's command.
        let command = [
            "--cluster-cidr=10.244.0.0/16,fd00:244::/32",
            "--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112",
        ];
        lab.api.must(Kind::Pod.named("kube-controller-manager").within(NAMESPACE).create(json!({
            "metadata": {"labels": {"component": "kube-controller-manager"}},
            "spec": {"containers": [{"name": "main", "image": "none", "command": command}]},
        })));
        let this = Self { lab, manifest: serde_saphyr::from_str(&generate(arguments)).unwrap() };
        let container = &this.pod()["spec"]["containers"][0];
        for node in &lab.nodes {
            let mut command = cni::confined_daemon(node);
            command.args(["bash", "-c", RESTARTING, KUBE_VIP]).arg(&program);
            command.args(items(&container["args"]).iter().map(text));
            for variable in items(&container["env"]) {
                // The only reference is to the node's name.
                command.env(text(&variable["name"]), variable["value"].as_str().unwrap_or(node));
            }
            let name = format!("{node}/{KUBE_VIP}");
            let kubeconfig = api_server::kubeconfig(&name, api_server::managed(node), token.trim());
            command.env("k8s_config_file", kubeconfig);
            lab.run.define(node, KUBE_VIP, command);
        }
        this
    }

    fn is_daemon_set(&self) -> bool {
        self.manifest["kind"] == "DaemonSet"
    }

    fn pod(&self) -> &Value {
        if self.is_daemon_set() { &self.manifest["spec"]["template"] } else { &self.manifest }
    }

    /// Does what the node's kubelet would.
    pub fn start(&self, node: &str) {
        let mut pod = json!({"spec": self.pod()["spec"]});
        pod["spec"]["nodeName"] = node.into();
        if self.is_daemon_set() {
            self.lab.api.apply(&self.manifest.to_string());
            let uid = self.lab.api.kubectl(&format!(
                "get daemonset -n {NAMESPACE} -o jsonpath='{{.items[0].metadata.uid}}'"
            ));
            let name = &self.manifest["metadata"]["name"];
            let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": name, "uid": uid, "controller": true});
            pod["metadata"] = json!({"ownerReferences": [owner]});
        }
        let target = Kind::Pod.named(format!("{KUBE_VIP}-{node}")).within(NAMESPACE);
        self.lab.api.must(target.create(pod));
        self.lab.run.start(node, KUBE_VIP);
    }

    pub fn stop(&self, node: &str) {
        self.lab.run.stop(node, KUBE_VIP);
        self.lab.api.kubectl(&format!("delete pod -n {NAMESPACE} {KUBE_VIP}-{node} --force"));
    }

    /// Makes a Lease that only the node's kube-vip can take, and so chooses the first leader.
    pub fn elect(&self, lease: &str, node: &str) {
        let (namespace, name) = lease.split_once('/').unwrap();
        let spec = json!({"holderIdentity": node, "leaseDurationSeconds": 300});
        self.lab.api.must(Kind::Lease.named(name).within(namespace).create(json!({"spec": spec})));
    }
}
