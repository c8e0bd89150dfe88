//! The programs, each with its own clock, and their calls and watches.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use holdfast_agent::frame::Frame;
use holdfast_agent::member::{self, Member, Memory, Output};
use holdfast_agent::ownership::{Action, Ownership, Placement, Plan};
use holdfast_cluster::call::{self, Call, Failure, Kind, Reply, Verb};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::time::{Calendar, Time};
use holdfast_crds::{Address, Purpose, names};
use holdfast_operator::planner::{self, Classes, Input, Planner};
use serde_json::Value;

use super::store::Write;
use super::wire::LINK;
use super::{CONTROL_PLANE, Event, Fault, Sim, Who, node_name};
use crate::wait::{millis, seconds};

const AGENT_WATCHES: &[Kind] = &[Kind::Assignment, Kind::Report, Kind::Node];
/// What a frozen process's sockets hold.
const BACKLOG: usize = 2000;

pub enum Brain {
    Agent(Box<Member>),
    Pod(Box<Ownership>),
    Operator(Box<Planner>),
}

#[derive(Clone)]
pub enum Ticket {
    Agent(member::Ticket),
    Operator(planner::Ticket),
}

pub enum Message {
    Frame(Frame),
    Answer(Ticket, Reply),
    Network,
    Vanished(Address),
    Fitness,
}

/// Absent until the first list. Each change has the time at which it can arrive.
type Watch = Option<VecDeque<(Time, Change<Rc<Value>>)>>;

#[derive(Default)]
pub struct Process {
    pub brain: Option<Brain>,
    pub incarnation: u32,
    /// When its clock read zero, and how fast it runs.
    pub epoch: Time,
    rate: f64,
    pub disk: Option<Memory>,
    watches: BTreeMap<Kind, Watch>,
    backlog: Vec<Message>,
    wake: Option<Time>,
    spins: u32,
}

impl Brain {
    pub fn ownership(&mut self) -> Option<&mut Ownership> {
        match self {
            Self::Agent(member) => Some(&mut member.ownership),
            Self::Pod(ownership) => Some(ownership),
            Self::Operator(_) => None,
        }
    }
}

fn typed<T: Object>(change: Change<Rc<Value>>) -> Change<T> {
    let read = |value: Rc<Value>| {
        let mut object = T::deserialize(&*value).unwrap();
        object.trim();
        object
    };
    match change {
        Change::Listed(all) => Change::Listed(all.into_iter().map(read).collect()),
        Change::Applied(object) => Change::Applied(read(object)),
        Change::Deleted(object) => Change::Deleted(read(object)),
    }
}

impl Sim {
    pub(super) fn who(&self, process: usize) -> Who {
        process.checked_sub(self.shape.nodes).map_or(Who::Agent(process), Who::Operator)
    }

    pub(super) fn start(&mut self, index: usize) {
        // Clocks drift by up to a percent, and calendars differ by seconds.
        let date = 1_800_000_000_000 + self.now.as_millis() as i64 + self.random.i64(-3000..3000);
        let (calendar, seed) =
            (Calendar(k8s_openapi::jiff::Timestamp::from_millisecond(date).unwrap()), self.random.u64(..));
        let (mut brain, kinds) = match self.who(index) {
            Who::Operator(_) => {
                let planner = Planner::new(format!("{index}_{seed}"), Classes::default(), calendar, self.safeguards);
                (Brain::Operator(planner.into()), [&planner::NEEDED[..], &[Kind::CiliumNode]].concat())
            }
            Who::Agent(node) if node + self.shape.static_pods >= self.shape.nodes => {
                (Brain::Pod(Ownership::new(self.safeguards, seed).into()), Vec::new())
            }
            Who::Agent(node) => (
                Brain::Agent(Member::new(&node_name(node), calendar, self.safeguards, seed).into()),
                AGENT_WATCHES.into(),
            ),
        };
        if let Brain::Agent(member) = &mut brain {
            member.set_network(self.network(index));
        }
        if let Some(ownership) = brain.ownership() {
            ownership.set_network(self.network(index));
            for (&address, &(lapses, attach)) in &self.machines[index].addresses {
                ownership.find(Placement { address, link: LINK, attach }, lapses.saturating_sub(self.now));
            }
        }
        let process = &mut self.processes[index];
        match (&mut brain, process.disk.clone()) {
            (Brain::Agent(member), Some(memory)) => member.recall(memory),
            (Brain::Pod(ownership), _) => {
                ownership.set_plan(Plan::bootstrap(CONTROL_PLANE.parse().unwrap(), None, Default::default()))
            }
            _ => {}
        }
        *process = Process {
            brain: Some(brain),
            incarnation: process.incarnation + 1,
            epoch: self.now,
            rate: 0.99 + 0.02 * self.random.f64(),
            watches: kinds.iter().map(|kind| (*kind, None)).collect(),
            ..Process::default()
        };
        self.tell(index, Message::Fitness);
        self.resume(index);
    }

