//! Which nodes may have an address, and which of them should. This module reads the cache and
//! changes nothing.

mod constraints;
mod decision;
mod incumbent;
pub mod reachability;
mod standbys;
mod unschedulable;

pub use self::constraints::{Constraints, EXCLUDE_LABEL, has_peering};
pub use self::decision::{Circumstances, Decision, decide};
pub use self::unschedulable::Unschedulable;

#[cfg(test)]
mod tests;
