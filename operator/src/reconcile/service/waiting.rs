//! The Services that lack an address, and when they get another try.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use holdfast_cluster::fair::tenant_of;
use holdfast_cluster::time::Time;

use crate::cache::Cache;
use crate::reconcile::context::Context;
use crate::reconcile::queue::{Key, Priority};

/// Any change may help any Service that waits. After a try, a namespace pauses this long for each
/// of its Services, which bounds the work that it can cause.
const PAUSE_PER_SERVICE: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Waiting {
    pub services: BTreeSet<String>,
    paused_until: BTreeMap<String, Time>,
}

impl Waiting {
    /// Queues the Services of one namespace, or of all.
    pub fn wake(&mut self, cache: &Cache, cx: &mut Context, only: Option<&str>) {
        self.paused_until.retain(|_, until| *until > cx.now);
        for (namespace, until) in &self.paused_until {
            if only.is_none_or(|only| only == namespace) {
                cx.queue.push_at(Key::WaitingIn(namespace.clone()), *until);
            }
        }
        let is_due = |key: &&String| {
            let namespace = tenant_of(key);
            only.is_none_or(|only| only == namespace) && !self.paused_until.contains_key(namespace)
        };
        let due: Vec<_> = self.services.iter().filter(is_due).cloned().collect();
        for key in &due {
            *self.paused_until.entry(tenant_of(key).into()).or_insert(cx.now) += PAUSE_PER_SERVICE;
        }
        queue_in_order(cache, cx, due);
    }
}

/// Queues Services for allocation. Services that have an address come first, and then the oldest.
pub fn queue_in_order(cache: &Cache, cx: &mut Context, mut keys: Vec<String>) {
    keys.sort_by_cached_key(|key| {
        let service = cache.services.get(key)?;
        Some((service.published().next().is_none(), service.metadata.creation_timestamp.clone()))
    });
    for key in keys {
        cx.queue.push(Key::Service(key), Priority::Low);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture::{Cluster, NOW};

    #[test]
    fn a_namespace_with_many_waiting_services_gets_its_tries_later_and_loses_none() {
        let Cluster { cache, mut cx } = Cluster::new();
        let noisy = (0..1000).map(|number| format!("noisy/s{number}"));
        let services = noisy.chain(["quiet/web".into()]).collect();
        let mut waiting = Waiting { services, ..Waiting::default() };
        let queued = |cx: &mut Context| Vec::from_iter(std::iter::from_fn(|| cx.queue.pop(cx.now)));
        waiting.wake(&cache, &mut cx, None);
        assert_eq!(queued(&mut cx).len(), 1001);

        cx.now += Duration::from_millis(20);
        waiting.wake(&cache, &mut cx, None);
        assert_eq!(queued(&mut cx), [Key::Service("quiet/web".into())]);
        cx.now = NOW + Duration::from_secs(1);
        assert_eq!(queued(&mut cx), [Key::WaitingIn("noisy".into())]);
        waiting.wake(&cache, &mut cx, Some("noisy"));
        assert_eq!(queued(&mut cx).len(), 1000);
    }
}
