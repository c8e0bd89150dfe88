//! A queue in which tenants take turns, so that a long backlog delays only its own tenant.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// The tenant of work that belongs to no namespace.
pub const CLUSTER: &str = "";

/// The tenant of the Service with this `namespace/name`.
pub fn tenant_of(service: &str) -> &str {
    service.split_once('/').map_or(CLUSTER, |(namespace, _)| namespace)
}

/// Each tenant's items leave in their own order.
pub struct FairQueue<T> {
    /// A tenant whose last item has been removed keeps its turn until that comes.
    items: BTreeMap<String, BTreeSet<T>>,
    turns: VecDeque<String>,
    count: usize,
}

impl<T> Default for FairQueue<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), turns: VecDeque::new(), count: 0 }
    }
}

impl<T: Ord> FairQueue<T> {
    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn insert(&mut self, tenant: &str, item: T) {
        if !self.items.contains_key(tenant) {
            self.items.insert(tenant.into(), BTreeSet::new());
            self.turns.push_back(tenant.into());
        }
        let is_new = self.items.get_mut(tenant).is_some_and(|items| items.insert(item));
        self.count += usize::from(is_new);
    }

    pub fn remove(&mut self, tenant: &str, item: &T) {
        let was_there = self.items.get_mut(tenant).is_some_and(|items| items.remove(item));
        self.count -= usize::from(was_there);
    }

    pub fn pop(&mut self) -> Option<(String, T)> {
        self.pop_if(|_, _| true)
    }

    /// Takes the first item of the next tenant that `may_go` with it. A tenant that may not keeps
    /// its turn.
    pub fn pop_if(&mut self, may_go: impl Fn(&str, &T) -> bool) -> Option<(String, T)> {
        let mut place = 0;
        loop {
            let tenant = self.turns.get(place)?;
            let items = self.items.get_mut(tenant)?;
            if items.first().is_some_and(|first| !may_go(tenant, first)) {
                place += 1;
                continue;
            }
            let item = items.pop_first();
            let tenant = self.turns.remove(place)?;
            if items.is_empty() {
                self.items.remove(&tenant);
            } else {
                self.turns.push_back(tenant.clone());
            }
            if let Some(item) = item {
                self.count -= 1;
                return Some((tenant, item));
            }
        }
    }

    /// Makes room at the cost of the tenant that has the most items, by dropping its first.
    pub fn shed(&mut self) -> Option<T> {
        let item = self.items.values_mut().max_by_key(|items| items.len())?.pop_first()?;
        self.count -= 1;
        Some(item)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn queue(items: &[(&str, u8)]) -> FairQueue<u8> {
        let mut queue = FairQueue::default();
        for (tenant, item) in items {
            queue.insert(tenant, *item);
        }
        queue
    }

    fn drain(mut queue: FairQueue<u8>) -> Vec<u8> {
        let all = std::iter::from_fn(|| Some(queue.pop()?.1)).collect();
        assert!(queue.is_empty() && queue.items.is_empty());
        all
    }

    #[test]
    fn tenants_take_turns_in_the_order_of_their_arrival() {
        let queue = queue(&[("z", 3), ("z", 1), ("z", 2), ("z", 2), ("a", 9), ("a", 8), ("m", 5)]);
        assert_eq!(drain(queue), [1, 8, 5, 2, 9, 3]);
    }

    #[test]
    fn a_tenant_that_may_not_go_keeps_its_turn_and_holds_nobody_up() {
        let mut queue = queue(&[("a", 1), ("b", 2), ("c", 3), ("d", 4)]);
        queue.remove("b", &2);
        assert_eq!(queue.pop_if(|tenant, _| tenant != "a"), Some(("c".into(), 3)));
        assert_eq!(drain(queue), [1, 4]);
    }

    #[test]
    fn room_is_made_at_the_cost_of_the_longest_backlog() {
        let mut queue = queue(&[("a", 1), ("b", 2), ("b", 3), ("c", 4)]);
        assert_eq!(queue.shed(), Some(2));
        assert_eq!(drain(queue), [1, 3, 4]);
    }
}
