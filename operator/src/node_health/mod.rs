//! What this replica has concluded about the nodes, from their failures and from comparing them
//! with each other.
//!
//! When many look unhealthy at once, the cause is more likely the API server, or the controller
//! that judges Nodes. The nodes will then return one by one, and the first to do so must not be
//! given every address.

mod flaps;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::VipAssignmentSpec;
use holdfast_crds::report::ServiceProxy;

pub use self::flaps::Flaps;
use self::verdicts::Port;
pub use self::verdicts::{Verdict, Verdicts};
use crate::cache::nodes::{NodeCache, NodeInfo};
use crate::cache::put;

/// For how long moves are held after the last node has joined or left the many.
const HOLD: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct NodeHealth {
    pub verdicts: Verdicts,
    flaps: BTreeMap<Port, Flaps>,
    /// The nodes that a standby has taken over from since their agents last renewed their Leases.
    suspects: BTreeSet<String>,
    /// Since when each node has been unable to forward Services' traffic.
    failed_proxies: BTreeMap<String, Time>,
    /// Why the API server refuses the operator's changes to each Node.
    fence_refusals: BTreeMap<String, String>,
    unhealthy: BTreeSet<String>,
    held_until: Time,
    /// When a service proxy last became healthy after none had been. The others get time to follow.
    first_proxy_recovered: Time,
    no_proxy_works: bool,
}

impl NodeHealth {
    /// The verdict on the link with which the node would serve the address.
    pub fn verdict(
        &self,
        nodes: &NodeCache,
        node: &str,
        spec: &VipAssignmentSpec,
    ) -> Option<&Verdict> {
        self.verdicts.of_node(node).next()?;
        self.verdicts.get(node, nodes.link_name(node, spec))
    }

    pub fn flaps(&self, node: &str, link: &str) -> Flaps {
        self.flaps.get(&(node.into(), link.into())).copied().unwrap_or_default()
    }

    /// When the next wait of a node that keeps failing ends.
    pub fn next_wait_ends(&self, now: Time) -> Option<Time> {
        self.flaps.values().filter_map(|flaps| flaps.wait_ends(now)).min()
    }

    /// Notes that a standby has taken an address over from the node. Returns whether that is a new
    /// failure of the link.
    pub fn lose_address(&mut self, node: &str, link: &str, now: Time) -> bool {
        self.flaps.entry((node.into(), link.into())).or_default().lose_address(now)
    }

    pub fn gain_address(&mut self, node: &str, link: &str) {
        if let Some(flaps) = self.flaps.get_mut(&(node.into(), link.into())) {
            flaps.gain_address();
        }
    }

    pub fn suspect(&mut self, node: &str) {
        self.suspects.insert(node.into());
    }

    /// Notes a sign of life from the node's agent. Returns whether that ends a suspicion.
    pub fn hear_from(&mut self, node: &str) -> bool {
        self.suspects.remove(node)
    }

    pub fn is_suspect(&self, node: &str) -> bool {
        self.suspects.contains(node)
    }

    /// Whether the node has just failed, or keeps failing on the link.
    pub fn is_doubtful(&self, node: &str, link: &str, now: Time) -> bool {
        self.is_suspect(node)
            || (!self.flaps.is_empty() && self.flaps(node, link).wait_ends(now).is_some())
    }

    pub fn lacks_proxy(&self, node: &str) -> bool {
        self.failed_proxies.contains_key(node)
    }

    /// Since when the node's proxy has been worse than another's.
    pub fn proxy_behind_since(&self, node: &str) -> Option<Time> {
        Some(self.first_proxy_recovered.max(*self.failed_proxies.get(node)?))
    }

    pub fn fence_refusal(&self, node: &str) -> Option<&String> {
        self.fence_refusals.get(node)
    }

    /// Returns whether the refusal has changed.
    pub fn set_fence_refusal(&mut self, node: &str, refusal: Option<String>) -> bool {
        put(&mut self.fence_refusals, node.into(), refusal.clone()) != refusal
    }

    pub fn forget(&mut self, node: &str) {
        self.flaps.retain(|(name, _), _| name != node);
        self.suspects.remove(node);
        self.failed_proxies.remove(node);
        self.fence_refusals.remove(node);
    }

