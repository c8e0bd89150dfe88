use serde_json::{Value, from_value, json};

use super::*;
use crate::feature::fixture::Bench;
use crate::model::egress::Datagrams;
use crate::model::fixture::{link, network, spec};
use crate::model::network::RemoteRoute;

const FIRST: &str = "192.0.2.51";
const SECOND: &str = "192.0.2.50";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn assignment(address: &str, mut selection: Value) -> VipAssignment {
    selection["destinations"] = json!(["0.0.0.0/0"]);
    selection["tag"] = 1.into();
    VipAssignment::new(
        address,
        spec(
            json!({"address": address, "purpose": "Egress", "holder": "n2", "settings": {"egress": selection}}),
        ),
    )
}

fn paying() -> Value {
    json!({"podSelector": {"matchLabels": {"app": "pay"}}})
}

/// A later `name` is a newer pod.
fn pod(name: &str, app: &str, address: Option<&str>) -> Pod {
    let metadata = json!({"namespace": "shop", "name": name, "creationTimestamp": name, "labels": {"app": app}});
    from_value(json!({"metadata": metadata, "status": {"podIPs": Vec::from_iter(address.map(|ip| json!({"ip": ip})))}}))
        .unwrap()
}

fn env() -> Env {
    let mut env = Env { network: network(), ..Env::default() };
    env.peer_nodes.set("n2", vec![link(2)]);
    let route = |to: &str, via| RemoteRoute { to: to.parse().unwrap(), via: Some(ip(via)) };
    env.network.remote_routes =
        vec![route("10.244.2.0/24", "192.0.2.2"), route("10.0.0.0/16", "192.0.2.254")];
    env
}

fn started(assignments: Vec<VipAssignment>, pods: Vec<Pod>) -> Egress {
    let mut egress = Egress::default();
    egress.observe_plans(Change::Listed(assignments), Time::ZERO);
    assert_eq!(poll(&mut egress), None, "the last agent's rules stay until the pods are known");
    egress.observe_pods(Change::Listed(pods));
    egress
}

/// Lends the feature to a node at this time.
fn on_node<T>(egress: &mut Egress, now: Time, call: impl FnOnce(&mut Bench<Egress>) -> T) -> T {
    let mut bench = Bench::new(std::mem::take(egress), "n1");
    bench.env = Env { now, ..env() };
    let result = call(&mut bench);
    *egress = bench.feature;
    result
}

fn poll_at(egress: &mut Egress, now: Time) -> Option<EgressRules> {
    let rules = |need| {
        if let Need::Egress(rules) = need { Some(Arc::unwrap_or_clone(rules)) } else { None }
    };
    on_node(egress, now, Bench::poll).into_iter().find_map(rules)
}

fn poll(egress: &mut Egress) -> Option<EgressRules> {
    poll_at(egress, Time::ZERO)
}

fn report(egress: &mut Egress) -> Value {
    json!(on_node(egress, Time::ZERO, Bench::report).egress)
}

fn members(rules: &EgressRules) -> Vec<String> {
    rules.members.values().flatten().map(ToString::to_string).collect()
}

#[test]
fn a_pod_is_selected_from_before_its_ip_is_known_until_it_ends_or_a_newer_one_has_that_ip() {
    let at = Some("10.244.1.2");
    let mut on_host = pod("a", "pay", at);
    on_host.spec.host_network = true;
    let mut ended = pod("a", "pay", at);
    ended.status.phase = "Succeeded".into();
    for (case, (pods, selected, is_pending)) in [
        (vec![pod("a", "pay", at)], true, false),
        (vec![pod("a", "web", at)], false, false),
        (vec![pod("a", "pay", None)], false, true),
        (vec![pod("a", "web", None)], false, false),
        (vec![on_host], false, false),
        (vec![ended], false, false),
        (vec![pod("a", "pay", at), pod("b", "web", at)], false, false),
        (vec![pod("b", "pay", at), pod("a", "web", at)], true, false),
    ]
    .into_iter()
    .enumerate()
    {
        let rules = poll(&mut started(vec![assignment(FIRST, paying())], pods)).unwrap();
        assert_eq!(
            (!members(&rules).is_empty(), !rules.pending.is_empty()),
            (selected, is_pending),
            "case {case}"
        );
    }
}

#[test]
fn namespaces_are_watched_only_for_labels_beyond_their_name_and_a_pod_waits_for_its_own() {
    let pods = || vec![pod("a", "pay", Some("10.244.1.2"))];
    let by = |label: &str| {
        vec![assignment(FIRST, json!({"namespaceSelector": {"matchLabels": {label: "shop"}}}))]
    };
    let mut egress = started(by("kubernetes.io/metadata.name"), pods());
    assert!(!egress.choose_watches().namespaces);
    assert_eq!(members(&poll(&mut egress).unwrap()), ["10.244.1.2"]);

    let mut egress = started(by("team"), pods());
    assert!(egress.choose_watches().namespaces && poll(&mut egress).is_none());
    egress.observe_namespaces(Change::Listed(Vec::new()));
    let rules = poll(&mut egress).unwrap();
    assert!(rules.known.is_empty() && !rules.pending.is_empty());
    egress.observe_namespaces(Change::Applied(
        from_value(json!({"metadata": {"name": "shop", "labels": {"team": "shop"}}})).unwrap(),
    ));
    assert_eq!(members(&poll(&mut egress).unwrap()), ["10.244.1.2"]);
}

