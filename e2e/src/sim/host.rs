//! Tells a program what its machine says, and carries out its output, as `linux::host` does on a
//! real node.

use holdfast_agent::core::ApiInput;
use holdfast_agent::dataplane::{Command, REMOVE_AGAIN};
use holdfast_agent::health::{Check, Verdict};
use holdfast_agent::io::{BgpOrder, Input, Output};
use holdfast_agent::model::network::{Found, LOOPBACK, Network, Placement};
use holdfast_agent::model::tracking::{ConnectionRole, Order, TrackerStatus};
use holdfast_agent::proxy_health::ProxyCheck;
use holdfast_crds::Family;
use holdfast_crds::bgp::Peering;
use holdfast_crds::connections::DrainProgress;
use holdfast_crds::pool::Attach;

use super::process::{Message, PendingRequest, Program};
use super::{Event, Fault, Lan, Sim, Who};

impl Sim {
    fn input(&mut self, index: usize, input: Input) {
        let now = self.clock(index);
        if let Some(core) = self.processes[index].program.as_mut().and_then(Program::core) {
            core.handle(now, input);
        }
    }

    pub(super) fn hand(&mut self, index: usize, message: Message) {
        match message {
            Message::Frame(frame) => {
                self.input(index, Input::Frame(Lan::of_frame(frame).id(), frame))
            }
            Message::Input(input) => self.input(index, *input),
            Message::PingReply(from) => self.input(index, Input::PingReply(from)),
            Message::Network => self.read_network(index),
            Message::Checked => {
                let unready = match self.who(index) {
                    Who::Agent(node) => self.has(Fault::ApiServerUnready(node)),
                    Who::Operator(_) => false,
                };
                let verdict = Verdict {
                    health: Some(if unready { Err("unready".into()) } else { Ok(()) }),
                    wavering: unready,
                };
                for server in self.processes[index].checked_servers.clone() {
                    for check in Check::ALL {
                        self.input(index, Input::Checked(server, check, verdict.clone()));
                    }
                }
            }
            Message::ProxyChecked => {
                let is_down =
                    matches!(self.who(index), Who::Agent(node) if self.has(Fault::ProxyDown(node)));
                let now = self.clock(index);
                if let Some(Program::Agent(agent)) = &mut self.processes[index].program {
                    for _ in 0..2 {
                        agent.observe(
                            now,
                            ApiInput::Proxy(if is_down {
                                ProxyCheck::Failed
                            } else {
                                ProxyCheck::Passed
                            }),
                        );
                    }
                }
            }
            Message::Sessions => {
                let established = |peer: &String| Peering {
                    peer: peer.clone(),
                    established: true,
                    families: vec![Family::IPv4, Family::IPv6],
                    ..Peering::default()
                };
                self.input(
                    index,
                    Input::Sessions(self.processes[index].peers.iter().map(established).collect()),
                );
            }
            Message::Saved(save, made) => {
                let succeeded = self.write_disk(index, *save, made);
                let now = self.clock(index);
                if let Some(Program::Agent(agent)) = &mut self.processes[index].program {
                    agent.observe(
                        now,
                        ApiInput::Saved(if succeeded {
                            Ok(())
                        } else {
                            Err("the disk fails".into())
                        }),
                    );
                }
            }
            Message::Answer(request, reply) => {
                let now = self.clock(index);
                match (&mut self.processes[index].program, request) {
                    (Some(Program::Agent(agent)), PendingRequest::Agent(request)) => {
                        agent.observe(now, ApiInput::Answer(request, reply))
                    }
                    (Some(Program::Operator(controller)), PendingRequest::Operator(request)) => {
                        controller.at(now).answered(request, reply)
                    }
                    _ => {}
                }
            }
        }
    }

    /// A process takes any address that it has not added itself for another process's.
    pub(super) fn network_of(&self, index: usize, node: usize) -> Network {
        let mut network = self.network(node);
        for (&address, &(lapses, attach)) in &self.machines[node].addresses {
            if !self.processes[index].placed.contains(&address) {
                // The kernel shows only the device, and not the link on which an address on `lo` is
                // announced.
                let placement = Placement {
                    address,
                    link: if attach == Attach::Link { Lan::of(address.0).id() } else { LOOPBACK },
                    attach,
                };
                network.found.insert(
                    address,
                    Found { placement, remaining: lapses.saturating_sub(self.now) },
                );
            }
        }
        network
    }

    fn read_network(&mut self, index: usize) {
        let Who::Agent(node) = self.who(index) else { return };
        let present = &self.machines[node].addresses;
        let lost: Vec<_> = self.processes[index]
            .placed
            .extract_if(.., |address| !present.contains_key(address))
            .collect();
        for address in lost {
            self.input(index, Input::Vanished(address));
        }
        self.input(index, Input::Network(self.network_of(index, node)));
    }

