//! What the firewall does to keep an address's connections, and to share them between nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use holdfast_crds::{Mac, Port};

use super::network::LinkId;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConnectionRules {
    /// It is there only while the address is drained or spread, or has clients with affinity.
    pub passing: Option<Passing>,
    /// New connections to other nodes get the address as their source, so that their replies follow
    /// it.
    pub translates: bool,
    /// If the node gets the address, packets of unknown connections are dropped and not reset.
    /// Their copies may be on their way into the kernel.
    pub awaits_copies: bool,
}

/// Where this node sends the packets of flows that it does not know. A flow that it knows is always
/// served here, which is why a change to these rules moves no flow.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Passing {
    /// A new flow that arrives by another link is from one of this node's pods, and stays here.
    pub links: BTreeSet<LinkId>,
    /// The other nodes of the plan, by each MAC that they may send from.
    pub peers: BTreeMap<Mac, Hop>,
    pub ports: BTreeMap<Port, PortRule>,
    /// For ICMP errors, and for the later packets of TCP connections to any other port.
    pub rest: Choice,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortRule {
    pub affinity: Option<Affinity>,
    /// A flow's hash chooses one of these. At least one has a [`Way`].
    pub shares: Vec<Share>,
    /// While two nodes disagree on a flow's owner, its first packet goes round and round. This node
    /// begins the flow when the packet's time to live has nearly run out.
    pub ends_laps: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affinity {
    /// For how long this node remembers each client that it serves.
    pub seconds: u32,
    /// The new flows of those clients stay here.
    pub keeps_clients: bool,
}

/// One node's part of a port's flows.
#[derive(Clone, Debug, PartialEq)]
pub struct Share {
    /// Every node hashes with the same seed for this share.
    pub seed: u32,
    pub weight: u16,
    /// It is absent if the node cannot be used. Its flows are then shared between the others, and
    /// no other flow is hashed differently.
    pub way: Option<Way>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Way {
    /// For a packet that can begin a flow.
    pub first: Choice,
    /// For the other packets of a TCP connection.
    pub later: Choice,
}

/// A step for each sender of a packet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub exceptions: BTreeMap<Mac, Step>,
    pub from_peers: Step,
    pub from_clients: Step,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// Leave the packet to this node's service proxy.
    #[default]
    Stay,
    Pass(Hop),
    /// No node knows the connection, so reset it.
    Reset,
    /// The same, but drop its packets for a moment first. The nodes may disagree about the plan, or
    /// the connection's node may be about to answer again.
    Wait,
}

/// Another node, on a link that it shares with this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hop {
    pub link: LinkId,
    pub ip: IpAddr,
    pub mac: Mac,
}
