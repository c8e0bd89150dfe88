//! Everything about one router: when to dial it, its BGP session, and what BFD means for that
//! session.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::BgpPeerSpec;
use holdfast_crds::bgp::Peering;

use super::bfd::{Bfd, Packet};
use super::session::Session;
use super::table::Table;
use crate::model::router::Peer;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The time between closing the BGP connection and ending BFD. FRR 8 drops the routes if it sees
/// the two in the other order.
const BEFORE_BFD_ENDS: Duration = Duration::from_millis(250);
/// A session that has lasted this long is not flapping, so the pause after it is short again.
const STABLE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq)]
pub enum Command {
    /// Open the sockets for BFD with this router, in place of any others. Report a failure to
    /// [`PeerState::bfd_failed`].
    OpenBfd(IpAddr),
    SendBfd(Packet),
    /// Connect, and tell [`PeerState::connected`] or [`PeerState::fail`].
    Dial,
    /// Write these last bytes, and close the connection or give up dialling.
    Close(Vec<u8>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// The peer is gone or has been edited, so the router must drop the routes.
    Cease,
    /// This process is ending, and a router with graceful restart keeps the routes for the next
    /// one.
    Restart,
}

enum State {
    Idle { retry_at: Time },
    Dialling,
    Connected { session: Box<Session>, since: Time },
    Ending { bfd_ends: Time },
}

pub struct PeerState {
    peer: Peer,
    state: State,
    /// The BFD session, with its router's address.
    bfd: Option<(IpAddr, Bfd)>,
    /// The pause that came before the last dialling.
    pause: Duration,
    /// This process has had no session with the router yet, so its OPEN says that it has restarted.
    restarted: bool,
    last_error: String,
    random: fastrand::Rng,
    commands: VecDeque<Command>,
}

impl PeerState {
    pub fn new(peer: Peer, seed: u64) -> Self {
        Self {
            peer,
            state: State::Idle { retry_at: Time::ZERO },
            bfd: None,
            pause: FIRST_PAUSE,
            restarted: true,
            last_error: String::new(),
            random: fastrand::Rng::with_seed(seed),
            commands: VecDeque::new(),
        }
    }

    /// The caller writes this session's outbox to the connection, before and after it polls.
    pub fn session(&mut self) -> Option<&mut Session> {
        if let State::Connected { session, .. } = &mut self.state { Some(session) } else { None }
    }

    fn start_bfd(&mut self, router: IpAddr) {
        if let Some(settings) = self.peer.spec.bfd
            && self.bfd.as_ref().is_none_or(|(old, _)| *old != router)
        {
            self.bfd = Some((router, Bfd::new(settings, self.random.u64(..))));
            self.commands.push_back(Command::OpenBfd(router));
        }
    }

    pub fn bfd_failed(&mut self, why: String, now: Time) {
        self.bfd = None;
        self.fail(why, now);
    }

    /// Peers share the socket that listens, so a packet may be another router's.
    pub fn handle_bfd(&mut self, from: IpAddr, packet: &Packet, now: Time) {
        if let Some((_, bfd)) = self.bfd.as_mut().filter(|(router, _)| *router == from) {
            bfd.handle_packet(packet, now);
        }
    }

    pub fn connected(&mut self, local: IpAddr, router: IpAddr, table: &Table, now: Time) {
        // An unnumbered router's address is known only now.
        self.start_bfd(router);
        let session = Session::new(self.peer.clone(), local, table, self.restarted, now).into();
        self.state = State::Connected { session, since: now };
    }

    /// Takes bytes from the connection. No bytes mean that the router has closed it.
    pub fn receive(&mut self, bytes: &[u8], now: Time) {
        let State::Connected { session, .. } = &mut self.state else { return };
        let result = match bytes {
            [] if session.established => Err("the router closed the connection".into()),
            [] => Err(
                "the router closes the connection: configure this node's address as its neighbour"
                    .into(),
            ),
            _ => session.receive(bytes, now),
        };
        self.restarted &= !session.established;
        if let Err(why) = result {
            self.fail(why, now);
        }
    }

