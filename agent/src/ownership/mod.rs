//! Who has an address: the rules of docs/failover.md as one state machine, with no I/O and no clock.
//!
//! Each address has a [`seat`], which follows the holder through a shared [`watch`], asks a [`witness`] and
//! the link before it claims ([`probe`]), and then keeps the address ([`hold`]).
//! An address that is announced by BGP has no seat, and is [`routed`].

mod fellows;
mod hear;
mod hold;
mod pace;
mod plan;
mod probe;
mod routed;
mod seat;
mod watch;
mod witness;
mod world;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::safeguard::{Safeguard, Safeguards};
use holdfast_cluster::time::Time;
use holdfast_crds::pool::Attach;
use holdfast_crds::{Address, Link, Mac, Problem};

pub use self::plan::{Plan, Role};
pub use self::routed::{Announcement, Routed};
use self::seat::{Context, Seat, State};
use self::watch::{Sign, WatchKey};
use self::world::{Peer, Timer, World};
use crate::frame::{Body, Frame, Notice};

/// Leaves over ten seconds of an address's lifetime for a restart.
const RENEWAL: Duration = Duration::from_secs(8);

/// A gap between two inputs in which a standby could have taken an address over.
const PAUSE: Duration = Duration::from_millis(300);
const CATCH_UP: Duration = Duration::from_millis(100);

/// The kernel's index of a link.
pub type LinkId = u32;
pub const LOOPBACK: LinkId = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Placement {
    pub address: Address,
    /// The link on which it is announced.
    pub link: LinkId,
    pub attach: Attach,
}

/// The node's network, as the kernel has it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub links: BTreeMap<LinkId, Link>,
    /// Addresses on those links and on `lo` that Holdfast did not add.
    pub foreign: BTreeSet<IpAddr>,
    /// Cilium has run on the node since it booted.
    pub has_cilium: bool,
    /// Holdfast's addresses that the kernel lists first in their family on their link.
    pub first_on_link: BTreeSet<Address>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Send(LinkId, Frame),
    /// Send an echo by the kernel's routes, and pass the answer to [`Ownership::hear_pong`].
    Ping(IpAddr),
    /// Add or renew an address, and report back through [`Ownership::added`].
    Add(Placement),
    Remove(Placement),
    /// Read the address's plan uncached, and pass it to [`Ownership::verdict`].
    Consult(Address),
    /// Another node speaks of a newer plan. Consult, unless that plan arrives soon by itself.
    Doubt(Address),
    /// The address's [`Standing`] has changed.
    Changed(Address),
    Reached(Address, Milestone),
}

/// Something worth a log line or a metric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Milestone {
    TookOver {
        silence: Duration,
    },
    Conflict(Mac),
    /// The kernel lost the address.
    Vanished,
    /// It has it again.
    Restored,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    /// Another node has the address, or nobody should.
    Away,
    Claiming,
    Failing(Problem),
    Holding {
        link: String,
        witnessed: bool,
        problem: Option<Problem>,
    },
}

pub struct Ownership {
    seats: BTreeMap<Address, Seat>,
    /// Addresses of ours that the kernel had before their plans were known, and when they lapse.
    found: BTreeMap<Address, (Placement, Time)>,
    /// When the next renewal is due, and whether it has been put off already.
    renewal: Time,
    postponed: bool,
    pub routed: Routed,
    cx: Context,
}

impl Ownership {
    pub fn new(safeguards: Safeguards, seed: u64) -> Self {
        let world = World {
            now: Time::ZERO,
            safeguards,
            random: fastrand::Rng::with_seed(seed),
            links: BTreeMap::new(),
            foreign: BTreeSet::new(),
            paces: BTreeMap::new(),
            fellows: Default::default(),
            timers: Default::default(),
            out: Default::default(),
        };
        let mut cx = Context { world, watches: BTreeMap::new(), witnesses: BTreeMap::new() };
        cx.world.after(Timer::Renew, RENEWAL);
        Self {
            seats: BTreeMap::new(),
            found: BTreeMap::new(),
            renewal: RENEWAL,
            postponed: false,
            routed: Routed::default(),
            cx,
        }
    }

