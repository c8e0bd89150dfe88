//! Turns the plans, the selected pods and the holders into the rules for the kernel.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use holdfast_crds::egress::Selection;
use holdfast_crds::{Address, VipAssignmentSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::cluster::ClusterView;
use super::exchange::{Exchange, Specs};
use super::pods::SelectedPods;
use crate::feature::View;
use crate::model::egress::{
    Cluster, EgressRule, EgressRules, Exit, LAST_WAY, Traffic, Way, mac_of,
};
use crate::model::flow::IpRanges;

pub struct Inputs<'a> {
    pub specs: &'a Specs,
    /// The addresses that get no rules yet.
    pub unread: &'a BTreeSet<Address>,
    pub selected: &'a SelectedPods,
    pub cluster: Arc<Cluster>,
    pub tunnels: &'a ClusterView,
    pub exchange: &'a Exchange,
}

/// Gives each way a number. A way keeps the one that it has, and usually gets the same one from the
/// next agent.
struct Numbers {
    old: BTreeMap<(Address, u8), u32>,
    taken: BTreeSet<(bool, u32)>,
}

impl Numbers {
    fn new(old: Option<&EgressRules>) -> Self {
        let ways = old.into_iter().flat_map(|old| old.remotes.keys());
        Self {
            old: ways.clone().map(|way| ((way.address, way.port_range), way.number)).collect(),
            taken: ways.map(|way| (way.address.0.is_ipv4(), way.number)).collect(),
        }
    }

    fn way(&mut self, address: Address, port_range: u8) -> Option<Way> {
        let [_, a, b, ..] = mac_of(address).0;
        let first = u32::from(u16::from_be_bytes([a, b])) + u32::from(port_range);
        let mut candidates = (first..first + LAST_WAY).map(|number| number % LAST_WAY + 1);
        let number = match self.old.get(&(address, port_range)) {
            Some(number) => *number,
            None => candidates.find(|number| self.taken.insert((address.0.is_ipv4(), *number)))?,
        };
        Some(Way { number, address, port_range })
    }
}

/// No pod has to be told from another for such an entry, so a new pod can wait for it even while
/// the agent is dead.
fn selects_every_pod(selection: &Selection) -> bool {
    let is_empty = |selector: &LabelSelector| {
        selector.match_labels.iter().all(BTreeMap::is_empty)
            && selector.match_expressions.iter().all(Vec::is_empty)
    };
    selection.namespace_selector.iter().chain(&selection.pod_selector).all(is_empty)
}

fn traffic(selection: &Selection, inside: &IpRanges) -> Traffic {
    Traffic {
        destinations: selection.destinations.clone(),
        listed_inside: selection
            .destinations
            .iter()
            .filter(|net| inside.covers(**net))
            .copied()
            .collect(),
        excluded: selection.excluded_destinations.clone(),
        ports: selection.ports.clone(),
        source_ports: selection.source_ports.clone(),
    }
}

/// While kube-vip has the nodes' BGP sessions, no node can be the holder. Its own rules go on giving
/// this node's pod the address.
fn is_left_to_kube_vip(spec: &VipAssignmentSpec, inputs: &Inputs, view: &View) -> bool {
    spec.inherited
        && spec.holder.is_none()
        && inputs.exchange.holders.choice(spec.address).is_none()
        && !view.settings.kube_vip_tables.is_empty()
}

/// `old` has the rules that the kernel was last given.
pub fn build(inputs: &Inputs, old: Option<&EgressRules>, view: &View) -> EgressRules {
    let mut rules = EgressRules::default();
    rules.layout.cluster = inputs.cluster.clone();
    let specs = inputs.specs.values().filter(|spec| {
        !inputs.unread.contains(&spec.address) && !is_left_to_kube_vip(spec, inputs, view)
    });
    let mut ranked: Vec<_> = specs.filter_map(|spec| Some((spec, spec.own_egress()?))).collect();
    if ranked.is_empty() {
        return rules;
    }
    ranked.sort_by_cached_key(|(spec, _)| spec.egress_rank());
    rules.members = inputs.selected.members.clone();
    rules.known = inputs.selected.known.clone();
    let inside: IpRanges = inputs.cluster.inside.iter().copied().collect();
    let mut numbers = Numbers::new(old);
    let mut hasher = DefaultHasher::new();
    for (spec, selection) in ranked {
        let address = spec.address;
        if inputs.selected.pending.contains(&address) || selects_every_pod(selection) {
            rules.pending.insert(address);
        }
        let connections = view.dataplane.connection_rules(address);
        let is_transferring = spec.settings.connections.replicates() && !spec.draining.is_empty();
        let mut rule = EgressRule {
            address,
            traffic: traffic(selection, &inside).into(),
            is_served: inputs.exchange.serves(address)
                || spec.named().any(|named| named == view.node()),
            has_connections: inputs.exchange.serves(address),
            gateway: view.dataplane.gateway_of(address),
            awaits_copies: is_transferring || connections.is_some_and(|rules| rules.awaits_copies),
            exit: Exit::Closed,
            draining: Vec::new(),
        };
        if rules.members.contains_key(&address) || rules.pending.contains(&address) {
            choose_ways(&mut rule, spec, inputs, view, &mut numbers, &mut rules);
        }
        (address, &rule.traffic, rules.members.get(&address)).hash(&mut hasher);
        rules.layout.rules.push(rule);
    }
    (&inputs.selected.pending, Vec::from_iter(inputs.selected.not_held_back())).hash(&mut hasher);
    rules.fingerprint = hasher.finish() as u32;
    rules
}

fn choose_ways(
    rule: &mut EgressRule,
    spec: &VipAssignmentSpec,
    inputs: &Inputs,
    view: &View,
    numbers: &mut Numbers,
    rules: &mut EgressRules,
) {
    let holders = &inputs.exchange.holders;
    let mut way_to = |node: &str, port_range| {
        inputs.cluster.source(spec.address.family())?;
        let remote = if node == view.node() { None } else { inputs.tunnels.remote(node) }?;
        let way = numbers.way(spec.address, port_range)?;
        rules.remotes.insert(way, remote);
        Some(way)
    };
    rule.exit = match holders.choice(spec.address) {
        Some(choice) if choice.node == view.node() && inputs.exchange.serves(spec.address) => {
            Exit::Direct { port_range: choice.port_range }
        }
        Some(choice) => way_to(&choice.node, choice.port_range).map_or(Exit::Closed, Exit::Tunnel),
        None => Exit::Closed,
    };
    rule.draining = holders
        .draining(spec)
        .into_iter()
        .filter_map(|(range, node)| way_to(node, range))
        .collect();
}
