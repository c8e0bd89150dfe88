//! Which addresses a Service gets, or why it gets none. This module reads the cache and changes
//! nothing.

pub mod external;
mod facts;
pub mod former;
pub mod history;
pub mod lease;
mod permission;
mod pick;
pub mod shared;
pub mod swap;

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_cluster::view::Service;
use holdfast_crds::condition::READY;
use holdfast_crds::names::{self, LAST_ADDRESSES};
use holdfast_crds::{Address, Condition, Family, Problem, Reason};

pub use self::facts::Facts;
use self::permission::{may_share, may_take};
use self::pick::Choice;
pub use self::pick::{far_from_pods, first_free, is_wanted, least_needed};
use crate::cache::pools::Pool;
use crate::cache::request::Request;
use crate::cache::{Cache, request};
use crate::dhcp::NewLease;

/// If other hosts have every address that is left, a Service tries another of them this often (RFC
/// 5227, 2.1.1).
pub const BETWEEN_TRIES: Duration = Duration::from_secs(60);

/// What a Service should have, and why that is not what it asked for.
#[derive(Debug, Default)]
pub struct Allocation {
    pub addresses: Vec<Address>,
    pub problem: Option<Problem>,
    /// What DHCP is to give it, or has just given it.
    pub leases: Vec<NewLease>,
}

/// `key` is the Service's `namespace/name`.
pub fn allocate(facts: Facts, key: &str, service: &Service, now: Time) -> Allocation {
    if let Some(problem) = served_by_another(facts, key, service) {
        return Allocation { problem: Some(problem), ..Allocation::default() };
    }
    let families = request::families(service);
    let request = request::read(service);
    let mut addresses = Vec::new();
    let mut leases = Vec::new();
    let mut had_before = Vec::new();
    // Each problem, and whether it concerns an address that the Service has or has named.
    let mut problems = Vec::new();
    for &family in families {
        let owned = owned_addresses(facts, key, service, family, &mut problems);
        let wanted = request
            .clone()
            .and_then(|request| wanted(facts, key, service, &request, family, &owned));
        let named = wanted.clone().ok().flatten();
        // Two replicas that both led may each have given it an address. The Service keeps the one
        // that its clients know.
        let owned = owned
            .into_iter()
            .min_by_key(|address| (Some(*address) != named, !service.publishes(*address)));
        had_before.extend(owned);
        if named.is_none()
            && let Some(lease) = owned.and_then(|old| lease::replacement(facts, key, old))
        {
            had_before.extend(lease.address);
            addresses.extend(lease.address);
            leases.push(lease);
            continue;
        }
        let asks_for_lease = request.as_ref().is_ok_and(|request| request.leased.contains(&family));
        let has_lease =
            owned.and_then(|address| facts.plans.get(address)?.settings.dhcp.as_ref()).is_some();
        let inherits_lease =
            owned.is_none() && named.is_none() && lease::inherited(service, family).is_some();
        let choice = match wanted {
            Ok(_) if (asks_for_lease && !has_lease) || inherits_lease => {
                lease::pool_for(facts, service).map(Choice::Lease)
            }
            Ok(wanted) => choose(facts, key, service, family, (wanted, owned), now),
            Err(problem) => Err(problem),
        };
        let (address, problem) = match choice {
            Ok(Choice::Address(address)) => (Some(address), None),
            Ok(Choice::Lease(pool)) => {
                let (lease, problem) = lease::take(facts, pool, service, family);
                let address = lease.address;
                leases.push(lease);
                (address, problem)
            }
            Err(problem) => (None, Some(problem)),
        };
        // If the requested address is not available, the Service keeps the one that it has.
        let present = || named.and_then(|_| unadopted(facts, key, service, family));
        addresses.extend(address.or(owned).or_else(present));
        problems.extend(
            problem.map(|problem| (problem, named.is_some() || owned.is_some() || asks_for_lease)),
        );
    }
    // An edit of the Service must not take a port from the node either.
    addresses.retain(|address| {
        let is_nodes = facts.cache.pools.topology.own.contains(address)
            && facts.plans.get(*address).is_none_or(|spec| spec.holder.is_none());
        if is_nodes && let Err(problem) = shared::check_node_ports(facts.cache, service, *address) {
            problems.push((problem, true));
            return false;
        }
        true
    });
    let one_is_enough = service.spec.ip_family_policy.as_deref() == Some("PreferDualStack")
        && !addresses.is_empty();
    if addresses.len() < families.len() && !one_is_enough {
        addresses.retain(|address| had_before.contains(address) || service.publishes(*address));
    }
    let is_acceptable = |problem: &Problem| {
        one_is_enough
            && matches!(problem.reason, Reason::NoPool | Reason::NotAdmitted | Reason::NoLease)
    };
    let problem =
        problems.into_iter().find(|(problem, specific)| *specific || !is_acceptable(problem));
    Allocation { addresses, problem: problem.map(|(problem, _)| problem), leases }
}

