//! `move`, `drain` and `undrain`.

use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use holdfast_cluster::call::Kind;
use holdfast_crds::{Address, VipAssignment, names};
use holdfast_operator::schedule::Unschedulable;
use serde::Serialize;
use serde_json::json;

use crate::access::Access;
use crate::explain;
use crate::output::{Format, Verdict};
use crate::snapshot::{self, Snapshot};
use crate::status::AddressRow;
use crate::subject::Subject;

const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
const MOST_CAUSES: usize = 3;

/// How far a move has come.
#[derive(Serialize)]
struct Progress {
    addresses: Vec<AddressRow>,
    /// The addresses that have not moved.
    waiting: Vec<Address>,
    /// The addresses whose connections have not ended, if that was waited for.
    #[serde(skip_serializing_if = "Option::is_none")]
    draining: Option<Vec<Address>>,
    #[serde(skip)]
    count: usize,
}

impl Progress {
    fn show(self, format: Format) -> anyhow::Result<Verdict> {
        format.show(&json!(self), || {
            format!("{} of {} addresses have moved\n", self.count - self.waiting.len(), self.count)
        })?;
        Ok(Verdict::of(self.waiting.is_empty() && self.draining.is_none_or(|left| left.is_empty())))
    }
}

/// Pauses, and reads the assignments. Moving the control plane's address can end this program's own
/// connection.
async fn look(access: &Access) -> Option<Vec<VipAssignment>> {
    tokio::time::sleep(BETWEEN_LOOKS).await;
    tokio::time::timeout(Duration::from_secs(10), snapshot::assignments(access)).await.ok()?.ok()
}

/// Waits until each address is served by a node that `suits`, and prints each one when it is.
async fn follow(
    access: &Access,
    addresses: Vec<Address>,
    timeout: Duration,
    suits: impl Fn(&str) -> bool,
) -> Progress {
    let start = Instant::now();
    let mut waiting = addresses.clone();
    let mut rows = Vec::new();
    while !waiting.is_empty() && start.elapsed() < timeout {
        let Some(all) = look(access).await else { continue };
        waiting.retain(|address| {
            let Some(found) =
                all.iter().find(|found| found.spec.address == *address && !found.spec.freed)
            else {
                return false;
            };
            let holder =
                found.agreed_holder().filter(|holder| found.is_announced() && suits(holder));
            holder.inspect(|holder| eprintln!("{address} is on {holder}")).is_none()
        });
        rows = all
            .iter()
            .filter(|found| addresses.contains(&found.spec.address))
            .map(AddressRow::of)
            .collect();
    }
    for address in &waiting {
        eprintln!(
            "{address} has not moved in {timeout:?}: see `kubectl holdfast explain {address}`"
        )
    }
    Progress { addresses: rows, waiting, draining: None, count: addresses.len() }
}

pub async fn move_to(
    access: &Access,
    format: Format,
    subject: &str,
    node: &str,
    timeout: Duration,
    dry_run: bool,
) -> anyhow::Result<Verdict> {
    let snapshot = Snapshot::take(access).await?;
    let mut in_use =
        snapshot.assignments.iter().map(|found| &found.spec).filter(|spec| !spec.freed);
    let spec = match explain::resolve(access, subject, None).await? {
        Subject::Address(address) => in_use
            .find(|spec| spec.address == address)
            .with_context(|| format!("{address} is not in use"))?,
        Subject::Service { namespace, name } => {
            let key = format!("{namespace}/{name}");
            in_use.find(|spec| spec.services().contains(&key)).with_context(|| {
                format!("{key} is neither an address nor a Service that has one")
            })?
        }
        _ => bail!("only an address or a Service can be moved"),
    };
    let address = spec.address;
    ensure!(
        snapshot.leases.has_operator,
        "no operator is running: see its pods in {}",
        access.home
    );
    match snapshot
        .scheduling(access)
        .await?
        .objections(spec)
        .into_iter()
        .find(|pair| pair.0 == node)
    {
        None => bail!("there is no Node named {node}"),
        Some((_, Some(objection))) if !spec.is_holder(node) => {
            bail!("{address} cannot move to {node}: {}", objection.text())
        }
        Some(_) => {}
    }
    let shares = |other: &VipAssignment| {
        other.spec.services().iter().any(|service| spec.services().contains(service))
    };
    let group: Vec<_> = snapshot
        .assignments
        .iter()
        .filter(|other| other.spec.address == address || shares(other))
        .map(|other| &other.spec)
        .collect();
    if dry_run {
        let moving = group.iter().filter(|spec| !spec.is_holder(node)).map(|spec| spec.address);
        return preview(format, moving.collect(), Vec::new());
    }
    for spec in group.iter().filter(|spec| !spec.is_holder(node)) {
        eprintln!(
            "moving {} from {} to {node}",
            spec.address,
            spec.holder.as_deref().unwrap_or("no node")
        );
        access
            .call(
                Kind::Assignment
                    .named(spec.address.name())
                    .patch(json!({"spec": {"successor": node}})),
            )
            .await?;
    }
    follow(access, group.iter().map(|spec| spec.address).collect(), timeout, |holder| {
        holder == node
    })
    .await
    .show(format)
}