    /// Every other method acts at the time last given here.
    pub fn at(&mut self, now: Time) -> &mut Self {
        let world = &mut self.cx.world;
        let paused = now > std::mem::replace(&mut world.now, now) + PAUSE && world.safeguards.has(Safeguard::Lapse);
        // A renewal would put back an address that was lost during a pause, so the kernel is heard first.
        if paused && self.renewal <= now + CATCH_UP && !std::mem::replace(&mut self.postponed, true) {
            world.after(Timer::Renew, CATCH_UP);
        }
        self
    }

    pub fn now(&self) -> Time {
        self.cx.world.now
    }

    pub fn poll(&mut self) -> Option<Action> {
        self.cx.world.out.pop_front()
    }

    pub fn deadline(&self) -> Option<Time> {
        self.cx.world.timers.next()
    }

    /// A timer may take silence for an answer, so it fires only if it was due when the sockets were last read.
    pub fn is_due(&self, heard: Time) -> bool {
        self.deadline().is_some_and(|due| due <= heard)
    }

    pub fn standing(&self, address: Address) -> &Standing {
        self.seats.get(&address).map(|seat| &seat.standing).or(self.routed.standing(address)).unwrap_or(&Standing::Away)
    }

    /// The links on which frames matter.
    pub fn links_in_use(&self) -> impl Iterator<Item = LinkId> {
        self.cx.witnesses.keys().copied()
    }

    /// The nodes that are alive and do not answer echoes.
    pub fn echo_blocked(&self) -> BTreeSet<&str> {
        let blocked = self.cx.watches.iter().filter(|(key, watch)| watch.is_echo_blocked(**key));
        blocked.filter_map(|(key, _)| self.cx.world.fellows.name(key.peer.mac)).collect()
    }

    fn with(&mut self, address: Address, event: impl FnOnce(&mut Seat, &mut Context)) {
        if let Some(seat) = self.seats.get_mut(&address) {
            event(seat, &mut self.cx);
            seat.settle(&mut self.cx);
        }
    }

    fn with_all(&mut self, mut event: impl FnMut(&mut Seat, &mut Context)) {
        for seat in self.seats.values_mut() {
            event(seat, &mut self.cx);
            seat.settle(&mut self.cx);
        }
    }

    pub fn set_network(&mut self, Network { links, foreign, .. }: Network) {
        let Context { world, witnesses, .. } = &mut self.cx;
        world.foreign = foreign;
        let old = std::mem::replace(&mut world.links, links);
        if old == world.links {
            return;
        }
        witnesses.retain(|link, _| world.links.contains_key(link));
        world.paces.retain(|link, _| world.links.contains_key(link));
        for (link, witnesses) in witnesses {
            if old.get(link) != world.links.get(link) {
                witnesses.survey(*link, world);
            }
        }
        self.routed.review(world);
        self.with_all(|seat, cx| {
            seat.relink(cx);
            let Some((before, now)) = seat.link.and_then(|link| old.get(&link).zip(cx.world.links.get(&link))) else {
                return;
            };
            if (before.carrier, before.mac) != (now.carrier, now.mac) {
                seat.set_carrier(now.carrier, cx);
            }
        });
    }

    /// Takes other nodes' links. A node with none is forgotten.
    pub fn set_fellows(&mut self, reports: impl IntoIterator<Item = (String, Vec<Link>)>) {
        let Context { world, witnesses, .. } = &mut self.cx;
        let changed: BTreeSet<_> =
            reports.into_iter().filter_map(|(node, links)| world.fellows.set(&node, links).then_some(node)).collect();
        if changed.is_empty() {
            return;
        }
        witnesses.iter_mut().for_each(|(link, witnesses)| witnesses.survey(*link, world));
        self.routed.review(world);
        self.with_all(|seat, cx| {
            if matches!(seat.state, State::Waiting) && seat.plan.others.iter().any(|node| changed.contains(node)) {
                seat.start(cx);
            }
        });
    }

    /// The kernel has an address of ours from before this agent started, for `remaining` longer.
    pub fn find(&mut self, placement: Placement, remaining: Duration) {
        if self.cx.world.safeguards.has(Safeguard::Adopt) {
            self.found.insert(placement.address, (placement, self.cx.world.now + remaining));
        } else {
            self.cx.world.out.push_back(Action::Remove(placement));
        }
    }

