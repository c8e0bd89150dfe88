//! `explain pool/NAME`.

use anyhow::Context;
use holdfast_cluster::change::Object;
use holdfast_crds::Condition;
use holdfast_crds::condition::{self, READY};
use serde_json::json;

use crate::access::Access;
use crate::output::{Format, Verdict, table};
use crate::snapshot::Snapshot;
use crate::status::AddressRow;

pub async fn run(access: &Access, format: Format, name: &str) -> anyhow::Result<Verdict> {
    let snapshot = Snapshot::take(access).await?;
    let pool = snapshot
        .pools
        .iter()
        .find(|pool| pool.name() == name)
        .with_context(|| format!("there is no pool named {name}"))?;
    let status = pool.status.clone().unwrap_or_default();
    let ready = condition::find(&status.conditions, READY);
    let own =
        snapshot.assignments.iter().filter(|found| found.spec.pool == name && !found.spec.freed);
    let rows: Vec<_> =
        own.map(|found| AddressRow::checked(found, Some(&snapshot.leases))).collect();
    let text = || {
        let mut text = match ready {
            Some(said) => format!(
                "Pool {name}: {} ({})\nIt has {} addresses in use, and {} free for Services.\n",
                said.message, said.reason, status.used, status.free
            ),
            None => format!(
                "Pool {name} has not been read by an operator: see its pods in {}.\n",
                access.home
            ),
        };
        for other in &status.used_elsewhere {
            let host = other.mac.map_or("another host".into(), String::from);
            text += &format!(
                "{} is passed over, because {host} answered for it at {}.\n",
                other.address, other.last_seen
            );
        }
        let line = |row: &AddressRow| {
            [
                row.address.to_string(),
                row.owners.join(","),
                row.holder.clone().unwrap_or_default(),
                row.reason.clone(),
            ]
        };
        if !rows.is_empty() {
            text += &table(["ADDRESS", "OWNER", "HOLDER", "STATE"], rows.iter().map(line));
        }
        text
    };
    format.show(&json!({"pool": name, "status": status, "addresses": rows}), text)?;
    Ok(Verdict::of(ready.is_some_and(Condition::is_true) && rows.iter().all(|row| row.ready)))
}
