//! Shares a `Local` Service's connections between the nodes that have its pods.

use std::collections::BTreeMap;

use holdfast_cluster::time::Time;
use holdfast_cluster::view::Service;
use holdfast_crds::connections::{Share, Shares};
use holdfast_crds::{Link, Problem, Reason, VipAssignmentSpec};

use crate::cache::Cache;
use crate::cache::endpoints::Pods;
use crate::cilium::datapath;
use crate::node_health::NodeHealth;

/// The Services that the pool asks to have spread. With BGP the routers do that.
fn wanted<'a>(cache: &'a Cache, spec: &VipAssignmentSpec) -> Vec<&'a Service> {
    if !spec.settings.connections.spreads() || !spec.settings.announce().is_layer2() {
        return Vec::new();
    }
    let services = spec.services().iter().filter_map(|key| cache.services.get(key));
    services.filter(|service| cache.follows_pods(service)).collect()
}

fn link_of<'a>(cache: &'a Cache, spec: &VipAssignmentSpec, node: &str) -> Option<&'a Link> {
    let links = &cache.nodes.get(node)?.report.as_ref()?.links;
    Link::serving(links, spec.address, spec.settings.interface.as_deref())
}

/// Why the address cannot be spread at all. Any node on its link may become the holder.
fn obstacle(cache: &Cache, spec: &VipAssignmentSpec) -> Option<String> {
    cache.nodes.registered().find_map(|(node, info)| {
        link_of(cache, spec, node)?;
        let report = info.report.as_ref()?;
        if !report.spreads {
            Some(format!("the agent on {node} is of an older release: upgrade it"))
        } else if report.ipvs {
            Some(format!("kube-proxy on {node} is in IPVS mode: use its nftables or iptables mode"))
        } else if datapath::mode_of(cache, info).is_some_and(|mode| mode.load_balancer) {
            Some(format!("Cilium's load balancer on {node} takes the packets first: use its DSR mode in place of spread"))
        } else {
            Some(format!("on {node}, {}", report.cannot_pass(spec.address.family())?))
        }
    })
}

/// Why packets cannot be passed to a node. Passing one needs an address of the node on the link.
fn exclusion(cache: &Cache, spec: &VipAssignmentSpec, node: &str) -> Option<String> {
    let address = spec.address;
    let Some(link) = link_of(cache, spec, node) else {
        return Some(format!("it has no agent, or no link on which {address} is announced"));
    };
    let lacks_address = link.own_address(address.0).is_none();
    lacks_address.then(|| format!("it has no {} address on {}", address.family(), link.name))
}

/// A node that is about to go down gives up its share, and drains its connections.
fn is_leaving(cache: &Cache, spec: &VipAssignmentSpec, node: &str) -> bool {
    cache.nodes.get(node).is_some_and(|info| {
        info.is_drained() || (info.is_cordoned() && !spec.settings.ignore_cordon)
    })
}

/// Each node's weight. A node with its first ready pod waits until its kube-proxy knows of that pod.
/// By then the other nodes also look there for the connections that they do not know.
fn weigh(nodes: &BTreeMap<&str, Pods>, old: &BTreeMap<&str, u16>, now: Time) -> Vec<Share> {
    let had_share = |node: &str| old.get(node).is_some_and(|weight| *weight > 0);
    type Weight<'a> = &'a dyn Fn(&str, &Pods) -> u16;
    let choices: [Weight; 4] = [
        &|node, pods| if had_share(node) || pods.known_by <= now { pods.ready } else { 0 },
        &|node, pods| if had_share(node) { pods.ending } else { 0 },
        &|_, pods| pods.ready,
        &|_, pods| pods.ending,
    ];
    let serves = |weight: &Weight| nodes.iter().any(|(node, pods)| weight(node, pods) > 0);
    let weight = choices.into_iter().find(serves).unwrap_or(choices[0]);
    nodes
        .iter()
        .map(|(node, pods)| Share { node: node.to_string(), weight: weight(node, pods) })
        .collect()
}

