//! The address that a Service of the same name had before it was deleted.

use holdfast_cluster::view::Service;
use holdfast_crds::{Address, Family};

use super::external;
use super::facts::Facts;
use super::permission::{is_offered, may_use_pool};
use crate::cache::request;

/// The former address, if the Service would have it now and nobody else has or wants it. It may
/// still be reserved.
pub fn address(facts: Facts, key: &str, service: &Service, family: Family) -> Option<Address> {
    if facts.plans.by_service.get(key).any(|address| address.family() == family) {
        return None;
    }
    let request = request::read(service).ok()?;
    let named = request.addresses.iter().copied().find(|address| address.family() == family);
    let named = named.or_else(|| external::address(facts, key, service, family, &[]));
    facts.cache.pools.all.iter().find_map(|pool| {
        let former = facts.histories.of(pool).former_address(key, family)?;
        let is_wanted = named.map_or_else(
            || {
                request.name.is_none()
                    && !request.leased.contains(&family)
                    && is_offered(pool, service)
                    && pool.unasked.contains(former)
                    && !facts.cache.services.by_requested.contains(&former)
                    && facts.histories.of(pool).conflict(former).is_none()
            },
            |named| named == former,
        );
        let is_free = facts.plans.get(former).is_none_or(|spec| spec.owners.is_empty());
        (is_wanted && is_free && may_use_pool(facts, pool, service).is_ok()).then_some(former)
    })
}

/// Whether a Service waits to get the address back. An address is reserved so that a node with an
/// old plan does not serve it for the wrong Service, which is no reason to keep it from this one.
pub fn is_wanted_back(facts: Facts, freed: Address) -> bool {
    let Some(pool) = facts.cache.pools.listing(freed) else { return false };
    facts.histories.of(pool).former_owners(freed).any(|key| {
        let service = facts.cache.our_service(key);
        service.and_then(|service| address(facts, key, service, freed.family())) == Some(freed)
    })
}
