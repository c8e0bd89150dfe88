//! Works out how an address is served, from its pool, its Services and the control plane.

mod control_plane;
pub mod egress;
pub mod guards;
mod pool;
pub mod replication;
mod services;
pub mod spread;

use std::time::Duration;

use holdfast_crds::assignment::{Settings, UNANNOUNCED};
use holdfast_crds::connections::Connections;
use holdfast_crds::report::DEFAULT_ROUTE;
use holdfast_crds::timing::Span;
use holdfast_crds::{Port, Protocol, VipAssignmentSpec, drill};

use crate::cache::pools::Pool;
use crate::cache::{Cache, request};
use crate::ipam::Facts;

/// An address whose pool is gone or is not valid keeps the settings that it has.
pub fn refresh(facts: Facts, spec: &mut VipAssignmentSpec) {
    let cache = facts.cache;
    let old_egress = spec.settings.egress.clone();
    let drill = spec.settings.drill.clone();
    let mut services = spec.owners.iter().filter_map(|owner| cache.services.get(owner));
    if services.any(|service| request::pool(service) == Some(&spec.pool)) {
        spec.requested_pool = Some(spec.pool.clone());
    }
    match cache.pools.governing(spec).filter(|pool| !pool.frozen) {
        Some(pool) => {
            spec.pool = pool.name().into();
            spec.settings = in_pool(cache, pool, spec);
            if pool.replicates() && replication::obstacle(cache, spec).is_some() {
                spec.settings.connections.replicate = None;
            }
            control_plane::add(facts, pool, spec);
        }
        None => control_plane::update_backends(cache, spec),
    }
    if spec.purpose.properties().owned_by_services {
        spec.settings.egress.clone_from(&old_egress);
        services::add(cache, spec);
    }
    egress::complete(cache, old_egress.as_deref(), spec);
    if spec.purpose.properties().is_borrowed {
        spec.settings.drill = drill;
        spec.settings.ports = vec![Port { port: drill::PORT, protocol: Protocol::Udp }];
        // A drain would hide a router that goes on sending to the old holder.
        spec.settings.connections =
            Connections { drain_timeout: Some(Span(Duration::ZERO)), ..Connections::default() };
        spec.settings.unlabelled = true;
    }
    spec.settings.unlabelled |= spec.unfenced.is_some();
}

/// The pool's settings, fitted to the cluster's nodes.
fn in_pool(cache: &Cache, pool: &Pool, spec: &VipAssignmentSpec) -> Settings {
    let ports = spec.settings.ports.clone();
    if is_nodes_own(cache, pool, spec) {
        // The node has its own address already, and a filter would cut it off.
        return Settings { announcers: vec![UNANNOUNCED.into()], ports, ..Settings::default() };
    }
    let mut settings = Settings {
        ports,
        spread: spec.settings.spread.clone(),
        affinity: spec.settings.affinity.clone(),
        ..pool::from_pool(cache, pool, spec)
    };
    if settings.interface.is_none()
        && settings.announce().is_layer2()
        && needs_default_route(cache, spec)
    {
        settings.interface = Some(DEFAULT_ROUTE.into());
    }
    settings
}

fn is_nodes_own(cache: &Cache, pool: &Pool, spec: &VipAssignmentSpec) -> bool {
    let topology = &cache.pools.topology;
    let stays_own = spec.settings.is_unannounced() && topology.own.contains(&spec.address);
    stays_own || (spec.holder.is_none() && pool.lists_nodes_own(spec.address, topology))
}

/// Whether the address is on no node's subnet. One that has been served by its subnet is not sent
/// to another link when that subnet goes, because its clients are still on the old one.
fn needs_default_route(cache: &Cache, spec: &VipAssignmentSpec) -> bool {
    let topology = &cache.pools.topology;
    let has_been_placed = spec.holder.is_some() || !spec.previous.is_empty();
    let was_served_by_subnet = has_been_placed
        && spec.settings.interface.is_none()
        && spec.settings.announce().is_layer2();
    let has_route = topology.default_routes.contains(&spec.address.family())
        || spec.settings.interface.as_deref() == Some(DEFAULT_ROUTE);
    has_route && !topology.subnets.contains(spec.address) && !was_served_by_subnet
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixture::Cluster;
    use holdfast_crds::Family;

    #[test]
    fn an_address_takes_the_default_route_only_if_it_has_never_been_served_by_a_subnet() {
        // The address, its holder and its interface before, whether a node has a default route, and
        // its interface after.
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
            let mut spec = VipAssignmentSpec::unplaced(
                address.parse().unwrap(),
                "lan",
                holdfast_crds::Purpose::Service,
            );
            spec.holder = holder.map(String::from);
            spec.settings.interface = before.map(String::from);
            refresh(cluster.facts(), &mut spec);
            assert_eq!(spec.settings.interface.as_deref(), after, "{case:?}");
        }
    }
}
