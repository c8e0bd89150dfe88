//! Keeps the cache's pools up to date. A change to one can affect any other, so all are checked again together, and
//! changes are gathered for longer the more pools there are. The work for any burst of changes is then linear.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::time::Time;
use holdfast_crds::VipPool;

use super::context::{Context, POOL_STATUS};
use super::queue::{Key, Priority};
use super::rebalance;
use crate::cache::past::PoolPast;
use crate::cache::pools::Pools;
use crate::cache::topology::Topology;

const PAUSE_PER_POOL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct PoolList {
    /// The pools that have changed since the last check. Absent: deleted.
    changes: BTreeMap<String, Option<VipPool>>,
    /// The addresses that the cluster uses may have changed.
    pub topology_changed: bool,
    earliest: Time,
}

impl PoolList {
    pub fn observe(&mut self, cx: &mut Context, change: Change<VipPool>) {
        let newest = |pool: &VipPool| match self.changes.get(pool.name()) {
            Some(changed) => changed.as_ref(),
            None => cx.cache.pools.get(pool.name()).map(|known| &known.object),
        };
        if change.is_outdated(newest) {
            return;
        }
        let known = cx.cache.pools.all.iter().map(|pool| pool.name().to_owned()).chain(self.changes.keys().cloned());
        for (name, object) in change.by_key(|pool| pool.name().to_owned(), known) {
            match (cx.cache.pools.get_mut(&name), object) {
                (Some(pool), Some(object))
                    if pool.object.metadata.uid == object.metadata.uid && pool.object.spec == object.spec =>
                {
                    // Only its status or its metadata has changed.
                    pool.object = object;
                    self.changes.remove(&name);
                    cx.queue_after(Key::Pool(name), POOL_STATUS);
                }
                (_, object) => drop(self.changes.insert(name, object)),
            }
        }
    }

    /// Whether the pool exists, by the newest news.
    pub fn has(&self, cx: &Context, name: &str) -> bool {
        self.changes.get(name).map_or(cx.cache.pools.get(name).is_some(), Option::is_some)
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        (self.topology_changed || !self.changes.is_empty()).then_some(self.earliest)
    }

    pub fn update_cache(&mut self, cx: &mut Context) {
        if self.poll_timeout().is_none_or(|due| cx.now < due) {
            return;
        }
        let topology = std::mem::take(&mut self.topology_changed).then(|| cx.cache.topology());
        let topology = topology.filter(|topology| *topology != cx.cache.pools.topology);
        if topology.is_none() && self.changes.is_empty() {
            return;
        }
        let (objects, old_topology) = std::mem::take(&mut cx.cache.pools).into_parts();
        let mut objects: BTreeMap<_, _> =
            objects.into_iter().map(|pool| (pool.name().to_owned(), Some(pool))).collect();
        self.earliest = cx.now + PAUSE_PER_POOL * objects.len() as u32;
        let pools_changed = !self.changes.is_empty();
        objects.append(&mut self.changes);
        set_pools(cx, objects.into_values().flatten().collect(), topology.unwrap_or(old_topology));
        if pools_changed {
            wake_users(cx);
        }
    }
}

fn set_pools(cx: &mut Context, objects: Vec<VipPool>, topology: Topology) {
    cx.cache.pools = Pools::new(objects, topology);
    let mut old_pasts = std::mem::take(&mut cx.cache.pasts);
    for pool in &cx.cache.pools.all {
        let past = old_pasts.remove(pool.name()).unwrap_or_else(|| {
            let mut past = PoolPast::default();
            past.read_status(&pool.object.status.clone().unwrap_or_default(), cx.now);
            past
        });
        cx.cache.pasts.insert(pool.name().into(), past);
        // Only the control plane's and egress addresses come before the allocations that wait.
        let has_fixed = pool.spec().control_plane.is_some() || !pool.spec().egress.is_empty();
        cx.queue.push(Key::Pool(pool.name().into()), if has_fixed { Priority::Urgent } else { Priority::Low });
    }
    for (_, spares) in cx.cache.spares.extract_if(.., |name, _| cx.cache.pools.get(name).is_none()) {
        for (node, _) in spares {
            cx.queue.push(Key::Requests(node), Priority::Low);
        }
    }
    cx.wake_waiting_services();
}

fn wake_users(cx: &mut Context) {
    for entry in cx.cache.assignments.entries() {
        cx.queue.push(Key::Address(entry.spec.address), Priority::Low);
    }
    for key in cx.cache.guests.keys().flat_map(|address| cx.cache.guests.get(address)) {
        cx.queue.push(Key::Service(key.clone()), Priority::Normal);
    }
    // A Service that does without one of its families may be able to have it now.
    for key in cx.cache.services.keys() {
        if cx.cache.services.get(key).is_some_and(|service| {
            service.spec.ip_families.len() > service.published().count() || service.asks_for_upnp()
        }) {
            cx.queue.push(Key::Service(key.clone()), Priority::Low);
        }
    }
    cx.queue_after(Key::Rebalance, rebalance::PAUSE);
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixture::{Cluster, read};

    #[test]
    fn a_burst_of_deletions_looks_at_each_pool_only_a_few_times() {
        let pool = |number: usize| {
            VipPool::new(
                &format!("p{number}"),
                read(json!({"addresses": [format!("198.18.{}.{}", number / 256, number % 256)]})),
            )
        };
        let (mut cx, mut list, mut looks) = (Cluster::new().context(), PoolList::default(), 0);
        list.observe(&mut cx, Change::Listed((0..1000).map(pool).collect()));
        for number in 0..=1000 {
            list.update_cache(&mut cx);
            looks += std::iter::from_fn(|| cx.queue.pop(cx.now)).count();
            cx.now += Duration::from_millis(5);
            list.observe(&mut cx, Change::Deleted(pool(number)));
        }
        cx.now = list.poll_timeout().unwrap().max(cx.now);
        list.update_cache(&mut cx);
        assert!(cx.cache.pools.all.is_empty() && looks < 8000, "{looks}");
    }
}
