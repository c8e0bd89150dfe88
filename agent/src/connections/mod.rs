//! Keeps TCP connections alive when an address moves.
//!
//! After a planned move the new holder passes the packets that it does not know along a [`chain`] to the former
//! holders. With replication, standbys also keep [`replicas`] of the holder's connections. This module decides on the
//! firewall's [`ConnectionRules`], and on the [`role`] of the tracker, which reads and writes the kernel's table of connections.

mod chain;
mod pings;
pub mod replicas;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use holdfast_cluster::metric::Metric;
use holdfast_cluster::time::Time;
use holdfast_crds::connections::{DrainProgress, Replication};
use holdfast_crds::{Address, VipAssignmentSpec};
use serde::{Deserialize, Serialize};

pub use self::chain::hop_to;
use self::pings::Pings;
use crate::model::connections::ConnectionRules;
use crate::model::env::Env;
use crate::model::tracking::{ConnectionRole, Contact, Order, Partners, PeerEndpoints, TrackerStatus};

/// A count that has changed, but not to zero, is reported no more often than this.
const BETWEEN_REPORTS: Duration = Duration::from_secs(5);

/// What a node has published for the replication channel.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PublishedKey {
    pub key: String,
    pub port: u16,
}

#[derive(Debug, PartialEq)]
pub enum Need {
    ConnectionRules(Address, Option<ConnectionRules>),
    Track(Order),
    Ping(IpAddr),
}

#[derive(Default)]
pub struct Connections {
    /// Only the addresses that are being drained or replicated.
    entries: BTreeMap<Address, Entry>,
    pings: Pings,
    pub keys: BTreeMap<String, PublishedKey>,
    /// What the tracker has been told of the other nodes and of this one's links.
    endpoints: Option<PeerEndpoints>,
    tally: TrackerStatus,
    out: VecDeque<Need>,
}

#[derive(Default)]
struct Entry {
    care: ConnectionRules,
    role: ConnectionRole,
    /// The count to report, and when it was taken.
    progress: Option<(DrainProgress, Time)>,
}

impl Connections {
    pub fn addresses(&self) -> Vec<Address> {
        self.entries.keys().copied().collect()
    }

    /// Looks at an address again. `spec` is absent if its assignment is gone.
    pub fn review(&mut self, node: &str, address: Address, spec: Option<&VipAssignmentSpec>, holding: bool, env: &Env) {
        let serves = holding || spec.is_some_and(|spec| spec.serving().any(|serving| serving == node));
        let spec =
            spec.filter(|spec| !spec.freed && (!spec.draining.is_empty() || spec.settings.connections.replicates()));
        let was_draining = self.drains(address);
        if spec.is_some() || self.entries.contains_key(&address) {
            self.update_entry(node, address, spec, holding, env);
        }
        // `endpoints` is set with the first order. Before that there is nothing to call off, and no tracker to tell.
        if serves && self.endpoints.is_some() {
            self.out.push_back(Need::Track(Order::CancelEndDrain(address)));
        } else if was_draining && !self.drains(address) {
            self.out.push_back(Need::Track(Order::EndDrain(address)));
        }
    }

    fn drains(&self, address: Address) -> bool {
        self.entries.get(&address).is_some_and(|entry| entry.role.drain.is_some())
    }

    /// `spec` is absent if the address needs no entry any more.
    fn update_entry(
        &mut self,
        node: &str,
        address: Address,
        spec: Option<&VipAssignmentSpec>,
        holding: bool,
        env: &Env,
    ) {
        let old = self.entries.remove(&address);
        if self.endpoints.is_none() {
            self.survey(env);
        }
        let hops = spec.map(|spec| chain::hops(spec, node, env)).unwrap_or_default();
        self.pings.watch(address, hops.iter().flatten().filter_map(|hop| hop.pinged_at).collect());
        let mut new = spec.map(|spec| {
            let role = role_of(spec, node, holding);
            let is_planned = role.partners.as_ref().is_some_and(|partners| partners.is_planned);
            let care = ConnectionRules {
                chain: chain::choose(spec, node, &hops, |ip| self.pings.is_silent(ip)),
                translates: is_planned && holding,
                awaits_copies: is_planned && !(holding && self.tally.settled.contains(&address)),
            };
            Entry { care, role, progress: None }
        });
        let [before, after] = [&old, &new].map(Option::as_ref);
        if before.map(|entry| &entry.care) != after.map(|entry| &entry.care) {
            self.out.push_back(Need::ConnectionRules(address, after.map(|entry| entry.care.clone())));
        }
        if before.map(|entry| &entry.role) != after.map(|entry| &entry.role) {
            self.out.push_back(Need::Track(Order::Role(address, after.map(|entry| entry.role.clone()))));
        }
        if let Some(new) = &mut new {
            let counted = self.tally.draining.get(&address).filter(|progress| Some(progress.id) == new.role.drain);
            new.progress = counted.map(|counted| match old.and_then(|old| old.progress) {
                Some((last, at)) if last == *counted => (last, at),
                Some((last, at)) if last.id == counted.id && counted.flows > 0 && env.now < at + BETWEEN_REPORTS => {
                    (last, at)
                }
                _ => (*counted, env.now),
            });
        }
        self.entries.extend(new.map(|new| (address, new)));
    }

