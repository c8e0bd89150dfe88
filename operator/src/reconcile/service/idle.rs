//! What a Service asks for in vain, although it may be served.

use holdfast_cluster::view::Service;
use holdfast_crds::{Address, Family, Problem, Reason, VipAssignmentSpec, names};

use crate::cache::Cache;
use crate::cache::request::{self, KUBE_VIP_INTERFACE, KUBE_VIP_MAC};
use crate::ipam;
use crate::reconcile::context::Context;

/// The first request that has no effect. `addresses` are those that the Service has been given.
pub fn problem(
    cache: &Cache,
    cx: &Context,
    service: &Service,
    addresses: &[Address],
) -> Option<Problem> {
    let key = service.key();
    let facts = cx.facts(cache);
    let mut specs = addresses.iter().filter_map(|address| cx.plans.get(*address));
    request::idle_annotation(service)
        .or_else(|| ipam::refused_sharing(facts, &key, service))
        .or_else(|| upnp(cache, cx, service))
        .or_else(|| specs.find_map(|spec| interface(service, spec).or_else(|| mac(service, spec))))
        .or_else(|| {
            addresses.first()?;
            ipam::external::unserved(facts, &key, service, addresses)
        })
}

fn interface(service: &Service, spec: &VipAssignmentSpec) -> Option<Problem> {
    let name = request::interface(service)?;
    (spec.settings.interface.as_deref() != Some(name)).then(|| {
        Reason::InvalidRequest.because(format!(
            "{KUBE_VIP_INTERFACE}: {:?} has no effect, because pool {} does not offer that link: remove the annotation, or use a pool on that link",
            format!("{name:.100}"),
            spec.pool
        ))
    })
}

fn mac(service: &Service, spec: &VipAssignmentSpec) -> Option<Problem> {
    let (given, _) = request::kube_vips_client(service)?;
    let used = spec.settings.dhcp.as_ref()?.mac;
    (used != given).then(|| {
        Reason::InvalidRequest.because(format!(
            "{KUBE_VIP_MAC}: {given} has no effect, because it could be another host's: reserve the address for {used} on the DHCP server, or create the Service with a MAC that begins with 02:48 in {}",
            names::DHCP_MAC
        ))
    })
}

/// Says why a Service's request for UPnP has no effect.
fn upnp(cache: &Cache, cx: &Context, service: &Service) -> Option<Problem> {
    if !service.asks_for_upnp() {
        return None;
    }
    let first = service.published().next()?;
    let address = Address(service.published().find(|ip| ip.is_ipv4()).unwrap_or(first));
    let spec = cx.plans.get(address)?;
    let cause = if address.family() == Family::IPv6 {
        "UPnP forwards only to IPv4 addresses: give the Service one".into()
    } else if cache.pools.get(&spec.pool)?.spec().upnp != Some(true) {
        format!("pool {} does not allow UPnP: set upnp: true on it", spec.pool)
    } else if spec.services().is_empty() || spec.settings.is_unannounced() {
        format!(
            "{address} is the control plane's or a node's: forward the port in the router's own settings"
        )
    } else {
        return None;
    };
    Some(Reason::NotForwarded.because(cause))
}
