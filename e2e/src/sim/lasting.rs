//! While the faults stay the same, an address moves at most twice (promise 3), and is not Ready
//! for long unless a client is served (promise 7).

use std::collections::BTreeMap;

use holdfast_cluster::call::Kind;
use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use holdfast_crds::timing::AGENT_LEASE;

use super::checks::spares_the_wire;

use super::{Event, Fault, Sim};
use crate::lab::api::condition;
use crate::lab::wait::seconds;

const MOST_MOVES: usize = 2;
/// A change to the faults may go on moving addresses for this long.
const AFTERMATH: Time = seconds(5);
/// This limit is longer than a BGP hold timer, and than the Lease by which the operator misses an
/// agent.
const LONGEST_DARK: Time = AGENT_LEASE.saturating_add(seconds(5));

#[derive(Default)]
pub struct Lasting {
    /// The faults last changed at this time.
    changed: Option<Time>,
    /// The moves count from this time, because earlier ones may be due to earlier faults.
    counts_from: Time,
    moves: BTreeMap<Address, usize>,
    /// Each of these addresses has been Ready and unserved since this time.
    dark: BTreeMap<Address, Time>,
}

impl Lasting {
    pub fn is_dark(&self) -> bool {
        !self.dark.is_empty()
    }
}

impl Sim {
    pub(super) fn faults_have_changed(&mut self) {
        let counts_from = self.lasting.changed.map_or(self.now, |last| last + AFTERMATH);
        let dark = self.lasting.dark.keys().map(|address| (*address, self.now)).collect();
        self.lasting = Lasting { changed: Some(self.now), counts_from, dark, ..Lasting::default() };
    }

    pub(super) fn count_move(&mut self, address: Address) {
        if self.faults.is_empty() || self.now < self.lasting.counts_from {
            return;
        }
        let moves = self.lasting.moves.entry(address).or_default();
        *moves += 1;
        if *moves == MOST_MOVES + 1 {
            let what = format!("steady: {address} moves a third time under {:?}", self.in_force());
            self.break_promise(what);
        }
    }

    pub(super) fn probe(&mut self) {
        self.at(self.now + seconds(1), Event::Probe);
        // Holdfast cannot say what it knows without the API and the operator, and nothing obliges
        // it to find out that the router is down.
        let can_know =
            !self.faults.iter().any(|pair| spares_the_wire(pair.0) || pair.0 == Fault::RouterDeaf);
        let before = std::mem::take(&mut self.lasting.dark);
        if !can_know {
            return;
        }
        for address in Vec::from_iter(self.published().map(|(address, _)| address)) {
            let hop = self.first_hop(address);
            // With BGP, the service proxy of any node that advertises the address serves it.
            let serves = |node: usize| {
                self.shape.bgp || self.machines[node].addresses.contains_key(&address)
            };
            if hop.is_some_and(serves) {
                continue;
            }
            let assignment = self.store.get(&Kind::Assignment.named(address.name()));
            if !assignment.is_some_and(|stored| condition(stored, "Ready").starts_with("True")) {
                continue;
            }
            let since = before.get(&address).copied().unwrap_or(self.now);
            if self.now < since + LONGEST_DARK {
                self.lasting.dark.insert(address, since);
                continue;
            }
            let what = format!(
                "ready means served: {address} is Ready and dark under {:?}",
                self.in_force()
            );
            self.break_promise(what);
        }
    }
}
