//! The nodes: their Node and CiliumNode objects, their agents' reports, and whether those agents
//! are alive.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::{Labels, Lease, Meta, Node};
use holdfast_crds::cilium::{CiliumAgent, CiliumMode};
use holdfast_crds::egress::{EgressReport, MOST_REPORTED};
use holdfast_crds::label_transfer::LabelTransfer;
use holdfast_crds::report::VipNodeStatus;
use holdfast_crds::timing::{AGENT_LEASE, AGENT_OVERDUE, SILENT_NODE};
use holdfast_crds::{Address, Family, Link, Port, VipAssignmentSpec, VipNodeSpec, names};
use k8s_openapi::jiff::Timestamp;

/// The leader renews its Lease every two seconds. If the watch on Leases is quiet for longer than
/// this, the replica may have missed agents' renewals too.
const CONTACT_GAP: Duration = Duration::from_secs(6);
const BETWEEN_AGINGS: Duration = Duration::from_millis(500);
/// After one agent has started, the next is expected within this time.
const NEXT_AGENT: Duration = Duration::from_millis(1800);
const CONTROL_PLANE_ROLES: [&str; 2] =
    ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];

/// Whether a node's agent renews its Lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liveness {
    Alive,
    /// No renewal has been seen yet. The node keeps what it has, and gets nothing new.
    #[default]
    Unknown,
    /// The Lease has run out.
    Silent,
    /// The Lease ran out so long ago that freed addresses no longer wait for the node.
    LongSilent,
}

/// Everything that is known under one node's name. Each of its objects can exist without the
/// others.
#[derive(Default)]
pub struct NodeInfo {
    pub node: Option<Node>,
    /// Its `egress` list is sorted by address.
    pub report: Option<VipNodeSpec>,
    pub report_version: Option<String>,
    /// The VipNode's status.
    pub requests: VipNodeStatus,
    /// The labels that have been passed on from its Node, and when this replica first saw the
    /// newest of those records.
    pub transfers: Vec<LabelTransfer>,
    pub transferred: Time,
    pub lease_version: Option<String>,
    pub cilium_node: Option<Meta>,
    /// When the operator last added a label to the CiliumNode, unless Cilium has written it since.
    pub cilium_repaired: Option<Time>,

    /// When its agent reported that Cilium no longer runs.
    pub cilium_stopped: Time,
    pub liveness: Liveness,
    /// The node's agent has missed two renewals, although its Lease may not have run out yet.
    pub overdue: bool,
    /// When the Node last ceased to be Ready.
    pub became_unready: Time,

    /// When one of its links last lost carrier.
    pub lost_carrier: Option<Time>,

    /// When one of its links or BGP sessions last went down.
    pub faltered: Time,
    /// When its agent last gave a sign of life, or was given the benefit of the doubt.
    pub renewed: Time,
    /// When it last really gave one.
    pub last_heard: Time,
    /// When its agent began to be heard from, after a time in which it was not.
    joined: Option<Time>,
}

/// What a report or a Lease has shown of a node's agent.
#[derive(Clone, Copy, Default)]
pub struct AgentChange {
    /// The agent has given a sign of life.
    pub is_heard: bool,
    pub affects_scheduling: bool,
}

/// The parts of a Node that scheduling reads. Other changes to a Node wake nothing.
#[derive(PartialEq)]
pub struct Profile {
    labels: Labels,
    drained: bool,
    cordoned: bool,
    ready: bool,
    ips: Vec<IpAddr>,
    pod_cidrs: Vec<String>,
}

impl NodeInfo {
    pub fn labels(&self) -> &Labels {
        const NONE: &Labels = &Labels::new();
        self.node.as_ref().map_or(NONE, |node| &node.metadata.labels)
    }

    pub fn is_drained(&self) -> bool {
        let annotation =
            self.node.as_ref().and_then(|node| node.metadata.annotations.get(names::DRAIN));
        annotation.is_some_and(|value| value == "true")
    }

    pub fn is_cordoned(&self) -> bool {
        self.node.as_ref().is_some_and(|node| node.spec.unschedulable)
    }

    pub fn is_ready(&self) -> bool {
        self.node.as_ref().is_some_and(|node| {
            node.condition("Ready").is_none_or(|ready| ready == "True")
                && node.condition("NetworkUnavailable") != Some("True")
        })
    }

