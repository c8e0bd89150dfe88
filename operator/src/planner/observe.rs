//! Taking in what the watches deliver, and working out what each change wakes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_cluster::call::Kind;
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::view::{EndpointSlice, Lease, Node, Plain, Policy, Service};
use holdfast_crds::names::LEADER_LEASE;
use holdfast_crds::{Address, BgpPeer, Purpose, VipAssignment, VipAssignmentSpec, VipNode, VipNodeSpec, VipPool};

use super::policy::addresses_of;
use super::pool_care::REBALANCE_PAUSE;
use super::pools::{Pools, Terrain};
use super::queue::{Key, Priority};
use super::{Planner, fence};

/// A pool's counts change with every Service, so they are written this seldom.
pub const POOL_STATUS: Duration = Duration::from_secs(1);
const WAITING: Duration = Duration::from_millis(20);

pub enum Input {
    Pools(Change<VipPool>),
    Assignments(Change<VipAssignment>),
    Reports(Change<VipNode>),
    Peers(Change<BgpPeer>),
    Nodes(Change<Node>),
    Namespaces(Change<Plain>),
    Services(Change<Service>),
    Leases(Change<Lease>),
    /// With the names of the Services that the watch covers. Absent: all of them.
    Slices(Change<EndpointSlice>, Option<BTreeSet<String>>),
    CiliumNodes(Change<Plain>),
    Policies(Change<Policy>),
    Servers(Vec<SocketAddr>),
}

/// A change as a list of keys, each with its object or with none if it is gone.
fn updates<T, K: Ord>(
    change: Change<T>,
    key: impl Fn(&T) -> K,
    known: impl Iterator<Item = K>,
) -> BTreeMap<K, Option<T>> {
    match change {
        Change::Listed(objects) => {
            known.map(|key| (key, None)).chain(objects.into_iter().map(|object| (key(&object), Some(object)))).collect()
        }
        Change::Applied(object) => [(key(&object), Some(object))].into(),
        Change::Deleted(object) => [(key(&object), None)].into(),
    }
}

fn name<T: Object>(object: &T) -> String {
    object.name().into()
}

/// A reply can overtake the watch. A list is always believed, because a restored etcd takes versions back.
fn is_outdated<'a, T: Object>(change: &Change<T>, known: impl FnOnce(&T) -> Option<&'a T>) -> bool {
    let (Change::Applied(object) | Change::Deleted(object)) = change else { return false };
    known(object).is_some_and(|known| object.is_older_than(known))
}

impl Planner {
    pub fn observe(&mut self, input: Input) {
        let kind = match input {
            Input::Pools(change) => self.observe_pools(change),
            Input::Assignments(change) => self.observe_assignments(change),
            Input::Reports(change) => self.observe_reports(change),
            Input::Peers(change) => self.observe_peers(change),
            Input::Nodes(change) => self.observe_nodes(change),
            Input::Namespaces(change) => self.observe_namespaces(change),
            Input::Services(change) => self.observe_services(change),
            Input::Leases(change) => self.observe_leases(change),
            Input::Slices(change, covered) => return self.observe_slices(change, covered),
            Input::CiliumNodes(change) => return self.observe_cilium_nodes(change),
            Input::Policies(change) => self.observe_policies(change),
            Input::Servers(servers) => {
                if !servers.is_empty() && self.servers != servers {
                    self.servers = servers;
                    self.wake_needy();
                }
                Kind::EndpointSlice
            }
        };
        // A watch's first delivery is its list.
        self.unlisted.remove(&kind);
    }

    pub(super) fn wake_waiting(&mut self) {
        if !self.waiting.is_empty() {
            self.queue.push_at(Key::Waiting, self.now + WAITING);
        }
    }

    fn wake_needy(&mut self) {
        self.needy.iter().for_each(|address| self.queue.push(Key::Address(*address), Priority::Low));
    }

    fn wake_service(&mut self, key: &str) {
        for address in self.book.by_service.get(key) {
            self.queue.push(Key::Address(*address), Priority::Normal);
        }
    }

