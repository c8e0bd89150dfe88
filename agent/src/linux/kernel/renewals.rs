//! Renews addresses in batches. One request for each, with its answer and its event, would be much
//! of an idle agent's work.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use rtnetlink::packet_core::NetlinkMessage;
use rtnetlink::packet_route::RouteNetlinkMessage;
use rtnetlink::sys::Socket;
use socket2::{SockFilter, SockRef};

/// The events of one batch must fit the listener's buffer. Those about IPv6 addresses name no
/// sender, and are not filtered.
pub const BATCH: usize = 32;
/// The place of the sender's port in a netlink header.
const PORT_OFFSET: u32 = 12;

pub struct Renewals(Socket);

impl Renewals {
    /// `listener` will not get the events that renewals cause.
    pub fn open(listener: &impl AsFd) -> io::Result<Self> {
        let mut socket = Socket::new(libc::NETLINK_ROUTE as isize)?;
        socket.set_non_blocking(true)?;
        let port = socket.bind_auto()?.port_number();
        SockRef::from(listener).attach_filter(&[
            SockFilter::new((BPF_LD | BPF_W | BPF_ABS) as u16, 0, 0, PORT_OFFSET),
            // BPF reads a word in network order.
            SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, 1, port.to_be()),
            SockFilter::new(BPF_RET as u16, 0, 0, 0),
            SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX),
        ])?;
        Ok(Self(socket))
    }

    /// Returns whether the kernel has accepted every request. It handles them before `send`
    /// returns, and answers only those that it refuses.
    pub fn send(&self, requests: Vec<NetlinkMessage<RouteNetlinkMessage>>) -> bool {
        let mut bytes = Vec::new();
        for mut request in requests {
            request.finalize();
            let start = bytes.len();
            bytes.resize(start + request.buffer_len(), 0);
            request.serialize(&mut bytes[start..]);
        }
        let mut accepted = self.0.send(&bytes, 0).is_ok();
        loop {
            match self.0.recv(&mut &mut [0; 64][..], 0) {
                Ok(_) => accepted = false,
                Err(error) => return accepted && error.kind() == ErrorKind::WouldBlock,
            }
        }
    }
}