fn preview(format: Format, moving: Vec<Address>, staying: Vec<Address>) -> anyhow::Result<Verdict> {
    format.show(&json!({"moving": moving, "staying": staying}), || {
        let lines = moving.iter().map(|address| format!("{address} would move\n"));
        lines.collect::<String>()
            + &format!(
                "{} of {} addresses would move (dry run)\n",
                moving.len(),
                moving.len() + staying.len()
            )
    })?;
    Ok(Verdict::of(staying.is_empty()))
}

/// The node's addresses that can move, and those that no other node can take. It says why not.
async fn sort_addresses(
    access: &Access,
    node: &str,
) -> anyhow::Result<(Vec<Address>, Vec<Address>)> {
    let snapshot = Snapshot::take(access).await?;
    ensure!(snapshot.has_node(node), "there is no Node named {node}");
    let scheduling = snapshot.scheduling(access).await?;
    let drained = snapshot::drained(&snapshot.nodes);
    let (mut moving, mut staying) = (Vec::new(), Vec::new());
    for VipAssignment { spec, .. } in
        snapshot.assignments.iter().filter(|found| found.spec.is_holder(node) && !found.spec.freed)
    {
        let others = scheduling.objections(spec).into_iter().filter(|(other, _)| *other != node);
        // A node that only looks unhealthy may be back in a moment.
        let lasting = |(other, objection): (&str, Option<Unschedulable>)| {
            let objection = objection
                .filter(|objection| !objection.is_doubt() && *objection != Unschedulable::Cordoned);
            let objection =
                objection.or(drained.contains(&other).then_some(Unschedulable::Drained))?;
            Some(format!("; {other}: {}", objection.text()))
        };
        match others.map(lasting).collect::<Option<Vec<_>>>() {
            None => moving.push(spec.address),
            Some(causes) => {
                let causes: String = causes.into_iter().take(MOST_CAUSES).collect();
                eprintln!(
                    "{} of {} stays, because no other node can take it{causes}",
                    spec.address,
                    spec.owners.join(", ")
                );
                staying.push(spec.address);
            }
        }
    }
    Ok((moving, staying))
}

pub async fn preview_drain(access: &Access, format: Format, node: &str) -> anyhow::Result<Verdict> {
    let (moving, staying) = sort_addresses(access, node).await?;
    preview(format, moving, staying)
}

async fn mark(access: &Access, node: &str, drained: bool) -> anyhow::Result<()> {
    let patch = json!({"metadata": {"annotations": {names::DRAIN: drained.then_some("true")}}});
    access
        .call(Kind::Node.named(node).patch(patch))
        .await?
        .map(drop)
        .with_context(|| format!("there is no Node named {node}"))
}

/// `connections`: how long to wait after that for the node's connections to end.
pub async fn drain(
    access: &Access,
    format: Format,
    node: &str,
    timeout: Duration,
    connections: Option<Duration>,
) -> anyhow::Result<Verdict> {
    let (moving, staying) = sort_addresses(access, node).await?;
    mark(access, node, true).await?;
    eprintln!("{node} is marked as drained, and has {} addresses to hand over", moving.len());
    let mut progress = follow(access, moving, timeout, |holder| holder != node).await;
    progress.count += staying.len();
    progress.waiting.extend(staying);
    match connections {
        Some(patience) => {
            progress.draining =
                Some(await_connections(access, node, &progress.waiting, patience).await?);
        }
        None if progress
            .addresses
            .iter()
            .flat_map(|row| &row.draining)
            .any(|drain| drain.node == node) =>
        {
            eprintln!(
                "{node} may still serve connections: add --wait-for-connections to wait until they have ended"
            );
        }
        _ => {}
    }
    progress.show(format)
}

/// Returns the addresses that the node is still draining when the time is up.
async fn await_connections(
    access: &Access,
    node: &str,
    staying: &[Address],
    patience: Duration,
) -> anyhow::Result<Vec<Address>> {
    let start = Instant::now();
    let mut said = None;
    loop {
        let Some(all) = look(access).await else {
            ensure!(
                start.elapsed() < patience,
                "the API server does not answer, so {node} may still serve connections"
            );
            continue;
        };
        let mut addresses = Vec::new();
        let mut flows = None;
        for found in all.iter().filter(|found| !staying.contains(&found.spec.address)) {
            let drain = found.spec.draining.iter().find(|drain| drain.node == node);
            if drain.is_some() || found.spec.carrying().any(|carrier| carrier == node) {
                addresses.push(found.spec.address);
            }
            if let Some(left) = drain.and_then(|drain| found.flows_left(drain)) {
                *flows.get_or_insert(0) += left;
            }
        }
        if let Some(count) = flows.filter(|count| *count > 0 && said != flows) {
            eprintln!("{node} still serves {count} connections");
        }
        if addresses.is_empty() {
            let others = if staying.is_empty() { "" } else { " for the addresses that have moved" };
            eprintln!("{node} serves no more connections{others}");
            return Ok(addresses);
        }
        if start.elapsed() >= patience {
            eprintln!("{node} is still draining after {patience:?}: see `kubectl holdfast status`");
            return Ok(addresses);
        }
        said = flows;
    }
}

pub async fn undrain(access: &Access, format: Format, node: &str) -> anyhow::Result<Verdict> {
    mark(access, node, false).await?;
    format.show(&json!({"node": node, "drained": false}), || {
        format!("{node} can have addresses again\n")
    })?;
    Ok(Verdict::Well)
}
