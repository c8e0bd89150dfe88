//! What agents say and hear on a link, apart from how it is encoded.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use holdfast_crds::{Address, Mac};

/// Sources that no host has: the dummy address of RFC 7600, and one of the discard prefix of RFC 6666.
pub const DUMMY_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
pub const DUMMY_V6: Ipv6Addr = Ipv6Addr::new(0x100, 0, 0, 0, 0, 0, 0, 1);

pub fn dummy_source(like: IpAddr) -> IpAddr {
    if like.is_ipv4() { DUMMY_V4.into() } else { DUMMY_V6.into() }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub from: Mac,
    /// [`Mac::BROADCAST`] also stands for the multicast groups of NDP.
    pub to: Mac,
    pub body: Body,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Body {
    /// An ARP request or a neighbour solicitation. One with no asker is a probe.
    Solicit {
        target: IpAddr,
        asker: Option<IpAddr>,
    },
    /// An ARP reply or a neighbour advertisement.
    Answer {
        target: IpAddr,
        asker: Option<IpAddr>,
    },
    /// Gratuitous ARP or an unsolicited neighbour advertisement.
    Announce {
        target: IpAddr,
    },
    /// Gratuitous ARP in the form of a reply. It is heard as an `Announce`.
    AnnounceByReply {
        target: IpAddr,
    },
    /// An answer that names the holder's MAC, and not its sender's. It is heard as an `Answer` from
    /// the holder.
    AnswerFor {
        holder: Mac,
        target: IpAddr,
        asker: IpAddr,
    },
    Echo {
        source: IpAddr,
        target: IpAddr,
    },
    EchoReply {
        source: IpAddr,
        target: IpAddr,
    },
    Notice(Address, Notice),
    /// A packet for the address that two nodes' firewalls pass back and forth as they would a
    /// client's. Only its sender hears it, when it has come back for the last time.
    Trial(Address),
}

/// What one agent tells another about an address. Failover works without notices, but they settle
/// in one round trip what pings and ARP leave open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// Do you have it?
    Ask,
    /// I am about to claim it.
    Want(Priority),
    Have(Priority),
    NotMine,
    /// My node has it, but another program put it there.
    Leftover,
    /// I have let go, and this is the newest plan that I know of.
    Gone {
        term: i64,
        freed: bool,
    },
}

/// How strong a node's claim to an address is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Priority {
    pub term: i64,
    /// The plan of that term names the node as holder.
    pub named: bool,
    /// The node can serve the address. Only a control-plane address's holder may not.
    pub healthy: bool,
}

impl Priority {
    /// Both sides of a conflict compute the same winner. Between equals, the lower MAC wins.
    pub fn outranks(self, mac: Mac, other: Priority, other_mac: Mac) -> bool {
        (self.healthy, self.term, self.named, other_mac)
            > (other.healthy, other.term, other.named, mac)
    }
}

impl Frame {
    /// The frame as its receivers decode it.
    pub fn as_heard(self) -> Self {
        match self.body {
            Body::AnnounceByReply { target } => Self { body: Body::Announce { target }, ..self },
            Body::AnswerFor { holder, target, asker } => {
                Self { from: holder, body: Body::Answer { target, asker: Some(asker) }, ..self }
            }
            _ => self,
        }
    }
}

impl Body {
    pub fn is_arp(self) -> bool {
        matches!(self, Self::Solicit { target, .. } | Self::Answer { target, .. } | Self::Announce { target } | Self::AnnounceByReply { target } | Self::AnswerFor { target, .. } if target.is_ipv4())
    }
}
