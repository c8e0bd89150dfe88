//! Events, and the log lines that go with them.

use std::collections::BTreeMap;

use holdfast_cluster::call::{Kind, Target};
use holdfast_cluster::event::Event;
use holdfast_cluster::fair::{CLUSTER, FairQueue, tenant_of};
use holdfast_crds::{Address, Problem};

use crate::cache::Cache;

/// Beyond this many, the namespace that has the most loses
/// its oldest.
const MOST_WAITING: usize = 4096;

#[derive(Default)]
pub struct Events {
    waiting: BTreeMap<u64, Event>,
    turns: FairQueue<u64>,
    serial: u64,
}

/// The Service with this `namespace/name`.
pub fn service_target(key: &str) -> Target {
    let (namespace, name) = key.split_once('/').unwrap_or(("default", key));
    Kind::Service.named(name).within(namespace)
}

impl Events {
    pub fn record(&mut self, about: Target, uid: &str, warning: bool, news: Problem) {
        let tenant = about.namespace.clone().unwrap_or_default();
        self.record_for(&tenant, about, uid, warning, news);
    }

    fn record_for(
        &mut self,
        tenant: &str,
        about: Target,
        uid: &str,
        warning: bool,
        Problem { reason, message, .. }: Problem,
    ) {
        if warning && about.kind == Kind::Service {
            tracing::warn!(namespace = about.namespace, service = about.name, %reason, "{message}");
        }
        if self.waiting.len() >= MOST_WAITING
            && let Some(dropped) = self.turns.shed()
        {
            self.waiting.remove(&dropped);
        }
        self.serial += 1;
        self.turns.insert(tenant, self.serial);
        self.waiting
            .insert(self.serial, Event { about, uid: uid.into(), warning, reason, message });
    }

    /// Records an Event on an assignment and on each of its Services.
    pub fn about_address(&mut self, cache: &Cache, address: Address, warning: bool, news: Problem) {
        let Some(stored) = cache.stored(address) else { return };
        if !warning {
            tracing::info!(%address, reason = %news.reason, "{}", news.message);
        } else if stored.spec.services().is_empty() {
            tracing::warn!(%address, reason = %news.reason, "{}", news.message);
        }
        for key in stored.spec.services() {
            if let Some(service) = cache.services.get(key) {
                self.record(service_target(key), &service.metadata.uid, warning, news.clone());
            }
        }
        let uid = stored.metadata.uid.as_deref().unwrap_or_default();
        let tenant = stored.spec.services().first().map_or(CLUSTER, |key| tenant_of(key));
        self.record_for(tenant, Kind::Assignment.named(address.name()), uid, warning, news);
    }

    pub fn take_next(&mut self) -> Option<Event> {
        self.waiting.remove(&self.turns.pop()?.1)
    }
}
