//! Takes labels off a Node: before an address moves away from it, and whenever it has one that it
//! should not.
//!
//! The write before a move is called a fence. A fence also changes an annotation, so that a label
//! write which the node's agent has already sent fails on the Node's version.

mod transfer;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind};
use holdfast_cluster::change::Object;
use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::Labels;
use holdfast_crds::label_transfer::LabelTransfer;
use holdfast_crds::{Address, VipAssignment, names};
use serde_json::{Map, Value, json};

pub use self::transfer::label_carrier;
use self::transfer::{Grant, Progress};
use super::context::Context;
use super::queue::{Key, Priority};
use crate::cache::Cache;

/// A label that looks stale may only be ahead of this replica's watch, and a live agent removes its
/// own.
pub const STALE_AFTER: Duration = Duration::from_secs(1);
/// Addresses are often freed many at a time, and nothing waits for any one of them.
const GATHER_FREED: Duration = Duration::from_millis(100);

/// The replica that does not lead gives the leader this long to hand labels over.
const LEADERS_TURN: Duration = Duration::from_millis(300);
/// After a takeover, the operator's own policy gets this long to reach every Cilium before a label
/// changes. Cilium acts on the first change at once, and on any other a second later.
const POLICYS_TURN: Duration = Duration::from_millis(250);

/// What a fence of an address shows, once it is done.
#[derive(Clone, PartialEq)]
enum Proof {
    /// The node has been written since the assignment had this version.
    Version(String),
    /// The heir has been written since the transfer with this id.
    LabelTransfer(String),
}

/// The changes to the labels of one node.
#[derive(Default)]
struct Fence {
    /// The addresses for the next write.
    waiting: BTreeMap<Address, Proof>,
    /// The addresses in the present write. A stale label proves nothing.
    under_way: BTreeMap<Address, Option<Proof>>,
    /// What other nodes may be given if the present write succeeds.
    offered: Vec<Grant>,
    /// What this node is to be given, and whether the first of that is on its way.
    granted: Vec<Grant>,
    is_granting: bool,
    /// Since when this replica could have handed the node's labels over.
    could_transfer: Option<Time>,
    /// Since when the next write has waited for a policy.
    awaits_policy: Option<Time>,
    /// The Node has been written, and the CiliumNode is next.
    node_done: bool,
    /// Since when each stale label has been seen.
    stale: BTreeMap<Address, Time>,
}

#[derive(Default)]
pub struct NodeReconciler {
    fences: BTreeMap<String, Fence>,
    /// The version that each assignment had when its holder was last fenced.
    fenced: BTreeMap<Address, String>,
    /// The id of each address's last transfer whose heir has been fenced since.
    revoked: BTreeMap<Address, String>,
}

impl NodeReconciler {
    /// Whether no node but `next` can have the label any more, by fences since this version of the
    /// assignment was written. If not, a fence is begun, and the address is queued when it is done
    /// or refused.
    pub fn fence(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        stored: &VipAssignment,
        next: Option<&String>,
    ) -> bool {
        let spec = &stored.spec;
        let version = stored.version();
        if !cx.safeguards.has(Safeguard::Fence) {
            return true;
        }
        let Some(holder) = label_carrier(spec) else { return true };
        let (node, proof) = if self.fenced.get(&spec.address).is_none_or(|fenced| fenced != version)
        {
            (holder.clone(), Proof::Version(version.into()))
        } else {
            // The cache has the Node as that fence has left it, or newer.
            let transfer = cache.nodes.get(holder).and_then(|info| info.transfer_of(spec.address));
            let is_in_way = |transfer: &&LabelTransfer| {
                Some(&transfer.heir) != next
                    && self.revoked.get(&spec.address) != Some(&transfer.id)
            };
            match transfer.filter(is_in_way) {
                Some(transfer) if cx.safeguards.has(Safeguard::FenceHeir) => {
                    (transfer.heir.clone(), Proof::LabelTransfer(transfer.id.clone()))
                }
                _ => return true,
            }
        };
        if self.ask(&node, spec.address, proof) {
            if spec.freed {
                cx.queue_after(Key::Node(node), GATHER_FREED);
            } else {
                let priority = if spec.purpose.properties().goes_first {
                    Priority::First
                } else {
                    Priority::Urgent
                };
                cx.queue.push(Key::Node(node), priority);
            }
        }
        false
    }

    /// Has the node's next write fence the address. Returns false if its present write does that
    /// already.
    fn ask(&mut self, node: &str, address: Address, proof: Proof) -> bool {
        let fence = self.fences.entry(node.into()).or_default();
        let is_new = fence.under_way.get(&address).and_then(Option::as_ref) != Some(&proof);
        if is_new {
            fence.waiting.insert(address, proof);
        }
        is_new
    }

