//! The ConfigMap of kube-vip's cloud provider.

use std::collections::BTreeMap;

use holdfast_crds::dhcp::Dhcp;
use holdfast_crds::pool::Order;
use holdfast_crds::{Range, VipPoolSpec};
use holdfast_operator::cache::space::Space;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

use super::fields::{Fate, Fields, Notes, text_map};
use super::{Manifests, Source};

const GLOBAL: &str = "global";

pub fn namespaces(operator: &str, names: Vec<String>) -> LabelSelector {
    let requirement = LabelSelectorRequirement {
        key: holdfast_cluster::selector::NAMESPACE_NAME.into(),
        operator: operator.into(),
        values: Some(names),
    };
    LabelSelector { match_expressions: Some(vec![requirement]), ..LabelSelector::default() }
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
        let trimmed = skip_ends && entry.contains('/') && !entry.contains(':') && last - first > 1;
        space.insert(if trimmed {
            Range::from_numbers(range.family(), &(first + 1..=last - 1))
        } else {
            range
        });
    }
    Ok((space, leases))
}

pub fn convert(
    sources: &[Source],
    notes: &Notes,
    base: Option<&VipPoolSpec>,
    manifests: &mut Manifests,
) {
    // The provider can be told to use a ConfigMap of another name.
    let has_ranges = |source: &Source| {
        text_map(&source.object["data"]).into_iter().any(|(key, value)| {
            (key.starts_with("cidr-") || key.starts_with("range-"))
                && value.split(',').any(|entry| entry.parse::<Range>().is_ok())
        })
    };
    for source in sources.iter().filter(|source| {
        (source.is("", "ConfigMap") && source.name() == "kubevip") || has_ranges(source)
    }) {
        manifests.attempt(notes, |manifests| convert_one(source, notes, base, manifests));
    }
}

fn convert_one(
    source: &Source,
    notes: &Notes,
    base: Option<&VipPoolSpec>,
    manifests: &mut Manifests,
) -> anyhow::Result<()> {
    let mut data = Fields::new(format!("{source}: data."), &source.object["data"], notes)?;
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
        let base = base.cloned().unwrap_or_default();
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
            interface: link.or(base.interface.clone()),
            order,
            dhcp,
            skip_zero_and_255: Some(true),
            share_across_namespaces: Some(true),
            ..base
        };
        manifests.pools.extend(
            (!pool.addresses.is_empty() || dhcp.is_some())
                .then(|| (format!("kube-vip-{}", names[0]), pool)),
        );
    }
    for key in data.keys().iter().filter(|key| key.starts_with("allow-share-")) {
        data.dismiss(key, Fate::Unsupported, "Services that share an address go on sharing it, but a new one shares only if given holdfast.dev/sharing-key");
    }
    for key in data.keys().iter().filter(|key| key.starts_with("interface-")) {
        data.dismiss(
            key,
            Fate::Unsupported,
            "the namespace has no pool of its own: give its Services kube-vip.io/serviceInterface",
        );
    }
    Ok(())
}
