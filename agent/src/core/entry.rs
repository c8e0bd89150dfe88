//! The one entry to the deciding code.

use holdfast_cluster::time::Time;

use super::node::LocalNode;
use crate::io::{Input, Output};

pub trait Core {
    fn handle(&mut self, now: Time, input: Input);

    /// Call this until it returns nothing, after every input and at every timeout.
    fn poll(&mut self, now: Time) -> Option<Output>;

    /// When to call [`LocalNode::handle_timeout`] and [`Self::poll`] again.
    fn poll_timeout(&self) -> Time;

    fn node(&mut self) -> &mut LocalNode;

    /// Whether an urgent API request is waiting, so that the remaining timers must let it pass.
    fn has_urgent_request(&self) -> bool {
        false
    }
}
