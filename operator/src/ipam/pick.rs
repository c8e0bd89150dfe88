//! Finding a free address for a Service that names none.

use holdfast_cluster::view::Service;
use holdfast_crds::pool::{Mode, Order};
use holdfast_crds::{Address, Family, Problem, Range, Reason};

use super::facts::Facts;
use super::history::AddressConflict;
use super::permission::{is_offered, may_use_pool};
use super::{former, shared};
use crate::cache::pools::Pool;
use crate::cache::space::Space;
use crate::cache::{Cache, request};

pub enum Choice<'a> {
    Address(Address),
    /// The pool's DHCP server chooses.
    Lease(&'a Pool),
}

/// `may_try_again`: if nothing else is left, an address will do for which another host has answered
/// before.
pub fn free_address<'a>(
    facts: Facts<'a>,
    service: &Service,
    family: Family,
    may_try_again: bool,
) -> Result<Choice<'a>, Problem> {
    let named = request::pool(service);
    let mut refusal = Reason::NoPool.because(match named {
        Some(name) if facts.cache.pools.get(name).is_none() => {
            format!("there is no pool named {name:?}: create it, or correct the Service's annotation")
        }
        Some(name) => format!("pool {name} has no {family} address: add some, or change the Service's ipFamilies"),
        None => format!(
            "no pool hands out {family} addresses unasked: apply a VipPool with some, or name a pool in holdfast.dev/pool"
        ),
    });
    let mut full = Vec::new();
    for pool in &facts.cache.pools.all {
        if !is_offered(pool, service) || !(pool.listed.has(family) || pool.only_leases(family)) {
            continue;
        }
        if let Err(problem) = may_use_pool(facts, pool, service) {
            refusal = problem;
        } else if pool.only_leases(family) {
            return Ok(Choice::Lease(pool));
        } else if let Some(address) = first_free(facts, pool, family) {
            match shared::check_node_ports(facts.cache, service, address) {
                Err(problem) if facts.cache.pools.topology.own.contains(&address) => {
                    refusal = problem
                }
                _ => {
                    let address = nearer_to_pods(facts, service, address).unwrap_or(address);
                    return Ok(Choice::Address(address));
                }
            }
        } else if let Some(problem) = pool.unreachable_addresses()
            && !pool.usable.has(family)
        {
            refusal = problem.reason.because(format!("pool {}: {}", pool.name(), problem.message));
        } else {
            full.push(pool);
        }
    }
    if may_try_again && let Some(address) = used_elsewhere_longest_ago(facts, &full, family) {
        return Ok(Choice::Address(address));
    }
    let Some(first) = full.first() else { return Err(refusal) };
    let names = full.iter().map(|pool| pool.name()).collect::<Vec<_>>().join(", ");
    let example = first.listed.ranges().find(|range| range.family() == family).map(Range::first);
    let cure = match example
        .and_then(|address| Some((address, facts.cache.pools.topology.use_of(address)?)))
    {
        Some((address, cause)) if full.iter().all(|pool| !pool.unasked.has(family)) => {
            format!(
                "the cluster itself uses all that it lists ({address} {cause}): list other addresses"
            )
        }
        _ => "add addresses, or delete a Service".into(),
    };
    Err(Reason::PoolExhausted.because(format!("pool {names} has no free {family} address: {cure}")))
}

/// The pool's addresses that no node with one of the Service's pods can announce, because they are
/// on other nodes' subnets.
pub fn far_from_pods(facts: Facts, pool: &Pool, service: &Service, family: Family) -> Space {
    let Facts { cache, .. } = facts;
    let spec = pool.spec();
    let goes_by_subnet = spec.mode.unwrap_or_default() == Mode::Layer2
        && spec.interface.is_none()
        && spec.vlan.is_none()
        && request::interface(service).is_none();
    let pods = cache.endpoints.pods(&service.key(), family);
    if !goes_by_subnet || !service.is_local() || pods.is_empty() {
        return Space::default();
    }
    let reports = pods.keys().filter_map(|node| cache.nodes.get(node)?.report.as_ref());
    let near = reports.flat_map(|report| &report.links).flat_map(|link| &link.subnets).copied();
    let mut far = cache.pools.topology.subnets.clone();
    far.subtract(&near.collect());
    far
}

