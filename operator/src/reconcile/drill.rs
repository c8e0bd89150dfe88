//! Lends an address to a drill, and takes it back when the drill's Lease is no longer renewed.

use std::time::Duration;

use holdfast_cluster::call::{Call, Kind};
use holdfast_cluster::change::Object;
use holdfast_cluster::view::Lease;
use holdfast_crds::drill::{self, Drill, Request};
use holdfast_crds::pool::Mode;
use holdfast_crds::{Address, Purpose, VipAssignmentSpec};
use serde_json::json;

use super::context::Context;
use super::queue::{Key, Priority};
use crate::cache::Cache;
use crate::cache::pools::Pool;
use crate::ipam;

/// How often a drill checks that no Service needs its address.
const BETWEEN_LOOKS: Duration = Duration::from_millis(500);

/// `services_wait` says that some Service lacks an address because its pool has none left.
pub fn reconcile(cache: &Cache, cx: &mut Context, services_wait: bool) -> Option<Call> {
    let Some((lease, renewed)) = &cache.drill else {
        take_back(cx, None);
        return None;
    };
    let target = Kind::Lease.named(drill::LEASE);
    if *renewed + drill::LIFETIME <= cx.now {
        take_back(cx, None);
        return Some(target.delete_at(lease.version()));
    }
    cx.queue_after(Key::Drill, BETWEEN_LOOKS);
    if lease.metadata.annotations.contains_key(drill::REFUSAL) {
        take_back(cx, None);
        return None;
    }
    let refusal = lend(cache, cx, lease, services_wait).err()?;
    take_back(cx, None);
    Some(target.patch(json!({"metadata": {"annotations": {drill::REFUSAL: refusal}}})))
}

/// Frees the addresses of all drills but this one, and returns the address of this one.
fn take_back(cx: &mut Context, id: Option<&str>) -> Option<Address> {
    let borrowed = cx
        .plans
        .all()
        .filter(|spec| spec.purpose.properties().is_borrowed && !spec.owners.is_empty());
    let is_kept = |spec: &VipAssignmentSpec| {
        spec.settings.drill.as_ref().is_some_and(|drill| Some(drill.id.as_str()) == id)
    };
    let (kept, ended): (Vec<_>, Vec<_>) = borrowed.cloned().partition(is_kept);
    for spec in ended {
        cx.queue.push(Key::Address(spec.address), Priority::Normal);
        cx.plans.intend(VipAssignmentSpec { owners: Vec::new(), ..spec });
    }
    kept.first().map(|spec| spec.address)
}

/// Only a pool with routers or with a link of its own can have an address that is on no node's subnet.
fn may_belong_to(cache: &Cache, pool: &Pool, address: Address) -> bool {
    let spec = pool.spec();
    let has_any_subnet = spec.mode.unwrap_or_default() != Mode::Layer2
        || spec.vlan.is_some()
        || spec.interface.is_some();
    match cache.pools.listing(address) {
        Some(listing) => listing.name() == pool.name(),
        None => has_any_subnet || cache.pools.topology.subnets.contains(address),
    }
}

