//! Every Service keeps its address, and the way that it is announced.

use super::*;

#[test]
fn what_would_cost_a_service_its_address_is_converted_with_care_or_reported() {
    let (_, objects, notes) = import(KUBE_VIP.replace("192.0.2.130", "192.0.2.40"));
    let shares = &objects["control-plane"]["controlPlane"]["shareWithServices"];
    assert!(shares == true && objects["on-request"].is_null(), "{objects} {notes}");

    let nested = import(KUBE_VIP.replace(
        "range-team: 192.0.2.150-192.0.2.151",
        "cidr-dev: 192.0.2.192/26\n  interface-global: auto",
    ))
    .1;
    assert_eq!(nested["kube-vip-team"]["addresses"], json!(["192.0.2.217-192.0.2.222"]));
    assert_eq!(nested["kube-vip-dev"]["interface"], "eth0");

    assert!(
        import(KUBE_VIP.replace("kind: DaemonSet", "kind: daemonset"))
            .2
            .contains("it runs kube-vip, but")
    );
    let guest = KUBE_VIP.split("---").nth(3).unwrap().replace("192.0.2.70", "198.18.0.7");
    let picky = METALLB.replace("autoAssign: false", "serviceAllocation: {namespaces: [shop]}");
    assert_eq!(import(format!("{picky}---{guest}")).1["public-on-request"]["mode"], "BGP");
    assert!(
        import(METALLB.replace("kind: L2Advertisement", "kind: L2Advertisment"))
            .2
            .contains("L2Advertisment office: this kind is not known")
    );
}

#[test]
fn no_service_of_kube_vips_is_served_more_widely_or_left_out_in_silence() {
    let kube_vip = |variables: &[(&str, &str)]| {
        let all = [&[("svc_enable", "true")], variables].concat();
        pod(&all).replace(r#""containers""#, r#""nodeSelector":{"edge":"true"},"containers""#)
    };
    let service = |name: &str, asked: &str, vlan: &str| {
        let mut annotations = json!({"kube-vip.io/loadbalancerIPs": asked});
        if !vlan.is_empty() {
            annotations["kube-vip.io/serviceVLAN"] = vlan.into();
        }
        let status =
            json!({"loadBalancer": {"ingress": [{"ip": asked.replace("api.test", "192.0.2.40")}]}});
        let metadata = json!({"name": name, "annotations": annotations});
        let object = json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"type": "LoadBalancer"}, "status": status});
        format!("\n---\n{object}")
    };
    let routed = ("vip_routingtable", "true");
    let provider = "\n---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: kubevip}, data: {cidr-global: 198.18.0.0/24}}";
    let on_vlan = kube_vip(&[]) + &service("a", "192.0.2.70", "eth0.40");
    let front = [("cp_enable", "true"), ("address", "api.test")];
    for (input, place, expected, said) in [
        (
            on_vlan.clone(),
            "/vlan-40/nodeSelector/matchLabels/edge",
            json!("true"),
            "once kube-vip is stopped",
        ),
        (
            on_vlan.clone() + &service("b", "192.0.2.71", "eth1.40"),
            "/vlan-40/addresses",
            json!(["192.0.2.70"]),
            "another link has VLAN 40",
        ),
        (
            on_vlan.clone() + &service("b", "192.0.2.71", "eth0.5000"),
            "/on-request",
            Value::Null,
            "like eth0.100",
        ),
        (
            on_vlan + &service("b", "0.0.0.0", "eth0.40"),
            "/on-request",
            Value::Null,
            "leases its address on a VLAN",
        ),
        (
            kube_vip(&[routed, ("vip_routingtableid", "254")]) + provider,
            "/kube-vip-global/mode",
            json!("None"),
            "mode: None",
        ),
        (
            kube_vip(&[routed]) + provider + &service("a", "0.0.0.0", ""),
            "/on-request",
            Value::Null,
            "needs layer 2",
        ),
        (
            kube_vip(&[routed, front[0], front[1]]),
            "/control-plane/mode",
            json!("RoutingTable"),
            "static pod has no routing-table",
        ),
        (
            kube_vip(&front) + &service("a", "api.test", ""),
            "/control-plane/controlPlane/shareWithServices",
            json!(true),
            "does not follow",
        ),
    ] {
        let (_, objects, notes) = import(input);
        assert_eq!(objects.pointer(place).unwrap_or(&Value::Null), &expected, "{objects} {notes}");
        assert!(notes.contains(said), "{said}: {notes}");
    }
}
