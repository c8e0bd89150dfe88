//! The task that keeps up BGP and BFD with one router.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use holdfast_cluster::clock::Clock;
use holdfast_cluster::time::Time;
use holdfast_crds::BgpPeerSpec;
use holdfast_crds::bgp::Peering;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::bfd::{Bfd, Packet};
use super::session::Session;
use super::sockets::{self, BfdSockets, Listeners};
use super::table::Table;
use crate::model::router::Peer;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// The time between closing the BGP connection and ending BFD. FRR 8 drops the routes if it sees the two in the other order.
const BEFORE_BFD_ENDS: Duration = Duration::from_millis(250);
/// A session that has lasted this long is not flapping, so the pause after it is short again.
const STABLE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Run,
    /// The peer is gone or has been edited.
    Cease,
    /// This process is ending.
    Restart,
}

struct Connection {
    stream: TcpStream,
    session: Session,
    since: Time,
}

impl Connection {
    /// Reads once, so that a full table cannot starve the agent, and writes what the socket takes.
    fn exchange(&mut self, table: &Table, now: Time) -> Result<(), String> {
        let mut buffer = [0; 16_384];
        let result = match self.stream.try_read(&mut buffer) {
            Ok(length @ 1..) => self.session.receive(&buffer[..length], now),
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => Ok(()),
            _ if self.session.established => Err("the router closed the connection".into()),
            _ => Err("the router closes the connection: configure this node's address as its neighbour".into()),
        };
        let result = result.and_then(|()| self.session.handle_timeout(now));
        self.flush();
        result?;
        self.session.announce(table);
        self.flush();
        Ok(())
    }

    fn flush(&mut self) {
        if !self.session.outbox.is_empty()
            && let Ok(written) = self.stream.try_write(&self.session.outbox)
        {
            self.session.outbox.drain(..written);
        }
    }

    async fn ready(&self) {
        let interest =
            if self.session.outbox.is_empty() { Interest::READABLE } else { Interest::READABLE | Interest::WRITABLE };
        // An error shows in the next read.
        let _ = self.stream.ready(interest).await;
        tokio::task::yield_now().await;
    }
}

/// A BFD session with its sockets.
struct BfdDriver {
    bfd: Bfd,
    sockets: BfdSockets,
}

impl BfdDriver {
    /// Peers share the socket that listens, so a packet may be another router's.
    fn handle_packet(&mut self, from: IpAddr, packet: &Packet, now: Time) {
        if from == self.sockets.to.ip() {
            self.bfd.handle_packet(packet, now);
        }
    }

    fn exchange(&mut self, now: Time) {
        // After a pause of this process the router's packets are waiting, and must be read before the timer is checked.
        while let Ok((from, packet)) = self.sockets.received.try_recv() {
            self.handle_packet(from, &packet, now);
        }
        self.send(now);
    }

    fn send(&mut self, now: Time) {
        while let Some(packet) = self.bfd.poll(now) {
            // A packet that cannot be sent counts as one that was lost.
            let _ = socket2::SockRef::from(&self.sockets.sender).send_to(&packet, &self.sockets.to.into());
        }
    }

    async fn end(mut self, clock: Clock) {
        let end = clock.now() + BEFORE_BFD_ENDS;
        while clock.now() < end {
            self.send(clock.now());
            clock.sleep_until(end.min(self.bfd.poll_timeout())).await;
        }
        self.bfd.shut_down(clock.now());
        self.send(clock.now());
    }
}

/// Everything about one router.
struct PeerDriver {
    peer: Peer,
    connection: Option<Connection>,
    dialling: Option<BoxFuture<'static, Result<TcpStream, String>>>,
    bfd: Option<BfdDriver>,
    /// When to dial again, and the pause that led to that time.
    retry_at: Time,
    pause: Duration,
    /// This process has had no session with the router yet, so its OPEN says that it has restarted.
    restarted: bool,
    last_error: String,
}

impl PeerDriver {
    fn is_idle(&self) -> bool {
        self.connection.is_none() && self.dialling.is_none()
    }

    fn start_bfd(&mut self, router: IpAddr, listeners: &Listeners) -> Result<(), String> {
        self.bfd.take_if(|driver| driver.sockets.to.ip() != router);
        if let (Some(settings), None) = (self.peer.spec.bfd, &self.bfd) {
            let sockets = listeners.open(&self.peer, router).map_err(|error| {
                format!(
                    "cannot open BFD's ports ({error}): stop any other BFD daemon on this node, and check interface and vrf"
                )
            })?;
            self.bfd = Some(BfdDriver { bfd: Bfd::new(settings, fastrand::u64(..)), sockets });
        }
        Ok(())
    }

