//! The operator's and the agents' real deciding code, in virtual time, over models of the API and
//! the wire.
//!
//! A [`Schedule`] of faults runs the same way every time. [`checks`] judges every step against the
//! promises.

mod api;
mod checks;
mod cilium;
mod disk;
mod faults;
mod harm;
pub mod precedence;
mod process;
pub mod scale;
mod schedule;
pub mod sequences;
mod sickness;
mod store;
mod wire;

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::call::{Call, Kind};
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, names};
use serde_json::json;

use self::process::{Message, Process};
pub use self::schedule::{Expect, Fault, Schedule, Shape, Step, Who};
use self::wire::Machine;
use crate::lab::wait::{millis, seconds};

const OPERATORS: usize = 2;
/// How long the cluster has to recover once every fault has ended.
const RECOVERY: Duration = seconds(75);
pub const CONTROL_PLANE: &str = "198.18.63.1";
/// It sorts after the Services' IPv4 addresses.
const EGRESS: &str = "198.18.200.1";

enum Event {
    /// A frame leaves the switch. The sender is absent for the router and the switch.
    Frame(Option<usize>, holdfast_agent::model::frame::Frame),
    /// A foreign host sends a frame.
    Send(holdfast_agent::model::frame::Frame),
    /// A call reaches the API. Its caller is absent if that has given up.
    Land(Call, Option<api::Caller>),
    /// For one incarnation of a process.
    Message(usize, u32, Message),
    Watch(usize, Kind),
    Wake(usize),
    Lapse(usize, Address),
    /// A node's Cilium looks at its Node.
    CopyLabels(usize),
    CreateService,
    Begin(Step),
    End(Fault),
}

pub struct Sim {
    shape: Shape,
    safeguards: Safeguards,
    random: fastrand::Rng,
    now: Time,
    serial: u64,
    events: BTreeMap<(Time, u64), Event>,
    store: store::Store,
    /// The backup that a restore of etcd goes back to.
    snapshot: Option<store::Store>,
    machines: Vec<Machine>,
    /// Each node's agent or static pod, then the operators, and then any static pods beside the
    /// agents.
    processes: Vec<Process>,
    /// The faults in force, with when each ends.
    faults: Vec<(Fault, Time)>,
    /// What the switch believes, if it answers ARP.
    cache: BTreeMap<Address, holdfast_crds::Mac>,
    /// When each sender's latest frame arrives.
    last_frame: BTreeMap<holdfast_crds::Mac, Time>,
    checks: checks::Checks,
    harm: harm::Harm,
    /// How many Services have been created, and the addresses of those that are deleted for the
    /// time being.
    services: usize,
    deleted: BTreeMap<usize, Vec<String>>,
    /// Print what happens.
    trace: bool,
}

pub fn node_name(node: usize) -> String {
    format!("n{node}")
}

impl Sim {
    fn new(shape: Shape, safeguards: Safeguards, trace: bool) -> Self {
        let mut sim = Self {
            machines: (0..shape.nodes).map(|_| Machine::default()).collect(),
            processes: (0..shape.nodes
                + OPERATORS
                + if shape.pods_beside { shape.nodes } else { 0 })
                .map(|_| Process::default())
                .collect(),
            random: fastrand::Rng::with_seed(shape.seed),
            shape,
            safeguards,
            now: Time::ZERO,
            serial: 0,
            events: BTreeMap::new(),
            store: Default::default(),
            snapshot: None,
            faults: Vec::new(),
            cache: BTreeMap::new(),
            last_frame: BTreeMap::new(),
            checks: Default::default(),
            harm: Default::default(),
            services: 0,
            deleted: BTreeMap::new(),
            trace,
        };
        for node in 0..shape.nodes {
            sim.register(node);
        }
        let mut spec = json!({"addresses": ["198.18.64.0/18", "2001:db8::100/120"]});
        if shape.rebalance {
            spec["rebalance"] = true.into();
        }
        if shape.control_plane {
            spec["controlPlane"] = json!({"addresses": [CONTROL_PLANE]});
        }
        if shape.bgp {
            spec["mode"] = "BGP".into();
            let peer = json!({"address": wire::router_address(), "asn": 64512, "localAsn": 64513});
            sim.write(Kind::Peer.named("router").create(json!({"spec": peer}))).unwrap();
        }
        if shape.egress {
            spec["egress"] = json!([{"name": "out", "address": EGRESS}]);
            sim.install_cilium();
        }
        sim.write(Kind::Pool.named("lan").create(json!({"spec": spec}))).unwrap();
        for process in 0..sim.processes.len() {
            sim.start(process);
        }
        sim.run_until(millis(500));
        for _ in 0..shape.services {
            sim.create_service(&[]);
        }
        sim
    }

    fn register(&mut self, node: usize) {
        let labels = json!({"node-role.kubernetes.io/control-plane": ""});
        // A restore of etcd may have brought the Node back already.
        let _ = self.write(
            Kind::Node.named(node_name(node)).create(json!({"metadata": {"labels": labels}})),
        );
        self.write_node_state(node);
    }

