//! How soon a real kubelet works again after the node with the control plane's address is cut off.

use std::net::SocketAddr;
use std::time::Instant;

use holdfast_cluster::call::Kind;
use serde_json::json;

use super::{Times, pause_at_random, row};
use crate::kubeadm::Kubeadm;
use crate::lab::api::Api;
use crate::lab::net::{self, LAN};
use crate::lab::wait::{self, seconds};
use crate::lab::{API_PORT, API_VIPS};

const VIP: &str = API_VIPS[0];
const WORKER: &str = "n4";
const ROUNDS: usize = 5;

/// A pod is bound to the worker at the moment of the cut. Its kubelet must hear of that by its
/// watch, and then write the pod's status.
pub fn holder_is_cut_off() {
    if !nix::unistd::geteuid().is_root() {
        return row("A kubelet's next request", "not measured: kubeadm needs root");
    }
    let cluster = Kubeadm::boot(4, VIP, "");
    let lab = cluster.init("nftables");
    cluster.join_control_plane("n2");
    cluster.join_control_plane("n3");
    cluster.join_as_worker(WORKER);
    lab.api.kubectl("apply -k config");
    lab.api.kubectl("wait --for=condition=Established crds --all");
    lab.apply_pool("api", &format!("controlPlane: {{addresses: [{VIP}]}}"));
    lab.api.kubectl("rollout status --timeout=240s -n holdfast-system daemonset/holdfast-agent");
    lab.settled(&[VIP]);
    let round = |round| {
        // etcd's election would take longer than everything that is measured here.
        let servers = &cluster.nodes[..3];
        let leader = wait::found("etcd has a leader", || {
            servers.iter().find(|node| cluster.is_etcd_leader(node))
        });
        let holder = servers.iter().filter(|node| *node != leader).nth(round % 2).unwrap();
        for node in servers {
            cluster.on(node, "until curl -ksf https://localhost:6443/readyz; do sleep 1; done");
        }
        lab.move_when_eligible(VIP, holder);
        // The worker's connections stay with the node that had the address when they began.
        cluster.on(WORKER, "systemctl restart kubelet");
        let living = SocketAddr::new(LAN.ips(leader)[0], API_PORT);
        let api = Api::new(lab.api.kubeconfig.clone(), vec![living]);
        let time_status = |name: &str, start: Instant| {
            let container = json!({"name": "idle", "image": "none", "imagePullPolicy": "Never"});
            let spec = json!({"nodeName": WORKER, "hostNetwork": true, "containers": [container]});
            api.must(Kind::Pod.named(name).within("default").create(json!({"spec": spec})));
            wait::closely(seconds(120), "kubelet has written the pod's status", || {
                api.get(Kind::Pod, &format!("default/{name}"))["status"]
                    .get("startTime")
                    .map(|_| start.elapsed())
            })
        };
        time_status(&format!("before-{round}"), Instant::now());
        pause_at_random(seconds(5));
        net::drop_frames(holder, &[LAN]);
        let time = time_status(&format!("after-{round}"), Instant::now());
        net::pass_frames(holder);
        time
    };
    let times: Times = (0..ROUNDS).map(round).collect();
    row("From the cut until a worker's kubelet has read and written", times.median_within(1000.0));
}
