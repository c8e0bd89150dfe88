//! The traffic that leaves with an address, from a pool's entry or from a Service's annotations.
//!
//! A mistake never narrows a selection, because the traffic that it left out would leave with a
//! node's address. The selection stays as it was, or is widened to whatever may have been meant.

mod entry;
mod reading;
mod service;

pub use self::entry::{node_selector, of_entry};
pub use self::service::{KUBE_VIP_ANNOTATIONS, OWN_ANNOTATIONS, of_service};
