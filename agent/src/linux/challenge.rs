//! Makes idle TCP connections find out whether their servers still know them.
//!
//! An established socket answers any SYN with an ACK to its peer, and is otherwise unmoved (RFC
//! 5961, 4.2). A peer that has the connection ignores that ACK, and any other host resets it. So
//! only dead connections end, on every kernel and in any network namespace. The SYN has the ACK flag
//! too, because conntrack lets that through to a connection that it knows.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use holdfast_crds::Address;
use pnet_packet::Packet;
use pnet_packet::ip::IpNextHeaderProtocols::Tcp;
use pnet_packet::tcp::{self, MutableTcpPacket, TcpFlags};
use socket2::{Domain, Protocol, Socket, Type};

use super::wire::build::{self, FITS};
use super::{conntrack, sockets};
use crate::model::flow::{Endpoint, Phase};

const HOP_LIMIT: u8 = 64;
/// A socket answers only one challenge in half a second, and any packet can be lost.
const AGAIN_AFTER: Duration = Duration::from_millis(550);

fn packet(server: Endpoint, client: Endpoint) -> Option<Vec<u8>> {
    let mut segment =
        MutableTcpPacket::owned(vec![0; MutableTcpPacket::minimum_packet_size()]).expect(FITS);
    segment.set_source(server.port);
    segment.set_destination(client.port);
    segment.set_data_offset(5);
    segment.set_flags(TcpFlags::SYN | TcpFlags::ACK);
    match (server.ip, client.ip) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            segment.set_checksum(tcp::ipv4_checksum(&segment.to_immutable(), &from, &to));
            Some(build::ipv4(from, to, HOP_LIMIT, Tcp, segment.packet()))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            segment.set_checksum(tcp::ipv6_checksum(&segment.to_immutable(), &from, &to));
            Some(build::ipv6(from, to, HOP_LIMIT, Tcp, segment.packet()))
        }
        _ => None,
    }
}

/// Challenges each client in the name of its server. All are of the family of `like`.
fn challenge(like: IpAddr, connections: &[(Endpoint, Endpoint)]) -> io::Result<()> {
    let domain = Domain::for_address(SocketAddr::new(like, 0));
    let socket = Socket::new(domain, Type::RAW, Some(Protocol::from(libc::IPPROTO_RAW)))?;
    for &(server, client) in connections {
        if let Some(packet) = packet(server, client) {
            // A client that cannot be reached must not keep the others waiting.
            let _ = socket.send_to(&packet, &SocketAddr::new(client.ip, 0).into());
        }
    }
    Ok(())
}

/// Checks the connections from this node and its pods to the address. This reads the whole table of
/// connections, so it belongs on a thread of its own.
pub fn check_connections(Address(ip): Address, has_address: bool) -> io::Result<()> {
    // A program's connection to its own node comes from the address itself, and can send nothing
    // once that has gone.
    let (stranded, own): (Vec<_>, Vec<_>) = sockets::connected_to(ip)?
        .into_iter()
        .partition(|socket| socket.local.ip == ip && !has_address);
    let own: Vec<_> = own.iter().map(|socket| (socket.remote, socket.local)).collect();
    challenge(ip, &own)?;
    let closed = stranded.iter().map(sockets::TcpSocket::close);
    let failure =
        closed.filter_map(Result::err).find(|error| error.kind() != io::ErrorKind::NotFound);

    // A packet for a pod must look like a reply, so that the node translates it back. The
    // connections that this node has sent on to a backend do not depend on the holder.
    let tracked = conntrack::scan(|flow| flow.front.ip == ip && flow.backend == flow.front)?;
    let open = tracked.iter().filter(|entry| entry.phase == Phase::Open);
    let mut of_pods: Vec<_> = open.map(|entry| (entry.flow.front, entry.flow.source)).collect();
    of_pods.retain(|connection| !own.contains(connection));
    challenge(ip, &of_pods)?;
    failure.map_or(Ok(()), Err)
}

/// Forgets the balanced connections to a backend, and has their clients notice that, wherever they
/// are. This belongs on a thread of its own too.
pub fn end_connections(front: SocketAddr, backend: SocketAddr) -> io::Result<()> {
    let entries =
        conntrack::scan(|flow| flow.front == front.into() && flow.backend == backend.into())?;
    conntrack::Table::open()?.forget(&Vec::from_iter(entries.iter().map(|entry| entry.flow)))?;
    let open = entries.iter().filter(|entry| entry.phase == Phase::Open);
    let clients: Vec<_> = open.map(|entry| (entry.flow.front, entry.flow.client)).collect();
    challenge(front.ip(), &clients)?;
    std::thread::sleep(AGAIN_AFTER);
    challenge(front.ip(), &clients)
}
