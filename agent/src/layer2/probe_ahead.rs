//! Probes for the addresses that the next Services will get, so that the long wait of a first claim
//! is over before it begins.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::time::{Time, next_beat};
use holdfast_crds::Address;
use holdfast_crds::report::Spare;

use super::probe::SLOW_HOST;
use super::sender::Sender;
use crate::model::network::LinkId;

/// With the time that a host may take to answer, this is how long a new host can go unnoticed.
const BETWEEN_PROBES: Duration = Duration::from_millis(700);
/// As in a first claim, the first three probes follow each other quickly.
const FIRST_PROBES: u32 = 3;
const BETWEEN_FIRST_PROBES: Duration = Duration::from_millis(110);
/// A probe that is later than this has left a gap.
const LATE: Duration = Duration::from_millis(100);
/// An address that some host has spoken of is left alone for this long.
const AFTER_SIGN: Duration = Duration::from_secs(60);

/// No host has answered for an address on this link. That holds until `until`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clearance {
    pub link: LinkId,
    pub until: Time,
}

#[derive(Default)]
struct Watch {
    interface: Option<String>,
    link: Option<LinkId>,
    /// The probes in a row that nobody has answered, and when the first of them was sent.
    probes: u32,
    since: Time,
    due: Time,
}

#[derive(Default)]
pub struct ProbeAhead(BTreeMap<Address, Watch>);

impl ProbeAhead {
    pub fn set(&mut self, requests: Vec<Spare>, now: Time) {
        self.0.retain(|address, watch| {
            requests
                .iter()
                .any(|asked| asked.address == *address && asked.interface == watch.interface)
        });
        for Spare { address, interface } in requests {
            self.0.entry(address).or_insert(Watch { interface, due: now, ..Watch::default() });
        }
    }

    pub fn links(&self) -> impl Iterator<Item = LinkId> {
        self.0.values().filter_map(|watch| watch.link)
    }

    /// A link has changed, and answers may have been lost.
    pub fn begin_again(&mut self) {
        for watch in self.0.values_mut() {
            watch.probes = 0;
        }
    }

    /// Some host has the address, or wants it.
    pub fn note_sign(&mut self, address: Address, now: Time) {
        if let Some(watch) = self.0.get_mut(&address) {
            watch.probes = 0;
            watch.due = now + AFTER_SIGN;
        }
    }

    /// The address has a plan now, and is not probed for any longer.
    pub fn take(&mut self, address: Address, now: Time) -> Option<Clearance> {
        let watch = self.0.remove(&address)?;
        let is_clear = watch.probes >= FIRST_PROBES && now >= watch.since + SLOW_HOST;
        if is_clear { Some(Clearance { link: watch.link?, until: watch.due + LATE }) } else { None }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.0.values().map(|watch| watch.due).min()
    }

    pub fn handle_timeout(&mut self, net: &mut Sender) {
        let env = net.env;
        let now = net.env.now;
        for (&address, watch) in self.0.iter_mut().filter(|(_, watch)| watch.due <= now) {
            let link = env
                .network
                .serving_link(address, watch.interface.as_deref())
                .filter(|link| env.has_carrier(*link));
            // The sockets of a link open after its first use, so that probe does not count.
            let is_unbroken =
                std::mem::replace(&mut watch.link, link) == link && now <= watch.due + LATE;
            let is_sent = link.is_some_and(|link| {
                !net.is_limited(link, address) && net.probe(link, address).is_ok()
            });
            watch.probes = if is_sent && is_unbroken { watch.probes.saturating_add(1) } else { 0 };
            if watch.probes == 1 {
                watch.since = now;
            }
            let is_starting = is_sent && watch.probes < FIRST_PROBES;
            watch.due = if is_starting {
                now + BETWEEN_FIRST_PROBES
            } else {
                next_beat(now, BETWEEN_PROBES)
            };
        }
    }
}
