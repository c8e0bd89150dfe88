//! A Service's `externalIPs`, which is where some Gateway controllers put the addresses that a
//! Gateway asks for.

use holdfast_cluster::view::Service;
use holdfast_crds::{Address, Family, Problem, Reason, names};

use super::facts::Facts;
use super::permission::may_take;
use crate::cache::request::{self, external_ips};

/// The external IP that counts as the Service's request. One in no pool is left to whoever routes
/// it. Only a Gateway's Service waits for one, or gives up another address for it.
pub fn address(
    facts: Facts,
    key: &str,
    service: &Service,
    family: Family,
    owned: &[Address],
) -> Option<Address> {
    let of_family = || external_ips(service).filter(|address| address.family() == family);
    let had = |address: &Address| {
        (service.publishes(*address) || request::last_addresses(service).contains(address))
            && is_offered(facts, *address)
    };
    let is_present =
        |address: &Address| owned.contains(address) || (owned.is_empty() && had(address));
    if let Some(address) = of_family().find(is_present) {
        return Some(address);
    }
    let mut offered = of_family().filter(|address| is_offered(facts, *address));
    if request::is_for_gateway(service) {
        return offered.next();
    }
    let has_address = !owned.is_empty()
        || service.published().any(|ip| Family::of(ip) == family)
        || request::last_addresses(service).iter().any(|address| address.family() == family);
    let is_available = |address: &Address| match may_take(facts, key, service, *address) {
        Ok(()) => true,
        Err(problem) => {
            problem.reason == Reason::AddressReserved
                && facts.plans.get(*address).is_some_and(|spec| spec.freed)
        }
    };
    offered.find(|address| !has_address && is_available(address))
}

fn is_offered(facts: Facts, address: Address) -> bool {
    facts.cache.pools.fixed.contains_key(&address)
        || (facts.pool_of(address).is_some() && !facts.cache.pools.topology.own.contains(&address))
}

/// Says why Holdfast does not announce one of the Service's external IPs, where its owner may
/// expect that.
pub fn unserved(facts: Facts, key: &str, service: &Service, served: &[Address]) -> Option<Problem> {
    let is_expected =
        |address: &Address| request::is_for_gateway(service) || is_offered(facts, *address);
    let address = external_ips(service).filter(is_expected).find(|ip| !served.contains(ip))?;
    let family = address.family();
    let Problem { reason, message, .. } = if !request::families(service).contains(&family) {
        Reason::InvalidRequest
            .because(format!("the Service has no {family}: change its ipFamilies"))
    } else if let Err(problem) = may_take(facts, key, service, address) {
        problem
    } else {
        Reason::InvalidRequest.because(format!(
            "the Service has another {family} address, and gets only one: to change it, name this one in {}",
            names::ADDRESSES
        ))
    };
    Some(reason.because(format!("the external IP {address} is not announced, because {message}")))
}
