//! The list of the agent's features.

use crate::connections::Connections;
use crate::dhcp::DhcpClients;
use crate::egress::Egress;
use crate::feature::Feature;
use crate::unprotected::UnprotectedMonitor;
use crate::upnp::Upnp;

pub struct Features {
    pub connections: Connections,
    pub egress: Egress,
    pub dhcp: DhcpClients,
    upnp: Upnp,
    unprotected: UnprotectedMonitor,
}

impl Features {
    pub fn new(seed: u64) -> Self {
        Self {
            connections: Connections::default(),
            egress: Egress::new(seed),
            dhcp: DhcpClients::new(seed),
            upnp: Upnp::default(),
            unprotected: UnprotectedMonitor::default(),
        }
    }

    pub fn all(&self) -> [&dyn Feature; 5] {
        let Self { connections, egress, dhcp, upnp, unprotected } = self;
        [connections, egress, dhcp, upnp, unprotected]
    }

    pub fn all_mut(&mut self) -> [&mut dyn Feature; 5] {
        let Self { connections, egress, dhcp, upnp, unprotected } = self;
        [connections, egress, dhcp, upnp, unprotected]
    }
}
