//! The DaemonSet's agent: it takes plans from the API, has its node carry them out, and reports the result.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_cluster::call::{Call, Reply};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::metric::Metric;
use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::{Plain, Secret};
use holdfast_crds::report::{CiliumAgent, LIMIT};
use holdfast_crds::{Address, BgpPeer, Link, VipAssignment, VipAssignmentSpec, VipNode};

use super::api_front::ApiFront;
use super::entry::Core;
use super::io::{Input, Output};
use super::memory::{Memory, SaveSchedule};
use super::node::{LocalNode, Step};
use crate::control_plane::locks::{LOOK_EVERY, Lock, Locks};
use crate::model::action::{Action, Milestone};
use crate::model::network::Network;
use crate::model::plan::Plan;
use crate::model::router::PeerCatalog;
use crate::report::{Announced, Fence, Fresh, PendingRequest, Reports};

/// How often the list of nodes that do not answer pings is brought up to date.
const BETWEEN_PING_SURVEYS: Duration = Duration::from_secs(2);

/// What the agent hears and a static pod does not.
#[expect(clippy::large_enum_variant, reason = "nearly all inputs are of the largest kind")]
pub enum ApiInput {
    Assignments(Change<VipAssignment>),
    VipNodes(Change<VipNode>),
    /// This machine's own Node.
    Node(Change<Plain>),
    Peers(Change<BgpPeer>),
    Secrets(Change<Secret>),
    /// The API servers' own addresses.
    Servers(Vec<SocketAddr>),
    /// The result of a health check of this node's Cilium agent.
    Cilium(CiliumAgent),
    Answer(PendingRequest, Reply),
    /// The last [`Request::Save`] has ended.
    Saved,
}

/// Slow work, which goes on beside the main loop.
pub enum Request {
    Call(PendingRequest, Call),
    Save(Memory),
}

pub struct Agent {
    name: String,
    node: LocalNode,
    front: ApiFront,
    reports: Reports,
    /// Those from [`Memory`] have no version.
    assignments: BTreeMap<Address, VipAssignment>,
    /// The addresses whose purpose goes first.
    urgent: BTreeSet<Address>,
    peer_nodes: BTreeMap<String, Vec<Link>>,
    catalog: PeerCatalog,
    servers: Vec<SocketAddr>,
    /// Until it has plans, from the API or the disk, the agent leaves the rules, routes and file of the last one alone.
    informed: bool,
    saves: SaveSchedule,
    next_ping_survey: Time,
}

impl Agent {
    /// It adopts the addresses that the last agent has left in `network`.
    pub fn new(
        name: &str,
        network: Network,
        locks: Box<dyn Locks>,
        calendar: Calendar,
        safeguards: Safeguards,
        seed: u64,
    ) -> Self {
        let left: Vec<_> =
            network.found.keys().copied().filter(|address| !locks.is_held_by_another(Lock::Acting(*address))).collect();
        let mut agent = Self {
            name: name.into(),
            node: LocalNode::new(safeguards, seed),
            front: ApiFront::new(locks),
            reports: Reports::new(name, calendar, !safeguards.has(Safeguard::CheckBeforeLabel)),
            assignments: BTreeMap::new(),
            urgent: BTreeSet::new(),
            peer_nodes: BTreeMap::new(),
            catalog: PeerCatalog::default(),
            servers: Vec::new(),
            informed: false,
            saves: SaveSchedule::default(),
            next_ping_survey: Time::ZERO,
        };
        agent.set_network(network);
        for address in left {
            agent.node.ownership.adopt(address);
        }
        agent
    }

    /// Carries on from what the last agent saved.
    pub fn recall(&mut self, now: Time, memory: Memory) {
        self.node.ownership.set_time(now);
        self.servers = memory.servers;
        self.node.ownership.set_peer_nodes(memory.peer_nodes.clone());
        self.peer_nodes = memory.peer_nodes;
        for spec in memory.plans {
            self.apply(VipAssignment::new(&spec.address.name(), spec));
        }
        self.node.set_peers(memory.peers);
        self.become_informed();
    }

    pub fn memory(&self) -> Memory {
        let plans = self.assignments.values().map(|assignment| assignment.spec.clone()).collect();
        Memory {
            servers: self.servers.clone(),
            peers: self.node.peers.clone(),
            plans,
            peer_nodes: self.peer_nodes.clone(),
        }
    }

