//! What the tracker is told, and what it reports. The tracker runs on a thread of its own, so that
//! it never delays a failover.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use holdfast_crds::connections::{DrainProgress, Replication};
use holdfast_crds::{Address, Port};

use crate::model::network::LinkId;

#[derive(Debug, PartialEq)]
pub enum Order {
    Role(Address, Option<ConnectionRole>),
    Endpoints(PeerEndpoints),
    /// Forget the connections that are left of a drain. That waits for the next reading of the
    /// kernel's table.
    EndDrain(Address),
    /// Clients send to this node, so an `EndDrain` that is still waiting would hit their new
    /// connections. Call it off.
    CancelEndDrain(Address),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PeerEndpoints {
    pub contacts: BTreeMap<String, Contact>,
    /// The other nodes' own addresses.
    pub node_ips: BTreeSet<IpAddr>,
    /// The links that do not lead to this node's pods.
    pub outward: BTreeSet<LinkId>,
}

/// This node's part in an address's connections.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConnectionRole {
    pub holding: bool,
    /// The id of this node's drain.
    pub drain: Option<i64>,
    /// The ports whose clients with affinity the drain waits for, each with its timeout.
    pub kept_clients: Vec<(Port, u32)>,
    /// There are partners only if the connections are replicated.
    pub partners: Option<Partners>,
}

/// None of the names is this node's.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Partners {
    /// This node is the holder or a standby, and so takes copies.
    pub is_planned: bool,
    /// The node that gets this node's connections after a planned move.
    pub holder: Option<String>,
    /// The nodes that get copies while this node has the address.
    pub receivers: Vec<String>,
    /// Copies are taken only from these.
    pub senders: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Contact {
    pub at: SocketAddr,
    pub key: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrackerStatus {
    /// There is a channel only while the tracker replicates.
    pub channel: Option<Replication>,
    pub draining: BTreeMap<Address, DrainProgress>,
    /// The addresses that this node holds, and whose copies are all in the kernel.
    pub settled: BTreeSet<Address>,
    pub replicas: usize,
    pub overflows: u64,
}

impl ConnectionRole {
    /// Whether `sender` may give this node copies. A holder takes only those that a former holder
    /// transfers.
    pub fn takes_from(&self, sender: &str, is_transfer: bool) -> bool {
        let is_known = |partners: &Partners| {
            partners.is_planned && partners.senders.iter().any(|known| known == sender)
        };
        (is_transfer || !self.holding) && self.partners.as_ref().is_some_and(is_known)
    }

    pub fn copies_to(&self, receiver: &str) -> bool {
        self.holding
            && self
                .partners
                .iter()
                .flat_map(|partners| &partners.receivers)
                .any(|known| known == receiver)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_are_taken_only_from_the_nodes_of_the_plan_and_a_holder_takes_only_a_transfer() {
        for case @ (is_planned, holding, sender, is_transfer, takes) in [
            (true, false, "n2", false, true),
            (true, false, "n9", false, false),
            (true, false, "n9", true, false),
            (false, false, "n2", false, false),
            (true, true, "n2", false, false),
            (true, true, "n2", true, true),
        ] {
            let partners =
                Partners { is_planned, senders: vec!["n2".into()], ..Partners::default() };
            let role =
                ConnectionRole { holding, partners: Some(partners), ..ConnectionRole::default() };
            assert_eq!(role.takes_from(sender, is_transfer), takes, "{case:?}");
        }
        assert!(!ConnectionRole::default().takes_from("n2", true));
    }
}
