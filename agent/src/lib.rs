//! The Holdfast agent.
//!
//! [`ownership`], [`member`] and [`frame`] decide, and do no I/O. The rest carries their decisions out.

pub mod bgp;
mod cilium;
pub mod clean;
pub mod control_plane;
pub mod daemon;
mod firewall;
pub mod frame;
mod host;
mod journal;
mod kernel;
pub mod member;
pub mod ownership;
mod policy;
mod state;
pub mod wire;
