//! A node that has an address announces it, settles conflicts with other nodes, and defends it
//! against other hosts.

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::Mac;

use super::announce::Announcer;
use super::conflict::{self, Conflict, Outcome};
use super::duplicate::{self, Defence, Sign};
use super::sender::{Neighbour, Sender};
use super::view::PlanView;
use crate::model::action::{Action, Milestone, ORPHAN_GRACE};
use crate::model::dhcp::Tenure;
use crate::model::frame::{Notice, Priority};
use crate::model::network::Placement;
use crate::model::plan::Role;

/// How often the holder of an address that static pods may serve tells the other agents so. Static
/// pods know no nodes to monitor, so this is how two holders find each other after a partition.
pub const ADVERTISE_EVERY: Duration = Duration::from_millis(500);
/// If this node was the one that was cut off, it has heard of any other holder by then.
const BEFORE_REMINDING: Duration = Duration::from_millis(500);

pub struct Active {
    pub placement: Placement,
    /// The kernel has confirmed that it has the address.
    pub placed: bool,
    pub witnessed: bool,
    /// The term under which the address was taken, or the newest that names this node.
    pub term: i64,
    pub renewed: Time,
    /// When the assignment was deleted.
    pub orphaned: Option<Time>,
    announcer: Announcer,
    conflict: Option<Conflict>,
    defence: Defence,
}

/// What the address's state machine must do next.
#[must_use]
pub enum Next {
    /// Keep the address, and leave the timer as it is.
    Stay,
    /// Keep the address, and call [`Active::step`] at this time.
    StepAt(Time),
    /// Keep the address, and call [`Active::step`] at this time unless the timer is set for an
    /// earlier one.
    StepBy(Time),
    YieldTo(Mac),
    /// Let go, because the DHCP server has given the address to the host with this MAC.
    Forfeit(Mac),
    Release,
}

impl Active {
    pub fn new(
        placement: Placement,
        witnessed: bool,
        among_many: bool,
        term: i64,
        now: Time,
    ) -> Self {
        Self {
            placement,
            placed: false,
            witnessed,
            term,
            renewed: now,
            orphaned: None,
            announcer: Announcer::new(among_many),
            conflict: None,
            defence: Defence::default(),
        }
    }

    /// The other host that uses the address too.
    pub fn duplicate(&self) -> Option<Mac> {
        self.defence.duplicate()
    }

    pub fn priority(&self, view: &PlanView) -> Priority {
        Priority {
            term: self.term,
            named: view.plan.role == Role::Holder && self.term == view.plan.term,
            healthy: view.healthy,
        }
    }

    /// The kernel has confirmed the address for the first time.
    pub fn begin(&mut self, view: &PlanView, net: &mut Sender) -> Next {
        self.placed = true;
        self.announcer.begin(net.env.now);
        self.step(view, net)
    }

    /// Tells the other agents, but not the hosts, that this node has the address.
    pub fn advertise(&self, view: &PlanView, net: &mut Sender) -> Next {
        net.notify(
            Neighbour::broadcast(self.placement.link),
            view.address(),
            Notice::Have(self.priority(view)),
        );
        Next::StepBy(net.env.now + ADVERTISE_EVERY)
    }

    /// After a restart or a gap in contact a standby may have taken over. Checks for a second
    /// holder, and announces the address only if none answers, because gratuitous ARP would draw
    /// its traffic away.
    pub fn check_for_other_holder(&mut self, view: &PlanView, net: &mut Sender) -> Next {
        let at = net.env.now + 2 * conflict::ASK_EVERY;
        self.announcer.repeat(at);
        net.ping(Neighbour::broadcast(self.placement.link), view.address().0);
        let _ = self.advertise(view, net);
        Next::StepBy(at)
    }

    /// Ends any conflict, and tells the hosts again where the address is.
    pub fn announce_again(&mut self, view: &PlanView, net: &mut Sender) -> Next {
        self.conflict = None;
        self.announcer.repeat(net.env.now);
        self.step(view, net)
    }

    /// A router may have missed the announcements, or have heard another node's since.
    pub fn remind(&mut self, _: &PlanView, net: &mut Sender) -> Next {
        let at = net.env.now + BEFORE_REMINDING.mul_f32(1.0 + net.random.f32());
        self.announcer.remind(at);
        Next::StepBy(at)
    }

