//! The spec that this replica intends for each address in use, with indexes.
//!
//! A plan is the stored spec together with the changes that are about to be written. Decisions
//! count on plans, so that two Services get different addresses before either assignment exists.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::time::Time;
use holdfast_crds::{Address, VipAssignmentSpec};

use crate::cache::index::Index;
use crate::cache::space::Space;

/// How many addresses a node has.
#[derive(Default)]
pub struct Load {
    /// The addresses that it is planned to hold.
    pub held: isize,
    /// The addresses that the node is planned to hold or stands by for.
    planned: isize,
    /// The addresses that the node's kernel has or may take over. With BGP, only the holder's
    /// kernel has an address.
    pub may_hold: isize,
    pub by_pool: BTreeMap<String, isize>,
    /// For each other node, how many of this one's addresses have it as their first standby.
    pub by_first_standby: BTreeMap<String, isize>,
}

#[derive(Default)]
pub struct Plans {
    specs: BTreeMap<Address, VipAssignmentSpec>,
    pub taken: Space,
    /// The addresses that have no holder.
    pub unplaced: BTreeSet<Address>,
    /// The addresses with which pods leave.
    pub selecting: BTreeSet<Address>,
    /// The addresses that this replica has picked, and that have had no endpoint to lead to yet. No
    /// client has used such an address, so a better one may replace it.
    pub unused: BTreeSet<Address>,
    pub by_service: Index<String, Address>,
    pub by_node: Index<String, Address>,
    pub by_pool: Index<String, Address>,
    /// The holders of assignments that were deleted in use, while this replica could not put them
    /// back.
    pub lost: BTreeMap<Address, String>,
    /// The node that each address last moved from, and when this replica saw that.
    last_moves: BTreeMap<Address, (String, Time)>,
    /// The owners in each write that is on its way, which tell its echo on the watch from someone
    /// else's edit.
    owners_sent: BTreeMap<Address, Vec<String>>,
    loads: BTreeMap<String, Load>,
}

impl Plans {
    pub fn get(&self, address: Address) -> Option<&VipAssignmentSpec> {
        self.specs.get(&address)
    }

    pub fn all(&self) -> impl Iterator<Item = &VipAssignmentSpec> {
        self.specs.values()
    }

    /// The plans that name the node, in any role.
    pub fn naming(&self, node: &str) -> impl Iterator<Item = &VipAssignmentSpec> {
        self.by_node.get(node).filter_map(|address| self.get(*address))
    }

    pub fn last_move(&self, address: Address) -> Option<&(String, Time)> {
        self.last_moves.get(&address)
    }

    pub fn load(&self, node: &str) -> &Load {
        static NONE: Load = Load {
            held: 0,
            planned: 0,
            may_hold: 0,
            by_pool: BTreeMap::new(),
            by_first_standby: BTreeMap::new(),
        };
        self.loads.get(node).unwrap_or(&NONE)
    }

    /// Records the spec that this replica intends, so that later decisions count on it before it is
    /// written.
    pub fn intend(&mut self, spec: VipAssignmentSpec) {
        if self.get(spec.address) == Some(&spec) {
            return;
        }
        if let Some(old) = self.specs.remove(&spec.address) {
            self.index(&old, false);
        }
        self.index(&spec, true);
        self.specs.insert(spec.address, spec);
    }

    /// Takes a new version of the stored spec. A leader keeps the owners that it has decided on and
    /// not written yet, unless someone else has edited the owners.
    pub fn follow(
        &mut self,
        old: Option<&VipAssignmentSpec>,
        new: &VipAssignmentSpec,
        leading: bool,
        now: Time,
    ) {
        let mut spec = new.clone();
        let address = spec.address;
        let owners_are_ours = old.is_some_and(|old| old.owners == new.owners)
            || self.owners_sent.get(&address) == Some(&new.owners);
        if leading && owners_are_ours && !spec.freed {
            spec.owners =
                self.get(address).map(|intended| intended.owners.clone()).unwrap_or_default();
        }
        if let Some(from) = old.and_then(|old| old.holder.as_ref())
            && !new.is_holder(from)
        {
            self.last_moves.insert(address, (from.clone(), now));
        }
        self.lost.remove(&address);
        self.intend(spec);
    }

    pub fn begin_write(&mut self, address: Address) {
        self.owners_sent
            .extend(self.specs.get(&address).map(|spec| (address, spec.owners.clone())));
    }

    pub fn end_write(&mut self, address: Address) {
        self.owners_sent.remove(&address);
    }

    pub fn remove(&mut self, address: Address) -> Option<VipAssignmentSpec> {
        self.last_moves.remove(&address);
        self.unused.remove(&address);
        self.owners_sent.remove(&address);
        let spec = self.specs.remove(&address)?;
        self.index(&spec, false);
        Some(spec)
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
        if spec.freed || spec.purpose.properties().is_borrowed {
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
        let newcomer =
            spec.successor.iter().filter(|node| spec.planned().all(|planned| planned != *node));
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

    /// The addresses that must be on one node because Services have several of them. `address` is
    /// among them.
    pub fn group(&self, address: Address) -> BTreeSet<Address> {
        let mut group = BTreeSet::from([address]);
        let mut unvisited = vec![address];
        while let Some(next) = unvisited.pop() {
            let Some(spec) =
                self.get(next).filter(|spec| spec.purpose.properties().owned_by_services)
            else {
                break;
            };
            for &other in spec.owners.iter().flat_map(|owner| self.by_service.get(owner)) {
                if group.insert(other) {
                    unvisited.push(other);
                }
            }
        }
        group
    }
}
