//! Asking before claiming: first a witness, then whoever may have the address.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_cluster::time::Time;
use holdfast_crds::{Mac, Reason};

use super::LinkId;
use super::seat::{Context, MOVE_GRACE, RETRY, Seat, State};
use super::watch::SURELY_LAPSED;
use super::world::{Peer, World};
use crate::frame::{Body, Notice};

const VOLLEYS: u8 = 2;
const CONFIRMATIONS: u8 = 2;
/// More answers than this are a flood.
const MOST_ANSWERS: usize = 16;
/// The planned holder does without a witness after this long: they may all be dead.
const UNWITNESSED_AFTER: Duration = Duration::from_secs(5);
/// A probe that was held up for this long says nothing about the present.
const STALE_AFTER: Duration = Duration::from_millis(500);
/// A program that answers from user space, as MetalLB does, is slow to on a busy node.
const WARY_STEP: Duration = Duration::from_millis(150);

pub struct Probe {
    witnessed: bool,
    volleys: u8,
    due: Time,
    answers: BTreeMap<Mac, Answers>,
}

/// What one MAC has said about the address.
#[derive(Default)]
struct Answers {
    /// ARP or NDP was answered in its name, perhaps by a switch.
    advertised: bool,
    asked_again: u8,
    confirmed: bool,
    echoed: bool,
    /// Its agent does not have the address.
    disowned: bool,
    leftover: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Evidence {
    Advertised,
    Echoed,
    Disowned,
    Leftover,
    Released,
}

impl Probe {
    pub fn note(&mut self, mac: Mac, evidence: Evidence) {
        if self.answers.len() >= MOST_ANSWERS && !self.answers.contains_key(&mac) {
            return;
        }
        let answers = self.answers.entry(mac).or_default();
        match evidence {
            Evidence::Advertised => (answers.advertised, answers.confirmed) = (true, answers.asked_again > 0),
            Evidence::Echoed => answers.echoed = true,
            Evidence::Disowned => answers.disowned = true,
            Evidence::Leftover => answers.leftover = true,
            Evidence::Released => *answers = Answers { disowned: true, ..Answers::default() },
        }
    }
}

impl Seat {
    pub fn seek_witness(&mut self, cx: &mut Context) {
        let Some(link) = self.link else { return };
        if !self.fit {
            // Keep looking for the holder, so as to be following it by the time this node is fit.
            cx.world.tell(Peer::everyone(link), self.address(), Notice::Ask);
            return self.wait(MOVE_GRACE, cx);
        }
        if cx.world.foreign.contains(&self.address().0) {
            let message =
                format!("another program has put {} on it: stop that program, or remove what it left", self.address());
            self.problem = Some(Reason::AddressInUse.because(message));
            return self.wait(RETRY, cx);
        }
        let known = cx.witnesses.get(&link).is_some_and(|witnesses| witnesses.any_but(self.last));
        if !known || !cx.world.safeguards.has(Safeguard::Witness) {
            return self.begin_probe(known, cx);
        }
        self.enter(State::Witnessing { since: cx.world.now }, cx);
        cx.witnesses.entry(link).or_default().await_answer(link, self.address(), self.plan.step(), &mut cx.world);
        cx.world.after(self.timer(), RETRY);
    }

    pub fn miss_witness(&mut self, since: Time, cx: &mut Context) {
        if self.is_named() && cx.world.now >= since + UNWITNESSED_AFTER {
            return self.begin_probe(false, cx);
        }
        let link = self.link.map_or("", |link| cx.world.link_name(link));
        let message = format!("no router or other node answers on {link}: check the cable and the switch");
        self.problem = Some(Reason::NoWitness.because(message));
        if self.is_named() {
            cx.world.timers.set(self.timer(), since + UNWITNESSED_AFTER);
        }
    }

    pub fn hear_witness(&mut self, cx: &mut Context) {
        let State::Witnessing { since } = self.state else { return };
        self.problem.take_if(|problem| problem.reason == Reason::NoWitness);
        // If this node was the one cut off, the holder's silence meant nothing.
        if cx.world.now > since + self.plan.failover.timeout.0.max(Duration::from_millis(200)) {
            self.wait(self.plan.failover.timeout.0, cx);
        } else {
            self.begin_probe(true, cx);
        }
    }

    fn begin_probe(&mut self, witnessed: bool, cx: &mut Context) {
        if !cx.world.safeguards.has(Safeguard::AskFirst) {
            return self.take(witnessed, cx);
        }
        self.enter(
            State::Probing(Box::new(Probe { witnessed, volleys: 0, due: cx.world.now, answers: BTreeMap::new() })),
            cx,
        );
        cx.world.after(self.timer(), Duration::ZERO);
    }

