//! What this node reports in assignments' status.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_cluster::fair::{CLUSTER, FairQueue};
use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::assignment::StandIn;
use holdfast_crds::condition::{self, REACHABLE, READY};
use holdfast_crds::dhcp::LeaseStatus;
use holdfast_crds::history::Takeover;
use holdfast_crds::report::DEFAULT_ROUTE;
use holdfast_crds::{Address, Condition, Problem, Reason, VipAssignment, VipAssignmentStatus};
use serde_json::{Value, json};

use crate::model::action::{AddressReport, Standing};
use crate::model::maps::SetOrRemove;

const MOST_IN_FLIGHT: usize = 16;
/// A node that has let go leaves its successor this long to report, which saves a write and a flap
/// of `Ready`.
const SUCCESSOR_REPORTS: Duration = Duration::from_secs(1);
/// A confirmed stand-in's report counts for nothing. The report is cleared once no other has been
/// confirmed for this long, so that those writes do not hold up the labels.
const TIDY_AFTER: Duration = Duration::from_secs(2);

/// How long Services' reports wait for a control-plane or egress address of the same dead node.
/// That is enough for its label on an API server with nothing else to do. The operator waits longer
/// if need be.
const HEAD_START: Duration = Duration::from_millis(300);

/// The order in which reports are written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Anything about a control-plane or egress address.
    First,
    /// A takeover, or another change to an address that has been reported before.
    Change,
    Routine,
}

/// What a report is made from.
pub struct Facts<'a> {
    pub node: &'a str,
    pub assignment: &'a VipAssignment,
    pub standing: &'a Standing,
    pub extras: AddressReport,
    pub takeover: Option<&'a Takeover>,
    /// The BGP peers that this node advertises the address to. With `None`, the status keeps its
    /// entry.
    pub advertised_to: Option<String>,
    pub date: &'a dyn Fn() -> String,
}

#[derive(Default)]
pub struct StatusWriter {
    /// The addresses with [`Urgency::First`].
    first: BTreeSet<Address>,
    /// The other addresses, whose namespaces take turns.
    dirty: FairQueue<(Urgency, Address)>,
    /// Until then only the reports that go first are written.
    pub head_start: Option<Time>,
    timers: Timers<Address>,
    in_flight: usize,
    memory: BTreeMap<Address, Memory>,
    tidy: Time,
}

#[derive(Default)]
struct Memory {
    /// The namespace of the address's first Service, or of the last that it had.
    tenant: String,
    /// The last write that may still land: the version that it applies to, and its content.
    sent: Option<(String, Value)>,
    /// The version to which a stand-in's report was sent.
    stood_in_at: Option<String>,
    /// The generation for which the present takeover has been seen reported.
    reported: Option<i64>,
    away_since: Option<Time>,
    /// The generation of the last report that has had to wait to be cleared.
    untidy: Option<i64>,
}

impl StatusWriter {
    pub fn mark_dirty(&mut self, address: Address, urgency: Urgency) {
        if urgency == Urgency::First {
            self.first.insert(address);
        } else {
            let tenant = self.memory.get(&address).map_or(CLUSTER, |memory| &memory.tenant);
            self.dirty.insert(tenant, (urgency, address));
        }
    }

    pub fn set_tenant(&mut self, address: Address, tenant: &str) {
        tenant.clone_into(&mut self.memory.entry(address).or_default().tenant);
    }

    pub fn give_head_start(&mut self, now: Time) {
        self.head_start.get_or_insert(now + HEAD_START);
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.timers.next().into_iter().chain(self.head_start).min()
    }

    pub fn forget(&mut self, address: Address) {
        self.memory.remove(&address);
        self.timers.cancel(&address);
    }

    pub fn next(&mut self, now: Time) -> Option<Address> {
        while let Some(address) = self.timers.pop_due(now) {
            self.mark_dirty(address, Urgency::Change);
        }
        self.head_start.take_if(|end| *end <= now);
        if !self.first.is_empty() {
            return if self.in_flight < 2 * MOST_IN_FLIGHT { self.first.pop_first() } else { None };
        }
        if self.in_flight >= MOST_IN_FLIGHT || self.head_start.is_some() {
            return None;
        }
        self.dirty.pop().map(|(_, (_, address))| address)
    }

