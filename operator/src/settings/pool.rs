//! The settings that an address takes from its pool's fields.

use holdfast_cluster::selector::Matcher;
use holdfast_crds::assignment::{BY_ROUTING_TABLE, Settings, UNANNOUNCED};
use holdfast_crds::bgp::{Advertisement, PlannedRoutes, Routes};
use holdfast_crds::dhcp::{Dhcp, DhcpClient};
use holdfast_crds::pool::Mode;
use holdfast_crds::{VipAssignmentSpec, VipPoolSpec};

use crate::cache::link::LinkChoice;
use crate::cache::pools::Pool;
use crate::cache::{self, Cache};

pub fn from_pool(cache: &Cache, pool: &Pool, spec: &VipAssignmentSpec) -> Settings {
    // The pattern has no `..`, so that a new field fails to compile until it is handled.
    let VipPoolSpec {
        dhcp,
        node_selector,
        node_selectors,
        ignore_cordon,
        connections,
        mode,
        bgp,
        routing_table,
        advertisements,
        interface,
        vlan,
        attach,
        failover,
        arp_rate_limit,
        filter,
        node_labels,
        // `cache::pools` and the other modules of `settings` read these.
        addresses: _,
        gateways: _,
        control_plane: _,
        egress: _,
        upnp: _,
        // These fields decide which address a Service gets.
        namespace_selector: _,
        namespace_selectors: _,
        service_selector: _,
        service_selectors: _,
        priority: _,
        auto_assign: _,
        skip_zero_and_255: _,
        order: _,
        share_across_namespaces: _,
        probe_ahead: _,
        // These fields decide which node gets an address.
        preferred_nodes: _,
        max_per_node: _,
        rebalance: _,
    } = pool.spec();
    let address = spec.address;
    let purpose = spec.purpose.properties();
    let entry = cache.pools.entry(spec);
    let selection = entry.and_then(|(position, entry)| {
        let earlier = spec.settings.egress.as_deref();
        cache::egress::of_entry(entry, position, address.family(), earlier).selection
    });
    let link = LinkChoice::of_pool(interface, vlan);
    let mut settings = Settings {
        interface: link.interface,
        vlan: link.vlan.map(Box::new),
        dhcp: dhcp_client(pool, *dhcp, spec),
        routing_table: routing_table.unwrap_or_default(),
        attach: attach.unwrap_or_default(),
        gateway: pool.gateways.iter().copied().find(|gateway| gateway.family() == address.family()),
        failover: failover.unwrap_or_default(),
        arp_rate_limit: *arp_rate_limit,
        ignore_cordon: *ignore_cordon == Some(true),
        connections: connections.unwrap_or_default(),
        unfiltered: *filter == Some(false),
        unlabelled: *node_labels == Some(false) && purpose.owned_by_services,
        egress: selection.map(Box::new),
        ..Settings::default()
    };
    if !purpose.on_control_plane_nodes {
        settings.node_selector = entry.and_then(|(_, entry)| {
            cache::egress::node_selector(entry, &spec.settings.node_selector)
        });
        if settings.node_selector.is_none() {
            settings.node_selector.clone_from(node_selector);
            settings.node_selectors.clone_from(node_selectors);
        }
    }
    match mode.unwrap_or_default() {
        Mode::Layer2 => {}
        Mode::Bgp => settings.bgp = Some(advertisement(bgp, spec)),
        Mode::RoutingTable => {
            settings.announcers.push(BY_ROUTING_TABLE.into());
            settings.bgp = Some(advertisement(bgp, spec)).filter(Advertisement::is_single);
        }
        Mode::None => settings.announcers.push(UNANNOUNCED.into()),
    }
    if purpose.owned_by_services && !settings.is_unannounced() {
        settings.advertisements =
            advertisements.iter().map(|routes| plan_routes(cache, routes)).collect();
    }
    settings
}

/// An address stops being leased only when a pool without DHCP lists it.
fn dhcp_client(
    pool: &Pool,
    dhcp: Option<Dhcp>,
    spec: &VipAssignmentSpec,
) -> Option<Box<DhcpClient>> {
    let mut client = spec.settings.dhcp.clone()?;
    match dhcp {
        Some(dhcp) => client.own_mac = dhcp.own_mac == Some(true),
        None if pool.listed.contains(spec.address) => return None,
        None => {}
    }
    Some(client)
}

fn plan_routes(cache: &Cache, routes: &Routes) -> PlannedRoutes {
    let matcher = Matcher::with_any(None, &routes.node_selectors);
    let selected = cache.nodes.registered().filter(|(_, info)| matcher.matches(info.labels()));
    let nodes = (!routes.node_selectors.is_empty())
        .then(|| selected.map(|(name, _)| name.into()).collect());
    PlannedRoutes { nodes, bgp: routes.advertisement() }
}

fn advertisement(of_pool: &Option<Advertisement>, spec: &VipAssignmentSpec) -> Advertisement {
    let purpose = spec.purpose.properties();
    let mut bgp = of_pool.clone().unwrap_or_default();
    if purpose.single_active {
        bgp.single_active = Some(true);
    }
    if bgp.is_single() || !purpose.owned_by_services {
        stop_aggregating(&mut bgp);
    }
    bgp
}

/// A shorter prefix is right only for an address that every node serves. For any other it draws
/// traffic to the wrong nodes.
pub fn stop_aggregating(bgp: &mut Advertisement) {
    bgp.aggregation_length = None;
    bgp.aggregation_length_v6 = None;
}
