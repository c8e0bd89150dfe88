//! What keeps a client from being served, although a node has the address. No agent can know this
//! by itself.

use holdfast_cluster::time::Time;
use holdfast_cluster::view::Service;
use holdfast_crds::report::ServiceProxy;
use holdfast_crds::{Family, Problem, Reason, VipAssignmentSpec};

use super::constraints::Constraints;
use crate::cache::Cache;
use crate::cache::nodes::NodeInfo;
use crate::cilium::{Refusals, datapath};
use crate::node_health::NodeHealth;
use crate::settings::spread;

/// The first obstacle between a client and a pod. An address that has no holder has none.
pub fn obstacle(constraints: &Constraints, refusals: &Refusals) -> Option<Problem> {
    let Constraints { cache, spec, .. } = constraints;
    let holder = spec.holder.as_deref()?;
    let info = cache.nodes.get(holder)?;
    silent_on_link(constraints, holder)
        .or_else(|| no_agent(cache, spec, holder))
        .or_else(|| host_setting(spec, holder, info, true))
        .or_else(|| silent_gateway(constraints, holder))
        .or_else(|| no_way_out(cache, refusals, spec))
        .or_else(|| no_endpoint(constraints, holder))
        .or_else(|| no_proxy(constraints, holder, info))
}

/// A setting of the node that affects the address. `only_fatal`: only one that leaves clients
/// unserved.
pub fn host_setting(
    spec: &VipAssignmentSpec,
    node: &str,
    info: &NodeInfo,
    only_fatal: bool,
) -> Option<Problem> {
    let report = info.report.as_ref()?;
    let mut findings =
        report.findings.iter().filter(|finding| finding.blocks_traffic || !only_fatal);
    let finding = findings.find(|finding| finding.applies_to(spec, &report.links))?;
    Some(Reason::HostSetting.because(format!("on {node}, {}", finding.message)))
}

/// Whether it cannot be told yet if the address's Services have endpoints.
pub fn awaits_endpoints(cache: &Cache, spec: &VipAssignmentSpec) -> bool {
    spec.services()
        .iter()
        .filter_map(|key| cache.services.get(key))
        .any(|service| !cache.endpoints.covers(service))
}

pub fn service_without_endpoint(
    cache: &Cache,
    service: &Service,
    family: Family,
) -> Option<Problem> {
    (cache.endpoints.has_any(service, family) == Some(false)).then(|| {
        Reason::NoEndpoint.because(format!(
            "Service {} has no ready {family} endpoint: start one of its pods, or correct its selector",
            service.key()
        ))
    })
}

/// An address stays Ready for the sake of the other Services that share it.
pub fn service_apart_from_holder(
    cache: &Cache,
    service: &Service,
    spec: &VipAssignmentSpec,
    holder: &str,
    now: Time,
) -> Option<Problem> {
    if spec.settings.is_spread() {
        return spread::without_share(cache, spec, &service.key());
    }
    cache.lacks_local_endpoint(service, spec.address.family(), holder, now).then(|| {
        Reason::NoEndpoint.because(format!(
            "externalTrafficPolicy is Local, and {holder} has no endpoint: run the pods of all Services that share the address on one node, give this one an address of its own, or set connections.spread on the pool"
        ))
    })
}

/// What keeps a Service from being served at the control plane's address, which does not move for
/// its sake.
pub fn shared_address_obstacle(
    cache: &Cache,
    health: &NodeHealth,
    service: &Service,
    family: Family,
    holder: &str,
    now: Time,
) -> Option<Problem> {
    let cure = "move the control plane's address with `kubectl holdfast move`";
    cache.nodes.get(holder)?;
    if health.lacks_proxy(holder) {
        return Some(
            Reason::ProxyUnhealthy
                .because(format!("{holder} has no working service proxy: start it, or {cure}")),
        );
    }
    cache.lacks_local_endpoint(service, family, holder, now).then(|| {
        Reason::NoEndpoint.because(format!(
            "externalTrafficPolicy is Local, and {holder} has no endpoint: run a pod on every control-plane node, or {cure}"
        ))
    })
}

/// The holder's own report counts at once. Other nodes' reports count only if the standbys have all
/// failed to take over, because one standby is about to.
fn silent_on_link(constraints: &Constraints, holder: &str) -> Option<Problem> {
    let Constraints { cache, spec, .. } = constraints;
    let verdict = constraints.verdict(holder)?;
    let live = spec
        .standbys
        .iter()
        .filter(|node| cache.nodes.get(node).is_some_and(|info| !info.is_overdue()));
    let is_unanswered = if spec.standbys.is_empty() {
        verdict.may_be_dead
    } else {
        live.clone().count() >= 2 && live.clone().all(|node| verdict.unanswered_by.contains(node))
    };
    // If the only router is the pool's gateway, the mistake may be in the pool.
    let is_gateway = |router: &_| spec.settings.gateway.is_some_and(|gateway| gateway.0 == *router);
    let is_dark = verdict.cut_off.is_some()
        || (verdict.isolated && !verdict.silent_routers.iter().all(is_gateway));
    let message = verdict.describe(holder, cache.nodes.link_name(holder, spec))?;
    (is_unanswered || (is_dark && spec.settings.announce().is_layer2()))
        .then(|| Reason::LinkSilent.because(message))
}

