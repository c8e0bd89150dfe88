//! Keeps connections alive when an address moves, and spreads an address over several nodes.
//!
//! A node passes the packets of flows that it does not know to the nodes that may have them, as
//! [`search`] says. With replication, standbys also keep copies of the holder's connections.
//! This module decides on the firewall's [`ConnectionRules`], and on the orders for the
//! [`tracker`], which reads and writes the kernel's table of connections.

mod hops;
mod passer;
mod passing;
mod search;
#[cfg(test)]
mod tests;
pub mod tracker;
mod trials;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_cluster::metric::Metric;
use holdfast_cluster::time::Time;
use holdfast_crds::connections::DrainProgress;
use holdfast_crds::{Address, VipAssignmentSpec, VipNode, VipNodeSpec};
use serde::{Deserialize, Serialize};

use self::passer::Passer;
use crate::feature::{Event, Feature, Need, View};
use crate::io::{Input, Output};
use crate::model::action::AddressReport;
use crate::model::connections::{ConnectionRules, Passing};
use crate::model::env::Env;
use crate::model::frame::{Body, Frame};
use crate::model::maps::SetOrRemove;
use crate::model::tracking::{
    ConnectionRole, Contact, Order, Partners, PeerEndpoints, TrackerStatus,
};

/// A count that has changed, but not to zero, is reported no more often than this.
const BETWEEN_REPORTS: Duration = Duration::from_secs(5);

/// What a node has published for the replication channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishedKey {
    pub key: String,
    pub port: u16,
}

#[derive(Default)]
pub struct Connections {
    /// Only the addresses that have [`ConnectionRules`] have an entry.
    entries: BTreeMap<Address, Entry>,
    passer: Passer,
    /// The addresses whose connections this node may have, as a holder or in a drain.
    carried: BTreeSet<Address>,
    pub keys: BTreeMap<String, PublishedKey>,
    /// What the tracker has been told of the other nodes and of this one's links. The tracker gets
    /// the endpoints as its first order.
    endpoints: Option<PeerEndpoints>,
    status: TrackerStatus,
}

struct Entry {
    rules: ConnectionRules,
    /// The tracker has no part in an address that is neither drained nor replicated.
    role: Option<ConnectionRole>,
    /// The count to report, and when it was taken.
    progress: Option<(DrainProgress, Time)>,
}

fn track(order: Order) -> Need {
    Need::Output(Output::Track(order))
}

impl Feature for Connections {
    fn on_change(&mut self, event: Event, view: &View, needs: &mut Vec<Need>) {
        let affected = match event {
            Event::Address(address) => vec![address],
            Event::Network => self.update_endpoints(view.env, needs),
            Event::VipNode(node, object) if node != view.node() && self.set_key(node, object) => {
                needs.push(Need::Save);
                self.update_endpoints(view.env, needs)
            }
            Event::Silence => {
                self.passer.hasten_trials(view.env.now);
                self.passer.addresses().collect()
            }
            Event::Input(&Input::Frame(_, Frame { from, body: Body::Trial(address), .. }))
                if self.passer.trial_returned(address, from, view.env.now) =>
            {
                needs.push(Need::Report);
                vec![address]
            }
            Event::Input(Input::Tracker(status)) => {
                needs.push(Need::Report);
                self.set_status(status)
            }
            _ => return,
        };
        for address in affected {
            self.update_address(address, view, needs);
        }
    }

    fn poll(&mut self, view: &View, needs: &mut Vec<Need>) {
        for address in self.passer.poll(view, needs) {
            self.update_address(address, view, needs);
        }
    }

    fn poll_timeout(&self) -> Option<Time> {
        self.passer.poll_timeout()
    }

    /// What the last agent has published stands until the tracker has started, so that other nodes
    /// keep the key.
    fn report(&mut self, view: &View, stored: Option<&VipNodeSpec>, report: &mut VipNodeSpec) {
        report.spreads = true;
        report.unreached_nodes = self.passer.unreached(view);
        if !view.plans.is_known()
            || self
                .entries
                .values()
                .flat_map(|entry| &entry.role)
                .any(|role| role.partners.is_some())
        {
            report.replication =
                self.status.channel.clone().or_else(|| stored?.replication.clone());
        }
    }

