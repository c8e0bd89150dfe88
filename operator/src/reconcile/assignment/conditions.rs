//! The operator's part of an assignment's status: what no agent can know.

use holdfast_cluster::call::{Call, Kind, difference};
use holdfast_cluster::change::Object;
use holdfast_crds::condition::{
    ADVERTISED, ENFORCED, FORWARDED, HOSTS_READY, IN_POOL, IN_USE, KEEPS_CONNECTIONS, LABELLED,
    LEASED, POLICIES_MATCH, PORTS_FREE, PROTECTED, REACHABLE, READY, REPLICATED, SPREAD, STABLE,
};
use holdfast_crds::history::Move;
use holdfast_crds::{
    Announce, Condition, Problem, Reason, VipAssignment, VipAssignmentSpec, VipAssignmentStatus,
    names,
};

use super::{drains, policy, stability};
use crate::cache::Cache;
use crate::cilium::{Refusals, source};
use crate::node_health::NodeHealth;
use crate::reconcile::context::Context;
use crate::reconcile::node::label_carrier;
use crate::reconcile::queue::Key;
use crate::reconcile::{egress, replication};
use crate::schedule::{Constraints, reachability};
use crate::settings::spread;

/// What the rules of scheduling say about an address as it is planned.
pub struct Findings {
    /// Why the address has no holder, or one that it should not have.
    trouble: Option<Problem>,
    obstacle: Option<Problem>,
    /// The holder looks unhealthy, and keeps the address because many nodes do.
    is_held: bool,
    /// The standbys that can be counted on.
    sound_standbys: Vec<String>,
}

impl Findings {
    pub fn of(
        constraints: &Constraints,
        refusals: &Refusals,
        spec: &VipAssignmentSpec,
        trouble: Option<Problem>,
    ) -> Self {
        Self {
            trouble,
            obstacle: reachability::obstacle(constraints, refusals),
            is_held: spec.holder.as_ref().is_some_and(|holder| constraints.holds_place_of(holder)),
            sound_standbys: spec
                .standbys
                .iter()
                .filter(|node| constraints.check_standby(node).is_none())
                .cloned()
                .collect(),
        }
    }
}

