//! What the old tools' pods say: flags, references, nodes and classes.

use super::*;

const SERVING: (&str, &str) = ("svc_enable", "true");
const RANGE: &str = "cidr-global: 192.0.2.64/28";

fn with_container(container: Value) -> String {
    let mut pod: Value = serde_json::from_str(&pod(&[])).unwrap();
    for (key, value) in container.as_object().unwrap() {
        pod["spec"]["containers"][0][key] = value.clone();
    }
    pod.to_string()
}

fn on_nodes(terms: Value) -> Value {
    json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
}

fn having(key: &str) -> Value {
    json!({"matchExpressions": [{"key": key, "operator": "Exists"}]})
}

#[test]
fn flags_and_references_mean_what_variables_do() {
    let expected =
        import(pod(&[("cp_enable", "true"), ("address", "192.0.2.40"), ("vip_interface", "eth1")]))
            .1;
    let map = object(
        "v1",
        "ConfigMap",
        "env",
        "data: {cp_enable: 'true', address: 192.0.2.40, vip_interface: eth1}",
    );
    let link = json!({"name": "vip_interface", "valueFrom": {"configMapKeyRef": {"name": "env", "key": "vip_interface"}}});
    for container in [
        json!({"args": ["manager", "--controlplane", "--arp", "--address=192.0.2.40", "--interface", "eth1", "--services=false"]}),
        json!({"command": ["/kube-vip", "--controlplane", "manager"], "args": ["--vip", "192.0.2.40", "--interface=eth9"], "env": [link]}),
        json!({"args": ["start", "--vip=192.0.2.40"], "env": [link]}),
        json!({"envFrom": [{"configMapRef": {"name": "env"}}]}),
    ] {
        let referred = if container.to_string().contains("configMap") { &*map } else { "" };
        let (code, objects, notes) = import(with_container(container.clone()) + referred);
        assert_eq!((code, &objects), (0, &expected), "{container}\n{notes}");
    }
    for (container, words) in [
        (json!({"env": {"cp_enable": true}}), "env: it must be a list"),
        (json!({"args": ["--tableType", "2"]}), "--tableType"),
        (json!({"command": ["/bin/sh", "-c", "kube-vip manager --arp"]}), "a shell's script"),
        (json!({"env": [link]}), "vip_interface: its value is not in the input"),
        (json!({"envFrom": [{"secretRef": {"name": "peers"}}]}), "Secret peers"),
    ] {
        assert_noted(&import(with_container(container)).2, "unsupported", words);
    }
}

#[test]
fn a_daemon_set_for_the_control_planes_nodes_loses_nothing_and_its_pods_add_nothing() {
    let roles = json!(
        ["master", "control-plane"].map(|role| having(&format!("node-role.kubernetes.io/{role}")))
    );
    let mut spec = on_nodes(roles.clone());
    spec["tolerations"] = json!([{"effect": "NoSchedule", "operator": "Exists"}]);
    let variables = [
        SERVING,
        ("cp_enable", "true"),
        ("address", "192.0.2.40"),
        ("dns_mode", "first"),
        ("vip_leaseduration", "15"),
    ];
    let mut input = daemon_set("lb", &variables, spec);
    for node in ["n1", "n2"] {
        let mut pod: Value = serde_json::from_str(&pod(&variables)).unwrap();
        pod["metadata"] =
            json!({"name": node, "ownerReferences": [{"kind": "DaemonSet", "name": "lb"}]});
        let own = json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
        pod["spec"]["affinity"] = on_nodes(own)["affinity"].take();
        input += &format!("---\n{pod}\n");
    }
    input +=
        &balancer("web, annotations: {kube-vip.io/egress-nftables-table: any}", "192.0.2.70", "");
    let (code, objects, notes) = import(input);
    assert_eq!((code, &objects["on-request"]["nodeSelectors"]), (0, &roles), "{notes}");
    assert_eq!(notes.matches("vip_leaseduration").count(), 1, "{notes}");
}

