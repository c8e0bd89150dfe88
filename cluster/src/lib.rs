//! What the Holdfast programs share about talking to Kubernetes. The modules are public only for
//! this project's other crates and tests, and may change in any release.
//!
//! [`call`], [`change`], [`event`], [`fair`], [`metric`], [`pace`], [`read`], [`safeguard`],
//! [`time`] and [`view`] are plain data, for the code that decides. [`client`], [`clock`], [`monitor`],
//! [`program`], [`resolve`] and [`watch`] do the I/O. The plugin is also built for macOS and
//! Windows, which get neither [`clock`] nor [`program`].

pub mod call;
pub mod change;
pub mod cilium;
pub mod client;
#[cfg(target_os = "linux")]
pub mod clock;
mod dial;
pub mod drill;
pub mod event;
pub mod fair;
pub mod metric;
pub mod monitor;
pub mod networks;
pub mod pace;
#[cfg(target_os = "linux")]
pub mod program;
pub mod read;
pub mod repeats;
pub mod resolve;
pub mod safeguard;
pub mod selector;
mod throttle;
pub mod time;
pub mod view;
pub mod watch;

pub use dial::API_NAME;
