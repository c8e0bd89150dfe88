//! MetalLB's BGPPeers, with their BFD profiles and passwords.

use std::net::Ipv4Addr;
use std::time::Duration;

use holdfast_crds::bgp::Bfd;
use holdfast_crds::timing::Span;
use holdfast_crds::{Address, BgpPeerSpec};
use k8s_openapi::jiff::SignedDuration;
use serde_json::Value;

use super::fields::{ASN, Fields};
use super::manifests::Manifests;
use super::metallb_input::Input;
use super::notes::Fate;
use super::selectors::{both, one_or_list};
use super::source::Source;

/// What MetalLB's FRR advertises.
const RESTART_TIME: Duration = Duration::from_secs(120);

fn bfd(input: &Input, profile: &Source) -> anyhow::Result<Bfd> {
    let mut spec = Fields::spec(profile, input.notes)?;
    let mut interval = |key| {
        anyhow::Ok(
            spec.number(key, 10..=60_000)?.map(|millis| Span(Duration::from_millis(millis as u64))),
        )
    };
    let transmit_interval = interval("transmitInterval")?;
    let receive_interval = interval("receiveInterval")?;
    Ok(Bfd {
        transmit_interval,
        receive_interval,
        multiplier: spec.number("detectMultiplier", 2..=255)?.map(|count| count as i32),
    })
}

/// Returns the peer and its password.
fn peer(input: &Input, source: &Source) -> anyhow::Result<(BgpPeerSpec, Option<String>)> {
    let mut spec = Fields::spec(source, input.notes)?;
    let own = spec.number("myASN", ASN)?;
    let own = spec.required("myASN", own)?;
    let local = spec.number("localASN", ASN)?.unwrap_or(own);
    // MetalLB stores a `peerASN` of 0 beside `dynamicASN`.
    let given = spec.number("peerASN", 0..=*ASN.end())?.filter(|asn| *asn > 0);
    let remote = match (given, spec.text("dynamicASN")?.as_deref()) {
        (Some(asn), None) => asn,
        (None, Some("internal")) => local,
        (None, Some("external")) => 0,
        _ => {
            return Err(
                spec.error("peerASN", "give either it, or a dynamicASN of internal or external")
            );
        }
    };
    let interface = spec.link_in("interface")?;
    let address = spec
        .value("peerAddress", "an IP address")?
        .or(interface.as_ref().map(|_| BgpPeerSpec::UNNUMBERED));
    let address =
        address.ok_or_else(|| spec.error("peerAddress", "it is missing, and so is interface"))?;
    let (node_selector, node_selectors) =
        one_or_list(both(&spec.selectors("nodeSelectors")?, &input.speakers));
    if source.object["spec"].get("password") == Some(&Value::Null) {
        return Err(spec.error("password", "put the password in quotes"));
    }
    let mut password = spec.password("password")?;
    let mut password_secret = None;
    let mut reference = spec.nested("passwordSecret")?;
    reference.take("namespace");
    if let Some(secret) = reference.text("name")? {
        password = spec.stored_password("passwordSecret", input.sources, &secret);
        password_secret = Some(secret);
    }
    let hold_time =
        spec.value::<SignedDuration>("holdTime", "a time like 90s")?.filter(|time| !time.is_zero());
    if hold_time.is_some_and(|time| !(3..=65535).contains(&time.as_secs())) {
        return Err(spec.error("holdTime", "it is not between 3s and 65535s"));
    }
    let profile = spec.text("bfdProfile")?.map(|wanted| {
        let found = input.all("BFDProfile").find(|profile| profile.name() == wanted);
        bfd(
            input,
            found.ok_or_else(|| {
                spec.error("bfdProfile", format!("there is no BFDProfile {wanted} in the input"))
            })?,
        )
    });
    let source_address = spec.value::<Address>("sourceAddress", "an IP address")?;
    if source_address.is_some_and(|own| own.family() != Address::family(address)) {
        return Err(spec.error("sourceAddress", "it is not of peerAddress's family"));
    }
    spec.dismiss("keepaliveTime", Fate::Unnecessary, "it is a third of the hold time");
    spec.dismiss("connectTime", Fate::Unnecessary, "an agent tries again within five seconds");
    let peer = BgpPeerSpec {
        port: spec
            .number("peerPort", 0..=65535)?
            .filter(|port| ![0, 179].contains(port))
            .map(|port| port as i32),
        source_address,
        router_id: spec
            .value::<Ipv4Addr>("routerID", "an IPv4 address")?
            .map(|id| Address(id.into())),
        multihop: spec.is_on("ebgpMultiHop")?.then_some(true),
        hold_time: hold_time.map(|time| Span(time.unsigned_abs())),
        node_selector,
        node_selectors,
        interface,
        vrf: spec.link_in("vrf")?,
        any_external_asn: (remote == 0).then_some(true),
        graceful_restart: spec.is_on("enableGracefulRestart")?.then_some(Span(RESTART_TIME)),
        bfd: profile.transpose()?,
        password_secret,
        ..BgpPeerSpec::new(address, remote as u32, local as u32)
    };
    spec.refuse_unknown(&["disableMP", "dualStackAddressFamily"]).map(|()| (peer, password))
}

pub fn convert(input: &Input, manifests: &mut Manifests) {
    for source in input.all("BGPPeer") {
        if let Some((peer, password)) = input.notes.attempt(source, || peer(input, source))
            && manifests.add_peer(&source.name(), peer, password) != source.name()
        {
            let why = "another peer in the input has its name, so it is numbered: check which of them each pool is for";
            input.notes.add(Fate::ToDo, source, why);
        }
    }
    for profile in input.all("BFDProfile") {
        if input.all("BGPPeer").all(|peer| peer.object["spec"]["bfdProfile"] != profile.name()) {
            input.notes.add(Fate::Unnecessary, profile, "no peer in the input uses it");
        } else {
            input.notes.converted(profile, "");
        }
    }
}