    pub fn answered(&mut self, address: Address, failure: Option<&Failure>, now: Time) {
        self.in_flight -= 1;
        if let Some(memory) = self.memory.get_mut(&address) {
            memory.sent = None;
        }
        if let Some(failure) = failure {
            self.timers.set(address, now + failure.backoff());
        }
    }

    pub fn report(&mut self, facts: &Facts, now: Time) -> Option<Call> {
        let address = facts.assignment.spec.address;
        let version = facts.assignment.version();
        let memory = self.memory.entry(address).or_default();
        let old = facts.assignment.status.clone().unwrap_or_default();
        let mut new = old.clone();
        if !matches!(facts.standing, Standing::Away) || old.holder.as_deref() != Some(facts.node) {
            memory.away_since = None;
        }
        if facts.assignment.spec.freed {
            acknowledge(facts, &mut new);
        } else if facts.assignment.spec.is_holder(facts.node) {
            as_holder(facts, &mut new);
        } else {
            as_standby(facts, &mut new, memory);
        }
        if matches!(facts.standing, Standing::Away) && new.holder.as_deref() == Some(facts.node) {
            let due = *memory.away_since.get_or_insert(now) + SUCCESSOR_REPORTS;
            if now < due {
                self.timers.no_later_than(address, due);
            } else {
                step_down(facts, &mut new, &unclaimed());
            }
        }
        if let Some(report) = &old.stand_in
            && facts.assignment.stand_in().is_none()
            && new == (VipAssignmentStatus { stand_in: None, ..old.clone() })
        {
            if memory.untidy.replace(report.generation) != Some(report.generation) {
                self.tidy = now + TIDY_AFTER;
            }
            if now < self.tidy {
                new = old.clone();
                self.timers.no_later_than(address, self.tidy);
            }
        }
        let only_own_entries = new == old;
        if let Some(peers) = &facts.advertised_to
            && !facts.assignment.spec.freed
        {
            new.announced_by.set(facts.node.into(), (!peers.is_empty()).then(|| peers.clone()));
        }
        new.draining.extend(facts.extras.drain.map(|progress| (facts.node.into(), progress)));
        let mut patch = difference(&old, &new);
        if old.announced_by != new.announced_by {
            patch["announcedBy"] = json!({facts.node: new.announced_by.get(facts.node)});
        }
        // Each node has an entry of its own there, so their writes need not take turns.
        let version = if only_own_entries { "" } else { version };
        let sent = (version.to_owned(), patch);
        if new == old || memory.sent.as_ref() == Some(&sent) {
            return None;
        }
        self.in_flight += 1;
        let (_, patch) = memory.sent.insert(sent);
        Some(Kind::Assignment.named(address.name()).patch_status_at(version, patch.clone()))
    }
}

fn unclaimed() -> Problem {
    Reason::Claiming.because(
        "it has let go, and no other node has reported taking over: see the planned holder's agent",
    )
}

fn acknowledge(facts: &Facts, status: &mut VipAssignmentStatus) {
    if !facts.standing.is_holding() && !status.released_by.iter().any(|node| node == facts.node) {
        status.released_by.push(facts.node.into());
        if status.holder.as_deref() == Some(facts.node) {
            step_down(
                facts,
                status,
                &Reason::Released
                    .because("it has let go, because nothing uses the address any more"),
            );
        }
    }
}

fn as_holder(facts: &Facts, status: &mut VipAssignmentStatus) {
    // A duplicate would trouble any other holder too.
    let is_harmless = |problem: &Problem| problem.reason == Reason::DuplicateAddress;
    let serving = matches!(facts.standing, Standing::Holding { problem, .. } if problem.as_ref().is_none_or(is_harmless));
    match facts.assignment.stand_in() {
        // The operator decides. Until then the report stands, or the two would overwrite each
        // other.
        Some(report) if report.witnessed => return,
        Some(report) => status.stand_in = Some(StandIn { contested: serving, ..report.clone() }),
        None if matches!(facts.standing, Standing::Away | Standing::Claiming) => {}
        None => status.stand_in = None,
    }
    match facts.standing {
        Standing::Holding { link, problem, .. } => step_up(facts, status, link, problem.as_ref()),
        Standing::Failing(problem) => step_down(facts, status, problem),
        Standing::Away | Standing::Claiming => {}
    }
}

