//! Passing many labels from a failed node to its stand-ins with a fixed number of writes.
//!
//! A label on the holder's Node is the right to have it: any move removes the label before it names
//! another holder. So the operator may exchange labels that are present for a [`LabelTransfer`], in
//! one conditional write of that Node. While the record is there, the old holder's agent does not
//! add those labels, and no third node gets one before the heir has been fenced. A finalizer keeps
//! the Node, and with it the record. The assignments follow one by one, and then the record is
//! erased.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Address, names};

/// An entry of the Node's annotation `holdfast.dev/handed-over`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LabelTransfer {
    /// No other entry has ever had it.
    pub id: String,
    /// The node that may have the labels.
    pub heir: String,
    /// The highest term of the addresses' plans. One with a higher term is from after the transfer.
    pub term: i64,
    pub addresses: BTreeSet<Address>,
}

impl LabelTransfer {
    /// The entries in a Node's annotations.
    pub fn all_in(annotations: &BTreeMap<String, String>) -> Vec<Self> {
        annotations
            .get(names::HANDED_OVER)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }
}

/// Addresses that a standby has taken from one silent holder, while a witness answered.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct TakenOver {
    /// The holder.
    pub from: String,
    /// Each address, with the term of its plan.
    #[schemars(with = "BTreeMap<String, i64>")]
    pub terms: BTreeMap<Address, i64>,
}
