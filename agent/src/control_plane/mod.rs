//! The control plane's address: which process on a node serves it, and which API servers get its
//! connections.
//!
//! A static pod serves the address until the DaemonSet's agent has it in its plan. The two take
//! turns through [`locks`]: [`handover`] is the agent's side and [`pod_turn`] is the static pod's.

pub mod backends;
pub mod handover;
pub mod locks;
pub mod pod_turn;
#[cfg(test)]
mod tests;
