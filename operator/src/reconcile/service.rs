//! Gives a Service its addresses, takes them back, and writes its status.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::call::{Call, Verb};
use holdfast_cluster::change::Object;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::Service;
use holdfast_crds::condition::{self, READY};
use holdfast_crds::names::{KUBE_VIP_HOST, SERVICE_CONDITION};
use holdfast_crds::pool::ForeignUse;
use holdfast_crds::{Address, Condition, Mac, Problem, Purpose, Reason, VipAssignmentSpec};
use serde_json::{Value, json};

use super::context::{Context, POOL_STATUS};
use super::events::service_target;
use super::queue::{Key, Priority};
use super::settings;
use crate::cache::past::Sighting;
use crate::cache::{Cache, request};
use crate::ipam::{self, Allocation};
use crate::schedule::EXCLUDE_LABEL;

/// After another controller has undone this many status writes in a row, the Service is left alone for [`BACK_OFF`].
const MOST_REWRITES: u32 = 3;
const BACK_OFF: Duration = Duration::from_secs(300);
const LONGEST_POOL_NAME: usize = 253;

/// What this replica remembers about a Service.
#[derive(Default)]
struct Notes {
    /// The problem that the last Event was about.
    told: Option<Problem>,
    /// The write that is on its way changes the addresses in the status.
    changing_addresses: bool,
    /// The addresses that were last written to the status, how many times in a row, and when.
    written: Vec<Address>,
    times_written: u32,
    written_at: Time,
}

#[derive(Default)]
pub struct ServiceReconciler {
    /// The Services that lack an address.
    pub waiting: BTreeSet<String>,
    notes: BTreeMap<String, Notes>,
}

/// Queues Services for allocation. Those that have an address come first, and then the oldest.
pub fn queue_in_order(cx: &mut Context, mut keys: Vec<String>) {
    keys.sort_by_cached_key(|key| {
        let service = cx.cache.services.get(key)?;
        Some((service.published().next().is_none(), service.metadata.creation_timestamp.clone()))
    });
    for key in keys {
        cx.queue.push(Key::Service(key), Priority::Low);
    }
}

impl ServiceReconciler {
    pub fn reconcile(&mut self, cx: &mut Context, key: &str) -> Option<Call> {
        let Some(service) = cx.cache.our_service(key).cloned() else {
            self.waiting.remove(key);
            self.notes.remove(key);
            let was_ours = cx.cache.services.get(key).is_some_and(has_our_condition)
                || cx.cache.assignments.by_service.contains(key);
            // The watch may be behind, and freeing cannot be undone, so the Service is read afresh first.
            return was_ours.then(|| service_target(key).get());
        };
        note_foreign_hosts(cx, key);
        let allocation = ipam::allocate(&cx.cache, key, &service, cx.now);
        set_addresses(cx, key, &allocation.addresses);
        if allocation.problem.is_some() {
            self.waiting.insert(key.into());
        } else {
            self.waiting.remove(key);
        }

        let (ingress, mut problem) = to_publish(&cx.cache, key, &service, allocation)?;
        let notes = self.notes.entry(key.into()).or_default();
        notes.changing_addresses = !ingress.iter().map(|address| address.0).eq(service.published());
        let resume = notes.written_at + BACK_OFF;
        if notes.changing_addresses
            && notes.written == ingress
            && notes.times_written >= MOST_REWRITES
            && cx.now < resume
        {
            cx.queue.push_at(Key::Service(key.into()), resume);
            problem = Some(Reason::OtherController.because(
                "another controller keeps rewriting this Service's status: stop it, or give the Service a loadBalancerClass",
            ));
        }
        if notes.told != problem {
            notes.told = problem.clone();
            let said = condition::find(&service.status.conditions, SERVICE_CONDITION).map(|said| &said.message);
            if let Some(problem) = problem.clone().filter(|problem| said != Some(&problem.message)) {
                cx.events.record(service_target(key), &service.metadata.uid, true, problem);
            }
        }
        if problem.as_ref().is_some_and(|problem| problem.reason == Reason::OtherController) {
            return None;
        }
        write_status(cx, key, &service, &ingress, problem)
    }

