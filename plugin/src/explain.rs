//! `explain`.

use std::fmt::Write;

use anyhow::Context;
use holdfast_cluster::call::Kind;
use holdfast_cluster::view::Service;
use holdfast_crds::history::Move;
use holdfast_crds::names::{ACCEPTED_CONDITION, SERVICE_CONDITION};
use holdfast_crds::{Address, Condition, VipAssignment, VipNode, condition};
use holdfast_operator::schedule::Unschedulable;
use kube::api::ListParams;
use serde::Serialize;
use serde_json::{Value, json};

use crate::access::{Access, if_allowed, path};
use crate::output::{Format, Verdict, table};
use crate::snapshot::{self, Scheduling, Snapshot};
use crate::status::{AddressRow, DrainRow};
use crate::subject::Subject;
use crate::traffic::{self, AvoidedRow, SpreadRow};

#[derive(Serialize)]
struct Explanation {
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
    summary: String,
    ready: bool,
    #[serde(rename = "operatorRunning")]
    operator_running: bool,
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
    moves: Vec<MoveRow>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    spread: Vec<SpreadRow>,
    #[serde(rename = "avoidedNodes", skip_serializing_if = "Vec::is_empty")]
    avoided: Vec<AvoidedRow>,
}

#[derive(Serialize)]
struct MoveRow {
    address: Address,
    #[serde(flatten)]
    entry: Move,
}

fn moves(assignment: &VipAssignment) -> impl Iterator<Item = MoveRow> {
    let entries = assignment.status.iter().flat_map(|status| &status.moves);
    entries.map(|entry| MoveRow { address: assignment.spec.address, entry: entry.clone() })
}

fn move_table(moves: &[MoveRow]) -> String {
    let line = |MoveRow { address, entry }: &MoveRow| {
        let Move { time, from, to, cause, outage, .. } = entry.clone();
        [
            time,
            address.to_string(),
            from,
            to.unwrap_or_default(),
            cause,
            outage.map_or("unknown".into(), String::from),
        ]
    };
    table(["MOVED", "ADDRESS", "FROM", "TO", "CAUSE", "OUTAGE"], moves.iter().map(line))
}

pub fn all_moves(snapshot: &Snapshot) -> String {
    let mut all: Vec<_> = snapshot.assignments.iter().flat_map(moves).collect();
    all.sort_by_key(|row| row.entry.term);
    move_table(&all)
}

#[derive(Serialize)]
struct NodeRow {
    node: String,
    role: String,
    objection: Option<&'static str>,
}

async fn latest_event(access: &Access, kind: Kind, uid: &str) -> Option<String> {
    let about = ListParams::default()
        .fields(&format!("involvedObject.kind={},involvedObject.uid={uid}", kind.names().1));
    let events: Vec<Value> = access.try_list(&path(Kind::Event), about).await.ok()??;
    let ours = events.iter().filter(|event| event["source"]["component"] == "holdfast-operator");
    // Holdfast's Events are named after the time.
    let latest = ours.max_by_key(|event| event["metadata"]["name"].as_str())?;
    Some(format!("{} ({})", latest["message"].as_str()?, latest["reason"].as_str()?))
}

async fn place(
    access: &Access,
    snapshot: &Snapshot,
    scheduling: &Scheduling,
    reports: &[VipNode],
    assignment: &VipAssignment,
) -> Place {
    let spec = &assignment.spec;
    let row = |(node, objection): (&str, _)| {
        let standby = spec
            .standbys
            .iter()
            .position(|standby| standby == node)
            .map(|place| format!("standby {}", place + 1));
        NodeRow {
            node: node.into(),
            role: if spec.is_holder(node) { "holder".into() } else { standby.unwrap_or_default() },
            objection: Option::map(objection, Unschedulable::text),
        }
    };
    Place {
        row: AddressRow::checked(assignment, Some(&snapshot.leases)),
        history: latest_event(
            access,
            Kind::Assignment,
            assignment.metadata.uid.as_deref().unwrap_or_default(),
        )
        .await,
        conditions: assignment.status.clone().unwrap_or_default().conditions,
        nodes: scheduling.objections(spec).into_iter().map(row).collect(),
        moves: moves(assignment).collect(),
        spread: traffic::spread(spec, reports),
        avoided: if spec.services().is_empty() {
            Vec::new()
        } else {
            traffic::avoided(reports, Some(&snapshot.leases))
        },
    }
}

