//! The packet with which two nodes try whether they can pass clients' packets to each other.
//!
//! It is a TCP reset from an address that no host has, so nothing answers it. The firewalls pass it
//! back and forth until its time to live is 0, which no router would let it reach.

use std::net::IpAddr;

use holdfast_crds::{Address, Family, Mac};
use pnet_packet::ethernet::EtherTypes;
use pnet_packet::tcp::TcpFlags;

use super::build;
use crate::model::flow::Endpoint;
use crate::model::frame::{DUMMY_V4, DUMMY_V6};

/// The other node passes it back, then this one, and then the other again.
const TIME_TO_LIVE: u8 = 3;
const DISCARD_PORT: u16 = 9;

pub fn source(family: Family) -> Address {
    Address(if family == Family::IPv4 { DUMMY_V4.into() } else { DUMMY_V6.into() })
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
