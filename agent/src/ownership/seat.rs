//! This node's part in one address: following its holder, and deciding when to try for it.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Link, Mac, Problem, Purpose, Reason};

use super::hold::Hold;
use super::probe::Probe;
use super::watch::{Watch, WatchKey};
use super::witness::Witnesses;
use super::world::{Peer, Timer, World};
use super::{Action, LinkId, Plan, Role, Standing};
use crate::frame::{Claim, Notice};

/// The time that standbys give a planned holder.
pub const MOVE_GRACE: Duration = Duration::from_secs(2);
/// How often a claim is tried again while something is in its way.
pub const RETRY: Duration = Duration::from_millis(500);
/// When an outage of every API server ends, the holder's gets this long to come back too.
const RECOVERY: Duration = Duration::from_secs(5);
/// Static pods spread their claims over this time.
const SPREAD_MICROS: u64 = 40_000;

pub fn unfit() -> Problem {
    Reason::ApiServerNotReady.because("its API server is not ready: see that server's /readyz?verbose")
}

/// Everything that a seat can reach.
pub struct Context {
    pub world: World,
    pub watches: BTreeMap<WatchKey, Watch>,
    pub witnesses: BTreeMap<LinkId, Witnesses>,
}

pub enum State {
    /// It has no part, no link or no carrier.
    Idle,
    /// `last` has the address.
    Following,
    /// It claims when its timer fires, unless it hears of a holder first.
    Waiting,
    /// It waits for a witness to answer.
    Witnessing {
        since: Time,
    },
    Probing(Box<Probe>),
    Holding(Box<Hold>),
}

pub struct Seat {
    pub plan: Plan,
    pub link: Option<LinkId>,
    pub state: State,
    pub fit: bool,
    /// Since when.
    fit_since: Time,
    /// The newest term heard of on the wire, and whether it frees the address.
    pub hearsay: (i64, bool),
    /// The node last known to have the address.
    pub last: Option<Mac>,
    /// Since when `last` has given no sign of still having it.
    pub doubted: Option<Time>,
    /// Only the planned holder claims before this.
    pub grace: Time,
    pub problem: Option<Problem>,
    /// The kernel lost the address, and no other node has been seen with it since.
    pub restoring: bool,
    /// Another program may have the address, and has to be given longer to answer than a kernel.
    pub wary: bool,
    pub standing: Standing,
    watching: Vec<(WatchKey, bool)>,
}

impl Seat {
    pub fn new(plan: Plan) -> Self {
        Self {
            fit: plan.purpose != Purpose::ControlPlane,
            fit_since: Time::ZERO,
            wary: plan.inherited,
            plan,
            link: None,
            state: State::Idle,
            hearsay: (0, false),
            last: None,
            doubted: None,
            grace: Time::ZERO,
            problem: None,
            restoring: false,
            standing: Standing::Away,
            watching: Vec::new(),
        }
    }

    pub fn address(&self) -> Address {
        self.plan.address
    }

    pub fn timer(&self) -> Timer {
        if self.plan.purpose.goes_first() { Timer::UrgentSeat(self.address()) } else { Timer::Seat(self.address()) }
    }

    fn is_stale(&self) -> bool {
        self.hearsay.0 > self.plan.term
    }

    pub fn is_named(&self) -> bool {
        self.plan.role == Role::Holder && !self.is_stale()
    }

    pub fn may_hold(&self) -> bool {
        self.plan.may_hold() && !(self.is_stale() && self.hearsay.1)
    }

    pub fn claim(&self) -> Claim {
        match &self.state {
            State::Holding(hold) => Claim {
                term: hold.term,
                named: self.plan.role == Role::Holder && hold.term == self.plan.term,
                fit: self.fit,
            },
            _ => Claim { term: self.plan.term.max(self.hearsay.0), named: self.is_named(), fit: self.fit },
        }
    }

    pub fn gone(&self) -> Notice {
        let (term, freed) =
            if self.is_stale() { self.hearsay } else { (self.plan.term, self.plan.role == Role::Freed) };
        Notice::Gone { term, freed }
    }

    /// Static pods report nothing, so whoever speaks of a control-plane address as we do is one of us.
    pub fn is_fellow(&self, mac: Mac, world: &World) -> bool {
        world.fellows.name(mac).is_some() || self.plan.purpose == Purpose::ControlPlane
    }

    pub fn planned_mac(&self, world: &World) -> Option<Mac> {
        world.fellows.mac(self.plan.holder.as_ref()?, &self.plan)
    }

    pub fn watch_key(&self, mac: Mac) -> Option<WatchKey> {
        Some(WatchKey {
            peer: Peer { link: self.link?, mac },
            interval: self.plan.failover.interval.0,
            timeout: self.plan.suspicion(),
        })
    }

