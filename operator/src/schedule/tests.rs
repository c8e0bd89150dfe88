use holdfast_cluster::time::Time;
use holdfast_crds::cilium::CiliumAgent;
use holdfast_crds::timing::{FALTER_GRACE, MAX_PER_NODE};
use holdfast_crds::{Purpose, Reason, VipAssignmentSpec, names};
use serde_json::{Value, json};

use super::{Circumstances, Decision, EXCLUDE_LABEL, Unschedulable, decide};
use crate::cache::nodes::Liveness;
use crate::fixture::{self, Cluster, NOW, read};

const ADDRESS: &str = "192.0.2.64";
const NODES: [&str; 4] = ["n1", "n2", "n3", "n4"];

type Edit = fn(&mut Cluster, &mut VipAssignmentSpec);

/// n1 holds the address, and n2 and n3 stand by. Every node is a control-plane node.
fn prepared(purpose: Purpose, pool: Value, edit: Edit) -> (Cluster, VipAssignmentSpec) {
    let mut cluster = Cluster::new().with_pool("lan", pool);
    for node in NODES {
        cluster.label(node, "node-role.kubernetes.io/control-plane", "");
    }
    let mut spec = fixture::spec(ADDRESS, purpose, "n1", &["n2", "n3"]);
    edit(&mut cluster, &mut spec);
    cluster.cx.plans.intend(spec.clone());
    (cluster, spec)
}

fn decided(
    purpose: Purpose,
    pool: Value,
    edit: Edit,
    status: Value,
    circumstances: Circumstances,
) -> Decision {
    let (cluster, spec) = prepared(purpose, pool, edit);
    let stored = fixture::stored(spec.clone(), status);
    decide(&cluster.constraints(&spec), Circumstances { stored: Some(&stored), ..circumstances })
}

fn plainly(purpose: Purpose, edit: Edit) -> Decision {
    decided(purpose, json!({}), edit, json!({}), Circumstances::default())
}

fn drain(cluster: &mut Cluster, node: &str) {
    cluster
        .node(node)
        .node
        .as_mut()
        .unwrap()
        .metadata
        .annotations
        .insert(names::DRAIN.into(), "true".into());
}

fn not_ready(cluster: &mut Cluster, node: &str) {
    cluster.node(node).node.as_mut().unwrap().status =
        read(json!({"conditions": [{"type": "Ready", "status": "False"}]}));
}

fn stop_cilium(cluster: &mut Cluster, node: &str, seconds_ago: u64) {
    cluster.report(node).cilium = Some(CiliumAgent::Stopped);
    cluster.node(node).cilium_stopped = NOW - std::time::Duration::from_secs(seconds_ago);
}

fn give(cluster: &mut Cluster, node: &str, address: &str) {
    cluster.cx.plans.intend(fixture::spec(address, Purpose::Service, node, &[]));
}

