//! Puts what the watches deliver into the cache, and queues what each change affects. Assignments, pools and
//! CiliumNodes are taken in by modules of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::view::{EndpointSlice, Lease, Node, Plain, Policy, Service, ServiceCidr};
use holdfast_crds::names::{DHCP_MAC, LAST_ADDRESSES};
use holdfast_crds::{Address, BgpPeer, VipNode};

use super::context::{Context, POOL_STATUS};
use super::queue::{Key, Priority};
use super::rebalance;
use crate::cache::nodes::NodeInfo;
use crate::cache::{Cache, policies};

/// Many nodes' sessions come up together, and one status write covers them.
const PEER_STATUS: Duration = Duration::from_millis(200);

/// Whether a change affects which addresses some node may be given.
#[must_use]
pub struct NodesChanged(pub bool);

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
    fn requests(service: &Service) -> impl Iterator<Item = (&String, &String)> {
        service.metadata.annotations.iter().filter(|(key, _)| ![LAST_ADDRESSES, DHCP_MAC].contains(&key.as_str()))
    }
    old.spec != new.spec || !requests(old).eq(requests(new)) || old.published().any(|ip| !new.publishes(Address(ip)))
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
            cx.cache.services.keys().cloned().collect()
        }
        Change::Applied(slice) => endpoints.set(&slice, true, cx.now).into_iter().collect(),
        Change::Deleted(slice) => endpoints.set(&slice, false, cx.now).into_iter().collect(),
    };
    for service in affected {
        if cx.cache.services.get(&service).is_some() {
            wake_addresses_of(cx, &service);
            cx.queue.push(Key::Service(service), Priority::Low);
        }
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
        info.set_node(node, cx.now);
        if info.profile() != before || info.report.as_ref().is_some_and(|report| report.label_error.is_some()) {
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
    if let Change::Applied(report) = &change
        && let Some(known) = cx.cache.nodes.get(report.name()).and_then(|info| info.report_version.as_ref())
        && holdfast_cluster::change::is_older(report.version(), known)
    {
        return NodesChanged(false);
    }
    for (name, report) in change.by_name(cx.cache.nodes.all.keys()) {
        for ((service, _), _) in cx.cache.leases.iter().filter(|(_, asked)| asked.node == name) {
            cx.queue.push(Key::Service(service.clone()), Priority::Normal);
        }
        let info = cx.cache.nodes.entry(&name, cx.now);
        let status = report.as_ref().and_then(|report| report.status.clone());
        if std::mem::replace(&mut info.requests, status.unwrap_or_default()) != info.requests || info.report.is_none() {
            cx.queue.push(Key::Requests(name.clone()), Priority::Low);
        }
        let reports = [info.report.as_ref(), report.as_ref().map(|report| &report.spec)];
        for taken in reports.into_iter().flatten().flat_map(|report| &report.taken_over) {
            cx.queue.push(Key::Node(taken.from.clone()), Priority::Urgent);
        }
        info.report_version = report.as_ref().map(|report| report.version().into());
        let unreachable = |info: &NodeInfo| info.report.as_ref().map(|report| report.unreachable_addresses.clone());
        let before = unreachable(info);
        if info.report.as_ref().map(|old| &old.egress) != report.as_ref().map(|new| &new.spec.egress) {
            for &address in &cx.cache.assignments.selecting {
                cx.queue.push(Key::Address(address), Priority::Low);
            }
        }
        if info.set_report(report.map(|report| report.spec), cx.now) {
            changed = true;
            wake_node(cx, &name);
        }
        if cx.cache.nodes.get(&name).and_then(unreachable) != before {
            for entry in cx.cache.assignments.entries().filter(|entry| entry.spec.standbys.is_empty()) {
                cx.queue.push(Key::Address(entry.spec.address), Priority::Normal);
            }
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

/// Compares the nodes with each other. That is done once for many changes, because it looks at all of them.
pub fn review_nodes(cx: &mut Context) {
    for name in cx.cache.suspicion.review(&mut cx.cache.nodes, cx.now) {
        wake_node(cx, &name);
    }
}

/// Takes the result of looking a DNS name up. Returns whether anything has changed.
pub fn lookup(cx: &mut Context, name: &str, result: Result<BTreeSet<Address>, String>) -> bool {
    let Cache { lookups, assignments, services, .. } = &mut cx.cache;
    let is_in_use = |address| assignments.get(address).is_some() || services.by_published.contains(&address);
    let changed = lookups.record(name, result, is_in_use, cx.now);
    for service in services.by_dns_name.get(name).filter(|_| changed) {
        cx.queue.push(Key::Service(service.clone()), Priority::Normal);
    }
    changed
}

/// Queues everything that names the node, after a change to what it may be given.
fn wake_node(cx: &mut Context, name: &str) {
    for &address in cx.cache.assignments.by_node.get(name) {
        cx.queue.push(Key::Address(address), Priority::Normal);
    }
    for peer in cx.cache.peers.keys() {
        cx.queue.push_at(Key::Peer(peer.clone()), cx.now + PEER_STATUS);
    }
    for pool in cx.cache.spares.keys() {
        cx.queue.push_at(Key::Pool(pool.clone()), cx.now + POOL_STATUS);
    }
    for guest in cx.cache.guests.keys().flat_map(|address| cx.cache.guests.get(address)) {
        cx.queue.push(Key::Service(guest.clone()), Priority::Low);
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
        if let Some(address) = policies::address_named(&name) {
            cx.queue.push(Key::Policy(address), Priority::Normal);
        }
        for address in cx.cache.policies.set(name, policy) {
            cx.queue.push(Key::Address(address), Priority::Normal);
            if let Some(holder) = cx.cache.assignments.spec(address).and_then(|spec| spec.holder.clone()) {
                cx.queue.push(Key::CiliumNode(holder), Priority::Normal);
            }
        }
    }
}
