//! The kernel's side of egress. A thread of its own keeps the tunnel, its routes and the rules, so
//! that no amount of them delays failover.

mod cleaner;
pub mod messages;
mod trials;
mod worker;

use std::sync::Arc;

use anyhow::Context;
use holdfast_crds::egress::TUNNEL_LINK;
use tokio::sync::{mpsc, watch};

use self::worker::{Order, Worker};
use super::firewall::egress::{installed, renew_installed};
use super::netfilter::Netfilter;
use super::sysctl;
use crate::model::egress::{EgressRules, Finding};

/// The fingerprint of the rules that the last agent has left, if it has left any.
fn left_behind() -> Option<u32> {
    installed(&mut Netfilter::open().ok()?)
}

/// Removes the tunnel, its routes and the rules.
pub async fn remove() -> anyhow::Result<()> {
    Worker::open()?.write(&EgressRules::default(), true).await
}

/// The thread starts when it first has something to do.
#[derive(Default)]
pub struct EgressThread {
    running: Option<(watch::Sender<Order>, mpsc::UnboundedReceiver<Finding>)>,
    /// It is open while the last agent's rules are still in force.
    inherited: Option<Netfilter>,
}

impl EgressThread {
    /// Keeps the last agent's rules in force until there are new ones. Returns their fingerprint.
    pub fn inherit(&mut self) -> Option<u32> {
        let fingerprint = left_behind()?;
        self.inherited = Netfilter::open().ok();
        Some(fingerprint)
    }

    /// Call this every second. New rules may have to wait for the API.
    pub fn renew_inherited(&mut self) {
        if let Some(netfilter) = &mut self.inherited {
            renew_installed(netfilter);
        }
    }

    pub fn set(&mut self, rules: Arc<EgressRules>) -> anyhow::Result<()> {
        self.inherited = None;
        if let Some((orders, _)) = &self.running {
            orders.send_modify(|order| order.rules = rules);
        } else if rules.is_in_use() || sysctl::has_link(TUNNEL_LINK) || left_behind().is_some() {
            let (orders, received) = watch::channel(Order { rules, network_changes: 0 });
            let (findings, found) = mpsc::unbounded_channel();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            std::thread::Builder::new().name("egress".into()).spawn(move || {
                runtime.block_on(worker::run(received, findings));
            })?;
            self.running = Some((orders, found));
        }
        Ok(())
    }

    /// Someone may have removed the link or a route.
    pub fn network_has_changed(&self) {
        if let Some((orders, _)) = &self.running {
            orders.send_modify(|order| order.network_changes += 1);
        }
    }

    /// It fails if the thread has ended, because the rules would never change again.
    pub async fn next(&mut self) -> anyhow::Result<Finding> {
        let Some((_, found)) = &mut self.running else { return std::future::pending().await };
        found.recv().await.context("the thread for egress has ended")
    }
}
