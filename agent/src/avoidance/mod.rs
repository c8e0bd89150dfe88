//! Keeps new flows away from the pods of a silent node, which kube-proxy goes on choosing until
//! Kubernetes gives the node up.
//!
//! Only a Service with a pod on such a node is steered, and only while it has another pod. At all
//! other times kube-proxy alone decides.

mod catalog;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_cluster::change::Change;
use holdfast_cluster::time::{Time, Timers};
use holdfast_cluster::view::{EndpointSlice, Service};
use holdfast_crds::VipNodeSpec;
use holdfast_crds::connections::Silence;

pub use self::catalog::Catalog;
use self::catalog::Pod;
use crate::feature::{Event, Feature, Need, View};
use crate::io::{Input, Output};
use crate::model::avoidance::{AvoidanceRules, Front, Steering};
use crate::model::maps::SetOrRemove;

/// kube-proxy may take this long to drop a pod that has left its Service.
const PROXY_LAG: Duration = Duration::from_secs(15);
/// Endpoints can change all the time, and each save writes the whole plan.
const BETWEEN_SAVES: Duration = Duration::from_secs(3);

/// Each costs a client with affinity two rules for every new connection.
const MOST_FORMER_PODS: usize = 16;

type Fronts = Vec<(Front, Arc<Steering>)>;

#[derive(Default)]
pub struct Avoidance {
    catalog: Catalog,
    /// Until the Services and their slices are known, the last agent's rules stay.
    has_services: bool,
    has_slices: bool,
    /// The Services whose rules must be worked out again.
    stale: BTreeSet<String>,
    /// The Services that have pods on several nodes.
    exposed: BTreeSet<String>,
    avoided: BTreeMap<String, Silence>,
    /// The avoided nodes on which each Service had pods when it was last looked at.
    affected: BTreeMap<String, BTreeSet<String>>,
    /// Until when kube-proxy may still choose a pod of a Service that was on an avoided node.
    lagging: Timers<String>,
    fronts: BTreeMap<String, Fronts>,
    rules: Option<Arc<AvoidanceRules>>,
    is_watching: bool,
    cilium_balances: bool,
    obstacle: Option<&'static str>,
    refusal: Option<String>,
    reported: Option<String>,
    is_unsaved: bool,
    next_save: Time,
}

impl Feature for Avoidance {
    fn on_change(&mut self, event: Event, view: &View, _: &mut Vec<Need>) {
        match event {
            Event::Silence | Event::Network => {
                let env = view.env;
                let silence = |node: &String| {
                    Some((node.clone(), *env.silences.get(&env.peer_nodes.routed_address(node)?)?))
                };
                let avoided = env.peer_nodes.by_name().keys().filter_map(silence).collect();
                if self.avoided != avoided || !self.fronts.is_empty() {
                    self.avoided = avoided;
                    self.stale.extend(self.exposed.iter().chain(self.fronts.keys()).cloned());
                }
            }
            Event::Input(Input::Avoidance(result)) => self.refusal = result.clone().err(),
            _ => {}
        }
    }

    fn poll(&mut self, view: &View, needs: &mut Vec<Need>) {
        let now = view.env.now;
        while let Some(key) = self.lagging.pop_due(now) {
            self.stale.insert(key);
        }
        self.find_obstacle(view, needs);
        if self.is_unsaved && self.next_save <= now {
            self.is_unsaved = false;
            self.next_save = now + BETWEEN_SAVES;
            needs.push(Need::Save);
        }
        let is_known = self.has_services && (self.has_slices || !self.needs_slices());
        if !is_known || (self.stale.is_empty() && self.rules.is_some()) {
            return;
        }
        for key in std::mem::take(&mut self.stale) {
            self.update_service(key, now);
        }
        let is_watching =
            self.obstacle.is_none() && !(self.exposed.is_empty() && self.fronts.is_empty());
        if std::mem::replace(&mut self.is_watching, is_watching) != is_watching {
            // The first rules wait for what the last agent knew of the other nodes.
            needs.push(Need::WatchNodes(is_watching));
            if self.rules.is_none() {
                return;
            }
        }
        let rules = Arc::new(self.gather(view));
        if self.rules.replace(rules.clone()) != self.rules {
            needs.push(Need::Output(Output::Avoid(rules)));
        }
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.lagging.next().into_iter().chain(self.is_unsaved.then_some(self.next_save)).min()
    }

    fn report(&mut self, _: &View, _: Option<&VipNodeSpec>, report: &mut VipNodeSpec) {
        report.avoidance_error.clone_from(&self.reported);
    }
}

impl Avoidance {
    pub fn observe_services(&mut self, change: Change<Service>) {
        self.has_services |= matches!(change, Change::Listed(_));
        self.stale.extend(self.catalog.observe_services(change));
        if !self.needs_slices() {
            self.has_slices = false;
            self.catalog.observe_slices(Change::Listed(Vec::new()));
        }
    }

    pub fn observe_slices(&mut self, change: Change<EndpointSlice>) {
        self.has_slices |= matches!(change, Change::Listed(_));
        self.stale.extend(self.catalog.observe_slices(change));
    }

    pub fn needs_slices(&self) -> bool {
        self.catalog.keys().next().is_some()
    }

    pub fn set_cilium_balances(&mut self, balances: bool) {
        self.cilium_balances = balances;
    }

