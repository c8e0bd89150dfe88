//! Having an address: announcing it, renewing it, settling a conflict over it and letting it go.

use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::pool::Attach;
use holdfast_crds::timing::ADDRESS_LIFETIME;
use holdfast_crds::{Mac, Purpose, Reason};

use super::seat::{Context, MOVE_GRACE, RETRY, Seat, State};
use super::world::Peer;
use super::{Action, Milestone, Placement, Role};
use crate::frame::{Body, Claim, Notice};

/// The pauses between an address's announcements, in milliseconds.
const REPEATS: [u64; 3] = [150, 450, 1400];
/// How long two holders wait for the API before the fixed order decides.
const CONSULT: Duration = Duration::from_millis(300);
/// How often they ask each other meanwhile. Nobody yields to a rival that has stopped answering.
const CONFLICT_STEP: Duration = Duration::from_millis(60);
/// How long an address outlives its assignment, so that the operator can restore one that was deleted by mistake.
pub const ORPHAN_GRACE: Duration = Duration::from_secs(10);

pub struct Hold {
    pub placement: Placement,
    /// The kernel has confirmed it.
    pub placed: bool,
    pub witnessed: bool,
    /// The term under which it was taken, or the newest that names this node.
    pub term: i64,
    pub renewed: Time,
    /// When the assignment vanished.
    pub orphaned: Option<Time>,
    /// The next announcement, and how many have gone before it.
    announcement: Option<(Time, usize)>,
    conflict: Option<Conflict>,
}

struct Conflict {
    rival: Mac,
    claim: Option<Claim>,
    heard: Time,
    deadline: Time,
}

impl Seat {
    pub fn hold(&mut self) -> Option<&mut Hold> {
        if let State::Holding(hold) = &mut self.state { Some(hold) } else { None }
    }

    fn placement(&self) -> Option<Placement> {
        Some(Placement { address: self.address(), link: self.link?, attach: self.plan.attach })
    }

    pub fn take(&mut self, witnessed: bool, cx: &mut Context) {
        let Some(placement) = self.placement() else { return };
        if let Some(doubted) = self.doubted.take() {
            let silence = cx.world.now.saturating_sub(doubted) + self.plan.suspicion();
            cx.world.out.push_back(Action::Reached(self.address(), Milestone::TookOver { silence }));
        }
        self.wary = false;
        let (term, renewed) = (self.claim().term, cx.world.now);
        let hold = Hold {
            placement,
            placed: false,
            witnessed,
            term,
            renewed,
            orphaned: None,
            announcement: None,
            conflict: None,
        };
        self.enter(State::Holding(Box::new(hold)), cx);
        cx.world.out.push_back(Action::Add(placement));
    }

    /// Takes over an address that the kernel already has, without a gap.
    pub fn adopt(&mut self, found: Placement, cx: &mut Context) {
        self.take(false, cx);
        if self.placement() != Some(found) && (found.attach == Attach::Link || self.plan.attach == Attach::Link) {
            cx.world.out.push_back(Action::Remove(found));
        }
        // Its neighbours know where it is, unless another node has it too, and then they know better.
        self.reassert(cx);
    }

    /// The kernel's answer to an `Add`.
    pub fn added(&mut self, result: Result<(), String>, cx: &mut Context) {
        let Some(hold) = self.hold() else { return };
        match result {
            Ok(()) if hold.placed => {}
            Ok(()) => {
                hold.placed = true;
                hold.announcement.get_or_insert((cx.world.now, 0));
                self.problem = None;
                if std::mem::take(&mut self.restoring) {
                    cx.world.out.push_back(Action::Reached(self.address(), Milestone::Restored));
                }
                self.tick_held(cx);
            }
            Err(error) => {
                self.release(cx);
                self.problem = Some(Reason::KernelRefused.because(error));
                // Long enough for a standby to step in.
                self.wait(2 * MOVE_GRACE, cx);
            }
        }
    }

    pub fn renew(&mut self, cx: &mut Context) {
        let Some(hold) = self.hold() else { return };
        if cx.world.now >= hold.renewed + ADDRESS_LIFETIME && cx.world.safeguards.has(Safeguard::Lapse) {
            return self.reclaim(cx);
        }
        hold.renewed = cx.world.now;
        cx.world.out.push_back(Action::Add(hold.placement));
    }

