//! Runs tests, each as a process of its own, and as many at once as the machine has CPU for.
//!
//! Scenarios mostly wait, so far more of them fit than there are cores. They borrow their API servers from
//! [`shared_api`]. The run ends with its failures, its known faults and its slowest scenarios.

mod admission;
mod programs;
mod report;

use std::collections::VecDeque;
use std::sync::mpsc;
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
    /// Run only the tests with this word in their names
    only: Option<String>,
    /// Run the tests in a random order that this seed gives [default: the longest scenarios first]
    #[arg(long, value_name = "SEED")]
    shuffle: Option<u64>,
    /// Run this many tests at once [default: as many as the CPU and the memory allow]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    jobs: Option<u16>,
    /// Run the scenarios that depend on the pods' network, beside the real programs in CNI_DIR
    #[arg(long)]
    real_networks: bool,
}

/// Reads what `cargo test --no-run --message-format=json` prints from standard input, and runs the tests of those programs.
pub fn run(options: &Options) -> Result<(), String> {
    let mut tests = programs::list(std::io::stdin().lock())?;
    if options.real_networks {
        Programs::find()?;
        tests = programs::on_each_network(&tests);
    }
    if let Some(word) = &options.only {
        tests.retain(|test| test.title().contains(word));
    }
    if tests.is_empty() {
        return Err(format!("no test has {:?} in its name", options.only.as_deref().unwrap_or_default()));
    }
    match options.shuffle {
        Some(seed) => fastrand::Rng::with_seed(seed).shuffle(&mut tests),
        None => tests.sort_by_key(Test::rank),
    }
    net::ip(SWITCH, "link set lo up");

    let mut report = Report::new(tests.len());
    // Tests that use all the CPU they get would starve the scenarios, so they go first. The one scenario that saturates the
    // cores on purpose runs beside them.
    let (mut hungry, scenarios): (Vec<_>, Vec<_>) = tests.into_iter().partition(Test::is_hungry);
    hungry.sort_by_key(|test| !test.is_scenario);
    let cores = Machine::new().cores;
    // Starting API servers is hungry work too.
    let has_many_scenarios = scenarios.len() > 10 * cores;
    shared_api::serve(if has_many_scenarios && !hungry.is_empty() { 2 * cores } else { 0 });
    let jobs = options.jobs.map(usize::from);
    run_all(hungry.into(), Some(jobs.unwrap_or(2 * cores + 1)), &mut report);
    run_all(scenarios.into(), jobs, &mut report);
    report.print_summary()
}

fn run_all(mut waiting: VecDeque<Test>, jobs: Option<usize>, report: &mut Report) {
    let mut machine = Machine::new();
    let admission = jobs.map_or_else(|| Admission::for_machine(&machine), Admission::exactly);
    let (sender, finished) = mpsc::channel::<Finished>();
    let mut running = 0;
    let mut last_start = Instant::now();
    while running > 0 || !waiting.is_empty() {
        let idle = machine.idle_share();
        while admission.allows(running, last_start.elapsed(), idle)
            && let Some(test) = waiting.pop_front()
        {
            let sender = sender.clone();
            std::thread::spawn(move || sender.send(test.run()));
            running += 1;
            last_start = Instant::now();
        }
        if let Ok(test) = finished.recv_timeout(millis(100)) {
            running -= 1;
            report.add(test);
        }
    }
}
