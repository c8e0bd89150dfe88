//! Control-plane and egress addresses leave a node before its Services' addresses do.
//!
//! Egress traffic is dropped until the new holder has the label, but a Service is served as soon as
//! a standby has its address. Hundreds of Services' writes would only keep the API server from the
//! few that matter.
//!
//! In a planned move the control plane's address goes before egress addresses too. Its new holder
//! loses its own connections to the API, and Cilium exits if it is copying a label at that moment.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_crds::{Address, Reason, VipAssignmentSpec, names};

use super::notes::Notes;
use crate::cache::Cache;
use crate::cache::index::Index;
use crate::reconcile::context::Context;
use crate::reconcile::queue::{Key, Priority};

/// The longest that a Service's move waits. The label is still right within two seconds.
const LONGEST_WAIT: Duration = Duration::from_millis(700);

/// A node that addresses are leaving.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Departure {
    node: String,
    /// A standby has taken over from the node, so its other addresses are about to be reported too.
    failed: bool,
    /// Only the control plane's addresses are waited for.
    is_urgent: bool,
}

#[derive(Default)]
pub struct Precedence {
    held_back: Index<Departure, Address>,
}

impl Precedence {
    /// Whether the address must wait before it leaves its holder. `why` is the reason for its move,
    /// if it has to move.
    pub fn holds_back(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        spec: &VipAssignmentSpec,
        why: Option<Reason>,
        notes: &mut BTreeMap<Address, Notes>,
    ) -> bool {
        let purpose = spec.purpose.properties();
        let failed = why == Some(Reason::StandIn);
        let is_first = purpose.goes_first && (failed || purpose.health_gated);
        let may_wait = why.is_some() && !is_first;
        let departure = spec.holder.as_ref().map(|node| Departure {
            node: node.clone(),
            failed,
            is_urgent: purpose.goes_first,
        });
        let departure = departure
            .filter(|departure| may_wait && departure.has_urgent_address(cache, cx, notes));
        let since = &mut notes.entry(spec.address).or_default().held_back_since;
        let Some(departure) = departure else {
            *since = None;
            return false;
        };
        let end = *since.get_or_insert(cx.now) + LONGEST_WAIT;
        if cx.now < end {
            cx.queue.push_at(Key::Address(spec.address), end);
            self.held_back.set(&departure, spec.address, true);
        }
        cx.now < end
    }

    /// Queues the addresses that have nothing to wait for any more.
    pub fn release(&mut self, cache: &Cache, cx: &mut Context, notes: &BTreeMap<Address, Notes>) {
        let clear: Vec<_> = self
            .held_back
            .keys()
            .filter(|departure| !departure.has_urgent_address(cache, cx, notes))
            .cloned()
            .collect();
        for departure in clear {
            for address in self.held_back.remove(&departure) {
                cx.queue.push(Key::Address(address), Priority::Urgent);
            }
        }
    }
}

impl Departure {
    /// Whether an address that goes first is on its way from the node to another, and does not have
    /// its label there yet.
    fn has_urgent_address(
        &self,
        cache: &Cache,
        cx: &Context,
        notes: &BTreeMap<Address, Notes>,
    ) -> bool {
        cx.queue.first.iter().filter_map(|address| cache.stored(*address)).any(|stored| {
            let spec = &stored.spec;
            if spec.freed || (self.is_urgent && !spec.purpose.properties().health_gated) {
                return false;
            }
            if spec.is_holder(&self.node) {
                return (self.failed && !spec.standbys.is_empty())
                    || spec.successor.is_some()
                    || notes.get(&spec.address).is_some_and(|notes| notes.pending_move.is_some());
            }
            let new_holder = spec.holder.as_ref().and_then(|holder| cache.nodes.get(holder));
            cx.plans
                .last_move(spec.address)
                .is_some_and(|(from, at)| *from == self.node && cx.now < *at + LONGEST_WAIT)
                && new_holder
                    .is_some_and(|info| !info.labels().contains_key(&names::has_ip(spec.address)))
        })
    }
}
