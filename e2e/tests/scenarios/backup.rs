//! The procedures of docs/backup.md.

use crate::prelude::*;

const NAMES: [&str; 7] = ["a", "b", "c", "d", "e", "f", "g"];

/// The shell commands of the page's section with this heading.
fn procedure(heading: &str) -> String {
    manual::blocks_under("docs/backup.md", heading, "sh").concat()
}

fn run(lab: &Lab, commands: &str) -> String {
    lab.api.shell(&format!("cd {}\n{commands}", sandbox::WORK))
}

#[test]
fn restored_services_get_their_addresses_back_in_any_order_and_git_sees_no_drift() {
    scenario(|| {
        let lab = without_proxy();
        lab.apply_pool("lan", POOL);
        lab.apply_pool("spare", "addresses: [192.0.2.128/28]");
        // The Services' addresses are in neither the order of their names nor that of their pools.
        let mut manifests = String::new();
        for (place, name) in NAMES.into_iter().rev().enumerate() {
            let policy = if place % 3 == 0 { "RequireDualStack" } else { "SingleStack" };
            let key = if place == 1 || place == 2 { "holdfast.dev/sharing-key: pair" } else { "" };
            let spec = format!(
                "type: LoadBalancer, ipFamilyPolicy: {policy}, ports: [{{port: {}}}]",
                80 + place
            );
            let manifest = format!(
                "---\n{{apiVersion: v1, kind: Service, metadata: {{name: {name}, annotations: {{{key}}}}}, spec: {{{spec}}}}}\n"
            );
            lab.serve_everywhere(name);
            lab.api.apply(&manifest);
            lab.addresses_of(name);
            manifests += &manifest;
        }
        let addresses = || NAMES.map(|name| lab.api.published(name));
        lab.await_holdfast("doctor", 0, &[]);
        let before = addresses();
        for flavour in ["", "--server-side"] {
            let drift = lab.api.try_kubectl(&format!("diff {flavour} -f -"), &manifests);
            assert_eq!((drift.code, drift.out.as_str()), (Some(0), ""), "{drift:?}");
        }

        run(&lab, &procedure("Back up"));
        let backup =
            std::fs::read_to_string(format!("{}/holdfast-backup.json", sandbox::WORK)).unwrap();
        let mut objects = items(&serde_json::from_str::<Value>(&backup).unwrap()["items"]);
        for order in 0..5 {
            lab.api.kubectl(&format!("delete service {}", NAMES.join(" ")));
            lab.api.kubectl("delete vippools --all");
            until("the cluster is as new", || lab.api.list(Kind::Assignment).is_empty());
            if order == 0 {
                run(&lab, &procedure("Restore from"));
            } else {
                fastrand::Rng::with_seed(order).shuffle(&mut objects);
                // The pool that the Services did not use comes first, and in one order theirs comes
                // last.
                objects.sort_by_key(|object| {
                    (
                        object["metadata"]["name"] != "spare",
                        order == 1 && object["kind"] == "VipPool",
                    )
                });
                for object in &objects {
                    lab.api.apply(&object.to_string());
                }
            }
            until("all are served", || {
                addresses().iter().zip(&before).all(|(now, before)| now.len() == before.len())
            });
            assert_eq!(addresses(), before, "in order {order}");
        }

        // A copy under another name is a new Service.
        let mut copy =
            objects.iter().find(|object| object["metadata"]["name"] == "b").unwrap().clone();
        copy["metadata"]["name"] = "copy".into();
        copy["spec"]["ports"][0]["nodePort"].take();
        lab.api.apply(&copy.to_string());
        assert!(!before.concat().contains(&lab.addresses_of("copy")[0]));
        assert!(
            run(&lab, &procedure("Keep the addresses in Git"))
                .contains(&format!("default/b {}", before[1].join(",")))
        );
    });
}

#[test]
fn services_are_renumbered_one_at_a_time_and_only_when_asked() {
    scenario(|| {
        let lab = Lab::start();
        lab.apply_pool("old", "addresses: [192.0.2.64/27]");
        for name in ["web", "other"] {
            lab.create_service(name, &annotated(""));
            lab.addresses_of(name);
        }
        lab.await_proxies(&["192.0.2.65"]);
        let traffic = Traffic::to(&["192.0.2.65"]);
        let holder = lab.settled(&["192.0.2.65"]);
        run(&lab, &procedure("Renumber"));
        assert_eq!(lab.api.published("web"), ["192.0.2.128"]);
        until("it is served there", || {
            answerer("192.0.2.128").is_some() && lab.holders(V4).is_empty()
        });
        assert_eq!(
            lab.api.get(Kind::Service, "web")["metadata"]["annotations"]["holdfast.dev/last-addresses"],
            "default/web=192.0.2.128"
        );
        traffic.assert_unbroken(&[&holder]);
    });
}
