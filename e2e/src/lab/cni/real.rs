//! The real programs of the networks, from the folder that `CNI_DIR` names. `e2e/cni/confine` keeps
//! each to its node.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use super::{Network, calico, flannel};
use crate::lab::api::{items, text};
use crate::lab::sandbox::WORK;
use crate::lab::{Lab, http, net, tools, wait};

const VARIABLE: &str = "CNI_DIR";
/// What the folder must hold, and where that comes from.
const CONTENTS: [(&str, &str); 6] = [
    ("flanneld", "the program of flannel-io/flannel"),
    ("flannel", "the program of flannel-io/cni-plugin"),
    ("kube-router", "the program in cmd/kube-router/ of cloudnativelabs/kube-router"),
    ("calico-felix", "the program in felix/cmd/calico-felix/ of projectcalico/calico"),
    ("calico", "the program in cni-plugin/cmd/calico/ of projectcalico/calico"),
    (
        "crds/crd.projectcalico.org_ippools.yaml",
        "in the folder libcalico-go/config/crd/ of projectcalico/calico",
    ),
];

pub struct Programs {
    pub(super) dir: PathBuf,
}

impl Programs {
    /// The programs, or everything that is missing.
    pub fn find() -> Result<Self, String> {
        let dir = tools::folder_of(VARIABLE, "flannel, kube-router and Calico", &CONTENTS)?;
        if !std::path::Path::new("/proc/sys/net/bridge").exists() {
            return Err(
                "flannel needs the kernel's module br_netfilter: run `modprobe br_netfilter`"
                    .into(),
            );
        }
        Ok(Self { dir })
    }

    pub(super) fn if_named() -> Option<Self> {
        std::env::var_os(VARIABLE).filter(|dir| !dir.is_empty())?;
        Some(Self::find().unwrap_or_else(|missing| panic!("{missing}")))
    }

    /// The folder that has the node's own `/run`, `/var/lib` and `/var/log`.
    pub(super) fn disk(node: &str) -> String {
        format!("{WORK}/{node}/cni")
    }

    fn confined(node: &str) -> Command {
        let mut command = tools::command("unshare");
        command
            .arg("--mount")
            .arg(tools::repository().join("e2e/cni/confine"))
            .arg(Self::disk(node));
        command
    }

    /// A program that runs for as long as the node.
    pub(super) fn daemon(&self, node: &str, program: &str) -> Command {
        let mut command = confined_daemon(node);
        command.arg(self.dir.join(program));
        command
    }

    pub(super) fn start(&self, lab: &Lab) {
        let network = lab.network();
        if network != Network::Calico {
            flannel::start(lab, self);
        }
        if network.has_felix() {
            calico::start(lab, self);
        } else {
            flannel::start_kube_router(lab, self);
        }
    }

    /// Runs the network's CNI plugin, which must give the pod `addresses`.
    pub(super) fn wire_pod(&self, lab: &Lab, node: &str, pod: &str, addresses: &[String; 2]) {
        let config = if lab.network().has_felix() {
            calico::prepare_pod(lab, node, pod, addresses)
        } else {
            flannel::plugin()
        };
        let standard = tools::find("host-local").parent().unwrap().to_owned();
        let path =
            std::env::join_paths([self.dir.clone(), calico::IPAM_FOLDER.into(), standard]).unwrap();
        let mut plugin = Self::confined(node);
        plugin
            .arg(self.dir.join(text(&config["type"])))
            .envs(super::plugin_variables("ADD", pod))
            .env("CNI_PATH", path);
        let result = net::on(node, || tools::feed(&mut plugin, &config.to_string()));
        let result: Value = serde_json::from_str(&result).unwrap();
        let mut given = Vec::new();
        for entry in items(&result["ips"]) {
            given.push(text(&entry["address"]).parse::<ipnet::IpNet>().unwrap().addr().to_string());
        }
        given.sort();
        assert_eq!(given, addresses, "the addresses of {pod}");
    }
}

/// Runs the program that the caller adds as an argument. It can mount nothing and load no module.
pub fn confined_daemon(node: &str) -> Command {
    let mut command = Programs::confined(node);
    command.args([
        "setpriv",
        "--inh-caps=-all",
        "--bounding-set=-all,+net_admin,+net_raw,+net_bind_service",
    ]);
    command
}

/// Waits until a program answers at this port and path on every node.
pub(super) fn await_health(lab: &Lab, program: &str, port: u16, path: &str) {
    for node in &lab.nodes {
        wait::until(&format!("{program} is ready on {node}"), || {
            assert_eq!(lab.run.crashed(), [], "a program has ended");
            http::get(node, http::local(port), path).is_some()
        });
    }
}
