//! One BGP session, from when its connection is open.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Family;
use holdfast_crds::bgp::Community;
use ipnet::IpNet;
use netgauze_bgp_pkt::BgpMessage;
use netgauze_bgp_pkt::notification::BgpNotificationMessage::{self as Notification};
use netgauze_bgp_pkt::notification::{
    CeaseError, FiniteStateMachineError, HoldTimerExpiredError, MessageHeaderError,
    OpenMessageError,
};
use netgauze_parse_utils::WritablePdu;

use super::message::{self, Offer};
use super::table::{Path, Table};
use crate::model::router::Peer;

const HEADER: usize = 19;
const LONGEST_MESSAGE: usize = 4096;
/// An UPDATE needs no more than this beside its communities and prefixes.
const OTHER_ATTRIBUTES: usize = 128;
const AWAIT_OPEN: Duration = Duration::from_secs(10);

// The types of messages, from RFC 4271 and RFC 2918.
const OPEN: u8 = 1;
const UPDATE: u8 = 2;
const NOTIFICATION: u8 = 3;
const KEEPALIVE: u8 = 4;
const ROUTE_REFRESH: u8 = 5;

pub struct Session {
    peer: Peer,
    local: IpAddr,
    /// What the router has said in its OPEN.
    offer: Option<Offer>,
    pub established: bool,
    hold_time: Duration,
    last_received: Time,
    last_keepalive: Time,
    inbox: Vec<u8>,
    /// What is to be written to the connection.
    pub outbox: Vec<u8>,
    /// The next hop and path that the router has for each prefix. The value is `None` if the route
    /// must be sent again.
    sent: BTreeMap<IpNet, Option<Arc<(IpAddr, Path)>>>,
    /// The router's routes may differ from the table.
    pub outdated: bool,
    /// The End-of-RIB markers have been sent (RFC 4724).
    ended_rib: bool,
    /// The families whose routes the session can carry.
    pub families: Vec<Family>,
    /// Why a family's routes cannot be announced.
    pub obstacle: Option<String>,
}

/// How many prefixes fit one UPDATE beside the path's attributes.
fn prefixes_per_update(family: Family, path: Option<&Path>) -> usize {
    let communities = path.into_iter().flat_map(|path| &path.communities);
    let size =
        |community: &Community| if matches!(community, Community::Large(_)) { 12 } else { 4 };
    let taken = OTHER_ATTRIBUTES + communities.map(size).sum::<usize>();
    LONGEST_MESSAGE.saturating_sub(taken) / (1 + usize::from(family.bits()) / 8)
}

impl Session {
    pub fn new(peer: Peer, local: IpAddr, table: &Table, restarted: bool, now: Time) -> Self {
        let id = match peer.spec.router_id.map(|id| id.0) {
            Some(IpAddr::V4(id)) => id,
            _ => table.router_id(local),
        };
        let open = message::open(&peer, id, restarted);
        let mut session = Self {
            peer,
            local,
            offer: None,
            established: false,
            hold_time: AWAIT_OPEN,
            last_received: now,
            last_keepalive: now,
            inbox: Vec::new(),
            outbox: Vec::new(),
            sent: BTreeMap::new(),
            outdated: true,
            ended_rib: false,
            obstacle: None,
            families: Vec::new(),
        };
        session.send(open);
        session
    }

    fn send(&mut self, message: BgpMessage) {
        let start = self.outbox.len();
        if let Err(error) = message.write(&mut self.outbox) {
            self.outbox.truncate(start);
            self.obstacle = Some(format!("a message cannot be encoded: {error:?}"));
        }
    }

    fn fail(&mut self, notification: Notification, why: String) -> Result<(), String> {
        self.send(BgpMessage::Notification(notification));
        Err(why)
    }

    /// Has the router drop our routes at once, whatever was agreed about restarts.
    pub fn cease(&mut self) {
        self.send(BgpMessage::Notification(Notification::CeaseError(
            CeaseError::OtherConfigurationChange { value: [].into() },
        )));
    }

    /// After an error the session is over, once its outbox has been written.
    pub fn receive(&mut self, bytes: &[u8], now: Time) -> Result<(), String> {
        let mut inbox = std::mem::take(&mut self.inbox);
        inbox.extend(bytes);
        let mut rest = inbox.as_slice();
        while let Some(header) = rest.first_chunk::<HEADER>() {
            let length = usize::from(u16::from_be_bytes([header[16], header[17]]));
            let value = header[16..18].into();
            if header[..16] != [0xff; 16] {
                let error = MessageHeaderError::ConnectionNotSynchronized { value: [].into() };
                return self.fail(
                    Notification::MessageHeaderError(error),
                    "what the router sent is not BGP: check address and port".into(),
                );
            }
            if !(HEADER..=LONGEST_MESSAGE).contains(&length) {
                let why = format!(
                    "the router sent a message of {length} bytes, where {HEADER} to {LONGEST_MESSAGE} are allowed"
                );
                return self.fail(
                    Notification::MessageHeaderError(MessageHeaderError::BadMessageLength {
                        value,
                    }),
                    why,
                );
            }
            let Some((message, after)) = rest.split_at_checked(length) else { break };
            rest = after;
            self.last_received = now;
            self.handle(message)?;
        }
        self.inbox = rest.into();
        Ok(())
    }

