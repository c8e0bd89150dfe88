//! `status`.

use std::time::Duration;

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_cluster::view::Service;
use holdfast_crds::condition::{self, IN_USE, READY};
use holdfast_crds::connections::Drain;
use holdfast_crds::names::SERVICE_CONDITION;
use holdfast_crds::{Address, Condition, Purpose, Reason, VipAssignment, VipPool};
use serde::Serialize;
use serde_json::json;

use crate::access::Access;
use crate::leases::Leases;
use crate::output::{self, Format, Verdict, table};
use crate::traffic::{AvoidedRow, SpreadRow};
use crate::{snapshot, traffic};

const BETWEEN_LOOKS: Duration = Duration::from_secs(1);

#[derive(Serialize)]
struct PoolRow {
    name: String,
    used: i64,
    free: String,
    ready: bool,
    reason: String,
}

#[derive(Serialize)]
pub struct AddressRow {
    pub address: Address,
    pub pool: String,
    pub purpose: Purpose,
    pub owners: Vec<String>,
    pub holder: Option<String>,
    pub standbys: Vec<String>,
    pub ready: bool,
    pub reason: String,
    /// The address is an egress address that no pod or policy uses.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unused: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub draining: Vec<DrainRow>,
    #[serde(rename = "selectedPods", skip_serializing_if = "Option::is_none")]
    pub selected_pods: Option<u32>,
}

/// A former holder that still serves connections.
#[derive(Serialize)]
pub struct DrainRow {
    pub node: String,
    /// The connections that are left, once the node has counted them.
    pub flows: Option<u32>,
    pub until: String,
}

/// A Service that is not served.
#[derive(Serialize)]
struct ServiceRow {
    service: String,
    reason: String,
}

fn readiness(ready: Option<&Condition>) -> (bool, String) {
    ready.map_or((false, "Pending".into()), |ready| (ready.is_true(), ready.reason.clone()))
}

impl AddressRow {
    pub fn of(assignment: &VipAssignment) -> Self {
        let spec = assignment.spec.clone();
        let (ready, reason) = readiness(assignment.condition(READY));
        let holder = assignment.reported_holder().map(String::from);
        let drain_row = |drain: &Drain| DrainRow {
            node: drain.node.clone(),
            flows: assignment.flows_left(drain),
            until: drain.until.clone(),
        };
        Self {
            draining: spec.draining.iter().map(drain_row).collect(),
            selected_pods: assignment.status.as_ref().and_then(|status| status.selected_pods),
            address: spec.address,
            pool: spec.pool,
            purpose: spec.purpose,
            owners: spec.owners,
            holder,
            standbys: spec.standbys,
            ready,
            reason,
            unused: assignment.condition(IN_USE).is_some(),
        }
    }

    /// With no operator, nobody would write that the agents have stopped too.
    pub fn checked(assignment: &VipAssignment, leases: Option<&Leases>) -> Self {
        let row = Self::of(assignment);
        let is_abandoned = |leases: &Leases| {
            !leases.has_operator && !assignment.spec.planned().any(|node| leases.has_agent(node))
        };
        if row.ready && leases.is_some_and(is_abandoned) {
            return Self { ready: false, reason: Reason::AgentSilent.to_string(), ..row };
        }
        row
    }
}

fn service_row(service: &Service) -> Option<ServiceRow> {
    let ready = condition::find(&service.status.conditions, SERVICE_CONDITION)
        .filter(|ready| !ready.is_true())?;
    Some(ServiceRow { service: service.key(), reason: ready.reason.clone() })
}

fn pool_row(pool: &VipPool) -> PoolRow {
    let status = pool.status.clone().unwrap_or_default();
    let (ready, reason) = readiness(condition::find(&status.conditions, READY));
    PoolRow { name: pool.name().into(), used: status.used, free: status.free, ready, reason }
}