fn silent_gateway(constraints: &Constraints, holder: &str) -> Option<Problem> {
    let Constraints { cache, spec, .. } = constraints;
    let gateway = spec.settings.gateway?;
    constraints.verdict(holder)?.silent_routers.contains(&gateway.0).then(|| {
        Reason::GatewaySilent.because(format!(
            "the gateway {gateway} does not answer {holder} on {}, so clients behind a router get no reply: correct gateways in pool {}, or bring that router back",
            cache.nodes.link_name(holder, spec),
            spec.pool
        ))
    })
}

/// An address lapses soon after its agent has died. A standby whose agent lives would then take
/// over.
fn no_agent(cache: &Cache, spec: &VipAssignmentSpec, holder: &str) -> Option<Problem> {
    let is_overdue = |node: &String| cache.nodes.get(node).is_none_or(NodeInfo::is_overdue);
    let has_static_pod = |info: &NodeInfo| {
        info.report.iter().any(|report| report.static_pod_addresses.contains(&spec.address))
    };
    let static_pods_serve =
        spec.planned().filter_map(|node| cache.nodes.get(node)).any(has_static_pod);
    (spec.planned().all(is_overdue) && !static_pods_serve).then(|| {
        Reason::AgentSilent.because(format!(
            "no agent is heard from on {holder} or on a standby, and an address lapses without one: start the agents' pods, and check that they can write to the API"
        ))
    })
}

/// Why selected pods' traffic does not leave with the address.
fn no_way_out(cache: &Cache, refusals: &Refusals, spec: &VipAssignmentSpec) -> Option<Problem> {
    spec.settings.egress.as_ref()?;
    let address = spec.address;
    if let Some(node) = datapath::node_without_gateway(cache, spec.holder.as_deref()) {
        return Some(Reason::PolicyMissing.because(format!(
            "its pods leave with their nodes' addresses, because Cilium has BPF host routing, and its egress gateway is off on {node}: set egressGateway.enabled or bpf.hostLegacyRouting in Cilium's chart, and restart its agents"
        )));
    }
    let bypasses = |info| datapath::bypasses_nftables(cache, info);
    if let (None, Some(refusal)) = (cache.policies.own(address), refusals.of_policy(address))
        && cache.nodes.registered().any(|(_, info)| bypasses(info))
    {
        return Some(Reason::PolicyMissing.because(format!(
            "its pods leave with their nodes' addresses, because Cilium has no policy for them. {refusal}"
        )));
    }
    let mut with_own_rules = cache.nodes.registered().filter(|(_, info)| !bypasses(info));
    let (node, error) = with_own_rules
        .find_map(|(node, info)| Some((node, info.egress(address)?.error.as_ref()?)))?;
    Some(Reason::EgressFailing.because(format!("on {node}, {error}")))
}

/// kube-proxy sends a `Local` Service's clients only to endpoints that name its own node.
fn endpoints_out_of_reach(cache: &Cache, service: &Service, holder: &str) -> Option<Problem> {
    let key = service.key();
    let proxy = cache.nodes.get(holder)?.report.as_ref()?.service_proxy?;
    let is_dropped = service.is_local()
        && proxy == ServiceProxy::KubeProxy
        && cache.endpoints.are_on_no_node(&key)
        && !cache.endpoints.is_served_by_cilium(&key);
    is_dropped.then(|| {
        Reason::NoEndpoint.because(format!(
            "externalTrafficPolicy is Local, and no endpoint of Service {key} is on a node: give them a nodeName, or use the policy Cluster"
        ))
    })
}

fn no_endpoint(constraints: &Constraints, holder: &str) -> Option<Problem> {
    let Constraints { cache, spec, .. } = constraints;
    let mut problems = Vec::new();
    for service in spec.services().iter().filter_map(|key| cache.services.get(key)) {
        let problem = service_without_endpoint(cache, service, spec.address.family());
        let problem = problem.or_else(|| endpoints_out_of_reach(cache, service, holder));
        problems.push(problem.or_else(|| spread::without_share(cache, spec, &service.key())));
    }
    // An address that several Services share is of use while any of them is.
    if problems.iter().all(Option::is_some)
        && let Some(problem) = problems.into_iter().flatten().next()
    {
        return Some(problem);
    }
    let has_local_endpoint = |key: &String| {
        cache.services.get(key).is_none_or(|service| !cache.follows_pods(service))
            || cache.endpoints.nodes(key, spec.address.family(), constraints.now).contains(holder)
    };
    (constraints.lacks_endpoint(holder) && !spec.services().iter().any(has_local_endpoint)).then(|| {
        Reason::NoEndpoint.because(format!(
            "externalTrafficPolicy is Local, and {holder} has no endpoint: start a pod on a node that may have the address"
        ))
    })
}

fn no_proxy(constraints: &Constraints, holder: &str, info: &NodeInfo) -> Option<Problem> {
    let spec = constraints.spec;
    let (node, info) = match spec
        .standbys
        .iter()
        .find(|node| spec.is_multipath() && constraints.lacks_proxy(node))
    {
        _ if constraints.lacks_proxy(holder) => (holder, info),
        standby => (standby?.as_str(), constraints.cache.nodes.get(standby?)?),
    };
    let cause = match info.report.as_ref()?.service_proxy? {
        ServiceProxy::Absent => "has no service proxy",
        ServiceProxy::Cilium | ServiceProxy::Other => "has no kube-proxy, although other nodes do",
        ServiceProxy::Failing | ServiceProxy::KubeProxy => {
            "has a service proxy that fails its health check"
        }
    };
    Some(Reason::ProxyUnhealthy.because(format!(
        "{node} {cause}: start kube-proxy or Cilium there, or if you use another proxy set the chart's agent.proxyHealth"
    )))
}
