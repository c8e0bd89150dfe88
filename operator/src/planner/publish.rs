//! Looking after one Service: giving and taking back its addresses, and writing its status.

use std::time::Duration;

use holdfast_cluster::call::{Call, Kind, Target};
use holdfast_cluster::change::Object;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::Service;
use holdfast_crds::condition::{self, READY};
use holdfast_crds::names::{KUBE_VIP_HOST, SERVICE_CONDITION};
use holdfast_crds::{Address, Condition, Problem, Purpose, Reason, VipAssignmentSpec};
use serde_json::{Value, json};

use super::allocate::Allocation;
use super::placement::EXCLUDE_LABEL;
use super::queue::{Key, Priority};
use super::{Planner, request};

/// After this many of its status writes are undone in a row, the operator leaves the Service alone for a while.
const MOST_REWRITES: u32 = 3;
const TRUCE: Duration = Duration::from_secs(300);

/// What this replica remembers about a Service.
#[derive(Default)]
pub struct ServiceNotes {
    /// The problem that an Event has told of.
    pub told: Option<Problem>,
    /// The write that is on its way changes its addresses.
    pub rewriting: bool,
    /// The addresses last written to its status, how often in a row, and when.
    pub written: (Vec<Address>, u32, Time),
}

pub fn target(key: &str) -> Target {
    let (namespace, name) = key.split_once('/').unwrap_or(("default", key));
    Kind::Service.named(name).within(namespace)
}

impl Planner {
    pub(super) fn review_service(&mut self, key: &str) -> Option<Call> {
        let Some(service) = self.services.get(key).filter(|service| self.classes.serve(service)).cloned() else {
            self.waiting.remove(key);
            self.service_notes.remove(key);
            let marked = self
                .services
                .get(key)
                .is_some_and(|service| condition::find(&service.status.conditions, SERVICE_CONDITION).is_some());
            // The watch may be behind, and freeing cannot be undone.
            return (marked || self.book.by_service.get(key).len() > 0).then(|| target(key).get());
        };
        let Allocation { addresses, problem } = self.allocate(key, &service);
        self.set_addresses(key, &addresses);
        if problem.is_some() {
            self.waiting.insert(key.into())
        } else {
            self.waiting.remove(key)
        };
        self.publish(key, &service, &addresses, problem)
    }

    /// A fresh read has shown that the Service is gone or not ours. Returns the write that clears its status.
    pub(super) fn dismiss_service(&mut self, key: &str, service: Option<Service>) -> Option<Call> {
        if let Some(service) =
            service.filter(|service| condition::find(&service.status.conditions, SERVICE_CONDITION).is_some())
        {
            let theirs: Vec<_> =
                service.status.conditions.iter().filter(|condition| condition.kind != SERVICE_CONDITION).collect();
            let mut status = json!({"conditions": theirs});
            if service.published().all(|ip| self.book.by_service.get(key).any(|address| address.0 == ip)) {
                status["loadBalancer"] = json!({"ingress": null});
            }
            return Some(target(key).patch_status_at(service.version(), status));
        }
        self.set_addresses(key, &[]);
        None
    }

    fn set_addresses(&mut self, key: &str, addresses: &[Address]) {
        let owned: Vec<_> = self.book.by_service.get(key).copied().collect();
        for &address in
            owned.iter().chain(addresses).filter(|address| owned.contains(address) != addresses.contains(address))
        {
            let pool = self.pools.listing(address).map_or("", |pool| pool.name());
            let mut spec = self.book.get(address).map_or_else(
                || VipAssignmentSpec {
                    inherited: self.services.by_published.get(&address).len() > 0,
                    ..VipAssignmentSpec::unplaced(address, pool, Purpose::Service)
                },
                |entry| entry.spec.clone(),
            );
            if spec.owners.is_empty() {
                spec.requested_pool =
                    self.services.get(key).and_then(request::pool).map(|name| name.chars().take(253).collect());
            }
            spec.owners.retain(|owner| owner != key);
            spec.owners.extend(addresses.contains(&address).then(|| key.into()));
            // Placing the Service's other address depends on this one's settings.
            self.refresh_settings(&mut spec);
            self.book.plan(spec);
            self.queue.push(Key::Address(address), Priority::Normal);
            // Those that wait to share it may now be able to.
            self.wake_waiting();
        }
    }

    /// Whether an address may appear in the Service's status, or else what is known to be in its way.
    fn service_state(&self, key: &str, address: Address) -> Result<(), Option<Problem>> {
        let stored = self
            .book
            .stored(address)
            .filter(|stored| stored.spec.owners.iter().any(|owner| owner == key))
            .ok_or(None)?;
        match stored.condition(READY).ok_or(None)? {
            ready if ready.is_true() => Ok(()),
            ready if ready.is(Reason::Claiming) => Err(None),
            ready => Err(Some(
                Reason::named(&ready.reason)
                    .unwrap_or(Reason::Claiming)
                    .because(format!("{address}: {}", ready.message)),
            )),
        }
    }

