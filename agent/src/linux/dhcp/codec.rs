//! The bytes of DHCP messages.
//!
//! A server is always asked to broadcast its IPv4 answers. So the MAC inside a message need not be
//! one that the node listens on.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use dhcproto::error::EncodeError;
use dhcproto::{Decodable, Encodable, v4, v6};
use holdfast_crds::{Address, Family};

use crate::model::dhcp::{Answer, Query, Verb, Verdict};

/// Relays drop shorter messages (RFC 1542, 2.1).
const SHORTEST_V4: usize = 300;
/// A DUID that is made of an Ethernet address (RFC 8415, 11.4).
const DUID_OF_MAC: [u8; 4] = [0, 3, 0, 1];
/// The flag that asks the server to update DNS (RFC 4704, 4.1).
const SERVER_UPDATES_DNS: u8 = 1;

pub fn encode(query: &Query) -> Result<Vec<u8>, EncodeError> {
    match query.family {
        Family::IPv4 => encode_v4(query),
        Family::IPv6 => encode_v6(query),
    }
}

fn encode_v4(
    Query { verb, transaction, client, address, server, .. }: &Query,
) -> Result<Vec<u8>, EncodeError> {
    use v4::{DhcpOption, MessageType, OptionCode};
    let none = Ipv4Addr::UNSPECIFIED;
    let address =
        address.and_then(|address| if let IpAddr::V4(ip) = address.0 { Some(ip) } else { None });
    let released = if *verb == Verb::Release { address } else { None };
    let mut message = v4::Message::new_with_id(
        *transaction,
        released.unwrap_or(none),
        none,
        none,
        none,
        &client.mac.0,
    );
    let kind = match verb {
        Verb::Discover => MessageType::Discover,
        Verb::Request | Verb::Renew => MessageType::Request,
        Verb::Release => MessageType::Release,
        Verb::Decline => MessageType::Decline,
    };
    let mut options = vec![DhcpOption::MessageType(kind)];
    if *verb != Verb::Release {
        options.extend(address.map(DhcpOption::RequestedIpAddress));
    }
    options.extend(client.id.clone().map(|id| DhcpOption::ClientIdentifier(id.into())));
    // A renewal has the form of a request after a reboot (RFC 2131, 4.3.2), because only that is
    // answered by broadcast.
    if *verb != Verb::Renew
        && let Some(&[a, b, c, d]) = server.as_deref()
    {
        options.push(DhcpOption::ServerIdentifier(Ipv4Addr::new(a, b, c, d)));
    }
    if !matches!(verb, Verb::Release | Verb::Decline) {
        message.set_flags(v4::Flags::default().set_broadcast());
        options.push(DhcpOption::Hostname(client.hostname.clone()));
        options.push(DhcpOption::ParameterRequestList(vec![
            OptionCode::SubnetMask,
            OptionCode::AddressLeaseTime,
        ]));
    }
    let mut bytes = message.set_opts(options.into_iter().collect()).to_vec()?;
    bytes.resize(bytes.len().max(SHORTEST_V4), 0);
    Ok(bytes)
}

fn encode_v6(
    Query { verb, transaction, client, address, server, .. }: &Query,
) -> Result<Vec<u8>, EncodeError> {
    use v6::{DhcpOption, IAAddr, IANA, MessageType, ORO, OptionCode, UnknownOption};
    let kind = match verb {
        Verb::Discover => MessageType::Solicit,
        Verb::Request => MessageType::Request,
        Verb::Renew => MessageType::Renew,
        Verb::Release => MessageType::Release,
        Verb::Decline => MessageType::Decline,
    };
    let [_, _, a, b, c, d] = client.mac.0;
    let mut association =
        IANA { id: u32::from_be_bytes([a, b, c, d]), t1: 0, t2: 0, opts: Default::default() };
    if let Some(Address(IpAddr::V6(addr))) = *address {
        association.opts.insert(DhcpOption::IAAddr(IAAddr {
            addr,
            preferred_life: 0,
            valid_life: 0,
            opts: Default::default(),
        }));
    }
    let duid = [&DUID_OF_MAC[..], &client.mac.0].concat();
    let mut options =
        vec![DhcpOption::ClientId(duid), DhcpOption::IANA(association), DhcpOption::ElapsedTime(0)];
    options.extend(server.clone().map(DhcpOption::ServerId));
    if !matches!(verb, Verb::Release | Verb::Decline) {
        // A name with no dot is left open, for the server to add its domain.
        let mut name = vec![SERVER_UPDATES_DNS];
        for label in client.hostname.split_terminator('.') {
            name.push(label.len() as u8);
            name.extend(label.bytes());
        }
        name.extend(client.hostname.contains('.').then_some(0));
        options.push(DhcpOption::Unknown(UnknownOption::new(OptionCode::ClientFqdn, name)));
        options.push(DhcpOption::ORO(ORO { opts: vec![OptionCode::SolMaxRt] }));
    }
    let mut message = v6::Message::new(kind);
    message.set_xid_num(*transaction);
    for option in options {
        message.opts_mut().insert(option);
    }
    message.to_vec()
}

