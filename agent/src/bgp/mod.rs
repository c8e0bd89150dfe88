//! An announce-only BGP speaker, with BFD. The speaker installs no route that it receives.
//! `linux::bgp` has its sockets.

pub mod bfd;
mod message;
pub mod peer;
pub mod session;
pub mod table;
