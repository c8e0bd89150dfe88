//! Three trackers, joined by queues, each with a model of its kernel's table. The pods of node N
//! are in 10.244.N.0/24.

use std::collections::VecDeque;

use self::Step::*;
use super::*;
use crate::model::flow::flow;
use crate::model::tracking::{Contact, Partners};

const NODES: [&str; 3] = ["n0", "n1", "n2"];

#[derive(Clone, Copy, Debug)]
enum Step {
    /// The first node holds the address, the second drains it if there is one, and the rest stand
    /// by.
    Plan(usize, Option<usize>),
    /// The node leaves the plan.
    Leave(usize),
    /// On this node, the client with this port connects to a pod of that node.
    Open(usize, u16, usize),
    Close(usize, u16),
    /// The kernel drops the events that are waiting.
    LoseEvents(usize),
    /// Channels to the node fail, or work again.
    Reachable(usize, bool),
    Wait(u64),
}

#[derive(Default)]
struct Node {
    tracker: Tracker,
    table: BTreeMap<u16, Flow>,
    events: Vec<Entry>,
    has_lost_events: bool,
    is_unreachable: bool,
    /// The sessions of the node's outgoing channels, as their receivers have them.
    channels: BTreeMap<String, Session>,
    inbox: VecDeque<Input>,
    status: TrackerStatus,
}

#[derive(Default)]
struct Cluster {
    nodes: [Node; 3],
    now: Time,
}

fn address() -> Address {
    "192.0.2.64".parse().unwrap()
}

fn place(name: &str) -> usize {
    NODES.iter().position(|node| *node == name).unwrap()
}

impl Cluster {
    fn new() -> Self {
        let mut cluster = Self::default();
        for (node, name) in cluster.nodes.iter_mut().zip(NODES) {
            let contact = |other: &str| {
                (other.into(), Contact { at: ([192, 0, 2, 1], 1).into(), key: other.into() })
            };
            let contacts = NODES.into_iter().filter(|other| *other != name).map(contact).collect();
            node.inbox.push_back(Input::Order(Order::Endpoints(PeerEndpoints {
                contacts,
                ..PeerEndpoints::default()
            })));
        }
        cluster
    }

    fn flush(&mut self, index: usize) {
        while let Some(command) = self.nodes[index].tracker.poll() {
            if let Some(result) = self.execute(index, command) {
                self.nodes[index].tracker.handle(self.now, result);
            }
        }
    }

    fn execute(&mut self, index: usize, command: Command) -> Option<Input> {
        let node = &mut self.nodes[index];
        match command {
            Command::Listen => return Some(Input::Listening(Replication::default())),
            Command::ReadNetworks(_) => {
                let mut local = LocalNetworks::default();
                local.insert(format!("10.244.{index}.0/24").parse().unwrap());
                return Some(Input::Networks(local));
            }
            Command::Scan(_) => {
                let entries = node.table.values().map(|&flow| Entry { flow, phase: Phase::Open });
                node.inbox.push_back(Input::Scanned(Some(entries.collect())));
            }
            Command::ReadEvents => {
                let backlog = if std::mem::take(&mut node.has_lost_events) {
                    Backlog::Lost
                } else {
                    Backlog::Empty
                };
                return Some(Input::Events(std::mem::take(&mut node.events), backlog));
            }
            Command::Install(flows, replacing) => {
                let (refused, taken): (_, Vec<_>) = flows.into_iter().partition(|flow| {
                    replacing != Replacing::OldEntry && node.table.contains_key(&flow.client.port)
                });
                node.table.extend(taken.iter().map(|flow| (flow.client.port, *flow)));
                return Some(Input::Installed { replacing, taken, refused });
            }
            Command::CountClients(..) | Command::CloseStranded(_) => {}
            Command::Forget(flows) => node.table.retain(|_, flow| !flows.contains(flow)),
            Command::Connect(to, _) => {
                node.channels.insert(to.clone(), Session::default());
                let is_refused = self.nodes[place(&to)].is_unreachable;
                let event = if is_refused {
                    ChannelEvent::Failed("refused".into())
                } else {
                    ChannelEvent::Connected
                };
                self.nodes[index].inbox.push_back(Input::Channel(to, event));
            }
            Command::Disconnect(to) => {
                node.channels.remove(&to);
            }
            Command::Send(to, frame) => {
                let mut session = node.channels.remove(&to)?;
                let receiver = &mut self.nodes[place(&to)];
                if receiver.is_unreachable {
                    return Some(Input::Channel(to, ChannelEvent::Failed("reset".into())));
                }
                let answer =
                    receiver.tracker.receive(self.now, NODES[index], &mut session, &frame).unwrap();
                self.flush(place(&to));
                let node = &mut self.nodes[index];
                node.channels.insert(to.clone(), session);
                node.inbox.extend(
                    answer.map(|answer| Input::Channel(to, ChannelEvent::Received(answer))),
                );
            }
            Command::Report(status) => node.status = status,
            Command::StopListening | Command::Find(_) => {}
        }
        None
    }

