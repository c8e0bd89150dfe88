//! Keeps each address's [`Passing`] up to date, with the trials and the timers that it depends on.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::metric::{Metric, service_labels};
use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::connections::{Drain, UnreachedNode};
use holdfast_crds::report::LIMIT;
use holdfast_crds::{Address, Mac, VipAssignmentSpec};

use super::hops::{self, Neighbours};
use super::passing::{Situation, carriers, searches};
use super::trials::{Due, Reach, Trials};
use crate::feature::{Need, Ring, View};
use crate::io::Output;
use crate::model::action::Standing;
use crate::model::connections::Passing;
use crate::model::frame::{Body, Frame};
use crate::model::maps::SetOrRemove;
use crate::model::network::LinkId;

/// A node that has left a plan goes on passing packets for this long, because the others may not
/// have heard yet.
const LINGER: Duration = Duration::from_secs(2);
/// A client that has missed the announcements of a move asks again within this time.
const STALE_NEIGHBOURS: Duration = Duration::from_secs(60);
/// Until then a new agent takes the nodes of its plans for those that the last one has tried.
const JUST_STARTED: Time = Duration::from_secs(10);

#[derive(Default)]
pub struct Passer {
    addresses: BTreeMap<Address, State>,
    trials: Trials,
    /// The addresses that this node has had since their plans last named another holder.
    held: BTreeSet<Address>,
    /// When a former entry or a lingering is over.
    timers: Timers<Address>,
    rings: Vec<Ring>,
    rings_are_stale: bool,
}

#[derive(Default)]
struct State {
    passing: Passing,
    /// The nodes whose silence matters.
    neighbours: Neighbours,
    entry: String,
    /// The entry before that, and until when clients may still send there.
    former_entry: Option<(String, Time)>,

    lingers_until: Option<Time>,
    /// On the holder: each Service, node, and part of the new flows.
    parts: Vec<(String, String, f64)>,
}

