//! What a frame about an address means to its seat.

use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_crds::pool::Attach;

use super::probe::Evidence;
use super::seat::{Context, Seat, State};
use super::world::Peer;
use super::{Action, Role};
use crate::frame::{Body, Claim, Notice};

impl Seat {
    pub fn hear_solicit(&mut self, from: Peer, asker: Option<IpAddr>, cx: &mut Context) {
        let target = self.address().0;
        // The kernel answers for an address on the link.
        if self.hold().is_some_and(|hold| hold.placed && hold.placement.attach == Attach::Loopback) {
            cx.world.send(from, Body::Answer { target, asker });
        }
    }

    /// ARP, NDP or an echo reply says that `from` has the address.
    pub fn hear_kernel(&mut self, from: Peer, body: Body, cx: &mut Context) {
        let known = cx.world.fellows.name(from.mac).is_some() || Some(from.mac) == self.last;
        let echoed = matches!(body, Body::EchoReply { .. });
        // A switch makes answers up, but not announcements.
        let first_hand = known && !matches!(body, Body::Answer { .. });
        let standing_by = self.problem.is_none() && !self.is_named();
        match &mut self.state {
            State::Probing(_) if known && matches!(body, Body::Announce { .. }) => self.follow(from.mac, None, cx),
            State::Probing(probe) => probe.note(from.mac, if echoed { Evidence::Echoed } else { Evidence::Advertised }),
            State::Holding(_) if first_hand => self.meet_rival(from.mac, None, cx),
            State::Following if first_hand && Some(from.mac) == self.last => self.doubted = None,
            State::Following if first_hand && !echoed => self.follow(from.mac, None, cx),
            State::Waiting | State::Witnessing { .. } if first_hand && standing_by => {
                self.follow(from.mac, None, cx);
            }
            _ => {}
        }
    }

    pub fn hear_notice(&mut self, from: Peer, notice: Notice, cx: &mut Context) {
        match notice {
            Notice::Ask => {}
            Notice::Want(claim) => self.hear_want(from, claim, cx),
            Notice::Have(claim) => {
                self.hear_term(claim.term, false, cx);
                match self.state {
                    State::Holding(_) => self.meet_rival(from.mac, Some(claim), cx),
                    State::Idle => {}
                    _ => self.follow(from.mac, Some(claim), cx),
                }
            }
            Notice::NotMine => self.hear_denial(from, Evidence::Disowned, cx),
            Notice::Leftover => self.hear_denial(from, Evidence::Leftover, cx),
            Notice::Gone { term, freed } => {
                self.hear_term(term, freed, cx);
                match self.state {
                    State::Holding(_) if !self.may_hold() => self.release(cx),
                    State::Holding(_) => self.announce_again(cx),
                    _ if !self.may_hold() => self.enter(State::Idle, cx),
                    State::Waiting if self.is_named() => self.wait(Duration::ZERO, cx),
                    _ => self.hear_denial(from, Evidence::Released, cx),
                }
            }
        }
    }

    fn hear_denial(&mut self, from: Peer, evidence: Evidence, cx: &mut Context) {
        match &mut self.state {
            State::Probing(probe) => probe.note(from.mac, evidence),
            State::Holding(_) => self.lose_rival(from.mac, cx),
            State::Following if Some(from.mac) == self.last => {
                self.doubted = None;
                // Whoever it yielded to is probing already.
                self.wait(if self.is_named() { Duration::ZERO } else { self.plan.step() * 3 }, cx);
            }
            _ => {}
        }
    }

    fn hear_want(&mut self, from: Peer, theirs: Claim, cx: &mut Context) {
        let (address, ours) = (self.address(), self.claim());
        self.hear_term(theirs.term, false, cx);
        let told = cx.world.safeguards.has(Safeguard::TellOnWire);
        match &self.state {
            State::Holding(hold) => {
                if (told && theirs.named && theirs.term > ours.term) || !self.fit || hold.orphaned.is_some() {
                    self.yield_to(from.mac, cx);
                } else {
                    cx.world.tell(from, address, Notice::Have(ours));
                }
            }
            _ if told && !self.may_hold() && matches!(self.gone(), Notice::Gone { freed: true, .. }) => {
                cx.world.tell(from, address, self.gone());
            }
            State::Probing(_) | State::Witnessing { .. }
                if theirs.outranks(from.mac, ours, cx.world.mac(from.link)) =>
            {
                self.wait(self.plan.turn(), cx);
            }
            // Its probe may be the shorter one, and end before our next volley.
            State::Probing(_) if self.wary => cx.world.tell(from, address, Notice::Want(ours)),
            // The planned holder is trying, so the standbys go on leaving the address to it.
            State::Waiting if theirs.named && !self.is_named() => {
                self.give_grace(&cx.world);
                self.wait(self.plan.turn(), cx);
            }
            _ => {}
        }
    }

    /// Another node's plan may be newer than ours.
    fn hear_term(&mut self, term: i64, freed: bool, cx: &mut Context) {
        if term <= self.plan.term || (term, freed) <= self.hearsay {
            return;
        }
        self.hearsay = (term, freed);
        if self.plan.role != Role::Candidate {
            self.give_grace(&cx.world);
            cx.world.out.push_back(Action::Doubt(self.address()));
        }
        if matches!(self.state, State::Waiting | State::Witnessing { .. } | State::Probing(_)) {
            self.wait(Duration::ZERO, cx);
        }
    }
}