#[test]
fn a_node_in_the_plan_is_held_to_less_than_a_new_one() {
    use Purpose::{ControlPlane, Egress, Service};
    use Unschedulable::*;
    // The last two columns judge n1 as a new node, and as the holder that it is.
    let cases: [(Purpose, Edit, _, _); 22] = [
        (Service, |_, _| {}, None, None),
        (Service, |cluster, _| cluster.node("n1").node = None, Some(NoNode), Some(NoNode)),
        (
            Service,
            |_, spec| spec.settings.node_selector = read(json!({"matchLabels": {"a": "b"}})),
            Some(NotSelected),
            Some(NotSelected),
        ),
        (Service, |cluster, _| drain(cluster, "n1"), Some(Drained), Some(Drained)),
        (Service, |cluster, _| not_ready(cluster, "n1"), Some(NotReady), Some(NotReady)),
        (
            Service,
            |cluster, _| cluster.node("n1").liveness = Liveness::Silent,
            Some(NoAgent),
            Some(NoAgent),
        ),
        (
            Service,
            |cluster, _| cluster.node("n1").liveness = Liveness::Unknown,
            Some(Unheard),
            None,
        ),
        (Service, |cluster, _| cluster.node("n1").report = None, Some(NoAgent), None),
        (
            Service,
            |_, spec| spec.settings.interface = Some("eth9".into()),
            Some(NoLink),
            Some(NoLink),
        ),
        (
            Service,
            |cluster, _| cluster.report("n1").links[0].carrier = false,
            Some(NoCarrier),
            Some(NoCarrier),
        ),
        (
            Service,
            |cluster, _| {
                cluster.report("n1").links[0].carrier = false;
                cluster.node("n1").faltered = NOW;
            },
            Some(NoCarrier),
            None,
        ),
        (
            Service,
            |_, spec| spec.settings.bgp = Some(Default::default()),
            Some(NoPeering),
            Some(NoPeering),
        ),
        (
            Service,
            |cluster, _| cluster.label("n1", EXCLUDE_LABEL, ""),
            Some(Excluded),
            Some(Excluded),
        ),
        (
            Service,
            |cluster, _| NODES.iter().for_each(|node| cluster.label(node, EXCLUDE_LABEL, "")),
            None,
            None,
        ),
        (Service, |cluster, _| stop_cilium(cluster, "n1", 100), None, None),
        (Egress, |cluster, _| stop_cilium(cluster, "n1", 59), Some(NoCilium), None),
        (Egress, |cluster, _| stop_cilium(cluster, "n1", 60), Some(NoCilium), Some(NoCilium)),
        (
            Egress,
            |cluster, _| NODES.iter().for_each(|node| stop_cilium(cluster, node, 100)),
            None,
            None,
        ),
        // The other agents have not reported Cilium yet, and the cluster has no Cilium.
        (
            Egress,
            |cluster, _| {
                for node in NODES {
                    cluster.report(node).cilium = (node == "n1").then_some(CiliumAgent::Absent);
                }
            },
            None,
            None,
        ),
        (ControlPlane, |cluster, _| not_ready(cluster, "n1"), None, None),
        (
            ControlPlane,
            |cluster, _| cluster.node("n1").liveness = Liveness::Silent,
            Some(NoAgent),
            None,
        ),
        (
            ControlPlane,
            |cluster, _| cluster.node("n1").node = Some(Default::default()),
            Some(NotSelected),
            Some(NotSelected),
        ),
    ];
    for (row, (purpose, edit, as_new, as_planned)) in cases.into_iter().enumerate() {
        let (cluster, spec) = prepared(purpose, json!({}), edit);
        let constraints = cluster.constraints(&spec);
        assert_eq!(
            (constraints.check_new("n1"), constraints.check_planned("n1")),
            (as_new, as_planned),
            "row {row}"
        );
    }
}

