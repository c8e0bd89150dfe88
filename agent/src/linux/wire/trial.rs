//! The packet with which two nodes try whether they can pass clients' packets to each other.
//!
//! It is a TCP reset from an address that no host has, so nothing answers it. The firewalls pass it
//! back and forth until its time to live is 0, which no router would let it reach.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use holdfast_crds::{Address, Family, Mac};
use pnet_packet::ethernet::EtherTypes;
use pnet_packet::tcp::TcpFlags;

use super::build;
use crate::model::flow::Endpoint;

/// The dummy address of RFC 7600, and one of the discard prefix of RFC 6666.
pub const SOURCE_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
pub const SOURCE_V6: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1);
/// The other node passes it back, then this one, and then the other again.
const TIME_TO_LIVE: u8 = 3;
const DISCARD_PORT: u16 = 9;

pub fn source(family: Family) -> Address {
    Address(if family == Family::IPv4 { SOURCE_V4.into() } else { SOURCE_V6.into() })
}

pub fn encode(from: Mac, to: Mac, address: Address) -> Vec<u8> {
    let [sender, receiver] =
        [source(address.family()), address].map(|end| Endpoint { ip: end.0, port: DISCARD_PORT });
    let packet = build::tcp(sender, receiver, TcpFlags::RST, TIME_TO_LIVE).unwrap_or_default();
    build::ethernet(
        from,
        to,
        if address.0.is_ipv4() { EtherTypes::Ipv4 } else { EtherTypes::Ipv6 },
        &packet,
    )
}

pub fn is_back(from: IpAddr, time_to_live: u8) -> bool {
    time_to_live == 0 && from == source(Family::of(from)).0
}
