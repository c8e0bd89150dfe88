//! What the kernel must do to send pods' traffic out with an address.
//!
//! The holder gives its own pods' packets the address at once. Any other node gives them its source
//! for the tunnel, and routes them into that. The inner frame's destination MAC names the address,
//! and the holder translates the source a second time. docs/dev/internals.md has the whole way.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;
use std::sync::Arc;

use holdfast_crds::egress::{PORT_RANGES, Tunnel};
use holdfast_crds::{Address, Family, Mac, Port, names};
use ipnet::IpNet;

/// A packet for the tunnel has this bit in its mark, and the number of its way in the bits below.
/// It has them only while it is routed, so that no other program's rules meet them.
pub const MARK_BIT: u32 = 0x1000;
pub const MARK_MASK: u32 = 0x1fff;
pub const REPLY_MARK: u32 = MARK_BIT;
/// Cilium's marks for IPsec begin above this number.
pub const LAST_WAY: u32 = 0xcff;

/// Every frame in the tunnel has a multicast destination. The kernel forwards no such frame unless
/// a rule has taken it, so a node whose rules were flushed drops them.
pub const REPLY_MAC: Mac = Mac([3, 0, 0, 0, 0, 0]);

/// The source MAC of the frames with which a node tries its own firewall.
pub const TRIAL_MAC: Mac = Mac([2, 0, 0, 0, 0, 1]);

/// The destination MAC of the frames that are to leave with an address.
pub fn mac_of(address: Address) -> Mac {
    let [a, b, c, d, e, ..] = names::stable_hash(&address.name()).to_le_bytes();
    Mac([3, a, b, c, d, e])
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EgressRules {
    pub layout: EgressLayout,
    /// The pods' addresses that each egress address selects.
    pub members: Arc<BTreeMap<Address, BTreeSet<IpAddr>>>,
    /// The addresses of all of the node's pods of which it is known who selects them.
    pub known: Arc<BTreeSet<IpAddr>>,
    /// The egress addresses that may select a pod which is not among those yet.
    pub pending: BTreeSet<Address>,
    /// The node at the end of each way.
    pub remotes: BTreeMap<Way, Remote>,
    /// Stands for the pods and the traffic that are selected. The kernel keeps it, so that the next
    /// agent can tell whether the disk is behind.
    pub fingerprint: u32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct EgressLayout {
    /// The first rule that fits a packet gets it.
    pub rules: Vec<EgressRule>,
    pub cluster: Arc<Cluster>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Cluster {
    /// The destinations that are never touched unless an entry lists them: pods, nodes, and what
    /// stays on a link.
    pub inside: Vec<IpNet>,
    pub pod_networks: Vec<IpNet>,
    /// This node's own addresses, and those of the others.
    pub own_ips: BTreeSet<IpAddr>,
    pub node_ips: BTreeSet<IpAddr>,
    /// The addresses of the nodes whose agents have no tunnel.
    pub without_tunnel: BTreeSet<IpAddr>,
    /// This node's end of the tunnel.
    pub tunnel: Option<Tunnel>,
    pub mtu: u16,
    /// The node behind each source in the tunnel.
    pub senders: BTreeMap<IpAddr, Remote>,
}

/// Another node's end of the tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    pub address: IpAddr,
    pub key: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct EgressRule {
    pub address: Address,
    pub traffic: Arc<Traffic>,
    /// This node is in the address's plan, so it translates what other nodes send for it.
    pub is_served: bool,
    /// This node has the address, or drains it.
    pub has_connections: bool,
    /// The place of the pool's gateway in the list of gateways.
    pub gateway: Option<usize>,
    /// Copies of connections may still be on their way into the kernel.
    pub awaits_copies: bool,
    pub exit: Exit,
    /// The ways to the former holders that still serve their connections.
    pub draining: Vec<Way>,
}

/// The packets that an address takes from the pods that it selects.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Traffic {
    pub destinations: Vec<IpNet>,
    /// The destinations that lie within the cluster. They count because the entry lists them.
    pub listed_inside: Vec<IpNet>,
    pub excluded: Vec<IpNet>,
    pub ports: Vec<Port>,
    pub source_ports: Vec<Port>,
}

/// Where the new connections of this node's pods go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    /// They are dropped, because there is no way to the holder.
    Closed,
    Direct {
        port_range: u8,
    },
    Tunnel(Way),
}

/// One route into the tunnel. It carries the connections of one address that have their source
/// ports in one range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Way {
    /// The way for replies has the number 0.
    pub number: u32,
    pub address: Address,
    pub port_range: u8,
}

