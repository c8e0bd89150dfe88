//! Runs tests, each as a process of its own, and as many at once as the machine has CPU for.
//!
//! Scenarios mostly wait, so far more of them fit than there are cores. Scenarios borrow their API
//! servers from [`shared_api`]. The run ends with its failures and its slowest
//! scenarios.

mod admission;
mod programs;
mod report;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;
use std::time::Instant;

use self::admission::{Admission, Machine};
use self::programs::{Finished, Test};
use self::report::Report;
use crate::lab::cni::real::Programs;
use crate::lab::net::{self, SWITCH};
use crate::lab::shared_api;
use crate::lab::wait::millis;

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests with one of these words in their names
    only: Vec<String>,
    /// Run the tests in a random order that this seed gives [default: the longest scenarios first]
    #[arg(long, value_name = "SEED")]
    shuffle: Option<u64>,
    /// Run this many scenarios at once [default: as many as the CPU and the memory allow]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Run the scenarios that depend on the pods' network, beside the real programs in CNI_DIR
    #[arg(long)]
    real_networks: bool,
}

/// Reads what `cargo test --no-run --message-format=json` prints from standard input, and runs the
/// tests of those programs.
pub fn run(options: &Options) -> Result<(), String> {
    let mut tests = programs::list(std::io::stdin().lock())?;
    if options.real_networks {
        Programs::find()?;
        tests = programs::on_each_network(&tests);
    }
    if !options.only.is_empty() {
        tests.retain(|test| options.only.iter().any(|word| test.title().contains(word)));
    }
    if tests.is_empty() {
        return Err(format!("no test has {} in its name", options.only.join(" or ")));
    }
    match options.shuffle {
        Some(seed) => fastrand::Rng::with_seed(seed).shuffle(&mut tests),
        None => tests.sort_by_key(Test::rank),
    }
    // The sandbox would end at any thread's panic. One in lending an API server must fail only the
    // scenario that asked for it.
    drop(std::panic::take_hook());
    net::ip(SWITCH, "link set lo up");
    shared_api::serve(tests.iter().filter(|test| test.may_borrow()).count() > 1);

    let mut report = Report::new(tests.len());
    let (sender, finished) = mpsc::channel();
    let (scenarios, others): (Vec<_>, Vec<_>) =
        tests.into_iter().partition(|test| test.is_scenario);
    let scenarios = VecDeque::from(scenarios);
    let others = Mutex::new(VecDeque::from(others));
    let machine = Machine::new();
    std::thread::scope(|scope| {
        // The other tests would use all the CPU that they get. So they have a low priority, and
        // take what the scenarios leave.
        for _ in 0..machine.cores {
            let sender = sender.clone();
            let next = || others.lock().unwrap().pop_front();
            scope.spawn(move || {
                while let Some(test) = next() {
                    sender.send(test.run()).unwrap();
                }
            });
        }
        scope.spawn(move || run_scenarios(scenarios, machine, options.jobs, &sender));
        for test in finished {
            report.add(test);
        }
    });
    report.print_summary()
}

fn run_scenarios(
    mut waiting: VecDeque<Test>,
    mut machine: Machine,
    jobs: Option<u16>,
    finished: &Sender<Finished>,
) {
    let admission = jobs
        .map_or_else(|| Admission::for_machine(&machine), |jobs| Admission::exactly(jobs.into()));
    let mut running = Vec::<JoinHandle<_>>::new();
    let mut last_start = Instant::now();
    while !waiting.is_empty() {
        running.retain(|thread| !thread.is_finished());
        if admission.allows(running.len(), last_start.elapsed(), machine.spare_share())
            && let Some(test) = waiting.pop_front()
        {
            let finished = finished.clone();
            running.push(std::thread::spawn(move || finished.send(test.run()).unwrap()));
            last_start = Instant::now();
        }
        std::thread::sleep(millis(50));
    }
}