    /// The node's records without the addresses that need none any more, if it is time to write
    /// that. Heirs that must lose a label first are fenced.
    fn thin_out(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        name: &str,
    ) -> Option<Vec<LabelTransfer>> {
        let info = cache.nodes.get(name)?;
        let has_finalizer = info
            .node
            .as_ref()?
            .metadata
            .finalizers
            .iter()
            .any(|finalizer| finalizer == names::HANDED_OVER);
        if info.transfers.is_empty() {
            return has_finalizer.then(Vec::new);
        }
        // The heirs' reports may be behind the Node, and nothing signals the end of the last
        // assignment's move.
        let mut transfers = info.transfers.clone();
        let may_revoke = cx.now >= info.transferred + STALE_AFTER / 2;
        cx.queue_after(Key::Node(name.into()), STALE_AFTER / 2);
        let mut frees_label = false;
        for transfer in &mut transfers {
            let mut needless = BTreeSet::new();
            for &address in &transfer.addresses {
                match transfer::progress(cache, name, transfer, address) {
                    Progress::Followed => {
                        needless.insert(address);
                    }
                    _ if self.revoked.get(&address) == Some(&transfer.id) => {
                        needless.insert(address);
                        frees_label = true;
                    }
                    Progress::Void
                        if may_revoke
                            && self.ask(
                                &transfer.heir,
                                address,
                                Proof::LabelTransfer(transfer.id.clone()),
                            ) =>
                    {
                        cx.queue.push(Key::Node(transfer.heir.clone()), Priority::Urgent);
                    }
                    Progress::Void | Progress::Pending => {}
                }
            }
            transfer.addresses.retain(|address| !needless.contains(address));
        }
        transfers.retain(|transfer| !transfer.addresses.is_empty());
        (frees_label || transfers.is_empty()).then_some(transfers)
    }

    /// The node's records as its next write should leave them, if they are to change. New ones take
    /// their labels along.
    fn next_records(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        name: &str,
        id: &str,
    ) -> Option<Vec<LabelTransfer>> {
        let thinned = if cx.leading { self.thin_out(cache, cx, name) } else { None };
        let fence = self.fences.entry(name.into()).or_default();
        let due = transfer::due(cache, cx, name, id);
        if due.is_empty() {
            fence.could_transfer = None;
            return thinned;
        }
        let turn = *fence.could_transfer.get_or_insert(cx.now) + LEADERS_TURN;
        if !cx.leading && cx.now < turn {
            cx.queue.push_at(Key::Node(name.into()), turn);
            return thinned;
        }
        let mut records = thinned.or_else(|| Some(cache.nodes.get(name)?.transfers.clone()))?;
        for (transfer, grant) in due {
            for address in &transfer.addresses {
                fence.under_way.entry(*address).or_default();
            }
            records.push(transfer);
            fence.offered.push(grant);
        }
        Some(records)
    }

    /// A restore of etcd brings old versions back, together with the labels that were removed after
    /// them. A fence that has not ended yet vouches for no version either, so its addresses ask
    /// again.
    pub fn forget_fences(&mut self, cx: &mut Context) {
        self.fenced.clear();
        self.revoked.clear();
        for fence in self.fences.values_mut() {
            fence.offered.clear();
            fence.granted.clear();
            let under_way = fence
                .under_way
                .iter_mut()
                .filter_map(|(address, version)| version.take().map(|_| *address));
            for address in std::mem::take(&mut fence.waiting).into_keys().chain(under_way) {
                cx.queue.push(Key::Address(address), Priority::Urgent);
            }
        }
    }

    /// Whether no change to the labels of the node is waiting or under way.
    pub fn is_done_with(&self, name: &str) -> bool {
        !self.fences.contains_key(name)
    }

    /// Forgets an assignment that is gone.
    pub fn forget(&mut self, address: Address) {
        self.fenced.remove(&address);
    }

    pub fn reconcile(&mut self, cache: &Cache, cx: &mut Context, name: &str) -> Option<Call> {
        let fence = self.fences.entry(name.into()).or_default();
        if fence.node_done {
            let call = fence.cilium_node_write(cache, cx, name);
            if call.is_none() {
                self.finish(cache, cx, name);
                cx.queue.push(Key::Node(name.into()), Priority::Urgent);
            }
            return call;
        }
        // A fence would void the grants, so they go first.
        fence.granted.retain(|grant| grant.write(cache).is_some());
        if let Some(call) = fence.granted.first().and_then(|grant| grant.write(cache)) {
            fence.is_granting = true;
            return Some(call);
        }
        if fence.waits_for_policy(cache, cx, name) {
            return None;
        }
        fence.add_stale_labels(cache, cx, name);
        let id = fence_id(cx);
        let records = self.next_records(cache, cx, name, &id);
        let fence = self.fences.entry(name.into()).or_default();
        for (address, proof) in std::mem::take(&mut fence.waiting) {
            fence.under_way.insert(address, Some(proof));
        }
        if !fence.under_way.is_empty() || records.is_some() {
            return Some(fence.node_write(cache, name, id, records));
        }
        if fence.could_transfer.is_some() {
            return None;
        }
        if fence.stale.is_empty() {
            self.fences.remove(name);
        }
        clean_up_after(cache, cx, name)
    }

