//! The holder's side of replication: a channel to each standby, all connections once, and then each change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use holdfast_crds::Address;
use holdfast_crds::connections::ChannelFailure;
use rustls::ClientConfig;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::bytes::Bytes;

use super::channel::{self, Accepted, Channel, FLOWS_PER_MESSAGE, Message};
use super::identity::Identity;
use crate::model::flow::Flow;
use crate::model::tracking::{ConnectionRole, Contact};

/// The bytes that may wait for one node. That is enough for as many IPv6 connections as it can take.
const QUEUE: usize = 20 << 20;
const RETRY: Duration = Duration::from_secs(1);
/// A channel that has been down for this long is reported. An agent restarts sooner.
const REPORT_AFTER: Duration = Duration::from_secs(4);

/// Why a link ends when its queue is full.
pub struct Overflow;

pub enum News {
    Connected,
    Accepted(Vec<Address>),
    Failed(String),
}

/// One node that gets this node's connections.
pub struct Link {
    contact: Contact,
    /// Dropping it ends the channel.
    task: JoinSet<()>,
    queue: mpsc::UnboundedSender<(Bytes, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
    pub news: mpsc::Receiver<News>,
    is_connected: bool,
    /// The addresses of which it has all connections.
    in_step: BTreeSet<Address>,
    /// The full copy that is under way.
    pub transfer: Option<Transfer>,
    not_before: Instant,
}

pub struct Transfer {
    pub addresses: BTreeSet<Address>,
    pub is_transfer: bool,
    /// Its connections have not been read from the kernel yet.
    pub awaits_scan: bool,
    /// Something was missed after it had begun, so another must follow.
    is_outdated: bool,
}

#[derive(Default)]
pub struct Sending {
    pub links: BTreeMap<String, Link>,
    /// Since when and why each channel has been failing, and when to try again.
    failures: BTreeMap<String, (Instant, String, Instant)>,
}

async fn carry(
    contact: Contact,
    config: ClientConfig,
    mut queue: mpsc::UnboundedReceiver<(Bytes, OwnedSemaphorePermit)>,
    news: &mpsc::Sender<News>,
) -> anyhow::Result<()> {
    let mut channel = Channel::connect(contact.at, config).await?;
    news.send(News::Connected).await?;
    loop {
        tokio::select! {
            Some((frame, _room)) = queue.recv() => channel.send(frame).await?,
            accepted = channel.receive::<Accepted>() => news.send(News::Accepted(accepted?.0)).await?,
        }
    }
}

impl Link {
    fn open(contact: &Contact, config: ClientConfig) -> Self {
        let ((queue, queued), (tell, news), mut task) = (mpsc::unbounded_channel(), mpsc::channel(4), JoinSet::new());
        let to = contact.clone();
        task.spawn(async move {
            if let Err(error) = carry(to, config, queued, &tell).await {
                let _ = tell.send(News::Failed(format!("{error:#}"))).await;
            }
        });
        Self {
            contact: contact.clone(),
            task,
            queue,
            room: Arc::new(Semaphore::new(QUEUE)),
            news,
            is_connected: false,
            in_step: BTreeSet::new(),
            transfer: None,
            not_before: Instant::now(),
        }
    }

    pub fn send(&self, message: &Message) -> Result<(), Overflow> {
        let frame = channel::encode(message).map_err(|_| Overflow)?;
        let room = self.room.clone().try_acquire_many_owned(frame.len() as u32).map_err(|_| Overflow)?;
        // If the task has ended, its news says why.
        let _ = self.queue.send((frame, room));
        Ok(())
    }

    pub fn send_flows(
        &self,
        flows: impl Iterator<Item = Flow>,
        as_message: fn(Vec<Flow>) -> Message,
    ) -> Result<(), Overflow> {
        let mut flows = flows.peekable();
        while flows.peek().is_some() {
            self.send(&as_message(flows.by_ref().take(FLOWS_PER_MESSAGE).collect()))?;
        }
        Ok(())
    }
}

impl Sending {
    /// Keeps a link to each of these nodes, and to no other.
    pub fn keep(&mut self, wanted: &BTreeSet<&str>, contacts: &BTreeMap<String, Contact>, identity: &Identity) {
        self.failures.retain(|node, _| wanted.contains(node.as_str()));
        self.links.retain(|node, link| wanted.contains(node.as_str()) && contacts.get(node) == Some(&link.contact));
        for (node, contact) in contacts.iter().filter(|(node, _)| wanted.contains(node.as_str())) {
            let may_try = self.failures.get(node).is_none_or(|(_, _, retry)| *retry <= Instant::now());
            if may_try && !self.links.contains_key(node) {
                match identity.client(contact.key.clone()) {
                    Ok(config) => drop(self.links.insert(node.clone(), Link::open(contact, config))),
                    Err(error) => self.fail(node, error.to_string()),
                }
            }
        }
    }

    pub fn fail(&mut self, node: &str, why: String) {
        if let Some(mut link) = self.links.remove(node) {
            link.task.abort_all();
        }
        let now = Instant::now();
        let since = self.failures.get(node).map(|(since, ..)| *since).unwrap_or_else(|| {
            tracing::warn!(node, "cannot send connections: {why}");
            now
        });
        self.failures.insert(node.into(), (since, why, now + RETRY));
    }

