//! Whether a Service may have a particular address.

use holdfast_cluster::view::Service;
use holdfast_crds::assignment::MOST_OWNERS;
use holdfast_crds::{Address, Problem, Reason};

use super::facts::Facts;
use super::shared;
use crate::cache::pools::Pool;
use crate::cache::request;

/// Whether the Service names the pool, or names none and the pool hands out addresses unasked.
pub fn is_offered(pool: &Pool, service: &Service) -> bool {
    request::pool(service)
        .map_or(pool.spec().auto_assign != Some(false), |name| name == pool.name())
}

pub fn may_use_pool(facts: Facts, pool: &Pool, service: &Service) -> Result<(), Problem> {
    let name = pool.name();
    if pool.frozen {
        Err(Reason::InvalidSelector.because(format!(
            "pool {name} has a setting that is not valid: see its Ready condition"
        )))
    } else if !facts.cache.admits(pool, service) {
        Err(Reason::NotAdmitted.because(format!(
            "pool {name} does not admit this Service: see its namespaceSelector and serviceSelector"
        )))
    } else {
        Ok(())
    }
}

/// Whether a Service may have an address that it names, in a request or in its status.
pub fn may_take(
    facts: Facts,
    key: &str,
    service: &Service,
    address: Address,
) -> Result<(), Problem> {
    let refuse = |reason: Reason, cause: &str| Err(reason.because(format!("{address} {cause}")));
    let spec = facts.plans.get(address);
    if let Some(pool) = shared::host_pool(facts.cache, facts.plans, address) {
        return facts.shared.may_join(facts.cache, facts.plans, pool, service, address);
    }
    if facts.cache.pools.fixed.contains_key(&address)
        || spec.is_some_and(|spec| !spec.purpose.properties().owned_by_services)
    {
        return refuse(
            Reason::AddressTaken,
            "is a control-plane or egress address: ask for another, or for the control plane's set controlPlane.shareWithServices",
        );
    }
    let Some(pool) = facts.pool_of(address) else {
        return refuse(
            Reason::OutsidePools,
            "is in no pool: add it to a VipPool, or ask for another",
        );
    };
    may_use_pool(facts, pool, service)?;
    if facts.cache.pools.topology.own.contains(&address)
        && (pool.usable.contains(address) || spec.is_some())
    {
        shared::check_node_ports(facts.cache, service, address)?;
    }
    let publishes = service.publishes(address);
    if let Some(other) = request::pool(service).filter(|other| *other != pool.name() && !publishes)
    {
        let cause = format!("is in pool {}, not in {other}: ask for one or the other", pool.name());
        return refuse(Reason::InvalidRequest, &cause);
    }
    if let Some(spec) = spec {
        if spec.freed {
            let cause = "was just freed, and is reserved until its nodes have let go: wait, for two minutes if one is down";
            return refuse(Reason::AddressReserved, cause);
        }
        return may_share(facts, key, service, address);
    }
    if facts.cache.misnamed.contains(&address) {
        let cure = format!("run `kubectl delete vipassignment {}`", address.name());
        return refuse(
            Reason::AddressReserved,
            &format!("is the name of an assignment for another address: {cure}"),
        );
    }
    let topology = &facts.cache.pools.topology;
    if !pool.usable.contains(address) || (topology.cluster_subnets.contains(address) && !publishes)
    {
        return match (topology.use_of(address), pool.unreachable_addresses()) {
            (None, Some(problem)) if !topology.subnets.contains(address) => Err(problem.clone()),
            (cause, _) => {
                let cause = cause.unwrap_or("is a pool's gateway or a special address");
                refuse(Reason::AddressReserved, &format!("{cause}: ask for another"))
            }
        };
    }
    if let Some(other) = facts.cache.services.by_other_address.get(&address).find(|other| {
        let shares = |other| request::agree_to_share(service, other, address);
        *other != key && !publishes && !facts.cache.our_service(other).is_some_and(shares)
    }) {
        return refuse(
            Reason::AddressTaken,
            &format!("is a cluster IP or an external IP of Service {other}: ask for another"),
        );
    }
    // A Service that has the address from another load balancer comes before one that only asks for
    // it.
    match facts.cache.services.by_published.get(&address).next() {
        Some(other) if !publishes => refuse(
            Reason::AddressTaken,
            &format!("is in the status of Service {other}: ask for another"),
        ),
        _ => Ok(()),
    }
}

/// Whether a Service may share an address with the Services that had it first.
pub fn may_share(
    facts: Facts,
    key: &str,
    service: &Service,
    address: Address,
) -> Result<(), Problem> {
    let Some(spec) = facts.plans.get(address) else { return Ok(()) };
    let is_owner = spec.owners.iter().any(|owner| owner == key);
    // Switching `shareAcrossNamespaces` off does not end the sharing that exists.
    let across_namespaces = is_owner
        || facts
            .cache
            .pools
            .get(&spec.pool)
            .is_some_and(|pool| pool.spec().share_across_namespaces == Some(true));
    for owner in spec.owners.iter().take_while(|owner| *owner != key) {
        let taken = |cure: &str| {
            Err(Reason::AddressTaken
                .because(format!("{address} belongs to Service {owner}: {cure}")))
        };
        let other = match facts.cache.our_service(owner) {
            Some(other) => other,
            None if is_owner => continue,
            None => return taken("wait until it is released, or ask for another"),
        };
        // An owner loses the address only when it removes its own key. So a key can be renamed one
        // Service at a time.
        if !request::agree_to_share(service, if is_owner { service } else { other }, address) {
            return taken("ask for another, or give both the same holdfast.dev/sharing-key");
        }
        if other.metadata.namespace != service.metadata.namespace && !across_namespaces {
            return taken("ask for another, or set shareAcrossNamespaces on the pool");
        }
        if !is_owner && spec.owners.len() >= MOST_OWNERS {
            return taken(&format!(
                "it is shared by {MOST_OWNERS} Services already, so use another sharing key"
            ));
        }
        if let Some(port) = service.ports().find(|port| other.ports().any(|used| used == *port)) {
            return Err(Reason::PortClash.because(format!(
                "port {port} of {address} belongs to Service {owner}: change the port, or the sharing key"
            )));
        }
    }
    Ok(())
}
