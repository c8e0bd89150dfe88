//! Whether Services have endpoints, and on which nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_cluster::view::{Endpoint, EndpointSlice, Service};
use holdfast_crds::Family;

/// kube-proxy programs a change up to a second after it hears of it.
const PROXY_SYNC: Duration = Duration::from_secs(2);

/// The endpoint that Cilium gives the Service of a Gateway or an Ingress, which the Envoy of every
/// node serves, in both families.
const CILIUM_PLACEHOLDER: &str = "192.192.192.192";

/// A Service's pods on one node. They may all be unready.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pods {
    pub ready: u16,
    /// They are terminating, but still serving.
    pub ending: u16,
    /// By then the node's kube-proxy knows that it has a ready one.
    pub known_by: Time,
}

#[derive(PartialEq)]
struct Slice {
    family: Family,
    /// Some endpoint takes connections, whether or not it is on a node.
    serves: bool,
    has_placeholder: bool,
    nodes: BTreeMap<String, Pods>,
}

#[derive(Default)]
pub struct Endpoints {
    /// The names of the Services whose slices are watched. `None` stands for all of them.
    covered: Option<BTreeSet<String>>,
    listed: bool,
    by_service: BTreeMap<String, BTreeMap<String, Slice>>,
    /// For each Service, the time by which kube-proxy knows of its newest ready endpoint.
    settles: BTreeMap<String, Time>,
}

impl Endpoints {
    pub fn restart(&mut self, covered: Option<BTreeSet<String>>) {
        *self = Self { covered, listed: true, ..Self::default() };
    }

    pub fn covers(&self, service: &Service) -> bool {
        self.listed
            && self.covered.as_ref().is_none_or(|names| names.contains(&service.metadata.name))
    }

    /// Returns the Service whose nodes may have changed.
    pub fn set(&mut self, slice: &EndpointSlice, present: bool, now: Time) -> Option<String> {
        let service = slice.service()?;
        if slice.address_type == "FQDN" {
            return None;
        }
        let family = if slice.address_type == "IPv6" { Family::IPv6 } else { Family::IPv4 };
        let mut nodes =
            Slice { family, serves: false, has_placeholder: false, nodes: BTreeMap::new() };
        let before = self.pods(&service, family);
        let mut has_new_node = false;
        let endpoints = if present { &slice.endpoints[..] } else { &[] };
        for Endpoint { conditions, node_name, addresses } in endpoints {
            nodes.has_placeholder |= *addresses == [CILIUM_PLACEHOLDER];
            nodes.serves |= conditions.is_ready() || conditions.is_last_resort();
            let Some(node) = node_name else { continue };
            let pods = nodes.nodes.entry(node.clone()).or_default();
            pods.ending += u16::from(conditions.is_last_resort());
            if conditions.is_ready() {
                let had = before.get(node.as_str()).filter(|pods| pods.ready > 0);
                has_new_node |= had.is_none();
                pods.ready += 1;
                pods.known_by = had.map_or(now + PROXY_SYNC, |pods| pods.known_by);
            }
        }
        if has_new_node {
            self.settles.insert(service.clone(), now + PROXY_SYNC);
        }
        let slices = self.by_service.entry(service.clone()).or_default();
        let changed = slices.get(&slice.metadata.name) != Some(&nodes);
        if present {
            slices.insert(slice.metadata.name.clone(), nodes);
        } else {
            slices.remove(&slice.metadata.name);
        }
        if slices.is_empty() {
            self.by_service.remove(&service);
            self.settles.remove(&service);
        }
        changed.then_some(service)
    }

    /// Whether the Service has an endpoint, once its slices are known.
    pub fn has_any(&self, service: &Service, family: Family) -> Option<bool> {
        let serves =
            |slice: &Slice| slice.has_placeholder || (slice.family == family && slice.serves);
        self.covers(service).then(|| self.slices(&service.key()).any(serves))
    }

    fn slices(&self, service: &str) -> impl Iterator<Item = &Slice> + use<'_> {
        self.by_service.get(service).into_iter().flat_map(BTreeMap::values)
    }

    /// Whether the Service has endpoints, and none of them is on a node.
    pub fn are_on_no_node(&self, service: &str) -> bool {
        self.slices(service).any(|slice| slice.serves)
            && self.slices(service).all(|slice| slice.nodes.is_empty())
    }

    pub fn is_served_by_cilium(&self, service: &str) -> bool {
        self.slices(service).any(|slice| slice.has_placeholder)
    }

    pub fn settles(&self, service: &str, now: Time) -> Option<Time> {
        self.settles.get(service).copied().filter(|at| now < *at)
    }

    /// The nodes with a ready endpoint. Nodes with one that is still serving count too if there is
    /// no other, or while kube-proxy may not know of the other yet.
    pub fn nodes(&self, service: &str, family: Family, now: Time) -> BTreeSet<&str> {
        let all = self.pods(service, family);
        let ending_counts =
            all.values().all(|pods| pods.ready == 0) || self.settles(service, now).is_some();
        let serving = all
            .into_iter()
            .filter(|(_, pods)| pods.ready > 0 || (ending_counts && pods.ending > 0));
        serving.map(|(node, _)| node).collect()
    }

    pub fn pods(&self, service: &str, family: Family) -> BTreeMap<&str, Pods> {
        let slices = self.slices(service);
        let mut all = BTreeMap::<&str, Pods>::new();
        for (node, pods) in
            slices.filter(|slice| slice.family == family).flat_map(|slice| &slice.nodes)
        {
            let sum = all.entry(node).or_default();
            sum.ready = sum.ready.saturating_add(pods.ready);
            sum.ending = sum.ending.saturating_add(pods.ending);
            sum.known_by = sum.known_by.max(pods.known_by);
        }
        all
    }
}
