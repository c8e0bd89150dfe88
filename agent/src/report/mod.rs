//! What this node tells the API: assignments' [`status`], its Node's [`labels`], and its Lease and
//! VipNode ([`presence`]). The [`journal`] tells the log and the metrics.

pub mod journal;
mod labels;
mod presence;
mod reader;
mod status;
mod takeovers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::call::{Call, Failure, Kind, Reply, parse};
use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::fair::tenant_of;
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::{Calendar, Time};
use holdfast_cluster::view::{Labels, Plain};
use holdfast_crds::history::Takeover;
use holdfast_crds::timing::Span;
use holdfast_crds::{Address, VipAssignment, VipNodeSpec};

pub use self::labels::Fence;
use self::labels::{Entry, Labeller};
use self::presence::{Lease, VipNodeWriter};
use self::reader::Reader;
use self::status::{Facts, StatusWriter, Urgency};
use self::takeovers::Takeovers;
use crate::model::action::{Action, AddressReport, Milestone, Standing};
use crate::model::maps::SetOrRemove;
use crate::plans::Plans;

/// Pairs a reply with its call.
#[derive(Clone, Debug)]
pub enum PendingRequest {
    Status(Address, Fence),
    Read(Address, Fence),
    Labels,
    Lease,
    VipNode,
}

/// What a reply has shown.
#[expect(clippy::large_enum_variant, reason = "it is returned and used at once")]
pub enum Fresh {
    /// The assignment as it was after the request had been sent under this fence.
    Assignment(VipAssignment, Fence),
    Gone(Address),
    /// The Lease has been renewed by a request that was sent at this time.
    LeaseRenewed(Time),
}

/// What the announcers say of an address.
pub struct Announced<'a> {
    pub standing: &'a Standing,
    /// The BGP peers that this node advertises the address to. With `None`, that part of the status
    /// stays as it is.
    pub advertised_to: Option<String>,
    /// The address is freed, but the plan on disk still has it.
    pub could_be_revived: bool,
}

pub struct Reports {
    node: String,
    calendar: Calendar,
    safeguards: Safeguards,
    /// The assignments have been listed.
    listed: bool,
    reader: Reader,
    status: StatusWriter,
    labeller: Labeller,
    vip_node: VipNodeWriter,
    in_bulk: Takeovers,
    lease: Lease,
    /// Services' addresses of which this node is the first holder.
    new: BTreeSet<Address>,
    /// Addresses whose labels may need a read first.
    to_check: BTreeSet<Address>,
    extras: BTreeMap<Address, AddressReport>,
    /// How this node came by the addresses that it has taken from others.
    takeovers: BTreeMap<Address, Takeover>,
}

impl Reports {
    pub fn new(node: &str, calendar: Calendar, safeguards: Safeguards) -> Self {
        Self {
            node: node.into(),
            calendar,
            safeguards,
            listed: false,
            reader: Reader::default(),
            status: StatusWriter::default(),
            labeller: Labeller::default(),
            vip_node: VipNodeWriter::default(),
            in_bulk: Takeovers::default(),
            lease: Lease::default(),
            new: BTreeSet::new(),
            to_check: BTreeSet::new(),
            extras: BTreeMap::new(),
            takeovers: BTreeMap::new(),
        }
    }

    /// The Lease says that the agent sees its plans, so the first renewal waits for them.
    pub fn assignments_were_listed(&mut self, now: Time) {
        if !self.listed {
            self.listed = true;
            self.lease.due = Some(now);
        }
    }

    pub fn set_calendar(&mut self, calendar: Calendar) {
        self.calendar = calendar;
    }

    pub fn observe_node(&mut self, change: Change<Plain>, now: Time) {
        self.labeller.observe(change, now);
    }

    pub fn node_labels(&self) -> Option<&Labels> {
        Some(&self.labeller.node.as_ref()?.metadata.labels)
    }

    /// The watch has shown this node's VipNode, or that there is none.
    pub fn observe_vip_node(&mut self, stored: Option<VipNodeSpec>) {
        self.vip_node.stored = Some(stored);
    }

    pub fn stored_vip_node(&self) -> Option<&VipNodeSpec> {
        self.vip_node.stored.as_ref()?.as_ref()
    }

    /// Takes all of the VipNode but the parts that are about these reports themselves.
    pub fn set_vip_node(&mut self, spec: VipNodeSpec, now: Time) {
        let on_links = spec.links.iter().flat_map(|link| &link.addresses);
        self.labeller.foreign = on_links.map(|own| Address(own.addr())).collect();
        let old = std::mem::take(&mut self.vip_node.wanted);
        // A Cilium policy with no `egressIP` has had another source until now.
        for address in
            spec.first_on_link.iter().filter(|address| !old.first_on_link.contains(address))
        {
            self.labeller.prompt_cilium(*address, now);
        }
        self.vip_node.wanted = VipNodeSpec { taken_over: old.taken_over, ..spec };
    }

