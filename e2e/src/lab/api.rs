//! The administrator's access to the cluster: kubectl, and a client for looking often.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};

use futures::{Stream, StreamExt};
use holdfast_cluster::call::{Call, Kind, Reply};
use holdfast_cluster::change::Change;
use holdfast_cluster::client::{self, Caller, Cluster};
use holdfast_cluster::view::{Labels, Plain};
use holdfast_cluster::watch::Scope;
use holdfast_crds::{Address, names};
use kube::api::{ApiResource, DynamicObject, ListParams, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::lab::sandbox::WORK;
use crate::lab::tools::{self, Outcome};
use crate::lab::wait::{self, millis};

pub struct Api {
    pub kubeconfig: String,
    pub cluster: Cluster,
    pub runtime: Runtime,
    pub servers: Vec<SocketAddr>,
    /// Each label that two Nodes have carried at once.
    doubled: Arc<Mutex<BTreeSet<String>>>,
}

/// The name of an address's assignment.
pub fn name_of(address: &str) -> String {
    address.parse::<Address>().unwrap().name()
}

pub fn label_of(address: &str) -> String {
    names::has_ip(address.parse().unwrap())
}

pub fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().into()
}

pub fn items(list: &Value) -> Vec<Value> {
    list.as_array().cloned().unwrap_or_default()
}

/// An object's condition as `status reason: message`, or nothing.
pub fn condition(object: &Value, kind: &str) -> String {
    let found = items(&object["status"]["conditions"])
        .into_iter()
        .find(|condition| condition["type"] == kind);
    let spell = |found: Value| {
        format!(
            "{} {}: {}",
            text(&found["status"]),
            text(&found["reason"]),
            text(&found["message"])
        )
    };
    found.map(spell).unwrap_or_default()
}

