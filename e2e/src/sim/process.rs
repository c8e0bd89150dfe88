//! The programs start, stop and run their main loops, each by its own clock.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;

use holdfast_agent::core::{Agent, Core, Request, Save, Settings, StaticPod};
use holdfast_agent::io::Input;
use holdfast_agent::model::connections::ConnectionRules;
use holdfast_agent::model::egress::Finding;
use holdfast_agent::model::frame::Frame;
use holdfast_agent::report;
use holdfast_cluster::call::{Kind, Reply};
use holdfast_cluster::change::Change;
use holdfast_cluster::pace::Pace;
use holdfast_cluster::time::{Calendar, Time};
use holdfast_crds::Address;
use holdfast_operator::cache::request::Classes;
use holdfast_operator::controller::{self, Controller};
use serde_json::Value;

use super::api::Feed;
use super::bgp::Speaker;
use super::tracker::TrackerThread;
use super::{CONTROL_PLANE, Event, OPERATORS, Sim, Who, node_name};

const AGENT_WATCHES: &[Kind] = &[Kind::Assignment, Kind::Report, Kind::Node, Kind::Peer];
/// A frozen process's sockets hold this many frames.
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
    /// The tracker, the BGP speaker, the DHCP server or the UPnP router has this to say.
    Input(Box<Input>),
    Answer(PendingRequest, Reply),
    /// The kernel's links or addresses have changed.
    Network,
    /// The health checks have a result.
    Checked,
    /// The service proxy's check has given its result twice.
    ProxyChecked,
    /// The BGP sessions have come up or gone down.
    Sessions,
    /// A save reaches the disk. The save was made at this time.
    Saved(Box<Save>, Time),
}

/// A watch is absent until its first list. Each change has the time at which it can arrive.
type Watch = Option<VecDeque<(Time, Change<Rc<Value>>)>>;

#[derive(Default)]
pub struct Process {
    pub program: Option<Program>,
    pub incarnation: u32,
    /// The process's clock read zero at this time, and runs at `rate`.
    pub epoch: Time,
    rate: f64,
    pub watches: BTreeMap<Feed, Watch>,
    pub pace: Pace,
    /// The process has added these addresses to the kernel.
    pub placed: BTreeSet<Address>,
    /// The process wants these addresses filtered.
    pub filters: BTreeSet<Address>,
    pub connection_rules: BTreeMap<Address, ConnectionRules>,
    /// The process has taken over the rules of the last one.
    pub has_rules: bool,
    pub tracker: TrackerThread,
    pub speaker: Option<Speaker>,
    pub checked_servers: Vec<SocketAddr>,
    pub peers: Vec<String>,
    backlog: Vec<Message>,
    wake: Option<Time>,
    /// The process reads the network again at this time, after a removal has failed.
    pub reads_network: Time,
    spins: u32,
}

impl Program {
    pub fn core(&mut self) -> Option<&mut dyn Core> {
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

    /// Returns the processes on a node.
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
                    if let Some(fingerprint) = self.machines[node].egress.fingerprint() {
                        agent.handle(Time::ZERO, Input::Egress(Finding::Installed(fingerprint)));
                    }
                    if let Some(recalled) = self.recall(node) {
                        agent.recall(Time::ZERO, recalled);
                    }
                    (Program::Agent(agent.into()), AGENT_WATCHES.into())
                }
            }
        };
        let mut watches: BTreeMap<_, _> =
            kinds.iter().map(|kind| (Feed::Of(*kind), None)).collect();
        if self.shape.features.selectors && matches!(program, Program::Agent(_)) {
            watches.insert(Feed::Selecting, None);
        }
        if self.shape.features.connections && matches!(program, Program::Agent(_)) {
            watches.insert(Feed::Of(Kind::Service), None);
        }
        self.processes[index] = Process {
            program: Some(program),
            incarnation: self.processes[index].incarnation + 1,
            epoch: self.now,
            rate: 0.99 + 0.02 * self.random.f64(),
            watches,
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
        for feed in self.processes[index].watches.keys().copied().collect::<Vec<_>>() {
            let delay = self.micros(1000..400_000);
            self.at(self.now + delay, Event::Watch(index, feed));
        }
        if self.is_running(index) {
            // The process may have been stopped just before its timers, or just before its sockets.
            if self.random.bool() {
                self.work(index);
            }
            for message in std::mem::take(&mut self.processes[index].backlog) {
                self.hand(index, message);
            }
            self.work(index);
        }
    }

    /// The process's connection has broken, so its watches list again.
    pub(super) fn lose_watches(&mut self, index: usize) {
        for watch in self.processes[index].watches.values_mut() {
            *watch = None;
        }
    }

    /// Returns the time by the process's own clock.
    pub(super) fn clock(&self, index: usize) -> Time {
        let process = &self.processes[index];
        self.now.saturating_sub(process.epoch).mul_f64(process.rate)
    }

    pub(super) fn tell(&mut self, index: usize, message: Message) {
        let delay = self.micros(100..20_000);
        self.at(
            self.now + delay,
            Event::Message(index, self.processes[index].incarnation, message),
        );
    }

    /// Gives a node's agent an input after exactly this delay, so that such inputs keep their
    /// order.
    pub(super) fn give(&mut self, node: usize, delay: Time, input: Input) {
        let incarnation = self.processes[node].incarnation;
        self.at(self.now + delay, Event::Message(node, incarnation, Message::Input(input.into())));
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
            return;
        }
        if self.is_running(index) {
            self.hand(index, message);
            self.work(index);
        } else if process.backlog.len() < BACKLOG || !matches!(message, Message::Frame(_)) {
            self.processes[index].backlog.push(message);
        }
    }

    pub(super) fn wake(&mut self, index: usize) {
        if self.processes[index].wake.take_if(|wake| *wake == self.now).is_some()
            && self.is_running(index)
        {
            self.work(index);
        }
    }

    /// Does one thing that is due. The error says when the next will be.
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
                Request::Save(save) => self.tell(index, Message::Saved(save, self.now)),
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
        if self.shape.features.selectors || self.shape.features.connections {
            self.choose_watches(index);
        }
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
}
