//! An assignment, as it concerns one node.

use std::time::Duration;

use holdfast_crds::bgp::Advertisement;
use holdfast_crds::drill::Drill;
use holdfast_crds::pool::Attach;
use holdfast_crds::purpose::Properties;
use holdfast_crds::timing::Failover;
use holdfast_crds::{Address, Announce, Purpose, VipAssignmentSpec};

use super::router::TERMS_PER_MED;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Holder,
    /// A standby, with its place in the order. The first has 0.
    Standby(u32),
    /// A static pod, which has no place in an order and knows no other nodes.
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
    /// This node still serves the connections that it had before a planned move.
    pub is_draining: bool,
    /// The other nodes that may have the address, the likeliest first.
    pub others: Vec<String>,
    pub standbys: Vec<String>,
    pub purpose: Properties,
    pub interface: Option<String>,
    pub attach: Attach,
    pub failover: Failover,
    pub arp_rate_limit: Option<usize>,
    /// A DHCP server leases the address, and may give it to another host.
    pub is_leased: bool,
    /// Another load balancer has served the address, and one of its pods may do so again.
    pub has_predecessor: bool,
    pub announce: Announce,
    /// What this node tells routers while it serves the address.
    pub advertisements: Vec<Advertisement>,
    pub drill: Option<Box<DrillPlan>>,
}

/// A drill, as it concerns one node.
#[derive(Clone, Debug, PartialEq)]
pub struct DrillPlan {
    pub id: String,
    /// The other nodes of the drill, from the one after this node. There is no list until this node
    /// takes part.
    pub others: Option<Vec<String>>,
    pub is_silenced: bool,
    pub gratuitous_only: bool,
}

impl DrillPlan {
    fn of(drill: &Drill, node: &str) -> Self {
        let place = drill.nodes.iter().position(|other| other == node);
        Self {
            id: drill.id.clone(),
            others: place.map(|place| [&drill.nodes[place + 1..], &drill.nodes[..place]].concat()),
            is_silenced: drill.silenced.as_deref() == Some(node),
            gratuitous_only: drill.gratuitous_only,
        }
    }
}

/// What the API has said of an address, beside giving its plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confirmation {
    /// No node serves the address.
    Unserved,
    /// The status says that a node serves the address, which may no longer be true.
    Served,
    /// The address is being moved here from a node that serves it.
    Moving,
}

impl Plan {
    pub fn of(spec: &VipAssignmentSpec, node: &str) -> Self {
        let drill = spec.settings.drill.as_deref().filter(|_| !spec.freed);
        let role = match spec.standbys.iter().position(|standby| standby == node) {
            _ if spec.freed => Role::Freed,
            _ if drill.is_some_and(|drill| drill.silenced.as_deref() == Some(node)) => {
                Role::Bystander
            }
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
            is_draining: !spec.freed && spec.draining.iter().any(|drain| drain.node == node),
            others,
            standbys: spec.standbys.clone(),
            purpose: spec.purpose.properties(),
            interface: spec.settings.interface.clone(),
            attach: spec.settings.attach,
            failover: spec.settings.failover,
            arp_rate_limit: spec.settings.arp_rate_limit.and_then(|limit| limit.try_into().ok()),
            is_leased: spec.settings.dhcp.is_some(),
            has_predecessor: spec.inherited || spec.purpose.properties().shared_with_static_pods,
            announce: spec.settings.announce(),
            advertisements: spec.settings.advertisements_of(node).cloned().collect(),
            drill: drill.map(|drill| DrillPlan::of(drill, node).into()),
        }
    }

    /// The plan by which a static pod serves the control plane's address.
    pub fn of_static_pod(address: Address, interface: Option<String>, by_bgp: bool) -> Self {
        Self {
            address,
            term: 0,
            role: Role::Candidate,
            holder: None,
            is_draining: false,
            others: Vec::new(),
            standbys: Vec::new(),
            purpose: Purpose::ControlPlane.properties(),
            interface,
            attach: Attach::Loopback,
            failover: Failover::default(),
            arp_rate_limit: None,
            is_leased: false,
            has_predecessor: true,
            announce: if by_bgp {
                Announce::Bgp { single_active: false }
            } else {
                Announce::Layer2 { also_bgp: false }
            },
            advertisements: Vec::from_iter(by_bgp.then(Advertisement::default)),
            drill: None,
        }
    }

    /// The term with which this node advertises the address while it has it. A standby that stands
    /// in must beat the dead holder with no API, and the first standby must beat the second.
    pub fn advertised_term(&self) -> i64 {
        let steps = if let Role::Standby(place @ 0..2) = self.role { 2 - place } else { 0 };
        self.term.saturating_add(i64::from(steps) * TERMS_PER_MED)
    }

    pub fn is_silenced(&self) -> bool {
        self.drill.as_ref().is_some_and(|drill| drill.is_silenced)
    }

    pub fn may_hold(&self) -> bool {
        matches!(self.role, Role::Holder | Role::Standby(_) | Role::Candidate)
    }

    /// How long each of the two probes before a claim waits for answers.
    pub fn probe_interval(&self) -> Duration {
        (self.failover.timeout.0 / 16).clamp(Duration::from_millis(1), Duration::from_millis(20))
    }

    /// The longest round trip on the link that `timeout` allows for. `damping` is the time by which
    /// that is extended.
    pub fn longest_round_trip(&self, damping: Duration) -> Duration {
        ((self.failover.timeout.0 + damping) * 2 / 5).min(Duration::from_secs(1))
    }

    /// The silence after which a standby starts probing. That is shortly before `timeout` ends, so
    /// probing adds no delay.
    pub fn down_interval(&self) -> Duration {
        // A static pod does not know the others, so its probe always lasts for a whole round trip.
        let probing = if self.role == Role::Candidate {
            self.longest_round_trip(Duration::ZERO) * 3 / 4
        } else {
            2 * self.probe_interval()
        };
        self.failover.timeout.0.saturating_sub(probing)
    }

    /// How much longer each standby waits than the one before it. Two standbys notice a silence up
    /// to an interval apart, and the first must have finished probing by the time that the second
    /// begins.
    pub fn skew(&self) -> Duration {
        self.failover.interval.0 + 4 * self.probe_interval()
    }
}
