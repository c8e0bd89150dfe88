use serde_json::{Value, json};

use super::*;
use crate::feature::fixture::Bench;
use crate::model::fixture::link;

fn service(spec: Value) -> Service {
    let mut service = json!({
        "metadata": {"name": "web", "namespace": "default"},
        "spec": {"ports": [{"name": "http", "port": 80, "protocol": "TCP"}]},
        "status": {
            "loadBalancer": {"ingress": [{"ip": "192.0.2.64"}]},
            "conditions": [{"type": "holdfast.dev/Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": ""}],
        },
    });
    service["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
    serde_json::from_value(service).unwrap()
}

/// Each letter of `pods` is the pod of the next node, from n1: ready, terminating, unready or absent.
fn slice(name: &str, port: u16, pods: &str) -> EndpointSlice {
    let endpoint = |(state, node): (char, u8)| {
        let conditions =
            json!({"ready": state == 'r', "serving": state != 'u', "terminating": state == 't'});
        json!({"addresses": [format!("10.244.{node}.2")], "nodeName": format!("n{node}"), "conditions": conditions})
    };
    serde_json::from_value(json!({
        "metadata": {"name": name, "namespace": "default", "labels": {"kubernetes.io/service-name": "web"}},
        "ports": [{"name": "other", "port": 9}, {"name": "http", "port": port}],
        "endpoints": Vec::from_iter(pods.chars().zip(1..).filter(|pod| pod.0 != '-').map(endpoint)),
    }))
    .unwrap()
}

fn bench(service: Service, slices: Vec<EndpointSlice>) -> Bench<Avoidance> {
    let mut bench = Bench::new(Avoidance::default(), "n1");
    for number in [2, 3] {
        bench.env.peer_nodes.set(&format!("n{number}"), vec![link(number)]);
    }
    bench.feature.observe_services(Change::Listed(vec![service]));
    bench.feature.observe_slices(Change::Listed(slices));
    bench
}

/// The pods that get new flows, as `node:port`, while these nodes are avoided. There are none while
/// kube-proxy decides.
fn backends(bench: &mut Bench<Avoidance>, avoided: &[(u8, Silence)]) -> String {
    bench.env.silences =
        avoided.iter().map(|(node, cause)| ([192, 0, 2, *node].into(), *cause)).collect();
    bench.tell(Event::Silence);
    while !bench.poll().is_empty() {}
    let steered = bench.feature.rules.as_ref().unwrap().fronts.values().filter(|it| it.steers_all);
    let pods = steered
        .flat_map(|steering| &steering.backends)
        .map(|pod| format!("{}:{} ", holdfast_crds::Address(pod.ip()).octets()[2], pod.port()));
    pods.collect::<String>().trim().into()
}

#[test]
fn the_pods_are_those_that_kube_proxy_would_choose_if_the_node_were_given_up() {
    let silent = [(3, Silence::Silent)];
    for (pods, avoided, expected) in [
        ("rrr", &[][..], ""),
        ("rrr", &silent, "1:8080 2:8080"),
        ("rr-", &silent, ""),
        ("rru", &silent, ""),
        ("rtr", &silent, "1:8080"),
        ("utr", &silent, "2:8080"),
        ("u-r", &silent, ""),
        ("rrr", &[(3, Silence::Unsteady)], "1:8080 2:8080"),
        ("-rr", &[(2, Silence::Unsteady), (3, Silence::Silent)], "2:8080"),
    ] {
        let mut bench = bench(service(json!({})), vec![slice("a", 8080, pods)]);
        assert_eq!(backends(&mut bench, avoided), expected, "{pods}");
    }
    let mut bench =
        bench(service(json!({})), vec![slice("a", 8080, "r-r"), slice("b", 9090, "-r-")]);
    assert_eq!(backends(&mut bench, &silent), "1:8080 2:9090");
}

#[test]
fn steering_outlasts_the_dead_pod_for_as_long_as_kube_proxy_may() {
    let silent = [(3, Silence::Silent)];
    let mut bench = bench(service(json!({})), vec![slice("a", 80, "r-r")]);
    assert_eq!(backends(&mut bench, &silent), "1:80");
    bench.feature.observe_slices(Change::Applied(slice("a", 80, "r--")));
    assert_eq!(backends(&mut bench, &silent), "1:80");
    bench.env.now += PROXY_LAG;
    assert_eq!(backends(&mut bench, &silent), "");
}

#[test]
fn another_controllers_service_is_left_alone_and_an_obstacle_is_reported() {
    let silent = [(3, Silence::Silent)];
    let mut foreign = service(json!({}));
    foreign.status.conditions.clear();
    assert_eq!(backends(&mut bench(foreign, vec![slice("a", 80, "rrr")]), &silent), "");
    let mut bench = bench(service(json!({})), vec![slice("a", 80, "rrr")]);
    for has_ipvs in [true, false] {
        bench.env.network.has_ipvs = has_ipvs;
        assert_eq!(backends(&mut bench, &silent).is_empty(), has_ipvs);
        assert_eq!(bench.report().avoidance_error.is_some(), has_ipvs);
    }
}

#[test]
fn a_restart_with_no_api_steers_as_the_last_agent_did() {
    let silent = [(3, Silence::Silent)];
    let spec =
        json!({"sessionAffinity": "ClientIP", "loadBalancerSourceRanges": ["203.0.113.0/24"]});
    let mut old = bench(service(spec), vec![slice("a", 80, "rrr")]);
    assert_eq!(backends(&mut old, &silent), "1:80 2:80");
    let saved = serde_json::to_string(&old.feature.remembered()).unwrap();
    let rules = std::mem::take(&mut old.feature).rules;
    old.feature.recall(serde_json::from_str(&saved).unwrap());
    backends(&mut old, &silent);
    assert_eq!(old.feature.rules, rules);
}
