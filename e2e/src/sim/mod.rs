//! The operator's and the agents' real deciding code runs in virtual time, over models of the API,
//! the wire, the kernels and the routers.
//!
//! A [`Schedule`] of faults runs the same way every time. [`checks`] judges every step against the
//! promises, and [`known`] lists where Holdfast is known to break them.

mod api;
mod avoidance;
mod bgp;
mod checks;
mod cilium;
mod clients;
mod dhcp;
mod disk;
mod egress;
mod explore;
mod faults;
mod flows;
mod harm;
mod host;
pub mod known;
mod lasting;
mod pods;
pub mod precedence;
mod process;
mod random;
mod random_features;
mod reconnect;
mod rest;
mod router;
pub mod scale;
mod schedule;
pub mod sequences;
mod sickness;
mod store;
mod tracker;
mod upnp;
mod wire;

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::call::{Call, Kind};
use holdfast_cluster::safeguard::Safeguards;
use holdfast_cluster::time::Time;
use holdfast_crds::{Address, names};
use serde_json::{Value, json};

pub use self::explore::{Exploration, Outcome, explore, outcome, run};
use self::process::{Message, Process};
pub use self::schedule::{Expect, Fault, Features, Lan, Schedule, Shape, Step, Who};
use self::wire::Machine;
use crate::lab::wait::{millis, seconds};

const OPERATORS: usize = 2;
/// The cluster has this long to recover once every fault has ended.
const RECOVERY: Duration = seconds(75);
pub const CONTROL_PLANE: &str = "198.18.63.1";
/// This address sorts after the Services' IPv4 addresses on the first link.
const EGRESS: &str = "198.18.200.1";
/// The trackers, the BGP sessions and the clients with connections act this often.
const TICK: Duration = millis(50);

enum Event {
    /// A frame leaves the switch. The sender is absent for the router and the switch.
    Frame(Option<usize>, holdfast_agent::model::frame::Frame),
    /// A foreign host sends a frame.
    Send(holdfast_agent::model::frame::Frame),
    /// A call reaches the API. Its caller is absent if that has given up.
    Land(Call, Option<api::Caller>),
    /// A message reaches one incarnation of a process.
    Message(usize, u32, Message),
    Watch(usize, api::Feed),
    Wake(usize),
    Lapse(usize, Address),
    /// A node's Cilium looks at its Node.
    CopyLabels(usize),
    CreateService,
    /// The kubelet reports the IP of the node's new pod.
    ReportPodIp(usize),
    Tick,
    /// A client tries every Service's address.
    Probe,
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
    /// A restore of etcd goes back to this backup.
    snapshot: Option<store::Store>,
    machines: Vec<Machine>,
    /// Each node's agent or static pod comes first, then the operators, and then any static pods
    /// beside the agents.
    processes: Vec<Process>,
    /// These faults are in force, each until its time.
    faults: Vec<(Fault, Time)>,
    /// These faults have begun so far, and each has the time of its end.
    history: Vec<(Fault, Time)>,
    /// The switch believes this, if it answers ARP.
    cache: BTreeMap<Address, holdfast_crds::Mac>,
    /// Each sender's latest frame arrives at this time.
    last_frame: BTreeMap<holdfast_crds::Mac, Time>,
    checks: checks::Checks,
    harm: harm::Harm,
    lasting: lasting::Lasting,
    unchecked: reconnect::Unchecked,
    router: router::Router,
    clients: clients::Clients,
    dhcp: dhcp::Server,
    upnp: upnp::Gateway,
    /// This many Services have been created.
    services: usize,
    /// These Services are deleted for the time being, and had these addresses.
    deleted: BTreeMap<usize, Vec<String>>,
    /// The simulation prints what happens.
    trace: bool,
}

pub fn node_name(node: usize) -> String {
    format!("n{node}")
}

fn node_number(name: &str) -> usize {
    name[1..].parse().unwrap()
}