    /// A status write has succeeded, and `service` is its result.
    pub fn written(&mut self, key: &str, service: &Service, now: Time) {
        let Some(notes) = self.notes.get_mut(key).filter(|notes| notes.changing_addresses) else { return };
        let published: Vec<_> = service.published().map(Address).collect();
        let is_repeat = notes.written == published && now < notes.written_at + BACK_OFF;
        notes.times_written = if is_repeat { notes.times_written + 1 } else { 1 };
        notes.written = published;
        notes.written_at = now;
    }
}

/// Records the Service's addresses for which another host has answered, so that they are passed over.
fn note_foreign_hosts(cx: &mut Context, key: &str) {
    for address in cx.cache.assignments.by_service.get(key).copied().collect::<Vec<_>>() {
        let Some(ready) = ipam::blocking_condition(&cx.cache, address) else { continue };
        // Agents of every release name the MAC in the message.
        let mac = ready.message.split([' ', '(', ')']).find_map(|word| Mac::try_from(word.to_owned()).ok());
        let Some(stored) = cx.cache.assignments.stored(address) else { continue };
        let (assignment, pool) = (stored.metadata.uid.clone(), stored.spec.pool.clone());
        let problem = Reason::AddressInUse.because(&ready.message);
        let sighting = Sighting { entry: ForeignUse { address, mac, last_seen: cx.date() }, assignment, since: cx.now };
        if cx.cache.past_of(address).is_some_and(|past| past.sight(sighting)) {
            cx.tell_of(address, true, problem);
            cx.queue_after(Key::Pool(pool), POOL_STATUS);
        }
        cx.queue_after(Key::Service(key.into()), ipam::BETWEEN_TRIES);
    }
}

fn has_our_condition(service: &Service) -> bool {
    condition::find(&service.status.conditions, SERVICE_CONDITION).is_some()
}

/// A fresh read has shown that the Service is gone or not ours. Returns the write that clears its status, or frees its
/// addresses if that is clear already.
pub fn dismiss(cx: &mut Context, key: &str, service: Option<Service>) -> Option<Call> {
    let Some(service) = service.filter(has_our_condition) else {
        set_addresses(cx, key, &[]);
        return None;
    };
    let others: Vec<_> =
        service.status.conditions.iter().filter(|condition| condition.kind != SERVICE_CONDITION).collect();
    let mut status = json!({"conditions": others});
    if service.published().all(|ip| cx.cache.assignments.by_service.get(key).any(|address| address.0 == ip)) {
        status["loadBalancer"] = json!({"ingress": null});
    }
    Some(service_target(key).patch_status_at(service.version(), status))
}

/// Makes the Service an owner of exactly these addresses. Their own reconciler writes that.
fn set_addresses(cx: &mut Context, key: &str, addresses: &[Address]) {
    let owned: Vec<_> = cx.cache.assignments.by_service.get(key).copied().collect();
    for &address in owned.iter().chain(addresses) {
        let gains = addresses.contains(&address);
        if gains == owned.contains(&address) {
            continue;
        }
        let cache = &cx.cache;
        let mut spec = cache.assignments.spec(address).cloned().unwrap_or_else(|| {
            let pool = cache.pools.listing(address).map_or("", |pool| pool.name());
            let inherited = cache.services.by_published.contains(&address);
            VipAssignmentSpec { inherited, ..VipAssignmentSpec::unplaced(address, pool, Purpose::Service) }
        });
        if spec.owners.is_empty() {
            let named = cache.services.get(key).and_then(request::pool);
            spec.requested_pool = named.map(|name| name.chars().take(LONGEST_POOL_NAME).collect());
        }
        spec.owners.retain(|owner| owner != key);
        if gains {
            spec.owners.push(key.into());
        }
        // Scheduling the Service's other address depends on this one's settings.
        settings::refresh(cache, &mut spec);
        cx.cache.assignments.intend(spec);
        cx.queue.push(Key::Address(address), Priority::Normal);
        // A Service that waits to share this address may now be able to.
        cx.wake_waiting_services();
    }
}

