//! A node's egress rules decide with which source its pods' packets leave. The model does not say
//! how a packet gets to the holder.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_agent::model::egress::EgressRules;
use holdfast_crds::Address;

use super::known::Check;
use super::pods::Pod;
use super::{EGRESS, Lan, Sim};

/// This state outlives an agent, but not a reboot.
#[derive(Default)]
pub struct NodeEgress {
    rules: Arc<EgressRules>,
    /// An agent of the node has been told that these pods are selected, and they still are.
    known: BTreeSet<Pod>,
}

#[derive(Debug, PartialEq)]
enum Exit {
    With(Address),
    Dropped,
    WithNodesAddress,
}

impl Sim {
    fn exit(&self, node: usize, pod: Pod) -> Exit {
        let rules = &self.machines[node].egress.rules;
        let ip = pod.ip(node);
        for address in rules.layout.rules.iter().map(|rule| rule.address) {
            if rules.members.get(&address).is_some_and(|members| members.contains(&ip)) {
                let carries = |holder: usize| {
                    self.machines[holder].egress.rules.held.contains(&address)
                        && self.can_talk(node, holder, Lan::of(address.0))
                };
                let is_carried = self.checks.holders(address).into_iter().any(carries);
                return if is_carried { Exit::With(address) } else { Exit::Dropped };
            }
        }
        if rules.pending.is_empty() || rules.known.contains(&ip) {
            Exit::WithNodesAddress
        } else {
            Exit::Dropped
        }
    }

    pub(super) fn set_egress(&mut self, node: usize, rules: Arc<EgressRules>) {
        self.say(format_args!("n{node} SELECTS {:?}, awaits {:?}", rules.members, rules.pending));
        self.machines[node].egress.rules = rules;
        self.check_leaks(node);
    }

    pub(super) fn know_pods(&mut self, node: usize) {
        for pod in Pod::ALL {
            if self.is_selected(node, pod) {
                self.machines[node].egress.known.insert(pod);
            }
        }
        self.check_leaks(node);
    }

    pub(super) fn forget_pod(&mut self, node: usize, pod: Pod) {
        self.machines[node].egress.known.remove(&pod);
    }

    fn check_leaks(&mut self, node: usize) {
        for pod in self.machines[node].egress.known.clone() {
            if self.exit(node, pod) == Exit::WithNodesAddress {
                let from_disk = !self.has_listed_pods(node);
                let what = format!("egress does not leak: {} leaves as n{node}", pod.ip(node));
                self.breach(Check::Leak { node, from_disk }, what);
            }
        }
    }

    /// At rest the selected pods leave with the address, and the others are left alone.
    pub(super) fn wrong_exit(&self) -> Option<String> {
        if !self.shape.features.selectors {
            return None;
        }
        for node in 0..self.shape.nodes {
            for pod in Pod::ALL {
                let right = if self.is_selected(node, pod) {
                    Exit::With(EGRESS.parse().unwrap())
                } else {
                    Exit::WithNodesAddress
                };
                let exit = self.exit(node, pod);
                if exit != right {
                    return Some(format!("the packets of {} are {exit:?}", pod.ip(node)));
                }
            }
        }
        None
    }
}
