//! Draws the schedules that have [`Features`]. Each has one subject, so that it stays cheap and its
//! faults often meet each other.

use fastrand::Rng;

use super::Fault::{self, *};
use super::{Features, Lan, Schedule, Shape, Step, Who};

pub fn draw(seed: u64, random: &mut Rng) -> Schedule {
    let nodes = [2, 3, 3, 3, 3, 4][random.usize(..6)];
    let mut shape = Shape { seed, nodes, ipv6: random.bool(), ..Shape::default() };
    let mut features = Features { probes: true, ..Features::default() };
    let mut is_lasting = false;
    match random.u8(..20) {
        0..3 => features.selectors = true,
        3..9 => {
            features.connections = true;
            features.spread = seed.is_multiple_of(3);
            shape.local = features.spread;
        }
        9..12 => {
            features.sessions = true;
            features.connections = random.bool();
        }
        12..14 => {
            features.dhcp = true;
            features.ping_check = random.bool();
        }
        14..16 => features.upnp = true,
        16..18 => features.two_links = true,
        _ => {
            is_lasting = true;
            features.two_links = random.u8(..3) == 0;
        }
    }
    features.replicate = features.connections && random.bool() && !features.spread;
    shape.features = features;
    shape.bgp = features.sessions;
    shape.ipv6 &= !features.dhcp && !features.upnp;
    if features.selectors {
        shape.services = 0;
    } else if features.two_links || (features.dhcp && random.bool()) {
        shape.services = 2;
    }
    let steps = if is_lasting { lasting_steps(shape, random) } else { steps(shape, random) };
    Schedule { shape, steps, expect: Vec::new() }
}

/// The holder is drawn most often.
fn some_node(shape: Shape, random: &mut Rng) -> usize {
    random.usize(..shape.nodes).min(random.usize(..shape.nodes))
}

fn partitions(shape: Shape, node: usize, random: &mut Rng) -> [Fault; 5] {
    let other = (node + random.usize(1..shape.nodes)) % shape.nodes;
    let lan = if shape.features.two_links && random.bool() { Lan::Second } else { Lan::First };
    [
        Apart(node, other, lan),
        OneWay(node, other),
        DeadEnd(node, lan),
        DeadEnd(other, lan),
        Unplugged(node, lan),
    ]
}

/// A partition lasts for minutes, and something else may happen while it does.
fn lasting_steps(shape: Shape, random: &mut Rng) -> Vec<Step> {
    let lasts = random.u64(60_000..130_000);
    let node = some_node(shape, random);
    let fault = partitions(shape, node, random)[random.usize(..5)];
    let mut steps = vec![Step { at: 0, lasts, fault }];
    if random.bool() {
        let node = some_node(shape, random);
        let fault =
            [Cordoned(node), Cordoned(node), Drained(node), Crashed(node)][random.usize(..4)];
        let at = random.u64(..20_000);
        steps.push(Step { at, lasts: lasts - at, fault });
    }
    steps
}

fn common_faults(shape: Shape, node: usize, random: &mut Rng) -> Vec<Fault> {
    let who = if random.u8(..4) == 0 { Who::Operator(0) } else { Who::Agent(node) };
    vec![
        Cut(node),
        NoCarrier(node),
        Crashed(node),
        Crashed(node),
        Paused(node, random.bool()),
        if random.bool() { RouterDeaf } else { AnnouncementsIgnored },
        ApiDown,
        NoApi(who),
        LateWatch(who),
        SlowWrites(who),
        Stopped(who),
        Frozen(who),
        DiskFails(node),
        NotReady(node),
        Move(random.usize(..shape.nodes)),
        Drained(node),
        AssignmentDeleted,
    ]
}

fn own_faults(shape: Shape, node: usize, random: &mut Rng) -> Vec<Fault> {
    let features = shape.features;
    let agent = Who::Agent(node);
    let service = random.usize(..shape.services.max(1));
    let mut faults = Vec::new();
    if features.selectors {
        faults.extend([NewPod(node), Relabelled(node), EntryRemoved]);
        faults.extend([DiskFails(node), Stopped(agent), Stopped(agent)]);
    }
    if features.connections {
        faults.extend([Move(random.usize(..shape.nodes)), Move(1), Drained(node), Cordoned(node)]);
        faults.extend([Crashed(node), NoApi(agent)]);
    }
    if features.spread {
        faults.extend([PodsGone(node), PodsGone(random.usize(..shape.nodes))]);
    }
    if features.sessions {
        faults.extend([BgpDown, SessionRefused(node), SessionReset(node), SessionSilent(node)]);
    }
    if features.dhcp {
        faults.extend([DhcpDown, DhcpDown, LeasesLost, ServiceDeleted(service)]);
    }
    if features.upnp {
        faults.extend([UpnpDown, MappingsLost, ServiceDeleted(service)]);
    }
    if features.two_links {
        faults.extend(partitions(shape, node, random));
    }
    faults
}

fn steps(shape: Shape, random: &mut Rng) -> Vec<Step> {
    let mut steps = Vec::new();
    let mut at = 0;
    // A node's egress depends on that node alone, so all faults strike the same one.
    let focus = shape.features.selectors.then(|| some_node(shape, random));
    let fewest = if focus.is_some() { 4 } else { 1 };
    for _ in 0..random.usize(fewest..fewest + 5) {
        let node = focus.unwrap_or_else(|| some_node(shape, random));
        let faults = if random.u8(..5) < 3 {
            own_faults(shape, node, random)
        } else {
            common_faults(shape, node, random)
        };
        let gap = [20, 300, 1000, 4000, 8000][random.usize(..5)];
        let length = [400, 1500, 5000, 5000, 12_000, 12_000, 50_000][random.usize(..7)];
        at += random.u64(..if focus.is_some() { gap / 4 } else { gap });
        steps.push(Step {
            at,
            lasts: random.u64(1..length),
            fault: faults[random.usize(..faults.len())],
        });
    }
    steps
}
