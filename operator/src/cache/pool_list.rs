//! Keeps the cache's pools up to date. A change to one can affect any other, so all are checked
//! again together, and changes are gathered for longer the more pools there are. The work for any
//! burst of changes is then linear.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::change::{Change, Object};
use holdfast_cluster::time::Time;
use holdfast_crds::VipPool;

use super::Cache;
use super::intake::Changed;
use super::pools::Pools;
use crate::dns::Lookups;

const PAUSE_PER_POOL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct PoolList {
    /// The pools that have changed since the last check. A deleted pool has `None`.
    changes: BTreeMap<String, Option<VipPool>>,
    /// The addresses that the cluster uses may have changed.
    pub topology_changed: bool,
    earliest: Time,
}

impl PoolList {
    pub fn observe(&mut self, cache: &mut Cache, change: Change<VipPool>) -> Vec<Changed> {
        let mut changes = Vec::new();
        let newest = |pool: &VipPool| match self.changes.get(pool.name()) {
            Some(changed) => changed.as_ref(),
            None => cache.pools.get(pool.name()).map(|known| &known.object),
        };
        if change.is_outdated(newest) {
            return changes;
        }
        let known = cache
            .pools
            .all
            .iter()
            .map(|pool| pool.name().to_owned())
            .chain(self.changes.keys().cloned());
        for (name, object) in change.by_key(|pool| pool.name().to_owned(), known) {
            match (cache.pools.get_mut(&name), object) {
                (Some(pool), Some(object))
                    if pool.object.metadata.uid == object.metadata.uid
                        && pool.object.spec == object.spec =>
                {
                    // Only its status or its metadata has changed.
                    pool.object = object;
                    self.changes.remove(&name);
                    changes.push(Changed::PoolStatus(name));
                }
                (_, object) => {
                    self.changes.insert(name, object);
                }
            }
        }
        changes
    }

    /// Whether the pool exists, by the newest news.
    pub fn has(&self, cache: &Cache, name: &str) -> bool {
        self.changes.get(name).map_or(cache.pools.get(name).is_some(), Option::is_some)
    }

    pub fn poll_timeout(&self) -> Option<Time> {
        (self.topology_changed || !self.changes.is_empty()).then_some(self.earliest)
    }

    pub fn update_cache(
        &mut self,
        cache: &mut Cache,
        lookups: &Lookups,
        now: Time,
    ) -> Option<Changed> {
        if now < self.poll_timeout()? {
            return None;
        }
        // An edited pool may use a DNS name that only Services have used so far.
        let is_outdated = std::mem::take(&mut self.topology_changed) || !self.changes.is_empty();
        let topology = is_outdated.then(|| cache.topology(lookups));
        let topology = topology.filter(|topology| *topology != cache.pools.topology);
        if topology.is_none() && self.changes.is_empty() {
            return None;
        }
        let (objects, old_topology) = std::mem::take(&mut cache.pools).into_parts();
        let mut objects: BTreeMap<_, _> =
            objects.into_iter().map(|pool| (pool.name().to_owned(), Some(pool))).collect();
        self.earliest = now + PAUSE_PER_POOL * objects.len() as u32;
        let is_edited = !self.changes.is_empty();
        objects.append(&mut self.changes);
        cache.pools =
            Pools::new(objects.into_values().flatten().collect(), topology.unwrap_or(old_topology));
        Some(Changed::Pools { is_edited })
    }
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
        let mut cache = Cluster::new().cache;
        let mut list = PoolList::default();
        let mut looks = 0;
        let mut now = Time::ZERO;
        list.observe(&mut cache, Change::Listed((0..1000).map(pool).collect()));
        for number in 0..=1000 {
            if list.update_cache(&mut cache, &Lookups::default(), now).is_some() {
                looks += cache.pools.all.len();
            }
            now += Duration::from_millis(5);
            list.observe(&mut cache, Change::Deleted(pool(number)));
        }
        now = list.poll_timeout().unwrap().max(now);
        list.update_cache(&mut cache, &Lookups::default(), now);
        assert!(cache.pools.all.is_empty() && looks < 8000, "{looks}");
    }
}
