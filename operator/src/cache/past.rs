//! What has happened to a pool's free addresses. The pool's status keeps it for the next leader.

use std::collections::BTreeMap;

use holdfast_cluster::time::Time;
use holdfast_crds::pool::ForeignUse;
use holdfast_crds::{Address, VipPoolStatus};

use super::space::Space;

const MOST_FREED: usize = 1024;
/// A host that answers for every address, such as a router with proxy ARP, must not make Holdfast try them all.
const MOST_USED_ELSEWHERE: usize = 256;

#[derive(Default)]
pub struct PoolPast {
    /// The freed addresses, each with its place in the order of their release.
    freed: BTreeMap<Address, u64>,
    releases: u64,
    used_elsewhere: BTreeMap<Address, Sighting>,
}

/// Another host has answered for an address.
pub struct Sighting {
    pub entry: ForeignUse,
    /// The UID of the assignment whose claim it blocked, and when this replica first saw that.
    pub assignment: Option<String>,
    pub since: Time,
}

impl PoolPast {
    /// Takes in what the last leader wrote. The releases that this replica has seen for itself are newer.
    pub fn read_status(&mut self, status: &VipPoolStatus, now: Time) {
        let mut seen = self.freed_in_order();
        seen.retain(|address| !status.recently_freed.contains(address));
        self.freed.clear();
        for &address in status.recently_freed.iter().chain(&seen) {
            self.release(address);
        }
        let sighting = |entry: &ForeignUse| Sighting { entry: entry.clone(), assignment: None, since: now };
        self.used_elsewhere = status.used_elsewhere.iter().map(|entry| (entry.address, sighting(entry))).collect();
    }

    /// Forgets the addresses that the pool no longer lists, and puts the others into its status.
    pub fn write_status(&mut self, listed: &Space, status: &mut VipPoolStatus) {
        self.used_elsewhere.retain(|address, _| listed.contains(*address));
        self.freed.retain(|address, _| listed.contains(*address) && !self.used_elsewhere.contains_key(address));
        status.recently_freed = self.freed_in_order();
        status.used_elsewhere = self.used_elsewhere.values().map(|sighting| sighting.entry.clone()).collect();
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

    /// A node serves the address. Returns whether that changes anything.
    pub fn served(&mut self, address: Address) -> bool {
        let was_freed = self.freed.remove(&address).is_some();
        self.used_elsewhere.remove(&address).is_some() || was_freed
    }

    /// Returns whether that is news.
    pub fn sight(&mut self, sighting: Sighting) -> bool {
        let is_news = match self.used_elsewhere.get(&sighting.entry.address) {
            Some(known) => known.assignment != sighting.assignment,
            None => self.used_elsewhere.len() < MOST_USED_ELSEWHERE,
        };
        if is_news {
            self.used_elsewhere.insert(sighting.entry.address, sighting);
        }
        is_news
    }

    pub fn place_among_freed(&self, address: Address) -> Option<u64> {
        self.freed.get(&address).copied()
    }

    pub fn sighting(&self, address: Address) -> Option<&Sighting> {
        self.used_elsewhere.get(&address)
    }

    pub fn sightings(&self) -> impl Iterator<Item = &Sighting> {
        self.used_elsewhere.values()
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::{Family, Range};

    use super::*;

    fn address(number: usize) -> Address {
        Address::from_number(Family::IPv4, 0xc612_0000 + number as u128)
    }

    fn status(past: &mut PoolPast) -> VipPoolStatus {
        let mut status = VipPoolStatus::default();
        past.write_status(&Space::from_iter(["198.18.0.0/16".parse::<Range>().unwrap()]), &mut status);
        status
    }

    #[test]
    fn a_new_leader_puts_the_releases_that_only_it_has_seen_last() {
        let mut past = PoolPast::default();
        for number in [5, 9, 1, 0x1_0000] {
            past.release(address(number));
        }
        past.read_status(
            &VipPoolStatus { recently_freed: [7, 5].map(address).into(), ..Default::default() },
            Time::ZERO,
        );
        assert_eq!(status(&mut past).recently_freed, [7, 5, 9, 1].map(address));
    }

    #[test]
    fn both_lists_are_bounded() {
        let mut past = PoolPast::default();
        for number in 0..2000 {
            past.release(address(number));
            let entry = ForeignUse { address: address(number), mac: None, last_seen: String::new() };
            assert_eq!(past.sight(Sighting { entry, assignment: None, since: Time::ZERO }), number < 256);
        }
        let status = status(&mut past);
        assert_eq!((status.recently_freed.len(), status.recently_freed[0]), (1024, address(976)));
        assert_eq!(status.used_elsewhere.len(), 256);
    }
}