    fn publish(
        &mut self,
        key: &str,
        service: &Service,
        addresses: &[Address],
        mut problem: Option<Problem>,
    ) -> Option<Call> {
        let published: Vec<_> = service.published().map(Address).collect();
        let mut ingress = Vec::new();
        for &address in addresses {
            match self.service_state(key, address) {
                Ok(()) => ingress.push(address),
                // One write will do for both families.
                Err(None) => return None,
                Err(Some(obstacle)) => {
                    ingress.extend(published.contains(&address).then_some(address));
                    problem.get_or_insert(obstacle);
                }
            }
        }
        // What it waits to get back stays in its status, unless it is someone else's or its pool refuses it.
        let unowned = |address: &&Address| {
            let admits = |pool: &super::pools::Pool| {
                pool.frozen || pool.admits(&self.namespace_labels(service), &service.metadata.labels)
            };
            self.pools.listing(**address).is_none_or(admits)
                && self.book.get(**address).is_none_or(|entry| entry.spec.freed)
                && !self.pools.fixed.contains_key(address)
        };
        let waited_for = published
            .iter()
            .filter(|old| problem.is_some() && !addresses.iter().any(|address| address.family() == old.family()));
        ingress.extend(waited_for.filter(unowned));

        let notes = self.service_notes.entry(key.into()).or_default();
        notes.rewriting = ingress != published;
        let (last, count, at) = &notes.written;
        if ingress != published && *last == ingress && *count >= MOST_REWRITES && self.now < *at + TRUCE {
            self.queue.push_at(Key::Service(key.into()), *at + TRUCE);
            problem = Some(Reason::OtherController.because("another controller keeps rewriting this Service's status: stop it, or give the Service a loadBalancerClass"));
        }
        if std::mem::replace(&mut notes.told, problem.clone()) != problem
            && let Some(problem) = &problem
        {
            let known = condition::find(&service.status.conditions, SERVICE_CONDITION)
                .is_some_and(|old| old.message == problem.message);
            if !known {
                self.tell(target(key), &service.metadata.uid, true, problem.clone());
            }
        }
        if problem.as_ref().is_some_and(|problem| problem.reason == Reason::OtherController) {
            return None;
        }

        let holder = ingress.first().and_then(|address| self.book.stored(*address)?.reported_holder());
        let excluded = holder
            .and_then(|holder| self.fleet.get(holder))
            .is_some_and(|member| member.labels().contains_key(EXCLUDE_LABEL));
        let list = ingress.iter().map(Address::to_string).collect::<Vec<_>>().join(" and ");
        let mut conditions = service.status.conditions.clone();
        match &problem {
            Some(problem) => Condition::fails(SERVICE_CONDITION, problem),
            None if excluded => Condition::holds(
                SERVICE_CONDITION,
                Reason::ExcludedNodesUsed,
                format!("served at {list}, although every eligible node has the label {EXCLUDE_LABEL}"),
            ),
            None => Condition::holds(SERVICE_CONDITION, Reason::Serving, format!("served at {list}")),
        }
        .set(&mut conditions, || self.calendar.seconds(self.now));
        let host = holder.filter(|holder| {
            request::comes_from_kube_vip(service)
                && service.metadata.annotations.get(KUBE_VIP_HOST).is_none_or(|old| old != holder)
        });
        if ingress == published && conditions == service.status.conditions && host.is_none() {
            return None;
        }
        let mut status = json!({"conditions": conditions});
        if ingress != published {
            status["loadBalancer"] = json!({"ingress": ingress.iter().map(|ip| json!({"ip": ip})).collect::<Value>()});
        }
        let mut call = target(key).patch_status_at(service.version(), status);
        // A Service's status subresource takes annotations too.
        if let (Some(host), holdfast_cluster::call::Verb::PatchStatus(patch)) = (host, &mut call.verb) {
            patch["metadata"]["annotations"] = json!({KUBE_VIP_HOST: host});
        }
        Some(call)
    }

    /// A write of the operator's own has changed the addresses in a Service's status.
    pub(super) fn count_rewrite(&mut self, key: &str, published: Vec<Address>) {
        let (last, count, at) = &mut self.service_notes.entry(key.into()).or_default().written;
        *count = if *last == published && self.now < *at + TRUCE { *count + 1 } else { 1 };
        (*last, *at) = (published, self.now);
    }
}
