//! Finding a free address for a Service that names none.

use holdfast_cluster::view::Service;
use holdfast_crds::pool::Order;
use holdfast_crds::{Address, Family, Problem, Reason};

use super::guests;
use super::permission::may_use_pool;
use crate::cache::past::{PoolPast, Sighting};
use crate::cache::pools::Pool;
use crate::cache::{Cache, request};

pub enum Choice<'a> {
    Address(Address),
    /// The pool's DHCP server chooses.
    Lease(&'a Pool),
}

/// `may_try_again`: if nothing else is left, an address will do for which another host has answered before.
pub fn free_address<'a>(
    cache: &'a Cache,
    service: &Service,
    family: Family,
    may_try_again: bool,
) -> Result<Choice<'a>, Problem> {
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
        if !offered || !(pool.listed.has(family) || pool.only_leases(family)) {
            continue;
        }
        if let Err(problem) = may_use_pool(cache, pool, service) {
            refusal = problem;
        } else if pool.only_leases(family) {
            return Ok(Choice::Lease(pool));
        } else if let Some(address) = first_free(cache, pool, family) {
            match guests::spares_node(cache, service, address) {
                Err(problem) if cache.pools.topology.own.contains(&address) => refusal = problem,
                _ => return Ok(Choice::Address(address)),
            }
        } else if let Some(problem) = pool.unreachable_addresses().filter(|_| !pool.usable.has(family)) {
            refusal = problem.reason.because(format!("pool {}: {}", pool.name(), problem.message));
        } else {
            full.push(pool);
        }
    }
    if let Some(address) = used_elsewhere_longest_ago(cache, &full, family).filter(|_| may_try_again) {
        return Ok(Choice::Address(address));
    }
    let Some(first) = full.first() else { return Err(refusal) };
    let names = full.iter().map(|pool| pool.name()).collect::<Vec<_>>().join(", ");
    let example = first
        .listed
        .ranges()
        .find(|range| range.family() == family)
        .map(|range| Address::from_number(family, *range.numbers().start()));
    let cure = match example.and_then(|address| Some((address, cache.pools.topology.use_of(address)?))) {
        Some((address, cause)) if full.iter().all(|pool| !pool.unasked.has(family)) => {
            format!("the cluster itself uses all that it lists ({address} {cause}): list other addresses")
        }
        _ => "add addresses, or delete a Service".into(),
    };
    Err(Reason::PoolExhausted.because(format!("pool {names} has no free {family} address: {cure}")))
}

fn is_in_use(cache: &Cache, address: Address) -> bool {
    cache.services.by_published.contains(&address)
        || cache.services.by_other_address.contains(&address)
        || cache.assignments.misnamed.contains(&address)
        || cache.policies.by_address.contains(&address)
}

/// An address that has never been used comes first, then the one that was freed longest ago, and last one that another
/// Service asks for.
pub fn first_free(cache: &Cache, pool: &Pool, family: Family) -> Option<Address> {
    let (descending, past) = (pool.spec().order == Some(Order::Descending), cache.pasts.get(pool.name()));
    let mut second_best = Vec::new();
    for address in pool.unasked.free(family, &cache.assignments.taken, descending) {
        if pool.skips(address) || is_in_use(cache, address) || past.is_some_and(|past| past.sighting(address).is_some())
        {
            continue;
        }
        match (cache.services.by_requested.contains(&address), past.and_then(|past| past.place_among_freed(address))) {
            (false, None) => return Some(address),
            rank => second_best.push((rank, address)),
        }
    }
    second_best.into_iter().min_by_key(|(rank, _)| *rank).map(|(_, address)| address)
}

fn used_elsewhere_longest_ago(cache: &Cache, pools: &[&Pool], family: Family) -> Option<Address> {
    let mut candidates = Vec::new();
    for pool in pools {
        for Sighting { entry, .. } in cache.pasts.get(pool.name()).into_iter().flat_map(PoolPast::sightings) {
            let address = entry.address;
            let is_free = !cache.assignments.taken.contains(address) && !is_in_use(cache, address);
            if address.family() == family && is_free && pool.unasked.contains(address) && !pool.skips(address) {
                candidates.push((&entry.last_seen, address));
            }
        }
    }
    candidates.into_iter().min().map(|(_, address)| address)
}
