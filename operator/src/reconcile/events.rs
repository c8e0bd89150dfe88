//! Events, and the log lines that go with them.

use std::collections::VecDeque;

use holdfast_cluster::call::{Kind, Target};
use holdfast_cluster::event::Event;
use holdfast_crds::{Address, Problem};

use crate::cache::Cache;

/// Events wait while there is other work. Beyond this many the oldest are dropped.
const MOST_WAITING: usize = 4096;

#[derive(Default)]
pub struct Events {
    waiting: VecDeque<Event>,
}

/// The Service with this `namespace/name`.
pub fn service_target(key: &str) -> Target {
    let (namespace, name) = key.split_once('/').unwrap_or(("default", key));
    Kind::Service.named(name).within(namespace)
}

impl Events {
    pub fn record(
        &mut self,
        about: Target,
        uid: &str,
        warning: bool,
        Problem { reason, message, .. }: Problem,
    ) {
        if warning && about.kind == Kind::Service {
            tracing::warn!(namespace = about.namespace, service = about.name, %reason, "{message}");
        }
        if self.waiting.len() >= MOST_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.push_back(Event { about, uid: uid.into(), warning, reason, message });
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
        self.record(Kind::Assignment.named(address.name()), uid, warning, news);
    }

    pub fn take_oldest(&mut self) -> Option<Event> {
        self.waiting.pop_front()
    }
}
