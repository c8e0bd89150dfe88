//! The cluster must come to rest, with everything in order, once the faults have ended.

use std::collections::BTreeSet;

use holdfast_cluster::call::Kind;
use holdfast_crds::Address;
use serde_json::Value;

use super::{CONTROL_PLANE, EGRESS, Sim, node_name, own_addresses};
use crate::lab::api::{condition, items, text};

impl Sim {
    /// Returns what is not yet as it should be at rest.
    pub(super) fn disorder(&self) -> Option<String> {
        let mut used = BTreeSet::<Address>::new();
        if self.shape.control_plane {
            used.insert(CONTROL_PLANE.parse().unwrap());
        }
        if self.shape.egress || self.shape.features.selectors {
            used.insert(EGRESS.parse().unwrap());
        }
        if let Some(wrong) =
            self.wrong_exit().or_else(|| self.missing_lease()).or_else(|| self.wrong_mapping())
        {
            return Some(wrong);
        }
        if let Some(stale) = self.stale_cilium_node() {
            return Some(stale);
        }
        if let Some(node) =
            self.store.all(Kind::Node).find(|node| !node["metadata"]["finalizers"][0].is_null())
        {
            return Some(format!(
                "{} still has the record of a handover",
                node["metadata"]["name"]
            ));
        }
        for service in self.store.all(Kind::Service) {
            let own = own_addresses(service).into_iter().filter(|address| used.insert(*address));
            if own.count() != items(&service["spec"]["ipFamilies"]).len() {
                return Some(format!("{} has no address of its own", service["metadata"]["name"]));
            }
        }
        let planned = self
            .store
            .all(Kind::Assignment)
            .filter_map(|assignment| text(&assignment["spec"]["address"]).parse().ok());
        let held = self.checks.holders.iter().filter(|pair| !pair.1.is_empty()).map(|pair| *pair.0);
        let labelled =
            self.checks.labels.iter().filter(|pair| !pair.1.is_empty()).map(|pair| *pair.0);
        if let Some(address) =
            planned.chain(held).chain(labelled).find(|address| !used.contains(address))
        {
            return Some(format!("{address} is left over"));
        }
        used.into_iter().find_map(|address| {
            let &[holder] = &self.checks.holders(address)[..] else {
                return Some(format!("nodes {:?} have {address}", self.checks.holders(address)));
            };
            let name = node_name(holder);
            let labels = self.checks.carriers(address);
            if holder + self.shape.static_pods >= self.shape.nodes {
                return labels
                    .iter()
                    .find(|node| **node != name)
                    .map(|node| format!("{node} carries {address}, and {name} has it"));
            }
            let assignment =
                self.store.get(&Kind::Assignment.named(address.name())).unwrap_or(&Value::Null);
            let agreed = assignment["spec"]["holder"] == name
                && assignment["status"]["holder"] == name
                && labels == [name.clone()].into();
            (!agreed
                || !condition(assignment, "Ready").starts_with("True")
                || !assignment["spec"]["successor"].is_null())
            .then(|| {
                format!(
                    "{name} has {address}, {labels:?} carry it, and the API has {} {}",
                    assignment["spec"], assignment["status"]
                )
            })
        })
    }
}
