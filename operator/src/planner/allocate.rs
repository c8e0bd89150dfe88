//! Choosing a Service's addresses. It reads the planner and changes nothing.

use holdfast_cluster::view::{Labels, Service};
use holdfast_crds::assignment::MOST_OWNERS;
use holdfast_crds::pool::Order;
use holdfast_crds::{Address, Family, Problem, Purpose, Reason, VipAssignmentSpec};

use super::pools::Pool;
use super::{Planner, request};

/// What a Service should have, and why that is not what it asked for.
pub struct Allocation {
    pub addresses: Vec<Address>,
    pub problem: Option<Problem>,
}

impl Planner {
    pub(super) fn allocate(&self, key: &str, service: &Service) -> Allocation {
        let is_foreign = |address: Address| self.pools.listing(address).is_none() && self.book.get(address).is_none();
        let untouched = self.book.by_service.get(key).len() == 0 && service.published().map(Address).all(is_foreign);
        if let Some(address) = service.published().next().filter(|_| untouched) {
            let cure = "add the address to a pool, or stop that load balancer and clear the Service's status";
            let problem = Reason::OtherController
                .because(format!("another load balancer has given it {address}, which is in no pool: {cure}"));
            return Allocation { addresses: Vec::new(), problem: Some(problem) };
        }
        let families = request::families(service);
        let requested = request::addresses(service);
        let (mut addresses, mut kept, mut problems) = (Vec::new(), Vec::new(), Vec::new());
        for &family in families {
            let wanted = requested.iter().flatten().copied().find(|address| address.family() == family);
            let mut owned: Vec<_> =
                self.book.by_service.get(key).copied().filter(|address| address.family() == family).collect();
            owned.retain(|address| match self.may_share(key, service, *address) {
                Ok(()) => true,
                // An edit of another Service must not cost this one its address.
                Err(problem) if problem.reason == Reason::PortClash => {
                    problems.push((problem, true));
                    true
                }
                Err(_) => false,
            });
            // Two leaders may each have given it one. The one that its users know stays.
            owned.sort_by_key(|address| (Some(*address) != wanted, !service.published().any(|ip| ip == address.0)));
            kept.extend(owned.first());
            match requested.clone().and_then(|_| self.choose(key, service, family, wanted, owned.first().copied())) {
                Ok(address) => addresses.push(address),
                // A request that cannot be met takes nothing away.
                Err(problem) => {
                    addresses.extend(owned.first());
                    problems.push((problem, wanted.is_some() || !owned.is_empty()));
                }
            }
        }
        let optional = service.spec.ip_family_policy.as_deref() == Some("PreferDualStack") && !addresses.is_empty();
        if addresses.len() < families.len() && !optional {
            addresses.retain(|address| kept.contains(address) || service.published().any(|ip| ip == address.0));
        }
        let lacks_family = |problem: &Problem| matches!(problem.reason, Reason::NoPool | Reason::NotAdmitted);
        let problem = problems.into_iter().find(|(problem, asked)| *asked || !optional || !lacks_family(problem));
        Allocation { addresses, problem: problem.map(|pair| pair.0) }
    }

    fn choose(
        &self,
        key: &str,
        service: &Service,
        family: Family,
        wanted: Option<Address>,
        owned: Option<Address>,
    ) -> Result<Address, Problem> {
        let pool = request::pool(service);
        let in_pool = |address: Address| {
            let given = |spec: &VipAssignmentSpec| pool == Some(&spec.pool) || pool == spec.requested_pool.as_deref();
            pool.is_none()
                || self.book.get(address).is_some_and(|entry| given(&entry.spec))
                || pool == self.pools.listing(address).map(Pool::name)
        };
        if let Some(address) = wanted {
            return if owned == wanted { Ok(address) } else { self.may_take(key, service, address).map(|()| address) };
        }
        let partner = self.partner(key, service, family);
        if let Some(owned) = owned.filter(|address| in_pool(*address)) {
            return Ok(owned);
        }
        if let Some(address) =
            service.published().map(Address).find(|address| address.family() == family && owned.is_none())
        {
            match self.may_take(key, service, address) {
                Ok(()) => return Ok(address),
                // Waiting is better than renumbering.
                Err(problem)
                    if matches!(
                        problem.reason,
                        Reason::OutsidePools | Reason::AddressReserved | Reason::NotOnAnyLink | Reason::InvalidSelector
                    ) =>
                {
                    return Err(problem);
                }
                _ => {}
            }
        }
        match partner.filter(|address| in_pool(*address)) {
            Some(address) => self.may_take(key, service, address).map(|()| address),
            None => self.pick(service, family),
        }
    }