    /// Whether the API makes it look unhealthy, which may be the fault of the API.
    pub fn looks_unhealthy(&self) -> bool {
        self.node.is_some() && self.report.is_some() && (self.is_overdue() || !self.is_ready())
    }

    pub fn has_left(&self) -> bool {
        self.node.is_none() && self.is_silent()
    }

    pub fn is_overdue(&self) -> bool {
        self.overdue || self.is_silent()
    }

    /// Returns whether that changes what the node can be given.
    fn sign_of_life(&mut self, now: Time) -> bool {
        let changed = self.liveness != Liveness::Alive || self.overdue;
        if self.liveness != Liveness::Alive {
            self.joined = Some(now);
        }
        self.liveness = Liveness::Alive;
        self.last_heard = now;
        self.overdue = false;
        self.renewed = now;
        changed
    }

    pub fn set_node(&mut self, node: Option<Node>, now: Time) {
        let was_ready = self.is_ready() || self.node.is_none();
        let transfers = node
            .as_ref()
            .map(|node| LabelTransfer::all_in(&node.metadata.annotations))
            .unwrap_or_default();
        if transfers.iter().any(|new| self.transfers.iter().all(|old| old.id != new.id)) {
            self.transferred = now;
        }
        self.transfers = transfers;
        self.node = node;
        if was_ready && !self.is_ready() {
            self.became_unready = now;
        }
    }

    pub fn transfer_of(&self, address: Address) -> Option<&LabelTransfer> {
        self.transfers.iter().find(|transfer| transfer.addresses.contains(&address))
    }

    /// Whether its agent lists the address among those that it has taken over from `holder`.
    pub fn has_taken(&self, holder: &str, address: Address) -> bool {
        let mut lists = self.report.iter().flat_map(|report| &report.taken_over);
        lists.any(|taken| taken.from == holder && taken.terms.contains_key(&address))
    }

    pub fn is_silent(&self) -> bool {
        self.liveness >= Liveness::Silent
    }

    pub fn cilium(&self) -> Option<CiliumAgent> {
        self.report.as_ref()?.cilium
    }

    /// Until its agent has said whether Cilium runs, a node is believed to have it if there is a
    /// CiliumNode.
    pub fn has_cilium(&self) -> bool {
        match self.cilium() {
            Some(state) => state == CiliumAgent::Running,
            None => self.cilium_node.is_some(),
        }
    }

    /// Whether Cilium is the node's CNI, even if its agent does not run just now.
    pub fn uses_cilium(&self) -> bool {
        self.has_cilium() || self.cilium() == Some(CiliumAgent::Stopped)
    }

    pub fn egress(&self, address: Address) -> Option<&EgressReport> {
        let reports = &self.report.as_ref()?.egress;
        reports.get(reports.binary_search_by_key(&address, |report| report.address).ok()?)
    }

