//! The DaemonSet's agent. It only wires the plans, the node, the features and the reports to each
//! other.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_cluster::call::{Call, Kind, Reply};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::metric::{Metric, service_labels};
use holdfast_cluster::networks::Networks;
use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::{Calendar, Time, next_beat};
use holdfast_cluster::view::{EndpointSlice, Plain, Pod, Secret, Service};
use holdfast_crds::cilium::{CiliumAgent, CiliumMode};
use holdfast_crds::timing::ADDRESS_LIFETIME;
use holdfast_crds::{Address, BgpPeer, VipAssignment, VipAssignmentSpec, VipNode};

use super::api_front::ApiFront;
use super::entry::Core;
use super::features::Features;
use super::memory::{Heartbeat, Memory, Recalled, Save, SaveSchedule};
use super::node::{LocalNode, Step};
use super::vip_node::VipNodeBuilder;
use crate::control_plane::locks::{Lock, Locks};
use crate::egress::Watches;
use crate::feature::{Event, Need};
use crate::io::{Input, Output};
use crate::model::action::{Action, AddressReport};
use crate::model::network::Network;
use crate::model::reservation::Reservation;
use crate::model::router::PeerCatalog;
use crate::plans::{PlanChange, Plans, Update};
use crate::proxy_health::ProxyCheck;
use crate::report::{Announced, Fence, Fresh, PendingRequest, Reports};

/// After this long the last agent's addresses have lapsed, so its rules protect nothing.
const RULES_EXPIRE: Time = ADDRESS_LIFETIME.saturating_add(Duration::from_secs(1));
const BETWEEN_SAMPLES: Duration = Duration::from_secs(1);

/// What the agent hears and a static pod does not.
pub enum ApiInput {
    Assignments(Change<VipAssignment>),
    /// The assignments that select pods, whichever nodes they name.
    Selecting(Change<VipAssignment>),
    /// This node's pods.
    Pods(Change<Pod>),
    Namespaces(Change<Plain>),
    /// The Services of type LoadBalancer.
    Services(Change<Service>),
    Slices(Change<EndpointSlice>),
    /// The objects of a kind that lists pod networks.
    Networks(Kind, Change<Networks>),
    VipNodes(Change<VipNode>),
    /// This machine's own Node.
    Node(Change<Plain>),
    Peers(Change<BgpPeer>),
    /// The Secret with this name.
    Secret(String, Change<Secret>),
    /// The API servers' own addresses.
    Servers(Vec<SocketAddr>),
    /// The result of a health check of this node's Cilium agent, with its mode if that has been read.
    Cilium(CiliumAgent, Option<CiliumMode>),
    /// The result of a health check of this node's service proxy.
    Proxy(ProxyCheck),
    Answer(PendingRequest, Reply),
    /// The last [`Request::Save`] has ended.
    Saved(Result<(), String>),
}

/// Slow work, which goes on beside the main loop.
pub enum Request {
    Call(PendingRequest, Call),
    Save(Box<Save>),
}

pub struct Agent {
    plans: Plans,
    node: LocalNode,
    front: ApiFront,
    features: Features,
    catalog: PeerCatalog,
    vip_node: VipNodeBuilder,
    reports: Reports,
    saves: SaveSchedule,
    next_sample: Time,
}

impl Agent {
    /// The agent adopts the addresses that the last one has left in `network`.
    pub fn new(
        name: &str,
        network: Network,
        locks: Box<dyn Locks>,
        calendar: Calendar,
        safeguards: Safeguards,
        seed: u64,
    ) -> Self {
        let left: Vec<_> = network
            .found
            .keys()
            .copied()
            .filter(|address| !locks.is_held_by_another(Lock::Acting(*address)))
            .collect();
        let mut agent = Self {
            plans: Plans::new(name),
            node: LocalNode::new(safeguards, seed),
            front: ApiFront::new(locks),
            features: Features::new(seed),
            catalog: PeerCatalog::default(),
            vip_node: VipNodeBuilder::default(),
            reports: Reports::new(name, calendar, safeguards),
            saves: SaveSchedule::default(),
            next_sample: Time::ZERO,
        };
        agent.sample();
        agent.handle(Time::ZERO, Input::Network(network));
        for address in left {
            agent.node.ownership_mut().adopt(address);
            agent.node.dataplane_mut().adopt(address);
        }
        agent
    }

