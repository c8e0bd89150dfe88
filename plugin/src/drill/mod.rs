//! `drill`.

mod client;
mod diagnosis;
mod loan;
mod outcome;
mod rounds;

use anyhow::{anyhow, ensure};
use holdfast_cluster::change::Object;
use holdfast_crds::condition::READY;
use holdfast_crds::drill::Request;
use holdfast_crds::pool::Mode;
use holdfast_crds::{Address, Family, Range, Reason, VipPool};
use serde_json::json;

use self::diagnosis::Cause;
use self::loan::Loan;
use self::outcome::Outcome;
use crate::access::Access;
use crate::output::{Format, Verdict};
use crate::snapshot::Snapshot;

#[derive(clap::Args)]
pub struct Options {
    /// The pool to test [default: every pool that has addresses for Services]
    pool: Option<String>,
    /// A free address of the pool's network, to use in place of one of the pool's own
    #[arg(long, requires = "pool")]
    address: Option<Address>,
    /// Test only this family
    #[arg(long, value_parser = ["IPv4", "IPv6"], ignore_case = true, conflicts_with = "address")]
    family: Option<String>,
}

fn requests(pool: &VipPool, options: &Options) -> Vec<Request> {
    let ranges: Vec<Range> =
        pool.spec.addresses.iter().filter_map(|text| text.parse().ok()).collect();
    let is_tested = |family: &Family| match options.address {
        Some(address) => address.family() == *family,
        None => {
            ranges.iter().any(|range| range.family() == *family)
                && options
                    .family
                    .as_ref()
                    .is_none_or(|only| only.eq_ignore_ascii_case(&family.to_string()))
        }
    };
    let families = Family::ALL.into_iter().filter(is_tested);
    families
        .map(|family| Request { pool: pool.name().into(), family, address: options.address })
        .collect()
}

async fn drill(access: &Access, request: &Request) -> anyhow::Result<Outcome> {
    let loan = Loan::ask(access, request).await?;
    let result = tokio::select! {
        outcome = async { rounds::run(access, &loan.id, loan.assignment().await?.spec).await } => outcome,
        error = loan.keep() => Err(error),
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
    };
    let ended = loan.end().await;
    result.and_then(|outcome| ended.map(|()| outcome))
}

/// The pool's other addresses that foreign hosts are known to use.
fn add_duplicates(snapshot: &Snapshot, outcome: &mut Outcome) {
    for found in &snapshot.assignments {
        let ready = found.condition(READY).filter(|ready| ready.is(Reason::DuplicateAddress));
        if let Some(ready) = ready.filter(|_| {
            found.spec.pool == outcome.pool
                && found.spec.address.family() == outcome.address.family()
        }) {
            outcome.add(Cause::DuplicateAddress.because(&ready.message));
        }
    }
}

pub async fn run(access: &Access, format: Format, options: Options) -> anyhow::Result<Verdict> {
    let snapshot = Snapshot::take(access).await?;
    ensure!(
        snapshot.leases.has_operator,
        "no operator is running: see its pods in {}",
        access.home
    );
    let name = options.pool.as_deref().map(|name| name.rsplit('/').next().unwrap_or(name));
    let is_chosen = |pool: &&VipPool| {
        name.map_or(pool.spec.mode != Some(Mode::None), |name| name == pool.name())
    };
    let pools: Vec<_> = snapshot.pools.iter().filter(is_chosen).collect();
    ensure!(
        !pools.is_empty(),
        "there is no pool {}",
        name.map_or("yet: apply a VipPool".into(), |name| format!("named {name}"))
    );
    let without_addresses =
        pools.iter().filter(|pool| pool.spec.addresses.is_empty() && options.address.is_none());
    let mut untested: Vec<_> = without_addresses
        .map(|pool| {
            format!("pool {} has no address to lend: name it, and one with --address", pool.name())
        })
        .collect();
    let requests: Vec<_> = pools.into_iter().flat_map(|pool| requests(pool, &options)).collect();
    ensure!(
        !requests.is_empty(),
        "there is no address to borrow: name a pool, and a free address of its network with --address"
    );
    let mut outcomes = Vec::new();
    let mut refusals = Vec::new();
    for request in &requests {
        match drill(access, request).await {
            Ok(mut outcome) => {
                add_duplicates(&snapshot, &mut outcome);
                outcomes.push(outcome);
            }
            // One full pool must not keep the others from being tested.
            Err(error) if error.is::<loan::Refused>() && requests.len() > 1 => {
                refusals.push(error.to_string())
            }
            Err(error) => return Err(error),
        }
    }
    let was_refused = !refusals.is_empty();
    untested.extend(refusals);
    format.show(&json!({"drills": outcomes, "untested": untested}), || {
        let untested = untested.iter().map(|refusal| format!("Not tested: {refusal}\n"));
        Vec::from_iter(outcomes.iter().map(Outcome::text).chain(untested)).join("\n")
    })?;
    let has_tested = outcomes.iter().any(|outcome| !outcome.nodes.is_empty());
    Ok(Verdict::of(
        has_tested && !was_refused && outcomes.iter().all(|outcome| outcome.findings.is_empty()),
    ))
}
