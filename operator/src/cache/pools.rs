//! Pools as checked values: what each can hand out, and what is wrong with it.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_cluster::change::Object;
use holdfast_cluster::view::Labels;
use holdfast_crds::address::{UNUSABLE, dns_name};
use holdfast_crds::bgp::{Community, MOST_COMMUNITIES};
use holdfast_crds::pool::{Egress, Mode};
use holdfast_crds::range::Range;
use holdfast_crds::{
    Address, Family, Problem, Purpose, Reason, VipAssignmentSpec, VipPool, VipPoolSpec,
};
use ipnet::IpNet;
use kube::core::Selector;

use super::egress;

use super::space::Space;
use super::topology::Topology;
use holdfast_cluster::selector::Matcher;

pub const CONTROL_PLANE_OWNER: &str = "control-plane";
const MOST_OVERLAPS: usize = 8;

/// A control-plane or egress address.
#[derive(Clone, PartialEq)]
pub struct Fixed {
    pub pool: String,
    pub purpose: Purpose,
    pub owner: String,
    /// An egress entry's place in its pool's list.
    position: Option<usize>,
}

pub struct Pool {
    pub object: VipPool,
    /// The Service addresses that it lists and no older pool does.
    pub listed: Space,
    /// The addresses that a Service can have.
    pub usable: Space,
    /// The addresses that a Service can get without asking for them.
    pub unasked: Space,
    /// The first of its ranges that is on no node's subnet, although the pool names no link.
    pub beyond_subnets: Option<Range>,
    pub gateways: Vec<Address>,
    pub problems: Vec<Problem>,
    /// A setting cannot be read, so its addresses keep the settings that they have and no more are
    /// handed out.
    pub frozen: bool,
    /// A control-plane or egress entry is not valid. The entry may be a mistyped one that is in
    /// use, so none of them is freed.
    pub fixed_in_doubt: bool,
    /// The addresses that it has in [`Pools::fixed`].
    pub fixed: Vec<Address>,
    /// The control plane's addresses, with names resolved.
    pub control_plane: Vec<Address>,
    /// The families for which the control plane's name has had no answer. An address of such a
    /// family is not freed.
    pub unresolved: Vec<Family>,
}

/// Whether a pool's selectors admit a Service with these labels, in a namespace with those.
pub fn admits(pool: &VipPoolSpec, namespace: &Labels, service: &Labels) -> bool {
    Matcher::with_any(pool.namespace_selector.as_ref(), &pool.namespace_selectors)
        .matches(namespace)
        && Matcher::with_any(pool.service_selector.as_ref(), &pool.service_selectors)
            .matches(service)
}

impl Pool {
    pub fn name(&self) -> &str {
        self.object.name()
    }

    pub fn spec(&self) -> &VipPoolSpec {
        &self.object.spec
    }

    /// The DNS names that stand for the control plane's address.
    pub fn names(&self) -> impl Iterator<Item = String> {
        self.spec()
            .control_plane
            .iter()
            .flat_map(|front| &front.addresses)
            .filter_map(|text| dns_name(text))
    }

    /// Whether a Service that names no address gets a lease from this pool.
    pub fn only_leases(&self, family: Family) -> bool {
        self.spec().dhcp.is_some() && !self.listed.has(family)
    }

    /// The addresses that it lists singly. A range that covers a node's own address is more likely
    /// a mistake.
    fn single_addresses(&self) -> impl Iterator<Item = Address> {
        let ranges = self.spec().addresses.iter().filter_map(|entry| entry.parse::<Range>().ok());
        let singles = ranges.filter(|range| range.numbers().start() == range.numbers().end());
        singles.map(Range::first)
    }

    /// Whether it names the address singly, and that is a node's own.
    pub fn lists_nodes_own(&self, address: Address, topology: &Topology) -> bool {
        topology.own.contains(&address) && self.single_addresses().any(|single| single == address)
    }

    pub fn replicates(&self) -> bool {
        self.spec().connections.is_some_and(|connections| connections.replicates())
    }