#[test]
fn a_new_address_goes_to_the_preferred_node_and_then_to_the_emptiest() {
    let prefer_fast =
        json!({"preferredNodes": [{"weight": 5, "selector": {"matchLabels": {"fast": "yes"}}}]});
    let cases: [(&str, Value, Edit, Option<&str>); 12] = [
        ("the emptiest", json!({}), |cluster, _| give(cluster, "n1", "192.0.2.70"), Some("n2")),
        (
            "a preferred one though it is fuller",
            prefer_fast,
            |cluster, _| {
                give(cluster, "n3", "192.0.2.70");
                cluster.label("n3", "fast", "yes");
            },
            Some("n3"),
        ),
        (
            "one that still has the label",
            json!({}),
            |cluster, _| cluster.label("n4", "has-ip.holdfast.dev/192.0.2.64", "true"),
            Some("n4"),
        ),
        (
            "not one that was just taken over from",
            json!({}),
            |cluster, _| cluster.cx.health.suspect("n1"),
            Some("n2"),
        ),
        (
            "one that had it when its assignment was deleted",
            json!({}),
            |cluster, spec| cluster.cx.plans.lost.extend([(spec.address, "n4".into())]),
            Some("n4"),
        ),
        (
            "not one that keeps failing",
            json!({}),
            |cluster, _| {
                for _ in 0..2 {
                    cluster.cx.health.gain_address("n1", "eth0");
                    cluster.cx.health.lose_address("n1", "eth0", NOW);
                }
            },
            Some("n2"),
        ),
        (
            "one that keeps failing on another link",
            json!({}),
            |cluster, _| {
                for _ in 0..2 {
                    cluster.cx.health.gain_address("n1", "eth1");
                    cluster.cx.health.lose_address("n1", "eth1", NOW);
                }
            },
            Some("n1"),
        ),
        (
            "not one that another finds silent",
            json!({}),
            |cluster, _| {
                cluster.reach("n3", Some(true), &["n1"]);
                cluster.compare_nodes();
            },
            Some("n2"),
        ),
        (
            "not one that has lost the router",
            json!({}),
            |cluster, _| {
                cluster.reach("n1", Some(false), &[]);
                cluster.reach("n3", Some(true), &[]);
                cluster.compare_nodes();
            },
            Some("n2"),
        ),
        (
            "not one where a pod has its port",
            json!({}),
            |cluster, spec| {
                spec.settings.ports = read(json!([{"port": 80}]));
                cluster.report("n1").host_ports = spec.settings.ports.clone();
            },
            Some("n2"),
        ),
        (
            "the one with its Service's other address",
            json!({}),
            |cluster, spec| {
                spec.owners = vec!["default/web".into()];
                let other = fixture::spec("2001:db8::100", Purpose::Service, "n3", &[]);
                cluster.cx.plans.intend(VipAssignmentSpec { owners: spec.owners.clone(), ..other });
            },
            Some("n3"),
        ),
        (
            "none if all are at the pool's limit",
            json!({"maxPerNode": 1}),
            |cluster, _| {
                (1..=4).for_each(|number| {
                    give(cluster, &format!("n{number}"), &format!("192.0.2.7{number}"))
                })
            },
            None,
        ),
    ];
    for (case, pool, edit, expected) in cases {
        let (mut cluster, spec) = prepared(Purpose::Service, pool, edit);
        let spec = VipAssignmentSpec { holder: None, standbys: Vec::new(), ..spec };
        cluster.cx.plans.intend(spec.clone());
        let decision = decide(&cluster.constraints(&spec), Circumstances::default());
        assert_eq!(decision.holder.as_deref(), expected, "{case}");
        assert_eq!(decision.standbys.len(), if expected.is_some() { 2 } else { 0 }, "{case}");
        assert_eq!(
            decision.trouble.map(|problem| problem.reason),
            expected.is_none().then_some(Reason::NodesFull),
            "{case}"
        );
    }
}

#[test]
fn an_address_moves_only_for_a_reason_and_stays_if_no_node_is_better() {
    let cases: [(&str, Edit, Option<&str>, Option<Reason>); 7] = [
        ("all is well", |_, _| {}, Some("n1"), None),
        (
            "a request",
            |_, spec| spec.successor = Some("n4".into()),
            Some("n4"),
            Some(Reason::Requested),
        ),
        (
            "a request for no such node",
            |_, spec| spec.successor = Some("n9".into()),
            Some("n1"),
            None,
        ),
        ("a drain", |cluster, _| drain(cluster, "n1"), Some("n2"), Some(Reason::Drained)),
        (
            "a drain of all",
            |cluster, _| NODES.iter().for_each(|node| drain(cluster, node)),
            Some("n1"),
            None,
        ),
        (
            "a silent agent",
            |cluster, _| cluster.node("n1").liveness = Liveness::Silent,
            Some("n2"),
            Some(Reason::AgentSilent),
        ),
        (
            "a selector that matches no node",
            |_, spec| spec.settings.node_selector = read(json!({"matchLabels": {"a": "b"}})),
            None,
            Some(Reason::NodeIneligible),
        ),
    ];
    for (case, edit, holder, why) in cases {
        let decision = plainly(Purpose::Service, edit);
        assert_eq!((decision.holder.as_deref(), decision.why), (holder, why), "{case}");
        assert_eq!(decision.refused_move.is_some(), case.contains("no such node"), "{case}");
    }
}

