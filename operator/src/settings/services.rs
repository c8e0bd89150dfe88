//! The settings that an address takes from its Services.

use std::collections::BTreeSet;

use holdfast_cluster::view::Service;
use holdfast_crds::connections::Affinity;
use holdfast_crds::{Port, VipAssignmentSpec};

use super::pool::stop_aggregating;
use crate::cache::{Cache, egress, link};
use crate::ipam::lease;

/// Changes nothing while one of the address's Services is missing from the cache.
pub fn add(cache: &Cache, spec: &mut VipAssignmentSpec) {
    let owners: Option<Vec<_>> =
        spec.owners.iter().map(|owner| cache.services.get(owner)).collect();
    let Some(owners) = owners else { return };
    let settings = &mut spec.settings;
    // Services that shared the address under another load balancer become its owners one by one.
    // The ports of those that are still to come must not be closed meanwhile.
    let publishers =
        cache.services.by_published.get(&spec.address).filter_map(|key| cache.our_service(key));
    settings.ports = ports_of(owners.iter().copied().chain(publishers));
    let pool = cache.pools.get(&spec.pool).filter(|pool| !pool.frozen);
    if let Some(name) = pool.and_then(|pool| link::named_by(&owners, pool.spec())) {
        settings.interface = Some(name);
    }
    if let (Some(client), Some(first)) = (&mut settings.dhcp, owners.first()) {
        client.hostname = lease::hostname(first);
    }
    add_upnp(cache, &owners, spec);
    add_egress(&owners, spec);
    add_affinity(cache, &owners, spec);
    if let Some(bgp) = &mut spec.settings.bgp
        && owners.iter().any(|service| service.is_local())
    {
        stop_aggregating(bgp);
    }
}

fn ports_of<'a>(services: impl Iterator<Item = &'a Service>) -> Vec<Port> {
    let ports: BTreeSet<_> = services.flat_map(Service::ports).collect();
    ports.into_iter().collect()
}

/// Nothing changes while the endpoints of a `Local` Service with affinity are not known.
fn add_affinity(cache: &Cache, owners: &[&Service], spec: &mut VipAssignmentSpec) {
    let mut all = Vec::new();
    for service in owners {
        let Some(seconds) = service.spec.affinity.seconds() else { continue };
        if service.is_local() && !cache.endpoints.covers(service) {
            return;
        }
        let pods = cache.endpoints.pods(&service.key(), spec.address.family());
        let ready = pods.iter().filter(|(_, pods)| pods.ready > 0);
        let nodes =
            cache.follows_pods(service).then(|| ready.map(|(node, _)| node.to_string()).collect());
        all.push(Affinity { ports: service.ports().collect(), seconds, nodes });
    }
    spec.settings.affinity = all;
}

fn add_upnp(cache: &Cache, owners: &[&Service], spec: &mut VipAssignmentSpec) {
    let Some(pool) = cache.pools.get(&spec.pool).filter(|pool| !pool.frozen) else { return };
    let may_forward = pool.spec().upnp == Some(true)
        && spec.address.0.is_ipv4()
        && spec.settings.announce().is_layer2();
    spec.settings.forwarded_ports =
        ports_of(owners.iter().copied().filter(|service| may_forward && service.asks_for_upnp()));
}

/// An address has one selection, which is that of the first Service that asks for egress.
fn add_egress(owners: &[&Service], spec: &mut VipAssignmentSpec) {
    let family = spec.address.family();
    let earlier = spec.settings.egress.take();
    if !spec.settings.is_unannounced() {
        let read = |service| egress::of_service(service, family, earlier.as_deref()).selection;
        spec.settings.egress = owners.iter().copied().find_map(read).map(Box::new);
    }
}
