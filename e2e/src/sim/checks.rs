//! The promises are judged from kernels and API objects.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::call::Kind;
use holdfast_cluster::time::Time;
use holdfast_crds::timing::Failover;
use holdfast_crds::{Address, VipAssignmentSpec, names};
use serde::Deserialize;
use serde_json::Value;

use super::Fault::{self, *};

use super::process::Program;
use super::schedule::LONGEST_DELAY;
use super::store::Write;
use super::{Expect, Schedule, Sim, Who, node_name};
use crate::lab::api::{condition, items, text};
use crate::lab::wait::{millis, seconds};

#[derive(Default)]
pub struct Checks {
    pub broken: Option<String>,
    /// The schedule has met these known faults.
    pub known: BTreeSet<&'static str>,
    /// Schedules are about this address.
    pub first: Option<Address>,
    /// Each role is played by this process.
    pub cast: Vec<usize>,
    expect: Vec<Expect>,
    start: Time,
    pub holders: BTreeMap<Address, BTreeSet<usize>>,
    /// Two kernels have had each of these addresses since this time.
    doubled: BTreeMap<Address, Time>,
    has_had: BTreeSet<(Address, String)>,
    pub labels: BTreeMap<Address, BTreeSet<String>>,
    pub ever_assigned: BTreeSet<Address>,
    claims: usize,
    /// A fault that keeps the node from the wire last began or ended at this time.
    off_wire: BTreeMap<usize, Time>,
    /// A fault that keeps the node's agent from acting last began or ended at this time.
    inert: BTreeMap<usize, Time>,
    /// The node's firewall last began or ceased to drop echo at this time.
    filtered: BTreeMap<usize, Time>,
    /// Any fault last began or ended at this time.
    any_fault: Option<Time>,
    /// A fault that is not of the API or the operator last began or ended at this time.
    disturbed: Option<Time>,
    /// The faults that could have been taken for false alarms ended at these times.
    false_alarms: Vec<Time>,
    /// Another node than this one must have the first address by this time.
    takeover: Option<(usize, Time)>,
    /// The labels must have left this node by this time.
    relabel: Option<(usize, Time)>,
    pub moves: usize,
}

impl Checks {
    /// Returns the Nodes that carry the address's label.
    pub fn carriers(&self, address: Address) -> BTreeSet<String> {
        self.labels.get(&address).cloned().unwrap_or_default()
    }

    pub fn holders(&self, address: Address) -> Vec<usize> {
        self.holders.get(&address).into_iter().flatten().copied().collect()
    }
}

/// Returns the node whose frames a fault loses. `None` stands for all.
fn silenced(fault: Fault) -> Option<Option<usize>> {
    match fault {
        Cut(node)
        | Deaf(node)
        | Mute(node)
        | OneWay(node, _)
        | Apart(node, ..)
        | DeadEnd(node, _)
        | Unplugged(node, _)
        | NoCarrier(node)
        | Paused(node, _)
        | Crashed(node) => Some(Some(node)),
        SwitchOff | Loss(_) => Some(None),
        SlowWire(delay) if delay > LONGEST_DELAY => Some(None),
        _ => None,
    }
}

/// Returns whether the fault is one of the API, the operator, a disk or Cilium.
pub fn spares_the_wire(fault: Fault) -> bool {
    matches!(
        fault,
        ApiDown
            | NoApi(_)
            | SlowWrites(_)
            | SlowNodeWrites(_)
            | LateWatch(_)
            | LatePlans(_)
            | LabelRemoved
            | DiskFails(_)
            | Throttled(_)
            | LeasesRefused
            | NodeWritesRefused
            | SlowApi(_)
            | CiliumStalled(_)
            | Stopped(Who::Operator(_))
            | Frozen(Who::Operator(_))
    )
}

pub fn labelled(node: Option<&Value>) -> BTreeSet<Address> {
    let labels = node.and_then(|node| node["metadata"]["labels"].as_object());
    labels.into_iter().flatten().filter_map(|(label, _)| names::labelled_address(label)).collect()
}

impl Sim {
    pub(super) fn break_promise(&mut self, what: String) {
        self.say(format_args!("BROKEN {what}"));
        self.checks.broken.get_or_insert(format!(
            "at {:.3?}: {what}",
            self.now.saturating_sub(self.checks.start)
        ));
    }

    pub(super) fn spec(&self, address: Address) -> Option<VipAssignmentSpec> {
        VipAssignmentSpec::deserialize(
            &self.store.get(&Kind::Assignment.named(address.name()))?["spec"],
        )
        .ok()
    }

