//! Carries out the handover of the agent's control-plane addresses, and gates and balances them by
//! the API servers' health.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use holdfast_cluster::metric::Metric;
use holdfast_cluster::time::Time;
use holdfast_crds::assignment::Backend;
use holdfast_crds::bgp::Advertisement;
use holdfast_crds::report::is_link_local;
use holdfast_crds::{Address, VipAssignmentSpec};

use super::node::LocalNode;
use crate::control_plane::backends::Backends;
use crate::control_plane::handover::{Event, Facts, Handover};
use crate::control_plane::locks::{LOOK_EVERY, Locks};
use crate::dataplane::Balancer;
use crate::host_check::can_balance;
use crate::io::{BgpOrder, Output};
use crate::model::network::Network;
use crate::model::plan::Plan;
use crate::plans::Plans;

pub struct ApiFront {
    handover: Handover,
    locks: Box<dyn Locks>,
    backends: BTreeMap<Address, Backends>,
    /// The BGP sessions have been left to the static pod.
    stepped_aside: bool,
}

impl ApiFront {
    pub fn new(locks: Box<dyn Locks>) -> Self {
        Self {
            handover: Handover::default(),
            locks,
            backends: BTreeMap::new(),
            stepped_aside: false,
        }
    }

    /// Whether the address is one that a static pod may have, and the handover has not given it to
    /// this agent.
    pub fn is_with_static_pod(&self, spec: &VipAssignmentSpec) -> bool {
        spec.purpose.properties().shared_with_static_pods && !self.handover.is_serving(spec.address)
    }

    /// Has the node carry out a changed plan, unless a static pod has the address.
    pub fn set_plan(&mut self, spec: &VipAssignmentSpec, name: &str, node: &mut LocalNode) {
        self.handover.mark_dirty(spec.address, spec.purpose.properties().shared_with_static_pods);
        if spec.freed {
            self.hand_back(spec.address, node);
        }
        if !self.is_with_static_pod(spec) {
            node.ownership_mut().set_plan(Plan::of(spec, name));
        }
    }

    /// Has the node carry out a plan that the agent has had for a while, unless a static pod has
    /// the address.
    pub fn resume_plan(&self, address: Address, plans: &Plans, node: &mut LocalNode) {
        let Some(spec) = plans.spec(address).filter(|spec| !self.is_with_static_pod(spec)) else {
            return;
        };
        let ownership = node.ownership_mut();
        ownership.set_plan(Plan::of(spec, plans.node()));
        if let Some(confirmation) = plans.confirmation(address) {
            ownership.confirm(address, confirmation);
        } else if plans.is_carried_on(address) {
            ownership.admit(address);
        }
    }

    pub fn drop_plan(&mut self, address: Address, node: &mut LocalNode) {
        self.hand_back(address, node);
        self.handover.leave(address);
        self.address_changed(address);
        node.ownership_mut().drop_plan(address);
    }

    /// A static pod that waits for the address gets it back, and the address stays in the kernel.
    fn hand_back(&mut self, address: Address, node: &mut LocalNode) {
        if self.handover.hand_back(address) {
            node.ownership_mut().forget(address);
        }
    }

    /// Returns the addresses that the agent has now taken from the static pod.
    pub fn network_was_read(&mut self, plans: &Plans, node: &mut LocalNode) -> Vec<Address> {
        let taken = self.handover.network_was_read(node.now());
        for &address in &taken {
            node.ownership_mut().adopt(address);
            self.resume_plan(address, plans, node);
        }
        taken
    }

    /// Notes which of the control plane's addresses this node may hold. Returns whether that is a
    /// change.
    pub fn publish_addresses(&self, plans: &Plans, node: &mut LocalNode) -> bool {
        let specs =
            plans.urgent().filter(|spec| spec.purpose.properties().health_gated && !spec.freed);
        let addresses = specs.map(|spec| spec.address).collect();
        node.ownership_mut().set_control_plane(plans.node(), addresses)
    }

    pub fn static_pod_addresses(&self) -> Vec<Address> {
        self.locks.static_pod_addresses()
    }

    pub fn address_changed(&mut self, address: Address) {
        self.handover.mark_dirty(address, false);
    }

    pub fn mark_dirty(&mut self) {
        self.handover.due = Some(Time::ZERO);
    }

    pub fn is_due(&self, now: Time) -> bool {
        self.handover.due.is_some_and(|due| due <= now)
    }

    pub fn poll_timeout(&self, node: &LocalNode) -> Option<Time> {
        // Nothing signals that a static pod has taken the BGP sessions or given them up.
        let look = (!node.peers().is_empty()).then(|| node.now() + 2 * LOOK_EVERY);
        look.into_iter().chain(self.handover.due).min()
    }