impl Api {
    pub fn new(kubeconfig: String, servers: Vec<SocketAddr>) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let cluster = runtime.block_on(async {
            let file = Kubeconfig::read_from(&kubeconfig).unwrap();
            Cluster::with(
                kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                    .await
                    .unwrap(),
                Caller { name: "lab", ping_every: millis(500) },
            )
        });
        let cluster = cluster.unwrap();
        cluster.learn(servers.clone());
        Self { kubeconfig, servers, cluster, runtime, doubled: Arc::default() }
    }

    /// A copy of this access, for another thread to own.
    pub fn another(&self) -> Self {
        Self::new(self.kubeconfig.clone(), self.servers.clone())
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = tools::command("sh");
        command.args(["-ec", line]).current_dir(tools::repository());
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", format!("{WORK}/kube-cache"));
        for variable in ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            command.env(variable, format!("{WORK}/helm"));
        }
        command
    }

    #[track_caller]
    pub fn shell(&self, line: &str) -> String {
        tools::run(&mut self.command(line))
    }

    /// `arguments` are read by a shell.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        tools::run(&mut self.command(&format!("kubectl {arguments}")))
    }

    pub fn try_kubectl(&self, arguments: &str, input: &str) -> Outcome {
        tools::attempt(&mut self.command(&format!("kubectl {arguments}")), input)
    }

    /// Applies manifests as a user would.
    #[track_caller]
    pub fn apply(&self, manifests: &str) {
        tools::feed(&mut self.command("kubectl apply -f -"), manifests);
    }

    /// Applies objects as `kubectl apply --server-side` would, at a hundredth of its CPU.
    #[track_caller]
    pub fn apply_all(&self, objects: impl IntoIterator<Item = Value>) {
        for object in objects {
            let object: DynamicObject = serde_json::from_value(object).unwrap();
            let resource =
                ApiResource::from_gvk(&object.types.as_ref().unwrap().try_into().unwrap());
            let client = self.cluster.client.clone();
            let api = match object.metadata.namespace.as_deref() {
                Some(namespace) => {
                    kube::Api::<DynamicObject>::namespaced_with(client, namespace, &resource)
                }
                None => kube::Api::all_with(client, &resource),
            };
            let options = PatchParams::apply("lab").force().validation_strict();
            let name = object.metadata.name.as_deref().unwrap();
            if let Err(error) =
                self.runtime.block_on(api.patch(name, &options, &Patch::Apply(&object)))
            {
                panic!("cannot apply {} {name}: {error}", resource.kind);
            }
        }
    }

    /// Applies objects in YAML by [`Self::apply_all`]. A namespaced object must name its namespace.
    #[track_caller]
    pub fn apply_yaml(&self, manifests: &str) {
        self.apply_all(serde_saphyr::from_multiple::<Value>(manifests).unwrap());
    }

    /// Applies the plain manifests of a source tree, as its `kustomization.yaml` lists them.
    pub fn install_manifests(&self, tree: &Path) {
        let read = |file: &str| std::fs::read_to_string(tree.join("config").join(file)).unwrap();
        let kustomization: Value = serde_saphyr::from_str(&read("kustomization.yaml")).unwrap();
        for file in items(&kustomization["resources"]) {
            self.apply_yaml(&read(&text(&file)));
        }
        self.complete_installation();
    }

    /// Makes the ServiceAccount that the controller manager would, and waits until Holdfast's kinds
    /// can be used.
    pub fn complete_installation(&self) {
        self.apply_all([
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": "default"}}),
        ]);
        for definition in holdfast_crds::definitions() {
            self.await_definition(&definition.metadata.name.unwrap());
        }
    }

    fn await_definition(&self, name: &str) {
        wait::until(&format!("{name} is established"), || {
            condition(&self.get(Kind::Definition, name), "Established").starts_with("True")
        });
    }

    /// Defines another project's kind. Its spec takes any field that `schema` does not forbid.
    pub fn define(
        &self,
        api_version: &str,
        kind: &str,
        plural: &str,
        scope: &str,
        mut schema: Value,
    ) {
        let (group, version) = api_version.split_once('/').unwrap();
        schema["type"] = "object".into();
        schema["x-kubernetes-preserve-unknown-fields"] = true.into();
        let schema = json!({"openAPIV3Schema": {"type": "object", "properties": {"spec": schema}}});
        let versions =
            json!([{"name": version, "served": true, "storage": true, "schema": schema}]);
        let spec = json!({"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": versions});
        self.must(
            Kind::Definition.named(format!("{plural}.{group}")).create(json!({"spec": spec})),
        );
        self.await_definition(&format!("{plural}.{group}"));
    }

    pub fn call(&self, call: Call) -> Reply {
        self.runtime.block_on(self.cluster.call(call))
    }

    #[track_caller]
    pub fn must(&self, call: Call) -> Value {
        let target = call.target.clone();
        self.call(call).unwrap_or_else(|failure| panic!("{target:?}: {failure}"))
    }

    /// Returns null if the object cannot be had. Services and slices are `namespace/name`, or in
    /// `default`.
    pub fn get(&self, kind: Kind, name: &str) -> Value {
        let target = match (kind, name.split_once('/')) {
            (_, Some((namespace, name))) => kind.named(name).within(namespace),
            (Kind::Service | Kind::EndpointSlice, None) => kind.named(name).within("default"),
            _ => kind.named(name),
        };
        self.call(target.get()).unwrap_or_default()
    }

    pub fn try_list(&self, kind: Kind) -> Option<Vec<Value>> {
        let api = kube::Api::<DynamicObject>::all_with(
            self.cluster.client.clone(),
            &client::resource(kind),
        );
        let list = self.runtime.block_on(async {
            tokio::time::timeout(wait::seconds(20), api.list(&ListParams::default())).await
        });
        Some(list.ok()?.ok()?.into_iter().map(|object| json!(object)).collect())
    }

    #[track_caller]
    pub fn list(&self, kind: Kind) -> Vec<Value> {
        wait::found("the API answers", || self.try_list(kind))
    }

    pub fn assignment(&self, address: &str) -> Value {
        self.get(Kind::Assignment, &name_of(address))
    }

    /// The Nodes that carry the address's label.
    pub fn labelled(&self, address: &str) -> Vec<String> {
        self.carriers(Kind::Node, address)
    }

    /// The objects of a kind that carry the address's label.
    pub fn carriers(&self, kind: Kind, address: &str) -> Vec<String> {
        let label = label_of(address);
        let nodes = self.list(kind);
        let carriers = nodes.iter().filter(|node| node["metadata"]["labels"][&label] == "true");
        carriers.map(|node| text(&node["metadata"]["name"])).collect()
    }

    /// The addresses in a Service's status.
    pub fn published(&self, service: &str) -> Vec<String> {
        let service = self.get(Kind::Service, service);
        items(&service["status"]["loadBalancer"]["ingress"])
            .iter()
            .map(|ingress| text(&ingress["ip"]))
            .collect()
    }

    /// The Events about objects of this name, as `reason: message` lines.
    pub fn events(&self, name: &str) -> String {
        let events = self
            .list(Kind::Event)
            .into_iter()
            .filter(|event| event["involvedObject"]["name"] == name);
        events
            .map(|event| format!("{}: {}\n", text(&event["reason"]), text(&event["message"])))
            .collect()
    }

    /// Hands every item of a stream to `each`, on the client's thread.
    pub fn follow<T>(
        &self,
        stream: impl Stream<Item = T> + Send + 'static,
        mut each: impl FnMut(T) + Send + 'static,
    ) {
        self.runtime.spawn(stream.for_each(move |item| {
            each(item);
            std::future::ready(())
        }));
    }

    /// Checks every version of every Node from now on, for a label that two carry.
    pub fn watch_labels(&self) {
        let doubled = self.doubled.clone();
        let mut nodes = BTreeMap::<String, Labels>::new();
        self.follow(self.cluster.watch::<Plain>(Kind::Node, Scope::default()), move |change| {
            let entry = |node: Plain| (node.metadata.name, node.metadata.labels);
            match change {
                Change::Listed(all) => nodes = all.into_iter().map(entry).collect(),
                Change::Applied(node) => nodes.extend([entry(node)]),
                Change::Deleted(node) => {
                    nodes.remove(&node.metadata.name);
                }
            }
            let mut carriers = BTreeMap::new();
            for (node, labels) in &nodes {
                for label in labels.keys().filter(|label| label.starts_with(names::HAS_IP_PREFIX)) {
                    if let Some(other) = carriers.insert(label, node) {
                        let now = k8s_openapi::jiff::Timestamp::now();
                        doubled
                            .lock()
                            .unwrap()
                            .insert(format!("{label} on {other} and {node} at {now}"));
                    }
                }
            }
        });
    }

    /// The labels that two Nodes have carried at once since the last call.
    pub fn take_doubled_labels(&self) -> BTreeSet<String> {
        std::mem::take(&mut self.doubled.lock().unwrap())
    }
}