    /// Something has changed that decides what a node may be given.
    fn wake_node(&mut self, node: &str) {
        self.book.by_node.get(node).for_each(|address| self.queue.push(Key::Address(*address), Priority::Normal));
        self.peers.keys().for_each(|peer| self.queue.push_at(Key::Peer(peer.clone()), self.now + POOL_STATUS / 5));
        self.queue.push(Key::Node(node.into()), Priority::Normal);
        self.queue.push_at(Key::Rebalance, self.now + REBALANCE_PAUSE);
        self.fleet_changed = true;
    }

    /// Done once for many changes to nodes, before the next decision.
    pub(super) fn absorb_fleet_changes(&mut self) {
        if std::mem::take(&mut self.fleet_changed) {
            self.wake_needy();
            let terrain = Terrain::of(&self.fleet);
            if terrain != self.pools.terrain {
                let objects = std::mem::take(&mut self.pools.all).into_iter().map(|pool| pool.object).collect();
                self.set_pools(objects, terrain);
            }
        }
    }

    fn set_pools(&mut self, objects: Vec<VipPool>, terrain: Terrain) {
        self.pools = Pools::new(objects, terrain);
        self.pools.all.iter().for_each(|pool| self.queue.push(Key::Pool(pool.name().into()), Priority::Urgent));
        self.wake_waiting();
    }

    fn observe_pools(&mut self, change: Change<VipPool>) -> Kind {
        if is_outdated(&change, |pool| self.pools.get(pool.name()).map(|known| &known.object)) {
            return Kind::Pool;
        }
        if let Change::Applied(object) = &change
            && let Some(pool) = self
                .pools
                .all
                .iter_mut()
                .find(|pool| pool.object.metadata.uid == object.metadata.uid && pool.object.spec == object.spec)
        {
            pool.object = object.clone();
            self.queue.push_at(Key::Pool(name(object)), self.now + POOL_STATUS);
            return Kind::Pool;
        }
        let Pools { all, terrain, .. } = std::mem::take(&mut self.pools);
        let mut objects: BTreeMap<_, _> = all.into_iter().map(|pool| (name(&pool.object), Some(pool.object))).collect();
        objects.extend(updates(change, name, objects.keys().cloned()));
        self.set_pools(objects.into_values().flatten().collect(), terrain);
        self.book.entries().for_each(|entry| self.queue.push(Key::Address(entry.spec.address), Priority::Low));
        // A Service that does without one family may be able to have it now.
        let partial = |key: &&String| {
            self.services.get(key).is_some_and(|service| service.spec.ip_families.len() > service.published().count())
        };
        self.services.keys().filter(partial).for_each(|key| self.queue.push(Key::Service(key.clone()), Priority::Low));
        self.queue.push_at(Key::Rebalance, self.now + REBALANCE_PAUSE);
        Kind::Pool
    }

    fn observe_assignments(&mut self, change: Change<VipAssignment>) -> Kind {
        if !is_outdated(&change, |assignment| self.book.stored(assignment.spec.address)) {
            let known =
                self.book.entries().filter(|entry| entry.stored.is_some()).map(|entry| entry.spec.address.name());
            for (name, assignment) in updates(change, name, known) {
                // Only an assignment that is named after its address is the only one for that address.
                match (Address::from_name(&name), assignment) {
                    (Some(address), Some(assignment)) if assignment.spec.address == address => {
                        self.store_assignment(assignment)
                    }
                    (Some(address), None) => self.lose_assignment(address),
                    _ => {}
                }
            }
        }
        Kind::Assignment
    }

