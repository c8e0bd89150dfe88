//! What the tracker hears from its thread, and what it asks of it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use holdfast_crds::connections::Replication;
use holdfast_crds::{Address, Port};

use crate::model::flow::{Entry, Flow, LocalNetworks, Replacing};
use crate::model::network::LinkId;
use crate::model::tracking::{ConnectionRole, Contact, Order, TrackerStatus};

pub type Roles = BTreeMap<Address, ConnectionRole>;
pub type Commands = VecDeque<Command>;

#[derive(Debug)]
pub enum Input {
    Order(Order),
    /// The port, with either the node's key or the reason why it cannot listen.
    Listening(Replication),
    Networks(LocalNetworks),
    /// The entries for [`Command::Scan`], or none if the kernel's table cannot be read.
    Scanned(Option<Vec<Entry>>),
    /// The kernel has events about connections. Say so only while the tracker awaits events.
    EventsWaiting,
    Events(Vec<Entry>, Backlog),
    /// The flows of [`Command::Install`] that the kernel has taken, and those that it has refused.
    Installed {
        replacing: Replacing,
        taken: Vec<Flow>,
        refused: Vec<Flow>,
    },
    /// The flow of [`Command::Find`], and the kernel's own entry for it.
    Found(Flow, Flow),
    Channel(String, ChannelEvent),
    /// The count for [`Command::CountClients`].
    Clients(Address, u32),
}

/// What is left of the kernel's events after a read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Backlog {
    Empty,
    More,
    /// The kernel has dropped some.
    Lost,
}

/// Something has happened on the channel to a node that gets this node's connections.
#[derive(Debug)]
pub enum ChannelEvent {
    Connected,
    Received(Vec<u8>),
    /// The channel's queue is full.
    Overflowed,
    Failed(String),
}

/// Each command is carried out before the tracker is polled again, except that a scan and the
/// channels go on by themselves.
#[derive(Debug, PartialEq)]
pub enum Command {
    /// Take channels from other nodes, and follow the kernel's events. Answer with
    /// [`Input::Listening`].
    Listen,
    StopListening,
    /// Answer with [`Input::Networks`]. The links are those that lead to other machines.
    ReadNetworks(BTreeSet<LinkId>),
    /// Read the connections that have one of these addresses as their front or source.
    Scan(BTreeSet<Address>),
    ReadEvents,
    Install(Vec<Flow>, Replacing),
    /// Look for the entry that packets from the flow's front to its client belong to.
    Find(Flow),
    Forget(Vec<Flow>),
    /// Count the clients with affinity that the firewall remembers for these ports and timeouts.
    CountClients(Address, Vec<(Port, u32)>),
    /// Close this node's own sockets that have the address as their source.
    CloseStranded(Address),
    Connect(String, Contact),
    Disconnect(String),
    Send(String, Vec<u8>),
    Report(TrackerStatus),
}
