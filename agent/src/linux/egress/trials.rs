//! Tries this node's firewall, with packets like those that other nodes send it for an address.
//!
//! They go into the node's own end of the tunnel, and the last forward chain drops them.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr};

use holdfast_crds::{Address, Protocol};
use pnet_packet::Packet;
use pnet_packet::ethernet::EtherTypes;
use pnet_packet::ip::IpNextHeaderProtocols;
use pnet_packet::tcp::{self, MutableTcpPacket, TcpFlags};

use super::messages::Sender;
use crate::egress::trials::{self, Trial};
use crate::linux::firewall::egress::EgressTables;
use crate::linux::wire::build::{self, FITS};
use crate::linux::wire::udp;
use crate::model::egress::{EgressRules, Remote, TRIAL_MAC, mac_of};

const HOP_LIMIT: u8 = 63;

fn syn(trial: &Trial) -> MutableTcpPacket<'static> {
    let mut syn =
        MutableTcpPacket::owned(vec![0; MutableTcpPacket::minimum_packet_size()]).expect(FITS);
    syn.set_source(trial.source.port());
    syn.set_destination(trial.destination.port());
    syn.set_data_offset(5);
    syn.set_flags(TcpFlags::SYN);
    syn.set_window(u16::MAX);
    syn
}

fn frame(trial: &Trial, address: Address) -> Option<Vec<u8>> {
    let is_tcp = trial.protocol == Protocol::Tcp;
    let protocol = if is_tcp { IpNextHeaderProtocols::Tcp } else { IpNextHeaderProtocols::Udp };
    let mut syn = syn(trial);
    let mut datagram = udp::datagram(trial.source.port(), trial.destination.port(), &[]);
    let (kind, packet) = match (trial.source.ip(), trial.destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            syn.set_checksum(tcp::ipv4_checksum(&syn.to_immutable(), &from, &to));
            let payload = if is_tcp { syn.packet() } else { datagram.packet() };
            (EtherTypes::Ipv4, build::ipv4(from, to, HOP_LIMIT, protocol, payload))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            syn.set_checksum(tcp::ipv6_checksum(&syn.to_immutable(), &from, &to));
            datagram.set_checksum(pnet_packet::udp::ipv6_checksum(
                &datagram.to_immutable(),
                &from,
                &to,
            ));
            let payload = if is_tcp { syn.packet() } else { datagram.packet() };
            (EtherTypes::Ipv6, build::ipv6(from, to, HOP_LIMIT, protocol, payload))
        }
        _ => return None,
    };
    Some(build::ethernet(TRIAL_MAC, mac_of(address), kind, &packet))
}

#[derive(Default)]
pub struct Trials {
    sender: Sender,
    /// For each packet that has been sent, the addresses that it stands for. It has the first one's
    /// MAC.
    under_way: Option<Vec<Vec<Address>>>,
}

impl Trials {
    pub fn begin(&mut self, rules: &EgressRules) -> io::Result<()> {
        let Some(tunnel) = &rules.layout.cluster.tunnel else { return Ok(()) };
        let own_end = Remote { address: Ipv4Addr::LOCALHOST.into(), key: tunnel.key };
        let trials = trials::choose(rules);
        for frame in trials.iter().filter_map(|(trial, addresses)| frame(trial, addresses[0])) {
            self.sender.send(own_end, &frame)?;
        }
        self.under_way = Some(trials.into_values().collect());
        Ok(())
    }

    /// Whether each address's packet has passed. One that found no route tells nothing.
    pub fn finish(&mut self, tables: &mut EgressTables) -> Option<BTreeMap<Address, bool>> {
        let under_way = self.under_way.take()?;
        let [tried, passed] =
            if under_way.is_empty() { Default::default() } else { tables.trials() };
        let mut results = BTreeMap::new();
        for addresses in under_way {
            let mac = mac_of(addresses[0]);
            if tried.contains(&mac) {
                results
                    .extend(addresses.into_iter().map(|address| (address, passed.contains(&mac))));
            }
        }
        Some(results)
    }
}