/// The address that the Service had before a reinstall, a restore or a migration, if it may have it.
fn unadopted(facts: Facts, key: &str, service: &Service, family: Family) -> Option<Address> {
    let mut known = service.published().map(Address).chain(request::last_addresses(service));
    known.find(|address| address.family() == family).filter(|address| {
        shared::host_pool(facts.cache, facts.plans, *address).is_none()
            && may_take(facts, key, service, *address).is_ok()
    })
}

/// The Service's addresses of the family that it may keep.
fn owned_addresses(
    facts: Facts,
    key: &str,
    service: &Service,
    family: Family,
    problems: &mut Vec<(Problem, bool)>,
) -> Vec<Address> {
    let mut owned = Vec::new();
    for &address in facts.plans.by_service.get(key).filter(|address| address.family() == family) {
        if blocking_condition(facts.cache, address).is_some()
            && facts.cache.pools.listing(address).is_none()
        {
            continue;
        }
        match may_share(facts, key, service, address) {
            Ok(()) => owned.push(address),
            // An edit of another Service must not cost this one its address.
            Err(problem) if problem.reason == Reason::PortClash => {
                owned.push(address);
                problems.push((problem, true));
            }
            Err(_) => {}
        }
    }
    owned
}

/// The address of the family that the Service names: by itself, by a DNS name or as an external IP.
fn wanted(
    facts: Facts,
    key: &str,
    service: &Service,
    request: &Request,
    family: Family,
    owned: &[Address],
) -> Result<Option<Address>, Problem> {
    let given = request.addresses.iter().copied().find(|address| address.family() == family);
    let name = match &request.name {
        _ if given.is_some() || request.leased.contains(&family) => return Ok(given),
        Some(name) => name,
        None => return Ok(external::address(facts, key, service, family, owned)),
    };
    let lookup = facts.lookups.all().get(name).cloned().unwrap_or_default();
    if let Some(address) = lookup.addresses.get(&family) {
        return Ok(Some(*address));
    }
    // A failed lookup changes nothing.
    let in_status = service.published().map(Address).find(|address| address.family() == family);
    let present = in_status
        .filter(|address| owned.is_empty() || owned.contains(address))
        .or(owned.first().copied());
    if present.is_some()
        || request::families(service).iter().any(|other| lookup.addresses.contains_key(other))
    {
        return Ok(present);
    }
    Err(lookup.problem(name).unwrap_or_else(|| {
        Reason::LookupFailed.because(format!(
            "{name} has no {family} address: add that record, or change ipFamilies"
        ))
    }))
}

fn is_foreign(facts: Facts, address: Address) -> bool {
    facts.cache.pools.listing(address).is_none() && facts.plans.get(address).is_none()
}

/// Whether the Service names a pool, or an address that is in one.
fn asks_for_ours(facts: Facts, key: &str, service: &Service) -> bool {
    let names_address = |family: &Family| {
        let wanted = request::read(service)
            .and_then(|request| wanted(facts, key, service, &request, *family, &[]));
        wanted.is_ok_and(|wanted| wanted.is_some_and(|address| !is_foreign(facts, address)))
    };
    let pool = service.metadata.annotations.get(names::POOL);
    pool.is_some_and(|name| facts.cache.pools.get(name.trim()).is_some())
        || request::families(service).iter().any(names_address)
}