#[test]
fn pods_and_namespaces_are_forgotten_only_when_their_watches_stop() {
    let by_team = |address| {
        assignment(address, json!({"namespaceSelector": {"matchLabels": {"team": "shop"}}}))
    };
    let shop: Plain =
        from_value(json!({"metadata": {"name": "shop", "labels": {"team": "shop"}}})).unwrap();
    for (watches_stop, selected) in [(false, 1), (true, 0)] {
        let mut egress = started(vec![by_team(FIRST)], vec![pod("a", "pay", Some("10.244.1.2"))]);
        egress.observe_namespaces(Change::Listed(vec![shop.clone()]));
        assert_eq!(members(&poll(&mut egress).unwrap()).len(), 1);

        let mut freed = by_team(FIRST);
        freed.spec.freed = true;
        egress.observe_plans(Change::Applied(freed), Time::ZERO);
        if watches_stop {
            assert_eq!(egress.choose_watches(), Watches { pods: false, namespaces: false });
        }
        egress.observe_plans(Change::Applied(by_team(SECOND)), Time::ZERO);
        assert_eq!(egress.choose_watches(), Watches { pods: true, namespaces: true });
        assert_eq!(
            members(&poll(&mut egress).unwrap()).len(),
            selected,
            "watches stop: {watches_stop}"
        );
    }
}

#[test]
fn a_first_entry_is_not_reported_until_the_pods_have_been_listed() {
    let mut egress = Egress::default();
    egress.observe_plans(Change::Listed(Vec::new()), Time::ZERO);
    poll(&mut egress);
    egress.observe_plans(Change::Applied(assignment(FIRST, paying())), Time::ZERO);
    poll(&mut egress);
    assert_eq!(report(&mut egress), json!([]));

    egress.observe_pods(Change::Listed(vec![pod("a", "pay", Some("10.244.1.2"))]));
    poll(&mut egress);
    assert_eq!(report(&mut egress), json!([{"address": FIRST, "pods": 1}]));
}

#[test]
fn the_earlier_entry_wins_and_the_later_one_reports_that() {
    let later = json!({"namespaceSelector": {}, "position": 1});
    let mut egress = started(
        vec![assignment(SECOND, later), assignment(FIRST, paying())],
        vec![pod("a", "pay", Some("10.244.1.2"))],
    );
    let order: Vec<_> = poll(&mut egress)
        .unwrap()
        .layout
        .rules
        .iter()
        .map(|rule| rule.address.to_string())
        .collect();
    assert_eq!(order, [FIRST, SECOND]);
    assert_eq!(
        report(&mut egress),
        json!([{"address": SECOND, "pods": 1, "overriddenBy": FIRST}, {"address": FIRST, "pods": 1}])
    );
}

#[test]
fn the_selection_outlives_a_restart_and_a_deleted_assignment_but_not_a_reboot() {
    let mut egress =
        started(vec![assignment(FIRST, paying())], vec![pod("a", "pay", Some("10.244.1.2"))]);
    poll(&mut egress);
    for (is_same_boot, expected) in [(true, 1), (false, 0)] {
        let mut next = Egress::default();
        next.recall(egress.remembered(), is_same_boot);
        assert_eq!(members(&poll(&mut next).unwrap()).len(), expected);
    }
    egress.observe_plans(Change::Deleted(assignment(FIRST, paying())), Time::ZERO);
    assert_eq!(poll(&mut egress), None);
    assert_eq!(poll_at(&mut egress, ORPHAN_GRACE), Some(EgressRules::default()));
    assert!(!egress.choose_watches().pods);
}

#[test]
fn the_cluster_is_its_nodes_and_what_lies_behind_them_and_a_flow_with_an_old_source_is_stuck() {
    let mut rules = poll(&mut started(
        vec![assignment(FIRST, paying())],
        vec![pod("a", "pay", Some("10.244.1.2"))],
    ))
    .unwrap();
    for (address, is_inside) in
        [("192.0.2.2", true), ("10.244.2.9", true), ("192.0.2.250", false), ("10.0.0.9", false)]
    {
        assert_eq!(
            rules.layout.inside.iter().any(|net| net.contains(&ip(address))),
            is_inside,
            "{address}"
        );
    }
    let pod = "10.244.1.2";
    let far = "203.0.113.9";
    for case @ (held, client, destination, source, is_stuck) in [
        (false, pod, far, "192.0.2.1", false),
        (true, pod, far, "192.0.2.1", true),
        (true, pod, far, FIRST, false),
        (false, pod, far, FIRST, true),
        (false, pod, far, pod, true),
        (false, pod, "10.244.2.9", pod, false),
        (true, "10.244.1.3", far, FIRST, true),
        (true, "10.244.1.3", far, "192.0.2.1", false),
        (true, "192.0.2.2", far, FIRST, false),
        (false, "192.0.2.2", far, FIRST, true),
    ] {
        rules.held = BTreeSet::from_iter(held.then(|| Address(ip(FIRST))));
        let flow = Datagrams {
            client: ip(client),
            destination: ip(destination),
            ports: None,
            source: ip(source),
        };
        assert_eq!(rules.is_stuck(&flow), is_stuck, "{case:?}");
    }
}
