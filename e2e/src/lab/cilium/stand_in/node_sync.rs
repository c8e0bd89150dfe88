//! How Cilium's agent copies its Node to its CiliumNode.

use std::sync::mpsc;
use std::thread::sleep;

use holdfast_cluster::call::Kind;
use holdfast_cluster::client::resource;
use kube::api::{DynamicObject, PostParams};
use kube::{Api, Client};
use serde_json::{Value, json};
use tokio::runtime::Handle;

use super::informer::Informer;
use crate::lab::wait::millis;

const MOST_CONFLICTS: u32 = 10;

fn is_ciliums(annotation: &str) -> bool {
    annotation
        .split_once('/')
        .is_some_and(|(domain, _)| domain == "cilium.io" || domain.ends_with(".cilium.io"))
}

/// A Node's labels, and those of its annotations that Cilium copies.
fn copied(node: &Value) -> [Value; 2] {
    let part = |name: &str| node["metadata"][name].as_object().cloned().unwrap_or_default();
    let mut annotations = part("annotations");
    annotations.retain(|key, _| is_ciliums(key));
    [part("labels"), annotations].map(Value::Object)
}

/// Writes the CiliumNode once, and again whenever the Node changes. The caller must be in a runtime.
pub fn start(client: &Client, node: &str, cilium_nodes: Informer) {
    let (sender, changes) = mpsc::channel();
    let nodes = Informer::start(client, node, Kind::Node, &sender, ());
    let api = Api::all_with(client.clone(), &resource(Kind::CiliumNode));
    let (runtime, node) = (Handle::current(), node.to_owned());
    std::thread::spawn(move || {
        while cilium_nodes.all().is_none() {
            sleep(millis(10));
        }
        let mut view = None;
        for () in &changes {
            // Changes that arrive together are seen as one, so "removed, then added" is no change
            // at all.
            let latest = nodes.get(&node).as_ref().map(copied);
            if let Some(wanted) = latest.as_ref().filter(|_| latest != view) {
                runtime.block_on(replace(&api, &node, &cilium_nodes, wanted));
                view = latest;
            }
        }
    });
}

/// Each attempt starts from the watch's copy of the CiliumNode, however old that is.
async fn replace(api: &Api<DynamicObject>, node: &str, store: &Informer, wanted: &[Value; 2]) {
    for _ in 0..MOST_CONFLICTS {
        let known = store.get(node);
        let new =
            json!({"apiVersion": "cilium.io/v2", "kind": "CiliumNode", "metadata": {"name": node}});
        let mut object = known.clone().unwrap_or(new);
        [object["metadata"]["labels"], object["metadata"]["annotations"]] = wanted.clone();
        let object = serde_json::from_value(object).unwrap();
        let reply = match known {
            Some(_) => api.replace(node, &PostParams::default(), &object).await,
            None => api.create(&PostParams::default(), &object).await,
        };
        match reply {
            Ok(_) => return,
            Err(kube::Error::Api(status)) if status.code == 409 => {
                tokio::time::sleep(millis(500)).await
            }
            Err(error) => {
                eprintln!("cannot update the CiliumNode: {error}");
                std::process::exit(1);
            }
        }
    }
    eprintln!("{MOST_CONFLICTS} updates of the CiliumNode have conflicted");
    std::process::exit(1);
}
