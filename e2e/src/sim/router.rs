//! The router sends clients' packets to the MAC that it last learned, or along its best BGP route.
//! Its neighbour entries never run out, as on routers that keep them for hours.

use std::collections::{BTreeMap, BTreeSet};

use holdfast_agent::bgp::table::Path;
use holdfast_agent::model::frame::{Body, Frame};
use holdfast_cluster::time::Time;
use holdfast_crds::Address;

use super::bgp::Neighbour;
use super::wire::is_for_router;
use super::{Fault, Lan, Sim};

#[derive(Default)]
pub struct Router {
    /// The router last learned that this node has the address.
    learned: BTreeMap<Address, usize>,
    /// The router has missed the last announcement of these addresses.
    missed: BTreeSet<Address>,
    pub sessions: BTreeMap<usize, Neighbour>,
    /// The router keeps these routes of a node whose agent is restarting, until this time.
    pub stale: BTreeMap<usize, (BTreeMap<Address, Path>, Time)>,
}

impl Router {
    /// The node's routes go with its session.
    pub fn drop_session(&mut self, node: usize) {
        self.sessions.remove(&node);
        self.stale.remove(&node);
    }

    pub fn has_missed(&self, address: Address) -> bool {
        self.missed.contains(&address)
    }
}

impl Sim {
    pub(super) fn teach_router(&mut self, node: usize, frame: Frame) {
        let target = match frame.body {
            Body::Announce { target } if !self.has(Fault::AnnouncementsIgnored) => target,
            Body::Solicit { asker: Some(asker), .. } if is_for_router(frame) => asker,
            _ => return,
        };
        if self.has(Fault::RouterDeaf) {
            self.router.missed.insert(Address(target));
        } else {
            self.router.missed.remove(&Address(target));
            self.router.learned.insert(Address(target), node);
        }
    }

    /// Returns whether packets pass both ways between the node and the link's router.
    pub(super) fn reaches_router(&self, node: usize, lan: Lan) -> bool {
        self.can_speak(node, lan) && self.can_listen(node, lan) && !self.has(Fault::RouterDeaf)
    }

    /// Returns the node at which a client's packet arrives, unless the packet is lost.
    pub(super) fn first_hop(&mut self, address: Address) -> Option<usize> {
        let lan = Lan::of(address.0);
        let node = if self.shape.bgp {
            let fresh =
                self.router.sessions.iter().map(|(node, neighbour)| (node, &neighbour.routes));
            let stale = self.router.stale.iter().filter(|(_, (_, until))| self.now < *until);
            let routes = fresh.chain(stale.map(|(node, (routes, _))| (node, routes))).filter_map(
                |(node, routes)| {
                    let path = routes.get(&address)?;
                    Some((path.prepend, path.med, *node))
                },
            );
            routes.min()?.2
        } else if let Some(node) = self.router.learned.get(&address) {
            *node
        } else {
            let holders = self.checks.holders(address);
            let node = holders.into_iter().find(|node| self.reaches_router(*node, lan))?;
            self.router.learned.insert(address, node);
            node
        };
        self.reaches_router(node, lan).then_some(node)
    }
}