    fn store_assignment(&mut self, assignment: VipAssignment) {
        let (address, mut spec) = (assignment.spec.address, assignment.spec.clone());
        self.lost.remove(&address);
        if spec.purpose.goes_first() {
            self.queue.first.insert(address);
        } else {
            self.queue.first.remove(&address);
        }
        let entry = self.book.get(address);
        let old = entry.and_then(|entry| entry.stored.as_ref());
        if old.is_some_and(|old| old.version() == assignment.version()) {
            return;
        }
        let meant = entry.map(|entry| entry.spec.owners.clone()).unwrap_or_default();
        let ours = old
            .map(|old| &old.spec.owners)
            .into_iter()
            .chain(self.owners_sent.get(&address))
            .any(|owners| *owners == spec.owners);
        let urgent = assignment.stand_in().is_some() || spec.successor.is_some();
        let old_holder = old
            .and_then(|old| old.spec.holder.clone())
            .filter(|holder| !spec.is_holder(holder) || spec.freed || spec.settings.unlabelled);
        let moved = old.is_some_and(|old| old.spec.holder != spec.holder);
        if moved && entry.is_some_and(|entry| entry.spec.holder != spec.holder) {
            self.others_wrote = self.now;
        }
        let (new_here, old_pool) =
            (old.is_none_or(|old| old.spec.pool != spec.pool), old.map(|old| old.spec.pool.clone()));
        if spec.purpose == Purpose::Service {
            meant
                .iter()
                .chain(&spec.owners)
                .for_each(|owner| self.queue.push(Key::Service(owner.clone()), Priority::Normal));
        }
        if new_here || spec.purpose != Purpose::Service {
            old_pool
                .into_iter()
                .chain([spec.pool.clone()])
                .for_each(|pool| self.queue.push_at(Key::Pool(pool), self.now + POOL_STATUS));
        }
        if spec.purpose == Purpose::ControlPlane && (moved || new_here) {
            // Copies of kube-vip's label have become stale.
            self.fleet.members.keys().for_each(|node| self.queue.push(Key::Node(node.clone()), Priority::Normal));
        }
        if spec.owners.is_empty() && !spec.freed {
            // Someone has edited it. Its owners take it back before it is freed.
            self.queue.push(Key::Pool(spec.pool.clone()), Priority::Urgent);
            self.queue.push(Key::Address(address), Priority::Low);
        } else {
            self.queue.push(Key::Address(address), if urgent { Priority::Urgent } else { Priority::Normal });
        }
        if self.leading && ours && !spec.freed {
            spec.owners = meant;
        }
        self.book.plan(spec);
        self.book.store(address, Some(assignment));
        if let Some(holder) = old_holder {
            if let Some(notes) = self.book.notes(address).filter(|_| moved) {
                notes.moved = Some((holder.clone(), self.now));
            }
            self.queue.push_at(Key::Node(holder), self.now + fence::STALE_AFTER / 2);
            self.wake_full();
        }
        if moved {
            self.book
                .group(address)
                .into_iter()
                .for_each(|sibling| self.queue.push(Key::Address(sibling), Priority::Normal));
        }
    }

    /// A node has room again.
    fn wake_full(&mut self) {
        let unplaced = self.book.unplaced.iter().take(8);
        unplaced.for_each(|address| self.queue.push(Key::Address(*address), Priority::Low));
    }

    fn lose_assignment(&mut self, address: Address) {
        let Some(entry) = self.book.get(address).filter(|entry| entry.stored.is_some()) else { return };
        let spec = &entry.spec;
        if self.leading && !spec.freed && (spec.purpose == Purpose::Service || self.pools.fixed.contains_key(&address))
        {
            // Someone has deleted an assignment that is in use. It comes back as it was.
            self.book.plan(VipAssignmentSpec { successor: None, ..spec.clone() });
            self.book.store(address, None);
            self.queue.push(Key::Address(address), Priority::Urgent);
        } else {
            self.lost.extend(spec.holder.clone().filter(|_| !spec.freed).map(|holder| (address, holder)));
            self.forget_address(address);
        }
    }

    pub(super) fn forget_address(&mut self, address: Address) {
        let Some(entry) = self.book.remove(address) else { return };
        self.needy.remove(&address);
        self.queue.first.remove(&address);
        self.owners_sent.remove(&address);
        self.queue.push_at(Key::Pool(entry.spec.pool), self.now + POOL_STATUS);
        self.pools
            .fixed
            .get(&address)
            .into_iter()
            .for_each(|fixed| self.queue.push(Key::Pool(fixed.pool.clone()), Priority::Urgent));
        entry
            .spec
            .holder
            .into_iter()
            .for_each(|holder| self.queue.push_at(Key::Node(holder), self.now + fence::STALE_AFTER / 2));
        self.wake_waiting();
    }

