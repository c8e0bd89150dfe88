//! What the suite prints: a line for each scenario as it ends, and a summary.

use std::cmp::Reverse;

use std::time::Instant;

use super::programs::Finished;
use crate::lab::cost::Cost;

const SLOWEST: usize = 10;
const HEADING: &str = "          time   setup     CPU";

pub struct Report {
    start: Instant,
    finished: Vec<Finished>,
}

fn line(finished: &Finished) -> String {
    let verdict = if finished.passed { "ok" } else { "FAILED" };
    let cost = match Cost::in_output(&finished.output) {
        Some(Cost { setup, cpu }) => {
            format!("{:6.1}s {:6.1}s", setup.as_secs_f64(), cpu.as_secs_f64())
        }
        None => String::new(),
    };
    format!("{verdict:6} {:6.1}s {cost:15} {}", finished.time.as_secs_f64(), finished.test.title())
}

impl Report {
    pub fn new(count: usize) -> Self {
        println!(
            "Running {count} tests. Of those that pass, only the scenarios are listed.\n{HEADING}"
        );
        Self { start: Instant::now(), finished: Vec::new() }
    }

    pub fn add(&mut self, finished: Finished) {
        if !finished.passed {
            println!("{}", finished.output);
        }
        if finished.test.is_scenario || !finished.passed {
            println!("{}", line(&finished));
        }
        self.finished.push(finished);
    }

    /// Returns the names of the tests that have failed, as an error.
    pub fn print_summary(mut self) -> Result<(), String> {
        let failed: Vec<_> = self
            .finished
            .iter()
            .filter(|test| !test.passed)
            .map(|test| test.test.title())
            .collect();
        let count = self.finished.len();
        println!(
            "\n{} of {count} tests passed, in {:.0?}.",
            count - failed.len(),
            self.start.elapsed()
        );
        self.finished.retain(|finished| finished.test.is_scenario);
        self.finished.sort_by_key(|finished| Reverse(finished.time));
        if !self.finished.is_empty() {
            println!("\nThe slowest scenarios:\n{HEADING}");
        }
        for finished in self.finished.iter().take(SLOWEST) {
            println!("{}", line(finished));
        }
        if failed.is_empty() {
            Ok(())
        } else {
            Err(format!("\nThese tests have failed:\n{}", failed.join("\n")))
        }
    }
}
