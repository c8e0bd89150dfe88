//! Watches that never end: they retry by themselves, and skip an object that cannot be read.
//!
//! After any break a watch lists again, and does not resume. A restore of etcd takes the API back
//! in time, and restarts its servers. A watch that resumed from a version in the future would get
//! no error, and would miss the changes.

use std::borrow::Cow;
use std::time::Duration;

use backon::ExponentialBuilder;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, future};
use kube::api::{ApiResource, ListParams, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::WatchStreamExt;
use kube::runtime::utils::ResetTimerBackoff;
use kube::runtime::watcher::{self, Event, ExponentialBackoff};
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

/// The first retry is quick, because a broken connection is the usual cause. The cap is low,
/// because labels wait for the watches when the API server comes back.
fn backoff() -> ResetTimerBackoff<ExponentialBackoff> {
    let builder = ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(20))
        .with_max_delay(Duration::from_millis(250));
    // The start of a list counts as a success, so a backoff that resets on success would never grow
    // while lists fail.
    ResetTimerBackoff::new(builder.with_jitter().without_max_times().into(), Duration::from_secs(2))
}

impl Cluster {
    pub fn watch<T: Object>(&self, kind: Kind, scope: Scope) -> Changes<T> {
        let api = match &scope.namespace {
            Some(namespace) => {
                Api::namespaced_with(self.client.clone(), namespace, &resource(kind))
            }
            None => Api::all_with(self.client.clone(), &resource(kind)),
        };
        let config = watcher::Config {
            label_selector: scope.labels,
            field_selector: scope.fields,
            page_size: Some(PAGE),
            ..Default::default()
        };
        let cluster = self.clone();
        let start = move || watcher::watcher::<Parsed<T>>(api.clone(), config.clone()).boxed();
        let events = stream::unfold((start(), start), move |(mut events, start)| {
            let cluster = cluster.clone();
            async move {
                let event = events.next().await?;
                if let Err(error) = &event {
                    cluster.record_watch_error(kind, error);
                    events = start();
                }
                Some((event, (events, start)))
            }
        });
        let events = events.backoff(backoff()).boxed();
        stream::unfold(events, move |mut events| async move {
            let mut listed = Vec::new();
            let change = loop {
                match events.next().await? {
                    Ok(Event::Init) => listed.clear(),
                    Ok(Event::InitApply(parsed)) => listed.extend(parsed.object),
                    Ok(Event::InitDone) => break Change::Listed(listed),
                    Ok(Event::Apply(Parsed { object: Some(object), .. })) => {
                        break Change::Applied(object);
                    }
                    Ok(Event::Delete(Parsed { object: Some(object), .. })) => {
                        break Change::Deleted(object);
                    }
                    // After an error the stream waits for its backoff, and then tries again.
                    Ok(Event::Apply(_) | Event::Delete(_)) | Err(_) => {}
                }
            };
            Some((change, events))
        })
        .boxed()
    }

    fn record_watch_error(&self, kind: Kind, error: &watcher::Error) {
        // Any other error means that the connection broke or that the watch lost its place, which
        // is routine.
        let (watcher::Error::InitialListFailed(error) | watcher::Error::WatchStartFailed(error)) =
            error
        else {
            return;
        };
        let failure = match classify(error) {
            Failure::NotFound => Failure::Refused(
                "the kind is not installed: apply its CustomResourceDefinition".into(),
            ),
            failure => failure,
        };
        self.record(kind, Some(&failure));
    }

    /// Watches a kind that may be installed later or never. While it is absent, nothing of it
    /// exists.
    pub fn watch_optional<T: Object>(&self, kind: Kind) -> Changes<T> {
        let ApiResource { plural, group, .. } = resource(kind);
        let definitions =
            self.watch::<Plain>(Kind::Definition, Scope::name(&format!("{plural}.{group}")));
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

    /// Watches one of Kubernetes' own kinds that older versions lack. If it is not served at the
    /// start, nothing of it exists.
    pub fn watch_if_served<T: Object>(&self, kind: Kind) -> Changes<T> {
        let cluster = self.clone();
        let choose = async move {
            let api = Api::<Parsed<T>>::all_with(cluster.client.clone(), &resource(kind));
            loop {
                match api
                    .list(&ListParams::default().limit(1))
                    .await
                    .map_err(|error| classify(&error))
                {
                    Ok(_) => return cluster.watch(kind, Scope::default()),
                    Err(Failure::NotFound | Failure::Refused(_)) => {
                        return stream::iter([Change::Listed(Vec::new())])
                            .chain(stream::pending())
                            .boxed();
                    }
                    Err(failure) => tokio::time::sleep(failure.backoff()).await,
                }
            }
        };
        stream::once(choose).flatten().boxed()
    }

    /// Follows the API servers' own addresses, and dials those from now on.
    pub fn watch_servers(&self) -> BoxStream<'static, Vec<std::net::SocketAddr>> {
        let cluster = self.clone();
        let slices = self.watch::<EndpointSlice>(
            Kind::EndpointSlice,
            Scope::name("kubernetes").within("default"),
        );
        let servers = slices.map(|change| match change {
            Change::Listed(slices) => slices.iter().flat_map(EndpointSlice::servers).collect(),
            Change::Applied(slice) => slice.servers().collect(),
            Change::Deleted(_) => Vec::new(),
        });
        // The list is empty once every server has stopped. The last known addresses are kept, to
        // dial when they return.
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
        let metadata = ObjectMeta {
            name: field("name"),
            resource_version: field("resourceVersion"),
            ..ObjectMeta::default()
        };
        let mut object = crate::read::read::<T>(value)
            .inspect_err(|error| tracing::warn!(name = metadata.name, %error, "skipped an object that cannot be read"))
            .ok();
        if let Some(object) = &mut object {
            object.trim();
        }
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
