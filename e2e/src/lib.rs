//! Holdfast's proving ground: a [`lab`] of real Kubernetes parts in network namespaces, a
//! [`sim`]ulation in virtual time, and the [`bench`](mod@bench)mark, [`soak`] test and [`demo`] that use them.

pub mod api;
pub mod bench;
pub mod cilium;
pub mod demo;
pub mod frames;
pub mod kubeadm;
pub mod lab;
pub mod net;
mod pki;
pub mod pods;
pub mod processes;
pub mod routers;
pub mod sandbox;
pub mod sim;
pub mod soak;
pub mod tools;
pub mod traffic;
pub mod wait;
