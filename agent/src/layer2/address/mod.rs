//! The state machine of one address on this node. No other module changes its state.
//!
//! This file has the events from this node, [`frames`] those from other hosts, and [`state`] the
//! changes of state that both lead to. docs/dev/internals.md has the table of states.

mod frames;
mod history;
mod state;
#[cfg(test)]
mod tests;

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::Reason;
use holdfast_crds::pool::Attach;
use holdfast_crds::timing::ADDRESS_LIFETIME;

use self::history::ClaimHistory;
pub use self::state::{Context, VipInstance};
use self::state::{MOVE_GRACE, RETRY, State};
use crate::layer2::active::Active;
use crate::layer2::monitor::Subscriptions;
use crate::layer2::probe_ahead::Clearance;
use crate::layer2::sender::Neighbour;
use crate::layer2::view::{PlanView, SeenTerm};
use crate::model::action::{Action, Milestone, Standing};
use crate::model::dhcp::Tenure;
use crate::model::frame::Notice;
use crate::model::network::Placement;
use crate::model::plan::{Confirmation, Plan, Role};

impl VipInstance {
    /// `found` is where the kernel has the address already. This node carries on with it if the
    /// plan allows.
    pub fn new(plan: Plan, found: Option<Placement>, cx: &mut Context) -> Self {
        let mut instance = Self {
            history: ClaimHistory::default(),
            awaits_confirmation: false,
            view: PlanView::new(plan),
            link: None,
            timer: None,
            standing: Standing::Away,
            state: State::Init,
            last_holder: None,
            silent_since: None,
            vacant_since: None,
            next_offer: Time::ZERO,
            grace_ends: Time::ZERO,
            problem: None,
            restoring: false,
            subscriptions: Subscriptions::default(),
            cover: None,
        };
        instance.give_grace(cx.net.env);
        instance.choose_link(cx);
        let Some(found) = found else { return instance };
        if instance.view.may_hold() && instance.link.is_some() {
            // Until the first health check, assume that the node is as healthy as it was.
            instance.view.healthy = true;
            instance.take(false, cx);
            let on_link = found.attach == Attach::Link || instance.view.plan.attach == Attach::Link;
            if on_link && instance.placement() != Some(found) {
                cx.net.out.push_back(Action::Remove(found));
            }
            instance.while_active(cx, Active::check_for_other_holder);
        } else {
            cx.net.out.push_back(Action::Remove(found));
        }
        instance
    }

    pub fn set_plan(&mut self, plan: Plan, cx: &mut Context) {
        let old = std::mem::replace(&mut self.view.plan, plan);
        let moved = old.term != self.view.plan.term;
        let follows_planned = matches!(self.state, State::Backup)
            && self.last_holder == self.view.planned_mac(cx.net.env);
        if moved && !follows_planned {
            self.give_grace(cx.net.env);
        }
        self.choose_link(cx);
        let wanted = self.placement();
        let plan = &self.view.plan;
        let State::Active(active) = &mut self.state else {
            if !self.view.may_hold() || !old.may_hold() || (moved && !follows_planned) {
                self.start(cx);
            }
            return;
        };
        active.orphaned = None;
        let names_another = plan.holder.is_some() && plan.role != Role::Holder;
        if !self.view.may_hold() || (moved && plan.term > active.term && names_another) {
            self.release(cx);
            return self.start(cx);
        }
        if !names_another {
            active.term = active.term.max(plan.term);
        }
        if let Some(wanted) = wanted.filter(|wanted| *wanted != active.placement) {
            let old = std::mem::replace(&mut active.placement, wanted);
            cx.net.out.extend([Action::Add(wanted), Action::Remove(old)]);
        }
        // A standby that cannot reach this node may have taken the address too, and now lets go.
        let is_silent = |node: &String| {
            let mac = cx.net.env.peer_nodes.mac(node, plan);
            mac.zip(self.link)
                .is_some_and(|(mac, link)| cx.uplinks.is_silent(Neighbour { link, mac }))
        };
        if old.standbys.iter().any(|node| !plan.standbys.contains(node) && is_silent(node)) {
            self.while_active(cx, Active::remind);
        }
    }

    /// The API has just given the plan.
    pub fn confirm(&mut self, confirmation: Confirmation, cx: &mut Context) {
        self.view.confirmed = Some(cx.net.env.now);
        if confirmation == Confirmation::Moving {
            self.view.last_held = Some(cx.net.env.now);
            self.history.is_clusters_own = true;
        }
        if std::mem::take(&mut self.awaits_confirmation) && matches!(self.state, State::Waiting) {
            self.wait(Duration::ZERO, cx);
        }
    }

