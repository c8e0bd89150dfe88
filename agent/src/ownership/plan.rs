//! An assignment, as it concerns one node.

use std::time::Duration;

use holdfast_crds::bgp::Advertisement;
use holdfast_crds::pool::Attach;
use holdfast_crds::timing::Failover;
use holdfast_crds::{Address, Purpose, VipAssignmentSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Holder,
    /// With its place in the order, from 0.
    Standby(u32),
    /// A static pod, which has no rank and knows no peers.
    Candidate,
    /// A former or future holder.
    Bystander,
    Freed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub address: Address,
    pub term: i64,
    pub role: Role,
    pub holder: Option<String>,
    /// The other nodes that may have the address, the likeliest first.
    pub others: Vec<String>,
    pub purpose: Purpose,
    pub inherited: bool,
    pub interface: Option<String>,
    pub attach: Attach,
    pub failover: Failover,
    pub arp_rate_limit: Option<usize>,
    pub bgp: Option<Box<Advertisement>>,
}

impl Plan {
    pub fn of(spec: &VipAssignmentSpec, node: &str) -> Self {
        let role = match spec.standbys.iter().position(|standby| standby == node) {
            _ if spec.freed => Role::Freed,
            _ if spec.is_holder(node) => Role::Holder,
            Some(place) => Role::Standby(place as u32),
            None => Role::Bystander,
        };
        let mut others = Vec::new();
        for other in spec.holder.iter().chain(&spec.previous).chain(&spec.standbys) {
            if other != node && !others.contains(other) {
                others.push(other.clone());
            }
        }
        Self {
            address: spec.address,
            term: spec.term,
            role,
            holder: spec.holder.clone(),
            others,
            purpose: spec.purpose,
            inherited: spec.inherited,
            interface: spec.settings.interface.clone(),
            attach: spec.settings.attach,
            failover: spec.settings.failover,
            arp_rate_limit: spec.settings.arp_rate_limit.and_then(|limit| limit.try_into().ok()),
            bgp: spec.settings.bgp.clone().map(Box::new),
        }
    }

    pub fn bootstrap(address: Address, interface: Option<String>, failover: Failover) -> Self {
        Self {
            address,
            term: 0,
            role: Role::Candidate,
            holder: None,
            others: Vec::new(),
            purpose: Purpose::ControlPlane,
            inherited: false,
            interface,
            attach: Attach::Loopback,
            failover,
            arp_rate_limit: None,
            bgp: None,
        }
    }

    pub fn may_hold(&self) -> bool {
        matches!(self.role, Role::Holder | Role::Standby(_) | Role::Candidate)
    }

    /// How long one volley of a probe waits for answers.
    pub(super) fn step(&self) -> Duration {
        (self.failover.timeout.0 / 16).clamp(Duration::from_millis(1), Duration::from_millis(20))
    }

    /// The silence after which a standby begins its probe, so that the probe ends with the timeout.
    pub(super) fn suspicion(&self) -> Duration {
        self.failover.timeout.0.saturating_sub(2 * self.step())
    }

    /// One standby's turn. Two standbys notice a silence up to an interval apart.
    pub(super) fn turn(&self) -> Duration {
        self.failover.interval.0 + 4 * self.step()
    }
}
