//! The agent as a member of the cluster, with no I/O and no clock: it takes plans from the API, gives them to
//! [`Ownership`], and reports the result in status, labels, a Lease and a VipNode.

mod labels;
mod presence;
mod status;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, parse};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::{Calendar, Time, Timers};
use holdfast_cluster::view::{Labels, Plain};
use holdfast_crds::assignment::Backend;
use holdfast_crds::bgp::Peering;
use holdfast_crds::report::{CiliumAgent, LIMIT};
use holdfast_crds::{Address, Link, Purpose, VipAssignment, VipAssignmentSpec, VipNode};
use serde::{Deserialize, Serialize};

use self::labels::{Entry, Fence, Labeller};
use self::status::{Facts, Reporter, Urgency};
use crate::ownership::{Action, Milestone, Network, Ownership, Plan, Standing};

const MOST_READS: usize = 16;
/// How long the watch has to bring a plan that other nodes speak of.
const DOUBT: Duration = Duration::from_millis(500);
const SURVEY_ECHO: Duration = Duration::from_secs(2);

/// Pairs a reply with its call.
#[derive(Clone, Debug)]
pub enum Ticket {
    Status(Address, Fence),
    Read(Address, Fence),
    Labels,
    Lease,
    Report,
}

#[derive(Debug)]
pub enum Output {
    /// For the kernel, the wire or the log.
    Act(Action),
    Call(Ticket, Call),
    /// The address's spec has changed or gone.
    Planned(Address),
    /// Other nodes' links have changed.
    Fellows,
}

/// What lets an agent carry on after a restart while the API is down.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    pub plans: Vec<VipAssignmentSpec>,
    pub fellows: BTreeMap<String, Vec<Link>>,
}

pub struct Member {
    node: String,
    calendar: Calendar,
    safeguards: Safeguards,
    now: Time,
    pub ownership: Ownership,
    /// Those from [`Memory`] have no version.
    assignments: BTreeMap<Address, VipAssignment>,
    listed: bool,
    fellows: BTreeMap<String, Vec<Link>>,
    /// The control-plane addresses that the static pod, if there is one, has left to this agent.
    permitted: BTreeSet<Address>,
    /// Those that a static pod waits to take back.
    static_pods: BTreeSet<Address>,
    /// Services' addresses of which this node is the first holder.
    new: BTreeSet<Address>,
    /// The addresses that go first.
    urgent: BTreeSet<Address>,
    backends: BTreeMap<Address, Vec<Backend>>,
    to_read: Timers<Address>,
    to_check: BTreeSet<Address>,
    reading: BTreeSet<Address>,
    reporter: Reporter,
    labeller: Labeller,
    lease: presence::Lease,
    report: presence::Report,
    next_survey: Time,
    out: VecDeque<Output>,
}

impl Member {
    pub fn new(node: &str, calendar: Calendar, safeguards: Safeguards, seed: u64) -> Self {
        Self {
            node: node.into(),
            calendar,
            safeguards,
            now: Time::ZERO,
            ownership: Ownership::new(safeguards, seed),
            assignments: BTreeMap::new(),
            listed: false,
            fellows: BTreeMap::new(),
            permitted: BTreeSet::new(),
            static_pods: BTreeSet::new(),
            new: BTreeSet::new(),
            urgent: BTreeSet::new(),
            backends: BTreeMap::new(),
            to_read: Timers::default(),
            to_check: BTreeSet::new(),
            reading: BTreeSet::new(),
            reporter: Reporter::default(),
            labeller: Labeller::default(),
            lease: Default::default(),
            report: Default::default(),
            next_survey: Time::ZERO,
            out: VecDeque::new(),
        }
    }

    /// Every other method acts at the time last given here.
    pub fn at(&mut self, now: Time) -> &mut Self {
        self.now = now;
        self.ownership.at(now);
        self
    }

    pub fn is_listed(&self) -> bool {
        self.listed
    }

    pub fn spec(&self, address: Address) -> Option<&VipAssignmentSpec> {
        self.assignments.get(&address).map(|assignment| &assignment.spec)
    }

    pub fn specs(&self) -> impl Iterator<Item = &VipAssignmentSpec> {
        self.assignments.values().map(|assignment| &assignment.spec)
    }

    pub fn memory(&self) -> Memory {
        Memory { plans: self.specs().cloned().collect(), fellows: self.fellows.clone() }
    }

    pub fn recall(&mut self, memory: Memory) {
        self.ownership.set_fellows(memory.fellows.clone());
        self.fellows = memory.fellows;
        memory.plans.into_iter().for_each(|spec| self.apply(VipAssignment::new(&spec.address.name(), spec)));
    }