    pub fn skips(&self, address: Address) -> bool {
        self.spec().skip_zero_and_255 == Some(true)
            && address.0.is_ipv4()
            && matches!(address.number() as u8, 0 | 255)
    }

    /// How many of its addresses Services can still get.
    pub fn free(&self, taken: &Space, used_elsewhere: impl Iterator<Item = Address>) -> u128 {
        let mut free = self.unasked.clone();
        free.subtract(taken);
        for address in used_elsewhere {
            free.remove(address);
        }
        free.count(self.spec().skip_zero_and_255 == Some(true))
    }

    /// The problem that says that some of its addresses are on no node's subnet.
    pub fn unreachable_addresses(&self) -> Option<&Problem> {
        self.problems.iter().find(|problem| problem.reason == Reason::NotOnAnyLink)
    }

    fn missing_link(&self, topology: &Topology) -> Option<Problem> {
        let (field, name) = match &self.spec().vlan {
            Some(vlan) => ("vlan.parent", &vlan.parent),
            None => ("interface", &self.spec().interface),
        };
        let name = name.as_ref().filter(|name| !topology.has_link(name))?;
        if let Some(port_of) = topology.unusable_links.get(name) {
            return Some(Reason::NoLink.because(match port_of {
                Some(controller) => format!("{field}: {name} is a port of {controller}, which gets its frames: use {controller}"),
                None => format!(
                    "{field}: {name} carries no ARP or NDP, so nothing can be announced on it: leave {field} out, set mode: BGP or mode: None, and have the other end route the addresses to the nodes"
                ),
            }));
        }
        let known: Vec<_> = topology.link_names.iter().take(8).map(String::as_str).collect();
        let cure = if known.is_empty() {
            "start the agents".into()
        } else {
            format!("use one of {}", known.join(", "))
        };
        Some(Reason::NoLink.because(format!("{field}: no node has a link named {name}: {cure}")))
    }

    /// A pool may cover some of the cluster's own addresses. A pool is a mistake if it covers
    /// nothing else.
    fn nothing_left(&self, topology: &Topology) -> Option<Problem> {
        let mut left = self.usable.clone();
        left.subtract(&topology.cluster_subnets);
        if left.count(false) > 0 || !self.problems.is_empty() {
            return None;
        }
        let address = self.listed.ranges().next()?.first();
        let cause = topology.use_of(address)?;
        Some(Reason::InvalidEntry.because(format!(
            "the cluster itself uses all that the pool lists ({address} {cause}): list other addresses"
        )))
    }