    /// The kernel no longer has the address. A standby may have noticed first, so this node asks again.
    pub fn reclaim(&mut self, cx: &mut Context) {
        let Some(hold) = self.hold() else { return };
        let orphan = hold.orphaned.is_some();
        cx.world.out.push_back(Action::Remove(hold.placement));
        self.enter(State::Idle, cx);
        if orphan {
            self.plan.role = Role::Bystander;
        } else {
            cx.world.out.push_back(Action::Reached(self.address(), Milestone::Vanished));
            self.restoring = true;
            self.seek_witness(cx);
        }
    }

    pub fn release(&mut self, cx: &mut Context) {
        let Some(hold) = self.hold() else { return };
        let placement = hold.placement;
        if hold.orphaned.is_some() {
            self.plan.role = Role::Bystander;
        }
        self.enter(State::Idle, cx);
        cx.world.out.push_back(Action::Remove(placement));
        if cx.world.safeguards.has(Safeguard::TellOnWire) {
            cx.world.tell(Peer::everyone(placement.link), placement.address, self.gone());
        }
    }

    /// Lets go in favour of another node, and stands by.
    pub fn yield_to(&mut self, mac: Mac, cx: &mut Context) {
        self.release(cx);
        self.last = Some(mac);
        self.wait(self.plan.failover.timeout.0, cx);
        if let Some(link) = self.link {
            cx.world.tell(Peer { link, mac }, self.address(), Notice::Ask);
        }
    }

    pub fn replan_held(&mut self, moved: bool, cx: &mut Context) {
        let (wanted, plan, may_hold) = (self.placement(), self.plan.clone(), self.may_hold());
        let Some(hold) = self.hold() else { return };
        hold.orphaned = None;
        let superseded = moved && plan.term > hold.term && plan.holder.is_some() && plan.role != Role::Holder;
        if !may_hold || superseded {
            self.release(cx);
            return self.start(cx);
        }
        if plan.role == Role::Holder || plan.holder.is_none() {
            hold.term = hold.term.max(plan.term);
        }
        if let Some(wanted) = wanted.filter(|wanted| *wanted != hold.placement) {
            let old = std::mem::replace(&mut hold.placement, wanted);
            cx.world.out.extend([Action::Add(wanted), Action::Remove(old)]);
        }
    }

    pub fn orphan(&mut self, cx: &mut Context) {
        if let Some(hold) = self.hold() {
            hold.orphaned.get_or_insert(cx.world.now);
            self.tick_held(cx);
        }
    }

    /// Tells the other agents, but not the neighbours.
    pub fn assert_title(&mut self, cx: &mut Context) {
        if let Some(link) = self.link {
            cx.world.tell(Peer::everyone(link), self.address(), Notice::Have(self.claim()));
            cx.world.timers.no_later_than(self.timer(), cx.world.now + RETRY);
        }
    }

    /// After a gap in contact: asks whether another node has the address too, and announces it if not.
    pub fn reassert(&mut self, cx: &mut Context) {
        let (timer, address, at) = (self.timer(), self.address(), cx.world.now + 2 * CONFLICT_STEP);
        let Some(hold) = self.hold() else { return };
        hold.announcement = Some((at, 1));
        cx.world.echo(Peer::everyone(hold.placement.link), address.0);
        cx.world.timers.no_later_than(timer, at);
        self.assert_title(cx);
    }

    pub fn announce_again(&mut self, cx: &mut Context) {
        if let Some(hold) = self.hold() {
            (hold.conflict, hold.announcement) = (None, Some((cx.world.now, 1)));
            self.tick_held(cx);
        }
    }

