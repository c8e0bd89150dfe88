//! The main loop's timer. Tokio's own wakes a second time for any wait of over 64 ms, and at rest
//! waking is the main cost.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use holdfast_cluster::time::Time;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use tokio::io::unix::AsyncFd;

use super::wire::register;

pub struct Alarm {
    timer: TimerFd,
    waker: AsyncFd<Arc<OwnedFd>>,
    set_for: Option<Time>,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        let timer = TimerFd::new(
            ClockId::CLOCK_BOOTTIME,
            TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC,
        )?;
        let waker = register(Arc::new(timer.as_fd().try_clone_to_owned()?))?;
        Ok(Self { timer, waker, set_for: None })
    }

    /// Completes at the deadline, or earlier if a wait that was cancelled has run out since.
    pub async fn wait(&mut self, deadline: Time, now: Time) -> io::Result<()> {
        if deadline <= now {
            tokio::task::yield_now().await;
            return Ok(());
        }
        if self.set_for.replace(deadline) != Some(deadline) {
            self.timer
                .set(Expiration::OneShot((deadline - now).into()), TimerSetTimeFlags::empty())?;
        }
        self.waker.readable().await?.clear_ready();
        self.set_for = None;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;
    use holdfast_cluster::clock::Clock;

    use super::*;

    #[tokio::test]
    async fn it_rings_for_each_deadline_and_a_nearer_one_replaces_a_cancelled_one() {
        let mut alarm = Alarm::new().unwrap();
        let clock = Clock::start();
        assert!(alarm.wait(Duration::from_secs(3600), clock.now()).now_or_never().is_none());
        for _ in 0..3 {
            let deadline = clock.now() + Duration::from_millis(2);
            let wait =
                tokio::time::timeout(Duration::from_secs(60), alarm.wait(deadline, clock.now()));
            wait.await.unwrap().unwrap();
            assert!(clock.now() >= deadline);
        }
    }
}
