//! What an address needs of a node, and the choice of its holder.

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::Time;
use holdfast_crds::purpose::Properties;
use holdfast_crds::timing::{FALTER_GRACE, MAX_PER_NODE};
use holdfast_crds::{Problem, Reason, VipAssignment, VipAssignmentSpec, VipNodeSpec, names};

use super::unschedulable::Unschedulable;
use crate::cache::nodes::{Liveness, NodeInfo};
use crate::cache::{Cache, link};
use crate::node_health::{NodeHealth, Verdict};
use crate::plans::Plans;
use crate::settings::spread;
use holdfast_cluster::selector::Matcher;

pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
/// A holder keeps its address for this long after its Cilium has stopped. Cilium's last rules go on
/// working while it restarts, and the pods of that node would not learn of a new gateway.
const CILIUM_RESTART: Duration = Duration::from_secs(60);
/// Cilium acts on a move within a second and a half, and its stop is reported up to a second late.
const CILIUM_ACTS: Duration = Duration::from_millis(2500);

/// The needs of one address, together with those of its group: the addresses that must be on the
/// same node.
#[derive(Clone)]
pub struct Constraints<'a> {
    pub(super) cache: &'a Cache,
    pub(super) plans: &'a Plans,
    pub(super) health: &'a NodeHealth,
    pub(super) now: Time,
    pub safeguards: Safeguards,
    pub(super) spec: &'a VipAssignmentSpec,
    pub(super) purpose: Properties,
    /// Each address of the group, this one included, with its node selector.
    pub(super) group: Vec<(&'a VipAssignmentSpec, Matcher)>,
    /// The nodes that have an endpoint of each `Local` Service of the group. The set is absent if
    /// there is no such Service.
    endpoint_nodes: Option<BTreeSet<&'a str>>,
    preferences: Vec<(i32, Matcher)>,
    max_per_node: isize,
    /// The address is for egress, or a Cilium policy uses it.
    needs_cilium: bool,
    /// Every node that could have the address has the exclusion label, which is then ignored.
    all_excluded: OnceCell<bool>,
}

impl<'a> Constraints<'a> {
    /// Gathers the address's needs. Returns nothing while endpoints that matter are not known.
    pub fn of(
        cache: &'a Cache,
        plans: &'a Plans,
        health: &'a NodeHealth,
        spec: &'a VipAssignmentSpec,
        now: Time,
    ) -> Option<Self> {
        let purpose = spec.purpose.properties();
        let others = plans.group(spec.address).into_iter().filter(|other| *other != spec.address);
        let specs = others.filter_map(|other| plans.get(other)).chain([spec]);
        let group: Vec<_> = specs
            .map(|spec| {
                (
                    spec,
                    Matcher::with_any(
                        spec.settings.node_selector.as_ref(),
                        &spec.settings.node_selectors,
                    ),
                )
            })
            .collect();

        let mut endpoint_nodes: Option<BTreeSet<_>> = None;
        for (spec, _) in group.iter().filter(|(spec, _)| !spread::passes_on(cache, spec)) {
            for owner in spec.services() {
                let Some(service) =
                    cache.services.get(owner).filter(|service| cache.follows_pods(service))
                else {
                    continue;
                };
                if !cache.endpoints.covers(service) {
                    return None;
                }
                let nodes = cache.endpoints.nodes(owner, spec.address.family(), now);
                endpoint_nodes = Some(match endpoint_nodes {
                    Some(others) => &others & &nodes,
                    None => nodes,
                });
            }
        }

        if spec.settings.bgp.as_ref().is_some_and(|bgp| bgp.require_endpoints == Some(true)) {
            let services = spec.services().iter().filter_map(|owner| cache.services.get(owner));
            let served: Option<Vec<_>> = services
                .map(|service| cache.endpoints.has_any(service, spec.address.family()))
                .collect();
            if served.as_ref()?.iter().all(|served| !served) && served != Some(Vec::new()) {
                endpoint_nodes = Some(BTreeSet::new());
            }
        }

        let pool = cache.pools.get(&spec.pool).map(|pool| pool.spec());
        let preferred = pool.iter().flat_map(|pool| &pool.preferred_nodes);
        let max_per_node = if purpose.on_control_plane_nodes {
            None
        } else {
            pool.and_then(|pool| pool.max_per_node)
        };
        let has_policies =
            |stored: &VipAssignment| stored.status.iter().any(|status| !status.policies.is_empty());
        Some(Self {
            cache,
            plans,
            health,
            now,
            safeguards: Safeguards::ALL,
            spec,
            purpose,
            group,
            endpoint_nodes,
            preferences: preferred
                .map(|entry| (entry.weight, Matcher::new(Some(&entry.selector))))
                .collect(),
            max_per_node: max_per_node.map_or(isize::MAX, |most| most as isize),
            needs_cilium: (purpose.needs_cilium && spec.own_egress().is_none())
                || cache.stored(spec.address).is_some_and(has_policies),
            all_excluded: OnceCell::new(),
        })
    }

