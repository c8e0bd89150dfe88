//! Passes each change of the cache to the owners that follow it, and queues what it affects.

pub mod assignment;

use std::time::Duration;

use holdfast_cluster::view::Meta;
use holdfast_crds::names;

use super::context::{Context, POOL_STATUS};
use super::queue::{Key, Priority};
use crate::cache::intake::{Changed, ReportChange};
use crate::cache::nodes::AgentChange;
use crate::cache::{Cache, policies, request};

/// Many nodes' sessions come up together, and one status write covers them.
const PEER_STATUS: Duration = Duration::from_millis(200);
/// The pause between two moves of a rebalancing, and after a node has returned.
pub const REBALANCE_PAUSE: Duration = Duration::from_secs(3);

/// The work that looks at all nodes, and so is done once for many changes.
#[derive(Default)]
pub struct Outdated {
    /// Which addresses some node may be given has changed.
    pub nodes: bool,
    /// The addresses that the cluster uses may have changed.
    pub topology: bool,
}

pub fn queue(cache: &Cache, cx: &mut Context, changed: Changed) -> Outdated {
    let mut outdated = Outdated::default();
    match changed {
        Changed::Assignment { address, old } => {
            assignment::queue(cache, cx, address, old.as_deref())
        }
        Changed::MisnamedAssignmentDeleted | Changed::Namespaces | Changed::Policies => {
            cx.wake_waiting_services()
        }
        Changed::ServiceAdded(key) => {
            cx.queue.push(Key::Service(key.clone()), Priority::Low);
            wake_addresses_of(cx, &key);
        }
        Changed::ServiceEdited { key, published } => {
            cx.queue.push(Key::Service(key.clone()), Priority::Normal);
            cx.queue.push_all(Key::Address, &published, Priority::Normal);
            // The Services that share an address with this one may no longer be allowed to.
            for spec in cx.plans.by_service.get(&key).filter_map(|address| cx.plans.get(*address)) {
                cx.queue.push_all(Key::Service, &spec.owners, Priority::Normal);
            }
            cx.wake_waiting_services();
            wake_addresses_of(cx, &key);
        }
        Changed::ServiceStatus(key) => cx.queue.push(Key::Service(key), Priority::Normal),
        Changed::Endpoints { service } => {
            wake_addresses_of(cx, &service);
            cx.queue.push(Key::Service(service), Priority::Low);
        }
        Changed::Node { name, affects_scheduling } => {
            if affects_scheduling {
                outdated.nodes = true;
                wake_node(cache, cx, &name);
                for pool in &cache.pools.all {
                    cx.queue_after(Key::Pool(pool.name().into()), POOL_STATUS);
                }
                // A Service's condition says whether its holder has the exclusion label.
                let held = cx.plans.naming(&name).filter(|spec| spec.is_holder(&name));
                cx.queue.push_all(
                    Key::Service,
                    held.flat_map(|spec| spec.services()),
                    Priority::Low,
                );
            }
            cx.queue.push(Key::CiliumNode(name.clone()), Priority::Urgent);
            cx.queue.push(Key::Node(name), Priority::Normal);
        }
        Changed::Report(change) => outdated.nodes = report(cache, cx, change),
        Changed::Agent { node, change } => outdated.nodes = agent(cache, cx, &node, change),
        Changed::CiliumNode { name, old } => {
            let new = cache.nodes.get(&name).and_then(|info| info.cilium_node.as_ref());
            let is_repaired = |meta: &Meta| meta.annotations.contains_key(names::REPAIRED);
            if old.as_deref().map(is_repaired) != new.map(is_repaired) {
                cx.wake_followed_addresses(cache, &name);
                cx.queue.push(Key::Node(name.clone()), Priority::Normal);
            }
            cx.queue.push(Key::CiliumNode(name), Priority::Urgent);
        }
        Changed::Policy { name, addresses } => {
            cx.queue.push_all(Key::Policy, &policies::address_named(&name), Priority::Normal);
            for address in addresses {
                cx.queue.push(Key::Address(address), Priority::Normal);
                cx.queue.push_all(
                    Key::CiliumNode,
                    cx.plans.get(address).and_then(|spec| spec.holder.as_ref()),
                    Priority::Normal,
                );
            }
        }
        Changed::CiliumConfig => {
            cx.queue.push_all(Key::Address, cx.plans.all().map(|spec| &spec.address), Priority::Low)
        }
        Changed::Peer(name) => {
            outdated.topology = true;
            cx.queue.push(Key::Peer(name), Priority::Normal);
        }
        Changed::PoolStatus(name) => cx.queue_after(Key::Pool(name), POOL_STATUS),
        Changed::Pools { is_edited } => {
            pools(cache, cx);
            if is_edited {
                wake_users_of_pools(cache, cx);
            }
        }
        Changed::NetworkPolicies => {
            let replicating = cache.pools.all.iter().filter(|pool| pool.replicates());
            for pool in replicating {
                let of_pool = cx.plans.all().filter(|spec| spec.pool == pool.name());
                cx.queue.push_all(
                    Key::Address,
                    of_pool.map(|spec| &spec.address),
                    Priority::Normal,
                );
            }
        }
        Changed::ServiceCidrs => outdated.topology = true,
        Changed::ApiServers => outdated.nodes = true,
    }
    outdated
}

