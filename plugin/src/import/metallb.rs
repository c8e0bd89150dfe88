//! MetalLB's resources.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use holdfast_cluster::selector::Matcher;
use holdfast_crds::bgp::{Advertisement, Bfd, Community};
use holdfast_crds::pool::{Mode, PreferredNodes};
use holdfast_crds::timing::Span;
use holdfast_crds::{Address, BgpPeerSpec, Range, VipPoolSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use k8s_openapi::jiff::SignedDuration;
use serde_json::Value;

use super::fields::{ASN, Fate, Fields, Notes, object_name, scalar};
use super::{Manifests, Source, provider};

const GROUP: &str = "metallb.io";
/// Each kind's version, name and plural.
pub const KINDS: [(&str, &str, &str); 6] = [
    ("v1beta1", "IPAddressPool", "ipaddresspools"),
    ("v1beta1", "L2Advertisement", "l2advertisements"),
    ("v1beta1", "BGPAdvertisement", "bgpadvertisements"),
    ("v1beta1", "BFDProfile", "bfdprofiles"),
    ("v1beta1", "Community", "communities"),
    ("v1beta2", "BGPPeer", "bgppeers"),
];
/// What MetalLB's FRR advertises.
const RESTART_TIME: Duration = Duration::from_secs(120);

struct Input<'a> {
    sources: &'a [Source],
    notes: &'a Notes,
}

/// An advertisement: the pools that it is for, and its part of their spec.
struct Advert<'a> {
    source: &'a Source,
    names: Vec<String>,
    selectors: Vec<LabelSelector>,
    spec: VipPoolSpec,
}

impl<'a> Input<'a> {
    fn all(&self, kind: &'a str) -> impl Iterator<Item = &'a Source> + use<'a> {
        self.sources.iter().filter(move |source| source.is(GROUP, kind))
    }

    fn spec(&self, source: &Source) -> anyhow::Result<Fields<'a>> {
        let name = source.name();
        let valid = (1..=240).contains(&name.len())
            && name.split('.').all(|part| !part.is_empty() && object_name(part) == part.replace("--", "-"));
        anyhow::ensure!(valid, "{source}: metadata.name: it must be lower-case letters, digits, dots and dashes");
        let keys = source.object.as_object().into_iter().flat_map(|object| object.keys());
        if let Some(key) =
            keys.into_iter().find(|key| !["apiVersion", "kind", "metadata", "spec", "status"].contains(&key.as_str()))
        {
            anyhow::bail!("{source}: {key}: it is outside spec, so check its indentation");
        }
        Fields::new(format!("{source}: spec."), &source.object["spec"], self.notes)
    }
}

/// MetalLB takes any of several selectors, and Holdfast has one. Those that differ in one label's value can be joined.
fn join(spec: &Fields, key: &str, mut selectors: Vec<LabelSelector>) -> Option<LabelSelector> {
    if selectors.len() < 2 {
        return selectors.pop();
    }
    let single = |selector: &LabelSelector| {
        let labels = selector
            .match_labels
            .clone()
            .filter(|labels| labels.len() == 1 && selector.match_expressions.iter().all(Vec::is_empty));
        labels?.pop_first()
    };
    match selectors
        .iter()
        .map(single)
        .collect::<Option<Vec<_>>>()
        .filter(|pairs| pairs.iter().all(|pair| pair.0 == pairs[0].0))
    {
        Some(pairs) => {
            let any = LabelSelectorRequirement {
                key: pairs[0].0.clone(),
                operator: "In".into(),
                values: Some(pairs.into_iter().map(|pair| pair.1).collect()),
            };
            Some(LabelSelector { match_expressions: Some(vec![any]), ..LabelSelector::default() })
        }
        None => {
            spec.note(
                key,
                Fate::Unsupported,
                "Holdfast takes one selector, so now everything matches: give the matches one label, and select that",
            );
            None
        }
    }
}

fn one_selector(spec: &mut Fields, key: &str) -> anyhow::Result<Option<LabelSelector>> {
    let selectors = spec.selectors(key)?;
    Ok(join(spec, key, selectors))
}

fn layer2(spec: &mut Fields) -> anyhow::Result<VipPoolSpec> {
    let mut links = spec.texts("interfaces")?;
    if links.len() > 1 {
        spec.note("interfaces", Fate::Changed, "an address is announced on one link: the one whose subnet has it");
        links.clear();
    }
    let mut preferred_nodes = Vec::new();
    for entry in spec.list("preferredNodeSelectors")? {
        let weight =
            scalar(&entry["weight"]).and_then(|weight| weight.parse().ok()).filter(|weight| (1..=100).contains(weight));
        let weight = weight.ok_or_else(|| spec.error("preferredNodeSelectors", "each needs a weight from 1 to 100"))?;
        preferred_nodes.push(PreferredNodes {
            weight,
            selector: spec.selector("preferredNodeSelectors", entry["preference"].clone())?,
        });
    }
    Ok(VipPoolSpec { interface: spec.link("interfaces", links.pop())?, preferred_nodes, ..VipPoolSpec::default() })
}

