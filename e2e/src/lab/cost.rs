//! What a scenario has cost, as a line of its output that the suite reads.

use std::sync::Mutex;
use std::time::{Duration, Instant};

const PREFIX: &str = "cost in milliseconds of setup and of CPU:";
/// The unit of the times in `/proc`, on every architecture.
const TICK: Duration = Duration::from_millis(10);

/// When the scenario began, and when its lab was last ready.
static TIMES: Mutex<Option<(Instant, Instant)>> = Mutex::new(None);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cost {
    pub setup: Duration,
    /// The CPU time of all programs in the sandbox. A borrowed API server is outside it.
    pub cpu: Duration,
}

impl Cost {
    pub fn in_output(output: &str) -> Option<Self> {
        let mut figures = output.split_once(PREFIX)?.1.split_whitespace();
        let mut next = || figures.next()?.parse().ok().map(Duration::from_millis);
        Some(Self { setup: next()?, cpu: next()? })
    }
}

pub(super) fn start() {
    let now = Instant::now();
    *TIMES.lock().unwrap() = Some((now, now));
}

pub fn end_setup() {
    if let Some((_, ready)) = TIMES.lock().unwrap().as_mut() {
        *ready = Instant::now();
    }
}

/// The user and system time of a process, and of the children that it has waited for, from its
/// `stat` file.
fn ticks(stat: &str) -> u32 {
    let after_name = stat.rsplit(')').next().unwrap_or_default();
    after_name
        .split_whitespace()
        .skip(11)
        .take(4)
        .filter_map(|field| field.parse::<u32>().ok())
        .sum()
}

pub(super) fn print() {
    let mut cpu = Duration::ZERO;
    for entry in std::fs::read_dir("/proc").unwrap().flatten() {
        if entry.file_name().to_string_lossy().parse::<u32>().is_ok() {
            cpu += TICK
                * ticks(&std::fs::read_to_string(entry.path().join("stat")).unwrap_or_default());
        }
    }
    let (start, ready) = TIMES.lock().unwrap().unwrap();
    println!("{PREFIX} {} {}", (ready - start).as_millis(), cpu.as_millis());
}
