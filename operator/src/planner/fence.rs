//! Taking labels off nodes: before an address moves, and wherever one is found that should not be.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind};
use holdfast_cluster::change::Object;
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::Labels;
use holdfast_crds::{Address, Purpose, VipAssignment, names};
use serde_json::{Map, Value, json};

use super::Planner;
use super::fleet::Liveness;
use super::queue::{Key, Priority};

/// A label that looks stale may only be ahead of this replica's watch, and a live agent removes its own.
pub const STALE_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Fence {
    /// Each address with the version of its assignment: waiting for the next write, and part of the present one.
    asked: BTreeMap<Address, String>,
    under_way: BTreeMap<Address, String>,
    /// The Node has been written, and the CiliumNode is next.
    node_done: bool,
    stale: BTreeMap<Address, Time>,
}

fn removal<'a>(addresses: impl Iterator<Item = &'a Address>, labels: &Labels) -> Map<String, Value> {
    let mut removal = Map::new();
    for address in addresses {
        removal.insert(names::has_ip(*address), Value::Null);
        if labels.get(names::KUBE_VIP_HAS_IP) == Some(&address.kube_vip_spelling()) {
            removal.insert(names::KUBE_VIP_HAS_IP.into(), Value::Null);
        }
    }
    removal
}

/// A value that no earlier fence has had.
fn stamp(calendar: Calendar, now: Time, serial: u64) -> String {
    format!("{}-{serial:x}", calendar.unix_millis(now))
}

impl Planner {
    /// Whether the holder's Node has been fenced since this version was written. If not, that is begun.
    pub(super) fn is_fenced(&mut self, stored: &VipAssignment) -> bool {
        let address = stored.spec.address;
        let Some(holder) = stored
            .spec
            .holder
            .as_ref()
            .filter(|_| !stored.spec.settings.unlabelled && self.safeguards.has(Safeguard::Fence))
        else {
            return true;
        };
        if self.book.get(address).is_some_and(|entry| entry.notes.fenced.as_deref() == Some(stored.version())) {
            return true;
        }
        let fence = self.fences.entry(holder.clone()).or_default();
        if fence.under_way.get(&address).is_none_or(|version| version != stored.version()) {
            fence.asked.insert(address, stored.version().into());
            // Addresses are freed in numbers, and nothing waits for one in particular.
            match stored.spec.freed {
                true => self.queue.push_at(Key::Node(holder.clone()), self.now + Duration::from_millis(100)),
                false if stored.spec.purpose.goes_first() => {
                    self.queue.push(Key::Node(holder.clone()), Priority::First)
                }
                false => self.queue.push(Key::Node(holder.clone()), Priority::Urgent),
            }
        }
        false
    }

    fn stale_labels(&self, name: &str, labels: &Labels) -> Vec<Address> {
        let spec = |address: Address| self.book.stored(address).map(|stored| &stored.spec);
        // Copies for an address that is not ours belong to kube-vip. So do those for one that it still serves.
        let kube_vip = labels.get(names::KUBE_VIP_HAS_IP).and_then(|value| Address::from_kube_vip_spelling(value));
        let kube_vip = kube_vip.filter(|address| {
            spec(*address).is_some_and(|spec| spec.purpose == Purpose::ControlPlane && spec.holder.is_some())
        });
        let found = labels.keys().filter_map(|label| names::labelled_address(label)).chain(kube_vip);
        found
            .filter(|address| {
                !spec(*address).is_some_and(|spec| spec.is_holder(name) && !spec.freed && !spec.settings.unlabelled)
            })
            .collect()
    }

