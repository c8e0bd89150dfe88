//! The states of an address, and the changes between them.

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac, Problem, Reason, vlan};

use super::history::{Claim, ClaimHistory};
use crate::layer2::active::{Active, Next};
use crate::layer2::cover::Cover;
use crate::layer2::monitor::{MonitorKey, PeerMonitors, SURELY_LAPSED, Subscriptions};
use crate::layer2::probe::{Pace, Probe, Progress, Question};
use crate::layer2::sender::{Neighbour, Sender};
use crate::layer2::uplink::Uplinks;
use crate::layer2::view::PlanView;
use crate::model::action::{Action, Milestone, Standing, api_server_not_ready};
use crate::model::env::Env;
use crate::model::frame::{Notice, Priority};
use crate::model::network::{LinkId, Placement};
use crate::model::plan::Role;

/// The time that standbys give a planned holder to claim.
pub const MOVE_GRACE: Duration = Duration::from_secs(2);
/// How often a claim is tried again while something is in its way.
pub const RETRY: Duration = Duration::from_millis(500);
/// The pause before asking again for an address that another host or program has.
const IN_USE_PAUSE: Duration = Duration::from_millis(300);
/// The planned holder claims without a witness after this long, because the witnesses may all be
/// dead.
const UNWITNESSED_AFTER: Duration = Duration::from_secs(5);

/// What the addresses of a node share.
pub struct Context<'a> {
    pub net: Sender<'a>,
    pub monitors: &'a mut PeerMonitors,
    pub uplinks: &'a mut Uplinks,
}

pub enum State {
    /// This node may not hold the address, or has no link or no carrier for it.
    Init,
    /// `last_holder` has the address, and is monitored.
    Backup,
    /// No holder is known. This node tries for the address when its timer fires.
    Waiting,
    /// This node waits for a router or a third node to show that its own link works.
    CheckingUplink {
        since: Time,
    },
    Probing(Box<Probe>),
    Active(Box<Active>),
}

pub struct VipInstance {
    pub view: PlanView,
    pub link: Option<LinkId>,
    /// When to call [`Self::handle_timeout`].
    pub timer: Option<Time>,
    pub standing: Standing,
    pub(super) state: State,
    /// The node that was last known to have the address.
    pub last_holder: Option<Mac>,
    /// Since when `last_holder` has given no sign of still having it.
    pub(super) silent_since: Option<Time>,
    /// Since when no node is known to have had it, and whether that began with a silence.
    pub(super) vacant_since: Option<(Time, bool)>,
    /// When to tell the holder next by ping that this node is healthy, unless its agent is heard
    /// from before.
    pub(super) next_offer: Time,
    /// Only the planned holder claims before this.
    pub(super) grace_ends: Time,
    pub(super) problem: Option<Problem>,
    /// The kernel lost the address, and no other node has been seen with it since.
    pub(super) restoring: bool,
    pub history: ClaimHistory,
    /// A claim waits for the API to say that the plan still stands.
    pub(super) awaits_confirmation: bool,
    pub(super) subscriptions: Subscriptions,
    pub cover: Option<Box<Cover>>,
}

impl VipInstance {
    pub fn active(&self) -> Option<&Active> {
        if let State::Active(active) = &self.state { Some(active) } else { None }
    }

    pub fn priority(&self) -> Priority {
        self.active().map_or(self.view.priority(), |active| active.priority(&self.view))
    }

    /// Lets go of the address if this node has it, and tells the other agents.
    pub fn release(&mut self, cx: &mut Context) {
        if let Some(active) = self.remove_address(cx)
            && cx.net.env.safeguards.has(Safeguard::TellOnWire)
        {
            cx.net.notify(
                Neighbour::broadcast(active.placement.link),
                self.view.address(),
                self.view.gone(),
            );
        }
    }

