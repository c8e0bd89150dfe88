//! Holdfast's proving ground: a [`lab`] of real Kubernetes parts in network namespaces, a
//! [`sim`]ulation in virtual time, and the [`bench`](mod@bench)mark, [`soak`] test and [`demo`]
//! that use them. The [`suite`] runs all of the project's tests.

pub mod bench;
pub mod demo;
pub mod kubeadm;
pub mod lab;
pub mod sim;
pub mod soak;
pub mod suite;
