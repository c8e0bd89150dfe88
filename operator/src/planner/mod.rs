//! Everything that the operator decides, with no I/O and no clock.
//!
//! Watches fill plain indexes ([`observe`]) and queue the keys that they affect. A key's review compares what is
//! with what should be, and makes at most one call. Its reply queues the key again, until a review changes nothing.

mod allocate;
mod assign;
mod book;
mod cilium_node;
mod conditions;
mod election;
mod fence;
mod fleet;
mod history;
mod observe;
mod placement;
mod policy;
mod pool_care;
mod pools;
mod precedence;
mod publish;
mod queue;
pub mod request;
mod services;
mod settings;
mod space;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::SocketAddr;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, Verb, parse};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::{Labels, Policy, Service};
use holdfast_crds::{Address, BgpPeer, Reason, VipAssignment, VipAssignmentSpec, VipPool};

use self::book::{Book, Index};
pub use self::observe::Input;
pub use self::pools::Matcher;
use self::queue::{Key, Priority, Queue};
pub use self::request::Classes;
pub use self::space::Space;

/// Nothing is decided before these have been listed. The EndpointSlice is that of the API servers.
pub const NEEDED: [Kind; 9] = [
    Kind::Pool,
    Kind::Assignment,
    Kind::Report,
    Kind::Node,
    Kind::Namespace,
    Kind::Service,
    Kind::Lease,
    Kind::EndpointSlice,
    Kind::CiliumPolicy,
];

/// Pairs a reply with its call.
#[derive(Clone, Debug)]
pub struct Ticket(Errand);

#[derive(Clone, Debug)]
enum Errand {
    Election,
    Event,
    /// For an assignment's spec, `before` is what it was and why its holder changes.
    Review {
        key: Key,
        kind: Kind,
        read: bool,
        before: Option<Box<(Option<VipAssignmentSpec>, Option<Reason>)>>,
    },
}

pub struct Planner {
    classes: Classes,
    calendar: Calendar,
    safeguards: Safeguards,
    now: Time,
    serial: u64,
    election: election::Election,
    leading: bool,
    /// When another replica was last seen to change a holder.
    others_wrote: Time,
    unlisted: BTreeSet<Kind>,

    pools: pools::Pools,
    book: Book,
    fleet: fleet::Fleet,
    fleet_changed: bool,
    services: services::Services,
    endpoints: services::Endpoints,
    namespaces: BTreeMap<String, Labels>,
    peers: BTreeMap<String, BgpPeer>,
    policies: BTreeMap<String, Policy>,
    policies_by_address: Index<Address, String>,
    servers: Vec<SocketAddr>,

    queue: Queue,
    /// Calls that follow from a reply.
    follow_ups: VecDeque<(Key, Call)>,
    /// Services that lack something.
    waiting: BTreeSet<String>,
    /// Addresses whose plan depends on nodes that it does not name.
    needy: BTreeSet<Address>,
    /// Services' addresses that wait to leave a node, by that node and whether it has failed.
    giving_way: Index<(String, bool), Address>,
    /// The owners in the write that is on its way, to tell its echo from someone else's edit.
    owners_sent: BTreeMap<Address, Vec<String>>,
    /// A pool and its version, from an uncached read.
    pool_read: Option<(String, String)>,
    /// The holders of assignments that were deleted in use, while this replica could not put them back.
    lost: BTreeMap<Address, String>,
    service_notes: BTreeMap<String, publish::ServiceNotes>,
    fences: BTreeMap<String, fence::Fence>,
    history: history::History,
}

impl Planner {
    /// `identity` must differ between replicas and between runs.
    pub fn new(identity: String, classes: Classes, calendar: Calendar, safeguards: Safeguards) -> Self {
        Self {
            classes,
            calendar,
            safeguards,
            now: Time::ZERO,
            serial: holdfast_crds::names::stable_hash(&identity) >> 32,
            election: election::Election::new(identity),
            leading: false,
            others_wrote: Time::ZERO,
            unlisted: NEEDED.into(),
            pools: Default::default(),
            book: Book::default(),
            fleet: Default::default(),
            fleet_changed: false,
            services: Default::default(),
            endpoints: Default::default(),
            namespaces: BTreeMap::new(),
            peers: BTreeMap::new(),
            policies: BTreeMap::new(),
            policies_by_address: Index::default(),
            servers: Vec::new(),
            queue: Queue::default(),
            follow_ups: VecDeque::new(),
            waiting: BTreeSet::new(),
            needy: BTreeSet::new(),
            giving_way: Index::default(),
            owners_sent: BTreeMap::new(),
            lost: BTreeMap::new(),
            pool_read: None,
            service_notes: BTreeMap::new(),
            fences: BTreeMap::new(),
            history: Default::default(),
        }
    }