    /// A ping for the address, which the kernel routed, has been answered.
    pub fn handle_routed_reply(&mut self, cx: &mut Context) {
        if let State::Probing(probe) = &mut self.state {
            probe.note_routed_reply(cx.net.env);
        }
    }

    /// The plan has just been read afresh, which overrules whatever other agents have said of a
    /// newer one.
    pub fn plan_was_read(&mut self, cx: &mut Context) {
        let was_misled = self.view.is_stale();
        self.view.highest_seen_term = SeenTerm::default();
        if was_misled && matches!(self.state, State::Init) {
            self.start(cx);
        }
        self.while_active(cx, |active, view, net| active.plan_was_read(view, net));
    }

    /// The assignment is gone. An address that this node has is kept for a moment, in case the
    /// operator restores it.
    pub fn orphan(&mut self, cx: &mut Context) {
        self.while_active(cx, |active, view, net| {
            active.orphaned.get_or_insert(net.env.now);
            active.step(view, net)
        });
    }

    /// Stops acting on the address. If the kernel has it, it stays there.
    pub fn abandon(&mut self, cx: &mut Context) {
        self.view.plan.role = Role::Bystander;
        self.leave_link(cx);
    }

    /// Chooses the link again, after the plan or the links have changed.
    pub fn choose_link(&mut self, cx: &mut Context) {
        let network = &cx.net.env.network;
        let plan = &self.view.plan;
        let link = network.serving_link(plan.address, plan.interface.as_deref());
        // A network manager that renews a lease takes the node's address, and with it the subnet,
        // away for a moment.
        let subnet_is_missing = link.is_none()
            && plan.interface.is_none()
            && self.link.is_some_and(|old| network.links.contains_key(&old));
        if link != self.link && !(subnet_is_missing && self.active().is_some()) {
            self.release(cx);
            self.leave_link(cx);
            self.link = link;
            self.last_holder = None;
            self.start(cx);
        }
        if let Some(link) = self.link {
            cx.net
                .limiters
                .entry(link)
                .or_default()
                .set(self.view.address(), self.view.plan.arp_rate_limit);
            cx.uplinks.use_link(link, cx.net.env);
        }
    }

    /// The link has gained or lost carrier, or has another MAC.
    pub fn link_changed(&mut self, carrier: bool, cx: &mut Context) {
        if self.active().is_none() {
            // A switch that is starting may not have brought the holder's port up yet.
            self.problem = None;
            self.wait(self.view.plan.failover.timeout.0, cx);
        } else if carrier {
            self.while_active(cx, Active::check_for_other_holder);
        }
    }

    /// Another program has put the address on this node, or has removed it.
    pub fn foreign_changed(&mut self, cx: &mut Context) {
        let Some(link) = self.link.filter(|_| self.view.plan.has_predecessor) else { return };
        let address = self.view.address();
        let env = cx.net.env;
        if self.active().is_some() {
            return;
        }
        if env.network.foreign.contains(&address.0) {
            cx.net.notify(Neighbour::broadcast(link), address, Notice::Leftover);
        } else if matches!(self.state, State::Waiting) && self.view.is_named() {
            // Clients are still sending here. The address was this node's a moment ago, so no slow
            // host has to be waited for, and the standbys' probes have all failed.
            self.history.clearance = Some(Clearance { link, until: env.now + RETRY });
            self.history.rival_heard = None;
            self.problem = None;
            self.check_uplink(cx);
        }
    }

    /// The links of these nodes have changed.
    pub fn peer_nodes_changed(&mut self, is_changed: impl Fn(&String) -> bool, cx: &mut Context) {
        if matches!(self.state, State::Waiting) && self.view.plan.others.iter().any(is_changed) {
            self.start(cx);
        }
    }

    pub fn set_healthy(&mut self, healthy: bool, cx: &mut Context) {
        if std::mem::replace(&mut self.view.healthy, healthy) == healthy {
            return;
        }
        self.view.healthy_since = cx.net.env.now;
        match (&self.state, self.link, self.last_holder) {
            (State::Active(_), ..) => {
                self.while_active(cx, |active, view, net| active.advertise(view, net))
            }
            // The holder may be unhealthy, and waiting for a node like this one.
            (State::Backup, Some(link), Some(mac)) => {
                cx.net.notify(Neighbour { link, mac }, self.view.address(), Notice::Ask)
            }
            _ => self.start(cx),
        }
    }

    pub fn set_tenure(&mut self, tenure: Tenure, cx: &mut Context) {
        self.view.tenure = tenure;
        self.while_active(cx, Active::step);
    }

    /// A router answers again.
    pub fn router_returned(&mut self, cx: &mut Context) {
        self.while_active(cx, Active::remind);
    }