    /// Carries on from what the last agent saved. After a long stop, no plan leads to a claim until
    /// it is confirmed.
    pub fn recall(&mut self, now: Time, recalled: Recalled) {
        let ownership = self.node.ownership_mut();
        ownership.set_time(now);
        let carries_on = recalled.is_restart()
            || ownership.has_adopted()
            || !ownership.env().safeguards.has(Safeguard::DoubtOldPlans);
        if !recalled.reserved_for().is_zero() {
            *ownership.reservation() = Reservation::inherited(now + recalled.reserved_for());
        }
        self.saves.inherit(&recalled, now);
        let is_restart = recalled.is_restart();
        let Memory {
            servers,
            peers,
            plans,
            peer_nodes,
            control_plane,
            held_back,
            keys,
            egress,
            liveness,
            backends,
        } = recalled.memory;
        ownership.set_api_servers(servers);
        ownership.set_peer_nodes(peer_nodes);
        for (node, addresses) in control_plane {
            ownership.set_control_plane(&node, addresses);
        }
        self.features.egress.recall(egress, recalled.heartbeat.is_some());
        self.features.connections.keys = keys;
        // After a long stop, other pods may have the addresses of those on the disk.
        if is_restart {
            self.features.liveness.recall(liveness, now);
            self.features.avoidance.recall(backends);
        }
        let changes =
            self.plans.recall(plans, |address| carries_on && !held_back.contains(&address));
        self.follow_plans(changes);
        // A session's End-of-RIB would drop the routes that are held back, and those whose plans the
        // last agent had no time to save.
        let lacks_plans = self.plans.specs().len() == 0 || self.node.ownership().has_adopted();
        if carries_on && !lacks_plans {
            self.node.set_peers(peers);
        }
    }

    pub fn memory(&self) -> Memory {
        Memory {
            servers: self.node.env().api_servers.clone(),
            peers: self.node.peers().into(),
            plans: self.plans.specs().cloned().collect(),
            peer_nodes: self.node.env().peer_nodes.by_name().clone(),
            control_plane: self.node.env().control_plane.clone(),
            held_back: self.node.ownership().held_back().collect(),
            keys: self.features.connections.keys.clone(),
            egress: self.features.egress.remembered(),
            liveness: self.features.liveness.remembered(),
            backends: self.features.avoidance.remembered(),
        }
    }

    pub fn set_calendar(&mut self, calendar: Calendar) {
        self.reports.set_calendar(calendar);
    }

    /// No [`ApiInput::Proxy`] will come.
    pub fn ignore_service_proxy(&mut self) {
        self.vip_node.ignore_service_proxy();
    }

    /// The simulation lowers the size from which a takeover counts as large, because it has few
    /// addresses.
    pub fn set_bulk_threshold(&mut self, addresses: usize) {
        self.node.ownership_mut().set_bulk_threshold(addresses);
    }

    pub fn has_unsaved_changes(&self) -> bool {
        self.plans.is_known() && self.saves.is_dirty()
    }

    pub fn is_listed(&self) -> bool {
        self.plans.is_listed()
    }

    pub fn secret_names(&self) -> &BTreeSet<String> {
        self.catalog.secret_names()
    }

    pub fn needs_slices(&self) -> bool {
        self.features.avoidance.needs_slices()
    }

    /// See [`Egress::choose_watches`](crate::egress::Egress::choose_watches).
    pub fn choose_watches(&mut self) -> Watches {
        self.features.egress.choose_watches()
    }