    /// Carries the handover on, and chooses the backends. Returns the control plane's addresses.
    pub fn update(&mut self, plans: &Plans, node: &mut LocalNode) -> Vec<Address> {
        let spec = |address| plans.spec(address);
        let plain = Advertisement::default();
        let facts = |address| Facts {
            is_planned: spec(address).is_some_and(|spec| !spec.freed),
            bgp: spec(address)
                .filter(|spec| spec.settings.announce().is_routed())
                .map(|spec| spec.settings.bgp.as_ref().unwrap_or(&plain)),
            is_advertised: !node.ownership().routed().advertised_to(address).is_empty(),
        };
        for event in self.handover.update_turns(facts, node.peers(), node.now(), &mut *self.locks) {
            match event {
                Event::ReadNetwork => node.dataplane_mut().read_network(),
                Event::StopActing(address) => node.ownership_mut().forget(address),
                Event::HandedBack(address) => {
                    node.hand_over(address);
                    tracing::info!(%address, "handed the address back to the static pod");
                }
            }
        }

        let mut servers = Vec::new();
        let mut balancers = Vec::new();
        let mut dropped = Vec::new();
        let mut patient = Vec::new();
        let mut previous = std::mem::take(&mut self.backends);
        for address in self.handover.addresses() {
            let Some(settings) =
                spec(address).filter(|spec| !spec.freed).map(|spec| &spec.settings)
            else {
                continue;
            };
            let Some(api) = &settings.api else { continue };
            let front = SocketAddr::new(address.0, api.port);
            let holding = node.standing(address).is_holding();
            let network = node.network();
            patient.extend(network.has_cilium.then_some(front));
            let mut known = api.backends.clone();
            if !can_balance(node.settings(), node.dataplane().errors(), address.family()) {
                known.retain(|server| network.foreign.contains(&server.ip()));
            }
            servers.extend(node.servers().own_candidates(address, api.server_port, network));
            if holding {
                servers.extend(&known);
            }
            let mut backends = previous.remove(&address).unwrap_or_default();
            let failed = backends.choose(&known, holding, node.servers(), &network.foreign);
            dropped.extend(failed.into_iter().map(|server| (front, server)));
            if !backends.serving.is_empty() {
                balancers.push(Balancer { front, backends: backends.serving.clone() });
            } else if let Some(server) =
                node.servers().bound_server(address, api.server_port, network)
            {
                balancers.push(Balancer { front, backends: vec![server] });
            } else if !settings.connections.drain_timeout().is_zero()
                && let Some(ip) = own_address(network, address, settings.interface.as_deref())
            {
                // A socket cannot outlive its address, but a translated connection can.
                balancers
                    .push(Balancer { front, backends: vec![SocketAddr::new(ip, api.server_port)] });
            }
            let own = node.servers().own_server(address, api.server_port, network);
            if let Some(healthy) =
                can_serve(address, own, &known, settings.announce().is_routed(), &backends, node)
            {
                node.ownership_mut().set_healthy(address, healthy);
            }
            self.backends.insert(address, backends);
        }
        node.check_servers(servers);
        node.dataplane_mut().balance(balancers, dropped);
        node.dataplane_mut().set_patient_fronts(patient);
        self.backends.keys().copied().collect()
    }

    /// A router accepts one session from a node, so the agent opens none while the static pod has
    /// its own. Returns whether there is a new order for the speaker.
    pub fn share_sessions(&mut self, node: &mut LocalNode) -> bool {
        if node.peers().is_empty()
            || self.handover.sessions_are_pods(node.now(), &*self.locks) == self.stepped_aside
        {
            return false;
        }
        self.stepped_aside = !self.stepped_aside;
        node.emit(Output::Bgp(BgpOrder::StepAside(self.stepped_aside)));
        true
    }

    pub fn backends(&self, address: Address) -> Vec<Backend> {
        self.backends.get(&address).map(|backends| backends.reported.clone()).unwrap_or_default()
    }

    pub fn metric(&self) -> Metric {
        let mut samples = Vec::new();
        for (address, backends) in &self.backends {
            for backend in &backends.reported {
                samples.push((
                    vec![("address", address.to_string()), ("backend", backend.address.clone())],
                    f64::from(backend.healthy),
                ));
            }
        }
        Metric::gauge(
            "holdfast_backend_healthy",
            "Whether an API server is ready, as the control-plane address's holder sees it.",
            samples,
        )
    }
}

fn own_address(network: &Network, address: Address, interface: Option<&str>) -> Option<IpAddr> {
    let link = network.serving_link(address, interface).or_else(|| network.default_link())?;
    network.links.get(&link)?.own_address(address.0).filter(|ip| !is_link_local(*ip))
}

/// Whether this node can serve the API at the address. Returns `None` while that is not known.
fn can_serve(
    address: Address,
    own: SocketAddr,
    known: &[SocketAddr],
    by_bgp: bool,
    backends: &Backends,
    node: &LocalNode,
) -> Option<bool> {
    let holding = node.standing(address).is_holding();
    let by_own_server = node.servers().can_serve(own, holding || by_bgp)?;
    if by_own_server || by_bgp {
        return Some(by_own_server);
    }
    // With load balancing, the holder serves the API for as long as any server does.
    let some_are_unchecked =
        holding && known.iter().any(|server| node.servers().health(*server).is_none());
    (backends.any_is_healthy() || !some_are_unchecked).then(|| backends.any_is_healthy())
}