    /// Removes the addresses that were found and that no plan is coming for.
    pub fn remove_unplanned(&mut self, is_planned: impl Fn(&Address) -> bool) {
        let unplanned = self.found.extract_if(.., |address, _| !is_planned(address));
        self.cx.world.out.extend(unplanned.map(|(_, (placement, _))| Action::Remove(placement)));
    }

    pub fn set_plan(&mut self, plan: Plan) {
        let address = plan.address;
        if plan.bgp.is_some() {
            self.with(address, Seat::release);
            self.forget_seat(address);
            let found = self.found.remove(&address).map(|found| found.0);
            return self.routed.set_plan(plan, found, &mut self.cx.world);
        }
        let cx = &mut self.cx;
        self.routed.forget(address, false, &mut cx.world);
        if self.seats.contains_key(&address) {
            return self.with(address, |seat, cx| seat.replan(plan, cx));
        }
        let seat = self.seats.entry(address).or_insert(Seat::new(plan));
        seat.give_grace(&cx.world);
        seat.relink(cx);
        match self.found.remove(&address).filter(|(_, lapses)| cx.world.now < *lapses) {
            Some((found, _)) if seat.may_hold() && seat.link.is_some() => {
                // Until it has been checked, assume that the node is as able as it was.
                seat.fit = true;
                seat.adopt(found, cx);
            }
            Some((found, _)) => cx.world.out.push_back(Action::Remove(found)),
            None => {}
        }
        seat.settle(cx);
    }

    /// The answer to [`Action::Consult`], after the plan in it has been set. It overrules what others have said.
    pub fn verdict(&mut self, address: Address) {
        self.with(address, |seat, cx| {
            let misled = std::mem::take(&mut seat.hearsay).0 > seat.plan.term;
            match seat.state {
                State::Holding(_) => seat.hear_verdict(cx),
                State::Idle if misled => seat.start(cx),
                _ => {}
            }
        });
    }

    /// The assignment is gone, or no longer names this node.
    pub fn drop_plan(&mut self, address: Address) {
        self.routed.orphan(address, &mut self.cx.world);
        self.with(address, Seat::orphan);
        if self.seats.get_mut(&address).is_some_and(|seat| seat.hold().is_none()) {
            self.forget_seat(address);
        }
    }

    /// Stops acting on an address, and leaves it in the kernel if it is there.
    pub fn forget(&mut self, address: Address) {
        self.routed.forget(address, true, &mut self.cx.world);
        self.forget_seat(address);
    }

    pub fn set_peers(&mut self, peers: routed::Peers) {
        self.routed.set_peers(peers, &mut self.cx.world);
    }

    pub fn hear_pong(&mut self, from: IpAddr) {
        self.routed.hear_pong(from, &mut self.cx.world);
    }

    fn forget_seat(&mut self, address: Address) {
        self.with(address, |seat, cx| {
            seat.plan.role = Role::Bystander;
            seat.vacate(cx);
        });
        self.seats.remove(&address);
    }

    /// Whether this node's API server is ready, for a control-plane address.
    pub fn set_fit(&mut self, address: Address, fit: bool) {
        self.routed.set_fit(address, fit, &mut self.cx.world);
        self.with(address, |seat, cx| seat.set_fit(fit, cx));
    }

    pub fn added(&mut self, address: Address, result: Result<(), String>) {
        self.routed.added(address, result.clone(), &mut self.cx.world);
        self.with(address, |seat, cx| seat.added(result, cx));
    }

    /// The kernel has dropped an address that it was not told to remove.
    pub fn vanished(&mut self, address: Address) {
        self.found.remove(&address);
        if self.routed.has(address) {
            self.routed.renew(Some(address), &mut self.cx.world);
            self.cx.world.out.push_back(Action::Reached(address, Milestone::Restored));
        }
        self.with(address, Seat::reclaim);
    }

    pub fn renew_all(&mut self) {
        (self.renewal, self.postponed) = (self.cx.world.now + RENEWAL, false);
        self.cx.world.timers.set(Timer::Renew, self.renewal);
        self.routed.renew(None, &mut self.cx.world);
        let held: Vec<_> = self.seats.iter_mut().filter_map(|(address, seat)| seat.hold().map(|_| *address)).collect();
        held.into_iter().for_each(|address| self.with(address, Seat::renew));
    }

