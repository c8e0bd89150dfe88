//! A cluster's shape and its faults, as data that can be drawn at random, shrunk, printed and replayed.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub seed: u64,
    pub nodes: usize,
    pub services: usize,
    pub ipv6: bool,
    pub router: bool,
    /// The switch answers broadcast ARP and NDP from its cache.
    pub suppression: bool,
    pub control_plane: bool,
    /// There is an egress address, and Cilium with a policy that follows it.
    #[serde(default)]
    pub egress: bool,
    /// This many nodes, counted from the last, have a static pod and no agent.
    pub static_pods: usize,
    /// Every agent has a static pod beside it.
    #[serde(default)]
    pub pods_beside: bool,
    /// The pool announces by BGP.
    #[serde(default)]
    pub bgp: bool,
}

impl Default for Shape {
    fn default() -> Self {
        Self {
            seed: 0,
            nodes: 3,
            services: 1,
            ipv6: false,
            router: true,
            suppression: false,
            control_plane: false,
            egress: false,
            static_pods: 0,
            pods_beside: false,
            bgp: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Who {
    Agent(usize),
    /// The replica that leads at the start is 0.
    Operator(usize),
}

/// In a schedule, node 0 is the first address's holder at the start, and its standbys follow.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Fault {
    Cut(usize),
    Deaf(usize),
    Mute(usize),
    OneWay(usize, usize),
    NoCarrier(usize),
    SwitchOff,
    /// The share of frames lost, in percent.
    Loss(u8),
    /// The longest delay of a frame, in milliseconds.
    SlowWire(u8),
    EchoDropped(usize),
    ApiDown,
    NoApi(Who),
    /// Its writes land only when the fault ends, though they may have timed out.
    SlowWrites(Who),
    /// The same for writes to Nodes alone.
    SlowNodeWrites(Who),
    LateWatch(Who),
    /// The same for its watch on assignments alone.
    LatePlans(Who),
    Stopped(Who),
    Frozen(Who),
    /// The whole machine stands still. With `true`, so does its clock.
    Paused(usize, bool),
    Crashed(usize),
    ApiServerUnready(usize),
    /// The node's Cilium sees no change to its Node until the end, and then only the result.
    CiliumStalled(usize),
    /// The first address is asked to move to this node.
    Move(usize),
    Drained(usize),
    NodeDeleted(usize),
    /// At the end another Service is created, which can get the same address.
    ServiceDeleted(usize),
    AssignmentDeleted,
    /// Someone takes the first address out of the kernel.
    AddressRemoved,
    LabelRemoved,
}

/// In milliseconds, from when the cluster has first come to rest.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub at: u64,
    pub lasts: u64,
    pub fault: Fault,
}

/// What a schedule must show beside the promises.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Expect {
    /// No other node ever adds an address.
    ClaimsOnlyBy(Vec<usize>),
    /// No assignment gets another holder.
    PlanStands,
    /// No kernel loses an address, the first one aside if `false`.
    NothingDropped(bool),
    /// At this time exactly one node that is on the wire has the first address.
    ServedAt(u64),
    /// At this time this node has it, and no other.
    HeldAt(u64, usize),
    EndsOn(usize),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schedule {
    pub shape: Shape,
    pub steps: Vec<Step>,
    pub expect: Vec<Expect>,
}

impl Fault {
    /// Puts processes in the place of roles. `cast` has the nodes, and then the operators.
    pub(super) fn cast(self, cast: &[usize]) -> Self {
        use Fault::*;
        let nodes = cast.len() - super::OPERATORS;
        let who = |who| match who {
            Who::Agent(role) => Who::Agent(cast[role]),
            Who::Operator(role) => Who::Operator(cast[nodes + role] - nodes),
        };
        let mut fault = self;
        match &mut fault {
            Cut(node)
            | Deaf(node)
            | Mute(node)
            | NoCarrier(node)
            | EchoDropped(node)
            | Paused(node, _)
            | Crashed(node)
            | ApiServerUnready(node)
            | CiliumStalled(node)
            | Move(node)
            | Drained(node)
            | NodeDeleted(node) => *node = cast[*node],
            OneWay(from, to) => (*from, *to) = (cast[*from], cast[*to]),
            NoApi(role) | SlowWrites(role) | SlowNodeWrites(role) | LateWatch(role) | LatePlans(role)
            | Stopped(role) | Frozen(role) => *role = who(*role),
            SwitchOff | Loss(_) | SlowWire(_) | ApiDown | ServiceDeleted(_) | AssignmentDeleted | AddressRemoved
            | LabelRemoved => {}
        }
        fault
    }
}

impl Schedule {
    pub fn random(seed: u64) -> Self {
        use Fault::*;
        let mut random = fastrand::Rng::with_seed(holdfast_crds::names::stable_hash(&seed.to_string()));
        let (nodes, control_plane) = ([2, 3, 3, 3, 3, 4][random.usize(..6)], random.u8(..5) == 0);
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
        let count = random.usize(1..=6);
        if random.u8(..8) == 0 {
            return Self::harmless(shape, count, &mut random);
        }
        let mut at = 0;
        let step = |_| {
            let node = random.usize(..nodes).min(random.usize(..2 * nodes));
            let who = if random.u8(..3) == 0 { Who::Operator(random.usize(..2)) } else { Who::Agent(node) };
            let faults = [
                Cut(node),
                Cut(node),
                Deaf(node),
                Mute(node),
                OneWay(node, (node + 1) % nodes),
                NoCarrier(node),
                SwitchOff,
                Loss(random.u8(5..60)),
                SlowWire(random.u8(1..6)),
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
            ];
            let [gap, length] = [
                [20, 300, 1000, 4000][random.usize(..4)],
                [400, 1500, 1500, 5000, 5000, 12_000, 45_000][random.usize(..7)],
            ];
            at += random.u64(..gap);
            Step { at, lasts: random.u64(1..length), fault: faults[random.usize(..faults.len())] }
        };
        Self { shape, steps: (0..count).map(step).collect(), expect: Vec::new() }
    }

