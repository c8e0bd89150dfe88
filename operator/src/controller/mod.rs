//! Joins the reconcilers to one work queue, with no I/O and no clock. The daemon and the simulation
//! both drive it.
//!
//! Give it the time, then inputs and replies, and then call [`Controller::poll`] until it returns
//! nothing.

mod election;
mod metrics;

use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, Verb, parse};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::fair::{CLUSTER, tenant_of};
use holdfast_cluster::metric::Metric;
use holdfast_cluster::repeats::{Repeats, Write};
use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::{
    ConfigMap, EndpointSlice, Lease, NetworkPolicy, Node, Plain, Policy, Service, ServiceCidr,
};
use holdfast_crds::drill::LEASE as DRILL_LEASE;
use holdfast_crds::names::{self, LEADER_LEASE};
use holdfast_crds::{Address, BgpPeer, Reason, VipAssignment, VipNode, VipPool};

use self::election::Election;
use crate::cache::intake::Changed;
use crate::cache::pool_list::PoolList;
use crate::cache::request::Classes;
use crate::cache::{Cache, policies};
use crate::reconcile::assignment::{AssignmentReconciler, SpecWrite};
use crate::reconcile::cilium_node::CiliumNodeReconciler;
use crate::reconcile::context::{Context, POOL_STATUS};
use crate::reconcile::node::NodeReconciler;
use crate::reconcile::pool::PoolReconciler;
use crate::reconcile::queue::{Key, Priority};
use crate::reconcile::service::{self, ServiceReconciler};
use crate::reconcile::triggers::{self, REBALANCE_PAUSE};
use crate::reconcile::{drill, own_policy, peer, rebalance, requests};

/// Nothing is decided before these have been listed. The EndpointSlice is that of the API servers.
pub const NEEDED: [Kind; 11] = [
    Kind::Pool,
    Kind::Assignment,
    Kind::Report,
    Kind::Node,
    Kind::Namespace,
    Kind::Service,
    Kind::ServiceCidr,
    Kind::Peer,
    Kind::Lease,
    Kind::EndpointSlice,
    Kind::CiliumPolicy,
];
/// How many Events are written at a time when there is no other work.
const MOST_EVENT_CALLS: usize = 4;

pub enum Input {
    Pools(Change<VipPool>),
    Assignments(Change<VipAssignment>),
    Reports(Change<VipNode>),
    Peers(Change<BgpPeer>),
    Nodes(Change<Node>),
    Namespaces(Change<Plain>),
    Services(Change<Service>),
    ServiceCidrs(Change<ServiceCidr>),
    NetworkPolicies(Change<NetworkPolicy>),
    Leases(Change<Lease>),
    /// The second value has the names of the Services that the watch covers. `None` stands for all
    /// of them.
    Slices(Change<EndpointSlice>, Option<BTreeSet<String>>),
    CiliumNodes(Change<Plain>),
    CiliumConfig(Change<ConfigMap>),
    Policies(Change<Policy>),
    Servers(Vec<SocketAddr>),
    /// The result for a name from [`Controller::poll_lookup`].
    Resolved(String, Result<BTreeSet<Address>, String>),
}

/// Pairs a reply with its call.
#[derive(Clone, Debug)]
pub struct PendingRequest(Origin);

#[derive(Clone, Debug)]
enum Origin {
    Election,
    Event,
    Reconciler {
        key: Key,
        kind: Kind,
        read: bool,
        spec_write: Option<Box<SpecWrite>>,
        write: Option<Write>,
    },
}

#[derive(Default)]
pub struct Controller {
    cache: Cache,
    cx: Context,
    election: Election,
    unlisted: BTreeSet<Kind>,
    /// Which addresses some node may be given has changed since the last poll.
    nodes_changed: bool,
    pool_list: PoolList,
    /// Calls that follow directly from a reply.
    follow_ups: VecDeque<(Key, Call)>,
    event_calls: usize,
    repeats: Repeats,
    services: ServiceReconciler,
    assignments: AssignmentReconciler,
    nodes: NodeReconciler,
    cilium_nodes: CiliumNodeReconciler,
    pools: PoolReconciler,
}

impl Controller {
    /// `identity` must differ between replicas and between runs.
    pub fn new(
        identity: String,
        classes: Classes,
        calendar: Calendar,
        safeguards: Safeguards,
    ) -> Self {
        Self {
            cache: Cache { classes, ..Cache::default() },
            cx: Context::new(calendar, safeguards, names::stable_hash(&identity) >> 32),
            election: Election::new(identity),
            unlisted: NEEDED.into(),
            ..Self::default()
        }
    }

