//! The holder's side of replication: a channel to each standby, all connections once, and then each
//! change.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::time::Time;
use holdfast_crds::Address;
use holdfast_crds::connections::ChannelFailure;

use super::io::{ChannelEvent, Command, Commands, Roles};
use super::message::{Accepted, FLOWS_PER_MESSAGE, Message, encode};
use crate::model::flow::Flow;
use crate::model::tracking::Contact;

const RETRY: Duration = Duration::from_secs(1);
/// A channel that has been down for this long is reported. An agent restarts sooner.
const REPORT_AFTER: Duration = Duration::from_secs(4);

/// The channel to one node that gets this node's connections.
struct Channel {
    contact: Contact,
    is_connected: bool,
    /// The addresses of which that node has all connections.
    in_step: BTreeSet<Address>,
    copy: Option<FullCopy>,
    not_before: Time,
}

/// All connections of some addresses, while they are on their way.
struct FullCopy {
    addresses: BTreeSet<Address>,
    is_transfer: bool,
    /// The connections have not been read from the kernel yet.
    awaits_scan: bool,
    /// Something was missed after the copy had begun, so another must follow.
    is_outdated: bool,
}

struct Failure {
    since: Time,
    why: String,
    retry: Time,
}

#[derive(Default)]
pub struct Sender {
    channels: BTreeMap<String, Channel>,
    failures: BTreeMap<String, Failure>,
}

fn send_flows(
    node: &str,
    flows: impl Iterator<Item = Flow>,
    as_message: fn(Vec<Flow>) -> Message,
    out: &mut Commands,
) {
    let mut flows = flows.peekable();
    while flows.peek().is_some() {
        let message = as_message(flows.by_ref().take(FLOWS_PER_MESSAGE).collect());
        out.push_back(Command::Send(node.into(), encode(&message)));
    }
}

impl Sender {
    /// Keeps a channel to each of the wanted nodes, and to no other.
    pub fn keep(
        &mut self,
        wanted: &BTreeSet<&str>,
        contacts: &BTreeMap<String, Contact>,
        now: Time,
        out: &mut Commands,
    ) {
        self.failures.retain(|node, _| wanted.contains(node.as_str()));
        let unwanted = self.channels.extract_if(.., |node, channel| {
            !wanted.contains(node.as_str()) || contacts.get(node) != Some(&channel.contact)
        });
        out.extend(unwanted.map(|(node, _)| Command::Disconnect(node)));
        for (node, contact) in contacts.iter().filter(|(node, _)| wanted.contains(node.as_str())) {
            if self.failures.get(node).is_none_or(|failure| failure.retry <= now)
                && !self.channels.contains_key(node)
            {
                out.push_back(Command::Connect(node.clone(), contact.clone()));
                let channel = Channel {
                    contact: contact.clone(),
                    is_connected: false,
                    in_step: BTreeSet::new(),
                    copy: None,
                    not_before: now,
                };
                self.channels.insert(node.clone(), channel);
            }
        }
    }

    fn fail(&mut self, node: &str, why: String, now: Time, out: &mut Commands) {
        self.channels.remove(node);
        out.push_back(Command::Disconnect(node.into()));
        let since = self.failures.get(node).map(|failure| failure.since).unwrap_or_else(|| {
            tracing::warn!(node, "cannot send connections: {why}");
            now
        });
        self.failures.insert(node.into(), Failure { since, why, retry: now + RETRY });
    }

    pub fn fail_all(&mut self, why: &str, now: Time, out: &mut Commands) {
        for node in std::mem::take(&mut self.channels).keys() {
            self.fail(node, why.into(), now, out);
        }
    }

    pub fn lasting_failures(&self, now: Time) -> Vec<ChannelFailure> {
        let lasting =
            self.failures.iter().filter(|(_, failure)| now >= failure.since + REPORT_AFTER);
        lasting
            .map(|(node, failure)| ChannelFailure {
                node: node.clone(),
                message: failure.why.clone(),
            })
            .collect()
    }

    /// Returns the addresses whose transfer the node has accepted.
    pub fn handle(
        &mut self,
        node: &str,
        event: ChannelEvent,
        now: Time,
        out: &mut Commands,
    ) -> Vec<Address> {
        let Some(channel) = self.channels.get_mut(node) else { return Vec::new() };
        match event {
            ChannelEvent::Connected => {
                channel.is_connected = true;
                self.failures.remove(node);
            }
            ChannelEvent::Received(frame) => match postcard::from_bytes(&frame) {
                Ok(accepted) => return channel.finish_copy(accepted, now),
                Err(error) => self.fail(node, error.to_string(), now, out),
            },
            ChannelEvent::Overflowed => self.fail(node, "its queue is full".into(), now, out),
            ChannelEvent::Failed(why) => self.fail(node, why, now, out),
        }
        Vec::new()
    }

