//! Asks agents for Services' first DHCP leases, in the status of their VipNodes.

use holdfast_cluster::view::Service;
use holdfast_crds::{Family, Problem};

use crate::cache::Cache;
use crate::dhcp::{FIRST_TRY, NewLease};
use crate::reconcile::context::Context;
use crate::reconcile::queue::{Key, Priority};

/// Makes sure that an agent is asked for each of the Service's `leases`, and for no other. Returns
/// why none can be.
pub fn ask(
    cache: &Cache,
    cx: &mut Context,
    service: &Service,
    leases: &[&NewLease],
) -> Option<Problem> {
    let key = service.key();
    let mut problem = None;
    for family in Family::ALL {
        let Some(lease) = leases.iter().find(|lease| lease.family == family) else {
            withdraw(cx, &key, family);
            continue;
        };
        match cx.dhcp.get(&key, family) {
            Some(old) if cx.now < old.ends => {
                cx.queue.push_at(Key::Service(key.clone()), old.ends);
                continue;
            }
            Some(_) if lease.address.is_some() => continue,
            Some(old) => cx.queue.push(Key::Requests(old.node.clone()), Priority::Normal),
            None => {}
        }
        let serial = cx.next_serial() as i64;
        match cx.dhcp.ask(cache, service, lease, serial, cx.now) {
            Ok(asked) => {
                cx.queue.push(Key::Requests(asked.node.clone()), Priority::Normal);
                cx.queue.push_at(Key::Service(key.clone()), asked.ends);
            }
            Err(refusal) => {
                problem = Some(refusal);
                cx.queue_after(Key::Service(key.clone()), FIRST_TRY);
            }
        }
    }
    problem
}

pub fn withdraw(cx: &mut Context, key: &str, family: Family) {
    if let Some(old) = cx.dhcp.withdraw(key, family) {
        cx.queue.push(Key::Requests(old.node), Priority::Normal);
    }
}
