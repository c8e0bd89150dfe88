//! MetalLB's pools and advertisements.

use std::collections::BTreeSet;

use holdfast_cluster::selector::Matcher;
use holdfast_crds::bgp::{Advertisement, Community, Routes};
use holdfast_crds::pool::{Mode, PreferredNodes};
use holdfast_crds::{Range, VipPoolSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::fields::{Fate, Fields, Notes, scalar};
use super::metallb_input::{GROUP, Input, one_or_list};
use super::{Manifests, Source, metallb_peers, provider};

/// Each kind's version, name and plural.
pub const KINDS: [(&str, &str, &str); 6] = [
    ("v1beta1", "IPAddressPool", "ipaddresspools"),
    ("v1beta1", "L2Advertisement", "l2advertisements"),
    ("v1beta1", "BGPAdvertisement", "bgpadvertisements"),
    ("v1beta1", "BFDProfile", "bfdprofiles"),
    ("v1beta1", "Community", "communities"),
    ("v1beta2", "BGPPeer", "bgppeers"),
];
/// MetalLB tries the pools that have `serviceAllocation` before all others.
const AFTER_ALL_PRIORITIES: i32 = i32::MAX - 1;

/// An advertisement: the pools that it is for, and what it says.
struct Advert<'a> {
    source: &'a Source,
    names: Vec<String>,
    selectors: Vec<LabelSelector>,
    nodes: Vec<LabelSelector>,
    way: Way,
}

enum Way {
    Layer2 { interface: Option<String>, preferred_nodes: Vec<PreferredNodes> },
    Bgp(Routes),
}

fn layer2(spec: &mut Fields) -> anyhow::Result<Way> {
    let mut links = spec.texts("interfaces")?;
    if links.len() > 1 {
        spec.note(
            "interfaces",
            Fate::Unsupported,
            "an address is announced on one link: check that it is the one whose subnet has it, or set interface",
        );
        links.clear();
    }
    let mut preferred_nodes = Vec::new();
    for entry in spec.list("preferredNodeSelectors")? {
        let weight = scalar(&entry["weight"])
            .and_then(|weight| weight.parse().ok())
            .filter(|weight| (1..=100).contains(weight));
        let weight = weight.ok_or_else(|| {
            spec.error("preferredNodeSelectors", "each needs a weight from 1 to 100")
        })?;
        preferred_nodes.push(PreferredNodes {
            weight,
            selector: spec.selector("preferredNodeSelectors", entry["preference"].clone())?,
        });
    }
    Ok(Way::Layer2 { interface: spec.link("interfaces", links.pop())?, preferred_nodes })
}

fn bgp(
    input: &Input,
    spec: &mut Fields,
    node_selectors: Vec<LabelSelector>,
) -> anyhow::Result<Way> {
    let aliases = || {
        input
            .all("Community")
            .filter_map(|source| source.object["spec"]["communities"].as_array())
            .flatten()
    };
    let mut communities = spec.texts("communities")?;
    for community in &mut communities {
        let alias = aliases()
            .find(|alias| alias["name"] == *community)
            .and_then(|alias| scalar(&alias["value"]));
        *community = alias.as_ref().unwrap_or(community).trim_start_matches("large:").into();
        community.parse::<Community>().map_err(|error| spec.error("communities", error))?;
    }
    let peers = spec.texts("peers")?;
    let is_missing = |name: &&String| input.all("BGPPeer").all(|peer| peer.name() != **name);
    if let Some(name) = peers.iter().find(is_missing)
        && input.all("BGPPeer").next().is_some()
    {
        spec.note(
            "peers",
            Fate::ToDo,
            format!("there is no BGPPeer {name:.253} in the input: correct the name"),
        );
    }
    Ok(Way::Bgp(Routes {
        node_selectors,
        peers,
        communities,
        as_path_prepend: None,
        local_pref: spec
            .number("localPref", 0..=u32::MAX.into())?
            .filter(|preference| *preference > 0),
        aggregation_length: spec
            .number("aggregationLength", 1..=32)?
            .map(|length| length as i32)
            .filter(|length| *length < 32),
        aggregation_length_v6: spec
            .number("aggregationLengthV6", 1..=128)?
            .map(|length| length as i32)
            .filter(|length| *length < 128),
    }))
}