    fn take(&mut self, step: Step) {
        match step {
            Plan(holder, draining) => {
                for (index, node) in self.nodes.iter_mut().enumerate() {
                    let others: Vec<_> = NODES
                        .iter()
                        .filter(|other| place(other) != index)
                        .map(|other| other.to_string())
                        .collect();
                    let new_holder = (index != holder).then(|| NODES[holder].into());
                    let partners = Partners {
                        is_planned: true,
                        holder: new_holder,
                        receivers: others.clone(),
                        senders: others,
                    };
                    let drain = (draining == Some(index)).then_some(7);
                    let role = ConnectionRole {
                        holding: index == holder,
                        drain,
                        kept_clients: Vec::new(),
                        partners: Some(partners),
                    };
                    node.inbox.push_back(Input::Order(Order::Role(address(), Some(role))));
                }
            }
            Leave(node) => {
                self.nodes[node].inbox.push_back(Input::Order(Order::Role(address(), None)))
            }
            Open(node, port, pods) => {
                let [client, backend, source] = [
                    format!("192.0.2.250:{port}"),
                    format!("10.244.{pods}.2:80"),
                    format!("192.0.2.64:{port}"),
                ];
                let flow = flow(&client, "192.0.2.64:80", &backend, &source);
                self.nodes[node].table.insert(port, flow);
                self.nodes[node].events.push(Entry { flow, phase: Phase::Open });
            }
            Close(node, port) => {
                let flow = self.nodes[node].table.remove(&port).unwrap();
                self.nodes[node].events.push(Entry { flow, phase: Phase::Closed });
            }
            LoseEvents(node) => {
                self.nodes[node].events.clear();
                self.nodes[node].has_lost_events = true;
            }
            Reachable(node, is_reachable) => self.nodes[node].is_unreachable = !is_reachable,
            Wait(millis) => {
                for _ in 0..millis / 10 {
                    self.now += Duration::from_millis(10);
                    (0..NODES.len()).for_each(|index| self.work(index));
                }
            }
        }
    }

    fn work(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if node.tracker.awaits_events() && (node.has_lost_events || !node.events.is_empty()) {
            node.inbox.push_back(Input::EventsWaiting);
        }
        while let Some(input) = self.nodes[index].inbox.pop_front() {
            self.nodes[index].tracker.handle(self.now, input);
            self.flush(index);
        }
        self.nodes[index].tracker.handle_timeout(self.now);
        self.flush(index);
    }

    fn after(steps: impl IntoIterator<Item = Step>) -> Self {
        let mut cluster = Self::new();
        // The holder has a connection to a pod of each node.
        let setup = [Open(0, 10, 0), Open(0, 11, 1), Open(0, 12, 2), Plan(0, None), Wait(2000)];
        for step in setup.into_iter().chain(steps) {
            cluster.take(step);
        }
        cluster
    }
}