    /// Cancels the timer, and returns the state that has ended.
    pub(super) fn enter(&mut self, state: State, cx: &mut Context) -> State {
        if let (State::CheckingUplink { .. }, Some(link)) = (&self.state, self.link) {
            cx.uplinks.stop_waiting(link, self.view.address());
        }
        let env = cx.net.env;
        match &self.state {
            State::Active(active) if active.placed => self.view.last_held = Some(active.renewed),
            // A holder that has not been seen since a pause may have let go long ago.
            State::Backup if self.view.last_held.is_some_and(|at| at >= env.woke) => {
                self.view.last_held = Some(env.now);
            }
            _ => {}
        }
        self.timer = None;
        std::mem::replace(&mut self.state, state)
    }

    pub(super) fn leave_link(&mut self, cx: &mut Context) {
        self.enter(State::Init, cx);
        if let Some(limiter) = self.link.and_then(|link| cx.net.limiters.get_mut(&link)) {
            limiter.set(self.view.address(), None);
        }
    }

    pub(super) fn give_grace(&mut self, env: &Env) {
        if env.safeguards.has(Safeguard::MoveGrace)
            && (self.view.plan.holder.is_some() || self.view.is_stale())
        {
            self.grace_ends = env.now + MOVE_GRACE;
        }
    }

    /// Begins afresh, and asks the planned holder whether it has the address.
    pub(super) fn start(&mut self, cx: &mut Context) {
        let env = cx.net.env;
        let plan = &self.view.plan;
        self.problem = None;
        self.silent_since = None;
        self.last_holder = self
            .last_holder
            .or(plan.others.first().and_then(|node| env.peer_nodes.mac(node, plan)));
        self.wait(Duration::ZERO, cx);
        if let (State::Waiting, Some(link), Some(mac)) =
            (&self.state, self.link, self.view.planned_mac(env))
        {
            cx.net.notify(Neighbour { link, mac }, self.view.address(), Notice::Ask);
            cx.net.ping(Neighbour { link, mac }, self.view.address().0);
        }
    }

    /// Waits for `delay`. Any node but the planned holder also waits for the grace to end, and then
    /// for its turn.
    pub(super) fn wait(&mut self, delay: Duration, cx: &mut Context) {
        let env = cx.net.env;
        if !self.view.may_hold() || !self.link.is_some_and(|link| env.has_carrier(link)) {
            self.enter(State::Init, cx);
            return;
        }
        let mut at = env.now + delay;
        if !self.view.is_named() {
            at = at.max(self.grace_ends) + self.view.skew(self.last_holder, env, cx.net.random);
        }
        self.enter(State::Waiting, cx);
        self.timer = Some(at);
    }

    /// The node with this MAC has the address. `holders` is absent if only its kernel has answered.
    pub(super) fn follow(&mut self, mac: Mac, holders: Option<Priority>, cx: &mut Context) {
        let view = &self.view;
        let env = cx.net.env;
        if !view.may_hold() {
            return;
        }
        let planned_has_it =
            Some(mac) == view.planned_mac(env) && !view.is_stale() && holders.is_none();
        if planned_has_it || holders.is_some_and(|holders| holders.term >= self.priority().term) {
            self.grace_ends = Time::ZERO;
        }
        if self.last_holder.replace(mac).is_some_and(|last| last != mac)
            && self.silent_since.is_none()
        {
            self.history.rival_heard = Some(env.now);
        }
        self.silent_since = None;
        self.vacant_since = None;
        self.history.among_many = false;
        self.awaits_confirmation = false;
        self.problem = None;
        self.restoring = false;
        if holders.is_some() || !view.is_named() {
            self.history.is_clusters_own = true;
        }
        let challenge = view.challenge_after(holders, RETRY, env.now).map(|delay| env.now + delay);
        // Hearing from the holder again must not put off a challenge that is planned already.
        let planned = if matches!(self.state, State::Backup) { self.timer } else { None };
        self.see_holder(env);
        self.enter(State::Backup, cx);
        self.timer = challenge.map(|at| planned.map_or(at, |planned| planned.min(at)));
    }

