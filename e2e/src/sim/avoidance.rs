//! No node sends a new connection to the pod of a dead one, and a sound cluster is left to
//! kube-proxy (promise 9).

use std::sync::Arc;

use holdfast_agent::model::avoidance::AvoidanceRules;
use holdfast_cluster::time::Time;
use holdfast_crds::Address;

use super::Fault::{self, *};
use super::checks::spares_the_wire;
use super::flows::backend;
use super::{Lan, Sim, Who};
use crate::lab::wait::{millis, seconds};

const PROMISED: Time = millis(350);
/// By then even a node that kept falling silent is used again, and kube-proxy has caught up.
const RECOVERED: Time = seconds(17);

/// Returns the node that the fault takes off the wire altogether.
fn killed(fault: Fault) -> Option<usize> {
    match fault {
        Crashed(node) | Cut(node) | NoCarrier(node) | Paused(node, _) => Some(node),
        _ => None,
    }
}

impl Sim {
    pub(super) fn set_avoidance(&mut self, node: usize, rules: Arc<AvoidanceRules>) {
        self.say(format_args!("n{node} AVOIDS {:?}", rules.dead()));
        self.machines[node].avoidance = rules;
    }

    /// Returns the nodes to whose pods `node` may send a client's new connection.
    pub(super) fn pods_used_by(&self, node: usize, address: Address) -> Vec<usize> {
        let mut pods =
            Vec::from_iter((0..self.shape.nodes).filter(|pod| !self.has(PodsGone(*pod))));
        let mut fronts = self.machines[node].avoidance.fronts.iter();
        if let Some((_, steering)) =
            fronts.find(|(front, steering)| front.0 == address && steering.steers_all)
        {
            pods.retain(|pod| {
                steering.backends.iter().any(|it| it.ip() == backend(*pod, address.family()))
            });
        }
        pods
    }

    pub(super) fn check_avoidance(&mut self) {
        let Some(address) = self.checks.first else { return };
        let recent = Vec::from_iter(
            self.history.iter().filter(|(_, end)| self.now < *end + RECOVERED).map(|pair| pair.0),
        );
        if recent.is_empty()
            && self.machines.iter().any(|machine| !machine.avoidance.fronts.is_empty())
        {
            return self
                .break_promise("no harm: a node steers connections in a sound cluster".into());
        }
        let is_harmless =
            |fault: &Fault| spares_the_wire(*fault) || matches!(fault, Move(_) | Cordoned(_));
        let dead = Vec::from_iter(self.in_force().into_iter().filter_map(killed));
        let only_deaths = recent.iter().all(|fault| is_harmless(fault) || killed(*fault).is_some());
        if dead.is_empty() || !only_deaths || self.quiet_for() < PROMISED {
            return;
        }
        for node in (0..self.shape.nodes)
            .filter(|node| recent.iter().all(|fault| killed(*fault) != Some(*node)))
        {
            // An agent that has started since may never have heard of the pods, or of their node.
            let knows =
                self.processes[node].incarnation == 1 && !self.has(Frozen(Who::Agent(node)));
            let mut used = self.pods_used_by(node, address);
            if self.shape.local {
                let is_entry = self.shape.features.spread
                    && self.machines[node].addresses.contains_key(&address);
                used = (1..20)
                    .filter(|_| is_entry)
                    .filter_map(|port| self.owner_at(node, address, port))
                    .collect();
            }
            if let Some(pod) = used
                .iter()
                .find(|pod| knows && dead.contains(pod) && !self.can_talk(node, **pod, Lan::First))
            {
                return self.break_promise(format!(
                    "dead node: n{node} still sends connections to n{pod}"
                ));
            }
        }
    }
}
