//! Finds out which other nodes have fallen silent, with no API server.
//!
//! The nodes form a ring by their names, and each pings the two before it, so the cost at rest does
//! not grow with the cluster. A node that misses two replies sends every other a [`Hint`]. Each of
//! those then checks for itself, and so a verdict always says what this node can reach.

mod host;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::metric::Metric;
use holdfast_cluster::time::{Time, next_beat};
use holdfast_crds::connections::{AvoidedNode, Silence};
use holdfast_crds::report::{LIMIT, is_link_local};
use holdfast_crds::timing::{Failover, Span};
use holdfast_crds::{Address, VipNode, VipNodeSpec};
use serde::{Deserialize, Serialize};

use self::host::Host;
use crate::feature::{Event, Feature, Need, Ring, View};
use crate::io::{Input, Output};
use crate::model::env::Env;
use crate::model::frame::{Body, Frame, Notice};
use crate::model::hint::Hint;
use crate::model::peer_nodes::own_addresses;

const WATCHED_PER_RING: usize = 2;
/// A node's watchers may have died with it, so a hint has every node pinged, at most this often.
const BETWEEN_SURVEYS: Duration = Duration::from_secs(1);
const BETWEEN_ROUTER_PINGS: Duration = Duration::from_secs(5);

/// What a restart carries on from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remembered {
    timeout: Option<Span>,
    /// Each address that has ever answered, and whether it is silent now.
    hosts: BTreeMap<IpAddr, bool>,
}

#[derive(Default)]
pub struct Liveness {
    timeout: Option<Span>,
    watches_nodes: bool,
    hops: Vec<Ring>,
    is_stale: bool,
    /// Each ring's addresses, from the nearest before this node backwards.
    rings: Vec<Vec<IpAddr>>,
    /// The name of the node behind each address in a ring.
    names: BTreeMap<IpAddr, String>,
    hosts: BTreeMap<IpAddr, Host>,
    /// Each router, and whether it has answered the last two pings that were meant for that.
    routers: BTreeMap<IpAddr, [bool; 2]>,
    /// Anyone has answered since the last round of the checks.
    has_witness: bool,
    sweeps: usize,
    next_beat: Time,
    next_round: Option<Time>,
    next_survey: Time,
    next_router_ping: Time,
    verdicts: BTreeMap<IpAddr, Silence>,
}

fn ping(to: IpAddr) -> Need {
    Need::Output(Output::Ping(to))
}

/// Asks the agent behind an address on one of this node's links. No firewall of the node sees that.
fn ask_agent(ip: IpAddr, env: &Env) -> Option<Need> {
    let link = env.network.serving_link(Address(ip), None)?;
    let theirs =
        env.peer_nodes.all_links().find(|link| own_addresses(link).any(|own| own == ip))?;
    let frame =
        Frame { from: env.mac(link), to: theirs.mac, body: Body::Notice(Address(ip), Notice::Ask) };
    Some(Need::Output(Output::Send(link, frame)))
}

impl Feature for Liveness {
    fn on_change(&mut self, event: Event, view: &View, needs: &mut Vec<Need>) {
        let now = view.env.now;
        match event {
            Event::Network => self.is_stale = true,
            Event::VipNode(node, object) if node == view.node() => self.set_timeout(object, needs),
            Event::Input(Input::PingReply(from)) => {
                self.has_witness = true;
                if let Some(answers) = self.routers.get_mut(from) {
                    answers[1] = true;
                }
                if self.hosts.get_mut(from).is_some_and(|host| host.answered(now)) {
                    needs.push(Need::Save);
                    self.publish(now, needs);
                }
            }
            Event::Input(Input::Frame(
                _,
                Frame { body: Body::Notice(address, Notice::Leftover), .. },
            )) => {
                if let Some(host) = self.hosts.get_mut(&address.0) {
                    host.agent_answered(now);
                    self.publish(now, needs);
                }
            }
            Event::Input(Input::Hint(Hint::Silent(ip))) if self.names.contains_key(ip) => {
                self.suspect(*ip, now, needs);
            }
            _ => {}
        }
    }

    fn poll(&mut self, view: &View, needs: &mut Vec<Need>) {
        let now = view.env.now;
        if std::mem::take(&mut self.is_stale) {
            self.form_rings(view);
            self.publish(now, needs);
        }
        if self.names.is_empty() {
            return;
        }
        if self.next_round.take_if(|due| *due <= now).is_some() {
            self.check(view.env, needs);
        }
        if self.next_beat <= now {
            self.next_beat = next_beat(now, self.timeout() / 5);
            self.beat(view.env, needs);
            self.publish(now, needs);
        }
    }