    pub fn has_unsaved_changes(&self) -> bool {
        self.informed && self.saves.is_dirty()
    }

    pub fn is_listed(&self) -> bool {
        self.reports.listed
    }

    pub fn needs_secrets(&self) -> bool {
        self.catalog.needs_secrets()
    }

    pub fn spec(&self, address: Address) -> Option<&VipAssignmentSpec> {
        self.assignments.get(&address).map(|assignment| &assignment.spec)
    }

    pub fn metrics(&self) -> Vec<Metric> {
        let mut metrics = self.node.metrics();
        metrics.push(self.front.metric());
        metrics
    }

    pub fn observe(&mut self, now: Time, input: ApiInput) {
        self.node.ownership.set_time(now);
        match input {
            ApiInput::Assignments(change) => self.observe_assignments(change),
            ApiInput::VipNodes(change) => self.observe_vip_nodes(change),
            ApiInput::Node(change) => {
                self.reports.labeller.observe(change, now);
                self.select_peers();
            }
            ApiInput::Peers(change) => {
                self.catalog.observe_peers(change);
                self.select_peers();
            }
            ApiInput::Secrets(change) => {
                self.catalog.observe_secrets(change);
                self.select_peers();
            }
            ApiInput::Servers(servers) if servers.is_empty() || servers == self.servers => {}
            ApiInput::Servers(servers) => {
                self.servers = servers;
                self.save_soon();
            }
            ApiInput::Cilium(state) => self.reports.vip_node.wanted.cilium = Some(state),
            ApiInput::Answer(request, reply) => self.answered(request, reply),
            ApiInput::Saved => self.saves.in_flight = false,
        }
    }

    /// Call it until it returns nothing, whenever [`Core::poll`] has returned nothing.
    pub fn poll_request(&mut self, now: Time) -> Option<Request> {
        self.node.ownership.set_time(now);
        let ownership = &self.node.ownership;
        if self.next_ping_survey <= now {
            self.next_ping_survey = now + BETWEEN_PING_SURVEYS;
            let blocked = ownership.layer2.ping_blocked(&ownership.env);
            self.reports.vip_node.wanted.echo_blocked = blocked.into_iter().take(LIMIT).map(String::from).collect();
        }
        let announced = |address| {
            let peers = ownership.routed.advertised_to(address).join(", ");
            // A restart of the agent or of a session rewrites no status.
            let is_settled = !peers.is_empty() || !ownership.routed.awaits_session(address, now);
            Announced { standing: ownership.standing(address), advertised_to: is_settled.then_some(peers) }
        };
        if let Some((request, call)) = self.reports.next_call(&self.assignments, announced, now) {
            return Some(Request::Call(request, call));
        }
        (self.informed && self.saves.start(now)).then(|| Request::Save(self.memory()))
    }

    fn save_soon(&mut self) {
        self.saves.touch(self.node.now(), self.assignments.len());
    }

    fn become_informed(&mut self) {
        if !self.informed {
            self.informed = true;
            self.node.dataplane.take_over_rules();
            self.node.dataplane.take_over_routes();
        }
    }

    /// No session starts before the plans are known, because its End-of-RIB would drop the routes of the last agent.
    fn select_peers(&mut self) {
        let Some(node) = self.reports.labeller.node.as_ref().filter(|_| self.is_listed()) else { return };
        if let Some(peers) = self.catalog.select(&node.metadata.labels).filter(|peers| *peers != self.node.peers) {
            self.node.set_peers(peers);
            self.save_soon();
            self.front.handover.due = Some(Time::ZERO);
        }
    }

    fn set_network(&mut self, network: Network) {
        self.reports.set_network(&network, self.node.now());
        self.node.handle(Input::Network(network));
        for assignment in self.assignments.values() {
            prepare_dataplane(&assignment.spec, &self.name, &mut self.node);
        }
        let taken = self.front.handover.network_was_read(self.node.now());
        for &address in &taken {
            self.node.ownership.adopt(address);
            if let Some(assignment) = self.assignments.get(&address) {
                self.node.ownership.set_plan(Plan::of(&assignment.spec, &self.name));
            }
            self.review(address);
        }
        if !taken.is_empty() {
            self.review_control_plane();
        }
    }

    fn review_control_plane(&mut self) {
        self.front.review(&self.assignments, &mut self.node);
        for (address, backends) in self.front.reported() {
            self.reports.set_backends(address, backends);
        }
    }

