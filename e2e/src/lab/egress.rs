//! Pods that the API knows, for egress with no Cilium. They are named as in the [`super::cilium`] lab, and send to its
//! [`outside`] host.

use std::net::IpAddr;

use holdfast_cluster::call::Kind;
use serde_json::json;

use super::cilium::{OTHER_APP, SELECTED_APP, other_pod, outside, selected_pod};
use super::fabric::Fabric;
use super::net::{self, LAN};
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

/// Gives a new host a link to the node, and the addresses that end in `last`. The node's end has no address, as with Calico.
pub fn wire_pod(node: &str, name: &str, last: u8) -> [IpAddr; 2] {
    let number = net::number(node);
    let [v4, v6] = [format!("10.244.{number}.{last}"), format!("fd00:244:{number}::{last}")];
    net::add_host(name);
    net::ip(node, &format!("link add cali{last} up mtu 1450 type veth peer name eth0 mtu 1450 netns {name}"));
    net::ip(name, &format!("link set eth0 up\naddr add {v4} dev eth0\naddr add {v6} dev eth0 nodad"));
    net::ip(
        name,
        &format!("route add default via 10.244.{number}.1 dev eth0 onlink\nroute add ::/0 via fe80::1 dev eth0"),
    );
    net::ip(
        node,
        &format!("addr add fe80::1/64 dev cali{last}\nroute add {v4} dev cali{last}\nroute add {v6} dev cali{last}"),
    );
    [v4, v6].map(|ip| ip.parse().unwrap())
}

impl Lab {
    /// A lab with strict reverse-path filters, and on each node a pod that [`SELECTOR`] matches and one that it does not.
    pub fn with_pods(setup: Setup, fabric: Fabric) -> Self {
        let lab = setup.start();
        lab.connect_pods(fabric);
        lab.filter_reverse_paths(1);
        outside::start();
        lab.api.kubectl("create serviceaccount default");
        for node in &lab.nodes {
            for (name, app, last) in [(selected_pod(node), SELECTED_APP, 10), (other_pod(node), OTHER_APP, 11)] {
                lab.schedule_pod(node, &name, app);
                lab.report_pod(node, &name, &wire_pod(node, &name, last));
            }
        }
        lab
    }

    /// Creates a pod in `default` that is bound to the node.
    pub fn schedule_pod(&self, node: &str, name: &str, app: &str) {
        let spec = json!({"nodeName": node, "containers": [{"name": "main", "image": "none"}]});
        self.api.must(
            Kind::Pod.named(name).within("default").create(json!({"metadata": {"labels": {"app": app}}, "spec": spec})),
        );
    }

    /// Writes its status, as kubelet would.
    pub fn report_pod(&self, node: &str, name: &str, ips: &[IpAddr]) {
        let all: Vec<_> = ips.iter().map(|ip| json!({"ip": ip})).collect();
        let status = json!({"phase": "Running", "hostIP": LAN.ips(node)[0], "podIP": ips[0], "podIPs": all});
        self.api.must(Kind::Pod.named(name).within("default").patch_status_at("", status));
    }

    /// Applies the pool `out` with [`entries`] for [`SELECTOR`], on `holder`, and waits until every selected pod uses them.
    pub fn send_out_by(&self, holder: &str, more: &str) {
        let preferred =
            format!("preferredNodes: [{{weight: 1, selector: {{matchLabels: {{kubernetes.io/hostname: {holder}}}}}}}]");
        self.apply_pool("out", &format!("{}, {preferred}, {more}", entries(SELECTOR)));
        assert_eq!(self.settled(&EGRESS), holder);
        for address in EGRESS {
            outside::await_source(&self.nodes, address);
        }
    }
}