    /// This node's links or the other nodes have changed. The addresses must be reviewed afterwards.
    pub fn surroundings_changed(&mut self, env: &Env) {
        if self.endpoints.is_some() {
            self.survey(env);
        }
    }

    fn survey(&mut self, env: &Env) {
        let mut contacts = BTreeMap::new();
        for (node, PublishedKey { key, port }) in &self.keys {
            if let Some(ip) = env.peer_nodes.routed_address(node) {
                contacts.insert(node.clone(), Contact { at: SocketAddr::new(ip, *port), key: key.clone() });
            }
        }
        let endpoints = PeerEndpoints { contacts, node_ips: env.peer_nodes.addresses(), outward: env.outward_links() };
        if self.endpoints.as_ref() != Some(&endpoints) {
            self.endpoints = Some(endpoints.clone());
            self.out.push_back(Need::Track(Order::Endpoints(endpoints)));
        }
    }

    /// Returns whether that is a change.
    pub fn set_key(&mut self, node: &str, published: Option<&Replication>) -> bool {
        let published = published.filter(|published| !published.public_key.is_empty());
        let new = published.map(|published| PublishedKey { key: published.public_key.clone(), port: published.port });
        let old = match new.clone() {
            Some(new) => self.keys.insert(node.into(), new),
            None => self.keys.remove(node),
        };
        old != new
    }

    /// Takes the tracker's news. Returns the addresses to review.
    pub fn set_status(&mut self, tally: TrackerStatus) -> BTreeSet<Address> {
        let old = std::mem::replace(&mut self.tally, tally);
        let mut affected = &old.settled ^ &self.tally.settled;
        affected.extend(
            self.tally
                .draining
                .keys()
                .filter(|address| self.progress(**address).as_ref() != self.tally.draining.get(address)),
        );
        affected
    }

    pub fn care(&self, address: Address) -> ConnectionRules {
        self.entries.get(&address).map(|entry| entry.care.clone()).unwrap_or_default()
    }

    pub fn progress(&self, address: Address) -> Option<DrainProgress> {
        Some(self.entries.get(&address)?.progress?.0)
    }

    pub fn replicates(&self) -> bool {
        self.entries.values().any(|entry| entry.role.partners.is_some())
    }

    pub fn channel(&self) -> Option<&Replication> {
        self.tally.channel.as_ref()
    }

    /// Returns the addresses to review.
    pub fn handle_ping_reply(&mut self, from: IpAddr) -> Vec<Address> {
        self.pings.handle_reply(from)
    }

    /// Returns the addresses to review.
    pub fn handle_timeout(&mut self, now: Time) -> Vec<Address> {
        let affected = self.pings.round(now);
        self.out.extend(self.pings.targets().map(Need::Ping));
        affected
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.pings.poll_timeout()
    }

    pub fn poll(&mut self) -> Option<Need> {
        self.out.pop_front()
    }