    /// Returns whether the call did what it was for.
    pub fn answered(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        name: &str,
        kind: Kind,
        failure: Option<&Failure>,
    ) -> bool {
        let fence = self.fences.entry(name.into()).or_default();
        if std::mem::take(&mut fence.is_granting) {
            // The labels come with the assignments anyway, so only a conflict is worth another try.
            if failure != Some(&Failure::Conflict) && !fence.granted.is_empty() {
                fence.granted.remove(0);
            }
            return failure.is_none();
        }
        if failure.is_some() {
            fence.offered.clear();
        }
        for grant in std::mem::take(&mut fence.offered) {
            cx.queue.push(Key::Node(grant.heir.clone()), Priority::Urgent);
            self.fences.entry(grant.heir.clone()).or_default().granted.push(grant);
        }
        if kind == Kind::Node {
            match failure {
                Some(Failure::Refused(why)) => {
                    self.set_refusal(cache, cx, name, Some(format!("{why:.500}")))
                }
                None | Some(Failure::NotFound) => self.set_refusal(cache, cx, name, None),
                Some(_) => {}
            }
        }
        match (kind, failure) {
            (Kind::Node, None | Some(Failure::NotFound)) => {
                self.fences.entry(name.into()).or_default().node_done = true
            }
            // Being refused the CiliumNode must not stop failover.
            (Kind::CiliumNode, None | Some(Failure::NotFound | Failure::Refused(_))) => {
                self.finish(cache, cx, name)
            }
            _ => return false,
        }
        true
    }

    fn set_refusal(&self, cache: &Cache, cx: &mut Context, name: &str, refusal: Option<String>) {
        if cache.nodes.get(name).is_none() || !cx.health.set_fence_refusal(name, refusal) {
            return;
        }
        let Some(fence) = self.fences.get(name) else { return };
        cx.queue.push_all(
            Key::Address,
            fence.under_way.keys().chain(fence.waiting.keys()),
            Priority::Urgent,
        );
    }

    fn finish(&mut self, cache: &Cache, cx: &mut Context, name: &str) {
        let fence = self.fences.entry(name.into()).or_default();
        fence.node_done = false;
        for (address, proof) in std::mem::take(&mut fence.under_way) {
            match proof {
                Some(Proof::Version(version)) if cx.plans.get(address).is_some() => {
                    self.fenced.insert(address, version)
                }
                Some(Proof::LabelTransfer(id)) => self.revoked.insert(address, id),
                _ => continue,
            };
            cx.queue.push(Key::Address(address), Priority::Urgent);
        }
        if !self.revoked.is_empty() {
            let recording: Vec<_> =
                cache.nodes.all.iter().filter(|(_, info)| !info.transfers.is_empty()).collect();
            self.revoked.retain(|_, id| {
                recording
                    .iter()
                    .flat_map(|(_, info)| &info.transfers)
                    .any(|transfer| transfer.id == *id)
            });
            for (node, _) in recording.into_iter().filter(|(node, _)| *node != name) {
                cx.queue.push(Key::Node(node.clone()), Priority::Urgent);
            }
        }
    }
}

impl Fence {
    /// Whether the node is being taken over from, and a policy that names it must change first.
    fn waits_for_policy(&mut self, cache: &Cache, cx: &mut Context, name: &str) -> bool {
        let has_own_policy = |address: &Address| {
            cache.policies.own(*address).is_some()
                && cache.stored(*address).is_some_and(|stored| {
                    stored.spec.is_holder(name) && !stored.spec.standbys.is_empty()
                })
        };
        let has_stand_in = |address: &Address| {
            cache.stored(*address).is_some_and(|stored| stored.stand_in().is_some())
        };
        let mut reports = cache.nodes.all.values().flat_map(|info| &info.report);
        let has_failed = self.waiting.keys().any(has_stand_in)
            || reports.any(|report| report.taken_over.iter().any(|taken| taken.from == name));
        if !has_failed || !cache.policies.by_address.keys().any(has_own_policy) {
            self.awaits_policy = None;
            return false;
        }
        let end = *self.awaits_policy.get_or_insert(cx.now) + POLICYS_TURN;
        if cx.now < end {
            cx.queue.push_at(Key::Node(name.into()), end);
        }
        cx.now < end
    }

