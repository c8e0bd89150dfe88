//! The tracker counts the connections of a drain, and replicates connections between holder and
//! standbys.
//!
//! On a node the tracker runs on a thread of its own, so that it never delays a failover.
//! `linux::tracker` carries its commands out.

mod drain;
mod io;
pub mod message;
mod receiver;
mod replicas;
mod sender;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use holdfast_crds::connections::Replication;

use self::drain::DrainedFlows;
pub use self::io::{Backlog, ChannelEvent, Command, Input};
use self::io::{Commands, Roles};
use self::message::Accepted;
use self::receiver::Receiver;
pub use self::receiver::Session;
use self::sender::Sender;
use crate::model::flow::{Entry, Flow, LocalNetworks, Phase, Replacing};
use crate::model::maps::SetOrRemove;
use crate::model::tracking::{ConnectionRole, Order, PeerEndpoints, TrackerStatus};

/// Changes are gathered for this long. A connection that is younger may not survive a crash.
const GATHER: Duration = Duration::from_millis(20);
const BETWEEN_UPDATES: Duration = Duration::from_millis(250);
const BETWEEN_COUNTS: Duration = Duration::from_secs(1);
/// A large table is read less often, so that reading takes at most one part in this many of the
/// time.
const SCAN_SHARE: u32 = 20;
/// The kernel reports no end of a connection that began while no agent was listening, so everything
/// is sent again.
const BETWEEN_FULL_COPIES: Duration = Duration::from_secs(300);
const BETWEEN_ROUTE_READS: Duration = Duration::from_secs(30);

struct Scan {
    addresses: BTreeSet<Address>,
    began: Time,
    /// The connections that have ended since the scan began.
    closed: BTreeSet<Flow>,
}

#[derive(Default)]
pub struct Tracker {
    roles: Roles,
    endpoints: PeerEndpoints,
    local: LocalNetworks,
    /// The result of the last [`Command::Listen`], while an address is replicated.
    listener: Option<Replication>,
    sender: Sender,
    receiver: Receiver,
    drained: DrainedFlows,
    scan: Option<Scan>,
    next_update: Option<Time>,
    next_events: Option<Time>,
    next_count: Time,
    next_networks: Time,
    last_full_copy: Time,
    overflows: u64,
    last_overflow: Option<Time>,
    reported: TrackerStatus,
    out: Commands,
}

impl Tracker {
    pub fn handle(&mut self, now: Time, input: Input) {
        match input {
            Input::Order(order) => self.obey(order, now),
            Input::Listening(listener) => {
                if self.listener.replace(listener) != self.listener {
                    self.next_update = Some(now);
                }
            }
            Input::Networks(local) => self.local = local,
            Input::Scanned(entries) => self.finish_scan(entries, now),
            Input::Clients(address, count) => self.drained.set_clients(address, count),
            Input::EventsWaiting => self.next_events = Some(now + GATHER),
            Input::Events(entries, backlog) => self.send_changes(entries, backlog, now),
            Input::Installed { replacing, taken, refused } => {
                self.receiver.installed(replacing, &taken, refused, &mut self.out)
            }
            // This node has sent one of its pods' egress connections to the last holder. Its two
            // translations become one.
            Input::Found(copy, ours) => self.out.push_front(Command::Install(
                vec![Flow { client: ours.client, front: ours.front, ..copy }],
                Replacing::OldEntry,
            )),
            Input::Channel(node, event) => {
                if matches!(event, ChannelEvent::Overflowed) {
                    self.note_overflow("a standby takes connections too slowly", now);
                }
                for address in self.sender.handle(&node, event, now, &mut self.out) {
                    self.drained.was_transferred(address, now);
                }
                self.next_update = Some(now);
            }
        }
    }

