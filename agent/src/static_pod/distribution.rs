//! What each kind of cluster needs of the static pod.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::options::Options;

/// Nodes join RKE2 through its supervisor.
const RKE2_SUPERVISOR: u16 = 9345;
/// Talos workers get their certificates from trustd, which they look for at the cluster's endpoint
/// too.
const TALOS_TRUSTD: u16 = 50001;
const KUBELET_PKI: &str = "/var/lib/kubelet/pki";

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq, Eq)]
pub enum Distribution {
    /// A file for /etc/kubernetes/manifests
    Kubeadm,
    /// A file for /var/lib/rancher/rke2/agent/pod-manifests
    Rke2,
    /// A file for /var/lib/rancher/k3s/agent/pod-manifests
    K3s,
    /// A patch for the control plane's machine configuration
    Talos,
    /// An entry to add to the `files` of a KubeadmControlPlane
    ClusterApi,
}

impl Distribution {
    /// Adds what the distribution needs. Files that the user has named are kept.
    pub fn complete(self, options: &mut Options) {
        // kube-proxy's certificate has the fewest rights of those that are written before kubelet
        // starts.
        let rancher = |name: &str| {
            let file = |file: &str| PathBuf::from(format!("/var/lib/rancher/{name}/agent/{file}"));
            (
                Some(file("server-ca.crt")),
                file("client-kube-proxy.crt"),
                file("client-kube-proxy.key"),
            )
        };
        let kubelets = Path::new(KUBELET_PKI).join("kubelet-client-current.pem");
        let ((ca, certificate, key), port) = match self {
            Self::Kubeadm | Self::ClusterApi => return,
            Self::Rke2 => (rancher("rke2"), Some(RKE2_SUPERVISOR)),
            Self::K3s => (rancher("k3s"), None),
            Self::Talos => ((None, kubelets.clone(), kubelets), Some(TALOS_TRUSTD)),
        };
        options.ca = options.ca.take().or(ca);
        options.client_cert.get_or_insert(certificate);
        options.client_key.get_or_insert(key);
        options
            .extra_port
            .extend(port.filter(|port| !options.no_filter && !options.extra_port.contains(port)));
    }

    /// What to print for this pod.
    pub fn wrap(self, pod: Value) -> anyhow::Result<Value> {
        Ok(match self {
            Self::Kubeadm | Self::Rke2 | Self::K3s => pod,
            // Talos 1.14 refuses `machine.kubelet` beside its KubeletConfig document. kubelet need
            // not see the state directory, because containerd makes and mounts it.
            Self::Talos => json!({"machine": {"pods": [pod]}}),
            Self::ClusterApi => {
                let content = serde_saphyr::to_string(&pod)?;
                let file = json!({"path": "/etc/kubernetes/manifests/holdfast.yaml", "owner": "root:root", "permissions": "0644", "content": content});
                json!({"spec": {"kubeadmConfigSpec": {"files": [file]}}})
            }
        })
    }
}

/// The directory to mount in place of a file. kubelet's certificate is a link, which it points at a
/// new file now and then.
pub fn directory_for(file: &Path) -> Option<&Path> {
    file.parent().filter(|parent| *parent == Path::new(KUBELET_PKI))
}
