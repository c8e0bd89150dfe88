//! Sends the traffic of the pods that an address selects out with that address, on every node.
//!
//! [`pods`] says which of this node's pods each address selects. This module turns that into
//! [`EgressRules`] for the firewall, and into a report.

mod pods;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::selector::PodMatcher;
use holdfast_cluster::time::{Time, Timers};
use holdfast_cluster::view::{Plain, Pod};
use holdfast_crds::egress::{EgressReport, Selection};
use holdfast_crds::report::{LIMIT, is_link_local};
use holdfast_crds::{Address, VipAssignment, VipAssignmentSpec, VipNodeSpec};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use self::pods::{Pods, SelectedPods};
use crate::connections;
use crate::feature::{Event, Feature, Need, View};
use crate::model::action::ORPHAN_GRACE;
use crate::model::egress::{EgressLayout, EgressRule, EgressRules, Relay};
use crate::model::env::Env;

/// Pods come and go all the time, and every agent hears of each write to a VipNode.
const BETWEEN_COUNTS: Duration = Duration::from_secs(5);
/// Multicast, broadcast and link-local addresses.
const NEVER_OUTSIDE: [&str; 4] = ["224.0.0.0/3", "169.254.0.0/16", "ff00::/8", "fe80::/10"];

/// What lets the next agent carry on with no API.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Remembered {
    pub plans: Vec<VipAssignmentSpec>,
    /// The pods' addresses that each selects.
    pub members: BTreeMap<Address, BTreeSet<IpAddr>>,
}

impl Remembered {
    pub fn is_empty(&self) -> bool {
        self.plans.is_empty()
    }
}

/// Which kinds have to be watched.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Watches {
    pub pods: bool,
    pub namespaces: bool,
}

#[derive(Default)]
pub struct Egress {
    /// Absent until they have been listed or recalled.
    plans: Option<BTreeMap<Address, VipAssignmentSpec>>,
    /// When each address is forgotten whose assignment someone has deleted.
    orphans: Timers<Address>,
    pods: Pods,
    /// Some selection reads the labels of namespaces. It is stored because every turn of the
    /// agent's loop asks.
    needs_namespaces: bool,
    /// Absent while it is not known which pods are selected. The last agent's rules then stay as
    /// they are.
    selected: Option<SelectedPods>,
    selected_is_stale: bool,
    is_dirty: bool,
    rules: Option<Arc<EgressRules>>,
    reports: Vec<EgressReport>,
    next_count: Time,
}

impl Egress {
    /// `is_same_boot`: the pods that were selected may still be there.
    pub fn recall(&mut self, remembered: Remembered, is_same_boot: bool) {
        self.plans = Some(remembered.plans.into_iter().map(|spec| (spec.address, spec)).collect());
        let members = if is_same_boot { remembered.members } else { BTreeMap::new() };
        self.selected = Some(SelectedPods { members, ..SelectedPods::default() });
        self.selections_changed();
    }

    pub fn remembered(&self) -> Remembered {
        Remembered {
            plans: self.plans.iter().flat_map(BTreeMap::values).cloned().collect(),
            members: self
                .selected
                .as_ref()
                .map(|selected| selected.members.clone())
                .unwrap_or_default(),
        }
    }

    fn selections(&self) -> impl Iterator<Item = (&VipAssignmentSpec, &Selection)> {
        self.plans
            .iter()
            .flat_map(BTreeMap::values)
            .filter_map(|spec| Some((spec, spec.settings.egress.as_deref()?)))
    }

    fn needs_pods(&self) -> bool {
        self.selections().next().is_some()
    }

    /// Returns the watches that the caller must run from now on. It must stop any other, and begin
    /// a new one with a list.
    ///
    /// Pods and namespaces are forgotten only here, when their watch stops. If the last selection
    /// goes and another comes between two calls, the watch keeps running, so it would not list them
    /// again.
    pub fn choose_watches(&mut self) -> Watches {
        let watches = Watches { pods: self.needs_pods(), namespaces: self.needs_namespaces };
        self.pods.keep(watches.pods, watches.namespaces);
        watches
    }

    pub fn mark_dirty(&mut self, address: Address) {
        self.is_dirty |= self.plans.as_ref().is_some_and(|plans| plans.contains_key(&address));
    }

