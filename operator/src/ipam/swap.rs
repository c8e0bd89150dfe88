//! Services that each ask for the next one's address. None would give its own up first.

use holdfast_crds::{Address, Family, Reason};

use super::facts::Facts;
use super::permission::may_take;
use super::wanted;
use crate::cache::request;

const LONGEST_RING: usize = 64;

/// A Service's part in a swap.
pub struct Exchange {
    pub service: String,
    pub gives: Address,
    pub gets: Address,
}

/// The swap that this Service is part of, if all who are in it may have what they ask for.
pub fn ring(facts: Facts, key: &str, family: Family) -> Option<Vec<Exchange>> {
    let mut ring = Vec::new();
    let mut next = key;
    while ring.len() < LONGEST_RING {
        let service = facts.cache.our_service(next)?;
        let mut owned = facts.plans.by_service.get(next).copied();
        let gives = owned.find(|address| address.family() == family)?;
        let request = request::read(service).ok()?;
        let gets = wanted(facts, next, service, &request, family, &[gives]).ok()??;
        let spec = facts.plans.get(gets).filter(|_| gets != gives)?;
        let [owner] = spec.services() else { return None };
        let refusal = may_take(facts, next, service, gets).err()?.reason;
        // A lease belongs to its Service's MAC, and a node's own address has other refusals.
        if !matches!(refusal, Reason::AddressTaken | Reason::PortClash)
            || spec.settings.dhcp.is_some()
            || facts.cache.pools.topology.own.contains(&gets)
        {
            return None;
        }
        ring.push(Exchange { service: next.into(), gives, gets });
        if owner == key {
            return Some(ring);
        }
        next = owner;
    }
    None
}
