//! The kernel's table of tracked connections.

mod entry;
pub mod events;

use std::io;

use netlink_packet_netfilter::conntrack::ConntrackMessage;
use rtnetlink::packet_core::NLM_F_DUMP;

use super::netfilter::{Message, Netfilter, Reply};
use super::sysctl;
use crate::model::flow::{AnyFlow, Endpoint, Entry, Flow, Replacing};

/// Each flow takes up to three messages, and all may fail.
const FLOWS_PER_WRITE: usize = 24;

/// Returns the wanted TCP and UDP flows. This reads the whole table, so it belongs on a thread of its
/// own.
pub fn scan(is_wanted: impl Fn(&Flow) -> bool) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    let keep =
        |reply: Reply| entries.extend(entry::read(&reply).filter(|entry| is_wanted(&entry.flow)));
    Netfilter::open()?.ask(&everything(), keep)?;
    Ok(entries)
}

/// Forgets the flows, of any protocol, that `must_go` picks. It reads the whole table too.
pub fn forget_flows(must_go: impl Fn(&AnyFlow) -> bool) -> io::Result<()> {
    let mut netfilter = Netfilter::open()?;
    let mut deletions = Vec::new();
    netfilter.ask(&everything(), |reply| deletions.extend(entry::deletion_if(&reply, &must_go)))?;
    deletions
        .chunks(FLOWS_PER_WRITE)
        .try_for_each(|deletions| netfilter.try_each(deletions).map(drop))
}

fn everything() -> Message {
    Message::new(libc::NFPROTO_UNSPEC, NLM_F_DUMP, ConntrackMessage::Get(Vec::new()))
}

pub struct Table(Netfilter);

impl Table {
    pub fn open() -> io::Result<Self> {
        Netfilter::open().map(Self)
    }

    /// Adds established TCP connections. Returns for each whether the kernel has taken it.
    pub fn install(&mut self, flows: &[Flow], replacing: Replacing) -> io::Result<Vec<bool>> {
        let mut results = Vec::new();
        let lifetime = if flows.is_empty() { 0 } else { sysctl::idle_connection_lifetime() };
        for flows in flows.chunks(FLOWS_PER_WRITE) {
            let mut messages = Vec::new();
            for flow in flows {
                match replacing {
                    Replacing::Nothing | Replacing::LostCopy => {}
                    Replacing::OldEntry => messages.extend([
                        entry::delete(flow.client, flow.front),
                        entry::delete(flow.backend, flow.source),
                    ]),
                    Replacing::Transit => messages.push(entry::delete(flow.source, flow.backend)),
                }
                messages.push(entry::create(flow, lifetime));
            }
            let succeeded = self.0.try_each(&messages)?;
            results
                .extend(succeeded.chunks(messages.len() / flows.len()).filter_map(<[bool]>::last));
        }
        Ok(results)
    }

    /// The TCP connection that packets from `from` to `to` belong to.
    pub fn find(&mut self, from: Endpoint, to: Endpoint) -> io::Result<Option<Flow>> {
        let mut found = None;
        match self.0.ask(&entry::get(from, to), |reply| found = entry::read(&reply)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(found.map(|entry| entry.flow)),
        }
    }

    pub fn forget_entries(&mut self, entries: &[Entry]) -> io::Result<()> {
        let deletions = |entries: &[Entry]| Vec::from_iter(entries.iter().map(entry::delete_entry));
        entries
            .chunks(FLOWS_PER_WRITE)
            .try_for_each(|entries| self.0.try_each(&deletions(entries)).map(drop))
    }

    /// Deletes TCP connections. Those that the kernel does not have are no error.
    pub fn forget(&mut self, flows: &[Flow]) -> io::Result<()> {
        for flows in flows.chunks(FLOWS_PER_WRITE) {
            self.0.try_each(
                &flows
                    .iter()
                    .map(|flow| entry::delete(flow.client, flow.front))
                    .collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }
}
