//! What one agent tells another in a ping, which crosses routers.

use std::net::IpAddr;

use holdfast_crds::Address;

/// Any host could send a hint, so it only prompts a check, and is never believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    /// Connections to this address of the control plane may have died.
    Moved(Address),
    /// The node with this address has stopped answering pings.
    Silent(IpAddr),
}