    fn observe_services(&mut self, change: Change<Service>) -> Kind {
        if is_outdated(&change, |service| self.services.get(&service.key())) {
            return Kind::Service;
        }
        for (key, service) in updates(change, Service::key, self.services.keys().cloned()) {
            let old = self.services.set(&key, service.filter(|service| service.spec.kind == "LoadBalancer"));
            let new = self.services.get(&key);
            let same = |old: &Service, new: &Service| {
                old.spec == new.spec && old.metadata.annotations == new.metadata.annotations
            };
            let edited = old.as_ref().is_some_and(|old| {
                new.is_none_or(|new| {
                    !same(old, new) || old.published().any(|ip| !new.published().any(|kept| kept == ip))
                })
            });
            self.queue.push(Key::Service(key.clone()), if old.is_none() { Priority::Low } else { Priority::Normal });
            if edited {
                old.iter()
                    .flat_map(Service::published)
                    .for_each(|ip| self.queue.push(Key::Address(Address(ip)), Priority::Normal));
                // Those that share with it may no longer get on with it.
                let sharers = self
                    .book
                    .by_service
                    .get(&key)
                    .filter_map(|address| self.book.get(*address))
                    .flat_map(|entry| &entry.spec.owners);
                sharers.for_each(|sharer| self.queue.push(Key::Service(sharer.clone()), Priority::Normal));
                self.wake_waiting();
            }
            if edited || old.is_none() {
                self.wake_service(&key);
            }
        }
        Kind::Service
    }

    fn observe_slices(&mut self, change: Change<EndpointSlice>, covered: Option<BTreeSet<String>>) {
        let woken: Vec<_> = match change {
            Change::Listed(slices) => {
                self.endpoints.restart(covered);
                slices.iter().for_each(|slice| drop(self.endpoints.set(slice, true, self.now)));
                self.services.local.keys().flat_map(|name| self.services.local.get(name)).cloned().collect()
            }
            Change::Applied(slice) => self.endpoints.set(&slice, true, self.now).into_iter().collect(),
            Change::Deleted(slice) => self.endpoints.set(&slice, false, self.now).into_iter().collect(),
        };
        woken.iter().for_each(|service| self.wake_service(service));
    }

    fn observe_nodes(&mut self, change: Change<Node>) -> Kind {
        if !is_outdated(&change, |node| self.fleet.get(node.name())?.node.as_ref()) {
            for (name, node) in updates(change, name, self.fleet.members.keys().cloned()) {
                let member = self.fleet.entry(&name, self.now);
                let before = member.profile();
                member.node = node;
                if member.profile() != before {
                    self.wake_node(&name);
                    // Their conditions tell of the holder's labels.
                    let held = self
                        .book
                        .by_node
                        .get(&name)
                        .filter_map(|address| self.book.get(*address))
                        .filter(|entry| entry.spec.is_holder(&name) && entry.spec.purpose == Purpose::Service);
                    held.flat_map(|entry| &entry.spec.owners)
                        .for_each(|owner| self.queue.push(Key::Service(owner.clone()), Priority::Low));
                }
                self.queue.push(Key::CiliumNode(name.clone()), Priority::Urgent);
                self.queue.push(Key::Node(name), Priority::Normal);
            }
        }
        Kind::Node
    }

