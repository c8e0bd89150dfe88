//! An API server that half works.

use holdfast_e2e::lab::tools;
use holdfast_e2e::lab::webhook::Verdict;

use crate::prelude::*;

/// `web`, and ten IPv4 Services, so that each node holds four addresses.
fn serve_twelve(lab: &Lab) -> String {
    let holder = lab.serve_web("");
    for number in 0..10 {
        lab.create_service(&format!("s{number}"), &annotated(""));
    }
    until("all are served", || {
        let all = lab.api.list(Kind::Assignment);
        all.len() == 12 && all.iter().all(|found| condition(found, "Ready").starts_with("True"))
    });
    holder
}

#[test]
fn throttled_agents_back_off_and_keep_their_plans_and_failover_still_works() {
    scenario(|| {
        let lab = Lab::start();
        let holder = serve_twelve(&lab);
        let plans = lab.plans();
        let traffic = Traffic::to(&BOTH);
        let webhook = lab.admit(&[AGENT], "*/*", Verdict::Throttle(5));
        lab.take_requests();
        throughout(seconds(45), "the plans stand", || lab.plans() == plans);
        let tries = lab
            .take_requests()
            .iter()
            .filter(|request| request.code == 429 && request.resource == "leases")
            .count();
        assert!((3..=3 * 10).contains(&tries), "{tries} renewals in 45 s, with Retry-After: 5");
        lab.await_condition(Kind::Assignment, V4, "Stable", &["False MovesHeld"]);
        assert!(
            lab.monitor(&lab.leader(), OPERATOR, "/metrics")
                .unwrap()
                .contains("holdfast_moves_held 1")
        );
        traffic.assert_unbroken(&[&holder]);

        let traffic = Traffic::to(&BOTH);
        let heir = lab.standbys(V4).remove(0);
        LAN.cut(&holder);
        traffic.assert_served_by(&[&holder, &heir]);
        drop(webhook);
        assert_eq!(lab.moved(&BOTH, &[&holder]), heir);
        LAN.mend(&holder);
        lab.await_holdfast("doctor", 0, &[]);
        let kept =
            lab.plans().into_iter().zip(plans).filter(|(now, before)| now.0 == before.0).count();
        assert_eq!(kept, 8, "only the addresses of the node that was cut off have moved");
    });
}

#[test]
fn refused_leases_and_a_wave_of_unready_nodes_change_nothing() {
    scenario(|| {
        let lab = without_proxy();
        let holder = serve_twelve(&lab);
        let plans = lab.plans();
        let is_steady = || lab.plans() == plans && lab.agreed(V4).is_some();
        let webhook = lab.admit(&[AGENT], "leases", Verdict::Refuse);
        throughout(seconds(15), "nothing changes", is_steady);
        // A node that is alone in being NotReady does lose its addresses, but not these, and not
        // yet.
        for node in &lab.nodes {
            lab.set_ready(node, false);
        }
        throughout(seconds(20), "nothing changes", is_steady);
        lab.await_holdfast("doctor", 3, &["may not renew its Lease", "not today", "MovesHeld"]);
        drop(webhook);
        for node in lab.nodes.iter().rev() {
            lab.set_ready(node, true);
            throughout(millis(1500), "nothing changes", is_steady);
        }
        lab.await_holdfast("doctor", 0, &[]);
        assert!(is_steady() && lab.only(&holder, &BOTH));
    });
}

#[test]
fn after_a_restore_of_etcd_every_program_sees_changes_again() {
    scenario(|| {
        let lab = with_own_api();
        let first = lab.serve_web("");
        lab.back_up_etcd();
        let second = lab.other_than(&[&first]);
        lab.move_to(&BOTH, &second);
        lab.create_service("lost", "");
        let lost = lab.addresses_of("lost");
        // The restored cluster will not reach these versions again during the test.
        for number in 0..500 {
            lab.edit(Kind::Node, "n3", &format!("metadata: {{annotations: {{busy: '{number}'}}}}"));
        }

        lab.restore_etcd();
        until("the address of the Service that is gone is let go", || {
            lost.iter().all(|address| lab.holders(address).is_empty())
        });
        let holder = lab.settled(&BOTH);
        assert_eq!(lab.api.published("web"), BOTH);
        assert_eq!(answerer(V4), Some(holder.clone()));
        lab.create_service("new", &annotated("holdfast.dev/addresses: 192.0.2.70"));
        lab.settled(&["192.0.2.70"]);
        lab.move_to(&BOTH, &lab.other_than(&[&holder]));
        lab.await_holdfast("doctor", 0, &[]);
    });
}

