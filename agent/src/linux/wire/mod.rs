//! Sending and receiving frames.

pub(super) mod build;
pub mod codec;
pub mod groups;
pub mod hints;
pub mod icmp;
pub mod ping;
mod port;
pub(super) mod socket;
pub mod trial;
pub mod udp;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::task::Poll;

use holdfast_cluster::time::Time;

pub use self::build::ECHO_ID;
use self::port::Port;
pub use self::socket::register;
use crate::model::frame::Frame;
use crate::model::network::LinkId;

/// The protocols are read in this order, so that what a kernel said is heard before what its agent
/// said next.
const PROTOCOLS: [u16; 4] = [codec::ARP, codec::IPV4, codec::IPV6, codec::NOTICE];
const NOTICES: usize = 3;

#[derive(Default)]
pub struct Wire {
    /// The open ports, by link and by place in [`PROTOCOLS`].
    ports: BTreeMap<(LinkId, usize), Port>,
}

impl Wire {
    /// Listens to everything on the links in use, and to other agents on the rest. A node that has
    /// no part in an address must still be able to say so, when another program on it answers for
    /// that address.
    pub fn keep(&mut self, in_use: &BTreeSet<LinkId>, all: &BTreeSet<LinkId>) -> io::Result<()> {
        self.ports.retain(|(link, place), _| {
            in_use.contains(link) || (*place == NOTICES && all.contains(link))
        });
        let everything =
            in_use.iter().flat_map(|link| (0..PROTOCOLS.len()).map(|place| (*link, place)));
        for key in everything.chain(all.iter().map(|link| (*link, NOTICES))) {
            self.open(key)?;
        }
        Ok(())
    }

    fn open(&mut self, key @ (link, place): (LinkId, usize)) -> io::Result<&mut Port> {
        Ok(match self.ports.entry(key) {
            Entry::Occupied(port) => port.into_mut(),
            Entry::Vacant(vacant) => {
                vacant.insert(Port::new(socket::open(link, PROTOCOLS[place])?))
            }
        })
    }

    pub fn send(&mut self, link: LinkId, frame: Frame) -> io::Result<()> {
        let bytes = codec::encode(frame);
        let place = PROTOCOLS
            .iter()
            .position(|kind| bytes[12..14] == kind.to_be_bytes())
            .unwrap_or(NOTICES);
        self.open((link, place))?.send(&bytes)
    }

    /// Completes when there may be frames to receive.
    pub async fn readable(&self) {
        std::future::poll_fn(|cx| {
            match self.ports.values().filter(|port| port.is_readable(cx)).count() {
                0 => Poll::Pending,
                _ => Poll::Ready(()),
            }
        })
        .await;
    }

    /// When a busy socket, which is read by a timer, is due again.
    pub fn poll_timeout(&self) -> Option<Time> {
        self.ports.values().filter_map(Port::poll_timeout).min()
    }

    pub fn receive(&mut self, now: Time, mut handle: impl FnMut(LinkId, Frame)) {
        for ((link, _), port) in &mut self.ports {
            port.receive(now, |bytes| {
                if let Some(frame) = codec::decode(bytes) {
                    handle(*link, frame);
                }
            });
        }
    }
}