    /// Another node has shown that it has the address. Frames that are read just after a pause may
    /// be from before it.
    pub(super) fn see_holder(&mut self, env: &Env) {
        if env.woke.is_zero() || env.now > env.woke + RETRY {
            self.view.last_held = Some(env.now);
        }
    }

    /// The first step of a claim.
    pub(super) fn check_uplink(&mut self, cx: &mut Context) {
        let Some(link) = self.link else { return };
        let address = self.view.address();
        let env = cx.net.env;
        if !self.view.healthy {
            // Keep looking for the holder, so as to be monitoring it by the time that this node is
            // healthy.
            cx.net.notify(Neighbour::broadcast(link), address, Notice::Ask);
            return self.wait(MOVE_GRACE, cx);
        }
        // Leaving the state `Backup` records that the holder had the address until now.
        self.enter(State::Waiting, cx);
        if !self.view.is_current(env) {
            return self.await_confirmation(link, cx);
        }
        if env.network.foreign.contains(&address.0) {
            let message = format!(
                "another program has put {address} on it: stop that program, or remove what it left"
            );
            self.problem = Some(Reason::AddressInUse.because(message));
            self.history.is_clusters_own = false;
            return self.wait(IN_USE_PAUSE, cx);
        }
        let has_witness = cx.uplinks.has_witness(link, self.last_holder);
        if !has_witness || !env.safeguards.has(Safeguard::Witness) {
            return self.begin_probe(has_witness.then_some(Duration::ZERO), cx);
        }
        self.enter(State::CheckingUplink { since: env.now }, cx);
        cx.uplinks.wait_for_witness(link, address, self.view.plan.probe_interval(), env.now);
        self.timer = Some(env.now + RETRY);
    }

    /// Asks the API whether the plan still stands, and the link whether a node has the address.
    /// Either answer will do.
    fn await_confirmation(&mut self, link: LinkId, cx: &mut Context) {
        let address = self.view.address();
        cx.net.out.push_back(Action::ReadPlan(address));
        if !std::mem::replace(&mut self.awaits_confirmation, true) {
            cx.net.out.push_back(Action::Reached(address, Milestone::Unconfirmed));
        }
        cx.net.notify(Neighbour::broadcast(link), address, Notice::Ask);
        cx.net.ping(Neighbour::broadcast(link), address.0);
        self.silent_since = None;
        self.problem = None;
        self.wait(MOVE_GRACE, cx);
    }

    pub(super) fn miss_witness(&mut self, since: Time, cx: &mut Context) {
        if self.view.is_named() && cx.net.env.now >= since + UNWITNESSED_AFTER {
            return self.begin_probe(None, cx);
        }
        let link = self.link.map_or("", |link| cx.net.env.link_name(link));
        let message =
            format!("no router or other node answers on {link}: check the cable and the switch");
        self.problem = Some(Reason::NoWitness.because(message));
        if self.view.is_named() {
            self.timer = Some(since + UNWITNESSED_AFTER);
        }
    }

    /// `witness_took` is the time in which a witness has just answered, if one has.
    pub(super) fn begin_probe(&mut self, witness_took: Option<Duration>, cx: &mut Context) {
        let env = cx.net.env;
        let witnessed = witness_took.is_some();
        if !env.safeguards.has(Safeguard::AskFirst) {
            return self.take(witnessed, cx);
        }
        let Some(link) = self.link else { return };
        // The uplink may have been down for a long time.
        if !self.view.is_current(env) {
            return self.await_confirmation(link, cx);
        }
        let view = &self.view;
        let plan = &self.view.plan;
        let damping = cx.monitors.damping(link, plan.down_interval(), env.now);
        let round_trip = plan.longest_round_trip(damping);
        // On a slow link the holder's answer may only be late, so it is awaited like any other
        // node's.
        let is_slow = witness_took.is_some_and(|took| took > plan.probe_interval() / 2);
        let silent = if self.silent_since.is_some() { self.last_holder } else { None };
        let claim = Claim {
            link,
            is_named: view.is_named(),
            was_just_held: view.was_just_held(env.now),
            is_next: silent.is_some() && view.is_next(silent, env),
            is_slow,
            is_damped: !damping.is_zero(),
            contested_for: 2 * round_trip + plan.down_interval(),
        };
        let pace = self.history.choose_pace(claim, env);
        let mut rivals = view.rivals(env);
        rivals.retain(|rival| is_slow || silent.is_none() || *rival != silent);
        self.history.among_many &= !plan.purpose.goes_first;
        let question = Question {
            link,
            address: plan.address,
            priority: Some(view.priority()),
            pace,
            last_holder: self.last_holder,
            rivals,
            interval: plan.probe_interval(),
            round_trip,
            witnessed,
            is_sparing: self.history.among_many && pace == Pace::Quick,
        };
        self.enter(State::Probing(Box::new(Probe::new(question, env.now))), cx);
        self.timer = Some(env.now);
    }