#[test]
fn a_stand_in_with_no_witness_is_confirmed_only_if_the_holder_does_not_object() {
    let silent: Edit = |cluster, _| cluster.node("n1").liveness = Liveness::Silent;
    let cases: [(&str, i64, bool, bool, bool, Edit, &str); 8] = [
        // The node, the generation that it saw, witnessed, contested, the holder has had its time,
        // an edit, the holder.
        ("n3", 1, true, false, false, |_, _| {}, "n3"),
        ("n3", 0, true, false, false, |_, _| {}, "n1"),
        ("n4", 1, true, false, false, |_, _| {}, "n1"),
        ("n3", 1, true, false, false, |cluster, _| drain(cluster, "n3"), "n1"),
        ("n3", 1, false, false, false, |_, _| {}, "n1"),
        ("n3", 1, false, false, true, |_, _| {}, "n3"),
        ("n3", 1, false, true, true, |_, _| {}, "n1"),
        ("n3", 1, false, true, false, silent, "n3"),
    ];
    for (row, (node, generation, witnessed, contested, contest_is_over, edit, holder)) in
        cases.into_iter().enumerate()
    {
        let status = json!({"standIn": {"node": node, "generation": generation, "witnessed": witnessed, "contested": contested}});
        let decision = decided(
            Purpose::Service,
            json!({}),
            edit,
            status,
            Circumstances { contest_is_over, ..Default::default() },
        );
        assert_eq!(decision.holder.as_deref(), Some(holder), "row {row}");
    }
}

#[test]
fn standbys_keep_their_order_unless_one_is_of_less_use() {
    let zones: Edit = |cluster, spec| {
        spec.standbys.clear();
        for (node, zone) in NODES.into_iter().zip(["a", "a", "a", "b"]) {
            cluster.label(node, "topology.kubernetes.io/zone", zone);
        }
        drain(cluster, "n3");
    };
    let with_partner: Edit = |cluster, spec| {
        spec.owners = vec!["default/web".into()];
        spec.standbys.clear();
        let other = fixture::spec("2001:db8::100", Purpose::Service, "n1", &["n4", "n3"]);
        cluster.cx.plans.intend(VipAssignmentSpec { owners: spec.owners.clone(), ..other });
    };
    let cases: [(&str, Purpose, Edit, &[&str]); 8] = [
        ("those of its Service's other address", Purpose::Service, with_partner, &["n4", "n3"]),
        ("all is well", Purpose::Service, |_, _| {}, &["n2", "n3"]),
        (
            "the first is drained",
            Purpose::Service,
            |cluster, _| drain(cluster, "n2"),
            &["n3", "n4"],
        ),
        (
            "the first has no report",
            Purpose::Service,
            |cluster, _| cluster.node("n2").report = None,
            &["n3", "n2"],
        ),
        ("another zone comes first", Purpose::Service, zones, &["n4", "n2"]),
        (
            "the first has no Cilium",
            Purpose::Egress,
            |cluster, _| stop_cilium(cluster, "n2", 0),
            &["n3", "n4"],
        ),
        (
            "nor has the spare",
            Purpose::Egress,
            |cluster, _| ["n2", "n4"].iter().for_each(|node| stop_cilium(cluster, node, 0)),
            &["n3", "n2"],
        ),
        ("every control-plane node", Purpose::ControlPlane, |_, _| {}, &["n2", "n3", "n4"]),
    ];
    for (case, purpose, edit, expected) in cases {
        assert_eq!(plainly(purpose, edit).standbys, expected, "{case}");
    }
}

#[test]
fn the_control_planes_first_plan_names_no_holder() {
    let decision = plainly(Purpose::ControlPlane, |_, spec| spec.holder = None);
    assert_eq!((decision.holder, decision.standbys.len(), decision.trouble), (None, 4, None));
}

