//! Each agent's real [`Tracker`] works on its node's table of flows, and has channels to the
//! others, as `linux::tracker` arranges on a real node.

use std::collections::{BTreeMap, VecDeque};

use holdfast_agent::connections::tracker::{
    Backlog, ChannelEvent, Command, Input, Session, Tracker,
};
use holdfast_agent::io;
use holdfast_agent::model::flow::{Entry, Flow, LocalNetworks, Replacing};
use holdfast_agent::model::tracking::Order;
use holdfast_cluster::time::Time;
use holdfast_crds::connections::Replication;
use holdfast_crds::{Address, Family};

use super::flows::{backend, entry};
use super::wire::ips;
use super::{Lan, Sim, node_name, node_number};
use crate::lab::wait::{millis, seconds};

/// A channel fails after this long with no answer.
const PATIENCE: Time = seconds(5);

#[derive(Default)]
pub struct TrackerThread {
    tracker: Tracker,
    is_listening: bool,
    /// The result of a scan waits here for the next tick.
    scanned: Option<Vec<Entry>>,
    channels: BTreeMap<usize, Channel>,
}

#[derive(Default)]
struct Channel {
    /// This incarnation of the other agent has accepted the channel.
    accepted_by: Option<u32>,
    heard: Time,
    frames: VecDeque<Vec<u8>>,
    session: Session,
}

impl Sim {
    pub(super) fn order_tracker(&mut self, node: usize, order: Order) {
        self.tell_tracker(node, Input::Order(order));
    }

    fn tell_tracker(&mut self, node: usize, input: Input) {
        let now = self.clock(node);
        self.processes[node].tracker.tracker.handle(now, input);
        self.flush_tracker(node);
    }

    fn flush_tracker(&mut self, node: usize) {
        while let Some(command) = self.processes[node].tracker.tracker.poll() {
            if let Some(result) = self.obey_tracker(node, command) {
                let now = self.clock(node);
                self.processes[node].tracker.tracker.handle(now, result);
            }
        }
    }

    pub(super) fn run_tracker(&mut self, node: usize) {
        if !self.is_running(node) {
            return;
        }
        if let Some(entries) = self.processes[node].tracker.scanned.take() {
            self.tell_tracker(node, Input::Scanned(Some(entries)));
        }
        let has_events =
            self.machines[node].flows.events.as_ref().is_some_and(|all| !all.is_empty());
        if has_events && self.processes[node].tracker.tracker.awaits_events() {
            self.tell_tracker(node, Input::EventsWaiting);
        }
        let now = self.clock(node);
        self.processes[node].tracker.tracker.handle_timeout(now);
        self.flush_tracker(node);
        for other in 0..self.shape.nodes {
            let Some(mut channel) = self.processes[node].tracker.channels.remove(&other) else {
                continue;
            };
            let event = self.run_channel(node, other, &mut channel);
            self.processes[node].tracker.channels.insert(other, channel);
            if let Some(event) = event {
                self.tell_tracker(node, Input::Channel(node_name(other), event));
            }
        }
    }

    /// Passes frames until the sender has something to hear. A node's key is its name.
    fn run_channel(
        &mut self,
        from: usize,
        to: usize,
        channel: &mut Channel,
    ) -> Option<ChannelEvent> {
        let failed = |why: &str| Some(ChannelEvent::Failed(why.into()));
        if !self.can_talk(from, to, Lan::First) {
            return if channel.heard + PATIENCE < self.now { failed("no answer") } else { None };
        }
        channel.heard = self.now;
        let receiver = &self.processes[to];
        let has_restarted = channel.accepted_by.is_some_and(|by| by != receiver.incarnation);
        if receiver.program.is_none() || !receiver.tracker.is_listening || has_restarted {
            return failed("the other agent has closed the channel");
        }
        if !self.is_running(to) {
            return None;
        }
        let key = node_name(from);
        if channel.accepted_by.is_none() {
            if !receiver.tracker.tracker.trusted_keys().contains(&key) {
                return failed("the key is refused");
            }
            channel.accepted_by = Some(receiver.incarnation);
            return Some(ChannelEvent::Connected);
        }
        while let Some(frame) = channel.frames.pop_front() {
            let now = self.clock(to);
            let tracker = &mut self.processes[to].tracker.tracker;
            let result = tracker.receive(now, &key, &mut channel.session, &frame);
            self.flush_tracker(to);
            match result {
                Ok(None) => {}
                Ok(Some(answer)) => return Some(ChannelEvent::Received(answer)),
                Err(why) => return failed(&why),
            }
        }
        None
    }

    fn obey_tracker(&mut self, node: usize, command: Command) -> Option<Input> {
        let thread = &mut self.processes[node].tracker;
        let table = &mut self.machines[node].flows;
        match command {
            Command::Listen => {
                thread.is_listening = true;
                table.events = Some(Vec::new());
                let public_key = node_name(node);
                return Some(Input::Listening(Replication {
                    public_key,
                    port: 9643,
                    ..Replication::default()
                }));
            }
            Command::StopListening => {
                thread.is_listening = false;
                table.events = None;
            }
            Command::ReadNetworks(_) => {
                let mut local = LocalNetworks::default();
                let pods = Family::ALL.map(|family| backend(node, family));
                for ip in pods.into_iter().chain(ips(node, Lan::First)) {
                    local.insert(ip.into());
                }
                return Some(Input::Networks(local));
            }
            Command::Scan(addresses) => {
                let flows = table
                    .entries
                    .values()
                    .filter(|flow| addresses.contains(&Address(flow.front.ip)));
                thread.scanned = Some(flows.map(|&flow| entry(flow)).collect());
            }
            Command::ReadEvents => {
                let entries = table.events.as_mut().map(std::mem::take).unwrap_or_default();
                return Some(Input::Events(entries, Backlog::Empty));
            }
            Command::Install(flows, replacing) => {
                let is_refused = |flow: &Flow| {
                    replacing != Replacing::OldEntry
                        && table.entries.contains_key(&flow.client.port)
                };
                let (refused, taken): (Vec<_>, Vec<_>) = flows.into_iter().partition(is_refused);
                table.entries.extend(taken.iter().map(|flow| (flow.client.port, *flow)));
                return Some(Input::Installed { replacing, taken, refused });
            }
            Command::Forget(flows) => {
                for flow in flows {
                    table.close(flow.client.port);
                }
            }
            // The model has no egress connections, no affinity, and no clients on the nodes.
            Command::Find(_) | Command::CountClients(..) | Command::CloseStranded(_) => {}
            Command::Connect(to, _) => {
                thread
                    .channels
                    .insert(node_number(&to), Channel { heard: self.now, ..Channel::default() });
            }
            Command::Disconnect(to) => {
                thread.channels.remove(&node_number(&to));
            }
            Command::Send(to, frame) => {
                thread.channels.get_mut(&node_number(&to))?.frames.push_back(frame)
            }
            Command::Report(status) => {
                self.give(node, millis(1), io::Input::Tracker(status.into()))
            }
        }
        None
    }
}
