//! Single requests, and what a server's answer says. The [`super::judge`] sends them by the
//! hundred.

use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::time::Duration;

use socket2::{Domain, Socket, Type};

use crate::lab::net::{self, Owners};
use crate::lab::wait::{millis, seconds};

/// The port of the lab's Services, on TCP and UDP.
pub const PORT: u16 = 80;
/// This is less than the time after which a lost SYN is sent again, so that such a loss counts.
pub const SLOW: Duration = millis(900);

pub fn at(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), port)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    /// The server's name. A Service's pod has the name of its node.
    pub node: String,
    /// The client's address, as the server saw it.
    pub client: String,
}

impl Answer {
    pub fn parse(line: &str) -> Option<Self> {
        let (node, client) = line.trim().split_once(' ')?;
        Some(Self { node: node.into(), client: client.into() })
    }

    /// The node at which the request entered the cluster. That node gives the request its own
    /// address as the source, except for a `Local` Service, whose pod is on that node.
    pub fn entry(&self) -> String {
        self.entry_among(&net::owners())
    }

    pub fn entry_among(&self, owners: &Owners) -> String {
        owners.get(&self.client).unwrap_or(&self.node).clone()
    }
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn open(from: &str, to: SocketAddr) -> Option<Self> {
        let stream = net::on(from, || TcpStream::connect_timeout(&to, SLOW)).ok()?;
        stream.set_read_timeout(Some(seconds(3))).ok()?;
        Some(Self(BufReader::new(stream)))
    }

    pub fn ask(&mut self) -> Option<Answer> {
        let mut line = String::new();
        self.0.get_mut().write_all(b"?").ok()?;
        self.0.read_line(&mut line).ok()?;
        Answer::parse(&line)
    }
}

/// One request on a new TCP connection.
pub fn ask(from: &str, address: &str, port: u16) -> Option<Answer> {
    Connection::open(from, at(address, port))?.ask()
}

/// One request on the socket's UDP flow to a server.
pub fn ask_on(socket: &UdpSocket, to: SocketAddr) -> Option<Answer> {
    let mut reply = [0; 128];
    socket.set_read_timeout(Some(millis(200))).unwrap();
    socket.send_to(b"?", to).ok()?;
    let length = socket.recv(&mut reply).ok()?;
    Answer::parse(std::str::from_utf8(&reply[..length]).ok()?.strip_prefix("? ")?)
}

/// The node through which the client is answered at a Service's address.
pub fn answerer(address: &str) -> Option<String> {
    ask(net::CLIENT, address, PORT).map(|answer| answer.entry())
}

pub fn udp_socket(host: &str, like: IpAddr) -> UdpSocket {
    net::on(host, || UdpSocket::bind(if like.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })).unwrap()
}

/// Sets the time to live, or the hop limit, of the socket's packets.
pub fn set_ttl(socket: &UdpSocket, ttl: u32) {
    if socket.local_addr().unwrap().is_ipv4() {
        socket.set_ttl(ttl).unwrap();
    } else {
        socket2::SockRef::from(socket).set_unicast_hops_v6(ttl).unwrap();
    }
}

/// Many clients on one host of the LAN, each with an address of each family.
pub struct Clients {
    host: &'static str,
    ips: Vec<IpAddr>,
}

impl Clients {
    /// Their addresses end in these numbers.
    pub fn add(host: &'static str, numbers: Range<u8>) -> Self {
        let ips = numbers.flat_map(|number| net::LAN.ips(&format!("n{number}")));
        let ips = Vec::from_iter(ips);
        // An address with no preferred lifetime is not chosen for the host's other traffic.
        let add = |ip: &IpAddr| {
            format!(
                "addr add {ip} dev {} {}\n",
                net::LAN.link,
                if ip.is_ipv6() { "nodad preferred_lft 0" } else { "" }
            )
        };
        net::ip(host, &ips.iter().map(add).collect::<String>());
        Self { host, ips }
    }

    /// The pod that answers a new connection of each client, or "" for a failure.
    pub fn pods(&self, addresses: &[impl AsRef<str>]) -> Vec<String> {
        let targets = Vec::from_iter(addresses.iter().map(|address| at(address.as_ref(), PORT)));
        let ask = |ip: &IpAddr| {
            let to = *targets.iter().find(|to| to.is_ipv4() == ip.is_ipv4())?;
            let socket = Socket::new(Domain::for_address(to), Type::STREAM, None).ok()?;
            socket.bind(&SocketAddr::new(*ip, 0).into()).ok()?;
            socket.connect_timeout(&to.into(), SLOW).ok()?;
            socket.set_read_timeout(Some(seconds(3))).ok()?;
            Some(Connection(BufReader::new(socket.into())).ask()?.node)
        };
        net::on(self.host, || self.ips.iter().map(|ip| ask(ip).unwrap_or_default()).collect())
    }
}
