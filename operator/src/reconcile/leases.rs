//! Asks agents for Services' first DHCP leases, in the status of their VipNodes.

use std::time::Duration;

use holdfast_cluster::selector::Matcher;
use holdfast_cluster::view::Service;
use holdfast_crds::dhcp::LeaseRequest;
use holdfast_crds::report::DEFAULT_ROUTE;
use holdfast_crds::{Address, Family, Link, Problem, Reason, names};

use super::context::Context;
use super::queue::{Key, Priority};
use crate::cache::leases::Asked;
use crate::cache::nodes::{Liveness, NodeInfo};
use crate::cache::{Cache, request};
use crate::ipam::lease::NewLease;

/// How long the first node is given. Each later one gets twice as long as the one before it.
const FIRST_TRY: Duration = Duration::from_secs(10);
const LONGEST_TRY: Duration = Duration::from_secs(160);

/// Makes sure that an agent is asked for each of the Service's `leases`, and for no other. Returns why none can be.
pub fn ask(cx: &mut Context, service: &Service, leases: &[&NewLease]) -> Option<Problem> {
    let (key, mut problem) = (service.key(), None);
    for family in Family::ALL {
        let Some(lease) = leases.iter().find(|lease| lease.family == family) else {
            withdraw(cx, &key, family);
            continue;
        };
        let old = cx.cache.leases.get(&(key.clone(), family));
        if let Some(old) = old.filter(|old| cx.now < old.ends || lease.address.is_some()) {
            if cx.now < old.ends {
                cx.queue.push_at(Key::Service(key.clone()), old.ends);
            }
            continue;
        }
        let tries = old.map_or(0, |old| old.tries + 1);
        let last_error = old.map(|old| {
            let silent =
                || format!("the agent on {} has no usable {family} lease: check that it runs this release", old.node);
            old.error(&cx.cache.nodes).unwrap_or_else(silent)
        });
        withdraw(cx, &key, family);
        let serial = cx.next_serial() as i64;
        let Some(request) = request(&cx.cache, service, lease, serial) else { continue };
        let nodes = able_nodes(&cx.cache, lease, &request);
        let Some(place) = (names::stable_hash(&key) as usize).wrapping_add(tries as usize).checked_rem(nodes.len())
        else {
            problem = Some(Reason::NoEligibleNode.because(format!(
                "no node of pool {} has an agent and the link {} for {family}, on which to ask for a lease: set the pool's interface",
                lease.pool, request.interface
            )));
            cx.queue_after(Key::Service(key.clone()), FIRST_TRY);
            continue;
        };
        let (node, ends) = (nodes[place].to_owned(), cx.now + LONGEST_TRY.min(FIRST_TRY * (1 << tries.min(8))));
        cx.queue.push(Key::Requests(node.clone()), Priority::Normal);
        cx.queue.push_at(Key::Service(key.clone()), ends);
        cx.cache.leases.insert((key.clone(), family), Asked { node, request, ends, tries, last_error });
    }
    problem
}

pub fn withdraw(cx: &mut Context, key: &str, family: Family) {
    if !cx.cache.leases.is_empty()
        && let Some(old) = cx.cache.leases.remove(&(key.into(), family))
    {
        cx.queue.push(Key::Requests(old.node), Priority::Normal);
    }
}

fn request(cache: &Cache, service: &Service, lease: &NewLease, serial: i64) -> Option<LeaseRequest> {
    let pool = cache.pools.get(&lease.pool)?.spec();
    let named = request::interface(service).map(|name| format!("{name:.127}"));
    let vlan = pool.vlan.clone().filter(|_| named.is_none());
    let interface = named.or(vlan.as_ref().map(|vlan| vlan.link_name())).or(pool.interface.clone());
    let mut earlier = request::last_addresses(service).into_iter().chain(request::kube_vips_lease(service));
    Some(LeaseRequest {
        serial,
        client: lease.client.clone(),
        family: lease.family,
        interface: interface.unwrap_or(DEFAULT_ROUTE.into()),
        vlan,
        preferred: earlier.find(|address| address.family() == lease.family),
    })
}

fn able_nodes<'a>(cache: &'a Cache, lease: &NewLease, request: &LeaseRequest) -> Vec<&'a str> {
    let Some(pool) = cache.pools.get(&lease.pool).map(|pool| pool.spec()) else { return Vec::new() };
    let selector = Matcher::with_any(pool.node_selector.as_ref(), &pool.node_selectors);
    let is_able = |info: &NodeInfo| {
        let links = info.report.iter().flat_map(|report| &report.links);
        let link = match &request.vlan {
            Some(vlan) => vlan.parent_among(links),
            None => Link::serving(links, Address::from_number(lease.family, 0), Some(&request.interface)),
        };
        info.liveness == Liveness::Alive && selector.matches(info.labels()) && link.is_some_and(|link| link.carrier)
    };
    cache.nodes.registered().filter(|(_, info)| is_able(info)).map(|(name, _)| name).collect()
}
