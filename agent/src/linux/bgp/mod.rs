//! Runs the BGP speaker: each peer has a [`task`], and all of them share a thread and the table of
//! routes.

mod sockets;
mod task;
mod unnumbered;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use holdfast_cluster::clock::Clock;
use holdfast_cluster::time::Time;
use holdfast_crds::Link;
use holdfast_crds::bgp::Peering;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};
use tokio::task::JoinHandle;

use crate::bgp::peer::Ending;
use crate::bgp::table::Table;
use crate::model::router::{Announcement, Peer};

/// The table is made anew each time, so changes are gathered.
const BETWEEN_TABLES: Duration = Duration::from_millis(20);

struct Task {
    peer: Peer,
    ending: oneshot::Sender<Ending>,
    handle: JoinHandle<()>,
}

impl Task {
    fn end(self, ending: Ending) -> JoinHandle<()> {
        // The task may have crashed.
        let _ = self.ending.send(ending);
        self.handle
    }
}

pub struct Speaker {
    clock: Clock,
    /// The static pod has the sessions. A router accepts only one from each address, so this
    /// process opens none.
    aside: bool,
    wanted: Vec<Peer>,
    tasks: BTreeMap<String, Task>,
    table: watch::Sender<Arc<Table>>,
    /// The table must be built again, but not before `earliest`.
    stale: bool,
    earliest: Time,
    status: watch::Sender<BTreeMap<String, Peering>>,
    changes: watch::Receiver<BTreeMap<String, Peering>>,
    listeners: sockets::Listeners,
    thread: Option<Handle>,
}

/// Sessions get a thread of their own, because the main loop can wait for a kernel lock for longer
/// than BFD allows.
fn start_thread() -> std::io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new()
        .name("bgp".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

impl Speaker {
    pub fn new(clock: Clock) -> Self {
        let (status, changes) = watch::channel(BTreeMap::new());
        Self {
            clock,
            aside: false,
            wanted: Vec::new(),
            tasks: BTreeMap::new(),
            table: Default::default(),
            stale: true,
            earliest: Time::ZERO,
            status,
            changes,
            listeners: Default::default(),
            thread: None,
        }
    }

    /// A peer that has not changed keeps its session.
    pub fn set_peers(&mut self, peers: Vec<Peer>) {
        for (_, task) in self.tasks.extract_if(.., |_, task| !peers.contains(&task.peer)) {
            task.end(Ending::Cease);
        }
        self.status.send_if_modified(|status| {
            status.extract_if(.., |name, _| !self.tasks.contains_key(name)).count() > 0
        });
        self.wanted = peers;
    }

    /// Ends every session as a restart would: a router that supports graceful restart keeps the
    /// routes for the next process.
    pub async fn stop(&mut self) {
        futures::future::join_all(
            std::mem::take(&mut self.tasks).into_values().map(|task| task.end(Ending::Restart)),
        )
        .await;
        self.set_peers(Vec::new());
    }

    /// Leaves the sessions to the static pod, or takes them back. The pod's routes replace ours, so
    /// none is withdrawn.
    pub fn step_aside(&mut self, aside: bool) {
        self.aside = aside;
        if aside {
            for task in std::mem::take(&mut self.tasks).into_values() {
                task.end(Ending::Restart);
            }
        }
    }

    /// Completes when [`Self::work`] has something to do.
    pub async fn changed(&mut self) {
        let due = (self.stale || self.tasks.len() < self.wanted.len()) && !self.aside;
        tokio::select! {
            _ = self.changes.changed() => self.changes.mark_changed(),
            () = self.clock.sleep_until(self.earliest), if due && !self.wanted.is_empty() => {}
        }
    }

    /// Advertises the announcements, which may have `changed` since the last call. Returns the
    /// state of the sessions if that has changed.
    pub fn work<'a>(
        &mut self,
        changed: bool,
        announcements: impl Iterator<Item = Announcement<'a>>,
        links: &BTreeMap<u32, Link>,
    ) -> anyhow::Result<Option<Vec<Peering>>> {
        let now = self.clock.now();
        self.stale |= changed || !self.table.borrow().links.iter().eq(links.values());
        if self.earliest <= now && !self.wanted.is_empty() {
            // A session that is about to end could see a new table first, and would withdraw the
            // routes that the router is to keep for the static pod.
            if !self.aside && std::mem::take(&mut self.stale) {
                self.earliest = now + BETWEEN_TABLES;
                self.table.send_replace(
                    Table::new(announcements, links.values().cloned().collect()).into(),
                );
            }
            self.start_tasks()?;
        }
        let status = self.changes.borrow_and_update();
        Ok(status.has_changed().then(|| status.values().cloned().collect()))
    }

    fn start_tasks(&mut self) -> anyhow::Result<()> {
        if let Some((name, _)) = self.tasks.iter().find(|(_, task)| task.handle.is_finished()) {
            anyhow::bail!("the session with {name} has crashed");
        }
        for peer in self
            .wanted
            .iter()
            .filter(|peer| !self.tasks.contains_key(&peer.name))
            .cloned()
            .collect::<Vec<_>>()
        {
            if self.aside {
                let last_error =
                    "the static pod has this node's sessions: put its addresses in a pool with mode: BGP".into();
                let waiting = Peering { peer: peer.name.clone(), last_error, ..Peering::default() };
                self.status.send_if_modified(|status| {
                    status.insert(peer.name, waiting.clone()) != Some(waiting)
                });
                continue;
            }
            let (ending, ended) = oneshot::channel();
            let task = task::run(
                peer.clone(),
                self.clock,
                self.table.subscribe(),
                ended,
                self.status.clone(),
                self.listeners.clone(),
            );
            let thread = match &mut self.thread {
                Some(thread) => thread,
                none => none.insert(start_thread()?),
            };
            self.tasks.insert(peer.name.clone(), Task { peer, ending, handle: thread.spawn(task) });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use holdfast_crds::BgpPeerSpec;

    use super::*;

    #[test]
    fn sessions_that_are_left_to_the_static_pod_see_no_new_table() {
        let mut speaker = Speaker::new(Clock::start());
        let tables = speaker.table.subscribe();
        let spec = BgpPeerSpec::new("192.0.2.254".parse().unwrap(), 64512, 64513);
        speaker.set_peers(vec![Peer { name: "tor".into(), spec, password: None }]);
        speaker.step_aside(true);
        speaker.work(true, std::iter::empty(), &BTreeMap::new()).unwrap();
        assert!(!tables.has_changed().unwrap() && speaker.stale);
    }
}
