//! What agents tell each other through the tunnel, so that a sender finds the holder with no API.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The start of every message. It ends with the version of the format.
pub const MAGIC: [u8; 4] = *b"HFE1";
/// This many claims fit a packet of IPv6's least MTU.
pub const CLAIMS_PER_MESSAGE: usize = 24;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// The key of the receiver's end of the tunnel.
    pub key: u32,
    pub from: String,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Body {
    /// The receiver answers with all of its claims.
    Ask,
    Claims(Vec<Claim>),
}

/// The sender serves the address's connections that have their source ports in this range.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    pub address: IpAddr,
    pub port_range: u8,
    /// For how many milliseconds it has had the address, if it has it.
    pub held_for: Option<u64>,
    /// The term with which it advertises an address that is routed. Routers prefer the highest.
    pub route_term: Option<i64>,
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, MAGIC.to_vec())
            .expect("a message has no part that postcard cannot write")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&MAGIC)?).ok()
    }
}
