//! What all addresses share: the links, the other nodes, the timers and the output.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::time::Duration;

use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::{Time, Timers};
use holdfast_crds::{Address, Link, Mac};

use super::fellows::Fellows;
use super::pace::Pace;
use super::watch::WatchKey;
use super::{Action, LinkId};
use crate::frame::{Body, Frame, Notice};

/// A MAC on one of our links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Peer {
    pub link: LinkId,
    pub mac: Mac,
}

impl Peer {
    pub fn everyone(link: LinkId) -> Self {
        Self { link, mac: Mac::BROADCAST }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    Watch(WatchKey),
    Witness(LinkId),
    Seat(Address),
    /// The same for an address that goes first. In a large takeover it does not wait behind Services' timers.
    UrgentSeat(Address),
    Sentry(super::routed::SentryKey),
    Peerings,
    Renew,
}

impl Timer {
    pub fn urgent() -> RangeInclusive<Self> {
        Self::UrgentSeat(Address(Ipv4Addr::UNSPECIFIED.into()))
            ..=Self::UrgentSeat(Address(Ipv6Addr::from_bits(u128::MAX).into()))
    }
}

pub struct World {
    pub now: Time,
    pub safeguards: Safeguards,
    pub random: fastrand::Rng,
    pub links: BTreeMap<LinkId, Link>,
    /// This node's addresses that Holdfast did not add.
    pub foreign: BTreeSet<IpAddr>,
    pub paces: BTreeMap<LinkId, Pace>,
    pub fellows: Fellows,
    pub timers: Timers<Timer>,
    pub out: VecDeque<Action>,
}

impl World {
    pub fn after(&mut self, timer: Timer, delay: Duration) {
        self.timers.set(timer, self.now + delay);
    }

    pub fn has_carrier(&self, link: LinkId) -> bool {
        self.links.get(&link).is_some_and(|link| link.carrier)
    }

    pub fn mac(&self, link: LinkId) -> Mac {
        self.links.get(&link).map(|link| link.mac).unwrap_or_default()
    }

    pub fn link_name(&self, link: LinkId) -> &str {
        self.links.get(&link).map_or("", |link| &link.name)
    }

    /// Fails with the time at which the ARP limit has room again.
    pub fn try_send(&mut self, to: Peer, body: Body) -> Result<(), Time> {
        if !self.has_carrier(to.link) {
            return Ok(());
        }
        if body.is_arp()
            && let Some(pace) = self.paces.get_mut(&to.link)
        {
            pace.take(self.now, matches!(body, Body::Answer { .. }))?;
        }
        self.out.push_back(Action::Send(to.link, Frame { from: self.mac(to.link), to: to.mac, body }));
        Ok(())
    }

    /// For frames that are repeated anyway, or that no limit applies to.
    pub fn send(&mut self, to: Peer, body: Body) {
        let _ = self.try_send(to, body);
    }

    pub fn tell(&mut self, to: Peer, address: Address, notice: Notice) {
        self.send(to, Body::Notice(address, notice));
    }

    pub fn source(&self, link: LinkId, target: IpAddr) -> Option<IpAddr> {
        self.links.get(&link)?.own_address(target)
    }

    pub fn echo(&mut self, to: Peer, target: IpAddr) {
        if let Some(source) = self.source(to.link, target) {
            self.send(to, Body::Echo { source, target });
        }
    }

    pub fn solicit(&mut self, to: Peer, target: IpAddr) -> Result<(), Time> {
        self.try_send(to, Body::Solicit { target, asker: self.source(to.link, target) })
    }
}
