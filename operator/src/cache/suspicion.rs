//! What follows from comparing the nodes with each other.
//!
//! When many look unhealthy at once, the cause is more likely the API server, or the controller that judges Nodes. They
//! will then return one by one, and the first to do so must not be given every address.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::report::ServiceProxy;

use super::nodes::{NodeCache, NodeInfo};

/// For how long moves are held after the last node has joined or left the many.
const HOLD: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Suspicion {
    unhealthy: BTreeSet<String>,
    held_until: Time,
    /// When a service proxy last became healthy after none had been. The others get time to follow.
    pub first_proxy_recovered: Time,
    no_proxy_works: bool,
}

impl Suspicion {
    /// Absent unless moves are held.
    pub fn hold_ends(&self, now: Time) -> Option<Time> {
        Some(self.held_until).filter(|end| now < *end && !self.unhealthy.is_empty())
    }

    /// Call it after any change to the nodes. Returns those that are now judged differently.
    pub fn review(&mut self, nodes: &mut NodeCache, now: Time) -> BTreeSet<String> {
        let mut changed = self.review_proxies(nodes, now);
        let with_agents = nodes.registered().filter(|(_, info)| info.report.is_some());
        let unhealthy: BTreeSet<_> =
            with_agents.clone().filter(|(_, info)| info.looks_unhealthy()).map(|(name, _)| name.to_owned()).collect();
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

    fn review_proxies(&mut self, nodes: &mut NodeCache, now: Time) -> BTreeSet<String> {
        let proxy = |info: &NodeInfo| info.report.as_ref()?.service_proxy;
        let uses_kube_proxy =
            nodes.registered().any(|(_, info)| proxy(info) == Some(ServiceProxy::KubeProxy) && !info.is_silent());
        let mut changed = BTreeSet::new();
        for (name, info) in &mut nodes.all {
            let has_failed = match proxy(info) {
                Some(ServiceProxy::Failing | ServiceProxy::Absent) => true,
                Some(ServiceProxy::Cilium | ServiceProxy::Other) => uses_kube_proxy,
                Some(ServiceProxy::KubeProxy) | None => false,
            };
            if has_failed != info.proxy_failed.is_some() {
                info.proxy_failed = has_failed.then_some(now);
                changed.insert(name.clone());
            }
        }
        let none_works = nodes.registered().all(|(_, info)| info.proxy_failed.is_some() || info.report.is_none());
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
        let (mut cluster, mut suspicion, at) = (Cluster::new(), Suspicion::default(), Time::from_secs);
        // The time, how many of the four nodes are overdue from then on, and until when moves are held.
        for (now, overdue, held_until) in
            [(0, 1, None), (10, 4, Some(130)), (200, 4, None), (600, 3, Some(720)), (610, 1, Some(730)), (620, 0, None)]
        {
            for number in 1..=4 {
                cluster.node(&format!("n{number}")).overdue = number <= overdue;
            }
            suspicion.review(&mut cluster.0.nodes, at(now));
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
            Suspicion::default().review(&mut cluster.0.nodes, Time::ZERO);
            assert_eq!(cluster.node("n1").proxy_failed.is_some(), has_failed, "{first:?} beside {second:?}");
        }
    }
}
