//! When to tell hosts and routers that this node has an address.
//!
//! A router may miss any number of frames, ignore gratuitous ARP, or heed only one of its two forms,
//! and then keep the old MAC for hours. So a claim is announced for minutes, in both forms, and each
//! router is also sent an ordinary request from the address.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use super::sender::{Neighbour, Sender};
use super::view::PlanView;
use crate::model::frame::{Body, Notice, Priority};
use crate::model::network::LinkId;

/// The pauses between the first announcements after a claim, which the other agents get too.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(150), Duration::from_millis(450), Duration::from_millis(1400)];
/// In a large takeover there is one repeat, because a switch's storm control would drop more than
/// the others could make up for.
const SPARING_PAUSES: [Duration; 1] = [Duration::from_millis(600)];
/// Reminders follow those. The pause before each is twice the last, for about eight minutes in all.
const FIRST_REMINDER: Duration = Duration::from_secs(2);
const LAST_REMINDER: Duration = Duration::from_secs(256);
/// After a large takeover, the reminders before this one go only to the routers.
const FIRST_SPARING_BROADCAST: Duration = Duration::from_secs(16);

#[derive(Clone, Copy)]
enum Step {
    /// One of the first announcements, with the number that came before it.
    Early(usize),
    /// A reminder, with the pause that came before it.
    Reminder(Duration),
}

pub struct Announcer {
    is_sparing: bool,
    next: Option<(Time, Step)>,
    /// When to try again to tell the routers, after the limit on ARP has had no room for that.
    tell_routers: Option<Time>,
}

impl Announcer {
    pub fn new(is_sparing: bool) -> Self {
        Self { is_sparing, next: None, tell_routers: None }
    }

    /// Begins the announcements after a claim, unless some are planned already.
    pub fn begin(&mut self, now: Time) {
        self.next.get_or_insert((now, Step::Early(0)));
    }

    /// Begins them again, for an address that the neighbours may have been told is elsewhere.
    pub fn repeat(&mut self, at: Time) {
        self.is_sparing = false;
        self.next = Some((at, Step::Early(1)));
    }

    /// Begins the reminders again, for a router that may have missed them. All of the node's
    /// addresses do that at once, so they are sparing.
    pub fn remind(&mut self, at: Time) {
        if !matches!(self.next, Some((_, Step::Early(_)))) {
            self.is_sparing = true;
            self.next = Some((at, Step::Reminder(FIRST_REMINDER / 2)));
        }
    }

    pub fn due(&self) -> Option<Time> {
        self.next.map(|(at, _)| at).into_iter().chain(self.tell_routers).min()
    }

    /// Sends what is due, and returns whether the other agents have been told. A reminder is left
    /// out while the address `is_contested`, because the defence has its own pace.
    pub fn send_if_due(
        &mut self,
        link: LinkId,
        view: &PlanView,
        ours: Priority,
        is_contested: bool,
        net: &mut Sender,
    ) -> bool {
        let address = view.address();
        let now = net.env.now;
        let due = self.next.take_if(|(at, _)| *at <= now).map(|(_, step)| step);
        match due {
            Some(Step::Early(sent)) => self.announce(link, view, ours, sent, net),
            Some(Step::Reminder(pause)) => {
                if !is_contested {
                    self.send_reminder(link, address, pause, net);
                }
                self.plan_reminder(2 * pause, net);
            }
            None => {}
        }
        if self.tell_routers.take_if(|at| *at <= now).is_some()
            && view.plan.drill.as_ref().is_none_or(|drill| !drill.gratuitous_only)
            && let Err(room) = tell_routers(link, address, net)
        {
            self.tell_routers = Some(room + FIRST_REMINDER.mul_f32(net.random.f32()));
        }
        matches!(due, Some(Step::Early(_)))
    }

    fn announce(
        &mut self,
        link: LinkId,
        view: &PlanView,
        ours: Priority,
        sent: usize,
        net: &mut Sender,
    ) {
        let address = view.address();
        let now = net.env.now;
        let all = Neighbour::broadcast(link);
        if let Err(room) = net.try_send(all, Body::Announce { target: address.0 }) {
            self.next = Some((room, Step::Early(sent)));
            return;
        }
        // A node outside the plan learns as much from the announcement itself.
        let agents =
            if self.is_sparing { view.rivals(net.env) } else { vec![Some(Mac::BROADCAST)] };
        for mac in agents.into_iter().flatten() {
            net.notify(Neighbour { link, mac }, address, Notice::Have(ours));
        }
        // Under a limit on ARP, other addresses need the room more than this one needs repeats.
        let is_limited = net.is_limited(link, address);
        if !self.is_sparing && !is_limited && sent <= 1 {
            announce_by_reply(link, address, net);
        }
        if !self.is_sparing || sent > 0 || is_limited {
            self.tell_routers = Some(now);
        }
        let pauses = if self.is_sparing { &SPARING_PAUSES[..] } else { &PAUSES[..] };
        match pauses.get(sent).filter(|_| !is_limited) {
            Some(pause) => self.next = Some((now + *pause, Step::Early(sent + 1))),
            None => self.plan_reminder(FIRST_REMINDER, net),
        }
    }

