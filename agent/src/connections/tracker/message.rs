//! What two trackers say to each other. docs/dev/internals.md has the protocol.

use holdfast_crds::Address;
use serde::{Deserialize, Serialize};

use crate::model::flow::Flow;

pub const FLOWS_PER_MESSAGE: usize = 1024;

/// A message from the node that has, or had, the addresses.
#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    /// All connections of these addresses follow. In a transfer they come from a former holder, and
    /// replace nothing.
    Begin {
        addresses: Vec<Address>,
        is_transfer: bool,
    },
    Open(Vec<Flow>),
    Closed(Vec<Flow>),
    /// The receiver answers with [`Accepted`].
    End,
}

/// The addresses of the last [`Message::Begin`] whose connections the receiver has taken.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Accepted(pub Vec<Address>);

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(message).expect("these messages have no part that postcard cannot write")
}
