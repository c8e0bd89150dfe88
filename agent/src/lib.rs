//! The Holdfast agent. Its modules are public only for this project's tests, and may change in any
//! release.
//!
//! docs/dev/architecture.md says what each module is for, and in which order they may use each
//! other.

pub mod avoidance;
pub mod bgp;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod clean;
pub mod connections;
pub mod control_plane;
pub mod core;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod daemon;
mod damping;
pub mod dataplane;
pub mod dhcp;
mod drill;
pub mod egress;
pub mod feature;
pub mod health;
pub mod host_check;
pub mod io;
pub mod layer2;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod linux;
pub mod liveness;
pub mod model;
pub mod ownership;
pub mod ping;
pub mod plans;
pub mod proxy_health;
pub mod reconnect;
pub mod report;
pub mod routed;
#[allow(clippy::disallowed_methods, clippy::disallowed_types)]
pub mod static_pod;
pub mod unprotected;
pub mod upnp;
