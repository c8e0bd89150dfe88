//! What a core hears from its machine, and what it asks of it.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use holdfast_crds::Address;
use holdfast_crds::bgp::Peering;
use holdfast_crds::report::Listener;

use crate::dataplane::Command;
use crate::health::{Check, Verdict};
use crate::model::avoidance::AvoidanceRules;
use crate::model::dhcp::{Answer, Query};
use crate::model::drill::{Responder, Sighting};
use crate::model::egress::{Finding, Remote};
use crate::model::frame::Frame;
use crate::model::hint::Hint;
use crate::model::network::{LinkId, Network, Placement};
use crate::model::router::Peer;
use crate::model::settings::{HostPorts, HostSettings, KernelErrors};
use crate::model::tracking::{Order, TrackerStatus};
use crate::model::upnp;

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
    Hint(Hint),
    /// The `hostPort`s that can take a Service's connections have been read.
    HostPorts(HostPorts),
    /// The ports on which the node's programs listen. They are read only while it has no peers.
    Listeners(BTreeSet<Listener>),
    /// The node's settings, when they have changed.
    Settings(HostSettings),
    /// The kernel's refusals, when they have changed.
    Errors(KernelErrors),
    /// A check's verdict on an API server has changed.
    Checked(SocketAddr, Check, Verdict),
    /// The state of every BGP session, when one has changed.
    Sessions(Vec<Peering>),
    Tracker(Box<TrackerStatus>),
    Dhcp(LinkId, Answer),
    Upnp(Address, upnp::Reply),
    /// Another agent's message, from the tunnel for egress.
    Tunnel(Vec<u8>),
    Egress(Finding),
    Drill(Sighting),
    /// The kernel has taken or refused the rules that avoid dead nodes.
    Avoidance(Result<(), String>),
}

/// Each output is carried out completely before the core is polled again.
#[derive(Debug)]
pub enum Output {
    Send(LinkId, Frame),
    /// Send a ping by the kernel's routes.
    Ping(IpAddr),
    Hint(IpAddr, Hint),
    /// Have each TCP connection from this node and its pods to the address find out whether its
    /// server still knows it.
    CheckConnections(Address),
    Kernel(Command),
    /// From now on, check exactly these API servers.
    CheckServers(Vec<SocketAddr>),
    Bgp(BgpOrder),
    Track(Order),
    /// Have these rules, and end the flows to their dead pods. Until the first of these, the last
    /// process's rules stay.
    Avoid(Arc<AvoidanceRules>),
    Dhcp(LinkId, Box<Query>),
    Upnp(Address, upnp::Request),
    Tunnel(Remote, Vec<u8>),
    /// Answer the plugin at a drill's address, or stop.
    Drill(Option<Responder>),
    /// The program cannot go on, for this reason.
    Exit(String),
}

#[derive(Debug)]
pub enum BgpOrder {
    /// Keep sessions with exactly these peers.
    SetPeers(Vec<Peer>),
    /// Leave the sessions to the static pod, or take them back.
    StepAside(bool),
    /// End every session as a restart would, so that the routers keep the routes for the next
    /// process.
    Stop,
}
