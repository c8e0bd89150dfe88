//! The DaemonSet's agent: one loop that joins an [`Agent`] to the API, the disk and this machine.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::OptionFuture;
use futures::stream::{self, BoxStream, FuturesUnordered, ReadyChunks};
use futures::{FutureExt, StreamExt};
use holdfast_cluster::call::Kind;
use holdfast_cluster::client::{Caller, Cluster};
use holdfast_cluster::clock::since_boot;
use holdfast_cluster::monitor;
use holdfast_cluster::program::stop_signal;
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Time;
use holdfast_cluster::watch::Scope;
use holdfast_crds::names;

use crate::core::{Agent, ApiInput, Core, Request};
use crate::egress::NETWORK_KINDS;
use crate::io::Input;
use crate::linux::api_check::Access;
use crate::linux::describe::Gate;
use crate::linux::firewall::AGENT_TABLE;
use crate::linux::host::Host;
use crate::linux::local_checks::{self, CiliumEndpoints, ProxyEndpoint};
use crate::linux::locks::FileLocks;
use crate::linux::{state, tracker};
use crate::model::egress::Finding;
use crate::model::failures::FailureLog;

/// After a takeover an agent writes before it needs its watches, so it can ping less often than the
/// operator.
const CALLER: Caller = Caller { name: "holdfast-agent", ping_every: Duration::from_secs(2) };
/// Changes that are waiting are taken together.
const INPUTS_PER_TURN: usize = 64;

/// The Services that kube-proxy serves at addresses like Holdfast's.
fn load_balancers() -> Scope {
    Scope {
        labels: Some("!service.kubernetes.io/service-proxy-name".into()),
        ..Scope::fields("spec.type=LoadBalancer".into())
    }
}

/// Only a watch that has news is polled.
fn watches(cluster: &Cluster, node: &str, gate: Gate) -> BoxStream<'static, ApiInput> {
    stream::select_all([
        cluster
            .watch(Kind::Assignment, Scope::labels(names::plan_label(node)))
            .map(ApiInput::Assignments)
            .boxed(),
        cluster
            .watch(Kind::Assignment, Scope::labels(names::SELECTS_PODS.into()))
            .map(ApiInput::Selecting)
            .boxed(),
        cluster.watch(Kind::Report, Scope::default()).map(ApiInput::VipNodes).boxed(),
        cluster
            .watch(Kind::Node, Scope::name(node))
            .inspect(move |change| gate.observe(change))
            .map(ApiInput::Node)
            .boxed(),
        cluster.watch(Kind::Peer, Scope::default()).map(ApiInput::Peers).boxed(),
        cluster.watch(Kind::Service, load_balancers()).map(ApiInput::Services).boxed(),
        cluster.watch_servers().map(ApiInput::Servers).boxed(),
    ])
    .boxed()
}

/// Only Nodes exist in every cluster.
fn network_watches(cluster: &Cluster) -> BoxStream<'static, ApiInput> {
    let watch = |kind| {
        let changes = match kind {
            Kind::Node => cluster.watch(kind, Scope::default()),
            _ => cluster.watch_if_served(kind),
        };
        changes.map(move |change| ApiInput::Networks(kind, change))
    };
    stream::select_all(NETWORK_KINDS.map(watch)).boxed()
}

/// A watch that runs only while it is needed.
#[derive(Default)]
struct OnDemand(Option<ReadyChunks<BoxStream<'static, ApiInput>>>);

impl OnDemand {
    /// Starts or stops the watch, and waits for its next changes. It may be cancelled.
    fn next(
        &mut self,
        is_needed: bool,
        start: impl FnOnce() -> BoxStream<'static, ApiInput>,
    ) -> impl Future<Output = Option<Vec<ApiInput>>> {
        self.0.take_if(|_| !is_needed);
        if is_needed && self.0.is_none() {
            self.0 = Some(start().ready_chunks(INPUTS_PER_TURN));
        }
        OptionFuture::from(self.0.as_mut().map(StreamExt::next)).map(Option::flatten)
    }
}

fn secret_watches(cluster: &Cluster, names: &BTreeSet<String>) -> BoxStream<'static, ApiInput> {
    let watch = |name: String| {
        let changes = cluster.watch(Kind::Secret, Scope::name(&name).within(&cluster.namespace));
        changes.map(move |change| ApiInput::Secret(name.clone(), change))
    };
    stream::select_all(names.iter().cloned().map(watch)).boxed()
}

fn observe_all(agent: &mut Agent, now: Time, inputs: Vec<ApiInput>) {
    for input in inputs {
        agent.observe(now, input);
    }
}

/// Starts from what the kernel has, and from the plan on disk.
fn resume(node: &str, state_dir: &Path, cluster: &Cluster, host: &mut Host) -> Agent {
    let locks = Box::new(FileLocks::new(state_dir));
    let mut agent = Agent::new(
        node,
        host.network().clone(),
        locks,
        host.clock.calendar(),
        Safeguards::ALL,
        fastrand::u64(..),
    );
    if let Some(fingerprint) = host.egress.inherit() {
        agent.handle(host.clock.now(), Input::Egress(Finding::Installed(fingerprint)));
    }
    let recalled = FailureLog::default()
        .note("ignoring the saved plan", state::recall(state_dir, node))
        .flatten();
    let planned = recalled.as_ref().map_or(0, |recalled| recalled.memory.plans.len());
    tracing::info!(node, version = env!("CARGO_PKG_VERSION"), planned, "started");
    if let Some(recalled) = recalled {
        cluster.learn(recalled.memory.servers.clone());
        agent.recall(host.clock.now(), recalled);
    }
    agent
}

