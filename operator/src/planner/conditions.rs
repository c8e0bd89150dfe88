//! The operator's part of an assignment's status: what no agent can say.

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_cluster::view::{Gateway, Policy};
use holdfast_crds::condition::{POLICIES_MATCH, PROTECTED, READY};
use holdfast_crds::{Address, Condition, Problem, Purpose, Reason, VipAssignment, VipAssignmentSpec, names};

use super::Planner;
use super::fleet::Liveness;
use super::pools::Matcher;

/// The addresses that a policy's gateway names, as its `egressIP` or in its selector.
pub fn addresses_of(gateway: &Gateway) -> impl Iterator<Item = Address> {
    let selector = &gateway.node_selector;
    let labels = selector.match_labels.iter().flatten();
    let keys = labels
        .clone()
        .map(|pair| pair.0)
        .chain(selector.match_expressions.iter().flatten().map(|expression| &expression.key));
    let kube_vip = labels
        .filter(|(key, _)| *key == names::KUBE_VIP_HAS_IP)
        .filter_map(|(_, value)| Address::from_kube_vip_spelling(value));
    keys.filter_map(|key| names::labelled_address(key))
        .chain(kube_vip)
        .chain(gateway.egress_ip.iter().filter_map(|ip| ip.parse().ok()))
}

impl Planner {
    pub(super) fn write_conditions(&mut self, stored: &VipAssignment, trouble: Option<Problem>) -> Option<Call> {
        let (spec, address) = (&stored.spec, stored.spec.address);
        let old = stored.status.clone().unwrap_or_default();
        let (mut new, date) = (old.clone(), || self.calendar.seconds(self.now));
        let silent = |node: &String| self.fleet.liveness(node) >= Liveness::Silent;
        let holder_silent = spec.holder.as_ref().is_some_and(silent) && trouble.is_some();
        let told = std::mem::replace(&mut self.book.notes(address)?.silence_told, holder_silent) && !stored.is_ready();
        let waits = || {
            Reason::Claiming
                .because("no agent has it yet: a static pod may, or else no control-plane node's API server is ready")
        };
        if spec.holder.is_none() && stored.stand_in().is_none() {
            (new.holder, new.interface) = (None, None);
            Condition::fails(READY, &trouble.unwrap_or_else(waits)).set(&mut new.conditions, date);
        } else if let Some(trouble) = trouble.filter(|_| holder_silent && !told) {
            Condition::fails(READY, &Reason::AgentSilent.because(trouble.message)).set(&mut new.conditions, date);
        } else if stored.condition(READY).is_none() {
            // A write now would only collide with the holder's first report.
            return None;
        }
        new.announced_by.retain(|node, _| {
            !silent(node) && spec.settings.bgp.is_some() && spec.planned().any(|planned| planned == node)
        });
        new.policies = self.policies_by_address.get(&address).cloned().collect();
        let wrong = new
            .policies
            .iter()
            .filter_map(|name| self.policies.get(name))
            .find_map(|policy| self.judge_policy(policy, spec));
        let policies = match wrong {
            Some(problem) => Some(Condition::fails(POLICIES_MATCH, &problem)),
            None => (!new.policies.is_empty())
                .then(|| Condition::holds(POLICIES_MATCH, Reason::Selected, "every policy selects exactly the holder")),
        };
        for (kind, condition) in [
            (POLICIES_MATCH, policies),
            (PROTECTED, self.weakness(spec).map(|problem| Condition::fails(PROTECTED, &problem))),
        ] {
            match condition {
                Some(condition) => condition.set(&mut new.conditions, date),
                None => new.conditions.retain(|condition| condition.kind != kind),
            }
        }
        (new != old)
            .then(|| Kind::Assignment.named(stored.name()).patch_status_at(stored.version(), difference(&old, &new)))
    }

    fn weakness(&self, spec: &VipAssignmentSpec) -> Option<Problem> {
        let holder = spec.holder.as_ref()?;
        let mut standbys = spec
            .standbys
            .iter()
            .filter_map(|node| Some((node, self.fleet.get(node)?)))
            .filter(|pair| pair.1.liveness < Liveness::Silent)
            .peekable();
        if standbys.peek().is_none() {
            let cure = if spec.purpose == Purpose::ControlPlane {
                "add a control-plane node"
            } else {
                "`kubectl holdfast explain` says what keeps each node from it"
            };
            return Some(Reason::NoStandby.because(format!("no other node can take over: {cure}")));
        }
        let (standby, _) = standbys
            .find(|(_, member)| member.report.as_ref().is_some_and(|report| report.echo_blocked.contains(holder)))?;
        Some(Reason::EchoBlocked.because(format!(
            "{holder} does not answer the echoes of {standby}, so failover may be slower: allow ICMP echo between nodes"
        )))
    }

    /// A selector must pick whichever node has the label, and no node that lacks it.
    fn judge_policy(&self, policy: &Policy, spec: &VipAssignmentSpec) -> Option<Problem> {
        let (label, spelling) = (names::has_ip(spec.address), spec.address.kube_vip_spelling());
        let picks = |selector: &Matcher, member: &super::fleet::Member, holding: bool| {
            let mut labels = member.labels().clone();
            labels.retain(|key, value| *key != label && (key != names::KUBE_VIP_HAS_IP || *value != spelling));
            labels.extend(holding.then(|| (label.clone(), "true".into())));
            labels.extend(
                (holding && spec.settings.kube_vip_label).then(|| (names::KUBE_VIP_HAS_IP.into(), spelling.clone())),
            );
            selector.matches(&labels)
        };
        let mut gateways =
            policy.gateways().iter().filter(|gateway| addresses_of(gateway).any(|address| address == spec.address));
        let cause = gateways.find_map(|gateway| {
            let selector = Matcher::new(Some(&gateway.node_selector));
            let stray =
                self.fleet.members.iter().find(|(_, member)| member.node.is_some() && picks(&selector, member, false));
            let missed = || {
                spec.planned().find(|node| {
                    self.fleet
                        .get(node)
                        .is_some_and(|member| spec.settings.unlabelled || !picks(&selector, member, true))
                })
            };
            stray
                .map(|(node, _)| format!("selects {node} whether or not it has the address"))
                .or_else(|| missed().map(|node| format!("does not select {node} when it has the address")))
        })?;
        Some(Reason::WrongSelector.because(format!(
            "policy {} {cause}: use nodeSelector: {{matchLabels: {{{label}: \"true\"}}}}",
            policy.name()
        )))
    }
}
