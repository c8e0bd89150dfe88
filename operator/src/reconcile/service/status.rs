//! A Service's status, and the annotations that are written with it.

use holdfast_cluster::call::{Call, Verb};
use holdfast_cluster::change::Object;

use holdfast_cluster::view::Service;
use holdfast_crds::condition::READY;
use holdfast_crds::names::{
    ACCEPTED_CONDITION, DHCP_MAC, KUBE_VIP_HOST, LAST_ADDRESSES, SERVICE_CONDITION,
};
use holdfast_crds::{Address, Condition, Problem, Reason, VipAssignment};
use serde_json::{Map, Value, json};

use crate::cache::{Cache, request};
use crate::ipam::{Allocation, shared};
use crate::reconcile::context::Context;
use crate::reconcile::events::service_target;
use crate::schedule::{EXCLUDE_LABEL, reachability};

/// What a Service's status should say.
pub struct Publication {
    pub ingress: Vec<Address>,
    pub problem: Option<Problem>,
    /// One of its addresses waits for a node's report.
    pub is_claiming: bool,
}

impl Publication {
    pub fn of(
        cache: &Cache,
        cx: &Context,
        key: &str,
        service: &Service,
        allocation: Allocation,
    ) -> Self {
        let Allocation { addresses, mut problem, .. } = allocation;
        let mut ingress = Vec::new();
        let mut is_claiming = false;
        for &address in &addresses {
            let is_shared = shared::host_pool(cache, &cx.plans, address).is_some();
            let is_written = |stored: &&VipAssignment| match is_shared {
                true => service.ports().all(|port| stored.spec.settings.ports.contains(&port)),
                false => stored.spec.owners.iter().any(|owner| owner == key),
            };
            let stored = cache.stored(address).filter(is_written);
            let ready = stored
                .and_then(|stored| stored.condition(READY))
                .filter(|ready| !ready.is(Reason::Claiming));
            // An address is published before the Service has pods, because some operators start
            // them only then.
            let awaits_pods = ready.is_some_and(|ready| ready.is(Reason::NoEndpoint));
            if stored.is_some_and(|stored| stored.is_announced())
                || awaits_pods
                || service.publishes(address)
            {
                ingress.push(address);
            }
            is_claiming |= ready.is_none();
            let trouble = match ready {
                None => Some(Reason::Claiming.because(format!(
                    "{address}: no node has reported having it: see `kubectl holdfast explain {address}`"
                ))),
                // Another Service that shares the address may have endpoints.
                Some(ready) if ready.is_true() => {
                    let without_endpoint = reachability::service_without_endpoint(cache, service, address.family());
                    match stored.and_then(VipAssignment::reported_holder) {
                        Some(holder) if is_shared && without_endpoint.is_none() => {
                            reachability::shared_address_obstacle(
                                cache,
                                &cx.health,
                                service,
                                address.family(),
                                holder,
                                cx.now,
                            )
                        }
                        Some(holder) if stored.is_some_and(|stored| stored.spec.owners.len() > 1) => without_endpoint.or_else(|| {
                            reachability::service_apart_from_holder(cache, service, &stored?.spec, holder, cx.now)
                        }),
                        _ => without_endpoint,
                    }
                }
                Some(ready) => Some(
                    Reason::named(&ready.reason)
                        .unwrap_or(Reason::Claiming)
                        .because(format!("{address}: {}", ready.message)),
                ),
            };
            problem = problem.or(trouble);
        }
        // An address that the Service waits to get back stays in its status.
        for old in service.published().map(Address) {
            if problem.is_some()
                && addresses.iter().all(|address| address.family() != old.family())
                && may_get_back(cache, cx, service, old)
            {
                ingress.push(old);
            }
        }
        Self { ingress, problem, is_claiming }
    }
}

fn may_get_back(cache: &Cache, cx: &Context, service: &Service, address: Address) -> bool {
    let refused = cache
        .pools
        .listing(address)
        .is_some_and(|pool| !pool.frozen && !cache.admits(pool, service));
    let taken = cx.plans.get(address).is_some_and(|spec| !spec.freed)
        || cache.pools.fixed.contains_key(&address);
    let clashes = cache.pools.topology.own.contains(&address)
        && shared::check_node_ports(cache, service, address).is_err();
    !refused && !taken && !clashes
}

/// The address at which the router forwards the Service's ports.
fn outside_address(cache: &Cache, service: &Service, ingress: &[Address]) -> Option<Address> {
    let stored = cache.stored(*ingress.iter().find(|address| address.0.is_ipv4())?)?;
    let is_forwarded = service.asks_for_upnp() && !stored.spec.settings.forwarded_ports.is_empty();
    stored
        .status
        .as_ref()?
        .upnp
        .as_ref()?
        .outside_address
        .filter(|outside| is_forwarded && outside.0.is_ipv4())
}