pub async fn run(
    node: String,
    namespace: String,
    state_dir: PathBuf,
    listen: SocketAddr,
    cilium: CiliumEndpoints,
    proxy_health: ProxyEndpoint,
    replication_port: u16,
) -> anyhow::Result<()> {
    state::create_dir(&state_dir)?;
    let cluster = Cluster::new(CALLER, namespace).await?;
    let when_refused =
        "the agent's ServiceAccount may not get /readyz: apply Holdfast's RBAC again";
    let mut host =
        Host::open(AGENT_TABLE, Access { config: cluster.config.clone(), when_refused }).await?;
    host.tracker.options =
        tracker::Options { state_dir: state_dir.clone(), port: replication_port };
    let mut stop = std::pin::pin!(stop_signal()?);
    let gate = Gate::default();
    let mut inputs = watches(&cluster, &node, gate.clone()).ready_chunks(INPUTS_PER_TURN);
    let mut secret_names = BTreeSet::new();
    let mut secrets = secret_watches(&cluster, &secret_names);
    let mut pods = OnDemand::default();
    let watch_pods = || {
        let pods = cluster.watch(Kind::Pod, Scope::fields(format!("spec.nodeName={node}")));
        stream::select(pods.map(ApiInput::Pods), network_watches(&cluster)).boxed()
    };
    let mut namespaces = OnDemand::default();
    let watch_namespaces =
        || cluster.watch(Kind::Namespace, Scope::default()).map(ApiInput::Namespaces).boxed();
    let mut slices = OnDemand::default();
    let watch_slices = || {
        let with_address = Scope::labels("!service.kubernetes.io/headless".into());
        cluster.watch(Kind::EndpointSlice, with_address).map(ApiInput::Slices).boxed()
    };
    let mut cilium = local_checks::cilium(cilium)?;
    let mut proxy = local_checks::service_proxy(proxy_health)?;
    let mut questions = monitor::serve(listen, gate.routes());
    let mut agent = resume(&node, &state_dir, &cluster, &mut host);
    if proxy_health == ProxyEndpoint::Off {
        agent.ignore_service_proxy();
    }
    let mut calls = FuturesUnordered::new();
    let mut saving = None;
    let mut failures = FailureLog::default();
    let clock = host.clock;
    loop {
        agent.set_calendar(clock.calendar());
        host.work(&mut agent).await?;
        while let Some(request) = agent.poll_request(clock.now()) {
            match request {
                Request::Call(request, call) => {
                    let cluster = cluster.clone();
                    calls.push(
                        async move { ApiInput::Answer(request, cluster.call(call).await) }.boxed(),
                    );
                }
                Request::Save(save) => {
                    let dir = state_dir.clone();
                    let node = node.clone();
                    let decided = since_boot();
                    saving = Some(tokio::task::spawn_blocking(move || {
                        state::write(&dir, node, *save, decided)
                    }));
                }
            }
        }
        if *agent.secret_names() != secret_names {
            secret_names = agent.secret_names().clone();
            secrets = secret_watches(&cluster, &secret_names);
        }
        let needs_slices = agent.needs_slices();
        let has_cilium = host.network().has_cilium;
        let watched = agent.choose_watches();
        tokio::select! {
            () = &mut stop => break,
            result = host.wait(&mut agent) => result?,
            Some(answer) = calls.next() => agent.observe(clock.now(), answer),
            Some(inputs) = inputs.next() => observe_all(&mut agent, clock.now(), inputs),
            Some(inputs) = pods.next(watched.pods, watch_pods) => observe_all(&mut agent, clock.now(), inputs),
            Some(inputs) = namespaces.next(watched.namespaces, watch_namespaces) => observe_all(&mut agent, clock.now(), inputs),
            Some(inputs) = slices.next(needs_slices, watch_slices) => observe_all(&mut agent, clock.now(), inputs),
            Some(input) = secrets.next() => agent.observe(clock.now(), input),
            Some((state, mode)) = cilium.next(&clock), if has_cilium => agent.observe(clock.now(), ApiInput::Cilium(state, mode)),
            Some(check) = proxy.next(&clock) => agent.observe(clock.now(), ApiInput::Proxy(check)),
            Some(saved) = OptionFuture::from(saving.as_mut()) => {
                saving = None;
                let saved = saved?.map_err(|error| format!("{error:#}"));
                failures.note("cannot save the plan, so a restart needs the API", saved.as_ref());
                agent.observe(clock.now(), ApiInput::Saved(saved));
            }
            Some(question) = questions.recv() => {
                let metrics = || agent.metrics().into_iter().chain([cluster.error_metric()]).collect();
                question.answer((!agent.is_listed()).then_some("the API"), metrics);
            }
        }
    }
    // Stopping releases nothing. The addresses get their full lifetime, for the next agent to start
    // in.
    agent.node().renew_all(clock.now());
    host.flush(&mut agent).await?;
    host.stop().await;
    OptionFuture::from(saving).await;
    if agent.has_unsaved_changes() {
        state::save(&state_dir, node, agent.memory())?;
    }
    Ok(())
}