    /// Does what is due. An error ends the connection.
    fn work(&mut self, table: &Table, listeners: &Listeners, now: Time) -> Result<(), String> {
        if self.is_idle() && self.retry_at <= now {
            if self.peer.spec.address != BgpPeerSpec::UNNUMBERED {
                self.start_bfd(self.peer.spec.address.0, listeners)?;
            }
            let peer = self.peer.clone();
            self.dialling = Some(async move { sockets::connect(&peer).await }.boxed());
        }
        let mut path_failed = false;
        if let Some(driver) = &mut self.bfd {
            driver.exchange(now);
            path_failed = driver.bfd.take_failure();
        }
        let Some(connection) = &mut self.connection else { return Ok(()) };
        let result = connection.exchange(table, now);
        if connection.session.established {
            self.restarted = false;
        }
        if path_failed { Err("BFD has lost the router".into()) } else { result }
    }

    fn connected(&mut self, stream: TcpStream, table: &Table, listeners: &Listeners, now: Time) -> Result<(), String> {
        // An unnumbered router's address is known only now.
        self.start_bfd(stream.peer_addr().map_err(|error| error.to_string())?.ip(), listeners)?;
        let local = stream.local_addr().map_err(|error| error.to_string())?;
        let session = Session::new(self.peer.clone(), local.ip(), table, self.restarted, now);
        self.connection = Some(Connection { stream, session, since: now });
        Ok(())
    }

    fn fail(&mut self, why: String, now: Time) {
        let old = self.connection.take();
        let was_stable = old.is_some_and(|old| old.session.established && now > old.since + STABLE);
        self.pause = if was_stable { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * self.pause) };
        self.retry_at = now + self.pause.mul_f32(0.5 + fastrand::f32() / 2.0);
        self.last_error = why;
    }

    fn poll_timeout(&self) -> Option<Time> {
        let retry = self.is_idle().then_some(self.retry_at);
        let session = self.connection.as_ref().and_then(|connection| connection.session.poll_timeout());
        let bfd = self.bfd.as_ref().map(|driver| driver.bfd.poll_timeout());
        [retry, session, bfd].into_iter().flatten().min()
    }

    fn status(&self) -> Peering {
        let session =
            self.connection.as_ref().map(|connection| &connection.session).filter(|session| session.established);
        Peering {
            peer: self.peer.name.clone(),
            established: session.is_some(),
            families: session.map(|session| session.families.clone()).unwrap_or_default(),
            bfd: self.bfd.as_ref().map(|driver| driver.bfd.is_up()),
            last_error: session.and_then(|session| session.obstacle.as_ref()).unwrap_or(&self.last_error).clone(),
        }
    }
}

pub async fn run(
    peer: Peer,
    clock: Clock,
    mut tables: watch::Receiver<Arc<Table>>,
    mut orders: watch::Receiver<Order>,
    status: watch::Sender<BTreeMap<String, Peering>>,
    listeners: Listeners,
) {
    let mut driver = PeerDriver {
        peer,
        connection: None,
        dialling: None,
        bfd: None,
        retry_at: Time::ZERO,
        pause: FIRST_PAUSE,
        restarted: true,
        last_error: String::new(),
    };
    while *orders.borrow() == Order::Run {
        let table = tables.borrow().clone();
        if let Err(why) = driver.work(&table, &listeners, clock.now()) {
            driver.fail(why, clock.now());
        }
        report(&status, driver.status());
        let timeout = driver.poll_timeout().map(|at| clock.sleep_until(at));
        tokio::select! {
            ordered = orders.changed() => if ordered.is_err() { break },
            Ok(()) = tables.changed() => {
                if let Some(connection) = &mut driver.connection {
                    connection.session.outdated = true;
                }
            }
            Some(()) = OptionFuture::from(timeout) => tokio::task::yield_now().await,
            Some(()) = OptionFuture::from(driver.connection.as_ref().map(Connection::ready)) => {}
            Some(received) = OptionFuture::from(driver.bfd.as_mut().map(|bfd| bfd.sockets.received.recv())) => {
                if let (Ok((from, packet)), Some(bfd)) = (received, &mut driver.bfd) {
                    bfd.handle_packet(from, &packet, clock.now());
                }
            }
            Some(dialled) = OptionFuture::from(driver.dialling.as_mut()) => {
                driver.dialling = None;
                if let Err(why) = dialled.and_then(|stream| driver.connected(stream, &table, &listeners, clock.now())) {
                    driver.fail(why, clock.now());
                }
            }
        }
    }
    if let Some(mut connection) = driver.connection.take()
        && *orders.borrow() == Order::Cease
    {
        connection.session.cease();
        connection.flush();
    }
    if let Some(bfd) = driver.bfd.take() {
        bfd.end(clock).await;
    }
}

fn report(status: &watch::Sender<BTreeMap<String, Peering>>, new: Peering) {
    status.send_if_modified(|status| {
        let old = status.insert(new.peer.clone(), new.clone());
        let before = old.clone().unwrap_or_default();
        if new.established && !before.established {
            tracing::info!(peer = new.peer, "the BGP session is up");
        }
        let has_new_error = new.last_error != before.last_error && !new.last_error.is_empty();
        if has_new_error || (before.established && !new.established) {
            tracing::warn!(peer = new.peer, "BGP: {}", new.last_error);
        }
        old.as_ref() != Some(&new)
    });
}
