//! Asynchronous BFD (RFC 5880) with one router, with no socket and no clock.

use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::bgp;

pub type Packet = [u8; 24];

const DEFAULT_INTERVAL: Duration = Duration::from_millis(300);
/// The least time between packets while the session is not up (section 6.8.3).
const SLOW: Duration = Duration::from_secs(1);
const POLL: u8 = 0x20;
const FINAL: u8 = 0x10;
/// The bits for authentication and multipoint.
const UNSUPPORTED: u8 = 0x05;

#[derive(Clone, Copy, Debug, PartialEq)]
enum State {
    AdminDown,
    Down,
    Init,
    Up,
}

/// The reasons for a change of state, from section 4.1.
const NO_DIAGNOSTIC: u8 = 0;
const DETECTION_TIME_EXPIRED: u8 = 1;
const NEIGHBOUR_SIGNALLED_DOWN: u8 = 3;
const ADMINISTRATIVELY_DOWN: u8 = 7;

/// The fields are named after the state variables of section 6.8.1.
pub struct Bfd {
    desired_min_tx: Duration,
    required_min_rx: Duration,
    multiplier: u8,
    random: fastrand::Rng,
    state: State,
    diagnostic: u8,
    local_discriminator: u32,
    remote_discriminator: u32,
    remote_min_rx: Duration,
    /// Packets carry the Poll bit until the router answers with the Final bit.
    polling: bool,
    owes_final: bool,
    next_packet: Time,
    /// When the detection time runs out, unless another packet arrives.
    expires: Option<Time>,
    failed: bool,
}

impl Bfd {
    pub fn new(settings: bgp::Bfd, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let [desired_min_tx, required_min_rx] =
            [settings.transmit_interval, settings.receive_interval]
                .map(|span| span.map_or(DEFAULT_INTERVAL, |span| span.0));
        Self {
            desired_min_tx,
            required_min_rx,
            multiplier: settings.multiplier.unwrap_or(3) as u8,
            local_discriminator: random.u32(1..),
            random,
            state: State::Down,
            diagnostic: NO_DIAGNOSTIC,
            remote_discriminator: 0,
            remote_min_rx: Duration::from_micros(1),
            polling: false,
            owes_final: false,
            next_packet: Time::ZERO,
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
        self.state = state;
        self.diagnostic = diagnostic;
        // The interval gets shorter when the session comes up, and a change of interval needs a
        // Poll Sequence.
        self.polling = state == State::Up;
        self.next_packet = now;
    }

    /// A router does not take this for a failure (RFC 5882, 3.2), so it keeps the routes through a
    /// restart.
    pub fn shut_down(&mut self, now: Time) {
        self.enter(State::AdminDown, ADMINISTRATIVELY_DOWN, now);
    }

    pub fn handle_packet(&mut self, packet: &Packet, now: Time) {
        let word = |at: usize| {
            u32::from_be_bytes([packet[at], packet[at + 1], packet[at + 2], packet[at + 3]])
        };
        let [first, flags, multiplier, length, ..] = *packet;
        let state =
            [State::AdminDown, State::Down, State::Init, State::Up][usize::from(flags >> 6)];
        let my_discriminator = word(4);
        let your_discriminator = word(8);
        let remote_min_tx = Duration::from_micros(word(12).into());
        let remote_min_rx = Duration::from_micros(word(16).into());

        // These are the checks of section 6.8.6.
        let is_valid = first >> 5 == 1
            && multiplier != 0
            && length == 24
            && flags & UNSUPPORTED == 0
            && my_discriminator != 0;
        let is_for_us = your_discriminator == self.local_discriminator
            || (your_discriminator == 0 && matches!(state, State::AdminDown | State::Down));
        if !is_valid || !is_for_us {
            return;
        }
        self.remote_discriminator = my_discriminator;
        self.remote_min_rx = remote_min_rx;
        self.expires = Some(now + self.required_min_rx.max(remote_min_tx) * multiplier.into());
        self.polling &= flags & FINAL == 0;
        self.owes_final |= flags & POLL != 0;
        self.next_packet = self.next_packet.min(now + self.interval());
        match (self.state, state) {
            (State::Init | State::Up, State::AdminDown) => {
                self.enter(State::Down, NEIGHBOUR_SIGNALLED_DOWN, now)
            }
            (State::Up, State::Down) => {
                self.failed = true;
                self.enter(State::Down, NEIGHBOUR_SIGNALLED_DOWN, now);
            }
            (State::Down, State::Down) => self.enter(State::Init, NO_DIAGNOSTIC, now),
            (State::Down, State::Init) | (State::Init, State::Init | State::Up) => {
                self.enter(State::Up, NO_DIAGNOSTIC, now)
            }
            _ => {}
        }
    }

    fn desired(&self) -> Duration {
        if self.is_up() { self.desired_min_tx } else { self.desired_min_tx.max(SLOW) }
    }

    fn interval(&self) -> Duration {
        self.desired().max(self.remote_min_rx)
    }

    pub fn poll_timeout(&self) -> Time {
        self.expires.map_or(self.next_packet, |expires| expires.min(self.next_packet))
    }

    /// The packet to send now, if any.
    pub fn poll(&mut self, now: Time) -> Option<Packet> {
        if self.expires.take_if(|expires| *expires <= now).is_some() {
            self.remote_discriminator = 0;
            if matches!(self.state, State::Init | State::Up) {
                self.failed |= self.is_up();
                self.enter(State::Down, DETECTION_TIME_EXPIRED, now);
            }
        }
        let flags = if std::mem::take(&mut self.owes_final) {
            FINAL
        } else if self.next_packet <= now {
            self.next_packet = now + self.interval().mul_f32(0.75 + 0.15 * self.random.f32());
            if self.remote_min_rx.is_zero() {
                return None;
            }
            if self.polling { POLL } else { 0 }
        } else {
            return None;
        };
        let head = u32::from_be_bytes([
            1 << 5 | self.diagnostic,
            (self.state as u8) << 6 | flags,
            self.multiplier,
            24,
        ]);
        let words = [
            head,
            self.local_discriminator,
            self.remote_discriminator,
            self.desired().as_micros() as u32,
            self.required_min_rx.as_micros() as u32,
            0,
        ];
        words.map(u32::to_be_bytes).as_flattened().try_into().ok()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Two ends that have talked for three seconds, and the time.
    fn pair() -> ([Bfd; 2], Time) {
        let mut ends = [1, 2].map(|seed| Bfd::new(bgp::Bfd::default(), seed));
        let mut now = Time::ZERO;
        while now < Duration::from_secs(3) {
            now += Duration::from_millis(1);
            for from in 0..2 {
                if let Some(packet) = ends[from].poll(now) {
                    ends[1 - from].handle_packet(&packet, now);
                }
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
        told.handle_packet(&leaving.poll(now).unwrap(), now);
        assert!(!told.is_up() && !told.take_failure());
    }

    proptest! {
        #[test]
        fn no_packet_makes_it_send_without_pause(damage in prop::collection::vec((0..24_usize, any::<u8>()), 1..6)) {
            let ([mut ours, mut theirs], now) = pair();
            let mut packet = theirs.poll(theirs.next_packet).unwrap();
            for (at, byte) in damage {
                packet[at] = byte;
            }
            ours.handle_packet(&packet, now);
            prop_assert!(std::iter::from_fn(|| ours.poll(now)).take(3).count() <= 2);
            prop_assert!(ours.poll_timeout() > now);
        }
    }
}
