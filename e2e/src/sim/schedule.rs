//! A cluster's shape and its faults, as data that can be drawn at random, shrunk, printed and
//! replayed.

use serde::{Deserialize, Serialize};

/// In milliseconds. It is a little under half of the round trip that the default `timeout` allows
/// for, because clocks drift.
pub const LONGEST_DELAY: u8 = 48;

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
    /// Each Service has an address of each family.
    #[serde(default)]
    pub dual_stack: bool,
    #[serde(default)]
    pub rebalance: bool,
    /// The Services have `externalTrafficPolicy: Local`.
    #[serde(default)]
    pub local: bool,
    /// Agents treat every takeover as a large one.
    #[serde(default)]
    pub in_bulk: bool,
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
            dual_stack: false,
            rebalance: false,
            local: false,
            in_bulk: false,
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
    /// The longest delay of a frame, in milliseconds. The default timers allow for
    /// [`LONGEST_DELAY`].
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
    /// At the end another Service is created, which may ask for the same address.
    ServiceDeleted(usize),
    AssignmentDeleted,
    /// Someone takes the first address out of the kernel.
    AddressRemoved,
    LabelRemoved,
    /// Another host takes the first address, announces it, and answers for it after this many
    /// milliseconds.
    Duplicate(u16),
    /// A new Service is offered an address for which another host answers after this many
    /// milliseconds.
    Occupied(u16),
    /// The node's kernel adds no address.
    AddFails(usize),
    RemoveFails(usize),
    /// The node's state directory takes no writes, so its saved plan grows stale.
    DiskFails(usize),
    /// The API answers the agent's calls with 429. Its watches go on.
    Throttled(usize),
    /// Admission refuses the agents' DhcpClients.
    LeasesRefused,
    /// It refuses every change that Holdfast makes to a Node.
    NodeWritesRefused,
    /// Every write takes this many milliseconds, and is cancelled if its caller gives up.
    SlowApi(u16),
    NotReady(usize),
    /// The node has no endpoint of any Service.
    PodsGone(usize),
    ProxyDown(usize),
    /// The switch drops Holdfast's notices.
    NoticesDropped,
    /// At the end, etcd is restored from a snapshot of the start.
    Restore,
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
    /// The kernels gain addresses no more often than this.
    ClaimsAtMost(usize),
    /// At this time the first address's assignment is Ready, or is not.
    ReadyAt(u64, bool),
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
            | AddFails(node)
            | RemoveFails(node)
            | DiskFails(node)
            | Throttled(node)
            | NotReady(node)
            | PodsGone(node)
            | ProxyDown(node)
            | NodeDeleted(node) => *node = cast[*node],
            OneWay(from, to) => (*from, *to) = (cast[*from], cast[*to]),
            NoApi(role) | SlowWrites(role) | SlowNodeWrites(role) | LateWatch(role)
            | LatePlans(role) | Stopped(role) | Frozen(role) => *role = who(*role),
            SwitchOff | Loss(_) | SlowWire(_) | ApiDown | ServiceDeleted(_) | AssignmentDeleted
            | AddressRemoved | LabelRemoved | Duplicate(_) | Occupied(_) | LeasesRefused
            | NodeWritesRefused | SlowApi(_) | NoticesDropped | Restore => {}
        }
        fault
    }
}

impl Schedule {
    pub fn random(seed: u64) -> Self {
        let mut random =
            fastrand::Rng::with_seed(holdfast_crds::names::stable_hash(&seed.to_string()));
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
        for step in steps.iter_mut().filter(|_| random.bool()) {
            step.at += lasts - 2000;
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

    /// Faults that must move nothing and drop nothing.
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

    pub(super) fn smaller(&self) -> Vec<Self> {
        let edited = |edit: &dyn Fn(&mut Self)| {
            let mut smaller = self.clone();
            edit(&mut smaller);
            smaller
        };
        let places = || 0..self.steps.len();
        let mut all: Vec<_> =
            places().map(|place| edited(&|schedule| _ = schedule.steps.remove(place))).collect();
        all.push(edited(&|schedule| schedule.shape.services = schedule.shape.services.min(1)));
        all.push(edited(&|schedule| schedule.shape.suppression = false));
        all.push(edited(&|schedule| schedule.shape.egress = false));
        all.push(edited(&|schedule| schedule.shape.router = true));
        all.push(edited(&|schedule| schedule.shape.ipv6 = false));
        all.push(edited(&|schedule| schedule.shape.dual_stack = false));
        all.push(edited(&|schedule| schedule.shape.rebalance = false));
        all.push(edited(&|schedule| schedule.shape.local = false));
        all.push(edited(&|schedule| schedule.shape.in_bulk = false));
        all.extend(places().map(|place| {
            edited(&|schedule| {
                schedule.steps[place].lasts = schedule.steps[place].lasts.div_ceil(2)
            })
        }));
        all.retain(|smaller| smaller != self);
        all
    }
}

impl std::fmt::Display for Schedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string(self).map_err(|_| std::fmt::Error)?)
    }
}