    pub fn replan(&mut self, plan: Plan, cx: &mut Context) {
        if plan.purpose != self.plan.purpose {
            // The address has been freed and given out again, and its timer is about to get another name.
            self.release(cx);
            self.enter(State::Idle, cx);
            self.plan.role = Role::Bystander;
        }
        let old = std::mem::replace(&mut self.plan, plan);
        let moved = old.term != self.plan.term;
        self.wary &= self.plan.inherited || !old.inherited;
        let follows_planned = matches!(self.state, State::Following) && self.last == self.planned_mac(&cx.world);
        if moved && !follows_planned {
            self.give_grace(&cx.world);
        }
        self.relink(cx);
        if matches!(self.state, State::Holding(_)) {
            self.replan_held(moved, cx);
        } else if !self.may_hold() || (moved && !follows_planned) || !old.may_hold() {
            self.start(cx);
        }
    }

    pub fn give_grace(&mut self, world: &World) {
        if world.safeguards.has(Safeguard::MoveGrace) && (self.plan.holder.is_some() || self.is_stale()) {
            self.grace = world.now + MOVE_GRACE;
        }
    }

    /// Chooses the link again, after the plan or the links have changed.
    pub fn relink(&mut self, cx: &mut Context) {
        let links = &cx.world.links;
        let serving = Link::serving(links.values(), self.address(), self.plan.interface.as_deref());
        let link =
            serving.and_then(|serving| links.iter().find(|(_, link)| link.name == serving.name)).map(|pair| *pair.0);
        let holding = matches!(self.state, State::Holding(_));
        // A network manager that renews a lease takes the node's address away for a moment.
        let kept = link.is_none()
            && holding
            && self.plan.interface.is_none()
            && self.link.is_some_and(|old| links.contains_key(&old));
        if link != self.link && !kept {
            self.release(cx);
            self.vacate(cx);
            (self.link, self.last) = (link, None);
            self.start(cx);
        }
        if let Some(link) = self.link {
            cx.world.paces.entry(link).or_default().set(self.plan.address, self.plan.arp_rate_limit);
            if !cx.witnesses.contains_key(&link) {
                cx.witnesses.entry(link).or_default().survey(link, &mut cx.world);
            }
        }
    }

    /// Takes back what the seat has registered on its link.
    pub fn vacate(&mut self, cx: &mut Context) {
        self.enter(State::Idle, cx);
        if let Some(pace) = self.link.and_then(|link| cx.world.paces.get_mut(&link)) {
            pace.set(self.plan.address, None);
        }
    }

    pub fn enter(&mut self, state: State, cx: &mut Context) {
        if let (State::Witnessing { .. }, Some(witnesses)) =
            (&self.state, self.link.and_then(|link| cx.witnesses.get_mut(&link)))
        {
            witnesses.forget(self.address());
        }
        cx.world.timers.cancel(&self.timer());
        self.state = state;
    }

    /// Begins afresh, knowing nothing of who has the address now.
    pub fn start(&mut self, cx: &mut Context) {
        self.problem = None;
        self.doubted = None;
        let likeliest = self.plan.others.first().and_then(|node| cx.world.fellows.mac(node, &self.plan));
        self.last = self.last.or(likeliest);
        self.wait(Duration::ZERO, cx);
        if let (State::Waiting, Some(link), Some(mac)) = (&self.state, self.link, self.planned_mac(&cx.world)) {
            cx.world.tell(Peer { link, mac }, self.address(), Notice::Ask);
            cx.world.echo(Peer { link, mac }, self.address().0);
        }
    }

    /// Waits for `delay`, and then for this node's turn.
    pub fn wait(&mut self, delay: Duration, cx: &mut Context) {
        if !self.may_hold() || !self.link.is_some_and(|link| cx.world.has_carrier(link)) {
            return self.enter(State::Idle, cx);
        }
        let world = &mut cx.world;
        let turn = match self.plan.role {
            Role::Candidate => Duration::from_micros(world.random.u64(..SPREAD_MICROS)),
            _ if self.is_stale() => self.plan.turn() * (self.plan.others.len() as u32 + 1),
            Role::Standby(place) => self.plan.turn() * (place - self.places_skipped(place, world)),
            _ => Duration::ZERO,
        };
        let at = if self.is_named() { world.now + delay } else { (world.now + delay).max(self.grace) + turn };
        self.enter(State::Waiting, cx);
        cx.world.timers.set(self.timer(), at);
    }

    /// When a stand-in falls silent in its turn, the next standby need not wait for it.
    fn places_skipped(&self, place: u32, world: &World) -> u32 {
        u32::from(
            place > 0 && self.plan.holder.is_some() && self.last.is_some() && self.last != self.planned_mac(world),
        )
    }

