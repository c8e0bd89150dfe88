//! Sending and receiving frames.

pub mod codec;
pub mod groups;
pub mod ping;
mod socket;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind, Read};
use std::task::Poll;
use std::time::Duration;

use holdfast_cluster::time::Time;
use socket2::Socket;
use tokio::io::unix::AsyncFd;

use crate::frame::Frame;
use crate::ownership::LinkId;

/// A socket is read at most this many times in each [`RATION_PERIOD`]. The kernel drops the rest of a flood.
const RATION: u32 = 2500;
const RATION_PERIOD: Duration = Duration::from_millis(100);

struct Port {
    socket: AsyncFd<Socket>,
    ration: u32,
    refill: Time,
}

#[derive(Default)]
pub struct Wire {
    ports: BTreeMap<LinkId, Vec<Port>>,
}

impl Wire {
    /// Listens on exactly these links.
    pub fn keep(&mut self, links: &BTreeSet<LinkId>) -> io::Result<()> {
        self.ports.retain(|link, _| links.contains(link));
        links.iter().try_for_each(|link| self.open(*link).map(drop))
    }

    fn open(&mut self, link: LinkId) -> io::Result<&[Port]> {
        let Entry::Vacant(vacant) = self.ports.entry(link) else { return Ok(&self.ports[&link]) };
        let port = |protocol| Ok(Port { socket: socket::open(link, protocol)?, ration: 0, refill: Time::ZERO });
        // What a kernel said is heard before what its agent said next.
        vacant.insert(
            [codec::ARP, codec::IPV4, codec::IPV6, codec::NOTICE].into_iter().map(port).collect::<io::Result<_>>()?,
        );
        Ok(&self.ports[&link])
    }

    pub fn send(&mut self, link: LinkId, frame: Frame) -> io::Result<()> {
        let bytes = codec::encode(frame);
        let place = [codec::ARP, codec::IPV4, codec::IPV6].iter().position(|kind| bytes[12..14] == kind.to_be_bytes());
        self.open(link)?[place.unwrap_or(3)].socket.get_ref().send(&bytes).map(drop)
    }

    /// Completes when there may be frames to receive.
    pub async fn readable(&self) {
        std::future::poll_fn(|cx| {
            let mut any = Poll::Pending;
            for port in self.ports.values().flatten().filter(|port| port.ration > 0 || port.refill.is_zero()) {
                if let Poll::Ready(Ok(mut ready)) = port.socket.poll_read_ready(cx) {
                    ready.clear_ready();
                    any = Poll::Ready(());
                }
            }
            any
        })
        .await;
    }

    /// When a socket that has had its ration may be read again.
    pub fn deadline(&self) -> Option<Time> {
        self.ports.values().flatten().filter(|port| port.ration == 0).map(|port| port.refill).min()
    }

    /// Asks the kernel, not the runtime, which may not have noticed yet.
    pub fn receive(&mut self, now: Time, mut hear: impl FnMut(LinkId, Frame)) {
        let mut buffer = [0; socket::LONGEST_FRAME];
        for (link, ports) in &mut self.ports {
            for port in ports {
                if port.refill <= now {
                    (port.ration, port.refill) = (RATION, now + RATION_PERIOD);
                }
                while port.ration > 0 {
                    match port.socket.get_ref().read(&mut buffer) {
                        Ok(length) => codec::decode(&buffer[..length]).into_iter().for_each(|frame| hear(*link, frame)),
                        Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                        // A link that goes down leaves one error on its sockets.
                        Err(_) => {}
                    }
                    port.ration -= 1;
                }
            }
        }
    }
}
