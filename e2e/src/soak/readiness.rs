//! Compares what the judge's clients get with what Holdfast reports.
//!
//! An outage is a time in which no new flow is answered. The requests that are lost to a dead
//! node's pod are no outage, and the soak counts them apart.
//!
//! An address is green if its assignment or its Service is Ready. While the API server does not
//! answer, nothing is reported at all. While no Holdfast program runs, `kubectl holdfast status` is
//! asked instead.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use holdfast_cluster::call::Kind;
use holdfast_crds::names::SERVICE_CONDITION;

use crate::lab::Lab;
use crate::lab::api::{Api, condition};
use crate::lab::judge::Traffic;
use crate::lab::net::CLIENT;
use crate::lab::wait::{millis, seconds};

pub const LONGEST_GREEN_OUTAGE: Duration = seconds(5);
const BETWEEN_LOOKS: Duration = millis(200);

#[derive(Default)]
struct Shared {
    programs_stopped: AtomicBool,
    /// Each time that an address was green while its clients failed, and for how long.
    green_outages: Mutex<Vec<(String, Duration)>>,
}

#[derive(Default)]
pub struct Readiness(Arc<Shared>);

impl Readiness {
    pub fn watch(&self, lab: &Lab, service: &'static str, address: String) {
        let shared = Arc::downgrade(&self.0);
        let api = lab.api.another();
        let traffic = Traffic::awaiting(CLIENT, &address, millis(20));
        thread::spawn(move || {
            let mut since = None;
            while let Some(shared) = shared.upgrade() {
                let asked = Instant::now();
                thread::sleep(BETWEEN_LOOKS);
                let is_green_outage = traffic.first_answer_since(asked).is_none()
                    && is_green(&api, service, &address)
                    && (!shared.programs_stopped.load(Ordering::Relaxed)
                        || api.try_kubectl("holdfast status", "").code != Some(3));
                if is_green_outage {
                    let length = asked - *since.get_or_insert(asked) + BETWEEN_LOOKS;
                    shared.green_outages.lock().unwrap().push((address.clone(), length));
                } else {
                    since = None;
                }
            }
        });
    }

    pub fn set_programs_running(&self, running: bool) {
        self.0.programs_stopped.store(!running, Ordering::Relaxed);
    }

    /// The longest since the last call.
    pub fn take_worst(&self) -> (String, Duration) {
        self.0
            .green_outages
            .lock()
            .unwrap()
            .drain(..)
            .max_by_key(|(_, length)| *length)
            .unwrap_or_default()
    }
}

fn is_green(api: &Api, service: &str, address: &str) -> bool {
    condition(&api.assignment(address), "Ready").starts_with("True")
        || condition(&api.get(Kind::Service, service), SERVICE_CONDITION).starts_with("True")
}
