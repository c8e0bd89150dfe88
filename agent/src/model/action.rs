//! What an announcer asks for and reports.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use holdfast_crds::assignment::{Backend, UpnpStatus};
use holdfast_crds::connections::DrainProgress;
use holdfast_crds::dhcp::LeaseStatus;
use holdfast_crds::pool::RoutingTable;
use holdfast_crds::{Address, Mac, Problem, Reason};

use super::frame::Frame;
use super::network::{LinkId, Placement};

/// How long an address outlives its assignment, so that the operator can restore one that was
/// deleted by mistake.
pub const ORPHAN_GRACE: Duration = Duration::from_secs(10);

/// An announcer only ever adds to the outbox.
pub type Outbox = VecDeque<Action>;

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(LinkId, Frame),
    /// Send a ping by the kernel's routes.
    Ping(IpAddr),
    /// Add an address or renew it. The announcer is told the result.
    Add(Placement),
    Remove(Placement),
    /// Add or renew the address's route for a routing daemon. With no table, remove the route.
    Export(Address, Option<RoutingTable>),
    /// Read the address's assignment afresh, to settle a conflict or to learn whether the plan
    /// still stands.
    ReadPlan(Address),
    /// Another node knows of a newer plan. Read it afresh, unless the watch brings it soon.
    ExpectPlan(Address),
    /// No other host on the link has this routed address, so it may be announced.
    ProbedFree(Address),
    /// The address's [`Standing`] has changed.
    Changed(Address),
    Reached(Address, Milestone),
}

/// Something worth a log line or a metric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Milestone {
    /// This node takes the address from another, which has been silent for `outage`, or let go that
    /// long ago. `among_many` says that the other node has lost many, and a witness has answered
    /// this one.
    TookOver { outage: Duration, after_silence: bool, among_many: bool },
    /// The node with this MAC has the address too.
    Conflict(Mac),
    /// The host with this MAC, which is no node's agent, uses the address too.
    Duplicate(Mac),
    /// The other host has stopped using the address.
    DuplicateGone,
    /// The address would be claimed, but its plan may be out of date.
    Unconfirmed,
    /// The kernel has lost the address.
    Vanished,
    /// The kernel has the address again.
    Restored,
}

/// This node's part in an address, as far as the API is told.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    /// Another node has the address, or none should.
    Away,
    Claiming,
    Failing(Problem),
    Holding {
        link: String,
        /// A router or a third node answered when this node took the address.
        witnessed: bool,
        problem: Option<Problem>,
    },
}

impl Standing {
    pub fn is_holding(&self) -> bool {
        matches!(self, Self::Holding { .. })
    }
}

/// What only some addresses' nodes have to report. While a part is absent, the status keeps what it
/// has.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressReport {
    pub backends: Vec<Backend>,
    pub lease: Option<LeaseStatus>,
    pub upnp: Option<UpnpStatus>,
    /// The connections that this node has left, if it drains the address.
    pub drain: Option<DrainProgress>,
}

pub fn api_server_not_ready() -> Problem {
    Reason::ApiServerNotReady
        .because("its API server is not ready: see that server's /readyz?verbose")
}