pub fn write(
    cache: &Cache,
    cx: &mut Context,
    stored: &VipAssignment,
    findings: Findings,
    moves: Vec<Move>,
) -> Option<Call> {
    let spec = &stored.spec;
    let old = stored.status.clone().unwrap_or_default();
    let mut new = VipAssignmentStatus { moves, ..old.clone() };

    // The holder's agent writes `Ready`. The operator does when there is no holder, and when
    // `Reachable` changes.
    if spec.holder.is_none() && stored.stand_in().is_none() {
        new.holder = None;
        new.interface = None;
        let ready = if spec.settings.is_unannounced() {
            let is_own = cache.pools.topology.own.contains(&spec.address);
            let why = if is_own { "it is a node's own address" } else { "its pool has mode: None" };
            Condition::holds(READY, Reason::Unannounced, format!("{why}, so no node announces it"))
        } else {
            Condition::fails(READY, &findings.trouble.unwrap_or_else(|| why_unclaimed(cache, spec)))
        };
        ready.set(&mut new.conditions, || cx.date());
    } else if stored.condition(READY).is_none()
        && findings.obstacle.as_ref().is_none_or(|problem| !is_about_node(problem))
    {
        // A write now would only conflict with the holder's first report.
        return None;
    }
    let reachable = match findings.obstacle {
        None if reachability::awaits_endpoints(cache, spec) => stored.condition(REACHABLE).cloned(),
        obstacle => obstacle.map(|problem| Condition::fails(REACHABLE, &problem)),
    };
    let was_said =
        |new: &Condition| stored.condition(REACHABLE).is_some_and(|old| old.message == new.message);
    if let Some(reachable) = reachable.as_ref().filter(|reachable| !was_said(reachable))
        && stored.condition(READY).is_none_or(|ready| ready.is_true() || stored.is_announced())
    {
        Condition { kind: READY.into(), ..reachable.clone() }
            .set(&mut new.conditions, || cx.date());
    }

    new.announced_by.retain(|node, _| {
        (spec.settings.advertisements_of(node).next().is_some()
            || spec.settings.announce().table().is_some())
            && !cache.nodes.is_silent(node)
            && spec.planned().any(|planned| planned == node)
    });
    new.draining.retain(|node, _| spec.draining.iter().any(|drain| drain.node == *node));
    new.selected_pods = egress::selected_pods(cache, spec);
    new.policies = cache.policies.by_address.get(&spec.address).cloned().collect();
    let unstable = if findings.is_held {
        Some(stability::held_moves())
    } else {
        stability::judge(cache, &cx.health, spec, cx.now)
    };
    let mut conditions =
        vec![(REACHABLE, reachable), (POLICIES_MATCH, policies_match(cache, cx, spec))];
    let mut warnings = Vec::new();
    for (kind, problem, warns) in [
        (IN_POOL, unlisted(cache, spec), true),
        (PORTS_FREE, host_port_clash(cache, spec), true),
        (LABELLED, refused_label(cache, cx, spec), true),
        (HOSTS_READY, host_setting(cache, spec).or_else(|| source::judge(cache, spec)), false),
        (IN_USE, unused(cache, spec), false),
        (ENFORCED, egress::judge(cache, spec), false),
        (ADVERTISED, unadvertised(cache, spec), false),
        (LEASED, stored.status.as_ref().and_then(|status| unleased(spec, status)), true),
        (FORWARDED, stored.status.as_ref().and_then(|status| unforwarded(spec, status)), true),
        (STABLE, unstable, false),
        (KEEPS_CONNECTIONS, drains::judge(cache, spec), false),
        (REPLICATED, replication::judge(cache, spec), false),
        (SPREAD, spread::judge(cache, &cx.health, spec), false),
        (PROTECTED, missing_protection(cache, &cx.health, spec, &findings.sound_standbys), false),
    ] {
        conditions.push((kind, problem.as_ref().map(|problem| Condition::fails(kind, problem))));
        if warns && stored.condition(kind).is_none() {
            warnings.extend(problem);
        }
    }
    for (kind, condition) in conditions {
        match condition {
            Some(condition) => condition.set(&mut new.conditions, || cx.date()),
            None => new.conditions.retain(|condition| condition.kind != kind),
        }
    }
    for problem in warnings {
        cx.events.about_address(cache, spec.address, true, problem);
    }
    patch(stored, &old, &new)
}

/// Says why a move waits, if that is because the holder's Node cannot be written.
pub fn write_refusal(cache: &Cache, cx: &Context, stored: &VipAssignment) -> Option<Call> {
    if !cx.leading {
        return None;
    }
    let problem = refused_label(cache, cx, &stored.spec)?;
    let old = stored.status.clone().unwrap_or_default();
    let mut new = old.clone();
    Condition::fails(LABELLED, &problem).set(&mut new.conditions, || cx.date());
    patch(stored, &old, &new)
}

fn patch(
    stored: &VipAssignment,
    old: &VipAssignmentStatus,
    new: &VipAssignmentStatus,
) -> Option<Call> {
    (new != old).then(|| {
        Kind::Assignment
            .named(stored.name())
            .patch_status_at(stored.version(), difference(old, new))
    })
}

fn is_about_node(problem: &Problem) -> bool {
    matches!(problem.reason, Reason::AgentSilent | Reason::LinkSilent)
}

/// Why the control plane's address has no holder, although some nodes may have it.
fn why_unclaimed(cache: &Cache, spec: &VipAssignmentSpec) -> Problem {
    let error = |node: &String| {
        Some((node.clone(), cache.nodes.get(node)?.report.as_ref()?.state_dir_error.as_ref()?))
    };
    match spec.standbys.iter().find_map(error) {
        Some((node, error)) => Reason::StateDirUnwritable.because(format!(
            "the agent on {node} cannot take it without its state directory ({error}): make that writable"
        )),
        None => Reason::Claiming
            .because("no agent has it yet: a static pod may, or else no control-plane node's API server is ready"),
    }
}

fn host_setting(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    spec.planned()
        .find_map(|node| reachability::host_setting(spec, node, cache.nodes.get(node)?, false))
}