fn text(
    pools: &[PoolRow],
    addresses: &[AddressRow],
    services: &[ServiceRow],
    (spread, avoided): (&[SpreadRow], &[AvoidedRow]),
    has_operator: bool,
) -> String {
    let pool = |row: &PoolRow| {
        [row.name.clone(), row.used.to_string(), row.free.clone(), row.reason.clone()]
    };
    let address = |row: &AddressRow| {
        let holder = row.holder.clone().unwrap_or_default();
        [
            row.address.to_string(),
            row.pool.clone(),
            format!("{:?}", row.purpose),
            row.owners.join(",")
                + &row.selected_pods.map(|pods| format!(" (pods: {pods})")).unwrap_or_default(),
            holder,
            row.standbys.join(","),
            if row.ready && row.unused { Reason::Unused.to_string() } else { row.reason.clone() },
        ]
    };
    let mut drains = Vec::new();
    for row in addresses {
        for DrainRow { node, flows, until } in &row.draining {
            let flows = flows.map_or("not counted yet".into(), |flows| flows.to_string());
            drains.push([row.address.to_string(), node.clone(), flows, until.clone()]);
        }
    }
    let addresses = table(
        ["ADDRESS", "POOL", "PURPOSE", "OWNER", "HOLDER", "STANDBYS", "STATE"],
        addresses.iter().map(address),
    );
    let mut text =
        table(["POOL", "USED", "FREE", "STATE"], pools.iter().map(pool)) + "\n" + &addresses;
    if !drains.is_empty() {
        text += "\n";
        text += &table(["ADDRESS", "DRAINING", "CONNECTIONS", "UNTIL"], drains);
    }
    if !spread.is_empty() {
        let line = |row: &SpreadRow| [row.address.to_string(), row.service.clone(), row.describe()];
        text += "\n";
        text += &table(["ADDRESS", "SERVICE", "SPREAD"], spread.iter().map(line));
    }
    if !avoided.is_empty() {
        let line =
            |row: &AvoidedRow| [row.node.clone(), row.cause.describe().into(), row.by.join(",")];
        text += "\n";
        text += &table(["AVOIDED", "WHY", "BY"], avoided.iter().map(line));
    }
    if !services.is_empty() {
        text += "\n";
        text += &table(
            ["SERVICE", "STATE"],
            services.iter().map(|row| [row.service.clone(), row.reason.clone()]),
        );
    }
    if !has_operator {
        text += "\nNo operator is running, so this may be out of date: see its pods in Holdfast's namespace.\n";
    }
    text
}

async fn look(access: &Access, format: Format) -> anyhow::Result<(String, bool)> {
    // A user who may read only Holdfast's own kinds still gets the tables.
    let leases = Leases::read(access).await.ok();
    let services: Vec<_> = snapshot::load_balancers(access)
        .await
        .unwrap_or_default()
        .iter()
        .filter_map(service_row)
        .collect();
    let pools: Vec<_> = access.ours(Kind::Pool).await?.iter().map(pool_row).collect();
    let assignments = snapshot::assignments(access).await?;
    let addresses: Vec<_> =
        assignments.iter().map(|found| AddressRow::checked(found, leases.as_ref())).collect();
    let reports = access.ours(Kind::Report).await.unwrap_or_default();
    let spread: Vec<_> =
        assignments.iter().flat_map(|found| traffic::spread(&found.spec, &reports)).collect();
    let avoided = traffic::avoided(&reports, leases.as_ref());
    let operator = leases.map(|leases| leases.has_operator);
    let well = operator != Some(false)
        && services.is_empty()
        && pools.iter().all(|pool| pool.ready)
        && addresses.iter().all(|address| address.ready || address.owners.is_empty());
    let data = json!({
        "pools": pools,
        "addresses": addresses,
        "spread": spread,
        "avoidedNodes": avoided,
        "unservedServices": services,
        "operatorRunning": operator,
    });
    Ok((
        format.render(&data, || {
            text(&pools, &addresses, &services, (&spread, &avoided), operator != Some(false))
        })?,
        well,
    ))
}

pub async fn run(access: &Access, format: Format, watch: bool) -> anyhow::Result<Verdict> {
    let (mut shown, well) = look(access, format).await?;
    output::print(&shown)?;
    if !watch {
        return Ok(Verdict::of(well));
    }
    loop {
        tokio::time::sleep(BETWEEN_LOOKS).await;
        // People watch during a failover, which may take the API away for a moment.
        match look(access, format).await {
            Ok((now, _)) if now == shown => {}
            Ok((now, _)) => {
                output::print(&format!(
                    "{}\n{now}",
                    if format == Format::Yaml { "---" } else { "" }
                ))?;
                shown = now;
            }
            Err(error) => eprintln!("error: {error:#}"),
        }
    }
}
