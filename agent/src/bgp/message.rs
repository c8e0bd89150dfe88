//! BGP messages (RFC 4271, 4760, 4724, 6793, 8950), built with netgauze.

use std::net::{IpAddr, Ipv4Addr};

use holdfast_crds::Family;
use holdfast_crds::bgp::Community;
use ipnet::IpNet;
use netgauze_bgp_pkt::capabilities::*;
use netgauze_bgp_pkt::nlri::{Ipv4Unicast, Ipv4UnicastAddress, Ipv6Unicast, Ipv6UnicastAddress};
use netgauze_bgp_pkt::open::{BgpOpenMessage, BgpOpenMessageParameter};
use netgauze_bgp_pkt::path_attribute::*;
use netgauze_bgp_pkt::update::BgpUpdateMessage;
use netgauze_bgp_pkt::wire::deserializer::BgpParsingContext;
use netgauze_bgp_pkt::{BgpMessage, community};
use netgauze_iana::address_family::{AddressFamily, AddressType};
use netgauze_parse_utils::reader::SliceReader;
use netgauze_parse_utils::traits::ParseFromWithOneInput;

use super::table::Path;
use crate::model::router::Peer;

/// This number stands for a four-octet AS number where only two fit.
const AS_TRANS: u16 = 23456;
const FAMILIES: [AddressType; 2] = [AddressType::Ipv4Unicast, AddressType::Ipv6Unicast];
/// The length of an OPEN's header, version, AS, hold time and identifier.
const BEFORE_PARAMETERS: usize = 28;
/// The type of the optional parameter that holds capabilities, and the codes of those that matter
/// here.
const CAPABILITIES: u8 = 2;
const MULTIPROTOCOL: u8 = 1;
const EXTENDED_NEXT_HOP: u8 = 5;
const FOUR_OCTET_AS: u8 = 65;
const UNICAST: u8 = 1;

/// What a router's OPEN says.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub asn: u32,
    pub hold_time: u16,
    pub families: [bool; 2],
    four_octet: bool,
    /// The router takes IPv4 routes with an IPv6 next hop.
    pub extended_next_hop: bool,
}

fn short(asn: u32) -> u16 {
    asn.try_into().unwrap_or(AS_TRANS)
}

/// `restarted` says that this process has had no session with the router, which may still have the
/// last one's routes.
pub fn open(peer: &Peer, id: Ipv4Addr, restarted: bool) -> BgpMessage {
    let asn = peer.spec.local_asn as u32;
    let mut capabilities = Vec::from(FAMILIES.map(|family| {
        BgpCapability::MultiProtocolExtensions(MultiProtocolExtensionsCapability::new(family))
    }));
    capabilities.extend([
        BgpCapability::RouteRefresh,
        BgpCapability::FourOctetAs(FourOctetAsCapability::new(asn)),
    ]);
    if peer.spec.address.0.is_ipv6() {
        let encoding = ExtendedNextHopEncoding::new(AddressType::Ipv4Unicast, AddressFamily::IPv6);
        capabilities.push(BgpCapability::ExtendedNextHopEncoding(
            ExtendedNextHopEncodingCapability::new([encoding]),
        ));
    }
    capabilities.extend(peer.restart_time().map(|time| {
        // The kernel goes on forwarding without the agent.
        let families = FAMILIES.map(|family| GracefulRestartAddressFamily::new(true, family));
        BgpCapability::GracefulRestartCapability(GracefulRestartCapability::new(
            restarted,
            false,
            time.as_secs() as u16,
            families,
        ))
    }));
    let parameters = [BgpOpenMessageParameter::new_capabilities(capabilities)];
    BgpMessage::Open(BgpOpenMessage::new(
        short(asn),
        peer.hold_time().as_secs() as u16,
        id,
        parameters,
    ))
}

pub fn read_open(message: &[u8]) -> Result<Offer, String> {
    let (fixed, parameters) =
        message.split_at_checked(BEFORE_PARAMETERS).ok_or("it is cut short")?;
    // RFC 5492, 3 says to ignore a capability that is not understood. netgauze fails on those, or
    // loses its place among the rest, so it gets the message without any.
    let mut bare = [fixed, &[0]].concat();
    bare[16..18].copy_from_slice(&(BEFORE_PARAMETERS as u16 + 1).to_be_bytes());
    let parsed = BgpMessage::parse(&mut SliceReader::new(&bare), &mut BgpParsingContext::default());
    let BgpMessage::Open(open) = parsed.map_err(|error| error.to_string())? else {
        return Err("it is no OPEN".into());
    };
    let mut offer = Offer {
        asn: open.my_asn4(),
        hold_time: open.hold_time(),
        families: [false; 2],
        four_octet: false,
        extended_next_hop: false,
    };
    let mut multiprotocol = false;
    for capability in capabilities(parameters).ok_or("its optional parameters are cut short")? {
        match capability {
            (MULTIPROTOCOL, value) => {
                multiprotocol = true;
                if let &[0, afi @ (1 | 2), _, UNICAST] = value {
                    offer.families[usize::from(afi - 1)] = true;
                }
            }
            (FOUR_OCTET_AS, &[a, b, c, d]) => {
                offer.asn = u32::from_be_bytes([a, b, c, d]);
                offer.four_octet = true;
            }
            (EXTENDED_NEXT_HOP, value) => {
                offer.extended_next_hop |=
                    value.chunks(6).any(|entry| entry == [0, 1, 0, UNICAST, 0, 2])
            }
            _ => {}
        }
    }
    offer.families[0] |= !multiprotocol;
    Ok(offer)
}

