//! Holdfast's proving ground: a [`lab`] of real Kubernetes parts in network namespaces.

pub mod api;
pub mod frames;
pub mod lab;
pub mod net;
mod pki;
pub mod pods;
pub mod processes;
pub mod sandbox;
pub mod tools;
pub mod traffic;
pub mod wait;
