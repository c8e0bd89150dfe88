//! Sending frames, within the limit on ARP.

use std::collections::BTreeMap;
use std::net::IpAddr;

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Mac};

use super::rate_limit::{ArpRateLimiter, Share};
use crate::model::action::{Action, Outbox};
use crate::model::env::Env;
use crate::model::frame::{Body, Frame, Notice};
use crate::model::network::LinkId;

/// A MAC on one of this node's links.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour {
    pub link: LinkId,
    pub mac: Mac,
}

impl Neighbour {
    pub fn broadcast(link: LinkId) -> Self {
        Self { link, mac: Mac::BROADCAST }
    }
}

pub struct Sender<'a> {
    pub env: &'a Env,
    pub out: &'a mut Outbox,
    pub limiters: &'a mut BTreeMap<LinkId, ArpRateLimiter>,
    /// The MAC of each router that has answered on a link.
    pub routers: &'a mut BTreeMap<(LinkId, IpAddr), Mac>,
    pub random: &'a mut fastrand::Rng,
}

impl Sender<'_> {
    /// Fails with the time at which the limit on ARP has room again.
    pub fn try_send(&mut self, to: Neighbour, body: Body) -> Result<(), Time> {
        let is_answer = matches!(body, Body::Answer { .. } | Body::AnswerFor { .. });
        self.send_within(if is_answer { Share::Answer } else { Share::Claim }, to, body)
    }

    /// The same for a frame that can wait until no claim needs the room.
    pub fn send_spare(&mut self, to: Neighbour, body: Body) -> Result<(), Time> {
        self.send_within(Share::Spare, to, body)
    }

    fn send_within(&mut self, share: Share, to: Neighbour, body: Body) -> Result<(), Time> {
        if !self.env.has_carrier(to.link) {
            return Ok(());
        }
        if body.is_arp()
            && let Some(limiter) = self.limiters.get_mut(&to.link)
        {
            limiter.take(self.env.now, share)?;
        }
        self.out.push_back(Action::Send(
            to.link,
            Frame { from: self.env.mac(to.link), to: to.mac, body },
        ));
        Ok(())
    }

    /// Sends a frame that is repeated anyway, or that the limit does not apply to.
    pub fn send(&mut self, to: Neighbour, body: Body) {
        let _ = self.try_send(to, body);
    }

    pub fn notify(&mut self, to: Neighbour, address: Address, notice: Notice) {
        self.send(to, Body::Notice(address, notice));
    }

    pub fn ping(&mut self, to: Neighbour, target: IpAddr) {
        if let Some(source) = self.env.source(to.link, target) {
            self.send(to, Body::Echo { source, target });
        }
    }

    /// Sends an ARP request or a neighbour solicitation from this node's own address.
    pub fn solicit(&mut self, to: Neighbour, target: IpAddr) -> Result<(), Time> {
        self.try_send(to, Body::Solicit { target, asker: self.env.source(to.link, target) })
    }

    /// Asks all hosts for the address. IPv4 is probed from 0.0.0.0, which updates no cache (RFC
    /// 5227). IPv6 is solicited from this node's own address, because `::` would fail another
    /// host's duplicate address detection (RFC 4862).
    pub fn probe(&mut self, link: LinkId, Address(target): Address) -> Result<(), Time> {
        let asker = self.env.source(link, target).filter(|source| source.is_ipv6());
        self.try_send(Neighbour::broadcast(link), Body::Solicit { target, asker })
    }

    /// Whether a pool limits the ARP packets for this address.
    pub fn is_limited(&self, link: LinkId, address: Address) -> bool {
        address.0.is_ipv4() && self.limiters.get(&link).is_some_and(ArpRateLimiter::is_limited)
    }
}
