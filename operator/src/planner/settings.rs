//! How an address is served, worked out from its pool, its Services and the control plane.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use holdfast_crds::assignment::{Api, Settings};
use holdfast_crds::bgp::Advertisement;
use holdfast_crds::pool::{ControlPlane, Mode};
use holdfast_crds::{Address, Family, Port, Protocol, Purpose, VipAssignmentSpec};

use super::pools::Pool;
use super::{Planner, request};

const DEFAULT_API_PORT: u16 = 6443;

impl Planner {
    /// An address whose pool is gone or cannot be read keeps the settings that it has.
    pub(super) fn refresh_settings(&self, spec: &mut VipAssignmentSpec) {
        let pool = match spec.purpose {
            Purpose::Service => self.pools.listing(spec.address).or_else(|| self.pools.get(&spec.pool)),
            _ => self
                .pools
                .fixed
                .get(&spec.address)
                .filter(|fixed| fixed.purpose == spec.purpose)
                .and_then(|fixed| self.pools.get(&fixed.pool)),
        };
        if spec
            .owners
            .iter()
            .filter_map(|owner| self.services.get(owner))
            .any(|service| request::pool(service) == Some(&spec.pool))
        {
            spec.requested_pool = Some(spec.pool.clone());
        }
        if let Some(pool) = pool.filter(|pool| !pool.frozen) {
            spec.pool = pool.name().into();
            spec.settings =
                Settings { ports: std::mem::take(&mut spec.settings.ports), ..self.pool_settings(pool, spec) };
            if let (Purpose::ControlPlane, Some(control_plane)) = (spec.purpose, &pool.spec().control_plane) {
                self.front(spec, control_plane);
            }
        } else if let Some(api) = spec.settings.api.as_mut().filter(|api| !api.backends.is_empty()) {
            api.backends = self.backends(spec.address, api.server_port);
        }
        let services: Option<Vec<_>> = spec.owners.iter().map(|owner| self.services.get(owner)).collect();
        if let (Purpose::Service, Some(services)) = (spec.purpose, services) {
            // Services that shared the address under another load balancer become its owners one by one.
            let adopted = self
                .services
                .by_published
                .get(&spec.address)
                .filter_map(|key| self.services.get(key))
                .filter(|service| self.classes.serve(service));
            let ports: BTreeSet<_> = services
                .iter()
                .copied()
                .chain(adopted)
                .flat_map(|service| service.spec.ports.iter().copied())
                .collect();
            spec.settings.ports = ports.into_iter().collect();
            if let Some(interface) = services.iter().find_map(|service| request::interface(service)) {
                spec.settings.interface = Some(interface.chars().take(15).collect());
            }
            // A prefix would draw the address's traffic to nodes that have no endpoint of its Service.
            if let Some(bgp) =
                spec.settings.bgp.as_mut().filter(|_| services.iter().any(|service| request::is_local(service)))
            {
                (bgp.aggregation_length, bgp.aggregation_length_v6) = (None, None);
            }
        }
    }

    fn pool_settings(&self, pool: &Pool, spec: &VipAssignmentSpec) -> Settings {
        let (from, address) = (pool.spec(), spec.address);
        let bgp = (from.mode == Some(Mode::Bgp)).then(|| from.bgp.clone().unwrap_or_default()).map(|bgp| {
            match spec.purpose {
                Purpose::Service if !bgp.is_single() => bgp,
                purpose => {
                    let single_active = if purpose == Purpose::Egress { Some(true) } else { bgp.single_active };
                    Advertisement { aggregation_length: None, aggregation_length_v6: None, single_active, ..bgp }
                }
            }
        });
        let egress = from.egress.iter().find(|egress| egress.address.parse() == Ok(address));
        Settings {
            interface: from.interface.clone(),
            attach: from.attach.unwrap_or_default(),
            gateway: pool.gateways.iter().copied().find(|gateway| gateway.family() == address.family()),
            failover: from.failover.unwrap_or_default(),
            arp_rate_limit: from.arp_rate_limit,
            node_selector: egress
                .and_then(|egress| egress.node_selector.clone())
                .or(from.node_selector.clone())
                .filter(|_| spec.purpose != Purpose::ControlPlane),
            unfiltered: from.filter == Some(false),
            unlabelled: from.node_labels == Some(false) && spec.purpose == Purpose::Service,
            bgp,
            ..Settings::default()
        }
    }

    fn front(&self, spec: &mut VipAssignmentSpec, control_plane: &ControlPlane) {
        let advertised = self.servers.first().map_or(DEFAULT_API_PORT, SocketAddr::port);
        let port = control_plane.port.map_or(advertised, |port| port as u16);
        let balanced = control_plane.load_balance == Some(true);
        let (server_port, backends) =
            if balanced { (advertised, self.backends(spec.address, advertised)) } else { (port, Vec::new()) };
        let ports: BTreeSet<_> =
            control_plane.extra_ports.iter().map(|port| *port as u16).chain([port, server_port]).collect();
        spec.settings.ports = ports.into_iter().map(|port| Port { port, protocol: Protocol::Tcp }).collect();
        spec.settings.api = Some(Api { port, server_port, backends });
        // A label has one value, so it goes to the first address.
        spec.settings.kube_vip_label =
            control_plane.addresses.first().is_some_and(|first| first.parse() == Ok(spec.address));
    }

    /// Every API server that is known, whatever its health: control-plane nodes, and servers that have no Node.
    fn backends(&self, vip: Address, port: u16) -> Vec<SocketAddr> {
        let nodes: Vec<_> = self.fleet.members.values().filter(|member| member.is_control_plane()).collect();
        let others =
            self.servers.iter().filter(|server| Family::of(server.ip()) == vip.family() && server.ip() != vip.0);
        let others = others.filter(|server| !nodes.iter().any(|member| member.ips().any(|ip| ip == server.ip())));
        let all: BTreeSet<_> = nodes
            .iter()
            .filter_map(|member| Some(SocketAddr::new(member.ip_beside(vip)?, port)))
            .chain(others.copied())
            .collect();
        all.into_iter().collect()
    }
}
