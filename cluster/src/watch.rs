//! Watches that never end: they retry by themselves, and skip an object that cannot be read.

use std::borrow::Cow;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::call::{Failure, Kind};
use crate::change::{Change, Object};
use crate::client::{Cluster, classify, resource};
use crate::view::{EndpointSlice, Plain};

/// A page is held whole in memory while it is parsed.
const PAGE: u32 = 200;

/// Which objects of a kind to watch.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    pub namespace: Option<String>,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

impl Scope {
    pub fn labels(selector: String) -> Self {
        Self { labels: Some(selector), ..Self::default() }
    }

    pub fn fields(selector: String) -> Self {
        Self { fields: Some(selector), ..Self::default() }
    }

    pub fn name(name: &str) -> Self {
        Self::fields(format!("metadata.name={name}"))
    }

    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }
}

pub type Changes<T> = BoxStream<'static, Change<T>>;

impl Cluster {
    pub fn watch<T: Object>(&self, kind: Kind, scope: Scope) -> Changes<T> {
        let api = match &scope.namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource(kind)),
            None => Api::all_with(self.client.clone(), &resource(kind)),
        };
        let config = watcher::Config {
            label_selector: scope.labels,
            field_selector: scope.fields,
            page_size: Some(PAGE),
            ..Default::default()
        };
        let events = watcher::watcher::<Parsed<T>>(api, config).boxed();
        stream::unfold((self.clone(), events), move |(cluster, mut events)| async move {
            let mut listed = Vec::new();
            let change = loop {
                match events.next().await? {
                    Ok(Event::Init) => listed.clear(),
                    Ok(Event::InitApply(parsed)) => listed.extend(parsed.object),
                    Ok(Event::InitDone) => break Change::Listed(listed),
                    Ok(Event::Apply(Parsed { object: Some(object), .. })) => break Change::Applied(object),
                    Ok(Event::Delete(Parsed { object: Some(object), .. })) => break Change::Deleted(object),
                    Ok(Event::Apply(_) | Event::Delete(_)) => {}
                    Err(error) => tokio::time::sleep(cluster.pause_after(kind, error)).await,
                }
            };
            Some((change, (cluster, events)))
        })
        .boxed()
    }

    fn pause_after(&self, kind: Kind, error: watcher::Error) -> Duration {
        use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
        let failure = match error {
            InitialListFailed(error) | WatchStartFailed(error) => match classify(error) {
                Failure::NotFound => {
                    Failure::Refused("the kind is not installed: apply its CustomResourceDefinition".into())
                }
                failure => failure,
            },
            // The connection broke, or the watch lost its place. Both are mended by trying again at once.
            WatchFailed(_) => return Duration::from_millis(20),
            _ => return Duration::from_millis(100),
        };
        self.record(kind, Some(&failure));
        // A starting API server refuses everyone for a moment, so a refusal gets no long pause either.
        let longest = if matches!(failure, Failure::Refused(_)) { 1000 } else { 400 };
        Duration::from_millis(fastrand::u64(longest / 2..longest))
    }

    /// Watches a kind that may be installed later or never. While it is absent, nothing of it exists.
    pub fn watch_optional<T: Object>(&self, kind: Kind) -> Changes<T> {
        let ApiResource { plural, group, .. } = resource(kind);
        let definitions = self.watch::<Plain>(Kind::Definition, Scope::name(&format!("{plural}.{group}")));
        let start = (self.clone(), definitions, None::<Changes<T>>);
        stream::unfold(start, move |(cluster, mut definitions, mut objects)| async move {
            let change = loop {
                let next_object = async {
                    match &mut objects {
                        Some(objects) => objects.next().await,
                        None => future::pending().await,
                    }
                };
                let installed = tokio::select! {
                    change = next_object => break change?,
                    definition = definitions.next() => match definition? {
                        Change::Listed(found) => !found.is_empty(),
                        Change::Applied(_) => true,
                        Change::Deleted(_) => false,
                    },
                };
                if !installed {
                    objects = None;
                    break Change::Listed(Vec::new());
                }
                objects.get_or_insert_with(|| cluster.watch(kind, Scope::default()));
            };
            Some((change, (cluster, definitions, objects)))
        })
        .boxed()
    }

    /// Follows the API servers' own addresses, and dials those from now on.
    pub fn watch_servers(&self) -> BoxStream<'static, Vec<std::net::SocketAddr>> {
        let cluster = self.clone();
        let slices = self.watch::<EndpointSlice>(Kind::EndpointSlice, Scope::name("kubernetes").within("default"));
        let servers = slices.map(|change| match change {
            Change::Listed(slices) => slices.iter().flat_map(EndpointSlice::servers).collect(),
            Change::Applied(slice) => slice.servers().collect(),
            Change::Deleted(_) => Vec::new(),
        });
        // The last server to stop empties the list, and is the one to come back to.
        servers
            .inspect(move |servers: &Vec<_>| {
                if !servers.is_empty() {
                    cluster.learn(servers.clone());
                }
            })
            .boxed()
    }
}

/// What the watcher needs to keep its place, and the object if it could be read.
#[derive(Clone, Debug)]
struct Parsed<T> {
    metadata: ObjectMeta,
    object: Option<T>,
}

impl<'de, T: Object> Deserialize<'de> for Parsed<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(from)?;
        let field = |name| value["metadata"][name].as_str().map(String::from);
        let metadata =
            ObjectMeta { name: field("name"), resource_version: field("resourceVersion"), ..ObjectMeta::default() };
        let mut object = T::deserialize(value)
            .inspect_err(|error| tracing::warn!(name = metadata.name, %error, "skipped an object that cannot be read"))
            .ok();
        object.iter_mut().for_each(T::trim);
        Ok(Self { metadata, object })
    }
}

impl<T> Resource for Parsed<T> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
