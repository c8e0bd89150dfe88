//! The state machine of one address on this node. No other module changes its state.
//!
//! docs/internals.md has the table of its states and transitions.

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::pool::Attach;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use holdfast_crds::{Mac, Problem, Reason};

use super::active::{Active, Next};
use super::monitor::{MonitorKey, PeerMonitors, SURELY_LAPSED, Subscriptions};
use super::probe::{self, Evidence, Probe, Progress, Question};
use super::sender::{Neighbour, Sender};
use super::uplink::Uplinks;
use super::view::{PlanView, SeenTerm};
use crate::model::action::{Action, Milestone, Standing, api_server_not_ready};
use crate::model::env::Env;
use crate::model::frame::{Body, Notice, Priority};
use crate::model::network::{LinkId, Placement};
use crate::model::plan::{Plan, Role};

/// The time that standbys give a planned holder to claim.
const MOVE_GRACE: Duration = Duration::from_secs(2);
/// How often a claim is tried again while something is in its way.
const RETRY: Duration = Duration::from_millis(500);
/// The planned holder claims without a witness after this long, because the witnesses may all be dead.
const UNWITNESSED_AFTER: Duration = Duration::from_secs(5);

/// What the addresses of a node share.
pub struct Context<'a> {
    pub net: Sender<'a>,
    pub monitors: &'a mut PeerMonitors,
    pub uplinks: &'a mut Uplinks,
}

enum State {
    /// This node may not hold the address, or has no link or no carrier for it.
    Init,
    /// `last_holder` has the address, and is monitored.
    Backup,
    /// No holder is known. This node tries for the address when its timer fires.
    Waiting,
    /// It waits for a router or a third node to show that its own link works.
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
    state: State,
    /// The node that was last known to have the address.
    last_holder: Option<Mac>,
    /// Since when `last_holder` has given no sign of still having it.
    silent_since: Option<Time>,
    /// Only the planned holder claims before this.
    grace_ends: Time,
    problem: Option<Problem>,
    /// The kernel lost the address, and no other node has been seen with it since.
    restoring: bool,
    /// Another program may have the address, and needs longer to answer than a kernel does.
    slow_probe: bool,
    subscriptions: Subscriptions,
}

/// Events from outside.
impl VipInstance {
    /// `found`: the kernel has the address there already, and this node carries on with it if the plan allows.
    pub fn new(plan: Plan, found: Option<Placement>, cx: &mut Context) -> Self {
        let mut instance = Self {
            slow_probe: plan.inherited,
            view: PlanView::new(plan),
            link: None,
            timer: None,
            standing: Standing::Away,
            state: State::Init,
            last_holder: None,
            silent_since: None,
            grace_ends: Time::ZERO,
            problem: None,
            restoring: false,
            subscriptions: Subscriptions::default(),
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
            instance.while_active(cx, Active::defend);
        } else {
            cx.net.out.push_back(Action::Remove(found));
        }
        instance
    }

    pub fn active(&self) -> Option<&Active> {
        if let State::Active(active) = &self.state { Some(active) } else { None }
    }

    pub fn priority(&self) -> Priority {
        self.active().map_or(self.view.priority(), |active| active.priority(&self.view))
    }

    pub fn set_plan(&mut self, plan: Plan, cx: &mut Context) {
        let old = std::mem::replace(&mut self.view.plan, plan);
        let moved = old.term != self.view.plan.term;
        if old.inherited && !self.view.plan.inherited {
            self.slow_probe = false;
        }
        let follows_planned =
            matches!(self.state, State::Backup) && self.last_holder == self.view.planned_mac(cx.net.env);
        if moved && !follows_planned {
            self.give_grace(cx.net.env);
        }
        self.choose_link(cx);
        let (wanted, plan) = (self.placement(), &self.view.plan);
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
    }

