//! flannel and kube-router's network policies, set up as k3s sets them up for two families.

use serde_json::{Value, json};

use super::real::{Programs, await_health};
use super::{Network, POD_SUBNETS};
use crate::lab::{Lab, tools, wait};

pub fn start(lab: &Lab, programs: &Programs) {
    let backend = if lab.network() == Network::FlannelHostGw { "host-gw" } else { "vxlan" };
    let [v4, v6] = POD_SUBNETS;
    let config =
        json!({"Network": v4, "EnableIPv6": true, "IPv6Network": v6, "Backend": {"Type": backend}});
    let config = tools::write("flannel.json", config.to_string());
    for node in &lab.nodes {
        let mut command = programs.daemon(node, "flanneld");
        command.args(["--kube-subnet-mgr", "--ip-masq", "--kubeconfig-file", &lab.api.kubeconfig]);
        command.args(["--net-config-path", &config]).env("NODE_NAME", node);
        lab.run.launch(node, "flanneld", command);
    }
    for node in &lab.nodes {
        wait::until(&format!("flanneld has written the subnet of {node}"), || {
            assert_eq!(lab.run.crashed(), [], "a program has ended");
            std::fs::exists(format!("{}/run/flannel/subnet.env", Programs::disk(node))).unwrap()
        });
    }
}

pub fn start_kube_router(lab: &Lab, programs: &Programs) {
    for node in &lab.nodes {
        let mut command = programs.daemon(node, "kube-router");
        command.args([
            "--run-router=false",
            "--run-service-proxy=false",
            "--enable-cni=false",
            "--enable-ipv6",
        ]);
        command.arg("--service-cluster-ip-range=10.96.0.0/16,fd00:96::/112");
        command.args(["--kubeconfig", &lab.api.kubeconfig, "--hostname-override", node]);
        lab.run.launch(node, "kube-router", command);
    }
    await_health(lab, "kube-router", 20244, "/healthz");
}

/// The configuration of flannel's CNI plugin.
pub fn plugin() -> Value {
    let delegate = json!({"hairpinMode": true, "forceAddress": true, "isDefaultGateway": true});
    json!({"cniVersion": "1.0.0", "name": "cbr0", "type": "flannel", "delegate": delegate})
}