    pub fn step_probe(&mut self, cx: &mut Context) {
        let (timer, claim, address, last) = (self.timer(), self.claim(), self.address(), self.last);
        let (State::Probing(probe), Some(link)) = (&mut self.state, self.link) else { return };
        let world = &mut cx.world;
        if probe.volleys > 0 && world.now > probe.due + STALE_AFTER {
            return self.seek_witness(cx);
        }
        let mut held_up = None;
        let mut sent = false;
        for (&mac, answers) in &mut probe.answers {
            let open = answers.advertised && !answers.confirmed && answers.asked_again < CONFIRMATIONS;
            if open || (answers.echoed && answers.asked_again == 0) {
                held_up = held_up.or(world.solicit(Peer { link, mac }, address.0).err());
                world.echo(Peer { link, mac }, address.0);
                world.tell(Peer { link, mac }, address, Notice::Ask);
                answers.asked_again += u8::from(held_up.is_none());
                sent = true;
            }
        }
        if probe.volleys < VOLLEYS {
            // A switch's answer to another broadcast would pass for a confirmation.
            let limited = address.0.is_ipv4() && world.paces.get(&link).is_some_and(|pace| pace.is_limited());
            if probe.volleys == 0 || !(limited || probe.answers.values().any(|answers| answers.advertised)) {
                // An ARP probe teaches nobody anything. Its IPv6 twin would end a stranger's duplicate detection.
                let asker = world.source(link, address.0).filter(|source| source.is_ipv6());
                held_up =
                    held_up.or(world.try_send(Peer::everyone(link), Body::Solicit { target: address.0, asker }).err());
            }
            if held_up.is_none() {
                world.tell(Peer::everyone(link), address, Notice::Want(claim));
                ask_kernels(link, address.0, last, world);
                if let (0, Some(mac)) = (probe.volleys, last) {
                    world.tell(Peer { link, mac }, address, Notice::Ask);
                }
                probe.volleys += 1;
            }
            sent = true;
        }
        if sent {
            probe.due = held_up.unwrap_or(world.now + if self.wary { WARY_STEP } else { self.plan.step() });
            world.timers.set(timer, probe.due);
        } else {
            self.conclude(cx);
        }
    }

    fn conclude(&mut self, cx: &mut Context) {
        let State::Probing(probe) = std::mem::replace(&mut self.state, State::Idle) else { return };
        let gullible = !cx.world.safeguards.has(Safeguard::ConfirmByUnicast);
        for (&mac, answers) in &probe.answers {
            let answers_arp = answers.confirmed || (gullible && answers.advertised);
            // With kube-proxy in IPVS mode every kernel has the address, so an agent's word beats an echo.
            if !(answers_arp || answers.leftover || (answers.echoed && !answers.disowned)) {
                continue;
            }
            let address = self.address();
            let message = match cx.world.fellows.name(mac) {
                Some(_) if !answers.disowned && !answers.leftover => return self.follow(mac, None, cx),
                Some(node) if answers.leftover => {
                    format!(
                        "another program has put {address} on node {node} ({mac}): stop that program, or remove what it left"
                    )
                }
                Some(node) => format!(
                    "another program on node {node} ({mac}) answers for {address}: stop it, or set strictARP if it is kube-proxy"
                ),
                None => {
                    format!("{mac} already answers for {address}: free the address there, or take it out of the pool")
                }
            };
            (self.problem, self.wary) = (Some(Reason::AddressInUse.because(message)), true);
            return self.wait(RETRY - WARY_STEP, cx);
        }
        // A node that is alive, with a silent agent and no echo, may still have the address until it lapses.
        if let (Some(mac), Some(doubted)) = (self.last, self.doubted)
            && cx.world.now < doubted + SURELY_LAPSED
            && !probe.answers.get(&mac).is_some_and(|answers| answers.disowned)
            && self.watch_key(mac).and_then(|key| cx.watches.get(&key)).is_some_and(|watch| watch.hides_addresses())
        {
            self.enter(State::Following, cx);
            return cx.world.timers.set(self.timer(), doubted + SURELY_LAPSED);
        }
        let answered = probe.answers.values().any(|answers| answers.disowned);
        self.take(probe.witnessed || answered, cx);
    }
}

/// A kernel answers an echo for an address on `lo` even when its agent is frozen and ARP goes unanswered.
fn ask_kernels(link: LinkId, address: std::net::IpAddr, last: Option<Mac>, world: &mut World) {
    if world.safeguards.has(Safeguard::AskKernels) {
        for mac in last.into_iter().chain([Mac::BROADCAST]) {
            world.echo(Peer { link, mac }, address);
        }
    }
}
