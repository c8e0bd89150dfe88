//! Puts assignments from the watch into the cache, and queues what each change affects.

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::{Change, Object};
use holdfast_crds::condition::READY;
use holdfast_crds::{Address, Reason, VipAssignment, VipAssignmentSpec};

use crate::reconcile::context::{Context, POOL_STATUS};
use crate::reconcile::node::STALE_AFTER;
use crate::reconcile::queue::{Key, Priority};

/// When a node gets room for one address, this many of those that have no holder try for it.
const MOST_RETRIED: usize = 8;

pub enum Observed {
    MovedByOtherReplica,
    /// The assignment has been deleted, and is not to be created again.
    Gone,
    Other,
}

/// A change as addresses, each with its assignment or with none if that is gone. An assignment that is not named after
/// its address is left out, because only the name keeps an address from being given out twice.
pub fn updates(cx: &mut Context, change: Change<VipAssignment>) -> Vec<(Address, Option<VipAssignment>)> {
    if change.is_outdated(|assignment| cx.cache.assignments.stored(assignment.spec.address)) {
        return Vec::new();
    }
    let cache = &cx.cache;
    let known =
        cache.assignments.entries().filter(|entry| entry.stored.is_some()).map(|entry| entry.spec.address.name());
    let known = known.chain(cache.assignments.misnamed.iter().map(|address| address.name()));
    let mut updates = Vec::new();
    for (name, assignment) in change.by_key(|assignment| assignment.name().to_owned(), known) {
        let Some(address) = Address::from_name(&name) else { continue };
        if assignment.as_ref().is_some_and(|assignment| assignment.spec.address != address) {
            cx.cache.assignments.misnamed.insert(address);
        } else if cx.cache.assignments.misnamed.remove(&address) && assignment.is_none() {
            cx.wake_waiting_services();
        } else {
            updates.push((address, assignment));
        }
    }
    updates
}

pub fn observe(
    cx: &mut Context,
    address: Address,
    assignment: Option<VipAssignment>,
    owners_sent: Option<&Vec<String>>,
) -> Observed {
    match assignment {
        Some(assignment) => store(cx, assignment, owners_sent),
        None => lose(cx, address),
    }
}

fn store(cx: &mut Context, assignment: VipAssignment, owners_sent: Option<&Vec<String>>) -> Observed {
    let mut spec = assignment.spec.clone();
    let (address, purpose) = (spec.address, spec.purpose.properties());
    cx.cache.assignments.lost.remove(&address);
    if purpose.goes_first {
        cx.queue.first.insert(address);
    } else {
        cx.queue.first.remove(&address);
    }
    let intended = cx.cache.assignments.spec(address);
    let old = cx.cache.assignments.stored(address);
    // The version alone does not tell: after a restore of etcd, a different write can get the same one.
    if old
        .is_some_and(|old| old.version() == assignment.version() && old.spec == spec && old.status == assignment.status)
    {
        return Observed::Other;
    }
    let old = old.map(|old| &old.spec);
    let intended_owners = intended.map(|intended| intended.owners.clone()).unwrap_or_default();
    let owners_are_ours = old.map(|old| &old.owners) == Some(&spec.owners) || owners_sent == Some(&spec.owners);
    let moved = old.is_some_and(|old| old.holder != spec.holder);
    let moved_by_other = moved && intended.is_some_and(|intended| intended.holder != spec.holder);
    let loses_label = |holder: &String| !spec.is_holder(holder) || spec.freed || spec.settings.unlabelled;
    let old_holder = old.and_then(|old| old.holder.clone()).filter(loses_label);
    let old_pool = old.map(|old| old.pool.clone());
    let new_in_pool = old_pool.as_ref() != Some(&spec.pool);

    note_consequences(cx, &assignment);
    if purpose.owned_by_services {
        for owner in intended_owners.iter().chain(&spec.owners) {
            cx.queue.push(Key::Service(owner.clone()), Priority::Normal);
        }
    }
    if purpose.served_by_host {
        let services = &cx.cache.services;
        for guest in cx.cache.guests.get(&address).chain(services.by_requested.get(&address)) {
            cx.queue.push(Key::Service(guest.clone()), Priority::Normal);
        }
    }
    if new_in_pool || !purpose.owned_by_services {
        for pool in old_pool.into_iter().chain([spec.pool.clone()]) {
            cx.queue_after(Key::Pool(pool), POOL_STATUS);
        }
    }
    if purpose.carries_kube_vip_label && (moved || new_in_pool) {
        // Any Node may have a copy of kube-vip's label that has just become stale.
        for node in cx.cache.nodes.all.keys() {
            cx.queue.push(Key::Node(node.clone()), Priority::Normal);
        }
    }
    if spec.owners.is_empty() && !spec.freed {
        // Someone has removed its owners. They get their turn to take it back before it is freed.
        cx.queue.push(Key::Pool(spec.pool.clone()), Priority::Urgent);
        cx.queue.push(Key::Address(address), Priority::Low);
    } else if assignment.stand_in().is_some() || spec.successor.is_some() {
        cx.queue.push(Key::Address(address), Priority::Urgent);
    } else {
        cx.queue.push(Key::Address(address), Priority::Normal);
    }

    // Owners that the leader has decided on and not written yet are kept, unless someone else has edited the owners.
    if cx.leading && owners_are_ours && !spec.freed {
        spec.owners = intended_owners;
    }
    cx.cache.assignments.intend(spec);
    cx.cache.assignments.store(address, Some(assignment), cx.now);

    if let Some(holder) = old_holder {
        cx.queue_after(Key::Node(holder), STALE_AFTER / 2);
        for &unplaced in cx.cache.assignments.unplaced.iter().take(MOST_RETRIED) {
            cx.queue.push(Key::Address(unplaced), Priority::Low);
        }
    }
    if moved {
        for other in cx.cache.assignments.group(address) {
            cx.queue.push(Key::Address(other), Priority::Normal);
        }
    }
    if moved_by_other { Observed::MovedByOtherReplica } else { Observed::Other }
}