    pub(super) fn begin_checks(&mut self, schedule: &Schedule) {
        let first = self.checks.holders.keys().next().copied();
        let planned = first
            .and_then(|address| self.spec(address))
            .map(|spec| spec.standbys)
            .unwrap_or_default();
        let holder = first.map(|address| self.checks.holders(address)).unwrap_or_default();
        let mut cast: Vec<_> = (0..self.shape.nodes + super::OPERATORS).collect();
        cast.sort_by_key(|&index| {
            let leads = match &self.processes[index].program {
                Some(Program::Operator(controller)) => controller.is_leading(),
                _ => false,
            };
            let place = planned.iter().position(|standby| *standby == node_name(index));
            (
                index >= self.shape.nodes,
                !leads,
                !holder.contains(&index),
                place.unwrap_or(usize::MAX),
            )
        });
        self.say(format_args!("CAST {cast:?}"));
        self.checks.first = first;
        self.checks.cast = cast;
        self.checks.expect = schedule.expect.clone();
        self.checks.start = self.now;
        self.checks.moves = 0;
        self.checks.claims = 0;
    }

    /// Returns for how long frames have passed between this node and others like it.
    pub(super) fn on_wire_for(&self, node: usize) -> Time {
        let hindered = self
            .faults
            .iter()
            .any(|pair| silenced(pair.0).is_some_and(|only| only.is_none_or(|only| only == node)));
        if hindered {
            Time::ZERO
        } else {
            self.now - self.checks.off_wire.get(&node).copied().unwrap_or_default()
        }
    }

    /// Returns for how long no fault has begun or ended.
    pub(super) fn quiet_for(&self) -> Time {
        self.now - self.checks.any_fault.unwrap_or_default()
    }

    fn acting_for(&self, node: usize) -> Time {
        if self.is_running(node) && !self.has(RemoveFails(node)) {
            self.now - self.checks.inert.get(&node).copied().unwrap_or_default()
        } else {
            Time::ZERO
        }
    }

    pub(super) fn check_fault(&mut self, fault: Fault, begins: bool) {
        for node in (0..self.shape.nodes).filter(|node| {
            silenced(fault).is_some_and(|only| only.is_none_or(|only| only == *node))
        }) {
            self.checks.off_wire.insert(node, self.now);
        }
        if let Stopped(Who::Agent(node)) | Frozen(Who::Agent(node)) | RemoveFails(node) = fault {
            self.checks.inert.insert(node, self.now);
        }
        if let EchoDropped(node) = fault {
            self.checks.filtered.insert(node, self.now);
        }
        self.faults_have_changed();
        self.unchecked.excuse_all();
        if begins {
            self.excuse_defence();
        } else if matches!(fault, Loss(_) | SlowWire(_)) {
            self.checks.false_alarms.extend([self.now; 2]);
        } else if silenced(fault).is_some() {
            self.checks.false_alarms.push(self.now);
        }
        // One replica is enough for the labels.
        let api_calm = self.checks.any_fault.is_none_or(|last| last + seconds(5) < self.now);
        if !(begins && fault == Stopped(Who::Operator(0))) {
            self.checks.relabel = None;
            self.checks.any_fault = Some(self.now);
        }
        if spares_the_wire(fault) {
            return;
        }
        let calm = self.faults.iter().all(|pair| spares_the_wire(pair.0))
            && self.checks.disturbed.is_none_or(|last| last + seconds(5) < self.now);
        self.checks.takeover = None;
        self.checks.disturbed = Some(self.now);
        if let Crashed(node) | Cut(node) | NoCarrier(node) | Paused(node, _) = fault
            && let Some(address) = self.checks.first
            && begins
            && calm
        {
            let spec = self.spec(address);
            let can_witness = self.shape.router || self.shape.nodes > 2;
            let informed = |process: &super::Process| match &process.program {
                Some(Program::Agent(agent)) => {
                    agent.spec(address).is_none() || agent.spec(address) == spec.as_ref()
                }
                _ => true,
            };
            let in_order = self.processes.iter().all(informed)
                && self.disorder().is_none()
                && self.checks.holders(address) == [node];
            if in_order && spec.is_none_or(|spec| !spec.standbys.is_empty()) {
                // With BGP the routers move the traffic. The standby counts whole pings, and then
                // needs two replies from a router.
                let Failover { interval, timeout } = Failover::default();
                let limit = timeout.0 + if self.shape.bgp { 3 * interval.0 } else { millis(100) };
                // After two false alarms in a minute, standbys wait for up to two seconds.
                let is_damped = self
                    .checks
                    .false_alarms
                    .iter()
                    .filter(|at| self.now < **at + seconds(62))
                    .count()
                    >= 2;
                self.checks.takeover = Some((
                    node,
                    self.now + limit + if is_damped { seconds(3) } else { Time::ZERO },
                ));
                let api_works =
                    self.faults.iter().all(|pair| pair.0 == Stopped(Who::Operator(0))) && api_calm;
                self.checks.relabel =
                    (api_works && can_witness && !is_damped && self.shape.static_pods == 0)
                        .then_some((node, self.now + seconds(2)));
            }
        }
    }

