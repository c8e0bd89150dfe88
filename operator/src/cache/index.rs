//! A map from each key to a set of values.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};

/// An index holds no empty set, so its keys are exactly those that have a value.
pub struct Index<K, V>(BTreeMap<K, BTreeSet<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone, V: Ord> Index<K, V> {
    /// Adds the value to the key's set, or with `present` false removes it.
    pub fn set(&mut self, key: &K, value: V, present: bool) {
        let Some(values) = self.0.get_mut(key) else {
            if present {
                self.0.insert(key.clone(), [value].into());
            }
            return;
        };
        if present {
            values.insert(value);
        } else if values.remove(&value) && values.is_empty() {
            self.0.remove(key);
        }
    }

    pub fn get<Q: Ord + ?Sized>(
        &self,
        key: &Q,
    ) -> impl ExactSizeIterator<Item = &V> + use<'_, K, V, Q>
    where
        K: Borrow<Q>,
    {
        self.0.get(key).map(BTreeSet::iter).unwrap_or_default()
    }

    pub fn contains<Q: Ord + ?Sized>(&self, key: &Q) -> bool
    where
        K: Borrow<Q>,
    {
        self.0.contains_key(key)
    }

    pub fn remove(&mut self, key: &K) -> BTreeSet<V> {
        self.0.remove(key).unwrap_or_default()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}