    /// Every other method acts at the time last given here.
    pub fn at(&mut self, now: Time) -> &mut Self {
        self.cx.now = now;
        self
    }

    pub fn set_calendar(&mut self, calendar: Calendar) {
        self.cx.calendar = calendar;
    }

    /// A kind that has not been listed yet.
    pub fn waits_for(&self) -> Option<&'static str> {
        self.unlisted.first().map(|kind| kind.names().2)
    }

    pub fn is_leading(&self) -> bool {
        self.cx.leading
    }

    /// The names of the Services whose EndpointSlices must be watched.
    pub fn service_names(&self) -> impl Iterator<Item = &String> {
        self.cache.services.by_name.keys()
    }

    /// The call that lets the other replica lead at once.
    pub fn resign(&self) -> Option<Call> {
        self.election.resign()
    }

    pub fn metrics(&self) -> Vec<Metric> {
        metrics::collect(
            &self.cache,
            &self.cx,
            self.services.waiting.services.len(),
            &self.assignments.moves,
        )
    }

    /// When to poll again if nothing arrives.
    pub fn poll_timeout(&self) -> Option<Time> {
        if !self.unlisted.is_empty() {
            return None;
        }
        let timeouts = [
            self.election.poll_timeout(),
            self.cx.queue.poll_timeout(),
            self.pool_list.poll_timeout(),
            self.cx.lookups.poll_timeout(),
        ];
        timeouts.into_iter().flatten().min()
    }

    pub fn observe(&mut self, input: Input) {
        // The first delivery of a watch is its list.
        if let Some(kind) = input.needed_kind() {
            self.unlisted.remove(&kind);
        }
        let cache = &mut self.cache;
        let now = self.cx.now;
        let changes = match input {
            Input::Pools(change) => self.pool_list.observe(cache, change),
            Input::Assignments(change) => {
                if matches!(change, Change::Listed(_)) {
                    self.nodes.forget_fences(&mut self.cx);
                }
                cache.set_assignments(change)
            }
            Input::Reports(change) => cache.set_reports(change, now),
            Input::Peers(change) => cache.set_peers(change),
            Input::ServiceCidrs(change) => cache.set_service_cidrs(change),
            Input::NetworkPolicies(change) => cache.set_network_policies(change),
            Input::Nodes(change) => cache.set_nodes(change, now),
            Input::Namespaces(change) => cache.set_namespaces(change),
            Input::Services(change) => cache.set_services(change),
            Input::Slices(change, covered) => cache.set_slices(change, covered, now),
            Input::Policies(change) => cache.set_policies(change),
            Input::CiliumNodes(change) => cache.set_cilium_nodes(change, now),
            Input::CiliumConfig(change) => cache.set_cilium_config(change),
            Input::Servers(servers) => cache.set_api_servers(servers),
            Input::Leases(change) => {
                let listed = matches!(change, Change::Listed(_));
                let mut leases =
                    change.by_name([LEADER_LEASE, DRILL_LEASE].map(String::from).iter());
                if let Some(lease) = leases.remove(DRILL_LEASE) {
                    cache.drill = lease.map(|lease| (lease, now));
                    self.cx.queue.push(Key::Drill, Priority::Normal);
                }
                if let Some(lease) = leases.remove(LEADER_LEASE) {
                    self.election.observe(lease, listed, now);
                }
                cache.set_leases(
                    leases,
                    listed,
                    self.cx.safeguards.has(Safeguard::LeaseContact),
                    self.cx.calendar,
                    now,
                )
            }
            Input::Resolved(name, result) => return self.resolved(&name, result),
        };
        for changed in changes {
            self.follow(changed);
        }
    }

    fn follow(&mut self, changed: Changed) {
        match &changed {
            Changed::Assignment { old: Some(old), .. } => {
                self.assignments.observe(&self.cache, &mut self.cx, &mut self.nodes, old)
            }
            Changed::CiliumNode { name, old } => {
                self.cilium_nodes.observe(&self.cache, name, old.as_deref())
            }
            _ => {}
        }
        let outdated = triggers::queue(&self.cache, &mut self.cx, changed);
        self.nodes_changed |= outdated.nodes;
        self.pool_list.topology_changed |= outdated.topology;
    }

    fn resolved(&mut self, name: &str, result: Result<BTreeSet<Address>, String>) {
        let Self { cache, cx, .. } = self;
        let is_in_use = |address| {
            cx.plans.get(address).is_some() || cache.services.by_published.contains(&address)
        };
        if cx.lookups.record(name, result, is_in_use, cx.now) {
            cx.queue.push_all(Key::Service, cache.services.by_dns_name.get(name), Priority::Normal);
            self.pool_list.topology_changed |= cache.pools.use_name(name);
        }
    }

    /// The next call to make. Call it until it returns nothing, after every input and at every
    /// timeout.
    pub fn poll(&mut self) -> Option<(PendingRequest, Call)> {
        if !self.unlisted.is_empty() {
            return None;
        }
        if let Some(call) = self.election.campaign(self.cx.calendar, self.cx.now) {
            return Some((PendingRequest(Origin::Election), call));
        }
        // This is done once for many changes to nodes, because it looks at all of them.
        if std::mem::take(&mut self.nodes_changed) {
            for node in self.cx.health.compare(&self.cache.nodes, self.cx.now) {
                triggers::wake_node(&self.cache, &mut self.cx, &node);
            }
            self.assignments.wake_improvable(&mut self.cx);
            self.pool_list.topology_changed = true;
        }
        if let Some(changed) =
            self.pool_list.update_cache(&mut self.cache, &self.cx.lookups, self.cx.now)
        {
            self.follow(changed);
        }
        if self.cx.leading != self.election.leads(self.cx.now) {
            self.change_role();
        }
        self.assignments.release_held_back(&self.cache, &mut self.cx);
        if let Some((key, call)) = self.follow_ups.pop_front() {
            return Some(self.send(key, call));
        }
        while let Some(key) = self.cx.queue.pop(self.cx.now) {
            let Some(call) = self.reconcile(&key) else { continue };
            match Write::of(&call).and_then(|write| self.repeats.waits_until(&write, self.cx.now)) {
                Some(at) => self.cx.queue.push_at(key, at),
                None => return Some(self.send(key, call)),
            }
        }
        self.next_event()
    }

    /// The next DNS name to look up. Call it until it returns nothing, after [`Self::poll`].
    pub fn poll_lookup(&mut self) -> Option<String> {
        let Cache { services, pools, .. } = &self.cache;
        self.cx.lookups.poll(self.cx.now, |name| {
            let tenants = services.by_dns_name.get(name).map(|service| tenant_of(service));
            tenants.chain(pools.use_name(name).then_some(CLUSTER)).collect()
        })
    }

    fn reconcile(&mut self, key: &Key) -> Option<Call> {
        let cache = &self.cache;
        let cx = &mut self.cx;
        match key {
            // Any replica may confirm a stand-in, which takes these four.
            Key::Address(address) => {
                self.assignments.reconcile(cache, cx, &mut self.nodes, *address)
            }
            Key::Node(name) => {
                let call = self.nodes.reconcile(cache, cx, name);
                if call.is_none()
                    && self.nodes.is_done_with(name)
                    && self.cache.nodes.remove_if_gone(name)
                {
                    cx.health.forget(name);
                    cx.refusals.set_node(name, None);
                }
                call
            }
            Key::CiliumNode(name) => self.cilium_nodes.reconcile(cache, cx, name),
            Key::Policy(address) => own_policy::reconcile(cache, cx, *address),
            _ if !cx.leading => None,
            Key::Service(key) => self.services.reconcile(cache, cx, key),
            Key::Pool(name) if !self.pool_list.has(cache, name) => None,
            Key::Pool(name) => self.pools.reconcile(cache, cx, name),
            Key::Peer(name) => peer::reconcile(cache, cx, name),
            Key::Requests(node) => requests::reconcile(cache, cx, node),
            Key::Drill => {
                let waiting =
                    self.services.waiting.services.iter().filter_map(|key| cache.services.get(key));
                let mut conditions = waiting.flat_map(|service| &service.status.conditions);
                drill::reconcile(cache, cx, conditions.any(|said| said.is(Reason::PoolExhausted)))
            }
            Key::Rebalance => {
                rebalance::reconcile(cache, cx, &mut self.assignments);
                None
            }
            Key::WaitingServices => {
                self.services.waiting.wake(cache, cx, None);
                None
            }
            Key::WaitingIn(namespace) => {
                self.services.waiting.wake(cache, cx, Some(namespace));
                None
            }
        }
    }

    fn send(&mut self, key: Key, call: Call) -> (PendingRequest, Call) {
        self.cx.queue.set_busy(&key, true);
        let spec_write = match key {
            Key::Address(address) => {
                self.assignments.sending(&self.cache, &mut self.cx, address, &call).map(Box::new)
            }
            _ => None,
        };
        (
            PendingRequest(Origin::Reconciler {
                key,
                kind: call.target.kind,
                read: call.verb == Verb::Get,
                spec_write,
                write: Write::of(&call),
            }),
            call,
        )
    }

    /// Events go one at a time while there is other work, so that they hardly delay it, and no
    /// namespace's backlog stops the others' Events.
    fn next_event(&mut self) -> Option<(PendingRequest, Call)> {
        let cx = &mut self.cx;
        let room = if cx.queue.is_idle() { MOST_EVENT_CALLS } else { 1 };
        if self.event_calls >= room {
            return None;
        }
        let event = cx.events.take_next()?;
        self.event_calls += 1;
        let serial = cx.next_serial();
        Some((
            PendingRequest(Origin::Event),
            event.create("holdfast-operator", cx.calendar, cx.now, serial),
        ))
    }

    /// Looks at everything again. Owned addresses come before Services, and Services before
    /// addresses with no owner, so that nothing is freed that a Service is about to take back.
    fn change_role(&mut self) {
        let cache = &self.cache;
        let cx = &mut self.cx;
        cx.leading = !cx.leading;
        tracing::info!("{}", if cx.leading { "leading" } else { "no longer leading" });
        cx.queue.clear();
        self.services.waiting = Default::default();
        cx.plans.unused.clear();
        cx.dhcp = Default::default();
        cx.probe_ahead = Default::default();
        self.assignments.drop_intentions(cache, cx, &mut self.nodes);
        for pool in &cache.pools.all {
            if let Some(status) = &pool.object.status {
                cx.histories.of_mut(pool).read_status(status, cx.now);
            }
            cx.queue.push(Key::Pool(pool.name().into()), Priority::Urgent);
        }
        cx.queue.push_all(Key::Peer, cache.peers.keys(), Priority::Normal);
        for address in cache.policies.all.keys().filter_map(|name| policies::address_named(name)) {
            cx.queue.push(Key::Policy(address), Priority::Low);
        }
        for node in cache.nodes.all.keys() {
            cx.queue.push(Key::Node(node.clone()), Priority::Normal);
            cx.queue.push(Key::CiliumNode(node.clone()), Priority::Normal);
            cx.queue.push(Key::Requests(node.clone()), Priority::Low);
        }
        service::queue_in_order(
            cache,
            cx,
            cache.services.keys().chain(cx.plans.by_service.keys()).cloned().collect(),
        );
        for spec in cx.plans.all() {
            let priority = if spec.owners.is_empty() { Priority::Low } else { Priority::Normal };
            cx.queue.push(Key::Address(spec.address), priority);
        }
        cx.queue.push(Key::Drill, Priority::Low);
        cx.queue_after(Key::Rebalance, REBALANCE_PAUSE);
    }

    pub fn answered(&mut self, PendingRequest(origin): PendingRequest, reply: Reply) {
        let (key, kind, read, spec_write) = match origin {
            Origin::Election => return self.election.answered(reply, self.cx.now),
            Origin::Event => return self.event_calls -= 1,
            Origin::Reconciler { key, kind, read, spec_write, write } => {
                if let Some(write) = write.filter(|_| reply.is_ok()) {
                    self.repeats.succeeded(write, self.cx.now);
                }
                (key, kind, read, spec_write)
            }
        };
        let cache = &self.cache;
        let cx = &mut self.cx;
        cx.queue.set_busy(&key, false);
        let failure = reply.as_ref().err().cloned();
        let mut succeeded = failure.is_none();
        match &key {
            Key::Service(name) if read => {
                if self.service_read(name, reply) {
                    return;
                }
            }
            Key::Service(name) => {
                if let Ok(service) = parse::<Service>(reply.clone()) {
                    self.services.written(name, &service, cx.now);
                }
                let known = cache.services.get(name).is_some();
                self.take_reply(reply, known, Input::Services);
            }
            Key::Node(name) => {
                succeeded = self.nodes.answered(cache, cx, name, kind, failure.as_ref());
                self.take_reply(reply, kind == Kind::Node, Input::Nodes);
            }
            Key::CiliumNode(name) => {
                succeeded = self.cilium_nodes.answered(cache, cx, name, read, reply)
            }
            Key::Address(address) => {
                let mut written = parse::<VipAssignment>(reply).ok();
                written.iter_mut().for_each(Object::trim);
                if let Some(change) = self.assignments.answered(
                    cache,
                    cx,
                    *address,
                    spec_write.as_deref(),
                    failure.as_ref(),
                    written.as_ref(),
                ) {
                    self.observe(Input::Assignments(change));
                }
                if let (Some(write), Some(written)) = (spec_write, written) {
                    self.assignments.written(&self.cache, &mut self.cx, *write, &written.spec);
                }
            }
            Key::Pool(name) if read => self.pools.read_answered(name, reply),
            Key::Pool(name) => {
                let known = self.pool_list.has(cache, name);
                self.take_reply(reply, known, Input::Pools);
            }
            Key::Peer(name) => {
                let known = cache.peers.contains_key(name);
                self.take_reply(reply, known, Input::Peers);
            }
            Key::Policy(address) => {
                let pause = own_policy::answered(cache, cx, *address, &reply);
                let is_wanted = cx.plans.selecting.contains(address);
                cx.queue_after(key, pause);
                return self.take_reply(reply, is_wanted, Input::Policies);
            }
            Key::Requests(node) => {
                let known = cache.nodes.get(node).is_some_and(|info| info.report.is_some());
                self.take_reply(reply, known, Input::Reports);
            }
            // The watch brings the result.
            Key::Drill => return cx.queue_after(key, Failure::Throttled.backoff()),
            Key::WaitingServices | Key::WaitingIn(_) | Key::Rebalance => {}
        }
        let backoff = failure.unwrap_or(Failure::Conflict).backoff();
        match key {
            Key::Pool(_) if succeeded && !read => self.cx.queue_after(key, POOL_STATUS),
            Key::Pool(_) => self.cx.queue_after(key, backoff),
            _ if !succeeded => self.cx.queue_after(key, backoff),
            Key::Node(_) | Key::CiliumNode(_) => self.cx.queue.push(key, Priority::Urgent),
            _ => self.cx.queue.push(key, Priority::Normal),
        }
    }

    /// Takes the object in a reply as if the watch had delivered it. `known` is false if the watch
    /// has shown it deleted meanwhile, and the reply must not bring it back.
    fn take_reply<T: Object>(&mut self, reply: Reply, known: bool, input: fn(Change<T>) -> Input) {
        if let (Ok(mut object), true) = (parse::<T>(reply), known) {
            object.trim();
            self.observe(input(Change::Applied(object)));
        }
    }

    /// Takes a fresh read of a Service that the cache shows as gone or not ours. Returns whether
    /// that settles it.
    fn service_read(&mut self, key: &str, reply: Reply) -> bool {
        let cache = &self.cache;
        let cx = &mut self.cx;
        match parse::<Service>(reply) {
            Ok(service) if cache.classes.serve(&service) => {
                // The watch is behind, and will bring the Service.
                cx.queue_after(Key::Service(key.into()), Failure::Refused(String::new()).backoff());
                true
            }
            result @ (Ok(_) | Err(Failure::NotFound))
                if cx.leading && cache.our_service(key).is_none() =>
            {
                if let Some(call) = service::dismiss(cache, cx, key, result.ok()) {
                    self.follow_ups.push_back((Key::Service(key.into()), call));
                }
                true
            }
            _ => false,
        }
    }
}

impl Input {
    /// Which of [`NEEDED`] the input is for.
    fn needed_kind(&self) -> Option<Kind> {
        Some(match self {
            Self::Pools(_) => Kind::Pool,
            Self::Assignments(_) => Kind::Assignment,
            Self::Reports(_) => Kind::Report,
            Self::Nodes(_) => Kind::Node,
            Self::Namespaces(_) => Kind::Namespace,
            Self::Services(_) => Kind::Service,
            Self::ServiceCidrs(_) => Kind::ServiceCidr,
            Self::Peers(_) => Kind::Peer,
            Self::Leases(_) => Kind::Lease,
            Self::Policies(_) => Kind::CiliumPolicy,
            Self::Servers(_) => Kind::EndpointSlice,
            Self::Slices(..)
            | Self::NetworkPolicies(_)
            | Self::CiliumNodes(_)
            | Self::CiliumConfig(_)
            | Self::Resolved(..) => return None,
        })
    }
}
