//! `make bench`. Each part has a sandbox of its own, and prints rows of a table.

mod api;
mod bgp;
mod cilium;
mod clients;
mod connections;
mod death;
mod egress;
mod failover;
mod kubelet;
mod rivals;
mod scale;
mod services;
mod strangers;
mod tenants;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame};

use crate::lab::frames::Tap;
use crate::lab::net::{CLIENT, LAN};
use crate::lab::wait;

pub const PARTS: [(&str, fn()); 29] = [
    ("clients", clients::beside_metallb),
    ("watching", clients::thirty_nodes_at_rest),
    ("rivals", rivals::beside_metallb),
    ("failover", failover::beside_keepalived),
    ("many", failover::many_addresses),
    ("move", connections::planned_move),
    ("crash", connections::crash),
    ("conntrackd", connections::beside_conntrackd),
    ("replication", connections::cost),
    ("egress", egress::failover),
    ("egress-rack", egress::failover_from_another_rack),
    ("egress-scale", egress::at_scale),
    ("api", api::server_dies),
    ("strangers", strangers::flood_and_takeover),
    ("bgp", bgp::beside_bird),
    ("withdrawal", api::withdrawal),
    ("kubelet", kubelet::holder_is_cut_off),
    ("cilium", cilium::at_defaults),
    ("eager-cilium", cilium::with_both_settings),
    ("legacy-cilium", cilium::with_legacy_routing),
    ("latency", || scale::first_reply("1s")),
    ("eager-latency", || scale::first_reply("1ms")),
    ("thousand", scale::thousand),
    ("tenants", tenants::beside_a_noisy_namespace),
    ("death", death::among_three),
    ("ten-thousand", scale::ten_thousand),
    ("full-node", scale::full_node),
    ("pools", scale::many_pools),
    ("simulated", scale::simulated),
];

/// How often a fault is repeated.
const ROUNDS: usize = 21;
/// Room for any number of addresses. Nodes announce them on the LAN, though they are not of its
/// subnet.
const WIDE_POOL: &str = "addresses: [198.18.0.0/16], interface: eth0";
const IPV4_SERVICE: &str = "spec: {ipFamilyPolicy: SingleStack, ipFamilies: [IPv4]}";

fn row(what: &str, figure: impl std::fmt::Display) {
    println!("| {what} | {figure} |");
}

/// The median and the worst time, in milliseconds.
#[derive(Clone, Copy)]
struct Times {
    median: f64,
    worst: f64,
}

impl FromIterator<Duration> for Times {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut times: Vec<_> = times.into_iter().map(|time| time.as_secs_f64() * 1e3).collect();
        times.sort_by(f64::total_cmp);
        Self { median: times[times.len() / 2], worst: times[times.len() - 1] }
    }
}

impl std::fmt::Display for Times {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "median {:.0} ms, worst {:.0} ms", self.median, self.worst)
    }
}

impl Times {
    /// Judges the worst time.
    fn all_within(self, milliseconds: f64) -> String {
        format!("{self} (target {milliseconds} ms: {})", verdict(self.worst <= milliseconds))
    }

    fn median_within(self, milliseconds: f64) -> String {
        format!(
            "{self} (target for the median {milliseconds} ms: {})",
            verdict(self.median <= milliseconds)
        )
    }

    fn against(self, other: Self, target: f64) -> String {
        ratio(self.median / other.median, target)
    }
}

fn ratio(found: f64, target: f64) -> String {
    format!("{found:.2} (target {target}: {})", verdict(found <= target))
}

fn within(found: Duration, target: Duration) -> String {
    format!(
        "{} ms (target {}: {})",
        found.as_millis(),
        target.as_millis(),
        verdict(found <= target)
    )
}

/// Whether a target of the part that runs has been missed.
static MISSED: AtomicBool = AtomicBool::new(false);

fn verdict(is_met: bool) -> &'static str {
    MISSED.fetch_or(!is_met, Ordering::Relaxed);
    if is_met { "met" } else { "MISSED" }
}

/// Runs a part, and fails if it has missed a target.
pub fn run(part: fn()) {
    part();
    assert!(!MISSED.load(Ordering::Relaxed), "a target is missed");
}

/// Pauses, so that a fault falls at a random phase of every timer.
fn pause_at_random(at_least: Duration) {
    std::thread::sleep(at_least + wait::millis(fastrand::u64(..1000)));
}

/// Cuts a node off, and returns how long the client waits until other nodes have announced `count`
/// addresses. A node announces an address once its kernel has it.
fn time_announcements(count: usize, cut: impl FnOnce()) -> Duration {
    let tap = Tap::open(CLIENT, LAN.link);
    let mut heard = BTreeSet::new();
    let mut last = Duration::ZERO;
    cut();
    let start = SystemTime::UNIX_EPOCH.elapsed().unwrap();
    wait::closely_until("every address is announced", || {
        for (time, frame) in tap.timed_frames().into_iter().filter(|(time, _)| *time > start) {
            if matches!(codec::decode(&frame), Some(Frame { body: Body::Announce { target }, .. }) if heard.insert(target))
            {
                last = time;
            }
        }
        heard.len() >= count
    });
    last - start
}
