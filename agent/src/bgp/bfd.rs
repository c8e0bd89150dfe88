//! Asynchronous BFD (RFC 5880) with one router, with no socket and no clock.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::bgp;

pub type Packet = [u8; 24];

const DEFAULT_INTERVAL: Duration = Duration::from_millis(300);
/// Section 6.8.3: the least time between packets while the session is not up.
const SLOW: Duration = Duration::from_secs(1);
const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
/// Authentication and multipoint.
const UNSUPPORTED: u8 = 0x05;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    AdminDown,
    Down,
    Init,
    Up,
}

pub struct Bfd {
    transmit: Duration,
    receive: Duration,
    multiplier: u8,
    random: fastrand::Rng,
    state: State,
    diagnostic: u8,
    ours: u32,
    theirs: u32,
    their_receive: Duration,
    polling: bool,
    owes_final: bool,
    next: Time,
    expires: Option<Time>,
    failed: bool,
}

impl Bfd {
    pub fn new(settings: bgp::Bfd, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let [transmit, receive] = [settings.transmit_interval, settings.receive_interval]
            .map(|span| span.map_or(DEFAULT_INTERVAL, |span| span.0));
        Self {
            transmit,
            receive,
            multiplier: settings.multiplier.unwrap_or(3) as u8,
            ours: random.u32(1..),
            random,
            state: State::Down,
            diagnostic: 0,
            theirs: 0,
            their_receive: Duration::from_micros(1),
            polling: false,
            owes_final: false,
            next: Time::ZERO,
            expires: None,
            failed: false,
        }
    }

    pub fn is_up(&self) -> bool {
        self.state == State::Up
    }

    /// Whether the path has failed since the last call.
    pub fn take_failure(&mut self) -> bool {
        std::mem::take(&mut self.failed)
    }

    fn enter(&mut self, state: State, diagnostic: u8, now: Time) {
        // Going up shortens the interval, which takes a poll.
        self.state = state;
        self.diagnostic = diagnostic;
        self.polling = state == State::Up;
        self.next = now;
    }

    /// RFC 5882, 3.2: the router takes this for no failure, so it keeps the routes through a restart.
    pub fn shut_down(&mut self, now: Time) {
        self.enter(State::AdminDown, 7, now);
    }

    pub fn hear(&mut self, packet: &Packet, now: Time) {
        let word = |at: usize| u32::from_be_bytes([packet[at], packet[at + 1], packet[at + 2], packet[at + 3]]);
        let (state, flags) =
            ([State::AdminDown, State::Down, State::Init, State::Up][usize::from(packet[1] >> 6)], packet[1]);
        let for_us = word(8) == self.ours || (word(8) == 0 && matches!(state, State::AdminDown | State::Down));
        if packet[0] >> 5 != 1
            || packet[2] == 0
            || packet[3] != 24
            || flags & UNSUPPORTED != 0
            || word(4) == 0
            || !for_us
        {
            return;
        }
        self.theirs = word(4);
        self.their_receive = Duration::from_micros(word(16).into());
        self.expires = Some(now + self.receive.max(Duration::from_micros(word(12).into())) * packet[2].into());
        self.polling &= flags & FINAL == 0;
        self.owes_final |= flags & POLL != 0;
        self.next = self.next.min(now + self.interval());
        match (self.state, state) {
            (State::Init | State::Up, State::AdminDown) => self.enter(State::Down, 3, now),
            (State::Up, State::Down) => {
                self.failed = true;
                self.enter(State::Down, 3, now);
            }
            (State::Down, State::Down) => self.enter(State::Init, 0, now),
            (State::Down, State::Init) | (State::Init, State::Init | State::Up) => self.enter(State::Up, 0, now),
            _ => {}
        }
    }

    fn desired(&self) -> Duration {
        if self.is_up() { self.transmit } else { self.transmit.max(SLOW) }
    }

    fn interval(&self) -> Duration {
        self.desired().max(self.their_receive)
    }

    pub fn deadline(&self) -> Time {
        self.expires.map_or(self.next, |expires| expires.min(self.next))
    }

    /// The packet to send now, if any.
    pub fn poll(&mut self, now: Time) -> Option<Packet> {
        if self.expires.take_if(|expires| *expires <= now).is_some() {
            self.theirs = 0;
            if matches!(self.state, State::Init | State::Up) {
                self.failed |= self.is_up();
                self.enter(State::Down, 1, now);
            }
        }
        let flags = if std::mem::take(&mut self.owes_final) {
            FINAL
        } else if self.next <= now {
            self.next = now + self.interval().mul_f32(0.75 + 0.15 * self.random.f32());
            if self.their_receive.is_zero() {
                return None;
            }
            if self.polling { POLL } else { 0 }
        } else {
            return None;
        };
        let head = u32::from_be_bytes([1 << 5 | self.diagnostic, (self.state as u8) << 6 | flags, self.multiplier, 24]);
        let words =
            [head, self.ours, self.theirs, self.desired().as_micros() as u32, self.receive.as_micros() as u32, 0];
        words.map(u32::to_be_bytes).as_flattened().try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Two ends that have talked for three seconds, and the time.
    fn pair() -> ([Bfd; 2], Time) {
        let (mut ends, mut now) = ([1, 2].map(|seed| Bfd::new(bgp::Bfd::default(), seed)), Time::ZERO);
        while now < Duration::from_secs(3) {
            now += Duration::from_millis(1);
            for from in 0..2 {
                ends[from].poll(now).into_iter().for_each(|packet| ends[1 - from].hear(&packet, now));
            }
        }
        assert!(ends.iter().all(|end| end.is_up() && !end.polling));
        (ends, now)
    }

    #[test]
    fn silence_is_a_failure_and_a_shutdown_is_not() {
        let ([mut deserted, _], now) = pair();
        deserted.poll(now + 3 * DEFAULT_INTERVAL);
        assert!(!deserted.is_up() && deserted.take_failure());

        let ([mut told, mut leaving], now) = pair();
        leaving.shut_down(now);
        told.hear(&leaving.poll(now).unwrap(), now);
        assert!(!told.is_up() && !told.take_failure());
    }

    proptest! {
        #[test]
        fn no_packet_makes_it_send_without_pause(damage in prop::collection::vec((0..24_usize, any::<u8>()), 1..6)) {
            let ([mut ours, mut theirs], now) = pair();
            let mut packet = theirs.poll(theirs.next).unwrap();
            damage.into_iter().for_each(|(at, byte)| packet[at] = byte);
            ours.hear(&packet, now);
            prop_assert!(std::iter::from_fn(|| ours.poll(now)).take(3).count() <= 2);
            prop_assert!(ours.deadline() > now);
        }
    }
}
