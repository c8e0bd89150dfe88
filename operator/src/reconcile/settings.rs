//! Works out how an address is served, from its pool, its Services and the control plane.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use holdfast_cluster::selector::Matcher;
use holdfast_crds::assignment::{Api, BY_ROUTING_TABLE, Settings, UNANNOUNCED};
use holdfast_crds::bgp::{Advertisement, PlannedRoutes, Routes};
use holdfast_crds::pool::{ControlPlane, Mode};
use holdfast_crds::report::DEFAULT_ROUTE;
use holdfast_crds::{Address, Family, Port, Protocol, VipAssignmentSpec};

use super::{egress, replication};
use crate::cache::pools::Pool;
use crate::cache::{self, Cache, request};
use crate::ipam::{guests, lease};

const DEFAULT_API_PORT: u16 = 6443;
/// The kernel's limit on an alternative name of a link.
const LONGEST_INTERFACE: usize = 127;

/// An address whose pool is gone or is not valid keeps the settings that it has.
pub fn refresh(cache: &Cache, spec: &mut VipAssignmentSpec) {
    let (purpose, old_egress) = (spec.purpose.properties(), spec.settings.egress.clone());
    let pool = if purpose.owned_by_services {
        let leasing =
            cache.pools.get(&spec.pool).filter(|pool| spec.settings.dhcp.is_some() && pool.spec().dhcp.is_some());
        leasing.or_else(|| cache.pools.listing(spec.address)).or_else(|| cache.pools.get(&spec.pool))
    } else {
        let fixed = cache.pools.fixed.get(&spec.address).filter(|fixed| fixed.purpose == spec.purpose);
        fixed.and_then(|fixed| cache.pools.get(&fixed.pool))
    };
    let mut services = spec.owners.iter().filter_map(|owner| cache.services.get(owner));
    if services.any(|service| request::pool(service) == Some(&spec.pool)) {
        spec.requested_pool = Some(spec.pool.clone());
    }
    if let Some(pool) = pool.filter(|pool| !pool.frozen) {
        spec.pool = pool.name().into();
        let mut settings = Settings { ports: std::mem::take(&mut spec.settings.ports), ..from_pool(pool, spec) };
        // An address stops being leased only when a pool without DHCP lists it.
        let is_listed = pool.spec().dhcp.is_none() && pool.listed.contains(spec.address);
        settings.dhcp = spec.settings.dhcp.take().filter(|_| !is_listed);
        if let (Some(client), Some(dhcp)) = (&mut settings.dhcp, pool.spec().dhcp) {
            client.own_mac = dhcp.own_mac == Some(true);
        }
        // The node has its own address already, and a filter would cut it off.
        let topology = &cache.pools.topology;
        let stays_own = spec.settings.is_unannounced() && topology.own.contains(&spec.address);
        if stays_own || (spec.holder.is_none() && pool.lists_nodes_own(spec.address, topology)) {
            settings = Settings { announcers: vec![UNANNOUNCED.into()], ports: settings.ports, ..Settings::default() };
        }
        if settings.interface.is_none() && settings.announce().is_layer2() && needs_default_route(cache, spec) {
            settings.interface = Some(DEFAULT_ROUTE.into());
        }
        if purpose.owned_by_services && !settings.is_unannounced() {
            settings.advertisements =
                pool.spec().advertisements.iter().map(|routes| plan_routes(cache, routes)).collect();
        }
        spec.settings = settings;
        if pool.replicates() && replication::obstacle(cache, spec).is_some() {
            spec.settings.connections.replicate = None;
        }
        if let Some(control_plane) = pool.spec().control_plane.as_ref().filter(|_| purpose.health_gated) {
            add_control_plane(cache, spec, control_plane);
            // kube-vip's label has room for one address, so it goes to the first.
            spec.settings.kube_vip_label = pool.control_plane.first() == Some(&spec.address);
        }
    } else if let Some(api) = spec.settings.api.as_mut().filter(|api| !api.backends.is_empty()) {
        api.backends = api_servers(cache, spec.address, api.server_port);
    }
    if purpose.owned_by_services {
        spec.settings.egress.clone_from(&old_egress);
        add_services(cache, spec);
    }
    if let Some(selection) = &mut spec.settings.egress {
        egress::complete(cache, spec.address, old_egress.map_or(0, |old| old.tag), selection);
        // Cilium follows the label.
        spec.settings.unlabelled &= !selection.by_cilium;
    }
    spec.settings.unlabelled |= spec.unfenced.is_some();
}

