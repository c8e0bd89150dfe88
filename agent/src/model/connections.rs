//! What the firewall does to keep an address's connections.

use std::net::IpAddr;

use holdfast_crds::Mac;

use super::network::LinkId;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConnectionRules {
    /// There is a chain only while a former holder drains the address.
    pub chain: Option<DrainChain>,
    /// New connections to other nodes get the address as their source, so that their replies follow
    /// it.
    pub translates: bool,
    /// If the node gets the address, packets of unknown connections are dropped and not reset.
    /// Their copies may be on their way into the kernel.
    pub awaits_copies: bool,
}

/// Where this node sends the packets of TCP connections that it does not know.
///
/// The draining nodes form a chain, the latest first. A packet enters at the first, goes only
/// forwards, and is answered with a reset at the end.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DrainChain {
    /// The first two other nodes of the chain. A packet goes to the first of them that it did not
    /// come from.
    pub entries: Vec<Hop>,
    /// The nodes before this one in the chain. What they send is in the chain already.
    pub upstream: Vec<Mac>,
    /// The node after this one.
    pub next: Option<Hop>,
}

/// Another node, on a link that it shares with this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Hop {
    pub link: LinkId,
    pub ip: IpAddr,
    pub mac: Mac,
}
