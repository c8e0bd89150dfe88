//! What a DHCP client says and hears, in terms that fit both families.

use std::time::Duration;

use holdfast_crds::dhcp::DhcpClient;
use holdfast_crds::{Address, Family};

/// A server's IPv4 address, or its DUID.
pub type ServerId = Vec<u8>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// DHCPv6 calls this `Solicit`.
    Discover,
    Request,
    Renew,
    Release,
    Decline,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub verb: Verb,
    /// The transaction's id, which has 24 bits.
    pub transaction: u32,
    pub client: DhcpClient,
    pub family: Family,
    pub address: Option<Address>,
    pub server: Option<ServerId>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub transaction: u32,
    pub server: ServerId,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Offer(Address),
    Lease(Address, Duration),
    Refusal,
}

/// Whose a leased address is, now that another host has been seen with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tenure {
    /// The server has not said yet.
    #[default]
    Unknown,
    Ours,
    Lost,
}
