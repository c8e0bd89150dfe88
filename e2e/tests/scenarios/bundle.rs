//! `kubectl holdfast bundle`, and the commands that read one.

use std::time::Instant;

use holdfast_e2e::lab::sandbox::WORK;

use crate::prelude::*;

/// Gives each agent's pod what the DaemonSet and kubelet would.
fn publish_agents(lab: &Lab) {
    for node in &lab.nodes {
        let socket = lab.expose(node, AGENT);
        let container = json!({"name": "agent", "image": "holdfast:1", "ports": [{"containerPort": socket.port()}], "env": [{"name": "A", "value": "hunter2"}]});
        let metadata = json!({"labels": {"app.kubernetes.io/name": "holdfast-agent"}});
        let pod = || Kind::Pod.named(format!("agent-{node}")).within("holdfast-system");
        let spec = json!({"nodeName": node, "serviceAccountName": "holdfast-agent", "containers": [container]});
        lab.api.must(pod().create(json!({"metadata": metadata, "spec": spec})));
        lab.api.must(pod().patch_status_at("", json!({"phase": "Running", "podIP": socket.ip()})));
    }
}

#[test]
fn a_bundle_has_each_nodes_network_and_no_secret_and_stands_in_for_the_cluster() {
    scenario(|| {
        let lab = without_proxy();
        publish_agents(&lab);
        lab.serve_web("");
        lab.move_to(&BOTH, "n2");
        lab.api.kubectl(
            "create secret generic bgp -n holdfast-system --from-literal=password=hunter2",
        );
        lab.api.kubectl("annotate service/web node/n1 example.org/token=hunter2");
        lab.api.kubectl("holdfast drain n3");
        until("the drains have ended", || {
            BOTH.iter().all(|address| lab.draining(address).is_empty())
        });
        lab.await_holdfast("explain 2001:db8::100", 0, &["OUTAGE"]);
        lab.await_holdfast("explain 192.0.2.64", 0, &["OUTAGE"]);
        assert_eq!(lab.monitor("n1", AGENT, "/node/guess"), None);

        lab.run.freeze("n3", AGENT);
        let file = format!("{WORK}/bundle.tar.gz");
        let start = Instant::now();
        let (code, said) = lab.holdfast(&format!("bundle {file}"));
        assert!(start.elapsed() < seconds(10));
        lab.run.thaw("n3", AGENT);
        assert!(
            code == 3 && said.contains("nodes/n3.txt is missing") && !said.contains("nodes/n2.txt"),
            "{said}"
        );
        assert!(!lab.api.kubectl("get nodes -o json").contains("holdfast.dev/bundle"));

        let unpack = |names: &str| lab.api.shell(&format!("tar -xzOf {file} {names}"));
        assert!(!unpack("").contains("hunter2"));
        let node = unpack("holdfast-bundle/nodes/n2.txt");
        for line in [
            "eth0",
            "192.0.2.64/32 dev lo",
            "via 192.0.2.254",
            "Priority(32766)",
            "table holdfast",
            "conf/eth0/rp_filter = 0",
        ] {
            assert!(node.contains(line), "{line}\n{node}");
        }
        assert!(
            unpack("holdfast-bundle/moves.txt").contains("Requested")
                && unpack("holdfast-bundle/summary.json").contains("holdfast:1")
        );
        for command in [
            "status -o wide",
            "status -n other",
            "doctor",
            "explain web",
            "explain node/n3",
            "explain pool/lan",
        ] {
            assert_eq!(
                lab.holdfast(&format!("{command} --bundle {file} --kubeconfig /absent")),
                lab.holdfast(command)
            );
        }
        for (arguments, cause) in [
            (format!("bundle {file}"), "exists already"),
            (format!("undrain n3 --bundle {file}"), "cannot be changed"),
            ("status --bundle README.md".into(), "is no support bundle"),
        ] {
            lab.await_holdfast(&arguments, 1, &[cause]);
        }
    });
}
