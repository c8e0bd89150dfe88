//! A DHCP server's answers, as whole frames of either family.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV4, SocketAddrV6};

use dhcproto::{Decodable, Encodable, v4, v6};
use holdfast_agent::linux::dhcp::codec;
use holdfast_agent::linux::wire::udp;
use holdfast_agent::model::dhcp::{Query, Verb};
use holdfast_crds::dhcp::DhcpClient;
use holdfast_crds::{Family, Mac};

const SERVER: Mac = Mac([2, 0, 0, 0, 0, 254]);

/// Returns whether the input is an answer.
pub fn run(input: &[u8]) -> bool {
    let mut is_answer = false;
    for family in Family::ALL {
        let answer = udp::payload(family, input).and_then(|bytes| codec::decode(family, bytes));
        is_answer |= answer.is_some();
    }
    is_answer
}

/// The agent encodes only queries, so each seed is a request that has been turned into an answer.
pub fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for kind in [v4::MessageType::Offer, v4::MessageType::Ack, v4::MessageType::Nak] {
        let mut message = v4::Message::from_bytes(&request("192.0.2.64")).unwrap();
        message.set_opcode(v4::Opcode::BootReply).set_yiaddr([192, 0, 2, 64]);
        message.opts_mut().insert(v4::DhcpOption::MessageType(kind));
        message.opts_mut().insert(v4::DhcpOption::AddressLeaseTime(3600));
        let [source, target] = [67, 68].map(|port| SocketAddrV4::new(Ipv4Addr::BROADCAST, port));
        let payload = message.to_vec().unwrap();
        seeds.push(udp::over_ipv4(SERVER, Mac::BROADCAST, (source, target), &payload));
    }
    for kind in [v6::MessageType::Advertise, v6::MessageType::Reply] {
        let mut message = v6::Message::from_bytes(&request("2001:db8::64")).unwrap();
        message.set_msg_type(kind);
        if let Some(v6::DhcpOption::IANA(association)) =
            message.opts_mut().get_mut(v6::OptionCode::IANA)
            && let Some(v6::DhcpOption::IAAddr(lease)) =
                association.opts.get_mut(v6::OptionCode::IAAddr)
        {
            lease.valid_life = 3600;
        }
        let [source, target] =
            [547, 546].map(|port| SocketAddrV6::new(Ipv6Addr::LOCALHOST, port, 0, 0));
        let payload = message.to_vec().unwrap();
        seeds.push(udp::over_ipv6(SERVER, Mac::BROADCAST, (source, target), &payload));
    }
    seeds
}

fn request(address: &str) -> Vec<u8> {
    let address: holdfast_crds::Address = address.parse().unwrap();
    let query = Query {
        verb: Verb::Request,
        transaction: 1,
        client: DhcpClient { hostname: "web.example.org".into(), ..DhcpClient::default() },
        family: address.family(),
        address: Some(address),
        server: Some(vec![192, 0, 2, 254]),
    };
    codec::encode(&query).unwrap()
}
