//! The real Cilium agent, from the folder that `CILIUM_DIR` names. Each node's agent is confined to
//! namespaces of its own, which `e2e/cilium/machine` makes.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

use super::{CILIUM, Cni, Mode, Settings};
use crate::lab::Lab;
use crate::lab::api::{items, text};
use crate::lab::net::SWITCH;
use crate::lab::sandbox::{self, WORK};
use crate::lab::{cni, tools, wait};

const MACHINE: &str = "cilium-machine";
const OPERATOR: &str = "cilium-operator";
/// What the folder must hold, and where Cilium's source tree has it.
const CONTENTS: [(&str, &str); 5] = [
    ("cilium-agent", "the program in daemon/ of Cilium's source"),
    ("cilium-cni", "the program in plugins/cilium-cni/ of Cilium's source"),
    ("bpf/bpf_host.c", "in the folder bpf/ of Cilium's source"),
    (
        "crds/v2/ciliumnodes.yaml",
        "in the folder pkg/k8s/apis/cilium.io/client/crds/ of Cilium's source",
    ),
    ("chart/Chart.yaml", "in the folder install/kubernetes/cilium/ of Cilium's source"),
];

pub struct Real {
    dir: PathBuf,
}

/// The folder with Cilium in it, or everything that is missing.
pub fn folder() -> Result<PathBuf, String> {
    let dir = tools::folder_of("CILIUM_DIR", "Cilium's programs and files", &CONTENTS)?;
    let mut missing = Vec::new();
    if !tools::search_path().iter().chain([&dir]).any(|place| place.join("clang").is_file()) {
        missing
            .push("clang is missing: put version 18 or later on PATH, or link it into CILIUM_DIR");
    }
    if !nix::unistd::geteuid().is_root() {
        missing.push("Cilium loads BPF programs, which needs root");
    }
    if missing.is_empty() { Ok(dir) } else { Err(missing.join("\n")) }
}

/// Cilium's operator, which only the test of a migration needs, or everything that is missing.
pub fn operator() -> Result<PathBuf, String> {
    folder()?;
    let contents = [(OPERATOR, "the program in operator/ of Cilium's source")];
    Ok(tools::folder_of("CILIUM_DIR", "Cilium's programs and files", &contents)?.join(OPERATOR))
}

/// Starts Cilium's operator anew, with this value for the chart's `enableLBIPAM`.
pub fn restart_operator(lab: &Lab, allocates: bool) {
    if lab.run.names_on(SWITCH).iter().any(|name| name == OPERATOR) {
        lab.run.stop(SWITCH, OPERATOR);
    }
    tools::write("cilium-config/enable-lb-ipam", allocates.to_string());
    let mut command = cni::confined_daemon(SWITCH);
    command.arg(operator().unwrap()).arg(format!("--config-dir={WORK}/cilium-config"));
    command.env("CILIUM_K8S_NAMESPACE", "kube-system").env("HOME", "/var/lib");
    lab.run.launch(SWITCH, OPERATOR, command);
}

impl Real {
    pub(super) fn find() -> Self {
        Self { dir: folder().unwrap_or_else(|missing| panic!("{missing}")) }
    }

    /// Runs `program` in the node's namespaces.
    fn command(&self, lab: &Lab, node: &str, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let machine = lab.run.id(node, MACHINE).expect("the machine runs").to_string();
        let path = std::env::join_paths([self.dir.clone()].into_iter().chain(tools::search_path()))
            .unwrap();
        let mut command = tools::command("nsenter");
        command.args(["--target", &machine, "--mount", "--cgroup", "--net"]).arg(program);
        command.env("PATH", path).env("TMPDIR", "/run/tmp").env("HOME", "/run/tmp");
        command
    }

    fn shell(&self, lab: &Lab, node: &str, line: &str) -> tools::Outcome {
        tools::attempt(self.command(lab, node, "sh").args(["-ec", line]), "")
    }

