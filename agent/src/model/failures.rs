//! One log line for a failure, however often it repeats.

use std::collections::BTreeSet;
use std::fmt::Display;

use super::maps::SetOrRemove;

#[derive(Default)]
pub struct FailureLog {
    failing: BTreeSet<&'static str>,
}

impl FailureLog {
    /// Logs `what` if it has failed, unless it also failed the last time.
    pub fn note<T>(&mut self, what: &'static str, result: Result<T, impl Display>) -> Option<T> {
        let was_failing = self.failing.set(what, result.is_err());
        if !was_failing && let Err(error) = &result {
            tracing::error!("{what}: {error:#}");
        }
        result.ok()
    }
}
