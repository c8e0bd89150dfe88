//! What another node sends on the replication channels, in both directions.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use holdfast_agent::connections::tracker::message::{Accepted, Message, encode};
use holdfast_agent::connections::tracker::{ChannelEvent, Command, Input, Session, Tracker};
use holdfast_agent::model::flow::{Endpoint, Entry, Flow, LocalNetworks, Phase};
use holdfast_agent::model::tracking::{ConnectionRole, Contact, Order, Partners, PeerEndpoints};
use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use holdfast_crds::connections::Replication;

use crate::{step, steps};

const OTHER: &str = "n2";
const TICK: Duration = Duration::from_millis(300);

// The kinds of steps. The first two deliver a frame, and the rest give this node a new role.
const MESSAGE: u8 = 0;
const ANSWER: u8 = 1;
const STAND_BY: u8 = 2;
const HOLD: u8 = 3;
const DRAIN: u8 = 4;
const LEAVE: u8 = 5;

const ADDRESS: Address = Address(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 64)));

/// A connection to a pod of this node, and one to a pod of another.
fn flows() -> Vec<Flow> {
    let flow = |node: u8| Flow {
        client: Endpoint { ip: [192, 0, 2, 250].into(), port: 9 },
        front: Endpoint { ip: ADDRESS.0, port: 80 },
        backend: Endpoint { ip: [10, 244, node, 2].into(), port: 80 },
        source: Endpoint { ip: ADDRESS.0, port: 9 },
    };
    vec![flow(1), flow(2)]
}

fn role(kind: u8) -> Input {
    let partners = Partners {
        is_planned: true,
        holder: (kind != HOLD).then(|| OTHER.into()),
        receivers: vec![OTHER.into()],
        senders: vec![OTHER.into()],
    };
    let drain = (kind == DRAIN).then_some(1);
    let role = ConnectionRole {
        kept_clients: Vec::new(),
        holding: kind == HOLD,
        drain,
        partners: Some(partners),
    };
    Input::Order(Order::Role(ADDRESS, (kind != LEAVE).then_some(role)))
}

/// Stands for the tracker's thread and the kernel.
fn result_of(command: Command) -> Option<Input> {
    Some(match command {
        Command::Listen => Input::Listening(Replication::default()),
        Command::ReadNetworks(_) => {
            let mut local = LocalNetworks::default();
            local.insert(flows()[0].backend.ip.into());
            Input::Networks(local)
        }
        Command::Scan(_) => {
            let entries = flows().into_iter().map(|flow| Entry { flow, phase: Phase::Open });
            Input::Scanned(Some(entries.collect()))
        }
        Command::Install(flows, replacing) => {
            assert!(flows.iter().all(|flow| flow.address() == ADDRESS && flow.is_of_one_family()));
            let (taken, refused) = flows.into_iter().partition(|flow| flow.client.port % 2 == 1);
            Input::Installed { replacing, taken, refused }
        }
        Command::Find(flow) => Input::Found(flow, flow),
        Command::Connect(node, _) => Input::Channel(node, ChannelEvent::Connected),
        _ => return None,
    })
}

/// Returns whether the tracker has answered the end of a full copy.
pub fn run(input: &[u8]) -> bool {
    let mut tracker = Tracker::default();
    let mut session = Session::default();
    let mut now = Time::ZERO;
    let mut has_answered = false;
    let contact = Contact { at: ([192, 0, 2, 2], 1).into(), key: OTHER.into() };
    let contacts = [(OTHER.into(), contact)].into();
    let endpoints = PeerEndpoints { contacts, ..PeerEndpoints::default() };
    tracker.handle(now, Input::Order(Order::Endpoints(endpoints)));
    for (control, frame) in steps(input) {
        match control % (LEAVE + 1) {
            MESSAGE => match tracker.receive(now, OTHER, &mut session, frame) {
                Ok(answer) => has_answered |= answer.is_some(),
                Err(_) => session = Session::default(),
            },
            ANSWER => {
                let event = ChannelEvent::Received(frame.into());
                tracker.handle(now, Input::Channel(OTHER.into(), event));
            }
            kind => tracker.handle(now, role(kind)),
        }
        now += TICK;
        tracker.handle_timeout(now);
        while let Some(command) = tracker.poll() {
            if let Some(result) = result_of(command) {
                tracker.handle(now, result);
            }
        }
    }
    has_answered
}

pub fn seeds() -> Vec<Vec<u8>> {
    let accepted = step(ANSWER, &encode(&Accepted(vec![ADDRESS])));
    let mut seeds = Vec::new();
    for (first, is_transfer, then) in
        [(STAND_BY, false, HOLD), (STAND_BY, false, LEAVE), (HOLD, true, DRAIN)]
    {
        let mut seed = step(first, &[]);
        for message in [
            Message::Begin { addresses: vec![ADDRESS], is_transfer },
            Message::Open(flows()),
            Message::End,
            Message::Closed(flows()),
        ] {
            seed.extend(step(MESSAGE, &encode(&message)));
        }
        seed.extend(accepted.iter().chain(&step(then, &[])));
        seed.extend(accepted.repeat(4));
        seeds.push(seed);
    }
    seeds
}