    /// Has all connections of the addresses that `is_affected` picks sent again.
    pub fn start_again(&mut self, is_affected: impl Fn(&Address) -> bool) {
        for channel in self.channels.values_mut() {
            channel.in_step.retain(|address| !is_affected(address));
            if let Some(copy) = &mut channel.copy {
                copy.is_outdated |= copy.addresses.iter().any(&is_affected);
            }
        }
    }

    /// Begins a full copy on each channel that needs one, and returns the addresses that a scan
    /// must read for them. `transfers` has the node to which each drained address's connections go.
    pub fn begin_copies(
        &mut self,
        roles: &Roles,
        transfers: &BTreeMap<Address, &str>,
        now: Time,
        out: &mut Commands,
    ) -> BTreeSet<Address> {
        let mut to_scan = BTreeSet::new();
        for (node, channel) in &mut self.channels {
            channel
                .in_step
                .retain(|address| roles.get(address).is_some_and(|role| role.copies_to(node)));
            if !channel.is_connected || channel.copy.is_some() || now < channel.not_before {
                continue;
            }
            let mut addresses: BTreeSet<_> = transfers
                .iter()
                .filter(|(_, to)| *to == node)
                .map(|(address, _)| *address)
                .collect();
            let is_transfer = !addresses.is_empty();
            if !is_transfer {
                let wanted = roles
                    .iter()
                    .filter(|(_, role)| role.copies_to(node))
                    .map(|(address, _)| *address);
                addresses = wanted.filter(|address| !channel.in_step.contains(address)).collect();
            }
            if addresses.is_empty() {
                continue;
            }
            // `Begin` goes out before the kernel is read, so that the changes in between count as
            // part of the copy.
            let begin =
                Message::Begin { addresses: addresses.iter().copied().collect(), is_transfer };
            out.push_back(Command::Send(node.clone(), encode(&begin)));
            to_scan.extend(&addresses);
            channel.copy =
                Some(FullCopy { addresses, is_transfer, awaits_scan: true, is_outdated: false });
        }
        to_scan
    }

    /// Sends what the kernel has to the channels that wait for it.
    pub fn send_scanned(&mut self, flows: impl Iterator<Item = Flow> + Clone, out: &mut Commands) {
        for (node, channel) in &mut self.channels {
            let Some(copy) = channel.copy.as_mut().filter(|copy| copy.awaits_scan) else {
                continue;
            };
            copy.awaits_scan = false;
            send_flows(
                node,
                flows.clone().filter(|flow| copy.addresses.contains(&flow.address())),
                Message::Open,
                out,
            );
            out.push_back(Command::Send(node.clone(), encode(&Message::End)));
        }
    }

    /// `changes` says of each connection whether it is open.
    pub fn send_changes(&self, changes: &BTreeMap<Flow, bool>, roles: &Roles, out: &mut Commands) {
        for (node, _) in self.channels.iter().filter(|(_, channel)| channel.is_connected) {
            let is_wanted =
                |flow: &Flow| roles.get(&flow.address()).is_some_and(|role| role.copies_to(node));
            let flows = |open: bool| {
                changes.iter().filter(move |change| *change.1 == open).map(|change| *change.0)
            };
            // The closed connections go first, because a client may have used the port of one
            // again.
            send_flows(node, flows(false).filter(is_wanted), Message::Closed, out);
            send_flows(node, flows(true).filter(is_wanted), Message::Open, out);
        }
    }
}

impl Channel {
    /// Returns the addresses whose transfer has been accepted.
    fn finish_copy(&mut self, Accepted(mut accepted): Accepted, now: Time) -> Vec<Address> {
        let Some(copy) = self.copy.take() else { return Vec::new() };
        accepted.retain(|address| copy.addresses.contains(address));
        // The other node may not have its plan yet.
        if accepted.len() < copy.addresses.len() {
            self.not_before = now + RETRY;
        }
        if copy.is_transfer {
            return accepted;
        }
        if !copy.is_outdated {
            self.in_step.extend(accepted);
        }
        Vec::new()
    }
}
