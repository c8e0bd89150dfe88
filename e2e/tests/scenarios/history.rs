//! What is left of a move an hour later.

use holdfast_crds::timing::Span;

use crate::prelude::*;

#[test]
fn each_move_is_kept_with_its_time_its_cause_and_its_outage() {
    scenario(|| {
        // The operators' own nodes never fail, and each fault has a node of its own, so that none
        // is damped.
        let lab = Setup { nodes: 6, ..Setup::bare() }.start();
        lab.serve_web("");
        let moves = || items(&lab.api.assignment(V4)["status"]["moves"]);
        type Fault = fn(&Lab, &str);
        let faults: [(&str, Fault, &str); 4] = [
            ("n3", |_, node| LAN.drop_carrier(node), "NoCarrier"),
            ("n4", |_, node| LAN.cut(node), "LinkSilent"),
            ("n5", |lab, node| lab.crash(node), "NodeDown"),
            (
                "n6",
                |lab, node| {
                    LAN.cut(node);
                    lab.moved(&BOTH, &[node]);
                    LAN.mend(node);
                },
                "BriefSilence",
            ),
        ];
        // Only a node that is in the plan hears the old holder let go, and can time a planned move.
        assert_eq!(lab.holdfast(&format!("move {V4} {}", lab.standbys(V4)[0])).0, 0);
        let mut expected = vec!["Requested"];
        for (node, fault, cause) in faults {
            expected.extend((lab.settled(&BOTH) != node).then_some("Requested"));
            expected.push(cause);
            assert_eq!(lab.holdfast(&format!("move {V4} {node}")).0, 0);
            lab.settled(&BOTH[..1]);
            fault(&lab, node);
            let heir = lab.moved(&BOTH, &[node]);
            let last = found("the takeover is listed", || {
                moves().pop().filter(|last| last["from"] == node)
            });
            assert_eq!([&last["to"], &last["cause"]], [&heir, cause], "{last}");
            let outage = Span::try_from(text(&last["outage"])).unwrap().0;
            assert!(
                outage >= millis(200)
                    && text(&last["time"]).parse::<k8s_openapi::jiff::Timestamp>().is_ok(),
                "{last}"
            );
        }
        let causes: Vec<_> = moves().iter().map(|entry| text(&entry["cause"])).collect();
        assert_eq!(causes, expected);
        assert!(moves()[0]["outage"].is_string(), "{:?}", moves());

        let events = lab.api.list(Kind::Event);
        for (reason, kind) in [("StandIn", "Warning"), ("Requested", "Normal")] {
            let types: Vec<_> = events
                .iter()
                .filter(|event| event["reason"] == reason)
                .map(|event| &event["type"])
                .collect();
            assert!(
                !types.is_empty() && types.iter().all(|found| *found == kind),
                "{reason}: {types:?}"
            );
        }
        lab.api.kubectl("delete events --all");
        for node in lab.operators() {
            lab.run.stop(node, OPERATOR);
        }
        for node in lab.operators() {
            lab.run.start(node, OPERATOR);
        }
        lab.await_holdfast(
            "explain web",
            0,
            &["NoCarrier", "LinkSilent", "NodeDown", "BriefSilence"],
        );
        let (_, said) = lab.holdfast("explain node/n4");
        assert!(
            said.contains("LinkSilent")
                && said.contains("n4 Requested")
                && !said.contains("NodeDown"),
            "{said}"
        );
        let metrics = lab.monitor(&lab.leader(), OPERATOR, "/metrics").unwrap();
        assert!(
            metrics.contains(r#"takeovers{address="192.0.2.64",service_namespace="default",service_name="web"} 4"#),
            "{metrics}"
        );
    });
}
