//! Cilium's BGP control plane: its peers, and its advertisements of Services.

use std::collections::BTreeSet;
use std::time::Duration;

use holdfast_cluster::selector::Matcher;
use holdfast_crds::BgpPeerSpec;
use holdfast_crds::bgp::{Community, Routes};
use holdfast_crds::timing::Span;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::announce::{Advert, Way};
use super::cilium_policies::{self, Config, GROUP, Policy};
use super::fields::{ASN, Fields, object_name};
use super::manifests::Manifests;
use super::notes::{Fate, Notes};
use super::selectors::{either, one_or_list};
use super::source::{self, Source, items};

pub const CLUSTER_CONFIG: &str = "CiliumBGPClusterConfig";
pub const PEER_CONFIG: &str = "CiliumBGPPeerConfig";
pub const ADVERTISEMENT: &str = "CiliumBGPAdvertisement";
const DEFAULT_RESTART_SECONDS: i64 = 120;

/// A converted peer, and the selectors of the advertisements that it gets.
struct Session {
    peer: String,
    nodes: Vec<LabelSelector>,
    advertisements: Vec<LabelSelector>,
}

fn seconds(count: i64) -> Span {
    Span(Duration::from_secs(count.unsigned_abs()))
}

/// Adds a CiliumBGPPeerConfig's settings to a peer. Returns its password, and its selectors of
/// advertisements.
fn configure(
    peer: &mut BgpPeerSpec,
    config: &Source,
    sources: &[Source],
    notes: &Notes,
) -> anyhow::Result<(Option<String>, Vec<LabelSelector>)> {
    let mut spec = Fields::spec(config, notes)?;
    let port = spec.nested("transport")?.number("peerPort", 1..=65535)?;
    peer.port = port.filter(|port| *port != 179).map(|port| port as i32);
    let mut timers = spec.nested("timers")?;
    peer.hold_time = timers.number("holdTimeSeconds", 3..=65535)?.map(seconds);
    timers.dismiss("keepAliveTimeSeconds", Fate::Unnecessary, "it is a third of the hold time");
    timers.dismiss(
        "connectRetryTimeSeconds",
        Fate::Unnecessary,
        "an agent tries again within five seconds",
    );
    let mut restart = spec.nested("gracefulRestart")?;
    let time = restart.number("restartTimeSeconds", 1..=4095)?.unwrap_or(DEFAULT_RESTART_SECONDS);
    peer.graceful_restart =
        restart.switch("enabled")?.map(|is_on| seconds(if is_on { time } else { 0 }));
    peer.multihop = (spec.number("ebgpMultihop", 1..=255)? > Some(1)).then_some(true);
    peer.password_secret = spec.text("authSecretRef")?;
    let secret = peer.password_secret.as_ref();
    let password = secret.and_then(|name| spec.stored_password("authSecretRef", sources, name));
    let mut advertisements = Vec::new();
    for (mut family, given) in
        spec.each("families")?.into_iter().zip(items(&config.object["spec"]["families"]))
    {
        family.dismiss(
            "afi",
            Fate::Changed,
            "a peer is told the addresses of every family that it takes",
        );
        family.dismiss("safi", Fate::Unnecessary, "routes are always unicast");
        advertisements.extend(selection(&mut family, "advertisements", given)?);
    }
    spec.refuse_unknown(&[])?;
    Ok((password, advertisements))
}

/// Here no selector selects nothing, and an empty one selects everything.
fn selection(
    fields: &mut Fields,
    key: &str,
    given: &serde_json::Value,
) -> anyhow::Result<Option<LabelSelector>> {
    Ok(fields.selector_in(key)?.or(given[key].is_object().then(LabelSelector::default)))
}

fn sessions(
    source: &Source,
    sources: &[Source],
    notes: &Notes,
    manifests: &mut Manifests,
) -> anyhow::Result<Vec<Session>> {
    let mut spec = Fields::spec(source, notes)?;
    let nodes = cilium_policies::nodes(&mut spec)?;
    let mut sessions = Vec::new();
    for mut instance in spec.each("bgpInstances")? {
        instance.take("name");
        let local = instance.number("localASN", ASN)?;
        let local = instance.required("localASN", local)?;
        for mut entry in instance.each("peers")? {
            if !entry.peek("autoDiscovery").is_null() {
                return Err(
                    entry.error("autoDiscovery", "give the router's address in peerAddress")
                );
            }
            let address = entry.value("peerAddress", "an IP address")?;
            let remote = entry.number("peerASN", 0..=*ASN.end())?.unwrap_or_default();
            let mut peer = BgpPeerSpec::new(
                entry.required("peerAddress", address)?,
                remote as u32,
                local as u32,
            );
            peer.any_external_asn = (remote == 0).then_some(true);
            (peer.node_selector, peer.node_selectors) = one_or_list(nodes.clone());
            let mut configured = (None, Vec::new());
            let reference = entry.take("peerConfigRef");
            if !reference.is_null() {
                let config =
                    source.find(sources, PEER_CONFIG, &reference["name"]).ok_or_else(|| {
                        entry.error(
                            "peerConfigRef",
                            format!("there is no {PEER_CONFIG} {} in the input", reference["name"]),
                        )
                    })?;
                configured = configure(&mut peer, config, sources, notes)?;
            }
            let name =
                entry.text("name")?.map(|name| object_name(&name)).filter(|name| !name.is_empty());
            let name = entry.required("name", name)?;
            entry.refuse_unknown(&[])?;
            let (password, advertisements) = configured;
            let peer = manifests.add_peer(&name, peer, password);
            sessions.push(Session { peer, nodes: nodes.clone(), advertisements });
        }
    }
    spec.refuse_unknown(&[]).map(|()| sessions)
}

