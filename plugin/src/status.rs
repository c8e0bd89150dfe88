//! `status`.

use std::time::Duration;

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_crds::condition::{self, READY};
use holdfast_crds::{Address, Condition, Purpose, VipAssignment, VipPool};
use serde::Serialize;
use serde_json::json;

use crate::access::Access;
use crate::output::{self, Format, Verdict, table};
use crate::snapshot;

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
}

fn readiness(ready: Option<&Condition>) -> (bool, String) {
    ready.map_or((false, "Pending".into()), |ready| (ready.is_true(), ready.reason.clone()))
}

impl AddressRow {
    pub fn of(assignment: &VipAssignment) -> Self {
        let (spec, (ready, reason)) = (assignment.spec.clone(), readiness(assignment.condition(READY)));
        let holder = assignment.reported_holder().map(String::from);
        Self {
            address: spec.address,
            pool: spec.pool,
            purpose: spec.purpose,
            owners: spec.owners,
            holder,
            standbys: spec.standbys,
            ready,
            reason,
        }
    }
}

fn pool_row(pool: &VipPool) -> PoolRow {
    let status = pool.status.clone().unwrap_or_default();
    let (ready, reason) = readiness(condition::find(&status.conditions, READY));
    PoolRow { name: pool.name().into(), used: status.used, free: status.free, ready, reason }
}

fn text(pools: &[PoolRow], addresses: &[AddressRow]) -> String {
    let pool = |row: &PoolRow| [row.name.clone(), row.used.to_string(), row.free.clone(), row.reason.clone()];
    let address = |row: &AddressRow| {
        let holder = row.holder.clone().unwrap_or_default();
        [
            row.address.to_string(),
            row.pool.clone(),
            format!("{:?}", row.purpose),
            row.owners.join(","),
            holder,
            row.standbys.join(","),
            row.reason.clone(),
        ]
    };
    let addresses =
        table(["ADDRESS", "POOL", "PURPOSE", "OWNER", "HOLDER", "STANDBYS", "STATE"], addresses.iter().map(address));
    table(["POOL", "USED", "FREE", "STATE"], pools.iter().map(pool)) + "\n" + &addresses
}

async fn look(access: &Access, format: Format) -> anyhow::Result<(String, bool)> {
    let pools: Vec<_> = access.ours(Kind::Pool).await?.iter().map(pool_row).collect();
    let addresses: Vec<_> = snapshot::assignments(access).await?.iter().map(AddressRow::of).collect();
    let well = pools.iter().all(|pool| pool.ready)
        && addresses.iter().all(|address| address.ready || address.owners.is_empty());
    Ok((format.render(&json!({"pools": pools, "addresses": addresses}), || text(&pools, &addresses))?, well))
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
                output::print(&format!("{}\n{now}", if format == Format::Yaml { "---" } else { "" }))?;
                shown = now;
            }
            Err(error) => eprintln!("error: {error:#}"),
        }
    }
}
