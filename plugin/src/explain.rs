//! `explain`.

use std::fmt::Write;

use anyhow::Context;
use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_cluster::view::Service;
use holdfast_crds::names::SERVICE_CONDITION;
use holdfast_crds::{Condition, VipAssignment, condition};
use kube::api::ListParams;
use serde::Serialize;
use serde_json::Value;

use crate::access::{Access, path};
use crate::output::{Format, Verdict, table};
use crate::snapshot::{Scheduling, Snapshot};
use crate::status::AddressRow;

#[derive(Serialize)]
struct Explanation {
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
    summary: String,
    ready: bool,
    addresses: Vec<Place>,
}

#[derive(Serialize)]
struct Place {
    #[serde(flatten)]
    row: AddressRow,
    /// The latest Event, which says how it came to be there.
    history: Option<String>,
    conditions: Vec<Condition>,
    nodes: Vec<NodeRow>,
}

#[derive(Serialize)]
struct NodeRow {
    node: String,
    role: String,
    objection: Option<&'static str>,
}

async fn latest_event(access: &Access, kind: Kind, uid: &str) -> Option<String> {
    let about =
        ListParams::default().fields(&format!("involvedObject.kind={},involvedObject.uid={uid}", kind.names().1));
    let events: Vec<Value> = access.try_list(&path(Kind::Event), about).await.ok()??;
    let ours = events.iter().filter(|event| event["source"]["component"] == "holdfast-operator");
    // Holdfast's Events are named after the time.
    let latest = ours.max_by_key(|event| event["metadata"]["name"].as_str())?;
    Some(format!("{} ({})", latest["message"].as_str()?, latest["reason"].as_str()?))
}

async fn place(access: &Access, scheduling: &Scheduling, assignment: &VipAssignment) -> Place {
    let spec = &assignment.spec;
    let row = |(node, objection): (&str, _)| {
        let standby =
            spec.standbys.iter().position(|standby| standby == node).map(|place| format!("standby {}", place + 1));
        NodeRow {
            node: node.into(),
            role: if spec.is_holder(node) { "holder".into() } else { standby.unwrap_or_default() },
            objection,
        }
    };
    Place {
        row: AddressRow::of(assignment),
        history: latest_event(access, Kind::Assignment, assignment.metadata.uid.as_deref().unwrap_or_default()).await,
        conditions: assignment.status.clone().unwrap_or_default().conditions,
        nodes: scheduling.objections(spec).into_iter().map(row).collect(),
    }
}

async fn summarise(access: &Access, snapshot: &Snapshot, service: &Service) -> (bool, String) {
    if let Some(ready) = condition::find(&service.status.conditions, SERVICE_CONDITION) {
        return (ready.is_true(), format!("{} ({})", ready.message, ready.reason));
    }
    let cause = match (latest_event(access, Kind::Service, &service.metadata.uid).await, &service.spec.load_balancer_class) {
        (Some(event), _) => event,
        _ if !snapshot.has_operator() => "no operator is running: see its pods in holdfast-system".into(),
        (_, Some(class)) => format!("the operator does not serve its class {class}: recreate it with holdfast.dev/vip, or give the operator --extra-class"),
        (_, None) => "the operator leaves it alone: it has the annotation kube-vip.io/ignore, or Services with no class are switched off".into(),
    };
    (false, cause)
}

fn text(explanation: &Explanation) -> Result<String, std::fmt::Error> {
    let mut text = explanation
        .service
        .as_ref()
        .map(|service| format!("Service {service}: {}\n", explanation.summary))
        .unwrap_or_default();
    for Place { row, history, conditions, nodes } in &explanation.addresses {
        let gap = if text.is_empty() { "" } else { "\n" };
        writeln!(
            text,
            "{gap}{} of pool {} is for {}.",
            row.address,
            row.pool,
            if row.owners.is_empty() { "nobody".into() } else { row.owners.join(", ") }
        )?;
        if let Some(event) = history {
            writeln!(text, "Last event: {event}")?;
        }
        for said in conditions {
            writeln!(text, "{}={}: {}", said.kind, said.status, said.message)?;
        }
        let line = |row: &NodeRow| {
            [row.node.clone(), row.role.clone(), row.objection.map_or("yes".into(), |why| format!("no: {why}"))]
        };
        text += &table(["NODE", "ROLE", "ELIGIBLE"], nodes.iter().map(line));
    }
    Ok(text)
}

pub async fn run(access: &Access, format: Format, subject: &str) -> anyhow::Result<Verdict> {
    let snapshot = Snapshot::take(access).await?;
    let (mut explanation, assignments) = if let Ok(address) = crate::address(subject) {
        let found = snapshot
            .assignment(address)
            .with_context(|| format!("{address} is not in use: see `kubectl holdfast status`"))?;
        let summary = AddressRow::of(found).reason;
        (Explanation { service: None, summary, ready: found.is_ready(), addresses: Vec::new() }, vec![found])
    } else {
        let name =
            ["service/", "services/", "svc/"].iter().find_map(|kind| subject.strip_prefix(kind)).unwrap_or(subject);
        let key = if name.contains('/') { name.into() } else { format!("{}/{name}", access.namespace) };
        let service = snapshot.services.iter().find(|service| service.key() == key);
        let service =
            service.with_context(|| format!("{key} is neither an address nor a Service of type LoadBalancer"))?;
        let (ready, summary) = summarise(access, &snapshot, service).await;
        let owned = snapshot.assignments.iter().filter(|found| found.spec.services().contains(&key)).collect();
        (
            Explanation {
                service: Some(format!("{}/{}", service.metadata.namespace, service.name())),
                summary,
                ready,
                addresses: Vec::new(),
            },
            owned,
        )
    };
    let scheduling = snapshot.scheduling(access).await?;
    for assignment in assignments {
        explanation.addresses.push(place(access, &scheduling, assignment).await);
    }
    format.show(&explanation, || text(&explanation).unwrap_or_default())?;
    Ok(Verdict::of(explanation.ready))
}