    pub(super) fn check_claim(&mut self, node: usize, address: Address) {
        self.say(format_args!("n{node} ADDS {address}"));
        let others = self.checks.holders(address);
        self.check_harm(node, address, !others.is_empty());
        self.checks.holders.entry(address).or_default().insert(node);
        self.checks.claims += 1;
        if self.checks.takeover.is_some() {
            self.expect_checks(address);
        }

        if !self.shape.bgp {
            self.count_move(address);
        }
        self.checks.has_had.insert((address, node_name(node)));
        // With BGP the routers choose one node, so a second kernel with the address does no harm.
        let others = if self.shape.bgp { Vec::new() } else { others };
        if !others.is_empty() {
            self.checks.doubled.entry(address).or_insert(self.now);
        }
        // A node whose agent does not run and whose firewall drops echo cannot be told from a dead
        // one.
        let audible = |other: usize| {
            let filters = self.has(EchoDropped(other))
                || self.checks.filtered.get(&other).is_some_and(|at| self.now < *at + seconds(1));
            self.on_wire_for(other) > seconds(1)
                && (self.acting_for(other) > seconds(1) || !filters)
        };
        if let Some(other) =
            others.into_iter().find(|other| audible(*other) && self.on_wire_for(node) > seconds(1))
        {
            self.break_promise(format!(
                "one holder: n{node} claims {address} while n{other} has it"
            ));
        }
        if self.checks.expect.iter().any(
            |expect| matches!(expect, Expect::ClaimsAtMost(most) if self.checks.claims > *most),
        ) {
            self.break_promise(format!("steady: {} claims are too many", self.checks.claims));
        }
        let cast = &self.checks.cast;
        if self.checks.expect.iter().any(|expect| match expect {
            Expect::ClaimsOnlyBy(roles) => roles.iter().all(|role| cast[*role] != node),
            _ => false,
        }) {
            self.break_promise(format!("steady: n{node} claims {address}"));
        }
    }

    pub(super) fn check_release(&mut self, node: usize, address: Address) {
        self.say(format_args!("n{node} DROPS {address}"));
        self.harm.left_kernel(address, self.now);
        let holders = self.checks.holders.entry(address).or_default();
        holders.remove(&node);
        if holders.len() < 2 {
            self.checks.doubled.remove(&address);
        }
        if self.checks.expect.iter().any(|expect| match expect {
            Expect::NothingDropped(all) => *all || self.checks.first != Some(address),
            _ => false,
        }) {
            self.break_promise(format!("steady: n{node} drops {address}"));
        }
    }

    pub(super) fn check_write(&mut self, Write { target, old, new, .. }: &Write) {
        let name = &target.name;
        let old = old.as_deref();
        let new = new.as_deref();
        if self.trace && matches!(target.kind, Kind::Node | Kind::Assignment | Kind::Report) {
            let change = holdfast_cluster::call::difference(&old, &new);
            self.say(format_args!("  API {name} {:.400}", change.to_string()));
        }
        match (target.kind, old, new) {
            (Kind::Node, ..) => {
                let before = labelled(old);
                let after = labelled(new);
                for address in before.difference(&after) {
                    self.checks.labels.entry(*address).or_default().remove(name);
                }
                for &address in after.difference(&before) {
                    let carriers = self.checks.labels.entry(address).or_default();
                    carriers.insert(name.clone());
                    if carriers.len() > 1 {
                        let what = format!("true labels: {carriers:?} all carry {address}");
                        self.break_promise(what);
                    } else if !self.checks.has_had.contains(&(address, name.clone())) {
                        self.break_promise(format!(
                            "true labels: {name} carries {address} before it has it"
                        ));
                    }
                }
            }
            (Kind::Assignment, Some(old), None) if old["spec"]["freed"] == true => {
                self.harm.retire(Address::from_name(name).unwrap(), old)
            }
            (Kind::Assignment, None, Some(_)) => {
                let address = Address::from_name(name).unwrap();
                self.harm.retired.remove(&address);
                self.checks.ever_assigned.insert(address);
            }
            (Kind::Assignment, Some(old), Some(new))
                if old["spec"]["holder"] != new["spec"]["holder"] =>
            {
                self.checks.moves += 1;
                if self.shape.bgp && new["spec"]["holder"].is_string() {
                    self.count_move(Address::from_name(name).unwrap());
                }
                if self.checks.expect.contains(&Expect::PlanStands) {
                    self.break_promise(format!("steady: {name} is moved"));
                }
            }
            (Kind::Assignment, Some(old), Some(new))
                if self.checks.expect.contains(&Expect::PlanStands) =>
            {
                let old = items(&old["spec"]["standbys"]).len();
                let new = items(&new["spec"]["standbys"]).len();
                if new < old
                    && self.checks.expect.contains(&Expect::NothingDropped(true))
                    && !self.shape.bgp
                {
                    self.break_promise(format!("steady: {name} loses a standby"));
                }
            }
            (Kind::Service, Some(old), Some(new)) => {
                let mut old = items(&old["status"]["loadBalancer"]["ingress"]);
                // The router's outside address is published only while the router confirms it.
                old.retain(|entry| entry["ip"] != super::upnp::OUTSIDE);
                let new = items(&new["status"]["loadBalancer"]["ingress"]);
                if old.iter().any(|entry| !new.contains(entry)) {
                    self.break_promise(format!(
                        "no renumbering: {name} goes from {old:?} to {new:?}"
                    ));
                }
            }
            _ => {}
        }
    }

