//! Which nodes may have an address, and which of them should. It reads the planner and changes nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::assignment::MOST_STANDBYS;
use holdfast_crds::timing::{FALTER_GRACE, MAX_PER_NODE};
use holdfast_crds::{Address, Link, Problem, Purpose, Reason, VipAssignment, VipAssignmentSpec, names};

use super::fleet::{Liveness, Member};
use super::pools::Matcher;
use super::{Planner, request};

pub const EXCLUDE_LABEL: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const STANDBYS: usize = 2;
/// A holder's first standbys are drawn from this many nodes after it on a ring. That spreads a dead node's
/// addresses, and bounds the number of nodes that any one has to watch.
const RING: usize = 7;
/// A holder keeps its address for this long after its Cilium has stopped. Cilium's last rules go on working while it
/// restarts, and the pods of that node would not learn of a new gateway.
const CILIUM_RESTART: Duration = Duration::from_secs(60);

/// Why a node should not have an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Objection {
    NoNode,
    NotSelected,
    NoAgent,
    Unheard,
    Drained,
    NotReady,
    NoLink,
    NoCarrier,
    NoPeering,
    NoEndpoint,
    Excluded,
    NoCilium,
    Full,
}

impl Objection {
    pub fn reason(self) -> Reason {
        match self {
            Self::NoNode => Reason::NodeGone,
            Self::NoAgent | Self::Unheard => Reason::AgentSilent,
            Self::Drained => Reason::Drained,
            Self::NoLink | Self::NoCarrier => Reason::LinkDown,
            Self::NoPeering => Reason::NoPeering,
            Self::NoEndpoint => Reason::NoEndpoint,
            Self::NoCilium => Reason::CiliumNotRunning,
            Self::Full => Reason::NodesFull,
            Self::NotSelected | Self::NotReady | Self::Excluded => Reason::NodeIneligible,
        }
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::NoNode => "there is no such Node",
            Self::NotSelected => "not selected (see the pool's nodeSelector and the Node's labels)",
            Self::NoAgent | Self::Unheard => "no agent is heard from (see its pod)",
            Self::Drained => "drained (remove the annotation holdfast.dev/drain)",
            Self::NotReady => "not Ready, or its network is unavailable",
            Self::NoLink => "no link for the address (see the pool's interface)",
            Self::NoCarrier => "its link has no carrier",
            Self::NoPeering => "no BGP session is up for its family (see the BgpPeers)",
            Self::NoEndpoint => "no usable endpoint, and externalTrafficPolicy is Local (start a pod there)",
            Self::Excluded => "labelled exclude-from-external-load-balancers",
            Self::NoCilium => "its Cilium agent is not running (see its pod)",
            Self::Full => "full (raise the pool's maxPerNode, or add nodes)",
        }
    }
}

/// What a group of addresses needs of a node.
pub struct Needs<'a> {
    planner: &'a Planner,
    spec: &'a VipAssignmentSpec,
    group: Vec<(&'a VipAssignmentSpec, Matcher)>,
    endpoints: Option<BTreeSet<&'a str>>,
    preferences: Vec<(i32, Matcher)>,
    cap: isize,
    /// The address is for egress, or a Cilium policy uses it.
    wants_cilium: bool,
    /// The exclusion label alone leaves no node, so it is ignored. Worked out only if it matters.
    lenient: std::cell::OnceCell<bool>,
}

impl Planner {
    /// Each Node, and what keeps it from having an address.
    pub fn objections(&self, address: Address) -> Vec<(&str, Option<&'static str>)> {
        let Some(needs) = self.book.get(address).and_then(|entry| self.needs(&entry.spec)) else { return Vec::new() };
        needs.members().map(|(name, _)| (name, needs.objection(name, false).map(Objection::text))).collect()
    }

