//! What has happened to a pool's free addresses. The pool's status keeps it for the next leader.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use holdfast_cluster::fair::tenant_of;
use holdfast_cluster::time::Time;
use holdfast_crds::pool::{ForeignUse, FormerOwner};
use holdfast_crds::{Address, Family, VipPoolStatus};

use crate::cache::pools::{Pool, Pools};
use crate::cache::space::Space;

const MOST_FREED: usize = 1024;
const MOST_FORMER_OWNERS: usize = 1024;
/// A host that answers for every address, such as a router with proxy ARP, must not make Holdfast
/// try them all.
const MOST_USED_ELSEWHERE: usize = 256;

/// The histories, by the names of their pools.
#[derive(Default)]
pub struct Histories(BTreeMap<String, PoolHistory>);

impl Histories {
    pub fn of(&self, pool: &Pool) -> &PoolHistory {
        static NONE: PoolHistory = PoolHistory {
            freed: BTreeMap::new(),
            releases: 0,
            former_owners: Vec::new(),
            used_elsewhere: BTreeMap::new(),
        };
        self.0.get(pool.name()).unwrap_or(&NONE)
    }

    pub fn of_mut(&mut self, pool: &Pool) -> &mut PoolHistory {
        self.0.entry(pool.name().into()).or_default()
    }

    /// Reads the history of each new pool from its status, and forgets deleted pools.
    pub fn follow(&mut self, pools: &Pools, now: Time) {
        self.0.retain(|name, _| pools.get(name).is_some());
        for pool in &pools.all {
            if !self.0.contains_key(pool.name()) {
                self.of_mut(pool).read_status(&pool.object.status.clone().unwrap_or_default(), now);
            }
        }
    }

    /// The Service has got the address, so neither has a past that matters.
    pub fn forget_owners(&mut self, service: &str, address: Address) {
        for history in self.0.values_mut() {
            history.former_owners.retain(|former| {
                former.address != address && !is_entry_of(former, service, address.family())
            });
        }
    }

    /// How many of the pool's addresses Services can still get.
    pub fn free_in(&self, pool: &Pool, taken: &Space) -> u128 {
        pool.free(taken, self.of(pool).used_elsewhere.keys().copied())
    }
}

#[derive(Default)]
pub struct PoolHistory {
    /// The freed addresses, each with its place in the order of their release.
    freed: BTreeMap<Address, u64>,
    releases: u64,
    /// The oldest comes first.
    former_owners: Vec<FormerOwner>,
    used_elsewhere: BTreeMap<Address, AddressConflict>,
}

/// Another host has answered for an address.
pub struct AddressConflict {
    pub entry: ForeignUse,
    /// The UID of the assignment whose claim it blocked, and when this replica first saw that.
    pub assignment: Option<String>,
    pub since: Time,
}

impl PoolHistory {
    /// Takes in what the last leader wrote. The releases that this replica has seen for itself are
    /// newer.
    pub fn read_status(&mut self, status: &VipPoolStatus, now: Time) {
        let mut seen = self.freed_in_order();
        seen.retain(|address| !status.recently_freed.contains(address));
        self.freed.clear();
        for &address in status.recently_freed.iter().chain(&seen) {
            self.release(address);
        }
        self.former_owners.clone_from(&status.former_owners);
        let conflict = |entry: &ForeignUse| AddressConflict {
            entry: entry.clone(),
            assignment: None,
            since: now,
        };
        self.used_elsewhere =
            status.used_elsewhere.iter().map(|entry| (entry.address, conflict(entry))).collect();
    }

    /// Forgets the addresses that the pool no longer lists, and puts the others into its status.
    pub fn write_status(&mut self, listed: &Space, status: &mut VipPoolStatus) {
        self.used_elsewhere.retain(|address, _| listed.contains(*address));
        self.freed.retain(|address, _| {
            listed.contains(*address) && !self.used_elsewhere.contains_key(address)
        });
        self.former_owners.retain(|former| listed.contains(former.address));
        status.former_owners.clone_from(&self.former_owners);
        status.recently_freed = self.freed_in_order();
        status.used_elsewhere =
            self.used_elsewhere.values().map(|conflict| conflict.entry.clone()).collect();
    }

    fn freed_in_order(&self) -> Vec<Address> {
        let mut addresses: Vec<_> = self.freed.keys().copied().collect();
        addresses.sort_by_key(|address| self.freed[address]);
        addresses
    }

    pub fn release(&mut self, address: Address) {
        self.releases += 1;
        self.freed.insert(address, self.releases);
        if self.freed.len() > MOST_FREED
            && let Some((&oldest, _)) = self.freed.iter().min_by_key(|(_, place)| **place)
        {
            self.freed.remove(&oldest);
        }
    }