    fn poll_timeout(&self) -> Option<Time> {
        let next = self.next_round.map_or(self.next_beat, |round| round.min(self.next_beat));
        (!self.names.is_empty()).then_some(next)
    }

    fn report(&mut self, _: &View, _: Option<&VipNodeSpec>, report: &mut VipNodeSpec) {
        let avoided = self.avoided().into_iter().take(LIMIT);
        report.avoided_nodes =
            avoided.map(|(node, cause)| AvoidedNode { node: node.into(), cause }).collect();
    }
}

impl Liveness {
    /// Whether to watch every other node, at the address to which its pods' traffic goes.
    pub fn watch_nodes(&mut self, watches_nodes: bool) {
        self.watches_nodes = watches_nodes;
        self.is_stale = true;
    }

    /// Watches exactly these rings too.
    pub fn watch_hops(&mut self, hops: Vec<Ring>) {
        self.hops = hops;
        self.is_stale = true;
    }

    pub fn remembered(&self) -> Remembered {
        let answered = self.hosts.iter().filter(|(_, host)| host.has_answered());
        Remembered {
            timeout: self.timeout,
            hosts: answered.map(|(ip, host)| (*ip, host.is_silent())).collect(),
        }
    }

    pub fn recall(&mut self, remembered: Remembered, now: Time) {
        self.timeout = remembered.timeout;
        for (ip, is_silent) in remembered.hosts {
            self.hosts.insert(ip, Host::recalled(is_silent, now));
        }
    }

    pub fn metric(&self) -> Metric {
        let sample = |(node, cause): (&str, Silence)| {
            (vec![("avoided_node", node.into()), ("cause", format!("{cause:?}"))], 1.0)
        };
        Metric::gauge(
            "holdfast_avoided_nodes",
            "The nodes whose pods get no new connections from this one.",
            self.avoided().into_iter().map(sample),
        )
    }

    fn avoided(&self) -> BTreeMap<&str, Silence> {
        self.verdicts.iter().map(|(ip, cause)| (self.names[ip].as_str(), *cause)).collect()
    }

    fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(Failover::default().timeout).0
    }

    fn set_timeout(&mut self, ours: Option<&VipNode>, needs: &mut Vec<Need>) {
        let timeout = ours.and_then(|ours| ours.status.as_ref()?.silence_timeout);
        if std::mem::replace(&mut self.timeout, timeout) != timeout {
            needs.push(Need::Save);
        }
    }

    fn form_rings(&mut self, view: &View) {
        let peers = &view.env.peer_nodes;
        let nodes = peers.by_name().keys().filter(|_| self.watches_nodes);
        let nodes: Ring =
            nodes.filter_map(|node| Some((node.clone(), peers.routed_address(node)?))).collect();
        let before = std::mem::take(&mut self.names);
        self.rings.clear();
        for ring in self.hops.iter().chain([&nodes]) {
            let (earlier, later): (Vec<_>, Vec<_>) =
                ring.iter().rev().partition(|(node, _)| node.as_str() < view.node());
            self.rings.push(earlier.into_iter().chain(later).map(|(_, ip)| *ip).collect());
            self.names.extend(ring.iter().map(|(node, ip)| (*ip, node.clone())));
        }
        let known = peers.addresses();
        self.hosts.retain(|ip, _| known.contains(ip));
        for ip in before.keys().filter(|ip| !self.names.contains_key(ip)) {
            self.hosts.entry(*ip).and_modify(Host::stop_watching);
        }
        for ip in self.names.keys() {
            self.hosts.entry(*ip).or_default();
        }
        let routers = view.env.network.links.values().flat_map(|link| &link.routers);
        let routers = routers.filter(|ip| !is_link_local(**ip) && !known.contains(ip));
        self.routers =
            routers.map(|ip| (*ip, self.routers.get(ip).copied().unwrap_or_default())).collect();
    }

    /// The hosts in a ring that answer.
    fn living<'a>(&'a self, ring: &'a [IpAddr]) -> impl Iterator<Item = IpAddr> {
        ring.iter().copied().filter(|ip| self.hosts[ip].is_alive())
    }

    fn beat(&mut self, env: &Env, needs: &mut Vec<Need>) {
        let now = env.now;
        let watched: BTreeSet<_> =
            self.rings.iter().flat_map(|ring| self.living(ring).take(WATCHED_PER_RING)).collect();
        // One more node in turn, for a fault between just the two of them.
        self.sweeps += 1;
        let swept = self.sweeps % self.names.len();
        let mut overdue = Vec::new();
        for (place, ip) in self.names.keys().enumerate() {
            let Some(host) = self.hosts.get_mut(ip) else { continue };
            if host.is_overdue() {
                overdue.push(*ip);
            } else if host.takes_ping(watched.contains(ip) || place == swept, now) {
                needs.push(ping(*ip));
                if host.is_silent() {
                    needs.extend(ask_agent(*ip, env));
                }
            }
        }
        for ip in overdue {
            if watched.contains(&ip) {
                let others = self
                    .names
                    .keys()
                    .filter(|other| **other != ip && self.hosts[*other].is_alive());
                needs.extend(
                    others.map(|other| Need::Output(Output::Hint(*other, Hint::Silent(ip)))),
                );
            }
            self.suspect(ip, now, needs);
        }
        if self.next_router_ping <= now {
            self.next_router_ping = now + BETWEEN_ROUTER_PINGS;
            for (ip, answers) in &mut self.routers {
                *answers = [answers[1], false];
                needs.push(ping(*ip));
            }
        }
    }

    fn suspect(&mut self, ip: IpAddr, now: Time, needs: &mut Vec<Need>) {
        if !self.hosts.get_mut(&ip).is_some_and(Host::begin_check) {
            return;
        }
        needs.push(ping(ip));
        if self.next_round.is_none() {
            self.has_witness = false;
            self.begin_round(now, needs);
        }
        if self.next_survey <= now {
            self.next_survey = now + BETWEEN_SURVEYS;
            for other in self.names.keys() {
                if self.hosts.get_mut(other).is_some_and(|host| host.takes_ping(true, now)) {
                    needs.push(ping(*other));
                }
            }
        }
    }

    /// Pings those whose answer shows that it is not this node's own network that has failed.
    fn begin_round(&mut self, now: Time, needs: &mut Vec<Need>) {
        self.next_round = Some(now + self.timeout() / 10);
        let nodes = self.rings.iter().flat_map(|ring| {
            self.living(ring).filter(|ip| !self.hosts[ip].is_suspect()).take(WATCHED_PER_RING)
        });
        let witnesses: BTreeSet<_> = nodes.chain(self.routers.keys().copied()).collect();
        needs.extend(witnesses.into_iter().map(ping));
    }

    fn check(&mut self, env: &Env, needs: &mut Vec<Need>) {
        let now = env.now;
        let living = self.names.iter().filter(|(ip, _)| self.hosts[*ip].is_alive());
        let could_have_witness = BTreeSet::from_iter(living.map(|(_, node)| node)).len() > 1
            || self.routers.values().flatten().any(|has_answered| *has_answered);
        let is_witnessed = std::mem::take(&mut self.has_witness) || !could_have_witness;
        let mut goes_on = false;
        for (ip, host) in self.hosts.iter_mut().filter(|(_, host)| host.is_suspect()) {
            host.end_round(is_witnessed, now);
            if host.is_suspect() {
                goes_on = true;
                needs.extend(ask_agent(*ip, env));
                needs.push(ping(*ip));
            }
        }
        if goes_on {
            self.begin_round(now, needs);
        }
        self.publish(now, needs);
    }

    fn publish(&mut self, now: Time, needs: &mut Vec<Need>) {
        let verdicts: BTreeMap<_, _> =
            self.names.keys().filter_map(|ip| Some((*ip, self.hosts[ip].verdict(now)?))).collect();
        if verdicts == self.verdicts {
            return;
        }
        for (ip, node) in
            self.names.iter().filter(|(ip, _)| verdicts.get(ip) != self.verdicts.get(ip))
        {
            match verdicts.get(ip) {
                Some(cause) => {
                    tracing::warn!(%ip, "avoiding the pods of {node}, which {}", cause.describe())
                }
                None => tracing::info!(%ip, "using the pods of {node} again"),
            }
        }
        self.verdicts = verdicts.clone();
        needs.extend([Need::Silences(verdicts), Need::Report, Need::Save]);
    }
}
