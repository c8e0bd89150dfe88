//! Pings that the kernel routes, for nodes that share no link.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Family;
use pnet_packet::ipv4::Ipv4Packet;
use socket2::{Domain, Socket, Type};

use super::icmp::Icmp;
use super::{build, codec, socket};

const ID: [u8; 2] = *b"HR";
/// Anyone can send replies, so no more than this many are read at a time.
const MOST_READS: usize = 512;
/// The sockets are closed when nothing has been sent for this long.
const IDLE: Duration = Duration::from_secs(10);

/// A raw socket for each family, opened when it is first needed.
#[derive(Default)]
pub struct Pinger {
    sockets: [Option<UdpSocket>; 2],
    last_sent: Time,
}

/// The ICMP message in a packet from a raw socket, which delivers the IP header only for IPv4.
pub fn message(family: Family, packet: &[u8]) -> &[u8] {
    let header = match family {
        Family::IPv4 => Ipv4Packet::new(packet)
            .map_or(packet.len(), |ip| usize::from(ip.get_header_length()) * 4),
        Family::IPv6 => 0,
    };
    packet.get(header..).unwrap_or_default()
}

/// Whether a packet answers one of these pings.
pub fn is_reply(family: Family, packet: &[u8]) -> bool {
    codec::is_echo(message(family, packet), Icmp::of(family).echo_reply, ID)
}

impl Pinger {
    pub fn ping(&mut self, to: IpAddr, now: Time) -> io::Result<()> {
        self.send(to, &build::echo(Icmp::of(Family::of(to)).echo_request, ID, &[]), now)
    }

    /// Sends any ICMP message.
    pub fn send(&mut self, to: IpAddr, message: &[u8], now: Time) -> io::Result<()> {
        self.last_sent = now;
        let icmp = Icmp::of(Family::of(to));
        let to = SocketAddr::new(to, 0);
        let socket = match &mut self.sockets[usize::from(to.is_ipv6())] {
            Some(socket) => socket,
            none => {
                let socket = Socket::new(
                    Domain::for_address(to),
                    Type::RAW.nonblocking(),
                    Some(icmp.protocol.into()),
                )?;
                // A ping waits in this buffer while the kernel asks in vain for a dead node's MAC.
                socket::enlarge_buffers(&socket)?;
                socket.attach_filter(&socket::echo_filter(
                    Family::of(to.ip()),
                    icmp.echo_reply,
                    ID,
                ))?;
                none.insert(socket.into())
            }
        };
        // The kernel replaces the checksum of ICMPv6.
        socket.send_to(message, to).map(drop)
    }

    pub fn receive(&mut self, now: Time, mut hear: impl FnMut(IpAddr)) {
        let mut buffer = [0; 96];
        for socket in self.sockets.iter().flatten() {
            for _ in 0..MOST_READS {
                let Ok((length, from)) = socket.recv_from(&mut buffer) else { break };
                if is_reply(Family::of(from.ip()), &buffer[..length]) {
                    hear(from.ip());
                }
            }
        }
        if now > self.last_sent + IDLE {
            self.sockets = Default::default();
        }
    }
}