#[test]
fn each_service_is_announced_as_its_own_kube_vip_does() {
    let routed = [SERVING, ("bgp_enable", "true"), ("bgp_peers", "192.0.2.254:1")];
    let of_class =
        [&routed[..], &[("lb_class_only", "true"), ("lb_class_name", "example.org/far")]].concat();
    let on_link = daemon_set("near", &[SERVING, ("vip_interface", "eth1")], json!({}));
    let far = daemon_set("far", &of_class, json!({"nodeSelector": {"edge": "a"}}));
    let class = "loadBalancerClass: example.org/far";
    let rest = ranges(RANGE)
        + &balancer("a", "192.0.2.64", class)
        + &balancer("b", "198.18.0.1", class)
        + &balancer("c", "192.0.2.99", "");
    for input in [format!("{on_link}{far}{rest}"), format!("{far}{on_link}{rest}")] {
        let (_, objects, notes) = import(input);
        let way = |name: &str| {
            json!(
                ["addresses", "mode", "interface", "nodeSelector"]
                    .map(|field| &objects[name][field])
            )
        };
        let edge = json!({"matchLabels": {"edge": "a"}});
        assert_eq!(way("kube-vip-global"), json!([["192.0.2.65-192.0.2.79"], null, "eth1", null]));
        assert_eq!(way("kube-vip-global-bgp"), json!([["192.0.2.64"], "BGP", null, edge]));
        assert_eq!(way("on-request-bgp"), json!([["198.18.0.1"], "BGP", null, edge]));
        assert_eq!(way("on-request"), json!([["192.0.2.99"], null, "eth1", null]));
        assert!(!notes.contains("--classless=false"), "{notes}");
    }
    let both = import(daemon_set("far", &routed, json!({})) + &on_link + &ranges(RANGE)).1;
    let pool = &both["kube-vip-global"];
    assert_eq!(json!([pool["interface"], pool["advertisements"]]), json!(["eth1", [{}]]));
}

#[test]
fn every_container_of_kube_vip_in_a_pod_is_converted() {
    let containers = json!(
        [["--services", "--interface=eth1"], ["--controlplane", "--address=192.0.2.40"]]
            .map(|args| json!({"image": "kube-vip", "args": args}))
    );
    let objects = import(
        object("v1", "Pod", "both", &format!("spec: {{containers: {containers}}}"))
            + &ranges(RANGE),
    )
    .1;
    assert_eq!(objects["kube-vip-global"]["interface"], "eth1");
    assert_eq!(objects["control-plane"]["controlPlane"]["addresses"], json!(["192.0.2.40"]));
}

#[test]
fn a_pool_is_advertised_only_to_its_own_kube_vips_peers() {
    let front = [
        ("cp_enable", "true"),
        ("address", "198.18.0.1"),
        ("bgp_enable", "true"),
        ("bgp_peers", "192.0.2.253:1"),
    ];
    let services = [SERVING, ("bgp_enable", "true"), ("bgp_peers", "192.0.2.254:1")];
    let objects = import(pod(&front) + &daemon_set("lb", &services, json!({})) + &ranges(RANGE)).1;
    assert_eq!(objects["control-plane"]["bgp"]["peers"], json!(["router-192-0-2-253"]));
    assert_eq!(objects["kube-vip-global"]["bgp"]["peers"], json!(["router-192-0-2-254"]));
}

#[test]
fn metallb_announces_and_peers_only_where_its_speaker_runs_and_only_for_its_class() {
    let mut spec = on_nodes(json!([having("fast")]));
    spec["nodeSelector"] = json!({"kubernetes.io/os": "linux", "edge": "a"});
    spec["containers"] = json!([{"image": "quay.io/metallb/speaker", "args": ["--port=7472", "--lb-class", "example.org/lb"]}]);
    let speaker =
        object("apps/v1", "DaemonSet", "speaker", &format!("spec: {{template: {{spec: {spec}}}}}"));
    let services = balancer("ours", "192.0.2.200", "loadBalancerClass: example.org/lb")
        + &balancer("theirs", "192.0.2.201", "");
    let (code, objects, notes) = import(format!("{METALLB}{speaker}{services}"));
    let mut nodes = having("fast");
    nodes["matchLabels"] = json!({"edge": "a"});
    for place in [
        "/tor/nodeSelector",
        "/public/advertisements/0/nodeSelectors/0",
        "/on-request/nodeSelector",
    ] {
        assert_eq!(objects.pointer(place), Some(&nodes), "{place}: {objects}");
    }
    let first = &objects["office"]["nodeSelectors"][0]["matchLabels"];
    assert_eq!(first, &json!({"edge": "a", "kubernetes.io/hostname": "n1"}));
    assert_eq!((code, &objects["on-request"]["addresses"]), (3, &json!(["192.0.2.200"])));
    assert_noted(&notes, "to do", "--lb-class: give the operator --extra-class=example.org/lb");
    assert_noted(&notes, "to do", "--classless=false");
}