    /// Adds the labels that have looked stale for long enough to the present write.
    fn add_stale_labels(&mut self, cache: &Cache, cx: &mut Context, name: &str) {
        let stale = if cx.leading { stale_labels(cache, name) } else { BTreeSet::new() };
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

    fn node_write(
        &self,
        cache: &Cache,
        name: &str,
        id: String,
        records: Option<Vec<LabelTransfer>>,
    ) -> Call {
        let mut annotations = json!({names::FENCE: id});
        let Some(node) = cache.nodes.get(name).and_then(|info| info.node.as_ref()) else {
            // The Node may exist although the watch has not delivered it.
            let labels = self.removal(&Labels::new());
            return Kind::Node
                .named(name)
                .patch(json!({"metadata": {"labels": labels, "annotations": annotations}}));
        };
        let labelled =
            node.metadata.labels.keys().filter_map(|label| names::labelled_address(label));
        let remaining = labelled.filter(|address| !self.under_way.contains_key(address));
        annotations[names::ADDRESSES] = json!(names::address_list(remaining));
        let mut patch = json!({"metadata": {"labels": self.removal(&node.metadata.labels), "annotations": annotations}});
        if let Some(records) = records {
            transfer::record(node, &records, &mut patch["metadata"]);
        }
        Kind::Node.named(name).patch_at(node.version(), patch)
    }

    /// The write that fences the CiliumNode, if a policy can follow one of the addresses. Their
    /// labels are left to the paced repair of the CiliumNode, because a stream of writes here could
    /// make Cilium's agent exit.
    fn cilium_node_write(&self, cache: &Cache, cx: &mut Context, name: &str) -> Option<Call> {
        let is_followed = |address: &Address| {
            cx.queue.first.contains(address) || cache.policies.by_address.contains(address)
        };
        let cilium_node = cache.nodes.get(name)?.cilium_node.as_ref()?;
        if !self.under_way.keys().any(is_followed) {
            return None;
        }
        let labels = self.removal(&cilium_node.labels);
        // The annotation changes the version, which makes a repair fail that is still on its way.
        let annotations = json!({names::FENCE: fence_id(cx)});
        Some(
            Kind::CiliumNode
                .named(name)
                .patch(json!({"metadata": {"labels": labels, "annotations": annotations}})),
        )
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

/// A value for the fence's annotation that no earlier fence has had.
fn fence_id(cx: &mut Context) -> String {
    let serial = cx.next_serial();
    format!("{}-{serial:x}", cx.calendar.unix_millis(cx.now))
}

/// The addresses whose labels the Node carries although it is not their holder.
fn stale_labels(cache: &Cache, name: &str) -> BTreeSet<Address> {
    let Some(labels) = cache.nodes.get(name).map(|info| info.labels()) else {
        return BTreeSet::new();
    };
    let spec = |address: Address| cache.stored(address).map(|stored| &stored.spec);
    let mut labelled: BTreeSet<_> =
        labels.keys().filter_map(|label| names::labelled_address(label)).collect();
    // kube-vip's label is left alone unless it names our control-plane address, and Holdfast has
    // taken that over.
    if let Some(address) =
        labels.get(names::KUBE_VIP_HAS_IP).and_then(|value| Address::from_kube_vip_spelling(value))
        && spec(address).is_some_and(|spec| {
            spec.purpose.properties().carries_kube_vip_label && spec.holder.is_some()
        })
    {
        labelled.insert(address);
    }
    labelled.retain(|address| {
        let Some(spec) = spec(*address).filter(|spec| !spec.freed && !spec.settings.unlabelled)
        else {
            return true;
        };
        let transfer =
            spec.holder.as_ref().and_then(|holder| cache.nodes.get(holder)?.transfer_of(*address));
        !spec.is_holder(name) && transfer.is_none_or(|transfer| transfer.heir != name)
    });
    labelled
}

/// Deletes the VipNode and then the Lease of a node that has left the cluster.
fn clean_up_after(cache: &Cache, cx: &Context, name: &str) -> Option<Call> {
    let info = cache.nodes.get(name).filter(|info| cx.leading && info.has_left())?;
    if let Some(version) = &info.report_version {
        return Some(Kind::Report.named(name).delete_at(version));
    }
    Some(Kind::Lease.named(names::agent_lease(name)).delete_at(info.lease_version.as_ref()?))
}

#[cfg(test)]
mod tests;
