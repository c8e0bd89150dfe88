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

use crate::access::{Access, path};
use crate::feed::{self, States};
use crate::leases::Leases;
use crate::output::{Format, Verdict, table};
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
    pub message: String,
    /// The link on which the holder announces it.
    pub link: Option<String>,
    /// When it last moved.
    pub moved: Option<String>,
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
        let status = assignment.status.as_ref();
        Self {
            message: assignment
                .condition(READY)
                .map(|ready| ready.message.clone())
                .unwrap_or_default(),
            link: status.and_then(|status| status.interface.clone()),
            moved: status.and_then(|status| Some(status.moves.last()?.time.clone())),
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

/// All that `status` shows.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    pools: Vec<PoolRow>,
    addresses: Vec<AddressRow>,
    spread: Vec<SpreadRow>,
    avoided_nodes: Vec<AvoidedRow>,
    drained_nodes: Vec<String>,
    unserved_services: Vec<ServiceRow>,
    operator_running: Option<bool>,
}

impl Status {
    /// With a namespace, only its Services and their addresses are shown.
    async fn read(access: &Access, namespace: Option<&str>) -> anyhow::Result<Self> {
        let is_shown = |service: &String| {
            namespace.is_none_or(|namespace| service.split('/').next() == Some(namespace))
        };
        // A user who may read only Holdfast's own kinds still gets the tables.
        let (leases, services, nodes, reports, pools, assignments) = futures::join!(
            Leases::read(access),
            snapshot::load_balancers(access),
            async { access.list(&path(Kind::Node)).await },
            access.ours(Kind::Report),
            access.ours(Kind::Pool),
            snapshot::assignments(access),
        );
        let (leases, reports, mut assignments) =
            (leases.ok(), reports.unwrap_or_default(), assignments?);
        assignments
            .retain(|found| namespace.is_none() || found.spec.services().iter().any(is_shown));
        Ok(Self {
            pools: pools?.iter().map(pool_row).collect(),
            addresses: assignments
                .iter()
                .map(|found| AddressRow::checked(found, leases.as_ref()))
                .collect(),
            spread: assignments
                .iter()
                .flat_map(|found| traffic::spread(&found.spec, &reports))
                .collect(),
            avoided_nodes: traffic::avoided(&reports, leases.as_ref()),
            drained_nodes: snapshot::drained(&nodes.unwrap_or_default())
                .into_iter()
                .map(String::from)
                .collect(),
            unserved_services: services
                .unwrap_or_default()
                .iter()
                .filter_map(service_row)
                .filter(|row| is_shown(&row.service))
                .collect(),
            operator_running: leases.map(|leases| leases.has_operator),
        })
    }

    fn is_well(&self) -> bool {
        self.operator_running != Some(false)
            && self.unserved_services.is_empty()
            && self.pools.iter().all(|pool| pool.ready)
            && self.addresses.iter().all(|address| {
                address.ready
                    || address.owners.is_empty()
                    || address.purpose.properties().is_borrowed
            })
    }

    fn address_table(&self, is_wide: bool) -> String {
        let line = |row: &AddressRow| {
            [
                row.address.to_string(),
                row.pool.clone(),
                format!("{:?}", row.purpose),
                row.owners.join(",")
                    + &row.selected_pods.map(|pods| format!(" (pods: {pods})")).unwrap_or_default(),
                row.holder.clone().unwrap_or_default(),
                row.standbys.join(","),
                if row.ready && row.unused {
                    Reason::Unused.to_string()
                } else {
                    row.reason.clone()
                },
                row.link.clone().unwrap_or_default(),
                row.moved.clone().unwrap_or_default(),
                row.message.clone(),
            ]
        };
        let header = [
            "ADDRESS", "POOL", "PURPOSE", "OWNER", "HOLDER", "STANDBYS", "STATE", "LINK", "MOVED",
            "MESSAGE",
        ];
        let lines = self.addresses.iter().map(line);
        if is_wide {
            table(header, lines)
        } else {
            table(narrow(&header), lines.map(|line| narrow(&line)))
        }
    }