    /// When moves resume, if they are held.
    pub fn hold_ends(&self, now: Time) -> Option<Time> {
        Some(self.held_until).filter(|end| now < *end && !self.unhealthy.is_empty())
    }

    /// Compares the nodes, after any change to them. Returns the nodes that are now judged
    /// differently.
    pub fn compare(&mut self, nodes: &NodeCache, now: Time) -> BTreeSet<String> {
        let mut changed = self.compare_proxies(nodes, now);
        changed.extend(self.verdicts.update(nodes, now));
        let with_agents = nodes.registered().filter(|(_, info)| info.report.is_some());
        let unhealthy: BTreeSet<_> = with_agents
            .clone()
            .filter(|(_, info)| info.looks_unhealthy())
            .map(|(name, _)| name.to_owned())
            .collect();
        let most = unhealthy.len().max(self.unhealthy.len());
        if unhealthy != self.unhealthy && most >= 2 && 3 * most >= with_agents.count() {
            if self.hold_ends(now).is_none() {
                tracing::warn!(
                    nodes = most,
                    "many nodes look unhealthy at once: holding their addresses where they are"
                );
            }
            self.held_until = now + HOLD;
            changed.extend(unhealthy.iter().cloned());
        }
        self.unhealthy = unhealthy;
        changed
    }

    fn compare_proxies(&mut self, nodes: &NodeCache, now: Time) -> BTreeSet<String> {
        let proxy = |info: &NodeInfo| info.report.as_ref()?.service_proxy;
        let uses_kube_proxy = nodes
            .registered()
            .any(|(_, info)| proxy(info) == Some(ServiceProxy::KubeProxy) && !info.is_silent());
        let mut changed = BTreeSet::new();
        for (name, info) in &nodes.all {
            let mode = info.report.as_ref().and_then(|report| report.cilium_mode);
            let has_failed = match proxy(info) {
                Some(ServiceProxy::Cilium) if mode.is_some_and(|mode| mode.load_balancer) => false,
                Some(ServiceProxy::Failing | ServiceProxy::Absent) => true,
                Some(ServiceProxy::Cilium | ServiceProxy::Other) => uses_kube_proxy,
                Some(ServiceProxy::KubeProxy) | None => false,
            };
            if has_failed != self.lacks_proxy(name) {
                put(&mut self.failed_proxies, name.clone(), has_failed.then_some(now));
                changed.insert(name.clone());
            }
        }
        let none_works =
            nodes.registered().all(|(name, info)| self.lacks_proxy(name) || info.report.is_none());
        if std::mem::replace(&mut self.no_proxy_works, none_works) && !none_works {
            self.first_proxy_recovered = now;
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::Cluster;

    #[test]
    fn moves_are_held_from_when_many_look_unhealthy_until_the_last_has_had_time_to_return() {
        let mut cluster = Cluster::new();
        let mut suspicion = NodeHealth::default();
        let at = Time::from_secs;
        // The time, how many of the four nodes are overdue from then on, and until when moves are
        // held.
        for (now, overdue, held_until) in [
            (0, 1, None),
            (10, 4, Some(130)),
            (200, 4, None),
            (600, 3, Some(720)),
            (610, 1, Some(730)),
            (620, 0, None),
        ] {
            for number in 1..=4 {
                cluster.node(&format!("n{number}")).overdue = number <= overdue;
            }
            suspicion.compare(&cluster.cache.nodes, at(now));
            assert_eq!(suspicion.hold_ends(at(now)), held_until.map(at), "at {now} s");
        }
    }

    #[test]
    fn a_node_without_kube_proxy_is_unhealthy_only_where_others_have_it() {
        use ServiceProxy::*;
        for (first, second, has_failed) in [
            (Some(Other), Some(KubeProxy), true),
            (Some(Cilium), Some(KubeProxy), true),
            (Some(Cilium), Some(Cilium), false),
            (Some(Other), Some(Failing), false),
            (Some(Absent), Some(Absent), true),
            (None, Some(KubeProxy), false),
        ] {
            let mut cluster = Cluster::new();
            cluster.report("n1").service_proxy = first;
            cluster.report("n2").service_proxy = second;
            cluster.cx.health.compare(&cluster.cache.nodes, Time::ZERO);
            assert_eq!(
                cluster.cx.health.lacks_proxy("n1"),
                has_failed,
                "{first:?} beside {second:?}"
            );
        }
    }
}
