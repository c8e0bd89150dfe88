//! The DNS names that stand for addresses, what they last resolved to, and when to look again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::fair::FairQueue;
use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::{Address, Family, Problem, Reason};

const BETWEEN_LOOKUPS: Duration = Duration::from_secs(3);
/// A name server that does not answer holds a lookup for ten seconds, so no tenant may have them all.
const MOST_FOR_TENANT: usize = 8;
const MOST_AT_ONCE: usize = 128;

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
    /// The names that are due, each in the queue of every tenant that uses it. A first lookup comes
    /// before repeated ones.
    turns: FairQueue<(bool, Time, String)>,
    due: BTreeSet<String>,
    /// The names that are being looked up, each with the tenant in whose turn that is.
    under_way: BTreeMap<String, String>,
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
        self.timers.next()
    }

    /// The next name to look up. A name that no tenant uses any more is forgotten.
    pub fn poll<'a>(&mut self, now: Time, users: impl Fn(&str) -> Vec<&'a str>) -> Option<String> {
        while let Some(name) = self.timers.pop_due(now) {
            let is_repeat = self.all.get(&name).is_some_and(|lookup| !lookup.is_pending());
            let tenants = users(&name);
            if tenants.is_empty() {
                self.all.remove(&name);
                continue;
            }
            for tenant in tenants {
                self.turns.insert(tenant, (is_repeat, now, name.clone()));
            }
            self.due.insert(name);
        }
        while self.under_way.len() < MOST_AT_ONCE {
            let (tenant, (.., name)) = self.turns.pop_if(|tenant, _| {
                self.under_way.values().filter(|other| *other == tenant).count() < MOST_FOR_TENANT
            })?;
            if !self.due.remove(&name) {
                continue;
            }
            if users(&name).is_empty() {
                self.all.remove(&name);
            } else {
                self.under_way.insert(name.clone(), tenant);
                return Some(name);
            }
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
        self.under_way.remove(name);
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
        assert_eq!(lookups.poll(Time::ZERO, |_| vec!["shop"]), None);
        assert_eq!(lookups.poll(BETWEEN_LOOKUPS, |_| Vec::new()), None);
        assert!(lookups.all.is_empty());
    }

    #[test]
    fn names_that_never_resolve_hold_up_only_their_own_tenant() {
        let mut lookups = Lookups::default();
        let users = |name: &str| match name {
            "own" => vec!["quiet"],
            "wanted-by-both" => vec!["noisy", "quiet"],
            _ => vec!["noisy"],
        };
        for number in 0..1000 {
            lookups.follow(&format!("dead{number}"), Time::ZERO);
        }
        let begun = std::iter::from_fn(|| lookups.poll(Time::ZERO, users)).count();
        assert_eq!(begun, MOST_FOR_TENANT);
        for name in ["own", "wanted-by-both"] {
            lookups.follow(name, Time::ZERO);
            for now in [Time::ZERO, BETWEEN_LOOKUPS] {
                assert_eq!(lookups.poll(now, users).as_deref(), Some(name));
                assert_eq!(lookups.poll(now, users), None);
                lookups.record(name, Ok(BTreeSet::new()), |_| false, now);
            }
        }
        // The names of deleted Services leave the queue without a lookup.
        lookups.record("dead0", Err("no answer".into()), |_| false, BETWEEN_LOOKUPS);
        assert_eq!(lookups.poll(BETWEEN_LOOKUPS, |_| Vec::new()), None);
        assert!(lookups.turns.is_empty() && lookups.all.len() <= MOST_FOR_TENANT + 2);
    }
}
