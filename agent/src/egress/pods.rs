//! This node's pods, and which of them each address selects.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use holdfast_cluster::change::Change;
use holdfast_cluster::selector::{self, PodMatcher};
use holdfast_cluster::view::{Labels, Plain, Pod};
use holdfast_crds::egress::Selection;
use holdfast_crds::{Address, Family};

/// All that is kept of a pod.
struct Facts {
    created: Option<String>,
    labels: Labels,
    ips: Vec<IpAddr>,
}

#[derive(Default)]
pub struct Pods {
    /// By namespace and name. Absent until they have been listed.
    pods: Option<BTreeMap<(String, String), Facts>>,
    namespaces: Option<BTreeMap<String, Labels>>,
}

#[derive(Default)]
pub struct SelectedPods {
    /// False if this census was read from the disk, or if the selections have changed since it was
    /// taken.
    pub is_fresh: bool,
    pub members: BTreeMap<Address, BTreeSet<IpAddr>>,
    pub counts: BTreeMap<Address, u32>,
    pub overridden_by: BTreeMap<Address, Address>,
    /// The addresses of the pods of which it is known who selects them.
    pub known: BTreeSet<IpAddr>,
    /// The addresses that may select a pod whose IP or whose namespace is not known yet.
    pub pending: BTreeSet<Address>,
}

impl Pods {
    /// Forgets whatever is no longer watched.
    pub fn keep(&mut self, pods: bool, namespaces: bool) {
        self.pods.take_if(|_| !pods);
        self.namespaces.take_if(|_| !namespaces);
    }

    pub fn observe(&mut self, change: Change<Pod>) {
        let (pods, present) = match change {
            Change::Listed(pods) => {
                self.pods = Some(BTreeMap::new());
                (pods, true)
            }
            Change::Applied(pod) => (vec![pod], true),
            Change::Deleted(pod) => (vec![pod], false),
        };
        let Some(known) = &mut self.pods else { return };
        for pod in pods {
            let is_kept = present && selector::exemption(&pod).is_none();
            let ips = pod.ips().collect();
            let key = (pod.metadata.namespace, pod.metadata.name);
            if is_kept {
                known.insert(
                    key,
                    Facts {
                        created: pod.metadata.creation_timestamp,
                        labels: pod.metadata.labels,
                        ips,
                    },
                );
            } else {
                known.remove(&key);
            }
        }
    }

    pub fn observe_namespaces(&mut self, change: Change<Plain>) {
        let known = self.namespaces.get_or_insert_default();
        for (name, namespace) in change.by_name(known.keys()) {
            match namespace {
                Some(namespace) => known.insert(name, namespace.metadata.labels),
                None => known.remove(&name),
            };
        }
    }

    /// `selections` are in the order in which they win. Absent until everything that they need has
    /// been listed.
    pub fn selected(&self, selections: &[(Address, &Selection)]) -> Option<SelectedPods> {
        let mut selected = SelectedPods { is_fresh: true, ..SelectedPods::default() };
        if selections.is_empty() {
            return Some(selected);
        }
        let matchers: Vec<_> =
            selections.iter().map(|(_, selection)| PodMatcher::new(selection)).collect();
        if self.namespaces.is_none()
            && matchers.iter().any(|matcher| matcher.needs_namespace_labels)
        {
            return None;
        }
        // A pod that is being deleted may still show an IP that a newer one has.
        let mut pods: Vec<_> = self.pods.as_ref()?.iter().collect();
        pods.sort_by_key(|(_, facts)| std::cmp::Reverse(&facts.created));
        let mut seen = BTreeSet::new();
        let mut shared = BTreeSet::new();
        for ((namespace, _), facts) in pods {
            let ips: Vec<_> = facts.ips.iter().copied().filter(|ip| seen.insert(*ip)).collect();
            let by_name = selector::only_name(namespace);
            let labels = self.namespaces.as_ref().and_then(|all| all.get(namespace));
            let mut is_decided = true;
            let mut earlier = Vec::new();
            for (place, ((address, _), matcher)) in selections.iter().zip(&matchers).enumerate() {
                if !matcher.matches_pod(&facts.labels) {
                    continue;
                }
                let labels = if matcher.needs_namespace_labels { labels } else { Some(&by_name) };
                if labels.is_some_and(|labels| !matcher.matches_namespace(labels)) {
                    continue;
                }
                if labels.is_none() || facts.ips.is_empty() {
                    selected.pending.insert(*address);
                    is_decided = false;
                } else if let Some(ip) = ips.iter().find(|ip| Family::of(**ip) == address.family())
                {
                    selected.members.entry(*address).or_default().insert(*ip);
                    *selected.counts.entry(*address).or_default() += 1;
                    shared.extend(earlier.iter().map(|first: &usize| (place, *first)));
                    earlier.push(place);
                }
            }
            selected.known.extend(ips.into_iter().filter(|_| is_decided));
        }
        for (later, first) in shared
            .into_iter()
            .filter(|(later, first)| selections[*later].1.overlaps(selections[*first].1))
        {
            selected.overridden_by.entry(selections[later].0).or_insert(selections[first].0);
        }
        Some(selected)
    }
}
