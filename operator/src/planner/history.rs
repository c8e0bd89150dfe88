//! Telling of what has happened: in Events, in the log and in counters.

use std::collections::{BTreeMap, VecDeque};

use holdfast_cluster::call::{Kind, Target};
use holdfast_cluster::event::Event;
use holdfast_cluster::monitor::Metric;
use holdfast_crds::condition::PROTECTED;
use holdfast_crds::{Address, Problem, Purpose, Reason, VipAssignment, VipAssignmentSpec};

use super::fleet::Liveness;
use super::{Planner, publish};

/// Events wait while there is other work. Beyond this many the oldest are dropped.
const MOST_EVENTS: usize = 4096;
/// Every reason for a move has a counter from the start, so that its first increase shows.
const MOVES: [Reason; 13] = [
    Reason::CiliumNotRunning,
    Reason::ApiServerNotReady,
    Reason::StandIn,
    Reason::Requested,
    Reason::Drained,
    Reason::AgentSilent,
    Reason::NodeGone,
    Reason::NodeIneligible,
    Reason::LinkDown,
    Reason::NoPeering,
    Reason::NoEndpoint,
    Reason::Colocated,
    Reason::Rebalanced,
];

#[derive(Default)]
pub struct History {
    pub events: VecDeque<Event>,
    pub in_flight: usize,
    moves: BTreeMap<Reason, u64>,
}

impl Planner {
    pub(super) fn tell(&mut self, about: Target, uid: &str, warning: bool, Problem { reason, message }: Problem) {
        if warning && about.kind == Kind::Service {
            tracing::warn!(namespace = about.namespace, service = about.name, %reason, "{message}");
        }
        if self.history.events.len() >= MOST_EVENTS {
            self.history.events.pop_front();
        }
        self.history.events.push_back(Event { about, uid: uid.into(), warning, reason, message });
    }

    /// An Event on an assignment and on each of its Services.
    pub(super) fn tell_of(&mut self, address: Address, warning: bool, news: Problem) {
        let Some(stored) = self.book.stored(address) else { return };
        let services = stored.spec.owners.iter().filter(|_| stored.spec.purpose == Purpose::Service);
        let services =
            services.filter_map(|key| Some((publish::target(key), self.services.get(key)?.metadata.uid.clone())));
        let targets: Vec<_> = services
            .chain([(Kind::Assignment.named(address.name()), stored.metadata.uid.clone().unwrap_or_default())])
            .collect();
        if !warning {
            tracing::info!(%address, reason = %news.reason, "{}", news.message);
        }
        targets.into_iter().for_each(|(target, uid)| self.tell(target, &uid, warning, news.clone()));
    }

    /// A write of this replica's own has changed an assignment's spec.
    pub(super) fn record(&mut self, old: Option<&VipAssignmentSpec>, new: &VipAssignment, why: Option<Reason>) {
        let (spec, address) = (&new.spec, new.spec.address);
        let joined: Vec<_> =
            spec.owners.iter().filter(|owner| old.is_none_or(|old| !old.owners.contains(owner))).cloned().collect();
        let holder = spec.holder.as_deref().unwrap_or("no node");
        if !joined.is_empty() {
            self.tell_of(
                address,
                false,
                Reason::Allocated.because(format!(
                    "{address} of pool {} is given to {}, on {holder}",
                    spec.pool,
                    joined.join(", ")
                )),
            );
        }
        let Some(old) = old else { return };
        if spec.freed && !old.freed {
            self.tell_of(
                address,
                false,
                Reason::Released.because(format!("{address} is no longer used, and returns to pool {}", spec.pool)),
            );
        } else if old.holder != spec.holder {
            let (reason, message) = match &old.holder {
                None => (Reason::Allocated, format!("{address} is placed on {holder}")),
                Some(from) => (why.unwrap_or(Reason::Requested), format!("{address} moved from {from} to {holder}")),
            };
            *self.history.moves.entry(reason).or_default() += 1;
            if let (Reason::StandIn, Some(from)) = (reason, &old.holder) {
                self.fleet.entry(from, self.now).suspect = true;
            }
            self.tell_of(address, false, reason.because(message));
        }
    }

    pub fn metrics(&self) -> Vec<Metric> {
        let pools = || {
            self.pools
                .all
                .iter()
                .map(|pool| (vec![("pool", pool.name().to_owned())], self.usage(pool), pool.problems.is_empty()))
        };
        let stored =
            || self.book.entries().filter_map(|entry| entry.stored.as_ref()).filter(|stored| !stored.spec.freed);
        let ready = stored().map(|stored| {
            let spec = &stored.spec;
            let labels = [
                ("address", spec.address.to_string()),
                ("pool", spec.pool.clone()),
                ("purpose", format!("{:?}", spec.purpose)),
                ("holder", stored.reported_holder().unwrap_or_default().into()),
            ];
            (labels.into(), f64::from(stored.is_ready()))
        });
        let moves = MOVES.map(|reason| {
            (vec![("reason", reason.to_string())], self.history.moves.get(&reason).copied().unwrap_or_default() as f64)
        });
        let members = || self.fleet.members.iter().filter(|(_, member)| member.node.is_some());
        let agents = members()
            .map(|(node, member)| (vec![("node", node.clone())], f64::from(member.liveness < Liveness::Silent)));
        let peerings = members().flat_map(|(node, member)| {
            member.report.iter().flat_map(|report| &report.peerings).map(|peering| {
                (vec![("node", node.clone()), ("peer", peering.peer.clone())], f64::from(peering.established))
            })
        });
        let plain = |value: usize| [(Vec::new(), value as f64)];
        vec![
            Metric::gauge("holdfast_leader", "1 if this replica leads.", plain(self.leading.into())),
            Metric::gauge(
                "holdfast_pool_used",
                "A pool's addresses that have an assignment.",
                pools().map(|(labels, usage, _)| (labels, usage.0 as f64)),
            ),
            Metric::gauge(
                "holdfast_pool_free",
                "A pool's addresses that Services can still get.",
                pools().map(|(labels, usage, _)| (labels, usage.1 as f64)),
            ),
            Metric::gauge(
                "holdfast_pool_ready",
                "1 if all of a pool can be used.",
                pools().map(|(labels, _, ready)| (labels, f64::from(ready))),
            ),
            Metric::gauge("holdfast_address_ready", "1 if a node serves the address.", ready),
            Metric::gauge(
                "holdfast_addresses_unprotected",
                "Addresses that no standby can take over quickly.",
                plain(stored().filter(|stored| stored.condition(PROTECTED).is_some()).count()),
            ),
            Metric::gauge(
                "holdfast_services_waiting",
                "Services that lack an address that they asked for. Only the leader counts.",
                plain(self.waiting.len()),
            ),
            Metric::gauge("holdfast_agent_alive", "1 while a node's agent renews its Lease.", agents),
            Metric::gauge("holdfast_bgp_established", "1 if a node reports its session with a router as up.", peerings),
            Metric::counter("holdfast_moves", "Changes of holder that this replica has written.", moves),
        ]
    }
}
