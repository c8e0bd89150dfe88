//! The sockets of BGP and BFD.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use holdfast_crds::report::is_link_local;
use holdfast_crds::{Address, BgpPeerSpec, Family};
use socket2::{Domain, SockAddr, SockFilter, Socket, Type};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};
use tokio::sync::broadcast;
use tokio::task::JoinHandle;

use super::unnumbered;
use crate::bgp::bfd::Packet;
use crate::model::router::Peer;

const BGP_PORT: u16 = 179;
const CONNECT: Duration = Duration::from_secs(4);

fn unspecified(like: IpAddr) -> IpAddr {
    Address::from_number(Family::of(like), 0).0
}

fn open(peer: &Peer, kind: Type, hops: u32) -> io::Result<Socket> {
    let v4 = peer.spec.address.0.is_ipv4();
    let socket =
        Socket::new(if v4 { Domain::IPV4 } else { Domain::IPV6 }, kind.nonblocking(), None)?;
    if v4 {
        socket.set_ttl_v4(hops)
    } else {
        socket.set_unicast_hops_v6(hops).and(socket.set_only_v6(true))
    }?;
    Ok(socket)
}

/// Only a packet with a TTL of 255 comes from a neighbour (RFC 5082, and RFC 5881, 5).
fn accept_only_neighbours(socket: &Socket, like: IpAddr) -> io::Result<()> {
    let ttl = (libc::SKF_NET_OFF + if like.is_ipv4() { 8 } else { 7 }) as u32;
    socket.attach_filter(&[
        SockFilter::new((libc::BPF_LD | libc::BPF_B | libc::BPF_ABS) as u16, 0, 0, ttl),
        SockFilter::new((libc::BPF_JMP | libc::BPF_JEQ) as u16, 0, 1, 255),
        SockFilter::new(libc::BPF_RET as u16, 0, 0, u32::MAX),
        SockFilter::new(libc::BPF_RET as u16, 0, 0, 0),
    ])
}

/// A link that is in a VRF puts the socket there too.
fn bind_to_link(socket: &Socket, peer: &Peer) -> io::Result<()> {
    let device = peer.spec.interface.as_ref().or(peer.spec.vrf.as_ref());
    device.map_or(Ok(()), |device| socket.bind_device(Some(device.as_bytes())))
}

fn source(peer: &Peer, port: u16) -> SockAddr {
    SocketAddr::new(
        peer.spec.source_address.map_or(unspecified(peer.spec.address.0), |source| source.0),
        port,
    )
    .into()
}

/// Signs the connection with TCP MD5 (RFC 2385). `password` has at most 80 bytes. The option's
/// value is `struct tcp_md5sig` of `linux/tcp.h`.
#[allow(unsafe_code)]
fn sign(socket: &Socket, peer: IpAddr, password: &str) -> io::Result<()> {
    let (family, at) = if peer.is_ipv4() { (libc::AF_INET, 4) } else { (libc::AF_INET6, 8) };
    let mut value = [0_u8; 216];
    let length = (password.len() as u16).to_ne_bytes();
    for (at, bytes) in [
        (0, &(family as u16).to_ne_bytes()[..]),
        (at, &Address(peer).octets()),
        (130, &length),
        (136, password.as_bytes()),
    ] {
        value[at..at + bytes.len()].copy_from_slice(bytes);
    }
    // SAFETY: the kernel reads `value.len()` bytes of `value`, which outlives the call.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_MD5SIG,
            value.as_ptr().cast(),
            value.len() as u32,
        )
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

pub async fn connect(peer: &Peer) -> Result<TcpStream, String> {
    let router = match (&peer.spec.interface, peer.spec.address) {
        (Some(link), BgpPeerSpec::UNNUMBERED) => unnumbered::find_router(link).await?,
        (None, Address(ip)) if ip.is_ipv6() && is_link_local(ip) => {
            return Err(format!("{ip} is link-local: set interface"));
        }
        (_, address) => address.0,
    };
    let to = SocketAddr::new(router, peer.spec.port.map_or(BGP_PORT, |port| port as u16));
    let password = peer.password()?;
    let is_guarded = peer.spec.ttl_security == Some(true);
    let socket = open(
        peer,
        Type::STREAM,
        if peer.is_internal() || peer.is_multihop() || is_guarded { 255 } else { 1 },
    );
    let socket = socket.map_err(|error| format!("cannot open a socket: {error}"))?;
    if is_guarded {
        accept_only_neighbours(&socket, router)
            .map_err(|error| format!("the kernel refuses TTL security: {error}"))?;
    }
    let field = if peer.spec.interface.is_some() { "interface" } else { "vrf" };
    bind_to_link(&socket, peer)
        .map_err(|error| format!("{field} is not a link of this node: {error}"))?;
    socket
        .bind(&source(peer, 0))
        .map_err(|error| format!("sourceAddress is not this node's: {error}"))?;
    let signed = password.map_or(Ok(()), |password| sign(&socket, to.ip(), password));
    signed
        .and(socket.set_tcp_nodelay(true))
        .map_err(|error| format!("the kernel refuses TCP MD5: {error}"))?;
    match tokio::time::timeout(CONNECT, TcpSocket::from_std_stream(socket.into()).connect(to)).await
    {
        Ok(Ok(stream)) => Ok(stream),
        Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
            Err(format!("{to} refuses the connection: start BGP there, or correct port"))
        }
        Ok(Err(error)) => {
            Err(format!("{to} cannot be reached ({error}): check address, routes and multihop"))
        }
        // A router drops a segment with the wrong signature in silence.
        Err(_) => Err(format!(
            "{to} does not answer: check that it is up, and that both sides have the same password or none, and agree on ttlSecurity"
        )),
    }
}

