//! Turns plans into the firewall's doors and the kernel's gateway routes.

use std::collections::BTreeMap;

use holdfast_crds::{Address, Family, Purpose, VipAssignmentSpec};

use crate::firewall::{Balancer, Door, Layout};
use crate::host::Host;
use crate::kernel::gateways::{self, Gateway};

#[derive(Default)]
pub struct Policy {
    routed: BTreeMap<Address, Gateway>,
    /// A gateway's place decides its mark, so places are kept while any address has a gateway.
    gateways: Vec<Gateway>,
    applied: Option<Vec<Gateway>>,
    pub balancers: Vec<Balancer>,
}

impl Policy {
    /// Standbys are prepared too, so that a takeover does not wait for nftables.
    pub fn plan(&mut self, address: Address, spec: Option<&VipAssignmentSpec>, node: &str, host: &mut Host) {
        self.routed.remove(&address);
        let Some(spec) = spec.filter(|spec| !spec.freed && spec.named().any(|named| named == node)) else {
            // An address outlives its assignment for a moment, and the door must not open meanwhile.
            if !host.kernel.is_placed(address) {
                host.firewall.set_door(address, None);
                host.host_addresses.remove(&address);
            }
            return;
        };
        let settings = &spec.settings;
        if spec.purpose == Purpose::ControlPlane || settings.unfiltered {
            host.host_addresses.insert(address);
        } else {
            host.host_addresses.remove(&address);
        }
        let link = host.serving_link(address, settings.interface.as_deref());
        let gateway = link.zip(settings.gateway).map(|(link, router)| Gateway { link, router: router.0 });
        if let Some(gateway) = gateway {
            self.routed.insert(address, gateway);
            if !self.gateways.contains(&gateway) {
                let is_free = |old: &Gateway| {
                    old.router.is_ipv4() == gateway.router.is_ipv4() && !self.routed.values().any(|used| used == old)
                };
                match self.gateways.iter().position(is_free) {
                    Some(place) => self.gateways[place] = gateway,
                    None => self.gateways.extend(Some(gateway).filter(|_| self.gateways.len() < gateways::MOST)),
                }
            }
        }
        let door = Door {
            // Filtering an address that turns out to be the node's own would cut the node off.
            ports: (!settings.unfiltered && !host.kernel.network.foreign.contains(&address.0))
                .then(|| settings.ports.clone()),
            gateway: self.gateways.iter().position(|known| Some(*known) == gateway),
            link: link.filter(|_| host.kernel.network.links.len() > 1),
        };
        host.firewall.set_door(address, Some(door));
        self.lay_out(host);
    }

    pub fn lay_out(&mut self, host: &mut Host) {
        let gateways = self.gateways.iter().map(|gateway| Family::of(gateway.router)).collect();
        host.firewall.set_layout(Layout { balancers: self.balancers.clone(), gateways });
    }

    /// The kernel drops a link's routes when the link goes down.
    pub fn doubt_routes(&mut self) {
        self.applied.take_if(|applied| !applied.is_empty());
    }

    pub async fn route(&mut self, host: &mut Host) {
        if self.routed.is_empty() && !self.gateways.is_empty() {
            self.gateways.clear();
            self.lay_out(host);
        }
        if self.applied.as_ref() != Some(&self.gateways) {
            host.journal.note(
                "cannot route replies through a pool's gateway",
                gateways::apply(&host.kernel.handle, &self.gateways).await,
            );
            self.applied = Some(self.gateways.clone());
        }
    }
}
