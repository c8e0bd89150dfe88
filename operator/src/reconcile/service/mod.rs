//! Gives a Service its addresses, takes them back, and writes its status.

mod dhcp;
mod idle;
mod owners;
mod status;
mod waiting;

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::call::Call;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::Service;
use holdfast_crds::condition;
use holdfast_crds::names::{ACCEPTED_CONDITION, SERVICE_CONDITION};
use holdfast_crds::pool::ForeignUse;
use holdfast_crds::{Address, Family, Problem, Reason};

use self::owners::{set_addresses, set_shared};
use self::status::Publication;
use self::waiting::Waiting;
pub use self::waiting::queue_in_order;
use super::context::{Context, POOL_STATUS};
use super::events::service_target;
use super::queue::Key;
use crate::cache::Cache;
use crate::cache::request;
use crate::dhcp::NewLease;
use crate::ipam;
use crate::ipam::history::AddressConflict;

/// A claim takes under a second, and a status write for it would be wasted. One that takes longer
/// than this is reported.
const CLAIM: Duration = Duration::from_secs(2);
/// After another controller has undone this many status writes in a row, the Service is left alone
/// for [`BACK_OFF`].
const MOST_REWRITES: u32 = 3;
const BACK_OFF: Duration = Duration::from_secs(300);
/// After a leased address has turned out to be another host's, the next lease waits this long (RFC
/// 2131, 3.1).
const AFTER_DECLINE: Duration = Duration::from_secs(10);

/// What this replica remembers about a Service.
#[derive(Default)]
struct Notes {
    /// The problem that the last Event was about.
    told: Option<Problem>,
    /// The problem of an annotation that the last Event was about.
    told_of_annotation: Option<Problem>,
    /// The Service's addresses while one of them waits for a node's report, and since when it has
    /// had those.
    claiming: Option<(Vec<Address>, Time)>,
    /// The write that is on its way changes the addresses in the status.
    changing_addresses: bool,
    /// The addresses that were last written to the status, how many times in a row, and when.
    written: Vec<Address>,
    times_written: u32,
    written_at: Time,
    /// No agent is asked for a lease before this.
    next_lease: Time,
}

#[derive(Default)]
pub struct ServiceReconciler {
    pub waiting: Waiting,
    notes: BTreeMap<String, Notes>,
}

impl ServiceReconciler {
    pub fn reconcile(&mut self, cache: &Cache, cx: &mut Context, key: &str) -> Option<Call> {
        let Some(service) = cache.our_service(key) else {
            self.waiting.services.remove(key);
            self.notes.remove(key);
            for family in Family::ALL {
                dhcp::withdraw(cx, key, family);
            }
            set_shared(cx, key, &[]);
            let was_ours = cache.services.get(key).is_some_and(has_our_condition)
                || cx.plans.by_service.contains(key);
            // The watch may be behind, and freeing cannot be undone, so the Service is read afresh
            // first.
            return was_ours.then(|| service_target(key).get());
        };
        note_foreign_hosts(cache, cx, key);
        let dns_name = request::read(service).ok().and_then(|request| request.name);
        if dns_name.as_ref().is_some_and(|name| cx.lookups.follow(name, cx.now)) {
            return None;
        }
        owners::swap(cache, cx, key);
        let mut allocation = ipam::allocate(cx.facts(cache), key, service, cx.now);
        let awaits_lease = self.ask_for_leases(cache, cx, service, &mut allocation);
        set_addresses(cache, cx, key, &allocation.addresses, &allocation.leases);
        owners::note_use(cache, cx, key, service);
        let awaits_return = owners::ask_back(cache, cx, key, service);
        if awaits_lease {
            return None;
        }
        if allocation.problem.is_some() {
            self.waiting.services.insert(key.into());
        } else {
            self.waiting.services.remove(key);
        }

        let addresses = allocation.addresses.clone();
        let Publication { ingress, mut problem, is_claiming } =
            Publication::of(cache, cx, key, service, allocation);
        let is_claiming = is_claiming || awaits_return;
        let idle = idle::problem(cache, cx, service, &addresses);
        let notes = self.notes.entry(key.into()).or_default();
        notes.claiming.take_if(|(claimed, _)| !is_claiming || *claimed != addresses);
        if is_claiming {
            let due = notes.claiming.get_or_insert((addresses, cx.now)).1 + CLAIM;
            if cx.now < due {
                cx.queue.push_at(Key::Service(key.into()), due);
                return None;
            }
        }
        let is_contested =
            problem.as_ref().is_some_and(|problem| problem.reason == Reason::OtherController);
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
        let failed_lookup = dns_name.and_then(|name| cx.lookups.all().get(&name)?.problem(&name));
        let idle = if problem.is_none() { idle.or(failed_lookup) } else { idle };
        for (kind, told, problem) in [
            (SERVICE_CONDITION, &mut notes.told, &problem),
            (ACCEPTED_CONDITION, &mut notes.told_of_annotation, &idle),
        ] {
            let said = condition::find(&service.status.conditions, kind).map(|said| &said.message);
            if std::mem::replace(told, problem.clone()) != *problem
                && let Some(problem) =
                    problem.clone().filter(|problem| said != Some(&problem.message))
            {
                cx.events.record(service_target(key), &service.metadata.uid, true, problem);
            }
        }
        // A Service with no class may rightly be the other load balancer's, so its status is left
        // alone.
        let is_certainly_ours = is_contested && service.spec.load_balancer_class.is_some();
        if problem.as_ref().is_some_and(|problem| problem.reason == Reason::OtherController)
            && !is_certainly_ours
        {
            return None;
        }
        status::write(cache, cx, service, &ingress, problem, idle)
    }