    pub(super) fn carry_out(&mut self, index: usize, output: Output) {
        let Who::Agent(node) = self.who(index) else { return };
        match output {
            Output::Send(_, frame) => self.send(Some(node), frame),
            Output::Ping(to) => self.ping(index, node, to),
            Output::Hint(to, hint) => self.send_hint(node, to, hint),
            Output::CheckConnections(_) => self.unchecked.note_check(node),
            Output::Kernel(Command::Add(placement, _)) if self.has(Fault::AddFails(node)) => {
                self.input(
                    index,
                    Input::Added(placement, Err("the kernel is out of memory".into())),
                );
            }
            Output::Kernel(Command::Remove(placement)) if self.has(Fault::RemoveFails(node)) => {
                self.processes[index].placed.remove(&placement.address);
                self.input(index, Input::Removed(placement, false));
                let process = &mut self.processes[index];
                if process.reads_network <= self.now {
                    process.reads_network = self.now + REMOVE_AGAIN;
                    let again = Event::Message(index, process.incarnation, Message::Network);
                    self.at(self.now + REMOVE_AGAIN, again);
                }
            }
            Output::Kernel(Command::SetFilter(address, filter)) => {
                let filters = &mut self.processes[index].filters;
                match filter.and_then(|filter| filter.ports) {
                    Some(_) => filters.insert(address),
                    None => filters.remove(&address),
                };
                self.install_rules(index, node);
            }
            Output::Kernel(Command::IgnoreDhcpPings(address, ignores)) => {
                let ignored = &mut self.machines[node].ignores_dhcp_pings;
                if ignores {
                    ignored.insert(address)
                } else {
                    ignored.remove(&address)
                };
            }
            Output::Kernel(Command::TakeOverRules) => {
                self.processes[index].has_rules = true;
                self.install_rules(index, node);
            }
            Output::Kernel(Command::Add(placement, _)) => {
                if !self.machines[node].addresses.contains_key(&placement.address) {
                    self.tell_other_program(index, node);
                }
                self.add_address(node, placement);
                self.processes[index].placed.insert(placement.address);
                self.input(index, Input::Added(placement, Ok(())));
            }
            Output::Kernel(Command::Remove(placement)) => {
                self.remove_address(node, placement.address);
                self.processes[index].placed.remove(&placement.address);
                self.input(index, Input::Removed(placement, true));
                self.tell_other_program(index, node);
            }
            Output::Kernel(Command::Disown(address)) => {
                self.processes[index].placed.remove(&address);
            }
            Output::Kernel(Command::ReadNetwork) => self.read_network(index),
            Output::CheckServers(servers) => {
                self.processes[index].checked_servers = servers;
                self.tell(index, Message::Checked);
            }
            Output::Kernel(Command::SetEgress(rules)) => self.set_egress(node, rules),
            Output::Kernel(Command::SetConnectionRules(address, rules)) => {
                let wanted = &mut self.processes[index].connection_rules;
                match rules {
                    Some(rules) => wanted.insert(address, rules),
                    None => wanted.remove(&address),
                };
                self.install_rules(index, node);
            }
            Output::Avoid(rules) => self.set_avoidance(node, rules),
            Output::Tunnel(to, message) => self.send_through_tunnel(node, to, message),
            Output::Dhcp(link, query) => self.ask_dhcp(node, link, &query),
            Output::Upnp(address, request) => self.ask_upnp(node, address, request),
            Output::Bgp(BgpOrder::SetPeers(peers)) if self.shape.features.sessions => {
                self.set_peers(node, peers);
            }
            // Without the model of sessions, each is up at once and never fails.
            Output::Bgp(BgpOrder::SetPeers(peers)) if !peers.is_empty() => {
                self.processes[index].peers = peers.into_iter().map(|peer| peer.name).collect();
                self.tell(index, Message::Sessions);
            }
            // No scenario of the simulation has a plugin to answer.
            Output::Drill(_) => {}
            Output::Exit(reason) => {
                self.break_promise(format!("a program on n{node} exits: {reason}"))
            }
            Output::Track(order) if self.shape.features.connections => {
                self.order_tracker(node, order)
            }
            // Without the model of connections, a drain is over as soon as the node has let go.
            Output::Track(Order::Role(
                address,
                Some(ConnectionRole { drain: Some(id), holding: false, .. }),
            )) => {
                let draining = [(address, DrainProgress { id, flows: 0 })].into();
                self.input(
                    index,
                    Input::Tracker(TrackerStatus { draining, ..TrackerStatus::default() }.into()),
                );
            }
            // The model has no load balancer and no routes.
            Output::Kernel(_) | Output::Bgp(_) | Output::Track(_) => {}
        }
    }

    fn install_rules(&mut self, index: usize, node: usize) {
        let process = &self.processes[index];
        if process.has_rules && matches!(process.program, Some(Program::Agent(_))) {
            self.machines[node].filters.clone_from(&process.filters);
            self.machines[node].connection_rules.clone_from(&process.connection_rules);
            self.check_filters(node);
        }
    }

    /// The kernel tells a process of the changes that the other has made.
    fn tell_other_program(&mut self, index: usize, node: usize) {
        for other in self.programs_on(node).filter(|other| *other != index) {
            self.tell(other, Message::Network);
        }
    }
}