    pub fn set_network(&mut self, network: Network) {
        self.report.wanted.links = network.links.values().take(LIMIT).cloned().collect();
        // A policy with no `egressIP` has had another source until now.
        for address in
            network.first_on_link.iter().filter(|address| !self.report.wanted.first_on_link.contains(address))
        {
            self.labeller.prompt_cilium(*address, self.now);
        }
        self.report.wanted.first_on_link = network.first_on_link.iter().take(LIMIT).copied().collect();
        if network.has_cilium {
            self.report.wanted.cilium.take_if(|state| *state == CiliumAgent::Absent);
        } else {
            self.report.wanted.cilium = Some(CiliumAgent::Absent);
        }
        self.ownership.set_network(network);
    }

    /// Takes the result of a health check of this node's Cilium agent.
    pub fn set_cilium(&mut self, state: CiliumAgent) {
        self.report.wanted.cilium = Some(state);
    }

    /// Lets this agent act on a control-plane address.
    pub fn permit(&mut self, address: Address) {
        if let (true, Some(assignment)) = (self.permitted.insert(address), self.assignments.get(&address)) {
            self.ownership.set_plan(Plan::of(&assignment.spec, &self.node));
            self.review(address);
        }
    }

    pub fn is_permitted(&self, address: Address) -> bool {
        self.permitted.contains(&address)
    }

    pub fn set_static_pods(&mut self, addresses: BTreeSet<Address>) {
        self.static_pods = addresses;
    }

    /// A control-plane address goes back to the static pod without leaving the kernel.
    pub fn hand_back(&mut self, address: Address) {
        if self.static_pods.contains(&address) && self.permitted.remove(&address) {
            self.ownership.forget(address);
        }
    }

    pub fn set_peerings(&mut self, peerings: Vec<Peering>) {
        self.report.wanted.peerings = peerings;
    }

    /// The labels of this node's Node, if it has one.
    pub fn node_labels(&self) -> Option<&Labels> {
        self.labeller.node.as_ref().map(|node| &node.metadata.labels)
    }

    pub fn set_backends(&mut self, address: Address, backends: Vec<Backend>) {
        if self.assignments.contains_key(&address) && self.backends.insert(address, backends.clone()) != Some(backends)
        {
            self.reporter.touch(address, Urgency::Routine);
        }
    }

    pub fn observe_assignments(&mut self, change: Change<VipAssignment>) {
        match change {
            Change::Listed(assignments) => {
                let listed: BTreeSet<_> = assignments.iter().map(|assignment| assignment.spec.address).collect();
                let gone: Vec<_> =
                    self.assignments.keys().filter(|address| !listed.contains(address)).copied().collect();
                gone.into_iter().for_each(|address| self.remove(address));
                assignments.into_iter().for_each(|assignment| self.apply(assignment));
                self.ownership.remove_unplanned(|address| listed.contains(address));
                // A Lease says that its agent sees the plans.
                if !std::mem::replace(&mut self.listed, true) {
                    self.lease.due = Some(self.now);
                }
            }
            Change::Applied(assignment) if self.is_news(&assignment) => self.apply(assignment),
            Change::Deleted(assignment) if self.is_news(&assignment) && is_genuine(&assignment) => {
                self.remove(assignment.spec.address)
            }
            _ => {}
        }
    }

    fn is_news(&self, assignment: &VipAssignment) -> bool {
        self.assignments.get(&assignment.spec.address).is_none_or(|known| !assignment.is_older_than(known))
    }

    fn apply(&mut self, assignment: VipAssignment) {
        let address = assignment.spec.address;
        if !is_genuine(&assignment) {
            return;
        }
        if !assignment.spec.is_holder(&self.node) {
            self.new.remove(&address);
        } else if assignment.spec.purpose == Purpose::Service
            && assignment.status.is_none()
            && assignment.metadata.generation == Some(1)
        {
            self.new.insert(address);
        }
        if assignment.spec.purpose.goes_first() {
            self.urgent.insert(address);
        } else {
            self.urgent.remove(&address);
        }
        if self.spec(address) != Some(&assignment.spec) {
            self.out.push_back(Output::Planned(address));
            if assignment.spec.freed {
                self.hand_back(address);
            }
            if assignment.spec.purpose != Purpose::ControlPlane || self.permitted.contains(&address) {
                self.ownership.set_plan(Plan::of(&assignment.spec, &self.node));
            }
            if self.spec(address).is_some_and(|old| old.term < assignment.spec.term) {
                self.to_read.cancel(&address);
            }
        }
        self.assignments.insert(address, assignment);
        self.review(address);
    }

