//! The programs call the API, and watch it.

use std::collections::VecDeque;
use std::collections::btree_map::Entry;
use std::rc::Rc;

use holdfast_agent::core::ApiInput;
use holdfast_agent::egress::NETWORK_KINDS;
use holdfast_cluster::call::{Call, Failure, Kind, Reply, Verb};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::pace::Class;
use holdfast_cluster::time::Time;
use holdfast_crds::names;
use holdfast_operator::controller::Input;
use serde_json::Value;

use super::process::{Message, PendingRequest, Program};
use super::store::Write;
use super::{Event, Fault, Sim, Who, node_name};
use crate::lab::wait::{millis, seconds};

/// An agent has two watches on assignments, so a kind alone does not name a watch.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feed {
    Of(Kind),
    /// This watch has the assignments that select pods.
    Selecting,
    /// This watch has all objects of a kind that lists pod networks.
    Networks(Kind),
}

/// This incarnation of a process waits for an answer.
pub struct Caller {
    pub process: usize,
    pub incarnation: u32,
    pub request: PendingRequest,
    sent: Time,
}

impl Feed {
    fn kind(self) -> Kind {
        match self {
            Self::Of(kind) | Self::Networks(kind) => kind,
            Self::Selecting => Kind::Assignment,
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

fn agent_input(feed: Feed, change: Change<Rc<Value>>) -> ApiInput {
    let kind = match feed {
        Feed::Of(kind) => kind,
        Feed::Selecting => return ApiInput::Selecting(typed(change)),
        Feed::Networks(kind) => return ApiInput::Networks(kind, typed(change)),
    };
    match kind {
        Kind::Pod => ApiInput::Pods(typed(change)),
        Kind::Namespace => ApiInput::Namespaces(typed(change)),
        Kind::Assignment => ApiInput::Assignments(typed(change)),
        Kind::Report => ApiInput::VipNodes(typed(change)),
        Kind::Service => ApiInput::Services(typed(change)),
        Kind::EndpointSlice => ApiInput::Slices(typed(change)),
        Kind::Peer => ApiInput::Peers(typed(change)),
        _ => ApiInput::Node(typed(change)),
    }
}

fn operator_input(kind: Kind, change: Change<Rc<Value>>) -> Input {
    match kind {
        Kind::Pool => Input::Pools(typed(change)),
        Kind::Assignment => Input::Assignments(typed(change)),
        Kind::Report => Input::Reports(typed(change)),
        Kind::Node => Input::Nodes(typed(change)),
        Kind::Namespace => Input::Namespaces(typed(change)),
        Kind::Service => Input::Services(typed(change)),
        Kind::ServiceCidr => Input::ServiceCidrs(typed(change)),
        Kind::Lease => Input::Leases(typed(change)),
        Kind::Peer => Input::Peers(typed(change)),
        Kind::CiliumNode => Input::CiliumNodes(typed(change)),
        Kind::CiliumPolicy => Input::Policies(typed(change)),
        _ => Input::Slices(typed(change), None),
    }
}

impl Sim {
    pub(super) fn call(&mut self, index: usize, request: PendingRequest, call: Call) {
        let who = self.who(index);
        let incarnation = self.processes[index].incarnation;
        let slow = |fault: Fault| {
            fault == Fault::SlowWrites(who)
                || (fault == Fault::SlowNodeWrites(who) && call.target.kind == Kind::Node)
        };
        let held = self
            .faults
            .iter()
            .filter(|pair| call.verb != Verb::Get && slow(pair.0))
            .map(|pair| pair.1)
            .max();
        let lands = held.unwrap_or(self.now) + self.micros(500..8000);
        let admission = self.faults.iter().filter_map(|pair| match pair.0 {
            Fault::SlowApi(delay) if call.verb != Verb::Get => Some(millis(delay.into())),
            _ => None,
        });
        let admission = admission.max().unwrap_or_default();
        let class = Class::of(&call);
        let lands = lands + admission;
        let deadline = self.processes[index].pace.deadline(class);
        let fail = |failure| {
            Event::Message(index, incarnation, Message::Answer(request.clone(), Err(failure)))
        };
        if !self.reaches_api(index) {
            // The client finds a dead connection by itself, however long its deadline is.
            let wait = if self.random.bool() { millis(100) } else { seconds(4) };
            self.at(self.now + wait, fail(Failure::Unknown(String::new())));
        } else if let Some(failure) = self.rejection(who, &call) {
            self.at(self.now + millis(2), fail(failure));
        } else if lands > self.now + deadline {
            self.at(self.now + deadline, fail(Failure::Unknown(String::new())));
            self.processes[index].pace.timed_out(class, deadline);
            if admission < deadline {
                self.at(lands, Event::Land(call, None));
            }
        } else {
            self.at(
                lands,
                Event::Land(
                    call,
                    Some(Caller { process: index, incarnation, request, sent: self.now }),
                ),
            );
        }
    }

    pub(super) fn land(&mut self, call: Call, caller: Option<Caller>) {
        let lost = Err(Failure::Unknown(String::new()));
        let class = Class::of(&call);

        let reply = if self.has(Fault::ApiDown) { lost.clone() } else { self.write(call) };
        let Some(Caller { process, incarnation, request, sent }) = caller else { return };
        if reply.is_ok() {
            self.processes[process].pace.succeeded(class, self.now - sent);
        }
        let arrives = self.reaches_api(process);
        let reply = if arrives { reply } else { lost };
        let delay = if arrives { self.micros(200..3000) } else { seconds(1) };
        self.at(
            self.now + delay,
            Event::Message(process, incarnation, Message::Answer(request, reply)),
        );
    }

    pub(super) fn write(&mut self, call: Call) -> Reply {
        let (reply, write) = self.store.apply(call);
        if let Some(write) = write {
            self.check_write(&write);
            self.note_freed_entry(&write);
            if write.target.kind == Kind::Node {
                self.prompt_cilium(&write.target.name);
            }
            for index in 0..self.processes.len() {
                self.notify(index, Feed::Of(write.target.kind), &write);
                self.notify(index, Feed::Networks(write.target.kind), &write);
                if write.target.kind == Kind::Assignment {
                    self.notify(index, Feed::Selecting, &write);
                }
            }
            // A finalizer may keep a deleted Node until after its fault has ended.
            let was_kept = write
                .old
                .as_ref()
                .is_some_and(|old| old["metadata"]["deletionTimestamp"].is_string());
            let node = (0..self.shape.nodes)
                .find(|node| write.target == Kind::Node.named(node_name(*node)));
            if let Some(node) = node.filter(|node| {
                was_kept && write.new.is_none() && !self.has(Fault::NodeDeleted(*node))
            }) {
                self.register(node);
            }
        }
        reply
    }

    fn selects(&self, index: usize, feed: Feed, object: &Value) -> bool {
        let kind = match feed {
            Feed::Of(kind) => kind,
            Feed::Selecting => {
                return object["metadata"]["labels"][names::SELECTS_PODS].is_string();
            }
            Feed::Networks(_) => return true,
        };
        match (self.who(index), kind) {
            (Who::Agent(node), Kind::Pod) => object["spec"]["nodeName"] == node_name(node),
            (Who::Agent(node), Kind::Node) => object["metadata"]["name"] == node_name(node),
            (Who::Agent(node), Kind::Assignment) => {
                object["metadata"]["labels"][names::plan_label(&node_name(node))].is_string()
            }
            _ => true,
        }
    }

    fn notify(&mut self, index: usize, feed: Feed, write: &Write) {
        if !self.processes[index].watches.get(&feed).is_some_and(Option::is_some) {
            return;
        }
        let change = match [&write.old, &write.new]
            .map(|object| object.as_ref().filter(|object| self.selects(index, feed, object)))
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
        let Some(Some(queue)) = self.processes[index].watches.get_mut(&feed) else { return };
        let arrives = queue.back().map_or(arrives, |last| last.0.max(arrives));
        queue.push_back((arrives, change));
        self.at(arrives, Event::Watch(index, feed));
    }

    pub(super) fn deliver_changes(&mut self, index: usize, feed: Feed) {
        let kind = feed.kind();
        let who = self.who(index);
        let late = self.has(Fault::LateWatch(who))
            || (kind == Kind::Assignment && self.has(Fault::LatePlans(who)));
        while self.is_running(index) && self.reaches_api(index) && !late {
            let change = match self.processes[index].watches.get_mut(&feed) {
                None => return,
                Some(Some(queue)) => match queue.pop_front_if(|next| next.0 <= self.now) {
                    Some((_, change)) => change,
                    None => return,
                },
                Some(watch) => {
                    *watch = Some(VecDeque::new());
                    Change::Listed(
                        self.store
                            .all(kind)
                            .filter(|object| self.selects(index, feed, object))
                            .cloned()
                            .collect(),
                    )
                }
            };
            let now = self.clock(index);
            match &mut self.processes[index].program {
                Some(Program::Agent(agent)) => agent.observe(now, agent_input(feed, change)),
                Some(Program::Operator(controller)) => {
                    if kind == Kind::EndpointSlice {
                        controller.at(now).observe(Input::Servers(Vec::new()));
                    }
                    controller.at(now).observe(operator_input(kind, change));
                }
                Some(Program::Pod(_)) | None => {}
            }
            self.work(index);
            if self.shape.features.selectors {
                self.note_known_pods(index);
            }
        }
    }

    /// Starts and stops the watches that an agent runs only while it needs them.
    pub(super) fn choose_watches(&mut self, index: usize) {
        let Some(Program::Agent(agent)) = &mut self.processes[index].program else { return };
        let chosen = agent.choose_watches();
        let networks = NETWORK_KINDS.map(|kind| (Feed::Networks(kind), chosen.pods));
        let others = [
            (Feed::Of(Kind::Pod), chosen.pods),
            (Feed::Of(Kind::Namespace), chosen.namespaces),
            (Feed::Of(Kind::EndpointSlice), agent.needs_slices()),
        ];
        for (feed, is_needed) in others.into_iter().chain(networks) {
            let watches = &mut self.processes[index].watches;
            if !is_needed {
                watches.remove(&feed);
            } else if let Entry::Vacant(watch) = watches.entry(feed) {
                watch.insert(None);
                let delay = self.micros(1000..100_000);
                self.at(self.now + delay, Event::Watch(index, feed));
            }
        }
    }
}
