//! What a watch delivers.

use std::collections::BTreeMap;

use holdfast_crds::{BgpPeer, VipAssignment, VipNode, VipPool};
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;

#[derive(Clone, Debug)]
pub enum Change<T> {
    /// Everything that exists: at the start, and after a watch has lost its place.
    Listed(Vec<T>),
    Applied(T),
    Deleted(T),
}

impl<T: Object> Change<T> {
    /// Each affected key with its object, or with none if that is gone. `known` has the keys from
    /// before the change.
    pub fn by_key<K: Ord>(
        self,
        key: impl Fn(&T) -> K,
        known: impl Iterator<Item = K>,
    ) -> BTreeMap<K, Option<T>> {
        match self {
            Self::Listed(objects) => {
                let gone = known.map(|key| (key, None));
                gone.chain(objects.into_iter().map(|object| (key(&object), Some(object)))).collect()
            }
            Self::Applied(object) => [(key(&object), Some(object))].into(),
            Self::Deleted(object) => [(key(&object), None)].into(),
        }
    }

    pub fn by_name<'a>(
        self,
        known: impl Iterator<Item = &'a String>,
    ) -> BTreeMap<String, Option<T>> {
        self.by_key(|object| object.name().to_owned(), known.cloned())
    }

    /// Whether the cache has a newer copy of the object, from a reply that overtook the watch. A
    /// list is never outdated, because versions go back when etcd is restored.
    pub fn is_outdated<'a>(&self, cached: impl FnOnce(&T) -> Option<&'a T>) -> bool {
        let (Self::Applied(object) | Self::Deleted(object)) = self else { return false };
        cached(object).is_some_and(|cached| object.is_older_than(cached))
    }
}

/// An object that can be watched.
pub trait Object: DeserializeOwned + Clone + std::fmt::Debug + Send + 'static {
    fn name(&self) -> &str;

    fn version(&self) -> &str;

    /// Drops what is never read.
    fn trim(&mut self) {}

    /// Whether this copy is older than `other`. A call's reply can overtake the watch, and the
    /// other way round. Versions of one kind rise, on etcd and on its stand-ins alike; if they are
    /// not numbers, nothing is older.
    fn is_older_than(&self, other: &Self) -> bool {
        is_older(self.version(), other.version())
    }
}

pub fn is_older(version: &str, other: &str) -> bool {
    matches!((version.parse::<u128>(), other.parse::<u128>()), (Ok(version), Ok(other)) if version < other)
}

macro_rules! custom_resources {
    ($($kind:ty),*) => {$(
        impl Object for $kind {
            fn name(&self) -> &str {
                self.metadata.name.as_deref().unwrap_or_default()
            }

            fn version(&self) -> &str {
                self.metadata.resource_version.as_deref().unwrap_or_default()
            }

            fn trim(&mut self) {
                self.metadata = ObjectMeta { managed_fields: None, annotations: None, ..std::mem::take(&mut self.metadata) };
            }
        }
    )*};
}

custom_resources!(VipPool, VipAssignment, VipNode, BgpPeer);
