//! One tracked connection, in the kernel's messages.

use std::net::IpAddr;

use holdfast_crds::{Address, Family, Port};
use netlink_packet_netfilter::NetfilterMessageInner::Conntrack;
use netlink_packet_netfilter::conntrack::ConntrackAttribute::{
    self, CtaProtoInfo, CtaStatus, CtaTimeout, CtaTupleOrig, CtaTupleReply,
};
use netlink_packet_netfilter::conntrack::{
    ConntrackMessage, IPTuple, ProtoInfo, ProtoInfoTCP, ProtoTuple, Protocol, Status, TCPFlags,
    Tuple,
};
use rtnetlink::packet_core::{DefaultNla, Emitable, NLA_F_NESTED, NLM_F_CREATE, NLM_F_EXCL};

use crate::linux::netfilter::{Message, Reply, protocol_family};
use crate::model::flow::{AnyFlow, Endpoint, Entry, Flow, Phase, Ports};

// From `linux/netfilter/nfnetlink_conntrack.h` and `nf_conntrack_tcp.h`. The library does not have
// these.
const NAT_SOURCE: u16 = 6;
const NAT_DESTINATION: u16 = 13;
const NAT_V4_ADDRESS: u16 = 1;
const NAT_V6_ADDRESS: u16 = 4;
const NAT_PORTS: u16 = 3;
const NAT_FIRST_PORT: u16 = 1;
pub const ESTABLISHED: u8 = 3;
pub const LAST_ACK: u8 = 6;
/// A copy does not know the windows. With this flag the kernel accepts packets outside them.
const BE_LIBERAL: u8 = 0x08;

/// Returns nothing for another protocol than TCP and UDP, and for an event that says nothing about the
/// state.
pub fn read(reply: &Reply) -> Option<Entry> {
    let (attributes, mut phase) = match reply.content()? {
        Conntrack(ConntrackMessage::New(attributes)) => (attributes, None),
        Conntrack(ConntrackMessage::Delete(attributes)) => (attributes, Some(Phase::Closed)),
        _ => return None,
    };
    let mut original = None;
    let mut reply = None;
    for attribute in &attributes {
        match attribute {
            CtaTupleOrig(tuple) => original = read_tuple(tuple),
            CtaTupleReply(tuple) => reply = read_tuple(tuple),
            CtaProtoInfo(infos) => phase = phase.or_else(|| read_phase(infos)),
            _ => {}
        }
    }
    let (protocol, client, front) = original?;
    let (_, backend, source) = reply?;
    let phase = match protocol {
        Protocol::Tcp => phase?,
        Protocol::Udp => Phase::Datagrams,
        _ => return None,
    };
    Some(Entry { flow: Flow { client, front, backend, source }, phase })
}

fn read_phase(infos: &[ProtoInfo]) -> Option<Phase> {
    let ProtoInfo::TCP(fields) = infos.first()? else { return None };
    fields.iter().find_map(|field| match field {
        ProtoInfoTCP::State(..ESTABLISHED) => Some(Phase::Opening),
        ProtoInfoTCP::State(ESTABLISHED..LAST_ACK) => Some(Phase::Open),
        ProtoInfoTCP::State(_) => Some(Phase::Closed),
        _ => None,
    })
}

fn read_tuple(tuple: &[Tuple]) -> Option<(Protocol, Endpoint, Endpoint)> {
    let [Tuple::Ip(ips), Tuple::Proto(ports)] = tuple else { return None };
    let [IPTuple::SourceAddress(from), IPTuple::DestinationAddress(to)] = ips[..] else {
        return None;
    };
    let [
        ProtoTuple::Protocol(protocol),
        ProtoTuple::SourcePort(from_port),
        ProtoTuple::DestinationPort(to_port),
    ] = ports[..]
    else {
        return None;
    };
    Some((protocol, Endpoint { ip: from, port: from_port }, Endpoint { ip: to, port: to_port }))
}

fn tuple(from: Endpoint, to: Endpoint) -> Vec<Tuple> {
    tuple_of(Protocol::Tcp, from, to)
}

fn tuple_of(protocol: Protocol, from: Endpoint, to: Endpoint) -> Vec<Tuple> {
    vec![
        Tuple::Ip(vec![IPTuple::SourceAddress(from.ip), IPTuple::DestinationAddress(to.ip)]),
        Tuple::Proto(vec![
            ProtoTuple::Protocol(protocol),
            ProtoTuple::SourcePort(from.port),
            ProtoTuple::DestinationPort(to.port),
        ]),
    ]
}

fn nested(kind: u16, inner: &[DefaultNla]) -> DefaultNla {
    let mut bytes = vec![0; inner.buffer_len()];
    inner.emit(&mut bytes);
    DefaultNla::new(kind | NLA_F_NESTED, bytes)
}