    pub fn spec(&self, address: Address) -> Option<&VipAssignmentSpec> {
        self.plans.spec(address)
    }

    pub fn metrics(&self) -> Vec<Metric> {
        let mut metrics = self.node.metrics(|address| {
            service_labels(self.spec(address).map_or(&[], |spec| spec.services()))
        });
        metrics.push(self.front.metric());
        metrics.push(self.features.liveness.metric());
        metrics.extend(self.features.connections.metrics());
        metrics
    }

    pub fn observe(&mut self, now: Time, input: ApiInput) {
        self.node.ownership_mut().set_time(now);
        match input {
            ApiInput::Assignments(change) => self.observe_assignments(change),
            ApiInput::Selecting(change) => {
                if self.features.egress.observe_plans(change, now) {
                    self.save_soon();
                }
            }
            ApiInput::Pods(change) => self.features.egress.observe_pods(change),
            ApiInput::Namespaces(change) => self.features.egress.observe_namespaces(change),
            ApiInput::Networks(kind, change) => self.features.egress.observe_networks(kind, change),
            ApiInput::Services(change) => self.features.avoidance.observe_services(change),
            ApiInput::Slices(change) => self.features.avoidance.observe_slices(change),
            ApiInput::VipNodes(change) => self.observe_vip_nodes(change),
            ApiInput::Node(change) => {
                self.reports.observe_node(change, now);
                self.select_peers();
            }
            ApiInput::Peers(change) => {
                self.catalog.observe_peers(change);
                self.select_peers();
            }
            ApiInput::Secret(name, change) => {
                self.catalog.observe_secret(name, change);
                self.select_peers();
            }
            ApiInput::Servers(servers) => self.set_servers(servers),
            ApiInput::Cilium(state, mode) => {
                if let Some(mode) = mode {
                    self.features.avoidance.set_cilium_balances(mode.load_balancer);
                }
                self.vip_node.set_cilium(state, mode);
            }
            ApiInput::Proxy(check) => self.vip_node.record_proxy_check(check, now),
            ApiInput::Answer(request, reply) => self.answered(request, reply),
            ApiInput::Saved(result) => {
                for address in self.saves.finish(result.is_ok(), now) {
                    self.address_changed(address);
                }
                self.vip_node.set_state_dir_error(result.err());
            }
        }
    }

    /// Call this until it returns nothing, whenever [`Core::poll`] has returned nothing.
    pub fn poll_request(&mut self, now: Time) -> Option<Request> {
        self.node.ownership_mut().set_time(now);
        if self.next_sample <= now {
            self.sample();
        }
        let view = self.node.view(&self.plans);
        if let Some(spec) =
            self.vip_node.build(self.features.all_mut(), &view, self.reports.stored_vip_node())
        {
            self.reports.set_vip_node(spec, now);
        }
        let announced = |address| Announced {
            standing: view.standing(address),
            advertised_to: view.ownership.routed().report(address, now),
            could_be_revived: self.saves.could_revive(address),
        };
        if let Some((request, call)) = self.reports.next_call(&self.plans, announced, now) {
            return Some(Request::Call(request, call));
        }
        if !self.plans.is_known() {
            return None;
        }
        let heartbeat = Heartbeat { reserved_for: view.env.reservation.remaining(now) };
        let mut saves = std::mem::take(&mut self.saves);
        let save = saves.start(heartbeat, || self.memory(), now);
        self.saves = saves;
        save.map(|save| Request::Save(save.into()))
    }

    /// Looks at whatever changes with no signal.
    fn sample(&mut self) {
        let now = self.node.now();
        self.next_sample = next_beat(now, BETWEEN_SAMPLES);
        for address in self.node.ownership().unconfirmed() {
            self.reports.read_once(address, now);
        }
        self.node.ownership_mut().set_static_pod_addresses(self.front.static_pod_addresses());
        self.vip_node.sample(&self.node);
    }

