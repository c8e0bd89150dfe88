//! Finding a free address for a Service that names none.

use holdfast_cluster::view::Service;
use holdfast_crds::pool::Order;
use holdfast_crds::{Address, Family, Problem, Reason};

use super::permission::may_use_pool;
use crate::cache::pools::Pool;
use crate::cache::{Cache, request};

pub fn free_address(cache: &Cache, service: &Service, family: Family) -> Result<Address, Problem> {
    let named = request::pool(service);
    let mut refusal = Reason::NoPool.because(match named {
        Some(name) if cache.pools.get(name).is_none() => {
            format!("there is no pool named {name:?}: create it, or correct the Service's annotation")
        }
        Some(name) => format!("pool {name} has no {family} address: add some, or change the Service's ipFamilies"),
        None => format!(
            "no pool hands out {family} addresses unasked: apply a VipPool with some, or name a pool in holdfast.dev/pool"
        ),
    });
    let mut full = Vec::new();
    for pool in &cache.pools.all {
        let offered = named.map_or(pool.spec().auto_assign != Some(false), |name| name == pool.name());
        if !offered || !pool.listed.has(family) {
            continue;
        }
        if let Err(problem) = may_use_pool(cache, pool, service) {
            refusal = problem;
        } else if let Some(address) = first_free(cache, pool, family) {
            return Ok(address);
        } else if let Some(problem) = pool.unreachable_addresses().filter(|_| !pool.usable.has(family)) {
            refusal = problem.reason.because(format!("pool {}: {}", pool.name(), problem.message));
        } else {
            full.push(pool.name());
        }
    }
    if full.is_empty() {
        return Err(refusal);
    }
    let message = format!("pool {} has no free {family} address: add addresses, or delete a Service", full.join(", "));
    Err(Reason::PoolExhausted.because(message))
}

/// An address that another Service asks for is the last resort.
fn first_free(cache: &Cache, pool: &Pool, family: Family) -> Option<Address> {
    let descending = pool.spec().order == Some(Order::Descending);
    let mut requested = None;
    for address in pool.usable.free(family, &cache.assignments.taken, descending) {
        if pool.skips(address) || cache.services.by_published.contains(&address) {
            continue;
        }
        if !cache.services.by_requested.contains(&address) {
            return Some(address);
        }
        requested.get_or_insert(address);
    }
    requested
}
