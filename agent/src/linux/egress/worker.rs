//! The thread's loop: it writes what has changed, and restores what others remove.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use rtnetlink::Handle;
use tokio::sync::{mpsc, watch};
use tokio::time::{MissedTickBehavior, interval};

use super::cleaner::FlowCleaner;
use super::trials::Trials;
use crate::linux::firewall::egress::EgressTables;
use crate::linux::kernel::tunnel_link;
use crate::linux::kernel::tunnel_routes::Routes;
use crate::model::egress::{EgressRules, Finding};
use crate::model::failures::FailureLog;

/// After a flush, this node's own pods leave with its address for up to this long.
const TICK: Duration = Duration::from_millis(100);
const TICKS_PER_RENEWAL: u32 = 10;
/// How often the tables and the link are read, the firewall is tried, and a failure is retried.
const TICKS_PER_INSPECTION: u32 = 30;

#[derive(Clone)]
pub struct Order {
    pub rules: Arc<EgressRules>,
    /// It rises whenever the node's links or routes have changed.
    pub network_changes: u64,
}

pub struct Worker {
    handle: Handle,
    tables: EgressTables,
    routes: Routes,
    /// The tunnel's link, as long as it is believed to be right.
    link: Option<(u32, tunnel_link::Settings)>,
}

impl Worker {
    pub fn open() -> anyhow::Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection()?;
        tokio::spawn(connection);
        Ok(Self { handle, tables: EgressTables::open()?, routes: Routes::default(), link: None })
    }

    /// With `read_again`, nothing is taken for granted about the link and the routes.
    pub async fn write(&mut self, rules: &EgressRules, read_again: bool) -> anyhow::Result<()> {
        if read_again {
            self.link = None;
            self.routes.read_again();
        }
        // A mark without its route is dropped, so the rules can go in although the routes fail.
        let added = self.add_routes(rules).await;
        self.tables.write(rules).context("nftables")?;
        self.routes.remove_unused(&self.handle, rules).await.context("removing routes")?;
        if !rules.is_in_use() {
            self.link = None;
            tunnel_link::remove(&self.handle).await.context("removing the link")?;
        }
        added
    }

    async fn add_routes(&mut self, rules: &EgressRules) -> anyhow::Result<()> {
        let Some(settings) = tunnel_link::Settings::of(rules) else { return Ok(()) };
        let index = match self.link {
            Some((index, known)) if known == settings => index,
            _ => tunnel_link::keep(&self.handle, settings).await.context("the link")?,
        };
        self.link = Some((index, settings));
        self.routes.add(&self.handle, index, rules).await.context("the routes")
    }

    /// udev gives a new link the machine's default settings, a moment after it has been made.
    fn link_has_changed(&self) -> bool {
        self.link.is_some_and(|(_, settings)| !settings.is_in_effect())
    }
}

pub async fn run(mut orders: watch::Receiver<Order>, findings: mpsc::UnboundedSender<Finding>) {
    let mut failures = FailureLog::default();
    let Some(mut worker) = failures.note("cannot open netlink for egress", Worker::open()) else {
        return;
    };
    let mut cleaner = FlowCleaner::start();
    let mut trials = Trials::default();
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut count = 0;
    let mut order = orders.borrow_and_update().clone();
    let mut due = Some(Cause::Damage);
    let mut result = Ok(());
    loop {
        if let Some(cause) = due.take() {
            let written = worker.write(&order.rules, cause != Cause::Rules).await;
            let written = written.map_err(|error| format!("{error:#}"));
            failures.note("cannot program the kernel for egress", written.as_ref());
            if std::mem::replace(&mut result, written) != result {
                // The receiver goes only when the program ends.
                let _ = findings.send(Finding::Applied(result.clone()));
            }
            cleaner.follow(&order.rules, cause == Cause::Damage);
        }
        tokio::select! {
            biased;
            changed = orders.changed() => {
                if changed.is_err() {
                    return;
                }
                let old = std::mem::replace(&mut order, orders.borrow_and_update().clone());
                let is_same_network = old.network_changes == order.network_changes;
                due = Some(if is_same_network { Cause::Rules } else { Cause::Network });
                continue;
            }
            _ = ticks.tick(), if order.rules.is_in_use() || result.is_err() => count += 1,
        }
        let rules = &order.rules;
        let inspects = count % TICKS_PER_INSPECTION == 0;
        if !worker.tables.exist() || (inspects && !worker.tables.are_whole()) {
            tracing::warn!(
                "someone has changed Holdfast's nftables rules for egress: restoring them"
            );
            due = Some(Cause::Damage);
        } else if worker.link_has_changed() || (inspects && result.is_err()) {
            due = Some(Cause::Network);
        } else if rules.layout.rules.iter().any(|rule| rule.is_served) {
            if count % TICKS_PER_RENEWAL == 0 {
                failures.note("cannot renew the rules for egress", worker.tables.renew());
            }
            cleaner.forget(worker.tables.mismatches());
        }
        if let Some(passed) = trials.finish(&mut worker.tables) {
            let _ = findings.send(Finding::Tried(passed));
        }
        if inspects {
            failures.note("cannot try the firewall for egress", trials.begin(rules));
        }
    }
}

/// Why the kernel must be written.
#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Rules,
    /// The link or a route may be gone.
    Network,
    /// The rules have been missing, so flows may have begun with a wrong source.
    Damage,
}