    fn observe_assignments(&mut self, change: Change<VipAssignment>) {
        match change {
            Change::Listed(assignments) => {
                let listed: BTreeSet<_> = assignments.iter().map(|assignment| assignment.spec.address).collect();
                let gone: Vec<_> =
                    self.assignments.keys().filter(|address| !listed.contains(address)).copied().collect();
                for address in gone {
                    self.remove(address);
                }
                for assignment in assignments {
                    self.apply(assignment);
                }
                self.node.ownership.remove_unplanned(|address| listed.contains(address));
                self.reports.assignments_were_listed(self.node.now());
                self.become_informed();
                self.select_peers();
            }
            Change::Applied(assignment) if self.is_news(&assignment) => self.apply(assignment),
            Change::Deleted(assignment) if self.is_news(&assignment) && is_genuine(&assignment) => {
                self.remove(assignment.spec.address)
            }
            _ => {}
        }
    }

    fn is_news(&self, assignment: &VipAssignment) -> bool {
        self.assignments.get(&assignment.spec.address).is_none_or(|known| !assignment.is_older_than(known))
    }

    fn apply(&mut self, assignment: VipAssignment) {
        if !is_genuine(&assignment) {
            return;
        }
        let (spec, address) = (&assignment.spec, assignment.spec.address);
        if self.spec(address) != Some(spec) {
            let purpose = spec.purpose.properties();
            if purpose.goes_first {
                self.urgent.insert(address);
            } else {
                self.urgent.remove(&address);
            }
            prepare_dataplane(spec, &self.name, &mut self.node);
            self.front.handover.touch(address, purpose.shared_with_static_pods);
            if spec.freed {
                self.hand_back(address);
            }
            if !self.is_with_static_pod(spec) {
                self.node.ownership.set_plan(Plan::of(spec, &self.name));
            }
            if self.spec(address).is_some_and(|old| old.term < spec.term) {
                self.reports.reader.cancel(address);
            }
            self.save_soon();
        }
        self.assignments.insert(address, assignment);
        self.review(address);
    }

    fn remove(&mut self, address: Address) {
        self.assignments.remove(&address);
        self.urgent.remove(&address);
        self.hand_back(address);
        self.front.handover.leave(address);
        self.front.handover.touch(address, false);
        self.node.ownership.drop_plan(address);
        self.node.dataplane.abandon(address);
        self.reports.forget(address, self.node.now());
        self.save_soon();
    }

    /// If a static pod waits for the address, it gets it back without the address leaving the kernel.
    fn hand_back(&mut self, address: Address) {
        if self.front.handover.hand_back(address) {
            self.node.ownership.forget(address);
        }
    }

    /// Whether the address is one that a static pod may have, and the handover has not given it to this agent.
    fn is_with_static_pod(&self, spec: &VipAssignmentSpec) -> bool {
        spec.purpose.properties().shared_with_static_pods && !self.front.handover.is_serving(spec.address)
    }

    fn review(&mut self, address: Address) {
        if let Some(assignment) = self.assignments.get(&address) {
            let with_static_pod = self.is_with_static_pod(&assignment.spec);
            self.reports.review(assignment, self.node.standing(address), with_static_pod, self.node.now());
        }
    }

    fn observe_vip_nodes(&mut self, change: Change<VipNode>) {
        let mut specs = BTreeMap::new();
        match change {
            Change::Listed(listed) => {
                specs.extend(self.peer_nodes.keys().chain([&self.name]).map(|node| (node.clone(), None)));
                specs.extend(listed.into_iter().map(|node| (node.name().to_owned(), Some(node.spec))));
            }
            Change::Applied(node) => specs.extend([(node.name().to_owned(), Some(node.spec))]),
            Change::Deleted(node) => specs.extend([(node.name().to_owned(), None)]),
        }
        if let Some(ours) = specs.remove(&self.name) {
            self.reports.vip_node.stored = Some(ours);
        }
        let nodes: Vec<_> = specs.into_iter().map(|(node, spec)| (node, spec.unwrap_or_default().links)).collect();
        for (node, links) in &nodes {
            let old = if links.is_empty() {
                self.peer_nodes.remove(node)
            } else {
                self.peer_nodes.insert(node.clone(), links.clone())
            };
            if old.unwrap_or_default() != *links {
                self.save_soon();
            }
        }
        self.node.ownership.set_peer_nodes(nodes);
    }

