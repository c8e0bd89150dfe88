//! Puts what the watches deliver into the cache, and says what has changed.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::change::{self, Change, Object};
use holdfast_cluster::cilium::configured_mode;
use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::{
    ConfigMap, EndpointSlice, Lease, Meta, NetworkPolicy, Node, Plain, Policy, Service, ServiceCidr,
};
use holdfast_crds::names::{DHCP_MAC, LAST_ADDRESSES};
use holdfast_crds::{Address, BgpPeer, VipAssignment, VipNode, VipNodeSpec};

use super::nodes::AgentChange;
use super::{Cache, put};

/// A change to the cache, which already has the new state.
pub enum Changed {
    /// `old` is absent for a new assignment.
    Assignment {
        address: Address,
        old: Option<Box<VipAssignment>>,
    },
    /// An assignment that had the name of another address has been deleted.
    MisnamedAssignmentDeleted,
    ServiceAdded(String),
    /// The Service has been deleted, asks for something else, or has lost an address. `published`
    /// is its former status.
    ServiceEdited {
        key: String,
        published: Vec<Address>,
    },
    /// The Service has changed in a way that asks for nothing new.
    ServiceStatus(String),
    Endpoints {
        service: String,
    },
    Node {
        name: String,
        affects_scheduling: bool,
    },
    Report(ReportChange),
    Agent {
        node: String,
        change: AgentChange,
    },
    CiliumNode {
        name: String,
        old: Option<Box<Meta>>,
    },
    /// `addresses` are those that the policy named before, or names now.
    Policy {
        name: String,
        addresses: Vec<Address>,
    },
    /// Some policy has changed, and each has a [`Changed::Policy`] too.
    Policies,
    /// Cilium's ConfigMap sets another mode.
    CiliumConfig,
    Peer(String),
    /// Only the pool's status or metadata has changed.
    PoolStatus(String),
    /// All pools have been checked again, after an edit of one or a change to the topology.
    Pools {
        is_edited: bool,
    },
    Namespaces,
    NetworkPolicies,
    ServiceCidrs,
    ApiServers,
}

/// A change to a VipNode.
pub struct ReportChange {
    pub node: String,
    pub agent: AgentChange,
    /// The VipNode is new, or its status has changed.
    pub affects_requests: bool,
    /// The ports on which its programs listen have changed.
    pub affects_listeners: bool,
    /// The addresses whose entries in its `egress` list have changed.
    pub egress_entries: Vec<Address>,
    /// Its tunnel has come or gone, its `egress` list has begun or ceased to be full, or its Cilium
    /// has changed.
    pub affects_all_egress: bool,
    /// The holders that the old or the new report has taken over from.
    pub taken_from: Vec<String>,
}

impl Cache {
    /// An assignment that is not named after its address is left out, because only the name keeps
    /// an address from being given out twice.
    pub fn set_assignments(&mut self, change: Change<VipAssignment>) -> Vec<Changed> {
        let mut changes = Vec::new();
        if change.is_outdated(|assignment| self.stored(assignment.spec.address)) {
            return changes;
        }
        let known = self.assignments.keys().chain(&self.misnamed).map(|address| address.name());
        for (name, new) in change.by_key(|assignment| assignment.name().to_owned(), known) {
            let Some(address) = Address::from_name(&name) else { continue };
            if new.as_ref().is_some_and(|new| new.spec.address != address) {
                self.misnamed.insert(address);
            } else if self.misnamed.remove(&address) && new.is_none() {
                changes.push(Changed::MisnamedAssignmentDeleted);
            } else if self.stored(address).map(content) != new.as_ref().map(content) {
                let old = put(&mut self.assignments, address, new).map(Box::new);
                changes.push(Changed::Assignment { address, old });
            }
        }
        changes
    }

    pub fn set_services(&mut self, change: Change<Service>) -> Vec<Changed> {
        let mut changes = Vec::new();
        if change.is_outdated(|service| self.services.get(&service.key())) {
            return changes;
        }
        for (key, service) in change.by_key(Service::key, self.services.keys().cloned()) {
            let old = self
                .services
                .set(&key, service.filter(|service| service.spec.kind == "LoadBalancer"));
            changes.push(match old {
                None => Changed::ServiceAdded(key),
                Some(old) if self.services.get(&key).is_some_and(|new| !is_edited(&old, new)) => {
                    Changed::ServiceStatus(key)
                }
                Some(old) => Changed::ServiceEdited {
                    key,
                    published: old.published().map(Address).collect(),
                },
            });
        }
        changes
    }

