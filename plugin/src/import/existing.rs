//! Makes sure that every Service keeps the address that it has.

use std::collections::BTreeMap;

use anyhow::Context;
use holdfast_cluster::selector;
use holdfast_cluster::view::Service;
use holdfast_crds::dhcp::Dhcp;
use holdfast_crds::vlan::Vlan;
use holdfast_crds::{Address, Family, Range, VipPoolSpec};
use holdfast_operator::cache::request::{self, Classes, Request};
use holdfast_operator::cache::space::Space;
use holdfast_operator::cache::{egress, pools};
use serde_json::json;

use super::fields::{Fate, Notes, text_map};
use super::{Manifests, Source};

const KUBE_VIP_VLAN: &str = "kube-vip.io/serviceVLAN";
const ON_REQUEST: &str = "on-request";
/// What kube-vip notes for itself about egress, and its choice between iptables and nftables.
const BOOKKEEPING: [&str; 3] = [
    "kube-vip.io/active-endpoint",
    "kube-vip.io/active-endpoint-ipv6",
    "kube-vip.io/egress-internal",
];

/// The pools that are made for single addresses, by name.
type Carved = BTreeMap<String, (Space, VipPoolSpec)>;

fn read(source: &Source) -> anyhow::Result<Service> {
    let object = &source.object;
    let annotations = text_map(&source.object["metadata"]["annotations"]);
    let metadata = json!({"name": source.name(), "namespace": source.namespace(), "labels": source.labels(), "annotations": annotations});
    let mut spec = object["spec"].clone();
    let status = json!({"loadBalancer": object["status"]["loadBalancer"].as_object().cloned().unwrap_or_default()});
    if spec["ipFamilies"].is_null() {
        spec["ipFamilies"] = json!(["IPv4", "IPv6"]);
    }
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status}))
        .with_context(|| format!("{source}: spec or status"))
}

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

fn vlan_pool(id: u16) -> String {
    format!("vlan-{id}")
}

fn space_of(pool: &VipPoolSpec) -> Space {
    pool.addresses.iter().filter_map(|entry| entry.parse::<Range>().ok()).collect()
}

/// Addresses that no pool has, or whose pool would not admit their Service, go to a pool of their
/// own.
pub fn cover(
    sources: &[Source],
    notes: &Notes,
    base: Option<VipPoolSpec>,
    manifests: &mut Manifests,
) {
    let control_plane = manifests.pools.values().flat_map(|pool| &pool.control_plane);
    let mut cover = Cover {
        fronts: control_plane.flat_map(|front| front.addresses.clone()).collect(),
        spaces: manifests.pools.iter().map(|(name, pool)| (name.clone(), space_of(pool))).collect(),
        base: base.unwrap_or_default(),
        manifests: std::mem::take(manifests),
        ..Cover::default()
    };
    for source in sources.iter().filter(|source| {
        source.is("", "Service") && source.object["spec"]["type"] == "LoadBalancer"
    }) {
        if let Some(service) = notes.attempt(|| read(source))
            && check_class(source, &service, notes)
        {
            let namespace = sources
                .iter()
                .find(|other| other.is("", "Namespace") && other.name() == source.namespace());
            cover.add_service(source, &service, namespace, notes);
        }
    }
    *manifests = cover.finish();
}

/// Returns whether the Service is the old tool's.
fn check_class(source: &Source, service: &Service, notes: &Notes) -> bool {
    let class = service
        .spec
        .load_balancer_class
        .clone()
        .filter(|class| class != holdfast_crds::names::CLASS);
    let known = Classes {
        classless: true,
        others: class
            .iter()
            .filter(|class| class.contains("kube-vip") || class.contains("metallb"))
            .cloned()
            .collect(),
    };
    if !known.serve(service) {
        if let Some(class) = class {
            notes.add(Fate::Changed, source, format!("its class {class} is left alone: if the old tool serves it, give the operator --extra-class={class}, and a pool its address"));
        }
        return false;
    }
    if let Some(class) = &class {
        notes.add(
            Fate::ToDo,
            source,
            format!("its class cannot change, so give the operator --extra-class={class}"),
        )
    }
    true
}