    pub fn set_extras(&mut self, address: Address, extras: AddressReport) {
        let extras = (extras != AddressReport::default()).then_some(extras);
        if self.extras.set(address, extras.clone()) != extras {
            self.status.mark_dirty(address, Urgency::Routine);
        }
    }

    /// Reads the assignment afresh, unless a read is on its way.
    pub fn read_once(&mut self, address: Address, now: Time) {
        if self.listed {
            self.reader.read_once(address, now);
        }
    }

    pub fn cancel_read(&mut self, address: Address) {
        self.reader.cancel(address);
    }

    /// A reply to a request that was sent under this fence has shown that this node may have the
    /// address's label.
    pub fn allow_label(&mut self, address: Address, fence: Fence, now: Time) {
        self.labeller.pass(address, fence, now);
    }

    /// Whether the report of an address that goes first is waiting to be written.
    pub fn is_urgent(&self) -> bool {
        self.status.head_start.is_some()
    }

    /// Takes an announcer's request for a plan, or its milestone.
    pub fn handle(&mut self, action: Action, plans: &Plans, now: Time) {
        match action {
            Action::ReadPlan(address) => self.reader.read(address, now),
            Action::ExpectPlan(address) => self.reader.expect_plan(address, now),
            Action::Reached(address, Milestone::Restored) => {
                self.labeller.prompt_cilium(address, now)
            }
            Action::Reached(address, Milestone::TookOver { outage, after_silence, among_many }) => {
                self.took_over(address, outage, after_silence, now);
                let Some(assignment) = plans.get(address) else { return };
                let spec = &assignment.spec;
                // An address that a Cilium policy may follow keeps to its own report, which also
                // clears the old holder's CiliumNode.
                if let Some(holder) = assignment.agreed_holder()
                    && among_many
                    && !assignment.may_be_followed()
                    && !spec.settings.unlabelled
                {
                    self.in_bulk.add(address, holder, spec.term, now);
                }
                // If the silent holder also had an address that goes first, the reports about
                // Services wait a moment, so that the API server has nothing else to do.
                if after_silence
                    && spec.holder.is_some()
                    && plans.urgent().any(|urgent| urgent.holder == spec.holder)
                {
                    self.status.give_head_start(now);
                }
            }
            _ => {}
        }
    }

    fn took_over(&mut self, address: Address, outage: Duration, after_silence: bool, now: Time) {
        // The schema has room for six digits.
        let outage = Span(Duration::from_millis(outage.as_millis().min(999_999) as u64));
        let takeover = Takeover {
            node: self.node.clone(),
            time: self.calendar.seconds(now),
            outage,
            after_silence,
        };
        self.takeovers.insert(address, takeover);
    }

    /// Has an address's status and label looked at again. `with_static_pod` says that the agent may
    /// not act on it yet.
    pub fn update_address(
        &mut self,
        assignment: &VipAssignment,
        standing: &Standing,
        with_static_pod: bool,
        now: Time,
    ) {
        let spec = &assignment.spec;
        let address = assignment.spec.address;
        let purpose = spec.purpose.properties();
        let is_holder = spec.is_holder(&self.node);
        if !is_holder {
            self.new.remove(&address);
        } else if purpose.owned_by_services
            && assignment.status.is_none()
            && assignment.metadata.generation == Some(1)
        {
            self.new.insert(address);
        }
        let holding = standing.is_holding();
        if !holding && *standing != Standing::Claiming {
            self.takeovers.remove(&address);
        }
        let has_it = holding || with_static_pod || *standing == Standing::Claiming;
        // A stand-in adds no label, but it keeps one that the operator has transferred.
        let stands_in = holding && spec.standbys.contains(&self.node) && !spec.freed;
        let is_taking = stands_in || (*standing == Standing::Claiming && !is_holder);
        self.in_bulk.update(address, is_taking.then_some(spec.term), is_holder, now);
        let may_inherit = stands_in && !assignment.may_be_followed();
        let entry =
            (((has_it && is_holder) || may_inherit) && !spec.freed && !spec.settings.unlabelled)
                .then(|| Entry {
                    agreed: holding && assignment.agreed_holder() == Some(&self.node),
                    kube_vip: spec.settings.kube_vip_label,
                    is_new: self.new.contains(&address),
                    urgent: purpose.goes_first,
                    followed: holding && assignment.may_be_followed(),
                });
        self.labeller.set(address, entry, now);
        if entry.is_some() {
            // Read the assignment while Node writes are rate-limited, so that the label makes the
            // next write.
            self.to_check.insert(address);
        }
        if let Some(service) = spec.services().first() {
            self.status.set_tenant(address, tenant_of(service));
        }
        let urgency = match assignment.status {
            _ if purpose.goes_first => Urgency::First,
            Some(_) => Urgency::Change,
            None => Urgency::Routine,
        };
        self.status.mark_dirty(address, urgency);
    }