    /// A fellow node has the address too.
    pub fn meet_rival(&mut self, rival: Mac, claim: Option<Claim>, cx: &mut Context) {
        let (now, address, ours) = (cx.world.now, self.address(), self.claim());
        let Some(hold) = self.hold().filter(|_| cx.world.safeguards.has(Safeguard::ResolveConflicts)) else { return };
        if claim.is_some_and(|claim| claim.named && claim.fit && claim.term > ours.term) {
            cx.world.out.push_back(Action::Reached(address, Milestone::Conflict(rival)));
            return self.yield_to(rival, cx);
        }
        match &mut hold.conflict {
            Some(conflict) if conflict.rival == rival => {
                (conflict.heard, conflict.claim) = (now, claim.or(conflict.claim))
            }
            // With three holders, the one to settle with is one that wins.
            Some(conflict) => {
                if claim.is_some_and(|claim| claim.outranks(rival, ours, cx.world.mac(hold.placement.link))) {
                    (conflict.rival, conflict.heard, conflict.claim) = (rival, now, claim);
                }
            }
            None => {
                hold.conflict = Some(Conflict { rival, claim, heard: now, deadline: now + CONSULT });
                cx.world.out.extend([Action::Reached(address, Milestone::Conflict(rival)), Action::Consult(address)]);
                self.tick_held(cx);
            }
        }
    }

    /// A fellow node that had the address too has let go.
    pub fn lose_rival(&mut self, rival: Mac, cx: &mut Context) {
        if self.hold().is_some_and(|hold| hold.conflict.as_ref().is_some_and(|conflict| conflict.rival == rival)) {
            self.announce_again(cx);
        }
    }

    /// The plan has just been read afresh.
    pub fn hear_verdict(&mut self, cx: &mut Context) {
        let (planned, fit) = (self.planned_mac(&cx.world), self.fit);
        let Some(conflict) = self.hold().and_then(|hold| hold.conflict.as_ref()) else { return };
        // An unfit holder would only hand the address back.
        if Some(conflict.rival) == planned && conflict.claim.is_none_or(|claim| claim.fit || !fit) {
            let rival = conflict.rival;
            self.yield_to(rival, cx);
        } else {
            self.assert_title(cx);
        }
    }

    pub fn tick_held(&mut self, cx: &mut Context) {
        let (now, timer, address, ours, fit) = (cx.world.now, self.timer(), self.address(), self.claim(), self.fit);
        let (planned, term) = (self.planned_mac(&cx.world), self.plan.term);
        // Static pods know no peers to check on, so this is how two holders meet after a partition.
        let advertises = self.plan.purpose == Purpose::ControlPlane;
        let Some(hold) = self.hold().filter(|hold| hold.placed) else { return };
        let (link, world) = (hold.placement.link, &mut cx.world);
        if hold.orphaned.is_some_and(|since| now >= since + ORPHAN_GRACE) {
            return self.release(cx);
        }
        if let Some(conflict) = &hold.conflict {
            let rival = Peer { link, mac: conflict.rival };
            if now < conflict.deadline {
                world.tell(rival, address, Notice::Have(ours));
                world.tell(rival, address, Notice::Ask);
                world.echo(rival, address.0);
                return world.timers.set(timer, conflict.deadline.min(now + CONFLICT_STEP));
            }
            let theirs = conflict.claim.unwrap_or(Claim { term, named: planned == Some(rival.mac), fit });
            if now < conflict.heard + 2 * CONFLICT_STEP && theirs.outranks(rival.mac, ours, world.mac(link)) {
                return self.yield_to(rival.mac, cx);
            }
            (hold.conflict, hold.announcement) = (None, Some((now, 1)));
        }
        if let Some((_, count)) = hold.announcement.filter(|(at, _)| *at <= now) {
            hold.announcement = match world.try_send(Peer::everyone(link), Body::Announce { target: address.0 }) {
                Ok(()) => {
                    world.tell(Peer::everyone(link), address, Notice::Have(ours));
                    // Under a limit, other addresses need the room more than this one needs repeats.
                    let limited = address.0.is_ipv4() && world.paces.get(&link).is_some_and(|pace| pace.is_limited());
                    REPEATS
                        .get(count)
                        .filter(|_| !limited)
                        .map(|pause| (now + Duration::from_millis(*pause), count + 1))
                }
                Err(room) => Some((room, count)),
            };
        } else if advertises {
            world.tell(Peer::everyone(link), address, Notice::Have(ours));
        }
        let times = [
            hold.announcement.map(|(at, _)| at),
            hold.orphaned.map(|since| since + ORPHAN_GRACE),
            advertises.then(|| now + RETRY),
        ];
        if let Some(at) = times.into_iter().flatten().min() {
            world.timers.set(timer, at);
        }
    }
}