    fn text(&self, is_wide: bool) -> String {
        let pool = |row: &PoolRow| {
            [row.name.clone(), row.used.to_string(), row.free.clone(), row.reason.clone()]
        };
        let mut drains = Vec::new();
        for row in &self.addresses {
            for DrainRow { node, flows, until } in &row.draining {
                let flows = flows.map_or("not counted yet".into(), |flows| flows.to_string());
                drains.push([row.address.to_string(), node.clone(), flows, until.clone()]);
            }
        }
        let spread = self
            .spread
            .iter()
            .map(|row| [row.address.to_string(), row.service.clone(), row.describe()]);
        let avoided = self
            .avoided_nodes
            .iter()
            .map(|row| [row.node.clone(), row.cause.describe().into(), row.by.join(",")]);
        let services =
            self.unserved_services.iter().map(|row| [row.service.clone(), row.reason.clone()]);
        let mut parts = vec![
            table(["POOL", "USED", "FREE", "STATE"], self.pools.iter().map(pool)),
            self.address_table(is_wide),
        ];
        let optional = [
            table(["ADDRESS", "DRAINING", "CONNECTIONS", "UNTIL"], drains),
            table(["ADDRESS", "SERVICE", "SPREAD"], spread),
            table(["AVOIDED", "WHY", "BY"], avoided),
            table(["SERVICE", "STATE"], services),
        ];
        parts.extend(optional.into_iter().filter(|table| table.lines().count() > 1));
        parts.extend(self.drained_nodes.iter().map(|node| snapshot::describe_drain(node) + ".\n"));
        if self.operator_running == Some(false) {
            parts.push("No operator is running, so this may be out of date: see its pods in Holdfast's namespace.\n".into());
        }
        parts.join("\n")
    }

    fn states(&self) -> States {
        let mut states = States::new();
        for row in &self.pools {
            states.insert(format!("pool {}", row.name), row.reason.clone());
        }
        for row in &self.addresses {
            let holder = row.holder.as_deref().unwrap_or("no node");
            let state = format!("{} on {holder}: {}", row.owners.join(","), row.reason);
            states.insert(format!("address {}", row.address), state.trim_start().into());
            for drain in &row.draining {
                states.insert(
                    format!("drain of {} on {}", row.address, drain.node),
                    format!("until {}", drain.until),
                );
            }
        }
        states.extend(
            self.spread.iter().map(|row| {
                (format!("shares of {} at {}", row.service, row.address), row.describe())
            }),
        );
        states.extend(
            self.avoided_nodes
                .iter()
                .map(|row| (format!("avoidance of {}", row.node), row.cause.describe().into())),
        );
        states.extend(
            self.drained_nodes.iter().map(|node| (format!("drain of {node}"), "requested".into())),
        );
        states.extend(
            self.unserved_services
                .iter()
                .map(|row| (format!("problem of service {}", row.service), row.reason.clone())),
        );
        let operator = |is_running| {
            ("operator".into(), if is_running { "running" } else { "not running" }.into())
        };
        states.extend(self.operator_running.map(operator));
        states
    }
}

/// The columns that are shown without `-o wide`.
fn narrow<T: Clone>(columns: &[T]) -> [T; 7] {
    std::array::from_fn(|place| columns[place].clone())
}

pub async fn run(
    access: &Access,
    format: Format,
    namespace: Option<&str>,
    watch: bool,
) -> anyhow::Result<Verdict> {
    anyhow::ensure!(
        !watch || access.archive().is_none(),
        "a bundle never changes: leave --watch out"
    );
    let status = Status::read(access, namespace).await?;
    format.show(&status, || status.text(format == Format::Wide) + if watch { "\n" } else { "" })?;
    if !watch {
        return Ok(Verdict::of(status.is_well()));
    }
    let mut shown = status.states();
    loop {
        tokio::time::sleep(BETWEEN_LOOKS).await;
        // People watch during a failover, which may take the API away for a moment.
        let states = match Status::read(access, namespace).await {
            Ok(status) => status.states(),
            Err(error) => shown
                .clone()
                .into_iter()
                .chain([("API outage".into(), format!("{error:#}"))])
                .collect(),
        };
        feed::print_changes(format, &shown, &states)?;
        shown = states;
    }
}
