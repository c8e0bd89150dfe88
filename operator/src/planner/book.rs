//! Every address in use, and the indexes that are derived from them.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, Purpose, Reason, VipAssignment, VipAssignmentSpec};

use super::space::Space;

pub struct Entry {
    /// The plan as this replica means it: what is stored, with what it is about to write.
    pub spec: VipAssignmentSpec,
    pub stored: Option<VipAssignment>,
    pub notes: Notes,
}

/// What this replica remembers about an address. Losing it only costs time.
#[derive(Default)]
pub struct Notes {
    /// The version of the assignment that was current when its holder's Node was fenced.
    pub fenced: Option<String>,
    /// A move that is waiting to be begun or finished, and why.
    pub moving: Option<(String, Reason)>,
    /// Since when a stand-in with no witness has been uncontested.
    pub uncontested: Option<Time>,
    /// The generation of the last stand-in's report, and when that was first seen.
    pub stand_in_seen: Option<(i64, Time)>,
    /// Since when it has been on another node than its Service's other address.
    pub apart: Option<Time>,
    /// Since when its move has waited for addresses that go first.
    pub giving_way: Option<Time>,
    /// The node that it last moved from, and when.
    pub moved: Option<(String, Time)>,
    /// When a node last left the plan.
    pub left: Option<Time>,
    /// The holder's silence has been put in the status.
    pub silence_told: bool,
}

/// A map of sets that holds no empty set.
pub struct Index<K, V>(BTreeMap<K, BTreeSet<V>>);

impl<K, V> Default for Index<K, V> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<K: Ord + Clone, V: Ord> Index<K, V> {
    pub fn set(&mut self, key: &K, value: V, present: bool) {
        match self.0.get_mut(key) {
            Some(values) if present => drop(values.insert(value)),
            None if present => drop(self.0.insert(key.clone(), [value].into())),
            Some(values) if values.len() == 1 && values.contains(&value) => drop(self.0.remove(key)),
            Some(values) => drop(values.remove(&value)),
            None => {}
        }
    }

    pub fn get<Q: Ord + ?Sized>(&self, key: &Q) -> impl ExactSizeIterator<Item = &V> + use<'_, K, V, Q>
    where
        K: std::borrow::Borrow<Q>,
    {
        self.0.get(key).map(BTreeSet::iter).unwrap_or_default()
    }

    pub fn keys(&self) -> impl Iterator<Item = &K> {
        self.0.keys()
    }
}

#[derive(Default)]
pub struct Load {
    /// The addresses that the node is planned to hold.
    pub held: isize,
    /// Those and the ones that it stands by for.
    planned: isize,
    /// Those that its kernel has or may take over. With BGP, only the holder's has an address.
    pub may_hold: isize,
    pub by_pool: BTreeMap<String, isize>,
    /// How many of its addresses each node is the first standby of.
    pub by_heir: BTreeMap<String, isize>,
}

#[derive(Default)]
pub struct Book {
    entries: BTreeMap<Address, Entry>,
    pub taken: Space,
    /// Those with no holder.
    pub unplaced: BTreeSet<Address>,
    pub by_service: Index<String, Address>,
    pub by_node: Index<String, Address>,
    pub by_pool: Index<String, Address>,
    loads: BTreeMap<String, Load>,
}

impl Book {
    pub fn get(&self, address: Address) -> Option<&Entry> {
        self.entries.get(&address)
    }

    pub fn stored(&self, address: Address) -> Option<&VipAssignment> {
        self.get(address)?.stored.as_ref()
    }

    pub fn notes(&mut self, address: Address) -> Option<&mut Notes> {
        self.entries.get_mut(&address).map(|entry| &mut entry.notes)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn load(&self, node: &str) -> &Load {
        static NONE: Load =
            Load { held: 0, planned: 0, may_hold: 0, by_pool: BTreeMap::new(), by_heir: BTreeMap::new() };
        self.loads.get(node).unwrap_or(&NONE)
    }

    pub fn plan(&mut self, spec: VipAssignmentSpec) {
        if self.get(spec.address).is_some_and(|entry| entry.spec == spec) {
            return;
        }
        let (stored, notes) = self.remove(spec.address).map(|entry| (entry.stored, entry.notes)).unwrap_or_default();
        self.index(&spec, true);
        self.entries.insert(spec.address, Entry { spec, stored, notes });
    }

    pub fn store(&mut self, address: Address, stored: Option<VipAssignment>) {
        if let Some(entry) = self.entries.get_mut(&address) {
            entry.stored = stored;
        }
    }

    pub fn remove(&mut self, address: Address) -> Option<Entry> {
        let entry = self.entries.remove(&address)?;
        self.index(&entry.spec, false);
        Some(entry)
    }

    fn index(&mut self, spec: &VipAssignmentSpec, present: bool) {
        let (address, step) = (spec.address, if present { 1 } else { -1 });
        if present {
            self.taken.insert(address)
        } else {
            self.taken.remove(address)
        }
        self.by_pool.set(&spec.pool, address, present);
        spec.named().for_each(|node| self.by_node.set(node, address, present));
        if spec.freed {
            return;
        }
        if spec.holder.is_none() {
            if present {
                self.unplaced.insert(address)
            } else {
                self.unplaced.remove(&address)
            };
        }
        spec.owners
            .iter()
            .filter(|_| spec.purpose == Purpose::Service)
            .for_each(|owner| self.by_service.set(owner, address, present));
        // An address that is about to move counts where it is going, so that many moves spread out.
        let holder = spec.successor.as_ref().or(spec.holder.as_ref());
        for node in
            spec.planned().chain(spec.successor.iter().filter(|node| spec.planned().all(|planned| planned != *node)))
        {
            let load = self.loads.entry(node.clone()).or_default();
            load.planned += step;
            load.may_hold += if spec.settings.bgp.is_none() || Some(node) == holder { step } else { 0 };
            if Some(node) == holder {
                load.held += step;
                *load.by_pool.entry(spec.pool.clone()).or_default() += step;
                spec.standbys
                    .first()
                    .into_iter()
                    .for_each(|heir| *load.by_heir.entry(heir.clone()).or_default() += step);
            }
            if load.planned == 0 {
                self.loads.remove(node);
            }
        }
    }

    /// The addresses that must be on one node with this one, because Services have both. It is among them.
    pub fn group(&self, address: Address) -> BTreeSet<Address> {
        let (mut group, mut open) = (BTreeSet::from([address]), vec![address]);
        while let Some(entry) =
            open.pop().and_then(|address| self.get(address)).filter(|entry| entry.spec.purpose == Purpose::Service)
        {
            open.extend(
                entry
                    .spec
                    .owners
                    .iter()
                    .flat_map(|owner| self.by_service.get(owner))
                    .filter(|other| group.insert(**other)),
            );
        }
        group
    }
}