    /// Why the address should not be given to the node.
    pub fn check_new(&self, name: &str) -> Option<Unschedulable> {
        self.check(name, false)
    }

    /// Why the node should leave the plan. A node that is in it gets the benefit of every doubt.
    pub fn check_planned(&self, name: &str) -> Option<Unschedulable> {
        self.check(name, true)
    }

    pub(super) fn check(&self, name: &str, planned: bool) -> Option<Unschedulable> {
        let Some(info) = self.cache.nodes.get(name) else { return Some(Unschedulable::NoNode) };
        let obstacle = match self.check_alone(name, info, planned) {
            Some(Unschedulable::Drained) if self.has_only_drained_nodes() => {
                self.check_apart_from_drain(name, info, planned)
            }
            obstacle => obstacle,
        };
        if obstacle.is_some() {
            obstacle
        } else if self.is_cut_off(name, planned) {
            Some(Unschedulable::LinkSilent)
        } else if self.is_excluded(info)
            && !*self.all_excluded.get_or_init(|| self.is_every_node_excluded())
        {
            Some(Unschedulable::Excluded)
        } else if self.is_passed_over_for_cilium(name, planned) {
            Some(Unschedulable::NoCilium)
        } else if self.is_passed_over_for_proxy(name, planned) {
            Some(Unschedulable::ProxyUnhealthy)
        } else if !planned
            && self.spec.settings.announce().is_layer2()
            && self.is_full(name)
            && !self.is_in_plan(name)
        {
            Some(Unschedulable::Full)
        } else if self.is_passed_over_for_cordon(name, planned) {
            Some(Unschedulable::Cordoned)
        } else {
            None
        }
    }

    /// A drained node is better than none.
    fn has_only_drained_nodes(&self) -> bool {
        let mut nodes = self.cache.nodes.registered();
        nodes.all(|(name, info)| self.check_alone(name, info, self.is_in_plan(name)).is_some())
    }

    /// The checks that do not depend on the state of other nodes.
    fn check_alone(&self, name: &str, info: &NodeInfo, planned: bool) -> Option<Unschedulable> {
        match self.check_apart_from_drain(name, info, planned) {
            Some(obstacle @ (Unschedulable::NoNode | Unschedulable::NotSelected)) => Some(obstacle),
            _ if info.is_drained() => Some(Unschedulable::Drained),
            obstacle => obstacle,
        }
    }

