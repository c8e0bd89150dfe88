//! The nodes: their Node objects, their agents' reports, and whether those agents are alive.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::{Labels, Lease, Node};
use holdfast_crds::report::CiliumAgent;
use holdfast_crds::timing::{AGENT_LEASE, SILENT_NODE};
use holdfast_crds::{Address, Family, VipNodeSpec, names};
use k8s_openapi::jiff::Timestamp;

use super::cilium_node::CiliumNode;

/// The leader's renewals arrive every two seconds. After a longer gap, this replica may have missed anything.
const CONTACT_GAP: Duration = Duration::from_secs(6);
const CONTROL_PLANE_ROLES: [&str; 2] = ["node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Liveness {
    Alive,
    /// It keeps what it has, and gets nothing new.
    #[default]
    Unknown,
    /// Its Lease has run out.
    Silent,
    /// It has been silent for so long that freed addresses no longer wait for it.
    LongSilent,
}

#[derive(Default)]
pub struct Member {
    pub node: Option<Node>,
    pub report: Option<VipNodeSpec>,
    pub report_version: Option<String>,
    pub lease_version: Option<String>,
    pub cilium: Option<CiliumNode>,
    /// When its agent reported that Cilium no longer runs.
    pub cilium_stopped: Time,
    pub liveness: Liveness,
    /// A standby has taken over from it since its agent was last heard.
    pub suspect: bool,
    /// When a link or a peering of its last went down.
    pub faltered: Time,
    renewed: Time,
}

/// What placement reads of a Node, so that other changes to it wake nothing.
#[derive(PartialEq)]
pub struct Profile(Labels, bool, bool, Vec<IpAddr>);

impl Member {
    pub fn labels(&self) -> &Labels {
        const NONE: &Labels = &Labels::new();
        self.node.as_ref().map_or(NONE, |node| &node.metadata.labels)
    }

    pub fn is_drained(&self) -> bool {
        self.node
            .as_ref()
            .and_then(|node| node.metadata.annotations.get(names::DRAIN))
            .is_some_and(|value| value == "true")
    }

    pub fn is_ready(&self) -> bool {
        self.node.as_ref().is_some_and(|node| {
            node.condition("Ready").is_none_or(|ready| ready == "True")
                && node.condition("NetworkUnavailable") != Some("True")
        })
    }

    /// An agent that is too old to say whether Cilium runs is believed to have it if its node has a CiliumNode.
    pub fn has_cilium(&self) -> bool {
        match self.report.as_ref().and_then(|report| report.cilium) {
            Some(state) => state == CiliumAgent::Running,
            None => self.cilium.is_some(),
        }
    }

    /// Only an agent's own report counts against its node.
    pub fn lacks_cilium(&self) -> bool {
        self.report.as_ref().and_then(|report| report.cilium).is_some_and(|state| state != CiliumAgent::Running)
    }

    pub fn is_control_plane(&self) -> bool {
        CONTROL_PLANE_ROLES.iter().any(|role| self.labels().contains_key(*role))
    }

    pub fn profile(&self) -> Option<Profile> {
        let ours = |label: &str| label.starts_with(names::HAS_IP_PREFIX) || label == names::KUBE_VIP_HAS_IP;
        let labels =
            self.labels().iter().filter(|(label, _)| !ours(label)).map(|(label, value)| (label.clone(), value.clone()));
        Some(Profile(labels.collect(), self.is_drained(), self.is_ready(), self.node.as_ref()?.ips().collect()))
    }

    /// The node's own addresses: its Node's, then those on its links.
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        let links = self.report.iter().flat_map(|report| &report.links);
        let on_links =
            links.flat_map(|link| link.addresses.iter().filter(|own| !link.is_extra(own)).map(|own| own.addr()));
        self.node.iter().flat_map(Node::ips).chain(on_links)
    }

    /// Its own address in the family of a VIP, preferring the VIP's subnet.
    pub fn ip_beside(&self, vip: Address) -> Option<IpAddr> {
        let usable = |ip: &IpAddr| Family::of(*ip) == vip.family() && *ip != vip.0 && Address(*ip).is_usable();
        let link = self.report.as_ref().and_then(|report| holdfast_crds::Link::serving(&report.links, vip, None));
        let of_node = self.node.iter().flat_map(Node::ips);
        of_node.chain(link.and_then(|link| link.own_address(vip.0))).chain(self.ips()).find(usable)
    }
}

#[derive(Default)]
pub struct Fleet {
    pub members: BTreeMap<String, Member>,
    contact: Option<Time>,
    aged: Time,
}

impl Fleet {
    pub fn get(&self, node: &str) -> Option<&Member> {
        self.members.get(node)
    }

    pub fn entry(&mut self, node: &str, now: Time) -> &mut Member {
        self.members.entry(node.into()).or_insert_with(|| Member { renewed: now, ..Member::default() })
    }

    pub fn liveness(&self, node: &str) -> Liveness {
        self.get(node).map_or(Liveness::LongSilent, |member| member.liveness)
    }

    /// Notes an agent's Lease. Returns its node if that changes what the node can be given.
    pub fn observe_lease(&mut self, lease: &Lease, listed: bool, calendar: Calendar, now: Time) -> Option<String> {
        let node =
            lease.spec.holder_identity.as_ref().filter(|node| names::agent_lease(node) == lease.metadata.name)?;
        let member = self.entry(node, now);
        let before = member.lease_version.replace(lease.metadata.resource_version.clone());
        if before == member.lease_version {
            return None;
        }
        // Another machine's clock is only a hint. If it is wrong, the next renewal says so.
        let date = lease.spec.renew_time.as_ref().and_then(|date| date.parse::<Timestamp>().ok());
        let recent =
            date.is_some_and(|date| calendar.unix_millis(now) - date.as_millisecond() < AGENT_LEASE.as_millis() as i64);
        if listed && before.is_none() && !recent {
            return None;
        }
        let was = (member.liveness, member.suspect);
        (member.liveness, member.suspect, member.renewed) = (Liveness::Alive, false, now);
        (was != (Liveness::Alive, false)).then(|| node.clone())
    }

    /// Ages the Leases up to an event on their watch, which shows that the watch is current. Returns the nodes
    /// whose liveness has changed.
    pub fn age(&mut self, now: Time, unbroken_only: bool) -> BTreeSet<String> {
        let broken = self.contact.replace(now).is_none_or(|last| now > last + CONTACT_GAP);
        let mut changed = BTreeSet::new();
        if !broken && now < self.aged + Duration::from_millis(500) {
            return changed;
        }
        self.aged = now;
        for (name, member) in &mut self.members {
            if broken && unbroken_only {
                member.renewed = now;
            }
            let liveness = match now.saturating_sub(member.renewed) {
                age if age > SILENT_NODE => Liveness::LongSilent,
                age if age > AGENT_LEASE => Liveness::Silent,
                _ => continue,
            };
            if liveness > member.liveness {
                member.liveness = liveness;
                changed.insert(name.clone());
            }
        }
        changed
    }
}
