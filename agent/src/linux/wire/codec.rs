//! Frames as bytes: ARP (RFC 826, 5227), NDP (RFC 4861), ICMP echo and notices. Input is untrusted.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use holdfast_crds::{Address, Mac};
use pnet_packet::Packet;
use pnet_packet::arp::{ArpHardwareTypes, ArpOperations, ArpPacket};
use pnet_packet::ethernet::{EtherType, EtherTypes, EthernetPacket};
use pnet_packet::icmp::IcmpTypes;
use pnet_packet::icmp::echo_reply::EchoReplyPacket;
use pnet_packet::icmpv6::Icmpv6Types;
use pnet_packet::icmpv6::ndp::{NdpOptionTypes, NeighborAdvertFlags};
use pnet_packet::ip::IpNextHeaderProtocols;
use pnet_packet::ipv4::Ipv4Packet;
use pnet_packet::ipv6::Ipv6Packet;
use pnet_packet::util::ipv6_checksum;

use super::build::{self, ECHO_ID};
use super::trial;
use crate::model::frame::{Body, Frame, Notice, Priority};

pub const ARP: u16 = 0x0806;
pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86dd;
/// IEEE 802's first EtherType for local use. Others use it too, hence [`MAGIC`].
pub const NOTICE: u16 = 0x88b5;
/// The first bytes of a notice. The last of them is the version of the format.
pub const MAGIC: [u8; 4] = *b"HFS1";

pub const ECHO_REPLY_V6: u8 = Icmpv6Types::EchoReply.0;
pub const SOLICITATION: u8 = Icmpv6Types::NeighborSolicit.0;
pub const ADVERTISEMENT: u8 = Icmpv6Types::NeighborAdvert.0;

pub fn solicited_node(ip: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xff02_0000_0000_0000_0000_0001_ff00_0000 | (ip.to_bits() & 0xff_ffff))
}

pub fn encode(Frame { from, to, body }: Frame) -> Vec<u8> {
    let v4 = |ip| if let Some(IpAddr::V4(ip)) = ip { ip } else { Ipv4Addr::UNSPECIFIED };
    match body {
        Body::Solicit { target: IpAddr::V4(target), asker } => {
            build::arp_request(from, to, v4(asker), target)
        }
        Body::Announce { target: IpAddr::V4(target) } => {
            build::arp_request(from, to, target, target)
        }
        Body::Answer { target: IpAddr::V4(target), asker } => {
            build::arp_reply(from, to, (from, target), v4(asker))
        }
        Body::AnnounceByReply { target: IpAddr::V4(target) } => {
            build::arp_reply(from, to, (from, target), target)
        }
        Body::AnswerFor { holder, target: IpAddr::V4(target), asker } => {
            build::arp_reply(from, to, (holder, target), v4(Some(asker)))
        }
        Body::AnswerFor { holder, target: IpAddr::V6(target), asker } => {
            let asker = if let IpAddr::V6(asker) = asker { Some(asker) } else { None };
            build::advertisement(from, to, (holder, target), asker)
        }
        Body::Solicit { target: IpAddr::V6(target), asker } => {
            let source =
                if let Some(IpAddr::V6(asker)) = asker { asker } else { Ipv6Addr::UNSPECIFIED };
            let destination = if to == Mac::BROADCAST { solicited_node(target) } else { target };
            build::solicitation(from, to, source, destination, target)
        }
        Body::Answer { target: IpAddr::V6(target), asker: Some(IpAddr::V6(asker)) } => {
            build::advertisement(from, to, (from, target), Some(asker))
        }
        Body::Answer { target: IpAddr::V6(target), .. }
        | Body::Announce { target: IpAddr::V6(target) }
        | Body::AnnounceByReply { target: IpAddr::V6(target) } => {
            build::advertisement(from, to, (from, target), None)
        }
        Body::Echo { source, target } | Body::EchoReply { source, target } => {
            let is_reply = matches!(body, Body::EchoReply { .. });
            match (source, target) {
                (IpAddr::V6(source), IpAddr::V6(target)) => {
                    build::echo_v6(from, to, source, target, is_reply)
                }
                _ => build::echo_v4(from, to, v4(Some(source)), v4(Some(target)), is_reply),
            }
        }
        Body::Trial(address) => trial::encode(from, to, address),
        Body::Notice(address, notice) => {
            build::ethernet(from, to, EtherType(NOTICE), &encode_notice(address, notice))
        }
    }
}

/// docs/dev/internals.md has the format, which agents of every release must go on reading.
fn encode_notice(address: Address, notice: Notice) -> Vec<u8> {
    let flags = |priority: Priority| u8::from(priority.named) | u8::from(priority.healthy) << 1;
    let (kind, flags, term) = match notice {
        Notice::Ask => (1, 0, 0),
        Notice::Want(priority) => (2, flags(priority), priority.term),
        Notice::Have(priority) => (3, flags(priority), priority.term),
        Notice::NotMine => (4, 0, 0),
        Notice::Leftover => (5, 0, 0),
        Notice::Gone { term, freed } => (6, freed.into(), term),
    };
    let octets = address.octets();
    [&MAGIC[..], &[kind, flags], &term.to_be_bytes(), &[octets.len() as u8], &octets].concat()
}