    /// Handles one timer, if one was due at `heard`: the time up to which every frame has been heard.
    pub fn tick(&mut self, heard: Time) -> bool {
        let Context { world, watches, witnesses } = &mut self.cx;
        let urgent = world.timers.pop_due_among(Timer::urgent(), heard);
        match urgent.or_else(|| world.timers.pop_due(heard)) {
            None => return false,
            Some(Timer::Seat(address)) if self.routed.has(address) => self.routed.forget(address, false, world),
            Some(Timer::Sentry(key)) => self.routed.check_holder(key, world),
            Some(Timer::Peerings) => self.routed.review(world),
            Some(Timer::Seat(address) | Timer::UrgentSeat(address)) => {
                let orphan =
                    self.seats.get_mut(&address).and_then(Seat::hold).is_some_and(|hold| hold.orphaned.is_some());
                self.with(address, Seat::tick);
                if orphan {
                    self.drop_plan(address);
                }
            }
            Some(Timer::Watch(key)) => {
                for address in watches.get_mut(&key).map(|watch| watch.tick(key, world)).unwrap_or_default() {
                    self.with(address, Seat::lose_sight);
                }
            }
            Some(Timer::Witness(link)) => {
                witnesses.get_mut(&link).into_iter().for_each(|witnesses| witnesses.tick(link, world))
            }
            Some(Timer::Renew) => self.renew_all(),
        }
        true
    }

    pub fn hear(&mut self, link: LinkId, Frame { from, to, body }: Frame) {
        if !from.is_unicast() || self.cx.world.links.values().any(|ours| ours.mac == from) {
            return;
        }
        let (peer, unicast) = (Peer { link, mac: from }, to != Mac::BROADCAST);
        let (address, sign) = match body {
            Body::Echo { .. } => return,
            Body::Solicit { target, .. } | Body::Announce { target } => (Address(target), None),
            Body::Answer { target, .. } => (Address(target), Some(Sign::Arp(Address(target)))),
            Body::EchoReply { source, .. } => (Address(source), Some(Sign::Echo(Address(source)))),
            Body::Notice(address, Notice::Have(_) | Notice::NotMine | Notice::Leftover) => {
                (address, Some(Sign::Agent(address)))
            }
            Body::Notice(address, _) => (address, None),
        };
        let seat = self.seats.get_mut(&address).filter(|seat| seat.link == Some(link));
        if let Body::Notice(_, notice @ (Notice::Ask | Notice::Want(_))) = body {
            let reply = match seat.as_deref() {
                Some(seat) if matches!(seat.state, State::Holding(_)) => {
                    (notice == Notice::Ask).then(|| Notice::Have(seat.claim()))
                }
                _ if self.cx.world.foreign.contains(&address.0) => Some(Notice::Leftover),
                // It has been found and not yet adopted.
                None if self.found.contains_key(&address) => None,
                _ => unicast.then_some(Notice::NotMine),
            };
            reply.into_iter().for_each(|reply| self.cx.world.tell(peer, address, reply));
        }
        if let Some(seat) = seat {
            match body {
                Body::Solicit { asker, .. } => return seat.hear_solicit(peer, asker, &mut self.cx),
                Body::Notice(_, notice) if seat.is_fellow(from, &self.cx.world) => {
                    seat.hear_notice(peer, notice, &mut self.cx)
                }
                Body::Notice(..) => return,
                _ => seat.hear_kernel(peer, body, &mut self.cx),
            }
            seat.settle(&mut self.cx);
        }
        // Only a reply shows that frames pass both ways.
        if let Some(sign) = sign.filter(|_| unicast) {
            self.hear_reply(peer, address, sign);
        }
    }

    fn hear_reply(&mut self, peer: Peer, address: Address, sign: Sign) {
        let Context { world, watches, witnesses } = &mut self.cx;
        let watches = watches.range_mut(WatchKey::all_of(peer));
        let returned: Vec<_> = watches.flat_map(|(key, watch)| watch.heard(*key, sign, world)).collect();
        let witnessed = witnesses.get_mut(&peer.link).map(|witnesses| witnesses.answered(peer, address.0, world));
        for address in returned {
            self.with(address, |seat, cx| {
                seat.reassert(cx);
                cx.world.tell(peer, address, Notice::Ask);
            });
        }
        for address in witnessed.unwrap_or_default() {
            self.with(address, Seat::hear_witness);
        }
    }
}
