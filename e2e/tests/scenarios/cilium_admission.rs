//! The chart's policy that keeps Cilium's agent alive while one of its watches is far behind.

use holdfast_e2e::lab::cilium::stand_in::informer::lag_file;
use holdfast_e2e::lab::cilium::{Settings, outside};

use crate::cilium::{EGRESS, NODES, with_egress};
use crate::prelude::*;

#[test]
fn cilium_lives_although_its_watch_of_its_cilium_node_is_behind_that_of_its_node() {
    scenario(|| {
        let cluster = with_egress(Settings { admission: true, ..Settings::default() });
        let lab = &cluster.lab;
        let outdated = lab.api.get(Kind::CiliumNode, "n3").to_string();
        lab.api.kubectl("annotate ciliumnode n3 touched=yes");
        until("the policy acts", || {
            lab.api.try_kubectl("replace --dry-run=server -f -", &outdated).code == Some(0)
        });
        let mut other_spec: Value = serde_json::from_str(&outdated).unwrap();
        other_spec["spec"] = json!({"ipam": {}});
        let refusal = lab.api.try_kubectl("replace -f -", &other_spec.to_string()).errors;
        assert!(refusal.contains("has been modified"), "{refusal}");

        for node in NODES {
            std::fs::write(lag_file(node, Kind::CiliumNode), "").unwrap();
        }
        for node in ["n2", "n1", "n2"] {
            lab.move_to(&[EGRESS], node);
            until("only the holder's CiliumNode has the label", || {
                cluster.labelled(EGRESS) == [node]
            });
        }
        throughout(seconds(7), "every Cilium lives", || lab.run.crashed().is_empty());
        for node in NODES {
            std::fs::remove_file(lag_file(node, Kind::CiliumNode)).unwrap();
        }
        outside::await_source(&NODES, EGRESS);
    });
}
