//! After a takeover of the control plane's address, every living node checks its connections to it
//! (promise 9).

use std::collections::BTreeMap;
use std::net::IpAddr;

use holdfast_agent::io::Input;
use holdfast_agent::model::hint::Hint;
use holdfast_cluster::time::Time;
use holdfast_crds::Address;

use super::wire::ips;
use super::{CONTROL_PLANE, Fault, Lan, Sim};
use crate::lab::wait::millis;

/// A node that has just checked waits for half a second before it does so again.
const AT_ONCE: Time = millis(700);

/// Each of these nodes must check its connections by this time.
#[derive(Default)]
pub struct Unchecked(BTreeMap<usize, Time>);

impl Unchecked {
    pub fn note_check(&mut self, node: usize) {
        self.0.remove(&node);
    }

    pub fn excuse_all(&mut self) {
        self.0.clear();
    }
}

impl Sim {
    pub(super) fn send_hint(&mut self, from: usize, to: IpAddr, hint: Hint) {
        let lan = Lan::of(to);
        if let Some(node) = (0..self.shape.nodes).find(|node| ips(*node, lan).contains(&to))
            && self.can_speak(from, lan)
            && self.can_hear(Some(from), node, lan)
            && !self.has(Fault::EchoDropped(node))
        {
            let delay = self.micros(400..900);
            self.give(node, delay, Input::Hint(hint));
        }
    }

    /// A node has claimed an address, in a cluster that was in order until its holder failed.
    pub(super) fn expect_checks(&mut self, address: Address) {
        if CONTROL_PLANE.parse() != Ok(address) || self.shape.bgp {
            return;
        }
        for node in 0..self.shape.nodes {
            if self.is_running(node) && !self.on_wire_for(node).is_zero() {
                self.unchecked.0.insert(node, self.now + AT_ONCE);
            }
        }
    }

    pub(super) fn check_reconnection(&mut self) {
        if let Some((node, _)) = self.unchecked.0.iter().find(|(_, due)| **due < self.now) {
            self.break_promise(format!("dead node: n{node} has not checked its API connections"));
        }
    }
}
