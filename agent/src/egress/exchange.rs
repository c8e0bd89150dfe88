//! This node's side of the talk about holders: its own claims, its questions, and its answers.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::{Time, next_beat};
use holdfast_crds::{Address, VipAssignmentSpec};

use super::cluster::ClusterView;
use super::holders::{BETWEEN_QUESTIONS, Holders, planned_range};
use super::message::{Body, CLAIMS_PER_MESSAGE, Claim, Message};
use crate::feature::{Need, View};
use crate::io::Output;
use crate::model::action::Standing;
use crate::model::maps::SetOrRemove;
use crate::model::plan::Plan;

/// A change is told to every node at once, and again after these pauses, because any one message
/// can be lost.
const REPEATS: [Duration; 2] = [Duration::from_millis(30), Duration::from_millis(150)];

#[derive(Clone, Copy, PartialEq)]
struct OwnClaim {
    port_range: u8,
    held_since: Option<Time>,
    route_term: Option<i64>,
    /// The node has the address from another load balancer, and not from this agent.
    is_predecessors: bool,
}

pub type Specs = BTreeMap<Address, VipAssignmentSpec>;

#[derive(Default)]
pub struct Exchange {
    pub holders: Holders,
    own: BTreeMap<Address, OwnClaim>,
    /// The claims that have changed, when to tell of them next, and how often that has been done.
    changed: BTreeMap<Address, OwnClaim>,
    next_telling: Option<(Time, usize)>,
    next_round: Option<Time>,
}

impl OwnClaim {
    fn at(self, address: Address, now: Time) -> Claim {
        let held_for = self.held_since.map(|since| now.saturating_sub(since).as_millis() as u64);
        Claim {
            address: address.0,
            port_range: self.port_range,
            held_for,
            route_term: self.route_term,
        }
    }
}

fn send(to: &str, body: Body, cluster: &ClusterView, view: &View, needs: &mut Vec<Need>) {
    if let Some(remote) = cluster.remote(to)
        && to != view.node()
    {
        let message = Message { key: remote.key, from: view.node().into(), body };
        needs.push(Need::Output(Output::Tunnel(remote, message.encode())));
    }
}

/// Even an empty list is sent, since it shows that the tunnel works.
fn bodies(claims: &BTreeMap<Address, OwnClaim>, now: Time) -> Vec<Body> {
    let claims: Vec<_> = claims.iter().map(|(address, claim)| claim.at(*address, now)).collect();
    let chunks = claims.chunks(CLAIMS_PER_MESSAGE).chain(claims.is_empty().then_some(&[][..]));
    chunks.map(|claims| Body::Claims(claims.into())).collect()
}

impl Exchange {
    /// Whether this node has the address, or still serves connections of it.
    pub fn serves(&self, address: Address) -> bool {
        self.own.contains_key(&address)
    }

    /// Brings this node's claim up to date. `spec` is absent if the address selects no pods any
    /// more.
    pub fn update_claim(
        &mut self,
        address: Address,
        spec: Option<&VipAssignmentSpec>,
        view: &View,
    ) {
        let now = view.env.now;
        let old = self.own.get(&address).copied();
        // The plan by which this node holds the address comes by another watch, which may be ahead
        // or behind.
        let new = spec.and_then(|spec| {
            let own_plan = view.plans.spec(address).unwrap_or(spec);
            let drain = own_plan.draining.iter().find(|drain| drain.node == view.node());
            let standing = view.standing(address);
            // Replies arrive at the node that has the address, whichever program has put it there.
            let is_taking_over =
                *standing == Standing::Claiming && old.is_some_and(|old| old.is_predecessors);
            let is_handed_back = old.is_some_and(|old| old.held_since.is_some());
            let is_predecessors = (spec.inherited || is_handed_back)
                && !standing.is_holding()
                && (view.env.network.foreign.contains(&address.0) || is_taking_over);
            let is_holding = standing.is_holding() || is_predecessors;
            (is_holding || drain.is_some()).then(|| OwnClaim {
                port_range: drain.map_or(planned_range(own_plan), |drain| drain.port_range),
                held_since: is_holding.then(|| old.and_then(|old| old.held_since).unwrap_or(now)),
                route_term: own_plan
                    .settings
                    .announce()
                    .is_routed()
                    .then(|| Plan::of(own_plan, view.node()).advertised_term()),
                is_predecessors,
            })
        });
        self.own.set(address, new);
        let Some(spec) = spec else { return self.holders.forget(address) };
        let has_let_go = old
            .filter(|old| old.held_since.is_some())
            .map(|old| OwnClaim { held_since: None, ..old });
        if let Some(claim) = new.or(has_let_go)
            && new != old
        {
            self.changed.insert(address, claim);
            self.next_telling = Some((now, 0));
            self.holders.hear(view.node(), claim.at(address, now), spec, now);
        }
        self.holders.choose(spec, now);
    }