    pub(super) fn review_node(&mut self, name: &str) -> Option<Call> {
        let member = self.fleet.get(name);
        let node = member.and_then(|member| member.node.as_ref());
        let stale = node.filter(|_| self.leading).map(|node| self.stale_labels(name, &node.metadata.labels));
        let stale = BTreeSet::from_iter(stale.unwrap_or_default());
        let fence = self.fences.entry(name.into()).or_default();
        if fence.node_done {
            // Services' labels are left to the paced repair: a stream of writes here could make Cilium's agent exit.
            let is_followed = |address: &Address| {
                self.queue.first.contains(address) || self.policies_by_address.get(address).len() > 0
            };
            if let Some(cilium) = member.and_then(|member| member.cilium.as_ref())
                && fence.under_way.keys().any(is_followed)
            {
                // The annotation changes the version, which makes a repair fail that is still on its way.
                self.serial += 1;
                let annotations = json!({names::FENCE: stamp(self.calendar, self.now, self.serial)});
                let labels = removal(fence.under_way.keys(), &cilium.metadata.labels);
                let patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
                return Some(Kind::CiliumNode.named(name).patch(patch));
            }
            self.finish_fence(name);
            self.queue.push(Key::Node(name.into()), Priority::Urgent);
            return None;
        }
        fence.stale = stale
            .into_iter()
            .map(|address| (address, fence.stale.get(&address).copied().unwrap_or(self.now)))
            .collect();
        for (address, _) in fence.stale.extract_if(.., |_, since| self.now >= *since + STALE_AFTER) {
            fence.under_way.entry(address).or_default();
        }
        fence
            .stale
            .values()
            .min()
            .into_iter()
            .for_each(|since| self.queue.push_at(Key::Node(name.into()), *since + STALE_AFTER));
        fence.under_way.append(&mut fence.asked);
        if fence.under_way.is_empty() {
            if fence.stale.is_empty() {
                self.fences.remove(name);
            }
            return self.bury(name);
        }
        self.serial += 1;
        let mut annotations = json!({names::FENCE: stamp(self.calendar, self.now, self.serial)});
        let labels = removal(fence.under_way.keys(), member.map_or(&Labels::new(), |member| member.labels()));
        let Some(node) = node else {
            // The watch may be behind.
            return Some(
                Kind::Node.named(name).patch(json!({"metadata": {"labels": labels, "annotations": annotations}})),
            );
        };
        let left = node
            .metadata
            .labels
            .keys()
            .filter_map(|label| names::labelled_address(label))
            .filter(|address| !fence.under_way.contains_key(address));
        annotations[names::ADDRESSES] = json!(names::address_list(left));
        Some(
            Kind::Node
                .named(name)
                .patch_at(node.version(), json!({"metadata": {"labels": labels, "annotations": annotations}})),
        )
    }

    /// Returns whether the call did what it was for.
    pub(super) fn fence_answered(&mut self, name: &str, kind: Kind, failure: Option<&Failure>) -> bool {
        match (kind, failure) {
            (Kind::Node, None | Some(Failure::NotFound)) => {
                self.fences.entry(name.into()).or_default().node_done = true
            }
            // A Cilium that refuses us must not stop failover.
            (Kind::CiliumNode, None | Some(Failure::NotFound | Failure::Refused(_))) => self.finish_fence(name),
            _ => return false,
        }
        true
    }

    fn finish_fence(&mut self, name: &str) {
        let fence = self.fences.entry(name.into()).or_default();
        fence.node_done = false;
        for (address, version) in std::mem::take(&mut fence.under_way) {
            if let Some(notes) = self.book.notes(address).filter(|_| !version.is_empty()) {
                notes.fenced = Some(version);
                self.queue.push(Key::Address(address), Priority::Urgent);
            }
        }
    }

    /// Deletes the report and the Lease of a node that has left the cluster.
    fn bury(&mut self, name: &str) -> Option<Call> {
        let member =
            self.fleet.get(name).filter(|member| member.node.is_none() && member.liveness >= Liveness::Silent)?;
        match (&member.report_version, &member.lease_version) {
            (Some(version), _) => self.leading.then(|| Kind::Report.named(name).delete_at(version)),
            (_, Some(version)) => self.leading.then(|| Kind::Lease.named(names::agent_lease(name)).delete_at(version)),
            _ => {
                if member.cilium.is_none() {
                    self.fleet.members.remove(name);
                }
                None
            }
        }
    }
}
