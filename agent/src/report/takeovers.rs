//! Reports a large takeover in one write of the VipNode, so that the operator can transfer all of
//! the labels at once.
//!
//! The addresses' own reports would keep the API server busy for seconds, so they wait until the
//! labels are here.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::label_transfer::TakenOver;
use holdfast_crds::report::LIMIT;
use holdfast_crds::{Address, names};

/// The list is written when it has not grown for this long.
const GATHER: Duration = Duration::from_millis(30);
/// The longest that the addresses' own reports wait after that.
const LONGEST_WAIT: Duration = Duration::from_millis(900);

#[derive(Default)]
pub struct Takeovers {
    /// Each address that this node has in its holder's place, with that holder and the plan's term.
    taken: BTreeMap<Address, (String, i64)>,
    /// When to write the list, if it is out of date.
    due: Option<Time>,
    /// The addresses whose own reports wait, and until when.
    waiting: BTreeSet<Address>,
    wait_ends: Time,
}

impl Takeovers {
    pub fn add(&mut self, address: Address, holder: &str, term: i64, now: Time) {
        self.taken.insert(address, (holder.into(), term));
        self.waiting.insert(address);
        self.due = Some(now + GATHER);
        self.wait_ends = now + LONGEST_WAIT;
    }

    /// Drops the address, unless this node still stands in for it. `term` is that of the plan, if
    /// it does.
    pub fn update(&mut self, address: Address, term: Option<i64>, is_confirmed: bool, now: Time) {
        if self.taken.get(&address).is_some_and(|(_, taken_in)| Some(*taken_in) != term) {
            self.taken.remove(&address);
            self.waiting.remove(&address);
            // An entry with an old term counts for nothing, so it can stay until the last has been
            // confirmed.
            if !is_confirmed || self.taken.is_empty() {
                self.due.get_or_insert(now);
            }
        }
    }

    pub fn holds_back(&self, address: Address) -> bool {
        self.waiting.contains(&address)
    }

    /// The new list, if it is due.
    pub fn poll_list(&mut self, now: Time) -> Option<Vec<TakenOver>> {
        self.due.take_if(|due| *due <= now)?;
        let mut by_holder = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (address, (holder, term)) in &self.taken {
            by_holder.entry(holder).or_default().insert(*address, *term);
        }
        Some(
            by_holder
                .into_iter()
                .map(|(from, terms)| TakenOver { from: from.clone(), terms })
                .take(LIMIT)
                .collect(),
        )
    }

    /// The addresses whose reports need wait no longer. `has_label` is asked about the Node's
    /// labels.
    pub fn poll_released(
        &mut self,
        has_label: impl Fn(&str) -> bool,
        now: Time,
    ) -> BTreeSet<Address> {
        let is_over = now >= self.wait_ends
            || self.waiting.iter().rev().all(|address| has_label(&names::has_ip(*address)));
        if is_over { std::mem::take(&mut self.waiting) } else { BTreeSet::new() }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.due.into_iter().chain((!self.waiting.is_empty()).then_some(self.wait_ends)).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_wait_for_the_labels_and_only_a_lost_address_rewrites_the_list() {
        let [a, b, c] = ["192.0.2.1", "192.0.2.2", "192.0.2.3"].map(|text| text.parse().unwrap());
        let listed = |takeovers: &mut Takeovers| {
            Some(takeovers.poll_list(GATHER)?.iter().map(|list| list.terms.len()).sum::<usize>())
        };
        let mut takeovers = Takeovers::default();
        for address in [a, b, c] {
            takeovers.add(address, "n1", 7, Time::ZERO);
        }
        assert_eq!((takeovers.poll_list(Time::ZERO), listed(&mut takeovers)), (None, Some(3)));
        assert!(
            takeovers.poll_released(|label| label != names::has_ip(a), GATHER).is_empty()
                && takeovers.holds_back(b)
        );
        assert_eq!(takeovers.poll_released(|_| false, LONGEST_WAIT).len(), 3);
        for (address, is_confirmed, expected) in
            [(a, true, None), (b, false, Some(1)), (c, true, Some(0))]
        {
            takeovers.update(address, None, is_confirmed, GATHER);
            assert_eq!(listed(&mut takeovers), expected);
        }
    }
}
