//! The agent's control-plane addresses: it carries out the handover, and gates and balances them by the API servers' health.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use holdfast_cluster::metric::Metric;
use holdfast_crds::assignment::Backend;
use holdfast_crds::report::is_link_local;
use holdfast_crds::{Address, VipAssignment};

use super::io::{BgpOrder, Output};
use super::node::LocalNode;
use crate::control_plane::backends::Backends;
use crate::control_plane::handover::{Event, Facts, Handover};
use crate::control_plane::locks::Locks;
use crate::dataplane::Balancer;
use crate::host_check::can_balance;
use crate::model::network::Network;

pub struct ApiFront {
    pub handover: Handover,
    pub locks: Box<dyn Locks>,
    backends: BTreeMap<Address, Backends>,
    /// The BGP sessions have been left to the static pod.
    stepped_aside: bool,
}

impl ApiFront {
    pub fn new(locks: Box<dyn Locks>) -> Self {
        Self { handover: Handover::default(), locks, backends: BTreeMap::new(), stepped_aside: false }
    }

    pub fn review(&mut self, assignments: &BTreeMap<Address, VipAssignment>, node: &mut LocalNode) {
        let spec = |address| assignments.get(&address).map(|assignment| &assignment.spec);
        let plain = holdfast_crds::bgp::Advertisement::default();
        let facts = |address| Facts {
            is_planned: spec(address).is_some_and(|spec| !spec.freed),
            bgp: spec(address)
                .filter(|spec| spec.settings.announce().is_routed())
                .map(|spec| spec.settings.bgp.as_ref().unwrap_or(&plain)),
            is_advertised: !node.ownership.routed.advertised_to(address).is_empty(),
        };
        for event in self.handover.review(facts, &node.peers, node.now(), &mut *self.locks) {
            match event {
                Event::ReadNetwork => node.out.push_back(Output::ReadNetwork),
                Event::StopActing(address) => node.ownership.forget(address),
                Event::HandedBack(address) => {
                    node.hand_over(address);
                    tracing::info!(%address, "handed the address back to the static pod");
                }
            }
        }

        let (mut servers, mut balancers, mut dropped) = (Vec::new(), Vec::new(), Vec::new());
        let mut previous = std::mem::take(&mut self.backends);
        for address in self.handover.addresses() {
            let Some(settings) = spec(address).filter(|spec| !spec.freed).map(|spec| &spec.settings) else { continue };
            let Some(api) = &settings.api else { continue };
            let (front, holding) = (SocketAddr::new(address.0, api.port), node.standing(address).is_holding());
            let network = node.network();
            let mut known = api.backends.clone();
            if !can_balance(&node.settings, address.family()) {
                known.retain(|server| network.foreign.contains(&server.ip()));
            }
            servers.extend(node.servers.own_candidates(address, api.server_port, network));
            if holding {
                servers.extend(&known);
            }
            let mut backends = previous.remove(&address).unwrap_or_default();
            let failed = backends.choose(&known, holding, &node.servers, &network.foreign);
            dropped.extend(failed.into_iter().map(|server| (front, server)));
            if !backends.serving.is_empty() {
                balancers.push(Balancer { front, backends: backends.serving.clone() });
            } else if let Some(server) = node.servers.bound_server(address, api.server_port, network) {
                balancers.push(Balancer { front, backends: vec![server] });
            } else if !settings.connections.drain_timeout().is_zero()
                && let Some(ip) = own_address(network, address, settings.interface.as_deref())
            {
                // A socket cannot outlive its address, but a translated connection can.
                balancers.push(Balancer { front, backends: vec![SocketAddr::new(ip, api.server_port)] });
            }
            let own = node.servers.own_server(address, api.server_port, network);
            if let Some(healthy) = can_serve(address, own, &known, settings.announce().is_routed(), &backends, node) {
                node.ownership.set_healthy(address, healthy);
            }
            self.backends.insert(address, backends);
        }
        node.check_servers(servers);
        node.dataplane.balance(balancers, dropped);
    }

    /// A router accepts one session from a node, so the agent opens none while the static pod has its own.
    /// Returns whether there is a new order for the speaker.
    pub fn share_sessions(&mut self, node: &mut LocalNode) -> bool {
        if node.peers.is_empty() || self.handover.sessions_are_pods(node.now(), &*self.locks) == self.stepped_aside {
            return false;
        }
        self.stepped_aside = !self.stepped_aside;
        node.out.push_back(Output::Bgp(BgpOrder::StepAside(self.stepped_aside)));
        true
    }

    pub fn reported(&self) -> impl Iterator<Item = (Address, &[Backend])> {
        self.backends.iter().map(|(address, backends)| (*address, backends.reported.as_slice()))
    }

    pub fn metric(&self) -> Metric {
        let mut samples = Vec::new();
        for (address, backends) in self.reported() {
            for backend in backends {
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

/// Whether this node can serve the API at the address. Absent while that is not known.
fn can_serve(
    address: Address,
    own: SocketAddr,
    known: &[SocketAddr],
    by_bgp: bool,
    backends: &Backends,
    node: &LocalNode,
) -> Option<bool> {
    let holding = node.standing(address).is_holding();
    let by_own_server = node.servers.can_serve(own, holding || by_bgp)?;
    if by_own_server || by_bgp {
        return Some(by_own_server);
    }
    // With load balancing, the holder serves the API for as long as any server does.
    let some_are_unchecked = holding && known.iter().any(|server| node.servers.health(*server).is_none());
    (backends.any_is_healthy() || !some_are_unchecked).then(|| backends.any_is_healthy())
}