fn decode_notice(bytes: &[u8]) -> Option<Body> {
    let (&[kind, flags], rest) = bytes.strip_prefix(&MAGIC)?.split_first_chunk()?;
    let (term, rest) = rest.split_first_chunk()?;
    let address = match rest.split_first()? {
        (4, rest) => IpAddr::from(*rest.first_chunk::<4>()?),
        (16, rest) => IpAddr::from(*rest.first_chunk::<16>()?),
        _ => return None,
    };
    let priority = Priority {
        term: i64::from_be_bytes(*term),
        named: flags & 1 != 0,
        healthy: flags & 2 != 0,
    };
    let notice = match kind {
        1 => Notice::Ask,
        2 => Notice::Want(priority),
        3 => Notice::Have(priority),
        4 => Notice::NotMine,
        5 => Notice::Leftover,
        6 => Notice::Gone { term: priority.term, freed: priority.named },
        _ => return None,
    };
    Some(Body::Notice(Address(address), notice))
}

/// Echo requests are the kernel's business, and are not decoded.
pub fn decode(bytes: &[u8]) -> Option<Frame> {
    let ethernet = EthernetPacket::new(bytes)?;
    let mut from = Mac(ethernet.get_source().octets());
    let to = Mac(ethernet.get_destination().octets());
    let payload = bytes.get(EthernetPacket::minimum_packet_size()..)?;
    let body = match ethernet.get_ethertype().0 {
        ARP => {
            let arp = ArpPacket::new(payload)?;
            let ethernet_ipv4 = (ArpHardwareTypes::Ethernet, EtherTypes::Ipv4, 6, 4);
            if (
                arp.get_hardware_type(),
                arp.get_protocol_type(),
                arp.get_hw_addr_len(),
                arp.get_proto_addr_len(),
            ) != ethernet_ipv4
            {
                return None;
            }
            // A router may answer for a virtual MAC from its own.
            from = Mac(arp.get_sender_hw_addr().octets());
            let sender = IpAddr::from(arp.get_sender_proto_addr());
            let target = IpAddr::from(arp.get_target_proto_addr());
            match arp.get_operation() {
                ArpOperations::Request | ArpOperations::Reply if sender == target => {
                    Body::Announce { target }
                }
                ArpOperations::Request => Body::Solicit { target, asker: specified(sender) },
                ArpOperations::Reply => Body::Answer { target: sender, asker: specified(target) },
                _ => return None,
            }
        }
        IPV4 | IPV6 if let Some(address) = returned_trial(payload) => Body::Trial(address),
        IPV4 => {
            let ip = Ipv4Packet::new(payload)
                .filter(|ip| ip.get_next_level_protocol() == IpNextHeaderProtocols::Icmp)?;
            let message = ip.packet().get(usize::from(ip.get_header_length()) * 4..)?;
            is_echo(message, IcmpTypes::EchoReply.0, ECHO_ID).then(|| Body::EchoReply {
                source: ip.get_source().into(),
                target: ip.get_destination().into(),
            })?
        }
        IPV6 => decode_icmp6(payload, &mut from)?,
        NOTICE => decode_notice(payload)?,
        _ => return None,
    };
    Some(Frame { from, to: if to.is_unicast() { to } else { Mac::BROADCAST }, body })
}

fn returned_trial(packet: &[u8]) -> Option<Address> {
    let (from, time_to_live, to): (IpAddr, _, IpAddr) = if packet.first()? >> 4 == 4 {
        let ip = Ipv4Packet::new(packet)?;
        (ip.get_source().into(), ip.get_ttl(), ip.get_destination().into())
    } else {
        let ip = Ipv6Packet::new(packet)?;
        (ip.get_source().into(), ip.get_hop_limit(), ip.get_destination().into())
    };
    trial::is_back(from, time_to_live).then_some(Address(to))
}

fn specified(ip: IpAddr) -> Option<IpAddr> {
    (!ip.is_unspecified()).then_some(ip)
}

/// Whether an ICMP or ICMPv6 message is an echo of this kind with this identifier.
pub fn is_echo(message: &[u8], kind: u8, id: [u8; 2]) -> bool {
    EchoReplyPacket::new(message).is_some_and(|echo| {
        echo.get_icmp_type().0 == kind
            && echo.get_icmp_code().0 == 0
            && echo.get_identifier().to_be_bytes() == id
    })
}

