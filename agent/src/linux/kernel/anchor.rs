//! The source of this node's own connections to the control plane's IPv4 address.
//!
//! Linux connects to a local address from that same address, so such a connection would die when the
//! address moves, and Cilium's agent exits if that interrupts a write. For a secondary address Linux
//! uses the primary one instead. The anchor is that primary address, and stays when the other moves.

use std::time::Duration;

use rtnetlink::Handle;
use rtnetlink::packet_route::address::{AddressAttribute, AddressMessage, AddressScope};

use super::form::{ANCHOR, ANCHOR_PEER};
use super::requests;
use crate::model::network::LOOPBACK;

/// Secondary addresses go with their primary, so it must outlast them.
const LIFETIME: Duration = Duration::from_secs(30);

fn message(handle: &Handle) -> AddressMessage {
    let mut message = handle.address().add(LOOPBACK, ANCHOR.into(), 32).message_mut().clone();
    message.header.scope = AddressScope::Host;
    message.attributes =
        vec![AddressAttribute::Local(ANCHOR.into()), AddressAttribute::Address(ANCHOR_PEER.into())];
    message
}

/// Adds the anchor, or renews it.
pub async fn keep(handle: &Handle) -> anyhow::Result<()> {
    requests::execute(handle, requests::expiring(message(handle), LIFETIME)).await
}

pub async fn remove(handle: &Handle) -> anyhow::Result<()> {
    requests::unless_absent(handle.address().del(message(handle)).execute()).await
}
