//! Holdfast is known to break these promises. A schedule that meets one of them goes on, and must
//! keep all the others.

use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use holdfast_crds::timing::AGENT_OVERDUE;

use super::Fault::{self, *};
use super::Who::Agent;
use super::process::Program;
use super::schedule::LONGEST_DELAY;
use super::sequences::{A, B, sequence};
use super::{Features, Lan, Schedule, Shape, Sim, node_name};
use crate::lab::wait::seconds;

/// A known fault can excuse only these checks.
#[derive(Clone, Copy, Debug)]
pub(super) enum Check {
    /// The address has moved more than twice while the faults stayed the same.
    Flaps { address: Address },
    /// With `stale_entry`, the router has missed a move, and a holder would answer if it asked.
    ReadyButDark { address: Address, stale_entry: bool },
    /// The connection has hung if no node has reset it. Its last answer came through `served_by`.
    ConnectionEnded { reset_by: Option<usize>, served_by: usize },
    /// With `answered_ping`, the DHCP server has withheld the address because its holder answered.
    Renumbered { answered_ping: bool },
}

pub struct KnownFault {
    /// docs/tested.md has a row that begins with this name.
    pub name: &'static str,
    explains: fn(&Sim, Check) -> bool,
    /// This short sequence shows the fault.
    pub sequence: fn() -> Schedule,
}

/// A fault's effect may show this long after its end.
const MOMENT: Time = seconds(5);

/// This record says whether the operator may have taken a node's agent for dead.
#[derive(Default)]
pub(super) struct LeaseHistory {
    renewed: Time,
    /// The last renewal that was overdue came at this time.
    recovered: Option<Time>,
}

impl LeaseHistory {
    pub fn renew(&mut self, now: Time) {
        if self.renewed + AGENT_OVERDUE < now {
            self.recovered = Some(now);
        }
        self.renewed = now;
    }

    fn has_just_lapsed(&self, now: Time) -> bool {
        self.renewed + AGENT_OVERDUE < now || self.recovered.is_some_and(|at| now < at + MOMENT)
    }
}

/// Returns whether the fault keeps this node's agent from acting on a new plan.
fn withholds_plans(fault: Fault, node: usize) -> bool {
    matches!(fault, NoApi(who) | LateWatch(who) | Stopped(who) | Frozen(who) if who == Agent(node))
}

fn with(features: Features) -> Shape {
    Shape { features: Features { probes: true, ..features }, ..Shape::default() }
}

