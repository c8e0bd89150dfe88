//! Pings that the kernel routes, for nodes that share no link.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::Duration;

use holdfast_cluster::time::Time;
use pnet_packet::util::checksum;
use socket2::{Domain, Protocol, Socket, Type};

use super::codec::ECHO_REPLY_V6;

const ID: [u8; 2] = *b"HR";
/// The sockets get all of the node's ICMP. Beyond this much at a time, the kernel drops it.
const MOST_READS: usize = 512;
/// For the same reason, they are closed when nothing has been sent for this long.
const IDLE: Duration = Duration::from_secs(10);

/// A raw socket for each family, opened when it is first needed.
#[derive(Default)]
pub struct Pinger {
    sockets: [Option<UdpSocket>; 2],
    last_sent: Time,
}

impl Pinger {
    pub fn send(&mut self, to: IpAddr, now: Time) -> io::Result<()> {
        self.last_sent = now;
        let (domain, protocol, kind) =
            if to.is_ipv4() { (Domain::IPV4, Protocol::ICMPV4, 8) } else { (Domain::IPV6, Protocol::ICMPV6, 128) };
        let socket = match &mut self.sockets[usize::from(to.is_ipv6())] {
            Some(socket) => socket,
            none => none.insert(Socket::new(domain, Type::RAW.nonblocking(), Some(protocol))?.into()),
        };
        let mut message = [kind, 0, 0, 0, ID[0], ID[1], 0, 0];
        // For ICMPv6 the kernel replaces this checksum.
        let sum = checksum(&message, 1);
        message[2..4].copy_from_slice(&sum.to_be_bytes());
        socket.send_to(&message, SocketAddr::new(to, 0)).map(drop)
    }

    pub fn receive(&mut self, now: Time, mut hear: impl FnMut(IpAddr)) {
        let mut buffer = [0; 96];
        for socket in self.sockets.iter().flatten() {
            for _ in 0..MOST_READS {
                let Ok((length, from)) = socket.recv_from(&mut buffer) else { break };
                let (header, reply) =
                    if from.is_ipv4() { (usize::from(buffer[0] & 15) * 4, 0) } else { (0, ECHO_REPLY_V6) };
                if matches!(buffer[..length].get(header..header + 6), Some(&[kind, _, _, _, a, b]) if (kind, [a, b]) == (reply, ID))
                {
                    hear(from.ip());
                }
            }
        }
        if now > self.last_sent + IDLE {
            self.sockets = Default::default();
        }
    }
}