/// Notes what Holdfast does differently for the Service's annotations, and returns what they ask
/// for.
fn check_request(source: &Source, service: &Service, notes: &Notes) -> Request {
    for key in service.metadata.annotations.keys().filter(|key| {
        key.starts_with("kube-vip.io/") && !request::is_honoured(key) && *key != KUBE_VIP_VLAN
    }) {
        let fate =
            if BOOKKEEPING.contains(&key.as_str()) { Fate::Unnecessary } else { Fate::Unsupported };
        notes.add(fate, format_args!("{source}: {key}"), "Holdfast ignores this annotation");
    }
    let reading = egress::of_service(service, Family::IPv4, None);
    if reading.selection.is_some() && request::comes_from_kube_vip(service) {
        notes.add(
            Fate::Changed,
            source,
            "every pod that it selects leaves with its address, where kube-vip chose one",
        );
    }
    for mistake in reading.mistakes {
        notes.add(Fate::Unsupported, source, mistake.message);
    }
    let request = request::read(service).unwrap_or_else(|problem| {
        notes.add(Fate::Unsupported, source, problem.message);
        Default::default()
    });
    if let Some(name) = &request.name
        && service.published().next().is_none()
    {
        notes.add(
            Fate::ToDo,
            source,
            format!("it has no address yet: make sure that a pool lists that of {name}"),
        );
    }
    request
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
    /// How the old tool announces Services.
    base: VipPoolSpec,
    /// The control plane's addresses and names.
    fronts: Vec<String>,
    /// The addresses of each pool in the manifests.
    spaces: BTreeMap<String, Space>,
    carved: Carved,
    /// The addresses that no pool has.
    astray: Space,
    /// The first Service with each address.
    users: BTreeMap<Address, Service>,
    asks_for_leases: bool,
    shares_control_plane: bool,
}

impl Cover {
    fn add_service(
        &mut self,
        source: &Source,
        service: &Service,
        namespace: Option<&Source>,
        notes: &Notes,
    ) {
        let request = check_request(source, service, notes);
        let Some(vlan) = notes.attempt(|| vlan_of(source, service, &self.carved)) else { return };
        if !request.leased.is_empty() {
            if vlan.is_some() {
                let cure = "give it a pool with dhcp and that vlan, and name the pool in holdfast.dev/pool";
                notes.add(Fate::ToDo, source, format!("it leases its address on a VLAN: {cure}"));
            } else if self.base.mode.is_some() {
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
        let addresses: std::collections::BTreeSet<_> =
            request.addresses.iter().copied().chain(published).collect();
        for address in addresses {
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
                Some(vlan) => self.put_on_vlan(source, address, vlan, notes),
                None => self.put_in_pool(source, address, namespace, notes),
            }
        }
    }

    fn put_on_vlan(&mut self, source: &Source, address: Address, vlan: &Vlan, notes: &Notes) {
        while let Some(name) = self.pool_of(address) {
            self.take_out(&name, address);
        }
        let pool = VipPoolSpec {
            vlan: Some(vlan.clone()),
            node_selector: self.base.node_selector.clone(),
            upnp: self.base.upnp,
            ..VipPoolSpec::default()
        };
        let name = vlan_pool(vlan.id);
        notes.add(Fate::ToDo, source, format!("{address} is in pool {name}: give that pool vlan.subnets or gateways, and delete kube-vip's link for the VLAN once kube-vip is stopped"));
        self.carved.entry(name).or_insert((Space::default(), pool)).0.insert(address);
    }

    fn put_in_pool(
        &mut self,
        source: &Source,
        address: Address,
        namespace: Option<&Source>,
        notes: &Notes,
    ) {
        match self.pool_of(address) {
            None if self.manifests.lacks_pools => notes.add(
                Fate::ToDo,
                source,
                format!("{address} is in no pool: correct what was skipped"),
            ),
            None => self.astray.insert(address),
            Some(name) if admits(&self.manifests.pools[&name], source, namespace) => {}
            Some(name) => {
                let own = format!("{name}-{ON_REQUEST}");
                notes.add(
                    Fate::Changed,
                    source,
                    format!(
                        "the pool of {address} would not admit it, so the address is in pool {own}"
                    ),
                );
                self.take_out(&name, address);
                self.carved
                    .entry(own)
                    .or_insert((Space::default(), self.manifests.pools[&name].clone()))
                    .0
                    .insert(address);
            }
        }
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
        let link =
            manifests.pools.get("kube-vip-global").and_then(|global| global.interface.clone());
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
