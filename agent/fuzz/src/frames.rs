//! ARP, NDP, pings and notices on a link, the replies to routed pings, and hints.

use std::net::IpAddr;

use holdfast_agent::linux::wire::{codec, hints, ping};
use holdfast_agent::model::frame::{Body, Frame, Notice, Priority};
use holdfast_crds::{Address, Family, Mac};
use pnet_packet::icmpv6::{self, MutableIcmpv6Packet};
use pnet_packet::ipv6::Ipv6Packet;

const ETHERNET_HEADER: usize = 14;
const IPV6_HEADER: usize = 40;

/// Returns whether the input is a frame.
pub fn run(input: &[u8]) -> bool {
    // A raw socket delivers an IPv4 packet with its header, and an IPv6 packet without.
    for (family, start) in
        [(Family::IPv4, ETHERNET_HEADER), (Family::IPv6, ETHERNET_HEADER + IPV6_HEADER)]
    {
        let packet = input.get(start..).unwrap_or_default();
        ping::is_reply(family, packet);
        hints::decode(family, packet);
    }
    if let Some(mended) = with_right_checksum(input) {
        survives_a_round_trip(&mended);
    }
    survives_a_round_trip(input)
}

fn survives_a_round_trip(bytes: &[u8]) -> bool {
    let Some(heard) = codec::decode(bytes) else { return false };
    let bytes = codec::encode(heard);
    let mut expected = heard;
    // NDP for a multicast address is sent to that group's MAC, whichever MAC it has arrived at.
    if bytes.starts_with(&[0x33, 0x33]) {
        expected.to = Mac::BROADCAST;
    }
    assert_eq!(codec::decode(&bytes), Some(expected));
    true
}

/// A fuzzer seldom finds the checksum of ICMPv6 by itself.
fn with_right_checksum(input: &[u8]) -> Option<Vec<u8>> {
    let ip = Ipv6Packet::new(input.get(ETHERNET_HEADER..)?)?;
    let mut bytes = input.to_vec();
    let payload =
        bytes[ETHERNET_HEADER + IPV6_HEADER..].get_mut(..ip.get_payload_length().into())?;
    let mut message = MutableIcmpv6Packet::new(payload)?;
    let sum = icmpv6::checksum(&message.to_immutable(), &ip.get_source(), &ip.get_destination());
    message.set_checksum(sum);
    Some(bytes)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let from = Mac([2, 0, 0, 0, 0, 1]);
    let priority = Priority { term: 1 << 41, named: true, healthy: false };
    let mut seeds = Vec::new();
    for pair in [["192.0.2.64", "192.0.2.1"], ["2001:db8::64", "2001:db8::1"]] {
        let [target, own] = pair.map(|text| text.parse::<IpAddr>().unwrap());
        let notices = [
            Notice::Ask,
            Notice::Want(priority),
            Notice::Have(priority),
            Notice::NotMine,
            Notice::Leftover,
            Notice::Gone { term: 7, freed: true },
        ];
        let mut bodies = vec![
            Body::Solicit { target, asker: None },
            Body::Solicit { target, asker: Some(own) },
            Body::Answer { target, asker: Some(own) },
            Body::Announce { target },
            Body::EchoReply { source: target, target: own },
        ];
        bodies.extend(notices.map(|notice| Body::Notice(Address(target), notice)));
        for body in bodies {
            for to in [Mac([2, 0, 0, 0, 0, 2]), Mac::BROADCAST] {
                seeds.push(codec::encode(Frame { from, to, body }));
            }
        }
    }
    seeds
}
