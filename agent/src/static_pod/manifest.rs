//! The static pod's manifest.

use std::path::Path;

use anyhow::ensure;
use serde_json::{Value, json};

use super::distribution::{Distribution, directory_for};
use super::options::Options;

/// A build for a release knows the name under which its image is published.
pub const IMAGE: &str = match option_env!("HOLDFAST_PUBLISHED_IMAGE") {
    Some(image) => image,
    None => concat!("localhost/holdfast:", env!("CARGO_PKG_VERSION")),
};

pub fn render(
    mut options: Options,
    distribution: Distribution,
    image: &str,
    state_dir: &Path,
) -> anyhow::Result<String> {
    options.check()?;
    distribution.complete(&mut options);
    Ok(serde_saphyr::to_string(&distribution.wrap(pod(&options, image, state_dir)?)?)?)
}

fn pod(options: &Options, image: &str, state_dir: &Path) -> anyhow::Result<Value> {
    let mut arguments = vec!["bootstrap".to_owned()];
    arguments.extend(options.address.iter().map(|address| format!("--address={address}")));
    arguments.push(format!("--port={}", options.port));
    arguments.extend(options.interface.iter().map(|name| format!("--interface={name}")));
    arguments.extend(options.extra_port.iter().map(|port| format!("--extra-port={port}")));
    arguments.extend(options.no_filter.then(|| "--no-filter".into()));

    arguments.extend(options.bgp.arguments());
    let mut volumes = Vec::new();
    let mut mounts = Vec::new();
    for (name, path) in [
        ("state-dir", Some(state_dir)),
        ("ca", options.ca.as_deref()),
        ("client-cert", options.client_cert.as_deref()),
        ("client-key", options.client_key.as_deref()),
        ("bgp-password-file", options.bgp.bgp_password_file.as_deref()),
    ] {
        let Some(path) = path else { continue };
        ensure!(
            path.is_absolute(),
            "--{name} {} must be an absolute path on the node",
            path.display()
        );
        arguments.push(format!("--{name}={}", path.display()));
        let read_only = name != "state-dir";
        let (path, kind) = match directory_for(path) {
            None if read_only => (path, "File"),
            directory => (directory.unwrap_or(path), "DirectoryOrCreate"),
        };
        // One file may hold both certificate and key.
        if !mounts.iter().any(|mount: &Value| mount["mountPath"] == json!(path)) {
            volumes.push(json!({"name": name, "hostPath": {"path": path, "type": kind}}));
            mounts.push(json!({"name": name, "mountPath": path, "readOnly": read_only}));
        }
    }
    Ok(json!({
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
                    // SELinux lets no ordinary container write to a host directory.
                    "seLinuxOptions": {"type": "spc_t", "level": "s0"},
                    "capabilities": {"drop": ["ALL"], "add": ["NET_ADMIN", "NET_RAW"]},
                },
            }],
        },
    }))
}
