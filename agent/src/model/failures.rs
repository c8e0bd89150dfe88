//! One log line for a failure, however often it repeats.

use std::collections::BTreeSet;
use std::fmt::Display;

#[derive(Default)]
pub struct FailureLog {
    failing: BTreeSet<&'static str>,
}

impl FailureLog {
    /// Logs `what` if it has failed, unless it also failed the last time.
    pub fn note<T>(&mut self, what: &'static str, result: Result<T, impl Display>) -> Option<T> {
        match &result {
            Ok(_) => drop(self.failing.remove(what)),
            Err(error) if self.failing.insert(what) => tracing::error!("{what}: {error:#}"),
            Err(_) => {}
        }
        result.ok()
    }
}
