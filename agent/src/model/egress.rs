//! What the firewall does to send pods' traffic out with an address.
//!
//! A node that does not have the address gives a pod's packet its own address as the source, and
//! sends it to the MAC that answers for the address. So the packet follows the address by ARP
//! alone, and passes any reverse-path filter. The time to live tells the holder which of its
//! addresses is meant, and the holder translates the source a second time.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use holdfast_crds::{Address, Mac, Port};
use ipnet::IpNet;

use super::connections::DrainChain;
use super::network::LinkId;

/// The rules, and what changes without them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EgressRules {
    pub layout: EgressLayout,
    /// The pods' addresses that each outlet selects.
    pub members: BTreeMap<Address, BTreeSet<IpAddr>>,
    /// The addresses of all of the node's pods of which it is known who selects them.
    pub known: BTreeSet<IpAddr>,
    /// The outlets that may select a pod which is not among those yet.
    pub pending: BTreeSet<Address>,
    /// The outlets whose addresses this node has.
    pub held: BTreeSet<Address>,
    /// Those for which copies of connections may still be on their way into the kernel.
    pub awaiting_copies: BTreeSet<Address>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EgressLayout {
    /// The first that fits a packet gets it.
    pub rules: Vec<EgressRule>,
    /// The networks of the cluster that are reached by an uplink: nodes, and pods behind them.
    pub inside: Vec<IpNet>,
    pub node_ips: BTreeSet<IpAddr>,
    pub node_macs: BTreeSet<Mac>,
    /// The links that lead to other machines.
    pub outward: BTreeSet<LinkId>,
    /// Those of them that are no tunnels.
    pub uplinks: BTreeSet<LinkId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EgressRule {
    pub address: Address,
    /// With 0, nothing is relayed.
    pub tag: u8,
    pub destinations: Vec<IpNet>,
    pub excluded: Vec<IpNet>,
    pub ports: Vec<Port>,
    pub source_ports: Vec<Port>,
    /// Absent if this node has no way to the holder.
    pub relay: Option<Relay>,
    /// This node is in the address's plan.
    pub is_named: bool,
    /// The place of the pool's gateway in the list of gateways.
    pub gateway: Option<usize>,
    pub chain: Option<DrainChain>,
}

/// The way to an address's holder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relay {
    pub link: LinkId,
    pub next_hop: IpAddr,
    /// This node's own address on the link.
    pub source: IpAddr,
}

/// A tracked flow that is not TCP.
#[derive(Clone, Copy, Debug)]
pub struct Datagrams {
    pub client: IpAddr,
    pub destination: IpAddr,
    /// The client's and the destination's. Absent for a protocol that has no ports.
    pub ports: Option<(Port, Port)>,
    /// The source with which they leave this node.
    pub source: IpAddr,
}

impl EgressRule {
    fn covers(&self, flow: &Datagrams) -> bool {
        let has = |nets: &[IpNet]| nets.iter().any(|net| net.contains(&flow.destination));
        let allows = |ports: &[Port], port: Option<Port>| {
            ports.is_empty() || port.is_some_and(|port| ports.contains(&port))
        };
        let (from, to) = flow.ports.unzip();
        has(&self.destinations)
            && !has(&self.excluded)
            && allows(&self.ports, to)
            && allows(&self.source_ports, from)
    }
}

impl EgressRules {
    /// Whether the flow has another source than the rules would give it now. They drop such a flow
    /// for as long as the kernel remembers it, and each of its packets renews that memory.
    pub fn is_stuck(&self, flow: &Datagrams) -> bool {
        let layout = &self.layout;
        let is_ours = layout.rules.iter().any(|rule| rule.address.0 == flow.source)
            && flow.client != flow.source;
        if layout.node_ips.contains(&flow.client) {
            return is_ours && !self.held.contains(&Address(flow.source));
        }
        let selects = |rule: &&EgressRule| {
            self.members.get(&rule.address).is_some_and(|members| members.contains(&flow.client))
        };
        match layout.rules.iter().filter(selects).find(|rule| rule.covers(flow)) {
            // Such a flow may be one to another pod, and its replies may depend on the entry.
            Some(_) if flow.client == flow.source && !self.is_surely_outside(flow.destination) => {
                false
            }
            Some(rule) if self.held.contains(&rule.address) => flow.source != rule.address.0,
            Some(rule) => rule.relay.is_none_or(|relay| flow.source != relay.source),
            None => is_ours,
        }
    }

    fn is_surely_outside(&self, ip: IpAddr) -> bool {
        !self.known.contains(&ip) && !self.layout.inside.iter().any(|net| net.contains(&ip))
    }
}