    /// Takes a frame from the node with this key. Returns the answer, if there is one, to send once
    /// the commands have been carried out. After an error the channel must be closed, and the
    /// sender begins again.
    pub fn receive(
        &mut self,
        now: Time,
        key: &str,
        session: &mut Session,
        frame: &[u8],
    ) -> Result<Option<Vec<u8>>, String> {
        let mut senders = self.endpoints.contacts.iter().filter(|(_, contact)| contact.key == key);
        // Two nodes with one key have been cloned from one disk, and cannot be told apart.
        let (Some((sender, _)), None) = (senders.next(), senders.next()) else {
            return Err("the key is not that of exactly one node".into());
        };
        let message = postcard::from_bytes(frame).map_err(|error| error.to_string())?;
        let ended =
            self.receiver.handle(sender, session, message, &self.roles, &self.local, &mut self.out);
        if std::mem::take(&mut self.receiver.is_full) {
            self.note_overflow("this node has as many copies as it may", now);
        }
        let Some(Session { addresses, is_transfer }) = ended else { return Ok(None) };
        if is_transfer {
            self.sender.start_again(|address| addresses.contains(address));
        } else {
            for address in &addresses {
                self.drained.sweep_soon(*address, now);
            }
        }
        Ok(Some(message::encode(&Accepted(addresses.into_iter().collect()))))
    }

    /// The keys of the nodes that may open a channel.
    pub fn trusted_keys(&self) -> Vec<String> {
        self.endpoints.contacts.values().map(|contact| contact.key.clone()).collect()
    }

    pub fn awaits_events(&self) -> bool {
        self.is_listening() && self.next_events.is_none()
    }

    pub fn poll(&mut self) -> Option<Command> {
        self.out.pop_front()
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        self.next_events.into_iter().chain(self.next_update).min()
    }

    /// Call this only when no order is waiting, so that a burst of orders leads to one update.
    pub fn handle_timeout(&mut self, now: Time) {
        if self.next_events.take_if(|due| *due <= now).is_some() {
            self.out.push_back(Command::ReadEvents);
        }
        if self.next_update.take_if(|due| *due <= now).is_some() {
            self.update(now);
            self.report(now);
        }
    }

    fn is_listening(&self) -> bool {
        self.listener.as_ref().is_some_and(|listener| listener.error.is_none())
    }

    fn is_held(&self, address: Address) -> bool {
        self.roles.get(&address).is_some_and(|role| role.holding)
    }

    fn obey(&mut self, order: Order, now: Time) {
        match order {
            // This starts no update: the agent may answer an update's report with the same order,
            // and the two would loop.
            Order::CancelEndDrain(address) => return self.drained.cancel_end_drain(address),
            Order::Endpoints(endpoints) => self.endpoints = endpoints,
            Order::EndDrain(address) => self.drained.end_drain(address),
            Order::Role(address, role) => {
                self.drained.set_role(address, role.as_ref(), now);
                match &role {
                    Some(ConnectionRole { holding: true, .. }) => {
                        self.receiver.take_over(address, &self.local, &mut self.out)
                    }
                    Some(ConnectionRole { partners: Some(partners), .. })
                        if partners.is_planned => {}
                    _ => self.receiver.abandon(address, &mut self.out),
                }
                self.roles.set(address, role);
            }
        }
        self.next_update = Some(now);
    }

    /// Opens and closes channels, and begins a scan if anything needs one.
    fn update(&mut self, now: Time) {
        if !self.roles.is_empty() || !self.drained.is_idle() || self.scan.is_some() {
            self.next_update = Some(now + BETWEEN_UPDATES);
        }
        let replicates = self.roles.values().any(|role| role.partners.is_some());
        if replicates && !self.is_listening() {
            self.out.push_back(Command::Listen);
        } else if !replicates && self.listener.take().is_some() {
            self.out.push_back(Command::StopListening);
        }
        if replicates && self.next_networks <= now {
            self.read_networks(now);
        }
        if self.last_full_copy + BETWEEN_FULL_COPIES <= now {
            self.last_full_copy = now;
            self.sender.start_again(|_| true);
        }
        let transfers = self.drained.transfers(&self.roles, now);
        let mut wanted = BTreeSet::new();
        if self.is_listening() {
            let held = self
                .roles
                .values()
                .filter(|role| role.holding)
                .filter_map(|role| role.partners.as_ref());
            wanted.extend(held.flat_map(|partners| &partners.receivers).map(String::as_str));
            wanted.extend(transfers.values());
        }
        self.sender.keep(&wanted, &self.endpoints.contacts, now, &mut self.out);
        if self.scan.is_some() {
            return;
        }
        let mut addresses = self.sender.begin_copies(&self.roles, &transfers, now, &mut self.out);
        if self.next_count <= now {
            addresses.extend(self.drained.begin_scan(now));
        }
        if !addresses.is_empty() {
            self.read_networks(now);
            for (address, role) in
                addresses.iter().filter_map(|address| self.roles.get_key_value(address))
            {
                if role.drain.is_some() && !role.kept_clients.is_empty() {
                    self.out.push_back(Command::CountClients(*address, role.kept_clients.clone()));
                }
            }
            self.out.push_back(Command::Scan(addresses.clone()));
            self.scan = Some(Scan { addresses, began: now, closed: BTreeSet::new() });
        }
    }