    /// Absent while the endpoints of one of its Services are not known.
    pub(super) fn needs<'a>(&'a self, spec: &'a VipAssignmentSpec) -> Option<Needs<'a>> {
        let others = self
            .book
            .group(spec.address)
            .into_iter()
            .filter(|other| *other != spec.address)
            .filter_map(|other| self.book.get(other));
        let specs = others.map(|entry| &entry.spec).chain([spec]);
        let group: Vec<_> = specs.map(|spec| (spec, Matcher::new(spec.settings.node_selector.as_ref()))).collect();
        let mut endpoints = None::<BTreeSet<_>>;
        for (spec, _) in group.iter().filter(|(spec, _)| spec.purpose == Purpose::Service) {
            for (owner, service) in spec
                .owners
                .iter()
                .filter_map(|owner| Some((owner, self.services.get(owner)?)))
                .filter(|pair| request::is_local(pair.1))
            {
                let nodes = self
                    .endpoints
                    .covers(service)
                    .then(|| self.endpoints.nodes(owner, spec.address.family(), self.now))?;
                endpoints = Some(endpoints.map_or(nodes.clone(), |others| &others & &nodes));
            }
        }
        let pool = self.pools.get(&spec.pool).map(|pool| pool.spec());
        let preferences = pool
            .iter()
            .flat_map(|pool| &pool.preferred_nodes)
            .map(|preferred| (preferred.weight, Matcher::new(Some(&preferred.selector))));
        let cap = pool
            .and_then(|pool| pool.max_per_node)
            .filter(|_| spec.purpose != Purpose::ControlPlane)
            .map_or(isize::MAX, |cap| cap as isize);
        let has_policies = |stored: &VipAssignment| stored.status.iter().any(|status| !status.policies.is_empty());
        Some(Needs {
            wants_cilium: spec.purpose == Purpose::Egress || self.book.stored(spec.address).is_some_and(has_policies),
            planner: self,
            spec,
            preferences: preferences.collect(),
            group,
            endpoints,
            cap,
            lenient: Default::default(),
        })
    }
}

