//! Takes labels off a Node: before an address moves away from it, and whenever it has one that it should not.
//!
//! The write before a move is called a fence. It also changes an annotation, so that a label write which the node's
//! agent has already sent fails on the Node's version.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind};
use holdfast_cluster::change::Object;
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::Labels;
use holdfast_crds::{Address, VipAssignment, VipAssignmentSpec, names};
use serde_json::{Map, Value, json};

use super::context::Context;
use super::queue::{Key, Priority};
use crate::cache::Cache;

/// A label that looks stale may only be ahead of this replica's watch, and a live agent removes its own.
pub const STALE_AFTER: Duration = Duration::from_secs(1);
/// Addresses are often freed many at a time, and nothing waits for any one of them.
const GATHER_FREED: Duration = Duration::from_millis(100);

/// The removal of labels from one node.
#[derive(Default)]
struct Fence {
    /// The addresses for the next write, each with the version of its assignment.
    waiting: BTreeMap<Address, String>,
    /// The addresses in the present write. A stale label has no version.
    under_way: BTreeMap<Address, Option<String>>,
    /// The Node has been written, and the CiliumNode is next.
    node_done: bool,
    /// Since when each stale label has been seen.
    stale: BTreeMap<Address, Time>,
}

/// The only node that may have the address's label.
pub fn label_carrier(spec: &VipAssignmentSpec) -> Option<&String> {
    spec.unfenced.as_ref().or(spec.holder.as_ref().filter(|_| !spec.settings.unlabelled))
}

#[derive(Default)]
pub struct NodeReconciler {
    fences: BTreeMap<String, Fence>,
    /// The version that each assignment had when its holder was last fenced.
    fenced: BTreeMap<Address, String>,
}

impl NodeReconciler {
    /// Whether the node that may have the label has been fenced since this version of the assignment was written. If not,
    /// a fence is begun, and the address is queued when it is done or refused.
    pub fn fence(&mut self, cx: &mut Context, stored: &VipAssignment) -> bool {
        let (spec, version) = (&stored.spec, stored.version());
        let Some(holder) = label_carrier(spec) else { return true };
        if !cx.safeguards.has(Safeguard::Fence)
            || self.fenced.get(&spec.address).is_some_and(|fenced| fenced == version)
        {
            return true;
        }
        let fence = self.fences.entry(holder.clone()).or_default();
        if fence.under_way.get(&spec.address).and_then(Option::as_deref) != Some(version) {
            fence.waiting.insert(spec.address, version.into());
            let key = Key::Node(holder.clone());
            if spec.freed {
                cx.queue_after(key, GATHER_FREED);
            } else {
                cx.queue
                    .push(key, if spec.purpose.properties().goes_first { Priority::First } else { Priority::Urgent });
            }
        }
        false
    }

    /// A restore of etcd brings old versions back, together with the labels that were removed after them.
    /// A fence that has not ended yet vouches for no version either, so its addresses ask again.
    pub fn forget_fences(&mut self, cx: &mut Context) {
        self.fenced.clear();
        for fence in self.fences.values_mut() {
            let under_way =
                fence.under_way.iter_mut().filter_map(|(address, version)| version.take().map(|_| *address));
            for address in std::mem::take(&mut fence.waiting).into_keys().chain(under_way) {
                cx.queue.push(Key::Address(address), Priority::Urgent);
            }
        }
    }

    /// The assignment is gone.
    pub fn forget(&mut self, address: Address) {
        self.fenced.remove(&address);
    }

    pub fn reconcile(&mut self, cx: &mut Context, name: &str) -> Option<Call> {
        let fence = self.fences.entry(name.into()).or_default();
        if fence.node_done {
            let call = fence.cilium_node_write(cx, name);
            if call.is_none() {
                self.finish(cx, name);
                cx.queue.push(Key::Node(name.into()), Priority::Urgent);
            }
            return call;
        }
        fence.add_stale_labels(cx, name);
        for (address, version) in std::mem::take(&mut fence.waiting) {
            fence.under_way.insert(address, Some(version));
        }
        if !fence.under_way.is_empty() {
            return Some(fence.node_write(cx, name));
        }
        if fence.stale.is_empty() {
            self.fences.remove(name);
        }
        clean_up_after(cx, name)
    }

    /// Returns whether the call did what it was for.
    pub fn answered(&mut self, cx: &mut Context, name: &str, kind: Kind, failure: Option<&Failure>) -> bool {
        if kind == Kind::Node {
            match failure {
                Some(Failure::Refused(why)) => self.set_refusal(cx, name, Some(format!("{why:.500}"))),
                None | Some(Failure::NotFound) => self.set_refusal(cx, name, None),
                Some(_) => {}
            }
        }
        match (kind, failure) {
            (Kind::Node, None | Some(Failure::NotFound)) => {
                self.fences.entry(name.into()).or_default().node_done = true
            }
            // Being refused the CiliumNode must not stop failover.
            (Kind::CiliumNode, None | Some(Failure::NotFound | Failure::Refused(_))) => self.finish(cx, name),
            _ => return false,
        }
        true
    }

    fn set_refusal(&self, cx: &mut Context, name: &str, refusal: Option<String>) {
        let Some(info) = cx.cache.nodes.all.get_mut(name).filter(|info| info.fence_refusal != refusal) else { return };
        info.fence_refusal = refusal;
        let Some(fence) = self.fences.get(name) else { return };
        for &address in fence.under_way.keys().chain(fence.waiting.keys()) {
            cx.queue.push(Key::Address(address), Priority::Urgent);
        }
    }

