//! A Service's address by DHCP: which pool leases it, who the Service is to the server, and whether
//! an answer can be used.

use holdfast_cluster::view::Service;
use holdfast_crds::dhcp::DhcpClient;
use holdfast_crds::{Address, Family, Mac, Problem, Reason, names};

use super::facts::Facts;
use super::permission::may_use_pool;
use crate::cache::pools::Pool;
use crate::cache::request;
use crate::dhcp::NewLease;

/// The first octets of the MACs that kube-vip makes up.
const KUBE_VIP_MAC_PREFIX: [u8; 3] = [0x00, 0x00, 0x6c];
const LONGEST_LABEL: usize = 63;

/// The pool for a Service that asks for DHCP.
pub fn pool_for<'a>(facts: Facts<'a>, service: &Service) -> Result<&'a Pool, Problem> {
    let named = request::pool(service);
    let mut refusal = Reason::NoPool.because(match named {
        Some(name) => format!("it asks for DHCP, and there is no pool {name:?} with dhcp: give that pool dhcp: {{}}"),
        None => "it asks for DHCP, and no pool has that: apply a VipPool with dhcp: {}, or remove the request".into(),
    });
    for pool in &facts.cache.pools.all {
        if pool.spec().dhcp.is_some() && named.is_none_or(|name| name == pool.name()) {
            match may_use_pool(facts, pool, service) {
                Ok(()) => return Ok(pool),
                Err(problem) => refusal = problem,
            }
        }
    }
    Err(refusal)
}

pub fn hostname(service: &Service) -> String {
    request::hostname(service).unwrap_or_else(|| {
        let name = format!("{}-{}", service.metadata.name, service.metadata.namespace);
        format!("{name:.LONGEST_LABEL$}").trim_end_matches('-').into()
    })
}

fn client(facts: Facts, pool: &Pool, service: &Service) -> DhcpClient {
    let key = service.key();
    let is_anothers = |mac: Mac| {
        let specs = facts.plans.all().filter(|spec| !spec.freed);
        let assigned = specs
            .filter(|spec| !spec.owners.contains(&key))
            .filter_map(|spec| spec.settings.dhcp.as_deref());
        let asking = facts
            .dhcp
            .all()
            .filter(|(other, _)| **other != key)
            .map(|(_, asked)| &asked.request.client);
        assigned.chain(asking).any(|client| client.mac == mac)
    };
    // Whoever may edit a Service can write any MAC there, but not an address in its status.
    let has_address =
        service.published().next().is_some() && !facts.plans.by_service.contains(&key);
    let is_made_up = |mac: &Mac| {
        mac.0.starts_with(&KUBE_VIP_MAC_PREFIX) || mac.0.starts_with(&request::DHCP_MAC_PREFIX)
    };
    let inherited =
        request::kube_vips_client(service).filter(|(mac, _)| has_address || is_made_up(mac));
    let given = inherited
        .or(request::dhcp_mac(service).map(|mac| (mac, None)))
        .filter(|(mac, _)| !is_anothers(*mac));
    let (mac, id) = given.unwrap_or_else(|| {
        // A Service that is created again is the same client, and another cluster's is not.
        let cluster = pool.object.metadata.uid.as_deref().unwrap_or_default();
        let [a, b, c, d, ..] = names::stable_hash(&format!("{key} {cluster}")).to_be_bytes();
        let [first, second] = request::DHCP_MAC_PREFIX;
        (Mac([first, second, a, b, c, d]), None)
    });
    let own_mac = pool.spec().dhcp.is_some_and(|dhcp| dhcp.own_mac == Some(true));
    DhcpClient { mac, id, hostname: hostname(service), own_mac }
}

/// The address in the Service's status, if that was leased: by kube-vip, or by an earlier
/// installation of Holdfast.
pub fn inherited(service: &Service, family: Family) -> Option<Address> {
    let address = service.published().map(Address).find(|address| address.family() == family)?;
    let asks = request::read(service).is_ok_and(|request| request.leased.contains(&family));
    (asks
        || (request::dhcp_mac(service).is_some()
            && request::last_addresses(service).contains(&address)))
    .then_some(address)
}

fn objection(facts: Facts, key: &str, address: Address) -> Option<String> {
    let is_anothers = facts
        .cache
        .services
        .by_published
        .get(&address)
        .chain(facts.cache.services.by_other_address.get(&address))
        .any(|other| other != key);
    let topology = &facts.cache.pools.topology;
    let cause = match topology.use_of(address) {
        _ if !address.is_usable() => "is a special address",
        // kube-vip still has the address of a Service that it serves.
        Some(cause) if !facts.cache.services.by_published.contains(&address) => cause,
        _ if facts.plans.get(address).is_some_and(|spec| spec.freed) => "was just freed",
        _ if is_anothers
            || facts.plans.get(address).is_some()
            || facts.cache.pools.fixed.contains_key(&address) =>
        {
            "is in use in the cluster"
        }
        _ => return None,
    };
    Some(format!(
        "the DHCP server has leased {address}, which {cause}: take that out of the server's range"
    ))
}

/// The Service's lease of one family, and why it has no address yet. There is no problem during the
/// first try.
pub fn take(
    facts: Facts,
    pool: &Pool,
    service: &Service,
    family: Family,
) -> (NewLease, Option<Problem>) {
    let key = service.key();
    let inherited =
        inherited(service, family).filter(|address| objection(facts, &key, *address).is_none());
    let mut lease = NewLease {
        pool: pool.name().into(),
        client: client(facts, pool, service),
        family,
        address: inherited,
        is_held: inherited.is_some(),
    };
    if lease.is_held {
        return (lease, None);
    }
    let Some(asked) = facts.dhcp.get(&key, family) else { return (lease, None) };
    let leased = asked
        .answer(&facts.cache.nodes)
        .and_then(|answer| answer.address)
        .filter(|found| found.family() == family);
    let error = leased
        .map_or_else(|| asked.error(&facts.cache.nodes), |address| objection(facts, &key, address));
    if error.is_none() {
        lease.address = leased;
    }
    (lease, error.map(|error| Reason::NoLease.because(error)))
}

/// The lease that the server has given in place of the one for this address.
pub fn replacement(facts: Facts, key: &str, address: Address) -> Option<NewLease> {
    let stored = facts.cache.stored(address)?;
    let new = stored
        .status
        .as_ref()?
        .lease
        .as_ref()?
        .replacement
        .filter(|new| new.family() == address.family())?;
    let client = *stored.spec.settings.dhcp.clone()?;
    let is_first_owner = stored.spec.owners.first().is_some_and(|owner| owner == key);
    (is_first_owner && objection(facts, key, new).is_none()).then(|| NewLease {
        pool: stored.spec.pool.clone(),
        client,
        family: new.family(),
        address: Some(new),
        is_held: true,
    })
}
