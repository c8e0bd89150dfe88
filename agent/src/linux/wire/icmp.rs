//! The numbers of the ICMP messages that the agent sends or matches, in each family.

use holdfast_crds::Family;
use pnet_packet::icmp::IcmpTypes;
use pnet_packet::icmpv6::Icmpv6Types;

pub struct Icmp {
    pub protocol: i32,
    pub echo_request: u8,
    pub echo_reply: u8,
    /// The errors about a packet that could not be delivered, such as for its size.
    pub errors: &'static [u8],
    pub redirect: u8,
}

impl Icmp {
    pub const fn of(family: Family) -> Self {
        match family {
            Family::IPv4 => Self {
                protocol: libc::IPPROTO_ICMP,
                echo_request: IcmpTypes::EchoRequest.0,
                echo_reply: IcmpTypes::EchoReply.0,
                errors: &[IcmpTypes::DestinationUnreachable.0, IcmpTypes::TimeExceeded.0],
                redirect: IcmpTypes::RedirectMessage.0,
            },
            Family::IPv6 => Self {
                protocol: libc::IPPROTO_ICMPV6,
                echo_request: Icmpv6Types::EchoRequest.0,
                echo_reply: Icmpv6Types::EchoReply.0,
                errors: &[
                    Icmpv6Types::DestinationUnreachable.0,
                    Icmpv6Types::PacketTooBig.0,
                    Icmpv6Types::TimeExceeded.0,
                ],
                redirect: Icmpv6Types::Redirect.0,
            },
        }
    }
}