async fn summarise(access: &Access, snapshot: &Snapshot, service: &Service) -> (bool, String) {
    if let Some(ready) = condition::find(&service.status.conditions, SERVICE_CONDITION) {
        let said = [ready]
            .into_iter()
            .chain(condition::find(&service.status.conditions, ACCEPTED_CONDITION));
        return (
            ready.is_true(),
            said.map(|said| format!("{} ({})", said.message, said.reason))
                .collect::<Vec<_>>()
                .join("; "),
        );
    }
    let cause = match (latest_event(access, Kind::Service, &service.metadata.uid).await, &service.spec.load_balancer_class) {
        (Some(event), _) => event,
        _ if !snapshot.leases.has_operator => format!("no operator is running: see its pods in {}", access.home),
        (_, Some(class)) => format!("the operator does not serve its class {class}: recreate it with holdfast.dev/vip, or give the operator --extra-class"),
        (_, None) => "the operator leaves it alone: it has the annotation kube-vip.io/ignore, or Services with no class are switched off".into(),
    };
    (false, cause)
}

fn text(explanation: &Explanation, home: &str) -> Result<String, std::fmt::Error> {
    let mut text = explanation
        .service
        .as_ref()
        .map(|service| format!("Service {service}: {}\n", explanation.summary))
        .unwrap_or_default();
    for Place { row, history, conditions, nodes, moves, spread, avoided } in &explanation.addresses
    {
        let gap = if text.is_empty() { "" } else { "\n" };
        writeln!(
            text,
            "{gap}{} of pool {} is for {}.",
            row.address,
            row.pool,
            if row.owners.is_empty() { "nobody".into() } else { row.owners.join(", ") }
        )?;
        if let Some(pods) = row.selected_pods {
            writeln!(text, "Pods that leave with it: {pods}")?;
        }
        for DrainRow { node, flows, until } in &row.draining {
            let flows = flows.map_or("its".into(), |flows| flows.to_string());
            writeln!(
                text,
                "{node} still serves {flows} connections, until {until} at the latest."
            )?;
        }
        for row in spread {
            writeln!(text, "{} is spread over {}.", row.service, row.describe())?;
        }
        for AvoidedRow { node, cause, by } in avoided {
            writeln!(
                text,
                "New connections through {} avoid the pods on {node}, which {}.",
                by.join(", "),
                cause.describe()
            )?;
        }
        if let Some(event) = history {
            writeln!(text, "Last event: {event}")?;
        }
        for said in conditions {
            writeln!(text, "{}={}: {}", said.kind, said.status, said.message)?;
        }
        let line = |row: &NodeRow| {
            [
                row.node.clone(),
                row.role.clone(),
                row.objection.map_or("yes".into(), |why| format!("no: {why}")),
            ]
        };
        if !nodes.is_empty() {
            text += &table(["NODE", "ROLE", "ELIGIBLE"], nodes.iter().map(line));
        }
        if !moves.is_empty() {
            text += &move_table(moves);
        }
    }
    if !explanation.operator_running {
        writeln!(
            text,
            "No operator is running, so this may be out of date: see its pods in {home}."
        )?;
    }
    Ok(text)
}

