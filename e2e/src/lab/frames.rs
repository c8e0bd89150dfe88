//! Raw frames on a host's link.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use holdfast_agent::linux::wire::codec;
use holdfast_agent::model::frame::{Body, Frame, Notice};
use holdfast_crds::{Address, Mac};
use nix::sys::socket::{bind, getsockopt, setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};

use crate::lab::net;

/// A tap hears every frame on the link from the moment that it is opened.
pub struct Tap(Socket);

impl Tap {
    pub fn open(host: &str, link: &str) -> Self {
        net::on(host, || {
            let every_protocol = Protocol::from(i32::from((libc::ETH_P_ALL as u16).to_be()));
            let socket = Socket::new(Domain::PACKET, Type::RAW, Some(every_protocol)).unwrap();
            let addresses =
                nix::ifaddrs::getifaddrs().unwrap().filter(|found| found.interface_name == link);
            let address = addresses
                .filter_map(|found| found.address?.as_link_addr().copied())
                .next()
                .unwrap();
            bind(socket.as_raw_fd(), &address).unwrap();
            let room = 64 * getsockopt(&socket, sockopt::RcvBuf).unwrap();
            setsockopt(&socket, sockopt::RcvBufForce, &room)
                .or(setsockopt(&socket, sockopt::RcvBuf, &room))
                .unwrap();
            socket.set_nonblocking(true).unwrap();
            setsockopt(&socket, sockopt::ReceiveTimestamp, &true).unwrap();
            Self(socket)
        })
    }

    pub fn send(&self, frame: &[u8]) {
        let _ = self.0.send(frame);
    }

    /// The next frame, if one comes within a second.
    pub fn await_frame(&self) -> Option<Vec<u8>> {
        use nix::poll::{PollFd, PollFlags, poll};
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], 1000_u16).ok()?;
        self.next_frame().map(|timed| timed.1)
    }

    fn next_frame(&self) -> Option<(Duration, Vec<u8>)> {
        use nix::sys::socket::{ControlMessageOwned::ScmTimestamp, MsgFlags, recvmsg};
        let mut buffer = [0; 2048];
        let mut control = nix::cmsg_space!(nix::sys::time::TimeVal);
        let mut slices = [std::io::IoSliceMut::new(&mut buffer)];
        let message =
            recvmsg::<()>(self.0.as_raw_fd(), &mut slices, Some(&mut control), MsgFlags::empty())
                .ok()?;
        let (Some(ScmTimestamp(time)), length) = (message.cmsgs().ok()?.next(), message.bytes)
        else {
            return None;
        };
        Some((
            Duration::new(time.tv_sec() as u64, time.tv_usec() as u32 * 1000),
            buffer[..length].to_vec(),
        ))
    }

    /// The frames since the last call.
    pub fn frames(&self) -> Vec<Vec<u8>> {
        self.timed_frames().into_iter().map(|timed| timed.1).collect()
    }

    /// The frames since the last call, each with the time at which the kernel saw it.
    pub fn timed_frames(&self) -> Vec<(Duration, Vec<u8>)> {
        std::iter::from_fn(|| self.next_frame()).collect()
    }
}

/// Endless frames about these addresses from made-up hosts to a node, half of them damaged.
pub fn flood(node: &str, addresses: &[&str]) -> impl Iterator<Item = Vec<u8>> {
    let to = Mac::try_from(net::LAN.mac(node)).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    std::iter::repeat_with(move || {
        let from = Mac([6, 0, 0, random.u8(..), random.u8(..), random.u8(..)]);
        let target = addresses[random.usize(..addresses.len())].parse().unwrap();
        let bodies = [
            Body::Solicit { target, asker: None },
            Body::Answer { target, asker: None },
            Body::EchoReply { source: target, target },
            Body::Notice(Address(target), Notice::Gone { term: i64::MAX, freed: true }),
        ];
        let mut bytes = codec::encode(Frame { from, to, body: bodies[random.usize(..4)] });
        let at = random.usize(14..bytes.len());
        bytes[at] ^= if random.bool() { random.u8(..) } else { 0 };
        bytes
    })
}

pub fn sender(frame: &[u8]) -> String {
    Mac(frame[6..12].try_into().unwrap()).to_string()
}

pub fn is_arp(frame: &[u8]) -> bool {
    frame[12..14] == [8, 6]
}
