//! Joins the deciding modules into the two programs: the DaemonSet's [`Agent`] and the
//! [`StaticPod`].
//!
//! Each is a [`Core`], which takes [`Input`](crate::io::Input)s and the time, and gives
//! [`Output`](crate::io::Output)s. On a real node `linux::host` carries those out. In the
//! simulation a model of the kernel and the wire does.

mod agent;
mod api_front;
mod entry;
mod features;
mod memory;
mod node;
mod static_pod;
mod vip_node;

pub use self::agent::{Agent, ApiInput, Request};
pub use self::entry::Core;
pub use self::memory::{Heartbeat, Memory, Recalled, Save};
pub use self::node::LocalNode;
pub use self::static_pod::{Settings, StaticPod};
