//! The DNS names that stand for addresses, what they last resolved to, and when to look again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::{Address, Family, Problem, Reason};

const BETWEEN_LOOKUPS: Duration = Duration::from_secs(3);
const MOST_AT_ONCE: usize = 8;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Lookup {
    /// The last address of each family that the name has had.
    pub addresses: BTreeMap<Family, Address>,
    /// Why the last lookup failed.
    pub error: Option<String>,
}

impl Lookup {
    /// Whether the first lookup is still on its way.
    pub fn is_pending(&self) -> bool {
        *self == Self::default()
    }

    pub fn problem(&self, name: &str) -> Option<Problem> {
        let error = self.error.as_ref()?;
        let cure = "correct the name, or mend the name servers of the operator's node";
        Some(Reason::LookupFailed.because(format!("{name} cannot be looked up ({error}): {cure}")))
    }
}

#[derive(Default)]
pub struct Lookups {
    all: BTreeMap<String, Lookup>,
    timers: Timers<String>,
    under_way: usize,
}

impl Lookups {
    pub fn all(&self) -> &BTreeMap<String, Lookup> {
        &self.all
    }

    /// Has the name looked up from now on. Returns whether its first lookup is still to end.
    pub fn follow(&mut self, name: &str, now: Time) -> bool {
        if !self.all.contains_key(name) {
            self.timers.set(name.into(), now);
        }
        self.all.entry(name.into()).or_default().is_pending()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        if self.under_way < MOST_AT_ONCE { self.timers.next() } else { None }
    }

    /// The next name to look up. Names that are no longer needed are forgotten.
    pub fn poll(&mut self, now: Time, is_needed: impl Fn(&str) -> bool) -> Option<String> {
        while self.under_way < MOST_AT_ONCE {
            let name = self.timers.pop_due(now)?;
            if is_needed(&name) {
                self.under_way += 1;
                return Some(name);
            }
            self.all.remove(&name);
        }
        None
    }

    /// Returns whether anything has changed. Of several records, the one that is in use stays. So
    /// does the address of a family that has none, because a resolver does not say if it has failed
    /// for only one family.
    pub fn record(
        &mut self,
        name: &str,
        result: Result<BTreeSet<Address>, String>,
        is_in_use: impl Fn(Address) -> bool,
        now: Time,
    ) -> bool {
        self.under_way = self.under_way.saturating_sub(1);
        self.timers.set(name.into(), now + BETWEEN_LOOKUPS);
        let lookup = self.all.entry(name.into()).or_default();
        let old = lookup.clone();
        lookup.error = result.as_ref().err().cloned();
        for family in Family::ALL {
            let found = result.iter().flatten().filter(|address| address.family() == family);
            let best = found.min_by_key(|address| {
                (old.addresses.get(&family) != Some(address), !is_in_use(**address))
            });
            lookup.addresses.extend(best.map(|address| (family, *address)));
        }
        *lookup != old
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_changes_only_when_the_name_has_another_and_no_longer_this_one() {
        let mut lookups = Lookups::default();
        assert!(lookups.follow("web", Time::ZERO));
        for (answer, expected) in [
            (Some("192.0.2.5 192.0.2.9 2001:db8::1"), "192.0.2.9 2001:db8::1"),
            (None, "192.0.2.9 2001:db8::1"),
            (Some("192.0.2.6"), "192.0.2.6 2001:db8::1"),
            (Some("192.0.2.5 192.0.2.6 192.0.2.9"), "192.0.2.6 2001:db8::1"),
        ] {
            let result =
                answer.map(|list| list.split(' ').map(|text| text.parse().unwrap()).collect());
            let is_in_use = |address: Address| address.to_string() == "192.0.2.9";
            lookups.record("web", result.ok_or("no answer".to_owned()), is_in_use, Time::ZERO);
            let found: Vec<_> =
                lookups.all["web"].addresses.values().map(Address::to_string).collect();
            assert_eq!(found.join(" "), expected);
            assert_eq!(lookups.all["web"].problem("web").is_some(), answer.is_none());
        }
        assert_eq!(lookups.poll(Time::ZERO, |_| true), None);
        assert_eq!(lookups.poll(BETWEEN_LOOKUPS, |_| false), None);
        assert!(lookups.all.is_empty());
    }
}