    /// Whether its report may leave out addresses that select none of its pods.
    pub fn has_full_egress_list(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.egress.len() >= MOST_REPORTED)
    }

    pub fn has_tunnel(&self) -> bool {
        self.report.as_ref().is_some_and(|report| report.tunnel.is_some())
    }

    /// What matters to every address that selects pods.
    pub fn part_in_egress(&self) -> (bool, bool, Option<CiliumAgent>, Option<CiliumMode>) {
        let mode = self.report.as_ref().and_then(|report| report.cilium_mode);
        (self.has_tunnel(), self.has_full_egress_list(), self.cilium(), mode)
    }

    /// Returns the old CiliumNode.
    pub fn set_cilium_node(&mut self, new: Option<Meta>, now: Time) -> Option<Meta> {
        let mark = |meta: &Option<Meta>| meta.as_ref()?.annotations.get(names::REPAIRED).cloned();
        if mark(&new) != mark(&self.cilium_node) {
            self.cilium_repaired = mark(&new).map(|_| now);
        }
        std::mem::replace(&mut self.cilium_node, new)
    }

    /// Only an agent's own report counts against its node.
    pub fn lacks_cilium(&self) -> bool {
        self.cilium().is_some_and(|state| state != CiliumAgent::Running)
    }

    /// A port of a Service's address that a pod on the node has as its `hostPort`.
    pub fn host_port_among(&self, spec: &VipAssignmentSpec) -> Option<Port> {
        if !spec.purpose.properties().owned_by_services {
            return None;
        }
        self.report
            .as_ref()?
            .host_ports
            .iter()
            .copied()
            .find(|port| spec.settings.ports.contains(port))
    }

    pub fn is_control_plane(&self) -> bool {
        CONTROL_PLANE_ROLES.iter().any(|role| self.labels().contains_key(*role))
    }

    pub fn profile(&self) -> Option<Profile> {
        let node = self.node.as_ref()?;
        let ips = node.ips().collect();
        let pod_cidrs = node.spec.pod_cidrs.clone();
        let mut labels = Labels::new();
        for (label, value) in self.labels() {
            if !label.starts_with(names::HAS_IP_PREFIX) && label != names::KUBE_VIP_HAS_IP {
                labels.insert(label.clone(), value.clone());
            }
        }
        Some(Profile {
            labels,
            drained: self.is_drained(),
            cordoned: self.is_cordoned(),
            ready: self.is_ready(),
            ips,
            pod_cidrs,
        })
    }

    /// The node's own addresses: its Node's, then those on its links.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        let links = self.report.iter().flat_map(|report| &report.links);
        let on_links = links.flat_map(|link| {
            link.addresses.iter().filter(|own| !link.is_extra(own)).map(|own| own.addr())
        });
        self.node.iter().flat_map(Node::ips).chain(on_links)
    }

    /// The node's own address in the family of a VIP: the Node's, or else one in the VIP's subnet,
    /// or else any.
    pub fn ip_beside(&self, vip: Address) -> Option<IpAddr> {
        let usable = |ip: &IpAddr| {
            Family::of(*ip) == vip.family() && *ip != vip.0 && Address(*ip).is_usable()
        };
        let link = self.report.as_ref().and_then(|report| Link::serving(&report.links, vip, None));
        let of_node = self.node.iter().flat_map(Node::ips);
        of_node.chain(link.and_then(|link| link.own_address(vip.0))).chain(self.ips()).find(usable)
    }

    /// Takes the agent's report.
    pub fn set_report(&mut self, mut report: Option<VipNodeSpec>, now: Time) -> AgentChange {
        if let Some(report) = &mut report {
            report.egress.sort_by_key(|entry| entry.address);
        }
        let had_cilium = !self.lacks_cilium();
        let old = std::mem::replace(&mut self.report, report);
        if had_cilium && self.lacks_cilium() {
            self.cilium_stopped = now;
        }
        if working_parts(self.report.as_ref()) < working_parts(old.as_ref()) {
            self.faltered = now;
        }
        let (Some(old), Some(new)) = (&old, &self.report) else {
            return AgentChange { is_heard: false, affects_scheduling: old != self.report };
        };
        let has_carrier =
            |report: &VipNodeSpec| report.links.iter().filter(|link| link.carrier).count();
        if has_carrier(new) < has_carrier(old) {
            self.lost_carrier = Some(now);
        }
        let VipNodeSpec { lease_error, egress, tunnel, leases, taken_over, avoided_nodes, .. } =
            old.clone();
        let changed = *old
            != VipNodeSpec {
                lease_error,
                egress,
                tunnel,
                leases,
                taken_over,
                avoided_nodes,
                ..new.clone()
            };
        // An agent that may not renew its Lease says so here instead.
        let is_heard = new.lease_error.is_some() && new.lease_error != old.lease_error;
        AgentChange {
            is_heard,
            affects_scheduling: (is_heard && self.sign_of_life(now)) || changed,
        }
    }
}

/// How many links with carrier, subnets on those links, and established BGP sessions a node has.
fn working_parts(report: Option<&VipNodeSpec>) -> usize {
    let Some(report) = report else { return 0 };
    let links: usize =
        report.links.iter().filter(|link| link.carrier).map(|link| link.subnets.len() + 1).sum();
    links + report.peerings.iter().filter(|peering| peering.established).count()
}

#[derive(Default)]
pub struct NodeCache {
    pub all: BTreeMap<String, NodeInfo>,
    /// When the watch on Leases last delivered anything.
    last_contact: Option<Time>,
    last_aged: Time,
}

impl NodeCache {
    pub fn get(&self, name: &str) -> Option<&NodeInfo> {
        self.all.get(name)
    }

    pub fn entry(&mut self, name: &str, now: Time) -> &mut NodeInfo {
        self.all
            .entry(name.into())
            .or_insert_with(|| NodeInfo { renewed: now, ..NodeInfo::default() })
    }