    /// `covered` has the names of the Services whose slices the watch covers, unless it covers all.
    pub fn set_slices(
        &mut self,
        change: Change<EndpointSlice>,
        covered: Option<BTreeSet<String>>,
        now: Time,
    ) -> Vec<Changed> {
        let mut affected = match change {
            Change::Listed(slices) => {
                self.endpoints.restart(covered);
                for slice in &slices {
                    self.endpoints.set(slice, true, now);
                }
                self.services.keys().cloned().collect()
            }
            Change::Applied(slice) => Vec::from_iter(self.endpoints.set(&slice, true, now)),
            Change::Deleted(slice) => Vec::from_iter(self.endpoints.set(&slice, false, now)),
        };
        affected.retain(|service| self.services.get(service).is_some());
        affected.into_iter().map(|service| Changed::Endpoints { service }).collect()
    }

    pub fn set_nodes(&mut self, change: Change<Node>, now: Time) -> Vec<Changed> {
        let mut changes = Vec::new();
        if change.is_outdated(|node| self.nodes.get(node.name())?.node.as_ref()) {
            return changes;
        }
        for (name, node) in change.by_name(self.nodes.all.keys()) {
            let info = self.nodes.entry(&name, now);
            let before = info.profile();
            info.set_node(node, now);
            let has_label_error =
                info.report.as_ref().is_some_and(|report| report.label_error.is_some());
            changes.push(Changed::Node {
                name,
                affects_scheduling: info.profile() != before || has_label_error,
            });
        }
        changes
    }

    pub fn set_reports(&mut self, change: Change<VipNode>, now: Time) -> Vec<Changed> {
        let mut changes = Vec::new();
        if let Change::Applied(report) = &change
            && let Some(known) =
                self.nodes.get(report.name()).and_then(|info| info.report_version.as_ref())
            && change::is_older(report.version(), known)
        {
            return changes;
        }
        for (node, object) in change.by_name(self.nodes.all.keys()) {
            let info = self.nodes.entry(&node, now);
            info.report_version = object.as_ref().map(|object| object.version().into());
            let (report, status) =
                object.map(|object| (object.spec, object.status.unwrap_or_default())).unzip();
            let old_requests = std::mem::replace(&mut info.requests, status.unwrap_or_default());
            let old = info.report.as_ref();
            let new = report.as_ref();
            let had = info.part_in_egress();
            let mut change = ReportChange {
                node,
                affects_requests: old_requests != info.requests || old.is_none(),
                affects_listeners: old.map(|old| &old.listeners) != new.map(|new| &new.listeners),
                egress_entries: changed_egress_entries(old, new),
                affects_all_egress: false,
                taken_from: old
                    .into_iter()
                    .chain(new)
                    .flat_map(|report| &report.taken_over)
                    .map(|taken| taken.from.clone())
                    .collect(),
                agent: info.set_report(report, now),
            };
            change.affects_all_egress = had != info.part_in_egress();
            changes.push(Changed::Report(change));
        }
        changes
    }

    /// Takes the agents' part of an event on the watch of Leases, which may be empty.
    pub fn set_leases(
        &mut self,
        leases: BTreeMap<String, Option<Lease>>,
        listed: bool,
        forgive_gaps: bool,
        calendar: Calendar,
        now: Time,
    ) -> Vec<Changed> {
        let mut agents = BTreeMap::new();
        let mut silenced = Vec::new();
        for (name, lease) in leases {
            match lease {
                Some(lease) => {
                    agents.extend(self.nodes.observe_lease(&lease, listed, calendar, now))
                }
                None => silenced.extend(self.nodes.remove_lease(&name)),
            }
        }
        for node in silenced.into_iter().chain(self.nodes.age(now, forgive_gaps)) {
            agents.entry(node).or_default().affects_scheduling = true;
        }
        agents.into_iter().map(|(node, change)| Changed::Agent { node, change }).collect()
    }

