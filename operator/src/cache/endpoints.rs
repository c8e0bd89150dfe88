//! Whether Services have endpoints, and on which nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_cluster::view::{EndpointSlice, SERVICE_NAME_LABEL, Service};
use holdfast_crds::Family;

/// kube-proxy programs a change up to a second after it hears of it.
const PROXY_SYNC: Duration = Duration::from_secs(2);

#[derive(PartialEq)]
struct Slice {
    family: Family,
    /// Some endpoint takes connections, whether or not it is on a node.
    serves: bool,
    ready: BTreeSet<String>,
    /// The nodes whose endpoints are terminating, but still serving.
    draining: BTreeSet<String>,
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
        let service = format!(
            "{}/{}",
            slice.metadata.namespace,
            slice.metadata.labels.get(SERVICE_NAME_LABEL)?
        );
        if slice.address_type == "FQDN" {
            return None;
        }
        let family = if slice.address_type == "IPv6" { Family::IPv6 } else { Family::IPv4 };
        let mut nodes =
            Slice { family, serves: false, ready: BTreeSet::new(), draining: BTreeSet::new() };
        let endpoints = if present { &slice.endpoints[..] } else { &[] };
        for endpoint in endpoints {
            // As kube-proxy reads them: an absent `ready` or `serving` is true.
            if endpoint.conditions.ready != Some(false) {
                nodes.serves = true;
                nodes.ready.extend(endpoint.node_name.clone());
            } else if endpoint.conditions.serving != Some(false)
                && endpoint.conditions.terminating == Some(true)
            {
                nodes.serves = true;
                nodes.draining.extend(endpoint.node_name.clone());
            }
        }
        let slices = self.by_service.entry(service.clone()).or_default();
        if slices
            .get(&slice.metadata.name)
            .map_or(!nodes.ready.is_empty(), |old| !nodes.ready.is_subset(&old.ready))
        {
            self.settles.insert(service.clone(), now + PROXY_SYNC);
        }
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
        let mut slices = self.by_service.get(&service.key()).into_iter().flat_map(BTreeMap::values);
        self.covers(service).then(|| slices.any(|slice| slice.family == family && slice.serves))
    }

    pub fn settles(&self, service: &str, now: Time) -> Option<Time> {
        self.settles.get(service).copied().filter(|at| now < *at)
    }

    /// The nodes with a ready endpoint. Nodes with one that is still serving count too if there is
    /// no other, or while kube-proxy may not know of the other yet.
    pub fn nodes(&self, service: &str, family: Family, now: Time) -> BTreeSet<&str> {
        let slices = || {
            self.by_service
                .get(service)
                .into_iter()
                .flat_map(BTreeMap::values)
                .filter(|slice| slice.family == family)
        };
        let mut nodes: BTreeSet<_> =
            slices().flat_map(|slice| &slice.ready).map(String::as_str).collect();
        if nodes.is_empty() || self.settles(service, now).is_some() {
            nodes.extend(slices().flat_map(|slice| &slice.draining).map(String::as_str));
        }
        nodes
    }
}