    fn read(object: VipPool) -> Self {
        let mut pool = Self {
            object,
            listed: Space::default(),
            usable: Space::default(),
            unasked: Space::default(),
            beyond_subnets: None,
            gateways: Vec::new(),
            problems: Vec::new(),
            frozen: false,
            fixed_in_doubt: false,
            fixed: Vec::new(),
            control_plane: Vec::new(),
            unresolved: Vec::new(),
        };
        let spec = &pool.object.spec;
        let selectors = [
            ("nodeSelector", &spec.node_selector),
            ("namespaceSelector", &spec.namespace_selector),
            ("serviceSelector", &spec.service_selector),
        ];
        let selectors =
            selectors.into_iter().filter_map(|(field, selector)| Some((field, selector.as_ref()?)));
        let lists = [
            ("nodeSelectors", &spec.node_selectors),
            ("namespaceSelectors", &spec.namespace_selectors),
            ("serviceSelectors", &spec.service_selectors),
        ];
        let lists = lists.into_iter().chain(
            spec.advertisements
                .iter()
                .map(|routes| ("advertisements.nodeSelectors", &routes.node_selectors)),
        );
        let selectors = selectors.chain(
            lists.flat_map(|(field, list)| list.iter().map(move |selector| (field, selector))),
        );
        for (field, selector) in selectors.chain(
            spec.preferred_nodes.iter().map(|preferred| ("preferredNodes", &preferred.selector)),
        ) {
            if let Err(error) = Selector::try_from(selector.clone()) {
                pool.problems.push(Reason::InvalidSelector.because(format!(
                    "{field} is not valid ({error}): use In or NotIn with values, or Exists or DoesNotExist without"
                )));
            }
        }
        for gateway in &spec.gateways {
            match gateway.parse() {
                Ok(gateway) => pool.gateways.push(gateway),
                Err(error) => pool.problems.push(
                    Reason::InvalidEntry
                        .because(format!("gateways: {error}: give the router's address")),
                ),
            }
        }
        let of_advertisements = spec.advertisements.iter().flat_map(|routes| &routes.communities);
        let communities = spec.bgp.iter().flat_map(|bgp| &bgp.communities).chain(of_advertisements);
        let different: BTreeSet<_> =
            communities.clone().filter_map(|text| text.parse::<Community>().ok()).collect();
        if different.len() > MOST_COMMUNITIES {
            pool.problems.push(Reason::InvalidEntry.because(format!(
                "the pool has {} different communities, and a route can carry {MOST_COMMUNITIES}: remove some",
                different.len()
            )));
        }
        let communities = communities.filter_map(|text| text.parse::<Community>().err());
        pool.problems.extend(communities.map(|error| Reason::InvalidEntry.because(error)));
        for text in spec.vlan.iter().flat_map(|vlan| vlan.read_subnets().filter_map(Result::err)) {
            let message =
                format!("vlan.subnets: {text:?} is not a subnet: write it like 192.0.2.0/24");
            pool.problems.push(Reason::InvalidEntry.because(message));
        }
        pool.frozen = !pool.problems.is_empty();
        for (position, entry) in spec.egress.iter().enumerate() {
            if let Ok(address) = entry.address.parse::<Address>() {
                pool.problems
                    .extend(egress::of_entry(entry, position, address.family(), None).mistakes);
            }
        }
        let lists_nothing = spec.addresses.is_empty() && spec.egress.is_empty();
        if lists_nothing && spec.control_plane.is_none() && spec.dhcp.is_none() {
            pool.problems.push(Reason::Empty.because(
                "the pool is empty: add addresses, dhcp, controlPlane or egress, or delete it",
            ));
        }
        for entry in &spec.addresses {
            match entry.parse::<Range>() {
                Ok(range) => pool.listed.insert(range),
                Err(error) => pool.problems.push(Reason::InvalidEntry.because(error.to_string())),
            }
        }
        pool
    }
}

#[derive(Default)]
pub struct Pools {
    /// The pools, in the order in which Services use them.
    pub all: Vec<Pool>,
    pub fixed: BTreeMap<Address, Fixed>,
    pub topology: Topology,
    /// Each pool's place in `all`.
    places: BTreeMap<String, usize>,
}

impl Pools {
    /// Whether a pool gives one of its addresses by this DNS name.
    pub fn use_name(&self, name: &str) -> bool {
        self.all.iter().any(|pool| pool.names().any(|own| own == name))
    }