    fn remove(&mut self, address: Address) {
        self.assignments.remove(&address);
        self.hand_back(address);
        self.permitted.remove(&address);
        self.backends.remove(&address);
        self.new.remove(&address);
        self.urgent.remove(&address);
        self.reporter.forget(address);
        self.ownership.drop_plan(address);
        self.out.push_back(Output::Planned(address));
        self.review(address);
    }

    /// Has status and labels looked at again.
    fn review(&mut self, address: Address) {
        let standing = self.ownership.standing(address);
        let holding = matches!(standing, Standing::Holding { .. });
        let assignment = self.assignments.get(&address);
        let entry = assignment.and_then(|assignment| {
            let spec = &assignment.spec;
            let withheld = spec.purpose == Purpose::ControlPlane && !self.permitted.contains(&address);
            let has = holding || withheld || *standing == Standing::Claiming;
            let agreed = holding && assignment.agreed_holder() == Some(&self.node);
            (has && spec.is_holder(&self.node) && !spec.freed && !spec.settings.unlabelled).then_some(Entry {
                agreed,
                kube_vip: spec.settings.kube_vip_label,
                is_new: self.new.contains(&address),
                urgent: spec.purpose.goes_first(),
                followed: holding && assignment.may_be_followed(),
            })
        });
        self.labeller.set(address, entry, self.now);
        // The read does not wait for the pause between two writes, or the label would wait for another.
        self.to_check.extend(entry.map(|_| address));
        if let Some(assignment) = assignment {
            let urgency = match assignment.status {
                _ if assignment.spec.purpose.goes_first() => Urgency::First,
                Some(_) => Urgency::Change,
                None => Urgency::Routine,
            };
            self.reporter.touch(address, urgency);
        }
    }

    pub fn observe_reports(&mut self, change: Change<VipNode>) {
        let mut reports = BTreeMap::new();
        let named = |report: VipNode| (report.name().to_owned(), Some(report.spec));
        match change {
            Change::Listed(listed) => {
                reports.extend(self.fellows.keys().chain([&self.node]).map(|node| (node.clone(), None)));
                reports.extend(listed.into_iter().map(named));
            }
            Change::Applied(report) => reports.extend([named(report)]),
            Change::Deleted(report) => reports.extend([(report.name().to_owned(), None)]),
        }
        if let Some(ours) = reports.remove(&self.node) {
            self.report.stored = Some(ours);
        }
        let links: Vec<_> = reports.into_iter().map(|(node, spec)| (node, spec.unwrap_or_default().links)).collect();
        for (node, links) in &links {
            let old = if links.is_empty() {
                self.fellows.remove(node)
            } else {
                self.fellows.insert(node.clone(), links.clone())
            };
            if old.unwrap_or_default() != *links {
                self.out.push_back(Output::Fellows);
            }
        }
        self.ownership.set_fellows(links);
    }

    pub fn observe_node(&mut self, change: Change<Plain>) {
        self.labeller.observe(change, self.now);
    }

    pub fn answered(&mut self, ticket: Ticket, reply: Reply) {
        match ticket {
            Ticket::Status(address, fence) => {
                self.reporter.answered(address, reply.as_ref().err(), self.now);
                self.refresh(address, fence, reply);
            }
            Ticket::Read(address, fence) => {
                self.reading.remove(&address);
                match &reply {
                    Err(Failure::NotFound) => self.remove(address),
                    // Whatever needed the answer asks again if it still does.
                    Err(failure) => self.labeller.touch(self.now + failure.backoff()),
                    Ok(_) => {
                        self.refresh(address, fence, reply);
                        self.ownership.verdict(address);
                    }
                }
            }
            Ticket::Labels => self.labeller.answered(reply, self.now),
            Ticket::Lease => self.lease.answered(&reply, self.now),
            Ticket::Report => self.report.answered(reply, self.now),
        }
    }

    /// Takes an assignment from a reply, which unlike the watch is known to be newer than the request.
    fn refresh(&mut self, address: Address, fence: Fence, reply: Reply) {
        let (Ok(mut assignment), true) = (parse::<VipAssignment>(reply), self.assignments.contains_key(&address))
        else {
            return;
        };
        assignment.trim();
        let agreed = assignment.agreed_holder() == Some(&self.node);
        let named = assignment.spec.named().any(|node| *node == self.node);
        if self.is_news(&assignment) {
            self.apply(assignment);
            if !named {
                self.remove(address);
            }
        }
        if agreed {
            self.labeller.pass(address, fence, self.now);
        }
    }