fn attributes(entry: &mut Fields, service: &mut Fields) -> anyhow::Result<Routes> {
    let mut attributes = entry.nested("attributes")?;
    let mut lists = attributes.nested("communities")?;
    let mut communities = Vec::new();
    for key in ["standard", "wellKnown", "large"] {
        for community in lists.texts(key)? {
            community.parse::<Community>().map_err(|error| lists.error(key, error))?;
            communities.push(community);
        }
    }
    Ok(Routes {
        communities,
        local_pref: attributes.number("localPreference", 0..=u32::MAX.into())?,
        aggregation_length: service.prefix_length("aggregationLengthIPv4", 32)?,
        aggregation_length_v6: service.prefix_length("aggregationLengthIPv6", 128)?,
        ..Routes::default()
    })
}

fn policies<'a>(
    source: &'a Source,
    sessions: &[&Session],
    notes: &Notes,
) -> anyhow::Result<Vec<Policy<'a>>> {
    let mut spec = Fields::spec(source, notes)?;
    let mut policies = Vec::new();
    let given = items(&source.object["spec"]["advertisements"]);
    for (mut entry, given) in spec.each("advertisements")?.into_iter().zip(given) {
        let only_services = "Holdfast advertises only load balancers' addresses, and a router takes one session from a node: keep Cilium's sessions, or route these another way";
        if entry.text("advertisementType")?.as_deref() != Some("Service") {
            entry.note("advertisementType", Fate::Unsupported, only_services);
            entry.dismiss_rest(
                Fate::Unsupported,
                "it belongs to an advertisement that is not converted",
            );
            continue;
        }
        let mut service = entry.nested("service")?;
        let kinds = service.texts("addresses")?;
        let has = |kind: &str| kinds.iter().any(|found| found == kind);
        if kinds.iter().any(|kind| kind != "LoadBalancerIP" && kind != "ExternalIP") {
            service.note("addresses", Fate::Unsupported, only_services);
        }
        let routes = Routes {
            node_selectors: either(sessions.iter().map(|session| session.nodes.clone())),
            peers: BTreeSet::from_iter(sessions.iter().map(|session| session.peer.clone()))
                .into_iter()
                .collect(),
            ..attributes(&mut entry, &mut service)?
        };
        match selection(&mut entry, "selector", given)? {
            Some(services) => policies.push(Policy {
                advert: Advert { source, way: Way::Bgp(routes) },
                services,
                load_balancer_ips: has("LoadBalancerIP"),
                external_ips: has("ExternalIP"),
            }),
            None => entry.note(
                "selector",
                Fate::Unnecessary,
                "there is none, so Cilium advertises no Service",
            ),
        }
    }
    spec.refuse_unknown(&[]).map(|()| policies)
}

pub fn convert<'a>(
    sources: &'a [Source],
    config: &Config,
    notes: &Notes,
    manifests: &mut Manifests,
) -> Vec<Policy<'a>> {
    let mut all = Vec::new();
    for source in source::all(sources, GROUP, CLUSTER_CONFIG) {
        if config.speaks_bgp {
            let found = manifests
                .attempt(source, notes, |manifests| sessions(source, sources, notes, manifests));
            all.extend(found.into_iter().flatten());
        } else {
            notes.add(Fate::ToDo, source, cilium_policies::switched_off("bgpControlPlane"));
        }
    }
    let unused = "no converted peer uses it: if Cilium does, pass the CiliumBGPClusterConfig and its CiliumBGPPeerConfigs too";
    for source in
        source::all(sources, GROUP, PEER_CONFIG).filter(|source| !source.is_accounted.get())
    {
        notes.add(Fate::ToDo, source, unused);
    }
    let mut found = Vec::new();
    for source in source::all(sources, GROUP, ADVERTISEMENT) {
        let selects = |selector| Matcher::new(Some(selector)).matches(&source.labels());
        let own: Vec<_> =
            all.iter().filter(|session| session.advertisements.iter().any(selects)).collect();
        if own.is_empty() {
            notes.add(Fate::ToDo, source, unused);
        } else {
            found.extend(
                notes.attempt(source, || policies(source, &own, notes)).into_iter().flatten(),
            );
        }
    }
    found
}