    pub fn new(mut objects: Vec<VipPool>, topology: Topology) -> Self {
        // Where pools overlap the older one wins, so that a new pool disturbs nothing.
        objects.sort_by_key(|pool| {
            (pool.metadata.creation_timestamp.clone(), pool.metadata.name.clone())
        });
        let mut pools = Self { topology, ..Self::default() };
        let mut in_older_pools = Space::default();
        for mut pool in objects.into_iter().map(Pool::read) {
            for range in pool.listed.common(&in_older_pools).ranges().take(MOST_OVERLAPS) {
                let older = pools.listing(range.first());
                pool.problems.push(Reason::Overlap.because(format!(
                    "{range} is also in pool {}, which keeps it: remove it from one of them",
                    older.map_or("", Pool::name)
                )));
            }
            pool.listed.subtract(&in_older_pools);
            for range in pool.listed.ranges() {
                in_older_pools.insert(range);
            }
            pools.check_vlan(&mut pool);
            pools.read_fixed(&mut pool);
            pools.all.push(pool);
        }
        let gateways = pools.all.iter().flat_map(|pool| &pool.gateways);
        let reserved: Space = pools.fixed.keys().chain(gateways).copied().collect();
        let unusable: Space = UNUSABLE.iter().filter_map(|net| net.parse::<IpNet>().ok()).collect();
        for pool in &mut pools.all {
            pool.usable = pool.listed.clone();
            if let Some(range) = pool.usable.common(&unusable).ranges().next() {
                pool.problems.push(Reason::InvalidEntry.because(format!(
                    "{range} is loopback, multicast, link-local or reserved, and is never handed out: remove it"
                )));
            }
            for space in [
                &unusable,
                &reserved,
                &pools.topology.occupied,
                &pools.topology.node_ips,
                &pools.topology.api,
            ] {
                pool.usable.subtract(space);
            }
            if pools.topology.has_one_node {
                let is_own =
                    |address: &Address| pools.topology.own.contains(address) && address.is_usable();
                for address in pool.single_addresses().filter(is_own).collect::<Vec<_>>() {
                    if pool.listed.contains(address) {
                        pool.usable.insert(address);
                    }
                }
            }
            let names_link = pool.spec().interface.is_some() || pool.spec().vlan.is_some();
            if !names_link && pool.spec().mode.unwrap_or_default() == Mode::Layer2 {
                let mut unreachable = pool.usable.clone();
                unreachable.subtract(&pools.topology.subnets);
                pool.beyond_subnets = unreachable.ranges().next();
                for &family in &pools.topology.default_routes {
                    unreachable.remove_family(family);
                }
                pool.usable.subtract(&unreachable);
                pool.problems.extend(unreachable.ranges().next().map(|range| {
                    Reason::NotOnAnyLink.because(format!("{range} is on no subnet that an agent reports, and none reports a default route for it: check that agents run, correct it, or set interface or mode: BGP"))
                }));
            }
            pool.unasked = pool.usable.clone();
            pool.unasked.subtract(&pools.topology.cluster_subnets);
            pool.unasked.subtract(&pools.topology.added_by_others);
            pool.problems.extend(
                pool.missing_link(&pools.topology).or_else(|| pool.nothing_left(&pools.topology)),
            );
        }
        pools
            .all
            .sort_by_key(|pool| (pool.spec().priority.unwrap_or(i32::MAX), pool.name().to_owned()));
        pools.places = pools
            .all
            .iter()
            .enumerate()
            .map(|(place, pool)| (pool.name().to_owned(), place))
            .collect();
        pools
    }

    /// A VLAN's link is named after its id, so a node can have that on only one parent.
    fn check_vlan(&self, pool: &mut Pool) {
        let Some(vlan) = &pool.object.spec.vlan else { return };
        let differs = |older: &&Pool| {
            older
                .spec()
                .vlan
                .as_ref()
                .is_some_and(|theirs| theirs.id == vlan.id && theirs.parent != vlan.parent)
        };
        if let Some(older) = self.all.iter().find(differs) {
            let message = format!(
                "pool {} has VLAN {} on another parent: give both the same",
                older.name(),
                vlan.id
            );
            pool.problems.push(Reason::Overlap.because(message));
            pool.frozen = true;
        }
    }

    /// The control plane's entries, with each DNS name replaced by its addresses.
    fn resolve_control_plane(&self, pool: &mut Pool) -> Vec<String> {
        let mut entries = Vec::new();
        for text in
            pool.object.spec.control_plane.iter().flat_map(|control_plane| &control_plane.addresses)
        {
            let Some(name) = dns_name(text) else {
                entries.push(text.clone());
                continue;
            };
            let lookup = self.topology.names.get(&name).cloned().unwrap_or_default();
            entries.extend(lookup.addresses.values().map(Address::to_string));
            pool.unresolved.extend(
                Family::ALL.into_iter().filter(|family| !lookup.addresses.contains_key(family)),
            );
            pool.problems.extend(lookup.problem(&name));
        }
        pool.control_plane = entries.iter().filter_map(|text| text.parse().ok()).collect();
        entries
    }