#[test]
fn an_address_follows_its_pod_although_nodes_cannot_be_labelled() {
    scenario(|| {
        let lab = Lab::start();
        lab.apply_pool("lan", POOL);
        lab.set_endpoints("web", &["n1"], &[]);
        lab.api.must(service("web", "spec: {externalTrafficPolicy: Local}"));
        assert_eq!(lab.settled(&BOTH), "n1");

        let webhook = lab.admit(&[AGENT, OPERATOR], "nodes", Verdict::Refuse);
        lab.set_endpoints("web", &["n3"], &[]);
        until("the new pod answers", || {
            BOTH.iter().all(|address| answerer(address).as_deref() == Some("n3"))
        });
        lab.await_condition(
            Kind::Assignment,
            V4,
            "Labelled",
            &["False LabelRefused", "n1", "not today"],
        );
        lab.await_holdfast("status", 0, &[]);
        drop(webhook);
        assert_eq!(lab.settled(&BOTH), "n3");
        until("the condition is gone", || {
            condition(&lab.api.assignment(V4), "Labelled").is_empty()
        });
    });
}

#[test]
fn a_dead_webhook_makes_allocation_slow_and_does_not_stop_it() {
    scenario(|| {
        let lab = without_proxy();
        lab.serve_web("");
        let plans = lab.plans();
        for node in lab.operators() {
            lab.run.stop(node, OPERATOR);
        }
        let _webhook = lab.admit(&[AGENT, OPERATOR], "*/*", Verdict::Hang(8));
        for node in lab.operators() {
            lab.run.start(node, OPERATOR);
        }
        lab.create_service("new", &annotated(""));
        within(seconds(150), "it is served", || {
            (lab.api.published("new") == ["192.0.2.65"]).then_some(())
        });
        assert!(plans.iter().all(|plan| lab.plans().contains(plan)));
    });
}

#[test]
fn stepping_the_clock_under_running_programs_has_no_effect() {
    scenario(|| {
        let lab = Setup { holdfast: false, ..Setup::bare() }.start();
        let library = net::shell(SWITCH, "faketime -m -f +0 printenv LD_PRELOAD");
        let offset = tools::write("offset", "-2h");
        for (node, program) in
            lab.run.list().iter().filter(|key| [AGENT, OPERATOR].contains(&key.1.as_str()))
        {
            for (variable, value) in [
                ("LD_PRELOAD", library.trim()),
                ("FAKETIME_TIMESTAMP_FILE", &offset),
                ("FAKETIME_CACHE_DURATION", "1"),
                ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ] {
                lab.run.set_variable(node, program, variable, value);
            }
        }
        lab.start_holdfast();
        let holder = lab.serve_web("");
        let age = |lease: &str| {
            let date = text(&lab.api.get(Kind::Lease, lease)["spec"]["renewTime"]);
            k8s_openapi::jiff::Timestamp::now().duration_since(date.parse().unwrap()).as_secs()
        };
        assert!(age("node.n1") > 3600);
        // Nor does it matter that the administrator's machine has another time than the cluster.
        lab.await_holdfast("doctor", 0, &[]);

        tools::write("offset", "+0");
        until("the Leases have the new time", || {
            ["holdfast-operator", "node.n1", "node.n2", "node.n3"]
                .map(age)
                .iter()
                .all(|age| *age < 10)
        });
        assert_eq!(lab.holdfast("doctor").0, 0);
        assert_eq!(lab.settled(&BOTH), holder);
        assert_eq!(lab.holdfast(&format!("move {V4} {}", lab.other_than(&[&holder]))).0, 0);
    });
}
