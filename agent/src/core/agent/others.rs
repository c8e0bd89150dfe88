//! What the agent does about other nodes: it takes their reports, and shares connections and egress traffic with them.

use std::collections::BTreeMap;

use holdfast_cluster::change::{Change, Object};
use holdfast_crds::{Address, VipNode};

use super::Agent;
use crate::connections::Need;
use crate::core::io::Output;
use crate::egress::Local;

impl Agent {
    pub(super) fn observe_vip_nodes(&mut self, change: Change<VipNode>) {
        let requests = |node: &VipNode| node.status.clone().unwrap_or_default();
        let is_ours = |node: &&VipNode| node.name() == self.name;
        let ours = match &change {
            Change::Listed(listed) => Some(listed.iter().find(is_ours).map(requests).unwrap_or_default()),
            Change::Applied(node) => Some(node).filter(is_ours).map(requests),
            Change::Deleted(node) => is_ours(&node).then(Default::default),
        };
        if let Some(requests) = ours {
            self.set_lease_requests(requests.lease_requests);
            self.node.ownership.set_probe_ahead(requests.spares);
        }
        let mut specs = BTreeMap::new();
        match change {
            Change::Listed(listed) => {
                specs.extend(self.peer_nodes.keys().chain([&self.name]).map(|node| (node.clone(), None)));
                specs.extend(listed.into_iter().map(|node| (node.name().to_owned(), Some(node.spec))));
            }
            Change::Applied(node) => specs.extend([(node.name().to_owned(), Some(node.spec))]),
            Change::Deleted(node) => specs.extend([(node.name().to_owned(), None)]),
        }
        if let Some(ours) = specs.remove(&self.name) {
            self.reports.vip_node.stored = Some(ours);
            self.report_channel();
            self.report_egress();
        }
        let (mut nodes, mut keys_changed) = (Vec::new(), false);
        for (node, spec) in specs {
            let spec = spec.unwrap_or_default();
            keys_changed |= self.connections.set_key(&node, spec.replication.as_ref());
            if spec.heeds_handovers {
                self.heeding.insert(node.clone());
            } else {
                self.heeding.remove(&node);
            }
            self.lookout.set_request(&node, spec.unwatched_addresses);
            nodes.push((node, spec.links));
        }
        let mut links_changed = false;
        for (node, links) in &nodes {
            let old = if links.is_empty() {
                self.peer_nodes.remove(node)
            } else {
                self.peer_nodes.insert(node.clone(), links.clone())
            };
            links_changed |= old.unwrap_or_default() != *links;
        }
        // Every agent hears of every report, and most are about something else.
        if links_changed || keys_changed {
            self.save_soon();
            self.node.ownership.set_peer_nodes(nodes);
            self.review_surroundings();
        }
    }

    /// This node's links or the other nodes have changed.
    pub(super) fn review_surroundings(&mut self) {
        self.egress.mark_dirty();
        self.connections.surroundings_changed(&self.node.ownership.env);
        self.review_connections(self.connections.addresses());
    }

    pub(super) fn review_connections(&mut self, addresses: impl IntoIterator<Item = Address>) {
        for address in addresses {
            self.egress.touch_address(address);
            let spec = self.assignments.get(&address).map(|assignment| &assignment.spec);
            let (holding, reported) = (self.node.standing(address).is_holding(), self.connections.progress(address));
            self.connections.review(&self.name, address, spec, holding, &self.node.ownership.env);
            if self.connections.progress(address) != reported {
                self.reports.drain_progressed(address);
            }
        }
        while let Some(need) = self.connections.poll() {
            match need {
                Need::ConnectionRules(address, care) => self.node.dataplane.set_connection_rules(address, care),
                Need::Track(order) => self.node.out.push_back(Output::Track(order)),
                Need::Ping(to) => self.node.out.push_back(Output::Ping(to)),
            }
        }
    }

    /// Returns whether the outlets have changed.
    pub(super) fn review_egress(&mut self) -> bool {
        let local = |address| Local {
            holding: self.node.standing(address).is_holding(),
            care: self.connections.care(address),
            gateway: self.node.dataplane.gateway_of(address),
        };
        let Some(outlets) = self.egress.poll(&self.name, &self.node.ownership.env, local) else { return false };
        if !outlets.layout.rules.is_empty() {
            self.save_soon();
        }
        self.node.dataplane.set_egress(outlets);
        self.report_egress();
        true
    }

    pub(super) fn report_egress(&mut self) {
        let writer = &mut self.reports.vip_node;
        // What has been reported, perhaps by the last agent, stands until the pods have been read.
        if let Some(Some(stored)) = writer.stored.as_ref().filter(|_| !self.egress.has_counted()) {
            writer.wanted.egress.clone_from(&stored.egress);
        }
        self.egress.report(&mut writer.wanted.egress, self.node.settings.egress_error.as_ref(), self.node.now());
    }

    /// What the last agent has published stands until the tracker has started, so that other nodes keep the key.
    pub(super) fn report_channel(&mut self) {
        let writer = &mut self.reports.vip_node;
        let stored = || writer.stored.as_ref()?.as_ref()?.replication.as_ref();
        let is_needed = !self.informed || self.connections.replicates();
        writer.wanted.replication = self.connections.channel().or_else(stored).filter(|_| is_needed).cloned();
    }
}
