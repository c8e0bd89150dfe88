//! Each node's kernel has a table of flows, and passes the packets that it does not know to other
//! nodes, as the rules of `linux::firewall::connections` do.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use holdfast_agent::model::connections::{Choice, Passing, Share, Step, Way};
use holdfast_agent::model::flow::{Endpoint, Entry, Flow, Phase};
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Family, Mac, Port, Protocol};

use super::process::Message;
use super::wire::{host_of, ips, mac};
use super::{Lan, Sim};
use crate::lab::wait::seconds;

/// A packet that has been passed on this often is in a loop, in which its time to live runs out.
const MOST_HOPS: usize = 16;
/// The client has this place among the hosts.
const CLIENT: usize = 2000;
/// The client's ports from this one on are for UDP.
pub const FIRST_UDP_PORT: u16 = 50_000;

#[derive(Default)]
pub struct FlowTable {
    /// The client uses each port only once, so its port names a flow.
    pub entries: BTreeMap<u16, Flow>,
    /// The kernel keeps events only while a tracker listens.
    pub events: Option<Vec<Entry>>,
    /// A packet of each of these connections first reached the end of its search here at this time.
    waiting: BTreeMap<u16, Time>,
}

pub enum Fate {
    /// This node knows the packet's connection, and sends the packet to the pod.
    Forwarded(usize),
    /// This node answers with a reset, or has a pod do so.
    Reset(usize),
    /// The packet is left to this node's service proxy, as the first of a flow.
    Begins(usize),
    Lost,
}

/// Returns the address of the pod that serves the Services on a node.
pub fn backend(node: usize, family: Family) -> IpAddr {
    match family {
        Family::IPv4 => Ipv4Addr::new(10, 244, node as u8, 80).into(),
        Family::IPv6 => Ipv6Addr::new(0xfd00, 0x244, node as u16, 0, 0, 0, 0, 0x80).into(),
    }
}

pub fn entry(flow: Flow) -> Entry {
    Entry {
        flow,
        phase: if flow.client.port < FIRST_UDP_PORT { Phase::Open } else { Phase::Datagrams },
    }
}

/// Returns the way of the share that the flow hashes to.
fn hash(shares: &[Share], port: u16) -> Option<&Way> {
    let pick = |shares: Vec<&Share>, flip: u32| {
        let mut whole = 0;
        let taking = shares.into_iter().filter(|share| {
            whole += share.weight;
            fastrand::Rng::with_seed(u64::from(share.seed ^ flip) << 16 | u64::from(port)).f64()
                * f64::from(whole)
                < f64::from(share.weight)
        });
        taking.map(|share| share.seed).collect::<Vec<_>>().pop()
    };
    let way = |seed| shares.iter().find(|share| Some(share.seed) == seed)?.way.as_ref();
    way(pick(shares.iter().collect(), 0)).or_else(|| {
        way(pick(shares.iter().filter(|share| share.way.is_some()).collect(), u32::MAX))
    })
}

fn step(passing: &Passing, port: u16, is_first: bool, from: Mac) -> Step {
    let protocol = if port < FIRST_UDP_PORT { Protocol::Tcp } else { Protocol::Udp };
    let way =
        passing.ports.get(&Port { port: 80, protocol }).and_then(|rule| hash(&rule.shares, port));
    let Choice { exceptions, from_peers, from_clients } = match way {
        Some(way) if is_first => &way.first,
        Some(way) => &way.later,
        None if is_first => return Step::Stay,
        None => &passing.rest,
    };
    *exceptions.get(&from).unwrap_or(if passing.peers.contains_key(&from) {
        from_peers
    } else {
        from_clients
    })
}

impl FlowTable {
    fn note(&mut self, flow: Flow, phase: Phase) {
        if let Some(events) = self.events.as_mut().filter(|_| flow.client.port < FIRST_UDP_PORT) {
            events.push(Entry { flow, phase });
        }
    }

    pub fn close(&mut self, port: u16) {
        if let Some(flow) = self.entries.remove(&port) {
            self.note(flow, Phase::Closed);
        }
    }
}

impl Sim {
    /// A client's first packet reaches `node`, whose service proxy chooses the pod on `pod_node`.
    pub(super) fn open_flow(&mut self, node: usize, address: Address, port: u16, pod_node: usize) {
        let family = address.family();
        let machine = &mut self.machines[node];
        let translates =
            machine.connection_rules.get(&address).is_some_and(|rules| rules.translates);
        let source = if translates && pod_node != node && port < FIRST_UDP_PORT {
            address.0
        } else {
            ips(node, Lan::First)[family as usize]
        };
        let flow = Flow {
            client: Endpoint { ip: ips(CLIENT, Lan::First)[family as usize], port },
            front: Endpoint { ip: address.0, port: 80 },
            backend: Endpoint { ip: backend(pod_node, family), port: 80 },
            source: Endpoint { ip: source, port },
        };
        machine.flows.entries.insert(port, flow);
        machine.flows.note(flow, Phase::Open);
    }

    fn passing(&self, node: usize, address: Address) -> Option<&Passing> {
        self.machines[node].connection_rules.get(&address)?.passing.as_ref()
    }

    /// Returns the node to which `node` gives a client's new TCP connection.
    pub(super) fn owner_at(&self, node: usize, address: Address, port: u16) -> Option<usize> {
        match step(self.passing(node, address)?, port, true, mac(CLIENT, Lan::of(address.0))) {
            Step::Pass(hop) => Some(host_of(hop.mac)),
            _ => Some(node),
        }
    }

    /// A trial comes back if each node's rules know the other.
    pub(super) fn bounce_trial(&mut self, node: usize, other: usize, address: Address) {
        let lan = Lan::of(address.0);
        let knows = |one, other| {
            self.passing(one, address)
                .is_some_and(|passing| passing.peers.contains_key(&mac(other, lan)))
        };
        if knows(node, other) && knows(other, node) && self.can_talk(node, other, lan) {
            let frame =
                Frame { from: mac(other, lan), to: mac(node, lan), body: Body::Trial(address) };
            self.receive(node, self.processes[node].incarnation, Message::Frame(frame));
        }
    }

    /// Follows a client's packet. `is_first` says that it could begin a flow.
    pub(super) fn follow(&mut self, address: Address, port: u16, is_first: bool) -> Fate {
        let Some(mut node) = self.first_hop(address) else { return Fate::Lost };
        let lan = Lan::of(address.0);
        let mut from = mac(CLIENT, lan);
        for _ in 0..MOST_HOPS {
            let machine = &self.machines[node];
            if machine.flows.entries.contains_key(&port) {
                return Fate::Forwarded(node);
            }
            let awaits_copies =
                machine.connection_rules.get(&address).is_some_and(|rules| rules.awaits_copies);
            if awaits_copies && !is_first && machine.addresses.contains_key(&address) {
                return Fate::Lost;
            }
            let next = match self
                .passing(node, address)
                .map_or(Step::Stay, |passing| step(passing, port, is_first, from))
            {
                Step::Pass(hop) => host_of(hop.mac),
                Step::Stay if is_first => return Fate::Begins(node),
                Step::Wait
                    if self.now
                        < *self.machines[node].flows.waiting.entry(port).or_insert(self.now)
                            + seconds(2) =>
                {
                    return Fate::Lost;
                }
                Step::Stay | Step::Reset | Step::Wait => return Fate::Reset(node),
            };
            if !self.passes(node, next, lan) {
                return Fate::Lost;
            }
            from = mac(node, lan);
            node = next;
        }
        Fate::Lost
    }
}
