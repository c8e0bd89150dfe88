//! The operator's part of an assignment's status: what no agent can say.

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_crds::condition::{IN_POOL, POLICIES_MATCH, PROTECTED, READY};
use holdfast_crds::{Condition, Problem, Purpose, Reason, VipAssignment, VipAssignmentSpec};

use super::fleet::Liveness;
use super::{Planner, policy};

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
        let deleted_pool = self.deleted_pool(spec);
        for (kind, condition) in [
            (POLICIES_MATCH, self.policies_match(spec)),
            (IN_POOL, deleted_pool.as_ref().map(|problem| Condition::fails(IN_POOL, problem))),
            (PROTECTED, self.weakness(spec).map(|problem| Condition::fails(PROTECTED, &problem))),
        ] {
            match condition {
                Some(condition) => condition.set(&mut new.conditions, date),
                None => new.conditions.retain(|condition| condition.kind != kind),
            }
        }
        if let Some(problem) = deleted_pool.filter(|_| stored.condition(IN_POOL).is_none()) {
            self.tell_of(address, true, problem);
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

    /// Absent if no policy uses the address.
    fn policies_match(&self, spec: &VipAssignmentSpec) -> Option<Condition> {
        let names = self.policies_by_address.get(&spec.address);
        if names.len() == 0 {
            return None;
        }
        let mut policies = names.filter_map(|name| self.policies.get(name));
        let problem = policies.find_map(|found| policy::judge(found, spec, &self.fleet)).or_else(|| {
            let holder = spec.holder.as_ref()?;
            policy::judge_holder(holder, self.fleet.get(holder)?)
        });
        Some(match problem {
            Some(problem) => Condition::fails(POLICIES_MATCH, &problem),
            None => Condition::holds(POLICIES_MATCH, Reason::Selected, "Cilium can use it for every policy"),
        })
    }

    /// A Service's address is freed with the Service. Nothing frees any other once its pool is gone.
    fn deleted_pool(&self, spec: &VipAssignmentSpec) -> Option<Problem> {
        if spec.purpose == Purpose::Service || self.pools.get(&spec.pool).is_some() {
            return None;
        }
        Some(Reason::NoPool.because(format!(
            "pool {} has been deleted, and {} is still served: list it in a pool again, or free it with `kubectl delete vipassignment {}`",
            spec.pool,
            spec.address,
            spec.address.name()
        )))
    }
}
