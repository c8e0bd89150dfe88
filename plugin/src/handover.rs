//! `move`, `drain` and `undrain`.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use holdfast_cluster::call::Kind;
use holdfast_crds::{Address, VipAssignment, names};
use serde_json::json;

use crate::access::Access;
use crate::output::{Format, Verdict};
use crate::snapshot::{self, Snapshot};
use crate::status::AddressRow;

const BETWEEN_LOOKS: Duration = Duration::from_millis(250);

/// Waits until each address is served by a node that `suits`, and prints each one when it is.
async fn follow(
    access: &Access,
    format: Format,
    addresses: Vec<Address>,
    timeout: Duration,
    suits: impl Fn(&str) -> bool,
) -> anyhow::Result<Verdict> {
    let (start, mut waiting, mut rows) = (Instant::now(), addresses.clone(), Vec::new());
    while !waiting.is_empty() && start.elapsed() < timeout {
        tokio::time::sleep(BETWEEN_LOOKS).await;
        // Moving the control plane's address ends this program's own connection.
        let Ok(Ok(all)) = tokio::time::timeout(Duration::from_secs(10), snapshot::assignments(access)).await else {
            continue;
        };
        waiting.retain(|address| {
            let Some(found) = all.iter().find(|found| found.spec.address == *address && !found.spec.freed) else {
                return false;
            };
            let holder = found.agreed_holder().filter(|holder| found.is_announced() && suits(holder));
            holder.inspect(|holder| eprintln!("{address} is on {holder}")).is_none()
        });
        rows = all.iter().filter(|found| addresses.contains(&found.spec.address)).map(AddressRow::of).collect();
    }
    for address in &waiting {
        eprintln!("{address} has not moved in {timeout:?}: see `kubectl holdfast explain {address}`")
    }
    let summary = || format!("{} of {} addresses have moved\n", addresses.len() - waiting.len(), addresses.len());
    format.show(&json!({"addresses": rows, "waiting": waiting}), summary)?;
    Ok(Verdict::of(waiting.is_empty()))
}

pub async fn move_to(
    access: &Access,
    format: Format,
    address: Address,
    node: &str,
    timeout: Duration,
) -> anyhow::Result<Verdict> {
    let snapshot = Snapshot::take(access).await?;
    let spec = &snapshot
        .assignment(address)
        .filter(|found| !found.spec.freed)
        .with_context(|| format!("{address} is not in use"))?
        .spec;
    ensure!(snapshot.leases.has_operator, "no operator is running: see its pods in {}", access.home);
    match snapshot.scheduling(access).await?.objections(spec).into_iter().find(|pair| pair.0 == node) {
        None => bail!("there is no Node named {node}"),
        Some((_, Some(objection))) if !spec.is_holder(node) => bail!("{address} cannot move to {node}: {objection}"),
        Some(_) => {}
    }
    let shares = |other: &VipAssignment| other.spec.services().iter().any(|service| spec.services().contains(service));
    let group: Vec<_> = snapshot
        .assignments
        .iter()
        .filter(|other| other.spec.address == address || shares(other))
        .map(|other| &other.spec)
        .collect();
    for spec in group.iter().filter(|spec| !spec.is_holder(node)) {
        eprintln!("moving {} from {} to {node}", spec.address, spec.holder.as_deref().unwrap_or("no node"));
        access.call(Kind::Assignment.named(spec.address.name()).patch(json!({"spec": {"successor": node}}))).await?;
    }
    follow(access, format, group.iter().map(|spec| spec.address).collect(), timeout, |holder| holder == node).await
}

async fn mark(access: &Access, node: &str, drained: bool) -> anyhow::Result<()> {
    let patch = json!({"metadata": {"annotations": {names::DRAIN: drained.then_some("true")}}});
    access
        .call(Kind::Node.named(node).patch(patch))
        .await?
        .map(drop)
        .with_context(|| format!("there is no Node named {node}"))
}

pub async fn drain(access: &Access, format: Format, node: &str, timeout: Duration) -> anyhow::Result<Verdict> {
    let all = snapshot::assignments(access).await?;
    mark(access, node, true).await?;
    let held: Vec<_> = all
        .iter()
        .filter(|found| found.spec.is_holder(node) && !found.spec.freed)
        .map(|found| found.spec.address)
        .collect();
    eprintln!("{node} is marked as drained, and has {} addresses to hand over", held.len());
    follow(access, format, held, timeout, |holder| holder != node).await
}

pub async fn undrain(access: &Access, format: Format, node: &str) -> anyhow::Result<Verdict> {
    mark(access, node, false).await?;
    format.show(&json!({"node": node, "drained": false}), || format!("{node} can have addresses again\n"))?;
    Ok(Verdict::Well)
}