fn as_standby(facts: &Facts, status: &mut VipAssignmentStatus, memory: &mut Memory) {
    let assignment = facts.assignment;
    let generation = facts.assignment.metadata.generation.unwrap_or_default();
    let current = assignment.stand_in();
    match facts.standing {
        Standing::Holding { link, witnessed, problem }
            if assignment.spec.standbys.iter().any(|node| node == facts.node) =>
        {
            let ours = current.filter(|report| report.node == facts.node);
            if ours.is_some() {
                memory.reported = Some(generation);
            }
            // The other stand-in may have died. Its report is overwritten only once, in case it has
            // not.
            if current.is_some()
                && ours.is_none()
                && (!witnessed || memory.reported == Some(generation))
            {
                return;
            }
            let witnessed = *witnessed
                && problem.as_ref().is_none_or(|problem| problem.reason != Reason::NoCarrier);
            let contested = ours.is_some_and(|report| report.contested);
            status.stand_in =
                Some(StandIn { node: facts.node.into(), generation, witnessed, contested });
            if ours.is_none() {
                memory.stood_in_at = Some(assignment.version().into());
            }
            if witnessed || assignment.spec.holder.is_none() {
                step_up(facts, status, link, problem.as_ref());
            }
        }
        Standing::Holding { .. } | Standing::Claiming => {}
        Standing::Away | Standing::Failing(_) => {
            memory.reported = None;
            let landed = status.stand_in.take_if(|report| report.node == facts.node).is_some();
            if landed || memory.stood_in_at.as_deref() == Some(assignment.version()) {
                status.withdrawals += 1;
            }
            if status.holder.as_deref() == Some(facts.node)
                && ((landed && current.is_some()) || matches!(facts.standing, Standing::Failing(_)))
            {
                step_down(facts, status, &unclaimed());
            }
        }
    }
}

fn step_up(facts: &Facts, status: &mut VipAssignmentStatus, link: &str, problem: Option<&Problem>) {
    if status.holder.replace(facts.node.into()).is_none_or(|old| old != facts.node) {
        status.takeover = facts.takeover.cloned();
        // The operator's verdict on the last holder says nothing about this one.
        status.conditions.retain(|said| said.kind != REACHABLE || said.is(Reason::NoEndpoint));
    }
    status.interface = Some(link.into());
    status.conflicting_mac = None;
    let AddressReport { backends, mut lease, mut upnp, .. } = facts.extras.clone();
    // These change a Service's addresses, so the API takes them only from the planned holder.
    if !facts.assignment.spec.is_holder(facts.node) {
        lease = None;
        upnp = None;
    }
    let settings = &facts.assignment.spec.settings;
    status.backends = backends;
    status.lease = lease
        .or(status.lease.take())
        .filter(|lease| settings.dhcp.is_some() && *lease != LeaseStatus::default());
    status.upnp =
        if settings.forwarded_ports.is_empty() { None } else { upnp.or(status.upnp.take()) };
    let own = match problem {
        None => {
            let by_route = settings.interface.as_deref() == Some(DEFAULT_ROUTE);
            let remark = if by_route { ", the link of its default route" } else { "" };
            Condition::holds(
                READY,
                Reason::Serving,
                format!("{} serves it on {link}{remark}", facts.node),
            )
        }
        Some(problem) => failure(facts, problem),
    };
    let conditions = [Some(own), condition::find(&status.conditions, REACHABLE).cloned()]
        .into_iter()
        .flatten()
        .collect();
    if let Some(ready) = (VipAssignmentStatus { conditions, ..Default::default() }).readiness() {
        ready.set(&mut status.conditions, facts.date);
    }
}

fn step_down(facts: &Facts, status: &mut VipAssignmentStatus, problem: &Problem) {
    status.holder = None;
    status.interface = None;
    status.conflicting_mac = problem.host;
    status.backends.clear();
    if let Some(lease) = facts.extras.lease.as_ref().filter(|lease| lease.replacement.is_some())
        && facts.assignment.spec.is_holder(facts.node)
    {
        status.lease = Some(lease.clone());
    }
    failure(facts, problem).set(&mut status.conditions, facts.date);
}

fn failure(facts: &Facts, problem: &Problem) -> Condition {
    Condition::fails(
        READY,
        &problem.reason.because(format!("node {}: {}", facts.node, problem.message)),
    )
}
