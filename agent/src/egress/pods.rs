//! This node's pods, and which of them each address selects.
//!
//! A change matches only the pod, the namespace or the selector that it is about.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;

use holdfast_cluster::change::Change;
use holdfast_cluster::selector::{self, PodMatcher};
use holdfast_cluster::view::{Labels, Plain, Pod};
use holdfast_crds::egress::Selection;
use holdfast_crds::{Address, Family};

use crate::model::maps::SetOrRemove;

/// All that is kept of a pod.
struct Facts {
    created: Option<String>,
    labels: Labels,
    ips: Vec<IpAddr>,
    /// The addresses that select the pod, or may. Each has whether its namespace's labels have
    /// settled that.
    selected_by: Vec<(Address, bool)>,
}

#[derive(Default)]
pub struct Pods {
    /// The pods by namespace and name, once they have been listed.
    pods: Option<BTreeMap<String, BTreeMap<String, Facts>>>,
    namespaces: Option<BTreeMap<String, Labels>>,
    matchers: BTreeMap<Address, PodMatcher>,
    /// The addresses whose selectors read the labels of namespaces.
    reading_namespaces: BTreeSet<Address>,
}

#[derive(Default)]
pub struct SelectedPods {
    /// This is false if the pods are known only from the disk, or if a selector needs a list that
    /// has not come yet.
    pub is_fresh: bool,
    pub members: Arc<BTreeMap<Address, BTreeSet<IpAddr>>>,
    /// The sets of addresses that select one and the same pod.
    pub shared: BTreeSet<Vec<Address>>,
    /// The addresses of the pods of which it is known who selects them.
    pub known: Arc<BTreeSet<IpAddr>>,
    /// The addresses that may select a pod whose IP or whose namespace is not known yet.
    pub pending: BTreeSet<Address>,
}

impl SelectedPods {
    /// The known pods, if any others are being held back.
    pub fn not_held_back(&self) -> impl Iterator<Item = &IpAddr> {
        let known = if self.pending.is_empty() { None } else { Some(&*self.known) };
        known.into_iter().flatten()
    }
}

/// A namespace's labels, as far as they are known.
struct Namespace<'a> {
    by_name: Labels,
    all: Option<&'a Labels>,
}

impl<'a> Namespace<'a> {
    fn of(name: &str, listed: &'a Option<BTreeMap<String, Labels>>) -> Self {
        Self {
            by_name: selector::only_name(name),
            all: listed.as_ref().and_then(|all| all.get(name)),
        }
    }

    /// Adds the addresses among `matchers` that select a pod of this namespace, or may.
    fn select<'m>(
        &self,
        pod: &mut Facts,
        matchers: impl IntoIterator<Item = (&'m Address, &'m PodMatcher)>,
    ) {
        for (address, matcher) in matchers {
            let labels =
                if matcher.needs_namespace_labels { self.all } else { Some(&self.by_name) };
            if matcher.matches_pod(&pod.labels)
                && labels.is_none_or(|labels| matcher.matches_namespace(labels))
            {
                pod.selected_by.push((*address, labels.is_some()));
            }
        }
    }
}

impl Pods {
    pub fn needs_namespaces(&self) -> bool {
        !self.reading_namespaces.is_empty()
    }

    /// Forgets whatever is no longer watched.
    pub fn keep(&mut self, pods: bool, namespaces: bool) {
        if !pods {
            self.pods = None;
        }
        if !namespaces {
            self.namespaces = None;
        }
    }

    pub fn set_selection(&mut self, address: Address, selection: Option<&Selection>) {
        let matcher = selection.map(PodMatcher::new);
        self.reading_namespaces
            .set(address, matcher.as_ref().is_some_and(|matcher| matcher.needs_namespace_labels));
        self.matchers.set(address, matcher);
        for (name, pods) in self.pods.iter_mut().flatten() {
            let namespace = Namespace::of(name, &self.namespaces);
            for pod in pods.values_mut() {
                pod.selected_by.retain(|(selecting, _)| *selecting != address);
                namespace.select(pod, self.matchers.get_key_value(&address));
            }
        }
    }