    /// The address of a Service with the same sharing key.
    fn partner(&self, key: &str, service: &Service, family: Family) -> Option<Address> {
        let partners = self.services.by_sharing_key.get(request::sharing_key(service)?).filter(|other| *other != key);
        let addresses =
            partners.flat_map(|other| self.book.by_service.get(other)).filter(|address| address.family() == family);
        let verdicts = addresses.filter_map(|address| match self.may_take(key, service, *address) {
            Ok(()) => Some((false, *address)),
            Err(problem) => (problem.reason == Reason::PortClash).then_some((true, *address)),
        });
        verdicts.min().map(|pair| pair.1)
    }

    pub(super) fn namespace_labels(&self, service: &Service) -> Labels {
        let name = &service.metadata.namespace;
        self.namespaces
            .get(name)
            .cloned()
            .unwrap_or_else(|| [("kubernetes.io/metadata.name".into(), name.clone())].into())
    }

    fn check_admission(&self, pool: &Pool, service: &Service) -> Result<(), Problem> {
        let name = pool.name();
        if pool.frozen {
            Err(Reason::InvalidSelector
                .because(format!("pool {name} has a setting that is not valid: see its Ready condition")))
        } else if !pool.admits(&self.namespace_labels(service), &service.metadata.labels) {
            Err(Reason::NotAdmitted.because(format!(
                "pool {name} does not admit this Service: see its namespaceSelector and serviceSelector"
            )))
        } else {
            Ok(())
        }
    }

    /// Whether a Service may have an address that it names, in a request or in its status.
    fn may_take(&self, key: &str, service: &Service, address: Address) -> Result<(), Problem> {
        let refuse = |reason: Reason, cause: &str| Err(reason.because(format!("{address} {cause}")));
        let entry = self.book.get(address);
        if self.pools.fixed.contains_key(&address) || entry.is_some_and(|entry| entry.spec.purpose != Purpose::Service)
        {
            return refuse(Reason::AddressTaken, "is a control-plane or egress address: ask for another");
        }
        let Some(pool) = self.pools.listing(address) else {
            return refuse(Reason::OutsidePools, "is in no pool: add it to a VipPool, or ask for another");
        };
        self.check_admission(pool, service)?;
        let publishes = service.published().any(|ip| ip == address.0);
        if let Some(other) = request::pool(service).filter(|other| *other != pool.name() && !publishes) {
            return refuse(
                Reason::InvalidRequest,
                &format!("is in pool {}, not in {other}: ask for one or the other", pool.name()),
            );
        }
        if entry.is_some_and(|entry| entry.spec.freed) {
            return refuse(
                Reason::AddressReserved,
                "was just freed, and is reserved until its nodes have let go: wait, for two minutes if one is down",
            );
        }
        if entry.is_none() && !pool.usable.contains(address) {
            return match pool.problems.iter().find(|problem| problem.reason == Reason::NotOnAnyLink) {
                Some(problem) if !self.pools.terrain.reaches(address) => Err(problem.clone()),
                _ => refuse(
                    Reason::AddressReserved,
                    "is a node's own address, a router, or a network, broadcast or special address: ask for another",
                ),
            };
        }
        // A Service that has it from another load balancer comes before one that only asks for it.
        if let (None, false, Some(other)) = (entry, publishes, self.services.by_published.get(&address).next()) {
            return refuse(Reason::AddressTaken, &format!("is in the status of Service {other}: ask for another"));
        }
        self.may_share(key, service, address)
    }

