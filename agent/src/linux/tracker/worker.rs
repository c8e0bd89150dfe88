//! The tracker's loop.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::OptionFuture;
use holdfast_crds::Address;
use holdfast_crds::connections::Replication;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::{JoinHandle, JoinSet};
use tokio::time::{Instant, sleep_until};

use super::channel::{self, Accepted};
use super::identity::Identity;
use super::leftovers::{self, Chores, Leftovers};
use super::receiving::{self, Delivery, Received, Receiving};
use super::sending::Sending;
use crate::connections::replicas::Replicas;
use crate::linux::conntrack::events::Events;
use crate::linux::conntrack::{self, Entry, Phase, Table};
use crate::linux::kernel::local_networks::LocalNetworks;
use crate::linux::sysctl;
use crate::model::failures::FailureLog;
use crate::model::flow::Flow;
use crate::model::tracking::{ConnectionRole, Order, PeerEndpoints, TrackerStatus};

/// Changes are gathered for this long. A connection that is younger may not survive a crash.
const GATHER: Duration = Duration::from_millis(20);
const BETWEEN_REVIEWS: Duration = Duration::from_millis(250);
const BETWEEN_COUNTS: Duration = Duration::from_secs(1);
/// A large table is read less often, so that reading takes at most one part in this many of the time.
const SCAN_SHARE: u32 = 20;
/// The kernel reports no end of a connection that began while no agent was listening, so everything is sent again.
const BETWEEN_FULL_COPIES: Duration = Duration::from_secs(300);
const BETWEEN_ROUTE_READS: Duration = Duration::from_secs(30);
const MOST_HANDSHAKES: usize = 32;

/// What exists only while an address is replicated.
struct Station {
    identity: Identity,
    listener: TcpListener,
    events: Events,
    sessions: JoinSet<anyhow::Result<()>>,
}

struct Scan {
    task: JoinHandle<io::Result<Vec<(Address, Entry)>>>,
    chores: Chores,
    began: Instant,
    /// The connections that have ended since it began.
    closed: BTreeSet<Flow>,
}

#[derive(Clone, Default)]
pub struct Options {
    /// Where the node's key is kept.
    pub state_dir: std::path::PathBuf,
    pub port: u16,
}

pub struct Worker {
    options: Options,
    routes: rtnetlink::Handle,
    roles: BTreeMap<Address, ConnectionRole>,
    endpoints: PeerEndpoints,
    nearby: Arc<LocalNetworks>,
    station: Option<Result<Station, String>>,
    handshakes: Arc<Semaphore>,
    sending: Sending,
    receiving: Receiving,
    leftovers: Leftovers,
    scan: Option<Scan>,
    next_review: Option<Instant>,
    next_read: Option<Instant>,
    next_count: Instant,
    next_routes: Instant,
    next_full_copy: Instant,
    overflows: u64,
    last_overflow: Option<Instant>,
    failures: FailureLog,
}

impl Station {
    fn open(options: &Options) -> anyhow::Result<Self> {
        ensure!(
            sysctl::reports_connections(),
            "the kernel reports no connections: run `sysctl -w net.netfilter.nf_conntrack_events=1`"
        );
        Ok(Self {
            identity: Identity::load_or_create(&options.state_dir)?,
            listener: channel::listen(options.port).with_context(|| {
                format!("cannot listen on TCP port {}: set the chart's agent.replicationPort", options.port)
            })?,
            events: Events::open()
                .context("cannot follow the kernel's connections: run `modprobe nf_conntrack_netlink`")?,
            sessions: JoinSet::new(),
        })
    }
}