    fn answered(&mut self, request: PendingRequest, reply: Reply) {
        let was_read = matches!(request, PendingRequest::Read(..));
        match self.reports.answered(request, reply, self.node.now()) {
            Some(Fresh::Assignment(assignment, fence)) => {
                let address = assignment.spec.address;
                self.refresh(assignment, fence);
                if was_read {
                    self.node.ownership.plan_was_read(address);
                }
            }
            Some(Fresh::Gone(address)) => self.remove(address),
            None => {}
        }
    }

    /// Takes an assignment from a reply. Unlike the watch, a reply is known to be newer than its request.
    fn refresh(&mut self, mut assignment: VipAssignment, fence: Fence) {
        let address = assignment.spec.address;
        if !self.assignments.contains_key(&address) {
            return;
        }
        assignment.trim();
        let is_agreed = assignment.agreed_holder() == Some(&self.name);
        let is_named = assignment.spec.named().any(|node| *node == self.name);
        if self.is_news(&assignment) {
            self.apply(assignment);
            if !is_named {
                self.remove(address);
            }
        }
        if is_agreed {
            self.reports.labeller.pass(address, fence, self.node.now());
        }
    }

    fn react(&mut self, action: Action) {
        let now = self.node.now();
        match action {
            Action::ReadPlan(address) => self.reports.reader.read(address, now),
            Action::ExpectPlan(address) => self.reports.reader.expect_plan(address, now),
            Action::Changed(address) => {
                self.review(address);
                self.front.handover.touch(address, false);
            }
            Action::Reached(address, Milestone::Restored) => self.reports.labeller.prompt_cilium(address, now),
            Action::Reached(address, Milestone::TookOver { .. }) => self.give_head_start(address),
            _ => {}
        }
    }

    /// This node has taken an address from a silent holder. If that holder also had one that goes first, the reports
    /// about Services wait a moment, so that the API server has nothing else to do.
    fn give_head_start(&mut self, taken: Address) {
        let Some(holder) = self.spec(taken).and_then(|spec| spec.holder.as_deref()) else { return };
        if self.urgent.iter().filter_map(|address| self.spec(*address)).any(|spec| spec.is_holder(holder)) {
            self.reports.status.give_head_start(self.node.now());
        }
    }
}

impl Core for Agent {
    fn handle(&mut self, now: Time, input: Input) {
        self.node.ownership.set_time(now);
        match input {
            Input::Network(network) => return self.set_network(network),
            Input::Checked(..) => self.front.handover.due = Some(Time::ZERO),
            Input::Sessions(ref peerings) => self.reports.vip_node.wanted.peerings = peerings.clone(),
            _ => {}
        }
        self.node.handle(input);
    }

    fn poll(&mut self, now: Time) -> Option<Output> {
        self.node.ownership.set_time(now);
        loop {
            match self.node.next_step() {
                Some(Step::Output(output)) => return Some(output),
                Some(Step::Action(action)) => self.react(action),
                None if self.front.handover.due.is_some_and(|due| due <= now) => self.review_control_plane(),
                None if self.front.share_sessions(&mut self.node) => {}
                None => return None,
            }
        }
    }

    fn poll_timeout(&self) -> Time {
        // Nothing signals that a static pod has taken the BGP sessions or given them up.
        let look = (!self.node.peers.is_empty()).then(|| self.node.now() + 2 * LOOK_EVERY);
        let save = self.saves.poll_timeout().filter(|_| self.informed);
        let times = [look, save, self.front.handover.due, self.reports.poll_timeout(), Some(self.next_ping_survey)];
        times.into_iter().flatten().fold(self.node.ownership.poll_timeout(), Time::min)
    }

    fn node(&mut self) -> &mut LocalNode {
        &mut self.node
    }

    fn has_urgent_request(&self) -> bool {
        self.reports.status.head_start.is_some()
    }
}

fn prepare_dataplane(spec: &VipAssignmentSpec, name: &str, node: &mut LocalNode) {
    if !spec.freed && spec.named().any(|named| named == name) {
        node.dataplane.prepare(spec, &node.ownership.env.network);
    } else {
        node.dataplane.abandon(spec.address);
    }
}

/// An assignment that is named after its address is the only one for that address. Any other is ignored.
fn is_genuine(assignment: &VipAssignment) -> bool {
    assignment.name() == assignment.spec.address.name()
}
