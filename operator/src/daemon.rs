//! One loop that joins the [`Controller`] to the API.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use futures::stream::{self, BoxStream, FuturesUnordered};
use futures::{FutureExt, StreamExt};
use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Change;
use holdfast_cluster::cilium;
use holdfast_cluster::client::Cluster;
use holdfast_cluster::clock::Clock;
use holdfast_cluster::monitor;
use holdfast_cluster::program::stop_signal;
use holdfast_cluster::resolve::resolve;
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::view::SERVICE_NAME_LABEL;
use holdfast_cluster::watch::Scope;

use crate::cache::request::Classes;
use crate::controller::{Controller, Input};

/// With more Services than fit a selector, every slice is watched.
const MOST_NAMED_SERVICES: usize = 200;
const BETWEEN_SLICE_WATCHES: Duration = Duration::from_millis(250);
/// Inputs that are waiting are taken together, so that one decision covers them all.
const INPUTS_PER_TURN: usize = 64;

fn watches(cluster: &Cluster) -> BoxStream<'static, Input> {
    let all = Scope::default;
    stream::select_all([
        cluster.watch(Kind::Pool, all()).map(Input::Pools).boxed(),
        cluster.watch(Kind::Assignment, all()).map(Input::Assignments).boxed(),
        cluster.watch(Kind::Report, all()).map(Input::Reports).boxed(),
        cluster.watch(Kind::Peer, all()).map(Input::Peers).boxed(),
        cluster.watch(Kind::Node, all()).map(Input::Nodes).boxed(),
        cluster.watch(Kind::Namespace, all()).map(Input::Namespaces).boxed(),
        cluster
            .watch(Kind::Service, Scope::fields("spec.type=LoadBalancer".into()))
            .map(Input::Services)
            .boxed(),
        cluster.watch_if_served(Kind::NetworkPolicy).map(Input::NetworkPolicies).boxed(),
        cluster.watch_if_served(Kind::ServiceCidr).map(Input::ServiceCidrs).boxed(),
        cluster.watch(Kind::Lease, all().within(&cluster.namespace)).map(Input::Leases).boxed(),
        cluster.watch_optional(Kind::CiliumNode).map(Input::CiliumNodes).boxed(),
        cluster
            .watch(
                Kind::ConfigMap,
                Scope::name(cilium::CONFIG_MAP).within(cilium::CONFIG_NAMESPACE),
            )
            .map(Input::CiliumConfig)
            .boxed(),
        cluster.watch_optional(Kind::CiliumPolicy).map(Input::Policies).boxed(),
        cluster.watch_servers().map(Input::Servers).boxed(),
    ])
    .boxed()
}

/// The endpoints of Services of other types change all the time, and are not sent to the operator
/// if that can be helped.
fn watch_slices(cluster: &Cluster, names: Option<BTreeSet<String>>) -> BoxStream<'static, Input> {
    let selector = match &names {
        Some(names) if names.is_empty() => return stream::pending().boxed(),
        Some(names) => format!(
            "{SERVICE_NAME_LABEL} in ({})",
            names.iter().cloned().collect::<Vec<_>>().join(",")
        ),
        None => SERVICE_NAME_LABEL.into(),
    };
    let input = move |change| {
        let covered = if matches!(change, Change::Listed(_)) { names.clone() } else { None };
        Input::Slices(change, covered)
    };
    cluster.watch(Kind::EndpointSlice, Scope::labels(selector)).map(input).boxed()
}

pub async fn run(cluster: Cluster, classes: Classes, listen: SocketAddr) -> anyhow::Result<()> {
    let clock = Clock::start();
    let stop = stop_signal()?;
    let identity = format!(
        "{}_{:08x}",
        std::env::var("POD_NAME").unwrap_or("operator".into()),
        fastrand::u32(..)
    );
    tracing::info!(identity, version = env!("CARGO_PKG_VERSION"), "started");
    let mut controller = Controller::new(identity, classes, clock.calendar(), Safeguards::ALL);
    let mut inputs = watches(&cluster).ready_chunks(INPUTS_PER_TURN);
    tokio::spawn(crate::definitions::upgrade_all(cluster.clone()));
    let mut questions = monitor::serve(listen, monitor::Router::new());
    let mut calls = FuturesUnordered::new();
    let mut covered = Some(BTreeSet::new());
    let mut rewatch = Duration::ZERO;
    let mut was_outdated = false;
    let mut slices = watch_slices(&cluster, covered.clone());
    let mut lookups = FuturesUnordered::new();
    tokio::pin!(stop);
    loop {
        controller.set_calendar(clock.calendar());
        while let Some((request, call)) = controller.at(clock.now()).poll() {
            calls.push(cluster.call(call).map(|reply| (request, reply)));
        }
        while let Some(name) = controller.poll_lookup() {
            lookups.push(async move {
                let result = resolve(&name).await;
                Input::Resolved(name, result)
            });
        }
        let outdated =
            covered.as_ref().is_some_and(|covered| !covered.iter().eq(controller.service_names()));
        // The leader lists at once, because it may need the endpoints to place the address. The
        // other replica has time.
        if outdated && !was_outdated && !controller.is_leading() {
            rewatch = clock.now() + BETWEEN_SLICE_WATCHES;
        }
        was_outdated = outdated;
        if outdated && rewatch <= clock.now() {
            covered = Some(controller.service_names().cloned().collect::<BTreeSet<_>>())
                .filter(|names| names.len() <= MOST_NAMED_SERVICES);
            slices = watch_slices(&cluster, covered.clone());
            rewatch = clock.now() + BETWEEN_SLICE_WATCHES;
        }
        let deadline =
            controller.poll_timeout().into_iter().chain(outdated.then_some(rewatch)).min();
        tokio::select! {
            () = &mut stop => break,
            () = clock.sleep_until(deadline.unwrap_or_default()), if deadline.is_some() => {}
            Some((request, reply)) = calls.next() => controller.at(clock.now()).answered(request, reply),
            Some(inputs) = inputs.next() => {
                for input in inputs {
                    controller.at(clock.now()).observe(input);
                }
            }
            Some(input) = slices.next() => controller.at(clock.now()).observe(input),
            Some(input) = lookups.next() => controller.at(clock.now()).observe(input),
            Some(question) = questions.recv() => {
                question.answer(controller.waits_for(), || controller.metrics().into_iter().chain([cluster.error_metric()]).collect());
            }
        }
    }
    // If this fails, the other replica waits for the Lease to run out.
    let _ = tokio::time::timeout(Duration::from_secs(1), async {
        while let Some((request, reply)) = calls.next().await {
            controller.answered(request, reply);
        }
        futures::future::OptionFuture::from(controller.resign().map(|call| cluster.call(call)))
            .await
    })
    .await;
    Ok(())
}
