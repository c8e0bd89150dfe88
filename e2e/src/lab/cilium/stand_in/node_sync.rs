//! How Cilium's agent copies its Node to its CiliumNode.

use std::sync::mpsc;
use std::thread::sleep;

use holdfast_cluster::call::{Failure, Kind, difference};
use holdfast_cluster::watch::Scope;
use serde_json::{Value, json};

use crate::lab::api::{Api, text};
use crate::lab::wait::millis;

const MOST_CONFLICTS: u32 = 10;

/// An object's labels, and those of its annotations that pass `keep`.
fn metadata(object: &Value, keep: fn(&str) -> bool) -> Value {
    let part = |name: &str| object["metadata"][name].as_object().cloned().unwrap_or_default();
    let mut annotations = part("annotations");
    annotations.retain(|key, _| keep(key));
    json!({"metadata": {"labels": part("labels"), "annotations": annotations}})
}

fn is_ciliums(annotation: &str) -> bool {
    annotation
        .split_once('/')
        .is_some_and(|(domain, _)| domain == "cilium.io" || domain.ends_with(".cilium.io"))
}

/// Writes the CiliumNode once, and goes on following the Node on a thread.
pub fn start(api: Api, node: String) {
    let (sender, changes) = mpsc::channel();
    super::forward(&api, Kind::Node, Scope::name(&node), &sender, ());
    let mut view = Value::Null;
    copy_if_changed(&api, &node, &mut view);
    std::thread::spawn(move || {
        for () in &changes {
            // Changes that arrive together are seen as one, so "removed, then added" is no change
            // at all.
            changes.try_iter().count();
            copy_if_changed(&api, &node, &mut view);
        }
    });
}

fn copy_if_changed(api: &Api, node: &str, view: &mut Value) {
    let latest = loop {
        match api.call(Kind::Node.named(node).get()) {
            Ok(object) => break metadata(&object, is_ciliums),
            Err(_) => sleep(millis(100)),
        }
    };
    if latest != *view {
        replace(api, node, &latest);
        *view = latest;
    }
}

fn replace(api: &Api, node: &str, wanted: &Value) {
    let target = || Kind::CiliumNode.named(node);
    let mut conflicts = 0;
    loop {
        let reply = match api.call(target().get()) {
            Ok(present) => {
                let patch = difference(&metadata(&present, |_| true), wanted);
                api.call(target().patch_at(&text(&present["metadata"]["resourceVersion"]), patch))
            }
            Err(Failure::NotFound) => api.call(target().create(wanted.clone())),
            Err(failure) => Err(failure),
        };
        match reply {
            Ok(_) => return,
            Err(Failure::Conflict) => conflicts += 1,
            Err(_) => {}
        }
        if conflicts == MOST_CONFLICTS {
            eprintln!("{MOST_CONFLICTS} updates of the CiliumNode have conflicted");
            std::process::exit(1);
        }
        sleep(millis(500));
    }
}