    /// The plan has just been read afresh, which overrules whatever other agents have said of a newer one.
    pub fn plan_was_read(&mut self, cx: &mut Context) {
        let was_misled = self.view.is_stale();
        self.view.highest_seen_term = SeenTerm::default();
        if was_misled && matches!(self.state, State::Init) {
            self.start(cx);
        }
        self.while_active(cx, |active, view, net| active.plan_was_read(view, net));
    }

    /// The assignment is gone. An address that this node has is kept for a moment, in case the operator restores it.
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
        let (network, plan) = (&cx.net.env.network, &self.view.plan);
        let link = network.serving_link(plan.address, plan.interface.as_deref());
        // A network manager that renews a lease takes the node's address, and with it the subnet, away for a moment.
        let subnet_is_missing =
            link.is_none() && plan.interface.is_none() && self.link.is_some_and(|old| network.links.contains_key(&old));
        if link != self.link && !(subnet_is_missing && self.active().is_some()) {
            self.release(cx);
            self.leave_link(cx);
            self.link = link;
            self.last_holder = None;
            self.start(cx);
        }
        if let Some(link) = self.link {
            cx.net.limiters.entry(link).or_default().set(self.view.address(), self.view.plan.arp_rate_limit);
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
            self.while_active(cx, Active::defend);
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
            (State::Active(_), ..) => self.while_active(cx, |active, view, net| active.advertise(view, net)),
            // The holder may be unhealthy, and waiting for a node like this one.
            (State::Backup, Some(link), Some(mac)) => {
                cx.net.notify(Neighbour { link, mac }, self.view.address(), Notice::Ask)
            }
            _ => self.start(cx),
        }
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

    /// The kernel no longer has the address. A standby may have taken over already, so this node probes again.
    pub fn vanished(&mut self, cx: &mut Context) {
        if self.remove_address(cx).is_some_and(|active| active.orphaned.is_none()) {
            cx.net.out.push_back(Action::Reached(self.view.address(), Milestone::Vanished));
            self.restoring = true;
            self.check_uplink(cx);
        }
    }

    /// Lets go of the address if this node has it, and tells the other agents.
    pub fn release(&mut self, cx: &mut Context) {
        if let Some(active) = self.remove_address(cx)
            && cx.net.env.safeguards.has(Safeguard::TellOnWire)
        {
            cx.net.notify(Neighbour::broadcast(active.placement.link), self.view.address(), self.view.gone());
        }
    }

    /// The monitor has found that the holder is silent, or no longer has the address.
    pub fn holder_lost(&mut self, cx: &mut Context) {
        if matches!(self.state, State::Backup) {
            self.silent_since.get_or_insert(cx.net.env.now);
            self.wait(Duration::ZERO, cx);
        }
    }

    /// A node that was silent answers again, and may have taken the address meanwhile.
    pub fn peer_node_returned(&mut self, node: Neighbour, cx: &mut Context) {
        self.while_active(cx, Active::defend);
        cx.net.notify(node, self.view.address(), Notice::Ask);
    }

    pub fn witness_answered(&mut self, cx: &mut Context) {
        let State::CheckingUplink { since } = self.state else { return };
        let timeout = self.view.plan.failover.timeout.0;
        self.problem.take_if(|problem| problem.reason == Reason::NoWitness);
        // A late answer means that this node was the one cut off, so the holder gets time to answer too.
        if cx.net.env.now > since + timeout.max(Duration::from_millis(200)) {
            self.wait(timeout, cx);
        } else {
            self.begin_probe(true, cx);
        }
    }

    pub fn handle_timeout(&mut self, cx: &mut Context) {
        match self.state {
            State::Init => {}
            State::Backup | State::Waiting => self.check_uplink(cx),
            State::CheckingUplink { since } => self.miss_witness(since, cx),
            State::Probing(_) => self.step_probe(cx),
            State::Active(_) => self.while_active(cx, Active::step),
        }
    }