    pub fn metrics(&self) -> [Metric; 3] {
        let TrackerStatus { draining, replicas, overflows, .. } = &self.tally;
        let left =
            draining.iter().map(|(address, left)| (vec![("address", address.to_string())], f64::from(left.flows)));
        [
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

fn role_of(spec: &VipAssignmentSpec, node: &str, holding: bool) -> ConnectionRole {
    let is_other = |other: &&String| *other != node;
    let partners = spec.settings.connections.replicates().then(|| Partners {
        is_planned: spec.planned().any(|planned| planned == node),
        holder: spec.holder.iter().find(is_other).cloned(),
        receivers: spec.planned().filter(is_other).cloned().collect(),
        senders: spec.named().filter(is_other).cloned().collect(),
    });
    ConnectionRole {
        holding,
        drain: spec.draining.iter().find(|drain| drain.node == node).map(|drain| drain.id),
        partners,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::model::fixture::{network, spec};

    fn review(connections: &mut Connections, fields: &Value, holding: bool, second: u64) -> Vec<Need> {
        let (spec, env) =
            (spec(fields.clone()), Env { network: network(), now: Time::from_secs(second), ..Env::default() });
        connections.review("n1", spec.address, Some(&spec), holding, &env);
        std::iter::from_fn(|| connections.poll()).collect()
    }

    fn draining() -> Value {
        json!({"holder": "n2", "draining": [{"node": "n1", "id": 7, "until": ""}]})
    }

    #[test]
    fn a_drains_connections_are_ended_with_it_unless_the_address_has_come_back() {
        let spread = json!({"holder": "n2", "standbys": ["n1"], "settings": {"bgp": {}}});
        for (plan, are_ended) in
            [(json!({"holder": "n2", "standbys": ["n1"]}), true), (json!({}), false), (spread, false)]
        {
            let mut connections = Connections::default();
            review(&mut connections, &draining(), false, 0);
            assert_eq!(review(&mut connections, &draining(), false, 0), []);
            let needs = review(&mut connections, &plan, false, 0);
            assert_eq!(needs.iter().any(|need| matches!(need, Need::Track(Order::EndDrain(_)))), are_ended);
            assert!(matches!(needs[0], Need::ConnectionRules(_, None)) && connections.addresses().is_empty());
        }
    }

    #[test]
    fn the_tracker_hears_that_a_node_serves_again_after_its_drain_though_it_has_no_duty() {
        let spare = || Need::Track(Order::CancelEndDrain(spec(json!({})).address));
        for (plan, holding, is_spared) in [
            (json!({"holder": "n2", "standbys": ["n1"]}), false, false),
            (json!({"holder": "n2", "standbys": ["n1"]}), true, true),
            (json!({"holder": "n2", "standbys": ["n1"], "settings": {"bgp": {}}}), false, true),
            (json!({"holder": "n1"}), false, true),
        ] {
            let mut connections = Connections::default();
            assert_eq!(review(&mut connections, &plan, holding, 0), [], "the tracker is not started for that");
            review(&mut connections, &draining(), false, 0);
            review(&mut connections, &json!({"holder": "n2"}), false, 0);
            assert_eq!(review(&mut connections, &plan, holding, 0), Vec::from_iter(is_spared.then(spare)), "{plan}");
        }
    }

    #[test]
    fn a_count_is_reported_at_first_at_zero_and_otherwise_every_five_seconds() {
        let (mut connections, address) = (Connections::default(), spec(json!({})).address);
        for (second, id, flows, reported) in
            [(0, 6, 0, None), (1, 7, 9, Some(9)), (2, 7, 8, Some(9)), (6, 7, 7, Some(7)), (7, 7, 0, Some(0))]
        {
            connections.set_status(TrackerStatus {
                draining: [(address, DrainProgress { id, flows })].into(),
                ..TrackerStatus::default()
            });
            review(&mut connections, &draining(), false, second);
            assert_eq!(connections.progress(address).map(|progress| progress.flows), reported, "at {second} s");
        }
    }

    #[test]
    fn unknown_connections_are_not_reset_until_the_new_holder_has_every_copy_in_its_kernel() {
        let (mut connections, address) = (Connections::default(), spec(json!({})).address);
        let plan = json!({"holder": "n2", "standbys": ["n1"], "settings": {"connections": {"replicate": true}}});
        for (holding, is_settled, translates, awaits_copies) in [
            (false, false, false, true),
            (true, false, true, true),
            (true, true, true, false),
            (false, true, false, true),
        ] {
            connections.set_status(TrackerStatus {
                settled: BTreeSet::from_iter(is_settled.then_some(address)),
                ..TrackerStatus::default()
            });
            let care = Need::ConnectionRules(address, Some(ConnectionRules { chain: None, translates, awaits_copies }));
            assert!(review(&mut connections, &plan, holding, 0).contains(&care), "{care:?}");
        }
    }
}
