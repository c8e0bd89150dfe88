//! The static pod serves the control plane's address with no API, whenever the agent does not.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Time;
use holdfast_crds::report::DEFAULT_ROUTE;
use holdfast_crds::{Address, Port, Protocol, VipAssignmentSpec};

use super::entry::Core;
use super::node::{LocalNode, Step};
use crate::control_plane::locks::{LOOK_EVERY, Locks};
use crate::control_plane::pod_turn::{Event, PodTurn};
use crate::dataplane::Balancer;
use crate::io::{Input, Output};
use crate::model::frame::{Body, Frame};
use crate::model::network::Network;
use crate::model::plan::Plan;
use crate::model::router::Peer;

#[derive(Default)]
pub struct Settings {
    pub addresses: Vec<Address>,
    /// The port of this node's API server.
    pub port: u16,
    pub interface: Option<String>,
    /// The ports to let through. With no list, all ports are open.
    pub open_ports: Option<Vec<Port>>,
    /// With peers, the addresses are announced by BGP.
    pub peers: Vec<Peer>,
    /// The pool's `controlPlane.port` for each address, if the agent's last plan has another than
    /// `port`.
    pub front_ports: BTreeMap<Address, u16>,
}

impl Settings {
    /// Serves the port of the agent's saved plans too, because clients know only that one.
    pub fn follow(&mut self, plans: &[VipAssignmentSpec]) {
        for spec in plans.iter().filter(|spec| self.addresses.contains(&spec.address)) {
            let Some(api) = spec
                .settings
                .api
                .as_ref()
                .filter(|api| api.port != api.server_port && api.port != self.port)
            else {
                continue;
            };
            self.front_ports.insert(spec.address, api.port);
            if let Some(ports) = &mut self.open_ports {
                ports.push(Port { port: api.port, protocol: Protocol::Tcp });
            }
        }
    }
}

pub struct StaticPod {
    settings: Settings,
    node: LocalNode,
    turn: PodTurn,
    locks: Box<dyn Locks>,
    next_look: Time,
    /// Addresses that get their plans once the kernel has been read, to see what the agent has left
    /// there.
    taken: Vec<Address>,
    /// The addresses that have been on none of the node's subnets for as long as this process has
    /// run.
    beyond_subnets: BTreeSet<Address>,
    is_ending_sessions: bool,
}

impl StaticPod {
    pub fn new(
        settings: Settings,
        network: Network,
        locks: Box<dyn Locks>,
        safeguards: Safeguards,
        seed: u64,
    ) -> Self {
        let mut node = LocalNode::new(safeguards, seed);
        node.handle(Input::Network(network));
        node.dataplane_mut().take_over_rules();
        node.ownership_mut().set_control_plane("", settings.addresses.clone());
        let turn = PodTurn::new(settings.addresses.clone(), !settings.peers.is_empty());
        let mut pod = Self {
            beyond_subnets: settings.addresses.iter().copied().collect(),
            settings,
            node,
            turn,
            locks,
            next_look: Time::ZERO,
            taken: Vec::new(),
            is_ending_sessions: false,
        };
        pod.check_servers();
        pod
    }

    fn check_servers(&mut self) {
        let node = &self.node;
        let Settings { addresses, port, .. } = &self.settings;
        let servers = addresses
            .iter()
            .flat_map(|address| node.servers().own_candidates(*address, *port, node.network()));
        self.node.check_servers(servers.collect());
    }

    fn set_plan(&mut self, address: Address) {
        let by_bgp = !self.settings.peers.is_empty();
        let by_route =
            (self.beyond_subnets.contains(&address) && !by_bgp).then(|| DEFAULT_ROUTE.into());
        self.node.ownership_mut().set_plan(Plan::of_static_pod(
            address,
            self.settings.interface.clone().or(by_route),
            by_bgp,
        ));
    }

    fn network_was_read(&mut self) {
        let network = self.node.network();
        let now_on_subnet: Vec<_> = self
            .beyond_subnets
            .extract_if(.., |address| network.serving_link(*address, None).is_some())
            .collect();
        for address in std::mem::take(&mut self.taken) {
            self.node.ownership_mut().adopt(address);
            self.set_plan(address);
        }
        for address in now_on_subnet {
            if self.turn.is_acting(address) {
                self.set_plan(address);
            }
        }
    }

