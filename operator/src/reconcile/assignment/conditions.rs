//! The operator's part of an assignment's status: what no agent can know.

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_crds::condition::{IN_POOL, POLICIES_MATCH, PORTS_FREE, PROTECTED, READY, STABLE};
use holdfast_crds::{Condition, Problem, Reason, VipAssignment, VipAssignmentSpec};

use super::{policy, stability};
use crate::cache::Cache;
use crate::reconcile::context::Context;

/// `trouble` is why the address has no holder, or one that it should not have. `silence_reported` is kept by the caller
/// from one pass to the next.
pub fn write(
    cx: &mut Context,
    stored: &VipAssignment,
    trouble: Option<Problem>,
    silence_reported: &mut bool,
) -> Option<Call> {
    let (spec, cache) = (&stored.spec, &cx.cache);
    let old = stored.status.clone().unwrap_or_default();
    let mut new = old.clone();

    // The holder's agent writes `Ready`. The operator does only when there is no holder, or its agent is silent.
    let holder_is_silent = trouble.is_some() && spec.holder.as_ref().is_some_and(|node| cache.nodes.is_silent(node));
    // An agent that has come back may report before its Lease is seen, and its word is then left alone.
    let already_reported = std::mem::replace(silence_reported, holder_is_silent) && !stored.is_ready();
    if spec.holder.is_none() && stored.stand_in().is_none() {
        new.holder = None;
        new.interface = None;
        let problem = trouble.unwrap_or_else(|| {
            Reason::Claiming
                .because("no agent has it yet: a static pod may, or else no control-plane node's API server is ready")
        });
        Condition::fails(READY, &problem).set(&mut new.conditions, || cx.date());
    } else if let Some(trouble) = trouble.filter(|_| holder_is_silent && !already_reported) {
        Condition::fails(READY, &Reason::AgentSilent.because(trouble.message)).set(&mut new.conditions, || cx.date());
    } else if stored.condition(READY).is_none() {
        // A write now would only conflict with the holder's first report.
        return None;
    }

    new.announced_by.retain(|node, _| {
        spec.settings.announcers().bgp.is_some()
            && !cache.nodes.is_silent(node)
            && spec.planned().any(|planned| planned == node)
    });
    new.policies = cache.policies.by_address.get(&spec.address).cloned().collect();
    let (deleted_pool, host_port) = (deleted_pool(cache, spec), host_port_clash(cache, spec));
    for (kind, condition) in [
        (POLICIES_MATCH, policies_match(cache, spec)),
        (IN_POOL, deleted_pool.as_ref().map(|problem| Condition::fails(IN_POOL, problem))),
        (PORTS_FREE, host_port.as_ref().map(|problem| Condition::fails(PORTS_FREE, problem))),
        (STABLE, stability::judge(cache, spec, cx.now).map(|problem| Condition::fails(STABLE, &problem))),
        (PROTECTED, missing_protection(cache, spec).map(|problem| Condition::fails(PROTECTED, &problem))),
    ] {
        match condition {
            Some(condition) => condition.set(&mut new.conditions, || cx.date()),
            None => new.conditions.retain(|condition| condition.kind != kind),
        }
    }
    for (kind, problem) in [(IN_POOL, deleted_pool), (PORTS_FREE, host_port)] {
        if let Some(problem) = problem.filter(|_| stored.condition(kind).is_none()) {
            cx.tell_of(spec.address, true, problem);
        }
    }
    (new != old)
        .then(|| Kind::Assignment.named(stored.name()).patch_status_at(stored.version(), difference(&old, &new)))
}

/// Why no standby can take over quickly.
fn missing_protection(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    let holder = spec.holder.as_ref()?;
    let live: Vec<_> = spec.standbys.iter().filter(|node| !cache.nodes.is_silent(node)).collect();
    if live.is_empty() {
        let cure = if spec.purpose.properties().on_control_plane_nodes {
            "add a control-plane node"
        } else {
            "`kubectl holdfast explain` says what keeps each node from it"
        };
        return Some(Reason::NoStandby.because(format!("no other node can take over: {cure}")));
    }
    let standby = live.into_iter().find(|node| {
        let report = cache.nodes.get(node).and_then(|info| info.report.as_ref());
        report.is_some_and(|report| report.echo_blocked.contains(holder))
    })?;
    Some(Reason::EchoBlocked.because(format!(
        "{holder} does not answer the echoes of {standby}, so failover may be slower: allow ICMP echo between nodes"
    )))
}

