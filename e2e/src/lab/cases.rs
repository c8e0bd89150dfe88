//! Several cases in one lab, because a lab costs more than most cases do.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use super::Lab;

/// If this variable is set, only the cases with its word in their names run.
const VARIABLE: &str = "HOLDFAST_CASE";

/// Runs cases in turn. One that fails does not hide the rest, and fails the scenario at its end.
pub struct Cases<'a> {
    lab: &'a Lab,
    failed: Vec<&'static str>,
}

impl<'a> Cases<'a> {
    pub fn of(lab: &'a Lab) -> Self {
        Self { lab, failed: Vec::new() }
    }

    /// `case` is a function, whose name says what must be so. It leaves the lab fit for the next.
    pub fn run<F: FnOnce(&Lab)>(&mut self, case: F) {
        let name = std::any::type_name::<F>().rsplit("::").next().unwrap();
        if std::env::var(VARIABLE).is_ok_and(|word| !name.contains(&word)) {
            return;
        }
        let start = Instant::now();
        let has_passed = catch_unwind(AssertUnwindSafe(|| case(self.lab))).is_ok();
        let verdict = if has_passed { "passed" } else { "FAILED" };
        eprintln!("=== {name} {verdict} in {:.1?}", start.elapsed());
        if !has_passed {
            self.lab.print_egress();
            self.failed.push(name);
        }
    }
}

impl Drop for Cases<'_> {
    fn drop(&mut self) {
        assert!(self.failed.is_empty() || std::thread::panicking(), "failed: {:?}", self.failed);
    }
}
