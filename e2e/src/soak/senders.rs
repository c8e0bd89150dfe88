//! Pods that keep sending to the outside host, and that host's check of every packet. A packet's
//! destination port says which node's pod has sent it, and whether that pod is selected.

use std::fmt;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, sleep};
use std::time::{Duration, SystemTime};

use socket2::{Domain, Socket, Type};

use crate::lab::egress::EGRESS;
use crate::lab::frames::Tap;
use crate::lab::net::{self, BEYOND, FAR};
use crate::lab::wait::millis;
use crate::lab::{pods, traffic};

/// The node's number is added to these.
const SELECTED_PORTS: u16 = 8100;
const OTHER_PORTS: u16 = 8200;
const EVERY: Duration = millis(50);

fn port(node: &str, is_selected: bool) -> u16 {
    u16::from(net::number(node)) + if is_selected { SELECTED_PORTS } else { OTHER_PORTS }
}

/// Sends on a lasting UDP flow, on new ones and on new TCP connections, until it is dropped.
pub struct Sender {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Sender {
    pub fn start(host: &str, node: &str, is_selected: bool) -> Self {
        let stop = Arc::<AtomicBool>::default();
        let flag = stop.clone();
        let servers = BEYOND.ips(FAR).map(|ip| SocketAddr::new(ip, port(node, is_selected)));
        let thread = net::on(host, || thread::spawn(move || send(servers, &flag)));
        Self { stop, thread: Some(thread) }
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
        // The pod's kernel may still answer a packet that is on its way.
        sleep(millis(100));
    }
}

fn send(servers: [SocketAddr; 2], stop: &AtomicBool) {
    let open = |to, kind| Socket::new(Domain::for_address(to), kind, None).unwrap();
    let lasting = servers.map(|to| UdpSocket::from(open(to, Type::DGRAM)));
    while !stop.load(Ordering::Relaxed) {
        let mut connections = Vec::new();
        for (socket, to) in lasting.iter().zip(servers) {
            let _ = socket.send_to(b"?", to);
            let _ = open(to, Type::DGRAM).send_to(b"?", &to.into());
            let connection = open(to, Type::STREAM);
            connection.set_nonblocking(true).unwrap();
            // A connection that lingered would go on sending after its pod has ended.
            connection.set_linger(Some(Duration::ZERO)).unwrap();
            let _ = connection.connect(&to.into());
            connections.push(connection);
        }
        sleep(EVERY);
    }
}

/// A packet of a selected pod that has no egress address, or one of another pod that has.
pub struct WrongPacket {
    pub at: SystemTime,
    pub node: String,
    pub is_selected: bool,
    pub source: IpAddr,
    pub protocol: u8,
}

impl fmt::Display for WrongPacket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { at, node, is_selected, source, protocol } = self;
        let pod = if *is_selected { "a selected pod" } else { "an unselected pod" };
        let ago = at.elapsed().unwrap_or_default();
        write!(f, "{pod} of {node} at {source}, with IP protocol {protocol}, {ago:.2?} ago")
    }
}

/// Counts the packets that reach the outside host, and keeps the wrong ones.
pub struct Witness(Arc<Mutex<(usize, Vec<WrongPacket>)>>);

impl Witness {
    pub fn start(nodes: &[String]) -> Self {
        let mut senders = Vec::new();
        for node in nodes {
            for is_selected in [true, false] {
                pods::serve(FAR, FAR, traffic::at("::", port(node, is_selected)));
                senders.push((port(node, is_selected), node.clone(), is_selected));
            }
        }
        let addresses = EGRESS.map(|address| address.parse::<IpAddr>().unwrap());
        let tap = Tap::open(FAR, BEYOND.link);
        let seen = Arc::<Mutex<(usize, Vec<WrongPacket>)>>::default();
        let shared = seen.clone();
        thread::spawn(move || {
            loop {
                for (time, frame) in tap.timed_frames() {
                    let Some((source, protocol, to)) = read(&frame) else { continue };
                    let Some(sender) = senders.iter().find(|sender| sender.0 == to) else {
                        continue;
                    };
                    let (_, node, is_selected) = sender.clone();
                    let (count, wrong) = &mut *shared.lock().unwrap();
                    *count += 1;
                    if addresses.contains(&source) != is_selected {
                        let at = SystemTime::UNIX_EPOCH + time;
                        wrong.push(WrongPacket { at, node, is_selected, source, protocol });
                    }
                }
                sleep(millis(20));
            }
        });
        Self(seen)
    }

    /// The number of packets since the last call, and the wrong ones among them.
    pub fn take(&self) -> (usize, Vec<WrongPacket>) {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

/// The source, the protocol and the destination port of a TCP or UDP packet to the outside host.
fn read(frame: &[u8]) -> Option<(IpAddr, u8, u16)> {
    let packet = frame.get(14..)?;
    let (source, protocol, transport): (IpAddr, _, _) = match frame[12..14] {
        [0x08, 0x00] => (<[u8; 4]>::try_from(packet.get(12..16)?).ok()?.into(), packet[9], 20),
        [0x86, 0xdd] => (<[u8; 16]>::try_from(packet.get(8..24)?).ok()?.into(), packet[6], 40),
        _ => return None,
    };
    let port = u16::from_be_bytes(packet.get(transport + 2..transport + 4)?.try_into().ok()?);
    let is_arriving = !BEYOND.ips(FAR).contains(&source);
    (is_arriving && matches!(protocol, 6 | 17)).then_some((source, protocol, port))
}