    /// A frame about the address has arrived on its link.
    pub fn handle_frame(&mut self, from: Neighbour, body: Body, cx: &mut Context) {
        match body {
            // The kernel answers by itself for an address on the link.
            Body::Solicit { target, asker } => {
                if self.active().is_some_and(|active| active.placed && active.placement.attach == Attach::Loopback) {
                    cx.net.send(from, Body::Answer { target, asker });
                }
            }
            Body::Notice(_, notice) => self.handle_notice(from, notice, cx),
            _ => self.handle_sign_of_holder(from.mac, body, cx),
        }
    }

    /// Brings the monitors and the standing in line with the state. It is called after every event.
    pub fn settle(&mut self, cx: &mut Context) {
        let (env, plan) = (cx.net.env, &self.view.plan);
        let mut macs = Vec::from_iter(self.last_holder.filter(|_| !matches!(self.state, State::Init)));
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

/// Frames from other hosts.
impl VipInstance {
    /// ARP, NDP or a ping reply says that `from` has the address.
    fn handle_sign_of_holder(&mut self, from: Mac, body: Body, cx: &mut Context) {
        let is_last_holder = Some(from) == self.last_holder;
        let is_node = is_last_holder || cx.net.env.peer_nodes.name(from).is_some();
        let is_ping_reply = matches!(body, Body::EchoReply { .. });
        // A switch may answer a request for a dead node, but it makes up neither an announcement nor a ping reply.
        let from_node_itself = is_node && !matches!(body, Body::Answer { .. });
        let is_standing_by = self.problem.is_none() && !self.view.is_named();
        match &mut self.state {
            State::Probing(_) if is_node && matches!(body, Body::Announce { .. }) => self.follow(from, None, cx),
            State::Probing(probe) => {
                probe.note(from, if is_ping_reply { Evidence::PingReply } else { Evidence::Advertised })
            }
            _ if !from_node_itself => {}
            State::Active(_) => {
                self.while_active(cx, |active, view, net| active.meet_other_holder(from, None, view, net))
            }
            State::Backup if is_last_holder => self.silent_since = None,
            State::Backup if !is_ping_reply => self.follow(from, None, cx),
            State::Waiting | State::CheckingUplink { .. } if is_standing_by => self.follow(from, None, cx),
            _ => {}
        }
    }

    fn handle_notice(&mut self, from: Neighbour, notice: Notice, cx: &mut Context) {
        match notice {
            Notice::Ask => {}
            Notice::Want(theirs) => self.handle_want(from, theirs, cx),
            Notice::Have(theirs) => {
                self.see_term(SeenTerm { term: theirs.term, freed: false }, cx);
                match self.state {
                    State::Init => {}
                    State::Active(_) => self.while_active(cx, |active, view, net| {
                        active.meet_other_holder(from.mac, Some(theirs), view, net)
                    }),
                    _ => self.follow(from.mac, Some(theirs), cx),
                }
            }
            Notice::NotMine => self.handle_denial(from.mac, Evidence::Denied, cx),
            Notice::Leftover => self.handle_denial(from.mac, Evidence::Leftover, cx),
            Notice::Gone { term, freed } => {
                self.see_term(SeenTerm { term, freed }, cx);
                match self.state {
                    State::Active(_) if !self.view.may_hold() => self.release(cx),
                    State::Active(_) => self.while_active(cx, Active::announce_again),
                    _ if !self.view.may_hold() => drop(self.enter(State::Init, cx)),
                    State::Waiting if self.view.is_named() => self.wait(Duration::ZERO, cx),
                    _ => self.handle_denial(from.mac, Evidence::Released, cx),
                }
            }
        }
    }

    /// The agent behind `from` says that it does not have the address.
    fn handle_denial(&mut self, from: Mac, evidence: Evidence, cx: &mut Context) {
        match &mut self.state {
            State::Probing(probe) => probe.note(from, evidence),
            State::Active(_) => self.while_active(cx, |active, view, net| active.hear_denial(from, view, net)),
            State::Backup if Some(from) == self.last_holder => {
                self.silent_since = None;
                // The node that the holder has yielded to is probing already, and gets time to finish.
                let delay = if self.view.is_named() { Duration::ZERO } else { self.view.plan.probe_interval() * 3 };
                self.wait(delay, cx);
            }
            _ => {}
        }
    }

    /// Another node is probing for the address.
    fn handle_want(&mut self, from: Neighbour, theirs: Priority, cx: &mut Context) {
        let (address, ours, env) = (self.view.address(), self.priority(), cx.net.env);
        self.see_term(SeenTerm { term: theirs.term, freed: false }, cx);
        let on_wire = env.safeguards.has(Safeguard::TellOnWire);
        match &self.state {
            State::Active(active) => {
                let is_planned_move = on_wire && theirs.named && theirs.term > ours.term;
                if is_planned_move || !self.view.healthy || active.orphaned.is_some() {
                    self.yield_to(from.mac, cx);
                } else {
                    cx.net.notify(from, address, Notice::Have(ours));
                }
            }
            _ if on_wire && self.view.is_freed() => cx.net.notify(from, address, self.view.gone()),
            State::Probing(_) | State::CheckingUplink { .. } if theirs.outranks(from.mac, ours, env.mac(from.link)) => {
                self.wait(self.view.plan.skew(), cx);
            }
            // Its probe may be the shorter one, and end before this node sends its next.
            State::Probing(_) if self.slow_probe => cx.net.notify(from, address, Notice::Want(ours)),
            // The planned holder is still trying, so the standbys go on leaving the address to it.
            State::Waiting if theirs.named && !self.view.is_named() => {
                self.give_grace(env);
                self.wait(self.view.plan.skew(), cx);
            }
            _ => {}
        }
    }

    /// Another agent has spoken of a term, which may be newer than that of this node's plan.
    fn see_term(&mut self, seen: SeenTerm, cx: &mut Context) {
        if seen.term <= self.view.plan.term || seen <= self.view.highest_seen_term {
            return;
        }
        self.view.highest_seen_term = seen;
        if self.view.plan.role != Role::Candidate {
            self.give_grace(cx.net.env);
            cx.net.out.push_back(Action::ExpectPlan(self.view.address()));
        }
        if matches!(self.state, State::Waiting | State::CheckingUplink { .. } | State::Probing(_)) {
            self.wait(Duration::ZERO, cx);
        }
    }
}

/// Transitions.
impl VipInstance {
    /// Cancels the timer, and returns the state that has ended.
    fn enter(&mut self, state: State, cx: &mut Context) -> State {
        if let (State::CheckingUplink { .. }, Some(link)) = (&self.state, self.link) {
            cx.uplinks.stop_waiting(link, self.view.address());
        }
        self.timer = None;
        std::mem::replace(&mut self.state, state)
    }

    fn leave_link(&mut self, cx: &mut Context) {
        self.enter(State::Init, cx);
        if let Some(limiter) = self.link.and_then(|link| cx.net.limiters.get_mut(&link)) {
            limiter.set(self.view.address(), None);
        }
    }

    fn give_grace(&mut self, env: &Env) {
        if env.safeguards.has(Safeguard::MoveGrace) && (self.view.plan.holder.is_some() || self.view.is_stale()) {
            self.grace_ends = env.now + MOVE_GRACE;
        }
    }

    /// Begins afresh, and asks the planned holder whether it has the address.
    fn start(&mut self, cx: &mut Context) {
        let (env, plan) = (cx.net.env, &self.view.plan);
        self.problem = None;
        self.silent_since = None;
        self.last_holder = self.last_holder.or(plan.others.first().and_then(|node| env.peer_nodes.mac(node, plan)));
        self.wait(Duration::ZERO, cx);
        if let (State::Waiting, Some(link), Some(mac)) = (&self.state, self.link, self.view.planned_mac(env)) {
            cx.net.notify(Neighbour { link, mac }, self.view.address(), Notice::Ask);
            cx.net.ping(Neighbour { link, mac }, self.view.address().0);
        }
    }

    /// Waits for `delay`. Any node but the planned holder also waits for the grace to end, and then for its turn.
    fn wait(&mut self, delay: Duration, cx: &mut Context) {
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
    fn follow(&mut self, mac: Mac, holders: Option<Priority>, cx: &mut Context) {
        let (view, env) = (&self.view, cx.net.env);
        if !view.may_hold() {
            return;
        }
        let planned_has_it = Some(mac) == view.planned_mac(env) && !view.is_stale() && holders.is_none();
        if planned_has_it || holders.is_some_and(|holders| holders.term >= self.priority().term) {
            self.grace_ends = Time::ZERO;
        }
        self.last_holder = Some(mac);
        self.silent_since = None;
        self.problem = None;
        self.restoring = false;
        if holders.is_some() || !view.is_named() {
            self.slow_probe = false;
        }
        let challenge = view.challenge_after(holders, RETRY, env.now).map(|delay| env.now + delay);
        // Hearing from the holder again must not put off a challenge that is planned already.
        let planned = self.timer.filter(|_| matches!(self.state, State::Backup));
        self.enter(State::Backup, cx);
        self.timer = challenge.map(|at| planned.map_or(at, |planned| planned.min(at)));
    }

    /// The first step of a claim.
    fn check_uplink(&mut self, cx: &mut Context) {
        let (Some(link), address, env) = (self.link, self.view.address(), cx.net.env) else { return };
        if !self.view.healthy {
            // Keep looking for the holder, so as to be monitoring it by the time that this node is healthy.
            cx.net.notify(Neighbour::broadcast(link), address, Notice::Ask);
            return self.wait(MOVE_GRACE, cx);
        }
        if env.network.foreign.contains(&address.0) {
            let message = format!("another program has put {address} on it: stop that program, or remove what it left");
            self.problem = Some(Reason::AddressInUse.because(message));
            return self.wait(RETRY, cx);
        }
        let has_witness = cx.uplinks.has_witness(link, self.last_holder);
        if !has_witness || !env.safeguards.has(Safeguard::Witness) {
            return self.begin_probe(has_witness, cx);
        }
        self.enter(State::CheckingUplink { since: env.now }, cx);
        cx.uplinks.wait_for_witness(link, address, self.view.plan.probe_interval(), env.now);
        self.timer = Some(env.now + RETRY);
    }

    fn miss_witness(&mut self, since: Time, cx: &mut Context) {
        if self.view.is_named() && cx.net.env.now >= since + UNWITNESSED_AFTER {
            return self.begin_probe(false, cx);
        }
        let link = self.link.map_or("", |link| cx.net.env.link_name(link));
        let message = format!("no router or other node answers on {link}: check the cable and the switch");
        self.problem = Some(Reason::NoWitness.because(message));
        if self.view.is_named() {
            self.timer = Some(since + UNWITNESSED_AFTER);
        }
    }

    fn begin_probe(&mut self, witnessed: bool, cx: &mut Context) {
        let env = cx.net.env;
        if !env.safeguards.has(Safeguard::AskFirst) {
            return self.take(witnessed, cx);
        }
        self.enter(State::Probing(Box::new(Probe::new(witnessed, env.now))), cx);
        self.timer = Some(env.now);
    }

    fn step_probe(&mut self, cx: &mut Context) {
        let (State::Probing(probe), Some(link)) = (&mut self.state, self.link) else { return };
        let interval = if self.slow_probe { probe::SLOW_INTERVAL } else { self.view.plan.probe_interval() };
        let (address, priority) = (self.view.address(), self.view.priority());
        let progress =
            probe.step(Question { link, address, priority, last_holder: self.last_holder, interval }, &mut cx.net);
        let undenied = self.last_holder.filter(|mac| !probe.was_denied_by(*mac));
        match progress {
            Progress::WaitUntil(at) => self.timer = Some(at),
            Progress::Stale => self.check_uplink(cx),
            Progress::HeldByPeerNode(mac) => self.follow(mac, None, cx),
            Progress::InUse(message) => {
                self.problem = Some(Reason::AddressInUse.because(message));
                self.slow_probe = true;
                self.wait(RETRY - probe::SLOW_INTERVAL, cx);
            }
            Progress::Free { witnessed } => {
                // A node that is alive but drops pings, and whose agent is silent, may have the address until it lapses.
                let may_hide_it =
                    undenied.and_then(|mac| self.monitor_key(mac)).is_some_and(|key| cx.monitors.hides_addresses(key));
                match self.silent_since.map(|since| since + SURELY_LAPSED) {
                    Some(lapsed) if may_hide_it && cx.net.env.now < lapsed => {
                        self.enter(State::Backup, cx);
                        self.timer = Some(lapsed);
                    }
                    _ => self.take(witnessed, cx),
                }
            }
        }
    }

    fn take(&mut self, witnessed: bool, cx: &mut Context) {
        let (Some(placement), now) = (self.placement(), cx.net.env.now) else { return };
        if let Some(since) = self.silent_since.take() {
            let silence = now.saturating_sub(since) + self.view.plan.down_interval();
            cx.net.out.push_back(Action::Reached(placement.address, Milestone::TookOver { silence }));
        }
        self.slow_probe = false;
        self.enter(State::Active(Box::new(Active::new(placement, witnessed, self.view.priority().term, now))), cx);
        cx.net.out.push_back(Action::Add(placement));
    }

    /// If this node has the address, runs `event` and does what that calls for.
    fn while_active(&mut self, cx: &mut Context, event: impl FnOnce(&mut Active, &PlanView, &mut Sender) -> Next) {
        let State::Active(active) = &mut self.state else { return };
        match event(active, &self.view, &mut cx.net) {
            Next::Stay => {}
            Next::StepAt(at) => self.timer = Some(at),
            Next::StepBy(at) => self.timer = Some(self.timer.map_or(at, |set| set.min(at))),
            Next::YieldTo(mac) => self.yield_to(mac, cx),
            Next::Release => self.release(cx),
        }
    }

    /// Leaves the state `Active`, and returns it. An address whose assignment is gone is not tried for again.
    fn remove_address(&mut self, cx: &mut Context) -> Option<Box<Active>> {
        self.active()?;
        let State::Active(active) = self.enter(State::Init, cx) else { return None };
        if active.orphaned.is_some() {
            self.view.plan.role = Role::Bystander;
        }
        cx.net.out.push_back(Action::Remove(active.placement));
        Some(active)
    }

    /// Lets go in favour of another node, and stands by.
    fn yield_to(&mut self, mac: Mac, cx: &mut Context) {
        self.release(cx);
        self.last_holder = Some(mac);
        self.wait(self.view.plan.failover.timeout.0, cx);
        if let Some(link) = self.link {
            cx.net.notify(Neighbour { link, mac }, self.view.address(), Notice::Ask);
        }
    }

    fn placement(&self) -> Option<Placement> {
        Some(Placement { address: self.view.address(), link: self.link?, attach: self.view.plan.attach })
    }

    fn monitor_key(&self, mac: Mac) -> Option<MonitorKey> {
        let plan = &self.view.plan;
        Some(MonitorKey {
            node: Neighbour { link: self.link?, mac },
            interval: plan.failover.interval.0,
            timeout: plan.down_interval(),
        })
    }

    fn current_standing(&self, env: &Env) -> Standing {
        let link = self.link.map_or("", |link| env.link_name(link));
        let problem = match (self.link, &self.view.plan.interface) {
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
            _ => self.problem.clone(),
        };
        match (&self.state, problem) {
            (State::Active(active), problem) if active.placed => {
                Standing::Holding { link: link.into(), witnessed: active.witnessed, problem }
            }
            (State::Backup, _) if self.problem.is_none() => Standing::Away,
            (_, Some(problem)) if self.view.may_hold() => Standing::Failing(problem),
            (State::CheckingUplink { .. } | State::Probing(_) | State::Active(_), _) => Standing::Claiming,
            _ => Standing::Away,
        }
    }
}
