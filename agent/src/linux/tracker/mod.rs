//! The thread that carries out the commands of the
//! [`Tracker`](crate::connections::tracker::Tracker).
//!
//! The thread starts with the first order. Nothing that it does can delay the agent's main loop.

mod channel;
mod identity;
mod tasks;
mod worker;

use tokio::sync::{mpsc, watch};

pub use self::worker::Options;
use crate::model::tracking::{Order, TrackerStatus};

#[derive(Default)]
pub struct TrackerThread {
    pub options: Options,
    running: Option<(mpsc::UnboundedSender<Order>, watch::Receiver<TrackerStatus>)>,
}

impl TrackerThread {
    /// The queue needs no bound, because the tracker empties it far sooner than plans can change.
    pub fn give(&mut self, order: Order) -> anyhow::Result<()> {
        let (orders, _) = match &mut self.running {
            Some(running) => running,
            none => {
                let (orders, taken) = mpsc::unbounded_channel();
                let (reported, status) = watch::channel(TrackerStatus::default());
                let work = worker::run(self.options.clone(), taken, reported);
                let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
                std::thread::Builder::new().name("tracker".into()).spawn(move || {
                    if let Err(error) = runtime.block_on(work) {
                        tracing::error!("cannot track connections: {error:#}");
                    }
                })?;
                none.insert((orders, status))
            }
        };
        // A thread that has ended has logged why. Addresses are served without it.
        let _ = orders.send(order);
        Ok(())
    }

    /// Completes when the tracker has reported. This may be cancelled.
    pub async fn changed(&mut self) -> TrackerStatus {
        if let Some((_, status)) = &mut self.running
            && status.changed().await.is_ok()
        {
            return status.borrow_and_update().clone();
        }
        std::future::pending().await
    }
}
