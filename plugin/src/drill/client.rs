//! A client of the drill's address. It asks 200 times a second, and notes who answers.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use holdfast_cluster::drill::{Datagram, SHORTEST};
use holdfast_crds::{Address, drill};

const BETWEEN_REQUESTS: Duration = Duration::from_millis(5);
/// The sizes of IP packets that are tried. One that is too large for this machine's own link is sent
/// in fragments that fill it.
const SIZES: [usize; 7] = [1200, 1280, 1350, 1400, 1450, 1500, 9000];

#[derive(Clone, Copy)]
pub struct Answer {
    pub at: Instant,
    pub datagram: Datagram,
    /// The size of its IP packet.
    pub size: usize,
}

/// Its threads end when it is dropped.
pub struct Client {
    socket: Arc<UdpSocket>,
    request: Datagram,
    headers: usize,
    answers: Arc<Mutex<Vec<Answer>>>,
}

impl Client {
    /// Fails if this machine has no route to the address.
    pub fn start(address: Address, id: &str) -> io::Result<Self> {
        let (any, headers): (IpAddr, _) = if address.0.is_ipv4() {
            (Ipv4Addr::UNSPECIFIED.into(), 28)
        } else {
            (Ipv6Addr::UNSPECIFIED.into(), 48)
        };
        let socket = Arc::new(UdpSocket::bind((any, 0))?);
        socket.connect((address.0, drill::PORT))?;
        socket.set_read_timeout(Some(Duration::from_millis(100)))?;
        let client =
            Self { socket, request: Datagram::request(id), headers, answers: Arc::default() };
        let (answers, id) = (client.answers.clone(), id.to_owned());
        let mut buffer = vec![0; usize::from(u16::MAX)];
        let socket = Arc::downgrade(&client.socket);
        thread::spawn(move || {
            while let Some(socket) = socket.upgrade() {
                let Ok(length) = socket.recv(&mut buffer) else { continue };
                let datagram =
                    Datagram::decode(&buffer[..length]).filter(|datagram| datagram.is_of(&id));
                let answer = datagram.map(|datagram| Answer {
                    at: Instant::now(),
                    datagram,
                    size: length + headers,
                });
                answers.lock().unwrap_or_else(PoisonError::into_inner).extend(answer);
            }
        });
        Ok(client)
    }

    /// Begins to ask. Before a node has the address, that would only make the router give it up.
    pub fn ask(&self) {
        let (request, socket) = (self.request.encode(SHORTEST), Arc::downgrade(&self.socket));
        thread::spawn(move || {
            // A request that cannot be sent counts as one that was lost.
            while socket.upgrade().map(|socket| socket.send(&request)).is_some() {
                thread::sleep(BETWEEN_REQUESTS);
            }
        });
    }

    pub fn try_sizes(&self) {
        for size in SIZES {
            let _ = self.socket.send(&self.request.encode(size - self.headers));
        }
    }

    pub fn local_ip(&self) -> Option<IpAddr> {
        Some(self.socket.local_addr().ok()?.ip())
    }

    pub fn answers(&self) -> Vec<Answer> {
        self.answers.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
