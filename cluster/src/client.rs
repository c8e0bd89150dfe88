//! Carries out calls, each within a deadline.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::Context;
use holdfast_crds::names::NAMESPACE;
use http::header::{HeaderValue, USER_AGENT};
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, GetParams, Patch, PatchParams, PostParams,
    Preconditions,
};
use kube::client::{Body, ConfigExt};
use kube::{Client, Resource};
use tokio::time::{Instant, timeout};
use tower::{BoxError, ServiceBuilder};

use crate::call::{Call, Failure, Kind, Reply, Verb};
use crate::dial::Dialer;
use crate::metric::Metric;
use crate::pace::{Class, Pace};
use crate::throttle::{Sort, Throttle};

/// How long any answer may take to begin. Lists and watches have no other deadline.
const FIRST_BYTE: Duration = Duration::from_secs(40);
/// A refusal repeats until someone mends its cause. The refusal is logged this often.
const REPEAT_REFUSAL: Duration = Duration::from_secs(60);

/// The program that makes the calls.
#[derive(Clone, Copy)]
pub struct Caller {
    pub name: &'static str,
    /// How often an idle connection is pinged. A write finds a dead server by itself, so this
    /// matters only to watches.
    pub ping_every: Duration,
}

#[derive(Clone)]
pub struct Cluster {
    pub client: Client,
    pub config: Arc<kube::Config>,
    /// The namespace that Holdfast is installed in.
    pub namespace: String,
    dialer: Arc<Dialer>,
    throttle: Arc<Throttle>,
    health: Arc<Mutex<Health>>,
}

#[derive(Default)]
struct Health {
    pace: Pace,
    unreachable: bool,
    refusal_logged: BTreeMap<Kind, Instant>,
    throttling_logged: Option<Instant>,
    errors: BTreeMap<&'static str, u64>,
}

impl Cluster {
    /// Reads `KUBECONFIG` or the in-cluster configuration. Nothing is dialled until the first
    /// request.
    pub async fn new(caller: Caller, namespace: String) -> anyhow::Result<Self> {
        let config = kube::Config::infer()
            .await
            .context("no Kubernetes configuration: run in a pod, or set KUBECONFIG")?;
        Ok(Self { namespace, ..Self::with(config, caller)? })
    }