pub const FAULTS: &[KnownFault] = &[
    KnownFault {
        name: "Two nodes cannot reach each other",
        explains: |sim, check| {
            let Check::Flaps { address } = check else { return false };
            sim.in_force().into_iter().any(|fault| match fault {
                Apart(.., lan) => lan == Lan::of(address.0),
                _ => matches!(fault, OneWay(..)),
            })
        },
        sequence: || sequence(Shape::default(), &[(0, 9000, Apart(A, B, Lan::First))], &[]),
    },
    KnownFault {
        name: "The holder is cordoned, and the other nodes' links lead nowhere",
        explains: |sim, check| {
            let Check::Flaps { address } = check else { return false };
            let nodes = || 0..sim.shape.nodes;
            let is_cordoned = |node| sim.has(Cordoned(node));
            let is_dead_end = |node| sim.has(DeadEnd(node, Lan::of(address.0)));
            nodes().any(|node| is_cordoned(node) && !is_dead_end(node)) && nodes().any(is_dead_end)
        },
        sequence: || {
            let steps = [(0, 20_000, DeadEnd(B, Lan::First)), (0, 20_000, Cordoned(A))];
            sequence(Shape { nodes: 2, ..Shape::default() }, &steps, &[])
        },
    },
    KnownFault {
        name: "A node is off the wire, and still reaches the API",
        explains: |sim, check| {
            let Check::Flaps { address } = check else { return false };
            sim.in_force().into_iter().any(|fault| match fault {
                Cut(node) | Deaf(node) | Mute(node) => sim.lasting.has_gone_to(address, node),
                DeadEnd(node, lan) => {
                    lan == Lan::of(address.0) && sim.lasting.has_gone_to(address, node)
                }
                _ => false,
            })
        },
        sequence: || {
            let shape = Shape { services: 4, rebalance: true, ..Shape::default() };
            sequence(shape, &[(0, 45_000, Deaf(B))], &[])
        },
    },
    KnownFault {
        name: "A link keeps losing frames",
        explains: |sim, check| {
            let loses = |fault| match fault {
                // A reply that is later than `timeout` allows for counts as lost.
                SlowWire(delay) => delay > LONGEST_DELAY,
                _ => matches!(fault, Loss(_)),
            };
            matches!(check, Check::Flaps { .. }) && sim.in_force().into_iter().any(loses)
        },
        sequence: || {
            sequence(Shape { bgp: true, ..Shape::default() }, &[(0, 40_000, Loss(37))], &[])
        },
    },
    KnownFault {
        name: "An agent with BGP restarts",
        explains: |sim, check| {
            let ends_session = |fault| matches!(fault, Stopped(Agent(_)) | Frozen(Agent(_)));
            matches!(check, Check::ConnectionEnded { reset_by: Some(_), .. })
                && sim.shape.features.sessions
                && sim.has_had(MOMENT, ends_session)
        },
        sequence: || {
            let shape = with(Features { connections: true, sessions: true, ..Features::default() });
            sequence(Shape { bgp: true, ..shape }, &[(0, 3000, Stopped(Agent(A)))], &[])
        },
    },
    KnownFault {
        name: "With BGP, the first standby leaves the plan just after the holder has died",
        explains: |sim, check| {
            let Check::ConnectionEnded { reset_by: Some(_), served_by } = check else {
                return false;
            };
            let plan = sim.checks.first.and_then(|address| sim.spec(address));
            sim.shape.features.sessions
                && sim.has_had(MOMENT, |fault| fault == Crashed(served_by))
                && plan.is_some_and(|plan| plan.is_holder(&node_name(served_by)))
                && sim.has_had(seconds(10), |fault| matches!(fault, Drained(_) | Cordoned(_)))
        },
        sequence: || {
            let features = Features {
                connections: true,
                replicate: true,
                sessions: true,
                ..Features::default()
            };
            let steps = [(0, 12_000, Crashed(A)), (50, 4000, Drained(B))];
            sequence(Shape { nodes: 4, bgp: true, ..with(features) }, &steps, &[])
        },
    },
    KnownFault {
        name: "A node with connections loses only the API",
        explains: |sim, check| {
            let Check::ConnectionEnded { reset_by: Some(_), served_by } = check else {
                return false;
            };
            let agent = Agent(served_by);
            sim.machines[served_by].lease.has_just_lapsed(sim.now)
                && sim.has_had(MOMENT, |fault| [NoApi(agent), SlowWrites(agent)].contains(&fault))
        },
        sequence: || {
            let shape = with(Features { connections: true, ..Features::default() });
            sequence(shape, &[(0, 35_000, NoApi(Agent(A)))], &[])
        },
    },
    KnownFault {
        name: "A planned move, while an agent does not hear of it",
        explains: |sim, check| {
            let Check::ConnectionEnded { reset_by: Some(node), served_by } = check else {
                return false;
            };
            let Some(plan) = sim.checks.first.and_then(|address| sim.spec(address)) else {
                return false;
            };
            let is_behind = |node| sim.has_had(MOMENT, |fault| withholds_plans(fault, node));
            let holder_is_behind = (0..sim.shape.nodes)
                .any(|node| plan.is_holder(&node_name(node)) && is_behind(node));
            // A node with an old plan has no chain, or else the old holder has handed its
            // connections to a successor that has not claimed the address.
            let is_swept = sim.shape.features.replicate && node == served_by && holder_is_behind;
            // With BGP the routes can change before the plan has reached a sound agent.
            let is_overtaken = match &sim.processes[node].program {
                Some(Program::Agent(agent)) => {
                    sim.shape.features.sessions
                        && agent.spec(plan.address).is_some_and(|own| own.term < plan.term)
                }
                _ => false,
            };
            (is_behind(node) || is_swept || is_overtaken)
                && sim.has_had(Time::MAX, |fault| {
                    matches!(fault, Move(_) | Drained(_) | Cordoned(_) | NotReady(_))
                })
        },
        sequence: || {
            let shape =
                with(Features { connections: true, replicate: true, ..Features::default() });
            sequence(shape, &[(0, 5000, NoApi(Agent(B))), (5, 3000, Drained(A))], &[])
        },
    },
    KnownFault {
        name: "The last node that can have an address has a link that leads nowhere",
        explains: |sim, check| {
            let Check::ReadyButDark { address, stale_entry: false } = check else { return false };
            let is_dead_end =
                |node: &usize| sim.has(DeadEnd(*node, Lan::of(address.0))) || sim.has(Cut(*node));
            let holders = sim.checks.holders(address);
            !holders.is_empty()
                && holders.iter().all(is_dead_end)
                && (0..sim.shape.nodes).all(|node| {
                    is_dead_end(&node) || sim.has(Crashed(node)) || sim.has(Drained(node))
                })
        },
        sequence: || {
            let steps = [(0, 50_000, DeadEnd(B, Lan::First)), (0, 50_000, Drained(A))];
            sequence(Shape { nodes: 2, ..with(Features::default()) }, &steps, &[])
        },
    },
    KnownFault {
        name: "The router misses the announcements of a move",
        explains: |sim, check| {
            matches!(check, Check::ReadyButDark { stale_entry: true, .. })
                && sim.has_had(Time::MAX, |fault| fault == RouterDeaf)
        },
        sequence: || {
            let steps = [(0, 4000, RouterDeaf), (0, 1, Move(B))];
            sequence(with(Features::default()), &steps, &[])
        },
    },
    KnownFault {
        name: "dnsmasq loses its leases",
        explains: |sim, check| {
            matches!(check, Check::Renumbered { answered_ping: true })
                && sim.has_had(Time::MAX, |fault| {
                    // A lease also runs out while the server or the holder cannot renew it.
                    matches!(
                        fault,
                        LeasesLost | DhcpDown | RouterDeaf | Stopped(Agent(_)) | Frozen(Agent(_))
                    )
                })
        },
        sequence: || {
            let shape = with(Features { dhcp: true, ping_check: true, ..Features::default() });
            sequence(shape, &[(0, 1, LeasesLost)], &[])
        },
    },
];

impl Sim {
    /// A check has failed. That breaks the schedule, unless a known fault explains it.
    pub(super) fn breach(&mut self, check: Check, what: String) {
        match FAULTS.iter().find(|fault| (fault.explains)(self, check)) {
            Some(fault) => {
                self.say(format_args!("KNOWN {what}: {}", fault.name));
                self.checks.known.insert(fault.name);
            }
            None => self.break_promise(what),
        }
    }

    pub(super) fn in_force(&self) -> Vec<Fault> {
        self.faults.iter().map(|pair| pair.0).collect()
    }

    /// Returns whether such a fault is in force, or ended no longer ago than this.
    fn has_had(&self, within: Time, is_such: impl Fn(Fault) -> bool) -> bool {
        self.history
            .iter()
            .any(|(fault, end)| self.now.saturating_sub(*end) <= within && is_such(*fault))
    }
}
