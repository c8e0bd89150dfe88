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

/// In the order in which they are read, so that what a kernel said is heard before what its agent said next.
const PROTOCOLS: [u16; 4] = [codec::ARP, codec::IPV4, codec::IPV6, codec::NOTICE];
const NOTICES: usize = 3;

#[derive(Default)]
pub struct Wire {
    /// By link, and by place in [`PROTOCOLS`].
    ports: BTreeMap<(LinkId, usize), Port>,
}

impl Wire {
    /// Listens to everything on the links in use, and to other agents on the rest. A node that has no part in an
    /// address must still be able to say so, when another program on it answers for that address.
    pub fn keep(&mut self, in_use: &BTreeSet<LinkId>, all: &BTreeSet<LinkId>) -> io::Result<()> {
        self.ports.retain(|(link, place), _| in_use.contains(link) || (*place == NOTICES && all.contains(link)));
        let everything = in_use.iter().flat_map(|link| (0..PROTOCOLS.len()).map(|place| (*link, place)));
        everything.chain(all.iter().map(|link| (*link, NOTICES))).try_for_each(|key| self.open(key).map(drop))
    }

    fn open(&mut self, key @ (link, place): (LinkId, usize)) -> io::Result<&Port> {
        let Entry::Vacant(vacant) = self.ports.entry(key) else { return Ok(&self.ports[&key]) };
        vacant.insert(Port { socket: socket::open(link, PROTOCOLS[place])?, ration: 0, refill: Time::ZERO });
        Ok(&self.ports[&key])
    }

    pub fn send(&mut self, link: LinkId, frame: Frame) -> io::Result<()> {
        let bytes = codec::encode(frame);
        let place = PROTOCOLS.iter().position(|kind| bytes[12..14] == kind.to_be_bytes()).unwrap_or(NOTICES);
        self.open((link, place))?.socket.get_ref().send(&bytes).map(drop)
    }

    /// Completes when there may be frames to receive.
    pub async fn readable(&self) {
        std::future::poll_fn(|cx| {
            let mut any = Poll::Pending;
            for port in self.ports.values().filter(|port| port.ration > 0 || port.refill.is_zero()) {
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
        self.ports.values().filter(|port| port.ration == 0).map(|port| port.refill).min()
    }

    /// Asks the kernel, not the runtime, which may not have noticed yet.
    pub fn receive(&mut self, now: Time, mut hear: impl FnMut(LinkId, Frame)) {
        let mut buffer = [0; socket::LONGEST_FRAME];
        for ((link, _), port) in &mut self.ports {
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