    fn observe_assignments(&mut self, change: Change<VipAssignment>) {
        let is_list = matches!(change, Change::Listed(_));
        let changes = self.plans.observe(change);
        self.follow_plans(changes);
        if is_list {
            self.node
                .ownership_mut()
                .remove_unplanned(|address| self.plans.get(*address).is_some());
            self.reports.assignments_were_listed(self.node.now());
            self.select_peers();
        }
    }

    fn follow_plans(&mut self, changes: Vec<PlanChange>) {
        if self.front.publish_addresses(&self.plans, &mut self.node) {
            self.vip_node.mark_dirty();
            self.notify(Event::Network);
        }
        for change in changes {
            match change {
                PlanChange::Stored(address, update) => self.plan_stored(address, update),
                PlanChange::Removed(address) => {
                    self.front.drop_plan(address, &mut self.node);
                    self.node.dataplane_mut().abandon(address);
                    self.reports.forget(address, self.node.now());
                    self.notify(Event::Address(address));
                    self.save_soon();
                }
            }
        }
        if self.plans.is_known() {
            self.node.dataplane_mut().take_over_rules();
            self.node.dataplane_mut().take_over_routes();
        }
    }

    fn plan_stored(&mut self, address: Address, update: Update) {
        let Some(spec) = self.plans.spec(address) else { return };
        if update.spec_changed {
            self.node.prepare(spec, self.plans.node());
            self.front.set_plan(spec, self.plans.node(), &mut self.node);
            // A drain may have ended, or a node that the routers sent clients to may have left.
            self.node.doubt_connections(address);
            if spec.freed && update.confirmation.is_some() {
                self.saves.freed(address);
            }
        }
        if update.term_rose {
            self.reports.cancel_read(address);
        }
        let ownership = self.node.ownership_mut();
        let was_held_back = ownership.is_held_back(address);
        if let Some(confirmation) = update.confirmation {
            ownership.confirm(address, confirmation);
        } else if self.plans.is_carried_on(address) {
            ownership.admit(address);
        }
        // After a restore of etcd, what other agents have said of newer plans no longer counts.
        if update.term_fell {
            ownership.plan_was_read(address);
        }
        if update.spec_changed || was_held_back != ownership.is_held_back(address) {
            self.save_soon();
        }
        self.address_changed(address);
    }

    fn answered(&mut self, request: PendingRequest, reply: Reply) {
        let was_read = matches!(request, PendingRequest::Read(..));
        match self.reports.answered(request, reply, self.node.now()) {
            Some(Fresh::Assignment(assignment, fence)) => {
                let address = assignment.spec.address;
                self.take_reply(assignment, fence);
                if was_read {
                    self.node.ownership_mut().plan_was_read(address);
                }
            }
            Some(Fresh::Gone(address)) => {
                let change = self.plans.remove(address);
                self.follow_plans(vec![change]);
            }
            Some(Fresh::LeaseRenewed(sent)) => {
                self.node.ownership_mut().reservation().lease_renewed(sent)
            }
            None => {}
        }
    }

    /// Unlike the watch, a reply is known to be newer than its request. It may also no longer name
    /// this node.
    fn take_reply(&mut self, mut assignment: VipAssignment, fence: Fence) {
        let address = assignment.spec.address;
        if self.plans.get(address).is_none() {
            return;
        }
        assignment.trim();
        let name = self.plans.node();
        let may_label =
            assignment.agreed_holder() == Some(name) && !assignment.spec.settings.unlabelled;
        let is_named = assignment.spec.named().any(|node| node == name);
        let changes = self.plans.observe(Change::Applied(assignment));
        let must_go = !is_named && !changes.is_empty();
        self.follow_plans(changes);
        if must_go {
            let change = self.plans.remove(address);
            self.follow_plans(vec![change]);
        }
        if may_label {
            self.reports.allow_label(address, fence, self.node.now());
        }
    }

