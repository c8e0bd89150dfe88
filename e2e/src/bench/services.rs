//! Making many Services, and seeing when they are served.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use futures::StreamExt;
use holdfast_cluster::call::{Call, Failure, Kind};
use holdfast_cluster::change::Change;
use holdfast_cluster::view::Service;
use holdfast_cluster::watch::Scope;
use holdfast_crds::Family;

use crate::lab::judge::Traffic;
use crate::lab::net::CLIENT;
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{Lab, endpoints_on_three_nodes, service};

/// A whole number of the agents' and the operator's renewals.
pub const AT_REST: Duration = seconds(42);
pub const LONG: Duration = seconds(1200);

/// Makes the calls 32 at a time.
pub fn all_at_once(lab: &Lab, calls: impl Iterator<Item = Call>) -> Duration {
    let start = Instant::now();
    lab.api.runtime.block_on(futures::stream::iter(calls).for_each_concurrent(
        32,
        |call| async move {
            while let Err(Failure::Unknown(_) | Failure::Throttled) =
                lab.api.cluster.call(call.clone()).await
            {}
        },
    ));
    start.elapsed()
}

pub fn services(numbers: Range<usize>, changes: &str) -> impl Iterator<Item = Call> {
    numbers.map(move |number| service(&format!("s{number}"), changes))
}

/// Gives the Services pods before they are created, so that they are Ready at once.
pub fn prepare_endpoints(lab: &Lab, numbers: Range<usize>, changes: &str) {
    let family = if changes.contains("IPv6") { Family::IPv6 } else { Family::IPv4 };
    all_at_once(lab, numbers.map(|number| endpoints_on_three_nodes(&format!("s{number}"), family)));
}

/// The Services whose status has an address, which it gets once a node serves that.
pub struct Served(pub Arc<Mutex<BTreeSet<String>>>);

impl Served {
    pub fn watch(lab: &Lab) -> Self {
        let served = Self(Arc::default());
        let names = served.0.clone();
        lab.api.follow(
            lab.api.cluster.watch::<Service>(Kind::Service, Scope::default()),
            move |change| {
                let services = match change {
                    Change::Listed(all) => all,
                    Change::Applied(one) => vec![one],
                    Change::Deleted(_) => Vec::new(),
                };
                names.lock().unwrap().extend(
                    services
                        .iter()
                        .filter(|service| service.published().count() > 0)
                        .map(Service::key),
                );
            },
        );
        served
    }

    /// Creates Services, and returns the time until all are served.
    pub fn grow(&self, lab: &Lab, numbers: Range<usize>, changes: &str) -> Duration {
        prepare_endpoints(lab, numbers.clone(), changes);
        let start = Instant::now();
        let total = self.count() + numbers.len();
        all_at_once(lab, services(numbers, changes));
        self.await_count(total, start)
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn await_count(&self, total: usize, start: Instant) -> Duration {
        wait::closely(LONG, "all are served", || (self.count() >= total).then(|| start.elapsed()))
    }
}

/// Waits until nothing but Leases is written. Returns the other writes since requests were last
/// taken, Events aside.
pub fn come_to_rest(lab: &Lab) -> Vec<String> {
    let mut writes = Vec::new();
    wait::within(LONG, "the cluster is at rest", || {
        sleep(seconds(2));
        let new = lab
            .take_requests()
            .into_iter()
            .filter(|request| request.writes() && request.resource != "leases");
        let new: Vec<_> = new.map(|request| request.resource).collect();
        writes.extend(new.iter().filter(|resource| *resource != "events").cloned());
        new.is_empty().then_some(())
    });
    writes
}

/// Has the client begin a flow every 2 ms, and returns when the first was answered. `meanwhile` is
/// called as often.
pub fn first_answer(address: &str, mut meanwhile: impl FnMut()) -> Instant {
    let start = Instant::now();
    let traffic = Traffic::awaiting(CLIENT, address, millis(1));
    loop {
        meanwhile();
        if let Some(answered) = traffic.first_answer_since(start) {
            return answered;
        }
        assert!(start.elapsed() < seconds(10), "{address} does not answer");
        sleep(millis(2));
    }
}
