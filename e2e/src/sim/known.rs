//! Holdfast is known to break these promises. A schedule that meets one of them goes on, and must
//! keep all the others.

use holdfast_cluster::time::Time;

use super::Fault::{self, *};
use super::Who::Agent;
use super::process::Program;

use super::sequences::{A, B, sequence};
use super::{Features, Schedule, Shape, Sim, node_name};
use crate::lab::wait::seconds;

/// A known fault can excuse only the end of a connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ended {
    /// The connection has hung if no node has reset it.
    pub reset_by: Option<usize>,
    /// Its last answer came through this node.
    pub served_by: usize,
    pub is_udp: bool,
}

pub struct KnownFault {
    /// docs/tested.md has a row that begins with this name.
    pub name: &'static str,
    explains: fn(&Sim, Ended) -> bool,
    /// This short sequence shows the fault.
    pub sequence: fn() -> Schedule,
}

/// A fault's effect may show this long after its end.
const MOMENT: Time = seconds(5);

/// Returns whether the fault keeps this node's agent from acting on a new plan.
fn withholds_plans(fault: Fault, node: usize) -> bool {
    matches!(fault, NoApi(who) | LateWatch(who) | Stopped(who) | Frozen(who) if who == Agent(node))
}

fn with(features: Features) -> Shape {
    Shape { features: Features { probes: true, ..features }, ..Shape::default() }
}

pub const FAULTS: &[KnownFault] = &[
    KnownFault {
        name: "With BGP, the first standby leaves the plan just after the holder has died",
        explains: |sim, check| {
            let Ended { reset_by: Some(_), served_by, .. } = check else {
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
        name: "A planned move, while an agent does not hear of it",
        explains: |sim, check| {
            let Ended { reset_by: Some(node), served_by, is_udp } = check else {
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
            // An old holder whose agent does not run returns no trial, so it is passed no UDP.
            let is_untried = is_udp
                && sim.has_had(MOMENT, |fault| {
                    [Stopped(Agent(served_by)), Frozen(Agent(served_by))].contains(&fault)
                });
            // With BGP the routes can change before the plan has reached a sound agent.
            let is_overtaken = match &sim.processes[node].program {
                Some(Program::Agent(agent)) => {
                    sim.shape.features.sessions
                        && agent.spec(plan.address).is_some_and(|own| own.term < plan.term)
                }
                _ => false,
            };
            (is_behind(node) || is_swept || is_overtaken || is_untried)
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
];

impl Sim {
    /// A connection has ended. That breaks the schedule, unless a known fault explains it.
    pub(super) fn breach(&mut self, check: Ended, what: String) {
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