/// `idle` says why one of the Service's annotations has no effect.
pub fn write(
    cache: &Cache,
    cx: &Context,
    service: &Service,
    ingress: &[Address],
    problem: Option<Problem>,
    idle: Option<Problem>,
) -> Option<Call> {
    let holder = ingress.first().and_then(|address| cache.stored(*address)?.reported_holder());
    let on_excluded_node = holder
        .and_then(|holder| cache.nodes.get(holder))
        .is_some_and(|info| info.labels().contains_key(EXCLUDE_LABEL));
    let list = ingress.iter().map(Address::to_string).collect::<Vec<_>>().join(" and ");
    let ready = match &problem {
        Some(problem) => Condition::fails(SERVICE_CONDITION, problem),
        None if on_excluded_node => Condition::holds(
            SERVICE_CONDITION,
            Reason::ExcludedNodesUsed,
            format!("served at {list}, although every eligible node has the label {EXCLUDE_LABEL}"),
        ),
        None => Condition::holds(SERVICE_CONDITION, Reason::Serving, format!("served at {list}")),
    };
    let mut conditions = service.status.conditions.clone();
    ready.set(&mut conditions, || cx.date());
    match idle {
        Some(problem) => {
            Condition::fails(ACCEPTED_CONDITION, &problem).set(&mut conditions, || cx.date())
        }
        None => conditions.retain(|condition| condition.kind != ACCEPTED_CONDITION),
    }

    // The record of a Service's addresses changes only when it has all that it is going to get.
    let is_complete = ingress.iter().all(|address| cx.plans.get(*address).is_some())
        && (problem.is_none() || ingress.len() == request::families(service).len());
    let leased = ingress.iter().find_map(|address| cx.plans.get(*address)?.settings.dhcp.as_ref());
    let mac =
        leased.map(|client| client.mac).filter(|mac| mac.0.starts_with(&request::DHCP_MAC_PREFIX));
    let mut annotations = Map::new();
    for (key, applies, value) in [
        (KUBE_VIP_HOST, request::comes_from_kube_vip(service), holder.map(String::from)),
        (LAST_ADDRESSES, is_complete, request::spell_last_addresses(service, ingress)),
        (DHCP_MAC, !service.metadata.annotations.contains_key(DHCP_MAC), mac.map(String::from)),
    ] {
        if applies
            && let Some(value) =
                value.filter(|value| service.metadata.annotations.get(key) != Some(value))
        {
            annotations.insert(key.into(), value.into());
        }
    }
    let outside = outside_address(cache, service, ingress);
    let same_addresses =
        ingress.iter().chain(&outside).map(|address| address.0).eq(service.ingress());
    if same_addresses && conditions == service.status.conditions && annotations.is_empty() {
        return None;
    }
    let mut status = json!({"conditions": conditions});
    if !same_addresses {
        // `Proxy` keeps kube-proxy's hands off the router's address.
        let outside = outside.map(|ip| json!({"ip": ip, "ipMode": "Proxy"}));
        let entries: Value = ingress.iter().map(|ip| json!({"ip": ip})).chain(outside).collect();
        status["loadBalancer"] = json!({"ingress": entries});
    }
    Some(patch(service, status, annotations))
}

/// Takes out what Holdfast has written to a Service that is no longer its own.
pub fn clear(cache: &Cache, cx: &Context, service: &Service) -> Call {
    let mut others = service.status.conditions.clone();
    others.retain(|condition| {
        ![SERVICE_CONDITION, ACCEPTED_CONDITION].contains(&condition.kind.as_str())
    });
    let mut status = json!({"conditions": others});
    let is_ours = |address| {
        cache.pools.fixed.contains_key(&address)
            || cx.plans.by_service.get(&service.key()).any(|own| *own == address)
    };
    if service.published().map(Address).all(is_ours) {
        status["loadBalancer"] = json!({"ingress": null});
    }
    patch(service, status, Map::from_iter([(LAST_ADDRESSES.into(), Value::Null)]))
}

/// A Service's status subresource takes annotations too. The annotations then belong to another
/// field manager than the manifest's own, so tools that compare the cluster with Git see no drift.
fn patch(service: &Service, status: Value, annotations: Map<String, Value>) -> Call {
    let mut call = service_target(&service.key()).patch_status_at(service.version(), status);
    if let (false, Verb::PatchStatus(patch)) = (annotations.is_empty(), &mut call.verb) {
        patch["metadata"]["annotations"] = annotations.into();
    }
    call
}
