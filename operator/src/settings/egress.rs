//! The operator's part of the selection of an address that pods leave with.

use std::collections::BTreeSet;

use holdfast_crds::egress::{MOST_TAGS, Selection};
use holdfast_crds::{Address, names};

use crate::cilium::{self, Traffic};
use crate::ipam::Facts;

/// Gives the selection its tag, and says who carries its traffic. `old_tag` is the one that the
/// address has had.
pub fn complete(
    Facts { cache, plans, .. }: Facts,
    address: Address,
    old_tag: u8,
    selection: &mut Selection,
) {
    let others = plans
        .selecting
        .iter()
        .filter(|other| **other != address && other.family() == address.family());
    let tags: Vec<_> = others
        .filter_map(|other| Some((*other, plans.get(*other)?.settings.egress.as_ref()?.tag)))
        .collect();
    // A node with an old plan would take a tag that is used again for the wrong address, so that is
    // made rare.
    let start = (names::stable_hash(&address.name()) % u64::from(MOST_TAGS)) as u8;
    let taken: BTreeSet<_> = tags.iter().map(|(_, tag)| *tag).collect();
    let is_ours =
        old_tag != 0 && !tags.iter().any(|(other, tag)| *tag == old_tag && *other < address);
    let mut unused = (0..MOST_TAGS)
        .map(|step| (start + step) % MOST_TAGS + 1)
        .filter(|tag| !taken.contains(tag));
    selection.tag = if is_ours { old_tag } else { unused.next().unwrap_or_default() };

    selection.by_cilium = cilium::carries(cache, Traffic::Egress(address));
}
