//! Runs schedules, and shrinks those that fail.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Mutex;

use holdfast_cluster::safeguard::Safeguards;

use super::{Event, RECOVERY, Schedule, Sim, Step};
use crate::lab::wait::{millis, seconds};

pub struct Outcome {
    /// This promise was broken first, apart from the known faults.
    pub broken: Option<String>,
    /// The schedule has met the known faults of these names.
    pub known: BTreeSet<&'static str>,
}

#[derive(Default)]
pub struct Exploration {
    /// Each of these schedules has been shrunk, and breaks this promise.
    pub failures: Vec<(Schedule, String)>,
    /// Each known fault was met in this many schedules.
    pub known: BTreeMap<&'static str, usize>,
}

pub fn outcome(schedule: &Schedule, safeguards: Safeguards, trace: bool) -> Outcome {
    let mut sim = Sim::new(schedule.shape, safeguards, trace);
    // Nodes find their witnesses in the first three seconds.
    sim.settle(RECOVERY, seconds(3));
    sim.begin_checks(schedule);
    if schedule.shape.features.connections {
        // The clients' connections are older than a second when the first fault comes.
        sim.run_until(sim.now + millis(1500));
        sim.begin_checks(schedule);
    }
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
    sim.await_clients();
    sim.check_end();
    Outcome { broken: sim.checks.broken, known: sim.checks.known }
}

/// Runs a schedule, and returns the first promise that is broken, apart from the known faults.
pub fn run(schedule: &Schedule, safeguards: Safeguards, trace: bool) -> Result<(), String> {
    outcome(schedule, safeguards, trace).broken.map_or(Ok(()), Err)
}

/// Returns the smallest schedule to be found that still breaks a promise.
fn shrink(mut schedule: Schedule, safeguards: Safeguards) -> Schedule {
    while let Some(smaller) =
        schedule.smaller().into_iter().find(|smaller| run(smaller, safeguards, false).is_err())
    {
        schedule = smaller;
    }
    schedule
}

/// Runs the random schedules with these seeds on every core, until `most` of them have failed.
pub fn explore(seeds: Range<u64>, safeguards: Safeguards, most: usize) -> Exploration {
    let seeds = Mutex::new(seeds);
    let found = Mutex::new(Exploration::default());
    let next = || {
        let has_enough = found.lock().unwrap().failures.len() >= most;
        if has_enough { None } else { seeds.lock().unwrap().next() }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, Into::into) {
            scope.spawn(|| {
                for schedule in std::iter::from_fn(next).map(Schedule::random) {
                    let Outcome { broken, known } = outcome(&schedule, safeguards, false);
                    for name in known {
                        *found.lock().unwrap().known.entry(name).or_default() += 1;
                    }
                    if broken.is_some() {
                        let schedule = shrink(schedule, safeguards);
                        let broken = run(&schedule, safeguards, false).unwrap_err();
                        found.lock().unwrap().failures.push((schedule, broken));
                    }
                }
            });
        }
    });
    found.into_inner().unwrap()
}
