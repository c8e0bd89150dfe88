//! The thread that carries out the commands of the
//! [`Tracker`](crate::connections::tracker::Tracker).
//!
//! The thread starts with the first order, and is started again if it ends. Nothing that it does can
//! delay the agent's main loop.

mod channel;
mod identity;
mod tasks;
mod worker;

use std::collections::BTreeMap;

use holdfast_crds::Address;
use tokio::sync::{mpsc, watch};

pub use self::worker::Options;
use crate::model::failures::FailureLog;
use crate::model::maps::SetOrRemove;
use crate::model::tracking::{ConnectionRole, Order, PeerEndpoints, TrackerStatus};

type Orders = mpsc::UnboundedReceiver<Order>;
type Work = fn(Options, Orders, watch::Sender<TrackerStatus>) -> anyhow::Result<()>;

pub struct TrackerThread {
    pub options: Options,
    work: Work,
    running: Option<Running>,
    /// What a new thread must be told.
    roles: BTreeMap<Address, ConnectionRole>,
    endpoints: PeerEndpoints,
    failures: FailureLog,
}

struct Running {
    /// The queue needs no bound, because the tracker empties it far sooner than plans can change.
    orders: mpsc::UnboundedSender<Order>,
    status: watch::Receiver<TrackerStatus>,
    thread: std::io::Result<std::thread::JoinHandle<anyhow::Result<()>>>,
}

impl Default for TrackerThread {
    fn default() -> Self {
        Self::with(|options, orders, status| {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(worker::run(options, orders, status))
        })
    }
}

impl TrackerThread {
    fn with(work: Work) -> Self {
        Self {
            options: Options::default(),
            work,
            running: None,
            roles: BTreeMap::new(),
            endpoints: PeerEndpoints::default(),
            failures: FailureLog::default(),
        }
    }

    pub fn give(&mut self, order: Order) {
        if self.running.is_none() {
            self.start();
        }
        match &order {
            Order::Role(address, role) => drop(self.roles.set(*address, role.clone())),
            Order::Endpoints(endpoints) => self.endpoints.clone_from(endpoints),
            Order::EndDrain(_) | Order::CancelEndDrain(_) => {}
        }
        self.send(order);
    }

    /// An order that finds the thread gone is made up for by [`Self::revive`].
    fn send(&self, order: Order) {
        if let Some(running) = &self.running {
            let _ = running.orders.send(order);
        }
    }

    fn start(&mut self) {
        let (orders, taken) = mpsc::unbounded_channel();
        let (reported, status) = watch::channel(TrackerStatus::default());
        let work = self.work;
        let options = self.options.clone();
        let thread = std::thread::Builder::new().name("tracker".into());
        let thread = thread.spawn(move || work(options, taken, reported));
        self.running = Some(Running { orders, status, thread });
    }

    /// Starts the thread again if it has ended. Addresses are served without it meanwhile.
    pub fn revive(&mut self) {
        let has_ended = |running: &mut Running| {
            !running.thread.as_ref().is_ok_and(|thread| !thread.is_finished())
        };
        let Some(ended) = self.running.take_if(has_ended) else { return };
        let why = match ended.thread.map(|thread| thread.join()) {
            Err(error) => error.to_string(),
            Ok(Ok(Err(error))) => format!("{error:#}"),
            Ok(_) => "its thread has ended".into(),
        };
        self.failures.note("cannot track connections: starting again", Err::<(), _>(why));
        self.start();
        self.send(Order::Endpoints(self.endpoints.clone()));
        for (&address, role) in &self.roles {
            self.send(Order::Role(address, Some(role.clone())));
        }
    }

    /// Completes when the tracker has reported. This may be cancelled.
    pub async fn changed(&mut self) -> TrackerStatus {
        if let Some(Running { status, .. }) = &mut self.running
            && status.changed().await.is_ok()
        {
            return status.borrow_and_update().clone();
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, Ordering};

    use super::*;

    /// The first thread fails. The next reports one replica for each address that it holds.
    fn fail_once(
        _: Options,
        mut orders: Orders,
        status: watch::Sender<TrackerStatus>,
    ) -> anyhow::Result<()> {
        static HAS_FAILED: AtomicBool = AtomicBool::new(false);
        anyhow::ensure!(HAS_FAILED.swap(true, Ordering::Relaxed), "no file descriptor is left");
        while let Some(order) = orders.blocking_recv() {
            if matches!(order, Order::Role(_, Some(ConnectionRole { holding: true, .. }))) {
                status.send_modify(|status| status.replicas += 1);
            }
        }
        Ok(())
    }

    #[test]
    fn a_thread_that_has_ended_is_started_again_with_its_orders() {
        let mut tracker = TrackerThread::with(fail_once);
        let role = ConnectionRole { holding: true, ..ConnectionRole::default() };
        tracker.give(Order::Role("192.0.2.100".parse().unwrap(), Some(role)));
        while !tracker.running.as_ref().unwrap().thread.as_ref().unwrap().is_finished() {
            std::thread::yield_now();
        }
        tracker.revive();
        assert_eq!(futures::executor::block_on(tracker.changed()).replicas, 1);
    }
}
