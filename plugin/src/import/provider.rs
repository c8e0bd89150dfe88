//! kube-vip's cloud provider and its ConfigMap.

use std::collections::BTreeMap;

use holdfast_crds::dhcp::Dhcp;
use holdfast_crds::pool::Order;
use holdfast_crds::{Range, VipPoolSpec};
use holdfast_operator::cache::space::Space;
use serde_json::Value;

use super::classes;
use super::fields::Fields;
use super::kube_vip::DEFAULT_CLASS;
use super::kube_vip_services::Announcers;
use super::manifests::{Manifests, without_ends};
use super::notes::{Fate, Notes};
use super::selectors::namespaces;
use super::source::{Source, text_map};
use super::workload::{self, Flags, Workload};

const GLOBAL: &str = "global";

pub fn is_container(container: &Value) -> bool {
    workload::image(container).contains("kubevipcloudprovider")
        || workload::variables(container).any(|name| name == "KUBEVIP_CONFIG_MAP")
}

/// What the provider's Deployment says.
pub struct Settings {
    pub namespace: String,
    pub config_map: String,
    /// The only class that it gives addresses to.
    class: Option<String>,
}

pub fn settings(
    workload: &Workload,
    sources: &[Source],
    notes: &Notes,
) -> anyhow::Result<Settings> {
    let mut env = workload.settings(sources, &Flags::default(), notes);
    env.dismiss_prefixed(&["--"], Fate::Unnecessary, "it only says how the provider runs");
    // The namespace is often the pod's own, by reference.
    let namespace = match env.take("KUBEVIP_NAMESPACE") {
        Value::Null => "kube-system".into(),
        Value::String(namespace) => namespace,
        _ => workload.source.namespace().into(),
    };
    let named = env.text("KUBEVIP_CUSTOM_LOADBALANCERCLASS_NAME")?;
    let class = env
        .is_on("KUBEVIP_ENABLE_LOADBALANCERCLASS")?
        .then(|| named.unwrap_or(DEFAULT_CLASS.into()));
    if let Some(class) = &class {
        let why = format!(
            "{}, and --classless=false unless Services with no class are to get addresses too",
            classes::ask_for(class)
        );
        env.note("KUBEVIP_ENABLE_LOADBALANCERCLASS", Fate::ToDo, why);
    }
    let config_map = env.text("KUBEVIP_CONFIG_MAP")?.unwrap_or("kubevip".into());
    Ok(Settings { namespace, config_map, class })
}

/// A key's addresses, and whether it asks for DHCP.
fn read_space(data: &mut Fields, key: &str, skip_ends: bool) -> anyhow::Result<(Space, bool)> {
    let mut space = Space::default();
    let mut leases = false;
    for entry in
        data.text(key)?.unwrap_or_default().split(',').filter(|entry| !entry.trim().is_empty())
    {
        let range: Range = entry.parse().map_err(|error| data.error(key, error))?;
        let (first, last) = range.numbers().into_inner();
        if first == 0 && last == 0 {
            leases = true;
            continue;
        }
        let is_trimmed = skip_ends && entry.contains('/') && !entry.contains(':');
        space.insert(if is_trimmed { without_ends(range) } else { range });
    }
    Ok((space, leases))
}

pub fn convert(
    sources: &[Source],
    notes: &Notes,
    announcers: &Announcers,
    manifests: &mut Manifests,
) {
    // The provider can be told to use a ConfigMap of another name.
    let has_ranges = |source: &Source| {
        text_map(&source.object["data"]).into_iter().any(|(key, value)| {
            (key.starts_with("cidr-") || key.starts_with("range-"))
                && value.split(',').any(|entry| entry.parse::<Range>().is_ok())
        })
    };
    let maps = sources.iter().filter(|source| {
        (source.is("", "ConfigMap") && source.name() == "kubevip") || has_ranges(source)
    });
    let maps: Vec<_> = maps.collect();
    let mut class = None;
    for workload in Workload::all(sources, "kube-vip's cloud provider", is_container, notes) {
        let source = workload.source;
        let Some(settings) = notes.attempt(source, || settings(&workload, sources, notes)) else {
            continue;
        };
        if maps.is_empty() {
            let why = format!(
                "its ConfigMap {} is not in the input, or has no addresses: pass it too",
                settings.config_map
            );
            notes.add(Fate::ToDo, source, why);
        }
        class = class.or(settings.class);
    }
    let way = |namespace: Option<&str>| announcers.for_pool(class.as_ref(), namespace);
    for source in maps {
        manifests.attempt(source, notes, |manifests| convert_one(source, notes, way, manifests));
    }
}