/// Each capability's code and value. `parameters` begins with their length, and may have the long
/// form of RFC 9072.
fn capabilities(parameters: &[u8]) -> Option<Vec<(u8, &[u8])>> {
    let parameters = match parameters {
        [1..=255, 255, _, _, rest @ ..] => entries(rest, 2)?,
        [length, rest @ ..] => entries(rest.get(..usize::from(*length))?, 1)?,
        [] => return None,
    };
    let mut all = Vec::new();
    for (_, value) in parameters.into_iter().filter(|(kind, _)| *kind == CAPABILITIES) {
        all.extend(entries(value, 1)?);
    }
    Some(all)
}

/// Splits a list whose entries are a type, a length of `length_size` bytes, and a value.
fn entries(mut bytes: &[u8], length_size: usize) -> Option<Vec<(u8, &[u8])>> {
    let mut all = Vec::new();
    while let Some((kind, rest)) = bytes.split_first() {
        let (length, rest) = rest.split_at_checked(length_size)?;
        let (value, rest) = rest
            .split_at_checked(length.iter().fold(0, |sum, byte| sum << 8 | usize::from(*byte)))?;
        all.push((*kind, value));
        bytes = rest;
    }
    Some(all)
}

fn nlri(prefixes: &[IpNet]) -> (Box<[Ipv4UnicastAddress]>, Box<[Ipv6UnicastAddress]>) {
    let mut v4 = Vec::new();
    let mut v6 = Vec::new();
    for prefix in prefixes {
        match *prefix {
            IpNet::V4(net) => {
                v4.extend(Ipv4Unicast::from_net(net).map(|net| Ipv4UnicastAddress::new(None, net)))
            }
            IpNet::V6(net) => {
                v6.extend(Ipv6Unicast::from_net(net).map(|net| Ipv6UnicastAddress::new(None, net)))
            }
        }
    }
    (v4.into(), v6.into())
}

fn attribute(value: PathAttributeValue) -> Option<PathAttribute> {
    use PathAttributeValue::*;
    let (optional, transitive, long) = match value {
        MpReach(_) | MpUnreach(_) => (true, false, true),
        MultiExitDiscriminator(_) => (true, false, false),
        Communities(_) | LargeCommunities(_) | As4Path(_) => (true, true, true),
        _ => (false, true, false),
    };
    PathAttribute::from(optional, transitive, false, long, value).ok()
}

/// A withdrawal of no prefixes is the End-of-RIB marker.
pub fn withdrawal(family: Family, prefixes: &[IpNet]) -> BgpMessage {
    let (v4, nlri) = nlri(prefixes);
    let unreachable = (family == Family::IPv6)
        .then_some(PathAttributeValue::MpUnreach(MpUnreach::Ipv6Unicast { nlri }));
    BgpMessage::Update(BgpUpdateMessage::new(
        v4,
        Vec::from_iter(unreachable.and_then(attribute)),
        [],
    ))
}

