//! Turns a plan, and what this node knows of the others, into the rules that pass packets on.

use std::collections::BTreeMap;

use holdfast_crds::connections::{Shares, Silence};
use holdfast_crds::{Port, Protocol, Purpose, VipAssignmentSpec, names};

use super::hops::Neighbours;
use super::search::Search;
use super::trials::{Reach, Trials};
use crate::model::connections::{Affinity, Choice, Passing, PortRule, Share, Step, Way};
use crate::model::env::Env;

/// Each hop lowers a packet's time to live, which most clients begin at 64.
const LONGEST_LAP: usize = 32;

pub struct Situation<'a> {
    pub spec: &'a VipAssignmentSpec,
    pub node: &'a str,
    /// This node has the address, or is about to.
    pub is_holding: bool,
    /// The node that was the entry until a moment ago.
    pub former_entry: Option<&'a str>,
    pub env: &'a Env,
    pub neighbours: &'a Neighbours,
    pub trials: &'a Trials,
}

/// Whether a packet's flow may be on another node than the one that gets it.
pub fn searches(spec: &VipAssignmentSpec) -> bool {
    spec.settings.is_spread() || !spec.draining.is_empty()
}

/// The nodes that may have flows, in the order in which they are searched.
pub fn carriers(spec: &VipAssignmentSpec) -> Vec<&str> {
    let holder = spec.holder.iter().filter(|_| spec.settings.is_spread());
    let mut all: Vec<_> = spec.sharing().chain(holder).map(String::as_str).collect();
    all.sort();
    all.dedup();
    for drain in &spec.draining {
        if !all.contains(&drain.node.as_str()) {
            all.push(&drain.node);
        }
    }
    all
}

impl<'a> Situation<'a> {
    fn silence(&self, node: &str) -> Option<Silence> {
        self.env.silences.get(&self.neighbours.get(node)?.pinged_at?).copied()
    }

    fn answers(&self, node: &str) -> bool {
        node == self.node
            || (self.neighbours.contains_key(node) && self.silence(node) != Some(Silence::Silent))
    }

    fn reach(&self, node: &str) -> Reach {
        if node == self.node { Reach::Proven } else { self.trials.reach(self.spec.address, node) }
    }

    fn is_reached(&self, node: &str) -> bool {
        self.answers(node) && matches!(self.reach(node), Reach::Presumed | Reach::Proven)
    }

    fn takes_new_flows(&self, node: &str) -> bool {
        self.answers(node) && self.silence(node).is_none() && self.reach(node) == Reach::Proven
    }

