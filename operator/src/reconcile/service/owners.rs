//! Makes Services the owners of addresses, in the plans. The addresses' reconciler writes that.

use holdfast_cluster::view::Service;
use holdfast_crds::{Address, Family, Purpose, VipAssignmentSpec};

use crate::cache::{Cache, request};
use crate::dhcp::NewLease;
use crate::reconcile::context::{Context, POOL_STATUS};
use crate::reconcile::queue::{Key, Priority};
use crate::{ipam, settings};

const LONGEST_POOL_NAME: usize = 253;

/// Takes the addresses from a Service that is gone, and remembers them under its name.
pub fn release(cache: &Cache, cx: &mut Context, key: &str) {
    for address in cx.plans.by_service.get(key).copied().collect::<Vec<_>>() {
        if let Some(pool) = cache.pools.listing(address) {
            cx.histories.of_mut(pool).remember_owner(key, address);
            cx.queue_after(Key::Pool(pool.name().into()), POOL_STATUS);
        }
    }
    set_addresses(cache, cx, key, &[], &[]);
}

/// Ends the reservation of the Service's former addresses. Returns whether it waits for that.
pub fn ask_back(cache: &Cache, cx: &mut Context, key: &str, service: &Service) -> bool {
    let former = |family: &Family| ipam::former::address(cx.facts(cache), key, service, *family);
    let mut reserved: Vec<_> = request::families(service).iter().filter_map(former).collect();
    reserved.retain(|address| cx.plans.get(*address).is_some_and(|spec| spec.freed));
    cx.queue.push_all(Key::Address, &reserved, Priority::Normal);
    !reserved.is_empty()
}

/// Carries out the swaps that the Service is part of.
pub fn swap(cache: &Cache, cx: &mut Context, key: &str) {
    for family in Family::ALL {
        let ring = ipam::swap::ring(cx.facts(cache), key, family).unwrap_or_default();
        for exchange in &ring {
            set_owner(cache, cx, &exchange.service, exchange.gives, false);
        }
        for exchange in ring {
            set_owner(cache, cx, &exchange.service, exchange.gets, true);
            cx.queue.push(Key::Service(exchange.service), Priority::Normal);
        }
    }
}

/// From the moment that an address can lead to an endpoint, clients may depend on it.
pub fn note_use(cache: &Cache, cx: &mut Context, key: &str, service: &Service) {
    for address in cx.plans.by_service.get(key).copied().collect::<Vec<_>>() {
        let family = address.family();
        let is_far =
            |pool| ipam::far_from_pods(cx.facts(cache), pool, service, family).contains(address);
        if cx.plans.unused.contains(&address)
            && cache.endpoints.has_any(service, family) == Some(true)
            && !cache.pools.listing(address).is_some_and(is_far)
        {
            cx.plans.unused.remove(&address);
        }
    }
}

/// Lets the Service onto exactly these addresses of the control plane, which opens its ports there.
pub fn set_shared(cx: &mut Context, key: &str, addresses: &[Address]) {
    cx.queue.push_all(Key::Address, &cx.shared.set(key, addresses), Priority::Normal);
}

/// Makes the Service an owner of exactly these addresses.
pub fn set_addresses(
    cache: &Cache,
    cx: &mut Context,
    key: &str,
    addresses: &[Address],
    leases: &[NewLease],
) {
    let (shared, addresses): (Vec<_>, Vec<_>) = addresses
        .iter()
        .partition(|address| ipam::shared::host_pool(cache, &cx.plans, **address).is_some());
    set_shared(cx, key, &shared);
    let owned: Vec<_> = cx.plans.by_service.get(key).copied().collect();
    for &address in owned.iter().filter(|address| !addresses.contains(address)) {
        set_owner(cache, cx, key, address, false);
    }
    for &address in addresses.iter().filter(|address| !owned.contains(address)) {
        if cx.plans.get(address).is_none() {
            add_plan(cache, cx, key, address, leases);
        }
        set_owner(cache, cx, key, address, true);
    }
}

fn add_plan(cache: &Cache, cx: &mut Context, key: &str, address: Address, leases: &[NewLease]) {
    let pool = cache.pools.offering(address, None);
    let inherited = cache.services.by_published.contains(&address);
    let mut spec = VipAssignmentSpec {
        inherited,
        ..VipAssignmentSpec::unplaced(
            address,
            pool.map_or("", |pool| pool.name()),
            Purpose::Service,
        )
    };
    if let Some(lease) = leases.iter().find(|lease| lease.address == Some(address)) {
        spec.pool.clone_from(&lease.pool);
        spec.settings.dhcp = Some(Box::new(lease.client.clone()));
    }
    let returns =
        |pool| cx.histories.of(pool).former_address(key, address.family()) == Some(address);
    if !inherited && !cache.services.by_requested.contains(&address) && !pool.is_some_and(returns) {
        cx.plans.unused.insert(address);
    }
    cx.plans.intend(spec);
}

fn set_owner(cache: &Cache, cx: &mut Context, key: &str, address: Address, is_owner: bool) {
    let Some(mut spec) = cx.plans.get(address).cloned() else { return };
    if spec.owners.is_empty() {
        let named = cache.services.get(key).and_then(request::pool);
        spec.requested_pool = named.map(|name| name.chars().take(LONGEST_POOL_NAME).collect());
        cx.queue.set_owner(address, key);
    }
    spec.owners.retain(|owner| owner != key);
    if is_owner {
        spec.owners.push(key.into());
        cx.histories.forget_owners(key, address);
    }
    // Scheduling the Service's other address depends on this one's settings.
    settings::refresh(cx.facts(cache), &mut spec);
    cx.plans.intend(spec);
    cx.queue.push(Key::Address(address), Priority::Normal);
    // A Service that waits to share this address may now be able to.
    cx.wake_waiting_services();
}
