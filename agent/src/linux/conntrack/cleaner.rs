//! Clears the datagram flows that a change to the outlets has left with the wrong source.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;

use crate::model::egress::EgressRules;
use crate::model::failures::FailureLog;

/// While pods come and go, reading the table takes at most one part in this many of the time.
const SHARE: u32 = 10;

#[derive(Default)]
pub struct FlowCleaner(Option<watch::Sender<Arc<EgressRules>>>);

impl FlowCleaner {
    /// The kernel has the rules for these outlets.
    pub fn clear_for(&mut self, rules: Arc<EgressRules>) {
        let sender = self.0.get_or_insert_with(|| {
            let (sender, mut latest) = watch::channel(Arc::<EgressRules>::default());
            tokio::spawn(async move {
                let mut failures = FailureLog::default();
                while latest.changed().await.is_ok() {
                    let rules = latest.borrow_and_update().clone();
                    let began = Instant::now();
                    let cleared = tokio::task::spawn_blocking(move || {
                        super::forget_datagrams(|flow| rules.is_stuck(flow))
                    })
                    .await;
                    failures.note(
                        "cannot clear pods' UDP flows, so some may stall",
                        cleared.unwrap_or_else(|error| Err(error.into())),
                    );
                    tokio::time::sleep(began.elapsed() * SHARE).await;
                }
            });
            sender
        });
        sender.send_replace(rules);
    }
}