    fn handle(&mut self, message: &[u8]) -> Result<(), String> {
        match (message[HEADER - 1], &message[HEADER..], self.offer) {
            (OPEN, _, None) => return self.accept(message),
            // An UPDATE is not even parsed, so a full table costs no memory.
            (UPDATE, ..) if self.established => {}
            (NOTIFICATION, &[code, subcode, ..], _) => return Err(message::explain(code, subcode)),
            (KEEPALIVE, [], Some(_)) => self.established = true,
            (ROUTE_REFRESH, ..) if self.established => {
                for path in self.sent.values_mut() {
                    *path = None;
                }
                self.outdated = true;
            }
            (kind, ..) => {
                let error = FiniteStateMachineError::Unspecific { value: [].into() };
                return self.fail(
                    Notification::FiniteStateMachineError(error),
                    format!(
                        "the router sent a message of type {kind} that is malformed or out of turn"
                    ),
                );
            }
        }
        Ok(())
    }

    fn accept(&mut self, open: &[u8]) -> Result<(), String> {
        let value = [].into();
        let (error, why) = match message::read_open(open) {
            Err(error) => (
                OpenMessageError::Unspecific { value },
                format!("the router's OPEN is malformed: {error:.200}"),
            ),
            Ok(offer) if let Some(why) = self.peer.objection_to(offer.asn) => {
                (OpenMessageError::BadPeerAs { value }, why)
            }
            Ok(Offer { hold_time: 1 | 2, .. }) => (
                OpenMessageError::UnacceptableHoldTime { value },
                "the router's hold time is under 3 s: raise it".into(),
            ),
            Ok(offer) => {
                self.offer = Some(offer);
                self.hold_time =
                    self.peer.hold_time().min(Duration::from_secs(offer.hold_time.into()));
                self.send(BgpMessage::KeepAlive);
                return Ok(());
            }
        };
        self.fail(Notification::OpenMessageError(error), why)
    }

    /// There is no deadline if the router has asked for no keepalives.
    pub fn poll_timeout(&self) -> Option<Time> {
        if self.hold_time.is_zero() {
            return None;
        }
        let keepalive = self.offer.map(|_| self.last_keepalive + self.hold_time / 3);
        keepalive.into_iter().chain([self.last_received + self.hold_time]).min()
    }

    pub fn handle_timeout(&mut self, now: Time) -> Result<(), String> {
        if self.poll_timeout().is_none_or(|deadline| now < deadline) {
            return Ok(());
        }
        if now >= self.last_received + self.hold_time {
            let error = HoldTimerExpiredError::Unspecific { sub_code: 0, value: [].into() };
            return self.fail(
                Notification::HoldTimerExpiredError(error),
                format!("the router was silent for {:?}", self.hold_time),
            );
        }
        self.last_keepalive = now;
        if self.outbox.is_empty() {
            self.send(BgpMessage::KeepAlive);
        }
        Ok(())
    }

    fn next_hop(&self, family: Family, offer: Offer, table: &Table) -> Result<IpAddr, String> {
        if !offer.families[family as usize] {
            return Err(format!(
                "the router takes no {family} routes on this session: enable the family there, or name other peers in the pool"
            ));
        }
        let extended = Some(self.local)
            .filter(|local| local.is_ipv6() && (offer.extended_next_hop || family == Family::IPv6));
        table.address_beside(self.local, family).or(extended).ok_or(format!(
            "this node has no {family} address beside {} to be the next hop: add one",
            self.local
        ))
    }

    /// The path that the router has been sent for a prefix.
    pub fn sent_path(&self, prefix: IpNet) -> Option<&Path> {
        Some(&self.sent.get(&prefix)?.as_ref()?.1)
    }

