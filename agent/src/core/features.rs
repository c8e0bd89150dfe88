//! The list of the agent's features.

use crate::avoidance::Avoidance;
use crate::connections::Connections;
use crate::dhcp::DhcpClients;
use crate::drill::Drills;
use crate::egress::Egress;
use crate::feature::Feature;
use crate::liveness::Liveness;
use crate::unprotected::UnprotectedMonitor;
use crate::upnp::Upnp;

pub struct Features {
    pub liveness: Liveness,
    pub avoidance: Avoidance,
    pub connections: Connections,
    pub egress: Egress,
    pub dhcp: DhcpClients,
    upnp: Upnp,
    drills: Drills,
    unprotected: UnprotectedMonitor,
}

impl Features {
    pub fn new(seed: u64) -> Self {
        Self {
            liveness: Liveness::default(),
            avoidance: Avoidance::default(),
            connections: Connections::default(),
            egress: Egress::new(seed),
            dhcp: DhcpClients::new(seed),
            upnp: Upnp::default(),
            drills: Drills::default(),
            unprotected: UnprotectedMonitor::default(),
        }
    }

    pub fn all(&self) -> [&dyn Feature; 8] {
        let Self { liveness, avoidance, connections, egress, dhcp, upnp, drills, unprotected } =
            self;
        [liveness, avoidance, connections, egress, dhcp, upnp, drills, unprotected]
    }

    pub fn all_mut(&mut self) -> [&mut dyn Feature; 8] {
        let Self { liveness, avoidance, connections, egress, dhcp, upnp, drills, unprotected } =
            self;
        [liveness, avoidance, connections, egress, dhcp, upnp, drills, unprotected]
    }
}
