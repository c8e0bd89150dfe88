//! The types that all of the agent's modules share.

pub mod action;
pub mod avoidance;
pub mod connections;
pub mod dhcp;
pub mod drill;
pub mod egress;
pub mod env;
pub mod failures;
#[cfg(test)]
pub mod fixture;
pub mod flow;
pub mod frame;
pub mod hint;
pub mod maps;
pub mod network;
pub mod peer_nodes;
pub mod plan;
pub mod reservation;
pub mod router;
pub mod settings;
pub mod tracking;
pub mod upnp;
