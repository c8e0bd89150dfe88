//! Sets of addresses, kept as ranges, so that a /64 costs no more than a /29.

use std::ops::RangeInclusive;

use holdfast_crds::range::Range;
use holdfast_crds::{Address, Family};
use rangemap::RangeInclusiveSet;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Space([RangeInclusiveSet<u128>; 2]);

impl Space {
    pub fn insert(&mut self, range: impl Into<Range>) {
        let range = range.into();
        self.0[range.family() as usize].insert(range.numbers());
    }

    pub fn remove(&mut self, range: impl Into<Range>) {
        let range = range.into();
        self.0[range.family() as usize].remove(range.numbers());
    }

    pub fn remove_family(&mut self, family: Family) {
        self.0[family as usize].clear();
    }

    pub fn contains(&self, address: Address) -> bool {
        self.0[address.family() as usize].contains(&address.number())
    }

    pub fn has(&self, family: Family) -> bool {
        !self.0[family as usize].is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range> {
        Family::ALL.into_iter().flat_map(|family| {
            self.0[family as usize].iter().map(move |numbers| Range::from_numbers(family, numbers))
        })
    }

    pub fn subtract(&mut self, other: &Space) {
        for range in self.common(other).ranges() {
            self.remove(range);
        }
    }

    pub fn common(&self, other: &Space) -> Space {
        // This takes time by the size of `self` alone, and `other` may be every address in use.
        let clip = |ours: &RangeInclusive<u128>, theirs: &RangeInclusive<u128>| {
            *ours.start().max(theirs.start())..=*ours.end().min(theirs.end())
        };
        Self([0, 1].map(|family| {
            let overlaps =
                |ours| other.0[family].overlapping(ours).map(move |theirs| clip(ours, theirs));
            self.0[family].iter().flat_map(overlaps).collect()
        }))
    }

    /// The addresses that are not in `taken`, from either end.
    pub fn free<'a>(
        &'a self,
        family: Family,
        taken: &'a Space,
        descending: bool,
    ) -> Box<dyn Iterator<Item = Address> + 'a> {
        let gaps = self.0[family as usize]
            .iter()
            .flat_map(move |range| taken.0[family as usize].gaps(range));
        let address = move |number| Address::from_number(family, number);
        if descending {
            Box::new(gaps.collect::<Vec<_>>().into_iter().flatten().rev().map(address))
        } else {
            Box::new(gaps.flatten().map(address))
        }
    }

    /// How many addresses there are, at most `u128::MAX`.
    pub fn count(&self, skip_zero_and_255: bool) -> u128 {
        // How many of the numbers below `end` end in 0 or 255.
        let edges_below = |end: u128| end.div_ceil(256) + end / 256;
        self.ranges().fold(0, |sum: u128, range| {
            let (first, last) = range.numbers().into_inner();
            let skipped = if skip_zero_and_255 && range.family() == Family::IPv4 {
                edges_below(last + 1) - edges_below(first)
            } else {
                0
            };
            sum.saturating_add((last - first).saturating_add(1) - skipped)
        })
    }
}

impl<R: Into<Range>> FromIterator<R> for Space {
    fn from_iter<I: IntoIterator<Item = R>>(ranges: I) -> Self {
        let mut space = Self::default();
        for range in ranges {
            space.insert(range);
        }
        space
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn space(entries: &[&str]) -> Space {
        entries.iter().map(|entry| entry.parse::<Range>().unwrap()).collect()
    }

    #[test]
    fn free_addresses_come_from_either_end_without_walking_the_range() {
        let pool = space(&["2001:db8::/64"]);
        let taken = space(&["2001:db8::-2001:db8::ffff", "2001:db8::ffff:ffff:ffff:ffff"]);
        let first =
            |descending| pool.free(Family::IPv6, &taken, descending).next().unwrap().to_string();
        assert_eq!([first(false), first(true)], ["2001:db8::1:0", "2001:db8::ffff:ffff:ffff:fffe"]);
    }

    #[test]
    fn counting_handles_skipped_ends_and_the_whole_space() {
        assert_eq!(space(&["198.18.0.0/23"]).count(true), 508);
        assert_eq!(space(&["198.18.0.255-198.18.1.1"]).count(true), 1);
        assert_eq!(space(&["::/0", "192.0.2.1"]).count(false), u128::MAX);
    }
}
