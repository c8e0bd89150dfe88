//! For each kind of object, the next write that it needs.
//!
//! A reconciler compares what is with what should be, and returns at most one call. The reply
//! queues the object again, until a pass changes nothing. Each reconciler owns its state, and
//! losing that state in a restart only costs time.

pub mod assignment;
pub mod cilium_node;
pub mod context;
pub mod drill;
pub mod egress;
pub mod events;
pub mod node;
pub mod own_policy;
pub mod peer;
pub mod pool;
pub mod queue;
pub mod rebalance;
mod replication;
pub mod requests;
pub mod service;
pub mod triggers;