    fn observe_reports(&mut self, change: Change<VipNode>) -> Kind {
        let working = |report: &Option<VipNodeSpec>| {
            let links = report
                .iter()
                .flat_map(|report| &report.links)
                .filter(|link| link.carrier)
                .map(|link| link.subnets.len() + 1);
            links.sum::<usize>()
                + report.iter().flat_map(|report| &report.peerings).filter(|peering| peering.established).count()
        };
        for (name, report) in updates(change, name, self.fleet.members.keys().cloned()) {
            let member = self.fleet.entry(&name, self.now);
            member.report_version = report.as_ref().map(|report| report.version().into());
            let had_cilium = !member.lacks_cilium();
            let old = std::mem::replace(&mut member.report, report.map(|report| report.spec));
            if had_cilium && member.lacks_cilium() {
                member.cilium_stopped = self.now;
            }
            if working(&member.report) < working(&old) {
                member.faltered = self.now;
            }
            if old != member.report {
                self.wake_node(&name);
            }
        }
        Kind::Report
    }

    fn observe_leases(&mut self, change: Change<Lease>) -> Kind {
        let (listed, mut woken) = (matches!(change, Change::Listed(_)), BTreeSet::new());
        for (name, lease) in updates(change, name, [LEADER_LEASE.to_owned()].into_iter()) {
            match lease {
                lease if name == LEADER_LEASE => {
                    if listed || lease.as_ref().is_none_or(|lease| self.election.is_news(lease)) {
                        self.election.observe(lease, self.now);
                    }
                }
                Some(lease) => woken.extend(self.fleet.observe_lease(&lease, listed, self.calendar, self.now)),
                None => {
                    let owner =
                        self.fleet.members.iter_mut().find(|(node, _)| holdfast_crds::names::agent_lease(node) == name);
                    woken.extend(owner.and_then(|(node, member)| member.lease_version.take().map(|_| node.clone())));
                }
            }
        }
        woken.extend(self.fleet.age(self.now, self.safeguards.has(Safeguard::LeaseContact)));
        woken.iter().for_each(|node| self.wake_node(node));
        Kind::Lease
    }

    fn observe_namespaces(&mut self, change: Change<Plain>) -> Kind {
        for (name, namespace) in updates(change, name, self.namespaces.keys().cloned()) {
            match namespace {
                Some(namespace) => self.namespaces.insert(name, namespace.metadata.labels),
                None => self.namespaces.remove(&name),
            };
        }
        self.wake_waiting();
        Kind::Namespace
    }

    fn observe_peers(&mut self, change: Change<BgpPeer>) -> Kind {
        if !is_outdated(&change, |peer| self.peers.get(peer.name())) {
            for (name, peer) in updates(change, name, self.peers.keys().cloned()) {
                self.peers.remove(&name);
                self.peers.extend(peer.map(|peer| (name.clone(), peer)));
                self.queue.push(Key::Peer(name), Priority::Normal);
            }
        }
        Kind::Peer
    }

    fn observe_cilium_nodes(&mut self, change: Change<Plain>) {
        for (name, node) in updates(change, name, self.fleet.members.keys().cloned()) {
            let cilium = &mut self.fleet.entry(&name, self.now).cilium;
            let comes_or_goes = cilium.is_some() != node.is_some();
            match node {
                Some(node) => cilium.get_or_insert_default().observe(node.metadata),
                None => *cilium = None,
            }
            if comes_or_goes {
                self.wake_followed(&name);
                self.queue.push(Key::Node(name.clone()), Priority::Normal);
            }
            self.queue.push(Key::CiliumNode(name), Priority::Urgent);
        }
    }

    fn observe_policies(&mut self, change: Change<Policy>) -> Kind {
        for (name, policy) in updates(change, name, self.policies.keys().cloned()) {
            for (policy, present) in
                self.policies.remove(&name).iter().map(|old| (old, false)).chain(policy.iter().map(|new| (new, true)))
            {
                for address in policy.gateways().iter().flat_map(addresses_of) {
                    self.policies_by_address.set(&address, name.clone(), present);
                    self.queue.push(Key::Address(address), Priority::Normal);
                    if let Some(holder) = self.book.get(address).and_then(|entry| entry.spec.holder.clone()) {
                        self.queue.push(Key::CiliumNode(holder), Priority::Normal);
                    }
                }
            }
            self.policies.extend(policy.map(|policy| (name, policy)));
        }
        Kind::CiliumPolicy
    }
}