    /// Panics unless an agent started on the node could change nothing outside it.
    fn check_isolation(&self, lab: &Lab, node: &str) {
        let read = |line: &str| self.shell(lab, node, line).out.trim().to_owned();
        for kind in ["net", "mnt", "cgroup"] {
            let ours = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
            let theirs = read(&format!("readlink /proc/self/ns/{kind}"));
            assert!(
                theirs.starts_with(kind) && ours.as_os_str() != &*theirs,
                "{node} has no {kind} namespace"
            );
        }
        let mount = |path: &str| {
            read(&format!("findmnt -n -o FSTYPE,FSROOT,VFS-OPTIONS --target {path} | tail -n 1"))
        };
        for (path, expected) in [
            ("/run", "tmpfs / rw"),
            ("/run/cilium/cgroupv2", "cgroup2 / rw"),
            ("/sys", "sysfs / ro"),
            ("/sys/fs/bpf", "bpf / rw"),
            ("/proc/sys/kernel", "proc /sys ro"),
            ("/proc/sys/net", "proc /sys/net rw"),
        ] {
            let found = mount(path).split_whitespace().collect::<Vec<_>>().join(" ");
            assert!(
                found.starts_with(expected),
                "{path} on {node} is mounted as {found:?}, not as {expected:?}"
            );
        }
        // Only the root cgroup has no cgroup.type.
        let machine = lab.run.id(node, MACHINE).unwrap();
        let members = read(
            "cd /run/cilium/cgroupv2; test -e cgroup.type; cat cgroup.procs; find . -mindepth 1 -type d",
        );
        assert_eq!(
            members,
            machine.to_string(),
            "the cgroup of {node} is not an empty one of its own"
        );
        assert_eq!(read("findmnt -n -t cgroup,cgroup2 -o TARGET"), "/run/cilium/cgroupv2");
        assert_eq!(
            read("test ! -w /etc && echo read-only"),
            "read-only",
            "{node} can write to the machine's disk"
        );
    }

    /// Writes the chart's ConfigMap as the folder that a pod would mount.
    fn write_config(&self, lab: &Lab, settings: Settings) {
        let mut values = json!({
            "egressGateway": {"enabled": settings.mode.has_gateway(), "reconciliationTriggerInterval": format!("{:?}", settings.trigger)},
            "hostFirewall": {"enabled": settings.host_firewall},
            "l2announcements": {"enabled": settings.l2_announcements},
            "ipv6": {"enabled": true},
            "ipam": {"mode": "kubernetes"},
            "devices": "eth+",
            // These need more of Cilium's programs, and have no part in egress.
            "l7Proxy": false,
            "envoy": {"enabled": false},
            "hubble": {"enabled": false},
            "healthChecking": false,
            "endpointHealthChecking": {"enabled": false},
        });
        if settings.mode.replaces_kube_proxy() {
            values["kubeProxyReplacement"] = true.into();
            values["bpf"]["masquerade"] = true.into();
        }
        if settings.mode == Mode::LegacyRouting {
            values["bpf"]["hostLegacyRouting"] = true.into();
        }
        if settings.dsr {
            values["loadBalancer"] = json!({"mode": "dsr", "algorithm": "maglev"});
        }
        if settings.ignores_our_labels {
            values["labels"] = r"!has-ip\.holdfast\.dev".into();
        }
        if settings.native_routing {
            let native = json!({
                "routingMode": "native",
                "autoDirectNodeRoutes": true,
                "ipv4NativeRoutingCIDR": "10.245.0.0/16",
                "ipv6NativeRoutingCIDR": "fd00:245::/32",
            });
            json_patch::merge(&mut values, &native);
        }
        let mut helm = tools::command("helm");
        helm.args(["template", "cilium"]).arg(self.dir.join("chart"));
        helm.args(["--values", "-", "--show-only", "templates/cilium-configmap.yaml"]);
        let mut map: Value =
            serde_saphyr::from_str(&tools::feed(&mut helm, &values.to_string())).unwrap();
        super::publish_config(lab, &map["data"]);
        let paths = json!({
            "procfs": "/proc",
            "lib-dir": "/run/lib",
            "k8s-kubeconfig-path": super::kubeconfig(lab, settings),
            "write-cni-conf-when-ready": "/run/cni/05-cilium.conflist",
        });
        json_patch::merge(&mut map["data"], &paths);
        for (key, value) in map["data"].as_object().unwrap() {
            tools::write(
                &format!("cilium-config/{key}"),
                value.as_str().map_or(value.to_string(), String::from),
            );
        }
    }
}

