//! The settings of the control plane's address: its ports and its API servers.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use holdfast_crds::assignment::Api;
use holdfast_crds::{Address, Family, Port, Protocol, VipAssignmentSpec};

use crate::cache::Cache;
use crate::cache::pools::Pool;
use crate::ipam::Facts;

const DEFAULT_API_PORT: u16 = 6443;

pub fn add(Facts { cache, plans, shared, .. }: Facts, pool: &Pool, spec: &mut VipAssignmentSpec) {
    let control_plane = match &pool.spec().control_plane {
        Some(control_plane) if spec.purpose.properties().health_gated => control_plane,
        _ => return,
    };
    let advertised = cache.api_servers.first().map_or(DEFAULT_API_PORT, SocketAddr::port);
    let port = control_plane.port.map_or(advertised, |port| port as u16);
    let api = if control_plane.load_balance == Some(true) {
        Api {
            port,
            server_port: advertised,
            backends: api_servers(cache, spec.address, advertised),
        }
    } else {
        Api { port, server_port: port, backends: Vec::new() }
    };
    let own =
        control_plane.extra_ports.iter().map(|port| *port as u16).chain([port, api.server_port]);
    let mut ports: BTreeSet<_> = own.map(|port| Port { port, protocol: Protocol::Tcp }).collect();
    ports.extend(
        shared.admitted(cache, plans, spec.address).into_iter().flat_map(|service| service.ports()),
    );
    spec.settings.ports = ports.into_iter().collect();
    spec.settings.api = Some(api);
    // kube-vip's label has room for one address, so it goes to the first.
    spec.settings.kube_vip_label = pool.control_plane.first() == Some(&spec.address);
}

/// Keeps the load balancer's backends current for an address that has no usable pool.
pub fn update_backends(cache: &Cache, spec: &mut VipAssignmentSpec) {
    if let Some(api) = spec.settings.api.as_mut().filter(|api| !api.backends.is_empty()) {
        api.backends = api_servers(cache, spec.address, api.server_port);
    }
}

/// Every API server that is known, whatever its health: control-plane nodes, and servers that have
/// no Node.
fn api_servers(cache: &Cache, vip: Address, port: u16) -> Vec<SocketAddr> {
    let nodes: Vec<_> = cache.nodes.all.values().filter(|info| info.is_control_plane()).collect();
    let mut servers: BTreeSet<_> =
        nodes.iter().filter_map(|info| Some(SocketAddr::new(info.ip_beside(vip)?, port))).collect();
    for &server in &cache.api_servers {
        let has_node = nodes.iter().any(|info| info.ips().any(|ip| ip == server.ip()));
        if !has_node && Family::of(server.ip()) == vip.family() && server.ip() != vip.0 {
            servers.insert(server);
        }
    }
    servers.into_iter().collect()
}