impl<'a> Needs<'a> {
    fn members(&self) -> impl Iterator<Item = (&'a str, &'a Member)> + use<'a> {
        self.planner
            .fleet
            .members
            .iter()
            .filter(|(_, member)| member.node.is_some())
            .map(|(name, member)| (name.as_str(), member))
    }

    /// `placed`: the node is in the plan already, and is given the benefit of the doubt.
    fn basic_objection(&self, name: &str, member: &Member, placed: bool) -> Option<Objection> {
        let control_plane = self.spec.purpose == Purpose::ControlPlane;
        if member.node.is_none() {
            return Some(Objection::NoNode);
        }
        if (control_plane && !member.is_control_plane())
            || !self.group.iter().all(|(_, selector)| selector.matches(member.labels()))
        {
            return Some(Objection::NotSelected);
        }
        if member.is_drained() {
            return Some(Objection::Drained);
        }
        // A static pod may be serving in the agent's place, and the other nodes will notice if it is not.
        if control_plane && placed && self.spec.settings.bgp.is_none() {
            return None;
        }
        match member.liveness {
            Liveness::Silent | Liveness::LongSilent => return Some(Objection::NoAgent),
            Liveness::Unknown if !placed => return Some(Objection::Unheard),
            _ => {}
        }
        if !member.is_ready() && !control_plane {
            return Some(Objection::NotReady);
        }
        let Some(report) = &member.report else { return (!placed).then_some(Objection::NoAgent) };
        let excused = placed && self.planner.now < member.faltered + FALTER_GRACE;
        for (spec, _) in self.group.iter().filter(|_| !excused) {
            match (&spec.settings.bgp, Link::serving(&report.links, spec.address, spec.settings.interface.as_deref())) {
                // A static pod may have the node's sessions, until the agent has the address in its plan.
                (Some(bgp), _)
                    if !control_plane
                        && !report.peerings.iter().any(|peering| {
                            bgp.is_for(&peering.peer) && peering.families.contains(&spec.address.family())
                        }) =>
                {
                    return Some(Objection::NoPeering);
                }
                (None, None) => return Some(Objection::NoLink),
                (None, Some(link)) if !link.carrier => return Some(Objection::NoCarrier),
                _ => {}
            }
        }
        self.endpoints.as_ref().is_some_and(|nodes| !nodes.contains(name)).then_some(Objection::NoEndpoint)
    }

    pub fn objection(&self, name: &str, placed: bool) -> Option<Objection> {
        let Some(member) = self.planner.fleet.get(name) else { return Some(Objection::NoNode) };
        let excluded =
            |member: &Member| self.spec.purpose == Purpose::Service && member.labels().contains_key(EXCLUDE_LABEL);
        let lenient = || {
            self.members().all(|(name, member)| {
                excluded(member) || self.basic_objection(name, member, self.is_placed(name)).is_some()
            })
        };
        let full = !placed && self.spec.settings.bgp.is_none() && self.is_full(name) && !self.is_placed(name);
        self.basic_objection(name, member, placed)
            .or_else(|| (excluded(member) && !*self.lenient.get_or_init(lenient)).then_some(Objection::Excluded))
            .or_else(|| self.is_passed_over_for_cilium(name, placed).then_some(Objection::NoCilium))
            .or(full.then_some(Objection::Full))
    }

    fn lacks_cilium(&self, name: &str) -> bool {
        self.wants_cilium && self.planner.fleet.get(name).is_some_and(Member::lacks_cilium)
    }

    /// A node without Cilium is still better than none, so it is passed over only if another node has it. Such a node
    /// remains a standby, the last one, and it keeps the control plane's address, which the API needs more.
    fn is_passed_over_for_cilium(&self, name: &str, placed: bool) -> bool {
        let may_stay = || {
            !self.spec.is_holder(name)
                || self.spec.purpose == Purpose::ControlPlane
                || self.end_of_cilium_restart().is_some_and(|end| self.planner.now < end)
        };
        let is_better = |(other, member): (&str, &Member)| {
            member.has_cilium() && self.basic_objection(other, member, false).is_none()
        };
        self.lacks_cilium(name) && !(placed && may_stay()) && self.members().any(is_better)
    }

    /// Absent unless the holder's Cilium has stopped since it got the address. Otherwise it has no rules for it.
    fn end_of_cilium_restart(&self) -> Option<Time> {
        let holder = self.spec.holder.as_ref().filter(|holder| self.lacks_cilium(holder))?;
        let stopped = self.planner.fleet.get(holder)?.cilium_stopped;
        let moved = self.planner.book.get(self.spec.address)?.notes.moved.as_ref();
        moved.is_none_or(|(_, at)| *at <= stopped).then_some(stopped + CILIUM_RESTART)
    }

    fn is_full(&self, name: &str) -> bool {
        self.spec.purpose == Purpose::Service && self.planner.book.load(name).may_hold >= MAX_PER_NODE as isize
    }

    fn is_placed(&self, name: &str) -> bool {
        self.spec.planned().any(|node| node == name)
    }

    /// Why a node should not be made the holder.
    pub fn objection_as_holder(&self, name: &str) -> Option<Objection> {
        let held = self.planner.book.load(name).by_pool.get(&self.spec.pool).copied().unwrap_or_default();
        let has_sibling = self.group.iter().any(|(spec, _)| spec.is_holder(name));
        self.objection(name, false)
            .or(((held >= self.cap || (self.spec.settings.bgp.is_some() && self.is_full(name))) && !has_sibling)
                .then_some(Objection::Full))
    }

    /// When the benefit of the doubt ends for a node of the plan.
    pub fn next_doubt(&self) -> Option<Time> {
        let ends = self
            .spec
            .planned()
            .filter_map(|node| self.planner.fleet.get(node))
            .filter(|member| !member.faltered.is_zero());
        let owners = self.group.iter().flat_map(|(spec, _)| &spec.owners);
        let settling = owners.filter_map(|owner| self.planner.endpoints.settles(owner, self.planner.now));
        let ends = ends.map(|member| member.faltered + FALTER_GRACE).chain(self.end_of_cilium_restart());
        ends.chain(settling).filter(|end| *end > self.planner.now).min()
    }

    pub fn weight(&self, name: &str) -> i32 {
        let labels = self.planner.fleet.get(name).map(Member::labels);
        self.preferences
            .iter()
            .filter(|(_, selector)| labels.is_some_and(|labels| selector.matches(labels)))
            .map(|pair| pair.0)
            .sum()
    }

    pub fn group_size(&self) -> isize {
        self.group.len() as isize
    }

    /// The newest choice of holder among the addresses that must be with this one, if it is newer than this one's.
    pub fn sibling_holder(&self) -> Option<&'a str> {
        let placed = self.group.iter().filter(|(spec, _)| spec.holder.is_some());
        placed
            .max_by_key(|(spec, _)| (spec.term, Reverse(spec.address)))?
            .0
            .holder
            .as_deref()
            .filter(|node| !self.spec.is_holder(node))
    }

    pub fn best_holder(&self) -> Option<&'a str> {
        let label = names::has_ip(self.spec.address);
        let candidates =
            self.members().filter(|(name, _)| !self.spec.is_holder(name) && self.objection_as_holder(name).is_none());
        // Addresses that must stay together are all moved before any has arrived.
        let going =
            self.group.iter().find_map(|(spec, _)| spec.successor.as_deref().filter(|node| !spec.is_holder(node)));
        let sibling = going.or(self.sibling_holder());
        let rank = |(name, member): &(&str, &Member)| {
            // A node that carries the label may still have the address, from an assignment that was deleted.
            let had = member.labels().contains_key(&label)
                || self.planner.lost.get(&self.spec.address).is_some_and(|node| node == name);
            let new_to_it = (!had, sibling != Some(name));
            (member.suspect, new_to_it, Reverse(self.weight(name)), self.planner.book.load(name).held)
        };
        candidates.min_by_key(rank).map(|pair| pair.0)
    }

    /// Keeps the standbys that still qualify, in their order, and fills up.
    pub fn standbys(&self, holder: Option<&str>) -> Vec<String> {
        let everyone = self.spec.purpose == Purpose::ControlPlane
            || self.spec.settings.bgp.as_ref().is_some_and(|bgp| !bgp.is_single());
        let wanted = if everyone { MOST_STANDBYS } else { STANDBYS };
        let siblings =
            self.group.iter().filter(|(spec, _)| spec.address != self.spec.address && spec.holder.as_deref() == holder);
        let old_holder = self.spec.holder.iter().filter(|_| everyone);
        let mut chosen = Vec::<&str>::new();
        for node in self.spec.standbys.iter().chain(old_holder).chain(siblings.flat_map(|(spec, _)| &spec.standbys)) {
            if Some(node.as_str()) != holder
                && !chosen.contains(&node.as_str())
                && self.objection(node, self.is_placed(node)).is_none()
            {
                chosen.push(node);
            }
        }
        if holder.is_none() && self.spec.purpose != Purpose::ControlPlane {
            chosen.clear();
        } else if chosen.iter().filter(|node| !self.lacks_cilium(node)).count() < wanted {
            let more = self.next_on_ring(holder.unwrap_or_default(), &chosen);
            chosen.extend(more);
        }
        // The others wait for the first one's turn, which is wasted on a node with no agent or no Cilium.
        chosen.sort_by_key(|node| {
            let member = self.planner.fleet.get(node);
            let no_agent = member.is_none_or(|member| member.liveness >= Liveness::Silent || member.report.is_none());
            (no_agent, self.lacks_cilium(node))
        });
        chosen.into_iter().take(wanted).map(String::from).collect()
    }

    fn next_on_ring(&self, holder: &str, chosen: &[&str]) -> Vec<&'a str> {
        let zone = |member: &'a Member| member.labels().get(ZONE_LABEL);
        let (home, start) = (self.planner.fleet.get(holder).and_then(zone), names::stable_hash(holder));
        let any_control_plane = self.spec.purpose == Purpose::ControlPlane;
        let candidates = self.members().filter(|(name, _)| {
            *name != holder && !chosen.contains(name) && self.objection(name, any_control_plane).is_none()
        });
        let class = |name: &str, member: &'a Member| {
            (
                member.suspect || self.spec.is_holder(name),
                home.is_some() && zone(member) == home,
                Reverse(self.weight(name)),
            )
        };
        let mut ring: Vec<_> = candidates
            .map(|(name, member)| (class(name, member), names::stable_hash(name).wrapping_sub(start), name))
            .collect();
        ring.sort_unstable();
        let heirs = &self.planner.book.load(holder).by_heir;
        let near = ring.iter().take(RING).take_while(|next| next.0 == ring[0].0).enumerate();
        let first = near
            .min_by_key(|(_, next)| heirs.get(next.2).copied().unwrap_or_default())
            .filter(|_| chosen.is_empty())
            .map_or(0, |pair| pair.0);
        let best_class = ring.iter().take_while(|next| next.0 == ring[0].0).count();
        ring[..best_class].rotate_left(first);
        ring.into_iter().map(|next| next.2).collect()
    }

    /// Why no node can be the holder.
    pub fn why_nowhere(&self) -> Problem {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for (name, objection) in self.members().filter_map(|(name, _)| Some((name, self.objection_as_holder(name)?))) {
            nodes.entry(objection).or_default().push(name);
        }
        let reason = match nodes.keys().last() {
            Some(objection @ (Objection::Full | Objection::NoEndpoint)) => objection.reason(),
            _ => Reason::NoEligibleNode,
        };
        let line = |(objection, names): (&Objection, &Vec<&str>)| {
            format!(
                "{}{}: {}",
                names[..names.len().min(3)].join(", "),
                if names.len() > 3 { " and others" } else { "" },
                objection.text()
            )
        };
        let lines: Vec<_> = nodes.iter().map(line).collect();
        reason.because(format!(
            "no node can serve it. {}",
            if lines.is_empty() { "The cluster has no Node".into() } else { lines.join("; ") }
        ))
    }
}