/// A BFD packet and its sender.
type Received = (SocketAddr, Packet);
/// The task ends when its last receiver is dropped. That frees the port for the other Holdfast
/// process on the node.
type Listener = (broadcast::Sender<Received>, JoinHandle<()>);

/// Every router sends BFD to the same port, so peers share the sockets that listen. Each VRF has
/// its own.
#[derive(Clone, Default)]
pub struct Listeners(Arc<Mutex<BTreeMap<Place, Listener>>>);

/// An address, and the name of its VRF.
type Place = (SocketAddr, Option<String>);

pub struct BfdSockets {
    pub sender: UdpSocket,
    pub to: SocketAddr,
    pub received: broadcast::Receiver<Received>,
    /// The index of the router's link, if the peer names one.
    link: Option<u32>,
}

impl BfdSockets {
    /// Routers on different links may have the same link-local address.
    pub fn is_on_link(&self, from: SocketAddr) -> bool {
        let SocketAddr::V6(from) = from else { return true };
        from.scope_id() == 0 || self.link.is_none_or(|link| link == from.scope_id())
    }
}

impl Listeners {
    pub fn open(&self, peer: &Peer, router: IpAddr) -> io::Result<BfdSockets> {
        let to = SocketAddr::new(router, if peer.is_multihop() { 4784 } else { 3784 });
        let at = SocketAddr::new(unspecified(to.ip()), to.port());
        let mut listeners = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        listeners.retain(|_, listener| !listener.1.is_finished());
        let place = (at, peer.spec.vrf.clone());
        // Listeners of several VRFs must share the port. A socket that does not shows whether
        // another program has it.
        if listeners.keys().all(|(other, _)| *other != at) {
            bind_in_vrf(&open(peer, Type::DGRAM, 255)?, &place)?;
        }
        let received = match listeners.get(&place) {
            Some(listener) => listener.0.subscribe(),
            None => listeners
                .entry(place.clone())
                .insert_entry(listen(peer, &place)?)
                .get()
                .0
                .subscribe(),
        };
        // RFC 5881, 4 and 5: one source port from the dynamic range, and a TTL of 255.
        let sender = open(peer, Type::DGRAM, 255)?;
        bind_to_link(&sender, peer)?;
        (0..20)
            .find(|_| sender.bind(&source(peer, fastrand::u16(49152..))).is_ok())
            .ok_or(io::ErrorKind::AddrNotAvailable)?;
        let link = peer.spec.interface.as_deref().map(nix::net::if_::if_nametoindex).transpose()?;
        Ok(BfdSockets { sender: UdpSocket::from_std(sender.into())?, to, received, link })
    }
}

fn bind_in_vrf(socket: &Socket, (at, vrf): &Place) -> io::Result<()> {
    if let Some(vrf) = vrf {
        socket.bind_device(Some(vrf.as_bytes()))?;
    }
    socket.bind(&(*at).into())
}

fn listen(peer: &Peer, place: &Place) -> io::Result<Listener> {
    let socket = open(peer, Type::DGRAM, 255)?;
    if !peer.is_multihop() {
        accept_only_neighbours(&socket, place.0.ip())?;
    }
    socket.set_reuse_address(true)?;
    bind_in_vrf(&socket, place)?;
    let socket = UdpSocket::from_std(socket.into())?;
    let listener = broadcast::Sender::new(256);
    let peers = listener.clone();
    let task = tokio::spawn(async move {
        let mut packet = Packet::default();
        while peers.receiver_count() > 0 {
            tokio::select! {
                received = socket.recv_from(&mut packet) => if let Ok((24, from)) = received {
                    let _ = peers.send((from, packet));
                },
                () = peers.closed() => {}
            }
        }
    });
    Ok((listener, task))
}