/// A free address that can be served, if this one is on a subnet where a `Local` Service has no pod.
pub fn nearer_to_pods(facts: Facts, service: &Service, address: Address) -> Option<Address> {
    let family = address.family();
    if !far_from_pods(facts, facts.pool_of(address)?, service, family).contains(address) {
        return None;
    }
    let may_use =
        |pool: &&Pool| is_offered(pool, service) && may_use_pool(facts, pool, service).is_ok();
    facts.cache.pools.all.iter().filter(may_use).find_map(|pool| {
        let mut near = pool.unasked.clone();
        near.subtract(&far_from_pods(facts, pool, service, family));
        first_free_among(facts, pool, &near, family)
            .filter(|address| !facts.cache.pools.topology.own.contains(address))
    })
}

fn is_in_use(cache: &Cache, address: Address) -> bool {
    cache.services.by_published.contains(&address)
        || cache.services.by_other_address.contains(&address)
        || cache.misnamed.contains(&address)
        || cache.policies.by_address.contains(&address)
}

/// An address that has never been used comes first, then the one that was freed longest ago, and
/// last one that another Service asks for.
pub fn first_free(facts: Facts, pool: &Pool, family: Family) -> Option<Address> {
    first_free_among(facts, pool, &pool.unasked, family)
}

fn first_free_among(facts: Facts, pool: &Pool, among: &Space, family: Family) -> Option<Address> {
    let descending = pool.spec().order == Some(Order::Descending);
    let history = facts.histories.of(pool);
    let mut second_best = Vec::new();
    for address in among.free(family, &facts.plans.taken, descending) {
        if pool.skips(address)
            || is_in_use(facts.cache, address)
            || history.conflict(address).is_some()
        {
            continue;
        }
        match (
            facts.cache.services.by_requested.contains(&address),
            history.place_among_freed(address),
        ) {
            (false, None) => return Some(address),
            rank => second_best.push((rank, address)),
        }
    }
    second_best.sort_by_key(|(rank, _)| *rank);
    let mut addresses = second_best.into_iter().map(|(_, address)| address);
    addresses.find(|address| !former::is_wanted_back(facts, *address))
}

/// Whether a Service, a policy or a pool's entry has the address, or asks for it.
pub fn is_wanted(cache: &Cache, address: Address) -> bool {
    is_in_use(cache, address)
        || cache.services.by_requested.contains(&address)
        || cache.pools.fixed.contains_key(&address)
}

/// The free address that Services would get last, from Holdfast or from a load balancer before it.
pub fn least_needed(facts: Facts, pool: &Pool, family: Family) -> Option<Address> {
    let from_top = pool.spec().order != Some(Order::Descending);
    let history = facts.histories.of(pool);
    pool.unasked.free(family, &facts.plans.taken, from_top).find(|&address| {
        !pool.skips(address)
            && !is_wanted(facts.cache, address)
            && history.conflict(address).is_none()
    })
}

fn used_elsewhere_longest_ago(facts: Facts, pools: &[&Pool], family: Family) -> Option<Address> {
    let mut candidates = Vec::new();
    for pool in pools {
        for AddressConflict { entry, .. } in facts.histories.of(pool).conflicts() {
            let address = entry.address;
            let is_free = !facts.plans.taken.contains(address) && !is_in_use(facts.cache, address);
            if address.family() == family
                && is_free
                && pool.unasked.contains(address)
                && !pool.skips(address)
            {
                candidates.push((&entry.last_seen, address));
            }
        }
    }
    candidates.into_iter().min().map(|(_, address)| address)
}
