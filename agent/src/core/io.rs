//! What a core hears from its machine, and what it asks of it.

use std::net::{IpAddr, SocketAddr};

use holdfast_crds::assignment::UpnpStatus;
use holdfast_crds::bgp::Peering;
use holdfast_crds::{Address, Port};

use crate::dataplane::Command;
use crate::health::{Check, Verdict};
use crate::model::dhcp::{Answer, Query};
use crate::model::frame::Frame;
use crate::model::network::{LinkId, Network, Placement};
use crate::model::router::Peer;
use crate::model::settings::HostSettings;
use crate::model::tracking::{Order, TrackerStatus};

#[derive(Debug)]
pub enum Input {
    /// The kernel's links and addresses have been read.
    Network(Network),
    /// The kernel has dropped an address that this process added and did not remove.
    Vanished(Address),
    /// The result of [`Command::Add`].
    Added(Placement, Result<(), String>),
    /// Whether [`Command::Remove`] has succeeded.
    Removed(Placement, bool),
    Frame(LinkId, Frame),
    PingReply(IpAddr),
    /// The `hostPort`s that can take a Service's connections have been read.
    HostPorts(Vec<Port>),
    /// The node's settings, when they have changed.
    Settings(HostSettings),
    /// A check's verdict on an API server has changed.
    Checked(SocketAddr, Check, Verdict),
    /// The state of every BGP session, when one has changed.
    Sessions(Vec<Peering>),
    /// News from the tracker of connections.
    Tracker(Box<TrackerStatus>),
    Dhcp(LinkId, Answer),
    /// What the router has made of [`Output::Forward`].
    Forwarded(Address, UpnpStatus),
}

/// Each is carried out completely before the core is polled again.
#[derive(Debug)]
pub enum Output {
    Send(LinkId, Frame),
    /// Send a ping by the kernel's routes.
    Ping(IpAddr),
    Kernel(Command),
    /// Answer with [`Input::Network`].
    ReadNetwork,
    /// From now on, check exactly these API servers.
    CheckServers(Vec<SocketAddr>),
    Bgp(BgpOrder),
    Track(Order),
    Dhcp(LinkId, Box<Query>),
    /// Have the router forward exactly these ports to the address. Absent: stop renewing them, and leave them open.
    Forward(Address, Option<Forwarding>),
    /// The program cannot go on, for this reason.
    Exit(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Forwarding {
    pub ports: Vec<Port>,
    /// This node's own address on the link, from which the router is looked for.
    pub own_address: Option<IpAddr>,
}

#[derive(Debug)]
pub enum BgpOrder {
    /// Keep sessions with exactly these peers.
    SetPeers(Vec<Peer>),
    /// Leave the sessions to the static pod, or take them back.
    StepAside(bool),
    /// End every session as a restart would, so that the routers keep the routes for the next process.
    Stop,
}
