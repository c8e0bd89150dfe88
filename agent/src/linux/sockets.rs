//! The sockets of this network namespace, by `sock_diag(7)`.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::net::IpAddr;

use holdfast_crds::report::Listener;
use holdfast_crds::{Address, Port};
use rtnetlink::packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
};
use socket2::{Domain, Protocol, Socket, Type};

use super::netfilter::{messages, outcome};
use crate::model::flow::Endpoint;

// From `linux/sock_diag.h` and `linux/inet_diag.h`.
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
/// Which sockets to ask for: a protocol, and the bit of a state.
type Selection = (i32, u32);
const ESTABLISHED: Selection = (libc::IPPROTO_TCP, 1 << 1);
const LISTENING: Selection = (libc::IPPROTO_TCP, 1 << 10);
const UNCONNECTED: Selection = (libc::IPPROTO_UDP, 1 << 7);
/// The size of `inet_diag_sockid`: two ports, two addresses, a link and a cookie.
const ID: usize = 48;
const NETLINK_HEADER: usize = 16;

pub struct InetSocket {
    pub local: Endpoint,
    pub remote: Endpoint,
    family: u8,
    id: [u8; ID],
}

impl InetSocket {
    /// Reads an `inet_diag_msg`.
    fn read(message: &[u8]) -> Option<Self> {
        let family = *message.first()?;
        let id: [u8; ID] = *message.get(4..)?.first_chunk()?;
        let end = |port: usize, address: usize| {
            let ip = if i32::from(family) == libc::AF_INET {
                IpAddr::from(*id[address..].first_chunk::<4>()?)
            } else {
                IpAddr::from(*id[address..].first_chunk::<16>()?).to_canonical()
            };
            Some(Endpoint { ip, port: u16::from_be_bytes([id[port], id[port + 1]]) })
        };
        Some(Self { local: end(0, 4)?, remote: end(2, 20)?, family, id })
    }

    /// Its program gets ECONNABORTED. A kernel without `CONFIG_INET_DIAG_DESTROY` refuses.
    pub fn close(&self) -> io::Result<()> {
        ask(SOCK_DESTROY, NLM_F_ACK, ESTABLISHED, self.family, self.id, |_| {})
    }
}

pub fn connected_to(remote: IpAddr) -> io::Result<Vec<InetSocket>> {
    list(ESTABLISHED, |socket| socket.remote.ip == remote)
}

/// The ports on which other hosts can reach this node's programs.
pub fn listeners() -> io::Result<BTreeSet<Listener>> {
    use holdfast_crds::Protocol::{Tcp, Udp};
    let mut all = BTreeSet::new();
    for (protocol, selection) in [(Tcp, LISTENING), (Udp, UNCONNECTED)] {
        for InetSocket { local, .. } in list(selection, |socket| !socket.local.ip.is_loopback())? {
            let address = (!local.ip.is_unspecified()).then_some(Address(local.ip));
            all.insert(Listener { port: Port { port: local.port, protocol }, address });
        }
    }
    Ok(all)
}

fn list(selection: Selection, keep: impl Fn(&InetSocket) -> bool) -> io::Result<Vec<InetSocket>> {
    let mut found = Vec::new();
    // An IPv6 socket can be connected to an IPv4 address too.
    for family in [libc::AF_INET, libc::AF_INET6] {
        ask(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, selection, family as u8, [0; ID], |message| {
            found.extend(InetSocket::read(message).filter(&keep))
        })?;
    }
    Ok(found)
}

/// Sends an `inet_diag_req_v2`, and passes each reply's content to `each`.
fn ask(
    kind: u16,
    flags: u16,
    (protocol, state): Selection,
    family: u8,
    id: [u8; ID],
    mut each: impl FnMut(&[u8]),
) -> io::Result<()> {
    let content = [&[family, protocol as u8, 0, 0], &state.to_ne_bytes(), &id[..]];
    let mut request = [vec![0; NETLINK_HEADER], content.concat()].concat();
    let length = request.len() as u32;
    let mut header = NetlinkBuffer::new(&mut request);
    header.set_length(length);
    header.set_message_type(kind);
    header.set_flags(NLM_F_REQUEST | flags);
    let protocol = Protocol::from(libc::NETLINK_SOCK_DIAG);
    let mut socket = Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(protocol))?;
    socket.send(&request)?;
    let mut buffer = vec![0; 32 << 10];
    loop {
        let length = socket.read(&mut buffer)?;
        for bytes in messages(&buffer[..length]) {
            let packet = NetlinkBuffer::new(bytes?);
            match packet.message_type() {
                NLMSG_ERROR | NLMSG_DONE => return outcome(&packet),
                _ => each(packet.payload()),
            }
        }
    }
}
