//! Whether a Service may have a particular address.

use holdfast_cluster::view::Service;
use holdfast_crds::assignment::MOST_OWNERS;
use holdfast_crds::{Address, Problem, Reason};

use super::guests;
use crate::cache::pools::Pool;
use crate::cache::{Cache, request};

pub fn may_use_pool(cache: &Cache, pool: &Pool, service: &Service) -> Result<(), Problem> {
    let name = pool.name();
    if pool.frozen {
        Err(Reason::InvalidSelector
            .because(format!("pool {name} has a setting that is not valid: see its Ready condition")))
    } else if !pool.admits(&cache.namespace_labels(service), &service.metadata.labels) {
        Err(Reason::NotAdmitted
            .because(format!("pool {name} does not admit this Service: see its namespaceSelector and serviceSelector")))
    } else {
        Ok(())
    }
}

/// Whether a Service may have an address that it names, in a request or in its status.
pub fn may_take(cache: &Cache, key: &str, service: &Service, address: Address) -> Result<(), Problem> {
    let refuse = |reason: Reason, cause: &str| Err(reason.because(format!("{address} {cause}")));
    let spec = cache.assignments.spec(address);
    if let Some(pool) = guests::host_pool(cache, address) {
        return guests::may_join(cache, pool, service, address);
    }
    if cache.pools.fixed.contains_key(&address) || spec.is_some_and(|spec| !spec.purpose.properties().owned_by_services)
    {
        return refuse(
            Reason::AddressTaken,
            "is a control-plane or egress address: ask for another, or for the control plane's set controlPlane.shareWithServices",
        );
    }
    let Some(pool) = cache.pool_of(address) else {
        return refuse(Reason::OutsidePools, "is in no pool: add it to a VipPool, or ask for another");
    };
    may_use_pool(cache, pool, service)?;
    if cache.pools.topology.own.contains(&address) && (pool.usable.contains(address) || spec.is_some()) {
        guests::spares_node(cache, service, address)?;
    }
    let publishes = service.publishes(address);
    if let Some(other) = request::pool(service).filter(|other| *other != pool.name() && !publishes) {
        let cause = format!("is in pool {}, not in {other}: ask for one or the other", pool.name());
        return refuse(Reason::InvalidRequest, &cause);
    }
    if let Some(spec) = spec {
        if spec.freed {
            let cause =
                "was just freed, and is reserved until its nodes have let go: wait, for two minutes if one is down";
            return refuse(Reason::AddressReserved, cause);
        }
        return may_share(cache, key, service, address);
    }
    if cache.assignments.misnamed.contains(&address) {
        let cure = format!("run `kubectl delete vipassignment {}`", address.name());
        return refuse(Reason::AddressReserved, &format!("is the name of an assignment for another address: {cure}"));
    }
    let topology = &cache.pools.topology;
    if !pool.usable.contains(address) || (topology.cluster_subnets.contains(address) && !publishes) {
        let off_link = pool.unreachable_addresses().filter(|_| !topology.subnets.contains(address));
        return match (topology.use_of(address), off_link) {
            (None, Some(problem)) => Err(problem.clone()),
            (cause, _) => {
                let cause = cause.unwrap_or("is a pool's gateway or a special address");
                refuse(Reason::AddressReserved, &format!("{cause}: ask for another"))
            }
        };
    }
    if let Some(other) = cache.services.by_other_address.get(&address).find(|other| *other != key && !publishes) {
        return refuse(
            Reason::AddressTaken,
            &format!("is a cluster IP or an external IP of Service {other}: ask for another"),
        );
    }
    // A Service that has the address from another load balancer comes before one that only asks for it.
    match cache.services.by_published.get(&address).next() {
        Some(other) if !publishes => {
            refuse(Reason::AddressTaken, &format!("is in the status of Service {other}: ask for another"))
        }
        _ => Ok(()),
    }
}

/// Whether a Service may share an address with the Services that had it first.
pub fn may_share(cache: &Cache, key: &str, service: &Service, address: Address) -> Result<(), Problem> {
    let Some(spec) = cache.assignments.spec(address) else { return Ok(()) };
    let is_owner = spec.owners.iter().any(|owner| owner == key);
    // Switching `shareAcrossNamespaces` off does not end the sharing that exists.
    let across_namespaces =
        is_owner || cache.pools.get(&spec.pool).is_some_and(|pool| pool.spec().share_across_namespaces == Some(true));
    for owner in spec.owners.iter().take_while(|owner| *owner != key) {
        let taken =
            |cure: &str| Err(Reason::AddressTaken.because(format!("{address} belongs to Service {owner}: {cure}")));
        let other = match cache.our_service(owner) {
            Some(other) => other,
            None if is_owner => continue,
            None => return taken("wait until it is released, or ask for another"),
        };
        // An owner loses the address only when it removes its own key. So a key can be renamed one Service at a time.
        if !request::agree_to_share(service, if is_owner { service } else { other }, address) {
            return taken("ask for another, or give both the same holdfast.dev/sharing-key");
        }
        if other.metadata.namespace != service.metadata.namespace && !across_namespaces {
            return taken("ask for another, or set shareAcrossNamespaces on the pool");
        }
        if !is_owner && spec.owners.len() >= MOST_OWNERS {
            return taken(&format!("it is shared by {MOST_OWNERS} Services already, so use another sharing key"));
        }
        if let Some(port) = service.spec.ports.iter().find(|port| other.spec.ports.contains(port)) {
            return Err(Reason::PortClash.because(format!(
                "port {port} of {address} belongs to Service {owner}: change the port, or the sharing key"
            )));
        }
    }
    Ok(())
}
