//! MetalLB's pools and advertisements.

use std::collections::BTreeSet;

use holdfast_cluster::selector::Matcher;
use holdfast_crds::bgp::{Community, Routes};
use holdfast_crds::pool::PreferredNodes;
use holdfast_crds::{Range, VipPoolSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::announce::{self, Advert, Way};
use super::classes::Served;
use super::fields::Fields;
use super::manifests::Manifests;
use super::metallb_input::{GROUP, Input};
use super::notes::{Fate, Notes};
use super::selectors::{self, both, one_or_list};
use super::source::{Source, scalar};
use super::{metallb_peers, metallb_pods};

/// Each kind's version, name and plural.
pub const KINDS: [(&str, &str, &str); 6] = [
    ("v1beta1", "IPAddressPool", "ipaddresspools"),
    ("v1beta1", "L2Advertisement", "l2advertisements"),
    ("v1beta1", "BGPAdvertisement", "bgpadvertisements"),
    ("v1beta1", "BFDProfile", "bfdprofiles"),
    ("v1beta1", "Community", "communities"),
    ("v1beta2", "BGPPeer", "bgppeers"),
];
pub const LEGACY: &str = "it is from before MetalLB 0.13: convert it with MetalLB's own tool first";
/// MetalLB tries the pools that have `serviceAllocation` before all others.
const AFTER_ALL_PRIORITIES: i32 = i32::MAX - 1;

/// An advertisement, and the pools that it is for.
struct ForPools<'a> {
    advert: Advert<'a>,
    names: Vec<String>,
    selectors: Vec<LabelSelector>,
}

impl ForPools<'_> {
    fn is_for(&self, pool: &Source) -> bool {
        let labels = pool.labels();
        self.selectors.iter().any(|selector| Matcher::new(Some(selector)).matches(&labels))
            || self.names.contains(&pool.name())
            || (self.names.is_empty() && self.selectors.is_empty())
    }
}

fn layer2(spec: &mut Fields, nodes: Vec<LabelSelector>) -> anyhow::Result<Way> {
    let mut links = spec.texts("interfaces")?;
    if links.len() > 1 {
        spec.note(
            "interfaces",
            Fate::Unsupported,
            "an address is announced on one link: check that it is the one whose subnet has it, or set interface",
        );
        links.clear();
    }
    let mut preferred = Vec::new();
    for entry in spec.list("preferredNodeSelectors")? {
        let weight = scalar(&entry["weight"])
            .and_then(|weight| weight.parse().ok())
            .filter(|weight| (1..=100).contains(weight));
        let weight = weight.ok_or_else(|| {
            spec.error("preferredNodeSelectors", "each needs a weight from 1 to 100")
        })?;
        preferred.push(PreferredNodes {
            weight,
            selector: spec.selector("preferredNodeSelectors", entry["preference"].clone())?,
        });
    }
    Ok(Way::Layer2 { nodes, interface: spec.link("interfaces", links.pop())?, preferred })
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
        local_pref: spec
            .number("localPref", 0..=u32::MAX.into())?
            .filter(|preference| *preference > 0),
        aggregation_length: spec.prefix_length("aggregationLength", 32)?,
        aggregation_length_v6: spec.prefix_length("aggregationLengthV6", 128)?,
    }))
}

fn advert<'a>(input: &Input<'a>, source: &'a Source) -> anyhow::Result<ForPools<'a>> {
    let mut spec = Fields::spec(source, input.notes)?;
    if !spec.list("serviceSelectors")?.is_empty() {
        return Err(spec.error(
            "serviceSelectors",
            "an advertisement is for a whole pool: give those Services a pool of their own",
        ));
    }
    let nodes = both(&spec.selectors("nodeSelectors")?, &input.speakers);
    let way = if source.is(GROUP, "BGPAdvertisement") {
        bgp(input, &mut spec, nodes)
    } else {
        layer2(&mut spec, nodes)
    }?;
    let names = spec.texts("ipAddressPools")?;
    let selectors = spec.selectors("ipAddressPoolSelectors")?;
    spec.refuse_unknown(&[])?;
    Ok(ForPools { advert: Advert { source, way }, names, selectors })
}

fn pool(input: &Input, source: &Source, announced: VipPoolSpec) -> anyhow::Result<VipPoolSpec> {
    let mut spec = Fields::spec(source, input.notes)?;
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
    selectors.extend((!names.is_empty()).then(|| selectors::namespaces("In", names)));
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

/// Returns how to announce an address that is in no pool, if MetalLB is in the input.
pub fn convert<'a>(
    sources: &'a [Source],
    notes: &'a Notes,
    served: &mut Served<'a>,
    manifests: &mut Manifests,
) -> Option<VipPoolSpec> {
    let speakers = metallb_pods::read(sources, notes, served);
    let input = Input { sources, notes, speakers: speakers.clone().unwrap_or_default() };
    let mut adverts = Vec::new();
    for source in input.all("BGPAdvertisement").chain(input.all("L2Advertisement")) {
        adverts.extend(notes.attempt(source, || advert(&input, source)));
    }
    let mut used = BTreeSet::new();
    for source in input.all("IPAddressPool") {
        let own = adverts.iter().filter(|advert| advert.is_for(source));
        let own: Vec<_> = own.map(|own| &own.advert).collect();
        used.extend(own.iter().map(|advert| advert.source.to_string()));
        let converted = notes.attempt(source, || {
            // A speaker that was skipped may run on fewer nodes than the advertisements name.
            let announced = match speakers {
                Some(_) => announce::combine(source, &own, notes),
                None => announce::unannounced(),
            };
            manifests.add_pool(source, source.name(), pool(&input, source, announced)?, notes)
        });
        manifests.lacks_pools |= converted.is_none();
    }
    for ForPools { advert, .. } in &adverts {
        if !used.contains(&advert.source.to_string()) {
            notes.add(Fate::Unnecessary, advert.source, "it is for no pool in the input");
        }
    }
    metallb_peers::convert(&input, manifests);
    report_others(sources, notes);
    let (node_selector, node_selectors) = one_or_list(speakers.filter(|nodes| !nodes.is_empty())?);
    Some(VipPoolSpec { node_selector, node_selectors, ..VipPoolSpec::default() })
}

fn report_others(sources: &[Source], notes: &Notes) {
    for source in sources {
        let config = source.object["data"]["config"].as_str().unwrap_or_default();
        if source.is(GROUP, "AddressPool")
            || (source.is("", "ConfigMap") && config.contains("address-pools"))
        {
            notes.add(Fate::Unsupported, source, LEGACY);
        } else if source.is(GROUP, "Community") {
            notes.converted(source, "spec.communities");
        } else if source.is("", "ConfigMap") && source.data().contains_key("excludel2.yaml") {
            let why = "Holdfast announces an address on one link, and not on all";
            notes.add(Fate::Unnecessary, source, why);
        }
    }
}
