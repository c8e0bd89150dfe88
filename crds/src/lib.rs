//! The `holdfast.dev/v1alpha1` API: its kinds, the address type, and how labels are spelled.

pub mod address;
pub mod announce;
pub mod assignment;
pub mod bgp;
pub mod cilium;
pub mod condition;
pub mod connections;
pub mod dhcp;
pub mod drill;
pub mod egress;
pub mod finding;
pub mod guard;
pub mod history;
pub mod label_transfer;
pub mod names;
pub mod pool;
pub mod purpose;
pub mod range;
pub mod reach;
mod readiness;
mod reason;
pub mod report;
pub mod timing;
pub mod vlan;

pub use address::{Address, Family};
pub use announce::Announce;
pub use assignment::{
    Port, Protocol, Purpose, VipAssignment, VipAssignmentSpec, VipAssignmentStatus,
};
pub use bgp::{BgpPeer, BgpPeerSpec};
pub use condition::{Condition, Problem, Reason};
pub use pool::{VipPool, VipPoolSpec, VipPoolStatus};
pub use range::Range;
pub use report::{Link, Mac, VipNode, VipNodeSpec};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;

/// Every definition that `config/crds` holds.
pub fn definitions() -> Vec<CustomResourceDefinition> {
    let mut all = vec![VipPool::crd(), VipAssignment::crd(), VipNode::crd(), BgpPeer::crd()];
    for definition in &mut all {
        definition.metadata.annotations =
            Some([(names::VERSION.into(), env!("CARGO_PKG_VERSION").into())].into());
    }
    all
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
