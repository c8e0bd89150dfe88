//! The programs, each with its own clock. This is what `linux::host` and the daemons are on a real
//! node.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use holdfast_agent::core::{Agent, ApiInput, Core, Request, Save, Settings, StaticPod};
use holdfast_agent::dataplane::{Command, REMOVE_AGAIN};
use holdfast_agent::health::{Check, Verdict};
use holdfast_agent::io::{BgpOrder, Input, Output};
use holdfast_agent::model::frame::Frame;
use holdfast_agent::model::network::{Found, LOOPBACK, Network, Placement};
use holdfast_agent::model::tracking::{ConnectionRole, Order, TrackerStatus};
use holdfast_agent::proxy_health::ProxyCheck;
use holdfast_agent::report;
use holdfast_cluster::call::{Kind, Reply};
use holdfast_cluster::change::Change;
use holdfast_cluster::pace::Pace;
use holdfast_cluster::time::{Calendar, Time};
use holdfast_crds::bgp::Peering;
use holdfast_crds::connections::DrainProgress;
use holdfast_crds::pool::Attach;
use holdfast_crds::{Address, Family};
use holdfast_operator::cache::request::Classes;
use holdfast_operator::controller::{self, Controller};
use serde_json::Value;

use super::wire::LINK;
use super::{CONTROL_PLANE, Event, Fault, OPERATORS, Sim, Who, node_name};

const AGENT_WATCHES: &[Kind] = &[Kind::Assignment, Kind::Report, Kind::Node, Kind::Peer];
/// What a frozen process's sockets hold.
const BACKLOG: usize = 2000;

pub enum Program {
    Agent(Box<Agent>),
    Pod(Box<StaticPod>),
    Operator(Box<Controller>),
}

#[derive(Clone)]
pub enum PendingRequest {
    Agent(report::PendingRequest),
    Operator(controller::PendingRequest),
}

pub enum Message {
    Frame(Frame),
    PingReply(IpAddr),
    Answer(PendingRequest, Reply),
    /// The kernel's links or addresses have changed.
    Network,
    /// The health checks have a result.
    Checked,
    /// The service proxy's check has given its result twice.
    ProxyChecked,
    /// The BGP sessions have come up or gone down.
    Sessions,
    /// A save reaches the disk. It was made at this time.
    Saved(Box<Save>, Time),
}

/// Absent until the first list. Each change has the time at which it can arrive.
type Watch = Option<VecDeque<(Time, Change<Rc<Value>>)>>;

#[derive(Default)]
pub struct Process {
    pub program: Option<Program>,
    pub incarnation: u32,
    /// When its clock read zero, and how fast it runs.
    pub epoch: Time,
    rate: f64,
    pub watches: BTreeMap<Kind, Watch>,
    pub pace: Pace,
    /// The addresses that it has added to the kernel.
    placed: BTreeSet<Address>,
    /// The addresses that it wants filtered, and whether it has taken over the rules of the last
    /// process.
    filters: BTreeSet<Address>,
    has_rules: bool,
    checked_servers: Vec<SocketAddr>,
    peers: Vec<String>,
    backlog: Vec<Message>,
    wake: Option<Time>,
    /// When it reads the network again, after a removal has failed.
    reads_network: Time,
    spins: u32,
}

impl Program {
    fn core(&mut self) -> Option<&mut dyn Core> {
        match self {
            Self::Agent(agent) => Some(&mut **agent),
            Self::Pod(pod) => Some(&mut **pod),
            Self::Operator(_) => None,
        }
    }
}

impl Sim {
    /// A static pod beside an agent shares the agent's faults, except that it goes on when the
    /// agent is stopped.
    pub(super) fn who(&self, process: usize) -> Who {
        match process.checked_sub(self.shape.nodes) {
            None => Who::Agent(process),
            Some(replica) if replica < OPERATORS => Who::Operator(replica),
            Some(later) => Who::Agent(later - OPERATORS),
        }
    }

    /// The processes on a node.
    pub(super) fn programs_on(&self, node: usize) -> impl Iterator<Item = usize> + use<> {
        [Some(node), self.shape.pods_beside.then_some(self.shape.nodes + OPERATORS + node)]
            .into_iter()
            .flatten()
    }

