//! Running Holdfast's programs as their pods would: with their ServiceAccounts and their
//! capabilities.

use std::path::PathBuf;
use std::process::Command;

use holdfast_cluster::call::Kind;
use holdfast_crds::names::{self, NAMESPACE};
use serde_json::{Value, json};

use super::{AGENT, API_VIPS, Lab, OPERATOR, STATIC_POD};
use crate::lab::api::text;
use crate::lab::sandbox::WORK;
use crate::lab::{tools, wait};

/// The folder with the latest release's programs and `config/`.
pub fn released() -> PathBuf {
    std::env::var_os("HOLDFAST_RELEASED")
        .expect("run this test by `make test-upgrade`, which builds the release")
        .into()
}

/// The file that a program runs from, and the capabilities of its pod.
fn image(program: &str) -> (&'static str, &'static str) {
    if program == OPERATOR {
        ("holdfast-operator", "-all")
    } else {
        ("holdfast-agent", "-all,+net_admin,+net_raw")
    }
}

fn port_of(program: &str) -> u16 {
    if program == AGENT { 9641 } else { 9642 }
}

/// Makes a program on a node run from `file` the next time that it starts. Returns the path to
/// start it by.
fn install(node: &str, program: &str, file: PathBuf) -> PathBuf {
    let link = PathBuf::from(format!("{WORK}/{node}/programs/{program}/{}", image(program).0));
    std::fs::create_dir_all(link.parent().unwrap()).unwrap();
    if link.is_symlink() {
        std::fs::remove_file(&link).unwrap();
    }
    std::os::unix::fs::symlink(file, &link).unwrap();
    link
}

impl Lab {
    pub fn confined(&self, node: &str, program: &str) -> Command {
        let (file, capabilities) = image(program);
        let file = if self.setup.released { released().join(file) } else { tools::find(file) };
        let mut command = tools::command("setpriv");
        command
            .args(["--no-new-privs", "--inh-caps=-all", "--bounding-set", capabilities])
            .arg(install(node, program, file))
            .envs(self.setup.namespace.map(|namespace| ("HOLDFAST_NAMESPACE", namespace)));
        command
    }

    /// Restarts a program of the release as the one of this build.
    pub fn upgrade(&self, node: &str, program: &str) {
        self.run.stop(node, program);
        install(node, program, tools::find(image(program).0));
        self.run.start(node, program);
        if program != STATIC_POD {
            self.await_ready(node, program);
        }
    }

    /// A token that is bound to a pod on the node.
    pub fn token(&self, program: &str, node: &str) -> String {
        let account = format!("holdfast-{program}");
        let client = &self.api.cluster.client;
        let namespace = self.setup.namespace.unwrap_or(NAMESPACE);
        let post = |path: String, body: Value| {
            let request = http::Request::post(format!("/api/v1/namespaces/{namespace}/{path}"));
            let request = request
                .header("content-type", "application/json")
                .body(body.to_string().into_bytes());
            self.api.runtime.block_on(client.request::<Value>(request.unwrap())).unwrap()
        };
        let spec = json!({"nodeName": node, "serviceAccountName": account, "containers": [{"name": program, "image": "none"}]});
        let pod = post(
            "pods".into(),
            json!({"metadata": {"generateName": format!("{account}-")}, "spec": spec}),
        );
        let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod["metadata"]["name"]});
        let request = json!({"spec": {"boundObjectRef": bound, "expirationSeconds": 86_400}});
        text(&post(format!("serviceaccounts/{account}/token"), request)["status"]["token"])
    }

    pub fn state_dir(&self, node: &str) -> String {
        format!("{WORK}/{node}/state")
    }

    /// The nodes that have an operator.
    pub fn operators(&self) -> &[String] {
        &self.nodes[..self.nodes.len().min(2)]
    }

    pub(super) fn define_holdfast(&self, node: &str) {
        let kubeconfig =
            |program| self.kubeconfig(&format!("{node}/{program}"), &self.token(program, node));
        let mut agent = self.confined(node, AGENT);
        agent.env("KUBECONFIG", kubeconfig(AGENT)).args([
            "--node-name",
            node,
            "--state-dir",
            &self.state_dir(node),
        ]);
        agent.env("HOLDFAST_CILIUM_SOCKET", super::cilium::socket(node));
        self.run.define(node, AGENT, agent);
        if self.operators().iter().any(|host| host == node) {
            let mut operator = self.confined(node, OPERATOR);
            operator
                .env("KUBECONFIG", kubeconfig(OPERATOR))
                .env("POD_NAME", node)
                .args(self.setup.operator_arguments);
            self.run.define(node, OPERATOR, operator);
        }
    }

    pub fn start_holdfast(&self) {
        for node in &self.nodes {
            self.run.start(node, AGENT);
        }
        for node in self.operators().iter() {
            self.run.start(node, OPERATOR);
        }
        for node in &self.nodes {
            wait::until(&format!("{node}'s agent has reported"), || {
                self.api.get(Kind::Report, node).is_object()
                    && self.api.get(Kind::Lease, &names::agent_lease(node)).is_object()
            });
        }
        for node in self.operators().iter() {
            self.await_ready(node, OPERATOR);
        }
        self.leader();
    }

    /// Serves both of the control plane's addresses, with no kubeconfig.
    pub fn start_static_pod(&self, node: &str, options: &str) {
        let mut pod = self.confined(node, STATIC_POD);
        pod.args([
            "bootstrap",
            "--address",
            &API_VIPS.join(","),
            "--state-dir",
            &self.state_dir(node),
        ]);
        pod.args(options.split_whitespace()).env("KUBECONFIG", "/nonexistent");
        self.run.launch(node, STATIC_POD, pod);
    }

    /// The node whose operator leads.
    pub fn leader(&self) -> String {
        wait::found("an operator leads", || {
            let identity =
                text(&self.api.get(Kind::Lease, names::LEADER_LEASE)["spec"]["holderIdentity"]);
            identity.split_once('_').map(|parts| parts.0.to_owned())
        })
    }

    /// Has the operator on this node lead, with the other one standing by.
    pub fn lead_from(&self, node: &str) {
        let leader = self.leader();
        if leader != node {
            self.run.stop(&leader, OPERATOR);
            wait::until(&format!("the operator on {node} leads"), || self.leader() == node);
            self.run.start(&leader, OPERATOR);
            self.await_ready(&leader, OPERATOR);
        }
    }

    /// What a program answers at `/healthz`, `/readyz` or `/metrics`, if it succeeds.
    pub fn monitor(&self, node: &str, program: &str, path: &str) -> Option<String> {
        super::http::get(node, super::http::local(port_of(program)), path)
    }

    /// Restarts a program so that other hosts can reach its port, as the manifests have it.
    pub fn expose(&self, node: &str, program: &str) -> std::net::SocketAddr {
        self.run.stop(node, program);
        self.run.set_variable(
            node,
            program,
            "HOLDFAST_LISTEN",
            &format!("0.0.0.0:{}", port_of(program)),
        );
        self.run.start(node, program);
        self.await_ready(node, program);
        (super::net::MANAGEMENT.ips(node)[0], port_of(program)).into()
    }

    #[track_caller]
    pub fn await_ready(&self, node: &str, program: &str) {
        wait::until(&format!("the {program} on {node} is ready"), || {
            self.monitor(node, program, "/readyz").is_some()
        });
    }
}
