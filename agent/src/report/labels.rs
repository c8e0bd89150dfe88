//! This node's list of addresses, in its Node's labels and annotation.
//!
//! A label is added only after a fresh read of its assignment has shown spec and status agreeing on
//! this node, and only if the operator has not fenced the Node since before that read. The operator
//! fences a Node before it names another holder, so a write that was decided too early fails
//! however late it arrives.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, parse};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::repeats::{Repeats, Write};
use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::Plain;
use holdfast_crds::label_transfer::LabelTransfer;
use holdfast_crds::{Address, names};
use serde_json::{Map, Value, json};

use crate::model::maps::SetOrRemove;

/// Every write of a Node wakes everything that watches Nodes, so changes are gathered.
const GATHER: Duration = Duration::from_millis(10);
const BETWEEN_WRITES: Duration = Duration::from_millis(200);
/// A write costs the API server more the more labels there are, so a full node waits longer between
/// two.
const PAUSE_PER_LABEL: Duration = Duration::from_millis(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// New Services' labels can wait longer still.
const NEW_PAUSE_PER_LABEL: Duration = Duration::from_millis(40);
const LONGEST_NEW_PAUSE: Duration = Duration::from_secs(10);

/// Identifies the Node and the last time that it was fenced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Fence(String);

/// An address that this node has, and is planned to have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    /// Spec and status name this node, as far as the watch has shown.
    pub agreed: bool,
    pub kube_vip: bool,
    /// The address has just been given to a Service, and has not moved here.
    pub is_new: bool,
    /// The address's label does not wait for the pause between two writes.
    pub urgent: bool,
    /// The kernel has the address, and a Cilium policy may use it.
    pub followed: bool,
}

#[derive(Default)]
pub struct Labeller {
    pub node: Option<Plain>,
    entries: BTreeMap<Address, Entry>,
    checked: BTreeMap<Address, Fence>,
    /// The addresses that Cilium must look for again, once they have their labels.
    unseen_by_cilium: BTreeSet<Address>,
    /// The next value of the annotation that makes Cilium look.
    restored: Option<String>,
    /// The last write succeeded, so `earliest` is only a pause and not a backoff.
    pausing: bool,
    /// Why the API server refuses the write that is needed.
    pub refusal: Option<String>,
    /// The addresses that other programs have put on this node's links. If kube-vip has taken one
    /// back, its label for that stays.
    pub foreign: BTreeSet<Address>,
    /// The write that is on its way.
    writing: Option<Write>,
    repeats: Repeats,
    earliest: Time,
    written: Time,
    pub due: Option<Time>,
}

impl Labeller {
    pub fn fence(&self) -> Fence {
        let mark = |node: &Plain| {
            format!("{} {:?}", node.metadata.uid, node.metadata.annotations.get(names::FENCE))
        };
        Fence(self.node.as_ref().map(mark).unwrap_or_default())
    }

    pub fn mark_dirty(&mut self, now: Time) {
        let due = self.earliest.max(now + GATHER);
        self.due = Some(self.due.map_or(due, |old| old.min(due)));
    }

    /// The API server has been away, so etcd may have been restored. That takes back what the reads
    /// have shown.
    pub fn forget_checks(&mut self) {
        self.checked.clear();
    }

    pub fn observe(&mut self, change: Change<Plain>, now: Time) {
        if matches!(change, Change::Listed(_)) {
            self.forget_checks();
        }
        let old = self.node.take();
        self.node = match change {
            Change::Listed(mut nodes) => nodes.pop(),
            Change::Applied(node) => old.filter(|old| node.is_older_than(old)).or(Some(node)),
            Change::Deleted(_) => None,
        };
        self.mark_dirty(now);
    }

    pub fn set(&mut self, address: Address, entry: Option<Entry>, now: Time) {
        if !entry.is_some_and(|entry| entry.agreed) {
            self.checked.remove(&address);
        }
        let old = self.entries.set(address, entry);
        match entry {
            None => {
                self.unseen_by_cilium.remove(&address);
            }
            Some(entry) if entry.followed && !old.is_some_and(|old| old.followed) => {
                self.prompt_cilium(address, now)
            }
            Some(_) => {}
        }
        if old != entry {
            self.mark_dirty(now);
        }
    }

    /// Whether the address lacks its label, and a read must come before that.
    pub fn needs_check(&self, address: Address) -> bool {
        self.entries.get(&address).is_some_and(|entry| entry.agreed && !entry.is_new)
            && self.checked.get(&address) != Some(&self.fence())
            && self
                .node
                .as_ref()
                .is_some_and(|node| !node.metadata.labels.contains_key(&names::has_ip(address)))
    }

    /// A request sent under `fence` has shown agreement on this node.
    pub fn pass(&mut self, address: Address, fence: Fence, now: Time) {
        let Some(&Entry { agreed: true, urgent, .. }) = self.entries.get(&address) else { return };
        self.checked.insert(address, fence);
        self.mark_dirty(now);
        if urgent && self.pausing {
            self.due = Some(now);
        }
    }

    /// The address may have been missing when Cilium last looked for it, while its label stayed.
    /// Cilium would then drop its traffic until the next change to a CiliumNode.
    pub fn prompt_cilium(&mut self, address: Address, now: Time) {
        self.unseen_by_cilium.insert(address);
        self.mark_dirty(now);
    }

