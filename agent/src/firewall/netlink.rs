//! nfnetlink: attributes, batches and dumps.

use std::io::{self, Read};
use std::time::Duration;

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Protocol, Socket, Type};

const HEADER: usize = 16;
/// The header of nfnetlink, after netlink's own.
const FAMILY_HEADER: usize = 4;
const NESTED: u16 = 0x8000;

/// A list of attributes. Numbers are big-endian, as netfilter has them.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend(((value.len() + 4) as u16).to_ne_bytes().into_iter().chain(kind.to_ne_bytes()));
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    pub fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn nest(self, kind: u16, inner: Attributes) -> Self {
        self.nest_bytes(kind, &inner.0)
    }

    pub fn nest_bytes(self, kind: u16, inner: &[u8]) -> Self {
        self.bytes(kind | NESTED, inner)
    }

    /// The form of a list: every item nested under kind 1.
    pub fn list(items: impl IntoIterator<Item = Attributes>) -> Self {
        items.into_iter().fold(Self::default(), |list, item| list.nest(1, item))
    }
}

pub fn attributes(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(4..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & !NESTED, value))
    })
}

/// The value at a path of nested attributes.
pub fn find<'a>(bytes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    path.iter().try_fold(bytes, |bytes, kind| Some(attributes(bytes).find(|found| found.0 == *kind)?.1))
}

pub struct Message {
    /// The subsystem in the high byte, and the request in the low one.
    pub kind: u16,
    pub flags: i32,
    pub family: i32,
    pub attributes: Attributes,
}

pub struct Netfilter {
    socket: Socket,
    sequence: u32,
}

impl Netfilter {
    pub fn open() -> io::Result<Self> {
        let socket =
            Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(Protocol::from(libc::NETLINK_NETFILTER)))?;
        socket.set_read_timeout(Some(Duration::from_secs(2)))?;
        // A batch must fit the send buffer whole.
        if setsockopt(&socket, sockopt::SndBufForce, &(32 << 20)).is_err() {
            socket.set_send_buffer_size(32 << 20)?;
        }
        Ok(Self { socket, sequence: 0 })
    }

    fn encode(&self, message: &Message, extra_flags: i32, subsystem: u16, to: &mut Vec<u8>) {
        to.extend(((HEADER + FAMILY_HEADER + message.attributes.0.len()) as u32).to_ne_bytes());
        to.extend(
            message
                .kind
                .to_ne_bytes()
                .into_iter()
                .chain(((libc::NLM_F_REQUEST | message.flags | extra_flags) as u16).to_ne_bytes()),
        );
        to.extend(self.sequence.to_ne_bytes().into_iter().chain([0; 4]));
        to.extend([message.family as u8, 0].into_iter().chain(subsystem.to_be_bytes()));
        to.extend(&message.attributes.0);
    }

    /// Applies nftables messages, all or none.
    pub fn commit(&mut self, messages: &[Message]) -> io::Result<()> {
        self.sequence += 1;
        let mut batch = Vec::new();
        let edge = |kind: i32| Message { kind: kind as u16, flags: 0, family: 0, attributes: Attributes::default() };
        self.encode(&edge(libc::NFNL_MSG_BATCH_BEGIN), 0, libc::NFNL_SUBSYS_NFTABLES as u16, &mut batch);
        for (place, message) in messages.iter().enumerate() {
            // Errors are reported unasked, and before this acknowledgement.
            self.encode(message, if place + 1 == messages.len() { libc::NLM_F_ACK } else { 0 }, 0, &mut batch);
        }
        self.encode(&edge(libc::NFNL_MSG_BATCH_END), 0, libc::NFNL_SUBSYS_NFTABLES as u16, &mut batch);
        self.exchange(&batch, |_| {})
    }

    /// Sends one message, and passes the attributes of each reply to `each`.
    pub fn ask(&mut self, message: &Message, each: impl FnMut(&[u8])) -> io::Result<()> {
        self.sequence += 1;
        let mut bytes = Vec::new();
        self.encode(message, if message.flags & libc::NLM_F_DUMP == 0 { libc::NLM_F_ACK } else { 0 }, 0, &mut bytes);
        self.exchange(&bytes, each)
    }

    fn exchange(&mut self, request: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
        self.socket.send(request)?;
        let mut buffer = vec![0; 32 << 10];
        loop {
            let length = (&self.socket).read(&mut buffer)?;
            let mut rest = &buffer[..length];
            while let Some(&[a, b, c, d, e, f, _, _, g, h, i, j]) = rest.first_chunk() {
                let length = u32::from_ne_bytes([a, b, c, d]) as usize;
                let body = rest.get(HEADER..length.clamp(HEADER, rest.len().max(HEADER))).unwrap_or_default();
                rest = rest.get(length.max(HEADER).next_multiple_of(4)..).unwrap_or_default();
                match i32::from(u16::from_ne_bytes([e, f])) {
                    _ if u32::from_ne_bytes([g, h, i, j]) != self.sequence => {}
                    libc::NLMSG_ERROR | libc::NLMSG_DONE => {
                        return match body.first_chunk().map_or(0, |code| i32::from_ne_bytes(*code)) {
                            code if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                            _ => Ok(()),
                        };
                    }
                    _ => each(body.get(FAMILY_HEADER..).unwrap_or_default()),
                }
            }
        }
    }
}
