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

use crate::lab::net::{self, CLIENT};
use crate::lab::wait::{self, millis, seconds};
use crate::lab::{Lab, endpoint_everywhere, service, traffic};

/// A whole number of the agents' and the operator's renewals.
pub const AT_REST: Duration = seconds(42);
pub const LONG: Duration = seconds(1200);

/// Makes the calls 32 at a time.
pub fn all_at_once(lab: &Lab, calls: impl Iterator<Item = Call>) -> Duration {
    let start = Instant::now();
    lab.api.runtime.block_on(futures::stream::iter(calls).for_each_concurrent(32, |call| async move {
        while let Err(Failure::Unknown(_) | Failure::Throttled) = lab.api.cluster.call(call.clone()).await {}
    }));
    start.elapsed()
}

pub fn services(numbers: Range<usize>, changes: &str) -> impl Iterator<Item = Call> {
    numbers.map(move |number| service(&format!("s{number}"), changes))
}

/// Gives the Services pods before they are created, so that they are Ready at once.
pub fn prepare_endpoints(lab: &Lab, numbers: Range<usize>, changes: &str) {
    let family = if changes.contains("IPv6") { Family::IPv6 } else { Family::IPv4 };
    all_at_once(lab, numbers.map(|number| endpoint_everywhere(&format!("s{number}"), family)));
}

/// The Services whose status has an address, which it gets once a node serves that.
pub struct Served(pub Arc<Mutex<BTreeSet<String>>>);

impl Served {
    pub fn watch(lab: &Lab) -> Self {
        let served = Self(Arc::default());
        let names = served.0.clone();
        lab.api.follow(lab.api.cluster.watch::<Service>(Kind::Service, Scope::default()), move |change| {
            let services = match change {
                Change::Listed(all) => all,
                Change::Applied(one) => vec![one],
                Change::Deleted(_) => Vec::new(),
            };
            names
                .lock()
                .unwrap()
                .extend(services.iter().filter(|service| service.published().count() > 0).map(Service::key));
        });
        served
    }

    /// Creates Services, and returns the time until all are served.
    pub fn grow(&self, lab: &Lab, numbers: Range<usize>, changes: &str) -> Duration {
        prepare_endpoints(lab, numbers.clone(), changes);
        let (start, total) = (Instant::now(), self.count() + numbers.len());
        all_at_once(lab, services(numbers, changes));
        self.await_count(total, start)
    }

    pub fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    pub fn await_count(&self, total: usize, start: Instant) -> Duration {
        wait::within(LONG, "all are served", || (self.count() >= total).then(|| start.elapsed()))
    }
}

/// Waits until nothing but Leases is written. Returns the other writes since requests were last taken, Events aside.
pub fn come_to_rest(lab: &Lab) -> Vec<String> {
    let mut writes = Vec::new();
    wait::within(LONG, "the cluster is at rest", || {
        sleep(seconds(2));
        let new = lab.take_requests().into_iter().filter(|request| request.writes() && request.resource != "leases");
        let new: Vec<_> = new.map(|request| request.resource).collect();
        writes.extend(new.iter().filter(|resource| *resource != "events").cloned());
        new.is_empty().then_some(())
    });
    writes
}

/// Has the client ask every 2 ms until the address answers, and calls `meanwhile` after each try.
pub fn first_answer(address: &str, mut meanwhile: impl FnMut() + Send) {
    let start = Instant::now();
    net::on(CLIENT, || {
        loop {
            // A request that comes before kube-proxy's rule leaves a tracked connection, so each has its own port.
            let socket = std::net::UdpSocket::bind("0.0.0.0:0").unwrap();
            socket.set_read_timeout(Some(millis(2))).unwrap();
            let is_sent = socket.send_to(b"0", traffic::at(address, traffic::PORT)).is_ok();
            let is_answered = is_sent && socket.recv(&mut [0; 64]).is_ok();
            meanwhile();
            if is_answered {
                return;
            }
            assert!(start.elapsed() < seconds(10), "{address} does not answer");
        }
    });
}
