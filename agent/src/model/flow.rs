//! A connection, as the kernel tracks it.

use std::net::{IpAddr, SocketAddr};

use holdfast_crds::{Address, Port};
use ipnet::IpNet;
use rangemap::RangeInclusiveSet;
use serde::{Deserialize, Serialize};

/// An endpoint is a third smaller than a `SocketAddr`, which counts when there are hundreds of
/// thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub port: u16,
}

/// The client sends to `front`. After this node's translations, the packet goes from `source` to
/// `backend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flow {
    pub client: Endpoint,
    pub front: Endpoint,
    pub backend: Endpoint,
    pub source: Endpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Opening,
    /// The connection is established, or closed by only one side.
    Open,
    Closed,
    /// It is a UDP flow, which has no phases.
    Datagrams,
}

/// A TCP connection or a UDP flow in the kernel's table.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Entry {
    pub flow: Flow,
    pub phase: Phase,
}

/// The entry that a copy takes the place of.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Replacing {
    Nothing,
    /// None, and if the kernel has an entry, that is the copy itself.
    LostCopy,
    /// An entry for the same client or with the same source port, from when this node last had the address.
    OldEntry,
    /// The entry that this node has made as the backend's node, for the packets between holder and
    /// backend.
    Transit,
}

/// A flow of any protocol. `destination` and `source` are what they are after this node's
/// translations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AnyFlow {
    pub client: IpAddr,
    pub destination: IpAddr,
    pub source: IpAddr,
    /// The destination has been translated.
    pub is_redirected: bool,
    /// It is a TCP connection that has ended.
    pub is_closed: bool,
    pub ports: Option<Ports>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ports {
    pub client: Port,
    pub destination: Port,
    pub source: u16,
}

/// A set of addresses of both families.
#[derive(Debug, Default)]
pub struct IpRanges(RangeInclusiveSet<IpNumber>);

/// The addresses of this node and of its pods.
pub type LocalNetworks = IpRanges;

/// An IPv6 address, or an IPv4 address that is mapped into IPv6.
type IpNumber = u128;

fn number(ip: IpAddr) -> IpNumber {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().into(),
        IpAddr::V6(ip) => ip.into(),
    }
}

impl FromIterator<IpNet> for IpRanges {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let mut ranges = Self::default();
        for net in networks {
            ranges.insert(net);
        }
        ranges
    }
}

impl IpRanges {
    /// Whether it has every address of the network.
    pub fn covers(&self, net: IpNet) -> bool {
        self.0
            .get(&number(net.network()))
            .is_some_and(|range| *range.end() >= number(net.broadcast()))
    }

    pub fn insert(&mut self, net: IpNet) {
        self.0.insert(number(net.network())..=number(net.broadcast()));
    }

    pub fn contains(&self, ip: IpAddr) -> bool {
        self.0.contains(&number(ip))
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(socket: SocketAddr) -> Self {
        Self { ip: socket.ip(), port: socket.port() }
    }
}

impl Flow {
    /// The address to which the backend replies. Only a flow for which that is a VIP can be carried
    /// on by another node.
    pub fn address(&self) -> Address {
        Address(self.source.ip)
    }

    pub fn has_translated_source(&self) -> bool {
        self.client.ip != self.source.ip
    }

    /// Whether the client or the backend is this node, or one of its pods.
    pub fn has_local_end(&self, local: &LocalNetworks) -> bool {
        local.contains(self.backend.ip) || local.contains(self.client.ip)
    }

    /// Whether another node can carry the connection on.
    pub fn is_portable(&self, local: &LocalNetworks) -> bool {
        self.has_translated_source() && !self.has_local_end(local)
    }

    /// The addresses at which the connection's packets may reach this node from elsewhere, the
    /// likelier first.
    pub fn arrives_at(&self, local: &LocalNetworks) -> impl Iterator<Item = Address> + use<> {
        // A pod's or the node's own connection to a Service is translated here, and never needs the
        // holder.
        let needs_front = self.front != self.backend && !local.contains(self.client.ip);
        let by_source = self.has_translated_source().then_some(self.address());
        by_source.into_iter().chain(needs_front.then_some(Address(self.front.ip)))
    }

    pub fn is_of_one_family(&self) -> bool {
        [self.front, self.backend, self.source]
            .iter()
            .all(|end| end.ip.is_ipv4() == self.client.ip.is_ipv4())
    }
}

#[cfg(test)]
pub fn flow(client: &str, front: &str, backend: &str, source: &str) -> Flow {
    let [client, front, backend, source] =
        [client, front, backend, source].map(|end| end.parse::<SocketAddr>().unwrap().into());
    Flow { client, front, backend, source }
}
