//! The real clock.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::time::{Calendar, Time};

/// The clock counts time spent suspended, so that a program notices having been paused.
#[derive(Clone, Copy)]
pub struct Clock {
    start: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self { start: since_boot() }
    }

    /// The machine's date may be stepped at any time, so a program asks again in each turn of its
    /// loop.
    pub fn calendar(&self) -> Calendar {
        let date = Timestamp::now();
        Calendar(date.checked_sub(self.now()).unwrap_or(date))
    }

    pub fn now(&self) -> Time {
        since_boot().saturating_sub(self.start)
    }

    pub async fn sleep_until(&self, deadline: Time) {
        match deadline.saturating_sub(self.now()) {
            // A sleep, however short, would wait for the timer's next millisecond.
            Duration::ZERO => tokio::task::yield_now().await,
            rest => tokio::time::sleep(rest).await,
        }
    }
}

pub fn since_boot() -> Duration {
    nix::time::ClockId::CLOCK_BOOTTIME
        .now()
        .map(Duration::from)
        .expect("Linux has had CLOCK_BOOTTIME since 2.6.39")
}