/// Whether the address is on no node's subnet. One that has been served by its subnet is not sent to another link when that
/// subnet goes, because its clients are still on the old one.
fn needs_default_route(cache: &Cache, spec: &VipAssignmentSpec) -> bool {
    let topology = &cache.pools.topology;
    let has_been_placed = spec.holder.is_some() || !spec.previous.is_empty();
    let was_served_by_subnet =
        has_been_placed && spec.settings.interface.is_none() && spec.settings.announce().is_layer2();
    let has_route = topology.default_routes.contains(&spec.address.family())
        || spec.settings.interface.as_deref() == Some(DEFAULT_ROUTE);
    has_route && !topology.subnets.contains(spec.address) && !was_served_by_subnet
}

fn from_pool(pool: &Pool, spec: &VipAssignmentSpec) -> Settings {
    let (from, address, purpose) = (pool.spec(), spec.address, spec.purpose.properties());
    let entry = from.egress.iter().enumerate().find(|(_, entry)| entry.address.parse() == Ok(address));
    let selection =
        entry.and_then(|(position, entry)| cache::egress::of_entry(entry, position, address.family()).ok()?);
    let own_selector = entry.and_then(|(_, entry)| entry.node_selector.as_ref());
    let node_selector = own_selector.or(from.node_selector.as_ref());
    let takes_pools_nodes = own_selector.is_none() && !purpose.on_control_plane_nodes;
    Settings {
        interface: from.vlan.as_ref().map(|vlan| vlan.link_name()).or(from.interface.clone()),
        vlan: from.vlan.clone().map(Box::new),
        routing_table: from.routing_table.unwrap_or_default(),
        attach: from.attach.unwrap_or_default(),
        gateway: pool.gateways.iter().copied().find(|gateway| gateway.family() == address.family()),
        failover: from.failover.unwrap_or_default(),
        arp_rate_limit: from.arp_rate_limit,
        node_selector: node_selector.filter(|_| !purpose.on_control_plane_nodes).cloned(),
        node_selectors: if takes_pools_nodes { from.node_selectors.clone() } else { Vec::new() },
        announcers: match from.mode.unwrap_or_default() {
            Mode::Layer2 | Mode::Bgp => Vec::new(),
            Mode::None => vec![UNANNOUNCED.into()],
            Mode::RoutingTable => vec![BY_ROUTING_TABLE.into()],
        },
        ignore_cordon: from.ignore_cordon == Some(true),
        connections: from.connections.unwrap_or_default(),
        unfiltered: from.filter == Some(false),
        unlabelled: from.node_labels == Some(false) && purpose.owned_by_services,
        // An agent that does not read `announcers` must not take an address of a routing table for one of layer 2.
        bgp: matches!(from.mode, Some(Mode::Bgp | Mode::RoutingTable)).then(|| advertisement(pool, spec)),
        egress: selection.map(Box::new),
        ..Settings::default()
    }
}

fn plan_routes(cache: &Cache, routes: &Routes) -> PlannedRoutes {
    let matcher = Matcher::with_any(None, &routes.node_selectors);
    let selected = cache.nodes.registered().filter(|(_, info)| matcher.matches(info.labels()));
    let nodes = (!routes.node_selectors.is_empty()).then(|| selected.map(|(name, _)| name.into()).collect());
    PlannedRoutes { nodes, bgp: routes.advertisement() }
}

fn advertisement(pool: &Pool, spec: &VipAssignmentSpec) -> Advertisement {
    let purpose = spec.purpose.properties();
    let mut bgp = pool.spec().bgp.clone().unwrap_or_default();
    if purpose.single_active {
        bgp.single_active = Some(true);
    }
    if bgp.is_single() || !purpose.owned_by_services {
        stop_aggregating(&mut bgp);
    }
    bgp
}

/// A shorter prefix is right only for an address that every node serves. Otherwise it draws traffic to the wrong nodes.
fn stop_aggregating(bgp: &mut Advertisement) {
    bgp.aggregation_length = None;
    bgp.aggregation_length_v6 = None;
}

