//! The kernel's side of avoiding dead nodes. A thread of its own writes the rules and ends the flows
//! to dead pods, so that no number of Services delays failover.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::{StreamExt, stream};
use holdfast_crds::{Address, Port, Protocol};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::firewall::avoidance::AvoidanceTables;
use super::{challenge, conntrack};
use crate::model::avoidance::{AvoidanceRules, Front};
use crate::model::failures::FailureLog;
use crate::model::flow::{Entry, Phase};

/// Every write has each program that follows the ruleset read it again, so this is not more often.
const RENEW_EVERY: Duration = Duration::from_secs(3);
/// A connection is reset only if its node is still silent after this long, and its pod then takes
/// no connection for as long again. The node may only have begun to drop pings.
const PATIENCE: Duration = Duration::from_secs(1);
const PROBES_AT_ONCE: usize = 256;

type Orders = watch::Receiver<Arc<AvoidanceRules>>;
type Outcome = Result<(), String>;
type Dead = BTreeSet<(Front, SocketAddr)>;

/// The thread starts with the first rules.
#[derive(Default)]
pub struct AvoidanceThread(Option<(watch::Sender<Arc<AvoidanceRules>>, watch::Receiver<Outcome>)>);

impl AvoidanceThread {
    pub fn set(&mut self, rules: Arc<AvoidanceRules>) -> io::Result<()> {
        if let Some((orders, _)) = &self.0 {
            orders.send_replace(rules);
            return Ok(());
        }
        let (orders, received) = watch::channel(rules);
        let (tell, outcomes) = watch::channel(Ok(()));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let tables = AvoidanceTables::open()?;
        std::thread::Builder::new()
            .name("avoidance".into())
            .spawn(move || runtime.block_on(run(tables, received, tell)))?;
        self.0 = Some((orders, outcomes));
        Ok(())
    }

    /// It fails if the thread has ended, because the rules would never change again.
    pub async fn next(&mut self) -> anyhow::Result<Outcome> {
        let Some((_, outcomes)) = &mut self.0 else { return std::future::pending().await };
        outcomes.changed().await.context("the thread that avoids dead nodes has ended")?;
        Ok(outcomes.borrow_and_update().clone())
    }
}

async fn run(mut tables: AvoidanceTables, mut orders: Orders, outcomes: watch::Sender<Outcome>) {
    let mut missing = tables.missing_modules();
    let (deaths, noticed) = watch::channel(());
    tokio::spawn(clear_flows(noticed, orders.clone()));
    let mut dead = Dead::new();
    let mut next_renewal = Instant::now();
    loop {
        let rules = orders.borrow_and_update().clone();
        let written =
            tables.write(&rules).map_err(|error| format!("the kernel refuses the rules ({error})"));
        if !rules.fronts.is_empty() && written.is_ok() {
            missing.clear();
        }
        let outcome = match missing.join(" ") {
            modules if modules.is_empty() => written.clone(),
            modules => Err(format!("the kernel lacks {modules}: run `modprobe -a {modules}`")),
        };
        outcomes.send_if_modified(|old| std::mem::replace(old, outcome.clone()) != outcome);
        if written.is_ok() && !std::mem::replace(&mut dead, rules.dead()).is_superset(&dead) {
            deaths.send_replace(());
        }
        loop {
            tokio::select! {
                changed = orders.changed() => match changed {
                    Ok(()) => break,
                    Err(_) => return,
                },
                () = sleep_until(next_renewal), if !rules.fronts.is_empty() => next_renewal = Instant::now() + RENEW_EVERY,
            }
            if !tables.are_whole() || tables.renew().is_err() || written.is_err() {
                break;
            }
        }
    }
}

/// The tracked flows that lead to a pod which is dead by the latest rules.
async fn flows_to_dead_pods(orders: &Orders) -> io::Result<Vec<Entry>> {
    let dead = orders.borrow().dead();
    if dead.is_empty() {
        return Ok(Vec::new());
    }
    let pods: BTreeSet<_> = dead.iter().map(|(_, pod)| pod.ip()).collect();
    let mut entries =
        spawn_blocking(move || conntrack::scan(|flow| pods.contains(&flow.backend.ip))).await??;
    entries.retain(|entry| dead.contains(&ends_of(entry)));
    Ok(entries)
}

fn ends_of(Entry { flow, phase }: &Entry) -> (Front, SocketAddr) {
    let protocol = if *phase == Phase::Datagrams { Protocol::Udp } else { Protocol::Tcp };
    let front = (Address(flow.front.ip), Port { port: flow.front.port, protocol });
    (front, SocketAddr::new(flow.backend.ip, flow.backend.port))
}

/// A repeated SYN and a UDP flow would follow their entries to the dead pod, so those go at once.
async fn clear_flows(mut deaths: watch::Receiver<()>, orders: Orders) {
    let mut failures = FailureLog::default();
    while deaths.changed().await.is_ok() {
        let cleared = async {
            let mut entries = flows_to_dead_pods(&orders).await?;
            if entries.extract_if(.., |entry| entry.phase == Phase::Open).count() > 0 {
                tokio::spawn(reset_connections(orders.clone()));
            }
            spawn_blocking(move || challenge::end(&entries)).await?
        };
        failures.note("cannot clear the flows to a dead node's pods", cleared.await);
    }
}

async fn reset_connections(orders: Orders) {
    let reset = async {
        sleep(PATIENCE).await;
        let mut entries = flows_to_dead_pods(&orders).await?;
        let pods: BTreeSet<_> = entries
            .iter()
            .filter(|entry| entry.phase == Phase::Open)
            .map(|entry| ends_of(entry).1)
            .collect();
        let probes =
            stream::iter(pods).map(|pod| async move { (!answers(pod).await).then_some(pod) });
        let gone: BTreeSet<_> =
            probes.buffer_unordered(PROBES_AT_ONCE).filter_map(std::future::ready).collect().await;
        let dead = orders.borrow().dead();
        entries.retain(|entry| dead.contains(&ends_of(entry)) && gone.contains(&ends_of(entry).1));
        spawn_blocking(move || challenge::end(&entries)).await?
    };
    FailureLog::default().note("cannot reset the connections to a dead node's pods", reset.await);
}

async fn answers(pod: SocketAddr) -> bool {
    let connected = timeout(PATIENCE, TcpStream::connect(pod)).await;
    connected.is_ok_and(|result| {
        result.err().is_none_or(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    })
}