    /// Returns whether the ways may have changed.
    pub fn receive(
        &mut self,
        bytes: &[u8],
        specs: &Specs,
        cluster: &ClusterView,
        view: &View,
        needs: &mut Vec<Need>,
    ) -> bool {
        let Some(Message { key, from, body }) = Message::decode(bytes) else { return false };
        if cluster.tunnel(view.node()).is_none_or(|own| own.key != key)
            || cluster.tunnel(&from).is_none()
            || from == view.node()
        {
            return false;
        }
        let now = view.env.now;
        let Body::Claims(claims) = body else {
            for body in bodies(&self.own, now) {
                send(&from, body, cluster, view, needs);
            }
            return false;
        };
        self.holders.answered(&from, now);
        let mut is_changed = false;
        for claim in claims {
            if let Some(spec) = specs.get(&Address(claim.address)) {
                is_changed |= self.holders.hear(&from, claim, spec, now);
            }
        }
        is_changed
    }

    pub fn ask_now(&mut self) {
        self.next_round = Some(Time::ZERO);
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.next_telling.map(|(due, _)| due).into_iter().chain(self.next_round).min()
    }

    /// Tells all nodes of the claims that have changed, if that is due.
    pub fn tell(&mut self, cluster: &ClusterView, view: &View, needs: &mut Vec<Need>) {
        let now = view.env.now;
        let Some((_, told)) = self.next_telling.take_if(|(due, _)| *due <= now) else { return };
        for body in bodies(&self.changed, now) {
            for node in cluster.nodes_with_tunnel() {
                send(node, body.clone(), cluster, view, needs);
            }
        }
        self.next_telling = REPEATS.get(told).map(|pause| (now + *pause, told + 1));
        if self.next_telling.is_none() {
            self.changed.clear();
        }
    }

    /// Asks the nodes of the plans whose addresses this node's pods use, if that is due. Returns
    /// whether the ways may have changed.
    pub fn ask(
        &mut self,
        specs: &Specs,
        is_used: impl Fn(Address) -> bool,
        cluster: &ClusterView,
        view: &View,
        needs: &mut Vec<Need>,
    ) -> bool {
        let now = view.env.now;
        if self.next_round.take_if(|due| *due <= now).is_none() {
            return false;
        }
        self.next_round = (!specs.is_empty()).then(|| next_beat(now, BETWEEN_QUESTIONS));
        let mut is_changed = false;
        let mut chosen = BTreeSet::new();
        let mut nodes = BTreeSet::new();
        for (&address, spec) in specs {
            is_changed |= match self.own.get(&address) {
                Some(own) => self.holders.hear(view.node(), own.at(address, now), spec, now),
                None => self.holders.choose(spec, now),
            };
            if is_used(address) {
                nodes.extend(
                    spec.planned()
                        .chain(spec.draining.iter().map(|drain| &drain.node))
                        .map(String::as_str),
                );
                chosen.extend(self.holders.choice(address).map(|choice| choice.node.clone()));
            }
        }
        nodes.extend(chosen.iter().map(String::as_str));
        nodes.remove(view.node());
        self.holders.ask(&nodes, now);
        for node in nodes {
            send(node, Body::Ask, cluster, view, needs);
        }
        is_changed
    }
}
