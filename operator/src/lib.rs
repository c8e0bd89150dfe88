//! The Holdfast operator. The modules are public only for this project's plugin and tests, and may
//! change in any release.
//!
//! Each module uses only those above it in this list. Only the last three do I/O or read a clock.
//!
//! | Module | Job |
//! |---|---|
//! | [`dns`] | What DNS names have resolved to, and when to look again |
//! | [`cache`] | What the API server has, as checked values with indexes |
//! | [`plans`] | The spec that this replica intends for each address |
//! | [`node_health`] | Which nodes have failed, and when moves are held |
//! | [`cilium`] | What Cilium carries |
//! | [`dhcp`] | The first leases that agents have been asked for |
//! | [`ipam`] | Which addresses a Service gets, or why it gets none |
//! | [`settings`] | How an address is served |
//! | [`schedule`] | Which nodes may have an address, and which of them should |
//! | [`probe_ahead`] | The free addresses that nodes probe for |
//! | [`reconcile`] | For each kind of object, the next write that it needs |
//! | [`controller`] | Leader election, and joining the reconcilers to one work queue |
//! | [`replicas`] | How many replicas of the operator the cluster has room for |
//! | [`definitions`] | Brings the CRDs up to this release |
//! | [`daemon`] | Watches and calls |
//! | [`scaler`] | Keeps the operator's Deployment at that number |

pub mod cache;
pub mod cilium;
pub mod controller;
#[cfg(target_os = "linux")]
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod daemon;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod definitions;
pub mod dhcp;
pub mod dns;
pub mod ipam;
pub mod node_health;
pub mod plans;
pub mod probe_ahead;
pub mod reconcile;
pub mod replicas;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod scaler;
pub mod schedule;
pub mod settings;

#[cfg(test)]
mod fixture;