fn bgp(input: &Input, spec: &mut Fields) -> anyhow::Result<VipPoolSpec> {
    let aliases =
        || input.all("Community").filter_map(|source| source.object["spec"]["communities"].as_array()).flatten();
    let mut communities = spec.texts("communities")?;
    for community in &mut communities {
        let alias = aliases().find(|alias| alias["name"] == *community).and_then(|alias| scalar(&alias["value"]));
        *community = alias.as_ref().unwrap_or(community).trim_start_matches("large:").into();
        community.parse::<Community>().map_err(|error| spec.error("communities", error))?;
    }
    let advertisement = Advertisement {
        require_endpoints: None,
        peers: spec.texts("peers")?,
        communities,
        local_pref: spec.number("localPref", 0..=u32::MAX.into())?.filter(|preference| *preference > 0),
        aggregation_length: spec
            .number("aggregationLength", 1..=32)?
            .map(|length| length as i32)
            .filter(|length| *length < 32),
        aggregation_length_v6: spec
            .number("aggregationLengthV6", 1..=128)?
            .map(|length| length as i32)
            .filter(|length| *length < 128),
        single_active: None,
    };
    Ok(VipPoolSpec {
        mode: Some(Mode::Bgp),
        bgp: Some(advertisement).filter(|bgp| *bgp != Advertisement::default()),
        ..VipPoolSpec::default()
    })
}

fn advert<'a>(input: &Input, source: &'a Source) -> anyhow::Result<Advert<'a>> {
    let mut spec = input.spec(source)?;
    let own = if source.is(GROUP, "BGPAdvertisement") { bgp(input, &mut spec) } else { layer2(&mut spec) }?;
    let (names, selectors) = (spec.texts("ipAddressPools")?, spec.selectors("ipAddressPoolSelectors")?);
    Ok(Advert {
        source,
        names,
        selectors,
        spec: VipPoolSpec { node_selector: one_selector(&mut spec, "nodeSelectors")?, ..own },
    })
}

fn pool(input: &Input, source: &Source, announced: VipPoolSpec) -> anyhow::Result<VipPoolSpec> {
    let mut spec = input.spec(source)?;
    let addresses: Vec<_> = spec.texts("addresses")?.iter().map(|entry| entry.trim().to_owned()).collect();
    if addresses.is_empty() {
        return Err(spec.error("addresses", "the pool has none"));
    }
    addresses
        .iter()
        .try_for_each(|entry| entry.parse::<Range>().map(drop).map_err(|error| spec.error("addresses", error)))?;
    let mut users = spec.nested("serviceAllocation")?;
    let (names, mut selectors) = (users.texts("namespaces")?, users.selectors("namespaceSelectors")?);
    selectors.extend((!names.is_empty()).then(|| provider::namespaces("In", names)));
    Ok(VipPoolSpec {
        addresses,
        auto_assign: spec.switch("autoAssign")?.filter(|automatic| !automatic),
        skip_zero_and_255: spec.is_on("avoidBuggyIPs")?.then_some(true),
        priority: users
            .number("priority", 0..=i32::MAX.into())?
            .filter(|priority| *priority > 0)
            .map(|priority| priority as i32),
        namespace_selector: join(&users, "namespaceSelectors", selectors),
        service_selector: one_selector(&mut users, "serviceSelectors")?,
        share_across_namespaces: Some(true),
        ..announced
    })
}

fn bfd(input: &Input, profile: &Source) -> anyhow::Result<Bfd> {
    let mut spec = input.spec(profile)?;
    let mut interval =
        |key| anyhow::Ok(spec.number(key, 10..=60_000)?.map(|millis| Span(Duration::from_millis(millis as u64))));
    let (transmit_interval, receive_interval) = (interval("transmitInterval")?, interval("receiveInterval")?);
    Ok(Bfd {
        transmit_interval,
        receive_interval,
        multiplier: spec.number("detectMultiplier", 2..=255)?.map(|count| count as i32),
    })
}

fn stored_password(input: &Input, name: &str) -> Option<String> {
    let secret = &input.sources.iter().find(|source| source.is("", "Secret") && source.name() == name)?.object;
    let encoded = serde_json::from_value::<k8s_openapi::ByteString>(secret["data"]["password"].clone());
    scalar(&secret["stringData"]["password"]).or_else(|| String::from_utf8(encoded.ok()?.0).ok())
}