fn lend(cache: &Cache, cx: &mut Context, lease: &Lease, services_wait: bool) -> Result<(), String> {
    let text = lease.metadata.annotations.get(drill::REQUEST).map_or("", String::as_str);
    let Request { pool: name, family, address } = serde_json::from_str(text).map_err(|error| {
        format!("the request cannot be read ({error}): use the plugin of the operator's release")
    })?;
    let pool = cache.pools.get(&name).ok_or(format!("there is no pool named {name}"))?;
    if pool.frozen || pool.spec().mode == Some(Mode::None) {
        return Err(format!(
            "pool {name} announces no address: see its mode and its Ready condition"
        ));
    }
    if let Some(lent) = take_back(cx, Some(&lease.metadata.uid)) {
        let is_last = cache
            .pools
            .listing(lent)
            .is_some_and(|pool| ipam::least_needed(cx.facts(cache), pool, lent.family()).is_none());
        if ipam::is_wanted(cache, lent) || (services_wait && is_last) {
            return Err(format!(
                "{lent} has been taken back, because a Service or a pool needs it"
            ));
        }
        return Ok(());
    }
    let address = match address {
        None => ipam::least_needed(cx.facts(cache), pool, family).ok_or(format!(
            "pool {name} has no free {family} address: name a free address of its network with --address"
        ))?,
        Some(address) if cx.plans.get(address).is_some() || ipam::is_wanted(cache, address) => {
            return Err(format!("{address} is in use, or a Service asks for it: name another"));
        }
        Some(address) if !may_belong_to(cache, pool, address) => {
return Err(format!("{address} is in another pool, or on none of the nodes' subnets: name another"));
}
Some(address) => match cache.pools.topology.use_of(address) {
            Some(cause) => return Err(format!("{address} {cause}: name another")),
            None => address,
        },
    };
    let mut spec = VipAssignmentSpec::unplaced(address, &name, Purpose::Drill);
    spec.owners.push(drill::OWNER.into());
    spec.settings.drill = Some(Drill { id: lease.metadata.uid.clone(), ..Drill::default() }.into());
    cx.plans.intend(spec);
    cx.queue.push(Key::Address(address), Priority::Normal);
    Ok(())
}

#[cfg(test)]
mod tests {
    use holdfast_cluster::call::Verb;

    use super::*;
    use crate::fixture::{self, Cluster, NOW};

    fn drilling(addresses: &[&str], request: serde_json::Value) -> Cluster {
        let mut cluster = Cluster::new().with_pool("lan", json!({"addresses": addresses}));
        let lease =
            json!({"metadata": {"uid": "1", "annotations": {drill::REQUEST: request.to_string()}}});
        cluster.cache.drill = Some((fixture::read(lease), NOW));
        cluster
    }

    fn lent(cluster: &Cluster) -> Vec<String> {
        cluster
            .cx
            .plans
            .all()
            .filter(|spec| !spec.owners.is_empty())
            .map(|spec| spec.address.to_string())
            .collect()
    }

    #[test]
    fn the_address_that_services_would_get_last_is_lent_or_the_refusal_says_why() {
        for (pool, family, address, outcome) in [
            ("lan", "IPv4", None, Ok("192.0.2.67")),
            ("lan", "IPv4", Some("192.0.2.200"), Ok("192.0.2.200")),
            ("lan", "IPv4", Some("192.0.2.1"), Err("a node's own address")),
            ("lan", "IPv4", Some("192.0.20.9"), Err("none of the nodes' subnets")),
            ("lan", "IPv6", None, Err("no free IPv6 address")),
            ("dmz", "IPv4", None, Err("no pool named dmz")),
        ] {
            let mut cluster = drilling(
                &["192.0.2.64/30"],
                json!({"pool": pool, "family": family, "address": address}),
            );
            let call = reconcile(&cluster.cache, &mut cluster.cx, false);
            assert_eq!(lent(&cluster), Vec::from_iter(outcome));
            if let Err(cause) = outcome {
                assert!(fixture::patch(&call.unwrap()).to_string().contains(cause), "{cause}");
            }
        }
    }

    #[test]
    fn it_is_taken_back_from_a_silent_plugin_and_when_a_service_needs_the_last_address() {
        for (addresses, silence, services_wait, is_kept) in [
            ("192.0.2.64", 9, false, true),
            ("192.0.2.64", 10, false, false),
            ("192.0.2.64", 0, true, false),
            ("192.0.2.64/30", 0, true, true),
        ] {
            let mut cluster = drilling(&[addresses], json!({"pool": "lan", "family": "IPv4"}));
            reconcile(&cluster.cache, &mut cluster.cx, false);
            cluster.cx.now += Duration::from_secs(silence);
            let call = reconcile(&cluster.cache, &mut cluster.cx, services_wait);
            assert_eq!(lent(&cluster).len(), usize::from(is_kept), "{addresses} {silence}");
            assert_eq!(
                call.is_some_and(|call| matches!(call.verb, Verb::Delete { .. })),
                silence == 10
            );
        }
    }
}