/// Absent if no policy uses the address.
fn policies_match(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Condition> {
    if !cache.policies.by_address.contains(&spec.address) {
        return None;
    }
    let mut policies = cache.policies.by_address.get(&spec.address).filter_map(|name| cache.policies.all.get(name));
    let problem = policies.find_map(|found| policy::judge(found, spec, &cache.nodes)).or_else(|| {
        let holder = spec.holder.as_ref()?;
        policy::judge_holder(holder, cache.nodes.get(holder)?)
    });
    Some(match problem {
        Some(problem) => Condition::fails(POLICIES_MATCH, &problem),
        None => Condition::holds(POLICIES_MATCH, Reason::Selected, "Cilium can use it for every policy"),
    })
}

fn host_port_clash(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    // With BGP, traffic arrives at every node of the plan, but only the holder's kernel has the address.
    let holder = spec.holder.as_ref()?;
    let port = cache.nodes.get(holder)?.host_port_among(spec)?;
    Some(Reason::HostPortClash.because(format!(
        "a pod on {holder} has the hostPort {port}, and can get the connections to {}: give that hostPort a hostIP, remove it, or move the address to a node without it",
        spec.address
    )))
}

/// A Service's address is freed with the Service. Nothing frees any other once its pool is gone.
fn deleted_pool(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    if spec.purpose.properties().owned_by_services || cache.pools.get(&spec.pool).is_some() {
        return None;
    }
    Some(Reason::NoPool.because(format!(
        "pool {} has been deleted, and {} is still served: list it in a pool again, or free it with `kubectl delete vipassignment {}`",
        spec.pool,
        spec.address,
        spec.address.name()
    )))
}

#[cfg(test)]
mod tests {
    use holdfast_crds::Purpose;
    use serde_json::{Value, json};

    use super::*;
    use crate::cache::nodes::Liveness;
    use crate::fixture::{self, Cluster};

    type Edit = fn(&mut Cluster, &mut VipAssignmentSpec);

    /// The conditions that the operator writes for an egress address that n1 serves, after `edit`.
    fn written(edit: Edit, trouble: Option<Problem>) -> Vec<String> {
        let mut cluster = Cluster::new().with_pool("lan", json!({}));
        let mut spec = fixture::spec("192.0.2.51", Purpose::Egress, "n1", &["n2"]);
        edit(&mut cluster, &mut spec);
        let stored =
            fixture::stored(spec, json!({"holder": "n1", "conditions": [{"type": "Ready", "status": "True"}]}));
        let Some(call) = write(&mut cluster.context(), &stored, trouble, &mut false) else { return Vec::new() };
        let conditions = fixture::patch(&call)["status"]["conditions"].as_array().cloned().unwrap_or_default();
        let failing = conditions.iter().filter(|condition| condition["status"] == "False");
        failing
            .map(|condition: &Value| format!("{} {}", condition["type"], condition["reason"]).replace('"', ""))
            .collect()
    }

    #[test]
    fn each_trouble_that_only_the_operator_sees_gets_its_condition() {
        let nowhere = Some(Reason::NoEligibleNode.because("no node can serve it"));
        let cases: [(&str, Edit, Option<Problem>, &[&str]); 12] = [
            ("all is well", |_, _| {}, None, &[]),
            ("no standby", |_, spec| spec.standbys.clear(), None, &["Protected NoStandby"]),
            (
                "a silent standby",
                |cluster, _| cluster.node("n2").liveness = Liveness::Silent,
                None,
                &["Protected NoStandby"],
            ),
            (
                "echo is dropped",
                |cluster, _| cluster.report("n2").echo_blocked = vec!["n1".into()],
                None,
                &["Protected EchoBlocked"],
            ),
            (
                "a policy selects every node",
                |cluster, _| {
                    let policy = json!({"spec": {"egressGateway": {"egressIP": "192.0.2.51"}}});
                    cluster.0.policies.set("out".into(), fixture::read(policy));
                },
                None,
                &["PoliciesMatch WrongSelector"],
            ),
            (
                "a pod has the Service's port",
                |cluster, spec| {
                    spec.purpose = Purpose::Service;
                    spec.settings.ports = fixture::read(json!([{"port": 80}]));
                    cluster.report("n1").host_ports = spec.settings.ports.clone();
                },
                None,
                &["PortsFree HostPortClash"],
            ),
            (
                "a standby's link gives false alarms",
                |cluster, _| {
                    cluster.report("n2").unstable_links =
                        fixture::read(json!([{"name": "eth0", "longestSilence": "400ms"}]));
                },
                None,
                &["Stable UnstableLink"],
            ),
            ("the pool is gone", |_, spec| spec.pool = "gone".into(), None, &["InPool NoPool"]),
            ("no holder", |_, spec| spec.holder = None, nowhere.clone(), &["Ready NoEligibleNode"]),
            ("no holder yet", |_, spec| spec.holder = None, None, &["Ready Claiming"]),
            (
                "a silent holder",
                |cluster, _| cluster.node("n1").liveness = Liveness::Silent,
                nowhere.clone(),
                &["Ready AgentSilent"],
            ),
            ("a live holder with nowhere to go", |_, _| {}, nowhere, &[]),
        ];
        for (case, edit, trouble, expected) in cases {
            assert_eq!(written(edit, trouble), expected, "{case}");
        }
    }
}