    pub fn remembered(&self) -> Catalog {
        self.catalog.part(&self.exposed.iter().chain(self.fronts.keys()).cloned().collect())
    }

    pub fn recall(&mut self, catalog: Catalog) {
        self.catalog = catalog;
        self.has_services = true;
        self.has_slices = self.needs_slices();
        self.stale.extend(self.catalog.keys().cloned());
    }

    fn find_obstacle(&mut self, view: &View, needs: &mut Vec<Need>) {
        let obstacle = if self.cilium_balances {
            Some("Cilium's load balancer chooses the pod before nftables sees the packet")
        } else {
            view.env
                .network
                .has_ipvs
                .then_some("kube-proxy is in IPVS mode: use its nftables or iptables mode")
        };
        if std::mem::replace(&mut self.obstacle, obstacle) != obstacle {
            self.stale.extend(self.catalog.keys().cloned());
        }
        let cause = obstacle.or(self.refusal.as_deref());
        if cause != self.reported.as_deref() {
            if let Some(cause) = cause {
                tracing::warn!(
                    "the pods of a dead node get connections until Kubernetes gives it up, because {cause}"
                );
            }
            self.reported = cause.map(String::from);
            needs.push(Need::Report);
        }
    }

    fn update_service(&mut self, key: String, now: Time) {
        let nodes =
            self.catalog.service(&key).map(|_| self.catalog.nodes(&key)).unwrap_or_default();
        let is_exposed = nodes.len() > 1;
        let avoided = nodes.into_iter().filter(|node| self.avoided.contains_key(*node));
        let affected: BTreeSet<_> = avoided.map(String::from).collect();
        let before =
            self.affected.set(key.clone(), (!affected.is_empty()).then(|| affected.clone()));
        if before
            .unwrap_or_default()
            .difference(&affected)
            .any(|node| self.avoided.contains_key(node))
        {
            self.lagging.set(key.clone(), now + PROXY_LAG);
        }
        self.is_unsaved |= self.exposed.set(key.clone(), is_exposed) || is_exposed;
        let fronts = self.fronts_of(&key);
        let is_steered = !fronts.is_empty();
        self.is_unsaved |=
            self.fronts.set(key, is_steered.then_some(fronts)).is_some() || is_steered;
    }

    fn fronts_of(&self, key: &String) -> Fronts {
        let mut fronts = Vec::new();
        let Some(service) = self.catalog.service(key).filter(|_| self.obstacle.is_none()) else {
            return fronts;
        };
        let steers_all = self.affected.contains_key(key) || self.lagging.contains(key);
        if !steers_all && service.affinity.is_none() {
            return fronts;
        }
        for (address, sources) in &service.addresses {
            for (name, port) in &service.ports {
                let pods = self.catalog.backends(key, name, address.family());
                let silence = |pod: &Pod| self.avoided.get(&pod.node).copied();
                let backends = choose(&pods, silence);
                if backends.is_empty() {
                    continue;
                }
                let dead = pods.iter().filter(|(_, pod)| silence(pod) == Some(Silence::Silent));
                let former = self.former_pods(key, (*address, *port), &backends);
                let steering = Steering {
                    backends,
                    former: service.affinity.map_or(Vec::new(), |_| former),
                    dead: dead.map(|(backend, _)| *backend).collect(),
                    steers_all,
                    sources: sources.clone(),
                    affinity: service.affinity,
                    is_local: service.is_local,
                };
                fronts.push(((*address, *port), steering.into()));
            }
        }
        fronts
    }

    fn former_pods(
        &self,
        key: &str,
        front: Front,
        backends: &BTreeSet<SocketAddr>,
    ) -> Vec<SocketAddr> {
        let old = self.fronts.get(key).into_iter().flatten().filter(|(other, _)| *other == front);
        let pods = old.flat_map(|(_, old)| old.backends.iter().chain(&old.former));
        pods.filter(|pod| !backends.contains(pod)).take(MOST_FORMER_PODS).copied().collect()
    }

    fn gather(&self, view: &View) -> AvoidanceRules {
        let mut rules = AvoidanceRules {
            fronts: self.fronts.values().flatten().cloned().collect(),
            ..AvoidanceRules::default()
        };
        for ((address, _), _) in rules.fronts.iter().filter(|(_, steering)| steering.is_local) {
            let interface =
                view.plans.spec(*address).and_then(|spec| spec.settings.interface.as_deref());
            rules.outside.extend(view.env.network.serving_link(*address, interface));
        }
        if rules.fronts.values().any(|steering| steering.is_local) {
            rules.outside.extend(view.env.outward_links());
        }
        rules
    }
}

/// As in kube-proxy, a terminating pod is used only if no other is left.
fn choose(
    pods: &[(SocketAddr, &Pod)],
    silence: impl Fn(&Pod) -> Option<Silence>,
) -> BTreeSet<SocketAddr> {
    let rank = |pod: &Pod| match silence(pod) {
        Some(Silence::Silent) => None,
        other => Some((!pod.ready, other.is_some())),
    };
    let Some(best) = pods.iter().filter_map(|(_, pod)| rank(pod)).min() else {
        return BTreeSet::new();
    };
    pods.iter().filter(|(_, pod)| rank(pod) == Some(best)).map(|(backend, _)| *backend).collect()
}