impl Worker {
    pub async fn run(
        options: Options,
        mut orders: mpsc::UnboundedReceiver<Order>,
        tally: watch::Sender<TrackerStatus>,
    ) -> anyhow::Result<()> {
        let (connection, routes, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        let (deliver, mut deliveries) = mpsc::channel(4);
        let mut worker = Self {
            options,
            routes,
            roles: BTreeMap::new(),
            endpoints: PeerEndpoints::default(),
            nearby: Arc::default(),
            station: None,
            handshakes: Arc::new(Semaphore::new(MOST_HANDSHAKES)),
            sending: Sending::default(),
            receiving: Receiving { replicas: Replicas::default(), table: Table::open()?, is_full: false },
            leftovers: Leftovers::default(),
            scan: None,
            next_review: None,
            next_read: None,
            next_count: Instant::now(),
            next_routes: Instant::now(),
            next_full_copy: Instant::now() + BETWEEN_FULL_COPIES,
            overflows: 0,
            last_overflow: None,
            failures: FailureLog::default(),
        };
        loop {
            let station = worker.station.as_ref().and_then(|station| station.as_ref().ok());
            let awaits_events = worker.next_read.is_none();
            tokio::select! {
                // A takeover comes as an order.
                biased;
                order = orders.recv() => {
                    let Some(order) = order else { return Ok(()) };
                    worker.obey(order);
                }
                Some(()) = OptionFuture::from(worker.next_read.map(sleep_until)) => worker.send_changes(),
                Some(()) = OptionFuture::from(worker.next_review.map(sleep_until)) => {
                    worker.review().await;
                    let news = worker.tally();
                    // A count is sent even if it is the same, because the agent reports only some of them.
                    tally.send_if_modified(|old| std::mem::replace(old, news) != *old || !old.draining.is_empty());
                }
                Some(()) = OptionFuture::from(station.map(|station| station.events.readable())), if awaits_events => {
                    worker.next_read = Some(Instant::now() + GATHER);
                }
                Some(entries) = OptionFuture::from(worker.scan.as_mut().map(|scan| &mut scan.task)) => worker.finish_scan(entries?),
                (node, news) = worker.sending.next() => {
                    for address in worker.sending.handle(&node, news) {
                        worker.leftovers.handed_over(address);
                    }
                    worker.next_review = Some(Instant::now());
                }
                Some(delivery) = deliveries.recv() => worker.take(delivery),
                Some(accepted) = OptionFuture::from(station.map(|station| station.listener.accept())) => {
                    match accepted {
                        Ok((stream, _)) => worker.admit(stream, &deliver),
                        // The cause, such as a lack of file descriptors, would not have gone by the next try.
                        Err(_) => tokio::time::sleep(GATHER).await,
                    }
                }
            }
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            // This starts no review: the agent may answer a review's tally with another `Spare`, and the two would loop.
            Order::CancelEndDrain(address) => {
                return self.leftovers.spare(address, self.scan.as_mut().map(|scan| &mut scan.chores));
            }
            Order::Endpoints(endpoints) => self.endpoints = endpoints,
            Order::EndDrain(address) => self.leftovers.end_drain(address),
            Order::Role(address, role) => {
                self.leftovers.set_role(address, role.as_ref());
                let result = match &role {
                    Some(ConnectionRole { holding: true, .. }) => self.receiving.take_over(address, &self.nearby),
                    Some(ConnectionRole { partners: Some(partners), .. }) if partners.is_planned => Ok(()),
                    _ => self.receiving.abandon(address),
                };
                self.failures.note("cannot write to the kernel's table of connections", result);
                match role {
                    Some(role) => self.roles.insert(address, role),
                    None => self.roles.remove(&address),
                };
            }
        }
        self.next_review = Some(Instant::now());
    }

    /// Opens and closes channels, and begins a scan if anything needs one.
    async fn review(&mut self) {
        let now = Instant::now();
        self.next_review = (!self.roles.is_empty() || !self.leftovers.is_idle() || self.scan.is_some())
            .then_some(now + BETWEEN_REVIEWS);
        if self.roles.values().all(|role| role.partners.is_none()) {
            self.station = None;
            self.sending = Sending::default();
        } else if !matches!(self.station, Some(Ok(_))) {
            let opened = Station::open(&self.options).map_err(|error| format!("{error:#}"));
            self.failures.note("cannot replicate connections", opened.as_ref());
            self.station = Some(opened);
        }
        if self.next_routes <= now && self.station.is_some() {
            self.read_nearby().await;
        }
        if self.next_full_copy <= now {
            self.next_full_copy = now + BETWEEN_FULL_COPIES;
            self.sending.start_again(|_| true);
        }
        let handovers = self.leftovers.handovers(&self.roles);
        if let Some(Ok(station)) = &mut self.station {
            while station.sessions.try_join_next().is_some() {}
            let held = self.roles.values().filter(|role| role.holding).filter_map(|role| role.partners.as_ref());
            let receivers = held.flat_map(|partners| &partners.receivers).map(String::as_str);
            self.sending.keep(
                &receivers.chain(handovers.values().copied()).collect(),
                &self.endpoints.contacts,
                &station.identity,
            );
        }
        if self.scan.is_none() {
            let full = self.sending.begin_transfers(&self.roles, &handovers);
            self.drop_links(full);
            self.begin_scan().await;
        }
    }

    async fn read_nearby(&mut self) {
        self.next_routes = Instant::now() + BETWEEN_ROUTE_READS;
        if let Some(nearby) = self
            .failures
            .note("cannot read the node's routes", LocalNetworks::read(&self.routes, &self.endpoints.outward).await)
        {
            self.nearby = nearby.into();
        }
    }

    async fn begin_scan(&mut self) {
        let chores = if self.next_count <= Instant::now() { self.leftovers.take_chores() } else { Chores::default() };
        let transfers = self
            .sending
            .links
            .values()
            .filter_map(|link| link.transfer.as_ref())
            .filter(|transfer| transfer.awaits_scan);
        let addresses: BTreeSet<_> =
            transfers.flat_map(|transfer| &transfer.addresses).copied().chain(chores.addresses()).collect();
        if addresses.is_empty() {
            return;
        }
        self.read_nearby().await;
        let nearby = self.nearby.clone();
        let task = tokio::task::spawn_blocking(move || {
            let mut entries = Vec::new();
            conntrack::scan(|entry| {
                let address =
                    leftovers::arrives_at(&entry.flow, |address| addresses.contains(address), |ip| nearby.contains(ip));
                entries.extend(address.filter(|_| entry.phase != Phase::Closed).map(|address| (address, entry)));
            })?;
            Ok(entries)
        });
        self.scan = Some(Scan { task, chores, began: Instant::now(), closed: BTreeSet::new() });
    }

    fn finish_scan(&mut self, entries: io::Result<Vec<(Address, Entry)>>) {
        self.next_review = Some(Instant::now());
        let Some(Scan { chores, began, closed, .. }) = self.scan.take() else { return };
        self.next_count = Instant::now() + BETWEEN_COUNTS.max(began.elapsed() * SCAN_SHARE);
        let Some(entries) = self.failures.note("cannot read the kernel's table of connections", entries) else {
            for node in self.sending.links.keys().cloned().collect::<Vec<_>>() {
                self.sending.fail(&node, "the kernel's table of connections cannot be read".into());
            }
            return;
        };
        let is_nearby = |ip| self.nearby.contains(ip);
        let is_kept = |address, flow: &Flow| {
            self.roles.get(&address).is_some_and(|role| role.holding) || self.receiving.replicas.contains(flow)
        };
        let to_delete = self.leftovers.finish(&chores, &entries, is_nearby, is_kept);
        self.failures
            .note("cannot write to the kernel's table of connections", self.receiving.table.forget(&to_delete));
        let flows = entries.iter().map(|(_, entry)| entry.flow);
        let full = self
            .sending
            .finish_transfers(flows.filter(|flow| leftovers::is_portable(flow, is_nearby) && !closed.contains(flow)));
        self.drop_links(full);
    }

    fn send_changes(&mut self) {
        self.next_read = None;
        let Some(Ok(station)) = &self.station else { return };
        let mut changes = BTreeMap::new();
        let result = station.events.read(|Entry { flow, phase }| {
            let is_held = self.roles.get(&flow.address()).is_some_and(|role| role.holding);
            // An egress connection from anything but a node is that of a pod here, which may be too new to be known as one.
            let is_from_afar = flow.front != flow.backend || self.endpoints.node_ips.contains(&flow.client.ip);
            if is_held
                && is_from_afar
                && phase != Phase::Opening
                && leftovers::is_portable(&flow, |ip| self.nearby.contains(ip))
            {
                changes.insert(flow, phase == Phase::Open);
            }
        });
        if let Some(scan) = &mut self.scan {
            for (flow, is_open) in &changes {
                if *is_open {
                    scan.closed.remove(flow)
                } else {
                    scan.closed.insert(*flow)
                };
            }
        }
        let full = self.sending.send_changes(&changes, &self.roles);
        self.drop_links(full);
        if !matches!(result, Ok(false)) {
            self.next_read = Some(Instant::now());
        }
        if result.is_err() && self.roles.values().any(|role| role.holding) {
            self.note_overflow("the kernel reports connections faster than they can be read");
            self.sending.start_again(|_| true);
        }
    }

    fn drop_links(&mut self, full: Vec<String>) {
        for node in full {
            self.note_overflow("a standby takes connections too slowly");
            self.sending.fail(&node, "its queue is full".into());
        }
    }

    fn note_overflow(&mut self, cause: &str) {
        self.overflows += 1;
        if self.last_overflow.replace(Instant::now()).is_none_or(|last| last.elapsed() > BETWEEN_FULL_COPIES) {
            tracing::warn!("some connections are not replicated: {cause}");
        }
    }

    fn admit(&mut self, stream: TcpStream, deliver: &mpsc::Sender<Delivery>) {
        let Some(Ok(station)) = &mut self.station else { return };
        let trusted = self.endpoints.contacts.values().map(|contact| contact.key.clone()).collect();
        if let (Ok(handshake), Ok(config)) =
            (self.handshakes.clone().try_acquire_owned(), station.identity.server(trusted))
        {
            station.sessions.spawn(receiving::serve(stream, config.into(), handshake, deliver.clone()));
        }
    }

    /// Dropping the delivery closes its channel. The sender then begins again.
    fn take(&mut self, Delivery { mut session, message, done }: Delivery) {
        let mut senders = self.endpoints.contacts.iter().filter(|(_, contact)| contact.key == session.key);
        // Two nodes with one key have been cloned from one disk, and cannot be told apart.
        let (Some((sender, _)), None) = (senders.next(), senders.next()) else { return };
        let result = self.receiving.handle(sender, &mut session, message, &self.roles, &self.nearby);
        if std::mem::take(&mut self.receiving.is_full) {
            self.note_overflow("this node has as many copies as it may");
        }
        let Some(received) = self.failures.note("cannot write to the kernel's table of connections", result) else {
            return;
        };
        match &received {
            Some(Received { addresses, is_transfer: true }) => {
                self.sending.start_again(|address| addresses.contains(address))
            }
            Some(Received { addresses, .. }) => {
                addresses.iter().for_each(|address| self.leftovers.sweep_soon(*address))
            }
            None => {}
        }
        let _ = done.send((session, received.map(|received| Accepted(received.addresses))));
    }

    fn tally(&self) -> TrackerStatus {
        let channel = self.station.as_ref().map(|station| Replication {
            public_key: station.as_ref().map(|station| station.identity.public_key()).unwrap_or_default(),
            port: self.options.port,
            error: station.as_ref().err().cloned(),
            failures: self.sending.failures(),
            overflowed: self.last_overflow.is_some_and(|last| last.elapsed() < BETWEEN_FULL_COPIES),
        });
        TrackerStatus {
            channel,
            draining: self.leftovers.progress(),
            settled: self.roles.iter().filter(|(_, role)| role.holding).map(|(address, _)| *address).collect(),
            replicas: self.receiving.replicas.count(),
            overflows: self.overflows,
        }
    }
}