fn advert<'a>(input: &Input, source: &'a Source) -> anyhow::Result<Advert<'a>> {
    let mut spec = input.spec(source)?;
    if !spec.list("serviceSelectors")?.is_empty() {
        return Err(spec.error(
            "serviceSelectors",
            "an advertisement is for a whole pool: give those Services a pool of their own",
        ));
    }
    let nodes = spec.selectors("nodeSelectors")?;
    let way = if source.is(GROUP, "BGPAdvertisement") {
        bgp(input, &mut spec, nodes.clone())
    } else {
        layer2(&mut spec)
    }?;
    let names = spec.texts("ipAddressPools")?;
    let selectors = spec.selectors("ipAddressPoolSelectors")?;
    spec.refuse_unknown(&[])?;
    Ok(Advert { source, names, selectors, nodes, way })
}

/// The part of a pool's spec that its advertisements give.
fn announce(pool: &Source, adverts: &[&Advert], notes: &Notes) -> VipPoolSpec {
    let mut spec = VipPoolSpec::default();
    let mut on_link = Vec::<&Advert>::new();
    for advert in adverts {
        match &advert.way {
            Way::Bgp(routes) if spec.advertisements.contains(routes) => {}
            Way::Bgp(routes) => spec.advertisements.push(routes.clone()),
            Way::Layer2 { interface, .. }
                if !on_link.is_empty() && *interface != spec.interface =>
            {
                let why = format!(
                    "pool {} is announced on one link, that of {}",
                    pool.name(),
                    on_link[0].source
                );
                notes.add(Fate::Unsupported, advert.source, why);
            }
            Way::Layer2 { interface, preferred_nodes } => {
                spec.interface.clone_from(interface);
                spec.preferred_nodes.extend_from_slice(preferred_nodes);
                on_link.push(advert);
            }
        }
    }
    // An advertisement with no selector is for every node.
    let mut nodes: Vec<_> = on_link.iter().flat_map(|advert| advert.nodes.clone()).collect();
    if on_link.iter().any(|advert| advert.nodes.is_empty()) {
        nodes.clear();
    }
    match (on_link.is_empty(), &spec.advertisements[..]) {
        (true, []) => {
            spec.mode = Some(Mode::None);
            notes.add(
                Fate::Changed,
                pool,
                "no advertisement is for it, so with mode: None nothing announces its addresses",
            );
        }
        (true, [only]) if only.aggregation_length.or(only.aggregation_length_v6).is_none() => {
            nodes.clone_from(&only.node_selectors);
            spec.bgp = Some(only.advertisement()).filter(|bgp| *bgp != Advertisement::default());
            spec.mode = Some(Mode::Bgp);
            spec.advertisements.clear();
        }
        (true, _) => spec.mode = Some(Mode::Bgp),
        (false, []) => {}
        (false, all)
            if all.iter().all(|routes| {
                !routes.node_selectors.is_empty() && routes.node_selectors != nodes
            }) =>
        {
            notes.add(Fate::ToDo, pool, "one node announces an address on the link and by BGP: make sure that some nodes match the selectors of both");
        }
        (false, _) => notes.add(
            Fate::Changed,
            pool,
            "only the node that answers for an address on the link advertises it by BGP",
        ),
    }
    (spec.node_selector, spec.node_selectors) = one_or_list(nodes);
    spec
}

