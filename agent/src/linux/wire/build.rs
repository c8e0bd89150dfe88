//! Whole Ethernet frames of each kind that the agent sends.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use holdfast_crds::Mac;
use pnet_packet::arp::{ArpHardwareTypes, ArpOperation, ArpOperations, MutableArpPacket};
use pnet_packet::ethernet::{EtherType, EtherTypes, MutableEthernetPacket};
use pnet_packet::icmp::{self, IcmpTypes};
use pnet_packet::icmpv6::ndp::{
    MutableNeighborAdvertPacket, MutableNeighborSolicitPacket, NdpOption, NdpOptionType,
    NdpOptionTypes, NeighborAdvertFlags,
};
use pnet_packet::icmpv6::{self, Icmpv6Type, Icmpv6Types, MutableIcmpv6Packet};
use pnet_packet::ip::{IpNextHeaderProtocol, IpNextHeaderProtocols};
use pnet_packet::ipv4::{self, Ipv4Flags, MutableIpv4Packet};
use pnet_packet::ipv6::MutableIpv6Packet;
use pnet_packet::tcp::{self, MutableTcpPacket};
use pnet_packet::{Packet, util};

use crate::model::flow::Endpoint;

/// The identifier of the agent's pings.
pub const ECHO_ID: [u8; 2] = *b"HF";
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);
const SHORTEST_FRAME: usize = 60;
/// The sizes of a solicitation or an advertisement, and of the option that holds a MAC.
const NDP: usize = 24;
const MAC_OPTION: usize = 8;
pub const FITS: &str = "the buffer has the packet's size";

pub fn ethernet(from: Mac, to: Mac, kind: EtherType, payload: &[u8]) -> Vec<u8> {
    let mut bytes =
        vec![0; SHORTEST_FRAME.max(MutableEthernetPacket::minimum_packet_size() + payload.len())];
    let mut frame = MutableEthernetPacket::new(&mut bytes).expect(FITS);
    frame.set_source(from.0.into());
    frame.set_destination(to.0.into());
    frame.set_ethertype(kind);
    frame.set_payload(payload);
    bytes
}

pub fn arp_request(from: Mac, to: Mac, sender: Ipv4Addr, target: Ipv4Addr) -> Vec<u8> {
    arp(ArpOperations::Request, from, to, (from, sender), target)
}

/// `sender` is the pair that the reply teaches, which need not have the frame's own source.
pub fn arp_reply(from: Mac, to: Mac, sender: (Mac, Ipv4Addr), target: Ipv4Addr) -> Vec<u8> {
    arp(ArpOperations::Reply, from, to, sender, target)
}

fn arp(
    operation: ArpOperation,
    from: Mac,
    to: Mac,
    sender: (Mac, Ipv4Addr),
    target: Ipv4Addr,
) -> Vec<u8> {
    let mut arp =
        MutableArpPacket::owned(vec![0; MutableArpPacket::minimum_packet_size()]).expect(FITS);
    arp.set_hardware_type(ArpHardwareTypes::Ethernet);
    arp.set_protocol_type(EtherTypes::Ipv4);
    arp.set_hw_addr_len(6);
    arp.set_proto_addr_len(4);
    arp.set_operation(operation);
    arp.set_sender_hw_addr(sender.0.0.into());
    arp.set_sender_proto_addr(sender.1);
    if operation == ArpOperations::Reply {
        // A gratuitous reply has its sender's MAC in both places (RFC 5944, 4.6).
        let asker = if sender.1 == target { sender.0 } else { to };
        arp.set_target_hw_addr(asker.0.into());
    }
    arp.set_target_proto_addr(target);
    ethernet(from, to, EtherTypes::Arp, arp.packet())
}

fn mac_option(option_type: NdpOptionType, mac: Mac) -> NdpOption {
    NdpOption { option_type, length: 1, data: mac.0.into() }
}

pub fn solicitation(
    from: Mac,
    to: Mac,
    source: Ipv6Addr,
    destination: Ipv6Addr,
    target: Ipv6Addr,
) -> Vec<u8> {
    // RFC 4861, 4.3: a solicitation from the unspecified address must not carry a MAC.
    let has_mac = !source.is_unspecified();
    let mut message =
        MutableNeighborSolicitPacket::owned(vec![0; if has_mac { NDP + MAC_OPTION } else { NDP }])
            .expect(FITS);
    message.set_target_addr(target);
    if has_mac {
        message.set_options(&[mac_option(NdpOptionTypes::SourceLLAddr, from)]);
    }
    ndp(from, to, source, destination, Icmpv6Types::NeighborSolicit, message.packet())
}

/// With no `asker`, the advertisement is unsolicited and goes to all nodes.
pub fn advertisement(
    from: Mac,
    to: Mac,
    (owner, target): (Mac, Ipv6Addr),
    asker: Option<Ipv6Addr>,
) -> Vec<u8> {
    let mut message = MutableNeighborAdvertPacket::owned(vec![0; NDP + MAC_OPTION]).expect(FITS);
    message.set_flags(
        NeighborAdvertFlags::Override | asker.map_or(0, |_| NeighborAdvertFlags::Solicited),
    );
    message.set_target_addr(target);
    message.set_options(&[mac_option(NdpOptionTypes::TargetLLAddr, owner)]);
    ndp(from, to, target, asker.unwrap_or(ALL_NODES), Icmpv6Types::NeighborAdvert, message.packet())
}