fn translation(kind: u16, to: Endpoint) -> ConntrackAttribute {
    let address = DefaultNla::new(
        if to.ip.is_ipv4() { NAT_V4_ADDRESS } else { NAT_V6_ADDRESS },
        Address(to.ip).octets(),
    );
    let port = nested(NAT_PORTS, &[DefaultNla::new(NAT_FIRST_PORT, to.port.to_be_bytes().into())]);
    ConntrackAttribute::Other(nested(kind, &[address, port]))
}

fn family(ip: IpAddr) -> i32 {
    protocol_family(Family::of(ip))
}

/// The kernel works the reply's addresses out from the two translations.
pub fn create(flow: &Flow, lifetime: u32) -> Message {
    let mut tcp = vec![ProtoInfoTCP::State(ESTABLISHED)];
    if let Ok(flags) = TCPFlags::parse(&[BE_LIBERAL, BE_LIBERAL]) {
        tcp.extend([ProtoInfoTCP::OriginalFlags(flags.clone()), ProtoInfoTCP::ReplyFlags(flags)]);
    }
    let attributes = vec![
        CtaTupleOrig(tuple(flow.client, flow.front)),
        CtaTupleReply(tuple(flow.front, flow.client)),
        CtaStatus(Status::Confirmed | Status::SeenReply | Status::Assured),
        CtaTimeout(lifetime),
        CtaProtoInfo(vec![ProtoInfo::TCP(tcp)]),
        translation(NAT_DESTINATION, flow.backend),
        translation(NAT_SOURCE, flow.source),
    ];
    Message::new(
        family(flow.client.ip),
        NLM_F_CREATE | NLM_F_EXCL,
        ConntrackMessage::New(attributes),
    )
}

/// Deletes the entry that packets from `from` to `to` belong to.
pub fn delete(from: Endpoint, to: Endpoint) -> Message {
    Message::new(family(from.ip), 0, ConntrackMessage::Delete(vec![CtaTupleOrig(tuple(from, to))]))
}

pub fn delete_entry(Entry { flow, phase }: &Entry) -> Message {
    let protocol = if *phase == Phase::Datagrams { Protocol::Udp } else { Protocol::Tcp };
    let original = CtaTupleOrig(tuple_of(protocol, flow.client, flow.front));
    Message::new(family(flow.client.ip), 0, ConntrackMessage::Delete(vec![original]))
}

pub fn get(from: Endpoint, to: Endpoint) -> Message {
    Message::new(family(from.ip), 0, ConntrackMessage::Get(vec![CtaTupleOrig(tuple(from, to))]))
}

fn read_ports(fields: &[ProtoTuple]) -> Option<(Port, Port)> {
    let [
        ProtoTuple::Protocol(protocol),
        ProtoTuple::SourcePort(from),
        ProtoTuple::DestinationPort(to),
    ] = *fields
    else {
        return None;
    };
    let protocol = match protocol {
        Protocol::Tcp => holdfast_crds::Protocol::Tcp,
        Protocol::Udp => holdfast_crds::Protocol::Udp,
        Protocol::Sctp => holdfast_crds::Protocol::Sctp,
        _ => return None,
    };
    Some((Port { port: from, protocol }, Port { port: to, protocol }))
}

/// The message that deletes the flow, if `must_go` picks it.
pub fn deletion_if(reply: &Reply, must_go: impl Fn(&AnyFlow) -> bool) -> Option<Message> {
    let Conntrack(ConntrackMessage::New(attributes)) = reply.content()? else { return None };
    let [CtaTupleOrig(original), CtaTupleReply(reply), ..] = &attributes[..] else { return None };
    let read = |tuple: &[Tuple]| {
        let [Tuple::Ip(ips), Tuple::Proto(ports), ..] = tuple else { return None };
        let [IPTuple::SourceAddress(from), IPTuple::DestinationAddress(to)] = ips[..] else {
            return None;
        };
        Some((from, to, read_ports(ports)))
    };
    let (client, front, ports) = read(original)?;
    let (destination, source, reply_ports) = read(reply)?;
    let ports = ports.zip(reply_ports).map(|((client, _), (destination, source))| Ports {
        client,
        destination,
        source: source.port,
    });
    let is_closed = attributes.iter().any(|attribute| matches!(attribute, CtaProtoInfo(infos) if read_phase(infos) == Some(Phase::Closed)));
    let is_redirected = front != destination;
    let flow = AnyFlow { client, destination, source, is_redirected, is_closed, ports };
    must_go(&flow).then(|| {
        Message::new(
            family(client),
            0,
            ConntrackMessage::Delete(vec![CtaTupleOrig(original.clone())]),
        )
    })
}
