//! Draws schedules at random.

use super::schedule::LONGEST_DELAY;
use super::{Expect, Fault, Schedule, Shape, Step, Who, random_features};

/// One schedule in this many has the models of [`Features`](super::Features).
const FEATURE_SHARE: u64 = 5;

impl Schedule {
    pub fn random(seed: u64) -> Self {
        let mut random =
            fastrand::Rng::with_seed(holdfast_crds::names::stable_hash(&seed.to_string()));
        if seed % FEATURE_SHARE == FEATURE_SHARE - 1 {
            return random_features::draw(seed, &mut random);
        }
        let nodes = [2, 3, 3, 3, 3, 4][random.usize(..6)];
        let control_plane = random.u8(..5) == 0;
        let mut shape = Shape {
            seed,
            nodes,
            services: if control_plane { 0 } else { [1, 1, 2, 4][random.usize(..4)] },
            ipv6: random.bool(),
            router: random.u8(..5) > 0,
            suppression: random.u8(..4) == 0,
            control_plane,
            egress: !control_plane && random.u8(..4) == 0,
            static_pods: if control_plane && random.bool() { random.usize(1..=nodes) } else { 0 },
            ..Shape::default()
        };
        shape.pods_beside = control_plane && shape.static_pods == 0 && random.bool();
        shape.bgp = !control_plane && shape.router && random.u8(..8) == 0;
        shape.dual_stack = random.u8(..6) == 0;
        shape.local = random.u8(..6) == 0;
        shape.in_bulk = !control_plane && seed.is_multiple_of(3);
        let count = random.usize(1..=6);
        if random.u8(..8) == 0 {
            return Self::harmless(shape, count, &mut random);
        }
        shape.rebalance = random.u8(..8) == 0;
        let mut steps = Self::random_steps(shape, count, &mut random);
        if random.u8(..16) == 0 {
            Self::add_long_absence(shape, &mut steps, &mut random);
        } else if random.u8(..6) == 0 {
            let lasts =
                steps.iter().map(|step| step.at + step.lasts).max().unwrap_or_default().min(10_000)
                    + 1000;
            steps.push(Step {
                at: 0,
                lasts,
                fault: Fault::SlowWire(random.u8(20..=LONGEST_DELAY)),
            });
        }
        Self { shape, steps, expect: Vec::new() }
    }

    fn random_steps(shape: Shape, count: usize, random: &mut fastrand::Rng) -> Vec<Step> {
        use Fault::*;
        let nodes = shape.nodes;
        let mut steps = Vec::new();
        let mut at = 0;
        for _ in 0..count {
            let node = random.usize(..nodes).min(random.usize(..2 * nodes));
            let who = if random.u8(..3) == 0 {
                Who::Operator(random.usize(..2))
            } else {
                Who::Agent(node)
            };
            let faults = [
                Cut(node),
                Cut(node),
                Deaf(node),
                Mute(node),
                OneWay(node, (node + 1) % nodes),
                NoCarrier(node),
                SwitchOff,
                Loss(random.u8(5..60)),
                SlowWire(random.u8(1..=LONGEST_DELAY)),
                SlowWire(random.u8(LONGEST_DELAY..=150)),
                EchoDropped(node),
                ApiDown,
                ApiDown,
                NoApi(who),
                SlowWrites(who),
                SlowNodeWrites(who),
                LateWatch(who),
                LatePlans(who),
                Stopped(who),
                Frozen(who),
                Paused(node, random.bool()),
                Crashed(node),
                Crashed(node),
                if shape.egress { CiliumStalled(node) } else { ApiServerUnready(node) },
                Move(node),
                Move(random.usize(..nodes)),
                Drained(node),
                NodeDeleted(node),
                ServiceDeleted(random.usize(..shape.services.max(1))),
                AssignmentDeleted,
                AddressRemoved,
                LabelRemoved,
                Duplicate([0, 500][random.usize(..2)].min(random.u16(..600))),
                Occupied(random.u16(..=500)),
                AddFails(node),
                RemoveFails(node),
                DiskFails(node),
                Throttled(node),
                LeasesRefused,
                NodeWritesRefused,
                SlowApi(random.u16(1000..10_000)),
                NotReady(node),
                PodsGone(node),
                ProxyDown(node),
                Restore,
            ];
            let gap = [20, 300, 1000, 4000][random.usize(..4)];
            let length = [400, 1500, 1500, 5000, 5000, 12_000, 45_000][random.usize(..7)];
            at += random.u64(..gap);
            steps.push(Step {
                at,
                lasts: random.u64(1..length),
                fault: faults[random.usize(..faults.len())],
            });
        }
        steps
    }

    /// A node is away for longer than a freed address stays reserved, and reaches the API only a
    /// while after it is back. The other faults come when it leaves or when it returns.
    fn add_long_absence(shape: Shape, steps: &mut Vec<Step>, random: &mut fastrand::Rng) {
        use Fault::*;
        let node = random.usize(..shape.nodes);
        let lasts = random.u64(100_000..150_000);
        for step in steps.iter_mut() {
            if random.bool() {
                step.at += lasts - 2000;
            }
        }
        let agent = Who::Agent(node);
        let faults = [
            Crashed(node),
            Crashed(node),
            Cut(node),
            Stopped(agent),
            Frozen(agent),
            Paused(node, random.bool()),
        ];
        steps.extend([
            Step { at: random.u64(..500), lasts, fault: faults[random.usize(..faults.len())] },
            Step {
                at: random.u64(..500),
                lasts: lasts + random.u64(1000..10_000),
                fault: NoApi(agent),
            },
            Step {
                at: random.u64(..5000),
                lasts: random.u64(1..lasts + 20_000),
                fault: ServiceDeleted(0),
            },
        ]);
    }

    /// These faults must move nothing and drop nothing.
    fn harmless(shape: Shape, count: usize, random: &mut fastrand::Rng) -> Self {
        let mut steps = Vec::new();
        let mut at = 0;
        for _ in 0..count.min(3) {
            let who = if random.bool() {
                Who::Operator(random.usize(..2))
            } else {
                Who::Agent(random.usize(..shape.nodes))
            };
            let lasts = random.u64(1..10_000);
            steps.push(Step { at, lasts, fault: Fault::Stopped(who) });
            at += lasts + random.u64(500..3000);
        }
        let at = random.u64(..at);
        let lasts = random.u64(1..50_000);
        // The nodes of a wave return one by one.
        let mut wave = |fault: fn(usize) -> Fault| {
            (0..shape.nodes)
                .map(|node| Step { at, lasts: lasts + random.u64(..5000), fault: fault(node) })
                .collect()
        };
        let once = |fault| vec![Step { at, lasts, fault }];
        steps.extend(match shape.seed % 8 {
            0 => wave(Fault::Throttled),
            1 => wave(Fault::NotReady),
            2 => once(Fault::LeasesRefused),
            3 => once(Fault::NodeWritesRefused),
            4 => once(Fault::SlowApi(5000 + (lasts % 5000) as u16)),
            _ => once(Fault::ApiDown),
        });
        Self {
            shape,
            steps,
            expect: vec![
                Expect::ClaimsOnlyBy(Vec::new()),
                Expect::PlanStands,
                Expect::NothingDropped(true),
            ],
        }
    }
}