    /// The kernel's answer to an [`Action::Add`].
    pub fn added(&mut self, result: Result<(), String>, cx: &mut Context) {
        let Some(active) = self.active() else { return };
        if let Err(error) = result {
            self.release(cx);
            self.problem = Some(Reason::KernelRefused.because(error));
            // That is long enough for a standby to take over.
            self.wait(2 * MOVE_GRACE, cx);
        } else if !active.placed {
            self.problem = None;
            if std::mem::take(&mut self.restoring) {
                cx.net.out.push_back(Action::Reached(self.view.address(), Milestone::Restored));
            }
            self.while_active(cx, Active::begin);
        }
    }

    pub fn renew(&mut self, cx: &mut Context) {
        let (State::Active(active), env) = (&mut self.state, cx.net.env) else { return };
        if env.now >= active.renewed + ADDRESS_LIFETIME && env.safeguards.has(Safeguard::Lapse) {
            return self.vanished(cx);
        }
        active.renewed = env.now;
        cx.net.out.push_back(Action::Add(active.placement));
    }

    /// The kernel no longer has the address. A standby may have taken over already, so this node
    /// probes again.
    pub fn vanished(&mut self, cx: &mut Context) {
        if self.remove_address(cx).is_some_and(|active| active.orphaned.is_none()) {
            cx.net.out.push_back(Action::Reached(self.view.address(), Milestone::Vanished));
            self.restoring = true;
            self.check_uplink(cx);
        }
    }

    /// The monitor has found that the holder is silent, or no longer has the address.
    pub fn holder_lost(&mut self, among_many: bool, cx: &mut Context) {
        if matches!(self.state, State::Backup) {
            self.history.among_many = among_many;
            let now = cx.net.env.now;
            self.silent_since.get_or_insert(now);
            self.vacant_since
                .get_or_insert((now.saturating_sub(self.view.plan.down_interval()), true));
            self.wait(Duration::ZERO, cx);
        }
    }

    /// A node that was silent answers again, and may have taken the address meanwhile.
    pub fn peer_node_returned(&mut self, node: Neighbour, cx: &mut Context) {
        self.while_active(cx, Active::check_for_other_holder);
        cx.net.notify(node, self.view.address(), Notice::Ask);
    }

    pub fn witness_answered(&mut self, cx: &mut Context) {
        let State::CheckingUplink { since } = self.state else { return };
        let timeout = self.view.plan.failover.timeout.0;
        self.problem.take_if(|problem| problem.reason == Reason::NoWitness);
        // A late answer means that this node was the one cut off, so the holder gets time to answer
        // too.
        if cx.net.env.now > since + timeout.max(Duration::from_millis(200)) {
            self.wait(timeout, cx);
        } else {
            self.begin_probe(Some(cx.net.env.now.saturating_sub(since)), cx);
        }
    }

    pub fn handle_timeout(&mut self, cx: &mut Context) {
        match self.state {
            State::Init => {}
            State::Waiting if self.rivals_probe_ends().is_some_and(|end| cx.net.env.now < end) => {
                self.timer = self.rivals_probe_ends()
            }
            State::Backup | State::Waiting => self.check_uplink(cx),
            State::CheckingUplink { since } => self.miss_witness(since, cx),
            State::Probing(_) => self.step_probe(cx),
            State::Active(_) => self.while_active(cx, Active::step),
        }
    }

    /// A standby lets another node finish its probe. If it began its own, the other might yield,
    /// and the wait for an answer would begin again.
    fn rivals_probe_ends(&self) -> Option<Time> {
        if self.view.is_named() {
            return None;
        }
        Some(self.history.rival_heard? + self.view.plan.longest_round_trip(Duration::ZERO))
    }

    /// Brings the monitors and the standing in line with the state. Call this after every event.
    pub fn settle(&mut self, cx: &mut Context) {
        let env = cx.net.env;
        let plan = &self.view.plan;
        let last_holder = if matches!(self.state, State::Init) { None } else { self.last_holder };
        let mut macs = Vec::from_iter(last_holder);
        if self.active().is_some() {
            macs.extend(plan.others.iter().filter_map(|node| env.peer_nodes.mac(node, plan)));
            macs.sort();
            macs.dedup();
        }
        let keys = macs.into_iter().filter_map(|mac| self.monitor_key(mac)).collect();
        cx.monitors.subscribe(
            plan.address,
            &mut self.subscriptions,
            keys,
            matches!(self.state, State::Backup),
            env.now,
        );

        let standing = self.current_standing(env);
        if standing != self.standing {
            self.standing = standing;
            cx.net.out.push_back(Action::Changed(self.view.address()));
        }
    }
}