/// Returns the addresses that a Service publishes, apart from the router's outside address.
fn own_addresses(service: &Value) -> Vec<Address> {
    let ingress = service["status"]["loadBalancer"]["ingress"].as_array().into_iter().flatten();
    let ips = ingress.filter_map(|entry| entry["ip"].as_str()).filter(|ip| *ip != upnp::OUTSIDE);
    ips.filter_map(|ip| ip.parse().ok()).collect()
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
            history: Default::default(),
            lasting: Default::default(),
            unchecked: Default::default(),
            router: Default::default(),
            clients: Default::default(),
            dhcp: Default::default(),
            upnp: Default::default(),
            services: 0,
            deleted: BTreeMap::new(),
            trace,
        };
        for node in 0..shape.nodes {
            sim.register(node);
        }
        sim.create_pools();
        if shape.features.selectors {
            sim.create_pods();
        }
        if shape.features.connections || shape.features.sessions {
            sim.at(TICK, Event::Tick);
        }
        if shape.features.probes {
            sim.at(Time::ZERO, Event::Probe);
        }
        for process in 0..sim.processes.len() {
            sim.start(process);
        }
        sim.run_until(millis(500));
        for _ in 0..shape.services {
            sim.create_service(&[]);
        }
        sim
    }

    fn create_pools(&mut self) {
        let shape = self.shape;
        let mut spec = json!({"addresses": ["198.18.64.0/18", "2001:db8::100/120"]});
        if shape.rebalance {
            spec["rebalance"] = true.into();
        }
        if shape.control_plane {
            spec["controlPlane"] = json!({"addresses": [CONTROL_PLANE]});
        }
        if shape.bgp {
            spec["mode"] = "BGP".into();
            let mut peer =
                json!({"address": wire::router_address(), "asn": 64512, "localAsn": 64513});
            if shape.features.sessions {
                peer["holdTime"] = bgp::HOLD_TIME.into();
            }
            // The router's hashing would move connections between nodes that are all active.
            if shape.features.connections {
                spec["bgp"] = json!({"singleActive": true});
            }
            self.write(Kind::Peer.named("router").create(json!({"spec": peer}))).unwrap();
        }
        if shape.egress {
            spec["egress"] = json!([{"name": "out", "address": EGRESS}]);
            self.install_cilium();
        }
        if shape.features.replicate {
            spec["connections"] = json!({"replicate": true});
        }
        if shape.features.spread {
            spec["connections"]["spread"] = true.into();
        }
        if shape.features.dhcp {
            spec["addresses"] = json!([]);
            spec["dhcp"] = json!({});
        }
        if shape.features.upnp {
            spec["upnp"] = true.into();
        }
        if shape.features.two_links {
            let addresses = ["198.19.64.0/18", "2001:db8:1::100/120"];
            let second = json!({"addresses": addresses, "autoAssign": false});
            self.write(Kind::Pool.named("second").create(json!({"spec": second}))).unwrap();
        }
        self.write(Kind::Pool.named("lan").create(json!({"spec": spec}))).unwrap();
    }

    fn register(&mut self, node: usize) {
        let labels = json!({"node-role.kubernetes.io/control-plane": ""});
        // A restore of etcd may have brought the Node back already.
        let _ = self.write(
            Kind::Node.named(node_name(node)).create(json!({"metadata": {"labels": labels}, "spec": {"podCIDRs": [format!("10.244.{node}.0/24")]}})),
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
        let mut annotations = json!({names::ADDRESSES: requested.join(",")});
        let mut port = 80;
        if self.shape.features.upnp {
            annotations[names::UPNP] = "true".into();
            // The router can forward each of its ports to only one address.
            port += self.services;
        }
        if self.shape.features.two_links && self.services % 2 == 1 && requested.is_empty() {
            annotations[names::POOL] = "second".into();
        }
        let mut spec = json!({
        "type": "LoadBalancer",
            "ipFamilies": families,
            "externalTrafficPolicy": policy,
            "ports": [{"port": port}],
        });
        if self.shape.features.connections {
            spec["ports"] = json!([{"name": "tcp", "port": port}, {"name": "udp", "port": port, "protocol": "UDP"}]);
        }
        let object = json!({"metadata": {"annotations": annotations}, "spec": spec});
        self.write(
            Kind::Service.named(format!("s{}", self.services)).within("default").create(object),
        )
        .unwrap();
        self.services += 1;
        self.write_endpoints();
    }

    /// Returns the Services' own addresses, each with its Service.
    fn published(&self) -> impl Iterator<Item = (Address, &Value)> {
        self.store.all(Kind::Service).flat_map(|service| {
            own_addresses(service).into_iter().map(|address| (address, &**service))
        })
    }

    /// Returns the address that the next Service will get, which is the first that none has had.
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
                Event::Watch(process, feed) => self.deliver_changes(process, feed),
                Event::Wake(process) => self.wake(process),
                Event::Lapse(node, address) => self.lapse(node, address),
                Event::CopyLabels(node) => self.copy_labels(node),
                Event::CreateService => self.create_service(&[]),
                Event::ReportPodIp(node) => self.report_pod_ip(node),
                Event::Tick => self.tick(),
                Event::Probe => self.probe(),
                Event::Begin(step) => self.begin(step),
                Event::End(fault) => self.end(fault),
            }
            self.check_step();
        }
        self.now = self.now.max(end);
    }

    fn tick(&mut self) {
        self.at(self.now + TICK, Event::Tick);
        for node in 0..self.shape.nodes {
            if self.shape.features.sessions {
                self.run_session(node);
            }
            if self.shape.features.connections {
                self.run_tracker(node);
            }
        }
        if self.shape.features.connections {
            self.run_clients();
            self.check_avoidance();
        }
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