/// Makes a `Local` Service an owner of the address, with a ready endpoint on each of the nodes.
fn local_service(cluster: &mut Cluster, spec: &mut VipAssignmentSpec, name: &str, nodes: &[&str]) {
    let key = format!("default/{name}");
    let metadata = json!({"namespace": "default", "name": name});
    let service = json!({"metadata": metadata, "spec": {"type": "LoadBalancer", "externalTrafficPolicy": "Local"}});
    cluster.cache.services.set(&key, read(service));
    if spec.owners.is_empty() {
        cluster.cache.endpoints.restart(None);
    }
    spec.owners.push(key);
    let endpoints: Vec<_> = nodes.iter().map(|node| json!({"nodeName": node})).collect();
    let metadata = json!({"namespace": "default", "name": name, "labels": {"kubernetes.io/service-name": name}});
    cluster.cache.endpoints.set(
        &read(json!({"metadata": metadata, "endpoints": endpoints})),
        true,
        Default::default(),
    );
}

fn routed(cluster: &mut Cluster, spec: &mut VipAssignmentSpec) {
    spec.settings.bgp = Some(Default::default());
    for node in NODES {
        cluster.report(node).peerings =
            read(json!([{"peer": "tor", "established": true, "families": ["IPv4"]}]));
    }
}

#[test]
fn a_local_services_address_goes_only_where_every_owner_has_an_endpoint() {
    let cases: [(&str, Edit, Option<&str>, &[&str]); 4] = [
        (
            "one Service",
            |cluster, spec| local_service(cluster, spec, "a", &["n1", "n3"]),
            Some("n1"),
            &["n3"],
        ),
        (
            "two that share it",
            |cluster, spec| {
                local_service(cluster, spec, "a", &["n1", "n3"]);
                local_service(cluster, spec, "b", &["n2", "n3"]);
            },
            Some("n3"),
            &[],
        ),
        ("no endpoint", |cluster, spec| local_service(cluster, spec, "a", &[]), Some("n1"), &[]),
        (
            "no endpoint, with BGP",
            |cluster, spec| {
                routed(cluster, spec);
                local_service(cluster, spec, "a", &[]);
            },
            None,
            &[],
        ),
    ];
    for (case, edit, holder, standbys) in cases {
        let decision = plainly(Purpose::Service, edit);
        assert_eq!(decision.holder.as_deref(), holder, "{case}");
        assert_eq!(decision.standbys, standbys, "{case}");
    }
}

#[test]
fn a_full_node_gets_no_new_part_and_keeps_the_one_that_it_has() {
    let (cluster, spec) = prepared(Purpose::Service, json!({}), |cluster, _| {
        for number in 0..MAX_PER_NODE {
            let address = format!("198.18.{}.{}", number / 256, number % 256);
            cluster.cx.plans.intend(fixture::spec(&address, Purpose::Service, "n4", &["n2"]));
        }
    });
    let constraints = cluster.constraints(&spec);
    assert_eq!(
        ["n2", "n4"].map(|node| constraints.check_new(node)),
        [None, Some(Unschedulable::Full)]
    );
}

#[test]
fn the_control_planes_routed_address_gets_a_holder_whose_api_server_is_ready() {
    let unready = json!([{"type": "Ready", "status": "False", "reason": "ApiServerNotReady"}]);
    for (conditions, announced_by, holder) in [
        (&unready, json!({"n3": "tor"}), "n3"),
        (&unready, json!({"n1": "tor", "n3": "tor"}), "n1"),
        (
            &json!([{"type": "Ready", "status": "True", "reason": "Serving"}]),
            json!({"n3": "tor"}),
            "n1",
        ),
    ] {
        let status = json!({"conditions": conditions, "announcedBy": announced_by});
        let decision = decided(
            Purpose::ControlPlane,
            json!({}),
            routed,
            status.clone(),
            Circumstances::default(),
        );
        assert_eq!(decision.holder.as_deref(), Some(holder), "{status}");
    }
}