    fn report_address(&self, address: Address, _: &View, report: &mut AddressReport) {
        report.drain = self.progress(address);
    }
}

impl Connections {
    fn update_address(&mut self, address: Address, view: &View, needs: &mut Vec<Need>) {
        let spec = view.plans.spec(address);
        if spec.is_some_and(|spec| spec.freed) && !self.drains(address) {
            self.carried.remove(&address);
        }
        let spec = spec.filter(|spec| !spec.freed);
        self.update_entry(address, spec, view, needs);
        let serves = view.standing(address).is_holding()
            || spec.is_some_and(|spec| spec.carrying().any(|node| node == view.node()));
        let carries = spec.is_some() && (serves || self.drains(address));
        let has_carried = self.carried.set(address, carries);
        // Before the first order there is nothing to call off, and no tracker to tell.
        if serves && self.endpoints.is_some() {
            needs.push(track(Order::CancelEndDrain(address)));
        } else if has_carried && !carries && !serves {
            // A holder that was cut off has no drain. Its entries would outlive their connections.
            self.start_tracker(view.env, needs);
            needs.push(track(Order::EndDrain(address)));
        }
    }

    fn start_tracker(&mut self, env: &Env, needs: &mut Vec<Need>) {
        if self.endpoints.is_none() {
            self.send_endpoints(env, needs);
        }
    }

    fn drains(&self, address: Address) -> bool {
        self.entries.get(&address).and_then(|entry| entry.role.as_ref()?.drain).is_some()
    }

    fn progress(&self, address: Address) -> Option<DrainProgress> {
        Some(self.entries.get(&address)?.progress?.0)
    }

    /// `spec` is absent if this node has no part in the address.
    fn update_entry(
        &mut self,
        address: Address,
        spec: Option<&VipAssignmentSpec>,
        view: &View,
        needs: &mut Vec<Need>,
    ) {
        let passing = self.passer.update(address, spec, view);
        let is_tracked = |spec: &&VipAssignmentSpec| {
            !spec.draining.is_empty() || spec.settings.connections.replicates()
        };
        let role = spec.filter(is_tracked).map(|spec| {
            role_of(spec, view.node(), view.standing(address).is_holding(), passing.as_ref())
        });
        if role.is_some() {
            self.start_tracker(view.env, needs);
        }
        let new = (passing.is_some() || role.is_some()).then(|| {
            let ConnectionRole { holding, drain, partners, .. } = role.clone().unwrap_or_default();
            let is_planned = partners.is_some_and(|partners| partners.is_planned);
            let rules = ConnectionRules {
                passing,
                translates: is_planned && holding,
                awaits_copies: is_planned && !(holding && self.status.settled.contains(&address)),
            };
            Entry { rules, progress: self.count_to_report(address, drain, view.env.now), role }
        });
        let old = self.entries.set(address, new);
        let new = self.entries.get(&address);
        if old.as_ref().map(|entry| &entry.rules) != new.map(|entry| &entry.rules) {
            needs.push(Need::ConnectionRules(address, new.map(|entry| entry.rules.clone())));
        }
        let role = new.and_then(|entry| entry.role.as_ref());
        if old.as_ref().and_then(|entry| entry.role.as_ref()) != role {
            needs.push(track(Order::Role(address, role.cloned())));
        }
        if old.and_then(|entry| entry.progress) != new.and_then(|entry| entry.progress) {
            needs.push(Need::ReportAddress(address));
        }
    }

    fn count_to_report(
        &self,
        address: Address,
        drain: Option<i64>,
        now: Time,
    ) -> Option<(DrainProgress, Time)> {
        let counted =
            *self.status.draining.get(&address).filter(|progress| Some(progress.id) == drain)?;
        let still_stands = |(last, at): &(DrainProgress, Time)| {
            *last == counted
                || (last.id == counted.id && counted.flows > 0 && now < *at + BETWEEN_REPORTS)
        };
        self.entries
            .get(&address)
            .and_then(|entry| entry.progress)
            .filter(still_stands)
            .or(Some((counted, now)))
    }