/// A Service whose status has only addresses that Holdfast knows nothing of is left to whoever
/// wrote them, unless it asks for one of Holdfast's.
fn served_by_another(facts: Facts, key: &str, service: &Service) -> Option<Problem> {
    if facts.plans.by_service.contains(key)
        || !service.published().all(|ip| is_foreign(facts, Address(ip)))
        || asks_for_ours(facts, key, service)
    {
        return None;
    }
    let address = service.published().next()?;
    if lease::inherited(service, Family::of(address)).is_some()
        && lease::pool_for(facts, service).is_ok()
    {
        return None;
    }
    let cure =
        "add the address to a pool, or stop that load balancer and clear the Service's status";
    Some(Reason::OtherController.because(format!(
        "another load balancer has given it {address}, which is in no pool: {cure}"
    )))
}

/// The Service's address of one family. In order: the one that it names, the one that it has, the
/// one in its status, the one that it had before a restore, that of a Service with the same sharing
/// key, that of a deleted Service with its name, and a free one.
fn choose<'a>(
    facts: Facts<'a>,
    key: &str,
    service: &Service,
    family: Family,
    (wanted, owned): (Option<Address>, Option<Address>),
    now: Time,
) -> Result<Choice<'a>, Problem> {
    let take = |address| may_take(facts, key, service, address).map(|()| Choice::Address(address));
    if let Some(address) = wanted {
        return if owned == wanted { Ok(Choice::Address(address)) } else { take(address) };
    }
    let is_usable = |address: &Address| {
        is_in_named_pool(facts, service, *address) && passed_over_since(facts, *address).is_none()
    };
    if let Some(owned) = owned.filter(is_usable) {
        let may_change = facts.plans.unused.contains(&owned)
            && facts.plans.get(owned).is_some_and(|spec| spec.owners.len() == 1);
        let nearer = may_change.then(|| pick::nearer_to_pods(facts, service, owned)).flatten();
        return Ok(Choice::Address(nearer.unwrap_or(owned)));
    }
    let in_status = service.published().map(Address).find(|address| address.family() == family);
    // With Holdfast's record of it, an address is one whose pool is still to be restored.
    let in_status = in_status.filter(|address| {
        !is_foreign(facts, *address)
            || request::last_addresses(service).contains(address)
            || !asks_for_ours(facts, key, service)
    });
    let before_restore =
        request::last_addresses(service).into_iter().find(|address| address.family() == family);
    // The control plane's address is only for as long as the Service asks, and a lease is asked for
    // again.
    let may_return = |old: &Address| {
        let was_leased = request::dhcp_mac(service).is_some() && facts.pool_of(*old).is_none();
        owned.is_none()
            && shared::host_pool(facts.cache, facts.plans, *old).is_none()
            && !was_leased
    };
    if let Some(old) = in_status.or(before_restore).filter(may_return) {
        use Reason::{AddressReserved, InvalidSelector, NotAdmitted, NotOnAnyLink, OutsidePools};
        match take(old) {
            Ok(choice) => return Ok(choice),
            // These causes can pass, and waiting is better than renumbering.
            Err(problem) if in_status.is_some() => {
                if matches!(
                    problem.reason,
                    OutsidePools | AddressReserved | NotOnAnyLink | InvalidSelector
                ) {
                    return Err(problem);
                }
            }
            // In a restore, the labels of a namespace may also be still to come.
            Err(Problem {
                reason:
                    reason @ (OutsidePools | AddressReserved | NotOnAnyLink | InvalidSelector
                    | NotAdmitted),
                message,
                ..
            }) => {
                return Err(reason.because(format!(
                    "it waits for the address that it had before: {message}. For a new address, remove the annotation {LAST_ADDRESSES}"
                )));
            }
            Err(_) => {}
        }
    }
    if let Some(address) = shared_address(facts, key, service, family).filter(is_usable) {
        return take(address);
    }
    if let Some(address) = former::address(facts, key, service, family) {
        let taken = take(address);
        if taken.is_ok() || facts.plans.get(address).is_some_and(|spec| spec.freed) {
            return taken;
        }
    }
    let blocked = owned.and_then(|address| Some((address, passed_over_since(facts, address)?)));
    let may_try_again = blocked.is_none_or(|(_, since)| now >= since + BETWEEN_TRIES);
    pick::free_address(facts, service, family, may_try_again).map_err(|refusal| {
        let condition = blocked
            .and_then(|(address, _)| Some((address, blocking_condition(facts.cache, address)?)));
        condition.map_or(refusal, |(address, ready)| {
            Reason::AddressInUse.because(format!("{address}: {}", ready.message))
        })
    })
}