pub fn announcement(
    peer: &Peer,
    offer: Offer,
    path: &Path,
    next_hop: IpAddr,
    prefixes: &[IpNet],
) -> BgpMessage {
    let asn = peer.spec.local_asn as u32;
    let sequence = AsPathSegmentType::AsSequence;
    let hops = if peer.is_internal() { None } else { Some(vec![asn; path.prepend as usize + 1]) };
    let wide: Box<[_]> =
        hops.iter().map(|hops| As4PathSegment::new(sequence, hops.clone())).collect();
    let narrow = hops
        .iter()
        .map(|hops| As2PathSegment::new(sequence, vec![short(asn); hops.len()]))
        .collect();
    let as_path = if offer.four_octet {
        AsPath::As4PathSegments(wide.clone())
    } else {
        AsPath::As2PathSegments(narrow)
    };
    let mut standard = Vec::new();
    let mut large = Vec::new();
    for community in &path.communities {
        match *community {
            Community::Standard(value) => standard.push(community::Community::new(value)),
            Community::Large([a, b, c]) => large.push(community::LargeCommunity::new(a, b, c)),
        }
    }
    let (mut v4, v6) = nlri(prefixes);
    let (plain_hop, reach) = match next_hop {
        IpAddr::V4(hop) => (Some(NextHop::new(hop)), None),
        IpAddr::V6(hop) if v4.is_empty() => (
            None,
            Some(MpReach::Ipv6Unicast { next_hop_global: hop, next_hop_local: None, nlri: v6 }),
        ),
        IpAddr::V6(_) => (
            None,
            Some(MpReach::Ipv4Unicast {
                next_hop,
                next_hop_local: None,
                nlri: std::mem::take(&mut v4),
            }),
        ),
    };
    let attributes = [
        Some(PathAttributeValue::Origin(Origin::IGP)),
        Some(PathAttributeValue::AsPath(as_path)),
        plain_hop.map(PathAttributeValue::NextHop),
        path.med.map(|med| {
            PathAttributeValue::MultiExitDiscriminator(MultiExitDiscriminator::new(med))
        }),
        peer.is_internal()
            .then(|| PathAttributeValue::LocalPreference(LocalPreference::new(path.local_pref))),
        (!standard.is_empty()).then(|| PathAttributeValue::Communities(Communities::new(standard))),
        reach.map(PathAttributeValue::MpReach),
        (!offer.four_octet && short(asn) == AS_TRANS && !wide.is_empty())
            .then(|| PathAttributeValue::As4Path(As4Path::new(wide))),
        (!large.is_empty())
            .then(|| PathAttributeValue::LargeCommunities(LargeCommunities::new(large))),
    ];
    BgpMessage::Update(BgpUpdateMessage::new(
        [],
        attributes.into_iter().flatten().filter_map(attribute).collect::<Vec<_>>(),
        v4,
    ))
}

/// A router's NOTIFICATION in plain words.
pub fn explain(code: u8, subcode: u8) -> String {
    let meaning = match (code, subcode) {
        (2, 2) => "it expects another AS number from this node: correct localAsn, or the router",
        (2, 3) => "it refuses this node's identifier: set routerId",
        (2, 6) => "it refuses the hold time: change holdTime",
        (2, 7) => "it needs a capability or an address family that is not offered",
        (3, _) => "it refuses an announcement",
        (4, _) => "it heard nothing from this node for the hold time",
        (6, 1) => "it has had too many routes: raise its prefix limit",
        (6, 2 | 4) => "its administrator has shut down or reset the session",
        (6, 3 | 5) => "it has no neighbour configured at this node's address",
        (6, 10) => "its BFD session went down",
        _ => "see its log",
    };
    format!("the router ended the session with error {code}/{subcode}: {meaning}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An OPEN of AS 70000 that offers `extra`, then both families and IPv6 next hops.
    fn open_with(extra: &[u8], long_form: bool) -> Vec<u8> {
        let ours = [
            &[1, 4, 0, 1, 0, 1][..],
            &[1, 4, 0, 2, 0, 1],
            &[65, 4, 0, 1, 0x11, 0x70],
            &[5, 12, 0, 1, 0, 5, 0, 2, 0, 1, 0, 1, 0, 2],
        ];
        let all = [extra, &ours.concat()].concat();
        let length = all.len() as u8;
        let parameter = if long_form {
            vec![255, 255, 0, length + 3, 2, 0, length]
        } else {
            vec![length + 2, 2, length]
        };
        let body = [&[1, 4, 0x5b, 0xa0, 0, 90, 192, 0, 2, 254][..], &parameter, &all].concat();
        [&[0xff; 16][..], &(18 + body.len() as u16).to_be_bytes(), &body].concat()
    }

    #[test]
    fn capabilities_that_are_not_understood_are_ignored() {
        for (case, extra) in [
            ("none", &[][..]),
            ("multicast VPN", &[1, 4, 0, 1, 0, 5]),
            ("SR policy", &[1, 4, 0, 2, 0, 73]),
            ("an unassigned family", &[1, 4, 0x77, 0x77, 0, 99]),
            ("multiple labels", &[8, 4, 0, 1, 4, 3]),
            ("graceful restart for multicast VPN", &[64, 6, 0, 120, 0, 1, 5, 0]),
            ("an unassigned code", &[200, 3, 1, 2, 3]),
        ] {
            for long_form in [false, true] {
                let offer = read_open(&open_with(extra, long_form))
                    .unwrap_or_else(|error| panic!("{case}: {error}"));
                let read = (
                    offer.asn,
                    offer.hold_time,
                    offer.families,
                    offer.four_octet,
                    offer.extended_next_hop,
                );
                assert_eq!(read, (70_000, 90, [true; 2], true, true), "{case}");
            }
        }
        assert!(read_open(&open_with(&[200, 200], false)).unwrap_err().contains("cut short"));
    }
}