    /// `claim` is absent if only the holder's kernel has answered.
    pub fn follow(&mut self, mac: Mac, claim: Option<Claim>, cx: &mut Context) {
        if !self.may_hold() {
            return;
        }
        if Some(mac) == self.planned_mac(&cx.world)
            && !self.is_stale()
            && claim.is_none_or(|claim| claim.term >= self.plan.term)
            || claim.is_some_and(|claim| claim.term >= self.claim().term)
        {
            self.grace = Time::ZERO;
        }
        let was_due = matches!(self.state, State::Following) && cx.world.timers.contains(&self.timer());
        (self.last, self.doubted, self.problem, self.restoring) = (Some(mac), None, None, false);
        self.wary &= claim.is_none() && self.is_named();
        let retry = match claim {
            Some(claim) if !claim.fit && self.fit => {
                let place = if let Role::Standby(place) = self.plan.role { place } else { 0 };
                Some((self.fit_since + RECOVERY).saturating_sub(cx.world.now) + self.plan.step() * 4 * place)
            }
            Some(claim) => (self.is_named() && claim.term < self.plan.term).then_some(self.plan.turn()),
            None => self.is_named().then_some(RETRY),
        };
        if !(was_due && retry.is_some()) {
            self.enter(State::Following, cx);
        }
        if let Some(delay) = retry {
            cx.world.timers.no_later_than(self.timer(), cx.world.now + delay);
        }
    }

    /// The followed node seems not to have the address any more.
    pub fn lose_sight(&mut self, cx: &mut Context) {
        if matches!(self.state, State::Following) {
            self.doubted.get_or_insert(cx.world.now);
            self.wait(Duration::ZERO, cx);
        }
    }

    pub fn tick(&mut self, cx: &mut Context) {
        match self.state {
            State::Idle => {}
            State::Following | State::Waiting => self.seek_witness(cx),
            State::Witnessing { since } => self.miss_witness(since, cx),
            State::Probing(_) => self.step_probe(cx),
            State::Holding(_) => self.tick_held(cx),
        }
    }

    pub fn set_fit(&mut self, fit: bool, cx: &mut Context) {
        if std::mem::replace(&mut self.fit, fit) == fit {
            return;
        }
        self.fit_since = cx.world.now;
        match (&self.state, self.link, self.last) {
            (State::Holding(_), ..) => self.assert_title(cx),
            // The holder may be unfit, and waiting for someone like this.
            (State::Following, Some(link), Some(mac)) => cx.world.tell(Peer { link, mac }, self.address(), Notice::Ask),
            _ => self.start(cx),
        }
    }

    pub fn set_carrier(&mut self, carrier: bool, cx: &mut Context) {
        match self.state {
            State::Holding(_) if carrier => self.reassert(cx),
            State::Holding(_) => {}
            // The switch may be starting, with the holder's port not yet up.
            _ => {
                self.problem = None;
                self.wait(self.plan.failover.timeout.0, cx);
            }
        }
    }

    /// Brings the watches and the reported standing in line with the state. Follows every event.
    pub fn settle(&mut self, cx: &mut Context) {
        let following = matches!(self.state, State::Following);
        let mut macs: Vec<Mac> = self.last.filter(|_| !matches!(self.state, State::Idle)).into_iter().collect();
        if matches!(self.state, State::Holding(_)) {
            macs.extend(self.plan.others.iter().filter_map(|node| cx.world.fellows.mac(node, &self.plan)));
            macs.sort();
            macs.dedup();
        }
        let wanted: Vec<_> = macs.into_iter().filter_map(|mac| Some((self.watch_key(mac)?, following))).collect();
        for &(key, follow) in wanted.iter().filter(|wanted| !self.watching.contains(wanted)) {
            cx.watches.entry(key).or_default().join(key, self.plan.address, follow, &mut cx.world);
        }
        for &(key, follow) in self.watching.iter().filter(|old| !wanted.contains(old)) {
            let Some(watch) = cx.watches.get_mut(&key) else { continue };
            watch.leave(self.plan.address, follow);
            if watch.is_unused() {
                cx.watches.remove(&key);
                cx.world.timers.cancel(&Timer::Watch(key));
            }
        }
        self.watching = wanted;

        let standing = self.current_standing(&cx.world);
        if standing != self.standing {
            self.standing = standing;
            cx.world.out.push_back(Action::Changed(self.address()));
        }
    }

    fn current_standing(&self, world: &World) -> Standing {
        let address = self.address();
        let link = self.link.map_or("", |link| world.link_name(link));
        let problem = if self.link.is_none() {
            Some(Reason::NoLink.because(match &self.plan.interface {
                Some(name) => format!("it has no link named {name}: correct the pool's interface"),
                None => format!("it has no link on the subnet of {address}: name one in the pool's interface"),
            }))
        } else if !self.link.is_some_and(|link| world.has_carrier(link)) {
            Some(Reason::NoCarrier.because(format!("{link} has no carrier: check the cable and the switch port")))
        } else if !self.fit {
            Some(unfit())
        } else {
            self.problem.clone()
        };
        match (&self.state, problem) {
            (State::Holding(hold), problem) if hold.placed => {
                Standing::Holding { link: link.into(), witnessed: hold.witnessed, problem }
            }
            (State::Following, _) if self.problem.is_none() => Standing::Away,
            (_, Some(problem)) if self.may_hold() => Standing::Failing(problem),
            (State::Witnessing { .. } | State::Probing(_) | State::Holding(_), _) => Standing::Claiming,
            _ => Standing::Away,
        }
    }
}
