//! The sockets that answer the plugin in a drill.
//!
//! A packet socket sees a request before the kernel's filters do, and knows the MAC that it came from.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Arc;

use holdfast_cluster::drill::Datagram;
use holdfast_crds::{Mac, drill};
use socket2::{Domain, Socket, Type};
use tokio::io::unix::AsyncFd;
use tokio::net::UdpSocket;

use super::wire::{socket, udp};
use crate::model::drill::{Responder, Sighting};

/// The most frames that are read at a time, so that a flood cannot hold up failover.
const MOST_FRAMES: usize = 64;

pub struct DrillSockets {
    responder: Responder,
    wire: AsyncFd<Arc<Socket>>,
    udp: UdpSocket,
    via: Mac,
    buffer: Vec<u8>,
}

impl DrillSockets {
    pub fn open(responder: Responder) -> io::Result<Self> {
        let family = responder.address.family();
        let local = SocketAddr::new(responder.address.0, drill::PORT);
        let udp = Socket::new(Domain::for_address(local), Type::DGRAM.nonblocking(), None)?;
        // The kernel gets the address later.
        udp.set_freebind_v4(true)?;
        udp.bind(&local.into())?;
        Ok(Self {
            wire: socket::register(
                socket::open_udp(socket::ALL_LINKS, family, drill::PORT)?.into(),
            )?,
            udp: UdpSocket::from_std(udp.into())?,
            responder,
            via: Mac::default(),
            buffer: vec![0; usize::from(u16::MAX)],
        })
    }

    /// It may be cancelled.
    pub async fn next(&mut self) -> Option<Sighting> {
        tokio::select! {
            ready = self.wire.readable() => ready.ok()?.clear_ready(),
            _ = self.udp.readable() => {}
        }
        let has_arrived = self.read_wire();
        if self.answer().is_some() {
            Some(Sighting::Delivered)
        } else {
            has_arrived.then_some(Sighting::Arrived)
        }
    }

    fn read_wire(&mut self) -> bool {
        let mut has_arrived = false;
        for _ in 0..MOST_FRAMES {
            let Ok(length) = (&**self.wire.get_ref()).read(&mut self.buffer) else { break };
            let frame = &self.buffer[..length];
            let request =
                udp::payload(self.responder.address.family(), frame).and_then(Datagram::decode);
            if request == Some(Datagram::request(&self.responder.drill)) {
                self.via = Mac(frame[6..12].try_into().unwrap_or_default());
                has_arrived = true;
            }
        }
        has_arrived
    }

    fn answer(&mut self) -> Option<()> {
        let Responder { drill, node, .. } = &self.responder;
        let (length, from) = self.udp.try_recv_from(&mut self.buffer).ok()?;
        Datagram::decode(&self.buffer[..length])
            .filter(|request| *request == Datagram::request(drill))?;
        // A reply that cannot be sent counts as one that was lost.
        let _ = self.udp.try_send_to(&Datagram::reply(drill, node, self.via).encode(length), from);
        Some(())
    }
}