    pub(super) fn step_probe(&mut self, cx: &mut Context) {
        let State::Probing(probe) = &mut self.state else { return };
        let progress = probe.step(&mut cx.net);
        let undenied = self.last_holder.filter(|mac| !probe.was_denied_by(*mac));
        let planned = self.view.planned_mac(cx.net.env).filter(|_| !self.view.is_named());
        let unheard = planned.filter(|mac| !probe.was_denied_by(*mac));
        match progress {
            Progress::WaitUntil(at) => self.timer = Some(at),
            Progress::Stale => self.check_uplink(cx),
            Progress::HeldByPeerNode(mac) => self.follow(mac, None, cx),
            Progress::InUse(problem) => {
                self.problem = Some(problem);
                self.history.is_clusters_own = false;
                self.wait(IN_USE_PAUSE, cx);
            }
            Progress::Free { witnessed } => {
                // A node that is alive but drops pings, and whose agent is silent, may have the
                // address until it lapses.
                let may_hide_it = undenied
                    .and_then(|mac| self.monitor_key(mac))
                    .is_some_and(|key| cx.monitors.hides_addresses(key));
                match self.silent_since.map(|since| since + SURELY_LAPSED) {
                    Some(lapsed) if may_hide_it && cx.net.env.now < lapsed => {
                        self.enter(State::Backup, cx);
                        self.timer = Some(lapsed);
                    }
                    _ => {
                        // No monitor has missed a holder that this node has never heard. Unless that silence is
                        // reported too, the two would take the address from each other for ever.
                        if let Some((link, mac)) = self.link.zip(unheard)
                            && !self.view.plan.purpose.is_borrowed
                        {
                            cx.uplinks.note_silence(
                                Neighbour { link, mac },
                                self.view.address(),
                                cx.net.env.now,
                            );
                        }
                        self.take(witnessed, cx)
                    }
                }
            }
        }
    }

    pub(super) fn take(&mut self, witnessed: bool, cx: &mut Context) {
        let Some(placement) = self.placement() else { return };
        let now = cx.net.env.now;
        self.silent_since = None;
        let among_many = std::mem::take(&mut self.history.among_many) && witnessed;
        if let Some((since, after_silence)) = self.vacant_since.take() {
            let milestone = Milestone::TookOver {
                outage: now.saturating_sub(since),
                after_silence,
                among_many,
            };
            cx.net.out.push_back(Action::Reached(placement.address, milestone));
        }
        self.history.is_clusters_own = true;
        let active = Active::new(placement, witnessed, among_many, self.view.priority().term, now);
        self.enter(State::Active(Box::new(active)), cx);
        cx.net.out.push_back(Action::Add(placement));
    }

    /// If this node has the address, runs `event` and does what that calls for.
    pub(super) fn while_active(
        &mut self,
        cx: &mut Context,
        event: impl FnOnce(&mut Active, &PlanView, &mut Sender) -> Next,
    ) {
        let State::Active(active) = &mut self.state else { return };
        match event(active, &self.view, &mut cx.net) {
            Next::Stay => {}
            Next::StepAt(at) => self.timer = Some(at),
            Next::StepBy(at) => self.timer = Some(self.timer.map_or(at, |set| set.min(at))),
            Next::YieldTo(mac) => self.yield_to(mac, cx),
            Next::Release => self.release(cx),
            Next::Forfeit(host) => self.forfeit(host, cx),
        }
    }

