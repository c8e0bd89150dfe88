//! Each node's kernel has a table of flows, and passes the packets that it does not know along its
//! drain chain, as the rules of `linux::firewall::connections` do.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use holdfast_agent::model::flow::{Endpoint, Entry, Flow, Phase};
use holdfast_crds::{Address, Family};

use super::wire::{host_of, ips, mac};
use super::{Lan, Sim};

/// A packet that has been passed on this often is in a loop, in which its time to live runs out.
const MOST_HOPS: usize = 16;
/// The client has this place among the hosts.
const CLIENT: usize = 2000;

#[derive(Default)]
pub struct FlowTable {
    /// The client uses each port only once, so its port names a flow.
    pub entries: BTreeMap<u16, Flow>,
    /// The kernel keeps events only while a tracker listens.
    pub events: Option<Vec<Entry>>,
}

pub enum Fate {
    /// This node knows the packet's connection, and sends the packet to the pod.
    Forwarded(usize),
    /// This node answers with a reset, or has a pod do so.
    Reset(usize),
    Lost,
}

/// Returns the address of the pod that serves the Services on a node.
pub fn backend(node: usize, family: Family) -> IpAddr {
    match family {
        Family::IPv4 => Ipv4Addr::new(10, 244, node as u8, 80).into(),
        Family::IPv6 => Ipv6Addr::new(0xfd00, 0x244, node as u16, 0, 0, 0, 0, 0x80).into(),
    }
}

impl FlowTable {
    fn note(&mut self, flow: Flow, phase: Phase) {
        if let Some(events) = &mut self.events {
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
        let source = if translates && pod_node != node {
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

    /// Follows a later packet of a client's connection.
    pub(super) fn follow(&mut self, address: Address, port: u16) -> Fate {
        let Some(mut node) = self.first_hop(address) else { return Fate::Lost };
        let lan = Lan::of(address.0);
        let mut from = mac(CLIENT, lan);
        for _ in 0..MOST_HOPS {
            let machine = &self.machines[node];
            if machine.flows.entries.contains_key(&port) {
                return Fate::Forwarded(node);
            }
            let Some(rules) = machine.connection_rules.get(&address) else {
                return Fate::Reset(node);
            };
            if rules.awaits_copies && machine.addresses.contains_key(&address) {
                return Fate::Lost;
            }
            let hop = match &rules.chain {
                Some(chain) if chain.upstream.contains(&from) => chain.next,
                Some(chain) => chain.entries.iter().copied().find(|hop| hop.mac != from),
                None => None,
            };
            let Some(next) = hop.map(|hop| host_of(hop.mac)) else { return Fate::Reset(node) };
            if !self.passes(node, next, lan) {
                return Fate::Lost;
            }
            from = mac(node, lan);
            node = next;
        }
        Fate::Lost
    }
}