    fn observe_vip_nodes(&mut self, change: Change<VipNode>) {
        let name = self.plans.node().to_owned();
        let changed = change.by_name(self.node.env().peer_nodes.by_name().keys().chain([&name]));
        if let Some(ours) = changed.get(&name) {
            let status = ours.as_ref().and_then(|ours| ours.status.as_ref());
            self.node
                .ownership_mut()
                .set_probe_ahead(status.map(|status| status.spares.clone()).unwrap_or_default());
            self.reports.observe_vip_node(ours.as_ref().map(|ours| ours.spec.clone()));
            self.vip_node.mark_dirty();
        }
        let others = changed.iter().filter(|(node, _)| **node != name);
        let links = others.map(|(node, object)| {
            (node.clone(), object.iter().flat_map(|object| object.spec.links.clone()).collect())
        });
        // Every agent hears of every VipNode, and most changes are about something else.
        let mut is_changed = self.node.ownership_mut().set_peer_nodes(links);
        for (node, object) in changed.iter().filter(|(node, _)| **node != name) {
            let reports = object.iter().map(|object| &object.spec);
            let addresses = reports.flat_map(|report| {
                report.control_plane_addresses.iter().chain(&report.static_pod_addresses)
            });
            is_changed |=
                self.node.ownership_mut().set_control_plane(node, addresses.copied().collect());
        }
        for (node, object) in &changed {
            self.notify(Event::VipNode(node, object.as_ref()));
        }
        if is_changed {
            self.notify(Event::Network);
            self.save_soon();
        }
    }

    fn set_servers(&mut self, servers: Vec<SocketAddr>) {
        if servers.is_empty() || servers == self.node.env().api_servers {
            return;
        }
        let old = self.node.ownership_mut().set_api_servers(servers.clone());
        // A plan for an API server's own address is refused.
        for server in old.iter().chain(&servers) {
            self.front.resume_plan(Address(server.ip()), &self.plans, &mut self.node);
        }
        self.notify(Event::Network);
        self.save_soon();
    }

    /// No session starts before the plans are known, because its End-of-RIB would drop the routes
    /// of the last agent.
    fn select_peers(&mut self) {
        if self.plans.is_listed()
            && let Some(peers) = self
                .reports
                .node_labels()
                .and_then(|labels| self.catalog.select(labels, self.node.peers()))
            && peers != self.node.peers()
        {
            self.node.set_peers(peers);
            self.front.mark_dirty();
            self.save_soon();
        }
    }

    fn network_was_read(&mut self) {
        for spec in self.plans.specs() {
            self.node.prepare(spec, self.plans.node());
        }
        self.notify(Event::Network);
        let taken = self.front.network_was_read(&self.plans, &mut self.node);
        for &address in &taken {
            self.address_changed(address);
        }
        if !taken.is_empty() {
            self.update_control_plane();
        }
    }

    fn update_control_plane(&mut self) {
        for address in self.front.update(&self.plans, &mut self.node) {
            self.report_address(address);
        }
    }

    fn address_changed(&mut self, address: Address) {
        if let Some(assignment) = self.plans.get(address) {
            let with_static_pod = self.front.is_with_static_pod(&assignment.spec);
            self.reports.update_address(
                assignment,
                self.node.standing(address),
                with_static_pod,
                self.node.now(),
            );
        }
        self.notify(Event::Address(address));
        self.report_address(address);
    }

    fn report_address(&mut self, address: Address) {
        if self.plans.get(address).is_some() {
            let mut report = AddressReport {
                backends: self.front.backends(address),
                ..AddressReport::default()
            };
            for feature in self.features.all() {
                feature.report_address(address, &self.node.view(&self.plans), &mut report);
            }
            self.reports.set_extras(address, report);
        }
    }

    fn notify(&mut self, event: Event) {
        let mut needs = Vec::new();
        for feature in self.features.all_mut() {
            feature.on_change(event, &self.node.view(&self.plans), &mut needs);
        }
        self.meet(needs);
    }