/// With BGP alone, a holder that no router hears is not Ready.
fn unadvertised(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    let holder = spec.holder.as_ref()?;
    let also_bgp = spec.settings.announce() == Announce::Layer2 { also_bgp: true };
    (also_bgp && !crate::schedule::has_peering(spec, holder, cache.nodes.get(holder)?.report.as_ref()?)).then(|| {
        Reason::NoPeering.because(format!("only its own link reaches it, because {holder} has no session with a peer of its advertisements: see `kubectl get bgppeers.holdfast.dev`"))
    })
}

fn unleased(spec: &VipAssignmentSpec, status: &VipAssignmentStatus) -> Option<Problem> {
    spec.settings.dhcp.as_ref()?;
    let lease = status.lease.as_ref()?;
    let replaced = |new| {
        format!(
            "the DHCP server has leased {new} in its place. If the Service stays here, the cluster uses {new} already: take that out of the server's range"
        )
    };
    lease
        .replacement
        .map(replaced)
        .or(lease.error.clone())
        .map(|message| Reason::NoLease.because(message))
}

fn unforwarded(spec: &VipAssignmentSpec, status: &VipAssignmentStatus) -> Option<Problem> {
    let error = status.upnp.as_ref()?.error.as_ref()?;
    (!spec.settings.forwarded_ports.is_empty()).then(|| Reason::NotForwarded.because(error))
}

fn refused_label(cache: &Cache, cx: &Context, spec: &VipAssignmentSpec) -> Option<Problem> {
    let node = label_carrier(spec)?;
    let info = cache.nodes.get(node)?;
    let is_leaving = spec.unfenced.is_some() || spec.successor.is_some();
    let lacks_label = !info.labels().contains_key(&names::has_ip(spec.address));
    let why = match cx.health.fence_refusal(node) {
        Some(why) if is_leaving => why,
        _ if lacks_label => info.report.as_ref()?.label_error.as_ref()?,
        _ => return None,
    };
    Some(Reason::LabelRefused.because(format!(
        "its label is wrong or cannot move, because the API server refuses changes to Node {node} ({why}): let Holdfast's ServiceAccounts through"
    )))
}

fn unused(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    let address = spec.address;
    let cure = match egress::selected_pods(cache, spec) {
        _ if !spec.purpose.properties().only_sends => return None,
        Some(0) => "start a pod that its entry selects, or correct the selectors",
        None if !cache.policies.by_address.contains(&address) => {
            "give its entry a podSelector, or apply a CiliumEgressGatewayPolicy that has it as its egressIP"
        }
        _ => return None,
    };
    Some(Reason::Unused.because(format!("no pod leaves with {address}: {cure}")))
}

