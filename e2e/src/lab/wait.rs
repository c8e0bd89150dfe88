//! Waiting for a condition, and watching that one holds.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// Long enough for a Lease to run out on a busy machine.
const PATIENCE: Duration = Duration::from_secs(60);
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
/// After a look that took long, the pause is longer, up to this. Looking would otherwise take the CPU from what is awaited.
const LONGEST_PAUSE: Duration = Duration::from_millis(400);

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[track_caller]
pub fn within<T>(patience: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < patience, "gave up waiting until {what}");
        sleep((4 * asked.elapsed()).clamp(BETWEEN_LOOKS, LONGEST_PAUSE));
    }
}

#[track_caller]
pub fn found<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    within(PATIENCE, what, look)
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    found(what, || holds().then_some(()));
}

#[track_caller]
pub fn throughout(span: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < span {
        assert!(holds(), "after {:.1?} it is no longer so that {what}", start.elapsed());
        sleep(4 * BETWEEN_LOOKS);
    }
}