    /// The assignment is gone.
    pub fn forget(&mut self, address: Address, now: Time) {
        self.extras.remove(&address);
        self.takeovers.remove(&address);
        self.new.remove(&address);
        self.status.forget(address);
        self.in_bulk.update(address, None, false, now);
        self.labeller.set(address, None, now);
    }

    pub fn next_call<'a>(
        &mut self,
        plans: &Plans,
        announced: impl Fn(Address) -> Announced<'a>,
        now: Time,
    ) -> Option<(PendingRequest, Call)> {
        self.vip_node.wanted.label_error.clone_from(&self.labeller.refusal);
        self.vip_node.wanted.lease_error.clone_from(&self.lease.refusal);
        if self.status.head_start.is_none_or(|end| end <= now)
            && let Some(list) = self.in_bulk.poll_list(now)
        {
            self.vip_node.wanted.taken_over = list;
        }
        let has_label = |label: &str| {
            self.labeller.node.as_ref().is_some_and(|node| node.metadata.labels.contains_key(label))
        };
        for address in self.in_bulk.poll_released(has_label, now) {
            self.status.mark_dirty(address, Urgency::Change);
        }
        if let Some(call) = self.vip_node.write(&self.node, now) {
            return Some((PendingRequest::VipNode, call));
        }
        if let Some(call) = self.lease.renew(&self.node, self.calendar, now) {
            return Some((PendingRequest::Lease, call));
        }
        if self.listed {
            let (call, unchecked) = self.labeller.write(now, self.calendar, self.safeguards);
            for address in unchecked {
                self.reader.read_once(address, now);
            }
            if let Some(call) = call {
                return Some((PendingRequest::Labels, call));
            }
        }
        while let Some(address) = self.to_check.pop_first() {
            // The reply that brought the agreement may have been the check already.
            if self.labeller.needs_check(address) {
                let goes_first = plans
                    .get(address)
                    .is_some_and(|assignment| assignment.spec.purpose.properties().goes_first);
                self.reader.read_once(address, if goes_first { Time::ZERO } else { now });
            }
        }
        if let Some(address) = self.reader.next(now, |address| plans.get(*address).is_some()) {
            return Some((
                PendingRequest::Read(address, self.labeller.fence()),
                Kind::Assignment.named(address.name()).get(),
            ));
        }
        while let Some(address) = self.status.next(now) {
            // An assignment from the disk has no version to write to.
            let Some(assignment) =
                plans.get(address).filter(|assignment| !assignment.version().is_empty())
            else {
                continue;
            };
            let Announced { standing, advertised_to, could_be_revived } = announced(address);
            if (assignment.spec.freed && could_be_revived) || self.in_bulk.holds_back(address) {
                continue;
            }
            let facts = Facts {
                node: &self.node,
                assignment,
                standing,
                extras: self.extras.get(&address).cloned().unwrap_or_default(),
                takeover: self.takeovers.get(&address),
                advertised_to,
                date: &|| self.calendar.seconds(now),
            };
            if let Some(call) = self.status.report(&facts, now) {
                return Some((PendingRequest::Status(address, self.labeller.fence()), call));
            }
        }
        None
    }

    pub fn answered(&mut self, request: PendingRequest, reply: Reply, now: Time) -> Option<Fresh> {
        if matches!(reply, Err(Failure::Unknown(_))) {
            self.labeller.forget_checks();
        }
        match request {
            PendingRequest::Status(address, fence) => {
                self.status.answered(address, reply.as_ref().err(), now);
                return parse(reply).ok().map(|assignment| Fresh::Assignment(assignment, fence));
            }
            PendingRequest::Read(address, fence) => {
                self.reader.answered(address);
                match parse(reply) {
                    Ok(assignment) => return Some(Fresh::Assignment(assignment, fence)),
                    Err(Failure::NotFound) => return Some(Fresh::Gone(address)),
                    // The labeller asks for the read again if it still needs it.
                    Err(failure) => self.labeller.mark_dirty(now + failure.backoff()),
                }
            }
            PendingRequest::Labels => self.labeller.answered(reply, now),
            PendingRequest::Lease => {
                return self.lease.answered(&reply, self.calendar, now).map(Fresh::LeaseRenewed);
            }
            PendingRequest::VipNode => self.vip_node.answered(reply, now),
        }
        None
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let labels = if self.listed { self.labeller.due } else { None };
        let in_bulk = self
            .in_bulk
            .poll_timeout()
            .map(|due| due.max(self.status.head_start.unwrap_or_default()));
        [
            self.lease.due,
            self.vip_node.pause,
            labels,
            in_bulk,
            self.status.poll_timeout(),
            self.reader.poll_timeout(),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}
