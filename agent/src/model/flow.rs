//! A connection, as the kernel tracks it.

use std::net::{IpAddr, SocketAddr};

use holdfast_crds::Address;
use serde::{Deserialize, Serialize};

/// A third smaller than a `SocketAddr`, which counts when there are hundreds of thousands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub port: u16,
}

/// The client sends to `front`. After this node's translations, the packet goes from `source` to `backend`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Flow {
    pub client: Endpoint,
    pub front: Endpoint,
    pub backend: Endpoint,
    pub source: Endpoint,
}

impl From<SocketAddr> for Endpoint {
    fn from(socket: SocketAddr) -> Self {
        Self { ip: socket.ip(), port: socket.port() }
    }
}

impl Flow {
    /// The address to which the backend replies. Only a flow for which that is a VIP can be carried on by another node.
    pub fn address(&self) -> Address {
        Address(self.source.ip)
    }

    pub fn has_translated_source(&self) -> bool {
        self.client.ip != self.source.ip
    }

    pub fn is_of_one_family(&self) -> bool {
        [self.front, self.backend, self.source].iter().all(|end| end.ip.is_ipv4() == self.client.ip.is_ipv4())
    }
}

#[cfg(test)]
pub fn flow(client: &str, front: &str, backend: &str, source: &str) -> Flow {
    let [client, front, backend, source] =
        [client, front, backend, source].map(|end| end.parse::<SocketAddr>().unwrap().into());
    Flow { client, front, backend, source }
}
