//! The real MetalLB, from the folder that `METALLB_DIR` names, with its own manifest and at its
//! defaults.

use std::path::PathBuf;

use holdfast_cluster::call::Kind;
use serde_json::{Value, json};

use super::Lab;
use crate::lab::net::{LAN, SWITCH};
use crate::lab::{tools, wait};

pub const CONTROLLER: &str = "metallb-controller";
pub const SPEAKER: &str = "metallb-speaker";
const NAMESPACE: &str = "metallb-system";
const MANIFEST: &str = "metallb-native.yaml";

/// The folder, or what it lacks.
pub fn folder() -> Result<PathBuf, String> {
    let contents = [
        ("controller", "the program in controller/ of MetalLB's source"),
        ("speaker", "the program in speaker/ of MetalLB's source"),
        (MANIFEST, "in config/manifests/ of MetalLB's source"),
        ("configsamples", "a folder of MetalLB's source"),
    ];
    tools::folder_of("METALLB_DIR", "MetalLB's programs and files", &contents)
}

/// One of MetalLB's objects. `spec` is in YAML's flow style.
pub fn object(kind: &str, name: &str, spec: &str) -> String {
    let version = if kind == "BGPPeer" { "v1beta2" } else { "v1beta1" };
    format!(
        "---\n{{apiVersion: metallb.io/{version}, kind: {kind}, metadata: {{name: {name}, namespace: {NAMESPACE}}}, spec: {{{spec}}}}}\n"
    )
}

impl Lab {
    /// Applies MetalLB's manifest and `objects`, and starts its programs.
    pub fn start_metallb(&self, objects: &str) {
        let folder = folder().unwrap_or_else(|missing| panic!("{missing}"));
        self.api.kubectl(&format!("apply --server-side -f '{}'", folder.join(MANIFEST).display()));
        // The lab has no Services for the API server to reach a webhook by.
        self.api.kubectl("delete validatingwebhookconfiguration metallb-webhook-configuration");
        self.api.kubectl(r#"patch crd bgppeers.metallb.io --type=merge -p '{"spec":{"conversion":{"strategy":"None","webhook":null}}}'"#);
        self.api.kubectl("wait --for=condition=Established crd --all");
        self.api.apply(objects);
        let key = tools::write("memberlist/secretkey", "a key for the lab alone");
        for (host, part) in
            self.nodes.iter().map(|node| (node.as_str(), "speaker")).chain([(SWITCH, "controller")])
        {
            let pod = format!("{part}-{host}");
            let token =
                self.api.kubectl(&format!("create token {part} -n {NAMESPACE} --duration 24h"));
            let mut command = std::process::Command::new(folder.join(part));
            command.env("KUBECONFIG", self.kubeconfig(&pod, token.trim())).args([
                "--namespace",
                NAMESPACE,
                "--pod-name",
                &pod,
            ]);
            let mut spec = json!({"serviceAccountName": part, "containers": [{"name": part, "image": "none"}]});
            let mut status =
                json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
            if part == "speaker" {
                let ip = LAN.ips(host)[0].to_string();
                command.args([
                    "--node-name",
                    host,
                    "--ml-bindaddr",
                    &ip,
                    "--ml-labels",
                    "app=metallb,component=speaker",
                ]);
                command.args([
                    "--ml-bindport",
                    "7946",
                    "--ml-secret-key-path",
                    key.trim_end_matches("/secretkey"),
                ]);
                spec["nodeName"] = host.into();
                status["podIP"] = ip.into();
            } else {
                command.arg("--webhook-mode=disabled");
            }
            let target = Kind::Pod.named(&pod).within(NAMESPACE);
            let labels = json!({"app": "metallb", "component": part});
            self.api
                .must(target.clone().create(json!({"metadata": {"labels": labels}, "spec": spec})));
            self.api.must(target.patch_status_at("", status));
            self.run.define(host, if part == "speaker" { SPEAKER } else { CONTROLLER }, command);
        }
        self.resume_metallb();
        wait::until("MetalLB has read its pools", || {
            let pools: Value = serde_json::from_str(
                &self.api.kubectl(&format!("get ipaddresspools -n {NAMESPACE} -o json")),
            )
            .unwrap();
            pools["items"][0]["status"].is_object()
        });
    }

    /// Starts those of MetalLB's programs that have been stopped.
    pub fn resume_metallb(&self) {
        self.run.start(SWITCH, CONTROLLER);
        for node in &self.nodes {
            self.run.start(node, SPEAKER);
        }
    }
}