impl Passer {
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.addresses.keys().copied()
    }

    /// `spec` is absent if this node has no part in the address.
    pub fn update(
        &mut self,
        address: Address,
        spec: Option<&VipAssignmentSpec>,
        view: &View,
    ) -> Option<Passing> {
        let assumed = self.assume_drain(address, spec, view);
        let spec = assumed
            .as_ref()
            .or(spec)
            .filter(|spec| searches(spec) || !spec.settings.affinity.is_empty());
        if let Some(passing) = spec.and_then(|spec| self.follow(spec, view)) {
            return Some(passing);
        }
        let now = view.env.now;
        let state = self.addresses.get_mut(&address)?;
        self.trials.keep(address, Vec::new(), now);
        self.rings_are_stale = true;
        let until = *state.lingers_until.get_or_insert(now + LINGER);
        let serves = view
            .plans
            .spec(address)
            .is_some_and(|spec| spec.serving().any(|node| node == view.node()));
        if now < until && !serves && !view.standing(address).is_holding() {
            self.timers.set(address, until);
            return Some(state.passing.clone());
        }
        self.timers.cancel(&address);
        self.addresses.remove(&address);
        None
    }

    /// A holder that has lost the API lets go when its successor asks, and never hears of its drain.
    /// Returns the plan that it must assume.
    fn assume_drain(
        &mut self,
        address: Address,
        spec: Option<&VipAssignmentSpec>,
        view: &View,
    ) -> Option<VipAssignmentSpec> {
        let standing = view.standing(address);
        let spec = spec.filter(|spec| {
            spec.is_holder(view.node()) && spec.purpose.properties().owned_by_services
        });
        let has_held = spec.is_some() && (standing.is_holding() || self.held.contains(&address));
        self.held.set(address, has_held);
        let mut assumed = spec
            .filter(|spec| has_held && *standing == Standing::Away && !spec.is_multipath())?
            .clone();
        let successor = view.ownership.layer2().last_holder(address);
        assumed.holder = successor.and_then(|mac| view.env.peer_nodes.name(mac)).map(String::from);
        assumed.draining.insert(
            0,
            Drain { node: view.node().into(), id: 0, until: String::new(), port_range: 0 },
        );
        Some(assumed)
    }

    fn follow(&mut self, spec: &VipAssignmentSpec, view: &View) -> Option<Passing> {
        let address = spec.address;
        let now = view.env.now;
        let is_holding = view.standing(address).is_holding();
        let mut neighbours = if searches(spec) {
            hops::neighbours(spec, view.node(), view.env)
        } else {
            Neighbours::new()
        };
        self.choose_trials(spec, &neighbours, now);
        let mut situation = Situation {
            spec,
            former_entry: None,
            node: view.node(),
            is_holding: is_holding || *view.standing(address) == Standing::Claiming,
            env: view.env,
            neighbours: &neighbours,
            trials: &self.trials,
        };

        let old = self.addresses.get(&address);
        let entry = situation.entry().to_owned();
        let former_entry = old.and_then(|old| match old.entry == entry {
            true => old.former_entry.clone().filter(|(_, until)| now < *until),
            false => Some((old.entry.clone(), now + STALE_NEIGHBOURS)),
        });
        situation.former_entry = former_entry.as_ref().map(|(node, _)| node.as_str());
        let passing = situation.passing()?;
        if let Some((_, until)) = former_entry {
            self.timers.set(address, until);
        }
        let parts = if is_holding { situation.parts() } else { Vec::new() };
        let carriers = carriers(spec);
        neighbours.retain(|node, _| spec.is_holder(node) || carriers.contains(&node.as_str()));
        self.rings_are_stale |= old.is_none_or(|old| old.neighbours != neighbours);
        self.addresses.insert(
            address,
            State {
                passing: passing.clone(),
                neighbours,
                entry,
                former_entry,
                lingers_until: None,
                parts,
            },
        );
        Some(passing)
    }

    /// Only a Service's new flows are ever passed on, and only those need a trial beforehand.
    fn choose_trials(&mut self, spec: &VipAssignmentSpec, neighbours: &Neighbours, now: Time) {
        let mut nodes = Vec::new();
        if spec.purpose.properties().owned_by_services && !spec.is_multipath() {
            for node in carriers(spec) {
                let drains = spec.draining.iter().any(|drain| drain.node == node);
                let reach =
                    if drains || now < JUST_STARTED { Reach::Presumed } else { Reach::Untried };
                nodes.extend(neighbours.get(node).map(|neighbour| (node, neighbour.hop, reach)));
            }
        }
        self.trials.keep(spec.address, nodes, now);
    }

    /// Returns whether the address must be updated.
    pub fn trial_returned(&mut self, address: Address, from: Mac, now: Time) -> bool {
        let hop = self.addresses.get(&address).and_then(|state| state.passing.peers.get(&from));
        hop.is_some_and(|hop| self.trials.returned(address, hop.mac, now))
    }

    /// A node that answers again is tried at once.
    pub fn hasten_trials(&mut self, now: Time) {
        self.trials.hasten(now);
    }

    /// Returns the addresses to update.
    pub fn poll(&mut self, view: &View, needs: &mut Vec<Need>) -> Vec<Address> {
        let now = view.env.now;
        if std::mem::take(&mut self.rings_are_stale) {
            self.form_rings(needs);
        }
        let mut affected = Vec::from_iter(std::iter::from_fn(|| self.timers.pop_due(now)));
        while let Some(Due { address, hop, has_failed }) = self.trials.poll(now) {
            let frame =
                Frame { from: view.env.mac(hop.link), to: hop.mac, body: Body::Trial(address) };
            needs.push(Need::Output(Output::Send(hop.link, frame)));
            if has_failed {
                affected.push(address);
                needs.push(Need::Report);
            }
        }
        affected
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next().into_iter().chain(self.trials.poll_timeout()).min()
    }

    fn form_rings(&mut self, needs: &mut Vec<Need>) {
        let mut by_link = BTreeMap::<LinkId, Ring>::new();
        for (node, neighbour) in self.addresses.values().flat_map(|state| &state.neighbours) {
            by_link
                .entry(neighbour.hop.link)
                .or_default()
                .extend(neighbour.pinged_at.map(|ip| (node.clone(), ip)));
        }
        let rings = Vec::from_iter(by_link.into_values());
        if rings != self.rings {
            self.rings = rings.clone();
            needs.push(Need::WatchHops(rings));
        }
    }

    /// The nodes that the addresses which this node holds do not reach, although they are not silent.
    pub fn unreached(&self, view: &View) -> Vec<UnreachedNode> {
        let is_silent = |address, node: &str| {
            let neighbour =
                self.addresses.get(&address).and_then(|state| state.neighbours.get(node));
            neighbour
                .and_then(|neighbour| neighbour.pinged_at)
                .is_some_and(|ip| view.env.silences.contains_key(&ip))
        };
        let unreached = self.trials.unreached().filter(|(address, node)| {
            view.standing(*address).is_holding() && !is_silent(*address, node)
        });
        unreached
            .take(LIMIT)
            .map(|(address, node)| UnreachedNode { address, node: node.clone() })
            .collect()
    }

    pub fn metric(&self) -> Metric {
        let mut samples = Vec::new();
        for (address, state) in &self.addresses {
            for (service, node, part) in &state.parts {
                let mut labels =
                    vec![("address", address.to_string()), ("pods_node", node.clone())];
                labels.extend(service_labels(std::slice::from_ref(service)));
                samples.push((labels, *part));
            }
        }
        Metric::gauge(
            "holdfast_spread_share",
            "The part of a spread Service's new connections that this holder gives to each node.",
            samples,
        )
    }
}
