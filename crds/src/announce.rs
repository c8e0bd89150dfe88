//! The ways in which an address is made known to the network.

use crate::pool::RoutingTable;

/// What `Settings::announce` reads from an assignment. Match on it with no wildcard, so that a new
/// way fails to compile wherever it needs a decision.
#[derive(Clone, Debug, PartialEq)]
pub enum Announce {
    /// Holdfast only allocates the address, and no node has it.
    None,
    /// One node answers ARP and NDP. With `also_bgp`, that node advertises the address to routers
    /// too.
    Layer2 { also_bgp: bool },
    /// The agents advertise the address in their own BGP sessions.
    Bgp { single_active: bool },
    /// A routing daemon on each node finds the address in this table.
    Table { table: RoutingTable, single_active: bool },
    /// A later release has written these names.
    Unknown(String),
}

impl Announce {
    pub fn is_layer2(&self) -> bool {
        match self {
            Self::Layer2 { .. } => true,
            Self::None | Self::Bgp { .. } | Self::Table { .. } | Self::Unknown(_) => false,
        }
    }

    /// Whether the address depends on the agents' own BGP sessions.
    pub fn is_bgp(&self) -> bool {
        self.is_routed() && self.table().is_none()
    }

    /// Whether routers choose among the nodes, so that no node claims the address on a link.
    pub fn is_routed(&self) -> bool {
        self.single_active().is_some()
    }

    /// Whether routers send clients to every node of the plan.
    pub fn is_multipath(&self) -> bool {
        self.single_active() == Some(false)
    }

    /// Whether routers must prefer the holder. The answer is absent unless the address is routed.
    pub fn single_active(&self) -> Option<bool> {
        match self {
            Self::Bgp { single_active } | Self::Table { single_active, .. } => Some(*single_active),
            Self::None | Self::Layer2 { .. } | Self::Unknown(_) => None,
        }
    }

    pub fn table(&self) -> Option<RoutingTable> {
        match self {
            Self::Table { table, .. } => Some(*table),
            Self::None | Self::Layer2 { .. } | Self::Bgp { .. } | Self::Unknown(_) => None,
        }
    }
}