fn convert_one(
    source: &Source,
    notes: &Notes,
    way: impl Fn(Option<&str>) -> VipPoolSpec,
    manifests: &mut Manifests,
) -> anyhow::Result<()> {
    notes.converted(source, "");
    let mut data = Fields::new(source, "data", &source.object["data"], notes)?;
    let skip_ends = data.is_on("skip-end-ips-in-cidr")?;
    let order = match data.text("search-order")?.as_deref() {
        Some("desc") => Some(Order::Descending),
        None | Some("asc") => None,
        Some(other) => {
            return Err(data.error("search-order", format!("{other:?} is not asc or desc")));
        }
    };
    // The provider looks a namespace up in this order, and takes the first key that exists.
    let mut spaces = BTreeMap::new();
    for prefix in ["cidr-", "range-"] {
        let shadowed = spaces.contains_key(GLOBAL);
        for key in data.keys() {
            match key.strip_prefix(prefix) {
                Some(namespace) if shadowed || spaces.contains_key(namespace) => data.dismiss(
                    &key,
                    Fate::Unnecessary,
                    "the provider never uses it, because a CIDR comes first",
                ),
                Some(namespace) => {
                    spaces.insert(
                        namespace.to_owned(),
                        (read_space(&mut data, &key, skip_ends)?, key),
                    );
                }
                None => {}
            }
        }
    }
    let global = spaces.remove(GLOBAL);
    let global_link = data.link_in("interface-global")?;
    let excluded: Vec<_> = spaces.keys().cloned().collect();
    // Namespaces with the same addresses share a pool. An address of two different lists stays with
    // the smaller list.
    let mut groups = Vec::<(Vec<String>, (Space, bool), String)>::new();
    for (namespace, (space, key)) in spaces {
        match groups.iter_mut().find(|group| group.1 == space) {
            Some(group) => group.0.push(namespace),
            None => groups.push((vec![namespace], space, key)),
        }
    }
    groups.sort_by_key(|group| group.1.0.count(false));
    groups.extend(global.map(|(space, key)| (vec![GLOBAL.into()], space, key)));
    let mut taken = Space::default();
    for (names, (mut space, leases), key) in groups {
        if let Some(range) = space.common(&taken).ranges().next() {
            data.note(
                &key,
                Fate::Changed,
                format!(
                    "{range} stays with the namespace that lists it too: an address is in one pool"
                ),
            );
        }
        space.subtract(&taken);
        let base = way(Some(&*names[0]).filter(|name| *name != GLOBAL));
        let dhcp = (leases && base.mode.is_none()).then(Dhcp::default);
        if leases && dhcp.is_none() {
            data.note(
                &key,
                Fate::Unsupported,
                "it asks for DHCP, which needs layer 2: give it addresses",
            );
        } else if space.count(false) == 0 && !leases {
            data.note(&key, Fate::ToDo, "no address is left for it: give it some of its own");
        }
        for range in space.ranges() {
            taken.insert(range);
        }
        let link = data.link_in(&format!("interface-{}", names[0]))?.or(global_link.clone());
        let pool = VipPoolSpec {
            addresses: space.ranges().map(|range| range.to_string()).collect(),
            namespace_selector: match names[0].as_str() {
                GLOBAL => (!excluded.is_empty()).then(|| namespaces("NotIn", excluded.clone())),
                _ => Some(namespaces("In", names.clone())),
            },
            interface: link.filter(|_| base.mode.is_none()).or(base.interface.clone()),
            order,
            dhcp,
            skip_zero_and_255: Some(true),
            share_across_namespaces: Some(true),
            ..base.clone()
        };
        if !pool.addresses.is_empty() || dhcp.is_some() {
            let name = format!("kube-vip-{}", names[0]);
            manifests.ways.insert(name.clone(), base);
            manifests.add_pool(source, name, pool, notes)?;
        }
    }
    data.dismiss_prefixed(&["allow-share-"], Fate::Unsupported, "Services that share an address go on sharing it, but a new one shares only if given holdfast.dev/sharing-key");
    data.dismiss_prefixed(
        &["interface-"],
        Fate::Unsupported,
        "the namespace has no pool of its own: give its Services kube-vip.io/serviceInterface",
    );
    Ok(())
}