#[test]
fn each_kernel_ends_with_the_connections_that_it_may_have_to_carry_on() {
    type Case<'a> = (&'a str, &'a [Step], [&'a [u16]; 3]);
    let cases: &[Case] = &[
        ("a standby installs all but those of its own pods", &[], [&[10, 11, 12], &[12], &[11]]),
        (
            "a new connection follows",
            &[Open(0, 13, 2), Wait(50)],
            [&[10, 11, 12, 13], &[12, 13], &[11]],
        ),
        ("and so does an end", &[Close(0, 12), Wait(50)], [&[10, 11], &[], &[11]]),
        (
            "a new holder installs those of its own pods",
            &[Plan(1, None), Wait(10)],
            [&[10, 11, 12], &[11, 12], &[11]],
        ),
        (
            "a node that leaves the plan drops its copies",
            &[Leave(1), Wait(10)],
            [&[10, 11, 12], &[], &[11]],
        ),
        (
            "lost events lead to a full copy",
            &[Close(0, 12), Open(0, 13, 1), LoseEvents(0), Wait(500)],
            [&[10, 11, 13], &[], &[11, 13]],
        ),
        (
            "so does a channel that has failed",
            &[
                Reachable(1, false),
                Close(0, 12),
                Open(0, 13, 2),
                Wait(500),
                Reachable(1, true),
                Wait(1500),
            ],
            [&[10, 11, 13], &[13], &[11]],
        ),
        (
            "a planned move transfers what the new holder has missed",
            &[
                Reachable(1, false),
                Open(0, 13, 2),
                Wait(100),
                Reachable(1, true),
                Plan(1, Some(0)),
                Wait(5000),
            ],
            // No other node needs a copy of 11, whose pod is on the new holder.
            [&[10, 12, 13], &[11, 12, 13], &[]],
        ),
        (
            "a former holder forgets what the new one has closed, or serves by itself",
            &[Plan(1, None), Wait(10), Close(1, 12), Wait(3000)],
            [&[10], &[11], &[]],
        ),
    ];
    for (name, steps, expected) in cases {
        let tables = Cluster::after(steps.iter().copied())
            .nodes
            .map(|node| Vec::from_iter(node.table.into_keys()));
        assert_eq!(tables, *expected, "{name}");
    }
}

#[test]
fn a_drain_counts_only_what_the_new_holder_cannot_carry_on() {
    for (steps, flows) in [
        (vec![Plan(1, Some(0)), Wait(1500)], None),
        (vec![Plan(1, Some(0)), Wait(3500)], Some(1)),
        (
            vec![Reachable(1, false), Open(0, 13, 2), Wait(100), Plan(1, Some(0)), Wait(3500)],
            Some(4),
        ),
        (vec![Plan(1, Some(0)), Wait(3500), Close(0, 10), Wait(1500)], Some(0)),
    ] {
        let status = &Cluster::after(steps.clone()).nodes[0].status;
        assert_eq!(status.draining.get(&address()).map(|left| left.flows), flows, "{steps:?}");
    }
}

#[test]
fn a_channel_is_reported_once_it_has_failed_for_longer_than_a_restart_takes() {
    for (millis, failures) in [(3500, 0), (4500, 1)] {
        let cluster = Cluster::after([Reachable(1, false), Close(0, 12), Wait(millis)]);
        assert_eq!(cluster.nodes[0].status.channel.as_ref().unwrap().failures.len(), failures);
    }
}

#[test]
fn a_frame_from_a_stranger_or_one_that_cannot_be_read_closes_the_channel() {
    let tracker = &mut Cluster::after([]).nodes[1].tracker;
    let end = message::encode(&message::Message::End);
    for (key, frame, is_taken) in
        [("n0", &end[..], true), ("n9", &end[..], false), ("n0", &[9, 9][..], false)]
    {
        assert_eq!(
            tracker.receive(Time::ZERO, key, &mut Session::default(), frame).is_ok(),
            is_taken,
            "{key}"
        );
    }
}