/// Why no standby can take over quickly.
fn missing_protection(
    cache: &Cache,
    health: &NodeHealth,
    spec: &VipAssignmentSpec,
    sound_standbys: &[String],
) -> Option<Problem> {
    let holder = spec.holder.as_ref()?;
    let live: Vec<_> = sound_standbys.iter().filter(|node| !cache.nodes.is_silent(node)).collect();
    if live.is_empty() {
        let fault = |node: &String| {
            let verdict = health
                .verdict(&cache.nodes, node, spec)
                .filter(|_| !cache.nodes.is_silent(node))?;
            verdict.describe(node, cache.nodes.link_name(node, spec))
        };
        if let Some(fault) = spec.standbys.iter().chain([holder]).find_map(fault) {
            return Some(
                Reason::NoStandby.because(format!("no other node can take over, because {fault}")),
            );
        }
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

/// Whether Cilium can use the address for every policy that names it, if any does.
fn policies_match(cache: &Cache, cx: &mut Context, spec: &VipAssignmentSpec) -> Option<Condition> {
    if !cache.policies.by_address.contains(&spec.address) {
        return None;
    }
    let mut policies = cache
        .policies
        .by_address
        .get(&spec.address)
        .filter_map(|name| cache.policies.all.get(name));
    let problem =
        policies.find_map(|found| policy::judge(found, spec, &cache.nodes)).or_else(|| {
            let holder = spec.holder.as_ref()?;
            let info = cache.nodes.get(holder)?;
            policy::judge_holder(holder, info, cx.refusals.of_node(holder)).or_else(|| {
                cx.queue.push_at(Key::Address(spec.address), policy::behind_until(info, cx.now)?);
                Some(policy::holder_is_behind(holder))
            })
        });
    let problem = problem.or_else(|| policy::judge_senders(&cache.nodes));
    Some(match problem {
        Some(problem) => Condition::fails(POLICIES_MATCH, &problem),
        None => {
            Condition::holds(POLICIES_MATCH, Reason::Selected, "Cilium can use it for every policy")
        }
    })
}

fn host_port_clash(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    // With BGP, traffic arrives at every node of the plan, but only the holder's kernel has the
    // address.
    let holder = spec.holder.as_ref()?;
    let port = cache.nodes.get(holder)?.host_port_among(spec)?;
    Some(Reason::HostPortClash.because(format!(
        "a pod on {holder} has the hostPort {port}, and can get the connections to {}: give that hostPort a hostIP, remove it, or move the address to a node without it",
        spec.address
    )))
}

/// An address in use outlives its place in a pool.
fn unlisted(cache: &Cache, spec: &VipAssignmentSpec) -> Option<Problem> {
    if spec.purpose.properties().owned_by_services {
        return cache.pools.offering(spec.address, Some(spec)).is_none().then(|| {
            Reason::NoPool.because(format!(
                "no pool lists {} any more, and its Service keeps it: list it in a pool again, or ask for another address in holdfast.dev/addresses",
                spec.address
            ))
        });
    }
    if cache.pools.get(&spec.pool).is_some() {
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

    /// The conditions that the operator writes for an address that n1 serves, after `edit`.
    fn written(edit: Edit, trouble: Option<Problem>) -> Vec<String> {
        let mut cluster = Cluster::new().with_pool("lan", json!({"addresses": ["192.0.2.51"]}));
        let mut spec = fixture::spec("192.0.2.51", Purpose::Service, "n1", &["n2"]);
        edit(&mut cluster, &mut spec);
        cluster.cx.plans.intend(spec.clone());
        let findings =
            Findings::of(&cluster.constraints(&spec), &cluster.cx.refusals, &spec, trouble);
        let stored = fixture::stored(
            spec,
            json!({"holder": "n1", "conditions": [{"type": "Ready", "status": "True"}]}),
        );
        let Some(call) = write(&cluster.cache, &mut cluster.cx, &stored, findings, Vec::new())
        else {
            return Vec::new();
        };
        let conditions =
            fixture::patch(&call)["status"]["conditions"].as_array().cloned().unwrap_or_default();
        let failing = conditions.iter().filter(|condition| condition["status"] == "False");
        failing
            .map(|condition: &Value| {
                format!("{} {}", condition["type"], condition["reason"]).replace('"', "")
            })
            .collect()
    }

    #[test]
    fn each_trouble_that_only_the_operator_sees_gets_its_condition() {
        let nowhere = Some(Reason::NoEligibleNode.because("no node can serve it"));
        let cases: [(&str, Edit, Option<Problem>, &[&str]); 26] = [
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
                    cluster.cache.policies.set("out".into(), fixture::read(policy));
                },
                None,
                &["PoliciesMatch WrongSelector", "KeepsConnections NotDrainable"],
            ),
            (
                "a pod has the Service's port",
                |cluster, spec| {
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
            (
                "no pool lists it",
                |cluster, _| cluster.cache.pools = Default::default(),
                None,
                &["InPool NoPool"],
            ),
            (
                "no policy uses an egress address",
                |_, spec| spec.purpose = Purpose::Egress,
                None,
                &["InUse Unused"],
            ),
            (
                "the agent may not label its Node",
                |cluster, _| cluster.report("n1").label_error = Some("no".into()),
                None,
                &["Labelled LabelRefused"],
            ),
            (
                "the holder's proxy fails",
                |cluster, _| {
                    cluster.report("n1").service_proxy = fixture::read(json!("Failing"));
                    cluster.compare_nodes();
                },
                None,
                &["Ready ProxyUnhealthy", "Reachable ProxyUnhealthy"],
            ),
            (
                "the Service has no endpoint",
                |cluster, spec| {
                    spec.owners = vec!["default/web".into()];
                    cluster.cache.services.set(
                        "default/web",
                        fixture::read(json!({"metadata": {"namespace": "default", "name": "web"}})),
                    );
                    cluster.cache.endpoints.restart(None);
                },
                None,
                &["Ready NoEndpoint", "Reachable NoEndpoint"],
            ),
            (
                "a holder with no standby is cut off",
                |cluster, spec| {
                    spec.standbys.clear();
                    cluster.report("n3").unreachable_addresses =
                        fixture::read(json!(["192.0.2.1"]));
                    cluster.compare_nodes();
                },
                None,
                &["Ready LinkSilent", "Reachable LinkSilent", "Protected NoStandby"],
            ),
            (
                "the only standby does not hear the holder",
                |cluster, _| {
                    cluster.reach("n2", Some(true), &["n1"]);
                    cluster.compare_nodes();
                },
                None,
                &[],
            ),
            (
                "the holder and another node cannot reach each other",
                |cluster, _| {
                    cluster.reach("n1", Some(true), &["n3"]);
                    cluster.reach("n3", Some(true), &["n1"]);
                    cluster.compare_nodes();
                },
                None,
                &["Stable LinkSilent"],
            ),
            (
                "the only standby has lost the router",
                |cluster, _| {
                    cluster.reach("n1", Some(true), &[]);
                    cluster.reach("n2", Some(false), &[]);
                    cluster.compare_nodes();
                },
                None,
                &["Protected NoStandby"],
            ),
            (
                "the pool's gateway does not answer",
                |cluster, spec| {
                    spec.settings.gateway = "192.0.2.254".parse().ok();
                    cluster.reach("n1", Some(false), &[]).isolated = true;
                    cluster.compare_nodes();
                },
                None,
                &["Ready GatewaySilent", "Reachable GatewaySilent"],
            ),
            (
                "neither of two standbys does",
                |cluster, spec| {
                    spec.standbys.push("n3".into());
                    for node in ["n2", "n3"] {
                        cluster.reach(node, Some(true), &["n1"]);
                    }
                    cluster.compare_nodes();
                },
                None,
                &["Ready LinkSilent", "Reachable LinkSilent"],
            ),
            (
                "the control plane's agents have no state directory",
                |cluster, spec| {
                    spec.holder = None;
                    cluster.report("n2").state_dir_error = Some("read-only".into());
                },
                None,
                &["Ready StateDirUnwritable"],
            ),
            (
                "every agent is overdue",
                |cluster, _| {
                    for node in ["n1", "n2"] {
                        cluster.node(node).overdue = true;
                    }
                    cluster.compare_nodes();
                },
                None,
                &["Ready AgentSilent", "Reachable AgentSilent", "Stable MovesHeld"],
            ),
            (
                "the holder's kernel drops the address's packets",
                |cluster, _| {
                    cluster.report("n1").findings = fixture::read(
                        json!([{"affects": "Layer2", "blocksTraffic": true, "message": "cure it"}]),
                    );
                },
                None,
                &["Ready HostSetting", "Reachable HostSetting", "HostsReady HostSetting"],
            ),
            (
                "a standby's would",
                |cluster, _| {
                    cluster.report("n2").findings = fixture::read(
                        json!([{"affects": "Layer2", "blocksTraffic": true, "message": "cure it"}]),
                    );
                },
                None,
                &["HostsReady HostSetting"],
            ),
            ("no holder", |_, spec| spec.holder = None, nowhere.clone(), &["Ready NoEligibleNode"]),
            ("no holder yet", |_, spec| spec.holder = None, None, &["Ready Claiming"]),
            (
                "a silent holder, whose standby would take over",
                |cluster, _| cluster.node("n1").liveness = Liveness::Silent,
                nowhere.clone(),
                &[],
            ),
            ("a live holder with nowhere to go", |_, _| {}, nowhere, &[]),
        ];
        for (case, edit, trouble, expected) in cases {
            assert_eq!(written(edit, trouble), expected, "{case}");
        }
    }
}
