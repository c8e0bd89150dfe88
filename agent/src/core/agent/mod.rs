//! The DaemonSet's agent: it takes plans from the API, has its node carry them out, and reports the result.

mod others;
mod plans;
mod routers;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_cluster::call::{Call, Reply};
use holdfast_cluster::change::Change;
use holdfast_cluster::metric::{Metric, service_labels};
use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::{Calendar, Time, next_beat};
use holdfast_cluster::view::{Plain, Pod, Secret};
use holdfast_crds::report::{CiliumAgent, LIMIT};
use holdfast_crds::timing::ADDRESS_LIFETIME;
use holdfast_crds::{Address, BgpPeer, Link, VipAssignment, VipAssignmentSpec, VipNode};

use super::api_front::ApiFront;
use super::entry::Core;
use super::io::{Forwarding, Input, Output};
use super::memory::{Heartbeat, Memory, Recalled, Save, SaveSchedule};
use super::node::{LocalNode, Step};
use super::survey::{self, BETWEEN_SURVEYS};
use crate::connections::Connections;
use crate::control_plane::locks::{LOOK_EVERY, Lock, Locks};
use crate::dhcp::DhcpClients;
use crate::egress::{Egress, Watches};
use crate::host_check;
use crate::model::action::{Action, Milestone, Standing};
use crate::model::network::Network;
use crate::model::reservation::Reservation;
use crate::model::router::PeerCatalog;
use crate::proxy_health::{ProxyCheck, ProxyHealth};
use crate::report::{Announced, Fresh, PendingRequest, Reports};
use crate::unprotected::UnprotectedMonitor;

/// By then the last agent's addresses have lapsed, so its rules protect nothing.
const RULES_EXPIRE: Time = ADDRESS_LIFETIME.saturating_add(Duration::from_secs(1));

/// What the agent hears and a static pod does not.
pub enum ApiInput {
    Assignments(Change<VipAssignment>),
    /// The assignments that select pods, whichever nodes they name.
    Selecting(Change<VipAssignment>),
    /// This node's pods.
    Pods(Change<Pod>),
    Namespaces(Change<Plain>),
    VipNodes(Change<VipNode>),
    /// This machine's own Node.
    Node(Change<Plain>),
    Peers(Change<BgpPeer>),
    Secrets(Change<Secret>),
    /// The API servers' own addresses.
    Servers(Vec<SocketAddr>),
    /// The result of a health check of this node's Cilium agent.
    Cilium(CiliumAgent),
    /// The same for its service proxy.
    Proxy(ProxyCheck),
    Answer(PendingRequest, Reply),
    /// The last [`Request::Save`] has ended.
    Saved(Result<(), String>),
}

/// Slow work, which goes on beside the main loop.
pub enum Request {
    Call(PendingRequest, Call),
    Save(Save),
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
    /// The addresses that this node is to hold with no standby.
    unprotected: BTreeSet<Address>,
    /// The plans from the disk that the last agent was carrying out a moment ago.
    admitted_from_disk: BTreeSet<Address>,
    peer_nodes: BTreeMap<String, Vec<Link>>,
    /// The other nodes whose labels can be handed over.
    heeding: BTreeSet<String>,
    catalog: PeerCatalog,
    lookout: UnprotectedMonitor,
    connections: Connections,
    egress: Egress,
    leases: DhcpClients,
    /// What has been ordered by UPnP.
    forwarded: BTreeMap<Address, Forwarding>,
    proxy: ProxyHealth,
    /// Until it has plans, from the API or the disk, the agent leaves the rules, routes and file of the last one alone.
    informed: bool,
    saves: SaveSchedule,
    next_survey: Time,
}

/// Where an assignment has come from.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    Disk,
    List,
    /// An event of the watch, or a reply.
    Change,
}