    fn send_reminder(&mut self, link: LinkId, address: Address, pause: Duration, net: &mut Sender) {
        if let Err(room) = tell_routers(link, address, net) {
            self.tell_routers.get_or_insert(room);
        }
        let knows_router = routers(link, address, net).next().is_some();
        if !self.is_sparing || pause >= FIRST_SPARING_BROADCAST || !knows_router {
            // Another reminder follows one for which the limit has no room.
            let _ =
                net.send_spare(Neighbour::broadcast(link), Body::Announce { target: address.0 });
            announce_by_reply(link, address, net);
        }
    }

    /// The pause varies, so that the reminders of many addresses drift apart.
    fn plan_reminder(&mut self, pause: Duration, net: &mut Sender) {
        let at = net.env.now + pause.mul_f32(0.8 + net.random.f32() / 5.0);
        self.next = (pause <= LAST_REMINDER).then_some((at, Step::Reminder(pause)));
    }
}

/// IPv6 has only one form of announcement.
fn announce_by_reply(link: LinkId, Address(target): Address, net: &mut Sender) {
    if target.is_ipv4() {
        let _ = net.send_spare(Neighbour::broadcast(link), Body::AnnounceByReply { target });
    }
}

/// The link's routers of the address's family, whose MACs are known.
fn routers(
    link: LinkId,
    address: Address,
    net: &Sender,
) -> impl Iterator<Item = (std::net::IpAddr, Mac)> {
    let known = net
        .routers
        .iter()
        .filter(move |((on, ip), _)| *on == link && ip.is_ipv4() == address.0.is_ipv4());
    known.map(|((_, ip), mac)| (*ip, *mac))
}

/// A router that answers a request must learn its sender's MAC (RFC 826, and RFC 4861, 7.2.3).
fn tell_routers(link: LinkId, address: Address, net: &mut Sender) -> Result<(), Time> {
    for (target, mac) in routers(link, address, net).collect::<Vec<_>>() {
        net.send_spare(Neighbour { link, mac }, Body::Solicit { target, asker: Some(address.0) })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::layer2::fixture::{Bench, FOREIGN_HOST, LINK};
    use crate::model::action::Action;
    use crate::model::fixture::spec;
    use crate::model::plan::Plan;

    /// When a claim's announcements as requests, as replies and to the router are sent, in seconds.
    fn series(is_sparing: bool, limit: Option<usize>, is_contested: bool) -> [Vec<f64>; 3] {
        let mut bench = Bench::new();
        let view = PlanView::new(Plan::of(&spec(json!({})), "n1"));
        bench.routers.insert((LINK, "192.0.2.254".parse().unwrap()), FOREIGN_HOST);
        bench.limiters.entry(LINK).or_default().set(view.address(), limit);
        let mut announcer = Announcer::new(is_sparing);
        announcer.begin(Time::ZERO);
        let mut sent = <[Vec<f64>; 3]>::default();
        while let Some(now) = announcer.due() {
            bench.env.now = now;
            announcer.send_if_due(LINK, &view, view.priority(), is_contested, &mut bench.sender());
            for action in bench.take_actions() {
                let Action::Send(_, frame) = action else { continue };
                let form = match frame.body {
                    Body::Announce { .. } => 0,
                    Body::AnnounceByReply { .. } => 1,
                    Body::Solicit { asker, .. } if asker == Some(view.address().0) => 2,
                    _ => continue,
                };
                sent[form].push(now.as_secs_f64());
            }
        }
        sent
    }

    #[test]
    fn a_claim_is_announced_in_every_form_at_once_and_then_ever_more_rarely_for_minutes() {
        for times in series(false, None, false) {
            assert_eq!(times[0], 0.0);
            assert!((400.0..520.0).contains(times.last().unwrap()), "{times:?}");
            assert!(times.len() <= 12, "{times:?}");
            assert!(times.windows(2).all(|pair| pair[1] <= 2.5 * pair[0] + 4.0), "{times:?}");
        }
    }

    #[test]
    fn a_large_takeover_broadcasts_twice_at_first_and_reminds_the_router_meanwhile() {
        let early = |times: Vec<f64>| times.into_iter().filter(|at| *at < 15.0).count();
        assert_eq!(series(true, None, false).map(early), [2, 0, 4]);
    }

    #[test]
    fn the_least_limit_on_arp_is_kept_and_the_router_is_still_told() {
        let sent = series(false, Some(3), false);
        assert!(sent[2][0] < 3.1, "{sent:?}");
        let mut all = sent.concat();
        all.sort_by(f64::total_cmp);
        assert!(all.windows(3).all(|three| three[2] - three[0] >= 1.0), "{all:?}");
    }

    #[test]
    fn no_reminder_is_sent_while_another_host_has_the_address() {
        assert!(series(false, None, true).concat().iter().all(|at| *at <= 2.0));
    }
}