/// The addresses that a node holds, and the moves from it and to it.
fn explain_node(snapshot: &Snapshot, format: Format, node: &str) -> anyhow::Result<Verdict> {
    let concerns = |row: &MoveRow| row.entry.from == node || row.entry.to.as_deref() == Some(node);
    let mut moves: Vec<_> = snapshot.assignments.iter().flat_map(moves).filter(concerns).collect();
    moves.sort_by_key(|row| row.entry.term);
    // A Node that has been deleted still has a history.
    anyhow::ensure!(!moves.is_empty() || snapshot.has_node(node), "there is no Node named {node}");
    let in_use = || snapshot.assignments.iter().filter(|found| !found.spec.freed);
    let held: Vec<_> = in_use()
        .filter(|found| found.spec.is_holder(node))
        .map(|found| AddressRow::checked(found, Some(&snapshot.leases)))
        .collect();
    let standing_by =
        in_use().filter(|found| found.spec.standbys.iter().any(|standby| standby == node)).count();
    let has_agent = snapshot.leases.has_agent(node);
    let is_drained = snapshot::drained(&snapshot.nodes).contains(&node);
    let text = || {
        let agent = if has_agent { "Its agent is running" } else { "Its agent is not heard from" };
        let mut text = format!(
            "Node {node} holds {} addresses, and stands by for {standing_by}. {agent}.\n",
            held.len()
        );
        if is_drained {
            text += &format!("{}.\n", snapshot::describe_drain(node));
        }
        if !held.is_empty() {
            let line = |row: &AddressRow| {
                [row.address.to_string(), row.owners.join(","), row.reason.clone()]
            };
            text += &table(["ADDRESS", "OWNER", "STATE"], held.iter().map(line));
        }
        if moves.is_empty() {
            text + "No address has moved from it or to it.\n"
        } else {
            text + &move_table(&moves)
        }
    };
    format.show(
        &json!({"node": node, "agentRunning": has_agent, "drained": is_drained, "addresses": held, "standingBy": standing_by, "moves": moves}),
        text,
    )?;
    Ok(Verdict::of(has_agent && held.iter().all(|row| row.ready)))
}

/// A Service of a namespace that is named like a kind comes before an object of that kind.
pub async fn resolve(
    access: &Access,
    first: &str,
    second: Option<&str>,
) -> anyhow::Result<Subject> {
    let subject = Subject::parse(first, second, &access.namespace)?;
    let Some((namespace, name)) = first.split_once('/').filter(|(_, name)| !name.contains('/'))
    else {
        return Ok(subject);
    };
    let service =
        if_allowed(access.get(&format!("/api/v1/namespaces/{namespace}/services/{name}")).await)?;
    let is_one = service.is_some_and(|service| service["spec"]["type"] == "LoadBalancer");
    Ok(if is_one {
        Subject::Service { namespace: namespace.into(), name: name.into() }
    } else {
        subject
    })
}

pub async fn run(
    access: &Access,
    format: Format,
    first: &str,
    second: Option<&str>,
) -> anyhow::Result<Verdict> {
    let (address, namespace, name) = match resolve(access, first, second).await? {
        Subject::Node(node) => return explain_node(&Snapshot::take(access).await?, format, &node),
        Subject::Pool(pool) => return crate::explain_pool::run(access, format, &pool).await,
        Subject::Pod { namespace, name } => {
            return crate::explain_pod::run(access, format, &namespace, &name).await;
        }
        Subject::Address(address) => (Some(address), access.namespace.clone(), String::new()),
        Subject::Service { namespace, name } => (None, namespace, name),
    };
    let snapshot = Snapshot::take_all_or_namespace(access, &namespace).await?;
    let operator_running = snapshot.leases.has_operator;
    let (mut explanation, assignments) = if let Some(address) = address {
        let found = snapshot
            .assignment(address)
            .with_context(|| format!("{address} is not in use: see `kubectl holdfast status`"))?;
        let AddressRow { reason: summary, ready, .. } =
            AddressRow::checked(found, Some(&snapshot.leases));
        (
            Explanation { service: None, summary, ready, operator_running, addresses: Vec::new() },
            vec![found],
        )
    } else {
        let key = format!("{namespace}/{name}");
        let service = snapshot.services.iter().find(|service| service.key() == key);
        let service = service.with_context(|| {
            format!("{key} is neither an address nor a Service of type LoadBalancer. For a node write node/NAME, and for a pod pod/NAME")
        })?;
        let (ready, summary) = summarise(access, &snapshot, service).await;
        let owned = snapshot
            .assignments
            .iter()
            .filter(|found| found.spec.services().contains(&key))
            .collect();
        (
            Explanation {
                service: Some(key),
                summary,
                ready,
                operator_running,
                addresses: Vec::new(),
            },
            owned,
        )
    };
    let scheduling = snapshot.scheduling(access).await?;
    let reports = access.ours(Kind::Report).await.unwrap_or_default();
    for assignment in assignments {
        explanation
            .addresses
            .push(place(access, &snapshot, &scheduling, &reports, assignment).await);
    }
    format.show(&explanation, || text(&explanation, &access.home).unwrap_or_default())?;
    Ok(Verdict::of(explanation.ready && operator_running))
}