    pub fn failures(&self) -> Vec<ChannelFailure> {
        let lasting = self.failures.iter().filter(|(_, (since, ..))| since.elapsed() >= REPORT_AFTER);
        lasting.map(|(node, (_, why, _))| ChannelFailure { node: node.clone(), message: why.clone() }).collect()
    }

    /// Completes when a link has news. It may be cancelled.
    pub async fn next(&mut self) -> (String, News) {
        std::future::poll_fn(|cx| {
            for (node, link) in &mut self.links {
                if let std::task::Poll::Ready(Some(news)) = link.news.poll_recv(cx) {
                    return std::task::Poll::Ready((node.clone(), news));
                }
            }
            std::task::Poll::Pending
        })
        .await
    }

    /// Returns the addresses whose handover the node has accepted.
    pub fn handle(&mut self, node: &str, news: News) -> Vec<Address> {
        let Some(link) = self.links.get_mut(node) else { return Vec::new() };
        match news {
            News::Failed(why) => self.fail(node, why),
            News::Connected => {
                link.is_connected = true;
                self.failures.remove(node);
            }
            News::Accepted(mut accepted) => {
                let Some(transfer) = link.transfer.take() else { return Vec::new() };
                accepted.retain(|address| transfer.addresses.contains(address));
                // The other node may not have its plan yet.
                if accepted.len() < transfer.addresses.len() {
                    link.not_before = Instant::now() + RETRY;
                }
                if transfer.is_transfer {
                    return accepted;
                }
                link.in_step.extend(accepted.into_iter().filter(|_| !transfer.is_outdated));
            }
        }
        Vec::new()
    }

    /// Has all connections of the addresses that `is_affected` picks sent again.
    pub fn start_again(&mut self, is_affected: impl Fn(&Address) -> bool) {
        for link in self.links.values_mut() {
            link.in_step.retain(|address| !is_affected(address));
            if let Some(transfer) = &mut link.transfer {
                transfer.is_outdated |= transfer.addresses.iter().any(&is_affected);
            }
        }
    }

    /// Begins a full copy on each link that needs one. `handovers` has the node to which each address is handed over.
    /// Returns the nodes whose queues are full.
    pub fn begin_transfers(
        &mut self,
        roles: &BTreeMap<Address, ConnectionRole>,
        handovers: &BTreeMap<Address, &str>,
    ) -> Vec<String> {
        let mut full = Vec::new();
        for (node, link) in &mut self.links {
            link.in_step.retain(|address| roles.get(address).is_some_and(|role| role.copies_to(node)));
            if !link.is_connected || link.transfer.is_some() || Instant::now() < link.not_before {
                continue;
            }
            let mut addresses: BTreeSet<_> =
                handovers.iter().filter(|(_, to)| *to == node).map(|(address, _)| *address).collect();
            let is_transfer = !addresses.is_empty();
            if !is_transfer {
                let lacking =
                    roles.iter().filter(|(address, role)| role.copies_to(node) && !link.in_step.contains(address));
                addresses = lacking.map(|(address, _)| *address).collect();
            }
            if addresses.is_empty() {
                continue;
            }
            // It is sent before the kernel is read, so that the changes in between count as part of the copy.
            if link.send(&Message::Begin { addresses: addresses.iter().copied().collect(), is_transfer }).is_err() {
                full.push(node.clone());
            }
            link.transfer = Some(Transfer { addresses, is_transfer, awaits_scan: true, is_outdated: false });
        }
        full
    }

    /// Sends what the kernel has to the links that wait for it. Returns the nodes whose queues are full.
    pub fn finish_transfers(&mut self, flows: impl Iterator<Item = Flow> + Clone) -> Vec<String> {
        let mut full = Vec::new();
        for (node, link) in &mut self.links {
            let Some(transfer) = link.transfer.as_mut().filter(|transfer| transfer.awaits_scan) else { continue };
            transfer.awaits_scan = false;
            let addresses = transfer.addresses.clone();
            let flows = flows.clone().filter(|flow| addresses.contains(&flow.address()));
            if link.send_flows(flows, Message::Open).and_then(|()| link.send(&Message::End)).is_err() {
                full.push(node.clone());
            }
        }
        full
    }

    /// `changes` says of each connection whether it is open. Returns the nodes whose queues are full.
    pub fn send_changes(
        &self,
        changes: &BTreeMap<Flow, bool>,
        roles: &BTreeMap<Address, ConnectionRole>,
    ) -> Vec<String> {
        let mut full = Vec::new();
        for (node, link) in self.links.iter().filter(|(_, link)| link.is_connected) {
            let is_wanted = |flow: &Flow| roles.get(&flow.address()).is_some_and(|role| role.copies_to(node));
            let those = |open: bool| {
                changes.iter().filter(move |change| *change.1 == open).map(|change| *change.0).filter(is_wanted)
            };
            // A client may have used the port of a closed connection again.
            if link
                .send_flows(those(false), Message::Closed)
                .and_then(|()| link.send_flows(those(true), Message::Open))
                .is_err()
            {
                full.push(node.clone());
            }
        }
        full
    }
}
