//! Deletes the tracked flows that have a wrong source. It reads the kernel's whole table, beside
//! the thread that writes the rules.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use crate::egress::stuck::{self, Mismatch, StuckFlows};
use crate::linux::conntrack;
use crate::model::egress::EgressRules;
use crate::model::failures::FailureLog;

/// While pods come and go, reading the table takes at most one part in this many of the time.
const SHARE: u32 = 10;

#[derive(Default)]
struct Job {
    rules: Arc<EgressRules>,
    /// The addresses that have had rules since the last job.
    former: BTreeSet<IpAddr>,
    mismatches: Vec<Mismatch>,
    /// Flows are stalled until it is done.
    is_urgent: bool,
}

impl Job {
    fn absorb(&mut self, later: Self) {
        self.rules = later.rules;
        self.former.extend(later.former);
        self.mismatches.extend(later.mismatches);
        self.is_urgent |= later.is_urgent;
    }

    fn run(self) -> std::io::Result<()> {
        let stuck = StuckFlows::new(&self.rules, self.former, self.mismatches);
        conntrack::forget_flows(|flow| stuck.contains(flow))
    }
}

pub struct FlowCleaner {
    jobs: mpsc::UnboundedSender<Job>,
    rules: Arc<EgressRules>,
    /// The mismatches that the kernel last listed. Each stays in its list for a while.
    mismatches: BTreeSet<Mismatch>,
}

impl FlowCleaner {
    pub fn start() -> Self {
        let (jobs, waiting) = mpsc::unbounded_channel();
        tokio::spawn(work(waiting));
        Self { jobs, rules: Arc::default(), mismatches: BTreeSet::new() }
    }

    /// The kernel has these rules now. `were_missing` says that it has had none for a while.
    pub fn follow(&mut self, rules: &Arc<EgressRules>, were_missing: bool) {
        let old = std::mem::replace(&mut self.rules, rules.clone());
        if were_missing || stuck::may_follow(&old, rules) {
            let former = old.layout.rules.iter().map(|rule| rule.address.0).collect();
            let is_urgent = were_missing || stuck::exits(&old).ne(stuck::exits(rules));
            self.send(Job { former, is_urgent, ..Job::default() });
        }
    }

    pub fn forget(&mut self, listed: Vec<Mismatch>) {
        let old = std::mem::replace(&mut self.mismatches, listed.into_iter().collect());
        let mismatches: Vec<_> = self.mismatches.difference(&old).copied().collect();
        if !mismatches.is_empty() {
            self.send(Job { mismatches, ..Job::default() });
        }
    }

    fn send(&self, job: Job) {
        // The task ends only with the thread.
        let _ = self.jobs.send(Job { rules: self.rules.clone(), ..job });
    }
}

async fn work(mut waiting: mpsc::UnboundedReceiver<Job>) {
    let mut failures = FailureLog::default();
    let mut rested = Instant::now();
    while let Some(mut job) = waiting.recv().await {
        loop {
            tokio::select! {
                biased;
                Some(later) = waiting.recv() => job.absorb(later),
                () = std::future::ready(()), if job.is_urgent => break,
                () = sleep_until(rested) => break,
            }
        }
        let began = Instant::now();
        let result = tokio::task::spawn_blocking(|| job.run()).await;
        let result = result.unwrap_or_else(|error| Err(error.into()));
        failures.note("cannot clear pods' flows, so some may stall", result);
        rested = Instant::now() + began.elapsed() * SHARE;
    }
}