fn prepare_dataplane(spec: &VipAssignmentSpec, name: &str, node: &mut LocalNode) {
    if !spec.freed && spec.named().any(|named| named == name) {
        node.dataplane.prepare(spec, &node.ownership.env.network);
    } else {
        node.dataplane.abandon(spec.address);
    }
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
            reports: Reports::new(name, calendar, safeguards),
            assignments: BTreeMap::new(),
            urgent: BTreeSet::new(),
            unprotected: BTreeSet::new(),
            admitted_from_disk: BTreeSet::new(),
            peer_nodes: BTreeMap::new(),
            heeding: BTreeSet::new(),
            catalog: PeerCatalog::default(),
            lookout: UnprotectedMonitor::default(),
            connections: Connections::default(),
            egress: Egress::default(),
            leases: DhcpClients::new(seed),
            forwarded: BTreeMap::new(),
            proxy: ProxyHealth::default(),
            informed: false,
            saves: SaveSchedule::default(),
            next_survey: Time::ZERO,
        };
        agent.survey();
        agent.set_network(network);
        for address in left {
            agent.node.ownership.adopt(address);
            agent.node.dataplane.adopt(address);
        }
        agent
    }

    /// Carries on from what the last agent saved. After a long stop, no plan leads to a claim until it is confirmed.
    pub fn recall(&mut self, now: Time, recalled: Recalled) {
        let ownership = &mut self.node.ownership;
        ownership.set_time(now);
        let carries_on =
            recalled.is_restart() || ownership.has_adopted() || !ownership.env.safeguards.has(Safeguard::DoubtOldPlans);
        if !recalled.reserved_for().is_zero() {
            ownership.env.reservation = Reservation::inherited(now + recalled.reserved_for());
        }
        self.saves.inherit(&recalled, now);
        let memory = recalled.memory;
        self.egress.recall(memory.egress, recalled.heartbeat.is_some());
        ownership.env.api_servers = memory.servers;
        ownership.set_peer_nodes(memory.peer_nodes.clone());
        self.peer_nodes = memory.peer_nodes;
        self.connections.keys = memory.keys;
        for spec in memory.plans {
            let address = spec.address;
            self.apply(VipAssignment::new(&address.name(), spec), Source::Disk);
            if carries_on && !memory.held_back.contains(&address) {
                self.admitted_from_disk.insert(address);
                self.node.ownership.admit(address);
            }
        }
        // A session's End-of-RIB would drop the routes that are held back.
        if carries_on {
            self.node.set_peers(memory.peers);
        }
        self.become_informed();
    }

    pub fn set_calendar(&mut self, calendar: Calendar) {
        self.reports.calendar = calendar;
    }

    /// No [`ApiInput::Proxy`] will come, so what the last agent reported must not stand.
    pub fn ignore_service_proxy(&mut self) {
        self.reports.vip_node.ignores_proxy = true;
    }

    /// Treats any takeover as a large one. The simulation does that, because it has few addresses.
    pub fn take_few_for_many(&mut self) {
        self.node.ownership.env.few_are_many = true;
    }

    pub fn memory(&self) -> Memory {
        Memory {
            servers: self.node.ownership.env.api_servers.clone(),
            peers: self.node.peers.clone(),
            plans: self.assignments.values().map(|assignment| assignment.spec.clone()).collect(),
            peer_nodes: self.peer_nodes.clone(),
            held_back: self.node.ownership.held_back().collect(),
            keys: self.connections.keys.clone(),
            egress: self.egress.remembered(),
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

    /// See [`Egress::choose_watches`].
    pub fn choose_watches(&mut self) -> Watches {
        self.egress.choose_watches()
    }

    pub fn spec(&self, address: Address) -> Option<&VipAssignmentSpec> {
        self.assignments.get(&address).map(|assignment| &assignment.spec)
    }

    pub fn metrics(&self) -> Vec<Metric> {
        let mut metrics =
            self.node.metrics(|address| service_labels(self.spec(address).map_or(&[], |spec| spec.services())));
        metrics.push(self.front.metric());
        metrics.extend(self.connections.metrics());
        metrics
    }

    pub fn observe(&mut self, now: Time, input: ApiInput) {
        self.node.ownership.set_time(now);
        match input {
            ApiInput::Assignments(change) => self.observe_assignments(change),
            ApiInput::Selecting(change) => {
                if self.egress.observe_plans(change, now) {
                    self.save_soon();
                }
            }
            ApiInput::Pods(change) => self.egress.observe_pods(change),
            ApiInput::Namespaces(change) => self.egress.observe_namespaces(change),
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
            ApiInput::Servers(servers) => self.set_servers(servers),
            ApiInput::Cilium(state) => self.reports.vip_node.wanted.cilium = Some(state),
            ApiInput::Answer(request, reply) => self.answered(request, reply),
            ApiInput::Proxy(check) => {
                let wanted = &mut self.reports.vip_node.wanted;
                wanted.service_proxy = self.proxy.record(check, wanted.cilium, now).or(wanted.service_proxy);
            }
            ApiInput::Saved(result) => {
                for address in self.saves.finish(result.is_ok(), now) {
                    self.review(address);
                }
                self.reports.vip_node.wanted.state_dir_error = result.err();
            }
        }
    }

    /// Call it until it returns nothing, whenever [`Core::poll`] has returned nothing.
    pub fn poll_request(&mut self, now: Time) -> Option<Request> {
        self.node.ownership.set_time(now);
        if self.next_survey <= now {
            self.survey();
        }
        let (ownership, saves) = (&self.node.ownership, &self.saves);
        let announced = |address| {
            let peers = ownership.routed.advertised_to(address).join(", ");
            // A restart of the agent or of a session rewrites no status.
            let is_settled = !peers.is_empty() || !ownership.routed.awaits_session(address, now);
            Announced {
                standing: ownership.standing(address),
                advertised_to: is_settled.then_some(peers),
                could_be_revived: saves.could_revive(address),
                drain: self.connections.progress(address),
            }
        };
        if let Some((request, call)) = self.reports.next_call(&self.assignments, announced, now) {
            return Some(Request::Call(request, call));
        }
        if !self.informed {
            return None;
        }
        let heartbeat = Heartbeat { reserved_for: ownership.env.reservation.remaining(now) };
        let mut saves = std::mem::take(&mut self.saves);
        let save = saves.start(heartbeat, || self.memory(), now);
        self.saves = saves;
        save.map(Request::Save)
    }

    fn survey(&mut self) {
        let ownership = &self.node.ownership;
        let held_back = ownership.held_back().filter(|address| *ownership.standing(*address) == Standing::Away);
        for address in held_back.chain(ownership.routed.unconfirmed()) {
            if self.reports.listed {
                self.reports.reader.read_once(address, ownership.env.now);
            }
        }
        let env = &mut self.node.ownership.env;
        self.next_survey = next_beat(env.now, BETWEEN_SURVEYS);
        env.static_pod_addresses = self.front.locks.static_pod_addresses();
        let wanted = &mut self.reports.vip_node.wanted;
        survey::fill(wanted, &self.node.ownership, &self.unprotected, &self.assignments);
        wanted.findings = host_check::findings(&self.node.settings, self.node.network());
        self.lookout.choose_targets(&self.name, &wanted.links, &self.peer_nodes);
        self.report_unreachable();
        self.report_channel();
        self.report_egress();
    }

    fn look_out(&mut self, now: Time) {
        self.node.out.extend(self.lookout.round(now).into_iter().map(Output::Ping));
        self.report_unreachable();
    }

    fn report_unreachable(&mut self) {
        self.reports.vip_node.wanted.unreachable_addresses = self.lookout.unreachable().take(LIMIT).collect();
    }

    fn set_servers(&mut self, servers: Vec<SocketAddr>) {
        let known = &mut self.node.ownership.env.api_servers;
        if servers.is_empty() || servers == *known {
            return;
        }
        let old = std::mem::replace(known, servers.clone());
        // A plan for an API server's own address is refused.
        for server in old.iter().chain(&servers) {
            self.give_plan(Address(server.ip()));
        }
        self.egress.mark_dirty();
        self.save_soon();
    }

    fn save_soon(&mut self) {
        self.saves.mark_dirty(self.node.now(), self.assignments.len());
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
        self.review_surroundings();
        let taken = self.front.handover.network_was_read(self.node.now());
        for &address in &taken {
            self.node.ownership.adopt(address);
            self.give_plan(address);
            self.review(address);
        }
        if !taken.is_empty() {
            self.review_control_plane();
        }
    }

    fn review_control_plane(&mut self) {
        self.front.review(&self.assignments, &mut self.node);
        for (address, backends) in self.front.reported() {
            self.reports.update_extras(address, |extras| extras.backends = backends.into());
        }
    }

    fn review(&mut self, address: Address) {
        if let Some(assignment) = self.assignments.get(&address) {
            let with_static_pod = self.is_with_static_pod(&assignment.spec);
            self.reports.review(assignment, self.node.standing(address), with_static_pod, self.node.now());
        }
        self.review_connections([address]);
        self.review_routers(address);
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
            Some(Fresh::LeaseRenewed(sent)) => self.node.ownership.env.reservation.lease_renewed(sent),
            None => {}
        }
    }

    fn react(&mut self, action: Action) {
        let now = self.node.now();
        match action {
            Action::ReadPlan(address) => self.reports.reader.read(address, now),
            Action::ExpectPlan(address) => self.reports.reader.expect_plan(address, now),
            Action::Changed(address) => {
                self.review(address);
                self.front.handover.mark_dirty(address, false);
            }
            Action::ProbedFree(_) => self.save_soon(),
            Action::Reached(address, Milestone::Restored) => self.reports.labeller.prompt_cilium(address, now),
            Action::Reached(address, Milestone::TookOver { outage, after_silence, among_many }) => {
                if among_many {
                    self.report_in_bulk(address);
                }
                self.reports.took_over(address, outage, after_silence, now);
                if after_silence {
                    self.give_head_start(address);
                }
            }
            _ => {}
        }
    }

    /// An address that a Cilium policy may follow keeps to its own report, which also clears the old holder's CiliumNode.
    fn report_in_bulk(&mut self, address: Address) {
        let Some(assignment) = self.assignments.get(&address).filter(|found| !found.may_be_followed()) else { return };
        let is_heeded = |holder: &&str| self.heeding.contains(*holder) && !assignment.spec.settings.unlabelled;
        if let Some(holder) = assignment.agreed_holder().filter(is_heeded) {
            self.reports.in_bulk.add(address, holder, assignment.spec.term, self.node.now());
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
            Input::HostPorts(ref ports) => {
                self.reports.vip_node.wanted.host_ports = ports.iter().take(LIMIT).copied().collect()
            }
            Input::PingReply(from) => {
                self.lookout.handle_reply(from);
                let affected = self.connections.handle_ping_reply(from);
                self.review_connections(affected);
            }
            Input::Tracker(tally) => {
                let affected = self.connections.set_status(*tally);
                self.report_channel();
                return self.review_connections(affected);
            }
            Input::Dhcp(link, answer) => {
                self.leases.handle_answer(link, answer, self.node.network(), now);
                return self.report_leases();
            }
            Input::Forwarded(address, status) => {
                return self.reports.update_extras(address, |extras| extras.upnp = Some(status));
            }
            Input::Checked(..) | Input::Settings(_) => self.front.handover.due = Some(Time::ZERO),
            Input::Sessions(ref peerings) => self.reports.vip_node.wanted.peerings = peerings.clone(),
            _ => {}
        }
        self.node.handle(input);
    }

    fn poll(&mut self, now: Time) -> Option<Output> {
        self.node.ownership.set_time(now);
        if now >= RULES_EXPIRE {
            self.node.dataplane.take_over_rules();
        }
        loop {
            match self.node.next_step() {
                Some(Step::Output(output)) => return Some(output),
                Some(Step::Action(action)) => self.react(action),
                None if self.review_egress() => {}
                None if self.front.handover.due.is_some_and(|due| due <= now) => self.review_control_plane(),
                None if self.lookout.poll_timeout().is_some_and(|due| due <= now) => self.look_out(now),
                None if self.connections.poll_timeout().is_some_and(|due| due <= now) => {
                    let affected = self.connections.handle_timeout(now);
                    self.review_connections(affected);
                }
                None if self.node.dataplane.update_vlans(!self.leases.is_ending()) => {}
                None if self.leases.poll_timeout().is_some_and(|due| due <= now) => self.ask_for_leases(),
                None if self.front.share_sessions(&mut self.node) => {}
                None => return None,
            }
        }
    }

    fn poll_timeout(&self) -> Time {
        // Nothing signals that a static pod has taken the BGP sessions or given them up.
        let look = (!self.node.peers.is_empty()).then(|| self.node.now() + 2 * LOOK_EVERY);
        let save = self.saves.poll_timeout().filter(|_| self.informed);
        let times = [
            look,
            save,
            self.front.handover.due,
            self.reports.poll_timeout(),
            self.lookout.poll_timeout(),
            self.connections.poll_timeout(),
            self.egress.poll_timeout(),
            self.leases.poll_timeout(),
        ];
        times.into_iter().flatten().fold(self.node.ownership.poll_timeout().min(self.next_survey), Time::min)
    }

    fn node(&mut self) -> &mut LocalNode {
        &mut self.node
    }

    fn has_urgent_request(&self) -> bool {
        self.reports.status.head_start.is_some()
    }
}
