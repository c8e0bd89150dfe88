//! A watch that fills a store, and that backs off as client-go's do.

use std::collections::BTreeMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_cluster::call::Kind;
use holdfast_cluster::client::resource;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Error, Event};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::lab::sandbox::WORK;
use crate::lab::wait::{millis, seconds};

/// The pause doubles with each failure, and a random share of itself is added to it.
const FIRST_PAUSE: Duration = millis(800);
const LONGEST_PAUSE: Duration = seconds(30);
const FORGIVEN_AFTER: Duration = seconds(120);

type Objects = BTreeMap<String, Value>;

/// The store is empty until the first list.
#[derive(Clone, Default)]
pub struct Informer(Arc<Mutex<Option<Objects>>>);

/// While this file exists, the node's watch of that kind delivers nothing.
pub fn lag_file(node: &str, kind: Kind) -> String {
    format!("{WORK}/{node}/lagging-{kind:?}")
}

impl Informer {
    /// Sends `event` after every change. The caller must be in a runtime.
    pub fn start<T: Copy + Send + 'static>(
        client: &Client,
        node: &str,
        kind: Kind,
        events: &Sender<T>,
        event: T,
    ) -> Self {
        let informer = Self::default();
        let api = Api::all_with(client.clone(), &resource(kind));
        let events = events.clone();
        let notify = move || events.send(event).unwrap();
        tokio::spawn(informer.clone().follow(api, lag_file(node, kind), notify));
        informer
    }

    async fn follow(self, api: Api<DynamicObject>, lag_file: String, notify: impl Fn()) {
        let mut changes = watcher::watcher(api, watcher::Config::default()).boxed();
        let mut listed = Objects::new();
        let (mut pause, mut failed) = (FIRST_PAUSE, Instant::now());
        while let Some(change) = changes.next().await {
            while std::fs::exists(&lag_file).unwrap() {
                tokio::time::sleep(millis(50)).await;
            }
            match change {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(object)) => listed.extend([(object.name_any(), json!(object))]),
                Ok(event) => {
                    let mut store = self.0.lock().unwrap();
                    let objects = store.get_or_insert_default();
                    match event {
                        Event::Apply(object) => {
                            objects.extend([(object.name_any(), json!(object))])
                        }
                        Event::Delete(object) => drop(objects.remove(&object.name_any())),
                        _ => *objects = std::mem::take(&mut listed),
                    }
                    notify();
                }
                // A watch that breaks is resumed at once.
                Err(Error::WatchFailed(_)) => {}
                // Go's client repeats a request that it has sent on a dead connection.
                Err(Error::WatchStartFailed(kube::Error::Service(error)))
                    if !error.to_string().contains("(Connect)") => {}
                Err(error) => {
                    eprintln!("a watch backs off: {error:?}");
                    if failed.elapsed() > FORGIVEN_AFTER {
                        pause = FIRST_PAUSE;
                    }
                    failed = Instant::now();
                    tokio::time::sleep(pause.mul_f64(1.0 + fastrand::f64())).await;
                    pause = LONGEST_PAUSE.min(2 * pause);
                }
            }
        }
    }

    /// The objects by name, once they have been listed.
    pub fn all(&self) -> Option<Vec<Value>> {
        Some(self.0.lock().unwrap().as_ref()?.values().cloned().collect())
    }

    pub fn get(&self, name: &str) -> Option<Value> {
        self.0.lock().unwrap().as_ref()?.get(name).cloned()
    }
}