    /// Faults that must move nothing and drop nothing.
    fn harmless(shape: Shape, count: usize, random: &mut fastrand::Rng) -> Self {
        let (mut steps, mut at) = (Vec::new(), 0);
        for _ in 0..count.min(3) {
            let who =
                if random.bool() { Who::Operator(random.usize(..2)) } else { Who::Agent(random.usize(..shape.nodes)) };
            let lasts = random.u64(1..10_000);
            steps.push(Step { at, lasts, fault: Fault::Stopped(who) });
            at += lasts + random.u64(500..3000);
        }
        steps.push(Step { at: random.u64(..at), lasts: random.u64(1..50_000), fault: Fault::ApiDown });
        Self {
            shape,
            steps,
            expect: vec![Expect::ClaimsOnlyBy(Vec::new()), Expect::PlanStands, Expect::NothingDropped(true)],
        }
    }

    pub(super) fn smaller(&self) -> Vec<Self> {
        let edited = |edit: &dyn Fn(&mut Self)| {
            let mut smaller = self.clone();
            edit(&mut smaller);
            smaller
        };
        let places = || 0..self.steps.len();
        let mut all: Vec<_> =
            places().map(|place| edited(&|schedule| schedule.steps.drain(place..=place).for_each(drop))).collect();
        all.push(edited(&|schedule| schedule.shape.services = schedule.shape.services.min(1)));
        all.push(edited(&|schedule| schedule.shape.suppression = false));
        all.push(edited(&|schedule| schedule.shape.egress = false));
        all.push(edited(&|schedule| schedule.shape.router = true));
        all.push(edited(&|schedule| schedule.shape.ipv6 = false));
        all.extend(
            places()
                .map(|place| edited(&|schedule| schedule.steps[place].lasts = schedule.steps[place].lasts.div_ceil(2))),
        );
        all.retain(|smaller| smaller != self);
        all
    }
}

impl std::fmt::Display for Schedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| std::fmt::Error)?)
    }
}
