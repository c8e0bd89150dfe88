//! Services on an address that the cluster needs for itself: the control plane's, or the only
//! node's own.

use std::collections::BTreeSet;

use holdfast_cluster::view::Service;
use holdfast_crds::{Address, Port, Problem, Protocol, Reason};

use crate::cache::Cache;
use crate::cache::index::Index;
use crate::cache::pools::Pool;
use crate::plans::Plans;

/// The ports of sshd, etcd and kubelet, and RKE2's supervisor, which are kept free even while
/// nothing listens.
const NODE_PORTS: [u16; 5] = [22, 2379, 2380, 10250, 9345];

/// The Services that have been let onto a control-plane address. These Services are not among its
/// owners.
#[derive(Default)]
pub struct SharedAddresses(Index<Address, String>);

impl SharedAddresses {
    pub fn services_on(&self, address: Address) -> impl Iterator<Item = &String> {
        self.0.get(&address)
    }

    pub fn services(&self) -> impl Iterator<Item = &String> {
        self.0.keys().flat_map(|address| self.0.get(address))
    }

    /// Lets the Service onto exactly these addresses. Returns the addresses that it shared before
    /// or shares now.
    pub fn set(&mut self, key: &str, addresses: &[Address]) -> Vec<Address> {
        let mut affected: Vec<_> = self.0.keys().chain(addresses).copied().collect();
        affected.retain(|address| {
            addresses.contains(address) || self.services_on(*address).any(|other| other == key)
        });
        for address in &affected {
            self.0.set(address, key.into(), addresses.contains(address));
        }
        affected
    }

    /// The Services that share the control plane's address. Of two with one port, the one that has
    /// the address wins, and then the older.
    pub fn admitted<'a>(
        &self,
        cache: &'a Cache,
        plans: &Plans,
        address: Address,
    ) -> Vec<&'a Service> {
        let Some(pool) = host_pool(cache, plans, address) else { return Vec::new() };
        let keys: BTreeSet<_> =
            self.services_on(address).chain(cache.services.by_published.get(&address)).collect();
        let mut candidates: Vec<_> =
            keys.into_iter().filter_map(|key| cache.our_service(key)).collect();
        candidates.sort_by_key(|service| {
            (!service.publishes(address), &service.metadata.creation_timestamp)
        });
        let mut admitted = Vec::new();
        for service in candidates {
            if suits_control_plane(cache, plans, pool, service, address).is_ok()
                && clash(&admitted, service).is_none()
            {
                admitted.push(service);
            }
        }
        admitted
    }

    pub fn may_join(
        &self,
        cache: &Cache,
        plans: &Plans,
        pool: &Pool,
        service: &Service,
        address: Address,
    ) -> Result<(), Problem> {
        suits_control_plane(cache, plans, pool, service, address)?;
        let mut others = self.admitted(cache, plans, address);
        others.retain(|other| other.key() != service.key());
        match clash(&others, service) {
            Some((other, port)) => Err(Reason::PortClash.because(format!(
                "port {port} of {address} belongs to Service {}: change the port",
                other.key()
            ))),
            None => Ok(()),
        }
    }
}

/// The pool whose control plane has the address, and shares it.
pub fn host_pool<'a>(cache: &'a Cache, plans: &Plans, address: Address) -> Option<&'a Pool> {
    let spec = plans
        .get(address)
        .filter(|spec| spec.purpose.properties().on_control_plane_nodes && !spec.freed)?;
    let pool = cache.pools.get(&spec.pool)?;
    (pool.spec().control_plane.as_ref()?.share_with_services == Some(true)).then_some(pool)
}

fn tcp_port_among(service: &Service, ports: impl IntoIterator<Item = u16>) -> Option<Port> {
    ports
        .into_iter()
        .map(|port| Port { port, protocol: Protocol::Tcp })
        .find(|port| service.ports().any(|own| own == *port))
}

/// kube-proxy would take such a port away from the node, and with it the cluster.
pub fn check_node_ports(cache: &Cache, service: &Service, address: Address) -> Result<(), Problem> {
    let api = cache.api_servers.iter().map(|server| server.port());
    let reports = cache.nodes.registered().filter_map(|(_, info)| info.report.as_ref());
    let listened_on = reports
        .flat_map(|report| &report.listeners)
        .filter(|listener| listener.address.is_none_or(|only| only == address))
        .find_map(|listener| service.ports().find(|port| *port == listener.port));
    match tcp_port_among(service, api.chain(NODE_PORTS)).or(listened_on) {
        Some(port) => Err(Reason::PortClash
            .because(format!("port {port} of {address} is the node's own: change the port"))),
        None => Ok(()),
    }
}

/// The rules for one Service alone.
fn suits_control_plane(
    cache: &Cache,
    plans: &Plans,
    pool: &Pool,
    service: &Service,
    address: Address,
) -> Result<(), Problem> {
    if !cache.admits(pool, service) {
        let cause = format!("pool {} does not admit this Service", pool.name());
        return Err(Reason::NotAdmitted
            .because(format!("{cause}: see its namespaceSelector and serviceSelector")));
    }
    if let Some((node, _)) =
        cache.nodes.registered().find(|(_, info)| info.report.iter().any(|report| report.ipvs))
    {
        return Err(Reason::Unsupported.because(format!(
            "kube-proxy on {node} is in IPVS mode, where a node takes every Service's address for its own, and would lose the API at {address}: use another mode, or ask for another address"
        )));
    }
    let api = plans.get(address).and_then(|spec| spec.settings.api.as_ref());
    let listed = pool
        .spec()
        .control_plane
        .iter()
        .flat_map(|front| front.extra_ports.iter().chain(&front.port));
    let ports = api
        .into_iter()
        .flat_map(|api| [api.port, api.server_port])
        .chain(listed.map(|port| *port as u16));
    match tcp_port_among(service, ports) {
        Some(port) => Err(Reason::PortClash.because(format!(
            "port {port} of {address} belongs to the control plane: change the port"
        ))),
        None => Ok(()),
    }
}

fn clash<'a>(others: &[&'a Service], service: &Service) -> Option<(&'a Service, Port)> {
    others.iter().find_map(|other| {
        Some((*other, service.ports().find(|port| other.ports().any(|own| own == *port))?))
    })
}
