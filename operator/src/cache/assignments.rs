//! Every address in use, and the indexes that are derived from them.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, VipAssignment, VipAssignmentSpec};

use super::index::Index;
use super::space::Space;

pub struct Entry {
    /// The spec as this replica intends it: what is stored, with the changes that it is about to write.
    pub spec: VipAssignmentSpec,
    pub stored: Option<VipAssignment>,
    /// The node that the address last moved from, and when this replica saw that.
    pub last_move: Option<(String, Time)>,
}

/// How many addresses a node has.
#[derive(Default)]
pub struct Load {
    /// The addresses that it is planned to hold.
    pub held: isize,
    /// Those, and the ones that it stands by for.
    planned: isize,
    /// Those that its kernel has or may take over. With BGP, only the holder's kernel has an address.
    pub may_hold: isize,
    pub by_pool: BTreeMap<String, isize>,
    /// For each other node, how many of this one's addresses have it as their first standby.
    pub by_first_standby: BTreeMap<String, isize>,
}

#[derive(Default)]
pub struct AssignmentCache {
    entries: BTreeMap<Address, Entry>,
    pub taken: Space,
    /// The addresses that have no holder.
    pub unplaced: BTreeSet<Address>,
    /// The addresses with which pods leave.
    pub selecting: BTreeSet<Address>,
    pub by_service: Index<String, Address>,
    pub by_node: Index<String, Address>,
    pub by_pool: Index<String, Address>,
    /// The holders of assignments that were deleted in use, while this replica could not put them back.
    pub lost: BTreeMap<Address, String>,
    /// The addresses after which someone has named an assignment that is for another address.
    pub misnamed: BTreeSet<Address>,
    loads: BTreeMap<String, Load>,
}

impl AssignmentCache {
    pub fn get(&self, address: Address) -> Option<&Entry> {
        self.entries.get(&address)
    }

    /// The spec as this replica intends it.
    pub fn spec(&self, address: Address) -> Option<&VipAssignmentSpec> {
        Some(&self.get(address)?.spec)
    }

    /// The assignment as the API server has it.
    pub fn stored(&self, address: Address) -> Option<&VipAssignment> {
        self.get(address)?.stored.as_ref()
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub fn load(&self, node: &str) -> &Load {
        static NONE: Load =
            Load { held: 0, planned: 0, may_hold: 0, by_pool: BTreeMap::new(), by_first_standby: BTreeMap::new() };
        self.loads.get(node).unwrap_or(&NONE)
    }

    /// Records the spec that this replica intends, so that later decisions count on it before it is written.
    pub fn intend(&mut self, spec: VipAssignmentSpec) {
        if self.spec(spec.address) == Some(&spec) {
            return;
        }
        let old = self.remove(spec.address);
        self.index(&spec, true);
        let entry = match old {
            Some(old) => Entry { spec, ..old },
            None => Entry { spec, stored: None, last_move: None },
        };
        self.entries.insert(entry.spec.address, entry);
    }

    /// Records what the API server has for an address whose spec has been given to [`Self::intend`].
    pub fn store(&mut self, address: Address, stored: Option<VipAssignment>, now: Time) {
        let Some(entry) = self.entries.get_mut(&address) else { return };
        if let (Some(old), Some(new)) = (&entry.stored, &stored)
            && let Some(from) = old.spec.holder.as_ref().filter(|from| !new.spec.is_holder(from))
        {
            entry.last_move = Some((from.clone(), now));
        }
        entry.stored = stored;
    }

    pub fn remove(&mut self, address: Address) -> Option<Entry> {
        let entry = self.entries.remove(&address)?;
        self.index(&entry.spec, false);
        Some(entry)
    }

    fn index(&mut self, spec: &VipAssignmentSpec, present: bool) {
        let address = spec.address;
        if present {
            self.taken.insert(address);
        } else {
            self.taken.remove(address);
        }
        self.by_pool.set(&spec.pool, address, present);
        for node in spec.named() {
            self.by_node.set(node, address, present);
        }
        if spec.freed {
            return;
        }
        if spec.settings.egress.is_some() && present {
            self.selecting.insert(address);
        } else {
            self.selecting.remove(&address);
        }
        if spec.holder.is_none() && present {
            self.unplaced.insert(address);
        } else {
            self.unplaced.remove(&address);
        }
        if spec.purpose.properties().owned_by_services {
            for owner in &spec.owners {
                self.by_service.set(owner, address, present);
            }
        }
        self.count(spec, if present { 1 } else { -1 });
    }

    fn count(&mut self, spec: &VipAssignmentSpec, step: isize) {
        // An address that is about to move counts where it is going, so that many moves spread out.
        let holder = spec.successor.as_ref().or(spec.holder.as_ref());
        let newcomer = spec.successor.iter().filter(|node| spec.planned().all(|planned| planned != *node));
        for node in spec.planned().chain(newcomer) {
            let load = self.loads.entry(node.clone()).or_default();
            load.planned += step;
            if Some(node) == holder || spec.settings.announce().is_layer2() {
                load.may_hold += step;
            }
            if Some(node) == holder {
                load.held += step;
                *load.by_pool.entry(spec.pool.clone()).or_default() += step;
                if let Some(standby) = spec.standbys.first() {
                    *load.by_first_standby.entry(standby.clone()).or_default() += step;
                }
            }
            if load.planned == 0 {
                self.loads.remove(node);
            }
        }
    }

    /// The addresses that must be on one node because Services have several of them. `address` is among them.
    pub fn group(&self, address: Address) -> BTreeSet<Address> {
        let mut group = BTreeSet::from([address]);
        let mut unvisited = vec![address];
        while let Some(next) = unvisited.pop() {
            let Some(spec) = self.spec(next).filter(|spec| spec.purpose.properties().owned_by_services) else { break };
            for &other in spec.owners.iter().flat_map(|owner| self.by_service.get(owner)) {
                if group.insert(other) {
                    unvisited.push(other);
                }
            }
        }
        group
    }
}
