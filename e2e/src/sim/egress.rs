//! A node's egress rules decide with which source its pods' packets leave. The tunnel between
//! the nodes lies on the first link.

use std::collections::BTreeSet;
use std::sync::Arc;

use holdfast_agent::io::Input;
use holdfast_agent::model::egress::{self, EgressRule, EgressRules, Remote};
use holdfast_crds::Address;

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

impl NodeEgress {
    pub fn fingerprint(&self) -> Option<u32> {
        self.rules.is_in_use().then_some(self.rules.fingerprint)
    }
}

impl Sim {
    /// The node that takes what another puts into the tunnel for this end.
    fn end_of_tunnel(&self, from: usize, to: Remote) -> Option<usize> {
        (0..self.shape.nodes).find(|&node| {
            let rules = &self.machines[node].egress.rules;
            let tunnel = rules.layout.cluster.tunnel.as_ref();
            rules.is_in_use()
                && tunnel
                    .is_some_and(|tunnel| tunnel.address.0 == to.address && tunnel.key == to.key)
                && self.passes(from, node, Lan::First)
        })
    }

    pub(super) fn send_through_tunnel(&mut self, from: usize, to: Remote, message: Vec<u8>) {
        if let Some(node) = self.end_of_tunnel(from, to) {
            let delay = self.micros(100..2000);
            self.give(node, delay, Input::Tunnel(message));
        }
    }

    /// The node from which a selected pod's packets leave with the address.
    fn carrier(&self, node: usize, rule: &EgressRule) -> Option<usize> {
        let rules = &self.machines[node].egress.rules;
        let way = match rule.exit {
            egress::Exit::Closed => return None,
            egress::Exit::Direct { .. } => return Some(node),
            egress::Exit::Tunnel(way) => way,
        };
        let end = self.end_of_tunnel(node, rules.remotes[&way])?;
        let theirs = &self.machines[end].egress.rules.layout;
        let sender =
            theirs.cluster.senders.get(&rules.layout.cluster.source(rule.address.family())?)?;
        let is_served = theirs.rules.iter().any(|it| it.address == rule.address && it.is_served);
        (is_served && self.end_of_tunnel(end, *sender) == Some(node)).then_some(end)
    }

    fn exit(&self, node: usize, pod: Pod) -> Exit {
        let rules = &self.machines[node].egress.rules;
        let ip = pod.ip(node);
        if let Some(rule) = rules.by_pod().get(&ip).map(|selecting| selecting[0]) {
            let holders = self.checks.holders(rule.address);
            let is_answered = self.carrier(node, rule).is_some_and(|end| holders.contains(&end));
            return if is_answered { Exit::With(rule.address) } else { Exit::Dropped };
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
                let what = format!("egress does not leak: {} leaves as n{node}", pod.ip(node));
                self.break_promise(what);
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