fn ndp(
    from: Mac,
    to: Mac,
    source: Ipv6Addr,
    destination: Ipv6Addr,
    kind: Icmpv6Type,
    message: &[u8],
) -> Vec<u8> {
    let [.., a, b, c, d] = destination.octets();
    let to = if destination.is_multicast() { Mac([0x33, 0x33, a, b, c, d]) } else { to };
    ethernet(from, to, EtherTypes::Ipv6, &icmp_v6(source, destination, 255, kind, message))
}

/// An echo request or reply. ICMPv6 has the same layout as ICMP, but its checksum must be replaced.
pub fn echo(kind: u8, id: [u8; 2], data: &[u8]) -> Vec<u8> {
    let bytes = [&[0; 8], data].concat();
    let mut message = icmp::echo_request::MutableEchoRequestPacket::owned(bytes).expect(FITS);
    message.set_icmp_type(icmp::IcmpType(kind));
    message.set_identifier(u16::from_be_bytes(id));
    message.set_checksum(util::checksum(message.packet(), 1));
    message.packet().into()
}

/// The packet's time to live is 1, so that no router passes it on.
pub fn echo_v4(
    from: Mac,
    to: Mac,
    source: Ipv4Addr,
    destination: Ipv4Addr,
    is_reply: bool,
) -> Vec<u8> {
    let kind = if is_reply { IcmpTypes::EchoReply } else { IcmpTypes::EchoRequest };
    let message = echo(kind.0, ECHO_ID, &[]);
    ethernet(
        from,
        to,
        EtherTypes::Ipv4,
        &ipv4(source, destination, 1, IpNextHeaderProtocols::Icmp, &message),
    )
}

pub fn ipv4(
    source: Ipv4Addr,
    destination: Ipv4Addr,
    ttl: u8,
    protocol: IpNextHeaderProtocol,
    payload: &[u8],
) -> Vec<u8> {
    let length = MutableIpv4Packet::minimum_packet_size() + payload.len();
    let mut ip = MutableIpv4Packet::owned(vec![0; length]).expect(FITS);
    ip.set_version(4);
    ip.set_header_length(5);
    ip.set_total_length(length as u16);
    ip.set_flags(Ipv4Flags::DontFragment);
    ip.set_ttl(ttl);
    ip.set_next_level_protocol(protocol);
    ip.set_source(source);
    ip.set_destination(destination);
    ip.set_checksum(ipv4::checksum(&ip.to_immutable()));
    ip.set_payload(payload);
    ip.packet().into()
}

pub fn echo_v6(
    from: Mac,
    to: Mac,
    source: Ipv6Addr,
    destination: Ipv6Addr,
    is_reply: bool,
) -> Vec<u8> {
    let kind = if is_reply { Icmpv6Types::EchoReply } else { Icmpv6Types::EchoRequest };
    ethernet(
        from,
        to,
        EtherTypes::Ipv6,
        &icmp_v6(source, destination, 1, kind, &echo(kind.0, ECHO_ID, &[])),
    )
}

fn icmp_v6(
    source: Ipv6Addr,
    destination: Ipv6Addr,
    hop_limit: u8,
    kind: Icmpv6Type,
    message: &[u8],
) -> Vec<u8> {
    let mut message = MutableIcmpv6Packet::owned(message.into()).expect(FITS);
    message.set_icmpv6_type(kind);
    message.set_checksum(icmpv6::checksum(&message.to_immutable(), &source, &destination));
    ipv6(source, destination, hop_limit, IpNextHeaderProtocols::Icmpv6, message.packet())
}

pub fn ipv6(
    source: Ipv6Addr,
    destination: Ipv6Addr,
    hop_limit: u8,
    protocol: IpNextHeaderProtocol,
    payload: &[u8],
) -> Vec<u8> {
    let mut bytes = vec![0; MutableIpv6Packet::minimum_packet_size() + payload.len()];
    let mut ip = MutableIpv6Packet::new(&mut bytes).expect(FITS);
    ip.set_version(6);
    ip.set_payload_length(payload.len() as u16);
    ip.set_next_header(protocol);
    ip.set_hop_limit(hop_limit);
    ip.set_source(source);
    ip.set_destination(destination);
    ip.set_payload(payload);
    bytes
}

/// An IP packet with a TCP segment that has nothing but these flags. Both ends must be of one family.
pub fn tcp(from: Endpoint, to: Endpoint, flags: u8, hop_limit: u8) -> Option<Vec<u8>> {
    let mut segment =
        MutableTcpPacket::owned(vec![0; MutableTcpPacket::minimum_packet_size()]).expect(FITS);
    segment.set_source(from.port);
    segment.set_destination(to.port);
    segment.set_data_offset(5);
    segment.set_flags(flags);
    match (from.ip, to.ip) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            segment.set_checksum(tcp::ipv4_checksum(&segment.to_immutable(), &from, &to));
            Some(ipv4(from, to, hop_limit, IpNextHeaderProtocols::Tcp, segment.packet()))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            segment.set_checksum(tcp::ipv6_checksum(&segment.to_immutable(), &from, &to));
            Some(ipv6(from, to, hop_limit, IpNextHeaderProtocols::Tcp, segment.packet()))
        }
        _ => None,
    }
}
