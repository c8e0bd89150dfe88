//! What this node says of egress in its VipNode.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::egress::{EgressReport, MOST_REPORTED, TUNNEL_PORT};
use holdfast_crds::{Address, Family};

use super::cluster::ClusterView;
use super::exchange::Specs;
use super::holders::Holders;
use super::pods::SelectedPods;
use crate::feature::View;
use crate::model::egress::{EgressRule, EgressRules, Exit};

/// Pods come and go all the time, and every agent hears of each write to a VipNode.
const BETWEEN_COUNTS: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Reporter {
    pub reports: Vec<EgressReport>,
    pub next_count: Time,
    /// Why the kernel refuses the tunnel or the rules.
    pub kernel_error: Option<String>,
    /// For each address that was tried against this node's firewall, how often in a row it has been
    /// dropped.
    drops: BTreeMap<Address, u8>,
}

pub struct Facts<'a> {
    pub specs: &'a Specs,
    pub selected: &'a SelectedPods,
    pub rules: &'a EgressRules,
    pub cluster: &'a ClusterView,
    pub holders: &'a Holders,
}

/// For each address, an earlier one that takes some of the same traffic from one of the same pods.
fn overrides(facts: &Facts) -> BTreeMap<Address, Address> {
    let mut pairs = BTreeSet::new();
    for addresses in &facts.selected.shared {
        let mut specs: Vec<_> =
            addresses.iter().filter_map(|address| facts.specs.get(address)).collect();
        specs.sort_by_cached_key(|spec| spec.egress_rank());
        for (place, later) in specs.iter().enumerate() {
            let overlaps = |first: &&&holdfast_crds::VipAssignmentSpec| {
                later
                    .settings
                    .egress
                    .as_ref()
                    .zip(first.settings.egress.as_ref())
                    .is_some_and(|(a, b)| a.overlaps(b))
            };
            pairs.extend(
                specs[..place].iter().find(overlaps).map(|first| (later.address, first.address)),
            );
        }
    }
    pairs.into_iter().rev().collect()
}

impl Reporter {
    pub fn set_trials(&mut self, passed: &BTreeMap<Address, bool>) {
        let drops = |address| self.drops.get(address).map_or(1, |drops| drops.saturating_add(1));
        self.drops = passed
            .iter()
            .map(|(address, passed)| (*address, if *passed { 0 } else { drops(address) }))
            .collect();
    }

    /// One lost packet may have met a firewall that was being reloaded.
    fn is_dropped(&self, address: Address) -> bool {
        self.drops.get(&address).is_some_and(|drops| *drops >= 2)
    }

    /// Whether this node's firewall drops all that other nodes send it in the family.
    pub fn drops_all(&self, family: Family) -> bool {
        let mut tried = self.drops.keys().filter(|address| address.family() == family).peekable();
        tried.peek().is_some() && tried.all(|address| self.is_dropped(*address))
    }

    fn error(
        &self,
        rule: &EgressRule,
        has_pods: bool,
        facts: &Facts,
        view: &View,
    ) -> Option<String> {
        let family = rule.address.family();
        let holder = facts.holders.choice(rule.address).map(|choice| choice.node.as_str());
        let is_holder = holder == Some(view.node());
        if let Some(error) = &self.kernel_error {
            return (has_pods || is_holder).then(|| {
                format!("the kernel refuses the tunnel or the rules for egress ({error}): load the modules that docs/install.md lists, and free UDP port {TUNNEL_PORT}")
            });
        }
        if is_holder {
            return (self.is_dropped(rule.address) && !self.drops_all(family)).then(|| {
                "the firewall drops what other nodes' pods send to these destinations: let the node forward that".into()
            });
        }
        let holder = holder?;
        let is_unreachable = facts.holders.is_unreachable(holder, view.env.now);
        if !has_pods || (!is_unreachable && rule.exit != Exit::Closed) {
            return None;
        }
        let cause = if facts.rules.layout.cluster.source(family).is_none() {
            format!("the node has no {family} address of its own: give it one")
        } else if !is_unreachable {
            facts.cluster.tunnel(holder)?;
            "the node's pods use more addresses than it has routes for: spread those pods over more nodes".into()
        } else if facts.cluster.tunnel(holder).is_none() {
            format!(
                "the agent on {holder} has no tunnel: check that it runs, and is of this agent's release"
            )
        } else {
            format!(
                "{holder} does not answer in the tunnel: let UDP port {TUNNEL_PORT} pass between the nodes, and check its agent"
            )
        };
        Some(format!("the selected pods' traffic is dropped, because {cause}"))
    }

    pub fn update(&mut self, facts: &Facts, view: &View) {
        let overrides = overrides(facts);
        let rules: BTreeMap<_, _> =
            facts.rules.layout.rules.iter().map(|rule| (rule.address, rule)).collect();
        let report = |&address: &Address| {
            let pods = facts.selected.members.get(&address).map_or(0, BTreeSet::len) as u32;
            let error =
                rules.get(&address).and_then(|rule| self.error(rule, pods > 0, facts, view));
            EgressReport { address, pods, overridden_by: overrides.get(&address).copied(), error }
        };
        let mut new: Vec<_> = facts.specs.keys().map(report).collect();
        if new.len() > MOST_REPORTED {
            new.sort_by_key(|report| (report.error.is_none(), report.pods == 0));
            new.truncate(MOST_REPORTED);
        }
        let is_only_a_count = |(old, new): (&EgressReport, &EgressReport)| {
            *old == EgressReport { pods: old.pods, ..new.clone() }
        };
        let can_wait = new.len() == self.reports.len()
            && view.env.now < self.next_count
            && self.reports.iter().zip(&new).all(is_only_a_count);
        if new != self.reports && !can_wait {
            self.reports = new;
            self.next_count = view.env.now + BETWEEN_COUNTS;
        }
    }
}
