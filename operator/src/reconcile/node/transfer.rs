//! Passes a failed node's labels to its stand-ins ahead of the assignments.
//! `holdfast_crds::label_transfer` says why that is safe.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::call::{Call, Kind};
use holdfast_cluster::change::Object;

use holdfast_cluster::view::Node;
use holdfast_crds::label_transfer::LabelTransfer;
use holdfast_crds::{Address, VipAssignmentSpec, names};
use serde_json::{Map, Value, json};

use crate::cache::Cache;
use crate::reconcile::context::Context;
use crate::schedule::Constraints;

/// The only node that may have the address's label, unless that node has handed it over.
pub fn label_carrier(spec: &VipAssignmentSpec) -> Option<&String> {
    if spec.unfenced.is_some() || spec.settings.unlabelled {
        spec.unfenced.as_ref()
    } else {
        spec.holder.as_ref()
    }
}

/// Identifies the Node and the last time that it was fenced.
fn mark(node: &Node) -> (String, Option<String>) {
    (node.metadata.uid.clone(), node.metadata.annotations.get(names::FENCE).cloned())
}

/// Labels that an heir is to get. A grant is void once the heir has been fenced, however late its
/// write arrives.
pub struct Grant {
    pub heir: String,
    mark: (String, Option<String>),
    addresses: BTreeSet<Address>,
}

impl Grant {
    pub fn write(&self, cache: &Cache) -> Option<Call> {
        let node =
            cache.nodes.get(&self.heir)?.node.as_ref().filter(|node| mark(node) == self.mark)?;
        let labels: Map<_, _> =
            self.addresses.iter().map(|address| (names::has_ip(*address), "true".into())).collect();
        let present =
            node.metadata.labels.keys().filter_map(|label| names::labelled_address(label));
        let list = names::address_list(
            present.chain(self.addresses.iter().copied()).collect::<BTreeSet<_>>(),
        );
        let patch =
            json!({"metadata": {"labels": labels, "annotations": {names::ADDRESSES: list}}});
        Some(Kind::Node.named(&self.heir).patch_at(node.version(), patch))
    }
}

/// The transfers that the node's stand-ins have asked for, each with its grant. `id` must be new.
pub fn due(cache: &Cache, cx: &Context, name: &str, id: &str) -> Vec<(LabelTransfer, Grant)> {
    let Some(info) = cache.nodes.get(name).filter(|info| info.report.is_some()) else {
        return Vec::new();
    };
    // A Node that is being deleted takes no finalizer.
    let Some(node) = info.node.as_ref().filter(|node| node.metadata.deletion_timestamp.is_none())
    else {
        return Vec::new();
    };
    let mut due = Vec::new();
    let mut given = BTreeSet::new();
    for (heir, heirs_info) in cache.nodes.registered() {
        let lists = heirs_info
            .report
            .iter()
            .flat_map(|report| &report.taken_over)
            .filter(|taken| taken.from == name);
        let may_pass = |(address, term): &(&Address, &i64)| {
            let Some(stored) = cache.stored(**address) else { return false };
            let spec = &stored.spec;
            node.metadata.labels.contains_key(&names::has_ip(**address))
                && info.transfer_of(**address).is_none()
                && (spec.term, stored.agreed_holder()) == (**term, Some(name))
                && label_carrier(spec) == spec.holder.as_ref()
                && spec.standbys.iter().any(|standby| standby == heir)
                && !stored.may_be_followed()
                && !cache.policies.by_address.contains(address)
                && Constraints::of(cache, &cx.plans, &cx.health, spec, cx.now)
                    .is_some_and(|constraints| constraints.check_planned(heir).is_none())
        };
        let passed = lists
            .flat_map(|taken| &taken.terms)
            .filter(may_pass)
            .filter(|(address, _)| given.insert(**address));
        let passed: BTreeMap<_, _> = passed.map(|(address, term)| (*address, *term)).collect();
        if let (Some(&term), Some(heirs_node)) = (passed.values().max(), &heirs_info.node) {
            let addresses: BTreeSet<_> = passed.into_keys().collect();
            let transfer = LabelTransfer {
                id: format!("{id}-{}", due.len()),
                heir: heir.into(),
                term,
                addresses: addresses.clone(),
            };
            due.push((transfer, Grant { heir: heir.into(), mark: mark(heirs_node), addresses }));
        }
    }
    due
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    /// The heir has the address, and the assignment is still to follow.
    Pending,
    /// The assignment names the heir.
    Followed,
    /// The heir must lose the label before the record goes.
    Void,
}

/// What has become of one address of a transfer from the node `name`.
pub fn progress(cache: &Cache, name: &str, transfer: &LabelTransfer, address: Address) -> Progress {
    let Some(stored) = cache.stored(address).filter(|stored| !stored.spec.freed) else {
        return Progress::Void;
    };
    let spec = &stored.spec;
    let heir = &transfer.heir;
    let still_has_it = cache
        .nodes
        .get(heir)
        .is_some_and(|info| !info.is_silent() && info.has_taken(name, address))
        || stored.stand_in().is_some_and(|report| report.node == *heir);
    if spec.term > transfer.term && label_carrier(spec) == Some(heir) {
        Progress::Followed
    } else if spec.term <= transfer.term
        && spec.is_holder(name)
        && spec.standbys.contains(heir)
        && still_has_it
    {
        Progress::Pending
    } else {
        Progress::Void
    }
}

/// Makes a patch of the Node's metadata leave exactly these records.
pub fn record(node: &Node, transfers: &[LabelTransfer], metadata: &mut Value) {
    let mut finalizers = node.metadata.finalizers.clone();
    finalizers.retain(|finalizer| finalizer != names::HANDED_OVER);
    finalizers.extend((!transfers.is_empty()).then(|| names::HANDED_OVER.into()));
    metadata["annotations"][names::HANDED_OVER] =
        json!((!transfers.is_empty()).then(|| json!(transfers).to_string()));
    metadata["finalizers"] = json!(finalizers);
}