    /// The store has been replaced by an older one.
    pub(super) fn check_restore(&mut self) {
        self.checks.labels.clear();
        for node in self.store.all(Kind::Node) {
            for address in labelled(Some(node)) {
                self.checks
                    .labels
                    .entry(address)
                    .or_default()
                    .insert(text(&node["metadata"]["name"]));
            }
        }
        self.harm
            .retired
            .retain(|address, _| self.store.get(&Kind::Assignment.named(address.name())).is_none());
    }

    pub(super) fn check_step(&mut self) {
        self.check_defence();
        self.check_reconnection();
        let now = self.now;
        let lasting =
            self.checks.doubled.iter().filter(|(_, since)| **since + seconds(1) < now).find_map(
                |(address, _)| {
                    let mut holders = self.checks.holders(*address);
                    holders.retain(|node| {
                        self.on_wire_for(*node).min(self.acting_for(*node)) > seconds(1)
                    });
                    (holders.len() > 1).then(|| {
                        format!("one holder: nodes {holders:?} have had {address} for a second")
                    })
                },
            );
        if let Some(what) = lasting {
            self.break_promise(what);
        }
        let Some(first) = self.checks.first else { return };
        if let Some((old, _)) = self.checks.takeover.take_if(|takeover| takeover.1 < now)
            && self.checks.holders(first).iter().all(|node| *node == old)
        {
            self.break_promise(format!("fast: nobody has taken {first} over from n{old}"));
        }
        if let Some((old, _)) = self.checks.relabel.take_if(|relabel| relabel.1 < now) {
            let heirs: BTreeSet<_> = self
                .checks
                .holders(first)
                .into_iter()
                .filter(|node| *node != old)
                .map(node_name)
                .collect();
            if self.checks.labels.get(&first) != Some(&heirs) {
                self.break_promise(format!(
                    "true labels: they have not followed {first} from n{old}"
                ));
            } else if let Some(stale) = self.stale_cilium_node() {
                self.break_promise(format!("true labels: {stale}"));
            }
        }
        let due = |expect: &mut Expect| match expect {
            Expect::ServedAt(at) | Expect::HeldAt(at, _) | Expect::ReadyAt(at, _) => {
                self.checks.start + millis(*at) < now
            }
            _ => false,
        };
        let expected = self.checks.expect.extract_if(.., due).next();
        if let Some(Expect::ReadyAt(_, ready)) = expected {
            let said = condition(
                self.store.get(&Kind::Assignment.named(first.name())).unwrap_or(&Value::Null),
                "Ready",
            );
            if said.starts_with("True") != ready {
                self.break_promise(format!("ready means served: {first} is {said}"));
            }
        } else if let Some(expect) = expected {
            let mut serving = self.checks.holders(first);
            serving.retain(|node| !self.on_wire_for(*node).is_zero());
            if serving.len() != 1
                || matches!(expect, Expect::HeldAt(_, role) if serving != [self.checks.cast[role]])
            {
                self.break_promise(format!("nodes {serving:?} serve {first}"));
            }
        }
    }

    pub(super) fn check_end(&mut self) {
        let holders =
            self.checks.first.map(|address| self.checks.holders(address)).unwrap_or_default();
        if self.checks.expect.iter().any(
            |expect| matches!(expect, Expect::EndsOn(role) if holders != [self.checks.cast[*role]]),
        ) {
            self.break_promise(format!("the address ends on nodes {holders:?}"));
        }
    }
}