    fn read_fixed(&mut self, pool: &mut Pool) {
        let control_plane = self.resolve_control_plane(pool);
        let spec = &pool.object.spec;
        let control_plane = control_plane
            .iter()
            .map(|text| (text, Purpose::ControlPlane, CONTROL_PLANE_OWNER, None));
        let mut control_plane_families = Vec::new();
        let egress = spec.egress.iter().enumerate().map(|(position, entry)| {
            (&entry.address, Purpose::Egress, entry.name.as_str(), Some(position))
        });
        for (text, purpose, owner, position) in control_plane.chain(egress) {
            let (reason, cause) = match text.parse::<Address>() {
                Err(_) => {
                    (Reason::InvalidEntry, "is not an IP address: give one address, with no prefix length".into())
                }
                Ok(address) if !address.is_usable() => {
                    (Reason::InvalidEntry, "is loopback, multicast, link-local or reserved: choose another".into())
                }
                Ok(address) if self.topology.occupied.contains(address) || pool.gateways.contains(&address) => (
                    Reason::InvalidEntry,
                    "is a node's own address, a router, or a network or broadcast address: choose another".into(),
                ),
                Ok(address) if self.topology.api.contains(address) && !purpose.properties().shared_with_static_pods => {
                    (
                        Reason::InvalidEntry,
                        "belongs to an API server, or to the static pods of the control plane: choose another".into(),
                    )
                }
                Ok(address)
                    if purpose == Purpose::ControlPlane && control_plane_families.contains(&address.family()) =>
                {
                    (Reason::InvalidEntry, format!("is a second {} address: give one per family", address.family()))
                }
                Ok(address) => match self.fixed.get(&address) {
                    Some(other) => {
                        (Reason::Overlap, format!("is already {} of pool {}: choose another", other.owner, other.pool))
                    }
                    None => {
                        control_plane_families.push(address.family());
                        let name = pool.object.name().into();
                        let fixed = Fixed { pool: name, purpose, owner: owner.into(), position };
                        self.fixed.insert(address, fixed);
                        pool.fixed.push(address);
                        continue;
                    }
                },
            };
            pool.problems.push(reason.because(format!("{owner}: {text:?} {cause}")));
            pool.fixed_in_doubt = true;
        }
    }

    /// The pools as the API server has them, with the topology that they were checked against.
    pub fn into_parts(self) -> (Vec<VipPool>, Topology) {
        (self.all.into_iter().map(|pool| pool.object).collect(), self.topology)
    }

    pub fn get(&self, name: &str) -> Option<&Pool> {
        self.all.get(*self.places.get(name)?)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Pool> {
        self.all.get_mut(*self.places.get(name)?)
    }

    /// The pool that has the address for Services: the one by which its plan leases it, or else the
    /// one that lists it.
    pub fn offering(&self, address: Address, plan: Option<&VipAssignmentSpec>) -> Option<&Pool> {
        let leased = plan.filter(|spec| spec.settings.dhcp.is_some());
        let pool =
            leased.and_then(|spec| self.get(&spec.pool)).filter(|pool| pool.spec().dhcp.is_some());
        pool.or_else(|| self.listing(address))
    }

    /// The pool whose settings an address takes. A Service's address that no pool offers stays with
    /// the pool that it came from.
    pub fn governing(&self, spec: &VipAssignmentSpec) -> Option<&Pool> {
        if spec.purpose.properties().is_borrowed {
            return self.get(&spec.pool);
        }
        if spec.purpose.properties().owned_by_services {
            return self.offering(spec.address, Some(spec)).or_else(|| self.get(&spec.pool));
        }
        self.get(&self.fixed.get(&spec.address).filter(|fixed| fixed.purpose == spec.purpose)?.pool)
    }

    /// The egress entry that names the plan's address, with its place in its pool's list.
    pub fn entry(&self, spec: &VipAssignmentSpec) -> Option<(usize, &Egress)> {
        let fixed = self.fixed.get(&spec.address).filter(|fixed| fixed.purpose == spec.purpose)?;
        let position = fixed.position?;
        Some((position, self.get(&fixed.pool)?.spec().egress.get(position)?))
    }

    /// The pool that has the address among those for Services.
    pub fn listing(&self, address: Address) -> Option<&Pool> {
        self.all.iter().find(|pool| pool.listed.contains(address))
    }
}