    /// Returns the addresses to update.
    fn update_endpoints(&mut self, env: &Env, needs: &mut Vec<Need>) -> Vec<Address> {
        if self.endpoints.is_some() {
            self.send_endpoints(env, needs);
        }
        self.entries.keys().copied().collect()
    }

    fn send_endpoints(&mut self, env: &Env, needs: &mut Vec<Need>) {
        let mut contacts = BTreeMap::new();
        for (node, PublishedKey { key, port }) in &self.keys {
            if let Some(ip) = env.peer_nodes.routed_address(node) {
                contacts.insert(
                    node.clone(),
                    Contact { at: SocketAddr::new(ip, *port), key: key.clone() },
                );
            }
        }
        let endpoints = PeerEndpoints {
            contacts,
            node_ips: env.peer_nodes.addresses(),
            outward: env.outward_links(),
        };
        if self.endpoints.replace(endpoints.clone()) != self.endpoints {
            needs.extend([
                Need::Outward(endpoints.outward.clone()),
                track(Order::Endpoints(endpoints)),
            ]);
        }
    }

    /// Returns whether the node's key has changed.
    fn set_key(&mut self, node: &str, object: Option<&VipNode>) -> bool {
        let published = object.and_then(|object| object.spec.replication.as_ref());
        let new = published.filter(|published| !published.public_key.is_empty()).map(|published| {
            PublishedKey { key: published.public_key.clone(), port: published.port }
        });
        self.keys.set(node.into(), new.clone()) != new
    }

    /// Returns the addresses to update.
    fn set_status(&mut self, status: &TrackerStatus) -> Vec<Address> {
        let mut affected = &self.status.settled ^ &status.settled;
        let recounted = status
            .draining
            .iter()
            .filter(|(address, left)| self.progress(**address) != Some(**left));
        affected.extend(recounted.map(|(address, _)| address));
        self.status = status.clone();
        affected.into_iter().collect()
    }

    pub fn metrics(&self) -> [Metric; 4] {
        let TrackerStatus { draining, replicas, overflows, .. } = &self.status;
        let left = draining
            .iter()
            .map(|(address, left)| (vec![("address", address.to_string())], f64::from(left.flows)));
        [
            self.passer.metric(),
            Metric::gauge(
                "holdfast_draining_connections",
                "The connections that this node still serves for an address that has left it.",
                left,
            ),
            Metric::gauge(
                "holdfast_replicated_connections",
                "The copies of other nodes' connections that this node has.",
                [(Vec::new(), *replicas as f64)],
            ),
            Metric::counter(
                "holdfast_replication_overflows",
                "How often connections were left out because a queue or the table of copies was full.",
                [(Vec::new(), *overflows as f64)],
            ),
        ]
    }
}

fn role_of(
    spec: &VipAssignmentSpec,
    node: &str,
    holding: bool,
    passing: Option<&Passing>,
) -> ConnectionRole {
    let mut kept_clients = Vec::new();
    for (port, rule) in passing.iter().flat_map(|passing| &passing.ports) {
        let kept = rule.affinity.filter(|affinity| affinity.keeps_clients);
        kept_clients.extend(kept.map(|affinity| (*port, affinity.seconds)));
    }
    let is_other = |other: &&String| *other != node;
    let partners = spec.settings.connections.replicates().then(|| Partners {
        is_planned: spec.planned().any(|planned| planned == node),
        holder: spec.holder.iter().find(is_other).cloned(),
        receivers: spec.planned().filter(is_other).cloned().collect(),
        senders: spec.named().filter(is_other).cloned().collect(),
    });
    ConnectionRole {
        holding,
        kept_clients,
        drain: spec.draining.iter().find(|drain| drain.node == node).map(|drain| drain.id),
        partners,
    }
}