fn pool(input: &Input, source: &Source, announced: VipPoolSpec) -> anyhow::Result<VipPoolSpec> {
    let mut spec = input.spec(source)?;
    let addresses: Vec<_> =
        spec.texts("addresses")?.iter().map(|entry| entry.trim().to_owned()).collect();
    if addresses.is_empty() {
        return Err(spec.error("addresses", "the pool has none"));
    }
    addresses.iter().try_for_each(|entry| {
        entry.parse::<Range>().map(drop).map_err(|error| spec.error("addresses", error))
    })?;
    let is_pinned = source.object["spec"]["serviceAllocation"].is_object();
    let mut users = spec.nested("serviceAllocation")?;
    let names = users.texts("namespaces")?;
    let mut selectors = users.selectors("namespaceSelectors")?;
    selectors.extend((!names.is_empty()).then(|| provider::namespaces("In", names)));
    let (namespace_selector, namespace_selectors) = one_or_list(selectors);
    let (service_selector, service_selectors) = one_or_list(users.selectors("serviceSelectors")?);
    let pool = VipPoolSpec {
        addresses,
        auto_assign: spec.switch("autoAssign")?.filter(|automatic| !automatic),
        skip_zero_and_255: spec.is_on("avoidBuggyIPs")?.then_some(true),
        priority: users
            .number("priority", 0..=i32::MAX.into())?
            .filter(|priority| *priority > 0)
            .map(|priority| priority as i32)
            .or(is_pinned.then_some(AFTER_ALL_PRIORITIES)),
        namespace_selector,
        namespace_selectors,
        service_selector,
        service_selectors,
        share_across_namespaces: Some(true),
        ..announced
    };
    spec.refuse_unknown(&[]).and(users.refuse_unknown(&[])).map(|()| pool)
}

pub fn convert(sources: &[Source], notes: &Notes, manifests: &mut Manifests) {
    let input = Input { sources, notes };
    let adverts = input
        .all("BGPAdvertisement")
        .chain(input.all("L2Advertisement"))
        .filter_map(|source| notes.attempt(|| advert(&input, source)));
    let adverts = adverts.collect::<Vec<_>>();
    let mut used = BTreeSet::new();
    for source in input.all("IPAddressPool") {
        let name = source.name();
        let labels = source.labels();
        let applies = |advert: &Advert| {
            let selected = advert
                .selectors
                .iter()
                .any(|selector| Matcher::new(Some(selector)).matches(&labels));
            selected
                || advert.names.contains(&name)
                || (advert.names.is_empty() && advert.selectors.is_empty())
        };
        let own: Vec<_> = adverts.iter().filter(|advert| applies(advert)).collect();
        used.extend(own.iter().map(|advert| advert.source.to_string()));
        let converted = notes.attempt(|| {
            let pool = pool(&input, source, announce(source, &own, notes))?;
            let is_free = manifests.pools.get(&name).is_none_or(|other| *other == pool);
            anyhow::ensure!(
                is_free,
                "{source}: metadata.name: another pool in the input has this name"
            );
            Ok(pool)
        });
        manifests.lacks_pools |= converted.is_none();
        manifests.pools.extend(converted.map(|pool| (name, pool)));
    }
    for advert in adverts.iter().filter(|advert| !used.contains(&advert.source.to_string())) {
        notes.add(Fate::Unnecessary, advert.source, "it is for no pool in the input");
    }
    metallb_peers::convert(&input, manifests);
    let is_unknown = |source: &&Source| {
        let in_group =
            source.object["apiVersion"].as_str().is_some_and(|version| version.starts_with(GROUP));
        in_group
            && !KINDS.iter().any(|(_, kind, _)| source.object["kind"] == *kind)
            && !source.object["kind"]
                .as_str()
                .is_some_and(|kind| kind.ends_with("Status") || kind.ends_with("State"))
    };
    let is_legacy = |source: &&Source| {
        source.is(GROUP, "AddressPool")
            || (source.is("", "ConfigMap")
                && source.object["data"]["config"]
                    .as_str()
                    .is_some_and(|text| text.contains("address-pools")))
    };
    for source in sources {
        if is_legacy(&source) {
            notes.add(
                Fate::Unsupported,
                source,
                "it is from before MetalLB 0.13: convert it with MetalLB's own tool first",
            );
        } else if is_unknown(&source) {
            notes.add(Fate::Unsupported, source, "this kind is not known: check its spelling");
        }
    }
}
