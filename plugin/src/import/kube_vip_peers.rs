//! kube-vip's BGP peers.

use std::time::Duration;

use holdfast_crds::bgp::Bfd;
use holdfast_crds::timing::Span;
use holdfast_crds::{Address, BgpPeerSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::fields::{ASN, Fields, object_name};
use super::manifests::Manifests;
use super::notes::Fate;
use super::selectors::one_or_list;

const DEFAULT_ASN: i64 = 65000;
const DEFAULT_HOLD_SECONDS: i64 = 30;

struct Entry {
    spec: BgpPeerSpec,
    password: Option<String>,
    has_next_hop_options: bool,
}

/// An empty field has its default. The outer `None` is for one that cannot be read.
fn field<T: std::str::FromStr>(
    text: Option<&str>,
    is_valid: impl Fn(&T) -> bool,
) -> Option<Option<T>> {
    text.filter(|text| !text.is_empty())
        .map_or(Some(None), |text| text.parse().ok().filter(is_valid).map(Some))
}

/// `enabled;receive interval;transmit interval;multiplier`, with the intervals in milliseconds.
fn read_bfd(text: &str) -> Option<Option<Bfd>> {
    let mut parts = text.split(';');
    let is_on = field(parts.next(), |_| true)? == Some(true);
    let mut interval = || {
        let millis = field(parts.next(), |millis| (10..=60_000).contains(millis))?;
        Some(millis.map(|millis| Span(Duration::from_millis(millis))))
    };
    let receive_interval = interval()?;
    let transmit_interval = interval()?;
    let multiplier = field(parts.next(), |count| (2..=255).contains(count))?;
    Some(is_on.then_some(Bfd { transmit_interval, receive_interval, multiplier }))
}

fn read_entry(entry: &str, local_asn: u32) -> Option<Entry> {
    let split = |text| str::split_once(text, ':').unwrap_or((text, ""));
    let (address, interface, rest) = if let Some(rest) = entry.strip_prefix("unnumbered:") {
        let (link, rest) = split(rest);
        (
            BgpPeerSpec::UNNUMBERED,
            Some(Some(link.to_owned()).filter(|link| (1..=15).contains(&link.len()))?),
            rest,
        )
    } else if let Some(rest) = entry.strip_prefix('[') {
        let (address, rest) = rest.split_once(']')?;
        (address.parse().ok()?, None, rest.strip_prefix(':').unwrap_or(rest))
    } else {
        let (address, rest) = split(entry);
        (address.parse().ok()?, None, rest)
    };
    let mut parts = rest.split(':');
    let asn = field(parts.next(), |asn| ASN.contains(asn))?
        .or(interface.is_none().then_some(DEFAULT_ASN));
    let password = field(parts.next(), |_| true)?;
    let multihop = field(parts.next(), |_| true)?.filter(|is_on| *is_on);
    let port = field(parts.next(), |port| (1..=65535).contains(port))?.filter(|port| *port != 179);
    // The options for the next hop can have IPv6 addresses, and so colons. BFD's have no `=`.
    let rest: Vec<_> = parts.collect();
    let bfd = rest
        .iter()
        .skip(1)
        .next_back()
        .filter(|last| last.starts_with("true") || last.starts_with("false"));
    let spec = BgpPeerSpec {
        interface,
        any_external_asn: asn.is_none().then_some(true),
        multihop,
        port,
        bfd: read_bfd(bfd.unwrap_or(&""))?,
        ..BgpPeerSpec::new(address, asn.unwrap_or_default() as u32, local_asn)
    };
    Some(Entry {
        spec,
        password,
        has_next_hop_options: rest.first().is_some_and(|options| !options.is_empty()),
    })
}

/// Returns the peers' names. `own_node` is the node of a pod that has one.
pub fn convert(
    env: &mut Fields,
    nodes: &[LabelSelector],
    own_node: &[LabelSelector],
    manifests: &mut Manifests,
) -> anyhow::Result<Vec<String>> {
    let local = env.number("bgp_as", ASN)?.unwrap_or(DEFAULT_ASN) as u32;
    let hold_seconds = env.number("bgp_hold_time", 3..=65535)?.unwrap_or(DEFAULT_HOLD_SECONDS);
    env.dismiss("bgp_keepalive_interval", Fate::Unnecessary, "it is a third of the hold time");
    let source_address = env.value::<Address>("bgp_sourceip", "an IP address")?;
    let link = env.link_in("bgp_sourceif")?;
    if source_address.is_some() && own_node.is_empty() {
        env.note(
            "bgp_sourceip",
            Fate::ToDo,
            "only one node has that address: give the BgpPeers a nodeSelector, or remove sourceAddress",
        );
    }
    let mut all = Vec::new();
    if let Some(text) = env.text("bgp_peeraddress")? {
        let address: Address = text.parse().map_err(|_| {
            env.error("bgp_peeraddress", "it is not one IP address: a list belongs in bgp_peers")
        })?;
        let asn = env.number("bgp_peeras", ASN)?.unwrap_or(DEFAULT_ASN) as u32;
        let spec = BgpPeerSpec {
            multihop: env.is_on("bgp_multihop")?.then_some(true),
            ..BgpPeerSpec::new(address, asn, local)
        };
        all.push(Entry {
            spec,
            password: env.password("bgp_peerpass")?,
            has_next_hop_options: false,
        });
    }
    let of_one_peer = ["bgp_peeras", "bgp_peerpass", "bgp_multihop"];
    env.dismiss_all(&of_one_peer, Fate::Unnecessary, "bgp_peeraddress is not set");
    let list = env.text("bgp_peers")?.unwrap_or_default();
    for (number, text) in
        (1..).zip(list.split(',').map(str::trim).filter(|entry| !entry.is_empty()))
    {
        // The entry is not quoted, because a password may be anywhere in one that is malformed.
        let entry = read_entry(text, local).ok_or_else(|| {
            env.error(
                "bgp_peers",
                format!("entry {number} is not address:AS:password:multihop:port:options:BFD, with IPv6 in brackets"),
            )
        })?;
        if entry.has_next_hop_options {
            env.note(
                "bgp_peers",
                Fate::Changed,
                format!(
                    "entry {number} has options for the next hop, which each agent finds itself"
                ),
            );
        }
        all.push(entry);
    }
    let nodes = if source_address.is_some() && !own_node.is_empty() { own_node } else { nodes };
    let mut names = Vec::new();
    for Entry { spec, password, .. } in all {
        let (node_selector, node_selectors) = one_or_list(nodes.to_vec());
        let name = object_name(&format!(
            "router-{}",
            spec.interface.clone().unwrap_or(spec.address.to_string())
        ));
        let spec = BgpPeerSpec {
            node_selector,
            node_selectors,
            hold_time: Some(Span(Duration::from_secs(hold_seconds as u64))),
            source_address: source_address.filter(|own| own.family() == spec.address.family()),
            interface: spec.interface.clone().or(link.clone()),
            ..spec
        };
        let is_everywhere =
            |peer: &BgpPeerSpec| peer.node_selector.is_none() && peer.node_selectors.is_empty();
        let overlaps =
            is_everywhere(&spec) || manifests.peers.get(&name).is_some_and(is_everywhere);
        let given = manifests.add_peer(&name, spec, password);
        if given != name && overlaps {
            let why = format!(
                "another kube-vip has other settings for {name}, and a router takes one session from a node: give the BgpPeers nodeSelectors"
            );
            env.note("bgp_enable", Fate::ToDo, why);
        }
        names.push(given);
    }
    Ok(names)
}
