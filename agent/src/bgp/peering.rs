//! The task that keeps up BGP and BFD with one router.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use holdfast_cluster::clock::Clock;
use holdfast_cluster::time::Time;
use holdfast_crds::bgp::Peering;
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::bfd::Bfd;
use super::session::Session;
use super::sockets::{self, BfdSockets, Listeners};
use super::table::Table;
use crate::model::router::Peer;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
const BEFORE_FAREWELL: Duration = Duration::from_millis(250);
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

struct Link {
    stream: TcpStream,
    session: Session,
    since: Time,
}

impl Link {
    /// Reads once, so that a full table cannot starve the agent, and writes what the socket takes.
    fn exchange(&mut self, table: &Table, now: Time) -> Result<(), String> {
        let mut buffer = [0; 16_384];
        let result = match self.stream.try_read(&mut buffer) {
            Ok(length @ 1..) => self.session.receive(&buffer[..length], now),
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => Ok(()),
            _ if self.session.established => Err("the router closed the connection".into()),
            _ => Err("the router closes the connection: configure this node's address as its neighbour".into()),
        };
        let result = result.and_then(|()| self.session.tick(now));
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

fn send_bfd((bfd, sockets): &mut (Bfd, BfdSockets), now: Time) {
    while let Some(packet) = bfd.poll(now) {
        // A packet that cannot be sent is one that was lost.
        let _ = socket2::SockRef::from(&sockets.sender).send_to(&packet, &sockets.to.into());
    }
}

pub async fn run(
    peer: Peer,
    clock: Clock,
    mut table: watch::Receiver<Arc<Table>>,
    mut orders: watch::Receiver<Order>,
    status: watch::Sender<BTreeMap<String, Peering>>,
    listeners: Listeners,
) {
    let (mut link, mut bfd) = (None::<Link>, None::<(Bfd, BfdSockets)>);
    let mut dialling = None::<BoxFuture<Result<TcpStream, String>>>;
    let (mut retry, mut pause, mut restarted, mut error) = (Time::ZERO, FIRST_PAUSE, true, String::new());
    let mut failure = None;
    while *orders.borrow() == Order::Run {
        let now = clock.now();
        if link.is_none() && dialling.is_none() && retry <= now && failure.is_none() {
            match peer
                .spec
                .bfd
                .filter(|_| bfd.is_none())
                .map(|settings| Ok((Bfd::new(settings, fastrand::u64(..)), listeners.open(&peer)?)))
            {
                Some(Err::<_, std::io::Error>(error)) => {
                    failure = Some(format!("cannot open BFD's ports ({error}): stop any other BFD daemon on this node"))
                }
                opened => {
                    (bfd, dialling) = (bfd.or(opened.and_then(Result::ok)), Some(sockets::connect(&peer).boxed()))
                }
            }
        }
        if let Some(bfd) = &mut bfd {
            // After a pause of this process, the router's packets are waiting.
            while let Ok((from, packet)) = bfd.1.heard.try_recv() {
                Some(packet)
                    .filter(|_| from == peer.spec.address.0)
                    .into_iter()
                    .for_each(|packet| bfd.0.hear(&packet, now));
            }
            send_bfd(bfd, now);
            if bfd.0.take_failure() && link.is_some() {
                failure = Some("BFD has lost the router".into());
            }
        }
        if let Some(link) = &mut link {
            let table = table.borrow().clone();
            failure = failure.or(link.exchange(&table, now).err());
            restarted &= !link.session.established;
        }
        if let Some(why) = failure.take() {
            let stable = link.take().is_some_and(|link| link.session.established && now > link.since + STABLE);
            pause = if stable { FIRST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
            retry = now + pause.mul_f32(0.5 + fastrand::f32() / 2.0);
            error = why;
        }

        let session = link.as_ref().map(|link| &link.session).filter(|session| session.established);
        let last_error = session.and_then(|session| session.obstacle.as_ref()).unwrap_or(&error).clone();
        report(
            &status,
            Peering {
                peer: peer.name.clone(),
                established: session.is_some(),
                families: session.map(|session| session.families.clone()).unwrap_or_default(),
                bfd: bfd.as_ref().map(|bfd| bfd.0.is_up()),
                last_error,
            },
        );

        let idle = (link.is_none() && dialling.is_none()).then_some(retry);
        let deadline =
            [idle, link.as_ref().and_then(|link| link.session.deadline()), bfd.as_ref().map(|bfd| bfd.0.deadline())]
                .into_iter()
                .flatten()
                .min();
        tokio::select! {
            ordered = orders.changed() => if ordered.is_err() { break },
            Ok(()) = table.changed() => {
                if let Some(link) = &mut link {
                    link.session.outdated = true;
                }
            }
            Some(()) = OptionFuture::from(deadline.map(|deadline| clock.sleep_until(deadline))) => tokio::task::yield_now().await,
            Some(()) = OptionFuture::from(link.as_ref().map(Link::ready)) => {}
            Some(heard) = OptionFuture::from(bfd.as_mut().map(|bfd| bfd.1.heard.recv())) => {
                if let (Ok((from, packet)), Some((bfd, _))) = (heard, &mut bfd) && from == peer.spec.address.0 {
                    bfd.hear(&packet, clock.now());
                }
            }
            Some(dialled) = OptionFuture::from(dialling.as_mut()) => {
                dialling = None;
                match dialled.and_then(|stream| Ok((stream.local_addr().map_err(|error| error.to_string())?, stream))) {
                    Err(why) => failure = Some(why),
                    Ok((local, stream)) => {
                        let session = Session::new(peer.clone(), local.ip(), &table.borrow(), restarted, clock.now());
                        link = Some(Link { stream, session, since: clock.now() });
                    }
                }
            }
        }
    }
    if let Some(mut link) = link.filter(|_| *orders.borrow() == Order::Cease) {
        link.session.cease();
        link.flush();
    }
    // The connection is closed by now. FRR 8 drops the routes if it hears of BFD's end before that.
    if let Some(bfd) = &mut bfd {
        let end = clock.now() + BEFORE_FAREWELL;
        while clock.now() < end {
            send_bfd(bfd, clock.now());
            clock.sleep_until(end.min(bfd.0.deadline())).await;
        }
        bfd.0.shut_down(clock.now());
        send_bfd(bfd, clock.now());
    }
}

fn report(status: &watch::Sender<BTreeMap<String, Peering>>, new: Peering) {
    status.send_if_modified(|status| {
        let old = status.insert(new.peer.clone(), new.clone());
        let before = old.clone().unwrap_or_default();
        if new.established && !before.established {
            tracing::info!(peer = new.peer, "the BGP session is up");
        }
        if new.last_error != before.last_error && !new.last_error.is_empty() || before.established && !new.established {
            tracing::warn!(peer = new.peer, "BGP: {}", new.last_error);
        }
        old.as_ref() != Some(&new)
    });
}
