//! The Holdfast operator. Its modules are public only for this project's plugin and tests, and may change in any release.
//!
//! Each module uses only those above it in this list. Only [`daemon`] does I/O or reads a clock.
//!
//! | Module | Job |
//! |---|---|
//! | [`cache`] | What the API server has, as checked values with indexes |
//! | [`ipam`] | Which addresses a Service gets, or why it gets none |
//! | [`schedule`] | Which nodes may have an address, and which of them should |
//! | [`reconcile`] | For each kind of object, the next write that it needs |
//! | [`controller`] | Leader election, and joining the reconcilers to one work queue |
//! | [`daemon`] | Watches and calls |

pub mod cache;
pub mod controller;
pub mod daemon;
pub mod ipam;
pub mod reconcile;
pub mod schedule;

#[cfg(test)]
mod fixture;
