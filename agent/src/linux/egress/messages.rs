//! Frames that the agent itself sends through the tunnel, and receives from it.
//!
//! They take the same port as the pods' traffic, so an answer shows that the tunnel works.

use std::io::{self, Read};
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;

use holdfast_crds::egress::TUNNEL_PORT;
use holdfast_crds::{Address, Family};
use pnet_packet::ethernet::{EtherType, EthernetPacket};
use socket2::Socket;
use tokio::io::unix::AsyncFd;

use crate::egress::message::MAGIC;
use crate::linux::wire::codec::NOTICE;
use crate::linux::wire::{build, register, socket};
use crate::model::egress::{REPLY_MAC, Remote, TRIAL_MAC};

/// The first word of a VXLAN header that has an identifier.
const HAS_KEY: [u8; 4] = [8, 0, 0, 0];

/// Puts frames into a node's end of the tunnel.
#[derive(Default)]
pub struct Sender([Option<UdpSocket>; 2]);

impl Sender {
    pub fn send(&mut self, to: Remote, frame: &[u8]) -> io::Result<()> {
        let family = Family::of(to.address);
        let socket = match &mut self.0[family as usize] {
            Some(socket) => socket,
            none => {
                let socket =
                    UdpSocket::bind(SocketAddr::new(Address::from_number(family, 0).0, 0))?;
                socket.set_nonblocking(true)?;
                none.insert(socket)
            }
        };
        let datagram = [&HAS_KEY, &(to.key << 8).to_be_bytes(), frame].concat();
        socket.send_to(&datagram, (to.address, TUNNEL_PORT)).map(drop)
    }
}

#[derive(Default)]
pub struct Messages {
    sender: Sender,
    receiver: Option<AsyncFd<Arc<Socket>>>,
}

impl Messages {
    pub fn listen(&mut self, is_needed: bool) -> io::Result<()> {
        if !is_needed {
            *self = Self::default();
        } else if self.receiver.is_none() {
            self.receiver = Some(register(socket::open_on_all_links(NOTICE, MAGIC)?.into())?);
        }
        Ok(())
    }

    pub fn send(&mut self, to: Remote, message: &[u8]) -> io::Result<()> {
        self.sender.send(to, &build::ethernet(TRIAL_MAC, REPLY_MAC, EtherType(NOTICE), message))
    }

    /// Waits for the next message. It may be cancelled.
    pub async fn next(&self) -> io::Result<Vec<u8>> {
        let Some(receiver) = &self.receiver else { return std::future::pending().await };
        let mut frame = [0; socket::LONGEST_DATAGRAM];
        let read = |socket: &Arc<Socket>| (&**socket).read(&mut frame);
        let length = receiver.async_io(tokio::io::Interest::READABLE, read).await?;
        Ok(frame.get(EthernetPacket::minimum_packet_size()..length).unwrap_or_default().into())
    }
}
