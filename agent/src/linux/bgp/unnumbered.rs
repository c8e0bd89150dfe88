//! Finds the router at the other end of a link that has only link-local addresses.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddrV6};
use std::time::Duration;

use pnet_packet::Packet;
use pnet_packet::icmpv6::ndp::MutableRouterAdvertPacket;
use pnet_packet::icmpv6::{Icmpv6Type, Icmpv6Types};
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::UdpSocket;

use crate::linux::wire::build::{self, FITS};

const ALL_ROUTERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2);
const PATIENCE: Duration = Duration::from_secs(2);

async fn ask(link: &str) -> io::Result<IpAddr> {
    let socket = Socket::new(Domain::IPV6, Type::RAW.nonblocking(), Some(Protocol::ICMPV6))?;
    socket.bind_device(Some(link.as_bytes()))?;
    socket.set_multicast_hops_v6(255)?;
    // A node forwards packets, so it would answer itself.
    socket.set_multicast_loop_v6(false)?;
    let socket = UdpSocket::from_std(socket.into())?;
    // A router learns its unnumbered neighbour from this. With a lifetime of zero it offers no
    // route (RFC 4861, 4.2).
    let mut advertisement =
        MutableRouterAdvertPacket::owned(vec![0; MutableRouterAdvertPacket::minimum_packet_size()])
            .expect(FITS);
    advertisement.set_icmpv6_type(Icmpv6Types::RouterAdvert);
    // The kernel fills in the checksums.
    for message in [advertisement.packet(), &build::echo(Icmpv6Types::EchoRequest.0, [0; 2], &[])] {
        socket.send_to(message, SocketAddrV6::new(ALL_ROUTERS, 0, 0, 0)).await?;
    }
    let mut kind = [0];
    loop {
        let (_, from) = socket.recv_from(&mut kind).await?;
        if let (Icmpv6Types::EchoReply | Icmpv6Types::RouterAdvert, IpAddr::V6(router)) =
            (Icmpv6Type(kind[0]), from.ip())
            && router.is_unicast_link_local()
        {
            return Ok(router.into());
        }
    }
}

pub async fn find_router(link: &str) -> Result<IpAddr, String> {
    match tokio::time::timeout(PATIENCE, ask(link)).await {
        Ok(found) => found.map_err(|error| {
            format!("cannot look for a router on {link} ({error}): check that the link exists, is up and has IPv6")
        }),
        Err(_) => Err(format!("no router answers on {link}: switch IPv6 on at its end, or give its address")),
    }
}
