//! Keeping Holdfast's labels on a CiliumNode equal to those on its Node.
//!
//! Cilium's policies match the CiliumNode. Its agent writes that only when the Node differs from its own last view, so
//! it never repairs a label that it missed or that the operator removed. The operator does, once Cilium has had time
//! to. Cilium never reacts to such a write, so the two cannot loop.

use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, parse};
use holdfast_cluster::change::Object;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::{Meta, Plain};
use holdfast_crds::{Address, Purpose, names};
use serde_json::{Map, Value, json};

use super::Planner;
use super::queue::{Key, Priority};

/// The time that Cilium has to copy a change by itself.
const CILIUMS_TURN: Duration = Duration::from_millis(250);
/// The replica that does not lead gives the leader this long as well.
const LEADERS_TURN: Duration = Duration::from_millis(500);
/// Cilium retries a conflicting write every half second, and exits after ten. This leaves room for every other retry.
const BETWEEN_WRITES: Duration = Duration::from_secs(1);

/// A node's CiliumNode, and how far its repair has come.
#[derive(Default)]
pub struct CiliumNode {
    pub metadata: Meta,
    /// The last value of the annotation `holdfast.dev/restored` that was seen on it. Cilium's next write removes the
    /// annotation, but by then it has done its work.
    prompted: Option<String>,
    differs_since: Option<Time>,
    /// The CiliumNode's version when the Node was asked for, and the Node once it has been read.
    reading: Option<(String, Option<Meta>)>,
    next_write: Time,
    /// Why the API refuses the repair.
    pub refusal: Option<String>,
}

impl CiliumNode {
    pub fn observe(&mut self, metadata: Meta) {
        if let Some(value) = metadata.annotations.get(names::RESTORED) {
            self.prompted = Some(value.clone());
        }
        if metadata.labels != self.metadata.labels {
            // Cilium is catching up, so it gets another turn.
            self.differs_since = None;
        }
        self.metadata = metadata;
    }
}

impl Planner {
    /// The patch that makes the CiliumNode agree with `node`, if it does not.
    fn repair(&self, cilium: &CiliumNode, node: &Meta) -> Option<Value> {
        let is_ours = |label: &str, value: &str| {
            let kube_vip = Address::from_kube_vip_spelling(value).filter(|_| label == names::KUBE_VIP_HAS_IP);
            let stored = kube_vip.and_then(|address| self.book.stored(address));
            label.starts_with(names::HAS_IP_PREFIX)
                || stored.is_some_and(|stored| stored.spec.purpose == Purpose::ControlPlane)
        };
        let mut labels = Map::new();
        for (label, value) in node.labels.iter().chain(&cilium.metadata.labels) {
            if node.labels.get(label) != cilium.metadata.labels.get(label) && is_ours(label, value) {
                labels.insert(label.clone(), json!(node.labels.get(label)));
            }
        }
        let mut annotations = Map::new();
        if let Some(value) =
            node.annotations.get(names::RESTORED).filter(|value| Some(*value) != cilium.prompted.as_ref())
        {
            let held = node.labels.keys().filter_map(|label| names::labelled_address(label));
            if held.into_iter().any(|address| self.policies_by_address.get(&address).len() > 0) {
                annotations.insert(names::RESTORED.into(), json!(value));
            }
        }
        let needed = !labels.is_empty() || !annotations.is_empty();
        needed.then(|| json!({"metadata": {"labels": labels, "annotations": annotations}}))
    }

    /// The repair reads the Node afresh, and is conditional on the CiliumNode's version from before that read. A fence
    /// writes the Node first and the CiliumNode second, so a repair can never put back a label that a fence took off.
    pub(super) fn review_cilium_node(&mut self, name: &str) -> Option<Call> {
        let reading = self.fleet.members.get_mut(name)?.cilium.as_mut()?.reading.take();
        let member = self.fleet.get(name)?;
        let (cilium, no_node) = (member.cilium.as_ref()?, Meta::default());
        let fresh = reading.and_then(|(version, node)| Some((version, node?)));
        let watched = member.node.as_ref().map_or(&no_node, |node| &node.metadata);
        let patch = self.repair(cilium, fresh.as_ref().map_or(watched, |(_, node)| node));
        let cilium = self.fleet.members.get_mut(name)?.cilium.as_mut()?;
        match (patch, fresh) {
            (None, fresh) => {
                cilium.differs_since = None;
                if fresh.is_some() {
                    // The watch on Nodes is behind, and may yet bring a change that Cilium misses.
                    self.queue.push_at(Key::CiliumNode(name.into()), self.now + BETWEEN_WRITES);
                }
                self.set_refusal(name, None);
                None
            }
            (Some(patch), Some((version, _))) => {
                cilium.next_write = self.now + BETWEEN_WRITES;
                Some(Kind::CiliumNode.named(name).patch_at(&version, patch))
            }
            (Some(_), None) => {
                let patience = if self.leading { CILIUMS_TURN } else { CILIUMS_TURN + LEADERS_TURN };
                let due = cilium.next_write.max(*cilium.differs_since.get_or_insert(self.now) + patience);
                if self.now < due {
                    self.queue.push_at(Key::CiliumNode(name.into()), due);
                    return None;
                }
                cilium.reading = Some((cilium.metadata.resource_version.clone(), None));
                Some(Kind::Node.named(name).get())
            }
        }
    }

    /// Takes the reply to a repair's read or write. Returns whether the repair can go on at once.
    pub(super) fn repair_answered(&mut self, name: &str, read: bool, reply: Reply) -> bool {
        let object = match parse::<Plain>(reply) {
            Err(Failure::NotFound) if read => Plain::default(),
            Err(Failure::Refused(why)) => {
                self.set_refusal(name, Some(why));
                return false;
            }
            Err(_) => return false,
            Ok(mut object) => {
                object.trim();
                object
            }
        };
        let Some(cilium) = self.fleet.members.get_mut(name).and_then(|member| member.cilium.as_mut()) else {
            return false;
        };
        if let Some((_, node)) = cilium.reading.as_mut().filter(|_| read) {
            *node = Some(object.metadata);
        }
        read
    }

    fn set_refusal(&mut self, name: &str, refusal: Option<String>) {
        let Some(cilium) = self.fleet.members.get_mut(name).and_then(|member| member.cilium.as_mut()) else { return };
        if cilium.refusal != refusal {
            cilium.refusal = refusal;
            self.wake_followed(name);
        }
    }

    /// Has the conditions looked at of the node's addresses that a policy uses.
    pub(super) fn wake_followed(&mut self, name: &str) {
        for address in self.policies_by_address.keys() {
            if self.book.get(*address).is_some_and(|entry| entry.spec.is_holder(name)) {
                self.queue.push(Key::Address(*address), Priority::Normal);
            }
        }
    }
}
