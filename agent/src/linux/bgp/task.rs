//! The task that has one router's sockets, and carries out the commands of its [`PeerState`].

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use holdfast_cluster::clock::Clock;
use holdfast_cluster::time::Time;
use holdfast_crds::bgp::Peering;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::{oneshot, watch};

use super::sockets::{self, BfdSockets, Listeners};
use crate::bgp::bfd::Packet;
use crate::bgp::peer::{Command, Ending, PeerState};
use crate::bgp::table::Table;
use crate::model::router::Peer;

struct Driver {
    peer: Peer,
    state: PeerState,
    listeners: Listeners,
    dialling: Option<BoxFuture<'static, Result<TcpStream, String>>>,
    stream: Option<TcpStream>,
    bfd: Option<BfdSockets>,
}

impl Driver {
    fn work(&mut self, table: &Table, now: Time) {
        // After a pause of this process the router's packets are waiting, and must be read before
        // the timers are checked.
        while let Some(Ok((from, packet))) = self.bfd.as_mut().map(|bfd| bfd.received.try_recv()) {
            self.handle_bfd(from, &packet, now);
        }
        // One read at a time keeps a full table from starving the other peers.
        let mut buffer = [0; 16_384];
        match self.stream.as_ref().map(|stream| stream.try_read(&mut buffer)) {
            None => {}
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            Some(length) => self.state.receive(&buffer[..length.unwrap_or(0)], now),
        }
        self.write();
        while let Some(command) = self.state.poll(table, now) {
            self.execute(command, now);
        }
        self.write();
    }

    fn handle_bfd(&mut self, from: SocketAddr, packet: &Packet, now: Time) {
        if self.bfd.as_ref().is_some_and(|bfd| bfd.is_on_link(from)) {
            self.state.handle_bfd(from.ip(), packet, now);
        }
    }

    fn write(&mut self) {
        if let Some(session) = self.state.session().filter(|session| !session.outbox.is_empty())
            && let Some(Ok(written)) =
                self.stream.as_ref().map(|stream| stream.try_write(&session.outbox))
        {
            session.outbox.drain(..written);
        }
    }

    fn execute(&mut self, command: Command, now: Time) {
        match command {
            Command::OpenBfd(router) => {
                self.bfd = None;
                match self.listeners.open(&self.peer, router) {
                    Ok(sockets) => self.bfd = Some(sockets),
                    Err(error) => {
                        let cure =
                            "stop any other BFD daemon on this node, and check interface and vrf";
                        self.state
                            .bfd_failed(format!("cannot open BFD's ports ({error}): {cure}"), now);
                    }
                }
            }
            Command::SendBfd(packet) => {
                if let Some(bfd) = &self.bfd {
                    // A packet that cannot be sent counts as one that was lost.
                    let _ = socket2::SockRef::from(&bfd.sender).send_to(&packet, &bfd.to.into());
                }
            }
            Command::Dial => {
                let peer = self.peer.clone();
                self.dialling = Some(async move { sockets::connect(&peer).await }.boxed());
            }
            Command::Close(last_bytes) => {
                self.dialling = None;
                if let Some(stream) = self.stream.take() {
                    let _ = stream.try_write(&last_bytes);
                }
            }
        }
    }

    fn connected(&mut self, stream: TcpStream, table: &Table, now: Time) -> Result<(), String> {
        let local = stream.local_addr().map_err(|error| error.to_string())?;
        let router = stream.peer_addr().map_err(|error| error.to_string())?;
        self.state.connected(local.ip(), router.ip(), table, now);
        self.stream = Some(stream);
        Ok(())
    }
}

pub async fn run(
    peer: Peer,
    clock: Clock,
    mut tables: watch::Receiver<Arc<Table>>,
    ending: oneshot::Receiver<Ending>,
    status: watch::Sender<BTreeMap<String, Peering>>,
    listeners: Listeners,
) {
    let state = PeerState::new(peer.clone(), fastrand::u64(..));
    let mut driver = Driver { peer, state, listeners, dialling: None, stream: None, bfd: None };
    let mut ending = Some(ending);
    loop {
        let table = tables.borrow().clone();
        driver.work(&table, clock.now());
        if driver.state.has_ended() {
            return;
        }
        if ending.as_ref().is_some_and(oneshot::Receiver::is_empty) {
            report(&status, driver.state.status());
        }
        let has_bytes = driver.state.session().is_some_and(|session| !session.outbox.is_empty());
        let interest =
            if has_bytes { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        let timeout = driver.state.poll_timeout().map(|at| clock.sleep_until(at));
        tokio::select! {
            Some(how) = OptionFuture::from(ending.as_mut()) => {
                ending = None;
                driver.state.end(how.unwrap_or(Ending::Restart), clock.now());
            }
            Ok(()) = tables.changed() => {
                if let Some(session) = driver.state.session() {
                    session.outdated = true;
                }
            }
            Some(()) = OptionFuture::from(timeout) => tokio::task::yield_now().await,
            // An error shows in the next read.
            Some(_) = OptionFuture::from(driver.stream.as_ref().map(|stream| stream.ready(interest))) => {
                tokio::task::yield_now().await;
            }
            Some(received) = OptionFuture::from(driver.bfd.as_mut().map(|bfd| bfd.received.recv())) => {
                if let Ok((from, packet)) = received {
                    driver.handle_bfd(from, &packet, clock.now());
                }
            }
            Some(dialled) = OptionFuture::from(driver.dialling.as_mut()) => {
                driver.dialling = None;
                if let Err(why) = dialled.and_then(|stream| driver.connected(stream, &table, clock.now())) {
                    driver.state.fail(why, clock.now());
                }
            }
        }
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