    /// Returns whether the Service's status should wait, because a first answer is on its way.
    fn ask_for_leases(
        &mut self,
        cache: &Cache,
        cx: &mut Context,
        service: &Service,
        allocation: &mut ipam::Allocation,
    ) -> bool {
        let is_open = |lease: &&NewLease| {
            !lease.is_held
                && lease.address.is_none_or(|address| !allocation.addresses.contains(&address))
        };
        let (key, open): (_, Vec<_>) =
            (service.key(), allocation.leases.iter().filter(is_open).collect());
        let notes = self.notes.entry(key.clone()).or_default();
        let is_blocked = |address: &Address| ipam::blocking_condition(cache, *address).is_some();
        if !open.is_empty() && cx.plans.by_service.get(&key).any(is_blocked) {
            notes.next_lease = cx.now + AFTER_DECLINE;
        }
        let mut awaited = open.iter().any(|lease| lease.address.is_none());
        if awaited && cx.now < notes.next_lease {
            cx.queue.push_at(Key::Service(key), notes.next_lease);
            return true;
        }
        let refusal = dhcp::ask(cache, cx, service, &open);
        // With `PreferDualStack`, one family does not wait for the other.
        awaited &= allocation.addresses.is_empty();
        if awaited && allocation.problem.is_none() {
            allocation.problem = refusal;
        }
        awaited && allocation.problem.is_none()
    }

    /// A status write has succeeded, and `service` is its result.
    pub fn written(&mut self, key: &str, service: &Service, now: Time) {
        let Some(notes) = self.notes.get_mut(key).filter(|notes| notes.changing_addresses) else {
            return;
        };
        let published: Vec<_> = service.published().map(Address).collect();
        let is_repeat = notes.written == published && now < notes.written_at + BACK_OFF;
        notes.times_written = if is_repeat { notes.times_written + 1 } else { 1 };
        notes.written = published;
        notes.written_at = now;
    }
}

/// Records the Service's addresses for which another host has answered, so that they are passed
/// over.
fn note_foreign_hosts(cache: &Cache, cx: &mut Context, key: &str) {
    for address in cx.plans.by_service.get(key).copied().collect::<Vec<_>>() {
        let Some(ready) = ipam::blocking_condition(cache, address) else { continue };

        let Some(stored) = cache.stored(address) else { continue };
        let mac = stored.status.as_ref().and_then(|status| status.conflicting_mac);
        let problem = Reason::AddressInUse.because(&ready.message);
        let entry = ForeignUse { address, mac, last_seen: cx.date() };
        let conflict =
            AddressConflict { entry, assignment: stored.metadata.uid.clone(), since: cx.now };
        if cache
            .pools
            .listing(address)
            .is_some_and(|pool| cx.histories.of_mut(pool).note_conflict(conflict))
        {
            cx.events.about_address(cache, address, true, problem.clone());
            cx.queue_after(Key::Pool(stored.spec.pool.clone()), POOL_STATUS);
        }
        if stored.spec.settings.dhcp.is_some() {
            cx.events.about_address(cache, address, true, problem);
        }
        cx.queue_after(Key::Service(key.into()), ipam::BETWEEN_TRIES);
    }
}

fn has_our_condition(service: &Service) -> bool {
    condition::find(&service.status.conditions, SERVICE_CONDITION).is_some()
}

/// A fresh read has shown that the Service is gone or not ours. Returns the write that clears its
/// status, or frees its addresses if that is clear already.
pub fn dismiss(
    cache: &Cache,
    cx: &mut Context,
    key: &str,
    service: Option<Service>,
) -> Option<Call> {
    let Some(service) = service.filter(has_our_condition) else {
        owners::release(cache, cx, key);
        return None;
    };
    Some(status::clear(cache, cx, &service))
}

#[cfg(test)]
mod tests;