    /// Returns whether a feature has needed anything.
    fn poll_features(&mut self) -> bool {
        let mut needs = Vec::new();
        for feature in self.features.all_mut() {
            feature.poll(&self.node.view(&self.plans), &mut needs);
        }
        let has_worked = !needs.is_empty();
        self.meet(needs);
        has_worked
    }

    fn meet(&mut self, needs: Vec<Need>) {
        for need in needs {
            match need {
                Need::Output(output) => self.node.emit(output),
                Need::ConnectionRules(address, rules) => {
                    self.node.dataplane_mut().set_connection_rules(address, rules);
                    self.features.egress.mark_dirty(address);
                }
                Need::Outward(links) => self.node.dataplane_mut().set_outward(links),
                Need::Egress(rules) => self.node.dataplane_mut().set_egress(rules),
                Need::Tenure(address, tenure) => {
                    self.node.ownership_mut().set_tenure(address, tenure)
                }
                Need::IgnoreDhcpPings(address, ignores) => {
                    self.node.dataplane_mut().ignore_dhcp_pings(address, ignores)
                }
                Need::WatchNodes(watches) => self.features.liveness.watch_nodes(watches),
                Need::WatchHops(rings) => self.features.liveness.watch_hops(rings),
                Need::Silences(silences) => {
                    self.node.ownership_mut().set_silences(silences);
                    self.notify(Event::Silence);
                }
                Need::Save => self.save_soon(),
                Need::Report => self.vip_node.mark_dirty(),
                Need::ReportAddress(address) => self.report_address(address),
            }
        }
    }

    fn save_soon(&mut self) {
        self.saves.mark_dirty(self.node.now(), self.plans.specs().len());
    }

    fn update_vlans(&mut self) -> bool {
        let dhcp = &self.features.dhcp;
        self.node.dataplane_mut().update_vlans(dhcp.vlans(), !dhcp.is_ending())
    }
}

impl Core for Agent {
    fn handle(&mut self, now: Time, input: Input) {
        self.node.ownership_mut().set_time(now);
        self.vip_node.handle(&input);
        self.notify(Event::Input(&input));
        if matches!(input, Input::Checked(..) | Input::Settings(_) | Input::Errors(_)) {
            self.front.mark_dirty();
        }
        let is_network = matches!(input, Input::Network(_));
        self.node.handle(input);
        if is_network {
            self.network_was_read();
        }
    }

    fn poll(&mut self, now: Time) -> Option<Output> {
        self.node.ownership_mut().set_time(now);
        if now >= RULES_EXPIRE {
            self.node.dataplane_mut().take_over_rules();
        }
        loop {
            match self.node.next_step() {
                Some(Step::Output(output)) => return Some(output),
                Some(Step::Action(Action::Changed(address))) => {
                    self.address_changed(address);
                    self.front.address_changed(address);
                }
                Some(Step::Action(Action::ProbedFree(_))) => self.save_soon(),
                Some(Step::Action(action)) => self.reports.handle(action, &self.plans, now),
                None if self.front.is_due(now) => self.update_control_plane(),
                // A first DHCP query needs its VLAN's link.
                None if self.update_vlans() => {}
                None if self.poll_features() => {}
                None if self.front.share_sessions(&mut self.node) => {}
                None => return None,
            }
        }
    }

    fn poll_timeout(&self) -> Time {
        let save = if self.plans.is_known() { self.saves.poll_timeout() } else { None };
        let features = self.features.all().map(|feature| feature.poll_timeout());
        let times = [save, self.front.poll_timeout(&self.node), self.reports.poll_timeout()]
            .into_iter()
            .chain(features);
        times.flatten().fold(self.node.poll_timeout().min(self.next_sample), Time::min)
    }

    fn node(&mut self) -> &mut LocalNode {
        &mut self.node
    }

    fn has_urgent_request(&self) -> bool {
        self.reports.is_urgent()
    }
}
