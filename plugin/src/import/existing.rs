//! Makes sure that every Service keeps the address that it has.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use holdfast_cluster::selector;
use holdfast_cluster::view::Service;
use holdfast_crds::dhcp::Dhcp;
use holdfast_crds::pool::Mode;
use holdfast_crds::vlan::Vlan;
use holdfast_crds::{Address, VipPoolSpec};
use holdfast_operator::cache::space::Space;
use holdfast_operator::cache::{pools, request};
use serde_json::json;

use super::announce;
use super::cilium::{Cilium, Field};
use super::classes::Served;
use super::kube_vip_services::Announcers;
use super::manifests::{Manifests, numbered, space_of};
use super::notes::{Fate, Notes};
use super::service::{self, KUBE_VIP_VLAN};
use super::source::{self, Source, items};

const ON_REQUEST: &str = "on-request";
/// The pools that are made for single addresses, by name.
type Carved = BTreeMap<String, (Space, VipPoolSpec)>;

/// The VLAN that kube-vip makes for the Service. The annotation is spelled `eth0.100`.
fn vlan_of(source: &Source, service: &Service, carved: &Carved) -> anyhow::Result<Option<Vlan>> {
    let Some(text) = service.metadata.annotations.get(KUBE_VIP_VLAN) else { return Ok(None) };
    let parts =
        text.trim().rsplit_once('.').and_then(|(parent, id)| Some((parent, id.parse().ok()?)));
    let (parent, id) = parts
        .filter(|(parent, id)| (1..=15).contains(&parent.len()) && (1..=4094).contains(id))
        .with_context(|| {
            format!("{source}: {KUBE_VIP_VLAN}: write a link and a VLAN's id, like eth0.100")
        })?;
    let vlan = Vlan { id, parent: Some(parent.into()), subnets: Vec::new() };
    anyhow::ensure!(
        carved.get(&vlan_pool(id)).is_none_or(|(_, pool)| pool.vlan.as_ref() == Some(&vlan)),
        "{source}: {KUBE_VIP_VLAN}: another link has VLAN {id} too: make {text} yourself, and name it in a pool's interface"
    );
    Ok(Some(vlan))
}

fn mode_of(way: &VipPoolSpec) -> &'static str {
    match way.mode.unwrap_or_default() {
        Mode::Layer2 => "layer2",
        Mode::Bgp => "bgp",
        Mode::RoutingTable => "routed",
        Mode::None => "unannounced",
    }
}

fn vlan_pool(id: u16) -> String {
    format!("vlan-{id}")
}

/// What the input says about the old tools.
pub struct Tools<'a> {
    pub served: Served<'a>,
    pub kube_vip: Announcers<'a>,
    pub cilium: Cilium<'a>,
    /// How MetalLB would announce an address that is in none of its pools.
    pub metallb: Option<VipPoolSpec>,
}

/// Addresses that no pool has, or whose pool would not admit their Service or would announce it in
/// another way, go to a pool of their own.
pub fn cover(sources: &[Source], notes: &Notes, tools: &Tools, manifests: &mut Manifests) {
    let control_plane = manifests.pools.values().flat_map(|pool| &pool.control_plane);
    let of_metallb = tools.metallb.clone().filter(|_| tools.kube_vip.is_empty());
    let mut cover = Cover {
        fronts: control_plane.flat_map(|front| front.addresses.clone()).collect(),
        spaces: manifests.pools.iter().map(|(name, pool)| (name.clone(), space_of(pool))).collect(),
        base: of_metallb.unwrap_or_else(|| tools.kube_vip.for_pool(None, None)),
        ciliums_pools: tools.cilium.pools.clone(),
        manifests: std::mem::take(manifests),
        ..Cover::default()
    };
    let namespaces: BTreeMap<_, _> =
        source::all(sources, "", "Namespace").map(|source| (source.name(), source)).collect();
    for source in source::all(sources, "", "Service") {
        let spec = &source.object["spec"];
        let is_balanced = spec["type"] == "LoadBalancer";
        if !is_balanced && items(&spec["externalIPs"]).next().is_none() {
            continue;
        }
        let Some(service) = notes.attempt(source, || service::read(source)) else { continue };
        let class = service.spec.load_balancer_class.as_ref();
        let of_cilium = |field| tools.cilium.for_service(source, &service, field);
        let subject = Subject {
            source,
            namespace: namespaces.get(source.namespace()).copied(),
            by_kube_vip: tools.kube_vip.for_service(class, Some(source.namespace())),
            by_cilium: of_cilium(Field::LoadBalancer),
            external_way: of_cilium(Field::External),
        };
        if is_balanced && tools.served.check(source, &service, notes) {
            notes.converted(source, "");
            cover.add_service(&subject, &service, notes);
        } else if !is_balanced && subject.external_way.is_some() {
            let why =
                "Holdfast announces them only for a Service of type LoadBalancer: change its type";
            notes.add_for(Fate::ToDo, source, "spec.externalIPs", why);
            cover.add_service(&subject, &service, notes);
        }
    }
    *manifests = cover.finish();
}