    /// Another node has the address too. `theirs` is absent if only its kernel has answered.
    pub fn meet_other_holder(
        &mut self,
        other: Mac,
        theirs: Option<Priority>,
        view: &PlanView,
        net: &mut Sender,
    ) -> Next {
        let address = view.address();
        let ours = self.priority(view);
        let now = net.env.now;
        if theirs.is_some() {
            self.defence.dismiss(other);
        }
        if !net.env.safeguards.has(Safeguard::ResolveConflicts) {
            return Next::Stay;
        }
        // The API has decided already.
        if theirs.is_some_and(|theirs| theirs.named && theirs.healthy && theirs.term > ours.term) {
            net.out.push_back(Action::Reached(address, Milestone::Conflict(other)));
            return Next::YieldTo(other);
        }
        if let Some(conflict) = &mut self.conflict {
            conflict.heard(other, theirs, (ours, net.env.mac(self.placement.link)), now);
            return Next::Stay;
        }
        self.conflict = Some(Conflict::new(other, theirs, now));
        net.out.extend([
            Action::Reached(address, Milestone::Conflict(other)),
            Action::ReadPlan(address),
        ]);
        self.step(view, net)
    }

    /// A host that is not one of Holdfast's uses the address too.
    pub fn meet_foreign_host(
        &mut self,
        host: Mac,
        sign: Sign,
        view: &PlanView,
        net: &mut Sender,
    ) -> Next {
        // A static pod's MAC is not known, but its notice follows its announcement at once.
        let delay = if view.plan.purpose.shared_with_static_pods {
            conflict::ASK_EVERY
        } else {
            Duration::ZERO
        };
        Next::StepBy(self.defence.heard(host, sign, delay, net.env.now))
    }

    /// The node with this MAC says that it does not have the address.
    pub fn handle_denial(&mut self, from: Mac, view: &PlanView, net: &mut Sender) -> Next {
        if self.conflict.as_ref().is_some_and(|conflict| conflict.other == from) {
            self.announce_again(view, net)
        } else {
            Next::Stay
        }
    }

    /// The plan has just been read afresh.
    pub fn plan_was_read(&self, view: &PlanView, net: &mut Sender) -> Next {
        match &self.conflict {
            None => Next::Stay,
            Some(conflict) if conflict.yields_to_plan(view.planned_mac(net.env), view.healthy) => {
                Next::YieldTo(conflict.other)
            }
            Some(_) => self.advertise(view, net),
        }
    }

    /// Does whatever is due.
    pub fn step(&mut self, view: &PlanView, net: &mut Sender) -> Next {
        let link = self.placement.link;
        let address = view.address();
        let ours = self.priority(view);
        let now = net.env.now;
        if !self.placed {
            return Next::Stay;
        }
        let orphan_ends = self.orphaned.map(|since| since + ORPHAN_GRACE);
        if orphan_ends.is_some_and(|end| end <= now) {
            return Next::Release;
        }
        if let Some(conflict) = &self.conflict {
            let other = Neighbour { link, mac: conflict.other };
            let named = view.planned_mac(net.env) == Some(other.mac);
            let assumed = Priority { term: view.plan.term, named, healthy: view.healthy };
            match conflict.outcome((ours, net.env.mac(link)), assumed, now) {
                Outcome::Undecided(at) => {
                    net.notify(other, address, Notice::Have(ours));
                    net.notify(other, address, Notice::Ask);
                    net.ping(other, address.0);
                    return Next::StepAt(at);
                }
                Outcome::Yield => return Next::YieldTo(other.mac),
                Outcome::Keep => {
                    self.conflict = None;
                    self.announcer.repeat(now);
                }
            }
        }
        let mut defend_at = None;
        let tenure = if view.plan.is_leased { view.tenure } else { Tenure::Ours };
        if let (Tenure::Lost, Some(host)) = (tenure, self.duplicate()) {
            return Next::Forfeit(host);
        }
        match self.defence.step(link, address, tenure == Tenure::Ours, net) {
            duplicate::Outcome::Nothing => {}
            duplicate::Outcome::StepAt(at) => defend_at = Some(at),
            duplicate::Outcome::Gone => self.announcer.repeat(now),
        }
        let advertises = view.plan.purpose.shared_with_static_pods;
        let is_contested = self.duplicate().is_some();
        if !self.announcer.send_if_due(link, view, ours, is_contested, net) && advertises {
            net.notify(Neighbour::broadcast(link), address, Notice::Have(ours));
        }
        let times = [
            self.announcer.due(),
            defend_at,
            orphan_ends,
            advertises.then(|| now + ADVERTISE_EVERY),
        ];
        times.into_iter().flatten().min().map_or(Next::Stay, Next::StepAt)
    }
}
