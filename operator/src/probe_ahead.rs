//! The next free addresses of pools, which nodes probe for before a Service needs them.

use std::collections::BTreeMap;

use holdfast_cluster::time::Time;
use holdfast_crds::pool::Mode;
use holdfast_crds::report::{MOST_SPARES, Spare};
use holdfast_crds::{Family, Purpose, VipAssignmentSpec};

use crate::cache::pools::Pool;
use crate::cache::put;
use crate::ipam::{self, Facts};
use crate::node_health::NodeHealth;
use crate::schedule::Constraints;
use crate::settings;

/// Addresses, each with the node that probes for it.
type Probes = Vec<(String, Spare)>;

/// The probes, by the names of their pools.
#[derive(Default)]
pub struct ProbeAhead(BTreeMap<String, Probes>);

impl ProbeAhead {
    pub fn pools(&self) -> impl Iterator<Item = &String> {
        self.0.keys()
    }

    pub fn of_node(&self, node: &str) -> impl Iterator<Item = &Spare> {
        self.0.values().flatten().filter(move |(prober, _)| prober == node).map(|(_, spare)| spare)
    }

    /// Replaces a pool's probes. Returns the nodes that must be told.
    pub fn set(&mut self, pool: &str, new: Probes) -> Vec<String> {
        let old = put(&mut self.0, pool.into(), (!new.is_empty()).then(|| new.clone()))
            .unwrap_or_default();
        if old == new {
            Vec::new()
        } else {
            old.into_iter().chain(new).map(|(node, _)| node).collect()
        }
    }
}

fn probes_ahead(pool: &Pool) -> bool {
    let spec = pool.spec();
    spec.probe_ahead == Some(true)
        && spec.mode.unwrap_or_default() == Mode::Layer2
        && spec.auto_assign != Some(false)
        && spec.vlan.is_none()
        && !spec.addresses.is_empty()
        && !pool.frozen
}

/// Chooses the pool's next free addresses, each with the node that would get it. If another node
/// does, that one probes when the time comes.
pub fn choose(facts: Facts, health: &NodeHealth, name: &str, now: Time) -> Probes {
    let pools = &facts.cache.pools;
    let mut first_pools =
        pools.all.iter().filter(|pool| probes_ahead(pool)).take(MOST_SPARES / Family::ALL.len());
    let pool = first_pools.find(|pool| pool.name() == name);
    let probe = |family| {
        // Only a ping finds a host behind a router, so such an address is left to its first claim.
        let address = ipam::first_free(facts, pool?, family)
            .filter(|address| pools.topology.subnets.contains(*address))?;
        let mut spec = VipAssignmentSpec::unplaced(address, name, Purpose::Service);
        settings::refresh(facts, &mut spec);
        let node = Constraints::of(facts.cache, facts.plans, health, &spec, now)?
            .best_holder()?
            .to_owned();
        Some((node, Spare { address, interface: spec.settings.interface }))
    };
    Family::ALL.into_iter().filter_map(probe).collect()
}