/// A Service, and how the old tools announce it, if one of them is known to.
struct Subject<'a> {
    source: &'a Source,
    namespace: Option<&'a Source>,
    by_kube_vip: Option<VipPoolSpec>,
    by_cilium: Option<VipPoolSpec>,
    /// How its `externalIPs` are announced.
    external_way: Option<VipPoolSpec>,
}

/// Whether the pool admits the Service, as far as the input shows. Without the Namespace, only its
/// name is known.
fn admits(pool: &VipPoolSpec, source: &Source, namespace: Option<&Source>) -> bool {
    let mut labels = namespace.map(Source::labels).unwrap_or_default();
    labels.extend(selector::only_name(source.namespace()));
    let mut pool = pool.clone();
    let mut selectors = pool.namespace_selector.iter().chain(&pool.namespace_selectors);
    if namespace.is_none()
        && !selectors.all(|selector| json!(selector).to_string().contains("metadata.name"))
    {
        pool.namespace_selector = None;
        pool.namespace_selectors.clear();
    }
    pools::admits(&pool, &labels, &source.labels())
}

/// The manifests, and what the Services that have been read so far need of them.
#[derive(Default)]
struct Cover {
    manifests: Manifests,
    /// How the old tool announces most Services.
    base: VipPoolSpec,
    /// The control plane's addresses and names.
    fronts: Vec<String>,
    /// The addresses of each pool in the manifests.
    spaces: BTreeMap<String, Space>,
    ciliums_pools: BTreeSet<String>,
    carved: Carved,
    /// The addresses that no pool has.
    astray: Space,
    /// The first Service with each address.
    users: BTreeMap<Address, Service>,
    asks_for_leases: bool,
    shares_control_plane: bool,
}

impl Cover {
    fn add_service(&mut self, subject: &Subject, service: &Service, notes: &Notes) {
        let source = subject.source;
        let request = service::check_request(source, service, notes);
        let way = subject.by_kube_vip.clone().unwrap_or(self.base.clone());
        let Some(vlan) = notes.attempt(source, || vlan_of(source, service, &self.carved)) else {
            return;
        };
        if !request.leased.is_empty() {
            if vlan.is_some() {
                let cure = "give it a pool with dhcp and that vlan, and name the pool in holdfast.dev/pool";
                notes.add(Fate::ToDo, source, format!("it leases its address on a VLAN: {cure}"));
            } else if way.mode.is_some() || self.base.mode.is_some() {
                let cure = "give it a pool with dhcp, or reserve its address and ask for that";
                notes.add(
                    Fate::ToDo,
                    source,
                    format!("it leases its address, which needs layer 2: {cure}"),
                );
            } else {
                self.asks_for_leases = true;
            }
        }
        let published = service
            .published()
            .map(Address)
            .filter(|address| !request.leased.contains(&address.family()));
        let is_external = |address: &Address| {
            service.spec.external_ips.iter().any(|text| text.parse() == Ok(*address))
        };
        let asked = request.addresses.iter().copied().filter(|address| !is_external(address));
        let known: Vec<_> = asked.chain(published).collect();
        let are_announced = subject.external_way.is_some();
        let external = service::external_addresses(source, service, &known, are_announced, notes);
        for address in known.iter().chain(&external).copied().collect::<BTreeSet<_>>() {
            notes.converted(source, &address.to_string());
            if self.fronts.contains(&address.to_string())
                || request.name.as_ref().is_some_and(|name| self.fronts.contains(name))
            {
                self.shares_control_plane = true;
                notes.add(Fate::Changed, source, format!("{address} is the control plane's, so its pool has shareWithServices: the address does not follow the Service's pods, and the API's port is refused"));
                if !request.addresses.contains(&address) && request.name.is_none() {
                    let cure = format!(
                        "to go on sharing the control plane's address, ask for {address} in holdfast.dev/addresses"
                    );
                    notes.add(Fate::ToDo, source, cure);
                }
                continue;
            }
            let first = self.users.entry(address).or_insert(service.clone());
            if first.key() != service.key() && !request::agree_to_share(first, service, address) {
                notes.add(
                    Fate::ToDo,
                    source,
                    format!(
                        "it shares {address} with {}: give both the same holdfast.dev/sharing-key",
                        first.key()
                    ),
                );
            }
            match &vlan {
                Some(vlan) => self.put_on_vlan(source, address, vlan, &way, notes),
                None => {
                    let way = self.way_of(subject, address, is_external(&address));
                    self.put_in_pool(subject, address, way, notes);
                }
            }
        }
    }

