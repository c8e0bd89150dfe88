//! When to send gratuitous ARP or an unsolicited neighbour advertisement for an address.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Mac;

use super::sender::{Neighbour, Sender};
use super::view::PlanView;
use crate::model::frame::{Body, Notice, Priority};
use crate::model::network::LinkId;

/// The pauses between the announcements after a claim. Announcements are repeated because any one
/// can be lost.
const PAUSES: [Duration; 3] =
    [Duration::from_millis(150), Duration::from_millis(450), Duration::from_millis(1400)];
/// In a large takeover there is one repeat, because a switch's storm control would drop more than
/// the others could make up for.
const SPARING_PAUSES: [Duration; 1] = [Duration::from_millis(600)];

pub struct Announcer {
    is_sparing: bool,
    /// When the next announcement is due, and which of the pauses follows it.
    next: Option<(Time, usize)>,
}

impl Announcer {
    pub fn new(is_sparing: bool) -> Self {
        Self { is_sparing, next: None }
    }

    /// Begins the announcements after a claim, unless some are planned already.
    pub fn begin(&mut self, now: Time) {
        self.next.get_or_insert((now, 0));
    }

    /// Plans a shorter series, for an address that the neighbours may have been told is elsewhere.
    pub fn repeat(&mut self, at: Time) {
        self.is_sparing = false;
        self.next = Some((at, 1));
    }

    pub fn due(&self) -> Option<Time> {
        self.next.map(|(at, _)| at)
    }

    /// Announces the address to hosts and to the other agents, if that is due. Returns whether it
    /// was.
    pub fn send_if_due(
        &mut self,
        link: LinkId,
        view: &PlanView,
        ours: Priority,
        net: &mut Sender,
    ) -> bool {
        let address = view.address();
        let now = net.env.now;
        let Some((_, sent)) = self.next.filter(|(at, _)| *at <= now) else { return false };
        let announcement = Body::Announce { target: address.0 };
        if let Err(room) = net.try_send(Neighbour::broadcast(link), announcement) {
            self.next = Some((room, sent));
            return true;
        }
        // A node outside the plan learns as much from the announcement itself.
        let agents =
            if self.is_sparing { view.rivals(net.env) } else { vec![Some(Mac::BROADCAST)] };
        for mac in agents.into_iter().flatten() {
            net.notify(Neighbour { link, mac }, address, Notice::Have(ours));
        }
        let pauses = if self.is_sparing { &SPARING_PAUSES[..] } else { &PAUSES[..] };
        // Under a limit on ARP, other addresses need the room more than this one needs repeats.
        let pause = if net.is_limited(link, address) { None } else { pauses.get(sent) };
        self.next = pause.map(|pause| (now + *pause, sent + 1));
        true
    }
}
