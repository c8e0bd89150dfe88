//! Forgetting the connections to a backend, so that their clients are reset instead of waiting.

use std::io;
use std::net::SocketAddr;

use holdfast_crds::Family;
use netlink_packet_netfilter::NetfilterMessageInner;
use netlink_packet_netfilter::conntrack::ConntrackAttribute::{CtaTupleOrig, CtaTupleReply};
use netlink_packet_netfilter::conntrack::{ConntrackMessage, IPTuple, ProtoTuple, Tuple};
use rtnetlink::packet_core::NLM_F_DUMP;

use super::netlink::{Message, Netfilter};
use super::nft::protocol_family;

fn has(tuple: &[Tuple], ip: IPTuple, port: ProtoTuple) -> bool {
    tuple.iter().any(|part| matches!(part, Tuple::Ip(ips) if ips.contains(&ip)))
        && tuple.iter().any(|part| matches!(part, Tuple::Proto(ports) if ports.contains(&port)))
}

/// It reads the whole table, so it belongs on a thread of its own.
pub fn forget(front: SocketAddr, backend: SocketAddr) -> io::Result<()> {
    let family = protocol_family(Family::of(front.ip()));
    let (mut netfilter, mut doomed) = (Netfilter::open()?, Vec::new());
    netfilter.ask(&Message::new(family, NLM_F_DUMP, ConntrackMessage::Get(Vec::new())), |reply| {
        let Some(NetfilterMessageInner::Conntrack(ConntrackMessage::New(entry))) = reply.content() else { return };
        let is_from_backend = entry.iter().any(|attribute| {
            matches!(attribute, CtaTupleReply(tuple) if has(tuple, IPTuple::SourceAddress(backend.ip()), ProtoTuple::SourcePort(backend.port())))
        });
        let to_front = entry.into_iter().find(|attribute| {
            matches!(attribute, CtaTupleOrig(tuple) if has(tuple, IPTuple::DestinationAddress(front.ip()), ProtoTuple::DestinationPort(front.port())))
        });
        doomed.extend(to_front.filter(|_| is_from_backend));
    })?;
    for tuple in doomed {
        match netfilter.ask(&Message::new(family, 0, ConntrackMessage::Delete(vec![tuple])), |_| {}) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
