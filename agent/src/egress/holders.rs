//! Which node has each address, by what the nodes say of themselves. The plan counts only while
//! none of them does.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::egress::PORT_RANGES;
use holdfast_crds::{Address, VipAssignmentSpec};

use super::message::Claim;

pub const BETWEEN_QUESTIONS: Duration = Duration::from_secs(1);
/// A claim outlasts the loss of one question or answer.
const CLAIM_LIFETIME: Duration = Duration::from_millis(2500);
/// A node that has never answered is reported after this long, and one that has after more than a
/// restart may take.
const FIRST_ANSWER: Duration = Duration::from_secs(3);
const NEXT_ANSWER: Duration = Duration::from_secs(15);

#[derive(Clone, Copy)]
struct Heard {
    claim: Claim,
    at: Time,
}

/// The node to which an address's new connections go.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    pub node: String,
    pub port_range: u8,
}

#[derive(Default)]
struct Knowledge {
    claims: BTreeMap<String, Heard>,
    choice: Option<Choice>,
    /// The plan's term when a claim last bore the choice out, and until when that claim counts.
    term: i64,
    confirmed_until: Time,
}

#[derive(Default)]
pub struct Holders {
    addresses: BTreeMap<Address, Knowledge>,
    /// When each node that is being asked counts as unreachable.
    deadlines: BTreeMap<String, Time>,
}

impl Holders {
    pub fn forget(&mut self, address: Address) {
        self.addresses.remove(&address);
    }

    /// Takes a node's claim. Returns whether the ways may have changed.
    pub fn hear(&mut self, node: &str, claim: Claim, spec: &VipAssignmentSpec, now: Time) -> bool {
        if usize::from(claim.port_range) >= PORT_RANGES.len() {
            return false;
        }
        let claims = &mut self.addresses.entry(spec.address).or_default().claims;
        let old = claims.insert(node.into(), Heard { claim, at: now });
        self.choose(spec, now) || old.is_none_or(|old| old.claim.port_range != claim.port_range)
    }

    /// Chooses the holder again. Returns whether the ways may have changed.
    pub fn choose(&mut self, spec: &VipAssignmentSpec, now: Time) -> bool {
        let known = self.addresses.entry(spec.address).or_default();
        let expired =
            known.claims.extract_if(.., |_, heard| heard.at + CLAIM_LIFETIME <= now).count();
        // A holder that is cut off from the address's link does not know that. The node that came
        // last has announced last.
        // For a routed address, the routers send the replies to the node with the highest term.
        let held = known.claims.iter().filter_map(|(node, heard)| {
            Some((
                Duration::from_millis(heard.claim.held_for?)
                    .saturating_add(now.saturating_sub(heard.at)),
                node,
                heard,
            ))
        });
        let new = if let Some((_, node, heard)) =
            held.min_by_key(|(age, _, heard)| (Reverse(heard.claim.route_term), *age))
        {
            // A node that the plan has replaced may go on speaking for a while.
            if spec.is_holder(node) || known.choice.as_ref().is_none_or(|old| old.node != *node) {
                known.term = spec.term;
            }
            known.confirmed_until = heard.at + CLAIM_LIFETIME;
            Some(Choice { node: node.clone(), port_range: heard.claim.port_range })
        } else if known.choice.is_none()
            || (known.term != spec.term && known.confirmed_until <= now)
        {
            known.term = spec.term;
            spec.holder.clone().map(|node| Choice { node, port_range: planned_range(spec) })
        } else {
            // In a planned move the old holder goes on serving until the new one has announced the
            // address.
            return expired > 0;
        };
        std::mem::replace(&mut known.choice, new) != known.choice || expired > 0
    }

    pub fn choice(&self, address: Address) -> Option<&Choice> {
        self.addresses.get(&address)?.choice.as_ref()
    }

    /// The former holder that serves each range of ports. With replication the holder has all
    /// connections.
    pub fn draining<'a>(&'a self, spec: &'a VipAssignmentSpec) -> BTreeMap<u8, &'a str> {
        let Some(Knowledge { claims, choice: Some(choice), .. }) =
            self.addresses.get(&spec.address)
        else {
            return BTreeMap::new();
        };
        let planned = spec.draining.iter().map(|drain| (drain.port_range, drain.node.as_str()));
        let claimed = claims.iter().map(|(node, heard)| (heard.claim.port_range, node.as_str()));
        let is_drained = |(range, _): &(u8, &str)| {
            *range != choice.port_range
                && usize::from(*range) < PORT_RANGES.len()
                && !spec.settings.connections.replicates()
        };
        planned.chain(claimed).filter(is_drained).collect()
    }

    /// Exactly these nodes are being asked from now on.
    pub fn ask(&mut self, nodes: &BTreeSet<&str>, now: Time) {
        self.deadlines.retain(|node, _| nodes.contains(node.as_str()));
        for node in nodes {
            self.deadlines.entry((*node).into()).or_insert(now + FIRST_ANSWER);
        }
    }

    pub fn answered(&mut self, node: &str, now: Time) {
        if let Some(deadline) = self.deadlines.get_mut(node) {
            *deadline = now + NEXT_ANSWER;
        }
    }

    pub fn is_unreachable(&self, node: &str, now: Time) -> bool {
        self.deadlines.get(node).is_some_and(|deadline| *deadline <= now)
    }
}

/// The range of ports of the plan's holder.
pub fn planned_range(spec: &VipAssignmentSpec) -> u8 {
    let range = spec.settings.egress.as_ref().map_or(0, |selection| selection.port_range);
    range.min(PORT_RANGES.len() as u8 - 1)
}