pub fn decode(family: Family, bytes: &[u8]) -> Option<Answer> {
    match family {
        Family::IPv4 => decode_v4(bytes),
        Family::IPv6 => decode_v6(bytes),
    }
}

fn decode_v4(bytes: &[u8]) -> Option<Answer> {
    use v4::{DhcpOption, MessageType, OptionCode};
    let message = v4::Message::from_bytes(bytes).ok()?;
    let options = message.opts();
    let address = Address(message.yiaddr().into());
    let DhcpOption::ServerIdentifier(server) = options.get(OptionCode::ServerIdentifier)? else {
        return None;
    };
    let verdict = match (options.msg_type()?, options.get(OptionCode::AddressLeaseTime)) {
        (MessageType::Offer, _) => Verdict::Offer(address),
        (MessageType::Ack, Some(DhcpOption::AddressLeaseTime(time))) => {
            Verdict::Lease(address, Duration::from_secs((*time).into()))
        }
        (MessageType::Nak, _) => Verdict::Refusal,
        _ => return None,
    };
    Some(Answer { transaction: message.xid(), server: server.octets().into(), verdict })
}

fn decode_v6(bytes: &[u8]) -> Option<Answer> {
    use v6::{DhcpOption, MessageType, OptionCode};
    let message = v6::Message::from_bytes(bytes).ok()?;
    let DhcpOption::ServerId(server) = message.opts().get(OptionCode::ServerId)? else {
        return None;
    };
    let associations = message
        .opts()
        .iter()
        .filter_map(|option| if let DhcpOption::IANA(found) = option { Some(found) } else { None });
    let lease =
        associations.flat_map(|association| association.opts.iter()).find_map(
            |option| match option {
                DhcpOption::IAAddr(lease) if lease.valid_life > 0 => {
                    Some((Address(lease.addr.into()), lease.valid_life))
                }
                _ => None,
            },
        );
    let verdict = match (message.msg_type(), lease) {
        (MessageType::Advertise, Some((address, _))) => Verdict::Offer(address),
        (MessageType::Reply, Some((address, time))) => {
            Verdict::Lease(address, Duration::from_secs(time.into()))
        }
        (MessageType::Reply, None) => Verdict::Refusal,
        _ => return None,
    };
    Some(Answer { transaction: message.xid_num(), server: server.clone(), verdict })
}

#[cfg(test)]
mod tests {
    use holdfast_crds::dhcp::DhcpClient;

    use super::*;

    #[test]
    fn no_damaged_message_causes_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        for address in ["192.0.2.1", "2001:db8::1"].map(|text| text.parse::<Address>().unwrap()) {
            let client = DhcpClient { hostname: "web.example.org".into(), ..DhcpClient::default() };
            let family = address.family();
            let query = Query {
                verb: Verb::Request,
                transaction: 1,
                client,
                family,
                address: Some(address),
                server: Some(vec![1; 4]),
            };
            let whole = encode(&query).unwrap();
            assert_eq!(decode(family, &whole), None, "a client's message is no answer");
            for _ in 0..20_000 {
                let mut bytes = whole.clone();
                // The fixed part of a DHCPv4 message has no lengths to get wrong.
                let options = if family == Family::IPv4 { 240 } else { 0 };
                for _ in 0..4 {
                    bytes[random.usize(options..whole.len())] = random.u8(..) >> random.u8(..8);
                }
                decode(family, &bytes[..random.usize(options..=whole.len())]);
            }
        }
    }
}