    fn check_apart_from_drain(
        &self,
        name: &str,
        info: &NodeInfo,
        planned: bool,
    ) -> Option<Unschedulable> {
        if info.node.is_none() {
            return Some(Unschedulable::NoNode);
        }
        let selected = self.group.iter().all(|(_, selector)| selector.matches(info.labels()));
        let settings = &self.spec.settings;
        let advertises =
            settings.advertisements.is_empty() || settings.advertisements_of(name).next().is_some();
        if !selected
            || !advertises
            || settings.is_unannounced()
            || (self.purpose.on_control_plane_nodes && !info.is_control_plane())
        {
            return Some(Unschedulable::NotSelected);
        }

        // A static pod may be serving in place of a silent agent. If it is not, the standbys notice
        // on the wire.
        if self.purpose.shared_with_static_pods
            && planned
            && self.spec.settings.announce().is_layer2()
        {
            return None;
        }
        let is_held = planned && self.holds_place_of(name);
        if info.is_silent() && !is_held {
            return Some(Unschedulable::NoAgent);
        }
        if (info.liveness == Liveness::Unknown || info.overdue) && !planned {
            return Some(Unschedulable::Unheard);
        }
        // The agent checks the API server itself, and Nodes are not Ready until a CNI has been
        // installed through it. The first Node of a wave waits to see whether others follow.
        let may_be_ready = is_held || (planned && self.now < info.became_unready + FALTER_GRACE);
        if !info.is_ready() && !self.purpose.health_gated && !may_be_ready {
            return Some(Unschedulable::NotReady);
        }
        let Some(report) = &info.report else {
            return (!planned).then_some(Unschedulable::NoAgent);
        };
        let may_be_restarting = planned && self.now < info.faltered + FALTER_GRACE;
        // A node that has no link at all for another address of the group, as with IPv6 off, can
        // still protect this one.
        let obstacle = |(spec, _): &(&VipAssignmentSpec, _)| {
            check_network(spec, name, report).filter(|found| {
                *found != Unschedulable::NoLink || spec.address == self.spec.address
            })
        };
        if !may_be_restarting && let Some(obstacle) = self.group.iter().find_map(obstacle) {
            return Some(obstacle);
        }
        self.lacks_endpoint(name).then_some(Unschedulable::NoEndpoint)
    }