    /// Whether a Service gets on with those that had the address before it.
    fn may_share(&self, key: &str, service: &Service, address: Address) -> Result<(), Problem> {
        let Some(entry) = self.book.get(address) else { return Ok(()) };
        let owners = &entry.spec.owners;
        let place = owners.iter().position(|owner| owner == key);
        // An edit of the pool ends no sharing.
        let across = place.is_some()
            || self.pools.get(&entry.spec.pool).is_some_and(|pool| pool.spec().share_across_namespaces == Some(true));
        for owner in &owners[..place.unwrap_or(owners.len())] {
            let taken =
                |cure: &str| Err(Reason::AddressTaken.because(format!("{address} belongs to Service {owner}: {cure}")));
            let Some(other) = self.services.get(owner).filter(|other| self.classes.serve(other)) else {
                if place.is_some() { continue } else { return taken("wait until it is released, or ask for another") }
            };
            // An owner leaves only when it has itself stopped offering to share, so that keys can be renamed.
            if !request::agree_to_share(service, if place.is_some() { service } else { other }, address) {
                return taken("ask for another, or give both the same holdfast.dev/sharing-key");
            }
            if other.metadata.namespace != service.metadata.namespace && !across {
                return taken("ask for another, or set shareAcrossNamespaces on the pool");
            }
            if place.is_none() && owners.len() >= MOST_OWNERS {
                return taken(&format!("it is shared by {MOST_OWNERS} Services already, so use another sharing key"));
            }
            if let Some(port) = service.spec.ports.iter().find(|port| other.spec.ports.contains(port)) {
                return Err(Reason::PortClash.because(format!(
                    "port {port} of {address} belongs to Service {owner}: change the port, or the sharing key"
                )));
            }
        }
        Ok(())
    }

    fn pick(&self, service: &Service, family: Family) -> Result<Address, Problem> {
        let named = request::pool(service);
        let mut refusal = Reason::NoPool.because(match named {
            Some(name) if self.pools.get(name).is_none() => format!("there is no pool named {name:?}: create it, or correct the Service's annotation"),
            Some(name) => format!("pool {name} has no {family} address: add some, or change the Service's ipFamilies"),
            None => format!("no pool hands out {family} addresses unasked: apply a VipPool with some, or name a pool in holdfast.dev/pool"),
        });
        let offered = |pool: &&Pool| {
            pool.listed.has(family) && named.map_or(pool.spec().auto_assign != Some(false), |name| name == pool.name())
        };
        let mut full = Vec::new();
        for pool in self.pools.all.iter().filter(offered) {
            if let Err(problem) = self.check_admission(pool, service) {
                refusal = problem;
                continue;
            }
            let free = pool.usable.free(family, &self.book.taken, pool.spec().order == Some(Order::Descending));
            let mut requested = None;
            for address in
                free.filter(|address| !pool.skips(*address) && self.services.by_published.get(address).len() == 0)
            {
                // One that another Service asks for is the last resort.
                if self.services.by_requested.get(&address).len() == 0 {
                    return Ok(address);
                }
                requested.get_or_insert(address);
            }
            match (requested, pool.problems.iter().find(|problem| problem.reason == Reason::NotOnAnyLink)) {
                (Some(address), _) => return Ok(address),
                (None, Some(problem)) if !pool.usable.has(family) => {
                    refusal = problem.reason.because(format!("pool {}: {}", pool.name(), problem.message))
                }
                (None, _) => full.push(pool.name()),
            }
        }
        if full.is_empty() {
            return Err(refusal);
        }
        Err(Reason::PoolExhausted.because(format!(
            "pool {} has no free {family} address: add addresses, or delete a Service",
            full.join(", ")
        )))
    }
}