    fn take_turns(&mut self) {
        let events = match self.turn.look(self.node.now(), &mut *self.locks) {
            Ok(events) => events,
            Err(error) => return self.node.emit(Output::Exit(error)),
        };
        for event in events {
            match event {
                Event::Took(address) => {
                    tracing::info!(%address, "serving the address whenever this node's API server is ready and no other node has it");
                    self.taken.push(address);
                    self.node.dataplane_mut().read_network();
                }
                Event::Left(address) => {
                    self.taken.retain(|taken| *taken != address);
                    self.node.ownership_mut().forget(address);
                    self.node.hand_over(address);
                    tracing::info!(%address, "the DaemonSet's agent serves the address now");
                }
                Event::OpenSessions => self.node.set_peers(self.settings.peers.clone()),
                Event::EndSessions => {
                    self.is_ending_sessions = true;
                    self.node.stop_sessions();
                }
            }
        }
        self.prepare_dataplane();
    }

    fn prepare_dataplane(&mut self) {
        let mut balancers = Vec::new();
        for &address in &self.settings.addresses {
            let is_acting = self.turn.is_acting(address);
            // An agent that is restarting has left its own filter, which may know of more ports.
            let agent_filters = is_acting && self.locks.agent_filters(address);
            let filters = is_acting && !agent_filters;
            let ports = if filters { self.settings.open_ports.clone() } else { None };
            self.node.dataplane_mut().prepare_for_host(address, ports);
            let front = SocketAddr::new(address.0, self.settings.port);
            let bound =
                self.node.servers().bound_server(address, self.settings.port, self.node.network());
            // Nothing checks the backends that the agent has left, so new connections stay on this
            // node.
            if is_acting && let Some(server) = bound.or(agent_filters.then_some(front)) {
                balancers.push(Balancer { front, backends: vec![server] });
            }
            if is_acting && let Some(&port) = self.settings.front_ports.get(&address) {
                let backends = vec![bound.unwrap_or(front)];
                balancers.push(Balancer { front: SocketAddr::new(address.0, port), backends });
            }
        }
        self.node.dataplane_mut().balance(balancers, Vec::new());
    }

    fn update_health(&mut self) {
        for &address in &self.settings.addresses {
            let holding = self.node.standing(address).is_holding();
            let own =
                self.node.servers().own_server(address, self.settings.port, self.node.network());
            if let Some(healthy) = self.node.servers().can_serve(own, holding) {
                self.node.ownership_mut().set_healthy(address, healthy);
            }
        }
    }
}

impl Core for StaticPod {
    fn handle(&mut self, now: Time, input: Input) {
        self.node.ownership_mut().set_time(now);
        match input {
            // Notices about any other address are the agent's to answer.
            Input::Frame(_, Frame { body: Body::Notice(address, _), .. })
                if !self.turn.is_acting(address) => {}
            Input::Network(_) => {
                self.node.handle(input);
                self.network_was_read();
                self.check_servers();
                self.update_health();
            }
            Input::Checked(..) => {
                self.node.handle(input);
                self.check_servers();
                self.prepare_dataplane();
                self.update_health();
            }
            _ => self.node.handle(input),
        }
    }

    fn poll(&mut self, now: Time) -> Option<Output> {
        self.node.ownership_mut().set_time(now);
        loop {
            match self.node.next_step() {
                Some(Step::Output(output)) => return Some(output),
                Some(Step::Action(_)) => self.update_health(),
                None if self.is_ending_sessions => {
                    self.is_ending_sessions = false;
                    self.turn.sessions_have_ended(&mut *self.locks);
                }
                None if self.next_look <= now => {
                    self.next_look = now + LOOK_EVERY;
                    self.take_turns();
                }
                None => return None,
            }
        }
    }

    fn poll_timeout(&self) -> Time {
        self.node.poll_timeout().min(self.next_look)
    }

    fn node(&mut self) -> &mut LocalNode {
        &mut self.node
    }
}
