//! The node on which another load balancer serves an address. Its kernel has the address's
//! connections, so that node takes the address over.

use holdfast_crds::condition::READY;
use holdfast_crds::{Reason, VipAssignment, VipNodeSpec};

use super::constraints::Constraints;
use super::unschedulable::Unschedulable;

/// Whether the address may still be another load balancer's.
pub fn is_awaited(constraints: &Constraints, stored: Option<&VipAssignment>) -> bool {
    let spec = constraints.spec;
    (spec.inherited || constraints.purpose.shared_with_static_pods)
        && spec.settings.announce().is_layer2()
        && !stored.is_some_and(VipAssignment::is_announced)
}

/// The node that has the address from another load balancer, if it can take the address over.
pub fn find<'a>(constraints: &Constraints<'a>, stored: Option<&VipAssignment>) -> Option<&'a str> {
    if !is_awaited(constraints, stored) {
        return None;
    }
    with_address(constraints, stored).or_else(|| answering(constraints, stored?))
}

fn reports<'a>(constraints: &Constraints<'a>) -> impl Iterator<Item = (&'a str, &'a VipNodeSpec)> {
    let nodes = constraints.cache.nodes.registered();
    nodes.filter_map(|(name, info)| Some((name, info.report.as_ref()?)))
}

/// kube-vip puts the address on a link. A node that should rather not have the address takes it all
/// the same, and then hands it on in a planned move, which keeps its connections.
fn with_address<'a>(
    constraints: &Constraints<'a>,
    stored: Option<&VipAssignment>,
) -> Option<&'a str> {
    let spec = constraints.spec;
    let can_take_it = |node: &&str| {
        let obstacle = if spec.is_holder(node) {
            constraints.check_planned(node)
        } else {
            constraints.check_as_holder(node)
        };
        obstacle.is_none_or(Unschedulable::is_preference)
    };
    let having = reports(constraints).filter(|(_, report)| report.has_on_link(spec.address));
    let having = having.map(|(name, _)| name).filter(can_take_it);
    // The holder's VipNode may say that the address has gone before its status says that it has
    // taken over.
    let is_taking_over = stored.is_some_and(|stored| {
        stored.condition(READY).is_some_and(|ready| ready.is(Reason::AddressInUse))
            && stored.status.as_ref().is_some_and(|status| status.conflicting_mac.is_none())
    });
    let holder = spec.holder.as_deref().filter(|_| is_taking_over).filter(can_take_it);
    having.min_by_key(|node| !spec.is_holder(node)).or(holder)
}

/// MetalLB and Cilium only answer ARP and NDP, which the planned holder hears. Several nodes may
/// answer, and each would then name another, so the address follows only the first answer.
fn answering<'a>(constraints: &Constraints<'a>, stored: &VipAssignment) -> Option<&'a str> {
    let mac = stored.status.as_ref()?.conflicting_mac?;
    let (node, _) = reports(constraints)
        .find(|(_, report)| report.links.iter().any(|link| link.macs().any(|own| own == mac)))?;
    let spec = constraints.spec;
    let can_take_it = if spec.is_holder(node) {
        constraints.check_planned(node).is_none()
    } else {
        constraints.plans.last_move(spec.address).is_none()
            && constraints.check_as_holder(node).is_none()
    };
    can_take_it.then_some(node)
}

#[cfg(test)]
mod tests {
    use holdfast_crds::{Purpose, VipAssignmentSpec, names};
    use serde_json::{Value, json};

    use crate::fixture::{self, Cluster, NOW};
    use crate::schedule::{Circumstances, EXCLUDE_LABEL, decide};

    const ADDRESS: &str = "192.0.2.64";

    type Edit = fn(&mut Cluster, &mut VipAssignmentSpec);

    fn put_on(cluster: &mut Cluster, node: &str) {
        cluster.report(node).links[0].addresses.push(format!("{ADDRESS}/32").parse().unwrap());
    }

