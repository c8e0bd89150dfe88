//! Puts what the watches deliver into the cache, and queues what each change affects. Assignments and CiliumNodes are
//! taken in by their own reconcilers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::view::{EndpointSlice, Lease, Node, Plain, Policy, Service, ServiceCidr};
use holdfast_crds::{Address, BgpPeer, VipNode, VipPool};

use super::context::{Context, POOL_STATUS};
use super::queue::{Key, Priority};
use super::rebalance;
use crate::cache::past::PoolPast;
use crate::cache::pools::Pools;
use crate::cache::topology::Topology;

/// Many nodes' sessions come up together, and one status write covers them.
const PEER_STATUS: Duration = Duration::from_millis(200);

/// Whether a change affects which addresses some node may be given.
#[must_use]
pub struct NodesChanged(pub bool);

pub fn pools(cx: &mut Context, change: Change<VipPool>) {
    if change.is_outdated(|pool| cx.cache.pools.get(pool.name()).map(|known| &known.object)) {
        return;
    }
    if let Change::Applied(object) = &change {
        let mut pools = cx.cache.pools.all.iter_mut();
        if let Some(pool) =
            pools.find(|pool| pool.object.metadata.uid == object.metadata.uid && pool.object.spec == object.spec)
        {
            // Only its status or its metadata has changed.
            pool.object = object.clone();
            return cx.queue_after(Key::Pool(object.name().into()), POOL_STATUS);
        }
    }
    let (objects, topology) = std::mem::take(&mut cx.cache.pools).into_parts();
    let mut objects: BTreeMap<_, _> = objects.into_iter().map(|pool| (pool.name().to_owned(), Some(pool))).collect();
    objects.extend(change.by_name(objects.keys()));
    set_pools(cx, objects.into_values().flatten().collect(), topology);
    for entry in cx.cache.assignments.entries() {
        cx.queue.push(Key::Address(entry.spec.address), Priority::Low);
    }
    // A Service that does without one of its families may be able to have it now.
    for key in cx.cache.services.keys() {
        if cx
            .cache
            .services
            .get(key)
            .is_some_and(|service| service.spec.ip_families.len() > service.published().count())
        {
            cx.queue.push(Key::Service(key.clone()), Priority::Low);
        }
    }
    cx.queue_after(Key::Rebalance, rebalance::PAUSE);
}

/// Checks the pools again if the addresses that the cluster uses have changed.
pub fn topology(cx: &mut Context) {
    let topology = cx.cache.topology();
    if topology != cx.cache.pools.topology {
        let (objects, _) = std::mem::take(&mut cx.cache.pools).into_parts();
        set_pools(cx, objects, topology);
    }
}

fn set_pools(cx: &mut Context, objects: Vec<VipPool>, topology: Topology) {
    cx.cache.pools = Pools::new(objects, topology);
    let mut old_pasts = std::mem::take(&mut cx.cache.pasts);
    for pool in &cx.cache.pools.all {
        let past = old_pasts.remove(pool.name()).unwrap_or_else(|| {
            let mut past = PoolPast::default();
            past.read_status(&pool.object.status.clone().unwrap_or_default(), cx.now);
            past
        });
        cx.cache.pasts.insert(pool.name().into(), past);
        cx.queue.push(Key::Pool(pool.name().into()), Priority::Urgent);
    }
    cx.wake_waiting_services();
}

pub fn service_cidrs(cx: &mut Context, change: Change<ServiceCidr>) {
    for (name, found) in change.by_name(cx.cache.service_cidrs.keys()) {
        match found {
            Some(found) => cx.cache.service_cidrs.insert(name, found.spec.cidrs),
            None => cx.cache.service_cidrs.remove(&name),
        };
    }
}

pub fn services(cx: &mut Context, change: Change<Service>) {
    if change.is_outdated(|service| cx.cache.services.get(&service.key())) {
        return;
    }
    for (key, service) in change.by_key(Service::key, cx.cache.services.keys().cloned()) {
        let old = cx.cache.services.set(&key, service.filter(|service| service.spec.kind == "LoadBalancer"));
        let Some(old) = old else {
            cx.queue.push(Key::Service(key.clone()), Priority::Low);
            wake_addresses_of(cx, &key);
            continue;
        };
        cx.queue.push(Key::Service(key.clone()), Priority::Normal);
        if cx.cache.services.get(&key).is_some_and(|new| !is_edited(&old, new)) {
            continue;
        }
        for ip in old.published() {
            cx.queue.push(Key::Address(Address(ip)), Priority::Normal);
        }
        // The Services that share an address with it may no longer be allowed to.
        for spec in cx.cache.assignments.by_service.get(&key).filter_map(|address| cx.cache.assignments.spec(*address))
        {
            for owner in &spec.owners {
                cx.queue.push(Key::Service(owner.clone()), Priority::Normal);
            }
        }
        cx.wake_waiting_services();
        wake_addresses_of(cx, &key);
    }
}

/// Whether the Service asks for something else, or has lost an address from its status.
fn is_edited(old: &Service, new: &Service) -> bool {
    old.spec != new.spec
        || old.metadata.annotations != new.metadata.annotations
        || old.published().any(|ip| !new.publishes(Address(ip)))
}