    pub fn observe(&mut self, change: Change<Pod>) {
        let (pods, is_present) = match change {
            Change::Listed(pods) => {
                self.pods = Some(BTreeMap::new());
                (pods, true)
            }
            Change::Applied(pod) => (vec![pod], true),
            Change::Deleted(pod) => (vec![pod], false),
        };
        let Some(known) = &mut self.pods else { return };
        for pod in pods {
            let is_kept = is_present && selector::exemption(&pod).is_none();
            let ips = pod.ips().collect();
            let meta = pod.metadata;
            let mut facts = Facts {
                created: meta.creation_timestamp,
                labels: meta.labels,
                ips,
                selected_by: Vec::new(),
            };
            Namespace::of(&meta.namespace, &self.namespaces).select(&mut facts, &self.matchers);
            let of_namespace = known.entry(meta.namespace.clone()).or_default();
            of_namespace.set(meta.name, is_kept.then_some(facts));
            if of_namespace.is_empty() {
                known.remove(&meta.namespace);
            }
        }
    }

    pub fn observe_namespaces(&mut self, change: Change<Plain>) {
        for (name, object) in change.by_name(self.namespaces.get_or_insert_default().keys()) {
            self.namespaces
                .get_or_insert_default()
                .set(name.clone(), object.map(|object| object.metadata.labels));
            let Some(pods) = self.pods.as_mut().and_then(|pods| pods.get_mut(&name)) else {
                continue;
            };
            let namespace = Namespace::of(&name, &self.namespaces);
            for pod in pods.values_mut() {
                pod.selected_by.clear();
                namespace.select(pod, &self.matchers);
            }
        }
    }

    fn all(&self) -> impl Iterator<Item = &Facts> {
        self.pods.iter().flat_map(BTreeMap::values).flat_map(BTreeMap::values)
    }

    /// The pods' addresses, once the pods have been listed.
    pub fn ips(&self) -> Option<impl Iterator<Item = IpAddr>> {
        self.pods.is_some().then(|| self.all().flat_map(|pod| pod.ips.iter().copied()))
    }

    /// Returns nothing until everything that the selectors need has been listed.
    pub fn selected(&self) -> Option<SelectedPods> {
        if !self.matchers.is_empty()
            && (self.pods.is_none() || (self.needs_namespaces() && self.namespaces.is_none()))
        {
            return None;
        }
        let mut selected = SelectedPods { is_fresh: true, ..SelectedPods::default() };
        let mut by_ip = BTreeMap::<IpAddr, &Facts>::new();
        for pod in self.all() {
            let unsettled =
                pod.selected_by.iter().filter(|(_, is_settled)| !is_settled || pod.ips.is_empty());
            selected.pending.extend(unsettled.map(|(address, _)| address));
            // A pod that is being deleted may still show an IP that a newer one has.
            for ip in &pod.ips {
                let newest = by_ip.entry(*ip).or_insert(pod);
                if pod.created > newest.created {
                    *newest = pod;
                }
            }
        }
        let mut members = BTreeMap::<_, BTreeSet<_>>::new();
        for (ip, pod) in &by_ip {
            let selecting = pod
                .selected_by
                .iter()
                .filter(|(address, is_settled)| *is_settled && address.family() == Family::of(*ip));
            for (address, _) in selecting.clone() {
                members.entry(*address).or_default().insert(*ip);
            }
            if selecting.clone().count() > 1 {
                selected.shared.insert(selecting.map(|(address, _)| *address).collect());
            }
        }
        let known = by_ip
            .iter()
            .filter(|(_, pod)| pod.selected_by.iter().all(|(_, is_settled)| *is_settled));
        selected.known = Arc::new(known.map(|(ip, _)| *ip).collect());
        selected.members = members.into();
        Some(selected)
    }
}
