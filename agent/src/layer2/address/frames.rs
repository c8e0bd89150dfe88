//! What an address does about ARP, NDP, pings and notices from other hosts.

use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::safeguard::Safeguard;
use holdfast_crds::Mac;
use holdfast_crds::pool::Attach;

use super::state::{Context, State, VipInstance};
use crate::layer2::active::Active;
use crate::layer2::cover::Cover;
use crate::layer2::duplicate::Sign;
use crate::layer2::probe::Evidence;
use crate::layer2::sender::Neighbour;
use crate::layer2::view::SeenTerm;
use crate::model::action::Action;
use crate::model::frame::{Body, Notice, Priority};
use crate::model::plan::Role;

/// How often a healthy standby offers to take over from a holder whose notices do not arrive.
const OFFER_EVERY: Duration = Duration::from_secs(1);

impl VipInstance {
    /// A frame about the address has arrived on its link.
    pub fn handle_frame(&mut self, from: Neighbour, body: Body, cx: &mut Context) {
        if let Some(cover) = &mut self.cover {
            cover.note(from.mac, body);
        }
        match body {
            // The kernel answers by itself for an address on the link.
            Body::Solicit { target, asker } => {
                if self.active().is_some_and(|active| {
                    active.placed && active.placement.attach == Attach::Loopback
                }) {
                    cx.net.send(from, Body::Answer { target, asker });
                }
                // Of two hosts that probe at once, neither may take the address (RFC 5227, 2.1.1).
                if let State::Probing(probe) = &mut self.state
                    && asker.is_none()
                    && probe.is_first_claim()
                    && !self.view.trusts(from.mac, cx.net.env)
                {
                    probe.note(from.mac, Evidence::Probing);
                }
            }
            Body::Notice(_, notice) => self.handle_notice(from, notice, cx),
            _ => self.handle_sign_of_holder(from.mac, body, cx),
        }
    }

    /// A host has asked all others for the address.
    pub fn cover_for_holder(&mut self, from: Neighbour, asker: IpAddr, cx: &mut Context) {
        let (State::Backup, Some(mac), Attach::Loopback) =
            (&self.state, self.last_holder, self.view.plan.attach)
        else {
            return;
        };
        if self.cover.is_none() {
            let holder = Neighbour { mac, ..from };
            self.cover = Cover::begin(holder, self.view.address(), &mut cx.net).map(Box::new);
        }
        if let Some(cover) = &mut self.cover {
            cover.add_asker(from.mac, asker);
        }
    }

    pub fn finish_cover(&mut self, cx: &mut Context) {
        if let (Some(cover), State::Backup, Some(holder)) =
            (self.cover.take(), &self.state, self.last_holder)
        {
            cover.finish(holder, self.view.address(), &mut cx.net);
        }
    }

    /// ARP, NDP or a ping reply says that `from` has the address.
    fn handle_sign_of_holder(&mut self, from: Mac, body: Body, cx: &mut Context) {
        self.history.clearance = None;
        let is_last_holder = Some(from) == self.last_holder;
        let is_node = is_last_holder || cx.net.env.peer_nodes.name(from).is_some();
        let is_ping_reply = matches!(body, Body::EchoReply { .. });
        // A switch may answer a request for a dead node, but it makes up neither an announcement
        // nor a ping reply.
        let from_node_itself = is_node && !matches!(body, Body::Answer { .. });
        let is_standing_by = self.problem.is_none() && !self.view.is_named();
        match &mut self.state {
            State::Probing(_) if is_node && matches!(body, Body::Announce { .. }) => {
                self.follow(from, None, cx)
            }
            State::Probing(probe) => probe
                .note(from, if is_ping_reply { Evidence::PingReply } else { Evidence::Advertised }),
            State::Active(_) if !is_node => {
                let sign = if matches!(body, Body::Announce { .. }) {
                    Sign::Spoke
                } else {
                    Sign::Answered
                };
                self.while_active(cx, |active, view, net| {
                    active.meet_foreign_host(from, sign, view, net)
                })
            }
            _ if !from_node_itself => {}
            State::Active(_) => self.while_active(cx, |active, view, net| {
                active.meet_other_holder(from, None, view, net)
            }),
            State::Backup if is_last_holder => {
                self.silent_since = None;
                self.vacant_since = None;
                self.see_holder(cx.net.env);
                self.offer_to_take_over(from, cx);
            }
            State::Backup if !is_ping_reply => self.follow(from, None, cx),
            State::Waiting | State::CheckingUplink { .. } if is_standing_by => {
                self.follow(from, None, cx)
            }
            _ => {}
        }
    }