/// Nothing changes while one of the Services, or its endpoints, is missing from the cache. Returns
/// whether a node is left out, and might be let in by a change that does not wake the address.
pub fn update(cache: &Cache, health: &NodeHealth, spec: &mut VipAssignmentSpec, now: Time) -> bool {
    let services = wanted(cache, spec);
    if spec.services().iter().any(|key| cache.services.get(key).is_none())
        || !services.iter().all(|service| cache.endpoints.covers(service))
    {
        return false;
    }
    if services.is_empty() || obstacle(cache, spec).is_some() {
        spec.settings.spread.clear();
        return !services.is_empty();
    }
    let mut all = Vec::new();
    let mut is_partial = false;
    for service in services {
        let key = service.key();
        let mut nodes = cache.endpoints.pods(&key, spec.address.family());
        let count = nodes.len();
        nodes.retain(|node, _| exclusion(cache, spec, node).is_none());
        if nodes.iter().any(|(node, pods)| pods.ready > 0 && !is_leaving(cache, spec, node)) {
            nodes.retain(|node, _| !is_leaving(cache, spec, node));
        }
        is_partial |= nodes.len() < count;
        for (_, pods) in nodes.iter_mut().filter(|(node, _)| health.lacks_proxy(node)) {
            *pods = Pods::default();
        }
        let old = spec.settings.spread.iter().find(|old| old.service == key);
        let nodes = weigh(&nodes, &old.map(Shares::weights).unwrap_or_default(), now);
        all.push(Shares { service: key, ports: service.ports().collect(), nodes });
    }
    spec.settings.spread = all;
    is_partial
}

/// Why a node with ready pods gets no share. A node that is dead is no matter for this condition.
pub fn judge(cache: &Cache, health: &NodeHealth, spec: &VipAssignmentSpec) -> Option<Problem> {
    let services = wanted(cache, spec);
    services.first()?;
    if let Some(obstacle) = obstacle(cache, spec) {
        return Some(
            Reason::NotSpread
                .because(format!("only the holder's pods are used, because {obstacle}")),
        );
    }
    let pods = services
        .iter()
        .flat_map(|service| cache.endpoints.pods(&service.key(), spec.address.family()));
    pods.filter(|(_, pods)| pods.ready > 0).find_map(|(node, _)| {
        let cause = exclusion(cache, spec, node).or_else(|| {
            if health.lacks_proxy(node) {
                return Some("it has no working kube-proxy: start it".into());
            }
            let holder = spec.holder.as_ref()?;
            is_unreached(cache, spec, node).then(|| format!(
                "the packets that {holder} passes to it do not come back: check that its agent runs, and that no switch or firewall drops packets for {} that have another source than their node",
                spec.address
            ))
        })?;
        Some(Reason::NotSpread.because(format!("the pods on {node} get no connections, because {cause}")))
    })
}

fn is_unreached(cache: &Cache, spec: &VipAssignmentSpec, node: &str) -> bool {
    let holder = spec.holder.as_ref().and_then(|holder| cache.nodes.get(holder)?.report.as_ref());
    let mut unreached = holder.into_iter().flat_map(|report| &report.unreached_nodes);
    unreached.any(|entry| entry.address == spec.address && entry.node == node)
}

/// Whether the address needs no pod on its holder, because passed packets reach other nodes' pods.
pub fn passes_on(cache: &Cache, spec: &VipAssignmentSpec) -> bool {
    let is_cut_off = |shares: &Shares| {
        let mut weighted = shares.nodes.iter().filter(|share| share.weight > 0).peekable();
        weighted.peek().is_some() && weighted.all(|share| is_unreached(cache, spec, &share.node))
    };
    spec.settings.is_spread() && !spec.settings.spread.iter().any(is_cut_off)
}

/// Why a spread Service is not served, although it has endpoints.
pub fn without_share(cache: &Cache, spec: &VipAssignmentSpec, service: &str) -> Option<Problem> {
    let shares = spec.settings.spread.iter().find(|shares| shares.service == service)?;
    let serves = |share: &Share| share.weight > 0 && !is_unreached(cache, spec, &share.node);
    (!shares.nodes.iter().any(serves)).then(|| {
        Reason::NoEndpoint.because(format!(
            "no node with a pod of {service} can be given its connections: see the condition Spread of {}",
            spec.address
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_gets_its_share_once_its_proxy_knows_the_pod_unless_nothing_else_serves() {
        let now = Time::from_secs(10);
        let known = |ready| Pods { ready, ..Pods::default() };
        let new = Pods { ready: 1, ending: 0, known_by: now + Time::from_secs(1) };
        let ending = Pods { ending: 1, ..Pods::default() };
        for (pods, old, expected) in [
            ([known(2), known(1)], [0, 0], [2, 1]),
            ([known(1), new], [1, 0], [1, 0]),
            ([known(1), new], [1, 1], [1, 1]),
            ([new, new], [0, 0], [1, 1]),
            ([ending, new], [1, 0], [1, 0]),
            ([ending, known(1)], [1, 0], [0, 1]),
            ([ending, known(0)], [0, 0], [1, 0]),
            ([known(0), known(0)], [1, 1], [0, 0]),
        ] {
            let names = ["a", "b"].into_iter();
            let shares = weigh(&names.clone().zip(pods).collect(), &names.zip(old).collect(), now);
            assert_eq!(
                Vec::from_iter(shares.iter().map(|share| share.weight)),
                expected,
                "{pods:?}"
            );
        }
    }
}