/// An advertisement that names a MAC counts as coming `from` that one, as with ARP.
fn decode_icmp6(payload: &[u8], from: &mut Mac) -> Option<Body> {
    let ip = Ipv6Packet::new(payload)
        .filter(|ip| ip.get_next_header() == IpNextHeaderProtocols::Icmpv6)?;
    let source = ip.get_source();
    let destination = ip.get_destination();
    let message =
        payload.get(Ipv6Packet::minimum_packet_size()..)?.get(..ip.get_payload_length().into())?;
    if is_echo(message, ECHO_REPLY_V6, ECHO_ID) {
        return Some(Body::EchoReply { source: source.into(), target: destination.into() });
    }
    let (&[kind, code, high, low, flags, ..], rest) = message.split_first_chunk::<8>()?;
    let target = IpAddr::from(*rest.first_chunk::<16>()?);
    // RFC 4861, 7.1: a hop limit of 255 shows that no router has passed the message on.
    let sum = ipv6_checksum(message, 1, &[], &source, &destination, IpNextHeaderProtocols::Icmpv6);
    if ip.get_hop_limit() != 255
        || code != 0
        || sum != u16::from_be_bytes([high, low])
        || source.is_multicast()
        || target.is_multicast()
    {
        return None;
    }
    if kind == ADVERTISEMENT
        && let Some(mac) = rest[16..]
            .strip_prefix(&[NdpOptionTypes::TargetLLAddr.0, 1])
            .and_then(<[u8]>::first_chunk)
    {
        *from = Mac(*mac);
    }
    match kind {
        SOLICITATION => Some(Body::Solicit { target, asker: specified(source.into()) }),
        ADVERTISEMENT if flags & NeighborAdvertFlags::Solicited == 0 => {
            Some(Body::Announce { target })
        }
        ADVERTISEMENT => Some(Body::Answer { target, asker: Some(destination.into()) }),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn frames() -> Vec<Frame> {
        let from = Mac([2, 0, 0, 0, 0, 1]);
        let peer = Mac([2, 0, 0, 0, 0, 2]);
        let priority = Priority { term: 1 << 41, named: true, healthy: false };
        let mut frames = Vec::new();
        for (vip, own) in [("192.0.2.64", "192.0.2.1"), ("2001:db8::64", "2001:db8::1")] {
            let (target, own): (IpAddr, IpAddr) = (vip.parse().unwrap(), own.parse().unwrap());
            let notices = [
                Notice::Ask,
                Notice::Want(priority),
                Notice::Have(priority),
                Notice::NotMine,
                Notice::Leftover,
                Notice::Gone { term: 7, freed: true },
            ];
            let unicast = [
                Body::Solicit { target, asker: Some(own) },
                Body::Answer { target, asker: Some(own) },
                Body::EchoReply { source: target, target: own },
            ];
            let unicast = unicast
                .into_iter()
                .chain(notices.map(|notice| Body::Notice(Address(target), notice)));
            frames.extend(unicast.map(|body| Frame { from, to: peer, body }));
            frames.extend(
                [Body::Solicit { target, asker: None }, Body::Announce { target }]
                    .map(|body| Frame { from, to: Mac::BROADCAST, body }),
            );
        }
        frames
    }

    #[test]
    fn what_is_sent_is_what_is_heard() {
        for frame in frames() {
            assert_eq!(decode(&encode(frame)), Some(frame));
        }
    }

    #[test]
    fn a_notice_has_the_bytes_that_released_agents_read() {
        let priority = Priority { term: 0x0102, named: true, healthy: true };
        for (notice, kind, flags, term) in [
            (Notice::Ask, 1, 0, [0, 0]),
            (Notice::Want(Priority { healthy: false, ..priority }), 2, 1, [1, 2]),
            (Notice::Have(priority), 3, 3, [1, 2]),
            (Notice::NotMine, 4, 0, [0, 0]),
            (Notice::Leftover, 5, 0, [0, 0]),
            (Notice::Gone { term: 7, freed: true }, 6, 1, [0, 7]),
        ] {
            let body = Body::Notice("192.0.2.64".parse().unwrap(), notice);
            let expected =
                [&b"\x88\xb5HFS1"[..], &[kind, flags], &[0; 6], &term, &[4, 192, 0, 2, 64]]
                    .concat();
            assert_eq!(
                encode(Frame { from: Mac([2; 6]), to: Mac::BROADCAST, body })[12..33],
                expected
            );
        }
    }

    #[test]
    fn a_solicitation_that_crossed_a_router_is_ignored() {
        let body = Body::Solicit { target: "2001:db8::64".parse().unwrap(), asker: None };
        let mut bytes = encode(Frame { from: Mac([2; 6]), to: Mac::BROADCAST, body });
        bytes[14 + 7] = 254;
        assert_eq!(decode(&bytes), None);
    }

    #[test]
    fn a_solicitation_for_a_multicast_address_is_ignored() {
        let body = Body::Solicit { target: "ff02::1".parse().unwrap(), asker: None };
        assert_eq!(decode(&encode(Frame { from: Mac([2; 6]), to: Mac::BROADCAST, body })), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(20_000))]

        #[test]
        fn a_damaged_frame_is_refused_or_means_something_that_can_be_said(
            frame in prop::sample::select(frames()),
            damage in prop::collection::vec((12..90_usize, any::<u8>()), 0..6),
            length in 0..120_usize,
        ) {
            let mut bytes = encode(frame);
            bytes.resize(length, 0xff);
            for (at, byte) in damage.into_iter().filter(|(at, _)| *at < length) {
                bytes[at] = byte;
            }
            if let Some(heard) = decode(&bytes) {
                prop_assert!(decode(&encode(heard)).is_some());
            }
        }
    }
}