fn wake_addresses_of(cx: &mut Context, service: &str) {
    for &address in cx.cache.assignments.by_service.get(service) {
        cx.queue.push(Key::Address(address), Priority::Normal);
    }
}

/// `covered` has the names of the Services whose slices the watch covers. Absent: all of them.
pub fn endpoint_slices(cx: &mut Context, change: Change<EndpointSlice>, covered: Option<BTreeSet<String>>) {
    let endpoints = &mut cx.cache.endpoints;
    let affected: Vec<String> = match change {
        Change::Listed(slices) => {
            endpoints.restart(covered);
            for slice in &slices {
                endpoints.set(slice, true, cx.now);
            }
            let local = &cx.cache.services.local;
            local.keys().flat_map(|name| local.get(name)).cloned().collect()
        }
        Change::Applied(slice) => endpoints.set(&slice, true, cx.now).into_iter().collect(),
        Change::Deleted(slice) => endpoints.set(&slice, false, cx.now).into_iter().collect(),
    };
    for service in affected {
        wake_addresses_of(cx, &service);
    }
}

pub fn nodes(cx: &mut Context, change: Change<Node>) -> NodesChanged {
    let mut changed = false;
    if change.is_outdated(|node| cx.cache.nodes.get(node.name())?.node.as_ref()) {
        return NodesChanged(false);
    }
    for (name, node) in change.by_name(cx.cache.nodes.all.keys()) {
        let info = cx.cache.nodes.entry(&name, cx.now);
        let before = info.profile();
        info.node = node;
        if info.profile() != before {
            changed = true;
            wake_node(cx, &name);
            // A Service's condition says whether its holder has the exclusion label.
            let specs =
                cx.cache.assignments.by_node.get(&name).filter_map(|address| cx.cache.assignments.spec(*address));
            for service in specs.filter(|spec| spec.is_holder(&name)).flat_map(|spec| spec.services()) {
                cx.queue.push(Key::Service(service.clone()), Priority::Low);
            }
        }
        cx.queue.push(Key::CiliumNode(name.clone()), Priority::Urgent);
        cx.queue.push(Key::Node(name), Priority::Normal);
    }
    NodesChanged(changed)
}

pub fn reports(cx: &mut Context, change: Change<VipNode>) -> NodesChanged {
    let mut changed = false;
    for (name, report) in change.by_name(cx.cache.nodes.all.keys()) {
        let info = cx.cache.nodes.entry(&name, cx.now);
        info.report_version = report.as_ref().map(|report| report.version().into());
        if info.set_report(report.map(|report| report.spec), cx.now) {
            changed = true;
            wake_node(cx, &name);
        }
    }
    NodesChanged(changed)
}

/// Takes the agents' part of an event on the watch of Leases, which may be empty.
pub fn agent_leases(cx: &mut Context, leases: BTreeMap<String, Option<Lease>>, listed: bool) -> NodesChanged {
    let nodes = &mut cx.cache.nodes;
    let mut changed = BTreeSet::new();
    for (name, lease) in leases {
        changed.extend(match lease {
            Some(lease) => nodes.observe_lease(&lease, listed, cx.calendar, cx.now),
            None => nodes.remove_lease(&name),
        });
    }
    changed.extend(nodes.age(cx.now, cx.safeguards.has(Safeguard::LeaseContact)));
    for name in &changed {
        wake_node(cx, name);
    }
    NodesChanged(!changed.is_empty())
}

/// Queues everything that names the node, after a change to what it may be given.
fn wake_node(cx: &mut Context, name: &str) {
    for &address in cx.cache.assignments.by_node.get(name) {
        cx.queue.push(Key::Address(address), Priority::Normal);
    }
    for peer in cx.cache.peers.keys() {
        cx.queue.push_at(Key::Peer(peer.clone()), cx.now + PEER_STATUS);
    }
    cx.queue.push(Key::Node(name.into()), Priority::Normal);
    cx.queue_after(Key::Rebalance, rebalance::PAUSE);
}

pub fn namespaces(cx: &mut Context, change: Change<Plain>) {
    for (name, namespace) in change.by_name(cx.cache.namespaces.keys()) {
        match namespace {
            Some(namespace) => cx.cache.namespaces.insert(name, namespace.metadata.labels),
            None => cx.cache.namespaces.remove(&name),
        };
    }
    cx.wake_waiting_services();
}

pub fn peers(cx: &mut Context, change: Change<BgpPeer>) {
    if change.is_outdated(|peer| cx.cache.peers.get(peer.name())) {
        return;
    }
    for (name, peer) in change.by_name(cx.cache.peers.keys()) {
        match peer {
            Some(peer) => cx.cache.peers.insert(name.clone(), peer),
            None => cx.cache.peers.remove(&name),
        };
        cx.queue.push(Key::Peer(name), Priority::Normal);
    }
}

pub fn policies(cx: &mut Context, change: Change<Policy>) {
    cx.wake_waiting_services();
    for (name, policy) in change.by_name(cx.cache.policies.all.keys()) {
        for address in cx.cache.policies.set(name, policy) {
            cx.queue.push(Key::Address(address), Priority::Normal);
            if let Some(holder) = cx.cache.assignments.spec(address).and_then(|spec| spec.holder.clone()) {
                cx.queue.push(Key::CiliumNode(holder), Priority::Normal);
            }
        }
    }
}
