//! The loop of the tracker's thread.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::OptionFuture;
use holdfast_cluster::clock::Clock;
use holdfast_crds::Address;
use holdfast_crds::connections::Replication;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinHandle, JoinSet};

use super::channel;
use super::identity::Identity;
use super::tasks::{self, Delivery, Outgoing};
use crate::connections::tracker::{Backlog, ChannelEvent, Command, Input, Tracker};
use crate::linux::conntrack::events::Events;
use crate::linux::conntrack::{self, Table};
use crate::linux::firewall::connections::count_clients;
use crate::linux::kernel::local_networks;
use crate::linux::netfilter::Netfilter;
use crate::linux::{challenge, sysctl};
use crate::model::failures::FailureLog;
use crate::model::flow::Entry;
use crate::model::tracking::{Order, TrackerStatus};

const MOST_HANDSHAKES: usize = 32;
/// The cause of a failed `accept`, such as a lack of file descriptors, would not have gone by an
/// immediate retry.
const AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(20);

#[derive(Clone, Default)]
pub struct Options {
    /// Where the node's key is kept.
    pub state_dir: std::path::PathBuf,
    pub port: u16,
}

/// What exists only while an address is replicated.
struct Listener {
    identity: Identity,
    socket: TcpListener,
    events: Events,
    incoming: JoinSet<anyhow::Result<()>>,
}

struct Worker {
    tracker: Tracker,
    options: Options,
    clock: Clock,
    routes: rtnetlink::Handle,
    table: Table,
    listener: Option<Listener>,
    outgoing: BTreeMap<String, Outgoing>,
    /// The channels that have not proved their keys yet, the oldest first.
    handshakes: VecDeque<(Weak<()>, AbortHandle)>,
    scan: Option<JoinHandle<io::Result<Vec<Entry>>>>,
    status: watch::Sender<TrackerStatus>,
    failures: FailureLog,
}

impl Listener {
    fn open(options: &Options) -> anyhow::Result<Self> {
        ensure!(
            sysctl::reports_connections(),
            "the kernel reports no connections: run `sysctl -w net.netfilter.nf_conntrack_events=1`"
        );
        Ok(Self {
            identity: Identity::load_or_create(&options.state_dir)?,
            socket: channel::listen(options.port).with_context(|| {
                format!(
                    "cannot listen on TCP port {}: set the chart's agent.replicationPort",
                    options.port
                )
            })?,
            events: Events::open().context(
                "cannot follow the kernel's connections: run `modprobe nf_conntrack_netlink`",
            )?,
            incoming: JoinSet::new(),
        })
    }
}

/// Completes when a channel has an event. This may be cancelled.
async fn next_event(outgoing: &mut BTreeMap<String, Outgoing>) -> Input {
    std::future::poll_fn(|cx| {
        for (node, channel) in &mut *outgoing {
            if let Poll::Ready(Some(event)) = channel.events.poll_recv(cx) {
                return Poll::Ready(Input::Channel(node.clone(), event));
            }
        }
        Poll::Pending
    })
    .await
}

pub async fn run(
    options: Options,
    mut orders: mpsc::UnboundedReceiver<Order>,
    status: watch::Sender<TrackerStatus>,
) -> anyhow::Result<()> {
    let (connection, routes, _) = rtnetlink::new_connection()?;
    tokio::spawn(connection);
    let (deliver, mut deliveries) = mpsc::channel(4);
    let clock = Clock::start();
    let mut worker = Worker {
        tracker: Tracker::default(),
        options,
        clock,
        routes,
        table: Table::open()?,
        listener: None,
        outgoing: BTreeMap::new(),
        handshakes: VecDeque::new(),
        scan: None,
        status,
        failures: FailureLog::default(),
    };
    loop {
        worker.flush().await;
        let listener = worker.listener.as_ref();
        let timeout = worker.tracker.poll_timeout().map(|due| clock.sleep_until(due));
        let events = listener.map(|listener| listener.events.readable());
        tokio::select! {
            // A takeover comes as an order.
            biased;
            order = orders.recv() => {
                let Some(order) = order else { return Ok(()) };
                worker.tell(Input::Order(order));
            }
            Some(()) = OptionFuture::from(timeout) => worker.tracker.handle_timeout(clock.now()),
            Some(()) = OptionFuture::from(events), if worker.tracker.awaits_events() => worker.tell(Input::EventsWaiting),
            Some(entries) = OptionFuture::from(worker.scan.as_mut()) => {
                worker.scan = None;
                let entries = worker.failures.note("cannot read the kernel's table of connections", entries?);
                worker.tell(Input::Scanned(entries));
            }
            input = next_event(&mut worker.outgoing) => worker.tell(input),
            Some(delivery) = deliveries.recv() => worker.take(delivery).await,
            Some(accepted) = OptionFuture::from(listener.map(|listener| listener.socket.accept())) => match accepted {
                Ok((stream, _)) => worker.admit(stream, &deliver),
                Err(_) => tokio::time::sleep(AFTER_FAILED_ACCEPT).await,
            }
        }
    }
}

