//! Calico's Felix and CNI plugin, with the settings of its manifests for Canal and for VXLAN, and
//! with IPv6 switched on. The lab makes the objects and files that calico-node would make before it
//! starts Felix.

use holdfast_cluster::call::Kind;
use serde_json::{Value, json};

use super::real::{Programs, await_health};
use super::{Network, POD_SUBNETS, addresses_on};
use crate::lab::api::Api;
use crate::lab::{Lab, tools};

/// The plugin allocates addresses when it is called by a second name, which this folder has.
pub const IPAM_FOLDER: &str = "/run/lab/calico-ipam";

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "crd.projectcalico.org/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn define_kinds(api: &Api, programs: &Programs) {
    if api.get(Kind::Definition, "ippools.crd.projectcalico.org").is_null() {
        api.kubectl(&format!("create -f '{}'", programs.dir.join("crds").display()));
        api.kubectl("wait --for=condition=Established --all crd");
    }
}

/// Makes an IPPool for each subnet, where Calico's own programs do not run.
pub fn imitate_pools(api: &Api, subnets: &[&str]) {
    if api.get(Kind::Definition, "ippools.crd.projectcalico.org").is_null() {
        api.define("crd.projectcalico.org/v1", "IPPool", "ippools", "Cluster", json!({}));
    }
    for (number, subnet) in subnets.iter().enumerate() {
        api.apply_all([object("IPPool", &format!("pool-{number}"), json!({"cidr": subnet}))]);
    }
}

pub fn start(lab: &Lab, programs: &Programs) {
    define_kinds(&lab.api, programs);
    let is_canal = lab.network() == Network::Canal;
    let mut objects = vec![
        object(
            "ClusterInformation",
            "default",
            json!({"datastoreReady": true, "clusterGUID": "lab"}),
        ),
        object("Tier", "default", json!({"order": 1_000_000, "defaultAction": "Deny"})),
    ];
    if !is_canal {
        for (family, (subnet, block)) in
            ["ipv4", "ipv6"].into_iter().zip(POD_SUBNETS.into_iter().zip([26, 122]))
        {
            let spec = json!({
                "cidr": subnet, "blockSize": block, "vxlanMode": "CrossSubnet", "ipipMode": "Never", "natOutgoing": true,
                "nodeSelector": "all()", "allowedUses": ["Workload", "Tunnel"], "assignmentMode": "Automatic",
            });
            objects.push(object("IPPool", &format!("default-{family}-ippool"), spec));
        }
        for node in &lab.nodes {
            annotate(lab, node);
        }
    }
    lab.api.apply_all(objects);
    std::fs::create_dir(IPAM_FOLDER).unwrap();
    std::os::unix::fs::symlink(programs.dir.join("calico"), format!("{IPAM_FOLDER}/calico-ipam"))
        .unwrap();

    for node in &lab.nodes {
        tools::write(&format!("{}/var/lib/calico/nodename", Programs::disk(node)), node);
        let mut felix = programs.daemon(node, "calico-felix");
        felix.env("KUBECONFIG", &lab.api.kubeconfig).env("FELIX_FELIXHOSTNAME", node);
        felix.env("USE_POD_CIDR", is_canal.to_string()).envs([
            ("DATASTORE_TYPE", "kubernetes"),
            ("FELIX_DATASTORETYPE", "kubernetes"),
            ("FELIX_DEFAULTENDPOINTTOHOSTACTION", "ACCEPT"),
            ("FELIX_HEALTHENABLED", "true"),
            ("FELIX_LOGFILEPATH", "none"),
            ("FELIX_LOGSEVERITYSYS", "none"),
            // These would reach beyond the node: to Calico's makers, to the machine's BPF and
            // cgroups, or to a metadata service.
            ("FELIX_USAGEREPORTINGENABLED", "false"),
            ("FELIX_XDPENABLED", "false"),
            ("FELIX_DebugSkipCTLBCleanup", "true"),
            ("FELIX_METADATAADDR", "None"),
        ]);
        lab.run.launch(node, "felix", felix);
    }
    await_health(lab, "Felix", 9099, "/readiness");
}

fn annotate(lab: &Lab, node: &str) {
    let [v4, v6] = lab.uplink(node).ips(node);
    let [tunnel4, tunnel6] = addresses_on(node, 0);
    let annotations = json!({
        "projectcalico.org/IPv4Address": format!("{v4}/24"),
        "projectcalico.org/IPv6Address": format!("{v6}/64"),
        "projectcalico.org/IPv4VXLANTunnelAddr": tunnel4,
        "projectcalico.org/IPv6VXLANTunnelAddr": tunnel6,
    });
    lab.api.must(Kind::Node.named(node).patch(json!({"metadata": {"annotations": annotations}})));
}

/// Returns the configuration of the CNI plugin. Calico's own allocator would choose at random, so
/// the pod asks for `addresses`.
pub fn prepare_pod(lab: &Lab, node: &str, pod: &str, addresses: &[String; 2]) -> Value {
    let ipam = if lab.network() == Network::Canal {
        json!({"type": "host-local", "ranges": [[{"subnet": "usePodCidr"}], [{"subnet": "usePodCidrIPv6"}]]})
    } else {
        let annotations = json!({"cni.projectcalico.org/ipAddrs": json!(addresses).to_string()});
        lab.api.must(
            Kind::Pod
                .named(pod)
                .within("default")
                .patch(json!({"metadata": {"annotations": annotations}})),
        );
        json!({"type": "calico-ipam", "assign_ipv4": "true", "assign_ipv6": "true"})
    };
    json!({
        "cniVersion": "0.3.1", "name": "k8s-pod-network", "type": "calico", "datastore_type": "kubernetes", "nodename": node,
        "ipam": ipam, "policy": {"type": "k8s"}, "kubernetes": {"kubeconfig": lab.api.kubeconfig},
    })
}