    /// A holder that is unhealthy lets go only when a healthy node wants the address. Some networks
    /// drop notices, so a standby that hears none says that with a ping reply, addressed to the
    /// VIP, which nobody has asked for.
    fn offer_to_take_over(&mut self, holder: Mac, cx: &mut Context) {
        let env = cx.net.env;
        let target = self.view.address().0;
        if self.view.plan.purpose.health_gated
            && self.view.has_recovered(env.now)
            && self.next_offer <= env.now
            && let Some(link) = self.link
            && let Some(source) = env.source(link, target)
        {
            self.next_offer = env.now + OFFER_EVERY;
            cx.net.send(Neighbour { link, mac: holder }, Body::EchoReply { source, target });
        }
    }

    /// A healthy node has offered to take the address over.
    pub fn handle_offer(&mut self, from: Mac, cx: &mut Context) {
        if self.active().is_some() && !self.view.healthy {
            self.yield_to(from, cx);
        }
    }

    fn handle_notice(&mut self, from: Neighbour, notice: Notice, cx: &mut Context) {
        match notice {
            Notice::Ask => {}
            Notice::Want(theirs) => self.handle_want(from, theirs, cx),
            // Only a static pod has the term 0.
            Notice::Have(Priority { term: 0, .. })
                if !self.view.plan.purpose.shared_with_static_pods =>
            {
                if let State::Probing(probe) = &mut self.state {
                    probe.note(from.mac, Evidence::StaticPod);
                }
            }
            Notice::Have(theirs) => {
                self.next_offer = cx.net.env.now + 2 * OFFER_EVERY;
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
            // kube-vip's next pod takes the addresses of one that has stopped, and never lets go.
            Notice::Leftover if self.active().is_some() && self.view.plan.has_predecessor => {
                self.history.is_clusters_own = false;
                self.yield_to(from.mac, cx);
            }
            Notice::Leftover => {
                self.while_active(cx, |active, view, net| {
                    active.meet_foreign_host(from.mac, Sign::Spoke, view, net)
                });
                self.handle_denial(from.mac, Evidence::Leftover, cx);
            }
            Notice::Gone { term, freed } => {
                self.see_term(SeenTerm { term, freed }, cx);
                if self.active().is_none() && !freed {
                    self.vacant_since.get_or_insert((cx.net.env.now, false));
                }
                match self.state {
                    State::Active(_) if !self.view.may_hold() => self.release(cx),
                    State::Active(_) => self.while_active(cx, Active::announce_again),
                    _ if !self.view.may_hold() => {
                        self.enter(State::Init, cx);
                    }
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
            State::Active(_) => {
                self.while_active(cx, |active, view, net| active.handle_denial(from, view, net))
            }
            State::Backup if Some(from) == self.last_holder => {
                self.silent_since = None;
                // The node that the holder has yielded to is probing already, and gets time to
                // finish.
                let delay = if self.view.is_named() {
                    Duration::ZERO
                } else {
                    self.view.plan.probe_interval() * 3
                };
                self.wait(delay, cx);
            }
            _ => {}
        }
    }

    /// Another node is probing for the address.
    fn handle_want(&mut self, from: Neighbour, theirs: Priority, cx: &mut Context) {
        let address = self.view.address();
        let ours = self.priority();
        let env = cx.net.env;
        self.see_term(SeenTerm { term: theirs.term, freed: false }, cx);
        self.history.rival_heard = Some(env.now);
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
            _ if on_wire && self.view.is_freed() => {
                cx.net.notify(from, address, self.view.gone());
                // If this node has only heard of that plan, a restore of etcd may have undone it
                // since.
                if self.view.is_stale() {
                    cx.net.out.push_back(Action::ExpectPlan(address));
                }
            }
            State::Probing(_) | State::CheckingUplink { .. }
                if theirs.outranks(from.mac, ours, env.mac(from.link)) =>
            {
                self.wait(self.view.plan.skew(), cx);
            }
            // The other node's probe may be the shorter one, and end before this node sends its
            // next.
            State::Probing(_) | State::CheckingUplink { .. } => {
                cx.net.notify(from, address, Notice::Want(ours))
            }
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