fn wake_addresses_of(cx: &mut Context, service: &str) {
    cx.queue.push_all(Key::Address, cx.plans.by_service.get(service), Priority::Normal);
}

/// Returns whether the report changes what its node can be given.
fn report(cache: &Cache, cx: &mut Context, change: ReportChange) -> bool {
    let asking = cx.dhcp.all().filter(|(_, asked)| asked.node == change.node);
    cx.queue.push_all(Key::Service, asking.map(|(service, _)| service), Priority::Normal);
    if change.affects_requests {
        cx.queue.push(Key::Requests(change.node.clone()), Priority::Low);
    }
    if change.affects_listeners {
        let on_nodes = cache.pools.topology.own.iter().filter_map(|address| cx.plans.get(*address));
        cx.queue.push_all(
            Key::Service,
            on_nodes.flat_map(|spec| spec.services()),
            Priority::Normal,
        );
        cx.wake_waiting_services();
    }
    cx.queue.push_all(Key::Node, &change.taken_from, Priority::Urgent);
    cx.queue.push_all(Key::Address, &change.egress_entries, Priority::Low);
    if change.affects_all_egress {
        cx.queue.push_all(Key::Address, &cx.plans.selecting, Priority::Low);
        cx.queue.push_all(Key::Address, cache.policies.by_address.keys(), Priority::Low);
    }
    agent(cache, cx, &change.node, change.agent)
}

/// Returns whether the news of its agent may change what some node can be given.
fn agent(cache: &Cache, cx: &mut Context, node: &str, change: AgentChange) -> bool {
    let affects_scheduling =
        (change.is_heard && cx.health.hear_from(node)) || change.affects_scheduling;
    if affects_scheduling {
        wake_node(cache, cx, node);
    }
    affects_scheduling || (change.is_heard && cx.health.verdicts.awaits_renewals())
}

/// Queues everything that names the node, after a change to what it may be given.
pub fn wake_node(cache: &Cache, cx: &mut Context, name: &str) {
    cx.queue.push_all(Key::Address, cx.plans.by_node.get(name), Priority::Normal);
    for peer in cache.peers.keys() {
        cx.queue_after(Key::Peer(peer.clone()), PEER_STATUS);
    }
    for pool in cx.probe_ahead.pools() {
        cx.queue.push_at(Key::Pool(pool.clone()), cx.now + POOL_STATUS);
    }
    cx.queue.push_all(Key::Service, cx.shared.services(), Priority::Low);
    cx.queue.push(Key::Node(name.into()), Priority::Normal);
    cx.queue_after(Key::Rebalance, REBALANCE_PAUSE);
}

fn pools(cache: &Cache, cx: &mut Context) {
    cx.histories.follow(&cache.pools, cx.now);
    for pool in &cache.pools.all {
        // Only the control plane's and egress addresses come before the allocations that wait.
        let has_fixed = pool.spec().control_plane.is_some() || !pool.spec().egress.is_empty();
        cx.queue.push(
            Key::Pool(pool.name().into()),
            if has_fixed { Priority::Urgent } else { Priority::Low },
        );
    }
    let deleted: Vec<_> =
        cx.probe_ahead.pools().filter(|name| cache.pools.get(name).is_none()).cloned().collect();
    for name in deleted {
        cx.queue.push_all(Key::Requests, &cx.probe_ahead.set(&name, Vec::new()), Priority::Low);
    }
    cx.wake_waiting_services();
}

fn wake_users_of_pools(cache: &Cache, cx: &mut Context) {
    cx.queue.push_all(Key::Requests, cache.nodes.all.keys(), Priority::Low);
    cx.queue.push_all(Key::Address, cx.plans.all().map(|spec| &spec.address), Priority::Low);
    cx.queue.push_all(Key::Service, cx.shared.services(), Priority::Normal);
    // A Service that does without something that it has asked for may be able to have it now.
    let may_gain = |key: &&String| {
        cache.services.get(key).is_some_and(|service| {
            service.spec.ip_families.len() > service.published().count()
                || service.asks_for_upnp()
                || !service.spec.external_ips.is_empty()
                || request::interface(service).is_some()
        })
    };
    cx.queue.push_all(Key::Service, cache.services.keys().filter(may_gain), Priority::Low);
    cx.queue_after(Key::Rebalance, REBALANCE_PAUSE);
}
