//! What this node knows of an address's plan, from the API and from other agents.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use crate::model::dhcp::Tenure;
use crate::model::env::Env;
use crate::model::frame::{Notice, Priority};
use crate::model::plan::{Plan, Role};
use crate::model::reservation::RECENT;

/// After an outage of every API server, the holder's gets this long to come back before a ready
/// node asks for the address.
const RECOVERY: Duration = Duration::from_secs(5);
/// Static pods have no order, so each waits a random time of up to this before it probes.
const STATIC_POD_SPREAD_MICROS: u64 = 10_000;

/// A term that another agent has spoken of, and whether that plan frees the address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct SeenTerm {
    pub term: i64,
    pub freed: bool,
}

pub struct PlanView {
    pub plan: Plan,
    pub highest_seen_term: SeenTerm,
    /// This node can serve the address. Only a health-gated address is ever unhealthy.
    pub healthy: bool,
    pub healthy_since: Time,
    /// When the API last gave the plan. This is `None` while the plan is only known from the disk.
    pub confirmed: Option<Time>,
    /// When one of the cluster's nodes, this one included, was last known to have the address.
    pub last_held: Option<Time>,
    /// This matters only for a leased address.
    pub tenure: Tenure,
}

impl PlanView {
    pub fn new(plan: Plan) -> Self {
        Self {
            healthy: !plan.purpose.health_gated,
            healthy_since: Time::ZERO,
            highest_seen_term: SeenTerm::default(),
            confirmed: None,
            last_held: None,
            tenure: Tenure::Unknown,
            plan,
        }
    }

    pub fn address(&self) -> Address {
        self.plan.address
    }

    /// Another agent has a newer plan.
    pub fn is_stale(&self) -> bool {
        self.highest_seen_term.term > self.plan.term
    }

    /// The newest plan that is known names this node as the holder.
    pub fn is_named(&self) -> bool {
        self.plan.role == Role::Holder && !self.is_stale()
    }

    pub fn may_hold(&self) -> bool {
        self.plan.may_hold() && !(self.is_stale() && self.highest_seen_term.freed)
    }

    pub fn was_just_held(&self, now: Time) -> bool {
        self.last_held.is_some_and(|at| now < at + RECENT)
    }

    /// Whether the address is still in use, as far as a node can know. If not, a claim could revive
    /// one that was freed.
    pub fn is_current(&self, env: &Env) -> bool {
        self.plan.role == Role::Candidate
            || env.static_pod_addresses.contains(&self.address())
            || self.was_just_held(env.now)
            || env.vouches_for(self.confirmed)
    }

    /// Whether no other standby comes before this one, now that `silent` has failed.
    pub fn is_next(&self, silent: Option<Mac>, env: &Env) -> bool {
        let first_standby =
            self.plan.standbys.first().and_then(|node| env.peer_nodes.mac(node, &self.plan));
        match self.plan.role {
            _ if self.is_stale() => false,
            Role::Standby(0) => true,
            Role::Standby(1) => silent.is_some() && silent == first_standby,
            _ => false,
        }
    }

    /// The MACs of the other nodes that could claim the address. A static pod stands for any number
    /// that are not known.
    pub fn rivals(&self, env: &Env) -> Vec<Option<Mac>> {
        if self.plan.role == Role::Candidate {
            return vec![None];
        }
        self.plan.others.iter().map(|node| env.peer_nodes.mac(node, &self.plan)).collect()
    }

    pub fn is_freed(&self) -> bool {
        if self.is_stale() { self.highest_seen_term.freed } else { self.plan.role == Role::Freed }
    }

    /// The priority with which this node would claim the address.
    pub fn priority(&self) -> Priority {
        Priority {
            term: self.plan.term.max(self.highest_seen_term.term),
            named: self.is_named(),
            healthy: self.healthy,
        }
    }

    /// The notice that this node has let go.
    pub fn gone(&self) -> Notice {
        Notice::Gone { term: self.priority().term, freed: self.is_freed() }
    }

    /// Whether to believe a notice from this MAC. Static pods do not report their MACs, so any host
    /// is believed about an address that they may serve.
    pub fn trusts(&self, mac: Mac, env: &Env) -> bool {
        env.peer_nodes.name(mac).is_some() || self.plan.purpose.shared_with_static_pods
    }

    /// The MAC of the planned holder, if that is another node.
    pub fn planned_mac(&self, env: &Env) -> Option<Mac> {
        env.peer_nodes.mac(self.plan.holder.as_ref()?, &self.plan)
    }

    /// How long this node leaves the address to those that come before it. `last_holder` is the
    /// node that fell silent.
    pub fn skew(
        &self,
        last_holder: Option<Mac>,
        env: &Env,
        random: &mut fastrand::Rng,
    ) -> Duration {
        let places = match self.plan.role {
            Role::Candidate => {
                return Duration::from_micros(random.u64(..STATIC_POD_SPREAD_MICROS));
            }
            // The newer plan may not name this node at all, so it goes last.
            _ if self.is_stale() => self.plan.others.len() as u32 + 1,
            Role::Standby(place) => {
                // If the node that fell silent was itself a stand-in, one standby fewer comes
                // before this one.
                let stand_in_failed = self.plan.holder.is_some()
                    && last_holder.is_some()
                    && last_holder != self.planned_mac(env);
                place.saturating_sub(stand_in_failed.into())
            }
            _ => 0,
        };
        self.plan.skew() * places
    }

    /// Whether this node has been healthy for long enough to ask an unhealthy holder for the
    /// address.
    pub fn has_recovered(&self, now: Time) -> bool {
        self.healthy && now >= self.healthy_since + RECOVERY
    }

    /// When to try for an address that another node has, if at all. `holders` is absent if only
    /// that node's kernel has answered, and `retry` is the pause in that case.
    pub fn challenge_after(
        &self,
        holders: Option<Priority>,
        retry: Duration,
        now: Time,
    ) -> Option<Duration> {
        match holders {
            Some(holders) if !holders.healthy && self.healthy => {
                let place = if let Role::Standby(place) = self.plan.role { place } else { 0 };
                Some(
                    (self.healthy_since + RECOVERY).saturating_sub(now)
                        + self.plan.probe_interval() * 4 * place,
                )
            }
            Some(holders) => {
                (self.is_named() && holders.term < self.plan.term).then(|| self.plan.skew())
            }
            None => self.is_named().then_some(retry),
        }
    }
}
