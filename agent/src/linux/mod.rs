//! Everything that touches the machine. [`host`] drives a core with the rest.

mod alarm;
pub mod api_check;
mod avoidance;
mod bgp;
mod challenge;
mod cilium;
pub mod conntrack;
pub mod describe;
pub mod dhcp;
mod drill;
pub mod egress;
pub mod firewall;
pub mod host;
pub mod kernel;
pub mod local_checks;
pub mod locks;
mod netfilter;
mod sockets;
pub mod state;
pub mod sysctl;
pub mod tracker;
mod upnp;
pub mod wire;
