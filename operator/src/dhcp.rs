//! The first DHCP leases that this replica has asked agents for.

use std::collections::BTreeMap;
use std::time::Duration;

use holdfast_cluster::selector::Matcher;
use holdfast_cluster::time::Time;
use holdfast_cluster::view::Service;
use holdfast_crds::dhcp::{DhcpClient, LeaseAnswer, LeaseRequest};
use holdfast_crds::report::DEFAULT_ROUTE;
use holdfast_crds::{Address, Family, Problem, Reason, VipPoolSpec, names};

use crate::cache::link::{self, LinkChoice};
use crate::cache::nodes::{Liveness, NodeCache, NodeInfo};
use crate::cache::{Cache, request};

/// How long the first node is given. Each later one gets twice as long as the one before it.
pub const FIRST_TRY: Duration = Duration::from_secs(10);
const LONGEST_TRY: Duration = Duration::from_secs(160);

/// A lease that has no assignment yet.
#[derive(Debug)]
pub struct NewLease {
    pub pool: String,
    pub client: DhcpClient,
    pub family: Family,
    /// The address, once an agent has one that can be used.
    pub address: Option<Address>,
    /// The Service has it already, so no agent has to be asked.
    pub is_held: bool,
}

pub struct Asked {
    pub node: String,
    pub request: LeaseRequest,
    /// When to ask another node, if this has not led to an address.
    pub ends: Time,
    /// How many nodes were asked before.
    tries: u32,
    /// Why the last of them had none.
    last_error: Option<String>,
}

impl Asked {
    pub fn answer<'a>(&self, nodes: &'a NodeCache) -> Option<&'a LeaseAnswer> {
        nodes
            .get(&self.node)?
            .report
            .as_ref()?
            .leases
            .iter()
            .find(|answer| answer.serial == self.request.serial)
    }

    pub fn error(&self, nodes: &NodeCache) -> Option<String> {
        self.answer(nodes)
            .and_then(|answer| answer.error.clone())
            .or_else(|| self.last_error.clone())
    }
}

/// The requests, by the Service's `namespace/name` and the family.
#[derive(Default)]
pub struct DhcpRequests(BTreeMap<(String, Family), Asked>);

impl DhcpRequests {
    pub fn get(&self, service: &str, family: Family) -> Option<&Asked> {
        self.0.get(&(service.into(), family))
    }

    /// Each request with its Service.
    pub fn all(&self) -> impl Iterator<Item = (&String, &Asked)> {
        self.0.iter().map(|((service, _), asked)| (service, asked))
    }

    pub fn withdraw(&mut self, service: &str, family: Family) -> Option<Asked> {
        self.0.remove(&(service.into(), family))
    }

    /// Asks the next able node for the lease, in place of the node that was asked last.
    pub fn ask(
        &mut self,
        cache: &Cache,
        service: &Service,
        lease: &NewLease,
        serial: i64,
        now: Time,
    ) -> Result<&Asked, Problem> {
        let key = service.key();
        let family = lease.family;
        let old = self.withdraw(&key, family);
        let tries = old.as_ref().map_or(0, |old| old.tries + 1);
        let last_error = old.map(|old| {
            let silent = || {
                format!(
                    "the agent on {} has no usable {family} lease: check that it runs this release",
                    old.node
                )
            };
            old.error(&cache.nodes).unwrap_or_else(silent)
        });
        let pool = cache
            .pools
            .get(&lease.pool)
            .ok_or_else(|| Reason::NoPool.because("its pool has been deleted"))?
            .spec();
        let request = lease_request(pool, service, lease, serial);
        let nodes = able_nodes(cache, pool, &request);
        let Some(place) = (names::stable_hash(&key) as usize)
            .wrapping_add(tries as usize)
            .checked_rem(nodes.len())
        else {
            return Err(Reason::NoEligibleNode.because(format!(
"no node of pool {} has an agent and the link {} for {family}, on which to ask for a lease: set the pool's interface",
lease.pool, request.interface
)));
        };
        let ends = now + LONGEST_TRY.min(FIRST_TRY * (1 << tries.min(8)));
        Ok(self.0.entry((key, family)).or_insert(Asked {
            node: nodes[place].into(),
            request,
            ends,
            tries,
            last_error,
        }))
    }
}

fn lease_request(
    pool: &VipPoolSpec,
    service: &Service,
    lease: &NewLease,
    serial: i64,
) -> LeaseRequest {
    let LinkChoice { interface, vlan } = LinkChoice::of_pool(&pool.interface, &pool.vlan);
    let interface = interface.or_else(|| link::named_by(&[service], pool));
    let mut earlier =
        request::last_addresses(service).into_iter().chain(request::kube_vips_lease(service));
    LeaseRequest {
        serial,
        client: lease.client.clone(),
        family: lease.family,
        interface: interface.unwrap_or(DEFAULT_ROUTE.into()),
        vlan,
        preferred: earlier.find(|address| address.family() == lease.family),
    }
}

fn able_nodes<'a>(cache: &'a Cache, pool: &VipPoolSpec, request: &LeaseRequest) -> Vec<&'a str> {
    let selector = Matcher::with_any(pool.node_selector.as_ref(), &pool.node_selectors);
    let any_address = Address::from_number(request.family, 0);
    let is_able = |info: &NodeInfo| {
        let link = info.report.as_ref().and_then(|report| {
            link::needed(
                &report.links,
                any_address,
                Some(&request.interface),
                request.vlan.as_ref(),
            )
        });
        info.liveness == Liveness::Alive
            && selector.matches(info.labels())
            && link.is_some_and(|link| link.carrier)
    };
    cache.nodes.registered().filter(|(_, info)| is_able(info)).map(|(name, _)| name).collect()
}