    pub(super) fn start(&mut self, index: usize) {
        // Clocks drift by up to a percent, and calendars differ by seconds.
        let date = 1_800_000_000_000 + self.now.as_millis() as i64 + self.random.i64(-3000..3000);
        let calendar = Calendar(k8s_openapi::jiff::Timestamp::from_millisecond(date).unwrap());
        let seed = self.random.u64(..);
        self.processes[index].placed.clear();
        let (program, kinds) = match self.who(index) {
            Who::Operator(_) => {
                let controller = Controller::new(
                    format!("{index}_{seed}"),
                    Classes::default(),
                    calendar,
                    self.safeguards,
                );
                (
                    Program::Operator(controller.into()),
                    [&controller::NEEDED[..], &[Kind::CiliumNode]].concat(),
                )
            }
            Who::Agent(node) => {
                let network = self.network_of(index, node);
                let locks = Box::new(self.machines[node].locks.for_another_process());
                if index + self.shape.static_pods >= self.shape.nodes {
                    let settings = Settings {
                        addresses: vec![CONTROL_PLANE.parse().unwrap()],
                        port: 6443,
                        ..Settings::default()
                    };
                    (
                        Program::Pod(
                            StaticPod::new(settings, network, locks, self.safeguards, seed).into(),
                        ),
                        Vec::new(),
                    )
                } else {
                    let mut agent = Agent::new(
                        &node_name(node),
                        network,
                        locks,
                        calendar,
                        self.safeguards,
                        seed,
                    );
                    if self.shape.in_bulk {
                        agent.set_bulk_threshold(0);
                    }
                    if let Some(recalled) = self.recall(node) {
                        agent.recall(Time::ZERO, recalled);
                    }
                    (Program::Agent(agent.into()), AGENT_WATCHES.into())
                }
            }
        };
        self.processes[index] = Process {
            program: Some(program),
            incarnation: self.processes[index].incarnation + 1,
            epoch: self.now,
            rate: 0.99 + 0.02 * self.random.f64(),
            watches: kinds.iter().map(|kind| (*kind, None)).collect(),
            ..Process::default()
        };
        self.tell(index, Message::ProxyChecked);
        self.resume(index);
    }

    /// The program is killed, so it saves nothing.
    pub(super) fn stop(&mut self, index: usize) {
        let process = &mut self.processes[index];
        process.program = None;
        process.watches.clear();
    }

    /// Lets a process catch up on whatever it could not get.
    pub(super) fn resume(&mut self, index: usize) {
        for kind in self.processes[index].watches.keys().copied().collect::<Vec<_>>() {
            let delay = self.micros(1000..400_000);
            self.at(self.now + delay, Event::Watch(index, kind));
        }
        if self.is_running(index) {
            // It may have been stopped just before its timers, or just before its sockets.
            if self.random.bool() {
                self.work(index);
            }
            for message in std::mem::take(&mut self.processes[index].backlog) {
                self.hand(index, message);
            }
            self.work(index);
        }
    }

    /// Its connection has broken, so its watches list again.
    pub(super) fn lose_watches(&mut self, index: usize) {
        for watch in self.processes[index].watches.values_mut() {
            *watch = None;
        }
    }

    /// The time by the process's own clock.
    pub(super) fn clock(&self, index: usize) -> Time {
        let process = &self.processes[index];
        self.now.saturating_sub(process.epoch).mul_f64(process.rate)
    }

    fn tell(&mut self, index: usize, message: Message) {
        let delay = self.micros(100..20_000);
        self.at(
            self.now + delay,
            Event::Message(index, self.processes[index].incarnation, message),
        );
    }

    /// Tells every program on a node, a moment later.
    pub(super) fn tell_node(&mut self, node: usize, message: impl Fn() -> Message) {
        for index in self.programs_on(node) {
            self.tell(index, message());
        }
    }

    pub(super) fn receive(&mut self, index: usize, incarnation: u32, message: Message) {
        let process = &self.processes[index];
        if process.incarnation != incarnation || process.program.is_none() {
        } else if self.is_running(index) {
            self.hand(index, message);
            self.work(index);
        } else if process.backlog.len() < BACKLOG || !matches!(message, Message::Frame(_)) {
            self.processes[index].backlog.push(message);
        }
    }

    fn input(&mut self, index: usize, input: Input) {
        let now = self.clock(index);
        if let Some(core) = self.processes[index].program.as_mut().and_then(Program::core) {
            core.handle(now, input);
        }
    }

