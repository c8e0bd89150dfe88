//! Packet sockets. Each protocol has its own, so that a flood of one cannot crowd out the others.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use holdfast_crds::Family;
use libc::{BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::build::ECHO_ID;
use super::codec::{ADVERTISEMENT, ECHO_REPLY_V6, IPV4, IPV6, MAGIC, NOTICE, SOLICITATION};
use super::icmp::Icmp;
use crate::model::frame::{DUMMY_V4, DUMMY_V6};
use crate::model::network::LinkId;

/// Room for the probes and answers of a takeover of 2,000 addresses.
const BUFFER: usize = 4 << 20;
/// No frame that matters is longer, but a solicitation may carry options.
pub const LONGEST_FRAME: usize = 256;
pub const LONGEST_DATAGRAM: usize = 1536;
pub const ALL_LINKS: LinkId = 0;

pub fn open(link: LinkId, protocol: u16) -> io::Result<Socket> {
    open_with(link, protocol, &filter(link, protocol))
}

/// A socket for the UDP datagrams to one port, whatever their destination.
pub fn open_udp(link: LinkId, family: Family, port: u16) -> io::Result<Socket> {
    let udp = libc::IPPROTO_UDP as u32;
    let port = port.into();
    let (protocol, tests) = match family {
        Family::IPv4 => (
            IPV4,
            vec![require(BPF_B, 14, 0x45), require(BPF_B, 23, udp), require(BPF_H, 36, port)],
        ),
        Family::IPv6 => (IPV6, vec![require(BPF_B, 20, udp), require(BPF_H, 56, port)]),
    };
    let mut program = for_this_node(link);
    program.extend(tests.into_iter().flatten().chain([keep(LONGEST_DATAGRAM)]));
    open_with(link, protocol, &program)
}

/// A socket for the frames of any link whose payload begins with `magic`.
pub fn open_on_all_links(protocol: u16, magic: [u8; 4]) -> io::Result<Socket> {
    let mut program = Vec::from(require(BPF_W, 14, u32::from_be_bytes(magic)));
    program.push(keep(LONGEST_DATAGRAM));
    open_with(ALL_LINKS, protocol, &program)
}

/// A raw socket for the pings to this node that have the identifier `id`.
pub fn open_echo_requests(family: Family, id: [u8; 2]) -> io::Result<Socket> {
    let icmp = Icmp::of(family);
    let domain = if family == Family::IPv4 { Domain::IPV4 } else { Domain::IPV6 };
    let socket = Socket::new(domain, Type::RAW.nonblocking(), Some(icmp.protocol.into()))?;
    socket.attach_filter(&echo_filter(family, icmp.echo_request, id))?;
    Ok(socket)
}

/// The filter of a raw socket for the echo messages of one kind that have the identifier `id`.
pub fn echo_filter(family: Family, kind: u8, id: [u8; 2]) -> Vec<SockFilter> {
    let header = if family == Family::IPv4 { 20 } else { 0 };
    let mut program = Vec::from(require(BPF_B, header, kind.into()));
    program.extend(require(BPF_H, header + 4, u16::from_be_bytes(id).into()));
    program.push(keep(LONGEST_FRAME));
    program
}

fn open_with(link: LinkId, protocol: u16, filter: &[SockFilter]) -> io::Result<Socket> {
    // With protocol 0 nothing arrives until `bind`, so nothing gets past the filter.
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
    socket.attach_filter(filter)?;
    enlarge_buffers(&socket)?;
    socket.bind(&link_address(link, protocol))?;
    Ok(socket)
}

pub fn enlarge_buffers(socket: &Socket) -> io::Result<()> {
    // Only the machine's own root may exceed the system's limit.
    if setsockopt(socket, sockopt::RcvBufForce, &BUFFER)
        .and(setsockopt(socket, sockopt::SndBufForce, &BUFFER))
        .is_err()
    {
        socket.set_recv_buffer_size(BUFFER)?;
        socket.set_send_buffer_size(BUFFER)?;
    }
    Ok(())
}

/// Has each message wake the runtime, until the result is dropped.
#[allow(unsafe_code)]
pub fn register<T: AsRawFd>(socket: Arc<T>) -> io::Result<AsyncFd<Arc<T>>> {
    // SAFETY: the `AsyncFd` shares the socket, which keeps its descriptor until it is dropped and
    // is never replaced.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}

#[allow(unsafe_code)]
fn link_address(link: LinkId, protocol: u16) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is a socket address type, for which all zeroes are valid, and the
    // length is its size.
    unsafe {
        let address = storage.view_as::<libc::sockaddr_ll>();
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_protocol = protocol.to_be();
        address.sll_ifindex = link as i32;
        SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as libc::socklen_t)
    }
}

fn load(size: u32, at: u32) -> SockFilter {
    SockFilter::new((BPF_LD | size | BPF_ABS) as u16, 0, 0, at)
}

fn skip_if(test: u32, value: u32, yes: u8, no: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | test) as u16, yes, no, value)
}

fn keep(length: usize) -> SockFilter {
    SockFilter::new(BPF_RET as u16, 0, 0, length as u32)
}

fn require(size: u32, at: u32, value: u32) -> [SockFilter; 3] {
    [load(size, at), skip_if(BPF_JEQ, value, 1, 0), keep(0)]
}

/// A socket also gets the frames of VLANs and macvlans on top of its link, and frames for other
/// hosts.
fn for_this_node(link: LinkId) -> Vec<SockFilter> {
    let ancillary = |field: i32| (libc::SKF_AD_OFF + field) as u32;
    let mut program = Vec::new();
    if link != ALL_LINKS {
        program.extend(require(BPF_W, ancillary(libc::SKF_AD_IFINDEX), link));
    }
    program.extend([
        load(BPF_W, ancillary(libc::SKF_AD_PKTTYPE)),
        skip_if(BPF_JGT, libc::PACKET_MULTICAST.into(), 0, 1),
        keep(0),
    ]);
    program
}

/// A classic BPF program that keeps the node's ordinary traffic in the kernel.
fn filter(link: LinkId, protocol: u16) -> Vec<SockFilter> {
    let mut program = for_this_node(link);
    let echo_id = u16::from_be_bytes(ECHO_ID).into();
    let keep_if = |at, value| [load(BPF_W, at), skip_if(BPF_JEQ, value, 0, 1), keep(LONGEST_FRAME)];
    match protocol {
        IPV4 => program.extend(keep_if(26, DUMMY_V4.to_bits())),
        IPV6 => program.extend(keep_if(22, (DUMMY_V6.to_bits() >> 96) as u32)),
        _ => {}
    }
    match protocol {
        IPV4 => program.extend(
            [require(BPF_B, 23, 1), require(BPF_H, 34, 0), require(BPF_H, 38, echo_id)]
                .into_iter()
                .flatten(),
        ),
        IPV6 => {
            program.extend(require(BPF_B, 20, 58));
            program.extend([
                load(BPF_B, 54),
                skip_if(BPF_JEQ, SOLICITATION.into(), 7, 0),
                skip_if(BPF_JEQ, ADVERTISEMENT.into(), 6, 0),
            ]);
            program.extend(
                [require(BPF_B, 54, ECHO_REPLY_V6.into()), require(BPF_H, 58, echo_id)]
                    .into_iter()
                    .flatten(),
            );
        }
        NOTICE => program.extend(require(BPF_W, 14, u32::from_be_bytes(MAGIC))),
        _ => {}
    }
    program.push(keep(LONGEST_FRAME));
    program
}