    fn create_service(&mut self, requested: &[String]) {
        let families = match self.shape {
            Shape { dual_stack: true, .. } => &["IPv4", "IPv6"][..],
            Shape { ipv6: true, .. } => &["IPv6"],
            _ => &["IPv4"],
        };
        let policy = if self.shape.local { "Local" } else { "Cluster" };
        let spec = json!({"type": "LoadBalancer", "ipFamilies": families, "externalTrafficPolicy": policy, "ports": [{"port": 80}]});
        let object = json!({"metadata": {"annotations": {names::ADDRESSES: requested.join(",")}}, "spec": spec});
        self.write(
            Kind::Service.named(format!("s{}", self.services)).within("default").create(object),
        )
        .unwrap();
        self.services += 1;
        self.write_endpoints();
    }

    /// The address that the next Service will get, which is the first that none has had.
    fn next_unused_address(&self) -> Address {
        let first: Address =
            if self.shape.ipv6 && !self.shape.dual_stack { "2001:db8::100" } else { "198.18.64.0" }
                .parse()
                .unwrap();
        let addresses =
            (first.number()..).map(|number| Address::from_number(first.family(), number));
        addresses.into_iter().find(|address| !self.checks.ever_assigned.contains(address)).unwrap()
    }

    fn say(&self, what: std::fmt::Arguments) {
        if self.trace {
            println!("{:9.4} {what}", self.now.as_secs_f64());
        }
    }

    fn at(&mut self, time: Time, event: Event) {
        self.serial += 1;
        self.events.insert((time, self.serial), event);
    }

    fn micros(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_micros(self.random.u64(range))
    }

    fn run_until(&mut self, end: Time) {
        while self.checks.broken.is_none()
            && let Some(next) = self.events.first_entry().filter(|next| next.key().0 <= end)
        {
            let ((time, _), event) = next.remove_entry();
            self.now = time;
            match event {
                Event::Frame(sender, frame) => self.deliver(sender, frame),
                Event::Send(frame) => self.send(None, frame),
                Event::Land(call, caller) => self.land(call, caller),
                Event::Message(process, incarnation, message) => {
                    self.receive(process, incarnation, message)
                }
                Event::Watch(process, kind) => self.deliver_changes(process, kind),
                Event::Wake(process) => self.wake(process),
                Event::Lapse(node, address) => self.lapse(node, address),
                Event::CopyLabels(node) => self.copy_labels(node),
                Event::CreateService => self.create_service(&[]),
                Event::Begin(step) => self.begin(step),
                Event::End(fault) => self.end(fault),
            }
            self.check_step();
        }
        self.now = self.now.max(end);
    }

    /// Runs until the cluster has been in order for a while.
    fn settle(&mut self, patience: Duration, steady_for: Duration) {
        let deadline = self.now + patience;
        let mut since = self.now;
        while self.checks.broken.is_none() && self.now < since + steady_for {
            self.run_until(self.now + millis(500));
            match self.disorder() {
                Some(disorder) if self.now > deadline => {
                    self.break_promise(format!("no recovery: {disorder}"))
                }
                Some(_) => since = self.now,
                None => {}
            }
        }
    }
}

/// Runs a schedule, and returns the first promise that is broken.
pub fn run(schedule: &Schedule, safeguards: Safeguards, trace: bool) -> Result<(), String> {
    let mut sim = Sim::new(schedule.shape, safeguards, trace);
    // Nodes find their witnesses in the first three seconds.
    sim.settle(RECOVERY, seconds(3));
    sim.begin_checks(schedule);
    let start = sim.now;
    let cast = sim.checks.cast.clone();
    for step in &schedule.steps {
        sim.at(
            start + millis(step.at),
            Event::Begin(Step { fault: step.fault.cast(&cast), ..*step }),
        );
    }
    let end = schedule.steps.iter().map(|step| step.at + step.lasts).max().unwrap_or_default();
    sim.run_until(start + millis(end + 1000));
    sim.settle(RECOVERY, seconds(2));
    sim.check_end();
    sim.checks.broken.map_or(Ok(()), Err)
}

/// The smallest schedule to be found that still breaks a promise.
pub fn shrink(mut schedule: Schedule, safeguards: Safeguards) -> Schedule {
    while let Some(smaller) =
        schedule.smaller().into_iter().find(|smaller| run(smaller, safeguards, false).is_err())
    {
        schedule = smaller;
    }
    schedule
}

/// Runs the random schedules with these seeds on every core. Returns those that fail, shrunk, up to
/// `most`.
pub fn explore(
    seeds: std::ops::Range<u64>,
    safeguards: Safeguards,
    most: usize,
) -> Vec<(Schedule, String)> {
    let seeds = std::sync::Mutex::new(seeds);
    let failures = std::sync::Mutex::new(Vec::new());
    let next = || seeds.lock().unwrap().next().filter(|_| failures.lock().unwrap().len() < most);
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, Into::into) {
            scope.spawn(|| {
                for schedule in std::iter::from_fn(next).map(Schedule::random) {
                    if run(&schedule, safeguards, false).is_err() {
                        let schedule = shrink(schedule, safeguards);
                        let broken = run(&schedule, safeguards, false).unwrap_err();
                        failures.lock().unwrap().push((schedule, broken));
                    }
                }
            });
        }
    });
    failures.into_inner().unwrap()
}