    /// Leaves the state `Active`, and returns it. An address whose assignment is gone is not tried
    /// for again.
    pub(super) fn remove_address(&mut self, cx: &mut Context) -> Option<Box<Active>> {
        self.active()?;
        let State::Active(active) = self.enter(State::Init, cx) else { return None };
        if active.orphaned.is_some() {
            self.view.plan.role = Role::Bystander;
        }
        cx.net.out.push_back(Action::Remove(active.placement));
        Some(active)
    }

    fn forfeit(&mut self, host: Mac, cx: &mut Context) {
        self.release(cx);
        let message = format!(
            "its DHCP lease has ended, and {host} has the address now: let the server lease another"
        );
        self.problem = Some(Problem { host: Some(host), ..Reason::AddressInUse.because(message) });
        self.history.is_clusters_own = false;
        self.wait(IN_USE_PAUSE, cx);
    }

    /// Lets go in favour of another node, and stands by.
    pub(super) fn yield_to(&mut self, mac: Mac, cx: &mut Context) {
        self.release(cx);
        self.last_holder = Some(mac);
        self.wait(self.view.plan.failover.timeout.0, cx);
        if let Some(link) = self.link {
            cx.net.notify(Neighbour { link, mac }, self.view.address(), Notice::Ask);
        }
    }

    pub(super) fn placement(&self) -> Option<Placement> {
        Some(Placement {
            address: self.view.address(),
            link: self.link?,
            attach: self.view.plan.attach,
        })
    }

    pub(super) fn monitor_key(&self, mac: Mac) -> Option<MonitorKey> {
        let plan = &self.view.plan;
        Some(MonitorKey {
            node: Neighbour { link: self.link?, mac },
            interval: plan.failover.interval.0,
            timeout: plan.down_interval(),
            is_drill: plan.purpose.is_borrowed,
        })
    }

    pub(super) fn current_standing(&self, env: &Env) -> Standing {
        let link = self.link.map_or("", |link| env.link_name(link));
        let problem = match (self.link, &self.view.plan.interface) {
            (None, Some(name)) if name.starts_with(vlan::LINK_PREFIX) => Some(Reason::NoLink.because(format!(
                "it has not made the link {name} for the pool's vlan: if that lasts, the condition HostsReady says why"
            ))),
            (None, Some(name)) => {
                Some(Reason::NoLink.because(format!("it has no link named {name}: correct the pool's interface")))
            }
            (None, None) => Some(Reason::NoLink.because(format!(
                "it has no link on the subnet of {}: name one in the pool's interface",
                self.view.address()
            ))),
            (Some(id), _) if !env.has_carrier(id) => {
                Some(Reason::NoCarrier.because(format!("{link} has no carrier: check the cable and the switch port")))
            }
            _ if !self.view.healthy => Some(api_server_not_ready()),
            _ => self
                .active()
                .and_then(Active::duplicate)
                .map(|mac| duplicate_problem(self.view.address(), mac))
                .or_else(|| self.problem.clone()),
        };
        match (&self.state, problem) {
            (State::Active(active), problem) if active.placed => {
                Standing::Holding { link: link.into(), witnessed: active.witnessed, problem }
            }
            (State::Backup, _) if self.problem.is_none() => Standing::Away,
            (_, Some(problem)) if self.view.may_hold() => Standing::Failing(problem),
            (State::CheckingUplink { .. } | State::Probing(_) | State::Active(_), _) => {
                Standing::Claiming
            }
            _ => Standing::Away,
        }
    }
}

fn duplicate_problem(address: Address, mac: Mac) -> Problem {
    Reason::DuplicateAddress.because(format!(
        "{mac} uses {address} too, so clients may reach that host: remove the address there"
    ))
}