    fn selections_changed(&mut self) {
        self.selected_is_stale = true;
        self.is_dirty = true;
        let needs_namespaces = self
            .selections()
            .any(|(_, selection)| PodMatcher::new(selection).needs_namespace_labels);
        self.needs_namespaces = needs_namespaces;
    }

    /// Returns whether a plan has changed.
    pub fn observe_plans(&mut self, change: Change<VipAssignment>, now: Time) -> bool {
        let mut changed = self.plans.is_none();
        let plans = self.plans.get_or_insert_default();
        let known: Vec<_> = plans.keys().map(|address| address.name()).collect();
        for (name, assignment) in
            change.by_key(|assignment| assignment.name().to_owned(), known.into_iter())
        {
            let Some(address) = Address::from_name(&name) else { continue };
            let Some(spec) =
                assignment.map(|assignment| assignment.spec).filter(|spec| spec.address == address)
            else {
                // The operator puts back an assignment that is deleted in use. Its pods must not
                // leave meanwhile.
                if plans.contains_key(&address) {
                    self.orphans.no_later_than(address, now + ORPHAN_GRACE);
                }
                continue;
            };
            self.orphans.cancel(&address);
            changed |= if spec.freed || spec.settings.egress.is_none() {
                plans.remove(&address).is_some()
            } else {
                plans.insert(address, spec.clone()) != Some(spec)
            };
        }
        if changed {
            self.next_count = Time::ZERO;
            self.selections_changed();
        }
        changed
    }

    pub fn observe_pods(&mut self, change: Change<Pod>) {
        self.pods.observe(change);
        self.selected_is_stale = true;
        self.is_dirty = true;
    }

    pub fn observe_namespaces(&mut self, change: Change<Plain>) {
        self.pods.observe_namespaces(change);
        self.selected_is_stale = true;
        self.is_dirty = true;
    }

    /// Returns the rules if they have changed.
    fn update_rules(&mut self, view: &View) -> Option<Arc<EgressRules>> {
        let env = view.env;
        while let Some(address) = self.orphans.pop_due(env.now) {
            self.plans.as_mut()?.remove(&address);
            self.selections_changed();
        }
        if !std::mem::take(&mut self.is_dirty) {
            return None;
        }
        let mut ranked: Vec<_> = self
            .plans
            .as_ref()?
            .values()
            .filter_map(|spec| Some((spec, spec.settings.egress.as_deref()?)))
            .collect();
        ranked.sort_by_cached_key(|(spec, _)| spec.egress_rank());
        if std::mem::take(&mut self.selected_is_stale) {
            let selections: Vec<_> =
                ranked.iter().map(|(spec, selection)| (spec.address, *selection)).collect();
            let outdated =
                self.selected.take().map(|selected| SelectedPods { is_fresh: false, ..selected });
            self.selected = self.pods.selected(&selections).or(outdated);
        }
        let selected = self.selected.as_ref()?;
        let mut rules = EgressRules::default();
        for (spec, selection) in ranked.into_iter().filter(|(_, selection)| !selection.by_cilium) {
            let address = spec.address;
            let holding = view.standing(address).is_holding();
            let connections = view.dataplane.connection_rules(address).cloned().unwrap_or_default();
            rules
                .members
                .extend(selected.members.get(&address).map(|members| (address, members.clone())));
            rules.pending.extend(selected.pending.get(&address));
            rules.held.extend(holding.then_some(address));
            rules.awaiting_copies.extend(connections.awaits_copies.then_some(address));
            rules.layout.rules.push(EgressRule {
                address,
                tag: selection.tag,
                destinations: selection.destinations.clone(),
                excluded: selection.excluded_destinations.clone(),
                ports: selection.ports.clone(),
                source_ports: selection.source_ports.clone(),
                relay: if selection.tag == 0 { None } else { relay(spec, env) },
                is_named: spec.named().any(|named| named == view.node()),
                gateway: view.dataplane.gateway_of(address),
                chain: connections.chain,
            });
        }
        if !rules.layout.rules.is_empty() {
            rules.known.clone_from(&selected.known);
            describe_cluster(&mut rules.layout, env);
        }
        (self.rules.as_deref() != Some(&rules)).then(|| self.rules.insert(rules.into()).clone())
    }

