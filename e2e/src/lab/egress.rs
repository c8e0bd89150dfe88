//! Pods that the API knows, for egress with no Cilium. The pods are named as in the
//! [`super::cilium`] lab, and send to its [`outside`] host.

use super::cilium::{OTHER_APP, SELECTED_APP, other_pod, outside, selected_pod};
use super::{Lab, Setup};

pub const EGRESS: [&str; 2] = ["192.0.2.51", "2001:db8::51"];
pub const SELECTOR: &str = "podSelector: {matchLabels: {app: payments}}";

/// A pool's `egress`, with an entry for each of [`EGRESS`] that has these fields.
pub fn entries(fields: &str) -> String {
    format!(
        r#"egress: [{{name: v4, address: {}, {fields}}}, {{name: v6, address: "{}", {fields}}}]"#,
        EGRESS[0], EGRESS[1]
    )
}

impl Lab {
    /// A lab with strict reverse-path filters, and on each node a pod that [`SELECTOR`] matches and
    /// one that it does not.
    pub fn with_pods(setup: Setup) -> Self {
        let lab = setup.start();
        lab.filter_reverse_paths(1);
        outside::start();
        for node in &lab.nodes {
            lab.start_pod(node, &selected_pod(node), SELECTED_APP);
            lab.start_pod(node, &other_pod(node), OTHER_APP);
        }
        for node in &lab.nodes {
            lab.await_network(&selected_pod(node));
            lab.await_network(&other_pod(node));
        }
        lab
    }

    /// Applies the pool `out` with [`entries`] for [`SELECTOR`], on `holder`, and waits until every
    /// selected pod uses them.
    pub fn send_out_by(&self, holder: &str, more: &str) {
        let preferred = format!(
            "preferredNodes: [{{weight: 1, selector: {{matchLabels: {{kubernetes.io/hostname: {holder}}}}}}}]"
        );
        self.apply_pool("out", &format!("{}, {preferred}, {more}", entries(SELECTOR)));
        assert_eq!(self.settled(&EGRESS), holder);
        for address in EGRESS {
            outside::await_source(&self.nodes, address);
        }
    }
}