    fn read_networks(&mut self, now: Time) {
        self.next_networks = now + BETWEEN_ROUTE_READS;
        self.out.push_back(Command::ReadNetworks(self.endpoints.outward.clone()));
    }

    fn finish_scan(&mut self, entries: Option<Vec<Entry>>, now: Time) {
        self.next_update = Some(now);
        let Some(Scan { addresses, began, closed }) = self.scan.take() else { return };
        self.next_count = now + BETWEEN_COUNTS.max(now.saturating_sub(began) * SCAN_SHARE);
        let Some(entries) = entries else {
            self.drained.abandon_scan();
            return self.sender.fail_all(
                "the kernel's table of connections cannot be read",
                now,
                &mut self.out,
            );
        };
        let Self { roles, local, receiver, .. } = self;
        let local = &*local;
        let entries =
            entries.iter().filter(|entry| entry.phase != Phase::Closed).filter_map(|entry| {
                Some((
                    entry.flow.arrives_at(local).find(|address| addresses.contains(address))?,
                    *entry,
                ))
            });
        let is_kept = |address, flow: &Flow| {
            roles.get(&address).is_some_and(|role| role.holding) || receiver.replicas.contains(flow)
        };
        self.drained.finish_scan(entries.clone(), local, is_kept, &mut self.out);
        let portable = entries
            .filter(|(_, entry)| entry.phase != Phase::Datagrams)
            .map(|(_, entry)| entry.flow)
            .filter(|flow| flow.is_portable(local) && !closed.contains(flow));
        self.sender.send_scanned(portable, &mut self.out);
    }

    fn send_changes(&mut self, entries: Vec<Entry>, backlog: Backlog, now: Time) {
        let mut changes = BTreeMap::new();
        for Entry { flow, phase } in entries {
            // An egress connection from anything but a node is that of a pod here, which may be too
            // new to be known as one.
            let is_from_afar =
                flow.front != flow.backend || self.endpoints.node_ips.contains(&flow.client.ip);
            if self.is_held(flow.address())
                && is_from_afar
                && matches!(phase, Phase::Open | Phase::Closed)
                && flow.is_portable(&self.local)
            {
                changes.insert(flow, phase == Phase::Open);
            }
        }
        if let Some(scan) = &mut self.scan {
            for (flow, is_open) in &changes {
                scan.closed.set(*flow, !is_open);
            }
        }
        self.sender.send_changes(&changes, &self.roles, &mut self.out);
        if backlog != Backlog::Empty {
            self.next_events = Some(now);
        }
        if backlog == Backlog::Lost && self.roles.values().any(|role| role.holding) {
            self.note_overflow("the kernel reports connections faster than they can be read", now);
            self.sender.start_again(|_| true);
        }
    }

    fn has_overflowed(&self, now: Time) -> bool {
        self.last_overflow.is_some_and(|last| now < last + BETWEEN_FULL_COPIES)
    }

    fn note_overflow(&mut self, cause: &str, now: Time) {
        if !self.has_overflowed(now) {
            tracing::warn!("some connections are not replicated: {cause}");
        }
        self.overflows += 1;
        self.last_overflow = Some(now);
    }

    fn report(&mut self, now: Time) {
        let status = TrackerStatus {
            channel: self.listener.clone().map(|listener| Replication {
                failures: self.sender.lasting_failures(now),
                overflowed: self.has_overflowed(now),
                ..listener
            }),
            draining: self.drained.progress(),
            settled: self.roles.keys().copied().filter(|address| self.is_held(*address)).collect(),
            replicas: self.receiver.replicas.count(),
            overflows: self.overflows,
        };
        // A count is sent even if it is the same, because the agent reports only some of them.
        if status != self.reported || !status.draining.is_empty() {
            self.reported = status.clone();
            self.out.push_back(Command::Report(status));
        }
    }
}