    /// The verdict on the node's link for this address.
    pub(super) fn verdict(&self, name: &str) -> Option<&'a Verdict> {
        self.health.verdict(&self.cache.nodes, name, self.spec)
    }

    /// A node that is in the plan keeps its part until its own link is certain to be at fault. The
    /// standbys deal with one that is dead.
    pub(super) fn is_cut_off(&self, name: &str, planned: bool) -> bool {
        let Some(verdict) = self.verdict(name) else { return false };
        if planned {
            return verdict.cut_off.as_ref().is_some_and(|cut| cut.is_confirmed);
        }
        // Where nobody can tell which of two nodes is cut off, the holder keeps the address.
        verdict.is_bad()
            || self
                .spec
                .holder
                .as_ref()
                .is_some_and(|holder| verdict.unanswered_by.contains(holder))
    }

    /// Whether the two would take the address from each other, because each finds the other silent.
    pub fn are_apart(&self, one: &str, other: &str) -> bool {
        self.spec.settings.announce().is_layer2()
            && self.verdict(one).is_some_and(|verdict| verdict.apart_from.contains(other))
    }

    /// Whether the node has just failed, or keeps failing on the address's link.
    pub fn is_doubtful(&self, name: &str) -> bool {
        self.health.is_doubtful(name, self.cache.nodes.link_name(name, self.spec), self.now)
    }

    /// Why the node could not be counted on to take over.
    pub fn check_standby(&self, name: &str) -> Option<Unschedulable> {
        self.check_planned(name)
            .or(self.is_cut_off(name, false).then_some(Unschedulable::LinkSilent))
    }

    /// Whether the node has no link for some address of the group, which would then have to be on
    /// another node.
    pub(super) fn splits_group(&self, name: &str) -> bool {
        let Some(report) = self.cache.nodes.get(name).and_then(|info| info.report.as_ref()) else {
            return false;
        };
        self.group.len() > 1
            && self
                .group
                .iter()
                .any(|(spec, _)| check_network(spec, name, report) == Some(Unschedulable::NoLink))
    }

    /// Whether the node keeps its part although it looks unhealthy, because many do. The other
    /// nodes' checks on the wire do not go through the API, so a node that two of them find silent
    /// really is. One alone may itself be cut off.
    pub fn holds_place_of(&self, name: &str) -> bool {
        self.health.hold_ends(self.now).is_some()
            && self.safeguards.has(Safeguard::HoldMoves)
            && self.cache.nodes.get(name).is_some_and(NodeInfo::looks_unhealthy)
            && !self.health.is_suspect(name)
            && self
                .health
                .verdicts
                .of_node(name)
                .all(|(_, verdict)| verdict.unanswered_by.len() < 2)
    }

    pub(super) fn lacks_proxy(&self, name: &str) -> bool {
        self.purpose.owned_by_services && self.health.lacks_proxy(name)
    }

    /// A proxy's last rules go on working while it restarts, so a node keeps its part for a moment.
    fn end_of_proxy_restart(&self, name: &str) -> Option<Time> {
        let failed = self.health.proxy_behind_since(name)?;
        self.purpose.owned_by_services.then_some(failed + FALTER_GRACE)
    }

    fn is_passed_over_for_proxy(&self, name: &str, planned: bool) -> bool {
        let is_better = |(other, info): (&str, &NodeInfo)| {
            !self.health.lacks_proxy(other)
                && !self.is_excluded(info)
                && self.check_alone(other, info, false).is_none()
        };
        self.end_of_proxy_restart(name).is_some_and(|end| !planned || end <= self.now)
            && self.cache.nodes.registered().any(is_better)
    }

    pub(super) fn is_cordoned(&self, name: &str) -> bool {
        !self.spec.settings.ignore_cordon
            && self.cache.nodes.get(name).is_some_and(NodeInfo::is_cordoned)
    }

    /// A cordoned node is passed over only if another node can take the address. Even then it may
    /// be a standby, unless routers send traffic to the standbys too.
    fn is_passed_over_for_cordon(&self, name: &str, planned: bool) -> bool {
        let may_stand_by = planned && !self.spec.is_holder(name) && !self.spec.is_multipath();
        let can_take_it = |(other, info): (&str, &NodeInfo)| {
            !info.is_cordoned()
                && if self.spec.is_holder(other) {
                    self.check_planned(other)
                } else {
                    self.check_as_holder(other)
                }
                .is_none()
        };
        self.is_cordoned(name) && !may_stand_by && self.cache.nodes.registered().any(can_take_it)
    }

    /// These needs, except that any node will do whether or not it has an endpoint.
    pub(super) fn without_endpoints(&self) -> Self {
        Self { endpoint_nodes: None, all_excluded: OnceCell::new(), ..self.clone() }
    }

    pub(super) fn lacks_endpoint(&self, name: &str) -> bool {
        self.endpoint_nodes.as_ref().is_some_and(|nodes| !nodes.contains(name))
    }

    fn is_excluded(&self, info: &NodeInfo) -> bool {
        self.purpose.owned_by_services && info.labels().contains_key(EXCLUDE_LABEL)
    }

    fn is_every_node_excluded(&self) -> bool {
        let mut nodes = self.cache.nodes.registered();
        nodes.all(|(name, info)| {
            self.is_excluded(info) || self.check_alone(name, info, self.is_in_plan(name)).is_some()
        })
    }

    pub(super) fn lacks_cilium(&self, name: &str) -> bool {
        self.needs_cilium && self.cache.nodes.get(name).is_some_and(NodeInfo::lacks_cilium)
    }

    /// A node without Cilium is still better than none, so it is passed over only if another node
    /// has Cilium. Even then it remains a standby, the last one, and it keeps the control plane's
    /// address, which the API needs more.
    fn is_passed_over_for_cilium(&self, name: &str, planned: bool) -> bool {
        let may_stay = || {
            !self.spec.is_holder(name)
                || self.purpose.health_gated
                || self.end_of_cilium_restart().is_some_and(|end| self.now < end)
        };
        let is_better = |(other, info): (&str, &NodeInfo)| {
            info.has_cilium() && self.check_alone(other, info, false).is_none()
        };
        self.lacks_cilium(name)
            && !(planned && may_stay())
            && self.cache.nodes.registered().any(is_better)
    }

    /// When the holder's grace ends, if its Cilium had time to act on the address's arrival before
    /// it stopped. Any other Cilium has no rules for the address.
    fn end_of_cilium_restart(&self) -> Option<Time> {
        let holder = self.spec.holder.as_ref().filter(|holder| self.lacks_cilium(holder))?;
        let info = self.cache.nodes.get(holder)?;
        let has_missed = |(_, moved): &(String, Time)| {
            let was_repaired =
                info.cilium_repaired.is_some_and(|at| at >= *moved && at < *moved + CILIUM_ACTS);
            info.cilium_stopped < *moved + CILIUM_ACTS || was_repaired
        };
        let has_rules = !self.plans.last_move(self.spec.address).is_some_and(has_missed);
        has_rules.then_some(info.cilium_stopped + CILIUM_RESTART)
    }

    fn is_full(&self, name: &str) -> bool {
        self.purpose.owned_by_services && self.plans.load(name).may_hold >= MAX_PER_NODE as isize
    }

    pub(super) fn is_in_plan(&self, name: &str) -> bool {
        self.spec.planned().any(|node| node == name)
    }

    /// Why the node should not become the holder. The pool's `maxPerNode` limits only holders.
    pub(super) fn check_as_holder(&self, name: &str) -> Option<Unschedulable> {
        let held = self.plans.load(name).by_pool.get(&self.spec.pool).copied().unwrap_or_default();
        let full = held >= self.max_per_node
            || (!self.spec.settings.announce().is_layer2() && self.is_full(name));
        let holds_group = self.group.iter().any(|(spec, _)| spec.is_holder(name));
        self.check_new(name).or((full && !holds_group).then_some(Unschedulable::Full))
    }

    /// The next time at which a check can give another result although nothing has changed.
    pub fn next_change(&self) -> Option<Time> {
        let mut times = Vec::from_iter(self.end_of_cilium_restart());
        for name in self.spec.planned() {
            let Some(info) = self.cache.nodes.get(name) else { continue };
            if !info.faltered.is_zero() {
                times.push(info.faltered + FALTER_GRACE);
            }
            if info.looks_unhealthy() {
                times.push(info.became_unready + FALTER_GRACE);
                times.extend(self.health.hold_ends(self.now));
            }
            times.extend(self.end_of_proxy_restart(name));
        }
        for name in self.spec.named() {
            times.extend(
                self.health
                    .flaps(name, self.cache.nodes.link_name(name, self.spec))
                    .wait_ends(self.now),
            );
        }
        for owner in self.group.iter().flat_map(|(spec, _)| &spec.owners) {
            times.extend(self.cache.endpoints.settles(owner, self.now));
        }
        times.into_iter().filter(|time| *time > self.now).min()
    }

    /// The sum of the weights of the pool's `preferredNodes` that match the node.
    pub fn weight(&self, name: &str) -> i32 {
        let Some(info) = self.cache.nodes.get(name) else { return 0 };
        self.preferences
            .iter()
            .filter(|(_, selector)| selector.matches(info.labels()))
            .map(|(weight, _)| weight)
            .sum()
    }

    pub fn group_size(&self) -> isize {
        self.group.len() as isize
    }

    /// The holder of the group's most recently placed address, unless it is this address's holder
    /// already.
    pub(super) fn group_holder(&self) -> Option<&'a str> {
        let specs = self.group.iter().map(|(spec, _)| *spec);
        let placed =
            specs.filter(|spec| spec.holder.as_ref().is_some_and(|node| !self.splits_group(node)));
        let newest = placed.max_by_key(|spec| (spec.term, Reverse(spec.address)))?;
        newest.holder.as_deref().filter(|node| !self.spec.is_holder(node))
    }

    /// The best node for the address, apart from its present holder.
    pub fn best_holder(&self) -> Option<&'a str> {
        let label = names::has_ip(self.spec.address);
        // The addresses of a group all begin to move before any has arrived.
        let group_successor = self
            .group
            .iter()
            .find_map(|(spec, _)| spec.successor.as_deref().filter(|node| !spec.is_holder(node)));
        let group_node = group_successor.or(self.group_holder());
        let services = self.spec.services();
        let family = self.spec.address.family();
        let with_pods: BTreeSet<_> = services
            .iter()
            .flat_map(|service| self.cache.endpoints.nodes(service, family, self.now))
            .collect();
        let transfer =
            self.cache.nodes.registered().find_map(|(_, info)| info.transfer_of(self.spec.address));
        let heir = transfer.map(|transfer| transfer.heir.as_str());
        let rank = |(name, info): &(&str, &NodeInfo)| {
            // The node may still have the address, from an assignment that someone deleted.
            let had_it = info.labels().contains_key(&label)
                || heir == Some(name)
                || self.plans.lost.get(&self.spec.address).is_some_and(|node| node == name);
            let has_host_port = info.host_port_among(self.spec).is_some();
            let load = self.plans.load(name).held;
            (
                self.is_doubtful(name),
                self.spec.holder.as_ref().is_some_and(|holder| self.are_apart(holder, name)),
                self.splits_group(name),
                !had_it,
                group_node != Some(name),
                has_host_port,
                Reverse(self.weight(name)),
                load,
                !with_pods.contains(name),
            )
        };
        let nodes = self.cache.nodes.registered();
        let candidates = nodes
            .filter(|(name, _)| !self.spec.is_holder(name) && self.check_as_holder(name).is_none());
        candidates.min_by_key(rank).map(|(name, _)| name)
    }

    /// Why no node can be the holder.
    pub fn why_nowhere(&self) -> Problem {
        const MOST_NAMES: usize = 3;
        let mut by_obstacle = BTreeMap::<_, Vec<_>>::new();
        for (name, _) in self.cache.nodes.registered() {
            if let Some(obstacle) = self.check_as_holder(name) {
                by_obstacle.entry(obstacle).or_default().push(name);
            }
        }
        let reason = match by_obstacle.keys().last() {
            Some(obstacle @ (Unschedulable::Full | Unschedulable::NoEndpoint)) => obstacle.reason(),
            _ => Reason::NoEligibleNode,
        };
        if reason == Reason::NoEndpoint
            && self.endpoint_nodes.as_ref().is_some_and(BTreeSet::is_empty)
        {
            return reason
                .because("no node has a ready endpoint for it: start one of the Service's pods");
        }
        let mut lines = Vec::new();
        for (obstacle, names) in &by_obstacle {
            let others = if names.len() > MOST_NAMES { " and others" } else { "" };
            lines.push(format!(
                "{}{others}: {}",
                names[..names.len().min(MOST_NAMES)].join(", "),
                obstacle.text()
            ));
        }
        let detail =
            if lines.is_empty() { "The cluster has no Node".into() } else { lines.join("; ") };
        reason.because(format!("no node can serve it. {detail}"))
    }
}

/// Whether the node has a session on which it could advertise the address.
pub fn has_peering(spec: &VipAssignmentSpec, name: &str, report: &VipNodeSpec) -> bool {
    let mut peerings =
        report.peerings.iter().filter(|peering| peering.families.contains(&spec.address.family()));
    peerings
        .any(|peering| spec.settings.advertisements_of(name).any(|bgp| bgp.is_for(&peering.peer)))
}

/// Whether the node has what each of the address's announcers needs.
fn check_network(
    spec: &VipAssignmentSpec,
    name: &str,
    report: &VipNodeSpec,
) -> Option<Unschedulable> {
    let announce = spec.settings.announce();
    // A static pod may have the node's sessions until the agent has the address in its plan.
    if announce.is_bgp()
        && !spec.purpose.properties().shared_with_static_pods
        && !has_peering(spec, name, report)
    {
        return Some(Unschedulable::NoPeering);
    }
    if !announce.is_layer2() {
        return None;
    }
    match link::needed(
        &report.links,
        spec.address,
        spec.settings.interface.as_deref(),
        spec.settings.vlan.as_deref(),
    ) {
        None => Some(Unschedulable::NoLink),
        Some(link) => (!link.carrier).then_some(Unschedulable::NoCarrier),
    }
}