impl Worker {
    fn tell(&mut self, input: Input) {
        self.tracker.handle(self.clock.now(), input);
    }

    /// Carries out all of the tracker's commands. Returns whether the kernel's table has taken
    /// every write.
    async fn flush(&mut self) -> bool {
        let mut result = Ok(());
        let mut has_written = false;
        while let Some(command) = self.tracker.poll() {
            has_written |= matches!(command, Command::Install(..));
            result = result.and(self.execute(command).await);
        }
        (result.is_ok() && !has_written)
            || self
                .failures
                .note("cannot write to the kernel's table of connections", result)
                .is_some()
    }

    async fn execute(&mut self, command: Command) -> io::Result<()> {
        match command {
            Command::Listen => {
                let opened = Listener::open(&self.options).map_err(|error| format!("{error:#}"));
                let error = opened.as_ref().err().cloned();
                self.listener = self.failures.note("cannot replicate connections", opened);
                let public_key =
                    self.listener.iter().map(|listener| listener.identity.public_key()).collect();
                self.tell(Input::Listening(Replication {
                    public_key,
                    port: self.options.port,
                    error,
                    ..Default::default()
                }));
            }
            Command::StopListening => self.listener = None,
            Command::ReadNetworks(outward) => {
                let networks = local_networks::read(&self.routes, &outward).await;
                if let Some(networks) =
                    self.failures.note("cannot read the node's routes", networks)
                {
                    self.tell(Input::Networks(networks));
                }
            }
            Command::Scan(addresses) => {
                self.scan = Some(tokio::task::spawn_blocking(move || {
                    conntrack::scan(|flow| {
                        [flow.front, flow.source]
                            .iter()
                            .any(|end| addresses.contains(&Address(end.ip)))
                    })
                }));
            }
            Command::ReadEvents => {
                let mut entries = Vec::new();
                let backlog = match self
                    .listener
                    .as_ref()
                    .map(|listener| listener.events.read(|entry| entries.push(entry)))
                {
                    None | Some(Ok(false)) => Backlog::Empty,
                    Some(Ok(true)) => Backlog::More,
                    Some(Err(_)) => Backlog::Lost,
                };
                self.tell(Input::Events(entries, backlog));
            }
            Command::Install(mut refused, replacing) => {
                let mut results = self.table.install(&refused, replacing)?.into_iter();
                let taken = refused.extract_if(.., |_| results.next() == Some(true)).collect();
                self.tell(Input::Installed { replacing, taken, refused });
            }
            Command::Find(flow) => {
                if let Some(ours) = self.table.find(flow.front, flow.client)? {
                    self.tell(Input::Found(flow, ours));
                }
            }
            Command::Forget(flows) => self.table.forget(&flows)?,
            Command::CountClients(address, ports) => {
                let mut netfilter = Netfilter::open()?;
                // A set that the firewall does not have yet has no clients.
                let counts = ports.into_iter().filter_map(|(port, seconds)| {
                    count_clients(&mut netfilter, address, port, seconds).ok()
                });
                self.tell(Input::Clients(address, counts.sum()));
            }
            Command::CloseStranded(address) => {
                self.failures.note(
                    "cannot close this node's own connections to an address that has left it",
                    challenge::close_stranded(address),
                );
            }
            Command::Connect(node, contact) => {
                let channel = self
                    .listener
                    .as_ref()
                    .map(|listener| Outgoing::open(contact, &listener.identity));
                self.outgoing.extend(channel.map(|channel| (node, channel)));
            }
            Command::Disconnect(node) => {
                self.outgoing.remove(&node);
            }
            Command::Send(node, frame) => {
                if self.outgoing.get(&node).is_some_and(|channel| !channel.send(frame)) {
                    self.outgoing.remove(&node);
                    self.tell(Input::Channel(node, ChannelEvent::Overflowed));
                }
            }
            Command::Report(status) => {
                self.status.send_replace(status);
            }
        }
        Ok(())
    }

    fn admit(&mut self, stream: TcpStream, deliver: &mpsc::Sender<Delivery>) {
        let Some(listener) = &mut self.listener else { return };
        while listener.incoming.try_join_next().is_some() {}
        let Ok(config) = listener.identity.server(self.tracker.trusted_keys()) else { return };
        // A node proves its key at once, so strangers who only stay connected cannot keep it out.
        self.handshakes.retain(|(handshake, _)| handshake.strong_count() > 0);
        if self.handshakes.len() >= MOST_HANDSHAKES
            && let Some((_, oldest)) = self.handshakes.pop_front()
        {
            oldest.abort();
        }
        let handshake = Arc::new(());
        self.handshakes.push_back((
            Arc::downgrade(&handshake),
            listener.incoming.spawn(tasks::serve(stream, config, handshake, deliver.clone())),
        ));
    }

    async fn take(&mut self, Delivery { key, mut session, frame, done }: Delivery) {
        if let Ok(answer) = self.tracker.receive(self.clock.now(), &key, &mut session, &frame)
            && self.flush().await
        {
            let _ = done.send((session, answer));
        }
    }
}
