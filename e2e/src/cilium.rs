//! A stand-in for Cilium's egress gateway. It copies the behaviour that makes a floating address hard:
//!
//! - Only a live node copies its Node's labels and annotations to its CiliumNode.
//! - The gateway is the first CiliumNode by name that matches, with no health check. With none, traffic is dropped.
//! - The egress address is looked for when a policy or a CiliumNode changes, and at no other time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, mpsc};

use futures::StreamExt;
use holdfast_cluster::call::{Kind, difference};
use holdfast_cluster::view::Plain;
use holdfast_cluster::watch::Scope;
use serde_json::{Value, json};

use crate::api::{Api, items, text};
use crate::lab::Lab;
use crate::net::{self, LAN};

pub struct Cilium {
    live: Arc<Mutex<BTreeSet<String>>>,
}

/// The names and the required fields of Cilium's definitions.
pub fn define(api: &Api) {
    let required = json!({"required": ["selectors", "destinationCIDRs", "egressGateway"]});
    for (kind, spec) in [(Kind::CiliumNode, json!({})), (Kind::CiliumPolicy, required)] {
        let (version, kind, plural) = kind.names();
        api.define(version, kind, plural, "Cluster", spec);
    }
}

/// A policy that sends every pod's traffic to the far host's subnets through `address`.
pub fn policy(name: &str, label: &str, value: &str, address: &str) -> String {
    let destination = if address.contains(':') { "2001:db8:3::/64" } else { "203.0.113.0/24" };
    let gateway = json!({"nodeSelector": {"matchLabels": {label: value}}, "egressIP": address});
    let spec = json!({"selectors": [{"podSelector": {}}], "destinationCIDRs": [destination], "egressGateway": gateway});
    json!({"apiVersion": "cilium.io/v2", "kind": "CiliumEgressGatewayPolicy", "metadata": {"name": name}, "spec": spec})
        .to_string()
}

impl Cilium {
    pub fn install(lab: &Lab) -> Self {
        define(&lab.api);
        for (node, other) in lab.nodes.iter().flat_map(|node| lab.nodes.iter().map(move |other| (node, other))) {
            let (number, [v4, v6]) = (net::number(other), LAN.ips(other));
            if node == other {
                net::sysctl(node, "ipv4/conf/all/send_redirects", "0");
            } else {
                net::ip(
                    node,
                    &format!("route add 10.244.{number}.0/24 via {v4}\nroute add fd00:244:{number}::/64 via {v6}"),
                );
            }
        }
        let live = Arc::new(Mutex::new(BTreeSet::from_iter(lab.nodes.clone())));
        let (api, nodes, (wake, events)) = (lab.api.another(), live.clone(), mpsc::channel());
        for kind in [Kind::Node, Kind::CiliumNode, Kind::CiliumPolicy] {
            let wake = wake.clone();
            api.follow(api.cluster.watch::<Plain>(kind, Scope::default()).map(move |_| kind), move |kind| {
                wake.send(kind).unwrap_or_default()
            });
        }
        std::thread::spawn(move || {
            for kind in events {
                let live = nodes.lock().unwrap();
                live.iter()
                    .for_each(|node| if kind == Kind::Node { copy_labels(&api, node) } else { program(&api, node) });
            }
        });
        Self { live }
    }

    /// The node's Cilium agent is gone.
    pub fn stop(&self, node: &str) {
        self.live.lock().unwrap().remove(node);
    }
}

fn copy_labels(api: &Api, node: &str) {
    let [wanted, present] = [Kind::Node, Kind::CiliumNode].map(|kind| {
        let metadata = &api.get(kind, node)["metadata"];
        let part = |name: &str| metadata[name].as_object().cloned().unwrap_or_default();
        json!({"metadata": {"labels": part("labels"), "annotations": part("annotations")}})
    });
    if wanted != present && api.call(Kind::CiliumNode.named(node).patch(difference(&present, &wanted))).is_err() {
        let _ = api.call(Kind::CiliumNode.named(node).create(wanted));
    }
}

fn program(api: &Api, node: &str) {
    let nodes: BTreeMap<_, _> =
        api.list(Kind::CiliumNode).into_iter().map(|node| (text(&node["metadata"]["name"]), node)).collect();
    let mut rules = String::new();
    for policy in api.list(Kind::CiliumPolicy) {
        let (gateway, to) = (&policy["spec"]["egressGateway"], text(&items(&policy["spec"]["destinationCIDRs"])[0]));
        let wanted = gateway["nodeSelector"]["matchLabels"].as_object().cloned().unwrap_or_default();
        let matches = |node: &Value| wanted.iter().all(|(label, value)| node["metadata"]["labels"][label] == *value);
        let (address, family) = (text(&gateway["egressIP"]), usize::from(to.contains(':')));
        let (ip, pods) = [("ip", "10.244.0.0/16"), ("ip6", "fd00:244::/32")][family];
        let route = match nodes.iter().find(|pair| matches(pair.1)).map(|pair| pair.0) {
            Some(gateway) if gateway != node => format!("{to} via {}", LAN.ips(gateway)[family]),
            Some(_) if net::has(node, &address) => {
                rules += &format!("{ip} saddr {pods} {ip} daddr {to} snat {ip} to {address};");
                format!("{to} via {}", LAN.ips(net::ROUTER)[family])
            }
            _ => format!("blackhole {to}"),
        };
        net::ip(node, &format!("route replace {route}"));
    }
    let chain = format!("chain out {{ type nat hook postrouting priority 99; {rules} }}");
    net::nft(node, &format!("table inet cilium\ndelete table inet cilium\ntable inet cilium {{ {chain}; }}"));
}
