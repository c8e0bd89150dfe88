//! The clients that send the judge's requests, and write down what becomes of each.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::future::join_all;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::score::{End, Request};
use crate::lab::traffic::Answer;
use crate::lab::wait::millis;

/// A request that has no answer by then has failed. A lost SYN has been sent again once.
const DEADLINE: Duration = millis(2500);
/// There are so many lasting flows that, when a node dies, some are sure to be with pods that live.
const LASTING_FLOWS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Protocol {
    Tcp,
    Udp,
}

/// One address's requests, in the order in which they were sent.
#[derive(Default)]
pub struct Ledger {
    requests: Mutex<Vec<Request>>,
    is_closed: AtomicBool,
}

impl Ledger {
    /// Notes a request that is about to be sent, and returns its number.
    fn begin(&self, lasting_flow: Option<usize>) -> usize {
        let mut requests = self.requests.lock().unwrap();
        requests.push(Request { sent: Instant::now(), lasting_flow, end: End::Unanswered });
        requests.len() - 1
    }

    fn answer(&self, number: usize, answer: Answer) {
        if let Some(request) = self.requests.lock().unwrap().get_mut(number) {
            request.end = End::Answered { answer, after: request.sent.elapsed() };
        }
    }

    fn note_accepted(&self, number: usize) {
        self.requests.lock().unwrap()[number].end = End::Broken;
    }

    fn awaits_answers(&self) -> bool {
        let requests = self.requests.lock().unwrap();
        let mut recent =
            requests.iter().rev().take_while(|request| request.sent.elapsed() < DEADLINE);
        recent.any(|request| request.answered_at().is_none())
    }

    /// The first answer to a request that was sent after `since`, on a lasting flow or on a new
    /// one.
    pub fn first_answer_since(&self, since: Instant, is_lasting: bool) -> Option<Instant> {
        let requests = self.requests.lock().unwrap();
        let recent = requests.iter().rev().take_while(|request| request.sent > since);
        recent
            .filter(|request| request.lasting_flow.is_some() == is_lasting)
            .filter_map(Request::answered_at)
            .min()
    }

    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    pub fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// Sends requests from the calling thread's network namespace until the ledgers are closed, and
/// then lets the last ones end.
pub fn run(targets: Vec<(SocketAddr, Arc<Ledger>)>, protocol: Protocol, every: Duration) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(join_all(
        targets.into_iter().map(|(to, ledger)| keep_asking(to, protocol, every, ledger)),
    ));
}

async fn keep_asking(to: SocketAddr, protocol: Protocol, every: Duration, ledger: Arc<Ledger>) {
    let mut lasting = Vec::new();
    while protocol == Protocol::Udp && lasting.len() < LASTING_FLOWS {
        let socket = Arc::new(bind_for(to).await);
        send(&socket, to, ledger.begin(Some(lasting.len()))).await;
        tokio::spawn(read_all_answers(socket.clone(), ledger.clone()));
        lasting.push(socket);
    }
    let mut ticks = interval(every);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    for round in 0.. {
        ticks.tick().await;
        if ledger.is_closed.load(Ordering::Relaxed) {
            break;
        }
        if protocol == Protocol::Tcp {
            tokio::spawn(timeout(DEADLINE, connect(to, ledger.clone())));
        } else if round % 2 == 1 {
            let flow = round / 2 % LASTING_FLOWS;
            send(&lasting[flow], to, ledger.begin(Some(flow))).await;
        } else {
            let socket = bind_for(to).await;
            send(&socket, to, ledger.begin(None)).await;
            let ledger = ledger.clone();
            tokio::spawn(timeout(DEADLINE, async move { read_answer(&socket, &ledger).await }));
        }
    }
    while ledger.awaits_answers() {
        sleep(millis(10)).await;
    }
}

/// The kernel would soon give a port out again, and the nodes would take that for the old flow.
async fn bind_for(to: SocketAddr) -> UdpSocket {
    static SOCKETS: AtomicUsize = AtomicUsize::new(0);
    let any = if to.is_ipv4() { "0.0.0.0" } else { "::" };
    loop {
        let port = 10_000 + SOCKETS.fetch_add(1, Ordering::Relaxed) % 55_000;
        match UdpSocket::bind((any, port as u16)).await {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            bound => return bound.unwrap(),
        }
    }
}

/// A request that cannot be sent stays unanswered.
async fn send(socket: &UdpSocket, to: SocketAddr, number: usize) {
    let _ = socket.send_to(number.to_string().as_bytes(), to).await;
}

/// The server repeats the request's number before its answer.
async fn read_answer(socket: &UdpSocket, ledger: &Ledger) -> Option<()> {
    let mut reply = [0; 128];
    let length = socket.recv(&mut reply).await.ok()?;
    let (number, answer) = std::str::from_utf8(&reply[..length]).ok()?.split_once(' ')?;
    ledger.answer(number.parse().ok()?, Answer::parse(answer)?);
    Some(())
}

async fn read_all_answers(socket: Arc<UdpSocket>, ledger: Arc<Ledger>) {
    loop {
        read_answer(&socket, &ledger).await;
    }
}

async fn connect(to: SocketAddr, ledger: Arc<Ledger>) -> io::Result<()> {
    let number = ledger.begin(None);
    let connected = TcpStream::connect(to).await;
    if connected.as_ref().err().is_none_or(|error| error.kind() == io::ErrorKind::ConnectionReset) {
        ledger.note_accepted(number);
    }
    let mut stream = connected?;
    stream.write_all(b"?").await?;
    let mut line = String::new();
    BufReader::with_capacity(128, stream).read_line(&mut line).await?;
    if let Some(answer) = Answer::parse(&line) {
        ledger.answer(number, answer);
    }
    Ok(())
}
