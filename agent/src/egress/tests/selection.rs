//! Which pods an address selects.

use super::*;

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
            poll(&mut egress).map_or(0, |rules| members(&rules).len()),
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

    list_networks(&mut egress);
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
    assert!(!poll_at(&mut egress, ORPHAN_GRACE).unwrap().is_in_use());
    assert!(!egress.choose_watches().pods);
}

#[test]
fn after_a_reboot_pods_are_held_back_for_the_entries_that_had_some_here() {
    let others = json!({"podSelector": {"matchLabels": {"app": "web"}}});
    let assignments = vec![assignment(FIRST, paying()), assignment(SECOND, others)];
    let mut egress = started(assignments, vec![pod("a", "pay", Some(POD))]);
    poll(&mut egress);
    for reboot in 1..=2 {
        let remembered = egress.remembered();
        egress = Egress::default();
        egress.recall(remembered, false);
        assert_eq!(
            poll(&mut egress).unwrap().pending,
            [Address(ip(FIRST))].into(),
            "reboot {reboot}"
        );
    }
}

#[test]
fn an_entry_for_every_pod_holds_back_only_new_ones_also_after_a_restart() {
    let mut egress = with_selected_pod(json!({"namespaceSelector": {}}));
    let before = poll(&mut egress).unwrap();
    let mut next = Egress::default();
    next.recall(egress.remembered(), true);
    for rules in [before, poll(&mut next).unwrap()] {
        assert_eq!((rules.pending.len(), &*rules.known), (1, &[ip(POD)].into()));
    }
}

#[test]
fn a_restart_gives_the_same_rules_while_a_pod_is_held_back_and_after_a_reboot() {
    let pods = vec![
        pod("a", "pay", Some(POD)),
        pod("b", "pay", None),
        pod("c", "web", Some("10.244.1.4")),
    ];
    let mut egress = started(vec![assignment(FIRST, paying())], pods);
    let mut before = poll(&mut egress).unwrap();
    for is_same_boot in [true, false, true] {
        let remembered = egress.remembered();
        egress = Egress::default();
        egress.recall(remembered, is_same_boot);
        let after = poll(&mut egress).unwrap();
        assert_eq!(after.pending.len(), 1);
        if is_same_boot {
            assert_eq!((after.fingerprint, &after.known), (before.fingerprint, &before.known));
        }
        before = after;
    }
}

#[test]
fn a_disk_that_is_behind_the_kernel_replaces_no_rules() {
    let mut egress = with_selected_pod(paying());
    let saved = poll(&mut egress).unwrap().fingerprint;
    let disk = egress.remembered();
    egress.observe_pods(Change::Applied(pod("b", "pay", Some("10.244.1.3"))));
    let newer = poll(&mut egress).unwrap().fingerprint;
    for (in_kernel, is_written) in [(saved, true), (newer, false)] {
        let mut next = Egress::default();
        let finding = Input::Egress(Finding::Installed(in_kernel));
        on_node(&mut next, Time::ZERO, |bench| bench.input(finding));
        next.recall(disk.clone(), true);
        assert_eq!(poll(&mut next).is_some(), is_written);
        next.observe_pods(Change::Listed(Vec::new()));
        assert!(poll(&mut next).unwrap().members.is_empty(), "the API's word always counts");
    }
}