    /// The Service is gone. A full list loses the oldest entry of the namespace that has the most.
    pub fn remember_owner(&mut self, service: &str, address: Address) {
        self.former_owners.retain(|former| !is_entry_of(former, service, address.family()));
        self.former_owners.push(FormerOwner { service: service.into(), address });
        if self.former_owners.len() > MOST_FORMER_OWNERS {
            // For each namespace, how many entries it has and the place of its oldest.
            let mut tenants = BTreeMap::new();
            for (place, former) in self.former_owners.iter().enumerate() {
                tenants.entry(tenant_of(&former.service)).or_insert((0, Reverse(place))).0 += 1;
            }
            if let Some((_, Reverse(oldest))) = tenants.into_values().max() {
                self.former_owners.remove(oldest);
            }
        }
    }

    pub fn former_address(&self, service: &str, family: Family) -> Option<Address> {
        Some(self.former_owners.iter().find(|former| is_entry_of(former, service, family))?.address)
    }

    pub fn former_owners(&self, address: Address) -> impl Iterator<Item = &String> {
        let entries = self.former_owners.iter().filter(move |former| former.address == address);
        entries.map(|former| &former.service)
    }

    /// A node serves the address. Returns whether that changes anything.
    pub fn served(&mut self, address: Address) -> bool {
        let was_freed = self.freed.remove(&address).is_some();
        self.used_elsewhere.remove(&address).is_some() || was_freed
    }

    /// Returns whether that is news.
    pub fn note_conflict(&mut self, conflict: AddressConflict) -> bool {
        let is_news = match self.used_elsewhere.get(&conflict.entry.address) {
            Some(known) => known.assignment != conflict.assignment,
            None => self.used_elsewhere.len() < MOST_USED_ELSEWHERE,
        };
        if is_news {
            self.used_elsewhere.insert(conflict.entry.address, conflict);
        }
        is_news
    }

    pub fn place_among_freed(&self, address: Address) -> Option<u64> {
        self.freed.get(&address).copied()
    }

    pub fn conflict(&self, address: Address) -> Option<&AddressConflict> {
        self.used_elsewhere.get(&address)
    }

    pub fn conflicts(&self) -> impl Iterator<Item = &AddressConflict> {
        self.used_elsewhere.values()
    }
}

fn is_entry_of(former: &FormerOwner, service: &str, family: Family) -> bool {
    former.address.family() == family && former.service == service
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Range;

    use super::*;

    fn address(number: usize) -> Address {
        Address::from_number(Family::IPv4, 0xc612_0000 + number as u128)
    }

    fn status(history: &mut PoolHistory) -> VipPoolStatus {
        let mut status = VipPoolStatus::default();
        history.write_status(
            &Space::from_iter(["198.18.0.0/16".parse::<Range>().unwrap()]),
            &mut status,
        );
        status
    }

    #[test]
    fn a_new_leader_puts_the_releases_that_only_it_has_seen_last() {
        let mut history = PoolHistory::default();
        for number in [5, 9, 1, 0x1_0000] {
            history.release(address(number));
        }
        history.read_status(
            &VipPoolStatus { recently_freed: [7, 5].map(address).into(), ..Default::default() },
            Time::ZERO,
        );
        assert_eq!(status(&mut history).recently_freed, [7, 5, 9, 1].map(address));
    }

    #[test]
    fn a_namespace_that_deletes_many_services_makes_the_pool_forget_only_its_own() {
        let mut history = PoolHistory::default();
        history.remember_owner("quiet/web", address(0));
        for number in 1..2000 {
            history.remember_owner(&format!("noisy/s{number}"), address(number));
        }
        let mut next_leaders = PoolHistory::default();
        next_leaders.read_status(&status(&mut history), Time::ZERO);
        let remembered = ["quiet/web", "noisy/s976", "noisy/s977"]
            .map(|service| next_leaders.former_address(service, Family::IPv4));
        assert_eq!(remembered, [Some(address(0)), None, Some(address(977))]);
    }

    #[test]
    fn both_lists_are_bounded() {
        let mut history = PoolHistory::default();
        for number in 0..2000 {
            history.release(address(number));
            let entry =
                ForeignUse { address: address(number), mac: None, last_seen: String::new() };
            assert_eq!(
                history.note_conflict(AddressConflict {
                    entry,
                    assignment: None,
                    since: Time::ZERO
                }),
                number < 256
            );
        }
        let status = status(&mut history);
        assert_eq!((status.recently_freed.len(), status.recently_freed[0]), (1024, address(976)));
        assert_eq!(status.used_elsewhere.len(), 256);
    }
}
