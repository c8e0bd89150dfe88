//! Makes idle TCP connections find out whether their servers still know them.
//!
//! An established socket answers any SYN with an ACK to its peer, and is otherwise unmoved (RFC
//! 5961, 4.2). A peer that has the connection ignores that ACK, and any other host resets it. So
//! only dead connections end, on every kernel and in any network namespace. The SYN has the ACK flag
//! too, because conntrack lets that through to a connection that it knows.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use holdfast_crds::Address;
use pnet_packet::tcp::TcpFlags;
use socket2::{Domain, Protocol, Socket, Type};

use super::wire::build;
use super::{conntrack, sockets};
use crate::model::flow::{Endpoint, Entry, Phase};

/// Conntrack would find a challenge for a connection that it has forgotten invalid, and kube-router
/// drops such packets. So the rules that avoid dead nodes keep those of this priority from it.
pub const UNTRACKED_PRIORITY: u32 = 0x4846_0000;
const HOP_LIMIT: u8 = 64;
/// A socket answers only one challenge in half a second, and any packet can be lost.
const AGAIN_AFTER: Duration = Duration::from_millis(550);

/// Challenges each client in the name of its server.
fn challenge(connections: &[(Endpoint, Endpoint)], priority: u32) -> io::Result<()> {
    let mut sockets = [None, None];
    for &(server, client) in connections {
        let to = SocketAddr::new(client.ip, 0);
        let socket = match &mut sockets[usize::from(to.is_ipv6())] {
            Some(socket) => socket,
            none => none.insert(Socket::new(
                Domain::for_address(to),
                Type::RAW,
                Some(Protocol::from(libc::IPPROTO_RAW)),
            )?),
        };
        if let Some(packet) = build::tcp(server, client, TcpFlags::SYN | TcpFlags::ACK, HOP_LIMIT) {
            socket.set_priority(priority)?;
            // A client that cannot be reached must not keep the others waiting.
            let _ = socket.send_to(&packet, &to.into());
        }
    }
    Ok(())
}

/// Checks the connections from this node and its pods to the address. This reads the whole table of
/// connections, so it belongs on a thread of its own.
pub fn check_connections(Address(ip): Address, has_address: bool) -> io::Result<()> {
    let own = sockets::connected_to(ip)?
        .into_iter()
        .filter(|socket| has_address || socket.local.ip != ip);
    let own: Vec<_> = own.map(|socket| (socket.remote, socket.local)).collect();
    challenge(&own, 0)?;
    let closed = if has_address { Ok(()) } else { close_stranded(Address(ip)) };
    // A packet for a pod must look like a reply, so that the node translates it back. The
    // connections that this node has sent on to a backend do not depend on the holder.
    let tracked = conntrack::scan(|flow| flow.front.ip == ip && flow.backend == flow.front)?;
    let open = tracked.iter().filter(|entry| entry.phase == Phase::Open);
    let mut of_pods: Vec<_> = open.map(|entry| (entry.flow.front, entry.flow.source)).collect();
    of_pods.retain(|connection| !own.contains(connection));
    challenge(&of_pods, 0).and(closed)
}

/// Forgets the balanced connections to a backend, and has their clients notice that, wherever they
/// are. This belongs on a thread of its own too.
pub fn end_connections(front: SocketAddr, backend: SocketAddr) -> io::Result<()> {
    let entries =
        conntrack::scan(|flow| flow.front == front.into() && flow.backend == backend.into())?;
    end(&entries)
}

/// The same for these tracked flows.
pub fn end(entries: &[Entry]) -> io::Result<()> {
    conntrack::Table::open()?.forget_entries(entries)?;
    let open = entries.iter().filter(|entry| entry.phase == Phase::Open);
    let clients: Vec<_> = open.map(|entry| (entry.flow.front, entry.flow.client)).collect();
    if clients.is_empty() {
        return Ok(());
    }
    challenge(&clients, UNTRACKED_PRIORITY)?;
    std::thread::sleep(AGAIN_AFTER);
    challenge(&clients, UNTRACKED_PRIORITY)
}

/// Closes the connections of this node's programs to an address that it has had. They come from
/// that address, and can send nothing now that it has gone.
pub fn close_stranded(Address(ip): Address) -> io::Result<()> {
    let stranded = sockets::connected_to(ip)?.into_iter().filter(|socket| socket.local.ip == ip);
    let mut errors =
        stranded.filter_map(|socket| socket.close().err()).collect::<Vec<_>>().into_iter();
    errors.find(|error| error.kind() != io::ErrorKind::NotFound).map_or(Ok(()), Err)
}
