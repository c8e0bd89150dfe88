//! A node on one link, for unit tests.

use std::collections::BTreeMap;
use std::net::IpAddr;

use holdfast_crds::Mac;

use super::rate_limit::ArpRateLimiter;
use super::sender::Sender;
use crate::model::action::{Action, Outbox};
use crate::model::env::Env;
pub use crate::model::fixture::LINK;
use crate::model::fixture::link;
use crate::model::frame::Body;
use crate::model::network::LinkId;

pub const PEER_NODE: Mac = Mac([2, 0, 0, 0, 0, 2]);
pub const FOREIGN_HOST: Mac = Mac([2, 0, 0, 0, 0, 99]);

pub struct Bench {
    pub env: Env,
    pub limiters: BTreeMap<LinkId, ArpRateLimiter>,
    pub routers: BTreeMap<(LinkId, IpAddr), Mac>,
    out: Outbox,
    random: fastrand::Rng,
}

impl Bench {
    /// This node is 192.0.2.1, and knows of the node n2 at 192.0.2.2.
    pub fn new() -> Self {
        let mut env = Env::default();
        env.network.links.insert(LINK, link(1));
        env.peer_nodes.set("n2", vec![link(2)]);
        Self {
            env,
            limiters: BTreeMap::new(),
            routers: BTreeMap::new(),
            out: Outbox::new(),
            random: fastrand::Rng::with_seed(0),
        }
    }

    pub fn sender(&mut self) -> Sender<'_> {
        Sender {
            env: &self.env,
            out: &mut self.out,
            limiters: &mut self.limiters,
            routers: &mut self.routers,
            random: &mut self.random,
        }
    }

    pub fn take_actions(&mut self) -> Outbox {
        std::mem::take(&mut self.out)
    }

    pub fn sent(&self) -> impl Iterator<Item = Body> {
        self.out.iter().filter_map(|action| {
            if let Action::Send(_, frame) = action { Some(frame.body) } else { None }
        })
    }
}