    pub fn set_cilium_nodes(&mut self, change: Change<Plain>, now: Time) -> Vec<Changed> {
        let mut changes = Vec::new();
        for (name, new) in change.by_name(self.nodes.all.keys()) {
            let old =
                self.nodes.entry(&name, now).set_cilium_node(new.map(|new| new.metadata), now);
            changes.push(Changed::CiliumNode { name, old: old.map(Box::new) });
        }
        changes
    }

    pub fn set_cilium_config(&mut self, change: Change<ConfigMap>) -> Vec<Changed> {
        let config = change.by_name(std::iter::empty()).into_values().flatten().next();
        let mode = config.as_ref().map(configured_mode);
        let is_change = std::mem::replace(&mut self.cilium_config, mode) != mode;
        Vec::from_iter(is_change.then_some(Changed::CiliumConfig))
    }

    pub fn set_policies(&mut self, change: Change<Policy>) -> Vec<Changed> {
        let mut changes = vec![Changed::Policies];
        for (name, policy) in change.by_name(self.policies.all.keys()) {
            changes
                .push(Changed::Policy { addresses: self.policies.set(name.clone(), policy), name });
        }
        changes
    }

    pub fn set_peers(&mut self, change: Change<BgpPeer>) -> Vec<Changed> {
        let mut changes = Vec::new();
        if change.is_outdated(|peer| self.peers.get(peer.name())) {
            return changes;
        }
        for (name, peer) in change.by_name(self.peers.keys()) {
            put(&mut self.peers, name.clone(), peer);
            changes.push(Changed::Peer(name));
        }
        changes
    }

    pub fn set_namespaces(&mut self, change: Change<Plain>) -> Vec<Changed> {
        for (name, namespace) in change.by_name(self.namespaces.keys()) {
            put(&mut self.namespaces, name, namespace.map(|namespace| namespace.metadata.labels));
        }
        vec![Changed::Namespaces]
    }

    pub fn set_network_policies(&mut self, change: Change<NetworkPolicy>) -> Vec<Changed> {
        let key = |policy: &NetworkPolicy| {
            (policy.metadata.namespace.clone(), policy.metadata.name.clone())
        };
        for (key, policy) in change.by_key(key, self.network_policies.keys().cloned()) {
            put(&mut self.network_policies, key, policy);
        }
        vec![Changed::NetworkPolicies]
    }

    pub fn set_service_cidrs(&mut self, change: Change<ServiceCidr>) -> Vec<Changed> {
        for (name, found) in change.by_name(self.service_cidrs.keys()) {
            put(&mut self.service_cidrs, name, found.map(|found| found.spec.cidrs));
        }
        vec![Changed::ServiceCidrs]
    }

    pub fn set_api_servers(&mut self, servers: Vec<std::net::SocketAddr>) -> Vec<Changed> {
        // The last API server to stop empties the list.
        if servers.is_empty() || self.api_servers == servers {
            return Vec::new();
        }
        self.api_servers = servers;
        vec![Changed::ApiServers]
    }
}

fn changed_egress_entries(old: Option<&VipNodeSpec>, new: Option<&VipNodeSpec>) -> Vec<Address> {
    let entries = old.into_iter().flat_map(|old| &old.egress);
    let mut before: BTreeMap<_, _> = entries.map(|entry| (entry.address, entry)).collect();
    let mut changed = Vec::new();
    for entry in new.into_iter().flat_map(|new| &new.egress) {
        if before.remove(&entry.address) != Some(entry) {
            changed.push(entry.address);
        }
    }
    changed.extend(before.into_keys());
    changed
}

/// The version alone does not identify an assignment: after a restore of etcd, a different write
/// can get the same one.
fn content(assignment: &VipAssignment) -> impl PartialEq {
    (assignment.version(), &assignment.spec, &assignment.status)
}

/// Whether the Service asks for something else, or has lost an address from its status.
fn is_edited(old: &Service, new: &Service) -> bool {
    fn requests(service: &Service) -> impl Iterator<Item = (&String, &String)> {
        service
            .metadata
            .annotations
            .iter()
            .filter(|(key, _)| ![LAST_ADDRESSES, DHCP_MAC].contains(&key.as_str()))
    }
    old.spec != new.spec
        || old.metadata.labels != new.metadata.labels
        || !requests(old).eq(requests(new))
        || old.published().any(|ip| !new.publishes(Address(ip)))
}
