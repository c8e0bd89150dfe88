//! What follows from a change to an assignment.

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::Object;
use holdfast_crds::condition::READY;
use holdfast_crds::{Address, Reason, VipAssignment};

use crate::cache::Cache;
use crate::reconcile::context::{Context, POOL_STATUS};
use crate::reconcile::node::STALE_AFTER;
use crate::reconcile::queue::{Key, Priority};

/// When a node gets room for one address, this many of those that have no holder try for it.
const MOST_RETRIED: usize = 8;

pub(super) fn queue(
    cache: &Cache,
    cx: &mut Context,
    address: Address,
    old: Option<&VipAssignment>,
) {
    let Some(new) = cache.stored(address) else {
        if cx.plans.get(address).is_some() {
            cx.queue.push(Key::Address(address), Priority::Urgent);
        }
        return;
    };
    let spec = &new.spec;
    let purpose = spec.purpose.properties();
    if purpose.goes_first {
        cx.queue.first.insert(address);
    } else {
        cx.queue.first.remove(&address);
    }
    if let Some(service) = spec.services().first() {
        cx.queue.set_owner(address, service);
    }
    if purpose.is_borrowed {
        cx.queue.push(Key::Drill, Priority::Low);
    } else {
        note_consequences(cache, cx, old, new);
    }
    if cache.policies.own(address).is_some()
        && old.is_none_or(|old| old.reported_holder() != new.reported_holder())
    {
        cx.queue.push(Key::Policy(address), Priority::First);
    }
    let old = old.map(|old| &old.spec);
    let moved = old.is_some_and(|old| old.holder != spec.holder);
    let new_in_pool = old.is_none_or(|old| old.pool != spec.pool);

    if purpose.owned_by_services {
        let intended_owners =
            cx.plans.get(address).into_iter().flat_map(|intended| &intended.owners);
        cx.queue.push_all(Key::Service, intended_owners.chain(&spec.owners), Priority::Normal);
    }
    if purpose.served_by_host {
        let sharing =
            cx.shared.services_on(address).chain(cache.services.by_requested.get(&address));
        cx.queue.push_all(Key::Service, sharing, Priority::Normal);
    }
    if new_in_pool || !purpose.owned_by_services {
        for spec in old.into_iter().chain([spec]) {
            cx.queue_after(Key::Pool(spec.pool.clone()), POOL_STATUS);
        }
    }
    if purpose.carries_kube_vip_label && (moved || new_in_pool) {
        // Any Node may have a copy of kube-vip's label that has just become stale.
        cx.queue.push_all(Key::Node, cache.nodes.all.keys(), Priority::Normal);
    }
    if spec.owners.is_empty() && !spec.freed {
        // Someone has removed the owners, which get their turn to take the address back before it
        // is freed.
        cx.queue.push(Key::Pool(spec.pool.clone()), Priority::Urgent);
        cx.queue.push(Key::Address(address), Priority::Low);
    } else if new.stand_in().is_some() || spec.successor.is_some() {
        cx.queue.push(Key::Address(address), Priority::Urgent);
    } else {
        cx.queue.push(Key::Address(address), Priority::Normal);
    }

    cx.plans.follow(old, spec, cx.leading, cx.now);
    let loses_label =
        |holder: &String| !spec.is_holder(holder) || spec.freed || spec.settings.unlabelled;
    if let Some(holder) = old.and_then(|old| old.holder.clone()).filter(loses_label) {
        cx.queue_after(Key::Node(holder), STALE_AFTER / 2);
        cx.queue.push_all(Key::Address, cx.plans.unplaced.iter().take(MOST_RETRIED), Priority::Low);
    }
    if moved {
        cx.queue.push_all(Key::Address, &cx.plans.group(address), Priority::Normal);
    }
}

/// Records what a new version of an assignment says about its nodes and its pool.
fn note_consequences(
    cache: &Cache,
    cx: &mut Context,
    old: Option<&VipAssignment>,
    new: &VipAssignment,
) {
    if let Some(node) = &new.spec.holder
        && old.is_none_or(|old| !old.spec.is_holder(node))
    {
        cx.health.gain_address(node, cache.nodes.link_name(node, &new.spec));
    }
    let taken_over =
        old.filter(|old| old.stand_in().is_some_and(|report| new.spec.is_holder(&report.node)));
    if let Some(node) = taken_over.and_then(|old| old.spec.holder.as_ref())
        && !new.spec.is_holder(node)
        && cache.nodes.get(node).is_some()
        && cx.health.lose_address(node, cache.nodes.link_name(node, &new.spec), cx.now)
    {
        cx.queue.push_all(Key::Address, cx.plans.by_node.get(node), Priority::Low);
    }
    // Each Service gets an Event of its own when its condition changes.
    if cx.leading
        && let Some(ready) = new.condition(READY)
        && ready.is(Reason::DuplicateAddress)
        && old.and_then(|old| old.condition(READY)) != Some(ready)
    {
        let uid = new.metadata.uid.as_deref().unwrap_or_default();
        cx.events.record(
            Kind::Assignment.named(new.name()),
            uid,
            true,
            Reason::DuplicateAddress.because(&ready.message),
        );
    }
    if new.is_announced()
        && !new.spec.freed
        && let Some(pool) = cache.pools.listing(new.spec.address)
        && cx.histories.of_mut(pool).served(new.spec.address)
    {
        cx.queue_after(Key::Pool(new.spec.pool.clone()), POOL_STATUS);
    }
}

/// Drops the address's plan, and queues what may now use the address or still carry its label.
pub fn remove_plan(cache: &Cache, cx: &mut Context, address: Address) {
    let Some(spec) = cx.plans.remove(address) else { return };
    cx.queue.forget(address);
    if spec.freed
        && !spec.purpose.properties().is_borrowed
        && let Some(pool) = cache.pools.listing(address)
    {
        cx.histories.of_mut(pool).release(address);
    }
    cx.queue_after(Key::Pool(spec.pool), POOL_STATUS);
    if let Some(fixed) = cache.pools.fixed.get(&address) {
        cx.queue.push(Key::Pool(fixed.pool.clone()), Priority::Urgent);
    }
    if let Some(holder) = spec.holder {
        cx.queue_after(Key::Node(holder), STALE_AFTER / 2);
    }
    cx.wake_waiting_services();
}
