//! Sends and receives DHCP on packet sockets, which leaves the client's ports to the node's own
//! DHCP client.

pub mod codec;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io::Read;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4, SocketAddrV6};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::Context;
use holdfast_cluster::time::Time;
use holdfast_crds::report::is_link_local;
use holdfast_crds::{Family, Link, Mac};
use socket2::Socket;
use tokio::io::unix::AsyncFd;

use super::wire::{socket, udp};
use crate::model::dhcp::{Answer, Query};
use crate::model::network::LinkId;

const ALL_SERVERS: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 1, 2);
/// A socket is open for this long after a query. Other hosts' DHCP does not wake an agent that
/// waits for nothing.
const ANSWERED_WITHIN: Duration = Duration::from_secs(10);
const MOST_READS: usize = 256;

/// The client's port. The server's is 67 or 547.
fn client_port(family: Family) -> u16 {
    if family == Family::IPv4 { 68 } else { 546 }
}

type Registered = AsyncFd<Arc<Socket>>;

#[derive(Default)]
pub struct DhcpSockets {
    /// The open sockets, each with the time at which it is closed.
    open: BTreeMap<(LinkId, Family), (Registered, Time)>,
}

impl DhcpSockets {
    pub fn send(
        &mut self,
        (id, link): (LinkId, &Link),
        query: &Query,
        now: Time,
    ) -> anyhow::Result<()> {
        let family = query.family;
        let message = codec::encode(query)?;
        let from = if query.client.own_mac { query.client.mac } else { link.mac };
        let port = client_port(family);
        let frame = match family {
            Family::IPv4 => {
                let ends = (
                    SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port),
                    SocketAddrV4::new(Ipv4Addr::BROADCAST, 67),
                );
                udp::over_ipv4(from, Mac::BROADCAST, ends, &message)
            }
            Family::IPv6 => {
                let own = link.addresses.iter().find_map(|own| match own.addr() {
                    IpAddr::V6(ip) if is_link_local(ip.into()) => Some(ip),
                    _ => None,
                });
                let own =
                    own.with_context(|| format!("{} has no link-local IPv6 address", link.name))?;
                // The answer comes to the node's own address, so the frame must not teach the
                // server another MAC for it.
                let ends =
                    (SocketAddrV6::new(own, port, 0, 0), SocketAddrV6::new(ALL_SERVERS, 547, 0, 0));
                udp::over_ipv6(link.mac, Mac([0x33, 0x33, 0, 1, 0, 2]), ends, &message)
            }
        };
        let (socket, closes) = match self.open.entry((id, family)) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(vacant) => {
                vacant.insert((socket::register(socket::open_udp(id, family, port)?.into())?, now))
            }
        };
        *closes = now + ANSWERED_WITHIN;
        socket.get_ref().send(&frame)?;
        Ok(())
    }

    /// Completes when there may be answers to receive.
    pub async fn readable(&self) {
        std::future::poll_fn(|cx| {
            let mut ready = self.open.values().map(|(socket, _)| socket.poll_read_ready(cx));
            let Some(Poll::Ready(Ok(mut guard))) = ready.find(Poll::is_ready) else {
                return Poll::Pending;
            };
            guard.clear_ready();
            Poll::Ready(())
        })
        .await;
    }

    pub fn receive(&mut self, now: Time, mut handle: impl FnMut(LinkId, Answer)) {
        self.open.retain(|(link, family), (socket, closes)| {
            let mut buffer = [0; socket::LONGEST_DATAGRAM];
            for _ in 0..MOST_READS {
                let Ok(length) = (&**socket.get_ref()).read(&mut buffer) else { break };
                if let Some(answer) = udp::payload(*family, &buffer[..length])
                    .and_then(|bytes| codec::decode(*family, bytes))
                {
                    handle(*link, answer);
                }
            }
            now < *closes
        });
    }
}
