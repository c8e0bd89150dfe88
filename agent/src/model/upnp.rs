//! What the agent asks of a router by UPnP, and what it hears.

use std::net::IpAddr;

use holdfast_crds::{Address, Port};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    /// Look for the router from this address of the node. The port filter would drop an answer to
    /// the VIP.
    Search(IpAddr),
    Add(Port),
    /// With `as_node`, the request comes from the node's own address and not from the VIP.
    Remove {
        port: Port,
        as_node: bool,
    },
    OutsideAddress,
    /// No more requests will come for the address. This gets no reply.
    Forget,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Done,
    /// The router's own address after a search, or else its outside address.
    Address(Address),
    Refused(String),
    NoAnswer,
}
