//! The Holdfast operator. Its modules are public only for this project's plugin and tests, and may change in any release.
//!
//! Each module uses only those above it in this list. Only the last two do I/O or read a clock.
//!
//! | Module | Job |
//! |---|---|
//! | [`cache`] | What the API server has, as checked values with indexes |
//! | [`ipam`] | Which addresses a Service gets, or why it gets none |
//! | [`schedule`] | Which nodes may have an address, and which of them should |
//! | [`reconcile`] | For each kind of object, the next write that it needs |
//! | [`controller`] | Leader election, and joining the reconcilers to one work queue |
//! | [`replicas`] | How many replicas of the operator the cluster has room for |
//! | [`daemon`] | Watches and calls |
//! | [`scaler`] | Keeps the operator's Deployment at that number |

pub mod cache;
pub mod controller;
pub mod daemon;
pub mod ipam;
pub mod reconcile;
pub mod replicas;
pub mod scaler;
pub mod schedule;

#[cfg(test)]
mod fixture;