    pub fn with(config: kube::Config, caller: Caller) -> anyhow::Result<Self> {
        let dialer = Arc::new(Dialer::new(&config, caller.ping_every)?);
        let throttle = Arc::new(Throttle::default());
        let transport = {
            let dialer = dialer.clone();
            let throttle = throttle.clone();
            tower::service_fn(move |mut request: http::Request<Body>| {
                // The API server names the field manager after it.
                request.headers_mut().insert(USER_AGENT, HeaderValue::from_static(caller.name));
                let dialer = dialer.clone();
                let throttle = throttle.clone();
                let sort = Sort::of(&request);
                async move {
                    throttle.wait(&sort).await;
                    let response = timeout(FIRST_BYTE, dialer.send(request))
                        .await?
                        .map_err(|error| format!("{error:#}"))?;
                    throttle.note(sort, &response);
                    Ok::<_, BoxError>(response)
                }
            })
        };
        let service = ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer()?)
            .layer(config.extra_headers_layer()?)
            .service(transport);
        Ok(Self {
            client: Client::new(service, "default"),
            config: config.into(),
            namespace: NAMESPACE.into(),
            dialer,
            throttle,
            health: Arc::default(),
        })
    }

    /// Tells the client the API servers' own addresses.
    pub fn learn(&self, servers: Vec<SocketAddr>) {
        self.dialer.learn(servers);
    }

    pub async fn call(&self, mut call: Call) -> Reply {
        if call.target.kind.is_in_own_namespace() {
            call.target.namespace.get_or_insert_with(|| self.namespace.clone());
        }
        let reply = match request(&call) {
            Err(error) => Err(Failure::Refused(error.to_string())),
            Ok(request) => self.send(Class::of(&call), request).await,
        };
        // Every program renews a Lease regularly, so that call decides whether to try another
        // server.
        if call.target.kind == Kind::Lease && matches!(reply, Err(Failure::Unknown(_))) {
            self.dialer.distrust();
        }
        self.record(call.target.kind, reply.as_ref().err());
        reply
    }

    async fn send(&self, class: Class, request: http::Request<Vec<u8>>) -> Reply {
        // This wait does not count against the deadline.
        self.throttle.wait(&Sort::of(&request)).await;
        let deadline = self.health().pace.deadline(class);
        let start = Instant::now();
        match timeout(deadline, self.client.request(request)).await {
            Ok(Ok(object)) => {
                self.health().pace.succeeded(class, start.elapsed());
                Ok(object)
            }
            Ok(Err(error)) => Err(classify(&error)),
            Err(_) => {
                self.health().pace.timed_out(class, deadline);
                Err(Failure::Unknown(format!("timed out after {deadline:.0?}")))
            }
        }
    }

    /// Counts failures, and logs an outage once however many calls it fails.
    pub(crate) fn record(&self, kind: Kind, failure: Option<&Failure>) {
        let mut health = self.health();
        match failure {
            Some(Failure::Unknown(why)) => {
                *health.errors.entry("NoAnswer").or_default() += 1;
                if !std::mem::replace(&mut health.unreachable, true) {
                    tracing::warn!(%why, "the API does not answer");
                }
            }
            Some(Failure::Throttled) => {
                *health.errors.entry("Throttled").or_default() += 1;
                if health.throttling_logged.is_none_or(|at| at.elapsed() > REPEAT_REFUSAL) {
                    health.throttling_logged = Some(Instant::now());
                    tracing::warn!(
                        kind = kind.names().1,
                        "the API server is busy or starting, and asks to wait"
                    );
                }
            }
            Some(Failure::Refused(why)) => {
                *health.errors.entry("Refused").or_default() += 1;
                if health.refusal_logged.get(&kind).is_none_or(|at| at.elapsed() > REPEAT_REFUSAL) {
                    health.refusal_logged.insert(kind, Instant::now());
                    tracing::warn!(kind = kind.names().1, %why, "the API refused a request");
                }
            }
            _ if std::mem::take(&mut health.unreachable) => tracing::info!("the API answers again"),
            _ => {}
        }
    }

    pub fn error_metric(&self) -> Metric {
        let health = self.health();
        let count = |cause| health.errors.get(cause).copied().unwrap_or_default() as f64;
        let samples = ["NoAnswer", "Refused", "Throttled"]
            .map(|cause| (vec![("cause", cause.into())], count(cause)));
        Metric::counter("holdfast_api_errors", "Failed requests to the Kubernetes API.", samples)
    }

    fn health(&self) -> std::sync::MutexGuard<'_, Health> {
        self.health.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) fn classify(error: &kube::Error) -> Failure {
    match error {
        kube::Error::Api(status) => match status.code {
            404 => Failure::NotFound,
            409 => Failure::Conflict,
            429 => Failure::Throttled,
            // Admission comes before storage, so the write has not happened.
            500 if status.message.contains("failed calling webhook") => {
                Failure::Refused(status.message.clone())
            }
            500.. => Failure::Unknown(status.message.clone()),
            _ => Failure::Refused(status.message.clone()),
        },
        kube::Error::Service(cause) => Failure::Unknown(cause.to_string()),
        other => Failure::Unknown(other.to_string()),
    }
}

pub fn resource(kind: Kind) -> ApiResource {
    let (api_version, kind, plural) = kind.names();
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource {
        group: group.into(),
        version: version.into(),
        api_version: api_version.into(),
        kind: kind.into(),
        plural: plural.into(),
    }
}

pub fn request(
    Call { target, verb }: &Call,
) -> Result<http::Request<Vec<u8>>, kube::core::request::Error> {
    let builder = kube::core::Request::new(DynamicObject::url_path(
        &resource(target.kind),
        target.namespace.as_deref(),
    ));
    match verb {
        Verb::Get => builder.get(&target.name, &GetParams::default()),
        Verb::Create(object) => builder.create(&PostParams::default(), object.to_string().into()),
        Verb::Patch(patch) => {
            builder.patch(&target.name, &PatchParams::default(), &Patch::Merge(patch))
        }
        Verb::PatchStatus(patch) => builder.patch_subresource(
            "status",
            &target.name,
            &PatchParams::default(),
            &Patch::Merge(patch),
        ),
        Verb::Delete { version } => {
            let preconditions =
                Some(Preconditions { resource_version: Some(version.clone()), uid: None });
            builder.delete(&target.name, &DeleteParams { preconditions, ..DeleteParams::default() })
        }
    }
}
