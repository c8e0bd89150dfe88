//! What a router sends on a BFD session.

use std::time::Duration;

use holdfast_agent::bgp::bfd::Bfd;
use holdfast_cluster::time::Time;
use holdfast_crds::bgp;

use crate::{step, steps};

const TICK: Duration = Duration::from_millis(20);

fn session(seed: u64) -> Bfd {
    Bfd::new(bgp::Bfd::default(), seed)
}

/// Each step waits for some ticks, and then delivers its packet. Returns whether the session is up.
pub fn run(input: &[u8]) -> bool {
    let mut ours = session(1);
    let mut now = Time::ZERO;
    for (ticks, bytes) in steps(input) {
        now += TICK * ticks.into();
        if let Some(packet) = bytes.first_chunk() {
            ours.handle_packet(packet, now);
        }
        // A reply to a poll and a periodic packet may both be due, but nothing more.
        assert!(std::iter::from_fn(|| ours.poll(now)).take(3).count() <= 2);
        assert!(ours.poll_timeout() > now);
    }
    ours.is_up()
}

/// Another session plays the router, for a second.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut ours = session(1);
    let mut router = session(2);
    let mut seed = Vec::new();
    for round in 1..=10 {
        let now = TICK * 5 * round;
        let packet = router.poll(now);
        seed.extend(step(5, packet.as_ref().map_or(&[], |packet| &packet[..])));
        if let Some(packet) = packet {
            ours.handle_packet(&packet, now);
        }
        while let Some(packet) = ours.poll(now) {
            router.handle_packet(&packet, now);
        }
    }
    vec![seed]
}