    fn finish(&mut self, cx: &mut Context, name: &str) {
        let fence = self.fences.entry(name.into()).or_default();
        fence.node_done = false;
        for (address, version) in std::mem::take(&mut fence.under_way) {
            if let Some(version) = version.filter(|_| cx.cache.assignments.get(address).is_some()) {
                self.fenced.insert(address, version);
                cx.queue.push(Key::Address(address), Priority::Urgent);
            }
        }
    }
}

impl Fence {
    /// Adds the labels that have looked stale for long enough to the present write.
    fn add_stale_labels(&mut self, cx: &mut Context, name: &str) {
        let stale = if cx.leading { stale_labels(&cx.cache, name) } else { BTreeSet::new() };
        self.stale.retain(|address, _| stale.contains(address));
        for address in stale {
            let due = *self.stale.entry(address).or_insert(cx.now) + STALE_AFTER;
            if cx.now < due {
                cx.queue.push_at(Key::Node(name.into()), due);
            } else {
                self.stale.remove(&address);
                self.under_way.entry(address).or_default();
            }
        }
    }

    fn node_write(&self, cx: &mut Context, name: &str) -> Call {
        let mut annotations = annotation(cx);
        let Some(node) = cx.cache.nodes.get(name).and_then(|info| info.node.as_ref()) else {
            // The Node may exist although the watch has not delivered it.
            let labels = self.removal(&Labels::new());
            return Kind::Node.named(name).patch(json!({"metadata": {"labels": labels, "annotations": annotations}}));
        };
        let labelled = node.metadata.labels.keys().filter_map(|label| names::labelled_address(label));
        let remaining = labelled.filter(|address| !self.under_way.contains_key(address));
        annotations[names::ADDRESSES] = json!(names::address_list(remaining));
        let patch = json!({"metadata": {"labels": self.removal(&node.metadata.labels), "annotations": annotations}});
        Kind::Node.named(name).patch_at(node.version(), patch)
    }

    /// Absent if no policy can follow any of the addresses. Their labels are left to the paced repair of the CiliumNode,
    /// because a stream of writes here could make Cilium's agent exit.
    fn cilium_node_write(&self, cx: &mut Context, name: &str) -> Option<Call> {
        let is_followed =
            |address: &Address| cx.queue.first.contains(address) || cx.cache.policies.by_address.contains(address);
        let cilium_node = cx.cache.nodes.get(name)?.cilium_node.as_ref()?;
        if !self.under_way.keys().any(is_followed) {
            return None;
        }
        let labels = self.removal(&cilium_node.labels);
        // The annotation changes the version, which makes a repair fail that is still on its way.
        Some(Kind::CiliumNode.named(name).patch(json!({"metadata": {"labels": labels, "annotations": annotation(cx)}})))
    }

    /// The patch that removes the labels of the present write from an object that has `labels`.
    fn removal(&self, labels: &Labels) -> Map<String, Value> {
        let mut removal = Map::new();
        for &address in self.under_way.keys() {
            removal.insert(names::has_ip(address), Value::Null);
            if labels.get(names::KUBE_VIP_HAS_IP) == Some(&address.kube_vip_spelling()) {
                removal.insert(names::KUBE_VIP_HAS_IP.into(), Value::Null);
            }
        }
        removal
    }
}

/// The fence's annotation, with a value that no earlier fence has had.
fn annotation(cx: &mut Context) -> Value {
    let serial = cx.next_serial();
    json!({names::FENCE: format!("{}-{serial:x}", cx.calendar.unix_millis(cx.now))})
}

/// The addresses whose labels the Node carries although it is not their holder.
fn stale_labels(cache: &Cache, name: &str) -> BTreeSet<Address> {
    let Some(labels) = cache.nodes.get(name).map(|info| info.labels()) else { return BTreeSet::new() };
    let spec = |address: Address| cache.assignments.stored(address).map(|stored| &stored.spec);
    let mut labelled: BTreeSet<_> = labels.keys().filter_map(|label| names::labelled_address(label)).collect();
    // kube-vip's label is left alone unless it names our control-plane address, and Holdfast has taken that over.
    if let Some(address) = labels.get(names::KUBE_VIP_HAS_IP).and_then(|value| Address::from_kube_vip_spelling(value))
        && spec(address).is_some_and(|spec| spec.purpose.properties().carries_kube_vip_label && spec.holder.is_some())
    {
        labelled.insert(address);
    }
    labelled.retain(|address| {
        !spec(*address).is_some_and(|spec| spec.is_holder(name) && !spec.freed && !spec.settings.unlabelled)
    });
    labelled
}

/// Deletes the VipNode and then the Lease of a node that has left the cluster, and then forgets the node.
fn clean_up_after(cx: &mut Context, name: &str) -> Option<Call> {
    let info = cx.cache.nodes.get(name).filter(|info| info.node.is_none() && info.is_silent())?;
    if let Some(version) = &info.report_version {
        return cx.leading.then(|| Kind::Report.named(name).delete_at(version));
    }
    if let Some(version) = &info.lease_version {
        return cx.leading.then(|| Kind::Lease.named(names::agent_lease(name)).delete_at(version));
    }
    if info.cilium_node.is_none() {
        cx.cache.nodes.all.remove(name);
    }
    None
}
