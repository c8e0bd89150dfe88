//! What the Holdfast programs share about talking to Kubernetes.
//!
//! [`call`], [`view`], [`change`], [`event`] and [`time`] are plain data, for the code that decides.
//! [`client`], [`watch`] and [`program`] do the I/O.

pub mod call;
pub mod change;
pub mod client;
mod dial;
pub mod event;
pub mod monitor;
pub mod program;
pub mod safeguard;
pub mod time;
pub mod view;
pub mod watch;

pub use dial::API_NAME;
