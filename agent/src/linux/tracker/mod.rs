//! The tracker: it counts the connections of a drain, and replicates connections between holder and standbys.
//!
//! It has a thread of its own, which starts with the first order. Nothing that it does can delay the agent's main loop.

mod channel;
mod identity;
mod leftovers;
mod receiving;
mod sending;
mod worker;

use tokio::sync::{mpsc, watch};

pub use self::worker::Options;
use self::worker::Worker;
use crate::model::tracking::{Order, TrackerStatus};

#[derive(Default)]
pub struct Tracker {
    pub options: Options,
    running: Option<(mpsc::UnboundedSender<Order>, watch::Receiver<TrackerStatus>)>,
}

impl Tracker {
    /// The queue needs no bound, because the tracker empties it far sooner than plans can change.
    pub fn give(&mut self, order: Order) -> anyhow::Result<()> {
        let (orders, _) = match &mut self.running {
            Some(running) => running,
            none => {
                let ((orders, taken), (reported, tally)) =
                    (mpsc::unbounded_channel(), watch::channel(TrackerStatus::default()));
                let (options, runtime) =
                    (self.options.clone(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
                std::thread::Builder::new().name("tracker".into()).spawn(move || {
                    if let Err(error) = runtime.block_on(Worker::run(options, taken, reported)) {
                        tracing::error!("cannot track connections: {error:#}");
                    }
                })?;
                none.insert((orders, tally))
            }
        };
        // A thread that has ended has logged why. Addresses are served without it.
        let _ = orders.send(order);
        Ok(())
    }

    /// Completes when the tracker has news. It may be cancelled.
    pub async fn changed(&mut self) -> TrackerStatus {
        if let Some((_, tally)) = &mut self.running
            && tally.changed().await.is_ok()
        {
            return tally.borrow_and_update().clone();
        }
        std::future::pending().await
    }
}
