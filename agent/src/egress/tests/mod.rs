//! The node n1 at 192.0.2.1, beside n2 and n3. The pods of node N are in 10.244.N.0/24.

mod flows;
mod holders;
mod networks;
mod selection;

use serde_json::{Value, from_value, json};

use super::*;
use crate::feature::fixture::Bench;
use crate::model::env::Env;
use crate::model::fixture::{link, network, spec};

const FIRST: &str = "192.0.2.51";
const SECOND: &str = "192.0.2.50";
const POD: &str = "10.244.1.2";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn assignment(address: &str, mut selection: Value) -> VipAssignment {
    if selection["destinations"].is_null() {
        selection["destinations"] = json!(["0.0.0.0/0"]);
    }
    let plan = json!({"address": address, "purpose": "Egress", "holder": "n2", "standbys": ["n3"], "settings": {"egress": selection}});
    VipAssignment::new(address, spec(plan))
}

fn paying() -> Value {
    json!({"podSelector": {"matchLabels": {"app": "pay"}}})
}

/// A later `name` is a newer pod.
fn pod(name: &str, app: &str, address: Option<&str>) -> Pod {
    let metadata = json!({"namespace": "shop", "name": name, "creationTimestamp": name, "labels": {"app": app}});
    from_value(json!({"metadata": metadata, "status": {"podIPs": Vec::from_iter(address.map(|ip| json!({"ip": ip})))}}))
        .unwrap()
}

fn env() -> Env {
    let mut env = Env { network: network(), ..Env::default() };
    env.peer_nodes.set("n2", vec![link(2)]);
    env.peer_nodes.set("n3", vec![link(3)]);
    env
}

fn list_networks(egress: &mut Egress) {
    let node = |number| {
        let spec = json!({"podCIDRs": [format!("10.244.{number}.0/24")]});
        from_value(json!({"metadata": {"name": format!("n{number}")}, "spec": spec})).unwrap()
    };
    for kind in NETWORK_KINDS {
        let objects = if kind == Kind::Node { [1, 2, 3].map(node).into() } else { Vec::new() };
        egress.observe_networks(kind, Change::Listed(objects));
    }
}

/// Node N publishes an end of the tunnel whose key is N.
fn publish_tunnel(egress: &mut Egress, number: u8) {
    let address = format!("192.0.2.{number}");
    let tunnel = json!({"address": address, "key": number, "sources": [address]});
    let name = format!("n{number}");
    let spec = VipNodeSpec { tunnel: from_value(tunnel).unwrap(), ..VipNodeSpec::default() };
    let object = VipNode::new(&name, spec);
    on_node(egress, Time::ZERO, |bench| bench.tell(Event::VipNode(&name, Some(&object))));
}

fn started(assignments: Vec<VipAssignment>, pods: Vec<Pod>) -> Egress {
    let mut egress = Egress::default();
    for number in 1..=3 {
        publish_tunnel(&mut egress, number);
    }
    egress.observe_plans(Change::Listed(assignments), Time::ZERO);
    list_networks(&mut egress);
    assert_eq!(poll(&mut egress), None, "the last agent's rules stay until the pods are known");
    egress.observe_pods(Change::Listed(pods));
    egress
}

/// One address selects the node's one pod.
fn with_selected_pod(selection: Value) -> Egress {
    started(vec![assignment(FIRST, selection)], vec![pod("a", "pay", Some(POD))])
}

/// Lends the feature to a node at this time.
fn on_node<T>(egress: &mut Egress, now: Time, call: impl FnOnce(&mut Bench<Egress>) -> T) -> T {
    let mut bench = Bench::new(std::mem::take(egress), "n1");
    bench.env = Env { now, ..env() };
    let result = call(&mut bench);
    *egress = bench.feature;
    result
}

fn poll_at(egress: &mut Egress, now: Time) -> Option<EgressRules> {
    let rules = |need| {
        if let Need::Egress(rules) = need { Some(Arc::unwrap_or_clone(rules)) } else { None }
    };
    on_node(egress, now, Bench::poll).into_iter().find_map(rules)
}

fn poll(egress: &mut Egress) -> Option<EgressRules> {
    poll_at(egress, Time::ZERO)
}

fn report(egress: &mut Egress) -> Value {
    json!(on_node(egress, Time::ZERO, Bench::report).egress)
}

fn members(rules: &EgressRules) -> Vec<String> {
    rules.members.values().flatten().map(ToString::to_string).collect()
}
