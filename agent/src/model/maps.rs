//! Adding to a map or a set, and removing from it, in one call.

use std::collections::{BTreeMap, BTreeSet};

pub trait SetOrRemove<K, V> {
    /// Returns what the key had before.
    fn set(&mut self, key: K, value: V) -> V;
}

impl<K: Ord, V> SetOrRemove<K, Option<V>> for BTreeMap<K, V> {
    fn set(&mut self, key: K, value: Option<V>) -> Option<V> {
        match value {
            Some(value) => self.insert(key, value),
            None => self.remove(&key),
        }
    }
}

impl<K: Ord> SetOrRemove<K, bool> for BTreeSet<K> {
    fn set(&mut self, key: K, is_member: bool) -> bool {
        if is_member { !self.insert(key) } else { self.remove(&key) }
    }
}
