//! `Ready` is true only while a client would be served, wherever it is read.

use holdfast_crds::names::SERVICE_CONDITION;

use crate::prelude::*;

/// Waits until the assignment, the Service, the plugin and the metrics all give this reason for
/// `web`.
#[track_caller]
fn everything_says(lab: &Lab, reason: &str) {
    let (status, code, value) = if reason == "Serving" { ("True", 0, 1) } else { ("False", 3, 0) };
    let said = format!("{status} {reason}");
    lab.await_condition(Kind::Assignment, V4, "Ready", &[&said]);
    lab.await_condition(Kind::Service, "web", SERVICE_CONDITION, &[&said]);
    for command in ["status", "explain web"] {
        lab.await_holdfast(command, code, &[reason]);
    }
    assert_eq!(lab.holdfast("doctor").1.contains(&format!("address {V4} ({reason})")), value == 0);
    let metrics = lab.monitor(&lab.leader(), OPERATOR, "/metrics").unwrap();
    for name in [&format!("holdfast_address_ready{{address=\"{V4}\""), "holdfast_service_ready{"] {
        let end = format!("service_namespace=\"default\",service_name=\"web\"}} {value}");
        assert!(
            metrics.lines().any(|line| line.starts_with(name) && line.contains(&end)),
            "{metrics}"
        );
    }
}

#[test]
fn a_service_with_no_pod_has_its_address_and_is_not_ready() {
    scenario(|| {
        let lab = Lab::start();
        lab.apply_pool("lan", POOL);
        lab.api.must(service("web", "spec: {externalTrafficPolicy: Local}"));
        everything_says(&lab, "NoEndpoint");
        until("both addresses are published", || lab.api.published("web") == BOTH);

        lab.set_endpoints("web", &["n3"], &[]);
        everything_says(&lab, "Serving");
        until("the pod answers", || answerer(V4).as_deref() == Some("n3"));

        // No other node can stand by, and so none would notice by itself.
        until("two nodes watch n3", || {
            lab.api.get(Kind::Report, "n3")["spec"]["unwatchedAddresses"].is_array()
        });
        throughout(seconds(2), "it is served", || lab.agreed(V4).is_some());
        LAN.cut("n3");
        everything_says(&lab, "LinkSilent");
        LAN.mend("n3");
        everything_says(&lab, "Serving");

        lab.edit(Kind::Service, "web", "spec: {externalTrafficPolicy: Cluster}");
        lab.set_endpoints("web", &[], &[]);
        everything_says(&lab, "NoEndpoint");
        lab.serve_everywhere("web");
        everything_says(&lab, "Serving");
    });
}

#[test]
fn an_address_leaves_a_node_whose_proxy_is_dead_unless_every_proxy_is() {
    scenario(|| {
        let lab = Lab::start();
        let first = lab.serve_web("egress: [{name: out, address: 192.0.2.51}]");
        let egress = lab.settled(&["192.0.2.51"]);
        lab.break_proxy(&first);
        lab.await_refusal("web", &["ProxyUnhealthy", &first]);
        let second = lab.moved(&BOTH, &[&first]);
        everything_says(&lab, "Serving");
        assert!(BOTH.iter().all(|address| answerer(address) == Some(second.clone())));
        lab.await_holdfast(
            "explain web",
            0,
            &["no: its service proxy is not healthy", &format!("{first} {second} ProxyUnhealthy")],
        );

        for node in lab.nodes.iter().filter(|node| **node != first) {
            lab.break_proxy(node);
        }
        everything_says(&lab, "ProxyUnhealthy");
        throughout(seconds(12), "the address stays", || lab.only(&second, &BOTH));
        for node in &lab.nodes {
            lab.run.start(node, PROXY);
        }
        everything_says(&lab, "Serving");
        assert!(lab.only(&second, &BOTH) && lab.only(&egress, &["192.0.2.51"]));
        lab.await_holdfast("status", 0, &["out", "Unused"]);
    });
}

#[test]
fn with_no_agents_the_operator_says_so_and_with_no_programs_the_plugin_does() {
    scenario(|| {
        let lab = without_proxy();
        lab.serve_web("");
        for node in &lab.nodes {
            lab.run.kill(node, AGENT);
        }
        everything_says(&lab, "AgentSilent");
        lab.create_service("new", &annotated(""));
        lab.await_refusal("new", &["no agent is heard from"]);
        lab.start_holdfast();
        everything_says(&lab, "Serving");

        for (node, program) in
            lab.run.list().iter().filter(|key| [AGENT, OPERATOR].contains(&key.1.as_str()))
        {
            lab.run.kill(node, program);
        }
        lab.await_holdfast("status", 3, &["No operator is running"]);
        assert!(!lab.holders(V4).is_empty(), "it was said only after the address had lapsed");
        lab.await_holdfast("status", 3, &["default/web", "AgentSilent"]);
    });
}

#[test]
fn a_read_only_state_directory_is_named_as_the_cause() {
    scenario(|| {
        let lab = Setup { nodes: 2, control_plane: true, holdfast: false, ..Setup::bare() }.start();
        for folder in lab.nodes.iter().map(|node| lab.state_dir(node)) {
            net::shell(SWITCH, &format!("mkdir -p {folder}; mount -t tmpfs -o ro lab {folder}"));
        }
        lab.start_holdfast();
        lab.apply_pool("api", &format!("controlPlane: {{addresses: [{}]}}", API_VIPS[0]));
        lab.await_condition(
            Kind::Assignment,
            API_VIPS[0],
            "Ready",
            &["False StateDirUnwritable", "Read-only"],
        );
        lab.await_holdfast("doctor", 3, &["node n2 (StateDirUnwritable)"]);

        for node in &lab.nodes {
            net::shell(SWITCH, &format!("mount -o remount,rw {}", lab.state_dir(node)));
        }
        lab.settled(&API_VIPS[..1]);
        lab.await_holdfast("doctor", 0, &[]);
    });
}

#[test]
fn a_standby_that_is_cut_off_is_named_and_no_address_is_moved_to_it() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        let standby = lab.standbys(V4).remove(0);
        lab.await_holdfast("doctor", 0, &[]);
        LAN.cut(&standby);
        lab.await_holdfast(
            "doctor",
            3,
            &[
                &format!("node {standby} (LinkSilent): the router"),
                &format!("but not {standby} on eth0"),
            ],
        );
        lab.await_holdfast(&format!("move {V4} {standby}"), 1, &["it is cut off"]);
        LAN.mend(&standby);
        lab.await_holdfast("doctor", 0, &[]);
        assert_eq!(lab.settled(&BOTH), holder);
    });
}