    /// Call it until it returns nothing, after every input and at every deadline.
    pub fn poll(&mut self) -> Option<Output> {
        loop {
            if let Some(output) = self.out.pop_front() {
                return Some(output);
            }
            match self.ownership.poll() {
                None => return self.next_call().map(|(ticket, call)| Output::Call(ticket, call)),
                Some(Action::Consult(address)) => self.to_read.set(address, self.now),
                Some(Action::Doubt(address)) => self.to_read.no_later_than(address, self.now + DOUBT),
                Some(action) => {
                    match action {
                        Action::Changed(address) => self.review(address),
                        Action::Reached(address, Milestone::Restored) => self.labeller.prompt_cilium(address, self.now),
                        Action::Reached(address, Milestone::TookOver { .. }) => self.give_head_start(address),
                        _ => {}
                    }
                    return Some(Output::Act(action));
                }
            }
        }
    }

    /// This node has taken an address from a silent holder. If that holder also had one that goes first, the reports
    /// about Services wait a moment, so that the API server has nothing else to do.
    fn give_head_start(&mut self, taken: Address) {
        let Some(holder) = self.spec(taken).and_then(|spec| spec.holder.as_deref()) else { return };
        let mut urgent = self.urgent.iter().filter_map(|address| self.spec(*address));
        if urgent.any(|spec| spec.is_holder(holder)) {
            self.reporter.give_head_start(self.now);
        }
    }

    pub fn is_giving_head_start(&self) -> bool {
        self.reporter.head_start.is_some()
    }

    fn next_call(&mut self) -> Option<(Ticket, Call)> {
        let (now, calendar) = (self.now, self.calendar);
        if self.next_survey <= now {
            self.next_survey = now + SURVEY_ECHO;
            self.report.wanted.echo_blocked =
                self.ownership.echo_blocked().into_iter().take(LIMIT).map(String::from).collect();
        }
        if let Some(call) = self.report.write(&self.node, now) {
            return Some((Ticket::Report, call));
        }
        if let Some(call) = self.lease.renew(&self.node, calendar, now) {
            return Some((Ticket::Lease, call));
        }
        if self.listed {
            let (call, unchecked) =
                self.labeller.write(now, calendar, !self.safeguards.has(Safeguard::CheckBeforeLabel));
            unchecked
                .into_iter()
                .filter(|address| !self.reading.contains(address))
                .for_each(|address| self.to_read.set(address, now));
            if let Some(call) = call {
                return Some((Ticket::Labels, call));
            }
        }
        while let Some(address) = self.to_check.pop_first() {
            // The reply that brought the agreement may have been the check.
            if self.labeller.needs_check(address) && !self.reading.contains(&address) {
                // Reads are made in the order of their times.
                self.to_read.set(address, if self.urgent.contains(&address) { Time::ZERO } else { now });
            }
        }
        while self.reading.len() < MOST_READS
            && let Some(address) = self.to_read.pop_due(now)
        {
            if self.assignments.contains_key(&address) && self.reading.insert(address) {
                return Some((
                    Ticket::Read(address, self.labeller.fence()),
                    Kind::Assignment.named(address.name()).get(),
                ));
            }
        }
        while let Some(address) = self.reporter.next(now) {
            let Some(assignment) = self.assignments.get(&address).filter(|assignment| !assignment.version().is_empty())
            else {
                continue;
            };
            let facts = Facts {
                node: &self.node,
                assignment,
                standing: self.ownership.standing(address),
                backends: self.backends.get(&address).map_or(&[], Vec::as_slice),
                // A restart of the agent or of a session rewrites no status.
                audience: Some(self.ownership.routed.audience(address).join(", "))
                    .filter(|audience| !audience.is_empty() || !self.ownership.routed.awaits_session(address, now)),
                date: &|| calendar.seconds(now),
            };
            if let Some(call) = self.reporter.report(&facts, now) {
                return Some((Ticket::Status(address, self.labeller.fence()), call));
            }
        }
        None
    }

    /// When to call [`Ownership::tick`] and [`Self::poll`] again.
    pub fn deadline(&self) -> Time {
        let times = [
            self.ownership.deadline(),
            self.lease.due,
            self.report.pause,
            self.labeller.due.filter(|_| self.listed),
            self.reporter.deadline(),
            self.to_read.next().filter(|_| self.reading.len() < MOST_READS),
        ];
        times.into_iter().flatten().fold(self.next_survey, Time::min)
    }
}

/// Only an assignment that is named after its address is the only one for that address.
fn is_genuine(assignment: &VipAssignment) -> bool {
    assignment.name() == assignment.spec.address.name()
}