    /// Returns the write to make, and the addresses whose assignments must be read first.
    pub fn write(
        &mut self,
        now: Time,
        calendar: Calendar,
        safeguards: Safeguards,
    ) -> (Option<Call>, Vec<Address>) {
        let fence = self.fence();
        let (Some(_), Some(node), false) =
            (self.due.take_if(|due| *due <= now), &self.node, self.writing.is_some())
        else {
            return (None, Vec::new());
        };
        let meta = &node.metadata;
        let present: BTreeSet<_> =
            meta.labels.keys().filter_map(|label| names::labelled_address(label)).collect();
        let mut wanted = BTreeSet::new();
        let mut unchecked = Vec::new();
        let trust_watch = !safeguards.has(Safeguard::CheckBeforeLabel);
        let mut transferred = BTreeSet::<Address>::new();
        if safeguards.has(Safeguard::HeedLabelTransfer) {
            for transfer in LabelTransfer::all_in(&meta.annotations) {
                transferred.extend(transfer.addresses);
            }
        }
        for (address, entry) in
            self.entries.iter().filter(|(address, _)| !transferred.contains(address))
        {
            if present.contains(address)
                || (entry.agreed && (trust_watch || self.checked.get(address) == Some(&fence)))
            {
                wanted.insert(*address);
            } else if entry.agreed {
                unchecked.push(*address);
            }
        }
        self.restored.take_if(|date| meta.annotations.get(names::RESTORED) == Some(date));
        if self.unseen_by_cilium.extract_if(.., |address| wanted.contains(address)).count() > 0 {
            self.restored = Some(calendar.micros(now));
        }
        let new_labels_due =
            self.written + LONGEST_NEW_PAUSE.min(NEW_PAUSE_PER_LABEL * present.len() as u32);
        let mut changes = wanted.symmetric_difference(&present).peekable();
        if now < new_labels_due
            && self.restored.is_none()
            && changes.peek().is_some()
            && changes.all(|address| self.entries.get(address).is_some_and(|entry| entry.is_new))
        {
            self.due = Some(new_labels_due);
            return (None, unchecked);
        }
        let mut labels: Map<_, _> =
            present.difference(&wanted).map(|gone| (names::has_ip(*gone), Value::Null)).collect();
        let missing = wanted
            .iter()
            .map(|address| names::has_ip(*address))
            .filter(|label| meta.labels.get(label).is_none_or(|value| value != "true"));
        labels.extend(missing.map(|label| (label, "true".into())));
        let theirs = meta.labels.get(names::KUBE_VIP_HAS_IP);
        match wanted
            .iter()
            .find(|address| self.entries[address].kube_vip)
            .map(|address| address.kube_vip_spelling())
        {
            Some(value) if theirs != Some(&value) => {
                labels.extend([(names::KUBE_VIP_HAS_IP.into(), value.into())])
            }
            None if present
                .difference(&wanted)
                .filter(|gone| !self.foreign.contains(gone))
                .any(|gone| theirs == Some(&gone.kube_vip_spelling())) =>
            {
                labels.insert(names::KUBE_VIP_HAS_IP.into(), Value::Null);
            }
            _ => {}
        }
        let mut annotations = Map::new();
        let list = names::address_list(wanted);
        if meta.annotations.get(names::ADDRESSES) != list.as_ref() {
            annotations.insert(names::ADDRESSES.into(), json!(list));
        }
        annotations.extend(self.restored.iter().map(|date| (names::RESTORED.into(), json!(date))));
        if labels.is_empty() && annotations.is_empty() {
            if unchecked.is_empty() {
                self.refusal = None;
            }
            return (None, unchecked);
        }
        let patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
        let call = Kind::Node.named(&meta.name).patch_at(&meta.resource_version, patch);
        // The same labels after a fence are those of another move.
        let write = Write::of(&call).map(|write| write.within(&fence));
        self.due = write.as_ref().and_then(|write| self.repeats.waits_until(write, now));
        if self.due.is_some() {
            return (None, unchecked);
        }
        self.writing = write;
        self.written = now;
        (Some(call), unchecked)
    }

    pub fn answered(&mut self, reply: Reply, now: Time) {
        if let Some(write) = self.writing.take().filter(|_| reply.is_ok()) {
            self.repeats.succeeded(write, now);
        }
        let reply = parse::<Plain>(reply);
        match &reply {
            Ok(_) => self.refusal = None,
            Err(Failure::Refused(why)) => self.refusal = Some(format!("{why:.500}")),
            Err(_) => {}
        }
        let labels = self.node.as_ref().map_or(0, |node| node.metadata.labels.len() as u32);
        let pause = (PAUSE_PER_LABEL * labels).clamp(BETWEEN_WRITES, LONGEST_PAUSE);
        self.earliest = now + reply.as_ref().err().map_or(pause, Failure::backoff);
        self.pausing = reply.is_ok();
        self.due = Some(self.earliest);
        if let (Ok(mut node), true) = (reply, self.node.is_some()) {
            node.trim();
            self.observe(Change::Applied(node), now);
        }
        if self.pausing && self.lacks_urgent_label() {
            self.due = Some(now);
        }
    }

    /// Whether an address that goes first has passed its check, and the Node does not have its
    /// label yet.
    fn lacks_urgent_label(&self) -> bool {
        let Some(node) = &self.node else { return false };
        let mut urgent = self
            .checked
            .keys()
            .filter(|address| self.entries.get(address).is_some_and(|entry| entry.urgent));
        urgent.any(|address| !node.metadata.labels.contains_key(&names::has_ip(*address)))
    }
}
