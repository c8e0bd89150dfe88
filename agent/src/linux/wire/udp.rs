//! Whole Ethernet frames that carry a UDP datagram.

use std::net::{SocketAddrV4, SocketAddrV6};

use holdfast_crds::{Family, Mac};
use pnet_packet::Packet;
use pnet_packet::ethernet::{EtherTypes, EthernetPacket};
use pnet_packet::ip::IpNextHeaderProtocols;
use pnet_packet::ipv4::Ipv4Packet;
use pnet_packet::ipv6::Ipv6Packet;
use pnet_packet::udp::{self, MutableUdpPacket, UdpPacket};

use super::build::{self, FITS};

const HOP_LIMIT: u8 = 64;

pub fn datagram(source: u16, destination: u16, payload: &[u8]) -> MutableUdpPacket<'static> {
    let length = UdpPacket::minimum_packet_size() + payload.len();
    let mut datagram = MutableUdpPacket::owned(vec![0; length]).expect(FITS);
    datagram.set_source(source);
    datagram.set_destination(destination);
    datagram.set_length(length as u16);
    datagram.set_payload(payload);
    datagram
}

pub fn over_ipv4(
    from: Mac,
    to: Mac,
    (source, target): (SocketAddrV4, SocketAddrV4),
    payload: &[u8],
) -> Vec<u8> {
    let mut datagram = datagram(source.port(), target.port(), payload);
    datagram.set_checksum(udp::ipv4_checksum(&datagram.to_immutable(), source.ip(), target.ip()));
    let packet = build::ipv4(
        *source.ip(),
        *target.ip(),
        HOP_LIMIT,
        IpNextHeaderProtocols::Udp,
        datagram.packet(),
    );
    build::ethernet(from, to, EtherTypes::Ipv4, &packet)
}

pub fn over_ipv6(
    from: Mac,
    to: Mac,
    (source, target): (SocketAddrV6, SocketAddrV6),
    payload: &[u8],
) -> Vec<u8> {
    let mut datagram = datagram(source.port(), target.port(), payload);
    // Zero would say that there is no checksum, which IPv6 does not allow.
    let sum = udp::ipv6_checksum(&datagram.to_immutable(), source.ip(), target.ip());
    datagram.set_checksum(if sum == 0 { u16::MAX } else { sum });
    let packet =
        build::ipv6(*source.ip(), *target.ip(), 1, IpNextHeaderProtocols::Udp, datagram.packet());
    build::ethernet(from, to, EtherTypes::Ipv6, &packet)
}

/// The payload of a frame that has passed the filter of a UDP socket, and so has no IP options.
pub fn payload(family: Family, frame: &[u8]) -> Option<&[u8]> {
    let ip = if family == Family::IPv4 {
        Ipv4Packet::minimum_packet_size()
    } else {
        Ipv6Packet::minimum_packet_size()
    };
    let datagram = frame.get(EthernetPacket::minimum_packet_size() + ip..)?;
    datagram.get(UdpPacket::minimum_packet_size()..UdpPacket::new(datagram)?.get_length().into())
}
