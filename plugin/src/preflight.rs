//! `preflight`: whether Holdfast can take each address over, before the old load balancer is
//! stopped.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::view::Service;
use holdfast_crds::condition::READY;
use holdfast_crds::{Address, Port, Protocol, Reason, VipAssignment};
use serde::Serialize;
use serde_json::Value;

use crate::access::Access;
use crate::output::{self, Format, Verdict};
use crate::snapshot::{Scheduling, Snapshot};

const RKE2_SUPERVISOR: u16 = 9345;
/// MetalLB puts one of these on every Service that it has given an address.
const METALLBS_MARKS: [&str; 2] =
    ["metallb.io/ip-allocated-from-pool", "metallb.universe.tf/ip-allocated-from-pool"];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    address: Address,
    owners: Vec<String>,
    ready: bool,
    message: String,
    /// Each port that the filter would close, and what listens on it.
    closing_ports: BTreeMap<String, String>,
}

/// The ports that pods and the distribution open on every address of a node.
async fn host_ports(access: &Access) -> anyhow::Result<BTreeMap<Port, String>> {
    let mut ports = BTreeMap::new();
    let nodes: Vec<Value> = access.list("/api/v1/nodes").await?;
    let versions =
        nodes.iter().filter_map(|node| node["status"]["nodeInfo"]["kubeletVersion"].as_str());
    if versions.into_iter().any(|version| version.contains("rke2")) {
        ports.insert(
            Port { port: RKE2_SUPERVISOR, protocol: Protocol::default() },
            "RKE2's supervisor".into(),
        );
    }
    for pod in access.list::<Value>("/api/v1/pods").await? {
        let [namespace, name] =
            ["namespace", "name"].map(|field| pod["metadata"][field].as_str().unwrap_or_default());
        if pod["metadata"]["labels"]["app.kubernetes.io/name"]
            .as_str()
            .is_some_and(|app| app.starts_with("holdfast"))
        {
            continue;
        }
        let containers = pod["spec"]["containers"].as_array().into_iter().flatten();
        // The API server gives every port of a pod on the host's network a `hostPort`.
        for port in containers.filter_map(|container| container["ports"].as_array()).flatten() {
            let is_wildcard =
                ["", "0.0.0.0", "::"].contains(&port["hostIP"].as_str().unwrap_or_default());
            let open = serde_json::json!({"port": port["hostPort"], "protocol": port["protocol"]});
            if let Ok(open) = serde_json::from_value(open)
                && is_wildcard
            {
                ports.entry(open).or_insert_with(|| format!("pod {namespace}/{name}"));
            }
        }
    }
    Ok(ports)
}

fn judge(assignment: &VipAssignment, scheduling: &Scheduling) -> Result<String, String> {
    let spec = &assignment.spec;
    let ready = assignment.condition(READY).ok_or("no node has reported on it yet")?;
    if spec.settings.is_unannounced() {
        return Ok("no node will announce it, because its pool has mode: None".into());
    }
    let Some(holder) = spec.planned().next() else { return Err(ready.message.clone()) };
    // A node that waits for the old tool reports only that, so its link and its sessions are
    // checked here.
    let objections = scheduling.objections(spec);
    let objection = objections.into_iter().find(|(node, _)| node == holder).and_then(|it| it.1);
    let is_waiting = ready.is(Reason::AddressInUse);
    let elsewhere = assignment.status.as_ref().and_then(|status| status.conflicting_mac);
    match (objection, elsewhere) {
        (Some(objection), None) if is_waiting && objection.is_preference() => Ok(format!(
            "{holder} takes it when the old tool lets go, and hands it on, because it is {}",
            objection.text()
        )),
        (Some(objection), _) => Err(format!("{holder}: {}", objection.text())),
        _ if assignment.is_announced() => Ok(format!("{holder} announces it already")),
        (None, Some(mac)) if is_waiting => Ok(format!(
            "{holder} takes it when the host {mac} lets go, which ends the connections there"
        )),
        _ if is_waiting => Ok(format!("{holder} takes it when the old tool lets go")),
        _ => Err(ready.message.clone()),
    }
}

pub async fn run(access: &Access, format: Format) -> anyhow::Result<Verdict> {
    let snapshot = Snapshot::take(access).await?;
    let scheduling = snapshot.scheduling(access).await?;
    let open = host_ports(access).await?;
    let published = snapshot.services.iter().flat_map(Service::published).map(Address);
    let assigned = snapshot
        .assignments
        .iter()
        .filter(|found| !found.spec.freed)
        .map(|found| found.spec.address);
    let row = |address: Address| {
        let users: Vec<_> =
            snapshot.services.iter().filter(|service| service.publishes(address)).collect();
        let assignment = snapshot.assignment(address).filter(|found| !found.spec.freed);
        let owners = assignment.map_or(&[][..], |found| &found.spec.owners);
        let verdict =
            match (assignment, users.iter().find(|service| !owners.contains(&service.key()))) {
                (Some(assignment), None) => judge(assignment, &scheduling),
                (_, stranger) => {
                    let key = stranger.map(|service| service.key()).unwrap_or_default();
                    Err(format!(
                        "Holdfast has not adopted it: see `kubectl holdfast explain {key}`"
                    ))
                }
            };
        // MetalLB gives no node the address, so only the Service's ports answer on it now.
        let is_metallbs = users.iter().any(|service| {
            METALLBS_MARKS.iter().any(|mark| service.metadata.annotations.contains_key(*mark))
        });
        let filter = assignment
            .map(|found| &found.spec.settings)
            .filter(|settings| !settings.unfiltered && !settings.is_unannounced() && !is_metallbs);
        let closing = open
            .iter()
            .filter(|(port, _)| filter.is_some_and(|settings| !settings.ports.contains(port)));
        let owners: BTreeSet<_> =
            owners.iter().cloned().chain(users.iter().map(|service| service.key())).collect();
        Row {
            address,
            owners: owners.into_iter().collect(),
            ready: verdict.is_ok(),
            message: verdict.unwrap_or_else(|cause| cause),
            closing_ports: closing.map(|(port, user)| (port.to_string(), user.clone())).collect(),
        }
    };
    let rows: Vec<_> =
        published.chain(assigned).collect::<BTreeSet<_>>().into_iter().map(row).collect();
    anyhow::ensure!(
        !rows.is_empty(),
        "no Service has an address, and no pool gives one out: there is nothing to take over"
    );
    format.show(&serde_json::json!({"addresses": rows}), || text(&rows))?;
    Ok(Verdict::of(rows.iter().all(|row| row.ready)))
}

fn text(rows: &[Row]) -> String {
    let line = |row: &Row| {
        let ports: Vec<_> = row.closing_ports.keys().map(String::as_str).collect();
        let ready = if row.ready { "yes" } else { "no" };
        [
            row.address.to_string(),
            row.owners.join(","),
            ready.into(),
            ports.join(","),
            row.message.clone(),
        ]
    };
    let mut text = output::table(
        ["ADDRESS", "OWNER", "READY", "PORTS THAT CLOSE", "WHY"],
        rows.iter().map(line),
    );
    let listeners: BTreeMap<_, _> = rows.iter().flat_map(|row| &row.closing_ports).collect();
    if !listeners.is_empty() {
        text += "\n";
        text += &output::table(
            ["PORT", "OPENED BY"],
            listeners.into_iter().map(|(port, user)| [port.clone(), user.clone()]),
        );
    }
    text + "\nPorts of programs that are not pods, such as sshd, close too. To keep a port, add it to the Service or to\ncontrolPlane.extraPorts, or give the pool filter: false.\n"
}
