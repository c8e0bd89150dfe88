//! The datagram that the plugin sends to a drill's address, and that the holder sends back.
//!
//! A reply is as long as its request, and only a request with the drill's token gets one.

use holdfast_crds::{Mac, names};

pub const SHORTEST: usize = 22;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Datagram {
    token: u64,
    /// In a reply: the hash of the node's name.
    node: u64,
    /// In a reply: the MAC from which the request arrived.
    pub via: Mac,
}

impl Datagram {
    pub fn request(drill: &str) -> Self {
        Self { token: names::stable_hash(drill), node: 0, via: Mac::default() }
    }

    pub fn reply(drill: &str, node: &str, via: Mac) -> Self {
        Self { node: names::stable_hash(node), via, ..Self::request(drill) }
    }

    pub fn is_of(self, drill: &str) -> bool {
        self.token == names::stable_hash(drill)
    }

    pub fn is_from(self, node: &str) -> bool {
        self.node == names::stable_hash(node)
    }

    pub fn encode(self, length: usize) -> Vec<u8> {
        let mut bytes =
            [&self.token.to_be_bytes()[..], &self.node.to_be_bytes(), &self.via.0].concat();
        bytes.resize(length.max(SHORTEST), 0);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (token, rest) = bytes.split_first_chunk()?;
        let (node, rest) = rest.split_first_chunk()?;
        Some(Self {
            token: u64::from_be_bytes(*token),
            node: u64::from_be_bytes(*node),
            via: Mac(*rest.first_chunk()?),
        })
    }
}