/// Records what a new version of an assignment says about its nodes and its pool. The cache still has the old version.
fn note_consequences(cx: &mut Context, new: &VipAssignment) {
    let address = new.spec.address;
    let old = cx.cache.assignments.stored(address);
    let failed = old.filter(|old| old.stand_in().is_some_and(|report| new.spec.is_holder(&report.node)));
    let failed = failed.and_then(|old| old.spec.holder.clone()).filter(|node| !new.spec.is_holder(node));
    let gained = new.spec.holder.as_ref().filter(|node| old.is_none_or(|old| !old.spec.is_holder(node)));
    let duplicate = new.condition(READY).filter(|ready| ready.is(Reason::DuplicateAddress));
    let duplicate = duplicate.filter(|ready| old.and_then(|old| old.condition(READY)) != Some(ready));

    if let Some(info) = gained.and_then(|node| cx.cache.nodes.all.get_mut(node)) {
        info.flaps.gain_address();
    }
    if let Some(node) = failed
        && cx.cache.nodes.entry(&node, cx.now).flaps.lose_address(cx.now)
    {
        for &address in cx.cache.assignments.by_node.get(&node) {
            cx.queue.push(Key::Address(address), Priority::Low);
        }
    }
    // Each Service gets an Event of its own when its condition changes.
    if let Some(ready) = duplicate.filter(|_| cx.leading) {
        let (target, uid) = (Kind::Assignment.named(new.name()), new.metadata.uid.as_deref().unwrap_or_default());
        cx.events.record(target, uid, true, Reason::DuplicateAddress.because(&ready.message));
    }
    if new.is_announced() && !new.spec.freed && cx.cache.past_of(address).is_some_and(|past| past.served(address)) {
        cx.queue_after(Key::Pool(new.spec.pool.clone()), POOL_STATUS);
    }
}

fn lose(cx: &mut Context, address: Address) -> Observed {
    let Some(entry) = cx.cache.assignments.get(address).filter(|entry| entry.stored.is_some()) else {
        return Observed::Other;
    };
    let spec = entry.spec.clone();
    if spec.freed {
        return Observed::Gone;
    }
    if cx.leading && (spec.purpose.properties().owned_by_services || cx.cache.pools.fixed.contains_key(&address)) {
        // Someone has deleted an assignment that is in use. It is created again as it was.
        cx.cache.assignments.intend(VipAssignmentSpec { successor: None, ..spec });
        cx.cache.assignments.store(address, None, cx.now);
        cx.queue.push(Key::Address(address), Priority::Urgent);
        return Observed::Other;
    }
    if let Some(holder) = spec.holder {
        cx.cache.assignments.lost.insert(address, holder);
    }
    Observed::Gone
}

/// Takes the address out of the cache, and queues what may now use it or still carry its label.
pub fn remove(cx: &mut Context, address: Address) {
    let Some(entry) = cx.cache.assignments.remove(address) else { return };
    cx.queue.first.remove(&address);
    if let Some(past) = cx.cache.past_of(address).filter(|_| entry.spec.freed) {
        past.release(address);
    }
    cx.queue_after(Key::Pool(entry.spec.pool), POOL_STATUS);
    if let Some(fixed) = cx.cache.pools.fixed.get(&address) {
        cx.queue.push(Key::Pool(fixed.pool.clone()), Priority::Urgent);
    }
    if let Some(holder) = entry.spec.holder {
        cx.queue_after(Key::Node(holder), STALE_AFTER / 2);
    }
    cx.wake_waiting_services();
}
