//! The first link's router forwards ports by UPnP.

use std::collections::BTreeMap;

use holdfast_agent::io::Input;
use holdfast_agent::model::upnp::{Reply, Request};
use holdfast_agent::upnp::LIFETIME;
use holdfast_cluster::time::Time;
use holdfast_crds::Address;

use super::wire::router_address;
use super::{Fault, Lan, Sim};
use crate::lab::wait::{millis, seconds};

/// The agent waits this long for an answer.
const PATIENCE: Time = seconds(4);
/// A Service publishes the router's outside address beside its own.
pub const OUTSIDE: &str = "203.0.113.1";

#[derive(Default)]
pub struct Gateway {
    /// Each port is forwarded to this address until this time.
    mappings: BTreeMap<u64, (Address, Time)>,
}

impl Gateway {
    pub fn lose_mappings(&mut self) {
        self.mappings.clear();
    }
}

impl Sim {
    pub(super) fn ask_upnp(&mut self, node: usize, address: Address, request: Request) {
        let is_up = !self.has(Fault::UpnpDown) && self.reaches_router(node, Lan::First);
        let has_address = self.machines[node].addresses.contains_key(&address);
        let reply = match request {
            Request::Forget => return,
            _ if !is_up => Reply::NoAnswer,
            Request::Search(_) => Reply::Address(Address(router_address())),
            Request::OutsideAddress => Reply::Address(OUTSIDE.parse().unwrap()),
            Request::Add(_) | Request::Remove { as_node: false, .. } if !has_address => {
                Reply::Refused("the node lacks the source address".into())
            }
            Request::Add(port) => {
                self.upnp.mappings.insert(port.port as u64, (address, self.now + LIFETIME));
                Reply::Done
            }
            Request::Remove { port, .. } => {
                self.upnp.mappings.remove(&(port.port as u64));
                Reply::Done
            }
        };
        self.say(format_args!("n{node} UPNP {address} {request:?}: {reply:?}"));
        let delay = if is_up { millis(5) } else { PATIENCE };
        self.give(node, delay, Input::Upnp(address, reply));
    }

    /// At rest the router forwards every Service's port, and none of a Service that is gone.
    pub(super) fn wrong_mapping(&self) -> Option<String> {
        if !self.shape.features.upnp {
            return None;
        }
        let mut left = self.upnp.mappings.clone();
        left.retain(|_, mapping| self.now < mapping.1);
        for (address, service) in self.published() {
            let port = service["spec"]["ports"][0]["port"].as_u64()?;
            if left.remove(&port).is_none_or(|mapping| mapping.0 != address) {
                return Some(format!("the router does not forward port {port} to {address}"));
            }
        }
        // Another fault may keep the holder from removing a mapping. That mapping is left to
        // lapse, so nobody may renew it once the faults are over.
        let is_harmless = |fault| matches!(fault, Fault::ServiceDeleted(_) | Fault::MappingsLost);
        let hindered = self.history.iter().filter(|(fault, _)| !is_harmless(*fault));
        let last_renewal = hindered.map(|(_, end)| *end + PATIENCE).max();
        let is_excused = |lapses: Time| last_renewal.is_some_and(|last| lapses < last + LIFETIME);
        let (port, _) = left.into_iter().find(|(_, mapping)| !is_excused(mapping.1))?;
        Some(format!("the router still forwards port {port}"))
    }
}