impl Cni for Real {
    fn install(&self, lab: &Lab, settings: Settings) {
        lab.api.kubectl(&format!("create --recursive -f '{}'", self.dir.join("crds").display()));
        lab.api.kubectl("wait --for=condition=Established --all crd");
        self.write_config(lab, settings);
        for node in &lab.nodes {
            let mut machine = tools::command("bash");
            machine
                .arg(tools::repository().join("e2e/cilium/machine"))
                .args([sandbox::cgroup(node), super::run_directory(node)]);
            lab.run.launch(node, MACHINE, machine);
            wait::until(&format!("{node} has its namespaces"), || {
                assert_eq!(lab.run.crashed(), [], "a program has ended");
                self.shell(lab, node, "test -e /run/ready").code == Some(0)
            });
            // The agent writes headers into its copy of the BPF sources.
            tools::run(
                self.command(lab, node, "cp")
                    .arg("-rL")
                    .arg(self.dir.join("bpf"))
                    .arg("/run/lib/bpf"),
            );
            let mut agent = self.command(lab, node, self.dir.join("cilium-agent"));
            agent.arg(format!("--config-dir={WORK}/cilium-config"));
            agent.env("K8S_NODE_NAME", node).env("CILIUM_K8S_NAMESPACE", "kube-system");
            lab.run.define(node, CILIUM, agent);
        }
    }

    fn start_agent(&self, lab: &Lab, node: &str) {
        self.check_isolation(lab, node);
        lab.run.start(node, CILIUM);
    }

    fn wire_pod(&self, lab: &Lab, node: &str, pod: &str) -> [IpAddr; 2] {
        let mut plugin = self.command(lab, node, self.dir.join("cilium-cni"));
        plugin.envs([
            ("CNI_COMMAND", "ADD"),
            ("CNI_CONTAINERID", pod),
            ("CNI_IFNAME", "eth0"),
            ("CNI_PATH", "/run/cni"),
            // The node has a /run of its own. The sandbox's first process has the one with the
            // pods' namespaces.
            ("CNI_NETNS", &format!("/proc/1/root/run/netns/{pod}")),
            ("CNI_ARGS", &format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME={pod}")),
        ]);
        let config = json!({"cniVersion": "1.0.0", "name": "cilium", "type": "cilium-cni"});
        let result: Value =
            serde_json::from_str(&tools::feed(&mut plugin, &config.to_string())).unwrap();
        let mut ips: Vec<IpAddr> = Vec::new();
        for entry in items(&result["ips"]) {
            ips.push(text(&entry["address"]).parse::<ipnet::IpNet>().unwrap().addr());
        }
        ips.sort();
        ips.try_into().expect("the pod has an address of each family")
    }

    /// Cilium may load the BPF programs of the node's links after those of its pods. Its log calls
    /// the node identity 1.
    fn await_datapath(&self, lab: &Lab, node: &str) {
        wait::within(
            wait::seconds(300),
            &format!("Cilium has attached its programs to the links of {node}"),
            || {
                let log = lab.run.log(node, CILIUM);
                let mut loads =
                    log.lines().filter(|line| line.contains("Reloaded endpoint BPF program"));
                loads.any(|line| line.split(' ').any(|field| field == "identity=1")).then_some(())
            },
        );
    }

    fn datapath(&self, lab: &Lab, node: &str) -> String {
        let log = lab.run.log(node, CILIUM);
        let [changes, compilations] = ["\"Node addresses updated", "Compiled new BPF template"]
            .map(|line| log.matches(line).count());
        assert!(changes > 0 && compilations > 0, "this Cilium logs its start in other words");
        format!("{changes} changes of address and {compilations} compilations")
    }
}