fn peer(input: &Input, source: &Source, manifests: &mut Manifests) -> anyhow::Result<BgpPeerSpec> {
    let (mut spec, name) = (input.spec(source)?, source.name());
    let mut asn = |key| spec.number(key, ASN)?.map(|asn| asn as u32).ok_or_else(|| spec.error(key, "it is missing"));
    let (local, remote) = (asn("myASN")?, asn("peerASN")?);
    let address = spec
        .value("peerAddress", "an IP address")?
        .ok_or_else(|| spec.error("peerAddress", "it is missing, and a peer cannot be named by its link"))?;
    if source.object["spec"].get("password") == Some(&Value::Null) {
        return Err(spec.error("password", "put the password in quotes"));
    }
    let mut password_secret = spec.password("password")?.map(|password| manifests.keep_password(&name, password));
    let mut reference = spec.nested("passwordSecret")?;
    reference.take("namespace");
    if let Some(secret) = &reference.text("name")? {
        password_secret =
            stored_password(input, secret).map(|password| manifests.keep_password(&name, password)).or_else(|| {
                spec.note(
                    "passwordSecret",
                    Fate::ToDo,
                    format!("Secret {secret} is not in the input: copy it to holdfast-system"),
                );
                Some(secret.clone())
            });
    }
    let hold_time = spec.value::<SignedDuration>("holdTime", "a time like 90s")?.filter(|time| !time.is_zero());
    if hold_time.is_some_and(|time| !(3..=65535).contains(&time.as_secs())) {
        return Err(spec.error("holdTime", "it is not between 3s and 65535s"));
    }
    let profile = spec.text("bfdProfile")?.map(|wanted| {
        let found = input.all("BFDProfile").find(|profile| profile.name() == wanted);
        bfd(
            input,
            found.ok_or_else(|| spec.error("bfdProfile", format!("there is no BFDProfile {wanted} in the input")))?,
        )
    });
    let source_address = spec.value::<Address>("sourceAddress", "an IP address")?;
    if source_address.is_some_and(|own| own.family() != Address::family(address)) {
        return Err(spec.error("sourceAddress", "it is not of peerAddress's family"));
    }
    spec.dismiss("keepaliveTime", Fate::Unnecessary, "it is a third of the hold time");
    Ok(BgpPeerSpec {
        port: spec.number("peerPort", 0..=65535)?.filter(|port| ![0, 179].contains(port)).map(|port| port as i32),
        source_address,
        router_id: spec.value::<Ipv4Addr>("routerID", "an IPv4 address")?.map(|id| Address(id.into())),
        multihop: spec.is_on("ebgpMultiHop")?.then_some(true),
        hold_time: hold_time.map(|time| Span(time.unsigned_abs())),
        node_selector: one_selector(&mut spec, "nodeSelectors")?,
        graceful_restart: spec.is_on("enableGracefulRestart")?.then_some(Span(RESTART_TIME)),
        bfd: profile.transpose()?,
        password_secret,
        ..BgpPeerSpec::new(address, remote, local)
    })
}

pub fn convert(sources: &[Source], notes: &Notes, manifests: &mut Manifests) -> anyhow::Result<()> {
    let input = Input { sources, notes };
    let adverts =
        input.all("BGPAdvertisement").chain(input.all("L2Advertisement")).map(|source| advert(&input, source));
    let (adverts, mut used) = (adverts.collect::<anyhow::Result<Vec<_>>>()?, BTreeSet::new());
    for source in input.all("IPAddressPool") {
        let (name, labels) = (source.name(), source.labels());
        let applies = |advert: &Advert| {
            let selected = advert.selectors.iter().any(|selector| Matcher::new(Some(selector)).matches(&labels));
            selected || advert.names.contains(&name) || (advert.names.is_empty() && advert.selectors.is_empty())
        };
        let own: Vec<_> = adverts.iter().filter(|advert| applies(advert)).collect();
        used.extend(own.iter().map(|advert| advert.source.to_string()));
        for other in own.iter().filter(|other| other.spec != own[0].spec) {
            notes.add(
                Fate::Unsupported,
                other.source,
                format!("pool {name} is announced in one way, that of {}", own[0].source),
            );
        }
        if own.is_empty() {
            notes.add(
                Fate::Changed,
                source,
                "no advertisement in the input is for it, and Holdfast announces it by ARP and NDP",
            );
        }
        let pool = pool(&input, source, own.first().map(|advert| advert.spec.clone()).unwrap_or_default())?;
        if manifests.pools.insert(name, pool.clone()).is_some_and(|other| other != pool) {
            anyhow::bail!("{source}: metadata.name: another pool in the input has this name");
        }
    }
    for advert in adverts.iter().filter(|advert| !used.contains(&advert.source.to_string())) {
        notes.add(Fate::Unnecessary, advert.source, "it is for no pool in the input");
    }
    for source in input.all("BGPPeer") {
        let peer = peer(&input, source, manifests)?;
        manifests.peers.insert(source.name(), peer);
    }
    for profile in input
        .all("BFDProfile")
        .filter(|profile| input.all("BGPPeer").all(|peer| peer.object["spec"]["bfdProfile"] != profile.name()))
    {
        notes.add(Fate::Unnecessary, profile, "no peer in the input uses it");
    }
    let is_unknown = |source: &&Source| {
        let in_group = source.object["apiVersion"].as_str().is_some_and(|version| version.starts_with(GROUP));
        in_group
            && !KINDS.iter().any(|(_, kind, _)| source.object["kind"] == *kind)
            && source.object["spec"].as_object().is_some_and(|spec| !spec.is_empty())
    };
    let is_legacy = |source: &&Source| {
        source.is(GROUP, "AddressPool")
            || (source.is("", "ConfigMap")
                && source.object["data"]["config"].as_str().is_some_and(|text| text.contains("address-pools")))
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
    Ok(())
}
