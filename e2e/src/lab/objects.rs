//! The pools and Services that scenarios start from.

use holdfast_cluster::call::{Call, Kind, Target};
use holdfast_crds::Family;
use serde_json::{Value, json};

use super::Lab;
use crate::lab::{pods, traffic};

pub const POOL: &str = r#"addresses: [192.0.2.64/27, "2001:db8::100/120"]"#;
/// The first addresses of [`POOL`].
pub const V4: &str = "192.0.2.64";
pub const V6: &str = "2001:db8::100";
pub const BOTH: [&str; 2] = [V4, V6];

/// A pool's manifest. `fields` is its spec, in YAML's flow style.
pub fn pool(name: &str, fields: &str) -> String {
    format!(
        "---\n{{apiVersion: holdfast.dev/v1alpha1, kind: VipPool, metadata: {{name: {name}}}, spec: {{{fields}}}}}\n"
    )
}

fn split(name: &str) -> (&str, &str) {
    name.split_once('/').unwrap_or(("default", name))
}

/// Creates a dual-stack Service with port 80 on TCP and UDP. `changes` is merged in, and is in
/// YAML's flow style.
pub fn service(name: &str, changes: &str) -> Call {
    let ports = ["TCP", "UDP"]
        .map(|protocol| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": traffic::PORT}));
    let spec = json!({"type": "LoadBalancer", "ipFamilyPolicy": "RequireDualStack", "ports": ports, "allocateLoadBalancerNodePorts": false});
    let mut object = json!({"spec": spec});
    let (namespace, name) = split(name);
    json_patch::merge(&mut object, &yaml(changes));
    Kind::Service.named(name).within(namespace).create(object)
}

/// Creates the slice that gives a single-stack Service in `default` the pods of the first three
/// nodes.
pub fn endpoints_on_three_nodes(name: &str, family: Family) -> Call {
    let (target, slice) = slice(name, family, endpoints(family, &["n1", "n2", "n3"], &[]));
    target.create(slice)
}

fn endpoints(family: Family, ready: &[&str], terminating: &[&str]) -> Value {
    let endpoint = |node: &&str| {
        let ending = terminating.contains(node);
        let conditions = json!({"ready": !ending, "serving": true, "terminating": ending});
        json!({"addresses": [pods::own(node)[family as usize]], "nodeName": node, "conditions": conditions})
    };
    ready.iter().chain(terminating).map(endpoint).collect()
}

fn slice(service: &str, family: Family, endpoints: Value) -> (Target, Value) {
    let (namespace, name) = split(service);
    let ports = ["TCP", "UDP"]
        .map(|protocol| json!({"name": protocol.to_lowercase(), "protocol": protocol, "port": pods::PORT}));
    let labels = json!({"kubernetes.io/service-name": name});
    let target =
        Kind::EndpointSlice.named(format!("{name}-{family}").to_lowercase()).within(namespace);
    (
        target,
        json!({"metadata": {"labels": labels}, "addressType": family, "ports": ports, "endpoints": endpoints}),
    )
}

fn yaml(fields: &str) -> Value {
    serde_saphyr::from_str(&format!("{{{fields}}}")).unwrap()
}

impl Lab {
    #[track_caller]
    pub fn apply_pool(&self, name: &str, fields: &str) {
        self.api.apply_yaml(&pool(name, fields));
    }

    /// Creates a [`service`] that every node's pod serves.
    pub fn create_service(&self, name: &str, changes: &str) {
        self.serve_everywhere(name);
        self.api.must(service(name, changes));
    }

    /// Makes every node's pod an endpoint of the Service. A pod stays one when its node dies, as it
    /// does in Kubernetes for about 50 s.
    pub fn serve_everywhere(&self, service: &str) {
        self.set_endpoints(service, &Vec::from_iter(self.nodes.iter().map(String::as_str)), &[]);
    }

    /// Does what the controller manager does when it gives a node up: its pod is no endpoint of the
    /// Service any more.
    pub fn give_up_pod(&self, service: &str, dead: &str) {
        let living =
            Vec::from_iter(self.nodes.iter().map(String::as_str).filter(|node| *node != dead));
        self.set_endpoints(service, &living, &[]);
        for node in living {
            self.await_unused_pod(node, service, dead);
        }
    }

    /// Makes these nodes' pods the Service's endpoints. The pods in `terminating` still serve.
    pub fn set_endpoints(&self, service: &str, ready: &[&str], terminating: &[&str]) {
        self.write_slices(service, Family::ALL.map(|family| endpoints(family, ready, terminating)));
    }

    /// Gives a Service these IPv4 and IPv6 endpoints.
    pub fn write_slices(&self, service: &str, endpoints: [Value; 2]) {
        for (family, endpoints) in Family::ALL.into_iter().zip(endpoints) {
            let (target, slice) = slice(service, family, endpoints);
            if self.api.call(target.clone().create(slice.clone())).is_err() {
                self.api.must(target.patch(slice));
            }
        }
    }

    /// Merges `changes`, in YAML's flow style, into an object.
    #[track_caller]
    pub fn edit(&self, kind: Kind, name: &str, changes: &str) {
        let (namespace, name) = split(name);
        let target = if kind == Kind::Service {
            kind.named(name).within(namespace)
        } else {
            kind.named(name)
        };
        self.api.must(target.patch(yaml(changes)));
    }

    /// Writes the Node's condition, as kubelet or the node controller would.
    pub fn set_ready(&self, node: &str, is_ready: bool) {
        let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "Unknown" }});
        self.api.must(Kind::Node.named(node).patch_status_at("", json!({"conditions": [ready]})));
    }

    /// Applies [`POOL`] with more fields, and the Service `web`. Returns the node that serves it.
    pub fn serve_web(&self, more: &str) -> String {
        self.apply_pool("lan", &format!("{POOL}, {more}"));
        self.create_service("web", "");
        self.await_proxies(&BOTH);
        self.settled(&BOTH)
    }

    /// Applies [`POOL`] with more fields, and the Service `web`, which every node forwards to the
    /// pods of all `nodes`. Returns the node that serves it.
    pub fn serve_web_from(&self, nodes: &[&str], more: &str, changes: &str) -> String {
        self.apply_pool("lan", &format!("{POOL}, {more}"));
        self.set_endpoints("web", nodes, &[]);
        self.api.must(service("web", changes));
        self.await_proxies(&BOTH);
        self.settled(&BOTH)
    }
}