    fn in_use(by: Option<u8>) -> Value {
        let mac = by.map(|number| format!("02:00:00:00:00:0{number}"));
        let ready = json!({"type": "Ready", "status": "False", "reason": "AddressInUse"});
        json!({"conflictingMac": mac, "conditions": [ready]})
    }

    #[test]
    fn an_address_goes_to_the_node_on_which_another_load_balancer_serves_it() {
        use Purpose::{ControlPlane, Service};
        let serving = json!({"holder": "n1", "conditions": [{"type": "Ready", "status": "True"}]});
        let on_n4: Edit = |cluster, _| put_on(cluster, "n4");
        let unplaced: Edit = |cluster, spec| {
            put_on(cluster, "n4");
            spec.holder = None;
        };
        let excluded: Edit = |cluster, _| cluster.label("n1", EXCLUDE_LABEL, "");
        // The plan names n1 unless the case says otherwise.
        let cases: [(&str, Purpose, Edit, Value, &str); 14] = [
            ("a first plan", Service, unplaced, json!({}), "n4"),
            ("the control plane's first plan", ControlPlane, unplaced, json!({}), "n4"),
            ("kube-vip has failed over", Service, on_n4, in_use(None), "n4"),
            ("Holdfast serves it already", Service, on_n4, serving.clone(), "n1"),
            (
                "no load balancer has given it out",
                Service,
                |cluster, spec| {
                    put_on(cluster, "n4");
                    spec.inherited = false;
                },
                in_use(Some(4)),
                "n1",
            ),
            (
                "two nodes have it",
                Service,
                |cluster, spec| {
                    put_on(cluster, "n1");
                    put_on(cluster, "n4");
                    spec.holder = Some("n4".into());
                },
                in_use(None),
                "n4",
            ),
            (
                "the node is excluded from load balancers",
                Service,
                |cluster, _| {
                    put_on(cluster, "n4");
                    cluster.label("n4", EXCLUDE_LABEL, "");
                },
                json!({}),
                "n4",
            ),
            ("such a node is about to take over", Service, excluded, in_use(None), "n1"),
            ("it has taken over, and hands the address on", Service, excluded, serving, "n2"),
            (
                "the node is drained",
                Service,
                |cluster, _| {
                    put_on(cluster, "n4");
                    let node = cluster.node("n4").node.as_mut().unwrap();
                    node.metadata.annotations.insert(names::DRAIN.into(), "true".into());
                },
                in_use(Some(4)),
                "n1",
            ),
            ("a speaker answers", Service, |_, _| {}, in_use(Some(4)), "n4"),
            ("a host that is no node answers", Service, |_, _| {}, in_use(Some(9)), "n1"),
            (
                "the speaker's node is excluded",
                Service,
                |cluster, _| cluster.label("n4", EXCLUDE_LABEL, ""),
                in_use(Some(4)),
                "n1",
            ),
            (
                "a second node answers",
                Service,
                |cluster, spec| {
                    let first = VipAssignmentSpec { holder: Some("n2".into()), ..spec.clone() };
                    cluster.cx.plans.follow(Some(&first), spec, true, NOW);
                },
                in_use(Some(4)),
                "n1",
            ),
        ];
        for (case, purpose, edit, status, holder) in cases {
            let mut cluster = Cluster::new().with_pool("lan", json!({}));
            cluster.label("n4", "node-role.kubernetes.io/control-plane", "");
            let mut spec = fixture::spec(ADDRESS, purpose, "n1", &["n2", "n3"]);
            spec.inherited = purpose == Service;
            edit(&mut cluster, &mut spec);
            cluster.cx.plans.intend(spec.clone());
            let stored = fixture::stored(spec.clone(), status);
            let circumstances = Circumstances { stored: Some(&stored), ..Circumstances::default() };
            let decision = decide(&cluster.constraints(&spec), circumstances);
            assert_eq!(decision.holder.as_deref(), Some(holder), "{case}");
        }
    }
}