/// Changes nothing while one of the address's Services is missing from the cache.
fn add_services(cache: &Cache, spec: &mut VipAssignmentSpec) {
    let owners: Option<Vec<_>> = spec.owners.iter().map(|owner| cache.services.get(owner)).collect();
    let Some(owners) = owners else { return };
    // Services that shared the address under another load balancer become its owners one by one. The ports of those
    // that are still to come must not be closed meanwhile.
    let publishers = cache.services.by_published.get(&spec.address).filter_map(|key| cache.our_service(key));
    let ports: BTreeSet<_> = owners.iter().copied().chain(publishers).flat_map(|service| &service.spec.ports).collect();
    spec.settings.ports = ports.into_iter().copied().collect();
    if let Some(interface) = owners.iter().find_map(|service| request::interface(service)) {
        spec.settings.interface = Some(interface.chars().take(LONGEST_INTERFACE).collect());
        spec.settings.vlan = None;
    }
    if let (Some(client), Some(first)) = (&mut spec.settings.dhcp, owners.first()) {
        client.hostname = lease::hostname(first);
    }
    if let Some(pool) = cache.pools.get(&spec.pool).filter(|pool| !pool.frozen) {
        let may_forward =
            pool.spec().upnp == Some(true) && spec.address.0.is_ipv4() && spec.settings.announce().is_layer2();
        let asking = owners.iter().filter(|service| may_forward && service.asks_for_upnp());
        let ports: BTreeSet<_> = asking.flat_map(|service| &service.spec.ports).collect();
        spec.settings.forwarded_ports = ports.into_iter().copied().collect();
    }
    // While an annotation cannot be read, the pods go on leaving as they did.
    let selections: Result<Vec<_>, _> =
        owners.iter().map(|service| cache::egress::of_service(service, spec.address.family())).collect();
    if let Ok(selections) = selections {
        let selection = selections.into_iter().flatten().next().filter(|_| !spec.settings.is_unannounced());
        spec.settings.egress = selection.map(Box::new);
    }
    // Replies must come to the node that has translated the request.
    if let Some(bgp) = spec.settings.bgp.as_mut().filter(|_| spec.settings.egress.is_some()) {
        bgp.single_active = Some(true);
        stop_aggregating(bgp);
    }
    if let Some(bgp) = &mut spec.settings.bgp
        && owners.iter().any(|service| request::is_local(service))
    {
        stop_aggregating(bgp);
    }
}

fn add_control_plane(cache: &Cache, spec: &mut VipAssignmentSpec, control_plane: &ControlPlane) {
    let advertised = cache.api_servers.first().map_or(DEFAULT_API_PORT, SocketAddr::port);
    let port = control_plane.port.map_or(advertised, |port| port as u16);
    let api = if control_plane.load_balance == Some(true) {
        Api { port, server_port: advertised, backends: api_servers(cache, spec.address, advertised) }
    } else {
        Api { port, server_port: port, backends: Vec::new() }
    };
    let own = control_plane.extra_ports.iter().map(|port| *port as u16).chain([port, api.server_port]);
    let mut ports: BTreeSet<_> = own.map(|port| Port { port, protocol: Protocol::Tcp }).collect();
    ports.extend(guests::guests(cache, spec.address).into_iter().flat_map(|service| &service.spec.ports));
    spec.settings.ports = ports.into_iter().collect();
    spec.settings.api = Some(api);
}

/// Every API server that is known, whatever its health: control-plane nodes, and servers that have no Node.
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixture::Cluster;

    #[test]
    fn an_address_takes_the_default_route_only_if_it_has_never_been_served_by_a_subnet() {
        // The address, its holder and its interface before, whether a node has a default route, and its interface after.
        for case @ (address, holder, before, has_route, after) in [
            ("192.0.2.64", None, None, true, None),
            ("198.18.0.1", None, None, true, Some("default")),
            ("198.18.0.1", None, None, false, None),
            ("198.18.0.1", Some("n1"), None, true, None),
            ("198.18.0.1", Some("n1"), Some("eth0"), true, Some("default")),
            ("198.18.0.1", Some("n1"), Some("default"), false, Some("default")),
            ("192.0.2.64", Some("n1"), Some("default"), true, None),
        ] {
            let mut cluster = Cluster::new();
            cluster.report("n1").links[0].default_routes.extend(has_route.then_some(Family::IPv4));
            let cluster = cluster.with_pool("lan", json!({"addresses": [address]}));
            let mut spec =
                VipAssignmentSpec::unplaced(address.parse().unwrap(), "lan", holdfast_crds::Purpose::Service);
            spec.holder = holder.map(String::from);
            spec.settings.interface = before.map(String::from);
            refresh(&cluster.0, &mut spec);
            assert_eq!(spec.settings.interface.as_deref(), after, "{case:?}");
        }
    }
}