    /// Ends the connection, and dials again after a pause.
    pub fn fail(&mut self, why: String, now: Time) {
        let was_stable = matches!(&self.state, State::Connected { session, since } if session.established && now > *since + STABLE);
        self.pause = if was_stable { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * self.pause) };
        self.last_error = why;
        let retry_at = now + self.pause.mul_f32(0.5 + self.random.f32() / 2.0);
        self.close(State::Idle { retry_at });
    }

    pub fn end(&mut self, ending: Ending, now: Time) {
        if let (Ending::Cease, Some(session)) = (ending, self.session()) {
            session.cease();
        }
        self.close(State::Ending { bfd_ends: now + BEFORE_BFD_ENDS });
    }

    fn close(&mut self, next: State) {
        let last_bytes = self.session().map(|session| std::mem::take(&mut session.outbox));
        self.commands = [Command::Close(last_bytes.unwrap_or_default())].into();
        self.state = next;
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.state, State::Ending { .. }) && self.bfd.is_none() && self.commands.is_empty()
    }

    pub fn poll(&mut self, table: &Table, now: Time) -> Option<Command> {
        if self.commands.is_empty() {
            self.work_on_bgp(table, now);
        }
        if self.commands.is_empty() {
            self.work_on_bfd(now);
        }
        self.commands.pop_front()
    }

    fn work_on_bgp(&mut self, table: &Table, now: Time) {
        match &mut self.state {
            State::Idle { retry_at } if *retry_at <= now => {
                if self.peer.spec.address != BgpPeerSpec::UNNUMBERED {
                    self.start_bfd(self.peer.spec.address.0);
                }
                self.commands.push_back(Command::Dial);
                self.state = State::Dialling;
            }
            State::Connected { session, .. } => {
                session.announce(table);
                if let Err(why) = session.handle_timeout(now) {
                    self.fail(why, now);
                }
            }
            State::Idle { .. } | State::Dialling | State::Ending { .. } => {}
        }
    }

    fn work_on_bfd(&mut self, now: Time) {
        let Some((_, bfd)) = &mut self.bfd else { return };
        let ends = matches!(self.state, State::Ending { bfd_ends } if bfd_ends <= now);
        if ends {
            bfd.shut_down(now);
        }
        let packets: Vec<_> = std::iter::from_fn(|| bfd.poll(now)).map(Command::SendBfd).collect();
        if bfd.take_failure() && self.session().is_some() {
            self.fail("BFD has lost the router".into(), now);
        }
        self.commands.extend(packets);
        if ends {
            self.bfd = None;
        }
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        let bgp = match &self.state {
            State::Idle { retry_at } => Some(*retry_at),
            State::Dialling => None,
            State::Connected { session, .. } => session.poll_timeout(),
            State::Ending { bfd_ends } => Some(*bfd_ends),
        };
        bgp.into_iter().chain(self.bfd.as_ref().map(|(_, bfd)| bfd.poll_timeout())).min()
    }

    pub fn status(&self) -> Peering {
        let session = match &self.state {
            State::Connected { session, .. } if session.established => Some(session),
            _ => None,
        };
        Peering {
            peer: self.peer.name.clone(),
            established: session.is_some(),
            families: session.map(|session| session.families.clone()).unwrap_or_default(),
            bfd: self.bfd.as_ref().map(|(_, bfd)| bfd.is_up()),
            last_error: session
                .and_then(|session| session.obstacle.as_ref())
                .unwrap_or(&self.last_error)
                .clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NODE: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
    const ROUTER: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 254));

    fn peer(address: IpAddr, bfd: &Value) -> PeerState {
        let spec = json!({"address": address, "asn": 64512, "localAsn": 64512, "bfd": bfd});
        PeerState::new(
            Peer {
                name: "router".into(),
                spec: serde_json::from_value(spec).unwrap(),
                password: None,
            },
            0,
        )
    }

    fn commands(peer: &mut PeerState, now: Time) -> Vec<Command> {
        std::iter::from_fn(|| peer.poll(&Table::default(), now)).collect()
    }

    /// A node with a session. Another instance plays the router.
    fn established(bfd: &Value) -> PeerState {
        let mut ends = [(peer(ROUTER, bfd), NODE, ROUTER), (peer(NODE, bfd), ROUTER, NODE)];
        for (end, local, other) in &mut ends {
            commands(end, Time::ZERO);
            end.connected(*local, *other, &Table::default(), Time::ZERO);
        }
        for turn in 0..12 {
            let now = Time::from_millis(200 * turn);
            let [(from, local, _), (to, ..)] = &mut ends;
            for command in commands(from, now) {
                let Command::SendBfd(packet) = command else { panic!("{command:?}") };
                to.handle_bfd(*local, &packet, now);
            }
            let bytes = std::mem::take(&mut from.session().unwrap().outbox);
            if !bytes.is_empty() {
                to.receive(&bytes, now);
            }
            ends.reverse();
        }
        let [(node, ..), _] = ends;
        assert!(
            node.status().established && node.status().bfd != Some(false),
            "{:?}",
            node.status()
        );
        node
    }

    #[test]
    fn the_pause_before_dialling_doubles_up_to_five_seconds() {
        let mut node = peer(ROUTER, &Value::Null);
        let mut now = Time::ZERO;
        for longest in [400, 800, 1600, 3200, 5000, 5000].map(Time::from_millis) {
            assert_eq!(commands(&mut node, now), [Command::Dial]);
            node.fail("refused".into(), now);
            assert_eq!(commands(&mut node, now), [Command::Close(Vec::new())]);
            let pause = node.poll_timeout().unwrap() - now;
            assert!((longest / 2..=longest).contains(&pause), "{pause:?} for {longest:?}");
            now += pause;
        }
    }

    #[test]
    fn only_a_session_that_has_lasted_is_dialled_again_at_once() {
        for (closed_at, pauses) in
            [(Time::from_secs(5), 200..=400), (Time::from_secs(11), 100..=200)]
        {
            let mut node = established(&Value::Null);
            node.receive(&[], closed_at);
            assert_eq!(node.status().last_error, "the router closed the connection");
            assert!(pauses.contains(&(node.poll_timeout().unwrap() - closed_at).as_millis()));
        }
    }

    #[test]
    fn bfd_ends_the_session_with_a_silent_router_long_before_the_hold_time() {
        for (bfd, error) in [(json!({}), "BFD has lost the router"), (Value::Null, "")] {
            let mut node = established(&bfd);
            let closes = commands(&mut node, Time::from_secs(4))
                .iter()
                .any(|sent| matches!(sent, Command::Close(_)));
            assert_eq!((closes, node.status().last_error.as_str()), (!error.is_empty(), error));
        }
    }

    #[test]
    fn no_router_is_dialled_while_bfds_ports_cannot_be_opened() {
        let mut node = peer(ROUTER, &json!({}));
        assert_eq!(node.poll(&Table::default(), Time::ZERO), Some(Command::OpenBfd(ROUTER)));
        node.bfd_failed("in use".into(), Time::ZERO);
        assert_eq!(commands(&mut node, Time::ZERO), [Command::Close(Vec::new())]);
        assert_eq!(
            commands(&mut node, Time::from_secs(1))[..2],
            [Command::OpenBfd(ROUTER), Command::Dial]
        );
    }

    #[test]
    fn a_restart_closes_in_silence_and_bfd_ends_only_after_the_connection() {
        let now = Time::from_millis(2400);
        for (ending, says_goodbye) in [(Ending::Restart, false), (Ending::Cease, true)] {
            let mut node = established(&json!({}));
            node.end(ending, now);
            assert!(
                matches!(&commands(&mut node, now)[0], Command::Close(last) if last.is_empty() != says_goodbye)
            );
            assert!(!node.has_ended());
            let is_admin_down =
                |last: &Command| matches!(last, Command::SendBfd(packet) if packet[1] >> 6 == 0);
            assert!(
                commands(&mut node, now + BEFORE_BFD_ENDS).last().is_some_and(is_admin_down)
                    && node.has_ended()
            );
        }
    }
}