    /// Every other method acts at the time last given here.
    pub fn at(&mut self, now: Time) -> &mut Self {
        self.now = now;
        self
    }

    /// A kind that has not been listed yet.
    pub fn waits_for(&self) -> Option<&'static str> {
        self.unlisted.first().map(|kind| kind.names().2)
    }

    pub fn is_leading(&self) -> bool {
        self.leading
    }

    /// The names of the Services whose EndpointSlices matter.
    pub fn local_services(&self) -> impl Iterator<Item = &String> {
        self.services.local.keys()
    }

    pub fn resign(&self) -> Option<Call> {
        self.election.resign()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.election.deadline().into_iter().chain(self.queue.deadline()).min().filter(|_| self.unlisted.is_empty())
    }

    /// Call it until it returns nothing, after every input and at every deadline.
    pub fn poll(&mut self) -> Option<(Ticket, Call)> {
        if !self.unlisted.is_empty() {
            return None;
        }
        if let Some(call) = self.election.campaign(self.calendar, self.now) {
            return Some((Ticket(Errand::Election), call));
        }
        self.absorb_fleet_changes();
        if self.leading != self.election.leads(self.now) {
            self.change_role();
        }
        self.release_those_giving_way();
        if let Some((key, call)) = self.follow_ups.pop_front() {
            return Some(self.issue(key, call));
        }
        while let Some(key) = self.queue.pop(self.now) {
            if let Some(call) = self.review(&key) {
                return Some(self.issue(key, call));
            }
        }
        if self.history.in_flight >= if self.queue.is_idle() { 4 } else { usize::from(!self.queue.has_backlog()) } {
            return None;
        }
        let event = self.history.events.pop_front()?;
        (self.history.in_flight, self.serial) = (self.history.in_flight + 1, self.serial + 1);
        Some((Ticket(Errand::Event), event.create("holdfast-operator", self.calendar, self.now, self.serial)))
    }

    fn review(&mut self, key: &Key) -> Option<Call> {
        match key {
            // Any replica may confirm a stand-in, which takes these three.
            Key::Address(address) => return self.review_address(*address),
            Key::Node(name) => return self.review_node(name),
            Key::CiliumNode(name) => return self.review_cilium_node(name),
            _ if !self.leading => {}
            Key::Service(key) => return self.review_service(key),
            Key::Pool(name) => return self.review_pool(name),
            Key::Peer(name) => return self.review_peer(name),
            Key::Rebalance => self.rebalance(),
            Key::Waiting => self.queue_services(self.waiting.iter().cloned().collect()),
        }
        None
    }

    /// Those that have an address come first, and then the oldest.
    fn queue_services(&mut self, mut keys: Vec<String>) {
        keys.sort_by_cached_key(|key| {
            self.services
                .get(key)
                .map(|service| (service.published().next().is_none(), service.metadata.creation_timestamp.clone()))
        });
        keys.into_iter().for_each(|key| self.queue.push(Key::Service(key), Priority::Low));
    }

    fn change_role(&mut self) {
        self.leading = !self.leading;
        tracing::info!("{}", if self.leading { "leading" } else { "no longer leading" });
        self.queue.clear();
        self.waiting.clear();
        // What an earlier tenure meant to write may be out of date.
        for (address, stored) in self
            .book
            .entries()
            .map(|entry| (entry.spec.address, entry.stored.as_ref().map(|stored| stored.spec.clone())))
            .collect::<Vec<_>>()
        {
            match stored {
                Some(spec) => self.book.plan(spec),
                None => self.forget_address(address),
            }
        }
        self.pools.all.iter().for_each(|pool| self.queue.push(Key::Pool(pool.name().into()), Priority::Urgent));
        self.peers.keys().for_each(|peer| self.queue.push(Key::Peer(peer.clone()), Priority::Normal));
        for node in self.fleet.members.keys() {
            self.queue.push(Key::Node(node.clone()), Priority::Normal);
            self.queue.push(Key::CiliumNode(node.clone()), Priority::Normal);
        }
        for entry in self.book.entries().filter(|entry| !entry.spec.owners.is_empty()) {
            self.queue.push(Key::Address(entry.spec.address), Priority::Normal);
        }
        self.queue_services(self.services.keys().chain(self.book.by_service.keys()).cloned().collect());
        self.book.entries().for_each(|entry| self.queue.push(Key::Address(entry.spec.address), Priority::Low));
        self.queue.push_at(Key::Rebalance, self.now + pool_care::REBALANCE_PAUSE);
    }

    fn issue(&mut self, key: Key, call: Call) -> (Ticket, Call) {
        self.queue.set_busy(&key, true);
        let mut before = None;
        if let (Key::Address(address), Verb::Create(_) | Verb::Patch(_)) = (&key, &call.verb)
            && let Some(entry) = self.book.get(*address)
        {
            self.owners_sent.insert(*address, entry.spec.owners.clone());
            before = Some(Box::new((
                entry.stored.as_ref().map(|stored| stored.spec.clone()),
                entry.notes.moving.as_ref().map(|pair| pair.1),
            )));
        }
        (Ticket(Errand::Review { key, kind: call.target.kind, read: call.verb == Verb::Get, before }), call)
    }

    pub fn answered(&mut self, Ticket(errand): Ticket, reply: Reply) {
        let (key, kind, read, before) = match errand {
            Errand::Election => return self.election.answered(reply, self.now),
            Errand::Event => return self.history.in_flight -= 1,
            Errand::Review { key, kind, read, before } => (key, kind, read, before),
        };
        self.queue.set_busy(&key, false);
        let failure = reply.as_ref().err().cloned();
        let mut done = failure.is_none();
        match (&key, kind) {
            (Key::Service(name), _) => {
                if self.service_answered(name, read, reply) {
                    return;
                }
            }
            (Key::Node(name), _) => {
                done = self.fence_answered(name, kind, failure.as_ref());
                self.take(reply, kind == Kind::Node, Input::Nodes);
            }
            (Key::CiliumNode(name), _) => done = self.repair_answered(name, read, reply),
            (Key::Address(address), _) => self.assignment_answered(*address, before.map(|before| *before), reply),
            (Key::Pool(name), _) if read => {
                self.pool_read = parse::<VipPool>(reply).ok().map(|pool| (name.clone(), pool.version().into()))
            }
            (Key::Pool(name), _) => self.take(reply, self.pools.get(name).is_some(), Input::Pools),
            (Key::Peer(name), _) => self.take(reply, self.peers.contains_key(name), Input::Peers),
            (Key::Waiting | Key::Rebalance, _) => {}
        }
        // A pool's status would otherwise be written as fast as its counts change.
        if done && !matches!(key, Key::Pool(_)) {
            let priority =
                if matches!(key, Key::Node(_) | Key::CiliumNode(_)) { Priority::Urgent } else { Priority::Normal };
            self.queue.push(key, priority);
        } else {
            let pause =
                if done && !read { observe::POOL_STATUS } else { failure.unwrap_or(Failure::Conflict).backoff() };
            self.queue.push_at(key, self.now + pause);
        }
    }

    /// Takes the object in a reply as if the watch had delivered it, unless the watch has shown it gone.
    fn take<T: Object>(&mut self, reply: Reply, wanted: bool, input: fn(Change<T>) -> Input) {
        if let (Ok(mut object), true) = (parse::<T>(reply), wanted) {
            object.trim();
            self.observe(input(Change::Applied(object)));
        }
    }

    fn assignment_answered(
        &mut self,
        address: Address,
        before: Option<(Option<VipAssignmentSpec>, Option<Reason>)>,
        reply: Reply,
    ) {
        let old_term = before.as_ref().and_then(|(old, _)| Some(old.as_ref()?.term));
        if reply == Err(Failure::Conflict)
            && self.book.stored(address).zip(old_term).is_some_and(|(stored, old)| old < stored.spec.term)
        {
            self.others_wrote = self.now;
        }
        // The object has been deleted, by this call or another, and the watch will say so or has.
        if let Some(stored) = self.book.stored(address).filter(|stored| {
            reply == Err(Failure::NotFound) || (stored.spec.freed && before.is_none() && reply.is_ok())
        }) {
            return self.observe(Input::Assignments(Change::Deleted(stored.clone())));
        }
        let written = parse::<VipAssignment>(reply.clone());
        let created = matches!(before, Some((None, _)));
        self.take(reply, created || self.book.stored(address).is_some(), Input::Assignments);
        if let (Ok(written), Some((old, why))) = (written, before) {
            self.owners_sent.remove(&address);
            self.record(old.as_ref(), &written, why);
        }
    }

    /// Returns whether the Service needs no further look.
    fn service_answered(&mut self, key: &str, read: bool, reply: Reply) -> bool {
        match parse::<Service>(reply.clone()) {
            // The watch is behind, and will bring it.
            Ok(service) if read && self.classes.serve(&service) => {
                self.queue.push_at(Key::Service(key.into()), self.now + Failure::Refused(String::new()).backoff());
                true
            }
            result @ (Ok(_) | Err(Failure::NotFound)) if read && self.leading => {
                if self.services.get(key).is_some_and(|service| self.classes.serve(service)) {
                    return false;
                }
                let call = self.dismiss_service(key, result.ok());
                self.follow_ups.extend(call.map(|call| (Key::Service(key.into()), call)));
                true
            }
            Ok(service) if !read => {
                if self.service_notes.get(key).is_some_and(|notes| notes.rewriting) {
                    self.count_rewrite(key, service.published().map(Address).collect());
                }
                self.take(reply, self.services.get(key).is_some(), Input::Services);
                false
            }
            _ => false,
        }
    }
}