    pub(super) fn stop(&mut self, index: usize) {
        let process = &mut self.processes[index];
        if let Some(Brain::Agent(member)) = process.brain.take() {
            process.disk = Some(member.memory());
        }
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
            std::mem::take(&mut self.processes[index].backlog)
                .into_iter()
                .for_each(|message| self.hand(index, message));
            self.work(index);
        }
    }

    /// Some of its watches lose their place.
    pub(super) fn lose_watches(&mut self, index: usize) {
        self.processes[index].watches.values_mut().filter(|_| self.random.bool()).for_each(|watch| *watch = None);
    }

    /// The program, with its clock set.
    fn brain(&mut self, index: usize) -> Option<&mut Brain> {
        let process = &mut self.processes[index];
        let now = self.now.saturating_sub(process.epoch).mul_f64(process.rate);
        match process.brain.as_mut()? {
            Brain::Agent(member) => drop(member.at(now)),
            Brain::Pod(ownership) => drop(ownership.at(now)),
            Brain::Operator(planner) => drop(planner.at(now)),
        }
        process.brain.as_mut()
    }

    pub(super) fn tell(&mut self, index: usize, message: Message) {
        let delay = self.micros(100..20_000);
        self.at(self.now + delay, Event::Message(index, self.processes[index].incarnation, message));
    }

    pub(super) fn receive(&mut self, index: usize, incarnation: u32, message: Message) {
        let process = &self.processes[index];
        if process.incarnation != incarnation || process.brain.is_none() {
        } else if self.is_running(index) {
            self.hand(index, message);
            self.work(index);
        } else if process.backlog.len() < BACKLOG || !matches!(message, Message::Frame(_)) {
            self.processes[index].backlog.push(message);
        }
    }

    fn hand(&mut self, index: usize, message: Message) {
        let network = matches!(message, Message::Network).then(|| self.network(index));
        let fit = !self.has(Fault::ApiServerUnready(index));
        let lost =
            matches!(message, Message::Vanished(address) if !self.machines[index].addresses.contains_key(&address));
        match (self.brain(index), message, network) {
            (Some(Brain::Agent(member)), Message::Answer(Ticket::Agent(ticket), reply), _) => {
                member.answered(ticket, reply)
            }
            (Some(Brain::Operator(planner)), Message::Answer(Ticket::Operator(ticket), reply), _) => {
                planner.answered(ticket, reply)
            }
            (Some(Brain::Agent(member)), _, Some(network)) => member.set_network(network),
            (Some(brain), message, network) => match (brain.ownership(), message, network) {
                (Some(ownership), _, Some(network)) => ownership.set_network(network),
                (Some(ownership), Message::Frame(frame), _) => ownership.hear(LINK, frame),
                (Some(ownership), Message::Vanished(address), _) if lost => ownership.vanished(address),
                (Some(ownership), Message::Fitness, _) => ownership.set_fit(CONTROL_PLANE.parse().unwrap(), fit),
                _ => {}
            },
            (None, ..) => {}
        }
    }

    pub(super) fn wake(&mut self, index: usize) {
        if self.processes[index].wake.take_if(|wake| *wake == self.now).is_some() && self.is_running(index) {
            self.work(index);
        }
    }

    /// Does everything that is due, as the program's main loop would.
    fn work(&mut self, index: usize) {
        let deadline = loop {
            match self.brain(index) {
                None => return,
                Some(Brain::Operator(planner)) => match planner.poll() {
                    Some((ticket, call)) => self.call(index, Ticket::Operator(ticket), call),
                    None => break planner.deadline(),
                },
                Some(Brain::Pod(ownership)) => match ownership.poll() {
                    Some(action) => self.act(index, action),
                    None if ownership.tick(ownership.now()) => {}
                    None => break ownership.deadline(),
                },
                Some(Brain::Agent(member)) => match member.poll() {
                    Some(Output::Act(action)) => self.act(index, action),
                    Some(Output::Call(ticket, call)) => self.call(index, Ticket::Agent(ticket), call),
                    Some(Output::Planned(address))
                        if member.spec(address).is_some_and(|spec| spec.purpose == Purpose::ControlPlane) =>
                    {
                        member.permit(address);
                        self.tell(index, Message::Fitness);
                    }
                    Some(_) => {}
                    None if member.ownership.tick(member.ownership.now()) => {}
                    None => break Some(member.deadline()),
                },
            }
        };
        let process = &mut self.processes[index];
        let Some(due) = deadline.map(|deadline| process.epoch + deadline.div_f64(process.rate) + Time::from_micros(1))
        else {
            return;
        };
        process.spins = if due <= self.now { process.spins + 1 } else { 0 };
        let (due, spins) = (due.max(self.now + Time::from_micros(50)), process.spins);
        if process.wake.is_none_or(|wake| due < wake) {
            process.wake = Some(due);
            self.at(due, Event::Wake(index));
        }
        if spins > 1000 {
            self.break_promise(format!("{:?} spins on a deadline that has passed", self.who(index)));
        }
    }

    fn act(&mut self, node: usize, action: Action) {
        match action {
            Action::Send(_, frame) => self.send(Some(node), frame),
            Action::Remove(placement) => self.remove_address(node, placement.address),
            Action::Add(placement) => {
                self.add_address(node, placement);
                self.brain(node).and_then(Brain::ownership).unwrap().added(placement.address, Ok(()));
            }
            _ => {}
        }
    }

    fn call(&mut self, index: usize, ticket: Ticket, call: Call) {
        let (who, incarnation) = (self.who(index), self.processes[index].incarnation);
        let slow = |fault: Fault| {
            fault == Fault::SlowWrites(who) || (fault == Fault::SlowNodeWrites(who) && call.target.kind == Kind::Node)
        };
        let held = self.faults.iter().filter(|pair| call.verb != Verb::Get && slow(pair.0)).map(|pair| pair.1).max();
        let lands = held.unwrap_or(self.now) + self.micros(500..8000);
        let timeout = || Message::Answer(ticket.clone(), Err(Failure::Unknown(String::new())));
        if !self.reaches_api(index) {
            let wait = if self.random.bool() { millis(100) } else { call::DEADLINE };
            self.at(self.now + wait, Event::Message(index, incarnation, timeout()));
        } else if lands > self.now + call::DEADLINE {
            self.at(self.now + call::DEADLINE, Event::Message(index, incarnation, timeout()));
            self.at(lands, Event::Land(call, None));
        } else {
            self.at(lands, Event::Land(call, Some((index, incarnation, ticket))));
        }
    }

    pub(super) fn land(&mut self, call: Call, caller: Option<(usize, u32, Ticket)>) {
        let lost = Err(Failure::Unknown(String::new()));
        let reply = if self.has(Fault::ApiDown) { lost.clone() } else { self.write(call) };
        if let Some((index, incarnation, ticket)) = caller {
            let (reply, delay) =
                if self.reaches_api(index) { (reply, self.micros(200..3000)) } else { (lost, seconds(1)) };
            self.at(self.now + delay, Event::Message(index, incarnation, Message::Answer(ticket, reply)));
        }
    }

    pub(super) fn write(&mut self, call: Call) -> Reply {
        let (reply, write) = self.store.apply(call);
        if let Some(write) = write {
            self.check_write(&write);
            if write.target.kind == Kind::Node {
                self.prompt_cilium(&write.target.name);
            }
            (0..self.processes.len()).for_each(|index| self.notify(index, &write));
        }
        reply
    }

    fn selects(&self, index: usize, kind: Kind, object: &Value) -> bool {
        match (self.who(index), kind) {
            (Who::Agent(node), Kind::Node) => object["metadata"]["name"] == node_name(node),
            (Who::Agent(node), Kind::Assignment) => {
                object["metadata"]["labels"][names::plan_label(&node_name(node))].is_string()
            }
            _ => true,
        }
    }

    fn notify(&mut self, index: usize, write: &Write) {
        let kind = write.target.kind;
        if !self.processes[index].watches.get(&kind).is_some_and(Option::is_some) {
            return;
        }
        let change = match [&write.old, &write.new]
            .map(|object| object.as_ref().filter(|object| self.selects(index, kind, object)))
        {
            [_, Some(new)] => Change::Applied(new.clone()),
            [Some(old), None] => {
                let mut last = Value::clone(old);
                last["metadata"]["resourceVersion"] = write.version.clone().into();
                Change::Deleted(last.into())
            }
            [None, None] => return,
        };
        let arrives = self.now + self.micros(200..6000);
        let Some(Some(queue)) = self.processes[index].watches.get_mut(&kind) else { return };
        let arrives = queue.back().map_or(arrives, |last| last.0.max(arrives));
        queue.push_back((arrives, change));
        self.at(arrives, Event::Watch(index, kind));
    }

    pub(super) fn deliver_changes(&mut self, index: usize, kind: Kind) {
        let who = self.who(index);
        let late = self.has(Fault::LateWatch(who)) || (kind == Kind::Assignment && self.has(Fault::LatePlans(who)));
        while self.is_running(index) && self.reaches_api(index) && !late {
            let change = match self.processes[index].watches.get_mut(&kind) {
                None => return,
                Some(Some(queue)) => match queue.pop_front_if(|next| next.0 <= self.now) {
                    Some((_, change)) => change,
                    None => return,
                },
                Some(watch) => {
                    *watch = Some(VecDeque::new());
                    Change::Listed(
                        self.store.all(kind).filter(|object| self.selects(index, kind, object)).cloned().collect(),
                    )
                }
            };
            match (self.brain(index), kind) {
                (Some(Brain::Agent(member)), Kind::Assignment) => member.observe_assignments(typed(change)),
                (Some(Brain::Agent(member)), Kind::Report) => member.observe_reports(typed(change)),
                (Some(Brain::Agent(member)), _) => member.observe_node(typed(change)),
                (Some(Brain::Operator(planner)), _) => planner.observe(match kind {
                    Kind::Pool => Input::Pools(typed(change)),
                    Kind::Assignment => Input::Assignments(typed(change)),
                    Kind::Report => Input::Reports(typed(change)),
                    Kind::Node => Input::Nodes(typed(change)),
                    Kind::Namespace => Input::Namespaces(typed(change)),
                    Kind::Service => Input::Services(typed(change)),
                    Kind::Lease => Input::Leases(typed(change)),
                    Kind::CiliumNode => Input::CiliumNodes(typed(change)),
                    Kind::CiliumPolicy => Input::Policies(typed(change)),
                    _ => Input::Servers(Vec::new()),
                }),
                _ => {}
            }
            self.work(index);
        }
    }
}