/// The addresses for the Service's status, and what is wrong. Absent while one of them is still being claimed, so that
/// one write does for both families.
fn to_publish(
    cache: &Cache,
    key: &str,
    service: &Service,
    allocation: Allocation,
) -> Option<(Vec<Address>, Option<Problem>)> {
    let Allocation { addresses, mut problem } = allocation;
    let mut ingress = Vec::new();
    for &address in &addresses {
        let stored =
            cache.assignments.stored(address).filter(|stored| stored.spec.owners.iter().any(|owner| owner == key))?;
        let ready = stored.condition(READY).filter(|ready| ready.is_true() || !ready.is(Reason::Claiming))?;
        if ready.is_true() || service.publishes(address) {
            ingress.push(address);
        }
        if !ready.is_true() {
            let reason = Reason::named(&ready.reason).unwrap_or(Reason::Claiming);
            problem.get_or_insert(reason.because(format!("{address}: {}", ready.message)));
        }
    }
    // The status is the only record of an address that the Service waits to get back, so it stays there.
    for old in service.published().map(Address).filter(|_| problem.is_some()) {
        if addresses.iter().all(|address| address.family() != old.family()) && may_get_back(cache, service, old) {
            ingress.push(old);
        }
    }
    Some((ingress, problem))
}

fn may_get_back(cache: &Cache, service: &Service, address: Address) -> bool {
    let refused = cache
        .pools
        .listing(address)
        .is_some_and(|pool| !pool.frozen && !pool.admits(&cache.namespace_labels(service), &service.metadata.labels));
    let taken =
        cache.assignments.spec(address).is_some_and(|spec| !spec.freed) || cache.pools.fixed.contains_key(&address);
    !refused && !taken
}

fn write_status(
    cx: &Context,
    key: &str,
    service: &Service,
    ingress: &[Address],
    problem: Option<Problem>,
) -> Option<Call> {
    let holder = ingress.first().and_then(|address| cx.cache.assignments.stored(*address)?.reported_holder());
    let on_excluded_node = holder
        .and_then(|holder| cx.cache.nodes.get(holder))
        .is_some_and(|info| info.labels().contains_key(EXCLUDE_LABEL));
    let list = ingress.iter().map(Address::to_string).collect::<Vec<_>>().join(" and ");
    let condition = match &problem {
        Some(problem) => Condition::fails(SERVICE_CONDITION, problem),
        None if on_excluded_node => Condition::holds(
            SERVICE_CONDITION,
            Reason::ExcludedNodesUsed,
            format!("served at {list}, although every eligible node has the label {EXCLUDE_LABEL}"),
        ),
        None => Condition::holds(SERVICE_CONDITION, Reason::Serving, format!("served at {list}")),
    };
    let mut conditions = service.status.conditions.clone();
    condition.set(&mut conditions, || cx.date());

    let new_kube_vip_host = holder.filter(|holder| {
        request::comes_from_kube_vip(service)
            && service.metadata.annotations.get(KUBE_VIP_HOST).is_none_or(|old| old != holder)
    });
    let same_addresses = ingress.iter().map(|address| address.0).eq(service.published());
    if same_addresses && conditions == service.status.conditions && new_kube_vip_host.is_none() {
        return None;
    }
    let mut status = json!({"conditions": conditions});
    if !same_addresses {
        status["loadBalancer"] = json!({"ingress": ingress.iter().map(|ip| json!({"ip": ip})).collect::<Value>()});
    }
    let mut call = service_target(key).patch_status_at(service.version(), status);
    // A Service's status subresource takes annotations too.
    if let (Some(host), Verb::PatchStatus(patch)) = (new_kube_vip_host, &mut call.verb) {
        patch["metadata"]["annotations"] = json!({KUBE_VIP_HOST: host});
    }
    Some(call)
}