    fn hand(&mut self, index: usize, message: Message) {
        match message {
            Message::Frame(frame) => self.input(index, Input::Frame(LINK, frame)),
            Message::PingReply(from) => self.input(index, Input::PingReply(from)),
            Message::Network => self.read_network(index),
            Message::Checked => {
                let unready = matches!(self.who(index), Who::Agent(node) if self.has(Fault::ApiServerUnready(node)));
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

    /// The node's network as one process reads it: any address that it has not added itself is
    /// another process's.
    fn network_of(&self, index: usize, node: usize) -> Network {
        let mut network = self.network(node);
        for (&address, &(lapses, attach)) in &self.machines[node].addresses {
            if !self.processes[index].placed.contains(&address) {
                // The kernel shows only the device, and not the link on which an address on `lo` is
                // announced.
                let placement = Placement {
                    address,
                    link: if attach == Attach::Link { LINK } else { LOOPBACK },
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

    pub(super) fn wake(&mut self, index: usize) {
        if self.processes[index].wake.take_if(|wake| *wake == self.now).is_some()
            && self.is_running(index)
        {
            self.work(index);
        }
    }

    /// Does one thing that is due. If there is none, it returns when there will be.
    fn step(&mut self, index: usize) -> Result<(), Option<Time>> {
        let now = self.clock(index);
        let program = self.processes[index].program.as_mut().ok_or(None)?;
        if let Program::Operator(controller) = program {
            let (request, call) =
                controller.at(now).poll().ok_or_else(|| controller.poll_timeout())?;
            self.call(index, PendingRequest::Operator(request), call);
        } else if let Some(output) = program.core().ok_or(None)?.poll(now) {
            self.carry_out(index, output);
        } else if let Program::Agent(agent) = program
            && let Some(request) = agent.poll_request(now)
        {
            match request {
                Request::Call(request, call) => {
                    self.call(index, PendingRequest::Agent(request), call)
                }
                Request::Save(save) => self.tell(index, Message::Saved(save.into(), self.now)),
            }
        } else {
            let core = program.core().ok_or(None)?;
            if !core.node().is_due(now) {
                return Err(Some(core.poll_timeout()));
            }
            core.node().handle_timeout(now, now);
        }
        Ok(())
    }

    /// Does everything that is due, as the program's main loop would.
    pub(super) fn work(&mut self, index: usize) {
        let deadline = loop {
            if let Err(deadline) = self.step(index) {
                break deadline;
            }
        };
        let process = &mut self.processes[index];
        let Some(deadline) = deadline else { return };
        let due = process.epoch + deadline.div_f64(process.rate) + Time::from_micros(1);
        process.spins = if due <= self.now { process.spins + 1 } else { 0 };
        let due = due.max(self.now + Time::from_micros(50));
        let spins = process.spins;
        if process.wake.is_none_or(|wake| due < wake) {
            process.wake = Some(due);
            self.at(due, Event::Wake(index));
        }
        if spins > 1000 {
            self.break_promise(format!(
                "{:?} spins on a deadline that has passed",
                self.who(index)
            ));
        }
    }

    fn carry_out(&mut self, index: usize, output: Output) {
        let Who::Agent(node) = self.who(index) else { return };
        match output {
            Output::Send(_, frame) => self.send(Some(node), frame),
            Output::Ping(to) => self.ping(index, node, to),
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
                self.install_filters(index, node);
            }
            Output::Kernel(Command::TakeOverRules) => {
                self.processes[index].has_rules = true;
                self.install_filters(index, node);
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
            Output::Bgp(BgpOrder::SetPeers(peers)) if !peers.is_empty() => {
                self.processes[index].peers = peers.into_iter().map(|peer| peer.name).collect();
                self.tell(index, Message::Sessions);
            }
            Output::Exit(reason) => {
                self.break_promise(format!("a program on n{node} exits: {reason}"))
            }
            // The model has no connections, so a drain is over as soon as the node has let go.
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
            Output::Track(_) => {}
            // The model has no load balancer, no routes, and no sessions that fail.
            Output::Kernel(_) | Output::Bgp(_) | Output::Dhcp(..) | Output::Upnp(..) => {}
        }
    }

    fn install_filters(&mut self, index: usize, node: usize) {
        let process = &self.processes[index];
        if process.has_rules && matches!(process.program, Some(Program::Agent(_))) {
            self.machines[node].filters.clone_from(&process.filters);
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
