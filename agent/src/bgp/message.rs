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

/// Stands for a four-octet AS number where only two fit.
const AS_TRANS: u16 = 23456;
const FAMILIES: [AddressType; 2] = [AddressType::Ipv4Unicast, AddressType::Ipv6Unicast];

/// What a router's OPEN says.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub asn: u32,
    pub hold_time: u16,
    pub families: [bool; 2],
    four_octet: bool,
    /// It takes IPv4 routes with an IPv6 next hop.
    pub extended_next_hop: bool,
}

fn short(asn: u32) -> u16 {
    asn.try_into().unwrap_or(AS_TRANS)
}

/// `restarted`: this process has had no session with the router, which may still have the last one's routes.
pub fn open(peer: &Peer, id: Ipv4Addr, restarted: bool) -> BgpMessage {
    let asn = peer.spec.local_asn as u32;
    let mut capabilities = Vec::from(
        FAMILIES.map(|family| BgpCapability::MultiProtocolExtensions(MultiProtocolExtensionsCapability::new(family))),
    );
    capabilities.extend([BgpCapability::RouteRefresh, BgpCapability::FourOctetAs(FourOctetAsCapability::new(asn))]);
    if peer.spec.address.0.is_ipv6() {
        let encoding = ExtendedNextHopEncoding::new(AddressType::Ipv4Unicast, AddressFamily::IPv6);
        capabilities.push(BgpCapability::ExtendedNextHopEncoding(ExtendedNextHopEncodingCapability::new([encoding])));
    }
    capabilities.extend(peer.spec.graceful_restart.map(|time| {
        // The kernel goes on forwarding without the agent.
        let families = FAMILIES.map(|family| GracefulRestartAddressFamily::new(true, family));
        BgpCapability::GracefulRestartCapability(GracefulRestartCapability::new(
            restarted,
            false,
            time.0.as_secs() as u16,
            families,
        ))
    }));
    let parameters = [BgpOpenMessageParameter::new_capabilities(capabilities)];
    BgpMessage::Open(BgpOpenMessage::new(short(asn), peer.hold_time().as_secs() as u16, id, parameters))
}

pub fn read_open(message: &[u8]) -> Result<Offer, String> {
    let parsed = BgpMessage::parse(&mut SliceReader::new(message), &mut BgpParsingContext::default());
    let BgpMessage::Open(open) = parsed.map_err(|error| error.to_string())? else { return Err("it is no OPEN".into()) };
    let mut offer = Offer {
        asn: open.my_asn4(),
        hold_time: open.hold_time(),
        families: [false; 2],
        four_octet: false,
        extended_next_hop: false,
    };
    let mut multiprotocol = false;
    for capability in open.capabilities() {
        match capability {
            BgpCapability::MultiProtocolExtensions(offered) => {
                multiprotocol = true;
                for (is_offered, family) in offer.families.iter_mut().zip(FAMILIES) {
                    *is_offered |= family == offered.address_type();
                }
            }
            BgpCapability::FourOctetAs(_) => offer.four_octet = true,
            BgpCapability::ExtendedNextHopEncoding(_) => offer.extended_next_hop = true,
            _ => {}
        }
    }
    offer.families[0] |= !multiprotocol;
    Ok(offer)
}

fn nlri(prefixes: &[IpNet]) -> (Box<[Ipv4UnicastAddress]>, Box<[Ipv6UnicastAddress]>) {
    let (mut v4, mut v6) = (Vec::new(), Vec::new());
    for prefix in prefixes {
        match *prefix {
            IpNet::V4(net) => v4.extend(Ipv4Unicast::from_net(net).map(|net| Ipv4UnicastAddress::new(None, net))),
            IpNet::V6(net) => v6.extend(Ipv6Unicast::from_net(net).map(|net| Ipv6UnicastAddress::new(None, net))),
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

/// With no prefixes it is the End-of-RIB marker.
pub fn withdrawal(family: Family, prefixes: &[IpNet]) -> BgpMessage {
    let (v4, nlri) = nlri(prefixes);
    let unreachable =
        (family == Family::IPv6).then_some(PathAttributeValue::MpUnreach(MpUnreach::Ipv6Unicast { nlri }));
    BgpMessage::Update(BgpUpdateMessage::new(v4, Vec::from_iter(unreachable.and_then(attribute)), []))
}

pub fn announcement(peer: &Peer, offer: Offer, path: &Path, next_hop: IpAddr, prefixes: &[IpNet]) -> BgpMessage {
    let (asn, sequence) = (peer.spec.local_asn as u32, AsPathSegmentType::AsSequence);
    let hops = Some(vec![asn; path.prepend as usize + 1]).filter(|_| !peer.is_internal());
    let wide: Box<[_]> = hops.iter().map(|hops| As4PathSegment::new(sequence, hops.clone())).collect();
    let narrow = hops.iter().map(|hops| As2PathSegment::new(sequence, vec![short(asn); hops.len()])).collect();
    let as_path =
        if offer.four_octet { AsPath::As4PathSegments(wide.clone()) } else { AsPath::As2PathSegments(narrow) };
    let (mut standard, mut large) = (Vec::new(), Vec::new());
    for community in &path.communities {
        match *community {
            Community::Standard(value) => standard.push(community::Community::new(value)),
            Community::Large([a, b, c]) => large.push(community::LargeCommunity::new(a, b, c)),
        }
    }
    let (mut v4, v6) = nlri(prefixes);
    let (plain_hop, reach) = match next_hop {
        IpAddr::V4(hop) => (Some(NextHop::new(hop)), None),
        IpAddr::V6(hop) if v4.is_empty() => {
            (None, Some(MpReach::Ipv6Unicast { next_hop_global: hop, next_hop_local: None, nlri: v6 }))
        }
        IpAddr::V6(_) => {
            (None, Some(MpReach::Ipv4Unicast { next_hop, next_hop_local: None, nlri: std::mem::take(&mut v4) }))
        }
    };
    let attributes = [
        Some(PathAttributeValue::Origin(Origin::IGP)),
        Some(PathAttributeValue::AsPath(as_path)),
        plain_hop.map(PathAttributeValue::NextHop),
        path.med.map(|med| PathAttributeValue::MultiExitDiscriminator(MultiExitDiscriminator::new(med))),
        peer.is_internal().then(|| PathAttributeValue::LocalPreference(LocalPreference::new(path.local_pref))),
        (!standard.is_empty()).then(|| PathAttributeValue::Communities(Communities::new(standard))),
        reach.map(PathAttributeValue::MpReach),
        (!offer.four_octet && short(asn) == AS_TRANS && !wide.is_empty())
            .then(|| PathAttributeValue::As4Path(As4Path::new(wide))),
        (!large.is_empty()).then(|| PathAttributeValue::LargeCommunities(LargeCommunities::new(large))),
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
