//! What a client sees.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::lab::net;
use crate::lab::wait::{self, millis, seconds};

/// The port of the lab's Services, on TCP and UDP.
pub const PORT: u16 = 80;
/// Less than the time after which a lost SYN is sent again, so that a loss counts as a failure.
const CONNECT: Duration = millis(900);

pub fn at(address: &str, port: u16) -> SocketAddr {
    SocketAddr::new(address.parse().unwrap(), port)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Answer {
    pub node: String,
    /// The client's address, as the server saw it.
    pub client: String,
}

pub struct Connection(BufReader<TcpStream>);

impl Connection {
    pub fn open(from: &str, to: SocketAddr) -> Option<Self> {
        Self::try_open(from, to).ok()
    }

    fn try_open(from: &str, to: SocketAddr) -> io::Result<Self> {
        let stream = net::on(from, || TcpStream::connect_timeout(&to, CONNECT))?;
        stream.set_read_timeout(Some(seconds(3)))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn ask(&mut self) -> Option<Answer> {
        let mut line = String::new();
        self.0.get_mut().write_all(b"?").ok()?;
        self.0.read_line(&mut line).ok()?;
        line.trim().split_once(' ').map(|(node, client)| Answer { node: node.into(), client: client.into() })
    }
}

/// One request on a new TCP connection.
pub fn ask(from: &str, address: &str, port: u16) -> Option<Answer> {
    Connection::open(from, at(address, port))?.ask()
}

/// The node that answers the client at a Service's address.
pub fn answerer(address: &str) -> Option<String> {
    ask(net::CLIENT, address, PORT).map(|answer| answer.node)
}

pub fn udp_socket(host: &str, like: IpAddr) -> UdpSocket {
    net::on(host, || UdpSocket::bind(if like.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })).unwrap()
}

#[derive(Clone)]
struct Request {
    sent: Instant,
    /// The node that answered it.
    node: Option<String>,
    /// Its connection was accepted, and then reset or left without an answer.
    broken: bool,
}

/// The requests by their numbers.
type Ledger = Arc<Mutex<BTreeMap<usize, Request>>>;

/// Requests at a steady rate to several addresses, until it is finished.
pub struct Traffic {
    stop: Arc<AtomicBool>,
    flows: Vec<(String, Ledger, JoinHandle<()>)>,
}

/// What became of the requests to one address.
#[derive(Debug)]
pub struct Flow {
    pub address: String,
    pub sent: usize,
    /// The requests that got no answer, and how many of those were on a connection that had been accepted.
    pub lost: usize,
    pub broken: usize,
    /// The longest time from a request that was lost to the next one that was answered.
    pub outage: Duration,
    /// The nodes that answered, in turn.
    pub nodes: Vec<String>,
}

impl Traffic {
    fn start(addresses: &[&str], flow: impl Fn(SocketAddr, Ledger, Arc<AtomicBool>) -> JoinHandle<()>) -> Self {
        let stop = Arc::<AtomicBool>::default();
        let start = |address: &&str| {
            let ledger = Ledger::default();
            (address.to_string(), ledger.clone(), flow(at(address, PORT), ledger, stop.clone()))
        };
        let traffic = Self { flows: addresses.iter().map(start).collect(), stop };
        traffic.await_answers();
        traffic
    }

    /// A UDP request from the client every 10 ms.
    pub fn to(addresses: &[&str]) -> Self {
        Self::datagrams(net::CLIENT, addresses, millis(10))
    }

    pub fn datagrams(from: &str, addresses: &[&str], every: Duration) -> Self {
        Self::start(addresses, |to, ledger, stop| {
            let socket = udp_socket(from, to.ip());
            socket.set_read_timeout(Some(seconds(1))).unwrap();
            let (receiver, answers) = (socket.try_clone().unwrap(), Arc::downgrade(&ledger));
            thread::spawn(move || {
                let mut reply = [0; 128];
                while let Some(answers) = answers.upgrade() {
                    let length = receiver.recv(&mut reply).unwrap_or(0);
                    let mut words = std::str::from_utf8(&reply[..length]).unwrap_or_default().split(' ');
                    if let Some(Ok(number)) = words.next().map(str::parse) {
                        answers
                            .lock()
                            .unwrap()
                            .entry(number)
                            .and_modify(|entry| entry.node = words.next().map(String::from));
                    }
                }
            });
            thread::spawn(move || {
                for number in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    ledger.lock().unwrap().insert(number, Request { sent: Instant::now(), node: None, broken: false });
                    let _ = socket.send_to(number.to_string().as_bytes(), to);
                    thread::sleep(every);
                }
            })
        })
    }

    /// One new TCP connection after another.
    pub fn connections(from: &str, addresses: &[&str]) -> Self {
        Self::start(addresses, |to, ledger, stop| {
            let from = from.to_owned();
            thread::spawn(move || {
                for number in (0..).take_while(|_| !stop.load(Ordering::Relaxed)) {
                    let sent = Instant::now();
                    let (node, broken) = match Connection::try_open(&from, to) {
                        Ok(mut connection) => {
                            connection.ask().map_or((None, true), |answer| (Some(answer.node), false))
                        }
                        Err(error) => (None, error.kind() == io::ErrorKind::ConnectionReset),
                    };
                    ledger.lock().unwrap().insert(number, Request { sent, node, broken });
                    thread::sleep(millis(5));
                }
            })
        })
    }

    /// Waits until every address has answered a request that was sent from now on.
    #[track_caller]
    pub fn await_answers(&self) {
        let now = Instant::now();
        for (address, ledger, _) in &self.flows {
            wait::until(&format!("{address} answers"), || {
                ledger
                    .lock()
                    .unwrap()
                    .values()
                    .rev()
                    .take_while(|entry| entry.sent > now)
                    .any(|entry| entry.node.is_some())
            });
        }
    }

    #[track_caller]
    pub fn finish(self) -> Vec<Flow> {
        // Answers come in order, so the requests before the last answer are answered or lost for good.
        self.await_answers();
        self.stop.store(true, Ordering::Relaxed);
        let flow = |(address, ledger, thread): (String, Ledger, JoinHandle<()>)| {
            thread.join().unwrap();
            let mut requests: Vec<_> =
                ledger.lock().unwrap().values().skip_while(|entry| entry.node.is_none()).cloned().collect();
            while requests.pop_if(|entry| entry.node.is_none()).is_some() {}
            let (mut outage, mut since) = (Duration::ZERO, None);
            for Request { sent, node, .. } in &requests {
                match node {
                    None => since = since.or(Some(*sent)),
                    Some(_) => outage = outage.max(since.take().map_or(Duration::ZERO, |since| *sent - since)),
                }
            }
            let mut nodes: Vec<_> = requests.iter().filter_map(|entry| entry.node.clone()).collect();
            let lost = requests.len() - nodes.len();
            let broken = requests.iter().filter(|request| request.broken).count();
            nodes.dedup();
            Flow { address, sent: requests.len(), lost, broken, outage, nodes }
        };
        self.flows.into_iter().map(flow).collect()
    }

    /// No request was lost, and exactly these nodes answered, in this order.
    #[track_caller]
    pub fn assert_unbroken(self, nodes: &[&str]) {
        for flow in self.finish().iter() {
            assert!(flow.lost == 0 && flow.nodes == nodes, "not {nodes:?}: {flow:?}");
        }
    }

    /// Every new connection was accepted, and exactly these nodes answered. A move still ends the connection that is open at
    /// that moment, and there is one at a time.
    #[track_caller]
    pub fn assert_accepted_by(self, nodes: &[&str]) {
        for flow in self.finish() {
            assert!(
                flow.lost == flow.broken && flow.broken < nodes.len() && flow.nodes == nodes,
                "not {nodes:?}: {flow:?}"
            );
        }
    }

    /// Exactly these nodes answered, in this order.
    #[track_caller]
    pub fn assert_served_by(self, nodes: &[&str]) {
        for flow in self.finish().iter() {
            assert!(flow.nodes == nodes, "not {nodes:?}: {flow:?}");
        }
    }
}