    /// Forgets a node of which no object is left. Returns whether it did.
    pub fn remove_if_gone(&mut self, name: &str) -> bool {
        let is_gone = self.get(name).is_some_and(|info| {
            info.has_left()
                && info.report_version.is_none()
                && info.lease_version.is_none()
                && info.cilium_node.is_none()
        });
        is_gone && self.all.remove(name).is_some()
    }

    /// The nodes that have a Node.
    pub fn registered(&self) -> impl Iterator<Item = (&str, &NodeInfo)> + Clone {
        self.all
            .iter()
            .filter(|(_, info)| info.node.is_some())
            .map(|(name, info)| (name.as_str(), info))
    }

    pub fn is_silent(&self, name: &str) -> bool {
        self.get(name).is_none_or(NodeInfo::is_silent)
    }

    /// The name of the link with which the node would serve the address, or else an empty one. With
    /// BGP it may be that of the default route.
    pub fn link_name(&self, node: &str, spec: &VipAssignmentSpec) -> &str {
        let links =
            self.get(node).and_then(|info| info.report.as_ref()).map(|report| &report.links);
        links.and_then(|links| spec.link_among(links)).map_or("", |link| &link.name)
    }

    /// If agents are starting one after another, returns how long to wait for the next.
    pub fn next_agent_expected(&self, now: Time) -> Option<Time> {
        let end = self.all.values().filter_map(|info| info.joined).max()? + NEXT_AGENT;
        let is_awaited = |(_, info): (_, &NodeInfo)| {
            info.is_ready() && (info.liveness != Liveness::Alive || info.report.is_none())
        };
        (now < end && self.registered().any(is_awaited)).then_some(end)
    }

    /// Takes an agent's Lease. Returns its node if the Lease is a sign of life.
    pub fn observe_lease(
        &mut self,
        lease: &Lease,
        listed: bool,
        calendar: Calendar,
        now: Time,
    ) -> Option<(String, AgentChange)> {
        let name = lease
            .spec
            .holder_identity
            .as_ref()
            .filter(|name| names::agent_lease(name) == lease.metadata.name)?;
        let info = self.entry(name, now);
        let old_version = info.lease_version.replace(lease.metadata.resource_version.clone());
        if old_version == info.lease_version {
            return None;
        }
        // A Lease that is listed for the first time may be years old, and only its date can tell.
        // That date is from another machine's clock. If the clock is wrong, the next renewal shows
        // that the agent is alive.
        let date = lease.spec.renew_time.as_ref().and_then(|date| date.parse::<Timestamp>().ok());
        let recent = date.is_some_and(|date| {
            calendar.unix_millis(now) - date.as_millisecond() < AGENT_LEASE.as_millis() as i64
        });
        if listed && old_version.is_none() && !recent {
            return None;
        }
        Some((
            name.clone(),
            AgentChange { is_heard: true, affects_scheduling: info.sign_of_life(now) },
        ))
    }

    /// Forgets a deleted Lease. Returns its node.
    pub fn remove_lease(&mut self, lease: &str) -> Option<String> {
        let (name, info) =
            self.all.iter_mut().find(|(name, _)| names::agent_lease(name) == lease)?;
        info.lease_version.take().map(|_| name.clone())
    }

    /// Ages the Leases. The caller does this on each event of their watch, which shows that the
    /// watch is current. After a gap in those events, `forgive_gaps` starts every Lease afresh.
    /// Returns the nodes whose liveness has changed.
    pub fn age(&mut self, now: Time, forgive_gaps: bool) -> BTreeSet<String> {
        let after_gap = self.last_contact.replace(now).is_none_or(|last| now > last + CONTACT_GAP);
        let mut changed = BTreeSet::new();
        if !after_gap && now < self.last_aged + BETWEEN_AGINGS {
            return changed;
        }
        self.last_aged = now;
        for (name, info) in &mut self.all {
            if after_gap && forgive_gaps {
                info.renewed = now;
            }
            if now > info.renewed + AGENT_OVERDUE && !std::mem::replace(&mut info.overdue, true) {
                changed.insert(name.clone());
            }
            let liveness = match now.saturating_sub(info.renewed) {
                age if age > SILENT_NODE => Liveness::LongSilent,
                age if age > AGENT_LEASE => Liveness::Silent,
                _ => continue,
            };
            if liveness > info.liveness {
                info.liveness = liveness;
                changed.insert(name.clone());
            }
        }
        changed
    }
}