#[test]
fn the_operators_own_move_keeps_its_reason() {
    for (pending, why) in [("n4", Reason::Drained), ("n3", Reason::Requested)] {
        let circumstances =
            Circumstances { pending_move: Some((pending, Reason::Drained)), ..Default::default() };
        let edit: Edit = |_, spec| spec.successor = Some("n4".into());
        assert_eq!(
            decided(Purpose::Service, json!({}), edit, json!({}), circumstances).why,
            Some(why)
        );
    }
}

#[test]
fn a_plan_is_looked_at_again_when_a_grace_ends_or_another_node_could_improve_it() {
    let cases: [(&str, Edit, Option<Time>, bool); 4] = [
        ("all is well", |_, _| {}, None, false),
        (
            "a link has just gone down",
            |cluster, _| cluster.node("n2").faltered = NOW,
            Some(NOW + FALTER_GRACE),
            false,
        ),
        (
            "its grace ends now",
            |cluster, _| cluster.node("n2").faltered = NOW - FALTER_GRACE,
            None,
            false,
        ),
        (
            "one standby is missing",
            |cluster, _| {
                drain(cluster, "n3");
                drain(cluster, "n4");
            },
            None,
            true,
        ),
    ];
    for (case, edit, next_change, improvable) in cases {
        let (cluster, spec) = prepared(Purpose::Service, json!({}), edit);
        let constraints = cluster.constraints(&spec);
        assert_eq!(constraints.next_change(), next_change, "{case}");
        assert_eq!(decide(&constraints, Circumstances::default()).improvable, improvable, "{case}");
    }
}

#[test]
fn an_address_stays_on_a_drained_node_if_all_are_drained() {
    let decision =
        plainly(Purpose::Service, |cluster, _| NODES.iter().for_each(|node| drain(cluster, node)));
    assert_eq!((decision.holder.as_deref(), decision.trouble), (Some("n1"), None));
}

#[test]
fn an_address_with_nowhere_to_go_names_a_few_nodes_for_each_obstacle() {
    let decision = plainly(Purpose::Service, |cluster, _| {
        for node in NODES {
            cluster.node(node).report.as_mut().unwrap().links.clear();
        }
        cluster.cx.now += std::time::Duration::from_secs(60);
    });
    let message = decision.trouble.unwrap().message;
    assert!(message.contains("n1, n2, n3 and others: no link for the address"), "{message}");
}

#[test]
fn a_node_that_many_make_look_unhealthy_loses_its_place_only_when_two_others_find_it_silent() {
    for (witnesses, is_held) in [(&[][..], true), (&["n3"], true), (&["n3", "n4"], false)] {
        let (mut cluster, spec) = prepared(Purpose::Service, json!({}), |cluster, _| {
            for node in ["n1", "n2"] {
                cluster.node(node).liveness = Liveness::Silent;
            }
            cluster.compare_nodes();
        });
        for witness in witnesses {
            cluster.reach(witness, Some(true), &["n1"]);
        }
        cluster.compare_nodes();
        assert_eq!(cluster.constraints(&spec).holds_place_of("n1"), is_held, "{witnesses:?}");
    }
}

#[test]
fn a_node_with_ipv6_off_protects_a_services_ipv4_address_and_is_the_last_choice_for_it() {
    let mut cluster = Cluster::new().with_pool("lan", json!({}));
    for node in ["n1", "n2", "n3"] {
        cluster.report(node).links[0].ipv6_disabled = true;
    }
    let specs = [ADDRESS, "2001:db8::100"].map(|address| VipAssignmentSpec {
        owners: vec!["default/web".into()],
        ..VipAssignmentSpec::unplaced(address.parse().unwrap(), "lan", Purpose::Service)
    });
    for spec in &specs {
        cluster.cx.plans.intend(spec.clone());
    }
    let plans = specs.each_ref().map(|spec| {
        let decision = decide(&cluster.constraints(spec), Circumstances::default());
        (decision.holder.unwrap(), decision.standbys.len())
    });
    assert_eq!(plans, [("n4".into(), 2), ("n4".into(), 0)]);
}
