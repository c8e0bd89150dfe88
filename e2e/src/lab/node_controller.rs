//! The real controller manager, which makes a Service's endpoints from its pods and gives a dead
//! node up at its own pace.

use std::thread::sleep;
use std::time::Duration;

use holdfast_cluster::call::Kind;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::api_server::ADMIN_TOKEN;
use super::net::SWITCH;
use super::wait::seconds;
use super::{Lab, pods, tools};

/// A kubelet renews its Lease this often.
const BETWEEN_RENEWALS: Duration = seconds(10);

impl Lab {
    /// Starts it with the controllers for nodes and EndpointSlices, and makes the Services' pods ready.
    pub fn start_node_controller(&self) {
        for node in &self.nodes {
            let lease = json!({"spec": {"holderIdentity": node, "leaseDurationSeconds": 40}});
            self.api.must(Kind::Lease.named(node).within("kube-node-lease").create(lease));
            let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            self.api.must(
                Kind::Pod.named(pods::host(node)).within("default").patch_status_at("", ready),
            );
        }
        let mut command = tools::command("kube-controller-manager");
        command.args(["--kubeconfig", &self.kubeconfig("controller-manager", ADMIN_TOKEN)]);
        command.args([
            "--controllers=node-lifecycle-controller,endpointslice-controller",
            "--leader-elect=false",
            "--secure-port=0",
        ]);
        self.run.launch(SWITCH, "kube-controller-manager", command);
    }

    /// Renews the nodes' Leases as their kubelets would, for as long as `work` runs. `is_alive` says
    /// whose.
    pub fn with_kubelets<T: Send>(
        &self,
        is_alive: impl Fn(&str) -> bool,
        work: impl FnOnce() -> T + Send,
    ) -> T {
        std::thread::scope(|scope| {
            let work = scope.spawn(work);
            while !work.is_finished() {
                for node in self.nodes.iter().filter(|node| is_alive(node)) {
                    let renewal =
                        json!({"spec": {"renewTime": format!("{:.6}", Timestamp::now())}});
                    self.api.must(Kind::Lease.named(node).within("kube-node-lease").patch(renewal));
                }
                sleep(BETWEEN_RENEWALS);
            }
            work.join().unwrap()
        })
    }
}