    /// The first standby stands in for a holder that is silent.
    pub fn entry(&self) -> &'a str {
        let is_active =
            self.spec.is_multipath() && self.spec.serving().any(|node| node == self.node);
        let mut planned = self.spec.planned().filter(|_| !self.is_holding && !is_active);
        planned.find(|node| self.answers(node)).map_or(self.node, String::as_str)
    }

    fn search(&self, is_included: impl Fn(&str) -> bool) -> Search<'a> {
        let entry = self.entry();
        let mut order = carriers(self.spec);
        order.retain(|node| is_included(node));
        let latest = self.spec.draining.first().map(|drain| &drain.node);
        let planned =
            self.spec.holder.iter().chain(&self.spec.successor).chain(latest).map(String::as_str);
        Search {
            node: self.node,
            entry,
            fronts: planned.chain([entry]).chain(self.former_entry).collect(),
            order,
        }
    }

    /// The part of each spread Service's new flows that each node gets.
    pub fn parts(&self) -> Vec<(String, String, f64)> {
        let mut parts = Vec::new();
        for shares in &self.spec.settings.spread {
            let weight = |node: &str, weight: u16| {
                if self.takes_new_flows(node) { f64::from(weight) } else { 0.0 }
            };
            let total: f64 =
                shares.nodes.iter().map(|share| weight(&share.node, share.weight)).sum();
            for share in &shares.nodes {
                parts.push((
                    shares.service.clone(),
                    share.node.clone(),
                    weight(&share.node, share.weight) / total.max(1.0),
                ));
            }
        }
        parts
    }

    pub fn passing(&self) -> Option<Passing> {
        let settings = &self.spec.settings;
        let has_clients = self.is_holding
            || self.spec.serving().any(|node| node == self.node)
            || carriers(self.spec).contains(&self.node);
        if !searches(self.spec) && (settings.affinity.is_empty() || !has_clients) {
            return None;
        }
        // To try a draining node costs nothing, because the packet would otherwise be reset.
        let drains = |node: &str| self.spec.draining.iter().any(|drain| drain.node == node);
        let later =
            self.search(|node| self.is_reached(node) || (drains(node) && self.answers(node)));
        let lap = self.search(|node| self.is_reached(node));
        // All nodes must agree on this, so it depends on the plan alone. Routers that use several
        // paths move UDP flows between the nodes that stay, too.
        let laps = !self.spec.is_multipath()
            && searches(self.spec)
            && carriers(self.spec).len() <= LONGEST_LAP;
        let end = match self.spec.purpose {
            _ if !searches(self.spec) => Step::Stay,
            // The API's clients are meant to find out at once that their connections have died.
            Purpose::ControlPlane => Step::Reset,
            _ => Step::Wait,
        };
        let later_for = |owner| match end {
            Step::Stay => Choice::default(),
            _ => self.choice(end, |sender| later.later(owner, sender)),
        };

        let mut passing = Passing { rest: later_for(later.entry), ..Passing::default() };
        for neighbour in self.neighbours.values() {
            passing.peers.extend(neighbour.macs.iter().map(|mac| (*mac, neighbour.hop)));
            passing.links.insert(neighbour.hop.link);
        }
        passing.links.extend(
            self.env.network.serving_link(self.spec.address, settings.interface.as_deref()),
        );
        passing
            .links
            .extend(self.env.network.default_link().filter(|_| !settings.announce().is_layer2()));

        for &port in
            settings.ports.iter().filter(|_| self.spec.purpose.properties().owned_by_services)
        {
            let affinity = self.affinity(port);
            let spread = settings.spread.iter().find(|shares| shares.ports.contains(&port));
            let laps = laps && (port.protocol != Protocol::Tcp || affinity.is_some());
            let has_pods = spread.is_none_or(|shares| {
                shares.weights().get(self.node).is_some_and(|weight| *weight > 0)
            });
            let way = |owner| Way {
                first: self.choice(Step::Stay, |sender| match spread {
                    _ if laps && self.is_reached(owner) => lap.lap(owner, sender, has_pods),
                    Some(_) => lap.first(owner, sender, has_pods),
                    None => None,
                }),
                later: later_for(owner),
            };
            let shares = spread.and_then(|shares| self.shares(shares, way));
            if shares.is_some() || laps || affinity.is_some() {
                let shares = shares.unwrap_or_else(|| {
                    vec![Share { seed: 0, weight: 1, way: Some(way(lap.entry)) }]
                });
                passing
                    .ports
                    .insert(port, PortRule { affinity, shares, ends_laps: laps && has_pods });
            }
        }
        Some(passing)
    }

    fn affinity(&self, port: Port) -> Option<Affinity> {
        let affinity =
            self.spec.settings.affinity.iter().find(|affinity| affinity.ports.contains(&port))?;
        let keeps_clients =
            affinity.nodes.as_ref().is_none_or(|nodes| nodes.iter().any(|node| node == self.node));
        Some(Affinity { seconds: affinity.seconds, keeps_clients })
    }

    /// There are none if no node can be used. One that keeps falling silent is better than none.
    fn shares(&self, shares: &'a Shares, way: impl Fn(&'a str) -> Way) -> Option<Vec<Share>> {
        let weighted = || shares.nodes.iter().filter(|share| share.weight > 0);
        let tests = [Self::takes_new_flows, Self::is_reached];
        let is_used =
            tests.into_iter().find(|test| weighted().any(|share| test(self, &share.node)))?;
        let shares = weighted().map(|share| Share {
            seed: names::stable_hash(&share.node) as u32,
            weight: share.weight,
            way: is_used(self, &share.node).then(|| way(&share.node)),
        });
        Some(shares.collect())
    }

    /// Asks `next` for every sender. The step is `end` where there is no next node.
    fn choice(&self, end: Step, next: impl Fn(Option<&'a str>) -> Option<&'a str>) -> Choice {
        let step = |sender| {
            next(sender)
                .and_then(|node| self.neighbours.get(node))
                .map_or(end, |next| Step::Pass(next.hop))
        };
        let mut senders = BTreeMap::<Step, Vec<_>>::new();
        for (node, neighbour) in self.neighbours {
            senders.entry(step(Some(node))).or_default().extend(&neighbour.macs);
        }
        let from_clients = step(None);
        let commonest = senders.iter().max_by_key(|(_, macs)| macs.len());
        let from_peers = commonest.map_or(from_clients, |(step, _)| *step);
        senders.remove(&from_peers);
        let exceptions = senders
            .into_iter()
            .flat_map(|(step, macs)| macs.into_iter().map(move |mac| (mac, step)));
        Choice { exceptions: exceptions.collect(), from_peers, from_clients }
    }
}
