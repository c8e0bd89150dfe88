//! Keeps Holdfast's labels on a CiliumNode equal to those on its Node.
//!
//! Cilium's policies match the CiliumNode. Cilium's agent writes that only when the Node differs
//! from its own last view, so it never repairs a label that it missed or that the operator removed.
//! The operator does, once Cilium has had time to. Cilium never reacts to such a write, so the two
//! cannot loop.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, parse};
use holdfast_cluster::change::is_older;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::{Meta, Plain};
use holdfast_crds::{Address, names};
use serde_json::{Map, Value, json};

use super::context::Context;
use super::queue::Key;
use crate::cache::Cache;

/// The time that Cilium has to copy a change by itself.
const CILIUMS_TURN: Duration = Duration::from_millis(250);
/// The replica that does not lead gives the leader this long as well.
const LEADERS_TURN: Duration = Duration::from_millis(500);
/// Cilium retries a conflicting write every half second, and exits after ten. This leaves room for
/// every other retry.
const BETWEEN_WRITES: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Repair {
    /// The last value of the annotation `holdfast.dev/restored` that was seen on the CiliumNode.
    /// Cilium's next write removes the annotation, but by then it has done its work.
    prompted: Option<String>,
    differs_since: Option<Time>,
    /// The CiliumNode's version when the Node was asked for, and the Node once it has been read.
    reading: Option<(String, Option<Meta>)>,
    next_write: Time,
}

#[derive(Default)]
pub struct CiliumNodeReconciler {
    repairs: BTreeMap<String, Repair>,
}

impl CiliumNodeReconciler {
    /// Notes that the cache has replaced or deleted the CiliumNode `old`.
    pub fn observe(&mut self, cache: &Cache, name: &str, old: Option<&Meta>) {
        if let Some(new) = cache.nodes.get(name).and_then(|info| info.cilium_node.as_ref()) {
            let repair = self.repairs.entry(name.into()).or_default();
            if let Some(value) = new.annotations.get(names::RESTORED) {
                repair.prompted = Some(value.clone());
            }
            // Cilium looks for the address when it sees its label arrive, and needs no other prompt.
            let is_new = |label: &String| old.is_some_and(|old| !old.labels.contains_key(label));
            if let Some(node) = cache.nodes.get(name).and_then(|info| info.node.as_ref())
                && new.labels.keys().any(is_new)
                && is_older(&node.metadata.resource_version, &new.resource_version)
            {
                repair.prompted = node.metadata.annotations.get(names::RESTORED).cloned();
            }
            if old.is_none_or(|old| old.labels != new.labels) {
                // Cilium is catching up, so it gets another turn.
                repair.differs_since = None;
            }
        } else {
            self.repairs.remove(name);
        }
    }

    /// A repair reads the Node afresh, and is conditional on the CiliumNode's version from before
    /// that read. A fence writes the Node first and the CiliumNode second, so a repair can never
    /// put back a label that a fence took off.
    pub fn reconcile(&mut self, cache: &Cache, cx: &mut Context, name: &str) -> Option<Call> {
        let repair = self.repairs.get_mut(name)?;
        let info = cache.nodes.get(name)?;
        let cilium_node = info.cilium_node.as_ref()?;
        let fresh = repair.reading.take().and_then(|(version, node)| Some((version, node?)));
        let no_node = Meta::default();
        let node = match (&fresh, &info.node) {
            (Some((_, node)), _) => node,
            (None, Some(node)) => &node.metadata,
            (None, None) => &no_node,
        };
        let Some(patch) = patch(cache, node, cilium_node, repair.prompted.as_ref()) else {
            repair.differs_since = None;
            if fresh.is_some() {
                // The watch on Nodes is behind, so look again in case it never delivers what was
                // just read.
                cx.queue_after(Key::CiliumNode(name.into()), BETWEEN_WRITES);
            }
            set_refusal(cache, cx, name, None);
            return None;
        };
        if let Some((version, _)) = fresh {
            repair.next_write = cx.now + BETWEEN_WRITES;
            return Some(Kind::CiliumNode.named(name).patch_at(&version, patch));
        }
        let patience = if cx.leading { CILIUMS_TURN } else { CILIUMS_TURN + LEADERS_TURN };
        let due = repair.next_write.max(*repair.differs_since.get_or_insert(cx.now) + patience);
        if cx.now < due {
            cx.queue.push_at(Key::CiliumNode(name.into()), due);
            return None;
        }
        repair.reading = Some((cilium_node.resource_version.clone(), None));
        Some(Kind::Node.named(name).get())
    }

    /// Takes the reply to a repair's read or write. Returns whether the repair can go on at once.
    pub fn answered(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        name: &str,
        read: bool,
        reply: Reply,
    ) -> bool {
        let node = match parse::<Plain>(reply) {
            Ok(node) if read => node.metadata,
            Err(Failure::NotFound) if read => Meta::default(),
            Err(Failure::Refused(why)) => {
                set_refusal(cache, cx, name, Some(why));
                return false;
            }
            _ => return false,
        };
        if let Some((_, fresh)) =
            self.repairs.get_mut(name).and_then(|repair| repair.reading.as_mut())
        {
            *fresh = Some(node);
        }
        true
    }
}

/// The patch that makes the CiliumNode agree with the Node, if it does not.
fn patch(
    cache: &Cache,
    node: &Meta,
    cilium_node: &Meta,
    prompted: Option<&String>,
) -> Option<Value> {
    let is_ours = |label: &str, value: &str| {
        let named = if label == names::KUBE_VIP_HAS_IP {
            Address::from_kube_vip_spelling(value)
        } else {
            None
        };
        let stored = named.and_then(|address| cache.stored(address));
        label.starts_with(names::HAS_IP_PREFIX)
            || stored.is_some_and(|stored| stored.spec.purpose.properties().carries_kube_vip_label)
    };
    let mut labels = Map::new();
    for (label, value) in node.labels.iter().chain(&cilium_node.labels) {
        if node.labels.get(label) != cilium_node.labels.get(label) && is_ours(label, value) {
            labels.insert(label.clone(), json!(node.labels.get(label)));
        }
    }
    let mut annotations = Map::new();
    let mut held = node.labels.keys().filter_map(|label| names::labelled_address(label));
    if let Some(value) =
        node.annotations.get(names::RESTORED).filter(|value| Some(*value) != prompted)
        && held.any(|address| cache.policies.by_address.contains(&address))
    {
        annotations.insert(names::RESTORED.into(), json!(value));
    }
    let is_followed = |label: &String| {
        names::labelled_address(label)
            .is_some_and(|address| cache.policies.by_address.contains(&address))
    };
    if labels.iter().any(|(label, value)| !value.is_null() && is_followed(label)) {
        annotations.insert(names::REPAIRED.into(), json!(node.resource_version));
    }
    let needed = !labels.is_empty() || !annotations.is_empty();
    needed.then(|| json!({"metadata": {"labels": labels, "annotations": annotations}}))
}

fn set_refusal(cache: &Cache, cx: &mut Context, name: &str, refusal: Option<String>) {
    if cache.nodes.get(name).is_some() && cx.refusals.set_node(name, refusal) {
        cx.wake_followed_addresses(cache, name);
    }
}
