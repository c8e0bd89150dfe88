//! Waiting for a condition, and watching that one holds.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// A Lease runs out within this time, even on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(60);
const BETWEEN_LOOKS: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Looks less often the longer a look takes and the longer the wait lasts. Looking at a steady rate
/// would cost more CPU than the programs that are watched.
#[track_caller]
pub fn within<T>(patience: Duration, what: &str, look: impl FnMut() -> Option<T>) -> T {
    poll(patience, LONGEST_PAUSE, what, look)
}

/// Looks twenty times a second, for a look that asserts something on the way or whose time is
/// measured.
#[track_caller]
pub fn closely<T>(patience: Duration, what: &str, look: impl FnMut() -> Option<T>) -> T {
    poll(patience, BETWEEN_LOOKS, what, look)
}

#[track_caller]
fn poll<T>(
    patience: Duration,
    longest_pause: Duration,
    what: &str,
    mut look: impl FnMut() -> Option<T>,
) -> T {
    let start = Instant::now();
    loop {
        let asked = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < patience, "gave up waiting until {what}");
        sleep((8 * asked.elapsed()).max(start.elapsed() / 5).clamp(BETWEEN_LOOKS, longest_pause));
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
pub fn closely_until(what: &str, mut holds: impl FnMut() -> bool) {
    closely(PATIENCE, what, || holds().then_some(()));
}

#[track_caller]
pub fn throughout(span: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while start.elapsed() < span {
        assert!(holds(), "after {:.1?} it is no longer so that {what}", start.elapsed());
        sleep(4 * BETWEEN_LOOKS);
    }
}
