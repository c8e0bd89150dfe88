//! Reading one socket at a bounded cost, however many frames arrive.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use holdfast_cluster::time::Time;
use socket2::Socket;
use tokio::io::unix::AsyncFd;

use super::socket;

const PERIOD: Duration = Duration::from_millis(100);
/// The most frames in a period. The kernel drops the rest of a flood.
const BUDGET: u32 = 2500;
/// Waking costs more than reading. After this many wakes in a period, the socket is read at a
/// steady pace instead.
const MOST_WAKES: u32 = 24;
const STEADY_PACE: Duration = Duration::from_millis(5);
/// The port keeps to that pace while this many more reads in a period find frames.
const STILL_BUSY: u32 = 8;

pub struct Port {
    socket: Arc<Socket>,
    /// There is no waker while the socket is read by a timer, so frames do not wake the runtime.
    waker: Option<AsyncFd<Arc<Socket>>>,
    /// How many more frames may be read in this period.
    budget: u32,
    wakes: u32,
    period_ends: Time,
    last_read: Time,
}

impl Port {
    pub fn new(socket: Socket) -> Self {
        Self {
            socket: socket.into(),
            waker: None,
            budget: 0,
            wakes: 0,
            period_ends: Time::ZERO,
            last_read: Time::ZERO,
        }
    }

    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.socket.send(frame).map(drop)
    }

    /// Whether there may be frames to receive. If not, `cx` is woken when there are, or else there
    /// is a deadline.
    pub fn is_readable(&self, cx: &mut Context) -> bool {
        let Some(Poll::Ready(Ok(mut ready))) =
            self.waker.as_ref().map(|waker| waker.poll_read_ready(cx))
        else {
            return false;
        };
        ready.clear_ready();
        true
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.waker
            .is_none()
            .then(|| if self.budget == 0 { self.period_ends } else { self.last_read + STEADY_PACE })
    }

    /// Reads the socket even if the runtime has not reported it readable, because frames may have
    /// arrived since it looked.
    pub fn receive(&mut self, now: Time, mut handle: impl FnMut(&[u8])) {
        if self.period_ends <= now {
            self.wakes = if self.wakes >= MOST_WAKES + STILL_BUSY { MOST_WAKES } else { 0 };
            self.budget = BUDGET;
            self.period_ends = now + PERIOD;
        }
        let mut buffer = [0; socket::LONGEST_FRAME];
        let before = self.budget;
        while self.budget > 0 {
            match (&*self.socket).read(&mut buffer) {
                Ok(length) => handle(&buffer[..length]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // A link that goes down leaves one error on its sockets.
                Err(_) => {}
            }
            self.budget -= 1;
        }
        self.last_read = now;
        self.wakes += u32::from(self.budget < before);
        if self.budget == 0 || self.wakes >= MOST_WAKES {
            self.waker = None;
        } else if self.waker.is_none() {
            self.waker = socket::register(self.socket.clone()).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Type};

    use super::*;

    #[tokio::test]
    async fn a_busy_socket_is_read_at_a_steady_pace_until_it_is_quiet_and_a_flood_is_limited() {
        let (wire, socket) = Socket::pair(Domain::UNIX, Type::DGRAM.nonblocking(), None).unwrap();
        let mut port = Port::new(socket);
        let mut heard = 0;
        for read in 1..=MOST_WAKES + STILL_BUSY {
            wire.send(b"frame").unwrap();
            port.receive(Time::ZERO, |_| heard += 1);
            assert_eq!(
                (heard, port.poll_timeout()),
                (read, (read >= MOST_WAKES).then_some(STEADY_PACE))
            );
        }
        port.receive(PERIOD, |_| {});
        assert_eq!(port.poll_timeout(), Some(PERIOD + STEADY_PACE));
        port.receive(2 * PERIOD, |_| {});
        assert_eq!(port.poll_timeout(), None);

        heard = 0;
        wire.send(b"flood").unwrap();
        std::future::poll_fn(
            |cx| if port.is_readable(cx) { Poll::Ready(()) } else { Poll::Pending },
        )
        .await;
        port.receive(2 * PERIOD, |frame| heard += u32::from(wire.send(frame).is_ok()));
        assert_eq!((heard, port.poll_timeout()), (BUDGET, Some(3 * PERIOD)));
    }
}
