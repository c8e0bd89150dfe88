//! The static pod's manifest.

use std::path::Path;

use anyhow::ensure;
use serde_json::json;

use super::options::Options;

pub const IMAGE: &str = concat!("localhost/holdfast:", env!("CARGO_PKG_VERSION"));

pub fn render(options: &Options, image: &str, state_dir: &Path) -> anyhow::Result<String> {
    options.check()?;
    let mut arguments = vec!["bootstrap".to_owned()];
    arguments.extend(options.address.iter().map(|address| format!("--address={address}")));
    arguments.push(format!("--port={}", options.port));
    arguments.extend(options.interface.iter().map(|name| format!("--interface={name}")));
    arguments.extend(options.extra_port.iter().map(|port| format!("--extra-port={port}")));
    arguments.extend(options.no_filter.then(|| "--no-filter".into()));

    arguments.extend(options.bgp.arguments());
    let (mut volumes, mut mounts) = (Vec::new(), Vec::new());
    for (name, path) in [
        ("state-dir", Some(state_dir)),
        ("ca", options.ca.as_deref()),
        ("client-cert", options.client_cert.as_deref()),
        ("client-key", options.client_key.as_deref()),
        ("bgp-password-file", options.bgp.bgp_password_file.as_deref()),
    ] {
        let Some(path) = path else { continue };
        ensure!(path.is_absolute(), "--{name} {} must be an absolute path on the node", path.display());
        let file = name != "state-dir";
        arguments.push(format!("--{name}={}", path.display()));
        // One file may hold both certificate and key.
        if !mounts.iter().any(|mount: &serde_json::Value| mount["mountPath"] == json!(path)) {
            volumes.push(json!({"name": name, "hostPath": {"path": path, "type": if file { "File" } else { "DirectoryOrCreate" }}}));
            mounts.push(json!({"name": name, "mountPath": path, "readOnly": file}));
        }
    }
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "holdfast", "namespace": "kube-system", "labels": {"app.kubernetes.io/name": "holdfast-bootstrap"}},
        "spec": {
            "hostNetwork": true,
            "priorityClassName": "system-node-critical",
            "priority": 2_000_001_000,
            "volumes": volumes,
            "containers": [{
                "name": "bootstrap",
                "image": image,
                "command": ["/holdfast-agent"],
                "args": arguments,
                "resources": {"requests": {"cpu": "50m", "memory": "24Mi"}},
                "volumeMounts": mounts,
                "securityContext": {
                    "runAsUser": 0,
                    "allowPrivilegeEscalation": false,
                    "readOnlyRootFilesystem": true,
                    "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN", "NET_RAW"]},
                },
            }],
        },
    });
    Ok(serde_saphyr::to_string(&pod)?)
}