/// The low bits of a way's next hop have its range of ports.
pub const PORT_RANGE_BITS: u8 = 0x0f;

fn next_hop(family: Family, bits: u32) -> IpAddr {
    match family {
        Family::IPv4 => Ipv4Addr::from_bits(0xf000_0000 | bits).into(),
        Family::IPv6 => Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(bits)).into(),
    }
}

/// The made-up neighbour that stands for [`REPLY_MAC`].
pub fn reply_hop(family: Family) -> IpAddr {
    next_hop(family, 1)
}

impl Way {
    pub fn mark(self) -> u32 {
        MARK_BIT | self.number
    }

    /// The made-up neighbour that stands for the address's MAC. It differs from that of any earlier
    /// way with the same number, so the rules can tell when a route is out of date.
    pub fn next_hop(self) -> IpAddr {
        let [.., a, b] = mac_of(self.address).0;
        let salt = u32::from(u16::from_be_bytes([a, b]) >> 5);
        next_hop(self.address.family(), salt << 16 | self.number << 4 | u32::from(self.port_range))
    }
}

impl EgressRule {
    /// The way for each range of source ports whose connections a former holder serves.
    ///
    /// A holder at rest goes back from a small range to the first. So the node that drains the first
    /// range also has whatever connections live on in ranges that no node has now.
    pub fn drained_ports(&self) -> impl Iterator<Item = (&'static RangeInclusive<u16>, Way)> {
        let current = match self.exit {
            Exit::Closed => None,
            Exit::Direct { port_range } | Exit::Tunnel(Way { port_range, .. }) => Some(port_range),
        };
        let drain_of = |range| self.draining.iter().find(|way| way.port_range == range);
        let others = PORT_RANGES.iter().zip(0..).filter(move |(_, range)| Some(*range) != current);
        others.filter_map(move |(ports, range)| Some((ports, *drain_of(range).or(drain_of(0))?)))
    }
}

impl Cluster {
    /// The source that this node's pods have in the tunnel.
    pub fn source(&self, family: Family) -> Option<IpAddr> {
        Some(self.tunnel.as_ref()?.sources.iter().find(|source| source.family() == family)?.0)
    }
}

impl EgressRules {
    pub fn is_in_use(&self) -> bool {
        !self.layout.rules.is_empty()
    }

    pub fn uses(&self, family: Family) -> bool {
        self.layout.rules.iter().any(|rule| rule.address.family() == family)
    }

    /// The rules that select each pod, in their order.
    pub fn by_pod(&self) -> BTreeMap<IpAddr, Vec<&EgressRule>> {
        let mut by_pod = BTreeMap::<_, Vec<_>>::new();
        for rule in &self.layout.rules {
            for pod in self.members.get(&rule.address).into_iter().flatten() {
                by_pod.entry(*pod).or_default().push(rule);
            }
        }
        by_pod
    }
}

/// What the thread that writes the rules has found.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// The last agent has left rules with this fingerprint.
    Installed(u32),
    /// The kernel has taken the rules, or has refused them for this reason.
    Applied(Result<(), String>),
    /// The node has tried its own firewall. For each address, the packet has passed or not.
    Tried(BTreeMap<Address, bool>),
}