    /// Returns the report, once the pods have been read. `kernel_error` says why the kernel refuses
    /// the rules.
    fn count(&self, kernel_error: Option<&String>) -> Option<Vec<EgressReport>> {
        let selected = self.selected.as_ref().filter(|selected| selected.is_fresh)?;
        let report = |(spec, _): (&VipAssignmentSpec, _)| {
            let address = spec.address;
            let rules = self.rules.as_ref();
            let rule =
                rules.and_then(|all| all.layout.rules.iter().find(|rule| rule.address == address));
            let pods = selected.counts.get(&address).copied().unwrap_or_default();
            let error = match (rule, kernel_error) {
                (Some(_), Some(error)) => Some(format!(
                    "the kernel refuses the rules for egress ({error}), so pods leave with the node's address: load the modules that docs/install.md lists"
                )),
                (Some(EgressRule { relay: None, tag: 1.., .. }), _)
                    if pods > 0 && rules.is_some_and(|all| !all.held.contains(&address)) =>
                {
                    Some(format!(
                        "the selected pods' traffic is dropped, because the node has no {} address on the holder's link: give it one, or run the pods elsewhere",
                        address.family()
                    ))
                }
                _ => None,
            };
            EgressReport {
                address,
                pods,
                overridden_by: selected.overridden_by.get(&address).copied(),
                error,
            }
        };
        Some(self.selections().map(report).take(LIMIT).collect())
    }
}

impl Feature for Egress {
    fn on_change(&mut self, event: Event, _: &View, _: &mut Vec<Need>) {
        match event {
            Event::Address(address) => self.mark_dirty(address),
            Event::Network => self.is_dirty |= self.needs_pods(),
            Event::VipNode(..) | Event::Input(_) => {}
        }
    }

    fn poll(&mut self, view: &View, needs: &mut Vec<Need>) {
        let Some(rules) = self.update_rules(view) else { return };
        if !rules.layout.rules.is_empty() {
            needs.push(Need::Save);
        }
        needs.extend([Need::Egress(rules), Need::Report]);
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.orphans.next()
    }

    fn report(&mut self, view: &View, stored: Option<&VipNodeSpec>, report: &mut VipNodeSpec) {
        if let Some(new) = self.count(view.dataplane.errors().egress.as_ref()) {
            let is_only_a_count = |(old, new): (&EgressReport, &EgressReport)| {
                *old == EgressReport { pods: old.pods, ..new.clone() }
            };
            let can_wait = new.len() == self.reports.len()
                && self.reports.iter().zip(&new).all(is_only_a_count)
                && view.env.now < self.next_count;
            if new != self.reports && !can_wait {
                self.reports = new;
                self.next_count = view.env.now + BETWEEN_COUNTS;
            }
        } else if let Some(stored) = stored {
            // What has been reported, perhaps by the last agent, stands until the pods have been
            // read.
            self.reports.clone_from(&stored.egress);
        }
        report.egress.clone_from(&self.reports);
    }
}

/// With BGP nobody answers ARP for the address, so the plan has to say which node has it.
fn relay(spec: &VipAssignmentSpec, env: &Env) -> Option<Relay> {
    let (link, next_hop) = if spec.settings.announce().is_layer2() {
        (
            env.network.serving_link(spec.address, spec.settings.interface.as_deref())?,
            spec.address.0,
        )
    } else {
        connections::hop_to(spec, spec.holder.as_ref()?, env).map(|hop| (hop.link, hop.ip))?
    };
    Some(Relay {
        link,
        next_hop,
        source: env.source(link, next_hop).filter(|ip| !is_link_local(*ip))?,
    })
}

fn describe_cluster(layout: &mut EgressLayout, env: &Env) {
    layout.node_ips = env.peer_nodes.addresses();
    layout.node_macs = env.peer_nodes.all_links().flat_map(|link| link.macs()).collect();
    layout.outward = env.outward_links();
    layout.uplinks = &layout.outward - &env.network.tunnels;
    let to_pods = env
        .network
        .remote_routes
        .iter()
        .filter(|route| route.via.is_none_or(|via| layout.node_ips.contains(&via)));
    let hosts = layout
        .node_ips
        .iter()
        .copied()
        .chain(env.api_servers.iter().map(|server| server.ip()))
        .map(IpNet::from);
    let inside = hosts
        .chain(to_pods.map(|route| route.to))
        .chain(NEVER_OUTSIDE.iter().filter_map(|net| net.parse().ok()));
    layout.inside = IpNet::aggregate(&inside.collect());
}

#[cfg(test)]
mod tests;