    /// Where both tools would announce an address, the one whose pool has it counts.
    fn way_of(
        &self,
        subject: &Subject,
        address: Address,
        is_external: bool,
    ) -> Option<VipPoolSpec> {
        let Subject { by_kube_vip, by_cilium, external_way, .. } = subject;
        if is_external && external_way.is_some() {
            external_way.clone()
        } else if self.pool_of(address).is_some_and(|name| self.ciliums_pools.contains(&name)) {
            // Cilium gives an address to a Service that no policy selects, and does not announce it.
            by_cilium.clone().or(by_kube_vip.clone()).or(Some(announce::unannounced()))
        } else {
            by_kube_vip.clone().or(by_cilium.clone())
        }
    }

    fn put_on_vlan(
        &mut self,
        source: &Source,
        address: Address,
        vlan: &Vlan,
        way: &VipPoolSpec,
        notes: &Notes,
    ) {
        while let Some(name) = self.pool_of(address) {
            self.take_out(&name, address);
        }
        let pool = VipPoolSpec {
            vlan: Some(vlan.clone()),
            node_selector: way.node_selector.clone(),
            node_selectors: way.node_selectors.clone(),
            upnp: way.upnp,
            ..VipPoolSpec::default()
        };
        let name = vlan_pool(vlan.id);
        notes.add(Fate::ToDo, source, format!("{address} is in pool {name}: give that pool vlan.subnets or gateways, and delete kube-vip's link for the VLAN once kube-vip is stopped"));
        self.carved.entry(name).or_insert((Space::default(), pool)).0.insert(address);
    }

    fn put_in_pool(
        &mut self,
        subject: &Subject,
        address: Address,
        way: Option<VipPoolSpec>,
        notes: &Notes,
    ) {
        let source = subject.source;
        let Some(name) = self.pool_of(address) else {
            if self.manifests.lacks_pools {
                let why = format!("{address} is in no pool: correct what was skipped");
                notes.add(Fate::ToDo, source, why);
            } else if let Some(way) = way.filter(|way| *way != self.base) {
                self.carve(&format!("{ON_REQUEST}-{}", mode_of(&way)), way, address);
            } else {
                self.astray.insert(address);
            }
            return;
        };
        let pool = self.manifests.pools[&name].clone();
        let other_way =
            way.filter(|way| self.manifests.ways.get(&name).is_some_and(|usual| usual != way));
        let (own, fault) = match other_way {
            Some(way) => {
                let own = format!("{name}-{}", mode_of(&way));
                (self.carve(&own, way, address), "would announce it in another way")
            }
            None if admits(&pool, source, subject.namespace) => return,
            None => {
                (self.carve(&format!("{name}-{ON_REQUEST}"), pool, address), "would not admit it")
            }
        };
        let why = format!("the pool of {address} {fault}, so the address is in pool {own}");
        notes.add(Fate::Changed, source, why);
        self.take_out(&name, address);
    }

    /// Puts the address into a pool that is announced as `like` is, and returns that pool's name.
    fn carve(&mut self, name: &str, like: VipPoolSpec, address: Address) -> String {
        let like = VipPoolSpec { addresses: Vec::new(), ..like };
        let name = numbered(name, |name| {
            !self.manifests.pools.contains_key(name)
                && self.carved.get(name).is_none_or(|(_, other)| *other == like)
        });
        self.carved.entry(name.clone()).or_insert((Space::default(), like)).0.insert(address);
        name
    }

    fn pool_of(&self, address: Address) -> Option<String> {
        self.spaces.iter().find(|(_, space)| space.contains(address)).map(|(name, _)| name.clone())
    }

    fn take_out(&mut self, name: &str, address: Address) {
        let space = self.spaces.entry(name.into()).or_default();
        space.remove(address);
        self.manifests.pools.entry(name.into()).or_default().addresses =
            space.ranges().map(|range| range.to_string()).collect();
    }

    fn finish(self) -> Manifests {
        let Self {
            mut manifests,
            base,
            mut carved,
            astray,
            asks_for_leases,
            shares_control_plane,
            ..
        } = self;
        let link = manifests
            .pools
            .get("kube-vip-global")
            .and_then(|global| global.interface.clone())
            .filter(|_| base.mode.is_none());
        let dhcp = asks_for_leases.then(Dhcp::default);
        carved.insert(
            ON_REQUEST.into(),
            (astray, VipPoolSpec { interface: link.or(base.interface.clone()), dhcp, ..base }),
        );
        for front in manifests.pools.values_mut().filter_map(|pool| pool.control_plane.as_mut()) {
            front.share_with_services = shares_control_plane.then_some(true);
        }
        for (name, (space, like)) in carved {
            let open = VipPoolSpec {
                addresses: Vec::new(),
                namespace_selector: None,
                namespace_selectors: Vec::new(),
                service_selector: None,
                service_selectors: Vec::new(),
                priority: None,
                auto_assign: Some(false),
                share_across_namespaces: Some(true),
                ..like
            };
            manifests
                .pools
                .entry(name)
                .or_insert(open)
                .addresses
                .extend(space.ranges().map(|range| range.to_string()));
        }
        manifests.pools.retain(|_, pool| {
            !pool.addresses.is_empty() || pool.control_plane.is_some() || pool.dhcp.is_some()
        });
        manifests
    }
}