    /// Sends the difference between the table and what the router has. The session waits for an
    /// empty outbox, so that a router that does not read costs one table at most.
    pub fn announce(&mut self, table: &Table) {
        let Some(offer) = self.offer else { return };
        if !self.established || !self.outdated || !self.outbox.is_empty() {
            return;
        }
        let hops = Family::ALL.map(|family| self.next_hop(family, offer, table));
        let mut wanted = BTreeMap::new();
        self.outdated = false;
        self.obstacle = None;
        self.families =
            Family::ALL.into_iter().filter(|family| hops[*family as usize].is_ok()).collect();
        for (path, prefixes) in table.routes_for(&self.peer.name) {
            let routes = hops.clone().map(|hop| hop.map(|hop| Arc::new((hop, path.clone()))));
            for prefix in prefixes {
                match &routes[Family::of(prefix.addr()) as usize] {
                    Ok(route) => {
                        let known = wanted.entry(*prefix).or_insert_with(|| Some(route.clone()));
                        if let Some(known) =
                            known.as_mut().filter(|known| !Arc::ptr_eq(known, route))
                        {
                            *known = Arc::new((known.0, known.1.joined_with(&path)));
                        }
                    }
                    Err(obstacle) => {
                        self.obstacle.get_or_insert_with(|| obstacle.clone());
                    }
                }
            }
        }
        wanted.retain(|prefix, route| {
            let path = route.as_deref().map(|(_, path)| path);
            let fits = prefixes_per_update(Family::of(prefix.addr()), path) > 0;
            if !fits {
                self.obstacle = Some(format!(
                    "the communities of {prefix} do not fit a message: remove some from the pools that share that prefix"
                ));
            }
            fits
        });
        let mut changes = BTreeMap::<_, Vec<_>>::new();
        let gone = self
            .sent
            .keys()
            .filter(|prefix| !wanted.contains_key(*prefix))
            .map(|prefix| (prefix, &None));
        for (prefix, route) in gone
            .chain(wanted.iter().filter(|(prefix, route)| self.sent.get(*prefix) != Some(*route)))
        {
            // A covering prefix is announced before a narrower one is withdrawn.
            changes
                .entry((route.is_none(), Family::of(prefix.addr()), route.clone()))
                .or_default()
                .push(*prefix);
        }
        for ((_, family, route), prefixes) in changes {
            let room = prefixes_per_update(family, route.as_deref().map(|(_, path)| path));
            for prefixes in prefixes.chunks(room) {
                self.send(match route.as_deref() {
                    Some((hop, path)) => {
                        message::announcement(&self.peer, offer, path, *hop, prefixes)
                    }
                    None => message::withdrawal(family, prefixes),
                });
            }
        }
        self.sent = wanted;
        if !std::mem::replace(&mut self.ended_rib, true) {
            for family in Family::ALL.into_iter().filter(|family| offer.families[*family as usize])
            {
                self.send(message::withdrawal(family, &[]));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::BgpPeerSpec;
    use holdfast_crds::bgp::Advertisement;
    use proptest::prelude::*;

    use super::*;
    use crate::model::router::Announcement;

    /// A session of this AS with a router of the other.
    fn session(asn: u32, other: u32, local: &str) -> Session {
        let peer = Peer {
            name: "r".into(),
            spec: BgpPeerSpec::new(local.parse().unwrap(), other, asn),
            password: None,
        };
        Session::new(peer, local.parse().unwrap(), &Table::default(), true, Time::ZERO)
    }

    fn established(local: &str) -> Session {
        let mut ours = session(70_000, 1, local);
        let mut theirs = session(1, 70_000, local);
        theirs.receive(&std::mem::take(&mut ours.outbox), Time::ZERO).unwrap();
        ours.receive(&theirs.outbox, Time::ZERO).unwrap();
        ours.outbox.clear();
        assert!(ours.established);
        ours
    }

    #[test]
    fn the_largest_updates_fit_a_message_and_a_second_pass_sends_nothing() {
        let advertisement = Advertisement {
            communities: (0..64).map(|number| format!("1:2:{number}")).collect(),
            ..Advertisement::default()
        };
        for (local, family, first) in [
            ("192.0.2.1", Family::IPv4, 0xc612_0000_u128),
            ("2001:db8::1", Family::IPv6, 0x2001 << 112),
        ] {
            let address =
                |number: u128| holdfast_crds::Address::from_number(family, first + number);
            let all = (0..2000).map(|number| Announcement {
                address: address(number),
                advertisement: &advertisement,
                rank: Some(2),
                term: 1,
            });
            let table = Table::new(all, Vec::new());
            let mut ours = established(local);
            ours.announce(&table);
            assert!(ours.outbox.len() > 2000 * 5 && ours.obstacle.is_none());
            established(local).receive(&std::mem::take(&mut ours.outbox), Time::ZERO).unwrap();
            ours.outdated = true;
            ours.announce(&table);
            assert!(ours.outbox.is_empty());
        }
    }

    #[test]
    fn keepalives_are_sent_and_a_silent_router_is_given_up() {
        let mut ours = established("192.0.2.1");
        assert_eq!(
            (ours.handle_timeout(Duration::from_secs(30)), ours.outbox.len()),
            (Ok(()), HEADER)
        );
        assert_eq!(
            ours.handle_timeout(Duration::from_secs(90)),
            Err("the router was silent for 90s".into())
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]
        #[test]
        fn damaged_input_is_refused_or_leaves_less_than_a_message_behind(
            damage in prop::collection::vec((16..90_usize, any::<u8>()), 1..5),
            tail in prop::collection::vec(any::<u8>(), 0..40),
            piece in 1..60_usize,
        ) {
            let mut bytes = [session(1, 70_000, "2001:db8::2").outbox, vec![0xff; 16], tail].concat();
            for (at, byte) in damage {
                if let Some(old) = bytes.get_mut(at) {
                    *old = byte;
                }
            }
            let mut ours = session(70_000, 1, "2001:db8::1");
            match bytes.chunks(piece).try_for_each(|piece| ours.receive(piece, Time::ZERO)) {
                Ok(()) => prop_assert!(ours.inbox.len() < LONGEST_MESSAGE),
                Err(why) => prop_assert!(why.contains("router")),
            }
        }
    }
}
