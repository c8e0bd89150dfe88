//! When another scenario may start.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::lab::wait::millis;

/// The machine's load is measured over this time, and the last scenario that started must have had
/// as long to show in it.
const WINDOW: Duration = millis(500);
/// Another scenario starts only while the cores have this share of their time to spare.
const LEAST_SPARE: f64 = 0.1;
const MOST_PER_CORE: usize = 10;
/// What a scenario and its API server need on average, in KiB.
const MEMORY_PER_TEST: usize = 1 << 20;

pub struct Admission {
    /// This many run however busy the machine is.
    least: usize,
    most: usize,
}

impl Admission {
    pub fn exactly(jobs: usize) -> Self {
        Self { least: jobs, most: jobs }
    }

    pub fn for_machine(machine: &Machine) -> Self {
        let most = (MOST_PER_CORE * machine.cores).min(machine.free_kib / MEMORY_PER_TEST).max(1);
        Self { least: most.min(machine.cores + 1), most }
    }

    pub fn allows(&self, running: usize, since_last_start: Duration, spare_share: f64) -> bool {
        running < self.least
            || (running < self.most && since_last_start >= WINDOW && spare_share >= LEAST_SPARE)
    }
}

/// The time that all cores have spent so far, in the kernel's ticks.
struct Sample {
    at: Instant,
    spare: u64,
    total: u64,
}

pub struct Machine {
    pub cores: usize,
    free_kib: usize,
    samples: VecDeque<Sample>,
}

impl Machine {
    pub fn new() -> Self {
        let memory = std::fs::read_to_string("/proc/meminfo").unwrap();
        let free =
            memory.split_once("MemAvailable:").and_then(|(_, rest)| rest.split_whitespace().next());
        let cores = std::thread::available_parallelism().map_or(1, Into::into);
        Self { cores, free_kib: free.unwrap().parse().unwrap(), samples: VecDeque::new() }
    }

    /// The share of the last [`WINDOW`] for which the cores were idle, or ran programs of a low
    /// priority.
    pub fn spare_share(&mut self) -> f64 {
        let stat = std::fs::read_to_string("/proc/stat").unwrap();
        let ticks: Vec<u64> =
            stat.split_whitespace().skip(1).take(8).map(|field| field.parse().unwrap()).collect();
        let now =
            Sample { at: Instant::now(), spare: ticks[1] + ticks[3], total: ticks.iter().sum() };
        while self.samples.get(1).is_some_and(|sample| sample.at.elapsed() >= WINDOW) {
            self.samples.pop_front();
        }
        let first = self.samples.front().unwrap_or(&now);
        let share = now.spare.saturating_sub(first.spare) as f64
            / now.total.saturating_sub(first.total).max(1) as f64;
        self.samples.push_back(now);
        share
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tests_start_while_the_cores_have_room_and_the_memory_lasts() {
        for (gib, running, since, idle, expected) in [
            (24, 2, 0, 0.0, true),
            (24, 3, 600, 0.0, false),
            (24, 3, 600, 0.5, true),
            (24, 3, 100, 0.5, false),
            (24, 20, 600, 1.0, false),
            (4, 4, 600, 1.0, false),
            (0, 0, 0, 0.0, true),
            (0, 1, 600, 1.0, false),
        ] {
            let machine = Machine { cores: 2, free_kib: gib << 20, samples: VecDeque::new() };
            let allowed = Admission::for_machine(&machine).allows(running, millis(since), idle);
            assert_eq!(allowed, expected, "{gib} GiB, {running} running, {since} ms, {idle} idle");
        }
    }
}