/// The condition that says that another host has an address which no client has been told of yet.
pub fn blocking_condition(cache: &Cache, address: Address) -> Option<&Condition> {
    let stored = cache.stored(address)?;
    let had_it = |owner: &String| {
        cache
            .services
            .get(owner)
            .is_some_and(|service| request::last_addresses(service).contains(&address))
    };
    let is_unpublished = !stored.spec.inherited
        && !cache.services.by_published.contains(&address)
        && !stored.spec.owners.iter().any(had_it);
    stored.condition(READY).filter(|ready| is_unpublished && ready.is(Reason::AddressInUse))
}

/// Since when a Service should have another address instead of this one. That is never so for one
/// that a Service asks for.
fn passed_over_since(facts: Facts, address: Address) -> Option<Time> {
    blocking_condition(facts.cache, address)?;
    let owners = &facts.plans.get(address)?.owners;
    if facts.cache.services.by_requested.get(&address).any(|asker| owners.contains(asker)) {
        return None;
    }
    Some(facts.histories.of(facts.cache.pools.listing(address)?).conflict(address)?.since)
}

/// Whether the address is in the pool that the Service names. That holds too if the Service names
/// no pool, or got the address from the named pool before that was edited or deleted.
fn is_in_named_pool(facts: Facts, service: &Service, address: Address) -> bool {
    let Some(named) = request::pool(service) else { return true };
    let spec = facts.plans.get(address);
    spec.is_some_and(|spec| spec.pool == named || spec.requested_pool.as_deref() == Some(named))
        || facts.cache.pools.listing(address).map(Pool::name) == Some(named)
}

/// The address of a Service with the same sharing key. One on which a port clashes is returned if
/// there is no other, so that the Service is told of the clash.
fn shared_address(facts: Facts, key: &str, service: &Service, family: Family) -> Option<Address> {
    let partners = facts
        .cache
        .services
        .by_sharing_key
        .get(request::sharing_key(service)?)
        .filter(|other| *other != key);
    let addresses = partners.flat_map(|other| facts.plans.by_service.get(other));
    let mut candidates = Vec::new();
    for &address in addresses.filter(|address| address.family() == family) {
        match may_take(facts, key, service, address) {
            Ok(()) => candidates.push((false, address)),
            Err(problem) if problem.reason == Reason::PortClash => candidates.push((true, address)),
            Err(_) => {}
        }
    }
    candidates.into_iter().min().map(|(_, address)| address)
}

/// Says so if the Service has the sharing key of a Service in another namespace, and cannot share
/// its address.
pub fn refused_sharing(facts: Facts, key: &str, service: &Service) -> Option<Problem> {
    let partners = facts.cache.services.by_sharing_key.get(request::sharing_key(service)?);
    let ours = || facts.plans.by_service.get(key);
    let is_apart = |other: &&Service| {
        let mut theirs = facts.plans.by_service.get(&other.key());
        let is_older = (&other.metadata.creation_timestamp, other.key())
            < (&service.metadata.creation_timestamp, key.into());
        other.metadata.namespace != service.metadata.namespace
            && is_older
            && theirs.len() > 0
            && !theirs.any(|address| ours().any(|own| own == address))
    };
    let pool = facts.cache.pools.get(&facts.plans.get(*ours().next()?)?.pool)?;
    let other = partners.filter_map(|other| facts.cache.our_service(other)).find(is_apart)?;
    (pool.spec().share_across_namespaces != Some(true)).then(|| {
        Reason::NotShared.because(format!(
            "it has the sharing key of Service {} and an address of its own, because pool {} keeps namespaces apart: use another key, or set shareAcrossNamespaces on the pool and ask for that Service's address in holdfast.dev/addresses",
            other.key(),
            pool.name()
        ))
    })
}

#[cfg(test)]
mod tests;
